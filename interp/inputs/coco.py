"""COCO annotation files: an example for each image, and a region for each annotation."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NotRequired, TypedDict, TypeGuard

from interp.errors import InputError, about
from interp.geometry import LazyMasks, Mask
from interp.images import image_size
from interp.inputs.fields import Fields
from interp.inputs.rows import Options
from interp.text import Row


class _RunLengths(TypedDict):
    size: list[int]
    counts: list[int] | str
    """As text when compressed."""


_Polygons = list[list[float]]
_Segmentation = _Polygons | _RunLengths


class _Annotation(TypedDict):
    image_id: int
    category_id: int
    bbox: list[float]
    """(x, y, width, height)"""
    segmentation: NotRequired[_Segmentation]


class _Image(TypedDict):
    id: int
    file_name: str
    width: NotRequired[int]
    height: NotRequired[int]


class _Category(TypedDict):
    id: int
    name: str


class Coco(TypedDict):
    """The parts of a COCO file that are read."""

    images: list[_Image]
    annotations: list[_Annotation]
    categories: NotRequired[list[_Category]]


def is_coco(content: object) -> TypeGuard[Coco]:
    """By its top-level keys alone. `read_coco` reports any fault below them."""
    return isinstance(content, dict) and "images" in content and "annotations" in content


def read_coco(path: Path, content: Coco, options: Options) -> Iterator[Row]:
    try:
        yield from _rows(path, content, options)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path.name} is not in COCO's form: {error!r}.") from None


def _rows(path: Path, content: Coco, options: Options) -> Iterator[Row]:
    names = {category["id"]: category["name"] for category in content.get("categories", ())}
    by_image = defaultdict(list)
    for annotation in content["annotations"]:
        by_image[annotation["image_id"]].append(annotation)
    if unknown := by_image.keys() - {image["id"] for image in content["images"]}:
        raise InputError(f"{path.name} annotates image {unknown.pop()!r} but does not list it.")
    for image in content["images"]:
        origin = f"{path.name} image {image['id']}"
        with about(origin):
            fields = _fields(image, by_image[image["id"]], names, options)
        yield Row(origin, fields)


def _fields(
    image: _Image, annotations: list[_Annotation], category_names: dict[int, str], options: Options
) -> Fields:
    file = options.base.absolute() / image["file_name"]
    width, height = image_size(file)
    annotated_size = int(image.get("width", width)), int(image.get("height", height))
    if annotated_size != (width, height):
        raise InputError(
            f"It was annotated at {image['width']}x{image['height']}, but {file.name} is "
            f"{width}x{height} after EXIF rotation. Use the image that was annotated."
        )
    fields: Fields = {"id": image["id"], "image": file}
    if not annotations:
        return fields
    if options.masks:
        segmentations = [_segmentation(annotation) for annotation in annotations]
        fields["regions"] = LazyMasks(
            len(annotations), partial(_draw, segmentations, height, width)
        )
    else:
        fields["regions"] = [_box(annotation) for annotation in annotations]
    category_ids = [annotation["category_id"] for annotation in annotations]
    fields["region_labels"] = {"category": [category_names.get(id, id) for id in category_ids]}
    return fields


def _box(annotation: _Annotation) -> tuple[float, float, float, float]:
    x, y, width, height = annotation["bbox"]
    return x, y, x + width, y + height


def _segmentation(annotation: _Annotation) -> _Segmentation:
    segmentation = annotation.get("segmentation")
    if not segmentation:
        raise InputError("An annotation has no segmentation. Use its boxes instead of masks.")
    return segmentation


def _draw(segmentations: list[_Segmentation], height: int, width: int) -> list[Mask]:
    from pycocotools import mask

    def compressed(segmentation: _Segmentation) -> _RunLengths:
        if isinstance(segmentation, list):
            return mask.merge(mask.frPyObjects(segmentation, height, width))
        if isinstance(segmentation["counts"], list):
            return mask.frPyObjects(segmentation, height, width)
        return segmentation

    return [mask.decode(compressed(segmentation)).astype(bool) for segmentation in segmentations]
