"""Sweeps over data sets, against single edits and plain hooks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

import interp
from interp import edits
from interp.geometry import grid_boxes
from interp.interventions import unedited
from interp.tracing import run
from tests.reference import noise, plain_layers

ANSWERS = [[33], [63]]
WORDS = ["red cat", "big dog", "old hen", "wet fox", "shy owl", "raw cod"]


def texts(words=WORDS):
    return [
        interp.Example(n, f"See the {word}, and say", spans={"thing": word}, group=n // 2)
        for n, word in enumerate(words)
    ]


def photos(n=3, seed=0):
    boxes = grid_boxes(2, 2, box=(0, 0, 256, 256))
    kinds = [
        ["bus", "sky", "sky", "road"],
        ["sky", "sky", "road", "road"],
        ["road", "bus", "bus", "sky"],
    ]
    return [
        interp.Example(
            k,
            "Is it a bus?",
            image=noise(256, 256, seed + k),
            regions=boxes,
            region_labels={"kind": kinds[k % 3]},
        )
        for k in range(n)
    ]


def difference(model, example, edit=None):
    return interp.logit_difference(model, [example], ANSWERS, edits=edit).iloc[0]


def effect(model, example, edit):
    return difference(model, example, edit) - difference(model, example)


@pytest.mark.parametrize("family", ["qwen2", "mistral", "qwen3_5_text", "stablelm"])
@pytest.mark.parametrize("site", ["heads", "mlp", "values"])
def test_mean_effects_and_intervals_are_those_of_single_edits(tiny, family, site, monkeypatch):
    monkeypatch.setattr(run, "tokens_per_pass", lambda model: 220)
    model = tiny(family)
    intos, sources = texts(), texts(WORDS[::-1])
    layer = 3 if family == "qwen3_5_text" and site == "values" else 1
    table = interp.patching_sweep(model, sources, intos, ANSWERS, site=site, over="thing").table
    head = {} if site == "mlp" else {"heads": 1}
    (line,) = table.query("layer == @layer" + " and head == 1" * bool(head)).itertuples()
    effects = []
    for source, into in zip(sources, intos, strict=True):
        values = interp.activations(model, source, layer=layer, site=site, tokens="thing")
        effects.append(
            effect(model, into, edits.patch(values, layer=layer, site=site, tokens="thing", **head))
        )
    low, high = stats.ttest_1samp(np.reshape(effects, (3, 2)).mean(1), 0).confidence_interval()
    assert [line.effect, line.low, line.high] == pytest.approx(
        [np.mean(effects), low, high], abs=1e-4
    )
    assert (line.n_examples, line.n_groups) == (6, 3) and np.abs(effects).max() > 1e-3


def test_variants_run_only_their_own_blocks_and_tokens(tiny, n_tokens_run):
    model = tiny("qwen2")
    source, into = texts()[:2]
    interp.patching_sweep(model, source, into, ANSWERS, site="heads", layers=[0])
    n_tokens_run.clear()
    interp.patching_sweep(model, source, into, ANSWERS, site="heads", layers=[0, 2])
    n_tokens = len(plain_layers(model, into)[0][0])
    n_after = n_tokens - len("Xuser\nSee the ")
    assert n_tokens_run == [n_tokens + n_after, 4 * n_after, 4 * n_after]


@pytest.mark.parametrize("family", ["qwen2", "bloom"])
def test_the_other_metrics_are_the_scores_under_that_edit(tiny, family):
    model = tiny(family)
    source, into = texts()[:2]
    edit = edits.patch(
        interp.activations(model, source, layer=1, tokens="thing"), layer=1, tokens="thing"
    )
    before, after = (
        interp.answer_logprobs(model, [into], [" yes"], edits=e)["logprob"][0] for e in (None, edit)
    )
    sweep = interp.patching_sweep(model, source, into, [" yes"], layers=1, metric="logprob")
    assert sweep.table.loc[0, ["logprob", "effect"]].tolist() == pytest.approx(
        [after, after - before], abs=1e-4
    )
    rows = plain_layers(model, source)[0][1]

    def change(layer, hidden):
        if layer == 1:
            hidden[14:21] = rows[14:21].to(hidden)

    p, q = (plain_layers(model, into, c)[1][-1].softmax(-1) for c in (None, change))
    sweep = interp.patching_sweep(model, source, into, layers=1, metric="kl")
    assert sweep.table["effect"][0] == pytest.approx(stats.entropy(p, q), rel=0.02, abs=1e-6)


def test_each_example_has_its_own_answers_and_unequal_prompts_align_at_their_ends(tiny):
    model = tiny("qwen2")
    pairs = [("a", "b"), ("c", "d")]
    sources = [interp.Example(n, "x" * (n + 1) + "y", labels={"pair": pairs[n]}) for n in range(2)]
    intos = [interp.Example(n, "x" * (n + 1) + "z") for n in range(2)]
    by_label, by_list = (
        interp.patching_sweep(model, sources, intos, answers, layers=4).table
        for answers in ("pair", pairs)
    )
    assert by_label.equals(by_list) and by_list["place"].iloc[-1] == -1
    assert by_list["n_examples"].tolist()[:2] == [1, 2]
    singly = [
        interp.patching_sweep(model, *case, layers=4).table["effect"].iloc[-1]
        for case in zip(sources, intos, pairs, strict=True)
    ]
    assert by_list["effect"].iloc[-1] == pytest.approx(np.mean(singly), abs=1e-5)


@pytest.mark.parametrize("family", ["qwen3_5", "idefics3", "gemma3"])
def test_a_label_is_filled_from_other_photos_beside_as_many_tokens_elsewhere(tiny, family):
    model = tiny(family)
    examples = photos()
    examples[1] = replace(examples[1], prompt="And is it a bus?")
    sweep = interp.ablation_sweep(model, examples, ANSWERS, over="kind", layers=[1])
    table = sweep.table.set_index("place")
    visual = [interp.activations(model, e, layer=1, regions=range(4)) for e in examples]
    effects = []
    for n in (0, 2):
        mean = torch.cat(visual[:n] + visual[n + 1 :]).mean(0)
        effects.append(effect(model, examples[n], edits.ablate(layer=1, regions="bus", value=mean)))
    assert table.loc["bus", "effect"] == pytest.approx(np.mean(effects), abs=1e-4)
    assert table["n_examples"].to_dict() == {"bus": 2, "sky": 3, "road": 3}
    assert (table["n_control_tokens"] == table["n_tokens"]).all()
    np.testing.assert_allclose(table["excess"], table["effect"] - table["control"], atol=1e-6)
    assert sweep.figure.axes


def test_the_control_of_one_half_is_the_other_half_and_is_drawn_on_the_same_scale(tiny):
    example = replace(photos()[0], regions=grid_boxes(1, 2, box=(0, 0, 256, 256)), region_labels={})
    sweep = interp.ablation_sweep(
        tiny("qwen3_5"), example, ANSWERS, layers=[0], reference=photos(2, seed=7)
    )
    assert sweep.table["control"].tolist() == pytest.approx(
        sweep.table["effect"][::-1].tolist(), abs=1e-5
    )
    others = torch.stack(
        [
            interp.activations(
                tiny("qwen3_5"),
                replace(e, regions=example.regions, region_labels={}),
                layer=0,
                regions=0,
            )
            for e in photos(2, seed=7)
        ]
    )
    edit = edits.patch(others.mean(0), layer=0, regions=0)
    assert sweep.table["effect"][0] == pytest.approx(
        effect(tiny("qwen3_5"), example, edit), abs=1e-4
    )
    painted = [axes.images[-1] for axes in sweep.figure.axes if len(axes.images) == 2]
    assert len(painted) == 2 and painted[0].get_clim() == painted[1].get_clim()


def test_one_photo_alone_is_filled_from_outside_the_region(tiny):
    model, example = tiny("qwen3_5"), photos()[0]
    sweep = interp.ablation_sweep(model, example, ANSWERS, over=["bus"], layers=[0])
    outside = interp.activations(model, example, layer=0, regions=["sky", "road"]).mean(0)
    expected = effect(model, example, edits.ablate(layer=0, regions="bus", value=outside))
    assert sweep.table["effect"][0] == pytest.approx(expected, abs=1e-4)
    assert "no other example" in sweep.note


@pytest.mark.parametrize("method", ["exact", "attribution"])
def test_the_tower_is_swept(tiny, method):
    model = tiny("idefics3")
    source, into = photos(2)
    table = interp.patching_sweep(model, source, into, ANSWERS, site="vision", method=method).table
    edit = edits.patch(
        interp.activations(model, source, layer=1, site="vision", regions=2),
        layer=1,
        site="vision",
        regions=2,
    )
    assert table.query("layer == 1 and place == 2")["effect"].item() == pytest.approx(
        effect(model, into, edit), abs=1e-4
    )


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma3"])
def test_knockout_is_block_attention_from_each_layer_on(tiny, family):
    model, examples = tiny(family), photos(2)
    sweep = interp.knockout_sweep(model, examples, ANSWERS, window="rest")
    layers = model.architecture.layers("pattern")[-2:]
    rows = interp.capture(model, examples[:1], tokens="all", layers=0).table()
    visual = rows.dropna(subset="x0")["position"].tolist()
    after = np.setdiff1d(rows["position"][visual[0] :], visual)
    edit = edits.block_attention(query=after, key=visual, layers=layers)
    expected = np.mean([effect(model, example, edit) for example in examples])
    (line,) = sweep.table.query("layer == @layers[0]").itertuples()
    assert line.effect == pytest.approx(expected, abs=1e-4) and abs(line.control) > 1e-5
    assert ("still carry" in sweep.note) == (family == "qwen3_5") and sweep.figure.axes
    by_head = interp.knockout_sweep(
        model, examples[0], ANSWERS, over="bus", query="last", by_head=True
    )
    edit = edits.block_attention(query="last", key_regions="bus", layers=3, heads=2)
    got = by_head.table.query("layer == 3 and head == 2")["effect"].item()
    assert got == pytest.approx(effect(model, examples[0], edit), abs=1e-5) and by_head.figure.axes


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text", "stablelm", "gpt2"])
@pytest.mark.parametrize("metric", ["logit_difference", "logprob"])
def test_an_estimate_is_the_slope_of_the_effect_and_checked_rows_are_exact(tiny, family, metric):
    model = tiny(family)
    intos, sources = texts()[:2], texts()[2:4]
    options = {"site": "heads", "metric": metric}
    answers = ANSWERS if metric == "logit_difference" else [[33, 40, 50]]
    sweep = interp.patching_sweep(
        model, sources, intos, answers, method="attribution", n_exact=6, **options
    )
    exact = interp.patching_sweep(model, sources, intos, answers, **options).table
    table = sweep.table
    checked = table["is_exact"]
    assert checked.sum() == 6 and checked[table["estimate"].abs().nlargest(4).index].all()
    np.testing.assert_allclose(
        table["effect"], exact["effect"].where(checked, table["estimate"]), atol=1e-4
    )
    assert (
        f"{np.corrcoef(table['estimate'][checked], exact['effect'][checked])[0, 1]:.3f}"
        in sweep.note
    )
    slopes = []
    for source, into in zip(sources, intos, strict=True):
        step = np.subtract(
            *(interp.activations(model, e, layer=1, site="heads").numpy() for e in (source, into))
        )
        up, down = (edits.add(share * step, layer=1, heads=2) for share in (0.02, -0.02))
        if metric == "logprob":
            up, down = (
                interp.answer_logprobs(model, [into], answers, edits=e)["logprob"][0]
                for e in (up, down)
            )
        else:
            up, down = (difference(model, into, e) for e in (up, down))
        slopes.append((up - down) / 0.04)
    assert table.query("layer == 1 and head == 2")["estimate"].item() == pytest.approx(
        np.mean(slopes), abs=1e-3
    )


def test_integrated_gradients_of_all_neurons_add_up_to_the_effect_of_the_whole_mlp(
    tiny, monkeypatch
):
    monkeypatch.setattr(unedited, "_WINDOW_BYTES", 1)
    model = tiny("qwen2")
    intos, sources = texts()[:2], texts()[2:4]
    whole = interp.patching_sweep(
        model, sources, intos, ANSWERS, site="mlp", over="all", layers=[0, 1]
    )
    errors = []
    for steps in (1, 16):
        sweep = interp.patching_sweep(
            model,
            sources,
            intos,
            ANSWERS,
            site="neurons",
            layers=[0, 1],
            method="attribution",
            steps=steps,
            n_exact=3,
        )
        sums = sweep.table.groupby("layer")["estimate"].sum().to_numpy()
        errors.append(np.abs(sums - whole.table["effect"]).max())
    assert errors[1] < min(errors[0] / 10, 1e-3) and sweep.figure.axes


@pytest.mark.parametrize("family", ["qwen2", "gpt_neox", "gemma2", "olmo2", "qwen3_5"])
def test_direct_effects_add_up_to_the_logit_difference_with_nothing_left_but_biases(tiny, family):
    model = tiny(family)
    result = interp.logit_attribution(model, texts(), ANSWERS)
    total = interp.logit_difference(model, texts(), ANSWERS).mean()
    by_component = result.table.groupby("component")["effect"].sum()
    assert by_component.sum() == pytest.approx(total, abs=5e-3 if family == "gemma2" else 1e-4)
    assert abs(by_component["biases"]) < 1e-3 < abs(by_component["head"]) and result.figure.axes


def test_what_cannot_be_swept_is_refused(tiny):
    model = tiny("qwen2")
    for attempt, finding in [
        (
            lambda: interp.patching_sweep(model, texts()[:2], texts()[:3], ANSWERS),
            "paired one to one",
        ),
        (
            lambda: interp.patching_sweep(model, texts(["x"]), texts(["xx"]), ANSWERS),
            "do not line up",
        ),
        (
            lambda: interp.ablation_sweep(model, texts(), ANSWERS, over=["thing", "verb"]),
            "No example has 'verb'",
        ),
        (
            lambda: interp.ablation_sweep(model, texts(), metric="kl", method="attribution"),
            "gradient of the KL",
        ),
        (lambda: interp.ablation_sweep(model, texts()), "needs answers"),
    ]:
        with pytest.raises(interp.InputError, match=finding):
            attempt()


def test_with_a_tiled_image_blocked_from_the_start_the_picture_cannot_matter(tiny):
    sweeps = [
        interp.knockout_sweep(tiny("idefics3"), e, ANSWERS, layers=0, window="rest")
        for e in photos(2)
    ]
    first, second = (sweep.table["logit_difference"][0] for sweep in sweeps)
    assert first == pytest.approx(second, abs=1e-4)


def test_a_prompt_that_continues_another_with_its_answer_gets_its_own_rows(tiny, plain):
    examples = [interp.Example(t, t, chat=False, spans={"s": "c"}) for t in ("abc", "abc x!")]
    options = {"answers": [[" xyz"], [" uvw"]], "metric": "logprob", "controls": False}
    on_tree, expected = (
        interp.knockout_sweep(m("qwen2"), examples, **options).table for m in (tiny, plain)
    )
    np.testing.assert_allclose(on_tree["effect"], expected["effect"], atol=1e-4)


def test_integrated_gradients_of_one_head_are_its_effect(tiny):
    options = {"site": "heads", "heads": 1, "layers": [0, 1], "method": "attribution", "steps": 16}
    table = interp.patching_sweep(tiny("qwen2"), *texts()[:2], ANSWERS, **options).table
    np.testing.assert_allclose(table["estimate"], table["effect"], atol=1e-3)


def test_a_place_that_no_query_follows_is_no_null_result(tiny):
    model = tiny("qwen2")
    example = interp.Example("a", "one two six", chat=False, spans={"early": "one", "late": "six"})
    sweep = interp.knockout_sweep(model, example, ANSWERS, layers=0)
    assert sweep.table["place"].tolist() == ["early"] and "after 'late'" in sweep.note
    for query in (None, "early"):
        with pytest.raises(interp.InputError, match="No query comes after 'late'"):
            interp.knockout_sweep(model, example, ANSWERS, over=["late"], query=query)


def test_a_control_keeps_off_the_other_places_or_says_that_it_cannot(tiny):
    model = tiny("qwen2")
    example = interp.Example("a", "_abcdefgh_", chat=False, spans={"a": "ab", "b": "cdef"})
    options = {"layers": 1, "fill": "zero"}
    outside = effect(model, example, edits.ablate(layer=1, tokens=[7, 8]))
    for seed in range(3):
        sweep = interp.ablation_sweep(model, example, ANSWERS, seed=seed, **options)
        assert sweep.table["control"][0] == pytest.approx(outside, abs=1e-5)
        assert "The control of 'b' lies in other places" in sweep.note


def test_a_receiver_of_shared_values_is_numbered_as_any_head(tiny):
    model = tiny("qwen2")  # heads 0 and 1 share values, as do 2 and 3

    def through(head):
        return interp.path_patching_sweep(
            model, ["one two"], ["six two"], ANSWERS, receivers=[(2, head)], via="values"
        )

    assert through(2).table.equals(through(3).table) and "groups of 2" in through(3).note
    assert not through(1).table.equals(through(2).table)
