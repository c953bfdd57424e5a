"""Images are decoded once where memory allows, and area weights are computed once."""

import pytest

import interp
from interp.encoding import pictures, regions
from interp.geometry import grid_boxes
from tests.reference import assert_same_cache, noise


@pytest.fixture
def examples(tmp_path):
    for number in range(3):
        noise(256, 256, number).save(tmp_path / f"{number}.png")
    boxes = grid_boxes(3, 3, box=(0, 0, 256, 256))
    return [
        interp.Example(n, f"Question {n}", image=tmp_path / f"{n % 3}.png", regions=boxes)
        for n in range(6)
    ]


def counted(monkeypatch, module, name):
    calls = []
    function = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.mark.parametrize("pool", [None, "regions"])
def test_a_capture_decodes_each_image_once_and_weighs_each_layout_once(
    tiny, examples, pool, monkeypatch
):
    decoded = counted(monkeypatch, pictures, "open_image")
    weighed = counted(monkeypatch, regions, "area_weights")
    interp.capture(tiny("qwen3_5"), examples, pool=pool)
    assert (len(decoded), len(weighed)) == (3, 1)


def test_images_beyond_the_memory_for_them_are_decoded_again(tiny, examples, monkeypatch):
    expected = interp.capture(tiny("qwen3_5"), examples)
    decoded = counted(monkeypatch, pictures, "open_image")
    monkeypatch.setattr(pictures, "DECODED_BYTES", 4 * 256 * 256)
    assert_same_cache(interp.capture(tiny("qwen3_5"), examples), expected)
    assert len(decoded) == 1 + 2 * 3  # for the survey, the preview and the tower
