"""One self-contained HTML file for a run."""

import base64
import html
import json
import os
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from caches import CacheError
from caches.manifest import MANIFEST
from interp import display
from interp.cache.reading import Cache, open_cache
from interp.errors import InputError
from interp.layers import describe
from interp.report.explorer import explorer_data
from interp.results import files as results

_MAX_ROWS = 200


@dataclass(frozen=True, repr=False)
class Report:
    html: str
    notes: list[str]
    """What was left out, and why."""

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(self.html, encoding="utf-8", errors="replace")

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" style="width:100%;height:900px;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html)}"></iframe>'


def make_report(run: Cache | str | os.PathLike[str], *, n_images: int = 6) -> Report:
    """The explorer, provenance, and every result that a command wrote in or below `run`.

    The explorer shows `run` if that is a cache, and else the newest cache with images below it.
    """
    folder = run.folder if isinstance(run, Cache) else Path(run)
    caches, notes = (
        [open_cache(run)] if isinstance(run, Cache) or (folder / MANIFEST).exists() else [],
        [],
    )
    for path in sorted(_below(folder, MANIFEST), key=lambda path: -path.stat().st_mtime):
        try:
            caches += [open_cache(path.parent)] if path.parent != folder else []
        except CacheError:
            notes.append(
                f"{path.parent.relative_to(folder)} is left out: it is not a finished cache."
            )
    sections = []
    for path in _below(folder, results.ABOUT):
        about, name = json.loads(path.read_bytes()), path.parent.relative_to(folder).as_posix()
        around = [cache for cache in caches if cache.folder in path.absolute().parents]
        if about.get("cache") and around and about["cache"] not in map(results.fingerprint, caches):
            notes.append(
                f"{name} is left out: its cache has changed since. Run that analysis again."
            )
        elif "figures" in about:
            sections.append(_section(path.parent, name, about))
    if not caches and not sections:
        raise InputError(f"{folder} holds no cache and no results. Name the folder of a run.")
    sections.sort(key=lambda section: section["title"] != "Similarity")
    explorer = next(filter(None, (explorer_data(cache, n_images) for cache in caches)), None)
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    template = pages.from_string((files(__name__) / "page.html").read_text(encoding="utf-8"))
    return Report(
        notes=notes,
        html=template.render(
            title=folder.absolute().name,
            notes=notes,
            explorer=explorer,
            script=(files(__name__) / "explorer.js").read_text(encoding="utf-8"),
            sections=sections,
            provenance={
                str(c.folder.relative_to(folder.absolute().parent)): _provenance(c) for c in caches
            },
        ),
    )


def _below(folder: Path, name: str) -> list[Path]:
    return [path for depth in range(4) for path in sorted(folder.glob("*/" * depth + name))]


def _section(folder: Path, name: str, about: dict[str, Any]) -> dict[str, Any]:
    def table(stem: str) -> dict[str, Any]:
        found = pd.read_csv(
            folder / f"{Path(stem).name}.csv", keep_default_na=False, na_values=[""]
        )
        rows = [
            [_cell(value) for value in row] for row in found.head(_MAX_ROWS).itertuples(index=False)
        ]
        title = stem + f" (the first {_MAX_ROWS} of {len(found)} rows)" * (len(found) > _MAX_ROWS)
        return {"name": title, "columns": list(found), "rows": rows}

    pictures = {stem: (folder / f"{Path(stem).name}.png").read_bytes() for stem in about["figures"]}
    return {
        **about,
        "folder": name,
        "tables": [table(stem) for stem in about["tables"]],
        "figures": {stem: base64.b64encode(data).decode() for stem, data in pictures.items()},
    }


def _cell(value: Any) -> str:
    return (
        "" if pd.isna(value) else display.number(value) if isinstance(value, float) else str(value)
    )


def _provenance(cache: Cache) -> dict[str, str]:
    info, settings = cache.info, cache.settings
    return {
        "Model": cache.model_name,
        "Revision": info["revision"] or "not from the hub",
        "Weights hash": settings["weights"],
        "Computed in": f"{settings['dtype']} on {info['device']}",
        "Examples": f"{len(cache):,} in {len({r.group for r in cache.examples}):,} groups",
        "Tokens": f"{settings['tokens']}"
        + f", pooled by {settings['pool']}" * bool(settings["pool"]),
        "Layers": "; ".join(
            f"{site} {describe(layers)}" for site, layers in settings["layers"].items()
        ),
        "Image processor": json.dumps(settings["preprocessing"]),
        "Libraries": ", ".join(f"{name} {version}" for name, version in info["versions"].items()),
    }
