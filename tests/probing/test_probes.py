"""Heads against scikit-learn, and probes that cannot leak."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss, r2_score, roc_auc_score
from sklearn.preprocessing import StandardScaler

import interp
import probes
from interp.probing import methods, targets
from probes.intervals import share_interval


def features(n_rows, width, n_layers=2):
    """Correlated, far from zero, and with one huge dimension, as activations are."""
    rng = torch.Generator().manual_seed(0)
    x = torch.randn(n_layers, n_rows, 12, generator=rng) @ torch.randn(12, width, generator=rng)
    x += torch.randn(x.shape, generator=rng) + 5
    x[..., 0] *= 500
    return x, x[0, :, 1:5] - 5 + 2 * torch.randn(n_rows, 4, generator=rng)


@pytest.mark.parametrize(
    ("n_classes", "soft", "width"), [(2, 0, 40), (4, 0, 40), (4, 1, 40), (4, 0, 1100)]
)
def test_logistic_heads_reach_scikit_learns_loss(n_classes, soft, width):
    x, scores = features(300, width)
    scores = scores[:, :n_classes]
    good = scores >= scores.amax(1, keepdim=True) - 2 * soft
    y, penalties = good / good.sum(1, keepdim=True), torch.tensor([1e-3, 0.1])
    weight, bias = probes.fit_logistic(probes.Design(x), y, penalties)
    rows, labels = y.nonzero().T.numpy()
    shares = y[rows, labels].numpy()
    for layer, index in [(0, 0), (0, 1), (1, 0)]:
        scaler, penalty = StandardScaler().fit(x[layer].double()), float(penalties[index])
        z = scaler.transform(x[layer].double())[rows]
        theirs = LogisticRegression(C=1 / (300 * penalty), tol=1e-9, max_iter=5000).fit(
            z, labels, shares
        )
        ours = probes.LinearHead(
            weight[layer, index], bias[layer, index], [*range(n_classes)]
        ).to_sklearn()
        losses = [
            log_loss(labels, p, sample_weight=shares) + penalty / 2 * (w**2).sum()
            for p, w in [
                (theirs.predict_proba(z), theirs.coef_),
                (ours.predict_proba(x[layer].double().numpy()[rows]), ours.coef_ * scaler.scale_),
            ]
        ]
        assert losses[1] == pytest.approx(losses[0], abs=3e-5)


@pytest.mark.parametrize("width", [40, 1100])
def test_ridge_heads_match_scikit_learn_in_memory_and_streamed(width):
    x, scores = features(300, width)
    y, z = scores[:, :1] * 100 + 7, StandardScaler().fit_transform(x[1].double())
    expected = Ridge(alpha=300 * 0.1).fit(z, y[:, 0]).predict(z)
    for source in (x, lambda: x.split(70, dim=1)):
        weight, bias = probes.fit_ridge(probes.Design(source), y, torch.tensor([0.1]))
        got = probes.LinearHead(weight[1, 0], bias[1, 0]).to_sklearn().predict(x[1].numpy())
        assert np.abs(got - expected).max() < 5e-3 * float(y.std())


def test_the_total_probability_loss_may_favour_one_good_answer():
    x, _ = features(200, 8, 1)
    y = torch.tensor([[0.5, 0.5, 0.0], [0.5, 0.0, 0.5]]).repeat(100, 1)
    for any_of, low, high in ((False, 0.45, 0.55), (True, 0.99, 1)):
        weight, bias = probes.fit_logistic(probes.Design(x), y, torch.tensor([1.0]), any_of=any_of)
        assert low < (x[0] @ weight[0, 0].T + bias[0, 0]).softmax(1)[:, 0].mean() <= high


def words(n=90, **labels):
    rng = np.random.default_rng(0)
    return [
        interp.Example(
            str(index),
            "".join(rng.choice(list("abc" if index % 2 else "xyz"), 6)),
            labels={
                "side": "early" if index % 2 else "late",
                "size": index % 2 + rng.random() / 9,
                **labels,
            },
            group=str(index // 3),
        )
        for index in range(n)
    ]


@pytest.fixture(scope="module")
def cache(tiny):
    return interp.capture(tiny("qwen2"), words(), tokens=[-25, -24, -23])


def test_a_probe_finds_what_is_there_and_its_baselines_do_not(cache):
    found = interp.fit_probes(cache, "Side", pool="mean", folds=1)
    assert found.curve["score"].max() > 0.9 > found.curve["shuffled"].mean() + 0.15
    groups = [{record.group for record in part.examples} for part in found.split]
    assert [*map(len, groups)] == [18, 6, 6] and len(set.union(*groups)) == 30


def test_nothing_is_fitted_or_chosen_on_test_rows(cache, tiny):
    train, tune, test = cache.split(0.6, 0.2, 0.2)
    flipped = [
        replace(e, id=f"x{e.id}", prompt=e.prompt.upper(), group=f"x{e.group}") for e in words(30)
    ]
    other = interp.capture(tiny("qwen2"), flipped, tokens=[-25, -24, -23])
    a, b = (interp.fit_probes(cache, "side", split=(train, tune, last)) for last in (test, other))
    assert a.best.layer == b.best.layer and not a.curve["score"].equals(b.curve["score"])
    for layer, head in a.heads.items():
        assert torch.equal(head.weight, b.heads[layer].weight)
        assert head.temperature == b.heads[layer].temperature
    with pytest.raises(interp.InputError, match="in two parts"):
        interp.fit_probes(cache, "side", split=(train, tune, train))


def test_streaming_gives_the_heads_that_memory_does(cache, monkeypatch):
    held = interp.fit_probes(cache, "side", layers=[2], penalties=[0.1]).best
    monkeypatch.setattr(methods, "MEMORY_BYTES", 0)
    monkeypatch.setattr(targets, "_CHUNK_BYTES", 64 * 4 * 20)
    streamed = interp.fit_probes(cache, "side", layers=[2], penalties=[0.1]).best
    torch.testing.assert_close(streamed.outputs(cache), held.outputs(cache), atol=2e-3, rtol=0)


def test_scores_match_scikit_learn_by_row_and_by_example(cache):
    probes = interp.fit_probes(cache, "side", layers=[4], penalties=[30])
    head, test = probes.best, probes.split.test
    x, rows = test.read_layer(4)
    estimator, scores = head.to_sklearn(), head.score(test)
    p = estimator.predict_proba(x.numpy())[:, 1]
    assert scores.loc["row", "accuracy"] == pytest.approx(estimator.score(x.numpy(), rows["side"]))
    assert scores.loc["row", "auroc"] == pytest.approx(roc_auc_score(rows["side"], p))
    by_example = roc_auc_score(rows["side"][::3], p.reshape(-1, 3).mean(1))
    assert scores.loc["example", "auroc"] == pytest.approx(by_example)
    torch.testing.assert_close(
        head.direction(), torch.tensor(estimator.coef_[0] * head.temperature).float()
    )
    ridge = interp.fit_probes(cache, "size", layers=[4], split=probes.split).best
    assert ridge.score(test).loc["row", "r2"] == pytest.approx(
        r2_score(rows["size"], ridge.predict(x)), abs=1e-5
    )


def test_a_saved_head_refuses_another_model_or_layer(cache, tiny, tmp_path):
    head = interp.fit_probes(cache, "side", layers=[2]).best
    head.save(tmp_path)
    loaded, other = interp.Head.load(tmp_path), interp.capture(tiny("llama"), words())
    assert torch.equal(loaded.outputs(cache), head.outputs(cache))
    for options in ({"cache": other}, {"cache": cache, "layer": 3}):
        with pytest.raises(interp.InputError, match="transfer=True"):
            loaded.score(**options)
        assert not torch.equal(loaded.outputs(**options, transfer=True), loaded.outputs(cache))


@pytest.mark.parametrize("target", ["type", "row", "on_path", "distance"])
def test_the_built_in_maze_targets_have_their_baselines(maze_cache, target):
    (line,) = interp.fit_probes(maze_cache, target, layers=[0], penalties=[0.01]).curve.to_dict(
        "records"
    )
    assert line["selectivity"] == max(line["score"], 0) - max(line["control"], 0)
    assert line["metric"] == ("R²" if target == "distance" else "accuracy")
    if target == "type":
        assert line["pixels"] > 0.99 > line["position"] and line["score"] > line["majority"]
    if target == "row":
        assert line["position"] > 0.98 > line["pixels"] + 0.5


def test_intervals_count_groups_and_not_rows():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        right = rng.random((12, 50)) < rng.beta(7, 3, (12, 1))
        _, low, high = share_interval(right.ravel(), np.repeat(range(12), 50))
        covered.append(low <= 0.7 <= high)
    assert 0.92 < np.mean(covered) < 0.99
    assert share_interval(np.ones(600), np.repeat(range(12), 50))[1] < 0.8


def test_a_column_of_numbers_with_a_stray_word_is_not_taken_for_classes(tiny):
    rows = [{"prompt": f"n {n}", "size": "#DIV/0!" if n % 4 == 0 else f"{n}.5"} for n in range(20)]
    with pytest.raises(
        interp.InputError, match="looks like numbers, but has text such as '#DIV/0!'"
    ):
        interp.fit_probes(interp.capture(tiny("qwen2"), rows), "size")
