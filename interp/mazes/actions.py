"""The action study's task: small grids, their states as prompts, and episodes.

The study is "Maze actions from a small Qwen model", from skindeepai/website.
"""

import json
import os
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise, product
from pathlib import Path
from typing import NotRequired, TypedDict

from interp.errors import InputError, about, listed
from interp.examples import Example
from interp.mazes.task.maze import Cell, Maze, moved
from interp.text import read_text

ACTIONS = {"U": "UP", "R": "RIGHT", "D": "DOWN", "L": "LEFT"}
CLASSES = sorted(ACTIONS.values())
"""The actions in the order of a probe's outputs."""
SPLITS = {"train": 32, "tune": 16, "calibration": 16, "test": 16, "episodes": 10}
"""The number of layouts in each."""
MAX_ACTIONS = 20
INSTRUCTIONS = (
    "You steer the agent A across a small grid to the goal G. A # is a wall and a . is free "
    "floor. A cannot enter walls or leave the grid. Name the move that starts a shortest route: "
    "UP, RIGHT, DOWN or LEFT.\n\nGrid:\n"
)


@dataclass(frozen=True)
class Layout:
    """One arrangement of walls, the split that it belongs to, and the states drawn on it."""

    split: str
    states: list[Maze]


def all_layouts() -> list[Maze]:
    """The 488 ways to put three walls on a 4x4 grid and leave its floor connected."""
    cells = list(product(range(4), range(4)))
    mazes = []
    for walls in map(frozenset, combinations(cells, 3)):
        start, goal, *_ = (cell for cell in cells if cell not in walls)
        maze = Maze(4, 4, walls, start, goal, _name(walls))
        if _is_connected(maze):
            mazes.append(maze)
    return mazes


def _is_connected(maze: Maze) -> bool:
    return len(maze.distances) + len(maze.walls) == maze.n_rows * maze.n_columns


def _name(walls: frozenset[Cell]) -> str:
    return "walls-" + "-".join(f"{row}.{column}" for row, column in sorted(walls))


def farthest(maze: Maze) -> Maze:
    """The same maze, starting as far from the goal as can be."""
    return maze.starting_at(max(sorted(maze.distances), key=maze.distances.__getitem__))


def split_names(n_layouts: Mapping[str, int]) -> list[str]:
    """Each split's name, once for each of its layouts."""
    return [split for split, count in n_layouts.items() for _ in range(count)]


def study_layouts(seed: int = 0) -> list[Layout]:
    """Ninety distinct layouts, each with a goal and eight starts, or an episode's one."""
    rng = random.Random(seed)
    splits = split_names(SPLITS)
    layouts = []
    for split, maze in zip(splits, rng.sample(all_layouts(), len(splits)), strict=True):
        goal, *starts = rng.sample(sorted(maze.distances), 9)
        states = [replace(maze, goal=goal, start=start) for start in starts]
        if split == "episodes":
            states = [farthest(states[0])]
        layouts.append(Layout(split, states))
    return layouts


def read_layouts(path: str | os.PathLike[str]) -> list[Layout]:
    """Read {"size": 4, "layouts": [{"split", "walls", "goal", "starts"}, ...]}."""
    path = Path(path)
    layouts = []
    try:
        content = json.loads(read_text(path))
        for number, fields in enumerate(content["layouts"], 1):
            with about(f"{path.name}, layout {number}"):
                layouts.append(_layout(int(content["size"]), fields))
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise InputError(
            f"{path} is not JSON with a size, and layouts that each have a split, walls, a goal "
            f"and starts: {error!r}."
        ) from None
    names = [layout.states[0].name for layout in layouts]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise InputError(f"{path.name} repeats the layout {listed(repeated)}. Layouts must differ.")
    if missing := SPLITS.keys() - {layout.split for layout in layouts}:
        raise InputError(f"{path.name} has no layouts in the split {listed(missing)}.")
    return layouts


def _cell(pair: Sequence[float]) -> Cell:
    row, column = map(int, pair)
    return row, column


class _LayoutFields(TypedDict):
    split: str
    walls: list[list[int]]
    goal: list[int]
    starts: NotRequired[list[list[int]]]
    """An episode without them starts as far from the goal as can be."""


def _layout(size: int, fields: _LayoutFields) -> Layout:
    split = _split_named(str(fields["split"]).strip().lower())
    walls = frozenset(map(_cell, fields["walls"]))
    goal = _cell(fields["goal"])
    maze = Maze(size, size, walls, start=goal, goal=goal, name=_name(walls))
    starts = [_cell(start) for start in fields.get("starts") or ()]
    if not all(map(maze.contains, walls)) or not _is_connected(maze):
        raise InputError("Its walls must lie on the grid, and leave the floor connected.")
    if not starts and split == "episodes":
        return Layout(split, [farthest(maze)])
    if not starts or goal in starts or len(set(starts)) < len(starts):
        raise InputError("Its starts must be one or more distinct cells other than the goal.")
    return Layout(split, [maze.starting_at(start) for start in starts])


def _split_named(written: str) -> str:
    for split in SPLITS:
        if written in (split, split.removesuffix("s")):
            return split
    raise InputError(f"There is no split {written!r}. Use {listed(SPLITS)}.")


def states_of(layouts: Sequence[Layout], split: str) -> list[Maze]:
    return [state for layout in layouts if layout.split == split for state in layout.states]


def grid_text(state: Maze) -> str:
    """A space before every cell makes each a token of its own."""
    return "\n".join(" " + row for row in state.to_text("#.AG").splitlines())


def cell_characters(state: Maze, cell: Cell) -> tuple[int, int]:
    """The span of a cell's sign in the prompt of `state_example`."""
    row, column = cell
    row_length = 2 * state.n_columns + 1  # a space and a sign for each cell, then a line break
    position = len(INSTRUCTIONS) + row * row_length + 2 * column + 1
    return position, position + 1


def nearby_cells(state: Maze) -> list[Cell | None]:
    """The cells within two steps of A, then those within one of G. None lies off the grid."""
    cells = _within(2, state.start) + _within(1, state.goal)
    return [cell if state.contains(cell) else None for cell in cells]


def _within(n_steps: int, centre: Cell) -> list[Cell]:
    row, column = centre
    return [
        (row + down, column + right)
        for down, right in product(range(-n_steps, n_steps + 1), repeat=2)
        if abs(down) + abs(right) <= n_steps
    ]


def optimal_actions(state: Maze) -> list[str]:
    return [ACTIONS[move] for move in state.optimal_moves(state.start)]


def state_example(state: Maze, split: str | None = None) -> Example:
    """The label `move` lists every optimal move, and `legal` every legal one."""
    return Example(
        "{}/{}.{}-to-{}.{}".format(state.name, *state.start, *state.goal),
        INSTRUCTIONS + grid_text(state),
        labels={
            "move": optimal_actions(state),
            "legal": [ACTIONS[move] for move in state.exits(state.start)],
            "split": split,
        },
        group=state.name,
    )


def action_examples(
    layouts: Sequence[Layout], make: Callable[[Maze, str], Example] = state_example
) -> list[Example]:
    """An example for every state outside the episodes."""
    usable = (layout for layout in layouts if layout.split != "episodes")
    return [make(state, layout.split) for layout in usable for state in layout.states]


Policy = Callable[[list[Maze]], Sequence[str]]
"""From states to one of ACTIONS' values for each."""


def bfs_policy(states: list[Maze]) -> list[str]:
    return [optimal_actions(state)[0] for state in states]


def step(state: Maze, action: str) -> Maze:
    """An illegal action leaves the agent where it is."""
    target = moved(state.start, action[0])
    return state.starting_at(target) if state.is_open(target) else state


@dataclass(frozen=True)
class Episode:
    maze: Maze
    actions: list[str]
    cells: list[Cell]
    """Where the agent stood, from the start to after the last action."""

    @property
    def reached(self) -> bool:
        return self.cells[-1] == self.maze.goal

    @property
    def n_legal(self) -> int:
        return sum(before != after for before, after in pairwise(self.cells))


def play(policy: Policy, mazes: Sequence[Maze]) -> list[Episode]:
    """All episodes side by side, until the goal or MAX_ACTIONS. Nothing is masked or corrected."""
    episodes = [Episode(maze, [], [maze.start]) for maze in mazes]
    for _ in range(MAX_ACTIONS):
        unfinished = [episode for episode in episodes if not episode.reached]
        if not unfinished:
            break
        states = [episode.maze.starting_at(episode.cells[-1]) for episode in unfinished]
        for episode, state, action in zip(unfinished, states, policy(states), strict=True):
            episode.actions.append(action)
            episode.cells.append(step(state, action).start)
    return episodes
