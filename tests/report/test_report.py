"""The similarity, probe and report commands, and the report in a real browser."""

import re
import shutil
from dataclasses import replace

import pandas as pd
import pytest

import interp
from analyses import probe, report, similarity
from tests.report.conftest import values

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


def test_the_report_opens_with_the_model_the_data_and_the_findings(run, open_page):
    page = open_page(run / "report.html")
    assert page.title() == page.inner_text("h1") and page.title().startswith(
        "Qwen3.5-4B on 8 images"
    )
    assert "The data are 8 images (mazes)." in page.inner_text("header")
    findings = page.inner_text("#findings")
    assert (
        "are regions of one class more alike?" in findings and "For type, accuracy is" in findings
    )
    assert {"separation", "layer", "group"} <= set(page.locator("header dt").all_inner_texts())
    for link in page.locator("nav a").all():
        assert page.inner_text(f"{link.get_attribute('href')} h2") == link.inner_text()
    for section in page.locator("section[id^=section]").all():
        assert section.evaluate("s => s.children[1].tagName") == "FIGURE"
        assert section.locator("figcaption").first.inner_text()
    similarity = page.locator("#section-1")
    assert not similarity.locator("details:has-text('Table: published') table").is_visible()
    assert "null" in similarity.locator("> dl dt").all_inner_texts()


def test_a_curve_is_read_at_any_layer_and_its_data_are_downloaded(run, open_page):
    page = open_page(run / "report.html")
    curve = pd.read_csv(run / "probe-type/probe.csv").set_index("layer")
    figure = page.locator("#section-2 figure").first

    def shown(name):
        row = figure.locator(".reader tr").filter(has=page.get_by_text(name, exact=True))
        return [float(x) for x in re.findall(r"-?[\d.]+", row.locator("td").inner_text())]

    figure.locator("input").press("Home")
    assert shown("probe") == pytest.approx(
        curve.loc[0, ["score", "low", "high"]].tolist(), abs=6e-4
    )
    assert shown("pixels") == pytest.approx([curve.loc[0, "pixels"]], abs=6e-4)
    left = figure.locator(".mark").bounding_box()
    page.mouse.move(left["x"] + 400, left["y"] + left["height"] / 2)
    assert figure.locator(".step").inner_text() == "2"
    assert shown("probe")[0] == pytest.approx(curve.loc[2, "score"], abs=6e-4)
    assert figure.locator(".mark").bounding_box()["x"] > left["x"] + 200

    def downloaded(name):
        with page.expect_download() as download:
            page.locator("#section-2").get_by_text(name, exact=True).click()
        return download.value.path()

    points = pd.read_csv(downloaded("probe-curves.csv")).query("curve == 'probe'")
    assert points["value"].tolist() == pytest.approx(curve["score"].tolist())
    assert downloaded("probe.csv").read_bytes() == (run / "probe-type/probe.csv").read_bytes()


def test_the_explorer_shows_paired_conditions_and_html_as_text(run, open_page):
    page = open_page(run / "report.html")
    assert HOSTILE in page.text_content(".panel pre") and not page.locator("#bold").count()
    assert "shows 6 of the 8 images (mazes) in cache, and leaves out 2" in page.inner_text(
        "#explorer"
    )
    page.select_option("#example", "1")
    titles = page.locator(".panel h3").all_inner_texts()
    assert [title.split()[1] for title in titles] == ["(axes)", "(no-axes)"]
    page.click("[data-place='48']")
    page.fill("#layer", "2")
    cache = interp.open_cache(run)
    for panel, title in enumerate(titles):
        expected = interp.region_similarity(cache, title.split()[0], 2)[48]
        assert values(page, panel) == pytest.approx(expected.tolist(), abs=0.005)
    grid = page.locator(".grid").first
    assert not grid.is_visible()
    page.check("#grid")
    assert grid.is_visible() and grid.get_attribute("d").count("M") == 289

    page.select_option("#view", "Probe for type, on regions")
    page.select_option("#option", "wall")
    head = interp.Head.load(run / "probe-type/heads/2")
    expected = head.outputs(cache.select([titles[0].split()[0]]))[:, head.classes.index("wall")]
    assert values(page) == pytest.approx(expected.tolist(), abs=1e-6)
    page.set_content(interp.make_report(run)._repr_html_())
    assert HOSTILE in page.frame_locator("iframe").locator(".panel pre").first.text_content()


def test_values_are_read_by_keyboard_and_touch_and_survive_a_change_of_layer(run, open_page):
    page = open_page(run / "report.html", viewport={"width": 800, "height": 600}, has_touch=True)
    readout = page.locator(".readout").first
    page.locator("[data-place='30']").first.tap()
    assert f"{values(page)[30]:.2f} at region 30 " in readout.inner_text()
    assert "against region 84 " in readout.inner_text()
    box = readout.bounding_box()
    assert box["y"] >= 0 and box["y"] + box["height"] <= 600 and box["x"] + box["width"] <= 800
    for key, region in (("ArrowDown", 43), ("ArrowRight", 44), ("ArrowUp", 31), ("ArrowLeft", 30)):
        page.locator(".map").first.press(key)
        assert f" at region {region} " in readout.inner_text()
    before = values(page)[30]
    page.fill("#layer", "0")
    assert (
        values(page)[30] != before
        and f"{values(page)[30]:.2f} at region 30 " in readout.inner_text()
    )
    page.locator(".map").first.press("Enter")
    assert "1.00 at region 30 " in readout.inner_text()


def test_going_back_shows_the_example_that_the_menu_names(run, open_page, tmp_path):
    page = open_page(run / "report.html")
    page.select_option("#example", "2")
    (tmp_path / "other.html").write_text("Elsewhere")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    page.wait_for_timeout(200)
    named = page.evaluate("document.querySelector('#example').selectedOptions[0].text")
    first = page.locator(".panel h3").first.inner_text().rpartition(" (")[0]
    assert named.startswith(first)


def test_a_phone_does_not_scroll_sideways(run, open_page):
    page = open_page(run / "report.html", viewport={"width": 375, "height": 700})
    page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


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
