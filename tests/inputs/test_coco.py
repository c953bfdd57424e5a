"""COCO files as they are published: with faults, crowds, panoptic PNGs and LVIS's names."""

import numpy as np
import pytest
from PIL import Image

import interp
from interp.geometry import as_regions
from tests.inputs.files import read, write
from tests.reference import noise

IMAGE = {"id": 1, "file_name": "a.png", "width": 64, "height": 32}
SQUARE = [8, 4, 24, 4, 24, 12, 8, 12]


@pytest.fixture(autouse=True)
def photo(tmp_path):
    noise(64, 32).save(tmp_path / "a.png")


def annotation(**fields):
    return {"image_id": 1, "category_id": 1, "bbox": [8, 4, 16, 8], **fields}


def coco(annotations, images=(IMAGE,)):
    return {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "cat"}]}


def test_flat_boxes_and_bare_images_are_left_out_and_counted(tmp_path):
    annotations = [annotation(iscrowd=0), annotation(bbox=[1, 1, 5, 0]), annotation(iscrowd=1)]
    content = coco(annotations, [IMAGE, {"id": 2, "file_name": "gone.png"}])
    with pytest.warns(UserWarning, match="boxes without area: 1, images without annotations: 1"):
        (example,) = read(tmp_path, "coco.json", content)
    assert example.region_labels == {"category": ["cat", "cat"], "iscrowd": [0, 1]}


def test_outlines_without_pixels_are_left_out_and_counted(tmp_path):
    empty = [[], [[]], [[1, 1, 9, 9]], [[1, 1, 5, 1, 9, 1]], {"size": [32, 64], "counts": [2048]}]
    annotations = [annotation(segmentation=s) for s in [*empty, [[1, 1, 9, 9], SQUARE]]]
    with pytest.warns(UserWarning, match="empty outlines: 5"):
        (example,) = read(tmp_path, "coco.json", coco(annotations), masks=True)
    (mask,) = as_regions(example.regions)
    assert mask.sum() == mask[4:12, 8:24].sum() == 128


def test_panoptic_segments_come_from_their_png(tmp_path):
    segments = [annotation(id=1 + 2 * 256 + 3 * 256**2), annotation(id=7)]
    content = coco([{"image_id": 1, "file_name": "1.png", "segments_info": segments}])
    with pytest.raises(interp.InputError, match=r"panoptic PNG .*1\.png does not exist"):
        read(tmp_path, "panoptic.json", content)
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:4] = (1, 2, 3)
    pixels[30:] = (7, 0, 0)
    Image.fromarray(pixels).save(write(tmp_path, "panoptic/1.png", ""))
    top, bottom = as_regions(read(tmp_path, "panoptic.json", content)[0].regions)
    assert top.sum() == top[:4].sum() == 256 and bottom.sum() == bottom[30:].sum() == 128


def test_lvis_photos_are_found_by_the_end_of_their_address(tmp_path):
    content = coco([annotation()], [{"id": 1, "coco_url": "http://example.invalid/val2017/b.png"}])
    with pytest.raises(interp.InputError, match=r"photo .*b\.png does not exist.*--images"):
        read(tmp_path, "lvis.json", content)
    noise(64, 32).save(write(tmp_path, "val2017/b.png", ""))
    assert read(tmp_path, "lvis.json", content)[0].image == tmp_path / "val2017/b.png"


def test_an_infinite_width_names_its_image(tmp_path):
    with pytest.raises(interp.InputError, match="image 1: It was annotated at infx32"):
        read(tmp_path, "coco.json", coco([annotation()], [{**IMAGE, "width": float("inf")}]))
