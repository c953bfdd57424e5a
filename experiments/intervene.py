"""python -m experiments.intervene"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tyro.conf import Positional

import interp
from experiments._input_options import InputOptions
from experiments._options import AnswerOptions, ModelOptions
from interp.cli import run_command, selection, words
from interp.defaults import IMAGE_MODEL, TEXT_MODEL
from interp.errors import InputError, listed
from interp.layers import Layer, Layers, choose_layers

if TYPE_CHECKING:
    from interp import Example, Model, Result

_N_MAZES = 8
_N_REFERENCES = 64


@dataclass(frozen=True, kw_only=True)
class Options(InputOptions, AnswerOptions, ModelOptions):
    """Edit a model's activations and measure what changes, beside a control."""

    method: Positional[
        Literal["patch", "ablate", "knockout", "paths", "logits", "erase", "steer", "lens"]
    ] = "patch"
    """patch, ablate and knockout (of attention) sweep over layers and places. paths patches heads
    through --receivers. logits splits the logit difference by head. erase removes --target with
    LEACE. steer adds a direction, and scores held-out examples. lens decodes each layer. With
    --inputs mazes, all but erase and steer use a pair of mazes that differ in one cell."""
    example: str | None = None
    """The id to patch from, ablate or decode. By default the first."""
    into: str | None = None
    """patch, paths: the id of its counterfactual. By default the second."""
    all: bool = False
    """Sweep over all the examples. In patch and paths, each is followed by its counterfactual."""
    over: list[str] | None = None
    """Sweeps, lens: regions, tokens or spans; or all, last, image, span names, region numbers, a
    label of regions or its values."""
    site: str = "residual"
    """patch, ablate: such as heads, attention, mlp, neurons or vision. knockout: heads."""
    metric: Literal["logit_difference", "logprob", "kl"] = "logit_difference"
    """Sweeps: of the two answers, of the first answer, or of the next token."""
    attribution: bool = False
    """patch, ablate: estimate the effects from gradients, and measure only a few exactly."""
    fill: Literal["mean", "zero"] = "mean"
    """ablate: the mean of the other examples, or zeros."""
    query: str | None = None
    """knockout: the tokens that are cut off from each place. By default all the text after it."""
    window: int | Literal["rest"] = 1
    """knockout: in how many layers from each."""
    receivers: tuple[str, ...] = ()
    """paths: heads, as 9.6 9.9. By default the path leads to the logits."""
    via: Literal["queries", "keys", "values"] = "queries"
    """paths: which input of the receivers."""
    words: list[str] | None = None
    """lens: words to follow, in place of the likeliest tokens."""
    layers: list[str] | None = None
    """Such as 0 8 16. By default all, but five for one example's stream, and one to edit."""
    tokens: str | None = None
    """erase, steer, lens: the tokens that are read, as image, last, all or a span's name."""
    target: str | None = None
    """erase, steer: the label."""
    classes: tuple[str, ...] = ()
    """steer: the class to steer toward, then the one to steer away from."""
    vector: Literal["means", "pairs", "component", "probe"] = "means"
    """steer: the difference of class means; the mean or first component of the differences within
    groups; or a probe's direction."""
    head: Path | None = None
    """steer: a saved head, whose unit direction is used instead."""
    test_inputs: list[str] | None = None
    """steer: the examples to score. By default half of the groups of --inputs are held out."""
    scale: float | None = None
    """steer: how many times the direction is added for the replies: 1, or 0.1 if relative."""
    scales: list[float] | None = None
    """steer: the same for the scores. By default -2, -1, 1 and 2 times --scale."""
    relative: bool = False
    """steer: scales are shares of the steered tokens' median norm, such as 0.1."""
    steer_tokens: str = "all"
    """steer: the tokens that are steered, such as response."""
    n_random: int = 8
    """steer: how many random directions are the control. Each costs as much as the vector."""
    n_shown: int = 8
    """erase, steer: how many examples' replies to compare."""
    max_new_tokens: int = 32
    """erase, steer: the limit for one reply."""
    out: Path | None = None
    """By default runs/intervene-METHOD. A result with other options moves to earlier/ in it."""


def run(options: Options) -> None:
    if options.is_mazes and options.method not in ("erase", "steer"):
        mazes = options.mazes(_N_MAZES if options.all or options.method == "ablate" else 1)
        pairs = [interp.mazes.pair(maze, cell_size=options.cell_size) for maze in mazes]
        examples = [example for wall, floor, _ in pairs for example in (wall, floor)]
        if options.method not in ("patch", "paths"):  # the answers are those of the wall
            examples = examples if options.example else examples[::2]
        options = replace(options, answers=options.answers or list(pairs[0][2]))
    else:
        options = replace(options, label_columns=options.label_columns + options.answer_columns())
        examples = list(options.examples())
    default = IMAGE_MODEL if any(example.images for example in examples) else TEXT_MODEL
    model = options.open_model(default, for_mazes=options.is_mazes)
    result = _METHODS[options.method](options, model, examples)
    out = result.save(options.out or f"runs/intervene-{options.method}", inputs=options.files())
    print(f"{result}\n\nThe results are in {out}")


def _patch(options: Options, model: Model, examples: Sequence[Example]) -> Result:
    return interp.patching_sweep(
        model,
        *_pairs(options, examples),
        _answers(options),
        site=options.site,
        over=_places(options),
        layers=_swept_layers(options, model),
        metric=options.metric,
        method="attribution" if options.attribution else "exact",
        seed=options.seed,
    )


def _ablate(options: Options, model: Model, examples: Sequence[Example]) -> Result:
    chosen = _chosen(options, examples)
    others = [example for example in examples if example is not chosen[0]][:_N_REFERENCES]
    return interp.ablation_sweep(
        model,
        chosen,
        _answers(options),
        site=options.site,
        over=_places(options),
        layers=_swept_layers(options, model),
        fill=options.fill,
        reference=others if others and not options.all and options.fill == "mean" else None,
        metric=options.metric,
        method="attribution" if options.attribution else "exact",
        seed=options.seed,
    )


def _knockout(options: Options, model: Model, examples: Sequence[Example]) -> Result:
    return interp.knockout_sweep(
        model,
        _chosen(options, examples),
        _answers(options),
        over=_places(options),
        query=selection(options.query),
        layers=words(options.layers),
        window=options.window,
        by_head=options.site == "heads",
        metric=options.metric,
        seed=options.seed,
    )


def _paths(options: Options, model: Model, examples: Sequence[Example]) -> Result:
    names = [name.partition(".") for name in words(list(options.receivers)) or ()]
    if not all(layer.isdecimal() and head.isdecimal() for layer, _, head in names):
        raise InputError("--receivers takes heads as LAYER.HEAD, such as 9.6.")
    return interp.path_patching_sweep(
        model,
        *_pairs(options, examples),
        _answers(options),
        receivers=[(int(layer), int(head)) for layer, _, head in names],
        via=options.via,
        over=_places(options),
        layers=words(options.layers),
        metric=options.metric,
    )


def _logits(options: Options, model: Model, examples: Sequence[Example]) -> Result:
    return interp.logit_attribution(model, _chosen(options, examples), _answers(options))


def _lens(options: Options, model: Model, examples: Sequence[Example]) -> Result:
    layers: Layers = words(options.layers) or [*_five_layers(model), "final"]
    return interp.lens_analysis(
        model,
        _example(examples, options.example, default=0),
        tokens=selection(options.tokens) or "last",
        regions=options.over == ["regions"] or _places(options) or False,
        words=options.words,
        layers=layers,
    )


def _erase(options: Options, model: Model, examples: Sequence[Example]) -> Result:
    if not options.target:
        raise InputError("erase needs --target, a label.")
    return interp.compare_erasure(
        model,
        examples,
        options.target,
        layer=_one_layer(options, model),
        tokens=selection(options.tokens),
        answers=options.given_answers(),
        n_replies=options.n_shown,
        max_new_tokens=options.max_new_tokens,
        seed=options.seed,
    )


def _steer(options: Options, model: Model, examples: Sequence[Example]) -> Result:
    if not options.head and not (options.target and len(options.classes) == 2):
        raise InputError("steer needs --target with --classes TOWARD AWAY, or else --head.")
    test = None
    if options.test_inputs:
        test = list(replace(options, inputs=options.test_inputs).examples())
    return interp.steering_study(
        model,
        examples,
        options.target,
        options.classes,
        head=interp.Head.load(options.head) if options.head else None,
        method=options.vector,
        layers=words(options.layers),
        tokens=selection(options.tokens),
        test=test,
        answers=options.given_answers(),
        scale=options.scale,
        scales=options.scales,
        relative=options.relative,
        steer_tokens=selection(options.steer_tokens) or "all",
        n_random=options.n_random,
        n_replies=options.n_shown,
        max_new_tokens=options.max_new_tokens,
        seed=options.seed,
    )


def _example(examples: Sequence[Example], id: str | None, *, default: int) -> Example:
    """The one with this id, or else the one with the index `default`."""
    ids = [example.id for example in examples]
    if id is None and default < len(ids):
        return examples[default]
    if id not in ids:
        raise InputError(f"There is no example {id or default + 1!r} among {listed(ids)}.")
    return examples[ids.index(id)]


def _chosen(options: Options, examples: Sequence[Example]) -> Sequence[Example]:
    return examples if options.all else [_example(examples, options.example, default=0)]


def _pairs(
    options: Options, examples: Sequence[Example]
) -> tuple[Sequence[Example], Sequence[Example]]:
    if not options.all:
        return _chosen(options, examples), [_example(examples, options.into, default=1)]
    if len(examples) % 2:
        raise InputError(
            f"Each source is followed by its counterfactual, but there are {len(examples)} "
            "examples."
        )
    return examples[::2], examples[1::2]


def _answers(options: Options) -> str | list[str] | None:
    if not options.given_answers() and options.metric != "kl":
        raise InputError(f"{options.method} needs --answers, two words whose logits are compared.")
    return options.given_answers()


def _places(options: Options) -> str | list[str | int] | None:
    places = [int(word) if word.isdecimal() else word for word in words(options.over) or ()]
    return places[0] if len(places) == 1 and isinstance(places[0], str) else places or None


def _swept_layers(options: Options, model: Model) -> Layers:
    is_a_first_look = options.site == "residual" and not options.all
    return words(options.layers) or (_five_layers(model) if is_a_first_look else None)


def _five_layers(model: Model) -> list[Layer]:
    from interp.figures.maps import five_layers

    return five_layers(range(model.n_layers))


def _one_layer(options: Options, model: Model) -> Layer:
    wanted = words(options.layers) or model.n_layers // 2
    layer, *more = choose_layers(wanted, model.architecture.layers())
    if more:
        raise InputError(f"{options.method} takes one layer.")
    return layer


_METHODS = {
    "patch": _patch,
    "ablate": _ablate,
    "knockout": _knockout,
    "paths": _paths,
    "logits": _logits,
    "erase": _erase,
    "steer": _steer,
    "lens": _lens,
}


def main(argv: Sequence[str] | None = None) -> None:
    run_command("experiments.intervene", Options, run, argv)


if __name__ == "__main__":
    main()
