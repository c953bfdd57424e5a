"""A saved result names its sources and options, harms no other, and is known when stale."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import interp
from analyses import probe, similarity
from caches import digest
from tests import checkpoints
from tests.format1 import make
from tests.reference import noise

ROWS = [
    {"prompt": f"{'ab'[n % 2] * 3} {n}", "side": "lr"[n % 2], "third": "xyz"[n % 3]}
    for n in range(30)
]


@pytest.fixture(autouse=True)
def quick_figures(monkeypatch):
    def save(figure, stem):
        for suffix in ("png", "pdf"):
            stem.with_name(f"{stem.name}.{suffix}").write_text(suffix)

    monkeypatch.setattr("interp.figures.save", save)


@pytest.fixture
def cache(tiny, tmp_path):
    return interp.capture(tiny("qwen2"), ROWS, site=["residual", "mlp"], out=tmp_path / "run/cache")


def about(folder):
    return json.loads((folder / "about.json").read_text())


def shown(folder):
    """Whether a report of the folder shows a probe, and what it says was left out."""
    report = interp.make_report(folder)
    return "Probe for side" in report.html, " ".join(report.notes)


def test_another_label_moves_the_earlier_result_aside_whole(cache):
    out = cache.folder / "similarity"
    similarity.main([cache.folder, "--label", "side"])
    by_side = (out / "similarity.csv").read_bytes()
    similarity.main([cache.folder, "--label", "Third"])
    assert (out / "earlier/label-side/similarity.csv").read_bytes() == by_side
    assert "x-y" in set(pd.read_csv(out / "similarity.csv")["measure"])
    assert about(out)["provenance"]["options"]["label"] == "third"
    assert about(out / "earlier/label-side")["title"] == "Similarity by side"
    page = interp.make_report(cache.folder).html
    assert "Similarity by side" in page and "Similarity by third" in page
    for _ in range(2):
        similarity.main([cache.folder, "--label", "side"])
        assert [path.name for path in (out / "earlier").iterdir()] == ["label-third"]


def test_heads_of_other_layers_or_sites_never_mix(cache):
    out = cache.folder / "probe-side"
    probe.main([cache.folder, "--target", "side", "--layers", "1", "2"])
    probe.main([cache.folder, "--target", "side", "--layers", "2", "3", "--site", "mlp"])
    (earlier,) = (out / "earlier").iterdir()
    for folder, site, layers in ((out, "mlp", [2, 3]), (earlier, "residual", [1, 2])):
        specs = [interp.Head.load(path).spec for path in sorted(folder.glob("heads/*"))]
        assert [(spec.site, spec.layer) for spec in specs] == [(site, k) for k in layers]
        assert pd.read_csv(folder / "probe.csv")["layer"].tolist() == layers


def test_a_users_own_files_are_never_overwritten(cache, tmp_path):
    out = tmp_path / "mine"
    out.mkdir()
    mine = {"about.json": '["me"]', "probe.csv": "my,table", "notes.txt": "stays"}
    for name, text in mine.items():
        (out / name).write_text(text)
    interp.fit_probes(cache, "side", layers=[1]).save(out)
    moved = {path.name: path.read_text() for path in out.glob("earlier/*/*")}
    assert moved | {"notes.txt": (out / "notes.txt").read_text()} == mine


def test_a_result_goes_stale_wherever_it_lies(cache, tiny, tmp_path):
    probes = interp.fit_probes(cache, "side", layers=[1])
    probes.save(tmp_path / "run/beside")
    shutil.copytree(probes.save(tmp_path / "saved"), tmp_path / "far/away/moved")
    interp.capture(tiny("qwen2"), ROWS, site="attention", out=cache.folder)
    assert shown(tmp_path / "run") == shown(tmp_path / "far") == (True, "")
    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    interp.capture(tiny("llama"), ROWS, out=cache.folder, overwrite=True)
    assert shown(tmp_path / "run") == (
        False,
        "beside is left out: its cache has changed since. Run that analysis again.",
    )
    with pytest.raises(interp.InputError, match="moved is left out: its cache has changed"):
        interp.make_report(tmp_path / "far")
    assert shown(copy) == (True, "")
    relabelled = [row | {"side": row["third"]} for row in ROWS]
    interp.capture(tiny("qwen2"), relabelled, out=copy / "cache")
    assert not shown(copy)[0]


def test_a_result_whose_cache_is_gone_says_so_and_keeps_its_own_provenance(cache, tiny, tmp_path):
    interp.fit_probes(cache, "side", layers=[1], seed=7).save(tmp_path / "saved")
    shutil.rmtree(cache.folder)
    page = interp.make_report(tmp_path / "saved").html
    assert "Its cache could not be found" in page and "seed=7" in page
    assert f"weights {tiny('qwen2').weights_id():.8}" in page


def test_an_intervention_is_tied_to_its_weights_and_its_inputs(tmp_path):
    folder = checkpoints.write("qwen2", tmp_path / "model")
    source, into = interp.read_examples(ROWS[:2])
    (inputs := tmp_path / "rows.json").write_text(json.dumps(ROWS))
    sweep = interp.patching_sweep(interp.load_model(folder), source, into, ("!", "?"), layers=[1])
    sweep.save(tmp_path / "run/patch", inputs=[inputs])
    assert about(tmp_path / "run/patch")["provenance"]["options"]["answers"] == ["!", "?"]
    assert "Activation patching" in interp.make_report(tmp_path / "run").html
    inputs.write_text("[]")
    with pytest.raises(interp.InputError, match="its file has changed"):
        interp.make_report(tmp_path / "run")
    checkpoints.write("qwen2", folder, seed=1)
    with pytest.raises(interp.InputError, match="its model and file has changed"):
        interp.make_report(tmp_path / "run")


def test_a_foreign_about_or_a_lost_figure_does_not_break_the_report(cache):
    out = interp.fit_probes(cache, "side", layers=[1]).save(cache.folder / "probe")
    (out / "probe.png").unlink()
    (out / "heads/1/head.json").write_text("")
    for name, text in enumerate(["[1]", '{"title": "My site"}', "not json", '"figures"']):
        (cache.folder / str(name)).mkdir()
        (cache.folder / str(name) / "about.json").write_text(text)
    report = interp.make_report(cache.folder)
    assert len(report.notes) == 4 and "The figure probe.png is missing." in report.html
    assert "Some of its files cannot be read" in report.html


def test_a_result_of_release_0_1_is_shown_while_its_cache_is_unchanged(tmp_path):
    folder = shutil.copytree(make.DATA / "words", tmp_path / "words")
    manifest = json.loads((folder / "manifest.json").read_text())
    fields = {"title": "Probe for side", "notes": [], "tables": [], "figures": []}
    (folder / "probe").mkdir()
    for examples, is_shown in ((manifest["examples"], True), ("other examples", False)):
        recorded = {"cache": digest(manifest["settings"], examples)}
        (folder / "probe/about.json").write_text(json.dumps(fields | recorded))
        assert shown(folder)[0] == is_shown


def test_fitting_imports_no_matplotlib(cache):
    script = (
        "import interp, sys; print(interp.fit_probes(sys.argv[1], 'side', layers=[1]));"
        "interp.similarity_analysis(sys.argv[1], 'side');"
        "assert not {'matplotlib', 'transformers', 'nnsight'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, cache.folder], text=True)
    assert "Test accuracy for side" in printed


def test_saving_again_keeps_what_the_user_put_among_the_heads(cache, tmp_path):
    probes = interp.fit_probes(cache, "side", layers=[1])
    out = probes.save(tmp_path / "out")
    probes.best.save(out / "heads/chosen")
    probes.save(out)
    assert {path.name for path in out.glob("heads/*")} == {"1", "chosen"}
    assert not (out / "earlier").exists()


def test_the_result_of_an_earlier_cache_in_the_same_place_is_kept(cache, tiny, tmp_path):
    interp.fit_probes(cache, "side", layers=[1]).save(tmp_path / "run/probe")
    first = (tmp_path / "run/probe/probe.csv").read_bytes()
    other = interp.capture(tiny("llama"), ROWS, out=cache.folder, overwrite=True)
    interp.fit_probes(other, "side", layers=[1]).save(tmp_path / "run/probe")
    assert (tmp_path / "run/probe/earlier/other-source/probe.csv").read_bytes() == first
    assert interp.make_report(tmp_path / "run").html.count("<h2>Probe for side") == 1


def test_other_masks_in_the_same_boxes_change_the_fingerprint(tiny):
    upper = np.triu(np.ones((256, 256), bool))
    examples = [interp.Example("a", image=noise(256, 256), regions=[m]) for m in (upper, upper.T)]
    first, second = (interp.capture(tiny("qwen3_5"), [example]) for example in examples)
    assert first.region_boxes("a").equal(second.region_boxes("a"))
    assert first.fingerprint != second.fingerprint


def test_a_result_of_release_0_1_outlives_an_added_layer_but_not_an_overwrite(tiny, tmp_path):
    folder = shutil.copytree(make.DATA / "words", tmp_path / "words")
    fields = {
        "title": "Probe for side",
        "notes": [],
        "tables": [],
        "figures": [],
        "cache": "a hash",
    }
    (folder / "probe").mkdir()
    (folder / "probe/about.json").write_text(json.dumps(fields))
    interp.capture(interp.load_model(make.DATA / "model"), make.words(), layers=[0], out=folder)
    assert shown(folder)[0]
    interp.capture(tiny("qwen2"), make.words(), out=folder, overwrite=True)
    assert not shown(folder)[0]
