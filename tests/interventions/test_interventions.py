"""Edits against plain hooks, and patching against TransformerLens."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from sklearn.linear_model import LogisticRegression

import interp
from interp import edits
from interp.geometry import grid_boxes
from interp.interventions.comparisons import compare_erasure
from tests.reference import error, image_examples, noise, plain_inputs, plain_layers, text_examples

VECTOR = torch.randn(64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5", "qwen3_vl", "gemma3", "stablelm"])
def test_edits_match_plain_hooks_and_touch_no_other_example(tiny, family):
    model = tiny(family)
    first = image_examples()[0] if model.sees else text_examples()[0]
    examples = [replace(first, id=name) for name in ("plain", "edited", "other")]
    at = [110, 112]  # inside the image, where there is one
    own = [
        edits.ablate(layer=1, tokens=at),
        edits.add(VECTOR, layer=1),
        edits.patch(VECTOR.repeat(2, 1), layer=4, tokens=at),
    ]
    cache = interp.capture(model, examples, tokens="all", edits={"edited": own, "other": own[0]})

    def change(layer, hidden, n_edits):
        if layer == 1:
            hidden[at] = 0
            hidden += VECTOR.to(hidden) * (n_edits > 1)
        if layer == 4 and n_edits > 2:
            hidden[at] = VECTOR.to(hidden)

    for name, n_edits in (("plain", 0), ("edited", 3), ("other", 1)):
        expected, _ = plain_layers(
            model, first, n_edits and (lambda k, h, n=n_edits: change(k, h, n))
        )
        for layer in cache.layers:
            assert error(cache.read(name, layer), expected[layer]) < 1e-4, (name, layer)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "idefics3", "gemma3"])
def test_region_patching_matches_plain_hooks_in_every_view(tiny, family):
    model, boxes = tiny(family), grid_boxes(2, 2, box=(0, 0, 256, 256))
    source, into = (
        interp.Example(n, "Which?", image=noise(256, 256, n), regions=boxes) for n in (1, 2)
    )
    table = interp.patching_sweep(model, source, into, ("!", "?")).table.set_index(
        ["layer", "place"]
    )
    rows = interp.capture(model, [into], tokens="all", layers=[0]).table()
    at = rows.query("x1 > 128.01 and y0 < 127.99")["position"].tolist()
    assert family != "idefics3" or len(at) == 6 * 6 + 2 * 2
    theirs, a, b = (
        plain_layers(model, source)[0],
        *model.tokenizer.convert_tokens_to_ids(["!", "?"]),
    )
    for layer in range(5):

        def change(k, hidden, layer=layer):
            if k == layer:
                hidden[at] = theirs[layer][at].to(hidden)

        logits = plain_layers(model, into, change)[1][-1]
        assert table.loc[(layer, 1), "logit_difference"] == pytest.approx(
            float(logits[a] - logits[b]), abs=1e-4
        )
    assert table["effect"].abs().max() > 1e-3


def test_patching_real_gpt2_matches_transformer_lens(gpt2):
    from transformer_lens.model_bridge import TransformerBridge

    text = "When Mary and John went to the store, {} gave a drink to"
    source, into = (interp.Example(name, text.format(name)) for name in ("John", "Mary"))
    sweep = interp.patching_sweep(gpt2, source, into, ("Mary", "John"), layers=[0, 5, 9, 12])
    bridge = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
    clean, corrupt = (plain_inputs(gpt2, example)["input_ids"].cpu() for example in (source, into))
    mary, john = gpt2.tokenizer(" Mary John")["input_ids"]
    with torch.no_grad():
        _, cached = bridge.run_with_cache(clean)
        for row in sweep.table.query("place in (1, 9, 10, 13)").itertuples():
            name = (
                f"blocks.{row.layer}.hook_resid_pre"
                if row.layer < 12
                else "blocks.11.hook_resid_post"
            )

            def put(value, hook, name=name, at=row.place):
                value[:, at] = cached[name][:, at]

            logits = bridge.run_with_hooks(corrupt, fwd_hooks=[(name, put)])[0, -1]
            assert row.logit_difference == pytest.approx(
                float(logits[mary] - logits[john]), abs=1e-3
            )
    assert sweep.table.query("layer == 0 and place == 9")["recovered"].item() == pytest.approx(
        1, abs=1e-3
    )
    backwards = interp.patching_sweep(gpt2, source, into, ("John", "Mary"), layers=[0])
    assert "cannot do this task" in backwards.note and "recovered" not in backwards.table


def shape(colour):
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((16, 144, 240, 368), fill=colour)
    boxes = grid_boxes(1, 2, box=(0, 0, 512, 512))
    return interp.Example(
        colour, "What colour is the circle? Answer in one word.", image=image, regions=boxes
    )


def test_patching_the_shape_flips_real_smolvlms_answer_and_patching_elsewhere_does_not(smolvlm):
    red, blue, patches = shape("red"), shape("blue"), {}
    for region in range(2):
        values = interp.activations(smolvlm, red, layer=0, regions=region)
        patches[str(region)] = edits.patch(values, layer=0, regions=region)
    examples = [replace(blue, id=name) for name in ("none", *patches)]
    said = [
        e.reply.text.strip(" .")
        for e in interp.generate(smolvlm, examples, max_new_tokens=2, edits=patches)
    ]
    assert said == ["Blue", "Red", "Blue"]


def test_a_random_edit_moves_each_token_as_far(tiny):
    model, example, edit = tiny("qwen2"), text_examples()[0], edits.ablate(layer=2, tokens=[5, 6])
    plain, edited, random = (
        interp.capture(model, [example], tokens="all", edits=own).read("0", 2)
        for own in (None, edit, edits.random_like(edit))
    )
    torch.testing.assert_close((random - plain).norm(dim=1), (edited - plain).norm(dim=1))
    assert torch.cosine_similarity(random - plain, edited - plain)[[5, 6]].abs().max() < 0.5


def labelled(n=2000):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list(["abcdm", "mwxyz"][index % 2]), 6)) for index in range(n)]
    return [
        interp.Example(i, word, labels={"side": i % 2}, chat=False) for i, word in enumerate(words)
    ]


def test_after_leace_a_fresh_probe_is_at_chance(tiny):
    model, examples = tiny("qwen2"), labelled()
    cache = interp.capture(model, examples)
    edit = edits.erase(interp.fit_eraser(cache, "side", layer=2), layer=2, tokens="last")
    scores = []
    for own in (None, edit):
        x, rows = interp.capture(model, examples, edits=own).read_layer(2)
        scores.append(LogisticRegression(max_iter=1000).fit(x, rows["side"]).score(x, rows["side"]))
    assert scores[0] > 0.95 and scores[1] == pytest.approx(0.5, abs=0.05)
    table = (
        compare_erasure(model, examples, "side", layer=2, n_replies=0)
        .probes.query("layer == 2")
        .set_index("variant")
    )
    assert table.loc["edit", "high"] < 0.75 < 0.9 < table.loc["random", "low"]
    x, rows = cache.read_layer(2)
    expected = x[rows["side"].to_numpy() == 1].mean(0) - x[rows["side"].to_numpy() == 0].mean(0)
    torch.testing.assert_close(interp.mean_difference(cache, "side", 1, 0, layer=2), expected)


@pytest.mark.parametrize("family", ["qwen3_5", "gpt2", "stablelm"])
def test_the_lens_at_the_last_layer_is_the_models_own_prediction(tiny, family):
    model, example = tiny(family), text_examples()[0]
    lens, expected = (
        interp.logit_lens(model, example),
        plain_layers(model, example)[1][-1].softmax(-1).topk(5).values,
    )
    for layer, equal in ((4, True), ("final", True), (1, False)):
        assert (
            np.allclose(lens[lens["layer"] == layer]["probability"], expected, atol=1e-5) == equal
        )


@pytest.mark.parametrize("family", ["qwen2", "bloom"])
@pytest.mark.parametrize("layer", [2, "all"])
def test_projecting_out_matches_plain_hooks(tiny, family, layer):
    model, example = tiny(family), text_examples()[0]
    other = VECTOR.roll(1)
    edit = edits.project_out(torch.stack([VECTOR, other, VECTOR - 2 * other]), layer=layer)
    basis = torch.linalg.qr(torch.stack([VECTOR, other], 1)).Q

    def change(k, hidden):
        if layer in (k, "all"):
            hidden -= hidden @ (basis @ basis.T).to(hidden)

    expected, logits = plain_layers(model, example, change)
    cache = interp.capture(model, [example], tokens="all", edits=edit)
    for k in cache.layers:
        assert error(cache.read("0", k), expected[k]) < 1e-4
    assert ((cache.read("0", 4) @ VECTOR).abs().max() < 1e-3) == (layer == "all")
    (replied,) = interp.generate(model, [example], max_new_tokens=2, edits=edit)
    assert replied.reply.token_ids[0] == logits[-1].argmax()
    with pytest.raises(interp.InputError, match="width 63"):
        interp.capture(model, [example], edits=edits.project_out(VECTOR[1:]))


def test_the_lens_follows_a_words_probability_and_rank(tiny):
    model, example = tiny("qwen2"), text_examples()[0]
    lens = interp.lens_analysis(model, example, words=[[40], "x"])
    expected = plain_layers(model, example)[1][-1].softmax(-1)
    (line,) = lens.table.query("layer == 'final' and word == '[40]'").itertuples()
    assert line.probability == pytest.approx(float(expected[40]), abs=1e-6)
    assert line.rank == expected.argsort(descending=True).tolist().index(40) + 1
    assert len(lens.table) == 2 * 6 and lens.figure.axes


def test_masks_are_drawn_as_masks_over_a_photo_that_stays_visible(tiny):
    y, x = np.mgrid[:256, :256]
    masks = [np.hypot(x - 100, y - 100) < 80, x + y > 400]
    examples = [
        interp.Example(
            n, "Hi", image=noise(256, 256, n), regions=masks, region_labels={"kind": ["a", "b"]}
        )
        for n in range(4)
    ]
    model = tiny("qwen3_5")
    cache = interp.capture(model, examples)
    for figure in (
        interp.lens_analysis(model, examples[0], regions=True, words="a").figure,
        interp.lens_analysis(model, examples[0], regions=["a", "b"]).figure,
        interp.figures.heatmaps(cache, "0", 0),
    ):
        photo, values = figure.axes[1].images
        assert (~values.get_array().mask).mean() == pytest.approx(np.sum(masks) / 256**2, abs=0.01)
        assert values.get_alpha() < 0.8 and photo.get_array().std() > 0
    head = interp.fit_probes(cache, "kind", layers=1, baselines=False).best
    drawn = head.draw(cache, "0").axes[1].images[1].get_array()[30::60, 30::60]
    np.testing.assert_allclose(drawn.ravel(), head(cache.read("0", 1))[:, 1], atol=1e-6)
    assert interp.lens_analysis(model, examples[0], tokens="image").figure.axes
