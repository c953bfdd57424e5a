"""Scorers pass what models really write, and nothing that they have not walked."""

import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interp import mazes
from interp.mazes.behaviour.questions import EXPERIMENTS, solve
from interp.mazes.task import parsing
from interp.mazes.task.maze import MOVES, moved

# The first level-1 maze as printed in peeache/maze-solving-qwen35.
L1 = mazes.Maze.from_text(
    "#############\n#S....#######\n#####.#######\n#.....###.###\n#.#######.###\n#......E..###\n"
    + "#############\n" * 7
)
WAY = "RRRRDDLLLLDDRRRRRR"
RUNS = "R (1,1) -> (1,5); D (1,5) -> (3,5); L (3,5) -> (3,1); D (3,1) -> (5,1); R (5,1) -> (5,7)"
QUESTIONS = [question for make in EXPERIMENTS.values() for question in make([L1])]


def test_the_studys_worked_cases():
    assert L1.solution == WAY and mazes.score(L1, f"FINAL ANSWER: {WAY}", answer="moves").solved
    assert mazes.point_cell(L1, (875, 375)) == (4, 11)


@pytest.mark.parametrize(
    "reply",
    [
        f"**Final Answer:** `{WAY.lower()}`.",
        f"### FINAL ANSWER\n\n```text\n{WAY}\n```",
        f"final answer: {', '.join(WAY)}",
        f"FINAL ANSWER: {' → '.join(WAY)} (18 moves)",
        f"FINAL ANSWER: DD\nNo, wait.\nFINAL ANSWER: {WAY}UUUU\n\nThat is my final answer.",
        f"<think>FINAL ANSWER: U</think>The final answer is: $\\boxed{{{WAY}}}$",
        "FINAL ANSWER: R4 D2 L4 D2 R6",
        "FINAL ANSWER: R 4, D(2), L 4, D 2, R 6",
        "FINAL ANSWER: 4xR 2xD 4 L 2 D 6xR",
        f"So the final answer is {WAY}\nFinal answer verified.",
        f"FINAL ANSWER: I'd say the path is:\n\n{WAY}",
        "FINAL ANSWER: 4R, 2D, 4L, 2D, 6R",
        "FINAL ANSWER: R x 4, down, down, left 4, Dx2, right six times",
        "FINAL ANSWER: →→→→↓↓←←←←↓↓→→→→→→",
        f"FINAL ANSWER: <{WAY}>\r\n",
    ],
)
def test_moves_are_read_in_any_dress(reply):
    score = mazes.score(L1, reply)
    assert score.solved and score.path == L1.path


@pytest.mark.parametrize(
    "arrow", ["->", "→", "=>", "-->", "⟶", "to", "\\rightarrow", "\\Longrightarrow", "\u2013>"]
)
@pytest.mark.parametrize("separator", ["; ", ",\n- ", ", "])
def test_runs_are_read_with_any_arrow(arrow, separator):
    text = RUNS.replace("->", arrow).replace("; ", separator).replace(",5", ", 5").lower()
    assert mazes.score(
        L1, f"**FINAL ANSWER**:\n{text}\nThis goes from (1,1) on.", answer="runs"
    ).solved


@pytest.mark.parametrize(
    "reply",
    [
        "From the top-left, go right 4 steps, two cells down, left by 4, down twice and 6 to the right.",
        "1. Right (4 steps)\n2. Down (2 steps)\n3. Left (4 steps)\n4. Down (2 steps)\n5. Right (6 steps)",
        "S is (1,1), E is (5,7).\n(1,1) → (1,5) → (3,5) → (3,1) → (5,1) → (5,7)\nSo (1,1) joins (5,7).",
        "S is at (1,1) and E is at (5,7). Go right to (1,5), then (3,5), (3,1), (5,1), (5,7).",
        "From (1,1) to (5,7), avoiding (2,2): right 4, down 2, left 4, down 2, right 6.",
        f"Sure! The path is **{WAY}**.",
        RUNS,
    ],
)
def test_a_path_is_found_in_prose(reply):
    assert mazes.score(L1, reply, answer="prose").solved


@pytest.mark.parametrize(
    ("reply", "options", "cause"),
    [
        (f"The way is {WAY}", {}, "no answer"),
        (f"<think>FINAL ANSWER: {WAY}", {"finished": False}, "cut off"),
        (f"FINAL ANSWER: {WAY}\nFINAL ANSWER: RR", {}, "stopped short"),
        ("FINAL ANSWER: RRRRD", {"finished": False}, "cut off"),
        ("FINAL ANSWER: RLRLRL", {}, "looping"),
        ("Down, " + "Right, " * 60 + "Ri", {"answer": "prose", "finished": False}, "looping"),
        ("FINAL ANSWER: R (1,1) -> (5,7)", {"answer": "runs"}, "disconnected runs"),
        ("FINAL ANSWER: " + RUNS.replace("L (", "R ("), {"answer": "runs"}, "disconnected runs"),
        ("FINAL ANSWER: R (5,1) -> (5,7)", {"answer": "runs"}, "disconnected runs"),
        ("FINAL ANSWER: R (1,1) -> (1,999999)", {"answer": "runs"}, "wall"),
        (
            '[{"point_2d": [166, 166]}, {"point_2d": [456, 166]}, {"point_2d": [45',
            {"answer": "polyline", "finished": False},
            "cut off",
        ),
    ],
)
def test_each_failure_has_its_cause(reply, options, cause):
    assert mazes.score(L1, reply, **options).cause == cause


def test_seeded_corruptions_fail_with_the_right_cause():
    rng = random.Random(0)
    for question in solve(mazes.fixed_set()):
        maze = question.maze
        cases = {}
        if question.prompt.endswith("moves"):
            cut = rng.randrange(1, len(maze.solution))
            blocked = [move for move in MOVES if not maze.is_open(moved(maze.path[cut], move))]
            cases["stopped short"] = f"FINAL ANSWER: {maze.solution[:cut]}"
            if blocked:
                cases["wall"] = cases["stopped short"] + rng.choice(blocked) + maze.solution[cut:]
        else:
            runs = question.known.split("; ")
            cut = rng.randrange(1, len(runs) - 1)
            cases["disconnected runs"] = "; ".join(runs[:cut] + runs[cut + 1 :])
            cases["stopped short"] = "; ".join(runs[:cut])
        cases |= {"no answer": question.known[14:], "looping": "Let me look again. " * 30}
        for cause, reply in cases.items():
            assert question.mark(reply, True)[0]["cause"] == cause
        assert question.mark(cases["stopped short"], False)[0]["cause"] == "cut off"
    assert mazes.score(mazes.Maze.from_text("S.\n.E"), "FINAL ANSWER: RRD").cause == "off the grid"


def test_points_types_and_sizes_are_read():
    assert parsing.points(
        '```json\n[{"point_2d": [1200, 37.5], "label": "(3,9)"}, {"point_2d": [4'
    ) == [(1200, 37.5)]
    (point,) = (q for q in QUESTIONS if q.id.endswith("maze-0"))
    assert point.mark('{"point_2d": [1200, 37]}', True)[0]["cause"] == "off the grid"
    assert point.mark('{"point_2d": [500, 500]}', True)[0]["cause"] == "wrong cell"
    asked = [(1, 3), (0, 0), (1, 1)]
    for reply in (
        "Floor, WALL, start.",
        "1. **FLOOR**\n2. **WALL**\n3. **START**",
        "(1, 1): S\n(1,3) is open floor\n(0,0) - wall",
    ):
        assert parsing.cell_types(reply, asked) == ["floor", "wall", "start"]
    for reply in (
        "Black is wall and white is floor:\nfloor\nwall\nstart",
        "Let us start with the list. PATH, WALL, START",
        "(1,3): not a wall, FLOOR\n(0,0): WALL\n(1,1): START\nNote (1,1) is next to a wall.",
    ):
        assert parsing.cell_types(reply, asked) == ["floor", "wall", "start"]
    assert parsing.points('Cell [3, 5] is at {"point_2d": (400, 300)}') == [(400, 300)]
    assert parsing.grid_size("13 cells by 11 cells (11x9 inside the wall)") == (13, 11)
    assert parsing.cell_types("It's a wall", asked) == ["wall", None, None]
    for reply in (
        "13x11",
        "Not 5x5: **13 \xd7 11**",
        "13 rows and 11 columns",
        "Rows: 13\nColumns: 11",
    ):
        assert parsing.grid_size(reply) == (13, 11)


PIECES = [
    "FINAL ANSWER:",
    *"RDLUx \n;,([])→9",
    "(1,1)",
    "(1,5)",
    "(5,7)",
    "right",
    "```",
    WAY,
    RUNS,
]
PIECES += ['"point_2d": [166, 166]', "wall", "</think>", "1e999", "²", "٣", "\u017f", "İ"]


@given(
    st.lists(st.sampled_from(PIECES) | st.text(max_size=8), max_size=30).map("".join), st.booleans()
)
def test_no_text_crashes_a_scorer_and_every_pass_was_walked(text, finished):
    for question in QUESTIONS:
        for mark in question.mark(text, finished):
            assert mark["correct"] == (mark["cause"] is None)
            if mark["correct"] and "path" in mark:
                path = mark["path"]
                assert (path[0], path[-1]) == ((1, 1), (5, 7)) and not L1.walls & set(path)
                assert all(abs(a[0] - b[0]) + abs(a[1] - b[1]) == 1 for a, b in pairwise(path))


@pytest.mark.parametrize("unit", ["R", "9", " ", "R9", "(", "R, ", "right 999 ", "\n"])
def test_very_long_replies_are_failures_like_any_other(unit):
    for question in QUESTIONS[:8]:
        assert not question.mark("FINAL ANSWER: " + unit * 20_000, False)[0]["correct"]
