"""Choosing heads, and adding up what they write."""

import pytest
import torch

import interp
from tests.reference import MANY


@pytest.mark.parametrize(
    ("family", "path"),
    [("qwen2", "model.layers.{}.self_attn.o_proj"), ("gpt2", "transformer.h.{}.attn.c_proj")],
)
def test_the_sum_is_what_those_heads_write_in_plain_passes(tiny, family, path):
    model = tiny(family)
    heads = [(2, 1), (0, 0), (2, 3)]
    expected = 0
    for layer, head in heads:
        project = model.module.get_submodule(path.format(layer))
        weight = project.weight if family == "qwen2" else project.weight.T
        inputs = []
        with (
            project.register_forward_pre_hook(lambda _, x, into=inputs: into.append(x[0][0, -1])),
            torch.no_grad(),
        ):
            for text in MANY[:5]:
                model.module(model.tokenizer(text, return_tensors="pt").input_ids.to(model.device))
        columns = torch.arange(weight.shape[1]).view(4, -1)[head]
        expected += weight[:, columns].detach() @ torch.stack(inputs).mean(0)[columns]
    examples = interp.read_examples(MANY[:5], chat=False)
    vector = interp.sum_of_heads(model, interp.capture(model, examples, site="heads"), heads)
    torch.testing.assert_close(vector, expected.cpu(), atol=1e-5, rtol=1e-4)
    with pytest.raises(interp.InputError, match="was fitted on"):
        interp.steering_sweep(model, examples, {1: vector}, answers=["a"])


def test_heads_that_pass_a_norm_are_refused(tiny):
    cache = interp.capture(tiny("gemma3"), MANY[:2], site="heads")
    with pytest.raises(interp.InputError, match="do not add up"):
        interp.sum_of_heads(tiny("gemma3"), cache, [(1, 0)])


def test_top_heads_follow_the_table_and_are_measured_again_on_other_examples(tiny):
    model = tiny("qwen2")
    sweep = interp.ablation_sweep(model, MANY[:4], ["a", "b"], site="heads")
    effects = sweep.table.set_index(["layer", "head"])["effect"]
    assert sweep.top_heads(3) == effects.nlargest(3).index.tolist()
    assert sweep.top_heads(2, lowest=True) == effects.nsmallest(2).index.tolist()
    examples = interp.read_examples([{"word": word} for word in "abcdef"], template="Say {word}.")
    first, second = interp.capture(model, examples, site="pattern").split(1, 1)
    chosen = interp.rank_heads(first, "word").top_heads(2)
    again = interp.rank_heads(second, "word", only=chosen).table
    whole = interp.rank_heads(second, "word").table.set_index(["layer", "head"])
    assert again["attention"].tolist() == whole.loc[chosen, "attention"].tolist()
