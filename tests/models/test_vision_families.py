"""Each family of vision models: its layers, its tower, and the pixels behind each token's box."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import interp
from interp.encoding.encoder import Encoder
from interp.encoding.patches import all_patches
from interp.geometry import grid_boxes
from tests.checkpoints import MORE_VISION_FAMILIES, VISION_FAMILIES
from tests.reference import error, noise, plain_inputs, plain_layers

FAMILIES = [*VISION_FAMILIES, *MORE_VISION_FAMILIES]
PLAIN = ["llava_next", "llava_onevision", "paligemma", "gemma4"]


@pytest.mark.parametrize("family", MORE_VISION_FAMILIES)
def test_layers_and_replies_equal_plain_transformers(tiny, family):
    model = tiny(family)
    examples = [
        interp.Example(n, question, image=noise(*size), regions=grid_boxes(2, 2, box=(0, 0, *size)))
        for n, (question, size) in enumerate(
            [("Hi", (200, 120)), ("Ho", (200, 120)), ("A", (90, 300))]
        )
    ]
    cache = interp.capture(model, examples, tokens="all")
    assert bool(model.why_plain) == (family in PLAIN)
    for example in examples:
        layers, _ = plain_layers(model, example)
        assert max(error(cache.read(example.id, k), rows) for k, rows in layers.items()) < 1e-4
    assert cache.vectors(2, pool="regions").shape == (12, 64)
    inputs = plain_inputs(model, examples[0])
    own = model.loaded().generate(**inputs, max_new_tokens=3, do_sample=False)
    (replied,) = interp.generate(model, examples[:1], max_new_tokens=3)
    assert list(replied.reply.token_ids) == own[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tower_and_its_final_norm_are_captured_with_the_decoder(tiny, family):
    model = tiny(family)
    example = interp.Example("a", "Hi", image=noise(200, 120), regions=[(60, 30, 120, 90)])
    cache = interp.capture(model, [example], site=["residual", "vision"]).at("vision")
    layout = model.architecture.vision.tower
    modules = {2: model.architecture.blocks(model.loaded(), "tower")[-1]}
    if layout.norm:
        modules["final"] = model.loaded().base_model.get_submodule(layout.norm)
    is_stored = ~all_patches(model, Encoder(model).encode(example)).thumbnail
    assert cache.layers[2:] == list(modules)
    for layer, module in modules.items():
        seen = []
        with module.register_forward_hook(lambda _, x, y, seen=seen: seen.append(y)):
            plain_layers(model, example)
        rows = seen[0][0] if isinstance(seen[0], tuple) else seen[0]
        assert error(cache.vectors(layer), rows.reshape(-1, 32)[is_stored]) < 1e-4
    assert cache.vectors(1, pool="regions").shape == (1, 32)


def with_spot(size, box):
    image = Image.new("RGB", size, "grey")
    if box:
        ImageDraw.Draw(image).rectangle(box, "red")
    return interp.Example("a", "Hi", image=image)


@pytest.mark.parametrize("size", [(420, 250), (170, 390), (300, 300)])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_spot_changes_just_the_tokens_and_patches_whose_boxes_hold_it(checkpoint, family, size):
    """The tower's attention is silenced, so each token of the model's own pass sees only itself."""
    model = interp.load_model(checkpoint(family), device="cpu")
    blocks = model.architecture.blocks(model.module, "tower")
    for name, weight in blocks.named_parameters():
        if "attn" in name or "attention." in name:
            weight.data.zero_()

    def own_rows(example):
        seen = []
        with blocks[0].register_forward_hook(lambda _, x, y: seen.append(y)):
            tokens = plain_layers(model, example)[0][0]
        patches = seen[0][0] if isinstance(seen[0], tuple) else seen[0]
        return tokens, patches.reshape(-1, 32)

    blank = with_spot(size, None)
    prompt = Encoder(model).encode(blank)
    token_boxes = np.full((len(prompt.ids), 4), np.nan)
    token_boxes[prompt.visual[0]] = prompt.layouts[0].boxes
    before = own_rows(blank)
    for x, y in np.array([(0.33, 0.41), (0.62, 0.36), (0.45, 0.66)]) * size:
        after = own_rows(with_spot(size, (x - 4, y - 4, x + 4, y + 4)))
        for boxes, old, new in zip(
            (token_boxes, all_patches(model, prompt).box), before, after, strict=True
        ):
            is_changed = (old - new).abs().amax(1).numpy() > 1e-4
            gaps = np.maximum(boxes[:, :2] - (x, y), (x, y) - boxes[:, 2:]).max(1)
            widths = (boxes[:, 2:] - boxes[:, :2]).max(1)
            assert (gaps < 0).any() and is_changed[gaps < -1].all()
            # Resampling spreads the spot a little.
            assert (gaps[is_changed] < 6 + 0.25 * widths[is_changed]).all()


def test_paligemma_reads_its_question_both_ways_and_its_answer_in_order(tiny):
    model = tiny("paligemma")
    example = interp.Example("a", "What?", image=noise(90, 90))
    inputs = model.processor(example.images, "<image>What?", suffix="cat", return_tensors="pt")
    labels = inputs.pop("labels")[0, -4:-1]
    with torch.no_grad():
        logprobs = model.loaded()(**inputs.to(model.device)).logits[0, -5:-2].log_softmax(-1).cpu()
    scored = interp.answer_logprobs(model, [example], [labels.tolist()])
    assert scored["logprob"][0] == pytest.approx(logprobs[range(3), labels].sum().item(), abs=1e-4)
    with pytest.raises(interp.InputError, match="read both ways"):
        interp.token_logprobs(model, [example])
    other = interp.Example("b", "Which?", image=example.image)
    cache = interp.capture(model, [example, other], layers=2)
    assert error(cache.read("a", 2), cache.read("b", 2)) > 1e-3


def test_real_smolvlm2_equals_plain_transformers():
    name = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    model = interp.load_model(name, dtype="float32", max_image_tokens=64)
    example = interp.Example("a", "What is this?", image=noise(300, 200))
    cache = interp.capture(model, [example], tokens="all")
    layers, _ = plain_layers(model, example)
    assert max(error(cache.read("a", k), rows) for k, rows in layers.items()) < 1e-4
    assert model.why_plain is None and cache.table()["x0"].notna().sum() == 64


@pytest.mark.parametrize(("family", "layer"), [("llava", 1), ("llava_next", 1), ("qwen3_vl", 1)])
def test_an_edit_in_the_tower_reaches_every_feature_that_is_taken_from_it(tiny, family, layer):
    examples = [interp.Example(n, "Hi", image=noise(112, 112, n)) for n in range(2)]
    edit = interp.edits.ablate(layer=layer, site="vision")
    edited, unedited = (
        interp.capture(tiny(family), examples, tokens="last", layers="final", edits=edits)
        for edits in (edit, None)
    )
    assert error(*edited.vectors("final")) < 1e-5 < error(*unedited.vectors("final"))


def test_pixels_that_fill_no_patch_lie_in_no_box(checkpoint):
    """As in the real OneVision, whose 27 patches of 14 leave out 6 of a tile's 384 pixels."""
    options = {"size": {"height": 58, "width": 58}, "image_grid_pinpoints": [[58, 116]]}
    model = interp.load_model(checkpoint("llava_onevision"), processor_options=options)
    (layout,) = Encoder(model).encode(interp.Example("a", "Hi", image=noise(116, 58))).layouts
    assert layout.boxes[16:24, 2].tolist() == pytest.approx([14, 28, 42, 56, 72, 86, 100, 114])


def test_knockout_in_paligemma_blocks_the_earlier_text_too(tiny):
    model = tiny("paligemma")
    example = interp.Example("a", "Is it red", image=noise(90, 90), spans={"colour": "red"})
    edit = interp.edits.block_attention(query=[*range(36, 43), 46], key="colour", layers=0)
    after, before = (
        interp.answer_logprobs(model, [example], [[64], [65]], edits=edits)["logprob"].diff()[1]
        for edits in (edit, None)
    )
    table = interp.knockout_sweep(model, example, [[64], [65]], over=["colour"], layers=0).table
    assert table["effect"][0] == pytest.approx(before - after, abs=1e-4)
    with pytest.raises(interp.InputError, match="without token_ids or bos"):
        interp.capture(model, [interp.Example("a", "Hi", bos=True)])


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}, "pan-and-scan"),
        ("llava", {"do_center_crop": False}, "takes only 112x112"),
    ],
)
def test_an_option_that_the_model_cannot_follow_is_refused(checkpoint, family, options, message):
    model = interp.load_model(checkpoint(family), processor_options=options)
    with pytest.raises(interp.InputError, match=message):
        interp.capture(model, [interp.Example("a", "Hi", image=noise(300, 100))])
