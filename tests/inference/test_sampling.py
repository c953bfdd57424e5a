"""Samples follow the model's distribution, and depend only on the seed, their id and number."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

import interp
from tests.reference import error, image_examples, plain_inputs, plain_layers, text_examples

PROMPT = interp.Example("a", "Hello")


def p_value(token_ids, probabilities):
    """Tokens that are expected fewer than five times count as one."""
    counts = torch.bincount(torch.tensor(token_ids), minlength=len(probabilities)).double()
    expected = probabilities.double() / probabilities.double().sum() * len(token_ids)
    assert not counts[expected == 0].any()
    bins = [[*x[expected >= 5], x[expected < 5].sum()] for x in (counts, expected)]
    observed, expected = (torch.stack(x)[torch.stack(bins[1]) > 0] for x in bins)
    return chisquare(observed, expected).pvalue


@torch.no_grad()
def transformers_distribution(model, **options):
    options = {"top_k": 0, "temperature": 1.0, **options}
    output = model.loaded().generate(
        **plain_inputs(model, PROMPT),
        do_sample=True,
        max_new_tokens=1,
        output_scores=True,
        return_dict_in_generate=True,
        **options,
    )
    return output.scores[0][0].softmax(-1).cpu()


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.5}, {"top_k": 7}, {"top_p": 0.4, "temperature": 1.5}]
)
def test_first_tokens_pass_a_chi_squared_test(tiny, options):
    model = tiny("qwen2")
    samples = interp.generate(model, [PROMPT], n=2000, max_new_tokens=1, **options)
    drawn = [sample.reply.token_ids[0] for sample in samples]
    assert p_value(drawn, transformers_distribution(model, **options)) > 0.01
    colder = options | {"temperature": 0.3}
    wrong = transformers_distribution(model, **colder) + 1e-9
    assert p_value(drawn, wrong) < 1e-6


def test_second_tokens_follow_the_first(tiny):
    model = tiny("qwen2")
    samples = interp.generate(model, [PROMPT], n=1500, top_k=3, max_new_tokens=2)
    first = Counter(sample.reply.token_ids[0] for sample in samples).most_common(1)[0][0]
    seconds = [s.reply.token_ids[1] for s in samples if s.reply.token_ids[0] == first]
    ids = [*plain_inputs(model, PROMPT)["input_ids"][0].tolist(), first]
    with torch.no_grad():
        logits = model.loaded()(torch.tensor([ids], device=model.device)).logits[0, -1].cpu()
    top = logits.where(logits >= logits.topk(3).values[-1], -torch.inf)
    assert p_value(seconds, top.softmax(-1)) > 0.01


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_a_sample_is_the_same_alone_in_a_batch_and_on_the_plain_path(tiny, plain, family):
    examples = image_examples()[:3] if tiny(family).sees else text_examples()

    def sampled(model, examples, **options):
        options = {"temperature": 0.9, "top_p": 0.95, "n": 3, "max_new_tokens": 8, **options}
        return {e.id: e.reply.token_ids for e in interp.generate(model, examples, **options)}

    together = sampled(tiny(family), examples)
    assert len(set(together.values())) == 3 * len(examples)
    assert sampled(tiny(family), examples[::-1]) == together
    assert sampled(tiny(family), examples[1:2], n=2).items() < together.items()
    assert sampled(plain(family), examples[1:2]).items() < together.items()
    assert sampled(tiny(family), examples[1:2], n=1)["1"] == together["1#0"]
    assert not sampled(tiny(family), examples, seed=1).items() & together.items()


def test_samples_share_their_prompts_pass_and_group_and_are_replayed(tiny, n_tokens_run):
    model = tiny("qwen2")
    interp.generate(model, [PROMPT], max_new_tokens=1)
    n_tokens_run.clear()
    samples = interp.generate(model, [PROMPT, interp.Example("b", "Bye")], n=4, max_new_tokens=5)
    assert n_tokens_run[0] < 2 * plain_inputs(model, PROMPT)["input_ids"].shape[1]
    assert [sample.id for sample in samples[3:5]] == ["a#3", "b#0"]
    cache = interp.capture(model, samples, tokens="response", layers=2)
    (unsampled,) = interp.capture(model, [PROMPT], layers=2).examples
    assert [record.group == unsampled.group for record in cache.examples] == [True] * 4 + [
        False
    ] * 4
    reply = samples[2].reply.token_ids
    ids = torch.cat([plain_inputs(model, PROMPT)["input_ids"].cpu(), torch.tensor([reply])], 1)
    with torch.no_grad():
        hidden = model.loaded()(ids.to(model.device), output_hidden_states=True).hidden_states[2]
    assert error(cache.read("a#2", 2), hidden[0, -len(reply) :].cpu()) < 1e-4


def test_a_temperature_of_zero_or_near_it_is_greedy(tiny):
    model = tiny("qwen2")
    best = int(plain_layers(model, PROMPT)[1][-1].argmax())
    for temperature in (0, 1e-30):
        (example,) = interp.generate(model, [PROMPT], temperature=temperature, max_new_tokens=1)
        assert example.reply.token_ids == (best,)
    with pytest.raises(interp.InputError, match="all n=2 replies would be the same"):
        interp.generate(model, [PROMPT], temperature=0, n=2)
