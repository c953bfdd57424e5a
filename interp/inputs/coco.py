"""COCO annotation files: an example for each image, and a region for each annotation."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from interp.errors import InputError, about
from interp.geometry import LazyMasks
from interp.images import image_size
from interp.inputs.rows import Options, Row


def read_coco(path: Path, content: dict[str, Any], options: Options) -> Iterator[Row]:
    try:
        names = {category["id"]: category["name"] for category in content.get("categories", ())}
        annotations = defaultdict(list)
        for annotation in content["annotations"]:
            annotations[annotation["image_id"]].append(annotation)
        if unknown := annotations.keys() - {image["id"] for image in content["images"]}:
            raise InputError(f"{path.name} annotates image {unknown.pop()!r} but does not list it.")
        for image in content["images"]:
            where = f"{path.name} image {image['id']}"
            with about(where):
                row = _row(image, annotations[image["id"]], names, options)
            yield where, row
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} is not in COCO's form: {error!r}.") from None


def _row(
    image: dict[str, Any], own: list[dict[str, Any]], names: dict[Any, str], options: Options
) -> dict[str, Any]:
    file = options.base.absolute() / image["file_name"]
    width, height = image_size(file)
    if (int(image.get("width", width)), int(image.get("height", height))) != (width, height):
        raise InputError(
            f"It was annotated at {image['width']}x{image['height']}, but {file.name} is "
            f"{width}x{height} after EXIF rotation. Use the image that was annotated."
        )
    row = {"id": image["id"], "image": file}
    if not own:
        return row
    if options.masks:
        if not all(outlines := [annotation.get("segmentation") for annotation in own]):
            raise InputError("An annotation has no segmentation. Use its boxes instead of masks.")
        regions: Any = LazyMasks(len(own), partial(_draw, outlines, height, width))
    else:
        regions = [(x, y, x + w, y + h) for x, y, w, h in (a["bbox"] for a in own)]
    categories = [names.get(a["category_id"], a["category_id"]) for a in own]
    return {**row, "regions": regions, "region_labels": {"category": categories}}


def _draw(outlines: list[Any], height: int, width: int) -> list[np.ndarray]:
    from pycocotools import mask

    def encoded(outline: Any) -> Any:
        if isinstance(outline, list):
            return mask.merge(mask.frPyObjects(outline, height, width))
        is_plain = isinstance(outline["counts"], list)
        return mask.frPyObjects(outline, height, width) if is_plain else outline

    return [mask.decode(encoded(outline)).astype(bool) for outline in outlines]
