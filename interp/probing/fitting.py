"""Linear probes at every layer, split by group, with their baselines."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import combinations
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

from interp.cache.reading import Cache, open_cache
from interp.display import as_text
from interp.errors import InputError, listed
from interp.layers import Layer, choose_layers, depth
from interp.probing import baselines as plain
from interp.probing import targets
from interp.probing.heads import Head, source_of
from interp.probing.targets import Labelled
from probes import Design, LinearHead, fit_heads
from probes.design import Source, batches_of
from probes.tuning import PENALTIES

MEMORY_BYTES = 2**30
"""A layer's training rows are held in memory up to this size, and streamed beyond it."""
_TOGETHER_BYTES = 24 * 2**20
_SPLITS = {"training": "train", "val": "tune", "valid": "tune", "validation": "tune", "dev": "tune"}


@dataclass(frozen=True)
class Probes:
    curve: pd.DataFrame
    """A line for each layer: the test score with its interval, and the baselines."""
    heads: dict[Layer, Head]
    best: Head
    """The head with the least loss on the tuning groups. Test rows have no say."""
    split: tuple[Cache, Cache, Cache] = field(repr=False)

    def __repr__(self) -> str:
        return f"{as_text(self.curve)}\nChosen on tuning groups: {self.best}"


def fit_probes(
    cache: Cache | str | os.PathLike[str],
    target: str,
    *,
    split: Sequence[Cache] | None = None,
    layers: Any = None,
    pool: str | None = None,
    task: str = "auto",
    any_of: bool = False,
    penalties: Sequence[float] = PENALTIES,
    baselines: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> Probes:
    """Fit a head for the label `target` at every layer. Rows without that label are left out.

    `split` is (train, tune, test). By default it follows a label named "split", or else gives
    them 60%, 20% and 20% of the groups. A label of examples applies to each stored row, unless
    `pool` is "mean" or "concat". A list as a label names equally good answers: the target is
    uniform over them, or with `any_of` their total probability. The task is a regression for
    floats, and for integers of over 20 values.
    """
    cache = open_cache(cache)
    chosen, whole = choose_layers(layers, cache.layers), targets.labelled(cache, target, pool)
    caches = _checked(split or default_split(whole.cache.select(whole.table["id"].unique()), seed))
    parts = [targets.labelled(part, whole.target, pool) for part in caches]
    classes = targets.find_classes(parts[0], task)
    fit = _Fit(parts, [targets.encode(part.values, classes) for part in parts], classes, any_of)
    if classes and not fit.y[1].any():
        raise InputError(f"No tuning row has a class of {target!r} that training saw. Add groups.")
    if classes and len({str(value) for value in parts[2].values}) == 1:
        warnings.warn(f"All test rows have the same {target}, so scores say little.", stacklevel=2)
    decoys = _decoys(fit, seed) if baselines else {}
    layer_bytes = 4 * len(fit.y[0]) * parts[0].width
    step = max(1, _TOGETHER_BYTES // (layer_bytes + 4 * min(parts[0].width, 1024) ** 2))
    lines, heads = [], {}
    starts = range(0, len(chosen), step)
    for start in tqdm(starts, "Probing", disable=not progress or len(starts) == 1, delay=1):
        own = chosen[start : start + step]
        sources: list[Source] = [partial(part.batches, own) for part in parts]
        if 4 * sum(map(len, fit.y)) * parts[0].width <= MEMORY_BYTES:
            sources = [torch.cat([*batches_of(source)], dim=1) for source in sources]
        design = Design(sources[0])
        fitted = fit.run(design, sources, fit.y, penalties)
        same = torch.tensor([[head.penalty] for head, _, _ in fitted])
        others = {name: fit.run(design, sources, y, same) for name, y in decoys.items()}
        for index, (layer, (head, loss, found)) in enumerate(zip(own, fitted, strict=True)):
            heads[layer] = Head(**vars(replace(head, source=source_of(parts[0], layer))))
            line: dict[str, Any] = {
                "layer": depth(layer, cache.info["n_layers"]),
                "normed": layer == "final",
            }
            line |= dict(zip(("score", "low", "high"), found, strict=True))
            line |= {name: runs[index][2][0] for name, runs in others.items()}
            lines.append(line | {"tune_loss": loss, "penalty": head.penalty})
    curve = pd.DataFrame(lines).assign(**_flat_baselines(fit, penalties) if baselines else {})
    if "control" in curve:
        curve["selectivity"] = curve["score"] - curve["control"]
    curve = curve.assign(target=whole.target, metric="accuracy" if classes else "R²")
    return Probes(curve, heads, heads[chosen[curve["tune_loss"].argmin()]], caches)


@dataclass(frozen=True)
class _Fit:
    parts: list[Labelled]
    y: list[Tensor]
    classes: list[Any] | None
    any_of: bool

    def run(
        self, design: Design, x: Sequence[Source], y: Sequence[Tensor], penalties: Any
    ) -> list[tuple[LinearHead, float, tuple[float, float, float]]]:
        """For each layer: the head, its tuning loss, and its test score."""
        options = {"classes": self.classes, "penalties": penalties, "any_of": self.any_of}
        fitted = fit_heads(design, y[0], x[1], y[1], **options)
        outputs = [[head(own[n]) for n, (head, _) in enumerate(fitted)] for own in batches_of(x[2])]
        joined = map(torch.cat, zip(*outputs, strict=True))
        return [(*found, self.score(own, y[2])) for found, own in zip(fitted, joined, strict=True)]

    def score(self, outputs: Tensor, y: Tensor) -> tuple[float, float, float]:
        groups = self.parts[2].table["group"].to_numpy()
        return targets.score(outputs, y, groups, classify=self.classes is not None)


def _decoys(fit: _Fit, seed: int) -> dict[str, list[Tensor]]:
    """Targets that the same features, at the same penalty, are also fitted to."""
    order = torch.randperm(len(fit.y[0]), generator=torch.Generator().manual_seed(seed))
    control = plain.control_targets(fit.parts, fit.y[0], seed)
    return {"shuffled": [fit.y[0][order], *fit.y[1:]]} | ({"control": control} if control else {})


def _flat_baselines(fit: _Fit, penalties: Sequence[float]) -> dict[str, float]:
    constant = (fit.y[0] > 0 if fit.classes else fit.y[0]).float().mean(0)
    found = {"majority": fit.score(constant.expand(len(fit.y[2]), -1), fit.y[2])[0]}
    for name, make in (("position", plain.position_features), ("pixels", plain.pixel_features)):
        if features := make(fit.parts):
            x = [own[None] for own in features]
            found[name] = fit.run(Design(x[0]), x, fit.y, penalties)[0][2][0]
    return found


def split_name(labels: dict[str, Any]) -> str | None:
    name = labels.get("split")
    return None if name is None else _SPLITS.get(str(name).lower(), str(name).lower())


def default_split(cache: Cache, seed: int) -> list[Cache]:
    """(train, tune, test). Without rows labelled for tuning, a quarter of training serves."""
    names = {split_name(record.labels) for record in cache.examples}
    if names == {None}:
        return cache.split(0.6, 0.2, 0.2, seed=seed)
    if not {"train", "test"} <= names <= {"train", "tune", "calibration", "test"}:
        raise InputError(
            f"The label 'split' has {listed(names)}. It needs train and test, and may have tune "
            "and calibration. Rename the label if it means something else."
        )
    train, tune, test = (
        cache.select([r.id for r in cache.examples if split_name(r.labels) == name])
        for name in ("train", "tune", "test")
    )
    return [train, tune, test] if len(tune) else [*train.split(0.75, 0.25, seed=seed), test]


def _checked(split: Sequence[Cache]) -> tuple[Cache, Cache, Cache]:
    if len(split) != 3 or not all(map(len, split)):
        raise InputError("A split is three caches with examples in them: train, tune and test.")
    for a, b in combinations(split, 2):
        if a.settings["weights"] != b.settings["weights"]:
            raise InputError("The parts of the split come from different models.")
        check_apart(a, b)
    return split[0], split[1], split[2]


def check_apart(a: Cache, b: Cache) -> None:
    if shared := {r.group for r in a.examples} & {r.group for r in b.examples}:
        first = next(record for record in b.examples if record.group in shared)
        raise InputError(
            f"The group of example {first.id!r} is in two parts of the split, which would leak. "
            "Keep each group, and each repeated input, in one part."
        )
