"""COCO, COCO panoptic and LVIS files: an example for each image, a region for each annotation."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NotRequired, TypedDict, TypeGuard

import numpy as np
from pycocotools import mask as coco_mask

from interp.errors import InputError, about
from interp.geometry import LazyMasks, Mask
from interp.images import image_size, open_image
from interp.inputs.fields import Fields
from interp.inputs.options import Options
from interp.text import Json, Row


class _RunLengths(TypedDict):
    size: list[int]
    counts: list[int] | str
    """As text when compressed."""


_Polygons = list[list[float]]
_Segmentation = _Polygons | _RunLengths


class _Annotation(TypedDict):
    """One object, or in a panoptic file, all the segments of one image."""

    image_id: int
    id: int
    category_id: int
    bbox: list[float]
    """(x, y, width, height)"""
    segmentation: NotRequired[_Segmentation]
    iscrowd: NotRequired[int]
    segments_info: NotRequired[list["_Annotation"]]
    file_name: NotRequired[str]
    """Of the panoptic PNG."""


class _Image(TypedDict):
    id: int
    file_name: NotRequired[str]
    coco_url: NotRequired[str]
    """All that LVIS says of the file."""
    width: NotRequired[int]
    height: NotRequired[int]


_Category = dict[str, Json]
_CATEGORY_LABELS = ("supercategory", "isthing", "frequency")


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
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{path.name} is not in COCO's form: {error!r}.") from None


def _rows(path: Path, content: Coco, options: Options) -> Iterator[Row]:
    categories = {category["id"]: category for category in content.get("categories", ())}
    # Panoptic PNGs lie in a folder that is named like the file.
    segment_maps = {
        annotation["image_id"]: path.absolute().with_suffix("") / annotation["file_name"]
        for annotation in content["annotations"]
        if "segments_info" in annotation
    }
    by_image = _usable_annotations(path, content, outlines=options.masks and not segment_maps)
    has_crowds = any("iscrowd" in a for annotations in by_image.values() for a in annotations)
    for image in content["images"]:
        annotations = by_image.get(image["id"])
        if not annotations:
            continue
        origin = f"{path.name} image {image['id']}"
        with about(origin):
            file = _photo(image, options.base.absolute())
            width, height = _checked_size(image, file)
            fields: Fields = {"id": image["id"], "image": file}
            if segment_maps:
                fields["regions"] = _segments(segment_maps[image["id"]], annotations)
            elif options.masks:
                outlines = [annotation["segmentation"] for annotation in annotations]
                fields["regions"] = LazyMasks(
                    len(outlines), partial(_draw, outlines, height, width)
                )
            else:
                fields["regions"] = [_box(annotation) for annotation in annotations]
        fields["region_labels"] = _category_labels(annotations, categories)
        if has_crowds:
            fields["region_labels"]["iscrowd"] = [int(a.get("iscrowd", 0)) for a in annotations]
        yield Row(origin, fields)


def _usable_annotations(
    path: Path, content: Coco, *, outlines: bool
) -> dict[int, list[_Annotation]]:
    """By image. It warns of how many are left out, and of the images that then have none."""
    images = {image["id"]: image for image in content["images"]}
    if outlines and not any(a.get("segmentation") for a in content["annotations"]):
        raise InputError(f"{path.name} has no segmentation. Use its boxes instead of masks.")
    by_image = defaultdict(list)
    left_out: Counter[str] = Counter()
    for entry in content["annotations"]:
        id = entry["image_id"]
        if id not in images:
            raise InputError(f"{path.name} annotates image {id!r} but does not list it.")
        for annotation in entry.get("segments_info", [entry]):
            if outlines and not _has_outline(annotation, images[id]):
                left_out["empty outlines"] += 1
            elif not outlines and min(annotation["bbox"][2:]) <= 0:
                left_out["boxes without area"] += 1
            else:
                by_image[id].append(annotation)
    if n_bare := len(images) - len(by_image):
        left_out["images without annotations"] = n_bare
    if left_out:
        counts = ", ".join(f"{kind}: {number:,}" for kind, number in left_out.items())
        warnings.warn(f"Left out of {path.name}: {counts}.", stacklevel=2)
    return by_image


def _photo(image: _Image, base: Path) -> Path:
    if "file_name" in image:
        places = [base / image["file_name"]]
    else:
        url = PurePosixPath(image["coco_url"])
        places = [base / url.parent.name / url.name, base / url.name]
    for place in places:
        if place.is_file():
            return place
    raise InputError(
        f"The photo {places[0]} does not exist. Annotation files hold no photos, and none are "
        "fetched: download them, and name their folder with --images."
    )


def _checked_size(image: _Image, file: Path) -> tuple[int, int]:
    width, height = image_size(file)
    annotated_width = float(image.get("width", width))
    annotated_height = float(image.get("height", height))
    if (annotated_width, annotated_height) != (width, height):
        raise InputError(
            f"It was annotated at {annotated_width:g}x{annotated_height:g}, but {file.name} is "
            f"{width}x{height} after EXIF rotation. Use the image that was annotated."
        )
    return width, height


def _category_labels(
    annotations: list[_Annotation], categories: dict[Json, _Category]
) -> dict[str, list[Json]]:
    ids = [annotation["category_id"] for annotation in annotations]
    described = [categories.get(id, {"name": id}) for id in ids]
    labels = {"category": [category["name"] for category in described]}
    for name in _CATEGORY_LABELS:
        if any(name in category for category in categories.values()):
            labels[name] = [category.get(name) for category in described]
    return labels


def _box(annotation: _Annotation) -> tuple[float, float, float, float]:
    x, y, width, height = annotation["bbox"]
    return x, y, x + width, y + height


def _has_outline(annotation: _Annotation, image: _Image) -> bool:
    """Whether it covers a pixel. A polygon of three points in a line covers none."""
    segmentation = annotation.get("segmentation") or []
    if not isinstance(segmentation, list):
        return bool(coco_mask.area(_compressed(segmentation, *segmentation["size"])))
    polygons = _with_three_points(segmentation)
    if not polygons:
        return False
    reach = max(map(max, polygons)) + 1
    height = int(min(float(image.get("height", reach)), reach))
    width = int(min(float(image.get("width", reach)), reach))
    return min(height, width) > 0 and bool(coco_mask.area(_compressed(polygons, height, width)))


def _with_three_points(polygons: _Polygons) -> _Polygons:
    """pycocotools would take two points for a box."""
    return [polygon for polygon in polygons if len(polygon) >= 6]


def _compressed(segmentation: _Segmentation, height: int, width: int) -> _RunLengths:
    if isinstance(segmentation, list):
        polygons = _with_three_points(segmentation)
        return coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
    if isinstance(segmentation["counts"], list):
        return coco_mask.frPyObjects(segmentation, height, width)
    return segmentation


def _draw(outlines: list[_Segmentation], height: int, width: int) -> list[Mask]:
    return [coco_mask.decode(_compressed(o, height, width)).astype(bool) for o in outlines]


def _segments(segment_map: Path, segments: list[_Annotation]) -> LazyMasks:
    if not segment_map.is_file():
        raise InputError(
            f"The panoptic PNG {segment_map} does not exist. Put the PNGs in that folder, which is "
            "named like the JSON file."
        )
    ids = [segment["id"] for segment in segments]
    return LazyMasks(len(ids), partial(_draw_segments, segment_map, ids))


def _draw_segments(segment_map: Path, ids: list[int]) -> list[Mask]:
    """A pixel's segment is R + 256 G + 256^2 B."""
    id_of_pixel = np.asarray(open_image(segment_map), dtype=np.int64) @ [1, 256, 256**2]
    return [id_of_pixel == id for id in ids]
