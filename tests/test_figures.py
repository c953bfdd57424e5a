"""Figures name their model and data, keep the signal readable, and space layers truly."""

import numpy as np
import pandas as pd
import pytest

import interp
from tests.reference import MANY, noise


def test_figures_name_the_model_and_the_file(tiny, tmp_path):
    model = tiny("qwen2")
    pd.DataFrame({"prompt": MANY[:20], "odd": [0, 1] * 10}).to_csv(tmp_path / "my.csv", index=False)
    cache = interp.capture(model, tmp_path / "my.csv", layers=[1, 2], out=tmp_path / "cache")
    probes = interp.fit_probes(cache.folder, "odd", baselines=False)
    sweep = interp.ablation_sweep(model, tmp_path / "my.csv", ["a", "b"], over=["last"])
    drawn = [
        probes.figure,
        interp.figures.probe(probes.curve),
        interp.figures.similarity(interp.similarity_curves(cache)),
        interp.pca(cache, layer=1).figure,
        sweep.figure,
    ]
    for figure in drawn:
        assert " ".join(figure.get_supxlabel().split()).endswith("on 20 texts (my.csv)")
        assert model.name in "".join(figure.get_supxlabel().split())
    assert "on 10 texts" in " ".join(
        interp.pca(cache.by("odd")[1], layer=1).figure.get_supxlabel().split()
    )


@pytest.mark.parametrize(("baseline", "is_drawn"), [(-8.0, False), (0.2, False), (0.9, True)])
def test_a_far_baseline_is_named_and_leaves_the_axis_to_the_signal(baseline, is_drawn):
    score = np.array([0.95, 0.97, 0.99])
    curve = pd.DataFrame(
        {"layer": [0, 1, 9], "score": score, "low": score - 0.01, "high": score + 0.01}
    )
    figure = interp.figures.probe(
        curve.assign(normed=False, words=baseline, metric="R²", target="a")
    )
    bottom, top = figure.axes[0].get_ylim()
    assert (bottom < baseline) == is_drawn and top - bottom < 0.2
    assert ("off the axis" in figure.legends[0].get_texts()[1].get_text()) != is_drawn
    assert figure.axes[0].lines[0].get_xdata().tolist() == [0, 1, 9]


def test_a_matrix_spaces_uneven_layers_truly_and_prints_a_small_one():
    layers = [0, 6, 12, 18, 19, 20, 21, 22, 23, 30]
    table = pd.DataFrame(np.arange(20).reshape(10, 2) / 10, layers)
    (axes, _) = interp.figures.matrix(table, x="Head", y="Layer", legend="Effect").axes
    drawn = axes.images[0].get_array()
    assert np.flatnonzero(~drawn.mask[:, 0]).tolist() == layers
    assert all(int(tick.get_text()) == tick.get_position()[1] for tick in axes.get_yticklabels())
    (axes, _) = interp.figures.matrix(table.head(2), x="Head", y="Layer", legend="Effect").axes
    assert [text.get_text() for text in axes.texts] == ["0.00", "0.10", "0.20", "0.30"]


def test_a_decoder_continues_where_its_tower_ends():
    curve = pd.DataFrame(
        {"layer": [0, 4, 4], "normed": [False, False, True], "score": 0.5, "low": 0.4, "high": 0.6}
    )
    (axes,) = interp.figures.by_depth({"a": [curve, curve]}, legend="Accuracy").axes
    assert [line.get_xdata().tolist() for line in axes.lines[:2]] == [[0, 4], [4, 8]]


def test_a_towers_final_layer_stands_at_the_towers_depth_and_not_the_decoders(tiny):
    model = tiny("idefics3")
    examples = [interp.Example(n, image=noise(64, 64, n), labels={"y": n % 2}) for n in range(10)]
    cache = interp.capture(model, examples, site="vision", pool="mean")
    n_blocks = model.config.vision_config.num_hidden_layers
    assert n_blocks != model.n_layers
    for curve in (
        interp.fit_probes(cache, "y", baselines=False).curve,
        interp.similarity_curves(cache),
    ):
        assert set(curve.query("normed")["layer"]) == {n_blocks}
