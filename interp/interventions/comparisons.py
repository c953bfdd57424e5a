"""Erasing and steering, each beside no edit and a random edit of the same size."""

from collections.abc import Sequence

import pandas as pd

from interp import edits
from interp.capturing.run import capture
from interp.edits import Edit, Tokens
from interp.examples import Example
from interp.inference.generation import generate
from interp.inference.readout import logit_difference
from interp.layers import Layer
from interp.models.model import Model
from interp.probing.directions import fit_eraser
from interp.probing.fitting import fit_probes


def _variants(edit: Edit, seed: int) -> dict[str, Edit | None]:
    return {"none": None, "edit": edit, "random": edits.random_like(edit, seed=seed)}


def compare_answers(
    model: Model,
    examples: Sequence[Example],
    edit: Edit,
    *,
    answers: Sequence[str] | None = None,
    max_new_tokens: int = 32,
    seed: int = 0,
) -> pd.DataFrame:
    """Each example's reply, and logit difference if `answers` are given, under each variant."""
    tables = []
    for name, own in _variants(edit, seed).items():
        replied = generate(model, examples, max_new_tokens=max_new_tokens, edits=own)
        table = pd.DataFrame(
            {"id": e.id, "variant": name, "reply": e.reply and e.reply.text} for e in replied
        )
        if answers:
            table.insert(
                2,
                "logit_difference",
                logit_difference(model, examples, answers, edits=own).to_numpy(),
            )
        tables.append(table)
    return pd.concat(tables).sort_index(kind="stable").reset_index(drop=True)


def compare_erasure(
    model: Model,
    examples: Sequence[Example],
    target: str,
    *,
    layer: Layer,
    tokens: Tokens | None = None,
    seed: int = 0,
) -> tuple[Edit, pd.DataFrame]:
    """Fit LEACE, then for each variant fresh probes at that layer and at the last.

    The probes use other groups than the eraser, on whose own rows they could not but fail.
    """
    layers, curves, shares = [layer, "final"], [], (5, 3, 1, 1)
    plain = capture(model, examples, tokens=tokens, layers=layers)
    eraser = fit_eraser(plain.split(*shares, seed=seed)[0], target, layer=layer)
    edit = edits.erase(eraser, layer=layer, tokens=plain.settings["tokens"])
    for name, own in _variants(edit, seed).items():
        cache = capture(model, examples, tokens=tokens, layers=layers, edits=own) if own else plain
        split = cache.split(*shares, seed=seed)[1:]
        curve = fit_probes(cache, target, split=split, seed=seed).curve.assign(variant=name)
        curves.append(curve[["variant", "layer", "normed", "score", "low", "high", "majority"]])
    return edit, pd.concat(curves, ignore_index=True)
