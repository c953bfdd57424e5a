"""The plan, without a model."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from interp.tracing.plan import plan

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=14)


@given(SEQUENCES, st.integers(1, 40), st.sampled_from([0, 3]))
def test_each_node_is_one_prefix_and_runs_once_after_its_ancestors(sequences, budget, fork_cost):
    passes = plan([np.array(own) for own in sequences], budget=budget, fork_cost=fork_cost)
    branches, prefixes, before = [branch for own in passes for branch in own], {}, []
    assert sorted(branch.index for branch in branches) == list(range(len(sequences)))
    for branch in branches:
        assert branch.path[: branch.start].tolist() == before[: branch.start]
        for depth, node in enumerate(before := branch.path.tolist()):
            prefix = tuple(sequences[branch.index][: depth + 1])
            assert prefixes.setdefault(node, prefix) == prefix
    assert np.concatenate([branch.new for branch in branches]).tolist() == list(
        range(len(prefixes))
    )
    assert fork_cost or len(prefixes) == len(set(prefixes.values()))
    for own in passes:
        sizes = [len(branch.new) for branch in own if len(branch.new)]
        assert len(sizes) == 1 or 0 < sum(sizes) <= budget


def test_a_recurrent_model_shares_only_where_that_saves_work():
    keys = [np.array([0] * 20 + ending) for ending in ([1] * 9, [2, 2, 2, 3], [2, 2, 2, 4])]
    starts = [[b.start for b in plan(keys, budget=999, fork_cost=cost)[0]] for cost in (0, 16)]
    assert starts == [[0, 20, 23], [0, 20, 20]]
