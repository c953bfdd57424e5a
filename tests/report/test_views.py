"""What is added to a report in Python, and the explorer's views of attention, the lens and text."""

import base64
import io
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

import interp
from tests.reference import MANY, noise
from tests.report.conftest import values


def ring():
    y, x = np.mgrid[:256, :256]
    radius = np.hypot(x - 100, y - 120)
    return (radius > 40) & (radius < 90)


@pytest.fixture(scope="module")
def picture(tiny, tmp_path_factory):
    model = tiny("qwen3_vl")
    corner = np.zeros((256, 256), bool)
    corner[:40, 200:] = True
    example = interp.Example("007", "What is it?", image=noise(256, 256), regions=[ring(), corner])
    folder = tmp_path_factory.mktemp("picture")
    interp.capture(model, [example], out=folder / "tokens")
    interp.capture(model, [example], tokens="last", site="pattern", out=folder / "patterns")
    lens = interp.lens_analysis(model, example, tokens="image", words=["a", "b", "a"])
    lens.save(folder / "lens")
    return interp.make_report(folder).save(folder), model, example, lens


def test_attention_and_the_lens_are_shown_over_one_picture(picture, open_page):
    file, model, example, lens = picture
    page = open_page(file)
    assert page.locator("#example option").all_inner_texts() == ["007"]
    keys = interp.open_cache(file.parent / "patterns").keys("007")
    pattern = interp.attention(model, example)[1, 1, 0].numpy()
    for view, is_visual in (("the image", True), ("the text", False)):
        page.select_option("#view", f"Attention, on {view}")
        page.select_option("#option", "1")
        page.fill("#layer", "1")
        expected = pattern[keys["x0"].notna() == is_visual]
        assert values(page) == pytest.approx(expected.tolist(), abs=1e-6)
    assert "What is it?" in page.inner_text(".tokens")

    page.select_option("#view", "Logit lens, on the image")
    page.select_option("#option", index=1)
    page.fill("#layer", "2")
    expected = lens.table[(lens.table["layer"] == 2) & (lens.table["word"] == "b")]["probability"]
    assert values(page) == pytest.approx(expected.tolist(), rel=1e-5)
    page.hover("[data-place='5']")
    shown = float(page.inner_text(".readout b"))
    assert shown < 0.05 and shown == pytest.approx(expected.iloc[5], rel=0.005)


def test_masks_are_drawn_as_masks_in_the_colours_of_the_scale(picture, open_page):
    page = open_page(picture[0])
    page.select_option("#view", "Similarity, on regions")
    points = np.random.default_rng(0).uniform(0, 256, (400, 2))
    inside = page.locator("[data-place='0']").evaluate(
        "(path, points) => points.map(([x, y]) => path.isPointInFill({x, y}))", points.tolist()
    )
    x, y = points.astype(int).T
    assert (ring()[y, x] == inside).mean() > 0.99 and 50 < sum(inside) < 200

    page.select_option("#view", "Attention, on the image")
    shown = np.array(values(page))
    shares = (shown - shown.min()) / np.ptp(shown)

    def pixels(selector):
        return np.array(
            Image.open(io.BytesIO(page.locator(selector).screenshot())).convert("RGB"), int
        )

    scale = pixels("#scale")[6]
    for place in (9, 20, 35, shown.argmax()):
        cell = pixels(f"[data-place='{place}']")
        colour = cell[len(cell) // 2, len(cell) // 2]
        assert colour == pytest.approx(scale[round(shares[place] * (len(scale) - 1))], abs=4)
        assert colour == pytest.approx(
            255 * np.array(colormaps["viridis"](shares[place])[:3]), abs=12
        )


def test_results_tables_and_figures_are_added_in_python(tiny, open_page, tmp_path):
    model = tiny("qwen2")
    rows = [{"prompt": prompt, "odd": n % 2} for n, prompt in enumerate(MANY[:30])]
    cache = interp.capture(model, rows, tokens="all", layers=[1, 2])
    probes = interp.fit_probes(cache, "odd", pool="mean", baselines=False)
    scores = interp.score(model, ["Hello <b>there</b>"])
    table = pd.DataFrame({"code": ["007", "1e5", "=1+1"], "p": [1.234e-9, 0.0123456, None]})
    figure = Figure()
    figure.subplots().plot([1, 2])
    report = interp.make_report(title="<i>Mine</i>").add("Odd", probes).add("Texts", cache)
    report.add("Codes", table, caption="It is small.").add("Line", figure, caption="Rising.")
    page = open_page(report.add("Scores", scores).save(tmp_path))

    assert page.inner_text("h1") == "<i>Mine</i>" and not report.notes
    assert probes.verdict in page.inner_text("#findings") and "It is small." in page.inner_text(
        "#findings"
    )
    cells = page.locator("#section-3 td").all_inner_texts()
    assert cells == ["007", "1.23e-09", "1e5", "0.0123", "=1+1", ""]
    assert page.inner_text("#section-4 figcaption") == "Rising."

    page.fill("#layer", "1")
    expected = probes.heads[2](cache.read("0", 2))[:, 1]
    assert values(page) == pytest.approx(expected.tolist(), abs=1e-6)
    page.select_option("#example", index=page.locator("#example option").count() - 1)
    page.select_option("#view", "Scores, on the text")
    assert values(page) == pytest.approx(scores.table["logprob"].tolist(), abs=1e-5)
    assert "<b>there</b>" in page.inner_text(".tokens")


def test_a_saved_table_keeps_text_as_text(tiny, open_page, tmp_path):
    scores = interp.score(tiny("qwen2"), [{"id": "007", "prompt": "Hi"}], ["1.50", "-1"])
    scores.save(tmp_path / "scores")
    page = open_page(interp.make_report(tmp_path).save(tmp_path))
    assert {"007", "1.50", "-1"} <= set(page.locator("td").all_inner_texts())


def test_without_examples_no_prompt_or_picture_is_in_the_explorer(picture):
    assert "What is it?" in interp.make_report(picture[0].parent).html
    assert "What is it?" not in interp.make_report(picture[0].parent, n_images=0).html


def test_two_models_show_the_same_examples_and_each_view_names_its_own(tiny, open_page, tmp_path):
    examples = [interp.Example(n, "Hi", image=noise(64, 64, n)) for n in range(9)]
    interp.capture(tiny("qwen3_vl"), examples, out=tmp_path / "one")
    interp.capture(tiny("llava"), examples[::-1], out=tmp_path / "two")
    for options, n_shown in (({"n_images": 2}, 2), ({"ids": [1, 2, 7]}, 3)):
        page = open_page(interp.make_report(tmp_path, **options).save(tmp_path))
        assert page.locator("#example option").count() == n_shown
        names = sorted(page.locator("#view option").all_inner_texts())
        assert names == [f"Similarity, on the image ({name})" for name in ("one", "two")]


def arrays(width):
    tokens = list(np.random.default_rng(width).normal(size=(20, 3, width)))
    rows = [{"prompt": f"Text {n}", "odd": n % 2, "email": f"private{n}"} for n in range(20)]
    return interp.cache_from_arrays({1: tokens}, rows, rows="tokens")


def test_a_probe_is_shown_only_on_its_own_arrays_and_no_hidden_label_is_embedded():
    cache = arrays(8)
    probes = interp.fit_probes(cache, "odd", baselines=False)
    own, other = (
        interp.make_report().add("p", probes).add("c", c).html for c in (cache, arrays(5))
    )
    assert "Probe for odd, on the text" in own and "Probe for odd, on the text" not in other
    files = [base64.b64decode(data) for data in re.findall(r'text/csv;base64,([^"]*)', own)]
    assert "private3" in set(probes.predictions["email"])
    assert files and not any(b"private" in file for file in files) and "private" not in own


def test_a_users_table_keeps_its_index_and_its_columns():
    table = pd.DataFrame({"layer": ["a", "b"], "normed": [0.5, 1e30]}, index=[8, 16])
    cells = re.findall("<td>(.*?)</td>", interp.make_report().add("t", table).html)
    assert cells == ["8", "a", "0.500", "16", "b", "1.00e+30"]
