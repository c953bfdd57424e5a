"""The action study's task: small grids, their states as prompts, and episodes.

The study is "Maze actions from a small Qwen model", from skindeepai/website.
"""

import json
import os
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path

from interp.errors import InputError, about, listed
from interp.examples import Example
from interp.mazes.task.maze import Cell, Maze, moved
from interp.text import read_text

ACTIONS = {"U": "UP", "R": "RIGHT", "D": "DOWN", "L": "LEFT"}
SPLITS = {"train": 32, "tune": 16, "calibration": 16, "test": 16, "episodes": 10}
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
    cells, found = list(product(range(4), range(4))), []
    for walls in map(frozenset, combinations(cells, 3)):
        start, goal, *_ = (cell for cell in cells if cell not in walls)
        maze = Maze(4, 4, walls, start, goal, _name(walls))
        if len(maze.distances) == 13:
            found.append(maze)
    return found


def _name(walls: frozenset[Cell]) -> str:
    return "walls-" + "-".join(f"{row}.{column}" for row, column in sorted(walls))


def farthest(maze: Maze) -> Maze:
    """The same maze, starting as far from the goal as can be."""
    return maze.starting_at(max(sorted(maze.distances), key=maze.distances.__getitem__))


def study_layouts(seed: int = 0) -> list[Layout]:
    """Ninety distinct layouts, each with a goal and eight starts, or an episode's one."""
    rng = random.Random(seed)
    splits = [split for split, count in SPLITS.items() for _ in range(count)]
    layouts = []
    for split, maze in zip(splits, rng.sample(all_layouts(), len(splits)), strict=True):
        goal, *starts = rng.sample(sorted(maze.distances), 9)
        states = [replace(maze, goal=goal, start=start) for start in starts]
        layouts.append(Layout(split, [farthest(states[0])] if split == "episodes" else states))
    return layouts


def read_layouts(path: str | os.PathLike[str]) -> list[Layout]:
    """Read {"size": 4, "layouts": [{"split", "walls", "goal", "starts"}, ...]}."""
    path, layouts = Path(path), []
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


def _layout(size: int, fields: dict) -> Layout:
    written = str(fields["split"]).strip().lower()
    split = next((name for name in SPLITS if written in (name, name.removesuffix("s"))), None)
    if split is None:
        raise InputError(f"There is no split {written!r}. Use {listed(SPLITS)}.")
    walls, (row, column) = frozenset(map(_cell, fields["walls"])), _cell(fields["goal"])
    maze = Maze(size, size, walls, (row, column), (row, column), _name(walls))
    starts = [*map(_cell, fields.get("starts") or ())]
    if not all(map(maze.contains, walls)) or len(maze.distances) + len(walls) < size**2:
        raise InputError("Its walls must lie on the grid, and leave the floor connected.")
    if maze.goal in starts or len(set(starts)) < len(starts) or not (starts or split == "episodes"):
        raise InputError("Its starts must be one or more distinct cells other than the goal.")
    return Layout(split, [maze.starting_at(start) for start in starts] or [farthest(maze)])


def states_of(layouts: Sequence[Layout], split: str) -> list[Maze]:
    return [state for layout in layouts if layout.split == split for state in layout.states]


def grid_text(state: Maze) -> str:
    """A space before every cell makes each a token of its own."""
    return "\n".join(" " + row for row in state.to_text("#.AG").splitlines())


def state_example(state: Maze, split: str | None = None) -> Example:
    """The label `move` lists every optimal move, and `legal` every legal one."""
    return Example(
        "{}/{}.{}-to-{}.{}".format(state.name, *state.start, *state.goal),
        INSTRUCTIONS + grid_text(state),
        labels={
            "move": [ACTIONS[move] for move in state.optimal_moves(state.start)],
            "legal": [ACTIONS[move] for move, _ in state.exits(state.start)],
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
    return [ACTIONS[state.optimal_moves(state.start)[0]] for state in states]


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
        return sum(self.cells[n] != self.cells[n + 1] for n in range(len(self.actions)))


def play(policy: Policy, mazes: Sequence[Maze]) -> list[Episode]:
    """All episodes side by side, until the goal or MAX_ACTIONS. Nothing is masked or corrected."""
    episodes = [Episode(maze, [], [maze.start]) for maze in mazes]
    for _ in range(MAX_ACTIONS):
        going = [episode for episode in episodes if not episode.reached]
        states = [episode.maze.starting_at(episode.cells[-1]) for episode in going]
        for episode, state, action in zip(
            going, states, policy(states) if going else (), strict=True
        ):
            episode.actions.append(action)
            episode.cells.append(step(state, action).start)
    return episodes
