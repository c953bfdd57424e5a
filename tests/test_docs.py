"""The code in the README, the guides and the tutorial runs as written."""

import re
import shlex
from importlib import import_module
from pathlib import Path

import nbformat
import pandas as pd
import pytest
from nbclient import NotebookClient
from transformers import AutoConfig

from tests import short_towers

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("page", "written"),
    [
        ("README.md", "runs/mine/manifest.json"),
        ("docs/your-data.md", "runs/photos/similarity/similarity.csv"),
        ("docs/answers.md", "runs/steering/steering.png"),
        ("docs/circuits.md", "runs/attention.png"),
        ("docs/models.md", "runs/arrays/manifest.json"),
        ("docs/probes.md", "runs/odd-gate/gate.json"),
        ("docs/reports.md", "runs/capitals.html"),
        ("docs/architecture.md", "runs/heads/manifest.json"),
        ("docs/cache-format.md", "runs/plain/manifest.json"),
    ],
)
def test_a_pages_code_runs(page, written, tmp_path, monkeypatch):
    """Blocks marked `console` need Qwen's weights or a long time, and are not run."""
    monkeypatch.setattr(AutoConfig, "from_pretrained", short_towers.with_a_short_tower)
    monkeypatch.chdir(tmp_path)
    for kind, code in re.findall(r"```(python|sh)\n(.*?)```", (ROOT / page).read_text(), re.S):
        if kind == "python":
            exec(compile(code, page, "exec"), {})
        for line in code.replace("\\\n", " ").splitlines() if kind == "sh" else ():
            _, _, module, *argv = shlex.split(line)
            import_module(module).main(argv)
    assert Path(written).exists()
    if written.endswith(".csv"):
        assert {"subject-background", "class-gap"} <= set(pd.read_csv(written)["measure"])
        assert len(pd.read_csv("runs/chats/probe-truthful/probe.csv")) == 4


def test_the_tutorial_runs(tmp_path):
    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", as_version=4)
    setup = f"import runpy; runpy.run_path({short_towers.__file__!r}, run_name='__main__');"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(setup))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", ())]
    assert sum("image/png" in data for data in shown) >= 3
    assert any("<iframe" in data.get("text/html", "") for data in shown)


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in anchors, (page, path, anchor)
