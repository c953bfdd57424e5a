"""The similarity, probe and report commands, and the report in a real browser."""

import os
import shutil
from dataclasses import replace

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import interp
from analyses import probe, report, similarity

HOSTILE = '</script><img src=x onerror="document.title=1"><b id="bold">{{ 7 * 7 }}</b> & $\\x$'


@pytest.fixture(scope="module")
def run(tiny, checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    examples = list(interp.mazes.examples(interp.mazes.graded(4)))
    examples[0] = replace(examples[0], prompt=HOSTILE, id=f"../{HOSTILE}")
    (named := folder / "Qwen3.5-4B").symlink_to(checkpoint("qwen3_5"))
    interp.capture(interp.load_model(named), examples, out=folder / "cache")
    interp.capture(interp.load_model(named, random_seed=0), examples, out=folder / "random")
    similarity.main([folder / "cache", "--beside", folder / "random"])
    probe.main(
        [folder / "cache", "--target", "type", "--layers", "0,2", "--beside", folder / "random"]
    )
    report.main([folder / "cache"])
    return folder / "cache"


def test_the_table_is_tidy_and_the_studys_values_stand_beside_ours(run):
    table = pd.read_csv(run / "similarity/similarity.csv")
    assert list(table)[:8] == [
        "condition",
        "measure",
        "layer",
        "normed",
        "value",
        "low",
        "high",
        "null",
    ]
    assert table.loc[table["normed"], "layer"].eq(4).all() and set(table["condition"]) == {
        "axes",
        "no-axes",
    }
    published = pd.read_csv(run / "similarity/published.csv").set_index(
        ["condition", "measure", "state"]
    )
    ours = table.query("normed and condition == 'no-axes' and measure == 'floor-floor'")[
        "value"
    ].item()
    assert published.loc[("no-axes", "floor-floor", "final"), ["ours", "published"]].tolist() == [
        ours,
        0.512,
    ]
    assert {path.stem for path in run.glob("similarity/*.png")} == {
        path.stem for path in run.glob("similarity/*.pdf")
    }
    assert len([*run.glob("similarity/heatmaps-*.png")]) == 2
    assert not pd.read_csv(run / "similarity/beside.csv")["value"].equals(table["value"])


@pytest.fixture
def page():
    browser = (
        os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    )
    if not browser:
        pytest.skip("needs Chromium on PATH, or its path in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=browser, args=["--disable-quic"]
        ).new_page()


def test_the_report_is_clicked_through_offline_and_shows_html_as_text(run, page):
    problems, requests = [], []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto((run / "report.html").as_uri())
    assert HOSTILE in page.inner_text("#text") and not page.locator("#bold").count()
    assert page.title() == "cache: interp report" and page.locator("#image option").count() == 6
    assert {"Similarity by type similarity", "Probe for type probe-type"} < set(
        page.locator("h2").all_inner_texts()
    )
    page.select_option("#image", "3")
    page.click("[data-region='48']")
    page.fill("#layer", "2")
    shown = page.evaluate(
        "[...Array(169).keys()].map(n => +document.querySelector(`[data-region='${n}']`).dataset.cosine)"
    )
    id = page.locator("#image option").nth(3).inner_text()
    assert shown == pytest.approx(
        interp.region_similarity(interp.open_cache(run), id, 2)[48].tolist(), abs=0.005
    )
    assert not page.is_visible("#tokens")
    page.check("#grid")
    assert page.is_visible("#tokens") and page.locator("#tokens rect").count() == 289
    assert not problems and all(url.startswith(("file:", "data:")) for url in requests)
    page.set_content(interp.make_report(run)._repr_html_())
    assert HOSTILE in page.frame_locator("iframe").locator("#text").inner_text()


def test_results_of_a_cache_that_has_changed_are_left_out(run, tiny, tmp_path):
    shutil.copytree(run, tmp_path / "cache")
    assert "Probe for type" in interp.make_report(tmp_path).html
    interp.capture(tiny("qwen2"), ["other"], out=tmp_path / "cache", overwrite=True)
    html = interp.make_report(tmp_path).html
    assert len(interp.make_report(tmp_path).notes) == 2
    assert "Probe for type" not in html and "its cache has changed" in html


def test_labels_stay_text_in_spreadsheets_and_figures(tiny, tmp_path):
    rows = [{"prompt": f"word {n}", "kind": ["=1+1", "$\\frac$"][n % 2]} for n in range(6)]
    interp.capture(tiny("qwen2"), rows, out=tmp_path)
    similarity.main([tmp_path])
    assert {"'=1+1-=1+1", "$\\frac$-$\\frac$"} < set(
        pd.read_csv(tmp_path / "similarity/similarity.csv")["measure"]
    )
