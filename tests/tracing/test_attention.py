"""Attention patterns and blocked attention, against transformers' eager attention."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import pytest
import torch

import interp
from interp import edits
from interp.geometry import overlaps
from interp.tracing import patterns, run
from tests.checkpoints import TEXT_FAMILIES, VISION_FAMILIES
from tests.reference import (
    DEVICE,
    INSTRUCTIONS,
    error,
    image_examples,
    noise,
    plain_blocks,
    plain_inputs,
    plain_layers,
    text_examples,
)


@pytest.fixture(scope="module")
def eager(checkpoint):
    @cache
    def load(family):
        model = interp.load_model(checkpoint(family), device=DEVICE)
        model.loaded().set_attn_implementation("eager")
        return model

    return load


@torch.no_grad()
def eager_patterns(model, example):
    """For each layer with softmax attention, [token, head, key]."""
    output = model.loaded()(**plain_inputs(model, example), output_attentions=True)
    return [weights[0].transpose(0, 1).cpu() for weights in output.attentions]


@pytest.mark.parametrize("family", [*TEXT_FAMILIES, *VISION_FAMILIES, "stablelm"])
def test_patterns_are_those_of_eager_attention(tiny, eager, family, monkeypatch):
    monkeypatch.setattr(run, "tokens_per_pass", lambda model: 200)
    monkeypatch.setattr(patterns, "_WEIGHTS_AT_ONCE", 2**16)
    model = tiny(family)
    examples = image_examples()[:3] if model.sees else text_examples()
    whole, last = (
        interp.capture(model, examples, tokens=t, site="pattern") for t in ("all", "last")
    )
    for example in examples:
        expected = eager_patterns(eager(family), example)
        for layer, pattern in zip(whole.layers, expected, strict=True):
            torch.testing.assert_close(
                whole.attention(example.id, layer), pattern, atol=1e-4, rtol=0
            )
            torch.testing.assert_close(
                last.attention(example.id, layer), pattern[-1:], atol=1e-4, rtol=0
            )


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "mistral"])
def test_the_plain_path_gives_the_same_patterns(plain, eager, family):
    examples = image_examples()[:2] if plain(family).sees else text_examples()
    cache = interp.capture(plain(family), examples, tokens=[3, 30], site=["pattern", "residual"])
    expected = eager_patterns(eager(family), examples[1])[-1][[3, 30]]
    torch.testing.assert_close(cache.attention("1", 3), expected, atol=1e-4, rtol=0)


def test_patterns_are_summed_onto_regions_and_spans_before_or_after_storage(tiny, eager, tmp_path):
    boxes = torch.tensor([(0.0, 0, 100, 256), (100, 0, 256, 256), (20, 30, 40, 50)])
    spans = {"colour": "red", "both": ["Is", "bus"]}
    example = interp.Example(
        "a", "Is it a red bus?", image=noise(256, 256, 0), regions=boxes, spans=spans
    )
    model = tiny("idefics3")
    expected = eager_patterns(eager("idefics3"), example)[2][-1]
    interp.capture(model, [example], tokens="last", out=tmp_path)
    interp.capture(model, [example], tokens="last", site="pattern", layers=2, out=tmp_path)
    cache = interp.concat([interp.capture(model, [example], tokens="last", out=tmp_path, layers=1)])
    assert cache.sites == ["residual"]
    cache = interp.concat([interp.open_cache(tmp_path)])
    keys = cache.keys("a")
    visual = keys.dropna(subset="x0")
    token_boxes = torch.tensor(visual[["x0", "y0", "x1", "y1"]].to_numpy())
    shares = overlaps(boxes, token_boxes) / (token_boxes[:, 2:] - token_boxes[:, :2]).prod(1)
    on_regions = expected[:, visual.index] @ shares.T.float()
    torch.testing.assert_close(on_regions[:, :2].sum(1), expected[:, visual.index].sum(1))
    text = "".join(keys["token_text"].where(keys["token_text"].str.len() == 1, "_"))
    red, first, bus = (text.index(word) for word in ("red", "Is", "bus"))
    in_spans = [[red, red + 1, red + 2], [first, first + 1, bus, bus + 1, bus + 2]]
    on_spans = torch.stack([expected[:, positions].sum(1) for positions in in_spans], dim=1)
    for onto, sums in (("regions", on_regions), ("spans", on_spans)):
        summed = interp.capture(model, [example], tokens="last", site="pattern", onto=onto)
        for got in (
            cache.attention("a", 2, onto=onto)[0],
            summed.attention("a", 2, onto=onto)[0],
            interp.attention(model, example, onto=onto)[2, :, 0],
        ):
            torch.testing.assert_close(got, sums, atol=1e-5, rtol=0)
        with pytest.raises(interp.InputError, match=f"summed onto {onto}"):
            summed.attention("a", 2)


def test_a_layer_without_softmax_attention_says_so(tiny):
    example = text_examples()[0]
    for attempt in (
        lambda: interp.attention(tiny("qwen3_5_text"), example, layers=[1, 3]),
        lambda: interp.capture(tiny("qwen3_5_text"), [example], site="pattern", layers=1),
        lambda: interp.capture(
            tiny("qwen3_5_text"), [example], edits=edits.block_attention(key=3, layers=1)
        ),
        lambda: interp.attention(tiny("bloom"), example),
    ):
        with pytest.raises(interp.InputError, match="no softmax attention"):
            attempt()


def masked(model, layers, heads, queries, keys):
    """Hooks that add to the mask of eager attention."""

    def change(module, inputs, named):
        mask = named["attention_mask"].repeat(1, 4, 1, 1)
        for head in heads:
            mask[0, head, queries, keys] = -torch.inf
        return inputs, {**named, "attention_mask": mask}

    hooks = ExitStack()
    for layer in layers:
        attention = plain_blocks(model)[layer].self_attn
        hooks.enter_context(attention.register_forward_pre_hook(change, with_kwargs=True))
    return hooks


@pytest.mark.parametrize("family", ["qwen2", "mistral", "qwen3_5", "gemma3"])
@pytest.mark.parametrize("on_tree", [True, False])
def test_blocked_attention_is_a_changed_mask_in_captures_and_replies(
    tiny, plain, eager, family, on_tree
):
    model = (tiny if on_tree else plain)(family)
    example = image_examples()[0] if model.sees else interp.Example("0", INSTRUCTIONS)
    layers = [3] if family == "qwen3_5" else [1, 3]
    n_tokens = plain_inputs(model, example)["input_ids"].shape[1]
    queries, keys = slice(n_tokens - 12, None), slice(2, n_tokens - 14)
    edit = edits.block_attention(query=queries, key=keys, layers=layers, heads=[0, 1, 3])
    with masked(eager(family), layers, [0, 1, 3], queries, keys):
        expected, _ = plain_layers(eager(family), example)
        options = {"max_new_tokens": 5, "do_sample": False, "use_cache": False}
        reply = eager(family).loaded().generate(**plain_inputs(model, example), **options)
    examples = [example, replace(example, id="free")]
    cache = interp.capture(
        model, examples, tokens="all", site=["residual", "pattern"], edits={"0": edit}
    )
    assert error(cache.read("0", 4), expected[4]) < 1e-4 < error(cache.read("free", 4), expected[4])
    assert (cache.attention("0", 3)[-1, :, keys].sum(1) > 0).tolist() == [False, False, True, False]
    replies = interp.generate(model, examples, max_new_tokens=5, edits={"0": edit})
    assert list(replies[0].reply.token_ids) == reply[0, n_tokens:].tolist()


def test_a_query_with_no_key_left_sees_nothing_of_the_future(tiny):
    edit = edits.block_attention(query=[0, 1], key=[0, 1], layers=0)
    cache = interp.capture(tiny("qwen2"), ["Hi"], tokens="all", site="heads", edits=edit)
    assert cache.read("0", 0).flatten(1).any(1).tolist()[:3] == [False, False, True]
