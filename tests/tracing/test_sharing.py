"""Trunks, lanes and the relay between windows change the time of a run, and never its result."""

import threading

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import interp
from interp.capturing import filling
from interp.encoding.encoder import Encoder
from interp.layers import FINAL
from interp.tracing import attention_plan, kernels, lanes, run, tree
from interp.tracing.engine import Engine
from interp.tracing.plan import plan
from interp.tracing.requests import make_requests
from tests.checkpoints import TEXT_FAMILIES, VISION_FAMILIES
from tests.reference import (
    INSTRUCTIONS,
    MANY,
    assert_matches_plain,
    error,
    image_examples,
    plain_blocks,
    plain_layers,
    text_examples,
)

QUESTIONS = [
    interp.Example(number, f"{INSTRUCTIONS * 4}{word} is {number}?")
    for number, word in enumerate(["What", "Why", "Where"] * 4)
]


@pytest.fixture
def small_passes(monkeypatch):
    """With these, short prompts are treated as long ones are."""
    monkeypatch.setattr(run, "tokens_per_pass", lambda model: 40)
    monkeypatch.setattr(attention_plan, "MIN_TRUNK", 4)
    monkeypatch.setattr(attention_plan, "MIN_TRUNK_SCORES", 1)
    monkeypatch.setattr(attention_plan, "MAX_MASKED_QUERIES", 10)


@pytest.fixture
def tracing_threads(monkeypatch):
    """Turns lanes on, and gains the thread of each pass and the number of cores that it has."""
    monkeypatch.setattr(lanes, "MIN_WIDTH", 0)
    threads = set()
    trace = Engine.trace

    def noting(*arguments):
        if threading.current_thread() is not threading.main_thread():
            threads.add((threading.get_ident(), torch.get_num_threads()))
        return trace(*arguments)

    monkeypatch.setattr(Engine, "trace", noting)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield threads
    after = torch.get_num_threads()
    torch.set_num_threads(before)
    assert after == 2


@pytest.mark.parametrize("with_trunks", [True, False], ids=["as on a CPU", "as on a GPU"])
@pytest.mark.parametrize("family", [*TEXT_FAMILIES, "gemma3", "qwen3_vl"])
def test_long_prefixes_match_plain(tiny, family, with_trunks, small_passes, monkeypatch):
    if not with_trunks:
        monkeypatch.setattr(tree, "gives_totals", lambda device: False)
        monkeypatch.setattr(kernels, "gives_totals", lambda device: False)
    model = tiny(family)
    long = [interp.Example(word, f"{INSTRUCTIONS * 2}{word * 60}") for word in ("a ", "b ")]
    examples = image_examples() if model.sees else [*text_examples(), *long]
    assert_matches_plain(model, examples, interp.capture(model, examples, tokens="all"))


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text", "stablelm", *VISION_FAMILIES[2:4]])
def test_passes_side_by_side_match_plain(tiny, family, tracing_threads, monkeypatch):
    monkeypatch.setattr(run, "tokens_per_pass", lambda model: 200)
    model = tiny(family)
    examples = [interp.Example(f"n{n}", INSTRUCTIONS + text) for n, text in enumerate(MANY[:15])]
    examples += image_examples() if model.sees else []
    assert_matches_plain(model, examples, interp.capture(model, examples, tokens="all"))
    assert model.device.type != "cpu" or {n_cores for _, n_cores in tracing_threads} == {1}


def test_the_hooks_that_transformers_leaves_behind_keep_lanes_and_hidden_states(
    checkpoint, tracing_threads, monkeypatch
):
    monkeypatch.setattr(run, "tokens_per_pass", lambda model: 200)
    model = interp.load_model(checkpoint("llava"), device="cpu")
    examples = image_examples()
    plain_layers(model, examples[0])
    assert_matches_plain(model, examples, interp.capture(model, examples, tokens="all"))
    assert tracing_threads


def test_an_error_in_one_lane_ends_the_run(tiny, tracing_threads, monkeypatch):
    monkeypatch.setattr(run, "tokens_per_pass", lambda model: 200)
    model = tiny("qwen2")
    interp.capture(model, ["The self-check runs first."])
    attend = tree.Tree.attend

    def failing(self, layer, *arguments):
        if layer == 2 and self.new[0] == 0:
            raise ZeroDivisionError
        return attend(self, layer, *arguments)

    monkeypatch.setattr(tree.Tree, "attend", failing)
    with pytest.raises(ZeroDivisionError):
        interp.capture(model, MANY)


def test_lanes_run_the_model_as_it_was_when_the_run_was_set_up(
    checkpoint, tracing_threads, monkeypatch
):
    monkeypatch.setattr(run, "tokens_per_pass", lambda model: 200)
    model = interp.load_model(checkpoint("qwen2"), device="cpu")
    encoder = Encoder(model)
    runner = run.Runner(encoder)
    requests = list(make_requests(encoder, interp.read_examples(MANY), tokens="last"))
    attention = plain_blocks(model)[0].self_attn
    with monkeypatch.context() as patch:
        patch.setattr(attention, "scaling", 0.0)
        runner.read(requests, [FINAL])
    examples = interp.read_examples(MANY[:40])
    assert_matches_plain(model, examples, interp.capture(model, examples))
    assert tracing_threads


@pytest.mark.parametrize("tokens", ["last", "all"])
@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text"])
def test_a_prefix_runs_once_in_a_capture_of_many_windows(
    tiny, family, tokens, n_tokens_run, monkeypatch
):
    model = tiny(family)
    interp.capture(model, ["The self-check runs first."])
    n_prefix = len(model.tokenizer(INSTRUCTIONS * 4)["input_ids"])
    totals = []
    for n_window in (2**19, 2 * n_prefix):
        monkeypatch.setattr(filling, "WINDOW_TOKENS", n_window)
        n_tokens_run.clear()
        cache = interp.capture(model, QUESTIONS, tokens=tokens)
        totals.append(sum(n_tokens_run))
    assert len(n_tokens_run) >= 6 and totals[1] < totals[0] + n_prefix / 2
    assert_matches_plain(model, QUESTIONS, cache)


def test_edited_examples_do_not_go_on_from_an_unedited_prefix(tiny, monkeypatch):
    model = tiny("qwen2")
    edits = {"5": interp.edits.ablate(layer=1, tokens=[20], value=0), "6": []}
    whole = interp.capture(model, QUESTIONS, edits=edits).vectors(3)
    monkeypatch.setattr(filling, "WINDOW_TOKENS", 1)
    assert error(interp.capture(model, QUESTIONS, edits=edits).vectors(3), whole) < 1e-4
    assert error(interp.capture(model, QUESTIONS).vectors(3), whole) > 1e-3


@pytest.mark.parametrize("window", [None, 1024])
def test_masks_grow_no_faster_than_long_prompts(window):
    def n_masked(length):
        n_shared = length * 6 // 10
        keys = [np.array([0] * n_shared + [end] * (length - n_shared)) for end in (1, 2)]
        plans = [
            attention_plan.plan_attention(branches, {}, window, with_trunks=True)
            for branches in plan(keys, budget=1024)
        ]
        return sum(g.visible.size for each in plans for g in each.groups if g.visible is not None)

    assert n_masked(32_000) <= 12 * n_masked(3_200)


def test_a_block_launches_fewer_kernels_than_in_plain_transformers(tiny):
    class Counting(TorchDispatchMode):
        n_kernels = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            self.n_kernels += not function.is_view
            return function(*arguments, **options or {})

    model = tiny("llama")
    example = interp.Example("a", token_ids=range(10, 200))

    def ours(layer):
        with Counting() as counted:
            interp.activations(model, example, layer=layer, tokens="all")
        return counted.n_kernels

    ours(1)
    with Counting() as counted, torch.no_grad():
        model.loaded().model(torch.arange(10, 200, device=model.device)[None], use_cache=False)
    assert ours(4) - ours(3) < 0.95 * counted.n_kernels / 4
