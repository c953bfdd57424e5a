"""Verdicts and gaps are negative where there is nothing to find, and positive where there is."""

import pandas as pd
import pytest

import interp
from tests.simulations import NOTHING_TO_FIND, PLANTED, run


def rates(model, scenario):
    """A few of the runs behind the rates in docs/methods.md."""
    return pd.DataFrame([run(model, scenario, seed, probe=seed < 2) for seed in range(10)]).mean()


@pytest.mark.parametrize("name", NOTHING_TO_FIND)
def test_nothing_is_found_where_there_is_nothing(tiny, name):
    assert rates(tiny("qwen3_5"), NOTHING_TO_FIND[name]).max() <= 0.1


@pytest.mark.parametrize("name", ["in regions", "in texts"])
def test_a_planted_signal_is_found(tiny, name):
    assert rates(tiny("qwen3_5"), PLANTED[name]).min() >= 0.8


def test_a_random_network_is_not_said_to_encode_the_distance_to_the_goal(tiny):
    examples = interp.mazes.examples(interp.mazes.graded(100), conditions=["axes"])
    cache = interp.capture(tiny("qwen3_5"), examples, layers=[0, 2, "final"])
    probes = interp.fit_probes(cache, "distance")
    best = probes.curve.loc[probes.curve["score"].idxmax()]
    assert best["maze"] > best["score"] > max(best["position"], best["pixels"])
    assert not probes.curve["beats_baselines"].any() and "no evidence" in probes.verdict
