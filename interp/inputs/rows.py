"""From one row of any table to an example."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from interp.errors import InputError, listed
from interp.examples import Example
from interp.geometry import Boxes, LazyMasks, Mask, grid_boxes
from interp.images import ImageSource, image_size, open_image
from interp.inputs.fields import FIELDS, Columns, Fields, Grid, read_fields
from interp.text import Row


@dataclass(frozen=True)
class Options:
    """What `read_examples` was told about all rows."""

    columns: Columns
    prompt: str | None
    """For rows that have no prompt or messages."""
    grid: tuple[int, int] | None
    """(rows, columns), for rows that have no regions."""
    base: Path
    """The folder that paths of images and masks are relative to."""
    masks: bool
    """Whether COCO's outlines are taken rather than its boxes."""
    chat: bool

    def __post_init__(self) -> None:
        if unknown := self.columns.keys() - set(FIELDS):
            raise InputError(
                f"There is no field {listed(unknown)} to name. There are {listed(FIELDS)}."
            )


def to_example(row: Row, index: int, options: Options) -> Example:
    """The example that a row holds or describes. Its id defaults to `index`."""
    if isinstance(row.content, Example):
        example = row.content
    else:
        fields = _fields(row.content, options)
        fields.setdefault("id", index)
        example = _from_fields(fields, row.origin, options)
    if options.grid and example.regions is None:
        example = replace(example, regions=_grid_over_image(example, options.grid))
    if not options.chat:
        example = replace(example, chat=False)
    return example


def _fields(content: object, options: Options) -> Fields:
    """A row's fields, with the default prompt, and with its mask files as its regions."""
    if isinstance(content, str):
        content = {"prompt": content}
    if not isinstance(content, Mapping):
        raise InputError(f"Expected an example, a dict of fields or a prompt, not {content!r:.60}.")
    fields = read_fields(content, options.columns)
    if options.prompt and "messages" not in fields:
        fields.setdefault("prompt", options.prompt)
    if mask_files := fields.pop("masks", None):
        paths = [options.base.absolute() / file for file in mask_files]
        fields["regions"] = LazyMasks(len(paths), partial(_read_masks, paths))
    return fields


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
    if isinstance(image, Image.Image):
        return image
    written = str(image).strip().replace("\\", "/")  # the table may come from Windows
    path = base / Path(written).expanduser()
    if not path.is_file():
        raise InputError(
            f"The image {path} does not exist. Paths are relative to {base.absolute()}."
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
