"""The plain path does all that the tree does, and what only a GPU runs is forced on a CPU."""

import weakref
from dataclasses import replace

import pytest
import torch

import interp
from interp.encoding.encoder import Encoder
from interp.layers import FINAL, Tap
from interp.tracing import deltanet, vision
from interp.tracing.requests import make_requests
from interp.tracing.run import Runner
from tests.checkpoints import UNSHARED_FAMILIES, VISION_FAMILIES
from tests.reference import (
    assert_matches_plain,
    error,
    image_examples,
    plain_blocks,
    plain_layers,
    text_examples,
)


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5", "idefics3"])
def test_a_model_that_could_share_prefixes_is_exact_on_the_plain_path(plain, family):
    model = plain(family)
    examples = image_examples() if model.sees else text_examples()
    assert not Runner(Encoder(model)).engine.on_tree
    assert_matches_plain(model, examples, interp.capture(model, examples, tokens="all"))


def blocks_that_run(model):
    """A list that gains each block's number when its first child runs, and the hooks for it."""
    numbers = []
    hooks = [
        next(block.children()).register_forward_hook(lambda *_, n=n: numbers.append(n))
        for n, block in enumerate(plain_blocks(model))
    ]
    return numbers, hooks


def resumed(model, examples, start, tap):
    """Each example's rows at `tap`, run from `start` on, and the blocks that this took."""
    encoder = Encoder(model)
    requests = [
        replace(request, resume=plain_layers(model, example)[0][start].to(model.device))
        for example, request in zip(
            examples, make_requests(encoder, examples, tokens="all"), strict=True
        )
    ]
    numbers, hooks = blocks_that_run(model)
    runner = Runner(encoder)
    runner.read(requests, [tap], start=start)  # the first run also checks the model
    numbers.clear()
    rows = runner.read(requests, [tap], start=start)
    for hook in hooks:
        hook.remove()
    assert sorted(set(numbers)) == list(runner.blocks_run(tap, start=start))
    return [by_tap[tap].cpu() for by_tap in rows], sorted(set(numbers))


@pytest.mark.parametrize("family", [*UNSHARED_FAMILIES, "qwen2", "qwen3_vl"])
@pytest.mark.parametrize(
    ("start", "layer", "blocks"), [(1, 3, [1, 2]), (3, "final", [3]), (4, "final", [])]
)
def test_the_plain_path_starts_late_and_stops_early(plain, family, start, layer, blocks):
    model = plain(family)
    examples = image_examples()[:2] if model.sees else text_examples()
    rows, ran = resumed(model, examples, start, Tap("residual", layer))
    assert ran == blocks
    for example, got in zip(examples, rows, strict=True):
        assert error(got, plain_layers(model, example)[0][layer]) < 1e-4


def test_blocks_that_pass_on_more_than_the_stream_are_not_skipped(checkpoint):
    class Keeps(torch.nn.Identity):
        def forward(self, x):
            self.kept = x.detach().clone()
            return x

    class Adds(torch.nn.Identity):
        def __init__(self, keeps):
            super().__init__()
            vars(self)["keeps"] = keeps

        def forward(self, x):
            return x + vars(self.keeps).pop("kept", 0)

    model = interp.load_model(checkpoint("stablelm"))
    first, _, third, _ = plain_blocks(model)
    first.mlp.act_fn = Keeps()
    third.mlp.act_fn = Adds(first.mlp.act_fn)
    example = text_examples()[0]
    for start, blocks in ((1, [0, 1, 2, 3]), (3, [3])):
        (rows,), ran = resumed(model, [example], start, FINAL)
        assert ran == blocks and error(rows, plain_layers(model, example)[0]["final"]) < 1e-4


@pytest.mark.parametrize("family", ["qwen2", "stablelm"])
def test_the_rows_of_a_pass_keep_none_of_its_batch_alive(tiny, family):
    model = tiny(family)
    encoder = Encoder(model)
    storages = []
    hook = plain_blocks(model)[1].register_forward_hook(
        lambda _, x, y: storages.append(weakref.ref(y.untyped_storage()))
    )
    requests = list(make_requests(encoder, text_examples()[:1], tokens="last"))
    (finished,) = Runner(encoder).run(requests, [Tap("residual", 2), FINAL])
    hook.remove()
    assert all(rows.untyped_storage().nbytes() == 64 * 4 for rows in finished.rows.values())
    assert len(storages) == 1 and storages[0]() is None


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_several_views_at_once_match_plain(tiny, family, monkeypatch):
    model, examples, batch_sizes = tiny(family), image_examples(), []
    encode = vision.Tower._encode
    monkeypatch.setattr(vision, "CPU_VIEWS", vision.GPU_VIEWS)
    monkeypatch.setattr(
        vision.Tower,
        "_encode",
        lambda self, engine, views: batch_sizes.append(len(views)) or encode(self, engine, views),
    )
    assert_matches_plain(model, examples, interp.capture(model, examples, tokens="all"))
    assert max(batch_sizes) > 1


def test_the_stock_delta_rule_matches_plain(tiny, monkeypatch):
    model, examples = tiny("qwen3_5_text"), text_examples()
    chunked = interp.generate(model, examples, max_new_tokens=6)
    monkeypatch.setattr(deltanet, "CHUNKED_DEVICES", ())
    monkeypatch.delattr(deltanet, "_delta_rule")
    assert_matches_plain(model, examples, interp.capture(model, examples, tokens="all"))
    stock = interp.generate(model, examples, max_new_tokens=6)
    assert [example.reply for example in stock] == [example.reply for example in chunked]
