"""The store resumes, refuses stale numbers, and survives kills, full disks and rivals."""

import json
import multiprocessing
import random
import shutil
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open

import interp
from caches import Transaction, shards, writer
from interp.models.model import Model, Recipe
from interp.tracing.engine import Engine
from tests import checkpoints
from tests.reference import error, image_examples, noise, text_examples

MANY = [f"Prompt number {n * 7919}, " * (1 + n % 5) for n in range(120)]


@pytest.fixture
def n_tokens_run(monkeypatch):
    counts, trace = [], Engine.trace

    def counting(self, target, inputs, visit):
        counts.append(inputs["inputs_embeds"].shape[1])
        return trace(self, target, inputs, visit)

    monkeypatch.setattr(Engine, "trace", counting)
    return counts


def files(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and ".interp" not in path.parts
    }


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


def capture_in_small_shards(model_folder, out, started):
    torch.set_num_threads(1)
    writer.SHARD_BYTES = 1
    model = interp.load_model(model_folder, device="cpu")
    started.send(None)
    interp.capture(model, MANY, tokens="all", out=out, progress=False)


def test_twenty_kills_at_random_moments_change_nothing(tiny, checkpoint, tmp_path):
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(
        [
            "interp.capturing.run",
            "interp.tracing.run",
            "transformers.models.qwen2.modeling_qwen2",
            __name__,
        ]
    )

    def start(out):
        ours, theirs = context.Pipe()
        process = context.Process(
            target=capture_in_small_shards, args=(checkpoint("qwen2"), out, theirs)
        )
        process.start()
        assert ours.poll(200)
        return process, time.monotonic()

    process, began = start(tmp_path / "whole")
    process.join()
    duration, whole, n_partial = time.monotonic() - began, interp.open_cache(tmp_path / "whole"), 0
    for kill in range(20):
        process, _ = start(out := tmp_path / str(kill))
        time.sleep(rng.uniform(0, duration))
        process.kill()
        process.join()
        try:
            assert len(interp.open_cache(out).vectors(4)) == len(whole.vectors(4))
        except interp.CacheError:
            n_partial += any(out.glob("shards/*"))
        resumed = interp.capture(tiny("qwen2"), MANY, tokens="all", out=out)
        assert all(error(resumed.vectors(k), whole.vectors(k)) < 1e-4 for k in whole.layers)
    assert n_partial > 0


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_keeps_the_finished_shards(
    tiny, tmp_path, monkeypatch, n_tokens_run, failure
):
    owner, name = (
        (shards, "save_file") if isinstance(failure, OSError) else (writer.ShardWriter, "add")
    )
    real, calls = getattr(owner, name), []
    monkeypatch.setattr("interp.tracing.run._GPU_TOKENS", 1024)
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
            Transaction(tmp_path, part=part),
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
        data[-9] ^= 1
    data = {"truncate": data[:-9], "header": data.replace(b"[1, 1,", b"[2, 0,")}.get(damage, data)
    path.unlink() if damage == "delete" else path.write_bytes(data)
    with pytest.raises(interp.CacheError, match=path.name):
        interp.open_cache(tmp_path).vectors(2)
    repaired = interp.capture(tiny("qwen2"), MANY, layers=[2], out=tmp_path, overwrite=True)
    repaired.verify()
    assert torch.equal(repaired.vectors(2), expected)


def test_a_moved_cache_opens_without_the_model_or_its_libraries(tiny, tmp_path):
    noise(256, 256).save(tmp_path / "a.png")
    example = interp.Example("a", image=tmp_path / "a.png", regions=[(0, 0, 9, 9)])
    expected = interp.capture(tiny("qwen3_5"), [example], out=tmp_path / "old").regions("a", 1)
    (tmp_path / "old").rename(tmp_path / "new")
    (tmp_path / "a.png").unlink()
    script = (
        "import interp, sys; assert 'torch' not in sys.modules; c = interp.open_cache(sys.argv[1]);"
        "c.image('a'); interp.make_report(c); print(c.regions('a', 1)[0, 0].item());"
        "assert not {'transformers', 'nnsight'} & set(sys.modules)"
    )
    assert (
        float(subprocess.check_output([sys.executable, "-c", script, tmp_path / "new"]))
        == expected[0, 0]
    )


def test_shards_are_plain_safetensors(tiny, tmp_path):
    cache = interp.capture(tiny("qwen2"), text_examples(), tokens="all", out=tmp_path)
    (path,) = tmp_path.glob("shards/rows-*")
    with safe_open(path, "pt") as file:
        index = json.loads(file.metadata()["index"])
        entries = dict(
            zip(index["keys"], file.get_tensor("residual/3").split(index["lengths"]), strict=True)
        )
    assert torch.equal(entries[cache.example("2").rows], cache.read("2", 3))


def test_batches_hold_each_row_once_and_mix_shards(tiny, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 1)
    cache = interp.capture(tiny("qwen2"), MANY, tokens="all", layers=[1])
    x, rows = cache.read_layer(1)
    where = {place: n for n, place in enumerate(zip(rows["id"], rows["position"], strict=True))}
    batches = list(cache.batches(1, 100))
    order = [
        where[place]
        for _, table in batches
        for place in zip(table["id"], table["position"], strict=True)
    ]
    assert sorted(order) == list(range(len(x))) and torch.equal(
        torch.cat([b for b, _ in batches]), x[order]
    )
    assert {len(b) for b, _ in batches[:-1]} == {100} and batches[0][1]["id"].nunique() > 10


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
    with Transaction(tmp_path, part="1-of-2") as other:
        other.begin({"dtype": "bfloat16"}, {})
        with pytest.raises(interp.CacheError, match="with other settings"):
            interp.capture(tiny("qwen2"), MANY, out=tmp_path, shard=(0, 2))


def test_an_open_cache_outlives_a_run_that_adds_to_it(tiny, tmp_path):
    first = interp.capture(tiny("qwen2"), MANY[:2], out=tmp_path)
    second = interp.capture(tiny("qwen2"), MANY, out=tmp_path)
    assert len(first.examples) == 2 and torch.equal(first.read("1", 2), second.read("1", 2))


def test_switching_an_adapter_off_changes_the_identity_and_the_numbers(checkpoint):
    class Adapter(torch.nn.Module):
        adapter_layer_names, active_adapters, disable_adapters = (), ("a",), False

        def forward(self, x):
            return x * (1 if self.disable_adapters else 2)

    model = interp.load_model(checkpoint("qwen2"))
    model.module.model.layers[0].mlp.act_fn = adapter = Adapter()
    on = interp.capture(model, MANY[:1])
    adapter.disable_adapters = True
    off = interp.capture(model, MANY[:1])
    assert on.settings != off.settings and error(on.vectors(1), off.vectors(1)) > 0.01
