"""A cache gains layers, loses examples and gets its manifest back with no more work than needed."""

import json
import pathlib
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open

import interp
from caches import Transaction
from interp.models.loading import Recipe
from tests.reference import MANY, assert_same_cache, files, image_examples, noise


def tensor_names(paths):
    names = set()
    for path in paths:
        with safe_open(path, "pt") as shard:
            names |= {name for name in shard.keys() if "/" in name}  # noqa: SIM118
    return names


def test_more_layers_and_sites_store_only_those(tiny, tmp_path):
    model = tiny("qwen2")
    interp.capture(model, MANY, layers=[1, 2], out=tmp_path)
    before = files(tmp_path / "shards")
    asked = interp.capture(model, MANY, layers=[2, 3], site=["mlp", "residual"], out=tmp_path)
    after = files(tmp_path / "shards")
    assert before.items() <= after.items()
    assert tensor_names(after.keys() - before.keys()) == {"mlp/2", "mlp/3", "residual/3"}
    assert_same_cache(asked, interp.capture(model, MANY, layers=[2, 3], site=["mlp", "residual"]))
    assert asked.site == "mlp"
    whole = interp.open_cache(tmp_path)
    assert whole.settings["layers"] == {"residual": [1, 2, 3], "mlp": [2, 3]}


def test_the_vision_tower_is_added_to_a_cache_of_the_decoder(tiny, tmp_path):
    model = tiny("idefics3")
    examples = [replace(example, regions=[(0, 0, 99, 99)]) for example in image_examples()[:4]]
    interp.capture(model, examples[:2], layers=[1], out=tmp_path)
    interp.capture(model, examples[:2], layers=[1], site="vision", out=tmp_path)
    interp.capture(model, examples, layers=[1], out=tmp_path)
    whole = interp.open_cache(tmp_path)
    assert_same_cache(whole, interp.capture(model, examples, layers=[1], site=whole.sites))
    for site in ("residual", "vision"):
        alone = interp.capture(model, examples, layers=[1], site=site)
        assert whole.at(site).table().equals(alone.table())
        assert whole.regions("3", 1, site=site).allclose(alone.regions("3", 1), atol=1e-4)


@pytest.mark.parametrize("overwrite", [False, True])
def test_fewer_layers_need_no_model_and_delete_nothing(tiny, checkpoint, tmp_path, overwrite):
    interp.capture(tiny("qwen2"), MANY, site=["residual", "mlp"], out=tmp_path)
    before = files(tmp_path / "shards")
    unloaded = interp.Model(Recipe(str(checkpoint("qwen2"))))
    cache = interp.capture(unloaded, MANY, layers=[2], out=tmp_path, overwrite=overwrite)
    assert (cache.sites, cache.layers) == (["residual"], [2])
    assert files(tmp_path / "shards") == before and unloaded._module is None
    assert interp.open_cache(tmp_path).at("mlp").layers == [0, 1, 2, 3]


def test_new_examples_get_all_the_caches_layers_unless_they_replace_all_its_own(tiny, tmp_path):
    model = tiny("qwen2")
    interp.capture(model, MANY[:5], out=tmp_path)
    interp.capture(model, MANY[:9], layers=[1], out=tmp_path)
    assert_same_cache(interp.open_cache(tmp_path), interp.capture(model, MANY[:9]))
    interp.capture(model, MANY[9:12], layers=[1], out=tmp_path, overwrite=True)
    assert tensor_names(tmp_path.glob("shards/*")) == {"residual/1"}


def test_a_removed_example_leaves_no_bytes_behind(tiny, tmp_path, n_tokens_run):
    model = tiny("qwen3_5")
    kept = [replace(example, regions=[(0, 0, 64, 64)]) for example in image_examples()[:2]]
    secret = interp.Example(
        "private", "My PIN is 7#7", image=noise(256, 256, 9), regions=[(1.25, 3.5, 77.75, 99.5)]
    )
    folder = tmp_path / "run"
    interp.capture(model, [kept[0], secret, kept[1]], tokens="all", layers=[1], out=folder)
    cache = interp.capture(model, [kept[0], secret, kept[1]], tokens="all", out=folder)
    traces = [
        b"private",
        b"My PIN",
        b'"#"',
        cache.select("private").table()["token_id"].to_numpy()[-40:-20].tobytes(),
        *(cache.read("private", layer)[-1].numpy().tobytes() for layer in (1, 3)),
        cache.jpeg("private")[-200:],
        cache.region_boxes("private").numpy().tobytes(),
    ]

    def found():
        stored = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
        return [any(trace in content for content in stored) for trace in traces]

    assert all(found())
    n_tokens_run.clear()
    smaller = interp.capture(model, kept, tokens="all", out=folder, overwrite=True)
    assert not any(found()) and not n_tokens_run
    assert_same_cache(smaller, interp.capture(model, kept, tokens="all"))


def test_five_overwrites_take_no_more_space_than_one_capture(tiny, tmp_path):
    def n_bytes(folder):
        return sum(map(len, files(folder).values()))

    for start in range(0, 50, 10):
        examples = MANY[start : start + 30]
        interp.capture(tiny("qwen2"), examples, tokens="all", out=tmp_path / "a", overwrite=True)
    interp.capture(tiny("qwen2"), examples, tokens="all", out=tmp_path / "b")
    assert n_bytes(tmp_path / "a") == pytest.approx(n_bytes(tmp_path / "b"), rel=0.01)


@pytest.mark.parametrize("loss", ["deleted", "empty", "cut short", "no records"])
def test_a_lost_manifest_is_rebuilt_from_the_shards(tiny, checkpoint, tmp_path, loss):
    examples = [replace(example, regions=[(0, 0, 64, 64)]) for example in image_examples()[:4]]
    folder = tmp_path / "run"
    bfloat16 = interp.load_model(checkpoint("qwen3_5"), dtype="bfloat16")
    interp.capture(bfloat16, examples, site=["residual", "mlp"], out=folder)
    expected = interp.open_cache(shutil.copytree(folder, tmp_path / "copy"))
    manifest = folder / "manifest.json"
    if loss in ("empty", "cut short"):
        manifest.write_bytes(manifest.read_bytes()[: 200 * (loss == "cut short")])
    else:
        (manifest if loss == "deleted" else next(folder.glob("examples-*"))).unlink()
    with pytest.raises(interp.CacheError, match=r"(?i)run the .*capture again"):
        interp.open_cache(folder)
    with pytest.raises(interp.CacheError, match=r"different tokens \(was image, now last\)"):
        interp.capture(bfloat16, examples, tokens="last", out=folder)
    if loss != "no records":
        with pytest.raises(interp.CacheError, match="2 examples that are not among these"):
            interp.capture(bfloat16, examples[:2], out=folder)
    unloaded = interp.Model(Recipe(str(checkpoint("qwen3_5"))))
    cache = interp.capture(unloaded, examples, layers=[2], out=folder)
    assert unloaded._module is None and cache.settings["dtype"] == "bfloat16"
    assert_same_cache(interp.open_cache(folder), expected)
    assert cache.regions("1", 2).equal(expected.regions("1", 2))


def test_unfinished_work_survives_a_run_that_does_not_need_it(tiny, tmp_path, n_tokens_run):
    model = tiny("qwen2")
    interp.capture(model, MANY[:5], out=tmp_path)
    with pytest.raises(interp.PartDone):
        interp.capture(model, MANY, out=tmp_path, shard=(0, 2))
    interp.capture(model, [{"prompt": prompt, "new": 1} for prompt in MANY[:5]], out=tmp_path)
    n_tokens_run.clear()
    with pytest.raises(interp.PartDone):
        interp.capture(model, MANY, out=tmp_path, shard=(0, 2))
    assert not n_tokens_run


def test_reading_and_a_capture_with_nothing_to_do_write_nothing(tiny, tmp_path):
    def listing():
        return {path: path.stat().st_mtime_ns for path in [tmp_path, *tmp_path.rglob("*")]}

    interp.capture(tiny("qwen3_5"), image_examples(), out=tmp_path)
    shutil.rmtree(tmp_path / ".interp")
    before = listing()
    cache = interp.capture(tiny("qwen3_5"), image_examples(), layers=[1], out=tmp_path)
    cache.verify()
    interp.make_report(tmp_path)
    assert listing() == before


def test_a_folder_that_cannot_be_written_is_named_and_chmod_may_fail(tiny, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(pathlib.Path, "chmod", refuse)
    assert len(interp.capture(tiny("qwen2"), MANY[:2], out=tmp_path)) == 2
    monkeypatch.setattr(pathlib.Path, "mkdir", refuse)
    with pytest.raises(interp.CacheError, match=r"Could not write to .*not permitted"):
        interp.capture(tiny("qwen2"), MANY[:3], out=tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["n_examples"] == 2


def test_a_slow_part_does_not_undo_a_cache_that_was_finished_meanwhile(tiny, tmp_path, monkeypatch):
    finish = Transaction.finish

    def after_another_run(self, *arguments):
        monkeypatch.setattr(Transaction, "finish", finish)
        interp.capture(tiny("qwen2"), MANY[:10], out=tmp_path, shard=(0, 1))
        return finish(self, *arguments)

    monkeypatch.setattr(Transaction, "finish", after_another_run)
    with pytest.raises(interp.CacheError, match="6 examples that are not among these"):
        interp.capture(tiny("qwen2"), MANY[:4], out=tmp_path, shard=(0, 2))
    assert len(interp.open_cache(tmp_path)) == 10


def test_the_command_of_a_removed_example_goes_with_it(tiny, tmp_path):
    interp.capture(tiny("qwen2"), MANY[:3], out=tmp_path, command="--prompt secret")
    interp.capture(tiny("qwen2"), MANY[:2], out=tmp_path, overwrite=True)
    assert "secret" not in (tmp_path / "manifest.json").read_text()


def test_a_nan_loses_only_the_rows_of_its_own_pass(tiny, tmp_path, n_tokens_run):
    overflow = [interp.edits.add(torch.full((64,), 3e38), layer=0)] * 2
    with pytest.raises(interp.InputError, match="not finite"):
        interp.capture(tiny("qwen2"), MANY, edits={"50": overflow}, out=tmp_path)
    n_tokens_run.clear()
    interp.capture(tiny("qwen2"), MANY, out=tmp_path)
    assert 0 < sum(n_tokens_run) < 1200
