"""Running a sweep: every case, at every layer, place and head, a window of cases at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, islice
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from tqdm.auto import tqdm

from interp.errors import InputError
from interp.interventions.cases import Case, Metric
from interp.interventions.places import Place
from interp.interventions.unedited import Unedited, Variant, case_windows
from interp.layers import Tap
from interp.tracing.run import Runner

Effects = Float[np.ndarray, "case tap place unit"]
"""NaN where a case lacks the place, or a layer the unit."""
Cells = Bool[np.ndarray, "tap place unit"]
Unit = int | None
"""A head or a neuron, or None for whole rows."""
MAX_EFFECTS = 2**27
MAX_RUNS = 10**7
_VARIANTS_AT_ONCE = 4096


class Spot(NamedTuple):
    """One place of one case at one layer."""

    case: Case
    tap: Tap
    place: Place


Intervention = Callable[[Unedited, Spot, Sequence[Unit]], Sequence[Variant | None]]
"""For each unit its variant, or None if that would change nothing."""
Measurement = Callable[[Unedited, Sequence[Variant], int], Float[np.ndarray, " variant"]]
"""The effects of variants whose edits begin at one block."""


@dataclass(frozen=True)
class Sweeper:
    runner: Runner
    cases: Sequence[Case]
    metric: Metric
    units: Mapping[Tap, Sequence[Unit]]
    """For each of the taps that are swept."""
    progress: bool
    more_taps: Sequence[Tap] = ()
    """Whose unedited rows are needed too."""
    unedited_values: dict[Case, float] = field(default_factory=dict)
    """The metric, of the sources too. It is filled in as the cases run."""
    _edit_numbers: Iterator[int] = field(default_factory=count)
    _only_window: list[Unedited] = field(default_factory=list)

    @cached_property
    def taps(self) -> list[Tap]:
        return list(self.units)

    @cached_property
    def places(self) -> list[Place]:
        places = list(dict.fromkeys(place for case in self.cases for place in case.places))
        if all(place.kind == "token" for place in places):
            places.sort(key=lambda place: place.name)
        return places

    @cached_property
    def cells(self) -> Cells:
        """Those that exist."""
        n_units = np.array([len(units) for units in self.units.values()])
        exists = np.arange(n_units.max()) < n_units[:, None]
        return np.repeat(exists[:, None], len(self.places), axis=1)

    def empty_effects(self) -> Effects:
        if len(self.cases) * self.cells.size > MAX_EFFECTS:
            raise InputError(
                f"{len(self.cases):,} examples at {self.cells.size:,} places are over the limit of "
                f"{MAX_EFFECTS:,} effects. Choose fewer examples, layers or places."
            )
        return np.full((len(self.cases), *self.cells.shape), np.nan, np.float32)

    def windows(self) -> Iterator[tuple[int, Unedited]]:
        """Each with the number of its first case. If there is only one, it runs only once."""
        if self._only_window:
            yield 0, self._only_window[0]
            return
        taps = [*self.taps, *self.more_taps]
        first = 0
        for cases in case_windows(self.runner, self.cases, taps):
            unedited = Unedited(self.runner, cases, self.metric, taps, self._edit_numbers)
            self.unedited_values.update(unedited.values)
            if len(cases) == len(self.cases):
                self._only_window.append(unedited)
            yield first, unedited
            first += len(cases)

    def measure(
        self,
        intervene: Intervention,
        cells: Cells | None = None,
        measurement: Measurement = Unedited.effects,
    ) -> Effects:
        """The exact effects in these cells, by default all."""
        cells = self.cells if cells is None else cells
        effects = self.empty_effects()
        if len(self.cases) * cells.sum() > MAX_RUNS:
            raise InputError(
                f"This sweep would take {len(self.cases) * cells.sum():,} runs, over the limit of "
                f"{MAX_RUNS:,}. Choose fewer places, or use method='attribution'."
            )
        n_steps = len(self.cases) * len(self.taps)
        with tqdm(desc="Sweeping", total=n_steps, disable=not self.progress, delay=1) as bar:
            for first, unedited in self.windows():
                for index, tap in enumerate(self.taps):
                    of_layer = effects[first:, index]
                    variants = self._variants(unedited, tap, cells[index], intervene, of_layer)
                    while batch := dict(islice(variants, _VARIANTS_AT_ONCE)):
                        values = measurement(unedited, list(batch.values()), unedited.start_of(tap))
                        of_layer[tuple(np.transpose(list(batch)))] = values
                    bar.update(len(unedited.cases))
        return effects

    def _variants(
        self,
        unedited: Unedited,
        tap: Tap,
        cells: Bool[np.ndarray, "place unit"],
        intervene: Intervention,
        effects: Float[np.ndarray, "case place unit"],
    ) -> Iterator[tuple[tuple[int, int, int], Variant]]:
        """Each with its index in `effects`, where those that need no run get 0."""
        for number, case in enumerate(unedited.cases):
            for index, place in enumerate(self.places):
                columns = np.flatnonzero(cells[index]).tolist()
                if place in case.places and columns:
                    effects[number, index, columns] = 0
                    units = [self.units[tap][column] for column in columns]
                    variants = intervene(unedited, Spot(case, tap, place), units)
                    for column, variant in zip(columns, variants, strict=True):
                        if variant:
                            yield (number, index, column), variant
