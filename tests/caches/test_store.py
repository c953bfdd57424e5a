"""The store resumes, and refuses stale numbers, damage and rivals."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open

import interp
from caches import Transaction, shards, writer
from interp.models.loading import Recipe
from interp.models.model import Model
from tests import checkpoints
from tests.reference import MANY, error, files, image_examples, noise, text_examples


def test_only_added_examples_are_computed_and_labels_change_freely(
    tiny, checkpoint, tmp_path, n_tokens_run
):
    examples = [replace(e, regions=[(0, 0, 64, 64)]) for e in image_examples()[:4]]
    interp.capture(tiny("qwen3_5"), examples[:3], out=tmp_path)
    n_tokens_run.clear()
    unloaded = Model(Recipe(str(shutil.copytree(checkpoint("qwen3_5"), tmp_path / "elsewhere"))))
    relabelled = [
        replace(e, labels={"new": 1}, group="g", regions=[(64, 64, 128, 128)]) for e in examples[:3]
    ]
    cache = interp.capture(unloaded, relabelled[::-1], out=tmp_path)
    assert [(r.id, r.labels, r.group) for r in cache.examples] == [
        (id, {"new": 1}, "g") for id in "210"
    ]
    assert cache.region_boxes("0").tolist() == [[64, 64, 128, 128]]
    assert not n_tokens_run and unloaded._module is None
    cache = interp.capture(tiny("qwen3_5"), examples, out=tmp_path)
    assert n_tokens_run == [cache.select("3").table()["position"].max() + 1]
    assert (
        cache.example("0").rows == cache.example("2").rows
        and cache.example("2").group == cache.example("0").group
    )


def test_whatever_changed_is_named_and_nothing_is_lost(tmp_path):
    folder, out, path = tmp_path / "model", tmp_path / "run", tmp_path / "a.png"
    model = interp.load_model(checkpoints.write("qwen3_5", folder), dtype="float32")
    noise(256, 256).save(path)
    example = interp.Example("a", "Hi", image=path)
    old = interp.capture(model, [example], tokens="last", out=out).read("a", 2)
    (out / "shards/notes.txt").write_text("mine")
    before = files(out)

    def refused(message, model=model, example=example, **options):
        with pytest.raises(interp.CacheError, match=message):
            interp.capture(model, [example], **{"tokens": "last", **options}, out=out)
        assert files(out) == before

    refused("differs in its prompt", example=replace(example, prompt="Ho"))
    refused("differs in its edits", edits=interp.edits.ablate(layer=1))
    refused("1 examples that are not among these", example=replace(example, id="b"))
    refused(r"tokens \(was last, now all\)", tokens="all")
    refused(r"dtype \(was float32, now bfloat16\)", interp.load_model(folder, dtype="bfloat16"))
    refused(
        "preprocessing.size.shortest_edge",
        interp.load_model(folder, processor_options={"size": {"shortest_edge": 99999}}),
    )
    refused("different weights", interp.load_model(folder, random_seed=0))
    touched = interp.load_model(folder, dtype="float32")
    touched.module.get_decoder().norm.weight.data += 1
    refused("different weights", touched)
    refused(
        "different weights",
        retrained := interp.load_model(checkpoints.write("qwen3_5", folder, seed=1)),
    )
    noise(256, 256, 1).save(path)
    refused("differs in its pixels")
    new = interp.capture(retrained, [example], tokens="last", out=out, overwrite=True).read("a", 2)
    assert torch.equal(new, interp.capture(retrained, [example], tokens="last").read("a", 2))
    assert error(new, old) > 0.1 and (out / "shards/notes.txt").read_text() == "mine"


def test_a_resumed_run_keeps_its_dtype_and_ignores_the_device(checkpoint, tmp_path):
    interp.capture(interp.load_model(checkpoint("qwen2"), dtype="bfloat16"), MANY[:2], out=tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(
        json.dumps(manifest | {"info": manifest["info"] | {"device": "cuda:7"}})
    )
    cache = interp.capture(interp.load_model(checkpoint("qwen2")), MANY[:3], out=tmp_path)
    assert cache.settings["dtype"] == "bfloat16" and len(cache) == 3


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_keeps_the_finished_shards(
    tiny, tmp_path, monkeypatch, n_tokens_run, failure
):
    owner, name = (
        (shards, "save_file") if isinstance(failure, OSError) else (writer.ShardWriter, "add")
    )
    real, calls = getattr(owner, name), []
    monkeypatch.setattr("interp.tracing.run.tokens_per_pass", lambda model: 1024)
    with monkeypatch.context() as patch:

        def failing(*args):
            calls.append(None)
            if len(calls) > 2:
                raise failure
            return real(*args)

        patch.setattr(writer, "SHARD_BYTES", 1 if owner is shards else 2**30)
        patch.setattr(owner, name, failing)
        with pytest.raises((interp.CacheError, KeyboardInterrupt)):
            interp.capture(tiny("qwen2"), MANY, out=tmp_path)
    assert len([*tmp_path.glob("shards/*")]) == (2 if owner is shards else 1)
    with pytest.raises(interp.CacheError, match="unfinished"):
        interp.open_cache(tmp_path)
    totals = []
    for out in (tmp_path, None):
        n_tokens_run.clear()
        totals.append((interp.capture(tiny("qwen2"), MANY, out=out).vectors(3), sum(n_tokens_run)))
    assert error(totals[0][0], totals[1][0]) < 1e-4 and totals[0][1] < totals[1][1] - 1000


def test_a_run_that_cannot_fit_and_a_second_writer_are_refused(
    tiny, tmp_path, monkeypatch, n_tokens_run
):
    for part in (None, "0-of-2"):
        with (
            Transaction(tmp_path, {}, part=part),
            pytest.raises(interp.CacheError, match="Another process"),
        ):
            interp.capture(tiny("qwen2"), MANY, out=tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 10**6))
    with pytest.raises(interp.CacheError, match=r"needs about 1\d\.\dMB, but .* has 1.00MB free"):
        interp.capture(tiny("qwen2"), MANY, tokens="all", out=tmp_path)
    assert not n_tokens_run


@pytest.mark.parametrize("damage", ["truncate", "flip", "header", "delete"])
def test_a_damaged_shard_is_named_and_then_recomputed(tiny, tmp_path, damage):
    expected = interp.capture(tiny("qwen2"), MANY, layers=[2], out=tmp_path).vectors(2)
    (path,) = tmp_path.glob("shards/rows-*")
    data = bytearray(path.read_bytes())
    if damage == "flip":
        data[len(data) // 2] ^= 1
    data = {"truncate": data[:-9], "header": data.replace(b"[1, 1,", b"[2, 0,")}.get(damage, data)
    path.unlink() if damage == "delete" else path.write_bytes(data)
    with pytest.raises(interp.CacheError, match=path.name):
        interp.open_cache(tmp_path).vectors(2)
    repaired = interp.capture(tiny("qwen2"), MANY, layers=[2], out=tmp_path, overwrite=True)
    repaired.verify()
    assert torch.equal(repaired.vectors(2), expected)


def test_shards_are_plain_safetensors(tiny, tmp_path):
    cache = interp.capture(tiny("qwen2"), text_examples(), tokens="all", out=tmp_path)
    (path,) = tmp_path.glob("shards/rows-*")
    with safe_open(path, "pt") as file:
        index = json.loads(file.metadata()["index"])
        entries = dict(
            zip(index["keys"], file.get_tensor("residual/3").split(index["lengths"]), strict=True)
        )
    assert torch.equal(entries[cache.example("2").rows], cache.read("2", 3))


def test_what_is_no_cache_is_refused(tiny, tmp_path):
    with pytest.raises(interp.CacheError, match="not a cache"):
        interp.open_cache(tmp_path)
    (tmp_path / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(interp.CacheError, match="not an interp manifest"):
        interp.capture(tiny("qwen2"), MANY, out=tmp_path, overwrite=True)
    (tmp_path / "manifest.json").write_text('{"format": "interp-cache", "version": 99}')
    with pytest.raises(interp.CacheError, match="format 99"):
        interp.open_cache(tmp_path)


def test_parts_with_different_settings_cannot_mix(tiny, tmp_path):
    with (
        Transaction(tmp_path, {"dtype": "bfloat16"}, part="1-of-2"),
        pytest.raises(interp.CacheError, match="with other settings"),
    ):
        interp.capture(tiny("qwen2"), MANY, out=tmp_path, shard=(0, 2))
    with pytest.raises(interp.PartDone):
        interp.capture(tiny("qwen2"), MANY, out=tmp_path, shard=(0, 2))
    with pytest.raises(interp.CacheError, match="different weights"):
        interp.capture(tiny("llama"), MANY, out=tmp_path, shard=(1, 2))


def test_an_open_cache_outlives_a_run_that_adds_to_it(tiny, tmp_path):
    first = interp.capture(tiny("qwen2"), MANY[:2], out=tmp_path)
    second = interp.capture(tiny("qwen2"), MANY, out=tmp_path)
    assert len(first.examples) == 2 and torch.equal(first.read("1", 2), second.read("1", 2))
