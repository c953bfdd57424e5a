"""A site of another shape needs one registration, and then works everywhere."""

from dataclasses import replace

import pytest
import torch

import interp
from interp.geometry import area_weights
from interp.models.sites import Site, register_site
from tests.reference import error, image_examples, plain_blocks, plain_layers, text_examples

N_HEADS = 4


def projection(block):
    return "linear_attn.out_proj" if hasattr(block, "linear_attn") else "self_attn.o_proj"


@pytest.fixture(autouse=True)
def registered():
    """Each head's output, before the projection: [head, 16] in all these models."""
    register_site(Site("heads", projection, "input", lambda config: (N_HEADS, 16)))


def plain_heads(model, example, layer, change=lambda heads: None):
    """That site as [token, head, 16], and every layer of the stream, from hooks."""
    seen = []

    def hook(_, inputs):
        heads = inputs[0][0].unflatten(-1, (N_HEADS, 16))
        change(heads)
        seen.append(heads.cpu().clone())

    block = plain_blocks(model)[layer]
    with block.get_submodule(projection(block)).register_forward_pre_hook(hook):
        layers, _ = plain_layers(model, example)
    return seen[0], layers


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text", "gemma2"])
def test_it_is_captured_stored_read_and_pooled_beside_the_others(tiny, family, tmp_path):
    model, examples = tiny(family), text_examples()
    options = {"tokens": "all", "layers": [1], "site": ["mlp", "heads", "residual", "attention"]}
    interp.capture(model, examples, out=tmp_path, **options)
    cache = interp.open_cache(tmp_path).at("heads")
    pooled = interp.capture(model, examples, pool="mean", **options).at("heads")
    assert cache.row_shape == (N_HEADS, 16)
    for index, example in enumerate(examples):
        expected, layers = plain_heads(model, example, 1)
        assert error(cache.read(example.id, 1), expected) < 1e-4
        assert error(cache.read(example.id, 1, site="residual"), layers[1]) < 1e-4
        assert error(cache.vectors(1, pool="mean")[index], expected[1:].mean(0)) < 1e-4
        assert error(pooled.read(example.id, 1)[0], expected[1:].mean(0)) < 1e-4


def test_it_is_pooled_onto_regions_and_analysed(tiny):
    model = tiny("idefics3")
    boxes = [(0, 0, 90, 90), (50, 20, 200, 200), (0, 100, 30, 130), (9, 9, 20, 200)]
    examples = [
        replace(example, regions=boxes, region_labels={"kind": list("abab")}, group=example.id)
        for example in image_examples()[:4]
    ]
    cache = interp.capture(model, examples, site="heads", layers=[2])
    heads = plain_heads(model, examples[1], 2)[0][cache.select("1").table()["position"].tolist()]
    expected = torch.einsum("rt,thd->rhd", area_weights(boxes, cache.token_boxes("1")), heads)
    pooled = interp.capture(model, examples, site="heads", layers=[2], pool="regions")
    assert error(cache.regions("1", 2), expected) < 1e-4
    assert error(pooled.regions("1", 2), expected) < 1e-4
    cosines = torch.cosine_similarity(expected.flatten(1)[:, None], expected.flatten(1), dim=2)
    torch.testing.assert_close(interp.region_similarity(cache, "1", 2), cosines)
    assert "a-b" in set(interp.similarity_curves(cache)["measure"])
    assert interp.layer_cka(cache).loc[2, 2] == pytest.approx(1)
    assert interp.fit_probes(cache, "kind", baselines=False).best.weight.shape == (2, N_HEADS * 16)
    assert interp.mean_difference(cache, "kind", "a", "b", layer=2).shape == (N_HEADS, 16)
    head = interp.fit_probes(cache, "kind", baselines=False).best
    assert head(cache.regions("1", 2)).allclose(head(expected.flatten(1)), atol=1e-3)
    eraser = interp.fit_eraser(cache, "kind", layer=2)
    edit = interp.edits.erase(eraser, layer=2)
    erased = interp.capture(model, examples, site="heads", layers=[2], edits=edit)
    assert error(erased.vectors(2).flatten(1), eraser(cache.vectors(2).flatten(1).double())) < 1e-3
    assert "Explorer" in interp.make_report(cache).html


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text", "gemma2"])
def test_it_is_edited(tiny, family):
    model = tiny(family)
    source, example = text_examples()[5], text_examples()[0]
    row = torch.randn(N_HEADS, 16, generator=torch.Generator().manual_seed(0))
    values = interp.activations(model, source, layer=1, site="heads", tokens=[7, 8])
    edits = [
        interp.edits.add(row, layer=1, site="heads"),
        interp.edits.patch(values, layer=1, site="heads", tokens=[20, 30]),
    ]

    def change(heads):
        heads += row.to(heads)
        heads[[20, 30]] = plain_source[[7, 8]].to(heads)

    plain_source = plain_heads(model, source, 1)[0]
    expected = plain_heads(model, example, 1, change)[1]["final"]
    examples = [example, replace(example, id="unedited")]
    cache = interp.capture(model, examples, tokens="all", edits={"0": edits})
    assert error(cache.read("0", "final"), expected) < 1e-4
    assert error(cache.read("unedited", "final"), expected) > 0.1


def test_a_wrong_shape_or_path_is_refused(tiny, tmp_path):
    model = tiny("qwen2")
    interp.capture(model, ["Hi"], site="heads", out=tmp_path)
    with pytest.raises(interp.InputError, match=r"shape \[32\], but a row there has .* \[4, 16\]"):
        interp.capture(model, ["Hi"], edits=interp.edits.add(torch.ones(32), layer=0, site="heads"))
    register_site(Site("heads", projection, "input", lambda config: (N_HEADS, 8)))
    with pytest.raises(interp.InputError, match=r"not a row of shape \[4, 8\]"):
        interp.capture(model, ["Hi"], site="heads")
    with pytest.raises(interp.CacheError, match="site of that name is now"):
        interp.capture(model, ["Hi"], site="heads", out=tmp_path)
    register_site(Site("heads", projection, "output", lambda config: (N_HEADS, 16)))
    with pytest.raises(interp.CacheError, match="site of that name is now"):
        interp.capture(model, ["Hi"], site="heads", out=tmp_path, overwrite=True)
    with pytest.raises(interp.InputError, match="built-in site"):
        register_site(Site("mlp", "mlp.up_proj"))
    register_site(Site("heads", "attn.out"))
    with pytest.raises(interp.InputError, match=r"no module 'attn.out'"):
        interp.capture(model, ["Hi"], site="heads")


def test_an_edit_need_not_be_affine(tiny):
    class Clamp:
        parameters = ("clamp", 0.1)

        def __call__(self, rows, chosen):
            return rows.clamp(-0.1, 0.1)

        def n_tokens(self, row_shape):
            return None

    model, example = tiny("qwen2"), text_examples()[0]
    edit = interp.edits.Edit(Clamp(), layer=2, site="heads")
    expected = plain_heads(model, example, 2, lambda heads: heads.clamp_(-0.1, 0.1))[1][4]
    assert (
        error(interp.capture(model, [example], tokens="all", edits=edit).read("0", 4), expected)
        < 1e-4
    )
    assert error(plain_layers(model, example)[0][4], expected) > 0.01
