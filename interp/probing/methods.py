"""Fitting each kind of probe on a task's folds, a few layers at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import Literal

import numpy as np
import torch

from interp.errors import InputError
from interp.layers import Layer
from interp.probing.splits import Split
from interp.probing.targets import Targets
from interp.probing.tasks import Rows, Task
from probes import Design, LinearHead, fit_heads
from probes.design import EXACT_WIDTH, Features, Source, batches_of, with_rows
from probes.directions import fit_component, fit_means
from probes.fitting import Penalties
from probes.networks import Sequences, attend, fit_attention, fit_mlp

Method = Literal["logistic", "means", "component", "mlp", "attention"]
MEMORY_BYTES = 2**30
"""A layer's rows are held in memory up to this size, and streamed beyond it."""
MAX_UNSTREAMED_BYTES = 4 * 2**30
"""The other methods hold a layer, about three times over."""
_TOGETHER_BYTES = 24 * 2**20
"""Layers are fitted together while their training rows and eigenvectors fit in this size."""


@dataclass(frozen=True)
class Fit:
    """A head of one fold."""

    head: LinearHead
    tune_loss: float
    outputs: Targets
    """On that fold's test rows."""


@dataclass(frozen=True)
class LayerFits:
    """Each list has a fit for each fold."""

    layer: Layer
    probe: list[Fit]
    controls: dict[str, list[Fit]]
    """The same features and penalty, fitted to meaningless targets."""


_FitTo = Callable[[Targets, Sequence[float] | Penalties], list[Fit]]
"""For one fold's features: from targets for all the task's rows, a fit for each layer."""


def held_out_outputs(fits: Sequence[Fit]) -> Targets:
    return torch.cat([fit.outputs for fit in fits])


@dataclass(frozen=True)
class Fitter:
    task: Task
    method: Method
    penalties: Sequence[float]
    controls: Mapping[str, Sequence[Targets]]
    """By name: for each fold, other targets for all the task's rows."""
    seed: int
    device: torch.device

    def layer_batches(self, layers: list[Layer]) -> list[list[Layer]]:
        """The layers that are fitted together."""
        batches = []
        for width, alike in groupby(layers, self.task.parts.train.width):
            n_floats = len(self.task.folds[0].train) * width + min(width, EXACT_WIDTH) ** 2
            # Each core takes whole layers.
            n_bytes = _TOGETHER_BYTES if self.device.type == "cpu" else MEMORY_BYTES
            n_fitting = n_bytes // (n_floats * torch.float32.itemsize)
            n_together = max(1, n_fitting - n_fitting % 2) if self.method == "logistic" else 1
            run = list(alike)
            batches += [run[start : start + n_together] for start in range(0, len(run), n_together)]
        return batches

    def fit(self, layers: list[Layer]) -> list[LayerFits]:
        fits = [LayerFits(layer, [], {name: [] for name in self.controls}) for layer in layers]
        for number, fit_to in enumerate(self._folds(layers)):
            probes = fit_to(self.task.y, self.penalties)
            for of_layer, probe in zip(fits, probes, strict=True):
                of_layer.probe.append(probe)
            chosen_penalties = torch.tensor([[probe.head.penalty] for probe in probes])
            for name, targets in self.controls.items():
                controls = fit_to(targets[number], chosen_penalties)
                for of_layer, control in zip(fits, controls, strict=True):
                    of_layer.controls[name].append(control)
        return fits

    def _folds(self, layers: list[Layer]) -> Iterator[_FitTo]:
        task = self.task
        row_bytes = task.parts.train.width(layers[0]) * torch.float32.itemsize
        if self.method == "attention":
            self._check_size(row_bytes * sum(sum(part.cache.n_rows) for part in task.parts))
            parts = [part.sequences(layers[0]) for part in task.parts]
            tokens = torch.cat([part.tokens for part in parts])
            sequences = Sequences(tokens, torch.cat([part.lengths for part in parts]))
            return (partial(self._attention, sequences, fold) for fold in task.folds)

        def read() -> Iterator[Features]:
            return chain.from_iterable(part.batches(layers) for part in task.parts)

        if self.method != "logistic":
            self._check_size(row_bytes * len(task.y))
            features = torch.cat(list(read()), dim=1)
            return (partial(self._on_rows, features, fold) for fold in task.folds)

        def on_device() -> Iterator[Features]:
            return (x.to(self.device) for x in read())

        is_streamed = row_bytes * len(task.y) > MEMORY_BYTES
        return linear_fits(task, on_device if is_streamed else torch.cat([*on_device()], dim=1))

    def _on_rows(self, features: Features, fold: Split[Rows], y: Targets, _: object) -> list[Fit]:
        x = fold.map(lambda rows: features[0, rows])
        arguments = (x.train, y[fold.train], x.tune, y[fold.tune], self.task.classes)
        if self.method == "mlp":
            head, loss = fit_mlp(*arguments, any_of=self.task.any_of, seed=self.seed)
        else:
            head, loss = (fit_means if self.method == "means" else fit_component)(*arguments)
        return [Fit(head, loss, head(x.test))]

    def _attention(
        self, sequences: Sequences, fold: Split[Rows], y: Targets, _: object
    ) -> list[Fit]:
        x = fold.map(lambda rows: sequences[torch.from_numpy(rows)])
        arguments = (x.train, y[fold.train], x.tune, y[fold.tune], self.task.classes)
        head, loss = fit_attention(*arguments, any_of=self.task.any_of, seed=self.seed)
        assert head.query is not None
        return [Fit(head, loss, head(attend(x.test, head.query)))]

    def _check_size(self, n_bytes: int) -> None:
        if n_bytes > MAX_UNSTREAMED_BYTES:
            raise InputError(
                f"A layer's rows take {n_bytes / 2**30:.0f} GB, but the method "
                f"{self.method!r} takes {MAX_UNSTREAMED_BYTES // 2**30} at most. Select fewer "
                "examples, or use 'logistic'."
            )


def linear_fits(task: Task, features: Source) -> Iterator[_FitTo]:
    """For each fold, logistic or ridge regression on features for all the task's rows."""
    design = None
    for fold in task.folds:
        x = fold.map(partial(_chosen, features))
        design = Design(x.train, like=design)  # which all targets share
        yield _linear_fit(task, fold, x, design)


def _linear_fit(task: Task, fold: Split[Rows], x: Split[Source], design: Design) -> _FitTo:
    def fit_to(y: Targets, penalties: Sequence[float] | Penalties) -> list[Fit]:
        tuned = fit_heads(
            design,
            y[fold.train],
            x.tune,
            y[fold.tune],
            classes=task.classes,
            penalties=penalties,
            any_of=task.any_of,
            roughly=y is not task.y,
        )
        outputs: list[list[Targets]] = [[] for _ in tuned]
        for batch in batches_of(x.test):
            for layer, (head, _) in enumerate(tuned):
                outputs[layer].append(head(batch[layer]))
        pairs = zip(tuned, outputs, strict=True)
        return [Fit(head, tune_loss, torch.cat(parts)) for (head, tune_loss), parts in pairs]

    return fit_to


def _chosen(features: Source, rows: Rows) -> Source:
    if isinstance(features, torch.Tensor):
        is_one_run = rows[-1] - rows[0] + 1 == len(rows)
        return features[:, rows[0] : rows[-1] + 1] if is_one_run else features[:, rows]

    def read() -> Iterator[Features]:
        for x, span in with_rows(features()):
            if span.start > rows[-1]:
                return
            chosen = rows[slice(*np.searchsorted(rows, [span.start, span.stop]))] - span.start
            if len(chosen):
                yield x if len(chosen) == x.shape[1] else x[:, chosen]

    return read
