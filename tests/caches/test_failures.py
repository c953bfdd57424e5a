"""However an append or an overwrite ends, the folder holds the old cache or the new one."""

import multiprocessing
import os
import pathlib
import random
import resource
import shutil
import signal
import threading
import time
from contextlib import contextmanager
from itertools import count

import pytest
import torch

import interp
from caches import writer
from interp.models.loading import Recipe
from tests.format1 import make
from tests.reference import MANY, assert_same_cache, files

OLD = {"examples": MANY[:30], "tokens": "all", "layers": [1, 2]}
CHANGES = {
    "more examples": {"examples": MANY[:70], "tokens": "all", "layers": [1, 2]},
    "more layers": {"examples": MANY[:30], "tokens": "all", "layers": [1, 2, 4], "site": ["residual", "mlp"]},
    "other tokens": {"examples": MANY[:70], "tokens": "last", "layers": [3], "overwrite": True},
    "other examples": {"examples": MANY[10:70], "tokens": "all", "layers": [1, 2], "overwrite": True},
}  # fmt: skip


@pytest.fixture(scope="module")
def old(tiny, tmp_path_factory):
    return interp.capture(tiny("qwen2"), **OLD, out=tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="module")
def new(tiny):
    return {name: interp.capture(tiny("qwen2"), **change) for name, change in CHANGES.items()}


def state(folder, old, new):
    """Which of the two the folder holds, with every byte and value checked."""
    cache = interp.open_cache(folder)
    cache.verify()
    is_old = cache.store.manifest == old.store.manifest
    assert_same_cache(cache, old if is_old else new)
    return "old" if is_old else "new"


def assert_resumes(model, folder, name, new):
    interp.capture(model, **CHANGES[name], out=folder)
    cache = interp.open_cache(folder)
    assert_same_cache(cache, new[name])
    if CHANGES[name].get("overwrite"):
        manifest = cache.store.manifest
        listed = {"manifest.json", manifest.examples, manifest.vocabulary, *manifest.shards}
        assert {path.name for path in files(folder)} == listed


def change_in_small_shards(model_folder, name, out, started):
    torch.set_num_threads(1)
    writer.SHARD_BYTES = 1
    model = interp.load_model(model_folder, device="cpu")
    interp.capture(model, ["Warm up"], progress=False)
    started.send(None)
    interp.capture(model, **CHANGES[name], out=out, progress=False)
    started.send(None)


def test_twenty_kills_leave_a_whole_cache_and_resume(tiny, checkpoint, old, new, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["interp.capturing.run", "interp.tracing.run", "transformers.models.qwen2.modeling_qwen2", __name__]
    )  # fmt: skip
    folders = (tmp_path / str(number) for number in count())

    def start(name):
        out = shutil.copytree(old.folder, next(folders))
        ours, theirs = context.Pipe()
        process = context.Process(
            target=change_in_small_shards, args=(checkpoint("qwen2"), name, out, theirs)
        )
        process.start()
        assert ours.poll(200)
        ours.recv()
        return process, ours, out

    rng = random.Random(0)
    n_midway = 0
    for name in CHANGES:
        process, pipe, _ = start(name)
        began = time.monotonic()
        pipe.recv()
        duration = time.monotonic() - began
        process.join()
        for _ in range(5):
            process, pipe, out = start(name)
            time.sleep(rng.uniform(0, duration))
            process.kill()
            process.join()
            has_new_shards = len([*out.glob("shards/*")]) > len(old.store.manifest.shards)
            n_midway += state(out, old, new[name]) == "old" and has_new_shards
            assert_resumes(tiny("qwen2"), out, name, new)
    assert n_midway > 0


@pytest.mark.parametrize("name", CHANGES)
def test_the_folder_is_whole_before_every_rename_and_deletion(
    tiny, old, new, name, tmp_path, monkeypatch
):
    """A copy of the folder at each such moment is what a kill there would leave."""
    folder = shutil.copytree(old.folder, tmp_path / "run")
    snapshots = []

    def with_snapshot(step):
        def spy(path, *args, **options):
            if folder in path.parents:
                target = tmp_path / str(len(snapshots))
                snapshots.append(shutil.copytree(folder, target, ignore=lambda *_: [".interp"]))
            return step(path, *args, **options)

        return spy

    with monkeypatch.context() as patch:
        for method in ("replace", "unlink"):
            patch.setattr(pathlib.Path, method, with_snapshot(getattr(pathlib.Path, method)))
        interp.capture(tiny("qwen2"), **CHANGES[name], out=folder)
    states = [state(snapshot, old, new[name]) for snapshot in [*snapshots, folder]]
    assert states == sorted(states, reverse=True) and states.count("old") >= 4
    assert states[-1] == "new"
    for snapshot in snapshots:
        assert_resumes(tiny("qwen2"), snapshot, name, new)


@contextmanager
def files_of_at_most(n_bytes):
    """The system then fails a longer write, as it does on a full disk."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("name", CHANGES)
def test_a_write_that_fails_leaves_the_old_cache(tiny, old, new, name, tmp_path):
    folder = shutil.copytree(old.folder, tmp_path / "run")
    with pytest.raises(interp.CacheError, match="Could not write"), files_of_at_most(9000):
        interp.capture(tiny("qwen2"), **CHANGES[name], out=folder, progress=False)
    assert state(folder, old, new[name]) == "old"
    assert_resumes(tiny("qwen2"), folder, name, new)


def test_a_disk_that_fills_at_the_manifest_leaves_the_old_cache(
    tiny, old, new, tmp_path, monkeypatch, n_tokens_run
):
    folder = shutil.copytree(old.folder, tmp_path / "run")
    write = pathlib.Path.write_bytes

    def full(path, content):
        if path.name == "manifest.json":
            write(path, content[:99])
            raise OSError(28, "No space left on device")
        return write(path, content)

    with monkeypatch.context() as patch, pytest.raises(interp.CacheError, match="No space left"):
        patch.setattr(pathlib.Path, "write_bytes", full)
        interp.capture(tiny("qwen2"), **CHANGES["other examples"], out=folder)
    assert state(folder, old, None) == "old"
    n_tokens_run.clear()
    assert_resumes(tiny("qwen2"), folder, "other examples", new)
    assert not n_tokens_run


@pytest.mark.parametrize("name", ["more examples", "other tokens", "other examples"])
def test_a_nan_leaves_the_old_cache(tiny, old, new, name, tmp_path):
    folder = shutil.copytree(old.folder, tmp_path / "run")
    overflow = interp.edits.add(torch.full((64,), 3e38), layer=0)
    with pytest.raises(interp.InputError, match=r"Example '50'.*not finite"):
        interp.capture(tiny("qwen2"), **CHANGES[name], edits={"50": [overflow] * 2}, out=folder)
    assert state(folder, old, None) == "old"
    assert_resumes(tiny("qwen2"), folder, name, new)


def test_an_overwrite_with_a_checkpoint_that_fails_to_load_changes_nothing(
    checkpoint, old, tmp_path
):
    folder = shutil.copytree(old.folder, tmp_path / "run")
    broken = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    os.truncate(broken / "model.safetensors", 5000)
    before = files(folder)
    with pytest.raises(interp.InputError, match="Cannot load"):
        interp.capture(interp.Model(Recipe(str(broken))), **OLD, out=folder, overwrite=True)
    assert files(folder) == before


def test_an_overwrite_that_cannot_lie_beside_the_old_cache_says_how_to_make_room(
    tiny, old, tmp_path, monkeypatch, n_tokens_run
):
    folder = shutil.copytree(old.folder, tmp_path / "run")
    before = files(folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 10**5))
    for model, examples in ((tiny("llama"), MANY[:30]), (tiny("qwen2"), MANY[:29])):
        with pytest.raises(interp.CacheError, match=r"freed only once.*delete .*shards and"):
            interp.capture(model, **OLD | {"examples": examples}, out=folder, overwrite=True)
    assert files(folder) == before and not n_tokens_run


def test_readers_are_served_throughout_an_append(tiny, old, new, tmp_path, monkeypatch):
    folder = shutil.copytree(old.folder, tmp_path / "run")
    monkeypatch.setattr(writer, "SHARD_BYTES", 1)
    ended = threading.Event()
    outcomes = []

    def read():
        while not ended.is_set():
            try:
                outcomes.append(len(interp.open_cache(folder).vectors(2, pool="mean")))
            except Exception as error:
                outcomes.append(error)

    reader = threading.Thread(target=read)
    reader.start()
    for n_examples in (40, 50, 60):
        interp.capture(tiny("qwen2"), **OLD | {"examples": MANY[:n_examples]}, out=folder)
    ended.set()
    reader.join()
    assert {30, 40, 50} <= set(outcomes) <= {30, 40, 50, 60}


def test_a_head_or_gate_that_cannot_be_saved_leaves_the_earlier_one(tmp_path):
    folder = shutil.copytree(make.DATA / "gate", tmp_path / "gate")
    policy = interp.EarlyExit.load(folder)
    before = files(folder)
    for saved, place in ((policy, folder), (policy.heads[1], folder / "head-0")):
        with pytest.raises(ValueError, match="Could not write"), files_of_at_most(400):
            saved.save(place)
    assert files(folder) == before
