"""Each method of the intervene command writes the numbers that plain hooks give."""

import json

import pandas as pd
import pytest
import torch
from scipy.special import expit

import interp
from experiments import intervene
from tests.reference import plain_layers

ROWS = [{"prompt": f"{'ab'[n % 2] * 3} {n + 10}", "side": "lr"[n % 2]} for n in range(40)]
EXAMPLES = interp.read_examples(ROWS)


@pytest.fixture
def run(checkpoint, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))

    def command(*argv, table):
        common = ["--model", checkpoint("qwen2"), "--inputs", tmp_path / "rows.json"]
        few = ["--n-shown", "1", "--max-new-tokens", "1", "--answers", "!", "?"]
        intervene.main([*argv, *common, *few, "--out", tmp_path / "out"])
        return pd.read_csv(tmp_path / f"out/{table}.csv")

    return command


def difference(model, example, layer=None, change=None):
    """The logit of ! minus that of ?, with `change` applied to one layer's stream."""
    logits = plain_layers(model, example, lambda k, x: change(x) if k == layer else None)[1][-1]
    first, second = model.tokenizer.convert_tokens_to_ids(["!", "?"])
    return pytest.approx(float(logits[first] - logits[second]), abs=1e-4)


def test_patch(run, tiny):
    model = tiny("qwen2")
    table = run("patch", "--layers", "1", table="patch").set_index("place")
    donor = plain_layers(model, EXAMPLES[0])[0][1]
    expected = difference(model, EXAMPLES[1], 1, lambda x: x[7].copy_(donor[7]))
    assert table.loc[7, "token"] == "b" and table.loc[7, "logit_difference"] == expected
    assert abs(table.loc[7, "effect"]) > 1e-3


def test_ablate(run, tiny):
    table = run("ablate", "--layers", "2", table="ablate").set_index("place")
    others = torch.stack([plain_layers(tiny("qwen2"), e)[0][2][7] for e in EXAMPLES[1:]]).mean(0)
    expected = difference(tiny("qwen2"), EXAMPLES[0], 2, lambda x: x[7].copy_(others))
    assert table.loc[7, "logit_difference"] == expected
    assert table.loc[7, "control"] != pytest.approx(table.loc[7, "effect"], abs=1e-4)


def test_sweeps_over_all_the_examples_are_the_librarys(run, tiny):
    model = tiny("qwen2")
    pairs = (EXAMPLES[::2], EXAMPLES[1::2], ["!", "?"])
    for argv, name, result in [
        (
            ["patch", "--site", "heads", "--attribution"],
            "patch",
            interp.patching_sweep(model, *pairs, site="heads", method="attribution"),
        ),
        (
            ["paths", "--receivers", "2.1", "--via", "values"],
            "paths",
            interp.path_patching_sweep(model, *pairs, receivers=[(2, 1)], via="values"),
        ),
        (
            ["knockout", "--over", "last", "--query", "last"],
            "knockout",
            interp.knockout_sweep(model, EXAMPLES, ["!", "?"], over="last", query="last"),
        ),
        (["logits"], "logit-attribution", interp.logit_attribution(model, EXAMPLES, ["!", "?"])),
    ]:
        saved = run(*argv, "--all", table=name)["effect"]
        assert saved.tolist() == pytest.approx(result.table["effect"].tolist(), abs=1e-5)
        assert saved.abs().max() > 1e-4


def test_lens(run, tiny):
    table = run("lens", table="lens").query("layer == 'final'")
    expected = plain_layers(tiny("qwen2"), EXAMPLES[0])[1][-1].softmax(-1).topk(5).values
    assert table["probability"].tolist() == pytest.approx(expected.tolist(), abs=1e-5)


def test_steer_by_class_means(run, tiny, tmp_path):
    model = tiny("qwen2")
    argv = ["--target", "side", "--classes", "l", "r", "--layers", "2", "--scale", "3"]
    table = run("steer", *argv, table="replies").set_index("variant")["logit_difference"]
    train, test = interp.capture(model, EXAMPLES).split(1, 1)
    means = {
        side: torch.stack(
            [plain_layers(model, EXAMPLES[int(id)])[0][2][-1] for id in rows["id"]]
        ).mean(0)
        for side, rows in train.table().groupby("side")
    }
    vector = 3 * (means["l"] - means["r"])
    held_out = [EXAMPLES[int(record.id)] for record in test.examples]
    assert table["none"] == difference(model, held_out[0])
    assert table["edit"] == difference(model, held_out[0], 2, lambda x: x.add_(vector.to(x)))
    assert table["edit"] != difference(model, held_out[0])
    scores = pd.read_csv(tmp_path / "out/examples.csv").query("scale == 3")
    assert scores["id"].tolist() == [int(example.id) for example in held_out]
    assert scores["probability"].iloc[0] == pytest.approx(expit(table["edit"]), abs=1e-4)


def test_steering_on_few_examples_gives_replies_and_says_why_no_scores(run, capsys):
    run("steer", "--target", "side", "--classes", "l", "r", "--limit", "2", table="replies")
    assert "no examples are held out" in capsys.readouterr().out


def test_steer_by_a_head(run, tiny, tmp_path):
    model = tiny("qwen2")
    probes = interp.fit_probes(interp.capture(model, EXAMPLES, layers=[3]), "side")
    head = probes.best
    head.save(tmp_path / "head")
    table = run("steer", "--head", tmp_path / "head", "--classes", "l", table="replies")
    vector = torch.nn.functional.normalize(head.weight[0] - head.weight[1], dim=0)
    first_held_out = EXAMPLES[int(probes.split.test.examples[0].id)]
    expected = difference(model, first_held_out, 3, lambda x: x.add_(vector.to(x)))
    assert table.set_index("variant").loc["edit", "logit_difference"] == expected
    with pytest.raises(interp.InputError, match="other weights"):
        interp.steer_by_head(tiny("llama"), head)


def test_erase(run, tiny):
    model = tiny("qwen2")
    table = run("erase", "--target", "side", "--layers", "2", table="replies")
    fitted_on = interp.capture(model, EXAMPLES).split(5, 3, 1, 1)[0]
    eraser = interp.fit_eraser(fitted_on, "side", layer=2)
    expected = difference(
        model, EXAMPLES[0], 2, lambda x: x[-1].copy_(eraser(x[-1].double().cpu()))
    )
    assert table.set_index("variant").loc["edit", "logit_difference"] == expected


def test_the_default_is_a_pair_of_mazes_drawn_over_the_picture(checkpoint, tiny, tmp_path):
    argv = ["--maze-size", "7", "--answers", "!", "?", "--layers", "0"]
    intervene.main([*argv, "--model", checkpoint("qwen3_5"), "--out", tmp_path])
    wall, floor, _ = interp.mazes.pair(interp.mazes.graded(1, size=7)[0])
    sweep = interp.patching_sweep(tiny("qwen3_5"), wall, floor, ("!", "?"), layers=[0])
    saved = pd.read_csv(tmp_path / "patch.csv")
    assert saved["effect"].tolist() == pytest.approx(sweep.table["effect"].tolist(), abs=1e-5)
    drawn = sweep.figure.axes[1].images[1].get_array().compressed()
    assert sorted(set(drawn)) == sorted(set(sweep.table["effect"]))
