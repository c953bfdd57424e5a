"""What release 0.1.0 stored opens whole, gives the same numbers, and can be added to."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import interp
from probes import Gate
from tests.format1 import make
from tests.reference import assert_same_cache, files, noise


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(make.DATA, tmp_path / "data")


@pytest.fixture
def model(folder):
    return interp.load_model(folder / "model", device="cpu")


def assert_same_numbers(folder):
    expected = load_file(make.DATA / "numbers.safetensors")
    got = make.numbers(folder)
    assert got.keys() >= expected.keys()
    for numbers in (got, expected):  # that release's nulls were of shuffled tokens
        numbers["similarity"] = numbers["similarity"][:, [0, 2]]
    for name, values in expected.items():
        torch.testing.assert_close(
            got[name], values, atol=1e-5, rtol=1e-5, equal_nan=True, msg=name
        )


def test_caches_heads_and_gates_give_the_same_numbers_and_are_not_written_to(folder):
    before = files(folder)
    assert_same_numbers(folder)
    assert files(folder) == before and not [*folder.rglob(".interp")]


def test_a_head_says_how_its_rows_were_made_as_far_as_that_was_recorded(folder):
    spec = interp.Head.load(folder / "head").spec
    assert spec == interp.open_cache(folder / "words").row_spec(1)
    assert spec == interp.EarlyExit.load(folder / "gate").spec and spec.rendering.chat is None


@pytest.mark.parametrize("name", make.captures())
def test_the_same_capture_has_nothing_to_do(folder, model, name, n_tokens_run):
    examples, options = make.captures()[name]
    before = files(folder)
    interp.capture(model, examples, out=folder / name, **options)
    assert files(folder) == before and not n_tokens_run


def test_thumbnails_are_told_apart_as_they_are_in_format_2(folder, model):
    examples, options = make.captures()["tokens"]
    old = interp.open_cache(folder / "tokens").table()
    assert old["thumbnail"].equals(interp.capture(model, examples, **options).table()["thumbnail"])
    assert old["thumbnail"].any() and old["token_text"].isna().all()


@pytest.mark.parametrize("name", ["tokens", "regions", "tower"])
def test_adding_examples_keeps_the_old_shards_and_completes_their_rows(folder, model, name):
    _, options = make.captures()[name]
    before = files(folder / name / "shards")
    interp.capture(model, make.pictures(4), out=folder / name, **options)
    cache = interp.open_cache(folder / name)
    assert cache.store.manifest.version == 2
    assert {path.name for path in before} <= cache.store.manifest.shards.keys()
    assert_same_cache(cache, interp.capture(model, make.pictures(4), **options))


def test_adding_a_layer_changes_no_number_and_removing_an_example_rewrites_its_shard(folder, model):
    fingerprint = interp.open_cache(folder / "words").fingerprint
    interp.capture(model, make.words(), layers=[0], out=folder / "words")
    assert interp.open_cache(folder / "words").fingerprint == fingerprint
    assert_same_numbers(folder)
    interp.capture(model, make.words(30), layers=[0], out=folder / "words", overwrite=True)
    expected = interp.capture(model, make.words(30), layers=[0, 1, "final"])
    assert_same_cache(interp.open_cache(folder / "words"), expected)


def test_a_run_that_release_left_unfinished_resumes(folder, model, n_tokens_run):
    path = folder / "words/manifest.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"complete": False}))  # as during an append
    assert len(interp.open_cache(folder / "words")) == 40
    first_run = {"complete": False, "examples": None, "n_examples": 0, "shards": {}}
    path.write_text(json.dumps(manifest | first_run))
    with pytest.raises(interp.CacheError, match="unfinished"):
        interp.open_cache(folder / "words")
    interp.capture(model, make.words(), layers=[1, "final"], out=folder / "words")
    assert not n_tokens_run
    assert_same_numbers(folder)


def test_its_shards_are_not_trusted_without_their_manifest(folder, model):
    (folder / "words/manifest.json").unlink()
    with pytest.raises(interp.CacheError, match="format 1, which do not say how they were made"):
        interp.capture(model, make.words(), layers=[1, "final"], out=folder / "words")


def test_its_gates_get_qwens_bare_images_as_they_were_fitted_on_them(tiny):
    model = tiny("qwen2_5_vl")
    as_then = interp.load_model(model.loaded(), processor=model.processor)
    as_then.architecture = replace(model.architecture, around_image=([], []))
    rows = [{"prompt": "?", "image": noise(64, 64, n), "odd": n % 2} for n in range(10)]
    examples = interp.read_examples(rows, chat=False)
    cache = interp.capture(as_then, examples, tokens="last", layers=[1, "final"])
    heads = list(interp.fit_probes(cache, "odd", baselines=False).heads.values())
    expected = heads[-1].outputs(cache).amax(1).tolist()
    for head in heads:
        del head.source["rendering"]
    today = interp.load_model(model.loaded(), processor=model.processor)
    answers = interp.Predictor(today, interp.EarlyExit(heads, Gate()))(examples)
    assert answers["confidence"].tolist() == pytest.approx(expected, abs=1e-4)
