"""A head meets only rows of its own kind, and none that it was fitted on counts as held out."""

import random
import string

import numpy as np
import pandas as pd
import pytest
import torch

import interp
from probes import Gate
from tests.encoding.templates import Habits, tool, with_template
from tests.reference import MANY, error

RNG = random.Random(0)
WORDS = {"".join(RNG.choices(string.ascii_lowercase, k=6)): n % 2 for n in range(30)}
PARITY = [{"prompt": f"Number {n * 37}", "odd": n % 2} for n in range(200)]
FAST = {"baselines": False, "progress": False}


@pytest.fixture(scope="module")
def bare(tiny):
    examples = interp.read_examples(PARITY, chat=False)
    cache = interp.capture(tiny("qwen2"), examples, layers=[1, "final"])
    train, tune, calibration, test = cache.split(4, 1, 4, 1)
    return cache, interp.fit_probes(cache, "odd", split=(train, tune, test), **FAST), calibration


def test_strings_are_rendered_as_the_training_rows_were(tiny, bare):
    _, probes, calibration = bare
    predict = interp.Predictor(tiny("qwen2"), interp.certify_gate(probes, calibration, risk=0.2))
    texts = [f"Number {n}" for n in range(9000, 9020)]
    expected = predict([interp.Example(str(n), t, chat=False) for n, t in enumerate(texts)])
    pd.testing.assert_frame_equal(predict(texts), expected)
    assert (expected["prediction"] == [0, 1] * 10).mean() > 0.7


@pytest.mark.parametrize(
    ("chat", "options", "named"),
    [(True, {}, "chat"), (False, {"tokens": -2}, "tokens"), (False, {"pool": "mean"}, "pool")],
)
def test_other_rows_need_transfer_and_are_never_certified(tiny, bare, chat, options, named):
    _, probes, _ = bare
    rows = [{**row, "prompt": f"A {row['prompt']}"} for row in PARITY[:60]]
    other = interp.capture(tiny("qwen2"), interp.read_examples(rows, chat=chat), **options)
    with pytest.raises(interp.InputError, match=rf"{named}.*transfer=True"):
        probes.best.score(other)
    assert probes.best.score(other, transfer=True).loc["example", "n"] == 60
    with pytest.raises(interp.InputError, match=named):
        interp.certify_gate(probes, other)


def test_strings_get_the_system_prompt_and_tools_of_training(tiny):
    model = with_template(tiny("qwen2"), Habits(shows_tools=True))
    rows = [{**row, "system": "Be odd.", "tools": [tool("count")]} for row in PARITY[:20]]
    cache = interp.capture(model, rows, layers=[1, "final"])
    heads = list(interp.fit_probes(cache, "odd", **FAST).heads.values())
    answers = interp.Predictor(model, interp.EarlyExit(heads, Gate()))([r["prompt"] for r in rows])
    expected = heads[-1].outputs(cache).amax(1).tolist()
    assert answers["confidence"].tolist() == pytest.approx(expected, abs=1e-3)


def test_parts_and_slices_leave_out_position_0_too(gpt2):
    rows = [{"prompt": "New York City", "spans": {"all_of_it": ["New York City"]}}]
    expected = interp.capture(gpt2, rows, tokens="1:", layers=6).vectors(6).mean(0, keepdim=True)
    for tokens, pool in [("all_of_it", "parts"), ("-3:", "mean"), ([-3, -2, -1], "mean")]:
        cache = interp.capture(gpt2, rows, tokens=tokens, pool=pool, layers=6)
        assert error(cache.vectors(6), expected) < 1e-5


def test_no_gate_is_certified_on_edited_rows(tiny, bare):
    examples = interp.read_examples([{"prompt": "Nine", "odd": 1}], chat=False)
    edited = interp.capture(tiny("qwen2"), examples, edits=interp.edits.add(1.0, layer=0))
    with pytest.raises(interp.InputError, match="applies no edits"):
        interp.certify_gate(bare[1], edited)


def test_training_rows_are_scored_apart(bare, tmp_path):
    cache, probes, _ = bare
    probes.best.save(tmp_path / "head")
    counts = interp.Head.load(tmp_path / "head").score(cache)["n"]
    assert counts["row (fitted on)"] == len(probes.split.train) + len(probes.split.tune) == 100
    assert counts["row"] == 100


def test_cka_pairs_prompts_by_content(tiny):
    caches = [interp.capture(tiny("qwen2"), p, layers=3) for p in (MANY, MANY[::-1])]
    assert interp.layer_cka(*caches).to_numpy().item() == pytest.approx(1, abs=1e-4)


def test_cka_keeps_the_order_of_parallel_texts_that_share_a_few(tiny):
    first = [*MANY[:40], "ok", "no", "hm", "yes"]
    second = [*(text[::-1] for text in MANY[:40]), "no", "ok", "hm", "yes"]
    a, b = (interp.capture(tiny("qwen2"), texts, layers=3) for texts in (first, second))
    assert interp.layer_cka(a, b).equals(interp.layer_cka(a, b, pair_by="id"))
    assert interp.layer_cka(a, b).to_numpy().item() < 0.99


def test_cka_tells_spans_of_one_text_apart(tiny):
    rows = [{"prompt": MANY[4], "spans": {"it": (n, n + 1)}} for n in range(30)]
    a, b = (interp.capture(tiny("qwen2"), r, tokens="it", layers=3) for r in (rows, rows[::-1]))
    assert interp.layer_cka(a, b).to_numpy().item() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("odd_one", [{"chat": True}, {"chat": False, "prefill": "("}])
def test_one_example_of_another_kind_is_enough_to_refuse_a_cache(tiny, bare, odd_one):
    rows = [{"prompt": "Nine", "odd": 1, **odd_one}, {"prompt": "Ten", "odd": 0, "chat": False}]
    with pytest.raises(interp.InputError, match="mixed"):
        bare[1].best.score(interp.capture(tiny("qwen2"), rows))


def test_similarity_counts_copies_as_one_group(tiny):
    cache = interp.capture(tiny("qwen2"), list(leaky("groups")), layers=3)
    grouped = [{**row, "group": row["prompt"]} for row in leaky("groups")]
    expected = interp.similarity_curves(interp.capture(tiny("qwen2"), grouped, layers=3))
    pd.testing.assert_frame_equal(interp.similarity_curves(cache), expected)


@pytest.mark.parametrize("tokens", ["last", -1, slice(-1, None)])
def test_a_stray_first_token_is_left_out_however_it_was_chosen(gpt2, tokens):
    rows = [{"prompt": f"Number {n}", "odd": n % 2} for n in range(12)]
    cache = interp.capture(gpt2, [*rows, {"prompt": "One", "odd": 0}], tokens=tokens, layers=6)
    clean = cache.select(range(12))
    pd.testing.assert_frame_equal(interp.similarity_curves(cache), interp.similarity_curves(clean))
    directions = [interp.mean_difference(c, "odd", 1, 0, layer=6) for c in (cache, clean)]
    assert error(*directions) < 1e-5


def leaky(kind):
    for word, label in WORDS.items():
        for n in range(8):
            yield {
                "span": {"prompt": f"{word}: question {n}?", "spans": {"it": word}},
                "spaces": {"prompt": word + " " * n, "spans": {"it": word}},
                "groups": {"prompt": word, "spans": {"it": word}, "group": f"{word}{n}"},
            }[kind] | {"y": label}


@pytest.mark.parametrize("kind", ["span", "spaces", "groups"])
def test_random_labels_are_not_decoded_from_copies(tiny, kind):
    cache = interp.capture(tiny("qwen2"), list(leaky(kind)), tokens="it", pool="mean", layers=3)
    probes = interp.fit_probes(cache, "y", **FAST)
    train, _, test = (part.vectors(3) for part in probes.split)
    assert torch.cdist(test, train).min() > 0.1
    assert "240 groups count as 30" in str(probes)


def test_rows_in_common_are_left_out_of_a_given_split_and_counted(tiny):
    rows = [{**row, "n": n} for n, row in enumerate(leaky("span"))]
    cache = interp.capture(tiny("qwen2"), rows, tokens="it", pool="mean", layers=3)
    ranges = [(0, 124), (124, 164), (164, 240)]
    split = [cache.select(lambda r, a=a, b=b: a <= r.labels["n"] < b) for a, b in ranges]
    probes = interp.fit_probes(cache, "y", split=split, **FAST)
    assert "4 of 76 test rows are left out" in str(probes)
    assert probes.best.score(split[2]).loc["row", "n"] == 72


def test_a_mean_leaves_out_position_0_unless_it_is_all_or_asked_for(gpt2):
    rows = [
        {"prompt": p, "long": len(p) > 9} for p in ("The sky is blue", "Rain falls", "A cat", "Hi")
    ]
    tokens = interp.capture(gpt2, rows, tokens="all", layers=6)
    each = [tokens.read(record.id, 6) for record in tokens.examples]
    expected = torch.stack([x[1:].mean(0) if len(x) > 1 else x[0] for x in each])
    pooled = interp.capture(gpt2, rows, tokens="all", pool="mean", layers=6)
    assert error(pooled.vectors(6), expected) < 1e-5
    assert error(tokens.vectors(6, pool="mean"), expected) < 1e-5
    with_first = torch.stack([x.mean(0) for x in each])
    assert error(tokens.vectors(6, pool="mean-with-first"), with_first) < 1e-5
    for cache in (tokens, pooled):
        direction = interp.mean_difference(cache, "long", True, False, layer=6)
        assert direction.norm() < each[0][0].norm() / 20


def test_a_stray_first_token_is_left_out_of_a_fit(gpt2):
    rows = [{"prompt": f"Number {n}", "size": float(n)} for n in range(100)]
    parts = ["train"] * 3 + ["tune", "test"]
    rows = [{**row, "split": parts[n % 5]} for n, row in enumerate(rows)]
    stray = {"prompt": "London", "size": 50.0, "split": "test"}
    cache = interp.capture(gpt2, [*rows, stray], layers=6)
    probes = interp.fit_probes(cache, "size", **FAST)
    clean = interp.fit_probes(cache.select(map(str, range(100))), "size", **FAST)
    assert probes.curve["score"].tolist() == pytest.approx(clean.curve["score"].tolist())
    assert "bos=True" in str(probes)


def test_a_pair_of_numbers_is_no_list_of_classes(tiny):
    rows = [{"prompt": p, "place": [n / 3, -n / 7]} for n, p in enumerate(MANY[:20])]
    with pytest.raises(interp.InputError, match="several numbers"):
        interp.fit_probes(interp.capture(tiny("qwen2"), rows, layers=1), "place")


def test_a_timestamp_is_fitted_as_well_as_its_offset(tiny):
    rows = [{**row, "small": n % 10 * 1.0, "time": 1.7e9 + n % 10} for n, row in enumerate(PARITY)]
    cache = interp.capture(tiny("qwen2"), rows, tokens="all", pool="mean", layers=1)
    small, time = (interp.fit_probes(cache, y).curve.iloc[0] for y in ("small", "time"))
    for column in ("score", "majority"):
        assert np.isfinite(small[column]) and time[column] == pytest.approx(small[column], abs=1e-3)
