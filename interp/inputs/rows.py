"""From one row of any table to an example."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from interp.errors import InputError
from interp.examples import Example
from interp.geometry import Boxes, LazyMasks, Mask, grid_boxes
from interp.images import ImageSource, image_size, open_image
from interp.inputs import conversations
from interp.inputs.cells import Cells, Written, as_label, plain_cells
from interp.inputs.fields import CONTENT_FIELDS, Fields, Grid, fields_of, is_picture, read_fields
from interp.inputs.options import Options
from interp.inputs.templates import Template
from interp.inputs.unused import check_unused, holds_media, no_content
from interp.text import Row, is_file, plain_name

_UNSET = {"chat": True, "thinking": False}
"""With these values, or None for other fields, an `Example` takes the defaults of all rows."""


def to_example(row: Row, index: int, options: Options) -> Example:
    """The example that a row holds or describes. Its id defaults to `index`."""
    if isinstance(row.content, Example):
        return _with_defaults(row.content, options)
    fields = _fields(row.content, options)
    defaults = _defaults(options, has_token_ids="token_ids" in fields)
    return _from_fields({"id": index, **defaults, **fields}, row.origin, options)


def _defaults(options: Options, *, has_token_ids: bool) -> Fields:
    """Token ids are the whole input, so that nothing about rendering applies to them."""
    if has_token_ids:
        return {name: value for name, value in options.defaults.items() if name == "data_name"}
    return options.defaults


def _with_defaults(example: Example, options: Options) -> Example:
    if options.template:
        raise InputError("It is a whole example, with no columns for the template to take.")
    defaults = _defaults(options, has_token_ids=example.token_ids is not None)
    changes = {
        name: v for name, v in defaults.items() if getattr(example, name) is _UNSET.get(name)
    }
    if options.grid and example.regions is None:
        changes["regions"] = _grid_over_image(example, options.grid)
    return replace(example, **changes) if changes else example


def _fields(content: object, options: Options) -> Fields:
    """A row's fields, as `Example` takes them, but for a grid and the paths of images."""
    if isinstance(content, str):
        content = {"prompt": content}
    if not isinstance(content, Mapping):
        raise InputError(f"Expected an example, a dict of fields or a prompt, not {content!r:.60}.")
    row = plain_cells(content, options.nested_names)
    fields, others = read_fields(row, options)
    _take_lone_picture(fields, others, options)
    _settle_text(fields, others, row, options)
    has_image = "image" in fields or "images" in fields
    conversations.join_content(fields)

    labels = {column: as_label(cell) for column, cell in others.items()}
    has_image = has_image or _has_image_part(fields)
    check_unused(labels, fields, has_image=has_image, options=options)
    labels = {column: cell for column, cell in labels.items() if not holds_media(cell)}
    fields["labels"] = {**labels, **fields.get("labels", {})}
    written = {column: cell for column, cell in others.items() if isinstance(cell, Written)}
    fields["labels_as_typed"] = {column: cell.text.strip() for column, cell in written.items()}
    if mask_files := fields.pop("masks", None):
        fields["regions"] = _mask_regions(mask_files, fields, options.base)
    return fields


def _take_lone_picture(fields: Fields, others: Cells, options: Options) -> None:
    """A data set's only column of images is the image, whatever its name."""
    pictures = [
        column
        for column, cell in others.items()
        if is_picture(cell) and plain_name(column) not in options.as_labels
    ]
    if len(pictures) == 1 and "image" not in fields and "images" not in fields:
        fields["image"] = others.pop(pictures[0])


def _settle_text(fields: Fields, others: Cells, row: Cells, options: Options) -> None:
    """Give `fields` a prompt or messages, from the first place that has them."""
    if options.template:
        _fill(options.template, fields, row, options)
    elif "prompt" in fields and "messages" in fields:
        # Many data sets repeat the first question in a column of its own.
        prompt = str(fields.pop("prompt")).strip()
        is_repeated = any(prompt in text for text in conversations.texts(fields["messages"]))
        if not is_repeated or "prompt" in options.columns:
            raise InputError(
                "Give either messages or a prompt, not both. Name the column that is not for the "
                "model in --label-columns."
            )
    elif not fields.keys() & {"prompt", "messages", "token_ids"}:
        alpaca = None if "prompt" in options.columns else conversations.take_alpaca(others, options)
        has_image = "image" in fields or "images" in fields
        if alpaca:
            fields["messages"] = alpaca
        elif not has_image and not _has_content_column(row, options):
            raise no_content(row)
        elif options.prompt:
            fields["prompt"] = options.prompt


def _has_content_column(row: Cells, options: Options) -> bool:
    return any(field in CONTENT_FIELDS for column in row for field in fields_of(column, options))


def _fill(template: Template, fields: Fields, row: Cells, options: Options) -> None:
    uses_prompt = plain_name(options.columns.get("prompt", "prompt")) in options.in_template
    for field in ("messages", "token_ids", "prompt"):
        if field in fields and not (field == "prompt" and uses_prompt):
            raise InputError(
                f"The template would replace its {field}. Leave out the template, or name that "
                "column in --label-columns."
            )
    spans = fields.get("spans", {})
    if conversations.has_ranges(spans):
        raise InputError("The template moves the characters that its spans count. Give phrases.")
    filled = template.fill(row)
    fields["prompt"] = filled.prompt
    fields["spans"] = {**filled.spans, **spans}
    for field in ("system", "prefill"):
        if field in options.in_template and field not in options.columns:
            fields.pop(field, None)  # it is in the prompt now


def _has_image_part(fields: Fields) -> bool:
    return any(
        isinstance(part, Mapping) and part.get("text") is None
        for message in fields.get("messages", ())
        if isinstance(message.get("content"), list | tuple)
        for part in message["content"]
    )


def _mask_regions(files: list[object], fields: Fields, base: Path) -> LazyMasks:
    if "regions" in fields:
        raise InputError("It has both regions and masks. Name one in --label-columns.")
    paths = [
        _find_file(base, file).absolute() for file in files if isinstance(file, str | os.PathLike)
    ]
    if len(paths) != len(files):
        raise InputError(f"Its masks must be a list of paths, not {files!r:.60}.")
    return LazyMasks(len(paths), partial(_read_masks, paths))


def _from_fields(fields: Fields, origin: str, options: Options) -> Example:
    lists_its_regions = "regions" in fields and not isinstance(fields["regions"], Grid)
    if lists_its_regions:
        return _with_image_paths(Example(**fields, origin=origin), options.base)

    # A grid needs the image's size, so it and its labels are added once the image is found.
    grid = fields.pop("regions", options.grid)
    region_labels = fields.pop("region_labels", {})
    example = _with_image_paths(Example(**fields, origin=origin), options.base)
    if not grid and not region_labels:
        return example
    regions = _grid_over_image(example, grid) if grid else None
    return replace(example, regions=regions, region_labels=region_labels)


def _with_image_paths(example: Example, base: Path) -> Example:
    """The example with its image files looked up from `base`."""
    return example.with_images(partial(_find_image, base))


def _find_image(base: Path, image: ImageSource) -> ImageSource:
    return image if isinstance(image, Image.Image) else _find_file(base, image)


def _find_file(base: Path, image: str | os.PathLike[str]) -> Path:
    written = str(image).strip().replace("\\", "/")  # the table may come from Windows
    path = base / Path(written).expanduser()
    if not is_file(path):
        raise InputError(
            f"The image {path!s:.300} does not exist. Paths are relative to {base.absolute()}; "
            "--images names another folder."
        )
    return path


def _grid_over_image(example: Example, grid: tuple[int, int]) -> Boxes:
    images = example.images
    if len(images) != 1:
        raise InputError(f"A grid needs one image, but it has {len(images)}.")
    width, height = image_size(images[0])
    return grid_boxes(*grid, box=(0, 0, width, height))


def _read_masks(paths: list[Path]) -> list[Mask]:
    """A mask is whatever is neither black nor transparent."""
    images = (open_image(path, background="black") for path in paths)
    return [np.any(np.asarray(image), axis=2) for image in images]
