"""Bounds, the certificate, and live early exit."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

import interp
import probes
from interp.probing.gating import readouts
from probes import Gate, Readouts
from probes.bounds import betting_p_value, binomial_p_value
from probes.gate import candidate_gates
from tests.reference import INSTRUCTIONS, noise, plain_blocks


@pytest.mark.parametrize(
    ("count", "total", "bound"), [(12, 42, 0.4214), (6, 128, 0.0904), (5, 42, 0.2342)]
)
def test_bounds_give_the_studys_figures(count, total, bound):
    assert round(probes.binomial_upper_bound(count, total, confidence=0.95), 4) == bound


def test_p_values_agree_with_mapie():
    from mapie.risk_control.methods import compute_hoeffding_bentkus_p_value

    losses = np.array([0, 0.003, 0.0133, 0.02, 0.049, 0.05, 0.3])
    for n_groups in (16, 150, 2000):
        theirs = compute_hoeffding_bentkus_p_value(losses, n_groups, 0.05).ravel()
        assert [probes.risk_p_value(loss, n_groups, 0.05) for loss in losses] == pytest.approx(
            theirs
        )


def test_the_betting_bound_agrees_with_mapie():
    from mapie.risk_control.methods import get_r_hat_plus

    losses = np.random.default_rng(0).beta(1, 30, 200)
    bounds = np.arange(0.001, 0.1, 0.001)
    _, theirs = get_r_hat_plus(np.tile(losses, (99, 1)).T, bounds, "rcps", "wsr", 0.05, 0.25)
    ours = next(risk for risk in bounds if betting_p_value(losses, risk, 0.95) <= 0.05)
    assert ours == pytest.approx(theirs[0], abs=0.0011)
    assert probes.risk_p_value(losses.mean(), 200, ours) > 0.05


@pytest.mark.parametrize("p_value", [binomial_p_value, partial(betting_p_value, confidence=0.95)])
def test_a_loss_right_at_the_risk_passes_no_more_often_than_is_allowed(p_value):
    rng = np.random.default_rng(0)
    passed = [p_value(1.0 * (rng.random(150) < 0.1), 0.1) <= 0.05 for _ in range(4000)]
    assert 0.005 < np.mean(passed) <= 0.056


HARD = 0.16


def simulated(rng, n_groups, name):
    """In a hard group the early head is wrong wherever it is less than 0.95 sure."""
    hard, sure = np.repeat(rng.random(n_groups) < HARD, 40), rng.uniform(0.5, 1, n_groups * 40)
    early = np.where(hard & (sure < 0.95), 1 - sure, sure)
    p = torch.tensor(np.stack([early, np.ones_like(early)]))
    correct = torch.tensor([True, False]).expand(len(early), 2)
    groups = np.repeat([f"{name}{n}" for n in range(n_groups)], 40)
    return Readouts(torch.stack([p, 1 - p], -1), correct, groups, [1, 4])


def breaks_promise(gate, risk):
    threshold = 1 if gate.threshold is None else max(gate.threshold, 0.5)
    return HARD * max(0.95 - threshold, 0) / 0.5 > risk


def test_the_certificate_holds_with_correlated_groups_where_a_bound_on_states_does_not():
    rng, risk, ours, theirs = np.random.default_rng(0), 0.1, [], []
    for _ in range(200):
        tune, calibration = simulated(rng, 10, "t"), simulated(rng, 40, "c")
        ours.append(probes.certify(tune, calibration, risk=risk)[0])
        theirs.append(Gate())
        for gate in candidate_gates(2)[0]:
            if probes.binomial_upper_bound(int((~calibration.right(gate)).sum()), 1600) > risk:
                break
            theirs[-1] = gate
    rates = [np.mean([breaks_promise(gate, risk) for gate in gates]) for gates in (ours, theirs)]
    assert rates[0] <= 0.05 < rates[1]
    assert all(gate.threshold is not None and gate.threshold <= 0.95 for gate in ours)


def test_too_few_groups_give_full_depth_and_the_number_needed():
    rng = np.random.default_rng(0)
    gate, certificate = probes.certify(simulated(rng, 10, "t"), simulated(rng, 16, "c"))
    assert gate == Gate() and not certificate.certified
    assert "59 would be needed" in str(certificate) and 0.95**59 <= 0.05 < 0.95**58
    with pytest.raises(probes.ProbeError, match="both tuning and calibration"):
        probes.certify(simulated(rng, 3, "t"), simulated(rng, 3, "t"))


def task(n, with_images):
    rng, examples = np.random.default_rng(0), []
    for index in range(n):
        side = int(rng.integers(2))
        word = "".join(rng.choice(list(["abcm", "mxyz"][side]), rng.integers(3, 8)))
        image = noise(256, 256, index % 2) if with_images else None
        examples.append(
            interp.Example(
                index,
                INSTRUCTIONS + word,
                image=image,
                labels={"side": side},
                group=index,
                chat=False,
            )
        )
    return examples


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5", "qwen3_vl", "gemma3", "stablelm", "bloom"])
def test_live_answers_equal_the_cached_readout_alone_or_in_a_batch(tiny, family):
    model, examples = tiny(family), task(60, tiny(family).sees)
    cache = interp.capture(model, examples, tokens="last", layers=[1, 2, "final"])
    heads = list(interp.fit_probes(cache, "side", baselines=False).heads.values())
    cached = readouts(heads, cache)
    threshold = float(cached.probabilities[0].amax(1).unique()[-12:-10].mean())
    for gate in (Gate(threshold), Gate(0.6, 1, agree=True), Gate([threshold, 2.0]), Gate()):
        predict = interp.Predictor(model, interp.EarlyExit(heads, gate))
        singly = [predict(example).iloc[0] for example in examples[:4]]
        batch, exits = predict(examples), cached.exits(gate)
        assert batch["prediction"].tolist() == cached.answers(gate).tolist()
        assert batch["layer"].tolist() == [heads[head].layer for head in exits]
        assert batch["blocks"].tolist() == [[*range(cached.depths[head])] for head in exits]
        expected = cached.probabilities[exits, range(60)].amax(1)
        assert batch["confidence"].tolist() == pytest.approx(expected.tolist(), abs=1e-3)
        assert [one["confidence"] for one in singly] == pytest.approx(
            expected[:4].tolist(), abs=1e-3
        )
        assert len(set(exits.tolist())) > 1 or gate.threshold != threshold


def test_a_certified_gate_really_stops_and_survives_saving(tiny, tmp_path):
    model, examples = tiny("qwen2"), task(400, False)
    train, tune, calibration, test = interp.capture(model, examples).split(4, 1, 3, 1)
    fitted = interp.fit_probes(train, "side", split=(train, tune, test), baselines=False)
    interp.certify_gate(fitted, calibration, risk=0.2).save(tmp_path)
    policy, ran = interp.EarlyExit.load(tmp_path), []
    assert policy.certificate.certified and "not sequences of decisions" in repr(policy)
    live = interp.Predictor(model, policy)([examples[int(record.id)] for record in test.examples])
    truth = [record.labels["side"] for record in test.examples]
    assert live["blocks"].map(len).mean() < 2 and (live["prediction"] == truth).mean() > 0.7
    hooks = [
        block.mlp.register_forward_hook(lambda _, x, y, n=n: ran.append((n, y.shape[1])))
        for n, block in enumerate(plain_blocks(model))
    ]
    predict = interp.Predictor(model, replace(policy, gate=Gate(0.0, 1)))
    predict(examples[:20])
    ran.clear()
    (blocks,) = predict(examples[0])["blocks"]
    for hook in hooks:
        hook.remove()
    n_own = len(examples[0].prompt) - len(INSTRUCTIONS)
    assert blocks == [0, 1] and ran == [(0, n_own), (1, n_own)]
    with pytest.raises(interp.InputError, match="differs in its weights"):
        interp.Predictor(tiny("llama"), policy)
    with torch.no_grad():
        plain_blocks(model)[0].mlp.up_proj.weight.mul_(1)
    with pytest.raises(interp.InputError, match="weights have changed"):
        predict(examples[0])
    with pytest.raises(interp.InputError, match="would leak"):
        interp.certify_gate(fitted, train)


def test_a_gate_is_judged_beside_every_fixed_depth_and_may_end_at_the_best_head(tiny):
    train, tune, calibration, test = interp.capture(tiny("qwen2"), task(400, False)).split(
        4, 1, 3, 2
    )
    fitted = interp.fit_probes(train, "side", split=(train, tune, test), baselines=False)
    policy = interp.certify_gate(fitted, calibration, risk=0.2)
    evaluation = policy.evaluate(test)
    table = evaluation.table.set_index("policy")
    live = interp.Predictor(tiny("qwen2"), policy)(
        [task(400, False)[int(r.id)] for r in test.examples]
    )
    truth = test.table()["side"]
    assert table.loc["gate", "accuracy"] == pytest.approx((live["prediction"] == truth).mean())
    assert table.loc["gate", "mean_blocks"] == pytest.approx(live["blocks"].map(len).mean())
    on_tuning = {}
    for head in policy.heads:
        estimator = head.to_sklearn()
        expected = estimator.score(test.vectors(head.layer), truth)
        assert table.loc[f"layer {head.layer}", "accuracy"] == pytest.approx(expected)
        on_tuning[head.layer] = estimator.score(tune.vectors(head.layer), tune.table()["side"])
    assert "is not shown to earn its place" in evaluation.verdict and evaluation.figure.axes
    to_best = interp.certify_gate(fitted, calibration, risk=0.2, reference="best")
    assert to_best.heads[-1].layer == max(on_tuning, key=on_tuning.get) != "final"
    with pytest.raises(interp.InputError, match="fitted on"):
        policy.evaluate(train)
    with pytest.raises(interp.InputError, match="certified on"):
        policy.evaluate(calibration)
