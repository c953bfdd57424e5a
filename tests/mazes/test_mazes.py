"""Mazes, their generator and their pictures."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import floyd_warshall

import interp
from caches import digest
from interp import mazes
from interp.mazes import actions
from interp.mazes.analysis import maze_analysis


def test_bfs_agrees_with_all_pairs_shortest_paths():
    assert len(actions.all_layouts()) == 488
    for maze in [*actions.all_layouts(), *mazes.fixed_set()]:
        cells = [cell for cell in maze.cells if cell not in maze.walls]
        steps = np.abs(np.array(cells)[:, None] - np.array(cells)).sum(2)
        expected = floyd_warshall(steps == 1)
        assert np.array_equal([[*map(maze.distances_from(a).get, cells)] for a in cells], expected)
        assert len(maze.solution) == expected[cells.index(maze.start), cells.index(maze.goal)]


def test_the_fixed_set_is_graded_and_never_changes():
    fixed = mazes.fixed_set()
    assert [maze.level for maze in fixed] == [1] * 3 + [2] * 3 + [3] * 3 + [4] * 3
    assert all(maze.start == (1, 1) and 0.12 <= maze.density <= 0.35 for maze in fixed)
    for easier, harder in zip(fixed, fixed[3:], strict=False):
        assert (
            len(easier.solution) < len(harder.solution) and easier.n_decisions < harder.n_decisions
        )
    assert digest([maze.to_text() for maze in fixed])[:8] == "6196bc1d"
    assert set(fixed) < set(mazes.graded(40))


@given(st.integers(0, 999), st.sampled_from([11, 13, 17]), st.integers(5, 8), st.integers(1, 3))
def test_the_generator_meets_its_controls(seed, size, n_rooms, n_decisions):
    controls = {
        "solution_length": 2 * n_rooms,
        "decision_points": n_decisions,
        "dead_ends": 3,
        "density": 0.25,
    }
    maze = mazes.generate(size, seed=seed, **controls)
    assert (len(maze.solution), maze.n_decisions, maze.n_dead_ends) == (2 * n_rooms, n_decisions, 3)
    assert abs(maze.density - 0.25) <= 1.01 / size**2 and maze == mazes.generate(
        size, seed=seed, **controls
    )
    assert (
        mazes.Maze.from_text(maze.to_text())
        == maze
        == mazes.Maze.from_text(maze.to_text().replace(" ", ""))
    )


def test_impossible_controls_and_broken_text_are_refused():
    with pytest.raises(interp.InputError, match="Found no 7x7 maze"):
        mazes.generate(7, solution_length=40)
    for text, message in (
        ("S.\n.", "row 2 has 1"),
        ("S.\n..", "one S and one E"),
        ("Sx\n.E", "'X'"),
    ):
        with pytest.raises(interp.InputError, match=message):
            mazes.Maze.from_text(text)


@pytest.mark.parametrize(("axes", "side"), [(True, 552), (False, 520)])
def test_each_cell_has_its_colour_where_its_box_says(axes, side):
    maze = mazes.fixed_set()[5]
    image = mazes.draw(maze, axes=axes)
    colours = {
        "wall": (0, 0, 0),
        "floor": (255, 255, 255),
        "start": (0, 170, 0),
        "goal": (220, 0, 0),
    }
    assert image.size == (side, side)
    for cell, (x0, y0, x1, y1) in zip(
        maze.cells, mazes.cell_boxes(maze, axes=axes).int().tolist(), strict=True
    ):
        assert (
            image.getpixel((x0, y0)) == image.getpixel((x1 - 1, y1 - 1)) == colours[maze.type(cell)]
        )


def test_cells_can_be_aligned_with_tokens_and_the_start_can_move(tiny):
    moved = interp.mazes.graded(4, size=9, move_start=True)
    assert len({maze.start for maze in moved}) > 1
    for drawn, is_warned in ((moved, False), (interp.mazes.graded(4, size=9), True)):
        examples = list(interp.mazes.examples(drawn, conditions=["no-axes"], cell_size=32))
        cache = interp.capture(tiny("qwen3_5"), examples, layers=[1])
        assert cache.regions(examples[0].id, 1).equal(cache.read(examples[0].id, 1))
        assert ("S is in the same cell" in repr(maze_analysis(cache))) == is_warned
