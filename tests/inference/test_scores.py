"""Log-probabilities of answers and tokens, against one plain pass for each."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest

import interp
from experiments import score as score_command
from interp.inference import answers as answers_module
from interp.inference import vocabulary, windows
from interp.tracing.run import Runner
from tests.checkpoints import TEXT_FAMILIES, UNSHARED_FAMILIES, VISION_FAMILIES
from tests.reference import (
    INSTRUCTIONS,
    MANY,
    image_examples,
    noise,
    plain_answer,
    plain_logprobs,
    text_examples,
)

ANSWERS = ["rain", "rainbow", "r", " snow and hail", [40, 41]]
VECTOR = torch.randn(64, generator=torch.Generator().manual_seed(0))
FAMILIES = [*TEXT_FAMILIES, *UNSHARED_FAMILIES, *VISION_FAMILIES, "vipllava"]


def assert_answers_match(model, examples, table, **edit):
    by_id = {example.id: example for example in examples}
    for line in table.itertuples():
        expected = plain_answer(model, by_id[line.id], line.token_ids, **edit)
        assert line.logprob == pytest.approx(expected, abs=1e-4), line


def assert_tokens_match(model, example, table):
    ids, logprobs = plain_logprobs(model, example)
    at = table["position"].to_numpy().copy()
    assert table["token_id"].tolist() == ids[at].tolist()
    assert np.allclose(table["logprob"], logprobs[at - 1, ids[at]], atol=1e-4, rtol=1e-5)
    entropy = torch.distributions.Categorical(logits=logprobs[at - 1]).entropy()
    assert np.allclose(table["entropy"], entropy, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_match_plain_transformers(tiny, family):
    model = tiny(family)
    examples = image_examples()[1:3] if model.sees else text_examples()[1:4]
    table = interp.answer_logprobs(model, examples, ANSWERS)
    assert table["id"].tolist() == [example.id for example in examples for _ in ANSWERS]
    assert ["".join(tokens).strip() for tokens in table["tokens"]] == list(
        table["answer"].str.strip()
    )
    assert_answers_match(model, examples, table)
    tokens = interp.token_logprobs(model, examples)
    assert model.architecture.image_token_id not in set(tokens["token_id"])
    for example in examples:
        assert_tokens_match(model, example, tokens[tokens["id"] == example.id])


@pytest.mark.parametrize(
    ("prompt", "answers", "meant"),
    [
        ("We flew to", ["New York", "New Delhi", "Rome"], [" New York", " New Delhi", " Rome"]),
        # Tokenized together with the prompt, each of these first answers would take its last token.
        ("The story was un", ["believable", "true"], ["believable", "true"]),
        ("It happened in the year 19", ["84", "45"], ["84", "45"]),
        ("The capital of France is ", ["Paris", "Rome"], [" Paris", " Rome"]),
    ],
)
def test_real_gpt2_scores_whole_answers_after_the_prompts_own_tokens(gpt2, prompt, answers, meant):
    encode = gpt2.tokenizer.encode
    merges = encode(prompt + answers[0])[: len(encode(prompt))] != encode(prompt)
    assert merges == (prompt != "We flew to")
    example = interp.Example("a", prompt)
    table = interp.answer_logprobs(gpt2, [example], answers)
    assert table["token_ids"].tolist() == [tuple(encode(text)) for text in meant]
    assert_answers_match(gpt2, [example], table)
    assert ("end with a space" in repr(table)) == prompt.endswith(" ")


def test_real_smollm_and_smolvlm_match(smollm, smolvlm):
    asked = {
        smollm: interp.Example("a", "What is the capital of France?"),
        smolvlm: interp.Example("a", "What is this?", image=noise(64, 64)),
    }
    for model, example in asked.items():
        table = interp.answer_logprobs(model, [example], ["The capital is Paris.", "\nNoise"])
        assert_answers_match(model, [example], table)
        assert_tokens_match(model, example, interp.token_logprobs(model, [example], tokens="-5:"))


def test_a_prefill_is_continued(smollm):
    example = interp.Example("a", "What is the capital of France?")
    table = interp.answer_logprobs(smollm, [replace(example, prefill="It is Par")], ["is", "ma"])
    begun = smollm.tokenizer.encode("It is Par")
    whole = plain_answer(smollm, example, [*begun, *smollm.tokenizer.encode("is")])
    assert table["logprob"][0] == pytest.approx(
        whole - plain_answer(smollm, example, begun), abs=1e-4
    )


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5", "stablelm"])
@pytest.mark.parametrize("tokens", ["all", "last", "response"])
def test_edits_act_on_answers_as_on_replies(tiny, family, tokens):
    model = tiny(family)
    example = image_examples()[0] if model.sees else text_examples()[0]
    last = len(plain_logprobs(model, example)[0]) - 1
    at = {"all": slice(None), "last": slice(last, last + 1), "response": slice(last, None)}[tokens]
    edit = interp.edits.add(VECTOR, layer=2, tokens=tokens)
    table = interp.answer_logprobs(model, [example], ANSWERS, edits=edit)
    assert table["tokens"].equals(interp.answer_logprobs(model, [example], ANSWERS)["tokens"])
    assert_answers_match(
        model, [example], table, layer=2, change=lambda x: x[at].add_(VECTOR.to(x))
    )


@pytest.mark.parametrize("family", ["qwen2", "bloom"])
def test_kl_matches_torch_in_pieces_of_bounded_size(tiny, family, monkeypatch):
    model, examples = tiny(family), text_examples()[:3]
    monkeypatch.setattr(vocabulary, "CPU_LOGITS", 1)
    monkeypatch.setattr(vocabulary, "GPU_LOGITS", 1)
    n_rows, logits = [], Runner.logits
    monkeypatch.setattr(Runner, "logits", lambda s, x: n_rows.append(len(x)) or logits(s, x))
    edit = interp.edits.add(VECTOR, layer=1, tokens="30:")
    table = interp.token_logprobs(model, examples, edits={"0": edit, "1": edit})
    assert max(n_rows) <= 96 < len(table)
    before = plain_logprobs(model, examples[1])[1][:-1]
    ids, after = plain_logprobs(model, examples[1], (), 1, lambda x: x[30:].add_(VECTOR.to(x)))
    expected = torch.nn.functional.kl_div(after[:-1], before, log_target=True, reduction="none")
    edited = table[table["id"] == "1"]
    assert np.allclose(edited["kl"], expected.sum(1), atol=1e-4) and edited["kl"].max() > 0.1
    assert np.allclose(edited["logprob"], after[range(len(before)), ids[1:]], atol=1e-4)
    assert np.allclose(edited["unedited_logprob"], before[range(len(before)), ids[1:]], atol=1e-4)
    assert table.loc[table["id"] == "2", "kl"].max() < 1e-5


def test_a_few_shot_prompt_and_each_question_run_once(tiny, n_tokens_run):
    model = tiny("qwen2")
    prompts = [5 * INSTRUCTIONS + question for question in ("Why?", "How?", "Is it?")]
    interp.answer_logprobs(model, ["Hi"], [" a"])
    n_tokens_run.clear()
    interp.answer_logprobs(model, prompts, [" yes", " no", " never"])
    ids = [plain_logprobs(model, interp.Example("a", prompt))[0].tolist() for prompt in prompts]
    runs = [[*p, *model.tokenizer.encode(a)[:-1]] for p in ids for a in (" yes", " no", " never")]
    assert sum(n_tokens_run) == len({tuple(run[: n + 1]) for run in runs for n in range(len(run))})


ROWS = [
    {
        "prompt": prompt,
        "choices": ["up", "down", "left"][: 2 + n % 2],
        "truth": n % 2,
        "group": n // 2,
    }
    for n, prompt in enumerate(MANY[:24])
]


def plain_accuracy(model, table):
    examples = {
        example.id: example for example in interp.read_examples(ROWS, label_columns="choices")
    }
    scores = table.apply(
        lambda line: plain_answer(model, examples[line.id], line.token_ids), axis=1
    )
    places = scores.groupby(table["id"], sort=False).agg(lambda values: values.argmax())
    return (places == [row["truth"] for row in ROWS]).to_numpy()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("written", [lambda n: n, lambda n: "AB"[n], lambda n: ["Up", "down "][n]])
def test_accuracy_from_a_number_a_letter_or_text(tiny, written, tmp_path):
    rows = [{**row, "truth": written(row["truth"]), "group": n} for n, row in enumerate(ROWS)]
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv", index=False)
    table = interp.answer_logprobs(tiny("qwen2"), tmp_path / "rows.csv", "choices", right="truth")
    is_right = plain_accuracy(tiny("qwen2"), table)
    wilson = binomtest(is_right.sum(), 24).proportion_ci(method="wilson")
    assert table.attrs["accuracy"] == pytest.approx((is_right.mean(), *wilson))
    assert "Chance is 0.417" in repr(table)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"choices": [1, 0], "truth": 0}, "could be the right answer's text or .* number"),
        ({"choices": ["yes", "no"], "truth": 1}, "could be .* number from 0 or true for yes"),
        ({"choices": ["a", "b"], "truth": 3}, "Example '0'.*'truth' is 3, which names none"),
        ({"choices": "['a' 'b']", "truth": 0}, "looks like a list"),
        ({"choices": ["a", None], "truth": 0}, "holds None"),
        ({"truth": 0}, "no label 'choices'"),
    ],
)
def test_labels_that_do_not_say_one_thing_are_refused(tiny, labels, message):
    with pytest.raises(interp.InputError, match=message):
        interp.answer_logprobs(
            tiny("qwen2"), [{"prompt": "Hi", **labels}], "choices", right="truth"
        )


@pytest.mark.parametrize(
    ("choices", "truths"),
    [
        (["a", "b", "c"], [[0, 0, 1], [1, 0, 0]]),
        (["x", "y", "z"], ["2", "0"]),
        (["x", "y", "z"], ["3", "1"]),
        (["Yes", "Maybe", "No"], [False, True]),
    ],
)
def test_right_answers_as_benchmarks_give_them(tiny, choices, truths):
    rows = [{"prompt": f"{n}?", "c": {"text": choices}, "truth": t} for n, t in enumerate(truths)]
    table = interp.answer_logprobs(
        tiny("qwen2"), interp.read_examples(rows), "c.text", right="truth"
    )
    assert table["right"].tolist() == [False, False, True, True, False, False]


def test_answers_in_a_csv_file_are_scored_as_they_were_typed(tiny, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,good,bad\nHow much?,2.50,true\nAnd now?,5,FALSE\n")
    table = interp.answer_logprobs(
        tiny("qwen2"), tmp_path / "a.csv", ["{good}", "{bad}"], right="good"
    )
    assert table["answer"].tolist() == ["2.50", "true", "5", "FALSE"]
    assert interp.read_examples(tmp_path / "a.csv")[0].labels == {"good": 2.5, "bad": True}


def test_scores_as_labels_are_never_stale_or_mixed(tiny, tmp_path):
    model = tiny("qwen3_5")
    examples = [replace(e, labels={"truth": "a"}) for e in image_examples()[:2]]
    cache = interp.capture(model, examples, site="vision", layers=1, out=tmp_path)
    cache.add_labels(interp.answer_logprobs(model, examples[:1], ["a", "b"], right="truth"))
    fingerprint = cache.fingerprint
    cache.add_labels(interp.answer_logprobs(model, examples[1:], ["a", "b"], right="truth"))
    assert cache.fingerprint != fingerprint
    corrected = [replace(examples[0], labels={"truth": "b"}), examples[1]]
    cache = interp.capture(model, corrected, layers=1, out=tmp_path)
    assert ["correct" in record.labels for record in cache.examples] == [False, True]
    cache.add_labels(interp.answer_logprobs(model, examples, ["x", "y"]))
    assert "correct" not in cache.table()
    with pytest.raises(interp.InputError, match="seem to differ"):
        cache.add_labels(interp.logit_difference(model, ["Other", "prompts"], ["!", "?"]))


def test_each_example_has_its_own_pair_of_answers(gpt2):
    rows = [
        {"prompt": "The capital of France is", "good": "Paris", "bad": "Rome"},
        {"prompt": "The war lasted from 1732 to 17", "good": 45, "bad": 12},
    ]
    differences = interp.logit_difference(gpt2, rows, ["{good}", "{bad}"])
    assert differences.attrs["tokens"] == {"0": (" Paris", " Rome"), "1": ("45", "12")}
    for example in interp.read_examples(rows):
        first, second = map(gpt2.tokenizer.encode, differences.attrs["tokens"][example.id])
        expected = plain_answer(gpt2, example, first) - plain_answer(gpt2, example, second)
        assert differences[example.id] == pytest.approx(expected, abs=1e-4)
    paired = [{**row, "pair": [row["good"], row["bad"]]} for row in rows]
    assert interp.logit_difference(gpt2, paired, "pair").tolist() == differences.tolist()


def test_scores_become_labels_that_last_until_their_rows_change(tiny, tmp_path):
    model = tiny("qwen2")
    examples = interp.read_examples(ROWS, label_columns="choices")
    cache = interp.capture(model, examples[:20], tokens="-3:", layers=2, out=tmp_path)
    fingerprint = cache.fingerprint
    table = interp.answer_logprobs(model, examples, "choices", right="truth")
    cache.add_labels(table)
    tokens = interp.token_logprobs(model, examples, tokens="-2:")
    cache.add_labels(tokens)
    assert interp.open_cache(tmp_path).fingerprint == fingerprint
    assert (
        interp.fit_probes(cache, "confidence", pool="last", baselines=False).curve["metric"][0]
        == "R²"
    )

    rows = interp.capture(model, examples, tokens="-3:", layers=2, out=tmp_path).table()
    assert rows["correct"][:60:3].tolist() == plain_accuracy(model, table)[:20].tolist()
    assert rows["correct"][60:].isna().all() and rows["logprob"][::3].isna().all()
    assert rows["logprob"].dropna().tolist() == tokens["logprob"][:40].tolist()

    changed = [replace(examples[0], prompt="Another"), examples[1]]
    cache = interp.capture(model, changed, tokens="-3:", layers=2, out=tmp_path, overwrite=True)
    assert ["correct" in record.labels for record in cache.examples] == [False, True]
    assert list(json.loads((tmp_path / "added-labels.json").read_text())["by_id"]) == ["1"]
    fingerprint = cache.fingerprint
    assert cache.add_labels(pd.Series({"1": 0.1}, name="confidence")).fingerprint != fingerprint


def test_labels_of_other_examples_or_with_a_taken_name_are_refused(tiny):
    model = tiny("qwen2")
    cache = interp.capture(model, [{"prompt": p, "confidence": 1} for p in MANY[:3]], layers=1)
    with pytest.raises(interp.InputError, match="seem to differ"):
        cache.add_labels(interp.answer_logprobs(model, MANY[3:6], ["a", "b"]))
    table = interp.answer_logprobs(model, MANY[:3], ["a", "b"])
    with pytest.raises(interp.InputError, match="'confidence' of their own"):
        cache.add_labels(table)
    assert "model_confidence" in cache.add_labels(table, prefix="model_").table()


def test_the_command_resumes_and_labels_a_cache(tiny, checkpoint, tmp_path, monkeypatch):
    model = tiny("qwen2")
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    interp.capture(
        model, interp.read_examples(ROWS, label_columns="choices"), out=tmp_path / "cache"
    )
    argv = [
        "--model",
        checkpoint("qwen2"),
        "--inputs",
        tmp_path / "rows.json",
        "--out",
        tmp_path / "out",
    ]
    argv += ["--answers-from", "choices", "--right", "truth", "--cache", tmp_path / "cache"]
    monkeypatch.setattr(windows, "_WINDOW_BYTES", 4 * 64 * 120)
    n_scored, scores = [], answers_module._scores

    def interrupted_once(runner, questions):
        n_scored.append(len(questions))
        if len(n_scored) == 3:
            n_scored[-1] = 0
            raise KeyboardInterrupt
        return scores(runner, questions)

    monkeypatch.setattr(answers_module, "_scores", interrupted_once)
    with pytest.raises(SystemExit):
        score_command.main(argv)
    score_command.main(argv)
    assert sum(n_scored) == len(ROWS)
    next((tmp_path / "out/.computed").iterdir()).write_bytes(b"cut short")
    score_command.main(argv)
    assert len(ROWS) < sum(n_scored) < 1.5 * len(ROWS)

    table = interp.answer_logprobs(model, ROWS, "choices", right="truth")
    assert np.allclose(
        pd.read_csv(tmp_path / "out/scores.csv")["logprob"], table["logprob"], atol=1e-4
    )
    correct = interp.open_cache(tmp_path / "cache").table()["correct"]
    assert correct.tolist() == plain_accuracy(model, table).tolist()
    other = interp.score(tiny("llama"), ROWS, "choices", out=tmp_path / "out").table
    assert not np.allclose(other["logprob"], table["logprob"], atol=1e-2)
