"""Variants in which the rows of a place, or one head's part of them, are replaced."""

from collections.abc import Sequence
from dataclasses import dataclass

from jaxtyping import Float, Int64
from torch import Tensor

from interp.edits import Edit
from interp.encoding.prompts import Positions
from interp.encoding.selection import PlacedEdit
from interp.interventions.fills import Fill, Values
from interp.interventions.sweeping import Spot, Unit
from interp.interventions.unedited import Unedited, Variant
from interp.layers import Tap

_ROUNDING = 1e-5
"""A row that would change by less than this share of its size is left as it is."""


@dataclass(frozen=True, eq=False)
class _Replace:
    """Its rows are never stored, so a number identifies it and its values need no hashing."""

    values: Values
    units: Sequence[int] | None
    number: int

    def __call__(
        self, rows: Float[Tensor, "token *shape"], chosen: Int64[Tensor, " token"]
    ) -> Values:
        values = self.values if len(chosen) == len(self.values) else self.values[chosen]
        if self.units is None:
            return values.to(rows)
        units = self.units[0] if len(self.units) == 1 else list(self.units)
        rows[:, units] = values[:, units].to(rows)  # `rows` are a copy
        return rows

    def n_tokens(self, row_shape: tuple[int, ...]) -> int:
        return len(self.values)

    @property
    def parameters(self) -> tuple[object, ...]:
        return "replace", self.number


def replacing(
    unedited: Unedited,
    tap: Tap,
    positions: Positions,
    values: Values,
    units: Sequence[int] | None = None,
) -> PlacedEdit:
    """`values` are whole rows, of which only the `units` are taken, if some are given."""
    change = _Replace(values, units, next(unedited.edit_numbers))
    return PlacedEdit(Edit(change, layer=tap.layer, site=tap.site), positions)


def replace_with(
    fill: Fill, unedited: Unedited, spot: Spot, units: Sequence[Unit]
) -> list[Variant | None]:
    """What is the same already, as all before a pair's first difference is, need not run."""
    case, tap, place = spot
    positions = case.places[place]
    values = fill(unedited, case, tap, place)
    before = unedited.rows[case][tap][positions].float()
    by_unit = (len(before), 1 if units[0] is None else before.shape[1], -1)
    change, size = (x.reshape(by_unit).norm(dim=-1) for x in (values - before, before))
    differs = (change > _ROUNDING * size).cpu().numpy()
    variants: list[Variant | None] = []
    for unit in units:
        first = int(differs[:, unit or 0].argmax())
        edit = replacing(
            unedited, tap, positions[first:], values[first:], None if unit is None else [unit]
        )
        variants.append(Variant(case, [edit]) if differs[first, unit or 0] else None)
    return variants
