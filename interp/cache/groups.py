"""Groups that have identical examples in common are one unit of independence."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from interp.rows.identity import RowIds

_MAX_SHARE = 0.5


def joined_groups(groups: Sequence[str], example_ids: RowIds) -> dict[str, str]:
    """For each group, the first in order of those that copies of an example link it with.

    If a few common examples would link most groups, nothing could be split any more. Then all
    stay apart, and the rows that they share are left out when they are scored.
    """
    names, group = np.unique(groups, return_inverse=True)
    _, first_copy, copy_of = np.unique(example_ids, return_index=True, return_inverse=True)
    links = coo_array((np.ones(len(group)), (group, group[first_copy[copy_of]])), (len(names),) * 2)
    _, component = connected_components(links, directed=False)
    if np.bincount(component).max() > _MAX_SHARE * len(names):
        component = np.arange(len(names))
    _, first_of_component = np.unique(component, return_index=True)
    return dict(zip(names.tolist(), names[first_of_component[component]].tolist(), strict=True))
