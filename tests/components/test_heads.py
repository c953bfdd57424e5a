"""Each head on its own: probes, similarity and attention."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import interp
from analyses import attention, probe, similarity
from interp.geometry import grid_boxes
from tests.reference import noise


@pytest.fixture(scope="module")
def heads(tiny, tmp_path_factory):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcd"), 6)) for _ in range(50)]
    examples = [
        interp.Example(
            n,
            f"{n}{word}",
            chat=False,
            labels={
                "a": word.count("a") + 0.5,
                "late": word[-1] > "b",
                "split": ["train", "train", "train", "validation", "test"][n % 5],
            },
        )
        for n, word in enumerate(words)
    ]
    folder = tmp_path_factory.mktemp("heads")
    return interp.capture(
        tiny("qwen3_5_text"), examples, site=["residual", "heads"], layers=[2, 3], out=folder
    )


def test_a_heads_probe_is_scikit_learns_on_that_heads_rows(heads):
    result = interp.probes_by_head(heads, "a", penalties=[0.1])
    assert len(result.table) == 8
    for line in result.table.itertuples():
        x, rows = heads.at("heads").read_layer(line.layer)
        x = x[:, line.head].numpy()
        train, test = ((rows["split"] == name).to_numpy() for name in ("train", "test"))
        theirs = make_pipeline(StandardScaler(), Ridge(3)).fit(x[train], rows["a"][train])
        assert line.score == pytest.approx(theirs.score(x[test], rows["a"][test]), abs=2e-3)
        got = result.probes[line.layer, line.head](torch.from_numpy(x))[:, 0]
        np.testing.assert_allclose(got, theirs.predict(x), atol=5e-3)


def test_a_heads_similarity_is_a_loop_over_its_pairs(heads):
    table = interp.similarity_by_head(heads, "late").table.set_index(["layer", "head"])
    x, rows = heads.at("heads").read_layer(3)
    cosines = torch.cosine_similarity(x[:, None, 1], x[:, 1], dim=-1).numpy()
    are_alike = rows["late"].to_numpy()[:, None] == rows["late"].to_numpy()
    gap = cosines[are_alike & ~np.eye(50, dtype=bool)].mean() - cosines[~are_alike].mean()
    assert table.loc[(3, 1), "value"] == pytest.approx(gap, abs=1e-5)


def test_the_commands_run_by_head(heads):
    probe.main([heads.folder, "--target", "late", "--by-head"])
    similarity.main([heads.folder, "--label", "late", "--by-head"])
    for name in ("probe-late-by-head", "similarity-by-head"):
        assert len(pd.read_csv(heads.folder / name / "by-head.csv")) == 8
    assert "by head" in interp.make_report(heads.folder).html


@pytest.mark.parametrize("onto", [None, "regions"])
def test_heads_are_ranked_by_attention_to_a_label_beside_its_area(tiny, tmp_path, onto):
    model = tiny("idefics3")
    boxes = grid_boxes(1, 4, box=(0, 0, 256, 256))
    kinds = [
        ["bus", "sky", "sky", "sky"],
        ["sky"] * 4,
        ["bus", "sky", "bus", "sky"],
        ["sky", "sky", "sky", "bus"],
    ]
    examples = [
        interp.Example(
            n, "Is it?", image=noise(256, 256, n), regions=boxes, region_labels={"kind": labels}
        )
        for n, labels in enumerate(kinds)
    ]
    cache = interp.capture(
        model, examples, tokens=[-2, -1], site="pattern", onto=onto, out=tmp_path
    )
    on_regions = [
        interp.attention(model, e, tokens=[-2, -1], onto="regions")[2, 1].mean(0) for e in examples
    ]
    on_bus = [float(on_regions[n][np.array(kinds[n]) == "bus"].sum()) for n in (0, 2, 3)]
    even = [float(on_regions[n].sum()) * kinds[n].count("bus") / 4 for n in (0, 2, 3)]
    (line,) = interp.rank_heads(cache, "bus").table.query("layer == 2 and head == 1").itertuples()
    low, _ = stats.ttest_rel(on_bus, even).confidence_interval()
    got = [line.attention, line.expected, line.excess_low, line.area_share, line.n_examples]
    assert got == pytest.approx([np.mean(on_bus), np.mean(even), low, 1 / 3, 3], abs=1e-5)
    attention.main([tmp_path, "--on", "bus"])
    assert (tmp_path / "attention/by-head.png").exists()
    if onto is None:
        assert interp.figures.attention(cache, "0", 2, 1).axes
        on_image = interp.rank_heads(cache, "image").table.query("layer == 2 and head == 1")
        assert on_image["attention"].item() == pytest.approx(
            float(sum(on_regions).sum()) / 4, abs=1e-5
        )


def test_a_span_is_expected_to_get_its_share_of_a_sliding_window(tiny):
    example = interp.Example("a", "x" * 80 + "banana", chat=False, spans={"fruit": "banana"})
    cache = interp.capture(tiny("mistral"), [example], site="pattern")
    np.testing.assert_allclose(
        interp.rank_heads(cache, "fruit").table["expected"], 6 / 24, rtol=1e-5
    )


@pytest.mark.parametrize("options", [{}, {"onto": "spans"}, {"pool": "mean"}])
def test_a_head_that_attends_evenly_has_no_excess_on_any_span(checkpoint, options):
    model = interp.load_model(checkpoint("qwen2"))
    for parameter in model.module.model.layers[1].self_attn.q_proj.parameters():
        parameter.data.zero_()
    spans = {"early": "The cat", "late": "sleep"}
    examples = [
        interp.Example(n, f"The cat sat {'down ' * n}to sleep", chat=False, spans=spans)
        for n in range(3)
    ]
    cache = interp.capture(model, examples, site="pattern", tokens="all", layers=1, **options)
    early, late = (interp.rank_heads(cache, span).table for span in spans)
    assert early["attention"].min() > 5 * late["attention"].max()
    np.testing.assert_allclose([early["excess"], late["excess"]], 0, atol=1e-5)
    with pytest.raises(interp.InputError, match=r"'bus'.*spans are.*early"):
        interp.rank_heads(cache, "bus")
