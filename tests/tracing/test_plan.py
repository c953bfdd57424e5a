"""The plan, without a model."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from interp.tracing.plan import plan, staggered

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=14)


@given(SEQUENCES, st.integers(1, 40), st.sampled_from([0, 3]), st.sampled_from([None, 2, 5]))
def test_each_node_is_one_prefix_and_runs_once_after_its_ancestors(
    sequences, budget, fork_cost, n_staggered
):
    passes = plan([np.array(own) for own in sequences], budget=budget, fork_cost=fork_cost)
    if n_staggered:
        passes = staggered(passes, n_staggered)
        assert len(passes) <= n_staggered
    branches = [branch for own in passes for branch in own]
    finished = [branch.index for branch in branches if not branch.n_later]
    assert sorted(finished) == list(range(len(sequences)))
    prefixes = {}
    before = []
    for branch in branches:
        assert branch.path[: branch.start].tolist() == before[: branch.start]
        assert len(branch.path) + branch.n_later == len(sequences[branch.index])
        before = branch.path.tolist()
        for depth, node in enumerate(before):
            prefix = tuple(sequences[branch.index][: depth + 1])
            assert prefixes.setdefault(node, prefix) == prefix
    in_order = np.concatenate([branch.new for branch in branches])
    assert in_order.tolist() == list(range(len(prefixes)))
    assert fork_cost or len(prefixes) == len(set(prefixes.values()))
    for own in passes:
        sizes = [len(branch.new) for branch in own if len(branch.new)]
        assert sizes and (n_staggered or len(sizes) == 1 or sum(sizes) <= budget)


def test_a_long_prefix_of_long_sequences_runs_on_its_own():
    keys = [np.array([0] * 60 + [ending] * 40) for ending in (1, 2)]
    assert [len(branch.new) for (branch,) in plan(keys, budget=10)] == [60, 40, 40]


def test_a_recurrent_model_shares_only_where_that_saves_work():
    keys = [np.array([0] * 20 + ending) for ending in ([1] * 9, [2, 2, 2, 3], [2, 2, 2, 4])]
    starts = [[b.start for b in plan(keys, budget=999, fork_cost=cost)[0]] for cost in (0, 16)]
    assert starts == [[0, 20, 23], [0, 20, 20]]
