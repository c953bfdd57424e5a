"""Mean cosines over kinds of pairs, in time linear in the number of examples.

Within an example pairs come from its own Gram matrix. Across examples the sum of u . v over all
pairs is the dot product of the sums, so no such pair is ever formed.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import combinations, pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from interp.similarity.matching import Matched, Sums
from probes.intervals import ratio

Estimates = dict[tuple[str, str], np.ndarray]
"""By the kind of measure and its name."""
DISTANCES = ("distance-1", "distance-2-3", "distance-4-6", "distance-7+")
N_NAMED = 8
"""With more classes than this, they are reported together and not pair by pair."""
_N_BINS = len(DISTANCES) + 1


class Pairs:
    """The pairs among one set of rows, ready to be measured at any layer.

    `table` has a line for each row, with example, group, class (-1 for none) and, for rows that
    are parts of images, image and box. `classes` names the classes, and is empty without a label.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        classes: Sequence[Any],
        contrasts: Mapping[str, Callable[[int], np.ndarray | None]],
    ) -> None:
        self._unit = torch.empty(0)  # reused, since fresh memory costs as much as the sums do
        self._classes, self._spatial = list(classes), "x0" in table
        example, group, kind = (table[name].to_numpy() for name in ("example", "group", "class"))
        self._n_groups, n_classes = group.max() + 1, max(len(classes), 1)
        self._cells = Sums(np.where(kind >= 0, example * n_classes + kind, -1))
        cell = self._cells.keys.searchsorted(example * n_classes + kind)
        sizes = np.bincount(cell[kind >= 0])
        self._kind, self._group, self._sizes = (
            kind[self._cells.first],
            group[self._cells.first],
            sizes,
        )
        repeated = np.unique(self._kind[sizes > 1])
        self._named = len(classes) <= N_NAMED
        self._repeated = repeated.tolist()
        self._single = sorted({*self._kind.tolist()} - {*self._repeated})
        self._same_class = self._matched(self._kind)
        self._any_class = self._matched(0 * self._kind)
        self._sets = {
            among: self._matched(np.where(np.isin(self._kind, among), 0, -1))
            for among in [*combinations(self._single, 1), *combinations(self._single, 2)]
            if self._named and classes
        }
        if not self._spatial:
            return
        self._ordinary = np.where(np.isin(kind, repeated), kind, -1)
        self._boxes, self._image = (
            table[["x0", "y0", "x1", "y1"]].to_numpy(),
            table["image"].to_numpy(),
        )
        starts = np.flatnonzero(np.diff(example, prepend=-1))
        self._spans = list(pairwise([*starts, len(table)]))
        self._example_group = group[starts]
        self._contrasts = {name: [*map(make, example[starts])] for name, make in contrasts.items()}
        self._codes = lru_cache(2**27 // np.diff(self._spans).max().item() ** 2)(self._pair_codes)
        cell = np.where(kind >= 0, cell, 0)
        anchored = (self._ordinary >= 0) & (sizes[cell] > 1)
        place = np.where(anchored, table["place"].to_numpy() * n_classes + kind, -1)
        self._same_place = Matched(place, group, self._n_groups, np.ones(len(table)))
        self._cell = torch.from_numpy(cell)
        self._n_others = torch.from_numpy(sizes[cell] - 1).clamp(min=1)[:, None]

    def _matched(self, key: np.ndarray) -> Matched:
        return Matched(key, self._group, self._n_groups, self._sizes)

    def measure(self, x: Tensor) -> Estimates:
        """Every measure for one layer's rows [row, d]."""
        unit = F.normalize(x, dim=1, out=self._unit.resize_as_(x))
        cells = self._cells(unit)
        found = self._within(unit) if self._spatial else {}
        if len(self._classes) > 1:
            found |= self._across(cells.double())
        if self._spatial:
            pairs = self._same_place

            def others(rows: Tensor, own: Tensor) -> Tensor:
                """The mean of the other regions of its class in the same image."""
                return cells[self._cell[rows]].sub_(own).div_(self._n_others[rows])

            same, other = (ratio(sums, pairs.counts, n_ends=2) for sums in pairs.sums(unit, others))
            found |= {
                ("coordinate", "same-coordinate"): same,
                ("coordinate", "other-coordinate"): other,
            }
            found["gap", "coordinate-gap"] = same - other
        return {name: value for name, value in found.items() if not np.isnan(value[0])}

    def _across(self, cells: Tensor) -> Estimates:
        found: Estimates = {}
        sums = {among: pairs.sums(cells)[0] for among, pairs in self._sets.items()}
        for among, pairs in self._sets.items():
            name = "across", f"{self._classes[among[0]]}-{self._classes[among[-1]]}"
            if len(among) == 1:
                found[name] = ratio(sums[among], pairs.counts, n_ends=2)
            elif self._spatial:
                found[name] = self._every_with_every(cells, *among)
            else:
                a, b = among[:1], among[1:]
                counts = pairs.counts - self._sets[a].counts - self._sets[b].counts
                found[name] = ratio(sums[among] - sums[a] - sums[b], counts, n_ends=2)
        same, every = self._same_class, self._any_class
        within = ratio(same_sums := same.sums(cells)[0], same.counts, n_ends=2)
        between = ratio(every.sums(cells)[0] - same_sums, every.counts - same.counts, n_ends=2)
        found |= {("classes", "within-class"): within, ("classes", "between-class"): between}
        return found | {("gap", "class-gap"): within - between}

    def _every_with_every(self, cells: Tensor, *kinds: int) -> np.ndarray:
        """Two classes that occur once in an image, the pairs inside an image included."""
        means = []
        for kind in kinds:
            own = torch.from_numpy(self._kind == kind)
            rows = F.pad(cells[own], (0, 1), value=1)
            sums = rows.new_zeros(self._n_groups + 1, rows.shape[1])
            left = rows.sum(0) - sums.index_add(0, torch.from_numpy(self._group)[own] + 1, rows)
            means.append(left[:, :-1] / left[:, -1:])
        return (means[0] * means[1]).sum(1).numpy()

    def _pair_codes(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Each pair's classes and distance bin in one example as one number, and the counts."""
        kind, boxes, image = (x[start:stop] for x in (self._ordinary, self._boxes, self._image))
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2 / np.median(boxes[:, 2:] - boxes[:, :2], axis=0)
        steps = sum(np.abs(axis[:, None] - axis) for axis in centres.T)
        bins = np.where(image[:, None] == image, np.digitize(steps, [1.5, 3.5, 6.5]), _N_BINS - 1)
        low, high = np.minimum.outer(kind, kind), np.maximum.outer(kind, kind)
        pair = low * N_NAMED + high if self._named else (low != high)
        counted = (low >= 0) & ~np.eye(len(kind), dtype=bool)
        codes = np.where(counted, pair * _N_BINS + bins + 1, 0).astype(np.int16).ravel()
        return codes, np.bincount(codes, minlength=N_NAMED**2 * _N_BINS + 1)

    def _within(self, unit: Tensor) -> Estimates:
        totals, slopes = [], {name: np.zeros((2, len(self._spans))) for name in self._contrasts}
        for index, (start, stop) in enumerate(self._spans):
            gram = (unit[start:stop] @ unit[start:stop].T).numpy()
            codes, counts = self._codes(start, stop)
            totals.append([np.bincount(codes, gram.ravel(), len(counts))[1:], counts[1:]])
            for name, contrasts in self._contrasts.items():
                if (contrast := contrasts[index]) is not None:
                    slopes[name][:, index] = (contrast * gram).sum(), (contrast**2).sum()
        table = np.array(totals).reshape(-1, 2, N_NAMED, N_NAMED, _N_BINS)

        def over_groups(sums: np.ndarray, counts: np.ndarray) -> np.ndarray:
            return ratio(*(np.bincount(self._example_group, x) for x in (sums, counts)))

        def mean(part: np.ndarray) -> np.ndarray:
            sums, counts = part.reshape(len(part), 2, -1).sum(-1).T
            return over_groups(sums / np.maximum(counts, 1), counts > 0)

        names = self._classes if self._named else None
        if names is None:
            alike, unlike = (
                {"same-class": mean(table[:, :, 0, 0])},
                {"other-class": mean(table[:, :, 0, 1])},
            )
        else:
            kinds = self._repeated if names else []
            alike = {f"{names[a]}-{names[a]}": mean(table[:, :, a, a]) for a in kinds}
            unlike = {
                f"{names[a]}-{names[b]}": mean(table[:, :, a, b]) for a, b in combinations(kinds, 2)
            }
        found = {("within", name): value for name, value in (alike | unlike).items()}
        if between := [value for value in unlike.values() if not np.isnan(value[0])]:
            found["gap", "separation"] = np.mean([*alike.values()], 0) - np.mean(between, 0)
        same = table.diagonal(axis1=2, axis2=3)
        found |= {("distance", name): mean(same[:, :, at]) for at, name in enumerate(DISTANCES)}
        found["gap", "distance-gap"] = (
            found["distance", DISTANCES[0]] - found["distance", DISTANCES[-1]]
        )
        return found | {("slope", name): over_groups(*slope) for name, slope in slopes.items()}
