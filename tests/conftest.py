from dataclasses import replace
from functools import cache

import pytest
from hypothesis import settings

import interp
from interp.figures import style
from interp.models.sites import SITES
from interp.tracing.engine import Engine
from tests import checkpoints
from tests.reference import DEVICE, SMOLLM, SMOLVLM

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return cache(lambda family: checkpoints.write(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def tiny(checkpoint):
    return cache(lambda family: interp.load_model(checkpoint(family), device=DEVICE))


@pytest.fixture(scope="session")
def plain(checkpoint):
    """The same tiny models, kept off the prefix tree."""

    @cache
    def load(family):
        model = interp.load_model(checkpoint(family), device=DEVICE)
        model.architecture = replace(model.architecture, why_plain="a test wants that")
        return model

    return load


@pytest.fixture(scope="session")
def smollm():
    return interp.load_model(SMOLLM, dtype="float32", device=DEVICE)


@pytest.fixture(scope="session")
def smolvlm():
    options = {"size": {"longest_edge": 512}}
    return interp.load_model(SMOLVLM, dtype="float32", device=DEVICE, processor_options=options)


@pytest.fixture(scope="session")
def gpt2():
    return interp.load_model("openai-community/gpt2", device=DEVICE)


@pytest.fixture(scope="session")
def maze_cache(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mazes")
    return interp.capture(tiny("qwen3_5"), interp.mazes.examples(), out=folder)


@pytest.fixture(autouse=True, scope="session")
def quick_figures():
    """Embedding a font in a PDF takes a third of a figure's time. The wheel's test does that."""
    style._STYLE["pdf.fonttype"] = 3


@pytest.fixture(autouse=True)
def built_in_sites():
    """A site that a test registers ends with that test."""
    before = dict(SITES)
    yield
    SITES.clear()
    SITES.update(before)


@pytest.fixture
def n_tokens_run(monkeypatch):
    """The number of tokens in each pass from here on."""
    counts = []
    trace = Engine.trace

    def counting(self, target, inputs, visit, method=None):
        counts.append(visit.n_tokens)
        return trace(self, target, inputs, visit, method)

    monkeypatch.setattr(Engine, "trace", counting)
    return counts
