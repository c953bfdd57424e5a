"""The token that is scored is the one that the user meant."""

import numpy as np
import pandas as pd
import pytest
import torch

import interp
from interp.examples import Reply
from tests.encoding.templates import chat
from tests.reference import error, image_examples


@torch.no_grad()
def plain_difference(model, text, first, second):
    logits = model.loaded()(**model.tokenizer(text, return_tensors="pt").to(model.device)).logits
    a, b = (model.tokenizer.encode(answer)[0] for answer in (first, second))
    return float(logits[0, -1, a] - logits[0, -1, b])


@pytest.mark.parametrize(
    ("prompt", "answers", "meant"),
    [
        ("The war lasted from 1732 to 17", ["45", "12"], ["45", "12"]),
        ("Is ice (A) hot or (B) cold? Answer: (", ["A", "B"], ["A", "B"]),
        ("The capital of France is", ["Paris", "Rome"], [" Paris", " Rome"]),
        ("The war lasted from 1732 to 17", [" 45", " 12"], [" 45", " 12"]),
    ],
)
def test_answers_are_spelt_as_the_model_would_write_them(gpt2, prompt, answers, meant):
    expected = plain_difference(gpt2, prompt, *meant)
    assert interp.logit_difference(gpt2, [prompt], answers).item() == pytest.approx(
        expected, abs=1e-3
    )
    example = interp.Example("a", prompt)
    sweep = interp.ablation_sweep(gpt2, example, answers, over="last", layers=12)
    assert f"{meant[0]!r} minus {meant[1]!r}) is {expected:+.2f}" in sweep.note


def test_long_answers_show_the_tokens_that_were_compared(gpt2):
    result = interp.logit_difference(gpt2, ["We flew to"], ["New York", "San Diego"])
    assert "' New' minus ' San' (the answers' first tokens)" in repr(result)
    with pytest.raises(interp.InputError, match="Both answers begin with the token ' New'"):
        interp.logit_difference(gpt2, ["We flew to"], ["New York", "New Delhi"])


def test_a_closed_turn_is_not_scored(tiny):
    example = interp.Example("a", messages=chat("A or B?", "("))
    with pytest.raises(interp.InputError, match="prefill"):
        interp.logit_difference(tiny("qwen2"), [example], ["A", "B"])
    with pytest.raises(interp.InputError, match="prefill"):
        interp.logit_lens(tiny("qwen2"), example)
    answered = interp.Example("a", "A or B?", reply=Reply("A", (32, 258), finished=True))
    with pytest.raises(interp.InputError, match="finished reply"):
        interp.logit_difference(tiny("qwen2"), [answered], ["A", "B"])


@pytest.mark.parametrize("family", ["qwen2", "bloom"])
def test_an_edit_on_the_response_changes_its_first_token_and_replays(tiny, family):
    model = tiny(family)
    toward = model.loaded().get_output_embeddings().weight[70].detach()
    edit = interp.edits.add(1000 * toward, layer="final", tokens="response")
    (answered,) = interp.generate(model, ["Hi"], max_new_tokens=3, edits=edit)
    assert list(answered.reply.token_ids) == [70] * 3
    options = {"tokens": "all", "layers": "final"}
    edited = interp.capture(model, [answered], edits=edit, **options).vectors("final")
    moved = edited - interp.capture(model, [answered], **options).vectors("final")
    assert error(moved[-4:], 1000 * toward.cpu().expand(4, -1)) < 1e-4
    assert moved[:-4].abs().max() < 1e-4


def test_regions_of_the_lens_are_numbers(tiny):
    (example,) = interp.read_examples(image_examples()[:1], grid=(2, 2))
    every = interp.logit_lens(tiny("qwen3_5"), example, regions=True, layers=2)
    first = interp.logit_lens(tiny("qwen3_5"), example, regions=0, layers=2)
    pd.testing.assert_frame_equal(first, every[every["region"] == 0])


def test_one_tokens_values_do_not_patch_every_token(tiny):
    model = tiny("qwen2")
    row = interp.activations(model, interp.Example("a", "Hi"), layer=2, tokens="last")
    with pytest.raises(interp.InputError, match="values for 1 tokens"):
        interp.capture(model, ["Ho"], edits=interp.edits.patch(row, layer=2))


def test_numpy_region_numbers_sweep_as_pythons_do(tiny):
    (example,) = interp.read_examples(image_examples()[:1], grid=(2, 2))
    tables = [
        interp.ablation_sweep(tiny("qwen3_5"), example, ["A", "B"], over=over, layers=1).table
        for over in ([0, 2], list(np.flatnonzero([1, 0, 1, 0])))
    ]
    assert tables[0].equals(tables[1])


def test_a_figure_names_the_column_that_it_shows(gpt2):
    source, into = (
        interp.Example(city, f"Now {city} is the capital of") for city in ("Paris", "Rome")
    )
    table = interp.patching_sweep(gpt2, source, into, ["France", "Italy"], layers=[0]).table
    figure = interp.figures.effects(table.assign(recovered=table["effect"]), into, "recovered")
    labels = " ".join(axes.get_ylabel() + axes.get_xlabel() for axes in figure.axes)
    assert "recovered" in labels and "random" not in labels
