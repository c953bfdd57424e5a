"""Every measure against a plain loop over pairs."""

from collections import defaultdict
from dataclasses import replace
from itertools import combinations, permutations, product

import numpy as np
import pytest
import torch
from scipy import stats

import interp
from interp.geometry import grid_boxes
from interp.mazes.analysis import corridor_contrast, maze_curves
from interp.similarity.labels import split_conditions
from tests.reference import MANY, noise

BINS = {
    "distance-1": (1, 1),
    "distance-2-3": (2, 3),
    "distance-4-6": (4, 6),
    "distance-7+": (7, 99),
}


def brute_force(mazes):
    """`mazes` is a list of {cell: (type, unit vector)}."""
    per_maze, pooled = defaultdict(list), defaultdict(list)
    for maze in mazes:
        own = defaultdict(list)
        for (p, (a, u)), (q, (b, v)) in combinations(maze.items(), 2):
            if {a, b} <= {"wall", "floor"}:
                own["-".join(sorted([a, b], reverse=True))].append(u @ v)
                steps = abs(p[0] - q[0]) + abs(p[1] - q[1])
                for name, (low, high) in BINS.items():
                    if a == b and low <= steps <= high:
                        own[name].append(u @ v)
        for name, values in own.items():
            per_maze[name].append(np.mean(values))
    for first, second in product(mazes, repeat=2):
        for (p, (a, u)), (q, (b, v)) in product(first.items(), second.items()):
            if (a, b) == ("start", "goal") or (a == b in ("start", "goal") and first is not second):
                pooled[f"{a}-{b}"].append(u @ v)
            if first is not second:
                pooled["within-class" if a == b else "between-class"].append(u @ v)
            if first is not second and p == q and a == b in ("wall", "floor"):
                pooled["same-coordinate"].append(u @ v)
                others = [u @ w for r, (c, w) in second.items() if c == a and r != p]
                pooled["other-coordinate"].append(np.mean(others))
    m = {name: np.mean(values) for name, values in (per_maze | pooled).items()}
    m["separation"] = (m["wall-wall"] + m["floor-floor"]) / 2 - m["wall-floor"]
    m["coordinate-gap"] = m["same-coordinate"] - m["other-coordinate"]
    m["distance-gap"] = m["distance-1"] - m["distance-7+"]
    m["class-gap"] = m["within-class"] - m["between-class"]
    return m


def as_mazes(cache, layer, transform=lambda x: x):
    x = transform(np.stack([cache.regions(r.id, layer).double().numpy() for r in cache.examples]))
    x /= np.linalg.norm(x, axis=-1, keepdims=True)
    labels = [r.region_labels for r in cache.examples]
    return [
        dict(
            zip(
                zip(own["row"], own["column"], strict=True),
                zip(own["type"], rows, strict=True),
                strict=True,
            )
        )
        for own, rows in zip(labels, x, strict=True)
    ]


@pytest.fixture(scope="module")
def small(tiny):
    return interp.capture(tiny("qwen3_5"), interp.mazes.examples(interp.mazes.graded(5, size=7)))


def test_measures_and_intervals_match_a_loop_over_pairs(small):
    curves = maze_curves(small, layers=[2]).query("condition == 'axes'").set_index("measure")
    axes = small.select(lambda record: record.labels["condition"] == "axes")
    mazes = as_mazes(axes, 2)
    expected = brute_force(mazes)
    without = [brute_force(mazes[:n] + mazes[n + 1 :]) for n in range(5)]
    centred = brute_force(as_mazes(axes, 2, lambda x: x - x.mean((0, 1))))
    scaled = brute_force(as_mazes(axes, 2, lambda x: (x - x.mean((0, 1))) / x.std((0, 1))))
    assert set(curves.index) - {"corridor-slope"} == set(expected)
    for name, value in expected.items():
        half = stats.t.ppf(0.975, 4) * np.sqrt(4 * np.var([own[name] for own in without]))
        got = curves.loc[name, ["value", "low", "high", "centred", "standardised"]].tolist()
        want = [value, value - half, min(value + half, 1), centred[name], scaled[name]]
        assert got == pytest.approx(want, abs=1e-5), name


def test_example_labels_compare_whole_examples_across_groups(tiny):
    examples = [
        interp.Example(
            str(n), f"{'abc'[n % 3] * 4} {n}", labels={"kind": "xyz"[n % 3]}, group=str(n // 2)
        )
        for n in range(12)
    ]
    cache = interp.capture(tiny("qwen2"), examples, tokens="all", layers=[3])
    unit = {
        e: torch.nn.functional.normalize(cache.read(e.id, 3)[1:].mean(0), dim=0) for e in examples
    }
    expected = defaultdict(list)
    for a, b in permutations(examples, 2):
        if a.group != b.group:
            kinds = sorted([a.labels["kind"], b.labels["kind"]])
            for name in (
                "-".join(kinds),
                "within-class" if len({*kinds}) == 1 else "between-class",
            ):
                expected[name].append(float(unit[a] @ unit[b]))
    curves = interp.similarity_curves(cache).set_index("measure")
    assert curves["null"].dropna().to_dict() == {"class-gap": 0}
    for name, values in expected.items():
        assert curves.loc[name, "value"] == pytest.approx(np.mean(values), abs=1e-6)


def test_pooling_before_storage_gives_the_same_curves_without_the_nulls_of_tokens(tiny, small):
    examples = interp.mazes.examples(interp.mazes.graded(5, size=7))
    pooled = maze_curves(interp.capture(tiny("qwen3_5"), examples, pool="regions"))
    assert pooled["value"].tolist() == pytest.approx(maze_curves(small)["value"].tolist(), abs=1e-5)
    assert set(pooled.dropna(subset="null")["measure"]) == {"separation", "class-gap"}


def test_many_classes_and_no_classes(tiny):
    rng, boxes = np.random.default_rng(0), grid_boxes(6, 6, box=(0, 0, 256, 256))
    examples = [
        interp.Example(
            n,
            image=noise(256, 256, n),
            regions=boxes,
            region_labels={"k": rng.integers(12, size=36)},
        )
        for n in range(3)
    ]
    cache = interp.capture(tiny("qwen3_5"), examples, layers=[1])
    expected = []
    for example in examples:
        kinds, gram = (
            np.array(example.region_labels["k"]),
            interp.region_similarity(cache, example.id, 1),
        )
        expected.append(gram[(kinds[:, None] == kinds) & ~np.eye(36, dtype=bool)].mean())
    curves = interp.similarity_curves(cache).set_index("measure")
    assert curves.loc["same-class", "value"] == pytest.approx(np.mean(expected), abs=1e-5)
    bare = [replace(example, regions=None, region_labels={}) for example in examples]
    tokens = interp.capture(tiny("idefics3"), bare, tokens="all", layers=[1])
    assert {"distance-gap", "coordinate-gap"} <= set(interp.similarity_curves(tokens)["measure"])


def with_activations(cache, monkeypatch, make):
    """The cache's real geometry and labels, with made-up token activations."""
    monkeypatch.setattr(interp.Cache, "vectors", lambda self, layer, pool=None: make(self))
    return cache


def test_on_noise_shared_tokens_give_a_distance_gap_and_no_excess(maze_cache, monkeypatch):
    rng = torch.Generator().manual_seed(0)
    with_activations(
        maze_cache, monkeypatch, lambda c: torch.randn(sum(c.n_rows), 64, generator=rng)
    )
    curves = maze_curves(maze_cache, progress=False).query("condition == 'axes'")
    gaps = curves.query("measure == 'distance-gap'")
    assert gaps["value"].mean() == pytest.approx(0.21, abs=0.02) and (gaps["low"] > 0.1).all()
    assert gaps["excess"].abs().max() < 0.005


def test_planted_spatial_structure_is_found(maze_cache, monkeypatch):
    rng = torch.Generator().manual_seed(0)
    waves = torch.randn(2, 64, generator=rng) / 150

    def smooth(cache):
        corners = torch.tensor(cache.table()[["x0", "y0"]].to_numpy())
        return (corners @ waves).sin() + torch.randn(len(corners), 64, generator=rng)

    curves = maze_curves(with_activations(maze_cache, monkeypatch, smooth), layers=[1])
    assert (
        curves.query("measure in ('distance-gap', 'coordinate-gap')")["excess_low"] > 0.05
    ).all()


def test_the_corridor_slope_is_that_of_a_regression_with_a_term_for_each_offset(maze_cache):
    record = maze_cache.example("L4-0-axes")
    maze, gram = (
        interp.mazes.Maze.from_text(record.labels["maze"]),
        interp.region_similarity(maze_cache, record.id, 2),
    )
    pairs = list(combinations([cell for cell in maze.cells if maze.type(cell) == "floor"], 2))
    offsets = np.unique(
        [(abs(a[0] - b[0]), abs(a[1] - b[1])) for a, b in pairs], axis=0, return_inverse=True
    )[1]
    x = np.column_stack(
        [[maze.distances_from(a)[b] for a, b in pairs], np.eye(offsets.max() + 1)[offsets]]
    )
    y = [float(gram[a[0] * 13 + a[1], b[0] * 13 + b[1]]) for a, b in pairs]
    curves = maze_curves(maze_cache.select([record.id]), layers=[2]).set_index("measure")
    assert curves.loc["corridor-slope", "value"] == pytest.approx(
        np.linalg.lstsq(x, y)[0][0], abs=1e-7
    )
    assert abs(corridor_contrast(record).sum()) < 1e-2


def hsic(k, m):
    """The unbiased estimator as Song et al. write it."""
    k, m, n = k - np.diag(np.diag(k)), m - np.diag(np.diag(m)), len(k)
    return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)


def test_cka_matches_the_unbiased_estimator(tiny):
    prompts = [f"{n * 7919} and {n}" for n in range(30)]
    a, b = (interp.capture(tiny(family), prompts) for family in ("qwen2", "llama"))
    k, m = (x.double().numpy() @ x.double().numpy().T for x in (a.vectors(2), b.vectors("final")))
    expected = hsic(k, m) / np.sqrt(hsic(k, k) * hsic(m, m))
    assert interp.layer_cka(a, b).loc[2, "final"] == pytest.approx(expected, abs=1e-5)
    assert interp.layer_cka(a).loc[2, 2] == pytest.approx(1) and expected < 0.95


def test_conditions_may_be_named_like_other_labels(tiny):
    rows = [
        {"prompt": prompt, "condition": ["colour", "shape"][n % 2], "colour": n % 3, "shape": n % 5}
        for n, prompt in enumerate(MANY[:2])
    ]
    cache = interp.capture(tiny("qwen2"), rows, layers=1)
    parts = split_conditions(cache, "condition")
    assert {name: part.examples[0].id for name, part in parts.items()} == {
        "colour": "0",
        "shape": "1",
    }
