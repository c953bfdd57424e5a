"""A probe along each text, and a probe's held-out predictions."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, r2_score, roc_auc_score

import interp


@pytest.fixture(scope="module")
def cache():
    """The class shows from the fourth token on, and the first token is huge."""
    rng = np.random.default_rng(0)
    texts = [rng.normal(size=(rng.integers(5, 9), 8)) for _ in range(200)]
    for number, tokens in enumerate(texts):
        tokens[0] *= 100
        tokens[3:, 0] += 4 * (number % 2)
    rows = [
        {"prompt": f"Text {n}", "odd": n % 2, "size": float(x[1:, 1].mean())}
        for n, x in enumerate(texts)
    ]
    return interp.cache_from_arrays({1: texts}, rows, rows="tokens", model_name="made")


def test_the_running_score_is_the_head_on_the_mean_so_far(cache):
    probes = interp.fit_probes(cache, "odd", pool="mean", baselines=False)
    head = probes.best
    result = interp.monitor(head, cache)
    test = probes.split.test.examples
    assert set(result.table.query("held_out")["id"]) == {record.id for record in test}
    truth = [record.labels["odd"] for record in test]
    curve = result.curve.set_index("n_tokens")
    for n_tokens in (2, 3, 5, 8):
        both = np.array([head(cache.read(r.id, 1)[1:n_tokens].mean(0)).tolist() for r in test])
        scores = both[:, 1]
        assert curve.loc[n_tokens, "accuracy"] == pytest.approx(
            accuracy_score(truth, np.greater(scores, 0.5))
        )
        assert curve.loc[n_tokens, "auroc"] == pytest.approx(
            roc_auc_score(np.eye(2)[truth], both), abs=2e-3
        )
    assert curve.loc[3, "auroc"] < 0.75 and curve.loc[8, "auroc"] > 0.95
    last = result.table.drop_duplicates("id", keep="last")["running"]
    assert last.tolist() == pytest.approx(head.outputs(cache)[:, 1].tolist(), abs=1e-5)
    assert list(result.figures()) == ["monitor", "highest-scoring-text", "lowest-scoring-text"]
    assert interp.monitor(head, probes.split.train).curve.empty


@pytest.mark.parametrize("folds", [1, 5])
def test_predictions_give_the_reported_score(cache, folds):
    options = {"pool": "mean", "folds": folds, "baselines": False}
    classes, numbers = (interp.fit_probes(cache, target, **options) for target in ("odd", "size"))
    table = classes.predictions
    assert len(table) == (200 if folds > 1 else 40)
    assert accuracy_score(table["odd"], table["predicted"]) == pytest.approx(classes.chosen.value)
    table = numbers.predictions
    assert table["true_size"].tolist() == pytest.approx(table["size"].tolist())
    assert r2_score(table["size"], table["predicted_size"]) == pytest.approx(numbers.chosen.value)
    assert numbers.chosen.value > 0.99 and "predictions" in numbers.figures()
