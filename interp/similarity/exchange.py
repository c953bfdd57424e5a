"""The null of `class-gap` for regions: each image takes the labels of the other groups' images.

Averaged over those, a place belongs to each class by that class's share of it. So a bag is the sum
of an image's rows with these shares as weights, and nothing is drawn at random.
"""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from interp.similarity.across import AllClassPairs
from interp.similarity.rows import Estimate, Measure, Peers, Rows

MAX_CLASSES = 100


class ExchangedLabels:
    def __init__(self, rows: Rows, peers: Peers) -> None:
        def one_hot(example: int) -> Float[Tensor, "class region"]:
            classes = torch.from_numpy(rows.class_index[rows.spans[example]])
            return (torch.arange(rows.n_classes)[:, None] == classes).float()

        self._shares: list[tuple[slice, Float[Tensor, "class region"]]] = []
        groups = []
        for examples in peers.by_layout.values():
            in_layout = sum(map(one_hot, examples))
            shares = {}
            for example in examples:
                group = rows.group_of_example[example]
                if group not in shares:
                    in_own_group = peers.in_own_group[example]
                    counts = torch.as_tensor(in_layout - sum(map(one_hot, in_own_group)))
                    shares[group] = (counts / (len(examples) - len(in_own_group))).to(rows.device)
                self._shares.append((rows.spans[example], shares[group]))
                groups.append(group)
        self._pairs = AllClassPairs(
            class_index=np.tile(np.arange(rows.n_classes), len(groups)),
            group=np.repeat(groups, rows.n_classes),
            size=torch.cat([shares.sum(1) for _, shares in self._shares]).cpu().numpy(),
            n_groups=rows.n_groups,
        )

    def class_gap(self, unit: Float[Tensor, "row d"]) -> Estimate:
        bag_sums = torch.cat([shares @ unit[span] for span, shares in self._shares])
        return self._pairs.measure(bag_sums.cpu().double())[Measure("gap", "class-gap")].estimate
