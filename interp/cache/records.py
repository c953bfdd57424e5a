"""A stored example: what is known about it, and the keys of its entries in the store."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, TypedDict

from caches import Manifest, digest
from interp.examples import Reply
from interp.layers import StackName

_LEFT_OUT_IF_EMPTY = (
    "attended",
    "token_labels",
    "images",
    "regions",
    "weights",
    "patches",
    "patch_weights",
)


class Message(TypedDict):
    role: str
    content: str


class ImageRecord(TypedDict):
    key: str
    """A hash of its pixels, and the key of its preview."""
    size: Sequence[int]
    """(width, height)"""
    tiles: Sequence[Sequence[float]]
    """The boxes that the vision tower sees one by one. Empty if the geometry is unknown."""


class AttendedRecord(TypedDict):
    """What the keys of its attention patterns stand for."""

    tokens: str
    coverage: str | None
    """The keys of two entries: its tokens, and the share of each that each region covers."""
    spans: Mapping[str, Sequence[Sequence[int]]]
    """For each span, its stretches of positions as (start, stop)."""


class StackKeys(NamedTuple):
    """An example's entries for one stack of blocks."""

    rows: str | None
    weights: str | None
    """Its area weights, if it has regions and these rows cover their images."""


@dataclass(frozen=True)
class Record:
    id: str
    group: str
    labels: Mapping[str, Any]
    region_labels: Mapping[str, Sequence[Any]] = field(repr=False)
    messages: list[Message] = field(repr=False)
    reply: Reply | None = field(repr=False)
    content: str = field(repr=False)
    """Short hashes of the prompt, the pixels and the edits, for saying what has changed."""
    token_labels: Mapping[str, Sequence[Any]] = field(default_factory=dict, repr=False)
    """A value for each of its rows in the decoder."""
    images: Sequence[ImageRecord] = field(default=(), repr=False)
    regions: str | None = field(default=None, repr=False)
    """The key of its regions' boxes, if it has regions."""
    rows: str | None = field(default=None, repr=False)
    weights: str | None = field(default=None, repr=False)
    patches: str | None = field(default=None, repr=False)
    patch_weights: str | None = field(default=None, repr=False)
    attended: AttendedRecord | None = field(default=None, repr=False)

    @property
    def entry_keys(self) -> set[str]:
        keys = [self.rows, self.patches, self.regions, self.weights, self.patch_weights]
        keys += [image["key"] for image in self.images]
        if self.attended:
            keys += [self.attended["tokens"], self.attended["coverage"]]
        return set(filter(None, keys))

    @property
    def is_edited(self) -> bool:
        *_, edits = self.content.split()
        return not digest().startswith(edits)

    def keys(self, stack: StackName) -> StackKeys:
        if stack == "tower":
            return StackKeys(self.patches, self.patch_weights)
        return StackKeys(self.rows, self.weights)

    def to_line(self) -> bytes:
        fields = {
            name: value
            for name, value in vars(self).items()
            if value or name not in _LEFT_OUT_IF_EMPTY
        }
        fields["reply"] = asdict(self.reply) if self.reply else None
        return json.dumps(fields).encode() + b"\n"


def parse_record(fields: dict[str, Any], manifest: Manifest | None = None) -> Record:
    if manifest and manifest.version == 1:
        fields = _from_format_1(fields, manifest)
    if reply := fields["reply"]:
        fields["reply"] = Reply(reply["text"], tuple(reply["token_ids"]), reply["finished"])
    return Record(**fields)


def _from_format_1(fields: dict[str, Any], manifest: Manifest) -> dict[str, Any]:
    """It has one stack, and lists the key of any weights after that of the boxes."""
    keys = iter(fields.pop("regions", ()))
    boxes = next(keys, None)
    weights = next(keys, None)
    if "vision" in manifest.sites:
        patches = fields.pop("rows")
        return fields | {"regions": boxes, "patches": patches, "patch_weights": weights}
    return fields | {"regions": boxes, "weights": weights}
