"""Token boxes against position-coded images, and area weights against pixel counting."""

import numpy as np
import pytest
import torch
from einops import rearrange
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import interp
from interp.encoding.encoder import Encoder
from interp.encoding.patches import patch_rows
from interp.geometry import area_weights, grid_boxes
from interp.images import image_size, open_image
from tests.checkpoints import VISION_FAMILIES
from tests.reference import error, noise, plain_inputs


def coded(width, height):
    """Red says how far across a pixel is, and green how far down."""
    x, y = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
    return Image.fromarray((np.dstack([x, y, 0 * x]) * 255).round().astype(np.uint8))


def seen_by(model, pixels, *, patches=False):
    """The pixels behind each token or patch, as [token, channel, pixel], in the model's order."""
    kind, tower = model.config.model_type, model.config.vision_config
    if kind.startswith("qwen"):
        return rearrange(pixels, "(n m) (c p) -> n c (m p)", c=3, m=1 if patches else 4)
    pixels = pixels.flatten(0, -4)
    if kind == "idefics3" and not patches:
        # The model's own connector says which patches make a token.
        means = rearrange(pixels, "v c (r p) (k q) -> v (r k) (c p q)", p=16, q=16)
        merged = model.loaded().model.connector.pixel_shuffle(means, model.config.scale_factor)
        return rearrange(merged, "v n (m c p) -> (v n) c (m p)", c=3, p=256)
    side = tower.patch_size * (2 if kind == "gemma3" and not patches else 1)
    return rearrange(pixels, "v c (r p) (k q) -> (v r k) c (p q)", p=side, q=side)


def assert_boxes_hold_their_pixels(model, size, *, patches=False):
    example, resizer = (
        interp.Example("a", "Hi", image=coded(*size)),
        model.processor.image_processor,
    )
    encoder = Encoder(model)
    prompt = encoder.encode(example)
    boxes = torch.tensor(patch_rows(model, prompt).box) if patches else prompt.layouts[0].boxes
    seen = seen_by(model, plain_inputs(model, example)["pixel_values"].cpu(), patches=patches)
    seen = (
        seen * torch.tensor(resizer.image_std)[:, None] + torch.tensor(resizer.image_mean)[:, None]
    )[:, :2]
    seen = seen[: len(boxes) if patches else None] * torch.tensor(size)[:, None]
    step = max(size) / 255
    assert (seen.mean(2) - (boxes[:, :2] + boxes[:, 2:]) / 2).abs().max() < 0.6 * step
    assert (seen.std(2) * 12**0.5 - (boxes[:, 2:] - boxes[:, :2])).abs().max() < 1.5 * step
    return boxes


@pytest.mark.parametrize("size", [(552, 552), (640, 480), (301, 777), (90, 60)])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_each_token_sees_the_pixels_of_its_box(tiny, family, size):
    assert_boxes_hold_their_pixels(tiny(family), size)
    if family != "qwen2_5_vl":  # its tower reorders them, which test_vision_families follows
        assert_boxes_hold_their_pixels(tiny(family), size, patches=True)


@pytest.mark.parametrize(
    ("size", "edge", "n_views"),
    [((552, 552), 1024, 5), ((800, 450), 2048, 13), ((300, 500), 512, 1)],
)
def test_real_smolvlm_tiles(smolvlm, size, edge, n_views):
    options = {"size": {"longest_edge": edge}}
    model = interp.load_model(
        smolvlm.loaded(), processor=smolvlm.processor, processor_options=options
    )
    assert len(assert_boxes_hold_their_pixels(model, size)) == 64 * n_views


def test_mazes_have_17_tokens_a_side_with_axes_and_16_without(maze_cache):
    for id, side, edge in (("L1-0-axes", 17, 552), ("L1-0-no-axes", 16, 520)):
        boxes = maze_cache.token_boxes(id)
        assert torch.equal(boxes, grid_boxes(side, side, box=(0, 0, edge, edge)))
        expected = area_weights(maze_cache.region_boxes(id), boxes) @ maze_cache.read(id, 3)
        assert error(maze_cache.regions(id, layer=3), expected) < 1e-5


@given(st.integers(1, 7), st.integers(1, 7), st.integers(0, 2**16))
def test_area_weights_equal_pixel_counting(n_rows, n_columns, seed):
    rng, scale = np.random.default_rng(seed), n_rows * n_columns
    x, y = (np.sort(rng.choice(side + 1, 2, replace=False)) for side in (11, 9))
    box, blob = np.zeros((9, 11), bool), rng.random((9, 11)) < 0.5
    box[y[0] : y[1], x[0] : x[1]] = True
    owner = np.add.outer(
        np.arange(9 * scale) * n_rows // (9 * scale) * n_columns,
        np.arange(11 * scale) * n_columns // (11 * scale),
    )
    tokens = grid_boxes(n_rows, n_columns, box=(0, 0, 11, 9))
    for mask, regions in ((box, [[x[0], y[0], x[1], y[1]]]), (blob, [blob])):
        counts = np.bincount(owner[mask.repeat(scale, 0).repeat(scale, 1)], minlength=scale)
        assert area_weights(regions, tokens)[0].tolist() == pytest.approx(
            counts / counts.sum(), abs=1e-5
        )


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
def test_the_model_and_the_regions_see_the_same_rotated_picture(tiny, tmp_path, suffix):
    upright, exif, path = noise(256, 384), Image.Exif(), tmp_path / f"turned.{suffix}"
    exif[274] = 6
    upright.rotate(90, expand=True).save(path, exif=exif, lossless=True)
    assert image_size(path) == (256, 384)
    regions = [(0, 300, 100, 384)]
    examples = [
        interp.Example(n, image=image, regions=regions) for n, image in enumerate((upright, path))
    ]
    cache = interp.capture(tiny("qwen3_5"), examples)
    assert torch.equal(cache.regions("0", 2), cache.regions("1", 2))


def test_other_pixel_formats_become_the_picture_that_a_viewer_shows(tmp_path):
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    base = Image.fromarray(grey)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "16.png")
    clear = Image.fromarray(np.dstack([0 * grey] * 3 + [255 - grey]))
    for source in (base, base.convert("P"), base.convert("CMYK"), tmp_path / "16.png", clear):
        assert np.array_equal(open_image(source), np.dstack([grey] * 3))


@pytest.mark.parametrize(
    ("family", "regions", "message"),
    [
        ("qwen3_5", [(0, 0, 500, 100)], "outside the 400x200 image"),
        ("qwen3_5", [(50, 50, 20, 20)], "no area"),
        ("qwen3_5", [(0.1, 0.1, 0.5, 0.5)], "fractions"),
        ("qwen3_5", np.ones((1, 400, 200)), "masks are 200x400"),
        ("llava", [(0, 0, 50, 50)], "crops away"),
    ],
)
def test_regions_that_cannot_be_placed_are_refused(tiny, family, regions, message):
    with pytest.raises(interp.InputError, match=message):
        interp.capture(tiny(family), [interp.Example("a", image=noise(400, 200), regions=regions)])


def test_regions_on_several_images_and_pooling_before_storage(tiny):
    content = [{"type": "image", "image": noise(256, 256, n)} for n in range(2)]
    example = interp.Example(
        "a",
        messages=[{"role": "user", "content": content}],
        regions=[(0, 0, 128, 128)] * 2,
        region_images=[1, 0],
    )
    model = tiny("idefics3")
    caches = [
        interp.capture(model, [example], **o) for o in ({}, {"tokens": "all"}, {"pool": "regions"})
    ]
    x, rows = caches[0].read_layer(2)
    corner = [
        x[rows.query(f"image == {n} and x1 < 128.1 and y1 < 128.1").index.tolist()].mean(0)
        for n in (1, 0)
    ]
    assert len(x) == 2 * 9 * 16
    for cache in caches:
        assert error(cache.regions("a", 2), torch.stack(corner)) < 1e-4
    assert (
        error(interp.capture(model, [example], pool="mean").read("a", 2), x.mean(0, keepdim=True))
        < 1e-5
    )
