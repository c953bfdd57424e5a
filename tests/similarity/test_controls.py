"""Nulls, differences, the class matrix and alignment, each against a plain loop."""

from itertools import combinations, permutations, product

import numpy as np
import pytest
from scipy import stats
from sklearn.decomposition import PCA

import interp
from interp.geometry import area_weights, grid_boxes
from tests.reference import noise

SIDE = 9
BOXES = grid_boxes(SIDE, SIDE, box=(0, 0, 256, 256))
N_IMAGES = 5


def unit(x):
    x = np.asarray(x, float)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def labels_of(n):
    """Two common classes, and one that occurs once."""
    labels = np.random.default_rng(n).choice(["a", "b"], SIDE**2, p=[0.7, 0.3])
    labels[n] = "c"
    return labels


@pytest.fixture(scope="module")
def cache(tiny):
    examples = [
        interp.Example(
            f"{condition}{n}",
            image=noise(256, 256, n + shift),
            regions=BOXES,
            region_labels={"kind": labels_of(n)},
            labels={"condition": condition},
            group=n,
        )
        for condition, shift in (("x", 0), ("y", 50))
        for n in range(N_IMAGES)
    ]
    return interp.capture(tiny("qwen3_5"), examples, layers=[0, 2])


@pytest.fixture(scope="module")
def analysis(cache):
    return interp.similarity_analysis(cache, "kind")


def line(analysis, measure):
    (found,) = analysis.curves.query(
        "condition == 'x' and layer == 2 and measure == @measure"
    ).itertuples()
    return found


def grams(cache, condition="x", layer=2):
    vectors = [unit(cache.regions(f"{condition}{n}", layer)) for n in range(N_IMAGES)]
    return [x @ x.T for x in vectors]


def separation(gram, labels):
    gaps = []
    for name in ("a", "b"):
        inside = np.flatnonzero(labels == name)
        like = [gram[i, j] for i, j in permutations(inside, 2)]
        unlike = [gram[i, j] for i, j in product(inside, np.flatnonzero(labels != name))]
        gaps.append(np.mean(like) - np.mean(unlike))
    return np.mean(gaps)


def test_separation_is_paired_in_each_image_and_its_null_takes_the_other_images_labels(
    cache, analysis
):
    table = np.array(
        [[separation(gram, labels_of(n)) for n in range(N_IMAGES)] for gram in grams(cache)]
    )
    own = table.diagonal()
    exchanged = (table.sum(1) - own) / (N_IMAGES - 1)
    got = line(analysis, "separation")
    low, high = stats.ttest_rel(own, exchanged).confidence_interval()
    assert [got.value, got.null, got.excess_low, got.excess_high] == pytest.approx(
        [own.mean(), exchanged.mean(), low, high], abs=1e-6
    )
    assert (got.n_groups, got.n_pairs) == (N_IMAGES, N_IMAGES * SIDE**2 * (SIDE**2 - 1) // 2)


def test_the_null_of_the_class_gap_is_its_mean_over_every_exchange_of_labels(cache, analysis):
    vectors = [unit(cache.regions(f"x{n}", 2)) for n in range(N_IMAGES)]
    like, unlike = [], []
    for first, second in combinations(range(N_IMAGES), 2):
        cosines = vectors[first] @ vectors[second].T
        for a, b in product(range(N_IMAGES), repeat=2):
            if a != first and b != second:
                are_alike = labels_of(a)[:, None] == labels_of(b)
                like += list(cosines[are_alike])
                unlike += list(cosines[~are_alike])
    assert line(analysis, "class-gap").null == pytest.approx(
        np.mean(like) - np.mean(unlike), abs=1e-6
    )


def test_the_excess_of_the_distance_gap_is_that_of_pairs_of_distinct_tokens(cache, analysis):
    gaps = []
    for n in range(N_IMAGES):
        tokens = unit(cache.read(f"x{n}", 2))
        weights = area_weights(BOXES, cache.token_boxes(f"x{n}")).double().numpy()
        are_distinct = 1 - np.eye(len(tokens))
        near, far = [], []
        for i, j in combinations(range(SIDE**2), 2):
            steps = abs(i // SIDE - j // SIDE) + abs(i % SIDE - j % SIDE)
            if labels_of(n)[i] == labels_of(n)[j] and (steps == 1 or steps >= 7):
                pair_weights = np.outer(weights[i], weights[j]) * are_distinct
                (near if steps == 1 else far).append(
                    np.average(tokens @ tokens.T, weights=pair_weights)
                )
        gaps.append(np.mean(near) - np.mean(far))
    assert line(analysis, "distance-gap").excess == pytest.approx(np.mean(gaps), abs=1e-5)


def test_differences_between_conditions_and_layers_are_paired_t_intervals(cache, analysis):
    def by_image(condition, layer):
        return [separation(g, labels_of(n)) for n, g in enumerate(grams(cache, condition, layer))]

    table = analysis.differences.query("measure == 'separation'").set_index(["between", "at"])
    for key, other in ((("layers", "x"), ("x", 0)), (("conditions", "2"), ("y", 2))):
        low, high = stats.ttest_rel(by_image("x", 2), by_image(*other)).confidence_interval()
        assert table.loc[key, ["low", "high"]].tolist() == pytest.approx([low, high], abs=1e-6)


def test_the_class_matrix_is_the_mean_cosine_of_rows_in_different_groups(cache):
    x, rows = cache.read_layer(2, pool="regions")
    cosines = unit(x) @ unit(x).T
    are_apart = rows["group"].to_numpy()[:, None] != rows["group"].to_numpy()
    matrix = interp.class_matrix(cache, "kind", layer=2)
    for a, b in product("abc", repeat=2):
        pairs = are_apart & np.outer(rows["kind"] == a, rows["kind"] == b)
        assert matrix.loc[a, b] == pytest.approx(cosines[pairs].mean(), abs=1e-6)


def test_the_analysis_prints_findings_and_draws_every_figure(analysis, tmp_path):
    assert "separation cannot be told from 0" in repr(analysis)
    analysis.save(tmp_path)
    written = {path.name for path in tmp_path.iterdir()}
    assert {"differences.csv", "class-matrix.png", "cosines.png", "gap.png"} <= written


@pytest.fixture(scope="module")
def two_models(tiny):
    examples = [interp.Example(n, f"{n // 3 * 7919} and {n}", group=n // 3) for n in range(36)]
    return [interp.capture(tiny(family), examples, layers=[1, 3]) for family in ("qwen2", "llama")]


def test_mutual_neighbours_match_a_loop(two_models):
    def neighbours(x, row):
        x = unit(x - x.mean(0))
        others = [other for other in range(len(x)) if other // 3 != row // 3]
        return set(sorted(others, key=lambda other: -x[row] @ x[other])[:4])

    a, b = two_models[0].vectors(1), two_models[1].vectors(3)
    pairs = [(row, other) for row in range(36) for other in neighbours(a, row) & neighbours(b, row)]
    without = [sum(g not in (i // 3, j // 3) for i, j in pairs) / (4 * 30) for g in range(12)]
    value = len(pairs) / (4 * 36)
    high = value + stats.t.ppf(0.975, 11) * np.sqrt(11 * np.var(without))
    result = interp.alignment(*two_models, metric="mutual-knn", k=4)
    (got,) = result.table.query("layer == 1 and other_layer == 3").itertuples()
    assert [got.value, got.high, got.chance] == pytest.approx([value, high, 4 / 33])
    assert result.figure.axes


def test_cka_by_group_is_the_correlation_of_what_row_effects_leave_of_two_gram_matrices(two_models):
    pairs = [(i, j) for i, j in combinations(range(36), 2) if i // 3 != j // 3]
    design = np.array([np.eye(36)[i] + np.eye(36)[j] for i, j in pairs])

    def residuals(x):
        products = np.array([float(x[i].double() @ x[j].double()) for i, j in pairs])
        return unit(products - design @ np.linalg.lstsq(design, products)[0])

    expected = residuals(two_models[0].vectors(1)) @ residuals(two_models[1].vectors(3))
    assert interp.alignment(*two_models).matrix.loc[1, 3] == pytest.approx(expected, abs=1e-5)


def test_unrelated_rows_that_repeat_within_groups_are_not_aligned(tiny):
    def cache_of(seed, groups):
        rng = np.random.default_rng(seed)
        words = ["".join(rng.choice(list("abcdefghijklmnop"), 30)) for _ in range(40)]
        examples = [
            interp.Example(f"e{n}", f"{words[n // 5]}{n % 5}", group=groups(n)) for n in range(200)
        ]
        return interp.capture(tiny("qwen2"), examples, tokens="all", pool="mean", layers=[2])

    by_group, by_row = (
        interp.layer_cka(cache_of(0, groups), cache_of(1, groups)).loc[2, 2]
        for groups in (lambda n: n // 5, lambda n: n)
    )
    assert abs(by_group) < 0.04 and by_row > 0.1


@pytest.mark.parametrize("n_images", [1, 10])
def test_pca_matches_scikit_learn_with_few_rows_or_many(cache, two_models, n_images):
    source = two_models[0] if n_images == 1 else cache
    x, _ = source.read_layer(source.layers[-1], pool=None if n_images == 1 else "regions")
    theirs = PCA(3).fit(x.double())
    ours = interp.pca(source, layer=source.layers[-1], n_components=3)
    np.testing.assert_allclose(ours.explained, theirs.explained_variance_ratio_, atol=1e-5)
    np.testing.assert_allclose(ours.table[["pc1", "pc2", "pc3"]], theirs.transform(x), atol=1e-2)
    assert ours.figure.axes
