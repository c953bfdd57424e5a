"""python -m experiments.intervene"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

import interp
from experiments._options import InputOptions, ModelOptions
from interp.cli import run_command, words
from interp.defaults import IMAGE_MODEL, TEXT_MODEL
from interp.errors import InputError, listed

Found = tuple[dict[str, Any], dict[str, Any], list[str]]
"""Tables, figures and notes."""


@dataclass(frozen=True, kw_only=True)
class Options(InputOptions, ModelOptions):
    """Edit a model's activations and measure what changes, beside a control."""

    method: Positional[Literal["patch", "ablate", "erase", "steer", "lens"]] = "patch"
    """patch and ablate sweep over layers and places. erase removes --target with LEACE. steer adds
    a direction at every step. lens decodes each layer. With --inputs mazes, patch, ablate and lens
    use a pair of mazes that differ in one cell."""
    example: str | None = None
    """The id to patch from, ablate or decode. By default the first."""
    into: str | None = None
    """patch: the id of its counterfactual. By default the second."""
    answers: tuple[str, str] | None = None
    """The example's right answer, then the counterfactual's or a wrong one."""
    over: list[str] | None = None
    """patch, ablate, lens: regions, tokens or spans; or span names and region numbers."""
    layers: list[str] | None = None
    """Such as 0 8 16. By default five from first to last; for erase and steer one, the middle."""
    tokens: str | None = None
    """erase, steer, lens: image, last, all or a span's name."""
    target: str | None = None
    """erase, steer: the label."""
    classes: tuple[str, ...] = ()
    """steer: the class to steer toward, then the one to steer away from."""
    head: Path | None = None
    """steer: a saved head, whose unit direction replaces the difference of class means."""
    scale: float = 1.0
    """steer: how many times the direction is added."""
    n_shown: int = 8
    """erase, steer: how many examples' replies to compare."""
    max_new_tokens: int = 32
    """erase, steer: the limit for one reply."""
    out: Path | None = None
    """By default runs/intervene-METHOD."""


def run(options: Options) -> None:
    from interp import display
    from interp.results import files as results

    answers: Sequence[str] | None = options.answers
    if options.inputs == "mazes" and options.method in ("patch", "ablate", "lens"):
        maze = interp.mazes.graded(1, size=options.maze_size, seed=options.seed)[0]
        wall, floor, own = interp.mazes.pair(maze)
        examples, answers = [wall, floor], answers or own
    else:
        examples = list(options.examples())
    default = IMAGE_MODEL if any(example.images for example in examples) else TEXT_MODEL
    model = options.open_model(default, for_mazes=options.inputs == "mazes")
    method = {"patch": _sweep, "ablate": _sweep, "lens": _lens}.get(options.method, _compare)
    tables, drawn, notes = method(options, model, examples, answers)
    out = options.out or Path(f"runs/intervene-{options.method}")
    shown = [name for name in tables if name != options.method]
    results.publish(
        out, f"{options.method.capitalize()}: {model.name}", tables, drawn, shown=shown, notes=notes
    )
    print(
        *notes,
        *(display.as_text(tables[name]) for name in shown),
        f"The results are in {out}",
        sep="\n\n",
    )


def _pick(examples: Sequence[Any], id: str | None, default: int) -> Any:
    found = [e for n, e in enumerate(examples) if (n == default if id is None else e.id == id)]
    if not found:
        raise InputError(
            f"There is no example {id or default + 1!r} among {listed(e.id for e in examples)}."
        )
    return found[0]


def _layers(options: Options, model: Any) -> Any:
    return words(options.layers) or interp.figures.five_layers(range(model.n_layers))


def _sweep(options: Options, model: Any, examples: Sequence[Any], answers: Any) -> Found:
    if not answers:
        raise InputError(f"{options.method} needs --answers, two words whose logits are compared.")
    over: Any = [int(word) if word.isdecimal() else word for word in words(options.over) or ()]
    over = over[0] if len(over) == 1 and isinstance(over[0], str) else over
    edited = first = _pick(examples, options.example, 0)
    settings = {"over": over, "layers": _layers(options, model)}
    if options.method == "patch":
        edited = _pick(examples, options.into, 1)
        sweep = interp.patching_sweep(model, first, edited, answers, **settings)
    else:
        sweep = interp.ablation_sweep(model, first, answers, seed=options.seed, **settings)
    columns = sweep.table.filter(["effect", "random_effect"])
    drawn = {
        name: interp.figures.effects(sweep.table, edited, name, title=sweep.note)
        for name in columns
    }
    return {options.method: sweep.table, "largest": sweep.largest}, drawn, [sweep.note]


def _lens(options: Options, model: Any, examples: Sequence[Any], _: Any) -> Found:
    example, by_region = _pick(examples, options.example, 0), options.over == ["regions"]
    layers = words(options.layers) or [*_layers(options, model), "final"]
    table = interp.logit_lens(
        model, example, tokens=options.tokens or "last", regions=by_region, layers=layers
    )
    best = table[table["rank"] == 1].assign(token=table["token"].map(repr))
    wide = best.pivot_table("token", table.columns[1], "layer", aggfunc="first", sort=False)
    return (
        {"lens": table, "likeliest": wide.reset_index()},
        {},
        [f"The likeliest token by layer in {example.id}."],
    )


def _compare(options: Options, model: Any, examples: Sequence[Any], answers: Any) -> Found:
    from interp.interventions import comparisons
    from interp.layers import choose_layers, site_layers

    layer, *more = choose_layers(
        words(options.layers) or model.n_layers // 2, site_layers("residual", model.n_layers)
    )
    if more or not (options.target or (options.head and options.method == "steer")):
        raise InputError(f"{options.method} needs --target, a label, and takes one layer.")
    tables = {}
    if options.method == "erase":
        settings: dict[str, Any] = {"layer": layer, "tokens": options.tokens, "seed": options.seed}
        edit, tables["probes"] = comparisons.compare_erasure(
            model, examples, str(options.target), **settings
        )
    else:
        layer, direction = _direction(options, model, examples, layer)
        edit = interp.edits.add(options.scale * direction, layer=layer)
    tables["replies"] = comparisons.compare_answers(
        model,
        examples[: options.n_shown],
        edit,
        answers=answers,
        max_new_tokens=options.max_new_tokens,
        seed=options.seed,
    )
    return (
        tables,
        {},
        [f"The edit is at layer {layer}. random moves each token as far, in a random direction."],
    )


def _direction(
    options: Options, model: Any, examples: Sequence[Any], layer: Any
) -> tuple[Any, Any]:
    if options.head:
        head = interp.Head.load(options.head)
        if head.source["weights"] != model.weights_id() or head.source["site"] != "residual":
            raise InputError(f"That head was not fitted on the residual stream of {model.name}.")
        named = [name for name in head.classes or () if options.classes[:1] == (str(name),)]
        direction = head.direction(*(named or options.classes[:1]))
        return head.layer, direction / direction.norm()
    if len(options.classes) != 2:
        raise InputError("steer needs --classes TOWARD AWAY, or --head.")
    cache = interp.capture(model, examples, tokens=options.tokens, layers=[layer])
    return layer, interp.mean_difference(cache, str(options.target), *options.classes, layer=layer)


def main(argv: Sequence[str] | None = None) -> None:
    run_command("experiments.intervene", Options, run, argv)


if __name__ == "__main__":
    main()
