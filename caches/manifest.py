"""The manifest: the one file that says which records and shards make the finished cache."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from caches.errors import CacheError

FORMAT = "interp-cache"
VERSION = 2
MANIFEST = "manifest.json"
SHARDS = "shards"


class Identity(TypedDict):
    """All that stored activations depend on, besides each example's own content."""

    weights: str
    dtype: str
    preprocessing: Mapping[str, Any]
    tokens: str | list[int]
    pool: str | None


class Settings(Identity):
    layers: dict[str, list[int | Literal["final"]]]
    """By site."""
    rendering: NotRequired[dict[str, bool | str | None]]


class SiteInfo(TypedDict):
    stack: Literal["decoder", "tower"]
    row_shape: list[int]
    other_shapes: NotRequired[dict[str, list[int]]]
    """By layer, where that differs from `row_shape`."""
    onto: NotRequired[str]
    """What attention patterns were summed onto."""
    module: NotRequired[str]
    """Where a site that the user registered lies."""


def row_shape(site: SiteInfo, layer: object) -> tuple[int, ...]:
    return tuple(site.get("other_shapes", {}).get(str(layer), site["row_shape"]))


class Run(TypedDict):
    command: str
    """The command line, or the call."""
    interp: str
    """Our version."""


class Info(TypedDict):
    """Provenance, which never invalidates a cache."""

    model: str
    revision: str | None
    model_type: str
    random_weights: bool
    n_layers: int
    width: int
    """The number of values in a row of the first site."""
    device: str
    versions: dict[str, str]
    runs: list[Run]
    """Oldest first: those that changed the cache since it last lost an example."""
    data: NotRequired[list[str]]
    """The names of the data sets that its examples come from."""


@dataclass(frozen=True)
class Manifest:
    settings: Settings
    sites: dict[str, SiteInfo]
    info: Info
    examples: str | None
    """The file of records. Only an unfinished cache in format 1 has none."""
    vocabulary: str | None
    """The file with the text of each stored token. Format 1 has none."""
    n_examples: int
    shards: dict[str, int]
    """The size in bytes of each shard that the records use."""
    version: int = VERSION

    @property
    def identity(self) -> Identity:
        settings = self.settings
        return Identity(
            weights=settings["weights"],
            dtype=settings["dtype"],
            preprocessing=settings["preprocessing"],
            tokens=settings["tokens"],
            pool=settings["pool"],
        )

    def to_bytes(self) -> bytes:
        fields = {"format": FORMAT, "version": self.version, "complete": True, **asdict(self)}
        return json.dumps(fields, indent=1).encode()


def read_manifest(folder: Path) -> Manifest | None:
    """The folder's manifest. None if it has none, or an unreadable one beside shards."""
    path = folder / MANIFEST
    if not path.is_file():
        return None
    foreign = CacheError(f"{path} is damaged or is not an interp manifest. Choose another folder.")
    try:
        fields = json.loads(path.read_bytes())
    except ValueError:
        if (folder / SHARDS).is_dir():
            return None
        raise foreign from None
    if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
        raise foreign
    if fields.get("version") not in (1, VERSION):
        raise CacheError(
            f"{folder} has cache format {fields.get('version')}, but this release reads formats "
            f"1 to {VERSION}. Upgrade interp."
        )
    try:
        # Format 1 clears this while it appends, but still names its last finished state.
        del fields["complete"]
        return Manifest(**(_from_format_1(fields) if fields["version"] == 1 else fields))
    except (KeyError, TypeError):
        return None


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Its sites all have one width, and only "vision" is in the tower."""
    settings = fields["settings"]
    fields["settings"] = settings | {"pool": pool_of_format_1(settings["pool"], settings["tokens"])}
    shape = [fields["info"]["width"]]
    sites = {
        name: SiteInfo(stack="tower" if name == "vision" else "decoder", row_shape=shape)
        for name in fields["settings"]["layers"]
    }
    return fields | {"sites": sites, "vocabulary": None, "info": fields["info"] | {"runs": []}}


def pool_of_format_1(pool: str | None, tokens: str | list[int]) -> str | None:
    """Today's name for it. Its means kept position 0, which only these selections may have."""
    if isinstance(tokens, str):
        may_begin_at_0 = tokens not in ("last", "image", "response")
    else:
        may_begin_at_0 = len(tokens) > 1 and min(tokens) < 0 and 0 not in tokens
    return "mean-with-first" if pool == "mean" and may_begin_at_0 else pool


def differences(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """One phrase for each setting that changed, nested ones under their own names."""
    phrases = []
    for name in sorted(old.keys() | new.keys()):
        before = old.get(name)
        after = new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            phrases += [f"{name}.{phrase}" for phrase in differences(before, after)]
        elif before != after:
            phrases.append(f"{name} (was {_short(before)}, now {_short(after)})")
    return phrases


def _short(value: object) -> str:
    text = str(value)
    return text if len(text) <= 40 else f"{text[:24]}...{text[-12:]}"
