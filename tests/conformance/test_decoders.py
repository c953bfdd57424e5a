"""Every causal architecture of transformers equals its own forward pass, or is refused.

After a change here or in transformers, `python -m tests.conformance` writes the lists anew.
"""

import copy
from dataclasses import replace

import pytest

import interp
from interp.models.decoders import TREE_DECODERS
from interp.tracing import patterns
from tests import checkpoints
from tests.conformance import listing
from tests.conformance.building import TYPES, build
from tests.conformance.checking import outcome
from tests.reference import error, plain_layers

TABLE = listing.read_table()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", TYPES)
def test_it_is_exact_on_the_path_that_the_docs_name(model_type):
    found = outcome(model_type)
    assert listing.heading(found) == TABLE[model_type], found.reason
    assert (found.path == "tree") == (model_type in TREE_DECODERS)


def test_a_tree_without_windows_would_not_pass(monkeypatch):
    scoring = patterns._scoring
    monkeypatch.setattr(patterns, "_scoring", lambda *given: replace(scoring(*given), window=None))
    assert "differs on the tree" in outcome("mistral").reason


def test_a_model_prints_its_path_and_why(monkeypatch):
    def printed(model_type):
        model = interp.load_model(build(model_type), processor=checkpoints.make_tokenizer())
        interp.capture(model, ["Hi"], progress=False)
        return repr(model)

    assert "shares prefixes" in printed("gemma2")
    assert "plain path, since it has blocks of the kind conv" in printed("lfm2")
    monkeypatch.setattr(patterns, "_KNOWN_OPTIONS", patterns._KNOWN_OPTIONS - {"softcap"})
    assert "plain path, since the prefix tree fails on it: its attention takes softcap" in printed(
        "gemma2"
    )


def test_real_pythia_is_as_exact_as_its_own_pass():
    """Its attention scores are so large that float32 itself is off by more than 1e-4."""
    single = interp.load_model("EleutherAI/pythia-70m", dtype="float32")
    double = interp.load_model(copy.deepcopy(single.loaded()).double())
    examples = interp.read_examples([f"The capital of {name} is" for name in ("France", "Peru")])
    truth = [plain_layers(double, example)[0] for example in examples]

    def worst(layers_of):
        pairs = zip(map(layers_of, examples), truth, strict=True)
        return max(error(got[k].float(), exact[k]) for got, exact in pairs for k in exact)

    def captured(model):
        cache = interp.capture(model, examples, tokens="all")
        return worst(lambda example: {k: cache.read(example.id, k) for k in cache.layers})

    own = worst(lambda example: plain_layers(single, example)[0])
    assert captured(single) < 2 * own and captured(double) < 1e-4
    assert single.why_plain is None
