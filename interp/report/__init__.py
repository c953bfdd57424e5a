"""One self-contained HTML file for a run."""

import html
import json
import os
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import jinja2

from caches import CacheError
from caches.manifest import MANIFEST
from interp.arguments import CACHE_OR_FOLDER, INDEX, checked
from interp.cache.reading import Cache, open_cache
from interp.errors import InputError
from interp.layers import describe
from interp.report.explorer import explorer_data
from interp.report.sections import Section, read_section
from interp.results.about import ABOUT, read_about
from interp.results.folder import EARLIER
from interp.results.staleness import check_sources

_MAX_DEPTH = 5
"""Of folders below the run."""


@dataclass(frozen=True, repr=False)
class Report:
    html: str
    notes: list[str]
    """What was left out or could not be checked, and why."""

    @checked()
    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(self.html, encoding="utf-8", errors="replace")

    def _repr_html_(self) -> str:
        frame = 'sandbox="allow-scripts" style="width:100%;height:900px;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html)}"></iframe>'


@checked(run=CACHE_OR_FOLDER, n_images=INDEX)
def make_report(run: Cache | str | os.PathLike[str], *, n_images: int = 6) -> Report:
    """The explorer, provenance, and every result that was saved in or below `run`.

    The explorer shows `run` if that is a cache, and else the newest cache with images below it.
    A result is left out, with a note, if what it was computed from has changed since.
    """
    folder = run.folder if isinstance(run, Cache) else Path(run).absolute()
    notes: list[str] = []
    caches = [open_cache(run)] if isinstance(run, Cache) or (folder / MANIFEST).exists() else []
    caches += _caches_below(folder, notes)
    sections = _sections(folder, caches, notes)
    if not caches and not sections:
        advice = " ".join(notes) or "Name the folder of a run."
        raise InputError(f"{run} holds no cache and no current results. {advice}")
    explorers = (explorer_data(cache, n_images) for cache in caches)
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    page = pages.from_string(_packaged("page.html")).render(
        title=folder.name,
        notes=notes,
        explorer=next(filter(None, explorers), None),
        script=_packaged("explorer.js"),
        sections=sections,
        provenance={str(c.folder.relative_to(folder.parent)): _provenance(c) for c in caches},
    )
    return Report(page, notes)


def _packaged(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")


def _below(folder: Path, name: str) -> list[Path]:
    patterns = ["/".join([*["*"] * depth, name]) for depth in range(_MAX_DEPTH + 1)]
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def _caches_below(folder: Path, notes: list[str]) -> list[Cache]:
    """The newest first. It adds to `notes` what it leaves out."""
    caches = []
    for path in sorted(_below(folder, MANIFEST), key=lambda path: -path.stat().st_mtime):
        if path.parent == folder:
            continue
        try:
            caches.append(open_cache(path.parent))
        except CacheError:
            name = path.parent.relative_to(folder).as_posix()
            notes.append(f"{name} is left out: it is not a finished cache.")
    return caches


def _sections(folder: Path, caches: list[Cache], notes: list[str]) -> list[Section]:
    """Similarity first. It adds to `notes` what it leaves out."""
    sections = []
    for path in _below(folder, ABOUT):
        name = path.parent.relative_to(folder).as_posix() if path.parent != folder else folder.name
        about = read_about(path.parent)
        if about is None:
            notes.append(f"{name} is left out: its {ABOUT} does not describe a result of interp.")
            continue
        check = check_sources(about, path.parent, caches)
        if check.changed and path.parent.parent.name == EARLIER:
            continue  # it has been computed again already
        if check.changed:
            changed = " and ".join(dict.fromkeys(check.changed))
            notes.append(
                f"{name} is left out: its {changed} has changed since. Run that analysis again."
            )
        else:
            sections.append(read_section(path.parent, name, about, check.not_found))
            if check.not_found and about.provenance:
                notes.append(
                    f"{name} may be out of date: its {check.not_found[0]} cannot be found."
                )
    return sorted(sections, key=lambda section: not section.title.startswith("Similarity"))


def _provenance(cache: Cache) -> dict[str, str]:
    info = cache.info
    settings = cache.settings
    n_groups = len({record.group for record in cache.examples})
    tokens = str(settings["tokens"])
    if settings["pool"]:
        tokens += f", pooled by {settings['pool']}"
    layers = [f"{site} {describe(layers)}" for site, layers in settings["layers"].items()]
    return {
        "Model": cache.model_name,
        "Revision": info["revision"] or "not from the hub",
        "Weights hash": settings["weights"],
        "Computed in": f"{settings['dtype']} on {info['device']}",
        "Examples": f"{len(cache):,} in {n_groups:,} groups",
        "Tokens": tokens,
        "Layers": "; ".join(layers),
        "Image processor": json.dumps(settings["preprocessing"]),
        "Libraries": ", ".join(f"{name} {version}" for name, version in info["versions"].items()),
    }
