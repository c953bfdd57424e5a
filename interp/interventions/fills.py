"""What a sweep puts in a place: another example's rows, the mean of other examples, or zeros."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int64
from torch import Tensor

from interp.capturing.groups import pixels_hash
from interp.encoding.regions import regions_of
from interp.errors import InputError
from interp.interventions.cases import Case
from interp.interventions.places import Place, Rows
from interp.interventions.unedited import Unedited, case_windows, read_every_row
from interp.layers import Tap
from interp.tracing.run import Runner

Values = Float[Tensor, "token *shape"]
Fill = Callable[[Unedited, Case, Tap, Place], Values]
"""A row for each of the place's tokens."""
_VISUAL, _FIRST, _LAST, _TEXT = range(4)


def from_source(unedited: Unedited, case: Case, tap: Tap, place: Place) -> Values:
    assert case.source
    return unedited.rows[case.source][tap][case.source.places[place]]


def zeros(unedited: Unedited, case: Case, tap: Tap, place: Place) -> Values:
    return torch.zeros_like(unedited.rows[case][tap][case.places[place]])


def aligned(cases: Sequence[Case]) -> tuple[list[Case], list[str]]:
    """A pair takes no part at a span that has more tokens on one side. The notes say how many."""
    kept = []
    n_left_out: Counter[Place] = Counter()
    for case in cases:
        unequal = [place for place in case.places if not _lines_up(case, place)]
        n_left_out.update(unequal)
        for place in unequal:
            if place.name not in case.prompt.example.spans or n_left_out[place] == len(cases):
                assert case.source
                raise InputError(
                    f"{case.source.prompt.example.title} and {case.prompt.example.title} do not "
                    f"line up at {place.name!r}. Patching needs equally many tokens there. Reword "
                    "the pair, or patch only 'last', or spans or regions of equal size."
                )
        kept.append(
            replace(case, places={p: x for p, x in case.places.items() if p not in unequal})
        )
    notes = [
        f"{n:,} of {len(cases):,} pairs take no part at {place.name!r}, since its two sides differ "
        "in their number of tokens."
        for place, n in n_left_out.items()
    ]
    if any(map(_moves_regions, kept)):
        notes.append(
            "Some regions lie elsewhere in the source, so their tokens are moved onto the "
            "counterfactual's region. To patch one fixed place, give both the same regions."
        )
    return kept, notes


def _moves_regions(case: Case) -> bool:
    assert case.source
    ours, theirs = (c.prompt.example.regions for c in (case, case.source))
    if ours is None or theirs is None:
        return False
    if regions_of(case.prompt).digest == regions_of(case.source.prompt).digest:
        return False
    of_text = {"all", "last", "image", *case.prompt.example.spans}
    return any(
        not np.array_equal(positions, case.source.places[place])
        for place, positions in case.places.items()
        if place.name not in of_text
    )


def _lines_up(case: Case, place: Place) -> bool:
    assert case.source
    same_size = len(case.source.places.get(place, ())) == len(case.places[place])
    same_length = len(case.source.prompt.ids) == len(case.prompt.ids)
    return same_size and (place.kind != "token" or same_length)


class _Means(NamedTuple):
    """What fills any place of one case at one tap."""

    case: Case
    tap: Tap
    kinds: Int64[Tensor, " row"]
    means: Float[Tensor, "kind *shape"]
    lacks_others: Bool[np.ndarray, " row"]


class MeanOfOthers:
    """For each row, the mean of the rows of its kind in the other examples.

    If all the prompts are equally long, each position is a kind. Otherwise the kinds are visual
    tokens, the first token, the last, and other text. A row that no other example can fill, as when
    there is only one picture, gets the mean of its own example's rows outside the place.
    """

    def __init__(
        self,
        runner: Runner,
        cases: Sequence[Case],
        reference: Sequence[Case] | None,
        taps: Sequence[Tap],
        *,
        in_tower: bool,
    ) -> None:
        """The others are the `reference`, or else the rest of the cases."""
        donors = reference or cases
        self._rows = {
            case: Rows(runner.encoder, case.prompt, in_tower) for case in [*cases, *donors]
        }
        lengths = {len(rows) for rows in self._rows.values()}
        self._by_position = len(lengths) == 1
        self._leaves_own_out = reference is None
        self._has_other_pictures = len({pixels_hash(case.prompt) for case in self._rows}) > 1
        self._has_others = (
            len({(c.prompt.ids.tobytes(), pixels_hash(c.prompt)) for c in self._rows}) > 1
        )
        n_kinds = lengths.pop() if self._by_position else _TEXT + 1
        shapes = {tap: runner.engine.architecture.row_shape(tap) for tap in taps}
        self._sums = {tap: torch.zeros(n_kinds, *shape) for tap, shape in shapes.items()}
        self._counts = torch.zeros(n_kinds)
        self._last: _Means | None = None
        for window in case_windows(runner, donors, taps) if self._has_others else ():
            for case, rows in read_every_row(runner, window, taps).items():
                kinds = self._kinds(case)
                self._counts += kinds.bincount(minlength=n_kinds)
                for tap in taps:
                    self._sums[tap].index_add_(0, kinds, rows[tap][: len(kinds)].float().cpu())

    @property
    def note(self) -> str:
        outside = "the mean of the example's own tokens (those outside the place, if any are)"
        if not self._has_others:
            return f"There is no other example, so the fill is {outside}. Give some as reference."
        where = "at the same position" if self._by_position else "over tokens of the same kind"
        others = "other" if self._leaves_own_out else "reference"
        note = f"The fill is the mean of the {others} examples, {where}."
        if not self._has_other_pictures and any(case.prompt.pictures for case in self._rows):
            note += f" With only one picture, visual tokens get {outside}."
        return note

    def __call__(self, unedited: Unedited, case: Case, tap: Tap, place: Place) -> Values:
        is_visual = self._rows[case].is_visual
        case_rows = unedited.rows[case][tap][: len(is_visual)]
        if self._last is None or self._last[:2] != (case, tap):
            self._last = self._means(case, tap, case_rows)
        positions = case.places[place]
        values = self._last.means[self._last.kinds[positions]]
        lacks_others = self._last.lacks_others[positions]
        for visual in np.unique(is_visual[positions[lacks_others]]):
            outside = _outside(is_visual == visual, positions)
            values[lacks_others & (is_visual[positions] == visual)] = (
                case_rows[outside].float().mean(0)
            )
        return values

    def _means(self, case: Case, tap: Tap, case_rows: Values) -> _Means:
        kinds = self._kinds(case)
        sums = self._sums[tap]
        counts = self._counts
        if self._leaves_own_out and self._has_others:
            sums = sums.index_add(0, kinds, case_rows.float().cpu(), alpha=-1)
            counts = counts - kinds.bincount(minlength=len(counts))
        means = (sums.movedim(0, -1) / counts.clamp(min=1)).movedim(-1, 0).to(case_rows.device)
        lacks_others = (counts[kinds] < 1).numpy()
        if not self._has_other_pictures:
            lacks_others |= self._rows[case].is_visual
        return _Means(case, tap, kinds, means, lacks_others)

    def _kinds(self, case: Case) -> Int64[Tensor, " row"]:
        rows = self._rows[case]
        if self._by_position:
            return torch.arange(len(rows))
        kinds = np.full(len(rows), _TEXT)
        kinds[[-1, 0]] = _LAST, _FIRST
        kinds[rows.is_visual] = _VISUAL
        return torch.from_numpy(kinds)


def _outside(is_alike: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Those outside the place, and without the first token, as far as that leaves some."""
    alike = np.flatnonzero(is_alike)
    choices = (np.setdiff1d(alike, [0, *place]), np.setdiff1d(alike, [0]), alike)
    return next(rows for rows in choices if len(rows))
