"""Verdicts and gaps are negative where there is nothing to find, and positive where there is."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import interp
from tests.reference import noise
from tests.simulations import NOTHING_TO_FIND, PLANTED, run


def rates(model, scenario):
    """A few of the runs behind the rates in docs/methods.md."""
    return pd.DataFrame([run(model, scenario, seed, probe=seed < 2) for seed in range(5)]).mean()


@pytest.mark.parametrize("name", NOTHING_TO_FIND)
def test_nothing_is_found_where_there_is_nothing(tiny, name):
    assert rates(tiny("qwen3_5"), NOTHING_TO_FIND[name]).max() == 0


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


def by_letter_case(n, word):
    return interp.Example(n, word.upper() if n % 2 else word, labels={"y": n % 2})


def by_second_image(n, word):
    images = [noise(64, 64, n), Image.new("RGB", (64, 64), ["red", "blue"][n % 2])]
    content = [{"type": "image", "image": image} for image in images]
    return interp.Example(n, messages=[{"role": "user", "content": content}], labels={"y": n % 2})


def by_question(n, word):
    return interp.Example(
        n, ["Why so?", "How many?"][n % 2], image=noise(64, 64, n), labels={"y": n % 2}
    )


@pytest.mark.parametrize("make", [by_letter_case, by_second_image, by_question])
def test_a_random_network_is_not_credited_with_what_lies_in_any_part_of_the_input(tiny, make):
    rng = np.random.default_rng(0)
    examples = [make(n, "".join(rng.choice(list("abcdefghij"), 9)) + " is it") for n in range(60)]
    cache = interp.capture(tiny("qwen3_5"), examples, tokens="all", pool="mean", layers=1)
    (line,) = interp.fit_probes(cache, "y").curve.itertuples()
    assert line.score > 0.9 and not line.beats_baselines
    assert not interp.similarity_curves(cache, "y")["beyond_controls"].any()
