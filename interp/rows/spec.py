"""How rows of activations were made. A cache, a head and a gate all carry this record."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from caches.manifest import differences
from interp.layers import Layer
from interp.text import Json


@dataclass(frozen=True)
class Rendering:
    """How examples became text. None means that they differ, or that it was not recorded."""

    chat: bool | None = None
    """Whether a chat template was applied."""
    thinking: bool | None = None
    bos: bool | None = None
    """Whether prompts begin with the tokenizer's BOS token."""
    template: str | None = None
    """A hash of the chat template, if one was applied."""
    date: str | None = None
    """What the template was told of today's date, if it asks."""
    prefill: str | None = None
    """Empty if there was none, as are the next two."""
    system: str | None = None
    tools: str | None = None
    """As JSON."""

    @property
    def is_recorded(self) -> bool:
        """Format 1 recorded none of this."""
        return self != Rendering()


@dataclass(frozen=True)
class RowSpec:
    """All that a row depends on, besides the content of its example."""

    weights: str
    """A hash of the model's weights and configuration."""
    dtype: str
    preprocessing: Mapping[str, Json]
    """The settings of the image processor."""
    rendering: Rendering
    tokens: str | list[int]
    pool: str | None
    """How the tokens were pooled before storage."""
    site: str
    layer: Layer

    def differences(self, other: "RowSpec") -> list[str]:
        """How another's rows are of another kind, in phrases.

        Where its own examples were rendered in several ways, any is of its kind. Format 1 did not
        record the rendering, which then cannot differ. A system prompt and tools are content, as
        the prompt is, so they do not count.
        """
        mine = self.to_json()
        theirs = other.to_json()
        required = {
            name: value
            for name, value in mine.pop("rendering").items()
            if value is not None and name not in ("system", "tools")
        }
        found = theirs.pop("rendering")
        if other.rendering.is_recorded:
            mine |= required
            theirs |= {k: "none or mixed" if found[k] is None else found[k] for k in required}
        return differences(mine, theirs)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "RowSpec":
        """Other keys are ignored. Format 1 did not record the rendering."""
        values = {field.name: stored.get(field.name) for field in fields(cls)}
        values["rendering"] = Rendering(**stored.get("rendering", {}))
        return cls(**values)  # type: ignore[arg-type]
