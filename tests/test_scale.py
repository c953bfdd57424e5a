"""Analyses give the same results on another device, and in the pieces that bound their memory."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

import interp
import probes
from caches import Entries
from interp.cache import stored_rows
from interp.mazes.analysis import maze_curves
from interp.probing import methods
from interp.similarity import paired_rows, rows
from probes import fitting, tuning
from tests.other_device import DEVICE, OtherDevice
from tests.reference import error


@pytest.fixture(scope="module")
def mazes(maze_cache):
    return maze_cache.select(lambda record: record.labels["condition"] == "axes")


def curves(cache, **options):
    return maze_curves(cache, layers=[2], progress=False, **options)


def probe(cache, target, **options):
    found = interp.fit_probes(cache, target, layers=[1, 2], baselines=False, folds=1, **options)
    return found.curve[["score", "tune_loss"]]


ANALYSES = {
    "curves": curves,
    "cka": lambda cache, **options: interp.layer_cka(cache, max_rows=100, **options),
    "pca": lambda cache, **options: interp.pca(cache, layer=2, **options).table,
    "classes": lambda cache, **options: probe(cache, "on_path", **options),
    "numbers": lambda cache, **options: probe(cache, "distance", **options),
}


@pytest.mark.parametrize("name", ANALYSES)
def test_an_analysis_runs_on_another_device(mazes, name):
    with OtherDevice() as device:
        there = ANALYSES[name](mazes, device=DEVICE)
    assert device.n_products
    pd.testing.assert_frame_equal(there, ANALYSES[name](mazes, device="cpu"), atol=2e-3)


@pytest.mark.parametrize("n_rows", [40, 1100])
def test_wide_features_are_fitted_on_another_device(n_rows):
    x = torch.randn(1, n_rows, 1200, generator=torch.Generator().manual_seed(0))
    with OtherDevice():
        there = probes.fit_ridge(probes.Design(x.to(DEVICE)), x[0, :, :1], torch.tensor([1.0]))
    here = probes.fit_ridge(probes.Design(x), x[0, :, :1], torch.tensor([1.0]))
    assert error(there.weight, here.weight) < 1e-2


@pytest.mark.parametrize("name", ["curves", "cka", "classes"])
def test_an_analysis_is_the_same_in_small_pieces(mazes, name, monkeypatch):
    whole = ANALYSES[name](mazes)
    monkeypatch.setattr(rows, "_BLOCK_PAIRS", 169 * 50)
    monkeypatch.setattr(paired_rows, "_CHUNK_VALUES", 1)
    monkeypatch.setattr(fitting, "_OUTPUTS_AT_ONCE", 1)
    monkeypatch.setattr(methods, "MEMORY_BYTES", 1)
    pd.testing.assert_frame_equal(
        ANALYSES[name](mazes), whole, atol=1e-3 * (name == "classes") + 1e-5
    )


@pytest.mark.parametrize("pool", ["mean", "last", "regions"])
def test_a_pooled_read_holds_few_tokens_at_once(mazes, pool, monkeypatch):
    whole = mazes.vectors(2, pool=pool)
    monkeypatch.setattr(stored_rows, "_POOLED_AT_ONCE", 500)
    n_read = []
    read = Entries.read

    def counting(self, name, *arguments, **options):
        values = read(self, name, *arguments, **options)
        n_read.append(len(values) if name == "residual/2" else 0)
        return values

    monkeypatch.setattr(Entries, "read", counting)
    assert torch.equal(mazes.with_records(mazes.examples).vectors(2, pool=pool), whole)
    assert 0 < max(n_read) < 1000 < sum(n_read)


@pytest.mark.parametrize("kind", ["plain", "in a faint direction", "few rows", "noise"])
def test_the_chosen_penalty_is_as_good_as_the_best_of_scikit_learn(kind):
    rng = np.random.default_rng(0)
    n_train = 30 if kind == "few rows" else 400
    labels = rng.integers(3, size=n_train + 300)
    x = rng.normal(size=(len(labels), 40))
    x[:, :3] += np.eye(3)[labels] * (0 if kind == "noise" else 2)
    if kind == "in a faint direction":
        x += 30 * rng.normal(size=(len(labels), 5)) @ rng.normal(size=(5, 40))
    features = torch.tensor(x).float()[None]
    y = torch.eye(3)[labels]
    ((_, loss),) = probes.fit_heads(
        probes.Design(features[:, :n_train]),
        y[:n_train],
        features[:, n_train:],
        y[n_train:],
        classes=[0, 1, 2],
    )
    z = StandardScaler().fit(x[:n_train]).transform(x)
    losses = []
    for penalty in tuning.PENALTIES:
        fitted = LogisticRegression(C=1 / (n_train * penalty), tol=1e-8, max_iter=5000)
        logits = fitted.fit(z[:n_train], labels[:n_train]).decision_function(z[n_train:])
        for temperature in np.geomspace(0.2, 10, 30):
            probabilities = torch.tensor(logits / temperature).softmax(1)
            losses.append(log_loss(labels[n_train:], probabilities))
    assert loss == pytest.approx(min(losses), rel=0.01)


@pytest.mark.parametrize("n_rows", [100, 1100])
@pytest.mark.parametrize(("n_factors", "noise"), [(1, 0.03), (5, 0.1)])
def test_wide_and_strongly_correlated_features_reach_the_optimum(n_rows, n_factors, noise):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(n_rows, n_factors))
    x = factors @ rng.normal(size=(n_factors, 1200)) + noise * rng.normal(size=(n_rows, 1200))
    y = factors[:, :1] + 0.5 * rng.normal(size=(n_rows, 1))
    features = torch.tensor(x).float()
    z = StandardScaler().fit_transform(x)
    expected = Ridge(alpha=n_rows * 1e-4).fit(z, y).predict(z)
    design = probes.Design(features[None])
    weight, bias = probes.fit_ridge(design, torch.tensor(y).float(), torch.tensor([1e-4]))
    got = features @ weight[0, 0].T + bias[0, 0]
    assert np.abs(got.numpy().ravel() - expected.ravel()).max() < 0.02
