"""Every recipe runs at a small size."""

from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest

import interp

RECIPES = Path(__file__).parents[1] / "docs/recipes"
SMALL = {
    "truth_direction": ("qwen2", "statements", 12, "transfer/transfer.png"),
    "place_coordinates": ("llama", "cities", 120, "probe/predictions.png"),
    "steering_vector": ("qwen2", "opinions", 3, "steering/steering.png"),
    "indirect_object": (None, "indirect_objects", 1, "to-name-movers/effect.png"),
    "function_vector": ("gpt2", "capitals", 14, "zero-shot/steering.png"),
    "reply_monitor": ("qwen2", "questions", 60, "monitor/monitor.png"),
    "object_reading": ("qwen3_vl", "objects", 3, "knockout/effect.png"),
    "locating_heads": ("smolvlm", "shapes", 6, "alignment/alignment.png"),
}
"""The tiny model, or None for the real one, the data, their size, and the main figure."""


@pytest.mark.parametrize("name", SMALL)
def test_a_recipe_runs(name, checkpoint, tmp_path, monkeypatch):
    """Its own data are written to a file and read from there, as a user's are."""
    monkeypatch.syspath_prepend(RECIPES)
    family, maker, n, figure = SMALL[name]
    options = {"model": str(checkpoint(family))} if family else {}
    if name == "reply_monitor":  # a random model names no country, so half get its own words
        rows = import_module("made_data").questions(n)
        said = interp.generate(interp.load_model(options["model"]), rows, max_new_tokens=16)
        rows.iloc[::2, 1] = [example.reply.text.strip()[:1] for example in said[::2]]
        options["file"] = tmp_path / "questions.json"
        rows.to_json(options["file"], orient="records")
    import_module(name).main(n=n, out=tmp_path / "run", **options)
    assert (tmp_path / "run" / figure).exists()
    page = (tmp_path / "run/report.html").read_text()
    assert f"({maker}." in page and "out of date" not in page and "is left out" not in page
    if name == "indirect_object":  # on real GPT-2, and with heads that Wang et al. name
        assert "Path patching to the queries of 9." in page
        direct = pd.read_csv(tmp_path / "run/to-logits/paths.csv").set_index(["layer", "head"])
        assert (direct["effect"].idxmax(), direct["effect"].idxmin()) == ((9, 9), (10, 7))


def test_every_recipe_is_tested_and_has_its_figure_in_the_docs():
    scripts = {path.stem for path in RECIPES.glob("*.py")} - {"made_data"}
    page = (RECIPES / "README.md").read_text()
    assert scripts == set(SMALL)
    assert all(f"({name}.py)" in page and f"({name}.png)" in page for name in scripts)
