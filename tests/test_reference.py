"""docs/api.md is what the docstrings give, and those name every argument and column."""

import inspect
import re
import runpy
from pathlib import Path

import pandas as pd
import pytest

import interp
from interp.report.terms import of_columns
from interp.results.terms import definitions_in
from tests.reference import MANY

DOCS = Path(__file__).parents[1] / "docs"
BUILDER = runpy.run_path(str(DOCS / "build_api.py"))
NAMES = " ".join(BUILDER["TOPICS"].values()).split()


def test_the_page_is_up_to_date_and_has_every_public_name():
    assert BUILDER["page"]() == (DOCS / "api.md").read_text(), "Run python docs/build_api.py"
    errors = {"InputError", "CacheError"}
    assert set(interp.__all__) - {name.partition(".")[0] for name in NAMES} == errors


def test_every_argument_is_explained():
    functions = {name: BUILDER["resolved"](name) for name in NAMES}
    for owner in ("Cache", "Head"):
        for member in BUILDER["MEMBERS"][owner].split():
            functions[f"{owner}.{member}"] = getattr(getattr(interp, owner), member, None)
    lacking = {}
    for name, function in functions.items():
        if inspect.isfunction(function):
            assert function.__doc__, name
            quoted = set(re.findall(r"`\**(\w+)", function.__doc__))
            parameters = set(inspect.signature(function).parameters) - {"self"}
            if unexplained := parameters - quoted - set(BUILDER["MEANINGS"]):
                lacking[name] = unexplained
    assert lacking == {}


@pytest.fixture(scope="module")
def tables(tiny):
    """Each with what documents its columns."""
    model = tiny("qwen2")
    rows = [{"prompt": prompt, "odd": n % 2} for n, prompt in enumerate(MANY[:40])]
    example = interp.Example("a", "Hi there")
    cache = interp.capture(model, rows, tokens="all", layers=[1, "final"])
    train, tune, calibration, test = cache.split(1, 1, 1, 1)
    probes = interp.fit_probes(cache, "odd", pool="mean", split=(train, tune, test))
    policy = interp.certify_gate(probes, calibration)
    answers = ["a", "b"]
    edit = interp.edits.ablate(layer=1)
    patterns = interp.capture(model, rows[:4], site="pattern", tokens="last")
    monitor = interp.monitor(probes.best, test)
    results = [
        policy.evaluate(test),
        monitor,
        interp.transfer_matrix(dict(zip("ab", cache.split(1, 1), strict=True)), "odd", layer=1),
        interp.alignment(cache, cache),
        interp.ablation_sweep(model, rows[:3], answers, method="attribution", layers=1),
        interp.logit_attribution(model, rows[:3], answers),
        interp.steering_sweep(model, rows[:3], {1: [1.0] * 64}, answers=answers, n_random=2),
    ]
    return [
        *((type(result), result.table) for result in results),
        (type(monitor), monitor.curve),
        (type(probes), probes.curve),
        (interp.similarity_curves, interp.similarity_curves(cache)),
        (interp.answer_logprobs, interp.answer_logprobs(model, rows, answers, right="odd")),
        (interp.token_logprobs, interp.token_logprobs(model, example, edits=edit)),
        (interp.logit_lens, interp.logit_lens(model, example, words=answers)),
        (interp.Head.score, probes.best.score(test).reset_index()),
        (interp.Predictor.__call__, interp.Predictor(model, policy)(["Hi"])),
        (interp.Cache.table, cache.table().drop(columns="odd")),
        (interp.Cache.keys, patterns.keys("0")),
    ]


def test_every_returned_column_is_explained(tables):
    lacking = {}
    for documented, table in tables:
        assert isinstance(table, pd.DataFrame) and len(table)
        definitions = definitions_in(documented)
        known = definitions.columns | definitions.terms
        if unexplained := [column for column in table if not of_columns([column], known)]:
            lacking[documented.__name__] = unexplained
    assert lacking == {}
