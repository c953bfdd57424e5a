"""The mean cosine of each class with each other one, over pairs from different groups."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from interp.arguments import SWITCH, checked
from interp.cache.first_tokens import without_stray_first_tokens
from interp.cache.reading import Cache
from interp.errors import InputError
from interp.layers import Layer
from interp.similarity.labels import choose_comparison
from interp.similarity.matching import NO_KEY, SumByKey
from interp.similarity.reading import RowReader
from interp.similarity.rows import NO_CLASS

MAX_CLASSES = 2000


@checked(centred=SWITCH)
def class_matrix(cache: Cache, label: str, *, layer: Layer, centred: bool = False) -> pd.DataFrame:
    """Classes down and across, from the commonest. Two that no two groups have give NaN.

    Rows are regions or whole examples, as the label is. `centred` subtracts their mean first.
    `.attrs["n_pairs"]` has the counts.
    """
    comparison = choose_comparison(cache, label, first=())
    classes = pd.Index(comparison.classes, name=label)
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"{label!r} has {len(classes):,} classes, over the {MAX_CLASSES:,} allowed."
        )
    if comparison.whole_examples:
        cache = without_stray_first_tokens(cache)
    reader = RowReader(cache, comparison, with_tokens=False)
    rows = reader.rows
    x = reader.read(layer).rows
    unit = F.normalize(x - x.mean(0) if centred else x, dim=1)

    key = rows.group * len(classes) + rows.class_index
    by_part = SumByKey(np.where(rows.class_index == NO_CLASS, NO_KEY, key))
    part_class = torch.from_numpy(rows.class_index[by_part.first_row])
    parts_of_group = np.bincount(rows.group[by_part.first_row]).tolist()

    def across_groups(sums: Float[Tensor, "part d"]) -> Float[Tensor, "class class"]:
        """All pairs, less those in one group. A part is the rows of one class in one group."""
        of_class = sums.new_zeros(len(classes), sums.shape[1]).index_add_(0, part_class, sums)
        totals = of_class @ of_class.T
        for own, index in zip(
            sums.split(parts_of_group), part_class.split(parts_of_group), strict=True
        ):
            totals[index[:, None], index] -= own @ own.T
        return totals

    n_pairs = across_groups(torch.from_numpy(by_part.n_rows).double()[:, None])
    means = (across_groups(by_part(unit).double()) / n_pairs).where(n_pairs > 0, torch.nan)
    matrix = pd.DataFrame(means.numpy(), classes, classes)
    matrix.attrs["n_pairs"] = (n_pairs - n_pairs.diag().diag() / 2).long().tolist()
    return matrix
