"""From an example's token labels to a label for each stored row."""

from collections.abc import Sequence

import numpy as np

from interp.encoding.encoder import Encoder
from interp.encoding.prompts import Positions, Prompt
from interp.errors import InputError
from interp.layers import Tokens
from interp.text import Json


def row_labels(
    encoder: Encoder, prompt: Prompt, positions: Positions, *, tokens: Tokens, pool: str | None
) -> dict[str, list[Json]]:
    """Rows that mix tokens, as a mean does, have none."""
    labels = prompt.example.token_labels
    if not labels or pool not in (None, "last", "parts"):
        return {}
    is_span = isinstance(tokens, str) and tokens in prompt.example.spans
    parts = encoder.span(prompt, str(tokens)) if is_span else []
    if not isinstance(tokens, str | slice):
        as_given = np.ravel(tokens) % len(prompt.ids)
        if not np.array_equal(as_given, positions):
            raise InputError("With token labels, give the positions in the order of their tokens.")
    by_row = {}
    for name, values in labels.items():
        if pool == "parts":
            if len(values) != len(parts):
                raise InputError(
                    f"Its token label {name!r} has {len(values)} values for {len(parts)} parts."
                )
            by_row[name] = list(values)
        else:
            by_token = _by_token(name, values, len(prompt.ids), positions, parts)
            by_row[name] = by_token[-1:] if pool == "last" else by_token
    return by_row


def _by_token(
    name: str, values: Sequence[Json], n_tokens: int, chosen: Positions, parts: list[Positions]
) -> list[Json]:
    if parts and len(values) == len(parts):
        pairs = zip(parts, values, strict=True)
        of_position = {position: value for part, value in pairs for position in part.tolist()}
        return [of_position[position] for position in chosen.tolist()]
    if len(values) == len(chosen):
        return list(values)
    if len(values) == n_tokens:
        return [values[position] for position in chosen.tolist()]
    raise InputError(
        f"Its token label {name!r} has {len(values)} values. Give one for each of its {n_tokens} "
        f"tokens, for each of the {len(chosen)} that are chosen, or for each part of a span."
    )
