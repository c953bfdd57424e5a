"""Cross-validation, each kind of probe and each score, against scikit-learn or a plain loop."""

import numpy as np
import pytest
import torch
from scipy.stats import binomtest
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import balanced_accuracy_score, r2_score, roc_auc_score
from sklearn.neighbors import NearestCentroid
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import interp
from interp.probing import targets
from interp.probing.folds import make_plan
from probes import metrics
from probes.intervals import gain_interval, group_mean
from probes.networks import Sequences, attend, fit_attention, fit_mlp
from tests.simulations import activations


@pytest.fixture(scope="module")
def examples():
    rng = np.random.default_rng(0)
    examples = []
    for n in range(240):
        kind = rng.choice(3, p=[0.5, 0.3, 0.2])
        word = "".join(rng.choice(list(["abcd", "cdef", "efga"][kind]), rng.integers(4, 9)))
        labels = {"kind": "xyz"[kind], "length": float(len(word)), "a": word.count("a") + 0.5}
        examples.append(interp.Example(n, f"{n} {word}", labels=labels, group=n // 4, chat=False))
    return examples


@pytest.fixture(scope="module")
def cache(tiny, examples):
    return interp.capture(tiny("qwen2"), examples, tokens="all", layers=[1, 3, "final"])


def folds_of(cache, target):
    rows = targets.rows_to_fit(cache, target, "mean")
    plan = make_plan(cache, rows, None, None, classify=target == "kind", seed=0)
    return rows.table["id"].map(plan.fold_of).to_numpy()


def test_folds_keep_groups_whole_and_share_out_a_rare_class(tiny):
    examples = [
        interp.Example(n, f"text {n}", labels={"kind": n < 10}, group=n // 2) for n in range(100)
    ]
    fold = folds_of(interp.capture(tiny("qwen2"), examples, layers=[1]), "kind")
    assert (fold[::2] == fold[1::2]).all()
    assert np.bincount(fold).tolist() == [20] * 5 and np.bincount(fold[:10]).tolist() == [2] * 5


def test_cross_validation_chooses_penalty_and_layer_inside_each_fold_as_a_loop_does(cache):
    penalties = [1e-3, 0.1, 10]
    fold = folds_of(cache, "length")
    y = cache.table(pool="mean")["length"].to_numpy()
    predicted = np.zeros((len(cache.layers), len(y)))
    at_chosen_layer = np.zeros(len(y))
    for tested in range(5):
        test, tune = fold == tested, fold == (tested + 1) % 5
        train = ~test & ~tune
        losses = []
        for index, layer in enumerate(cache.layers):
            x = cache.vectors(layer, pool="mean").double().numpy()
            fits = [
                make_pipeline(StandardScaler(), Ridge(train.sum() * p)).fit(x[train], y[train])
                for p in penalties
            ]
            best = max(fits, key=lambda fit, x=x, tune=tune: fit.score(x[tune], y[tune]))
            predicted[index, test] = best.predict(x[test])
            losses.append(-best.score(x[tune], y[tune]))
        at_chosen_layer[test] = predicted[np.argmin(losses), test]
    probes = interp.fit_probes(cache, "length", pool="mean", penalties=penalties, baselines=False)
    assert probes.n_folds == 5 and probes.curve["n_groups"].tolist() == [60] * 3
    np.testing.assert_allclose(
        probes.curve["score"], [r2_score(y, p) for p in predicted], atol=1e-3
    )
    assert probes.chosen.value == pytest.approx(r2_score(y, at_chosen_layer), abs=1e-3)


def fitted(cache, target, **options):
    probes = interp.fit_probes(cache, target, folds=1, layers=[3], baselines=False, **options)
    x, rows = probes.split.train.read_layer(3, pool="mean")
    x_test, test_rows = probes.split.test.read_layer(3, pool="mean")
    return probes, x.numpy(), rows, x_test.numpy(), test_rows


def test_means_are_the_nearest_centroid_and_scores_are_scikit_learns(cache):
    probes, x, rows, x_test, test_rows = fitted(cache, "kind", method="means", pool="mean")
    expected = NearestCentroid().fit(x, rows["kind"]).predict(x_test)
    assert list(probes.best.predict(torch.tensor(x_test))) == list(expected)
    (line,) = probes.curve.itertuples()
    p = probes.best.outputs(probes.split.test).double()
    area = roc_auc_score(test_rows["kind"], p / p.sum(1, keepdim=True), multi_class="ovr")
    assert line.auroc == pytest.approx(area)
    assert line.balanced_accuracy == pytest.approx(
        balanced_accuracy_score(test_rows["kind"], expected)
    )


def test_the_component_is_a_logistic_regression_on_the_first_principal_component(cache):
    probes, x, rows, x_test, _ = fitted(cache, "kind", method="component", pool="mean")
    theirs = make_pipeline(PCA(1), StandardScaler(), LogisticRegression(C=1e4 / len(x)))
    expected = theirs.fit(x, rows["kind"]).predict(x_test)
    assert list(probes.best.predict(torch.tensor(x_test))) == list(expected)


def test_several_numbers_at_once_are_one_ridge_regression(cache):
    names = ["length", "a"]
    probes, x, rows, x_test, test_rows = fitted(cache, names, pool="mean", penalties=[0.1])
    theirs = make_pipeline(StandardScaler(), Ridge(len(x) * 0.1)).fit(x, rows[names])
    expected = r2_score(test_rows[names], theirs.predict(x_test), multioutput="raw_values")
    got = probes.curve.loc[0, ["r2_length", "r2_a", "score"]].tolist()
    assert got == pytest.approx([*expected, expected.mean()], abs=1e-3)


def test_the_mlp_learns_what_no_line_can_as_well_as_scikit_learns():
    x = torch.randn(1500, 8, generator=torch.Generator().manual_seed(0))
    label = (x[:, 0] * x[:, 1] > 0).long()
    y = torch.eye(2)[label]
    head, _ = fit_mlp(100 * x[:800] + 7, y[:800], 100 * x[800:1000] + 7, y[800:1000], [0, 1])
    ours = float((head(100 * x[1000:] + 7).argmax(1) == label[1000:]).float().mean())
    theirs = MLPClassifier(64, learning_rate_init=0.01, random_state=0).fit(x[:800], label[:800])
    assert ours > theirs.score(x[1000:], label[1000:]) - 0.03 > 0.9
    assert LogisticRegression().fit(x[:800], label[:800]).score(x[1000:], label[1000:]) < 0.6


def test_attention_is_a_softmax_over_each_example_and_finds_the_one_token_that_matters():
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(20, 40, (600,), generator=generator)
    tokens = torch.randn(int(lengths.sum()), 8, generator=generator)
    label = torch.arange(600) % 2
    marked = lengths.cumsum(0) - 3
    tokens[marked, 0] += 6
    tokens[marked, 1] = 2.0 * label - 1
    train, tune, test = (Sequences(tokens, lengths)[n] for n in torch.arange(600).split(200))
    y = torch.eye(2)[label[:200]]
    head, _ = fit_attention(train, y, tune, y, [0, 1])
    parts = test.tokens.split(test.lengths.tolist())
    pooled = torch.stack([(part @ head.query).softmax(0) @ part for part in parts])
    torch.testing.assert_close(attend(test, head.query), pooled)
    assert (head(pooled).argmax(1) == label[:200]).float().mean() > 0.95
    means = torch.stack([part.mean(0) for part in parts])
    assert LogisticRegression().fit(means, label[:200]).score(means, label[:200]) < 0.7


@pytest.mark.parametrize("method", ["means", "mlp", "attention"])
def test_every_kind_of_head_is_saved_whole_and_exits_early_live(
    cache, examples, tiny, method, tmp_path
):
    pool = None if method == "attention" else "mean"
    train, tune, calibration, test = cache.split(3, 1, 1, 1)
    probes = interp.fit_probes(
        cache, "kind", method=method, pool=pool, split=(train, tune, test), baselines=False
    )
    interp.certify_gate(probes, calibration, risk=0.5).save(tmp_path)
    policy = interp.EarlyExit.load(tmp_path)
    live = interp.Predictor(tiny("qwen2"), policy)([examples[int(r.id)] for r in test.examples])
    for index, (layer, confidence) in enumerate(
        zip(live["layer"], live["confidence"], strict=True)
    ):
        cached = probes.heads[layer].outputs(test)[index]
        assert confidence == pytest.approx(float(cached.max()), abs=1e-3)


def test_intervals_of_r_squared_stay_in_range_and_cover_the_truth():
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(300):
        signal, noise = torch.tensor(rng.normal(size=(2, 20, 1)) + rng.normal(size=(2, 20, 5)))
        outputs, y = signal.view(-1, 1), (signal + noise).view(-1, 1)
        _, low, high = metrics.score(outputs, y, np.repeat(range(20), 5), classify=False)
        assert high <= 1
        covered.append(low <= 0.5 <= high)
    assert 0.92 < np.mean(covered) < 0.99


def test_the_verdict_needs_groups_and_yields_to_a_users_baseline_and_to_random_weights(
    tiny, checkpoint
):
    rng = np.random.default_rng(0)
    hidden = rng.integers(2, size=120)
    examples = [interp.Example(n, f"text {n}", labels={"y": int(y)}) for n, y in enumerate(hidden)]
    cache = interp.capture(tiny("qwen2"), examples, layers=[1])
    untrained = interp.load_model(checkpoint("qwen2"), random_seed=1)
    random = interp.capture(untrained, examples, layers=[1])
    with activations({str(n): {1: y + rng.normal(size=(1, 64))} for n, y in enumerate(hidden)}):
        assert "beats every baseline (" in interp.fit_probes(cache, "y").verdict
        few = cache.select(range(9))
        assert "too few groups to say" in interp.fit_probes(few, "y").verdict
        for options, best in (
            ({"baselines": {"mine": lambda rows: hidden[rows["id"].astype(int)]}}, "mine"),
            ({"beside": {"r": random}}, "random weights (r)"),
        ):
            (line,) = interp.fit_probes(cache, "y", **options).curve.itertuples()
            assert line.best_baseline == best and not line.beats_baselines


def test_a_target_of_noise_does_not_pass_on_the_strength_of_another(tiny):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(120, 2))
    examples = [
        interp.Example(n, f"text {n}", labels={"a": a, "b": b}) for n, (a, b) in enumerate(values)
    ]
    cache = interp.capture(tiny("qwen2"), examples, layers=[1])
    with activations(
        {str(n): {1: a + rng.normal(size=(1, 64))} for n, (a, _) in enumerate(values)}
    ):
        assert interp.fit_probes(cache, ["a", "b"]).verdict.endswith(
            "all of them, but some do for a."
        )


def test_a_few_wins_and_no_loss_are_no_sure_gain():
    for n_wins, is_sure in ((4, False), (7, True)):
        wins = np.arange(175) < n_wins
        assert (binomtest(n_wins, n_wins).pvalue < 0.05) == is_sure
        assert (gain_interval(group_mean(wins, range(175)), 175).low > 0) == is_sure
