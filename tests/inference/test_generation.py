"""Batched replies equal transformers' own greedy ones, and can be replayed."""

from dataclasses import replace

import pytest
import torch
from transformers import GenerationConfig

import interp
from interp.inference import generation
from tests.checkpoints import VISION_FAMILIES
from tests.reference import error, image_examples, plain_blocks, plain_inputs, text_examples


def plain_reply(model, example, n_tokens, stop, **options):
    inputs = plain_inputs(model, example)
    settings = GenerationConfig(
        do_sample=False,
        max_new_tokens=n_tokens,
        eos_token_id=sorted(stop),
        pad_token_id=0,
        repetition_penalty=1.0,
        **options,
    )
    output = model.loaded().generate(**inputs, generation_config=settings)
    return output if options else tuple(output[0, inputs["input_ids"].shape[1] :].tolist())


@pytest.mark.parametrize(
    "family", ["qwen2", "gpt2", "mistral", "stablelm", "vipllava", *VISION_FAMILIES]
)
def test_batched_replies_equal_one_at_a_time(tiny, family, monkeypatch):
    model = tiny(family)
    examples = [*image_examples(), interp.Example("words", "Hi")] if model.sees else text_examples()
    # A token from the middle of one reply ends replies at different steps.
    stop = {plain_reply(model, examples[1], 6, {256})[-1], 256}
    monkeypatch.setattr(generation, "_stop_tokens", lambda _: stop)
    replied = interp.generate(model, examples, max_new_tokens=70)
    assert [e.reply.token_ids for e in replied] == [
        plain_reply(model, e, 70, stop) for e in examples
    ]
    assert all(e.reply.finished == (e.reply.token_ids[-1] in stop) for e in replied)


def test_real_replies_match_and_end_with_the_turn(smollm):
    examples = [
        interp.Example(n, p) for n, p in enumerate(["Say hi.", "What is the capital of France?"])
    ]
    replied = interp.generate(smollm, examples, max_new_tokens=16)
    assert [e.reply.token_ids for e in replied] == [
        plain_reply(smollm, e, 16, {2}) for e in examples
    ]
    assert "Paris" in replied[1].reply.text and replied[1].reply.finished


@pytest.mark.parametrize("family", ["qwen2", "stablelm"])
def test_a_checkpoints_repetition_penalty_is_ignored(tiny, checkpoint, family):
    model = interp.load_model(checkpoint(family))
    model.loaded().generation_config.repetition_penalty = 5.0
    (replied,) = interp.generate(model, ["Hello"], max_new_tokens=40)
    assert replied.reply.token_ids == plain_reply(tiny(family), replied, 40, {256, 258})


def test_a_reply_is_replayed_and_probed_token_by_token(tiny):
    model = tiny("qwen3_5")
    examples = [
        replace(e, labels={"odd": n % 2}, group=n // 2, id=n, prefill=f"Number {n}:" * (n > 4))
        for n, e in enumerate(image_examples() * 2)
    ]
    replied = interp.generate(model, examples, max_new_tokens=12)
    cache = interp.capture(model, replied, tokens="response")
    assert cache.example("1").reply == replied[1].reply
    assert tuple(cache.select("1").table()["token_id"]) == replied[1].reply.token_ids
    steps = plain_reply(
        model, examples[1], 12, {256}, output_hidden_states=True, return_dict_in_generate=True
    )
    assert (
        error(cache.read("1", 2)[:-1], torch.cat([s[2][0] for s in steps.hidden_states[1:]]).cpu())
        < 1e-4
    )
    head = interp.fit_probes(cache, "odd", layers=[2], baselines=False).best
    assert head.outputs(cache).shape == (sum(len(e.reply.token_ids) for e in replied), 2)


@pytest.mark.parametrize("family", ["qwen3_5_text", "stablelm", "bloom", "opt", "vipllava"])
def test_steering_acts_at_every_step(tiny, family):
    model = tiny(family)
    example = image_examples()[0] if model.sees else text_examples()[0]
    vector = 3 * torch.randn(64, generator=torch.Generator().manual_seed(0))
    (steered,) = interp.generate(
        model, [example], max_new_tokens=20, edits=interp.edits.add(vector, layer=2)
    )
    unsteered = plain_reply(model, example, 20, {256, 258})
    with plain_blocks(model)[2].register_forward_pre_hook(
        lambda _, x: (x[0] + vector.to(x[0]), *x[1:])
    ):
        assert steered.reply.token_ids == plain_reply(model, example, 20, {256, 258}) != unsteered


def test_replay_puts_an_edit_on_the_last_token_where_generation_did(tiny):
    model, edit = tiny("qwen2"), interp.edits.ablate(layer=1, tokens="last", value=1.0)
    replied = interp.generate(model, ["Hello"], max_new_tokens=3, edits=edit)
    rows = interp.capture(model, replied, tokens="all", edits=edit).read("0", 1)
    assert (rows == 1).all(1).nonzero().flatten().tolist() == [len(rows) - 4]
    with pytest.raises(interp.InputError, match="positions in order"):
        interp.capture(model, replied, edits=interp.edits.patch(rows[:2], layer=1, tokens=[7, 3]))


def test_weights_changed_after_decoding_are_the_ones_used(checkpoint):
    model = interp.load_model(checkpoint("qwen2"))
    (before,) = interp.generate(model, ["Hello"], max_new_tokens=12)
    model.module.model.layers[0].mlp.up_proj.weight.data *= -3
    (after,) = interp.generate(model, ["Hello"], max_new_tokens=12)
    assert (
        after.reply.token_ids == plain_reply(model, after, 12, {256, 258}) != before.reply.token_ids
    )


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5", "gemma3"])
def test_the_plain_path_and_the_tree_give_the_same_edited_replies(tiny, plain, family):
    examples = image_examples()[:2] if tiny(family).sees else text_examples()[:2]
    vector = torch.randn(64, generator=torch.Generator().manual_seed(0))
    replies = set()
    for edit in (
        None,
        interp.edits.add(vector, layer=1, tokens="response"),
        interp.edits.add(vector, layer=1, tokens="last"),
        interp.edits.add(vector, layer="final"),
        [interp.edits.ablate(layer=3, site="mlp"), interp.edits.ablate(layer=3, site="attention")],
    ):
        on_tree, on_plain_path = (
            tuple(e.reply for e in interp.generate(model, examples, max_new_tokens=9, edits=edit))
            for model in (tiny(family), plain(family))
        )
        assert on_tree == on_plain_path
        replies.add(on_tree)
    assert len(replies) >= 4
