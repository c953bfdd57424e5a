"""Erasing and steering, each beside no edit and a random edit of the same size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from interp import edits
from interp.arguments import DICT, INDEX, LABEL_OF_ANSWERS, TWO_ANSWERS, checked, of_class
from interp.capturing.run import capture
from interp.display import counted, with_interval
from interp.edits import Edit
from interp.encoding.encoder import Encoder
from interp.errors import InputError
from interp.examples import Example
from interp.inference.choices import Answers
from interp.inference.differences import logit_difference
from interp.inference.generation import generate
from interp.inputs import Inputs, read_examples
from interp.layers import Layer, Tap, Tokens, choose_layers
from interp.models.model import Model
from interp.probing.directions import fit_eraser, mean_difference
from interp.probing.fitting import fit_probes
from interp.probing.heads import Head
from interp.probing.verdict import MIN_GROUPS
from interp.results.model_sources import examples_source, model_options, model_source
from interp.results.provenance import Provenance
from interp.results.result import Contents, Result
from interp.text import Json, Label

_SHARES = (5, 3, 1, 1)
"""Of the groups: to fit the eraser, and to train, tune and test the probes."""


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """Replies with no edit, with an edit, and with a random one of the same size.

    Columns:
        id, variant, reply: The example, "none", "edit" or "random", and what the model said.
        logit_difference, compared: The logit of one answer minus the other's, and their tokens.
        layer, normed, score, low, high, majority, n_groups: A fresh probe's, after an erasure.
    """

    edit: Edit
    replies: pd.DataFrame
    """Each example's reply, and any logit difference, under each `variant`."""
    probes: pd.DataFrame | None
    """After an erasure: the scores of fresh probes under each `variant`."""
    title: str
    notes: Sequence[str]
    provenance: Provenance

    def contents(self) -> Contents:
        tables = {} if self.probes is None else {"probes": self.probes}
        return Contents(self.title, self.notes, {**tables, "replies": self.replies})


@checked(head=of_class("Head", "a Head, from fit_probes or Head.load"))
def steer_by_head(
    model: Model, head: Head, toward: Label | None = None, *, scale: float = 1.0
) -> Edit:
    """The edit that adds the direction of `head`, at length `scale`, where it was fitted.

    `toward` is one of its classes, or that as text. With two it defaults to the second.
    """
    vector = scale * unit_direction(model, head, toward)
    return edits.add(vector, layer=head.layer, site=head.spec.site)


def unit_direction(model: Model, head: Head, toward: Label | None) -> Float[Tensor, "*shape"]:
    spec = head.spec
    if spec.weights != model.weights_id():
        raise InputError(f"That head was fitted on other weights than those of {model.name}.")
    named = [name for name in head.classes or () if str(name) == str(toward)]
    direction = head.direction(named[0] if named else toward)
    row_shape = model.architecture.row_shape(Tap(spec.site, spec.layer))
    if len(direction) != prod(row_shape):
        raise InputError("That head reads several rows at once, so it has no one direction.")
    return (direction / direction.norm()).view(row_shape)


@checked()
def steer_by_means(
    model: Model,
    examples: Inputs,
    target: str,
    toward: Label,
    away: Label,
    *,
    layer: Layer,
    tokens: Tokens | None = None,
    scale: float = 1.0,
) -> Edit:
    """The edit that adds `scale` times the difference between two classes' mean rows."""
    cache = capture(model, examples, tokens=tokens, layers=[layer])
    difference = mean_difference(cache, target, toward, away, layer=layer)
    return edits.add(scale * difference, layer=cache.layers[0])


@checked(options=DICT, answers=TWO_ANSWERS | LABEL_OF_ANSWERS)
def compare_steering(
    model: Model,
    examples: Inputs,
    edit: Edit,
    *,
    answers: Answers | None = None,
    max_new_tokens: int = 32,
    seed: int = 0,
    options: Mapping[str, Json] | None = None,
) -> Comparison:
    """The examples' replies, and with `answers` their logit difference, under each variant.

    `options` says how the edit was made, for the record of a saved result.
    """
    given = read_examples(examples)
    replies = _replies(model, given, edit, answers, max_new_tokens, seed)
    recorded: dict[str, Json] = {
        **(options or {}),
        "edit": f"{edit!r} {edit.effect:.8}",
        "answers": answers,
        "max_new_tokens": max_new_tokens,
        "seed": seed,
    }
    provenance = _provenance("steer", model, given, recorded)
    return Comparison(
        edit,
        replies,
        None,
        "Steered replies",
        [_steering_finding(replies), _note(edit)],
        provenance,
    )


@checked(n_replies=INDEX, answers=TWO_ANSWERS | LABEL_OF_ANSWERS)
def compare_erasure(
    model: Model,
    examples: Inputs,
    target: str,
    *,
    layer: Layer,
    tokens: Tokens | None = None,
    answers: Answers | None = None,
    n_replies: int = 8,
    max_new_tokens: int = 32,
    seed: int = 0,
) -> Comparison:
    """Fit LEACE, then under each variant fit fresh probes at that layer and at the last.

    The probes use other groups than the eraser, on whose own rows they could not but fail.
    The first `n_replies` examples also have their replies compared.
    """
    given = read_examples(examples)
    (layer,) = choose_layers([layer], model.architecture.layers())
    layers = [layer, "final"]
    unedited = capture(model, given, tokens=tokens, layers=layers)
    tokens = unedited.settings["tokens"]
    for_eraser, *for_probes = unedited.split(*_SHARES, seed=seed)
    eraser = fit_eraser(for_eraser, target, layer=layer)
    edit = edits.erase(eraser, layer=layer, tokens=tokens)
    curves = []
    for name, variant in _variants(edit, seed).items():
        cache = unedited
        if variant:
            cache = capture(
                model, given, tokens=tokens, layers=layers, edits=variant, progress=False
            )
        split = [cache.select(record.id for record in part.examples) for part in for_probes]
        curve = fit_probes(cache, target, split=split, seed=seed).curve.assign(variant=name)
        curves.append(
            curve[["variant", "layer", "normed", "score", "low", "high", "majority", "n_groups"]]
        )
    probes = pd.concat(curves, ignore_index=True)
    replies = _replies(model, given[:n_replies], edit, answers, max_new_tokens, seed)
    options: dict[str, Json] = {
        "target": target,
        "layer": layer,
        "tokens": tokens,
        "answers": answers,
        "n_replies": n_replies,
        "max_new_tokens": max_new_tokens,
        "seed": seed,
    }
    return Comparison(
        edit,
        replies,
        probes,
        f"Erasing {target}",
        [_erasure_finding(probes, target), _note(edit)],
        _provenance("erase", model, given, options),
    )


def _erasure_finding(probes: pd.DataFrame, target: str) -> str:
    lines = probes.drop_duplicates("variant")
    unedited, erased, random = (with_interval(x.score, x.low, x.high) for x in lines.itertuples())
    n_groups = int(lines["n_groups"].iloc[0])
    sentence = (
        f"A fresh probe for {target} at that layer scores {unedited} unedited, {erased} after the "
        f"erasure and {random} after a random edit, on {counted(n_groups, 'test group')}."
    )
    if n_groups < MIN_GROUPS:
        sentence += " That is too few to say: half of the groups fit the eraser, and a tenth test."
    return sentence


def _steering_finding(replies: pd.DataFrame) -> str:
    by_variant = replies.pivot(index="id", columns="variant", values="reply")
    n_changed = by_variant.ne(by_variant["none"], axis=0).sum()
    return (
        f"The edit changes {n_changed['edit']} of {len(by_variant)} replies, and a random one "
        f"{n_changed['random']}."
    )


def _note(edit: Edit) -> str:
    where = "all layers" if edit.layer == "all" else f"layer {edit.layer}"
    return (
        f"The edit is at {where}. The random edit moves each token as far, in a random direction."
    )


def _variants(edit: Edit, seed: int) -> dict[str, Edit | None]:
    return {"none": None, "edit": edit, "random": edits.random_like(edit, seed=seed)}


def _replies(
    model: Model,
    examples: Sequence[Example],
    edit: Edit,
    answers: Answers | None,
    max_new_tokens: int,
    seed: int,
) -> pd.DataFrame:
    """The variants of one example stand together."""
    if not examples:
        return pd.DataFrame(columns=["id", "variant", "reply"])
    examples = [replace(example, reply=None) for example in examples]
    tables = []
    for name, variant in _variants(edit, seed).items():
        table = pd.DataFrame({"id": [example.id for example in examples], "variant": name})
        if answers:
            differences = logit_difference(model, examples, answers, edits=variant)
            table["logit_difference"] = differences.to_numpy()
            table["compared"] = [f"{a!r} - {b!r}" for a, b in differences.attrs["tokens"].values()]
        replied = generate(model, examples, max_new_tokens=max_new_tokens, edits=variant)
        table["reply"] = [example.reply.text for example in replied if example.reply]
        tables.append(table)
    return pd.concat(tables).sort_index(kind="stable").reset_index(drop=True)


def _provenance(
    analysis: str, model: Model, examples: Sequence[Example], options: Mapping[str, Json]
) -> Provenance:
    sources = [model_source(model), examples_source(list(Encoder(model).encode_all(examples)))]
    return Provenance(analysis, {**options, **model_options(model)}, sources)
