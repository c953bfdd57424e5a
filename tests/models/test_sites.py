"""The sites inside a block, against hooks on plain transformers."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import interp
from interp.geometry import area_weights
from interp.models.sites import Site, register_site
from tests import checkpoints
from tests.checkpoints import TEXT_FAMILIES, UNSHARED_FAMILIES, VISION_FAMILIES
from tests.reference import (
    DEVICE,
    MANY,
    error,
    image_examples,
    noise,
    plain_blocks,
    plain_inputs,
    plain_layers,
    text_examples,
)

N_HEADS = 4


def projection(block):
    return "linear_attn.out_proj" if hasattr(block, "linear_attn") else "self_attn.o_proj"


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
    assert "Explore the examples" in interp.make_report(cache).html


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
    with pytest.raises(interp.InputError, match=r"shape \[32\], but a row there has .* \[4, 16\]"):
        interp.capture(model, ["Hi"], edits=interp.edits.add(torch.ones(32), layer=0, site="heads"))
    register_site(Site("mine", projection, "input", n_heads=lambda block, config: 8))
    assert interp.capture(model, ["Hi"], site="mine", out=tmp_path).row_shape == (8, 8)
    register_site(Site("mine", projection, "output"))
    with pytest.raises(interp.CacheError, match="site of that name is now"):
        interp.capture(model, ["Hi"], site="mine", out=tmp_path, overwrite=True)
    with pytest.raises(interp.InputError, match="built-in site"):
        register_site(Site("mlp", "mlp.up_proj"))
    for site, finding in [
        ("attn.out.input", "no such module"),
        ("mlp.up_proj", "and its side"),
        ("router", "no mixture of experts"),
    ]:
        with pytest.raises(interp.InputError, match=finding):
            interp.capture(model, ["Hi"], site=site)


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


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, *VISION_FAMILIES, *UNSHARED_FAMILIES])
def test_heads_and_neurons_are_what_the_last_projections_take(tiny, family):
    model = tiny(family)
    examples = (image_examples() if model.sees else text_examples())[:2]
    cache = interp.capture(model, examples, tokens="all", site=["heads", "neurons"], layers=[0, 3])
    for layer in (0, 3):
        block = plain_blocks(model)[layer]
        linear = [m for m in block.modules() if type(m).__name__ in ("Linear", "Conv1D")]
        into_stream = [m for m in linear if getattr(m, "out_features", getattr(m, "nf", 0)) == 64]
        seen = {}
        hooks = [m.register_forward_pre_hook(partial(keep_input, seen)) for m in into_stream]
        plain_layers(model, examples[1])
        for hook in hooks:
            hook.remove()
        *_, heads, neurons = seen.values()
        stored = cache.read("1", layer, site="heads")
        assert stored.shape[1] == N_HEADS and error(stored.flatten(1), heads) < 1e-4
        assert error(cache.read("1", layer, site="neurons"), neurons) < 1e-4


def keep_input(seen, module, inputs):
    seen[module] = inputs[0].flatten(0, -2).cpu()


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text"])
def test_head_outputs_projected_and_summed_are_the_attention_site(tiny, family):
    model = tiny(family)
    cache = interp.capture(model, text_examples(), tokens="all", site=["heads", "attention"])
    for layer, block in enumerate(plain_blocks(model)):
        weight = block.get_submodule(projection(block)).weight.detach().cpu()
        summed = torch.einsum(
            "thd,whd->tw", cache.vectors(layer), weight.unflatten(1, (N_HEADS, -1))
        )
        assert error(summed, cache.at("attention").vectors(layer)) < 1e-4


def test_heads_of_two_sizes_are_analysed_and_a_module_is_read_where_it_exists(tiny):
    rows = [{"prompt": prompt, "odd": n % 2} for n, prompt in enumerate(MANY[:30])]
    sites = ["heads", "self_attn.q_proj.output", "linear_attn.in_proj_z.input", "residual"]
    cache = interp.capture(tiny("qwen3_5_text"), rows, site=sites)
    assert [cache.shape_at(layer) for layer in (2, 3)] == [(4, 16), (4, 64)]
    assert [cache.at(site).layers for site in sites[1:3]] == [[3], [0, 1, 2]]
    assert len(interp.fit_probes(cache, "odd", baselines=False).curve) == 4
    assert set(interp.similarity_curves(cache)["layer"]) == {0, 1, 2, 3}
    block = plain_blocks(tiny("qwen3_5_text"))[3]
    expected = block.self_attn.q_proj(
        block.input_layernorm(cache.at("residual").vectors(3).to(DEVICE))
    )
    assert error(cache.at(sites[1]).vectors(3), expected.detach().cpu()) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_the_router_site_has_the_logits_and_an_edit_there_changes_the_experts(family, tmp_path):
    tokenizer = checkpoints.make_tokenizer()
    experts = {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 16}
    config = AutoConfig.for_model(family, **checkpoints.text_settings(tokenizer), **experts)
    checkpoints.save(AutoModelForCausalLM, config, tokenizer, tmp_path)
    model = interp.load_model(tmp_path, device=DEVICE)
    example = text_examples()[0]
    with torch.no_grad():
        logits = model.loaded()(**plain_inputs(model, example), output_router_logits=True)
    cache = interp.capture(model, [example], tokens="all", site="router")
    assert error(cache.read("0", 2), logits.router_logits[2].cpu()) < 1e-4
    mlp = plain_blocks(model)[2].mlp
    router = getattr(mlp, "gate", None) or mlp.router
    edit = interp.edits.ablate(layer=2, site="router", neurons=[0, 1, 2])
    edited = interp.capture(model, [example], tokens="all", edits=edit).read("0", 4)
    assert error(edited, plain_layers(model, example)[0][4]) > 1e-3
    with torch.no_grad():
        for parameter in router.parameters():
            parameter[:3] = 0
    assert error(edited, plain_layers(model, example)[0][4]) < 1e-4


@pytest.mark.parametrize("family", ["qwen2", "gemma2"])
def test_an_edit_of_some_heads_or_neurons_leaves_the_others(tiny, family):
    model, example = tiny(family), text_examples()[0]
    source = interp.activations(model, text_examples()[5], layer=1, site="heads", tokens=[7, 8])

    def patched(heads):
        heads[20:22, [3, 0]] = source[:, [3, 0]].to(heads)

    expected = plain_heads(model, example, 1, patched)[1][4]
    for values in (source, source[:, [3, 0]]):
        edit = interp.edits.patch(values, layer=1, heads=[3, 0], tokens=[20, 21])
        got = interp.capture(model, [example], tokens="all", edits=edit).read("0", 4)
        assert error(got, expected) < 1e-4
    edit = interp.edits.ablate(layer=2, neurons=[5, 100], value=[1, 2])
    options = {"tokens": "all", "site": "neurons", "layers": 2}
    before, after, random = (
        interp.capture(model, [example], edits=edits, **options).read("0", 2)
        for edits in (None, edit, interp.edits.random_like(edit))
    )
    assert (after[:, [5, 100]] == torch.tensor([1, 2])).all()
    for rows in (after, random):
        assert ((rows - before).abs().amax(0) > 1e-5).nonzero()[:, 0].tolist() == [5, 100]
    with pytest.raises(interp.InputError, match="are 0 to 3, not 4"):
        interp.capture(model, [example], edits=interp.edits.ablate(layer=1, heads=4))


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_vl", "idefics3"])
def test_the_tower_is_edited_on_both_paths_in_the_regions_with_a_label(tiny, plain, family):
    boxes = [(0, 0, 64, 64), (128, 128, 256, 256), (0, 192, 32, 256)]
    labels = {"thing": ["bus", "car", "bus"]}
    example = interp.Example(
        "a", "Hi", image=noise(256, 256, 0), regions=boxes, region_labels=labels
    )
    model = tiny(family)
    vector = torch.linspace(-2, 2, 32)
    edit = interp.edits.add(vector, layer=1, site="vision", regions="Bus")
    rows = interp.activations(model, example, layer=1, site="vision")
    touched = interp.activations(model, example, layer=1, site="vision", regions=[0, 2])
    is_touched = (rows[:, None] == touched).all(-1).any(1)
    assert is_touched.sum() == (36 + 18 + 4 + 2 if family == "idefics3" else 16 + 8)

    def change(_, inputs, output):
        output[is_touched.view(output.shape[:-1])] += vector.to(output)

    with model.architecture.blocks(model.loaded(), "tower")[0].register_forward_hook(change):
        expected, _ = plain_layers(model, example)
        inputs = plain_inputs(model, example)
        reply = (
            model.loaded().generate(**inputs, max_new_tokens=3, do_sample=False)[0, -3:].tolist()
        )
    for traced in (model, plain(family)):
        examples = [example, replace(example, id="b")]
        cache = interp.capture(traced, examples, tokens="all", edits={"a": edit})
        assert (
            error(cache.read("a", 4), expected[4]) < 1e-4 < error(cache.read("b", 4), expected[4])
        )
        (replied,) = interp.generate(traced, [example], max_new_tokens=3, edits=edit)
        assert list(replied.reply.token_ids) == reply
    tower = interp.capture(model, examples, site="vision", layers=1, edits={"a": edit})
    moved = (tower.read("a", 1) - tower.read("b", 1)).abs().amax(1) > 1
    assert moved.tolist() == is_touched[: len(moved)].tolist()
    with pytest.raises(interp.InputError, match=r"labelled 'tram'\. They have 'bus', 'car'"):
        interp.capture(model, [example], edits=interp.edits.ablate(layer=1, regions="tram"))
