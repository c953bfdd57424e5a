"""From labelled examples to a steering sweep on held-out ones, with some replies."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import get_args

from interp import edits
from interp.arguments import ANSWERS, INDEX, INPUTS, NOTHING, RULES, checked, of_class, one_of
from interp.capturing.run import capture
from interp.encoding.encoder import Encoder
from interp.errors import InputError
from interp.examples import Example
from interp.inference.choices import Answers, labels_in
from interp.inputs import Inputs, read_examples
from interp.interventions.comparisons import compare_steering, unit_direction
from interp.interventions.steering import SCALES, Vectors, are_seen, steering_sweep
from interp.interventions.steering_table import strongest
from interp.layers import Layers, Tokens
from interp.models.model import Model
from interp.probing.directions import Method, steering_vectors
from interp.probing.heads import Head
from interp.probing.origins import origin_of
from interp.results.result import Result
from interp.text import Label

_MIN_GROUPS = 8
"""With fewer, none are held out."""


@checked(
    target=RULES["target"] | NOTHING,
    head=of_class("Head", "a Head, from fit_probes or Head.load"),
    method=one_of(*get_args(Method)),
    test=INPUTS,
    answers=ANSWERS,
    steer_tokens=RULES["tokens"],
    n_replies=INDEX,
)
def steering_study(
    model: Model,
    examples: Inputs,
    target: str | None = None,
    classes: Sequence[Label] = (),
    *,
    head: Head | None = None,
    method: Method = "means",
    layers: Layers = None,
    tokens: Tokens | None = None,
    test: Inputs | None = None,
    answers: Answers | None = None,
    scale: float | None = None,
    scales: Sequence[float] | None = None,
    relative: bool = False,
    steer_tokens: Tokens = "all",
    n_random: int = 8,
    n_replies: int = 8,
    max_new_tokens: int = 32,
    seed: int = 0,
) -> Result:
    """`steering_vectors` on half of the groups, then `steering_sweep` on the rest or on `test`.

    The vectors lead toward the first of two `classes` of the label `target`, at `layers` (by
    default the middle one), and are read at `tokens` by `method`. They are added to `steer_tokens`,
    beside `n_random` random directions. With a `head`, its unit direction is used. `answers` are by
    default the classes, and `scales` -2, -1, 1 and 2 times `scale`, which is 1, or 0.1 if
    `relative`. Scored examples lose any reply or last assistant turn. The result's `replies`, to
    `n_replies` examples, are at `scale` and the layer of the largest effect. If nothing is held
    out, it has only those.
    """
    if scale is None:
        scale = 0.1 if relative else 1.0
    label_columns = labels_in(answers or ())
    given = read_examples(examples, label_columns=label_columns)
    if head:
        vectors: Vectors = {head.layer: unit_direction(model, head, next(iter(classes), None))}
    elif target and len(classes) == 2:
        layers = model.n_layers // 2 if layers is None else layers
        cache = capture(model, given, tokens=tokens, layers=layers)
        if test is None and len(set(cache.joined_groups.values())) >= _MIN_GROUPS:
            cache, _ = cache.split(1, 1, seed=seed)
        vectors = steering_vectors(cache, target, *classes, method=method)
    else:
        raise InputError("Steering needs a target and two classes, or else a head.")
    if test is None:
        held_out = _unseen(model, given, vectors)
    else:
        held_out = read_examples(test, label_columns=label_columns)
    held_out = [*map(_unanswered, held_out)]
    site = head.spec.site if head else "residual"
    layer, vector = next(iter(vectors.items()))
    scored_answers = answers or _class_names(classes, head)

    sweep = None
    if held_out and scored_answers:
        sweep = steering_sweep(
            model,
            held_out,
            vectors,
            answers=scored_answers,
            scales=scales or [scale * multiple for multiple in SCALES],
            relative=relative,
            tokens=steer_tokens,
            site=site,
            n_random=n_random,
            seed=seed,
        )
        line = strongest(sweep.table)
        layer = "final" if line["normed"] else int(line["layer"])
        vector = line["length"] / abs(line["scale"]) * vectors[layer] / vectors[layer].norm()
    elif relative:
        raise InputError("A relative scale needs held-out examples and answers to score on them.")
    if sweep and not n_replies:
        return sweep
    compare = partial(
        compare_steering,
        model,
        (held_out or [*map(_unanswered, given)])[: max(n_replies, 1)],
        edits.add(scale * vector, layer=layer, site=site, tokens=steer_tokens),
        max_new_tokens=max_new_tokens,
        seed=seed,
        options={"scale": scale, "target": head.target if head else target, "classes": classes},
    )
    try:
        comparison = compare(answers=answers)
    except InputError:  # only two answers that begin differently have a logit difference
        if sweep is None:
            raise
        comparison = compare()
    if sweep is None:
        reason = "no answers were given" if held_out else "no examples are held out from the vector"
        return replace(comparison, notes=[*comparison.notes, f"Nothing is scored, since {reason}."])
    notes = [*sweep.notes, f"The replies are at scale {scale:g}.", *comparison.notes]
    options = {**sweep.provenance.options, "replies": [scale, n_replies, max_new_tokens]}
    provenance = replace(sweep.provenance, options=options)
    return replace(sweep, replies=comparison.replies, notes=notes, provenance=provenance)


def _unanswered(example: Example) -> Example:
    turns = example.turns
    if turns[-1]["role"] == "assistant" and len(turns) > 1:
        return replace(example, messages=turns[:-1], spans={}, token_labels={})
    return replace(example, reply=None)


def _unseen(model: Model, examples: Sequence[Example], vectors: Vectors) -> list[Example]:
    origins = {origin for origin in map(origin_of, vectors.values()) if origin}
    is_seen = are_seen(Encoder(model).encode_all(examples), origins)
    return [example for example, seen in zip(examples, is_seen, strict=True) if not seen]


def _class_names(classes: Sequence[Label], head: Head | None) -> list[str]:
    """The favoured class first. A head with two favours its second by default."""
    given = [str(name) for name in classes]
    others = [str(name) for name in reversed(head.classes or ())] if head else []
    return list(dict.fromkeys([*given, *others]))
