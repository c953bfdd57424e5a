"""Steering vectors against loops over pairs, and the sweep against plain hooks."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.decomposition import TruncatedSVD

import interp
from tests.reference import (
    image_examples,
    plain_answer,
    plain_layers,
    plain_logprobs,
    text_examples,
)

VECTOR = torch.randn(64, generator=torch.Generator().manual_seed(0))
ANSWERS = [" yes", " no", " n"]
ROWS = [
    {"prompt": f"{n // 2 * 37} {'ab'[n % 2] * 3}", "side": "lr"[n % 2], "group": n // 2}
    for n in range(41)
]


@pytest.mark.parametrize(
    ("family", "tokens"),
    [
        ("qwen2", "all"),
        ("qwen2", "response"),
        ("qwen3_5", "all"),
        ("qwen3_vl", "last"),
        ("stablelm", "response"),
    ],
)
def test_a_sweep_matches_plain_hooks(tiny, family, tokens):
    model = tiny(family)
    examples = image_examples()[:3] if model.sees else text_examples()[:3]
    vectors = {3: VECTOR.roll(1), 0: VECTOR, 1: VECTOR}
    sweep = interp.steering_sweep(
        model, examples, vectors, answers=ANSWERS, scales=[-0.5, 1], tokens=tokens, n_random=2
    )
    answer_ids = [model.tokenizer.encode(text, add_special_tokens=False) for text in ANSWERS]

    def plain(example, layer, scale):
        last = len(plain_logprobs(model, example)[0]) - 1
        at = {"all": slice(None), "last": slice(last, last + 1), "response": slice(last, None)}
        edit = (layer, lambda x: x[at[tokens]].add_(scale * vectors[layer].to(x)))
        logprobs = torch.tensor([plain_answer(model, example, ids, *edit) for ids in answer_ids])
        before, after = (plain_logprobs(model, example, (), *e)[1][-1] for e in ((), edit))
        return float(logprobs.softmax(0)[0]), float(before.exp() @ (before - after))

    unedited = np.array([plain(example, 0, 0)[0] for example in examples])
    for layer, scale in ((0, 1), (1, -0.5), (3, 1)):
        probability, kl = np.array([plain(example, layer, scale) for example in examples]).T
        setting = f"layer == {layer} and scale == {scale}"
        assert np.allclose(
            sweep.by_example.query(setting)["probability"], probability, rtol=1e-3, atol=0
        )
        line = sweep.table.query(setting).iloc[0]
        assert line["kl"] == pytest.approx(kl.mean(), abs=1e-4)
        assert line["wrong_way"] == np.mean(scale * (probability - unedited) < 0)
        if not model.sees:  # then each example is a group
            expected = stats.ttest_rel(probability, unedited).confidence_interval()
            assert [line["low"], line["high"]] == pytest.approx(expected, rel=1e-2)


def test_the_blocks_before_an_edit_do_not_run_for_each_edit(checkpoint):
    model = interp.load_model(checkpoint("qwen2"))
    n_tokens = []
    model.module.model.layers[1].mlp.register_forward_hook(
        lambda _, x, y: n_tokens.append(y.shape[1])
    )
    sweep = interp.steering_sweep(model, ["Hello"], {2: VECTOR, "final": VECTOR}, answers=[[7]])
    assert n_tokens == [len(plain_logprobs(model, interp.Example("a", "Hello"))[0])] * 3
    assert len(sweep.table) == 10


def test_the_answers_own_direction_beats_random_ones_and_a_random_one_does_not(tiny):
    model = tiny("qwen2")
    unembedding = model.loaded().get_output_embeddings().weight.detach()
    planted = unembedding[7] - unembedding[8]
    vectors = {
        4: planted,
        "final": VECTOR - planted * (VECTOR @ planted.cpu()) / planted.square().sum(),
    }
    sweep = interp.steering_sweep(
        model, text_examples(), vectors, answers=[7, 8], scales=[-0.1, 0.1], relative=True
    )
    steered = sweep.table.query("scale != 0")
    assert steered["beats_random"].tolist() == [True, True, False, False]
    assert (steered["wrong_way"][:2] == 0).all() and "2 of 4 settings" in repr(sweep)
    norms = torch.cat([plain_layers(model, e)[0][4][1:].norm(dim=1) for e in text_examples()])
    assert steered["length"].iloc[0] == pytest.approx(0.1 * np.median(norms), rel=1e-4)
    (effect_line,) = [line for line in sweep.figure.axes[0].lines if "Vector" in line.get_label()]
    assert effect_line.get_ydata().tolist() == sweep.table["effect"][:3].tolist()


def test_vectors_match_a_loop_over_pairs(tiny):
    cache = interp.capture(tiny("qwen2"), ROWS, layers=[2])
    x = cache.vectors(2)
    differences = torch.stack([x[n] - x[n + 1] for n in range(0, 40, 2)])
    axis = torch.from_numpy(
        TruncatedSVD(1, algorithm="arpack").fit(differences).components_[0]
    ).float()
    means = x[0::2].mean(0) - x[1::2].mean(0)
    head = interp.fit_probes(cache, "side", folds=1).best
    probe = torch.nn.functional.normalize(head.direction("l"), dim=0)
    expected = {
        "means": means,
        "pairs": differences.mean(0),
        "component": axis * (differences.mean(0) @ axis),
        "probe": probe * (means @ probe),
    }
    for method, vector in expected.items():
        got = interp.steering_vectors(cache, "side", "l", "r", method=method)
        torch.testing.assert_close(got[2], vector, atol=1e-4, rtol=1e-3)
    with pytest.raises(interp.InputError, match="no pairs"):
        interp.steering_vectors(cache, "side", "l", "r", method="pairs", pair_by="id")


def test_the_groups_that_a_vector_came_from_are_refused(tiny, tmp_path):
    model = tiny("qwen2")
    examples = interp.read_examples(ROWS)
    train = interp.capture(model, examples[:29], layers=[2])
    interp.fit_probes(train, "side", baselines=False).best.save(tmp_path)
    vector = interp.mean_difference(train, "side", "l", "r", layer=2)
    regrouped = [interp.Example("copy", examples[0].prompt, group="new")]

    def sweep(examples, vector, **options):
        return interp.steering_sweep(
            model, examples, {2: vector}, answers=["a"], n_random=0, **options
        )

    for form in (vector, -3 * vector.numpy(), vector.bfloat16()):
        for seen in (examples[29:], regrouped):
            with pytest.raises(interp.InputError, match=r"1 of .* that a vector was fitted on"):
                sweep(seen, form)
    with pytest.raises(interp.InputError, match="fitted on"):
        sweep(examples, interp.Head.load(tmp_path).direction())
    with pytest.raises(interp.InputError, match="fitted on"):
        sweep(examples, VECTOR, fitted_on=train)
    assert "unknown" not in repr(sweep(examples[30:], vector))
    assert "source is unknown" in repr(sweep(examples, VECTOR))


def test_classes_that_do_not_differ_give_no_vector(tiny):
    cache = interp.capture(tiny("qwen2"), ROWS, layers=[0, 2])
    assert list(interp.steering_vectors(cache, "side", "l", "r")) == [2]
    assert not interp.mean_difference(cache, "side", "l", "r", layer=0).any()


def test_prefills_in_groups_of_their_own_are_held_out_and_any_answers_are_scored(tiny):
    rows = [{**row, "prompt": "Write.", "prefill": row["prompt"]} for row in ROWS[:20]]
    options = {"answers": ["(A)", "(B)"], "n_random": 0, "n_replies": 1, "max_new_tokens": 1}
    sweep = interp.steering_study(tiny("qwen2"), rows, "side", ["l", "r"], **options)
    assert sweep.table["n_groups"].iloc[0] == 5 and len(sweep.replies) == 3


def test_a_vector_from_replies_is_scored_on_other_prompts(tiny):
    replied = interp.generate(tiny("qwen2"), ROWS[:20], max_new_tokens=2)
    options = {"tokens": "response", "relative": True, "n_random": 0, "n_replies": 0}
    sweep = interp.steering_study(tiny("qwen2"), replied, "side", ["l", "r"], **options)
    assert sweep.table["scale"].tolist() == [-0.2, -0.1, 0, 0.1, 0.2] and "reply" not in repr(sweep)
