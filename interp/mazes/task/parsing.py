"""Reading moves, cells, points and sizes out of what models really write.

Each reader settles on one reading from the text alone. None tries several to find one that passes.
"""

import re
from itertools import groupby
from typing import NamedTuple

from interp.mazes.task.maze import Cell

MAX_MOVES = 20_000
_MAX_REPEATS = 200
"""The most moves that one phrase such as "right 4 steps" gives."""


class Run(NamedTuple):
    """A stretch of a route, as the cells that were listed for it."""

    direction: str | None
    """U, D, L or R, if one was written."""
    cells: list[Cell]


Route = str | list[Run]
"""A letter for each move, or runs. It is empty if the text gives none."""


class Point(NamedTuple):
    x: float
    y: float


_FINAL = re.compile(
    r"final[ _*-]{0,4}answer[ \t*_`]{0,8}"
    r"(?:(?:is\b)?[ \t*_`]{0,8}[:=\uff1a]|is\b(?! correct)"
    r"|(?=\r?\n|(?-i:[UDLR]+\b)))",
    re.I,
)
_CELL = re.compile(
    r"[(\[] ?(?:r(?:ow)? ?)?(?P<row>-?\d{1,6}) ?, {0,3}"
    r"(?:c(?:ol(?:umn)?)? ?)?(?P<column>-?\d{1,6}) ?[)\]]",
    re.I,
)
"""As in (3, 5), [r3, c5] or (row 3, column 5)."""

_ARROWS = {"↑": "U", "⬆": "U", "→": "R", "➡": "R", "↓": "D", "⬇": "D", "←": "L", "⬅": "L"}
_WORDS = {
    "up": "U",
    "north": "U",
    "right": "R",
    "east": "R",
    "down": "D",
    "south": "D",
    "left": "L",
    "west": "L",
}
_NUMBERS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
_COUNTS = {word: n for n, word in enumerate(_NUMBERS, 1)} | {"once": 1, "twice": 2}
_COUNT = rf"\d{{1,4}}|{'|'.join(_COUNTS)}"
_UNIT = r"(?: ?(?:more )?(?:steps?|cells?|times?|squares?|spaces?|moves?|x|\xd7))?"
_DIRECTION = rf"(?P<word>{'|'.join(_WORDS)})(?:wards?)?"
_SPOKEN = re.compile(
    rf"\b(?:(?P<before>{_COUNT}){_UNIT} (?:to the )?)?(?<!top.)(?<!bottom.)(?<!upper.)(?<!lower.)"
    rf"{_DIRECTION}\b(?(before)|(?: ?(?:by |for |[(:x\xd7] ?){{0,2}}(?P<after>{_COUNT})\b)?)",
    re.I,
)
"""As in "right", "two cells down" or "left by 4", but not the "left" of "top left"."""
_COUNT_THEN_LETTER = re.compile(r"(\d) ?[x\xd7]? ?([udlr])\b", re.I)
_LETTER_THEN_COUNT = re.compile(r"\b([udlr]) ?[x\xd7(]? ?(\d+\b)(?! ?(?:moves|steps))", re.I)
_WORD = re.compile(r"(?<!['\u2019])\b[^\W_]+")
"""Not what follows an apostrophe, such as the d of I'd."""
_BETWEEN_MOVES = ("AND", "THEN", "MOVE", "GO")
_MOVE_STRING = re.compile(r"\b[UDLR](?:[ ,>→-]{0,4}[UDLR]){3,}\b(?! ?\()")
"""Four or more capitals, as in RRDD or R, R, D, D."""

_RUN_PART = re.compile(
    rf"{_CELL.pattern}|\b(?P<direction>[udlr]|{'|'.join(_WORDS)})\b"
    r"|(?P<end>[;\n])|(?P<word>[a-z]{3,})",
    re.I | re.A,
)
_BETWEEN_RUNS = ("from", "then", "and", "run", "move")

_NUMBER = r"(-?\d{1,9}(?:\.\d{1,20})?)"
_PAIR = rf"\s{{0,40}}{_NUMBER}\s{{0,40}},\s{{0,40}}{_NUMBER}\s{{0,40}}"
_POINTS = (
    re.compile(rf"point(?:2d)?\W{{0,6}}[(\[]{_PAIR}[)\]]", re.I),
    re.compile(rf"\bx\W{{1,4}}{_NUMBER}\W{{1,20}}y\W{{1,4}}{_NUMBER}", re.I),
    re.compile(rf"\[{_PAIR}\]"),
)
"""From the most explicit to the least: "point_2d": [1, 2], then x: 1, y: 2, then a bare [1, 2]."""

_SIDE = r"(?<!\d)(\d{1,4})(?!\d)"
_SIZES = (
    re.compile(rf"{_SIDE}(?: rows?| cells?)? ?(?:x|\xd7|by|\\times) ?{_SIDE}", re.I),
    re.compile(rf"{_SIDE} rows?\D{{1,30}}{_SIDE} col", re.I),
    re.compile(rf"rows?\W{{1,4}}{_SIDE}\W{{1,10}}col\w{{0,5}}\W{{1,4}}{_SIDE}", re.I),
)
"""As in 13x11, in "13 rows and 11 columns", and in "rows: 13, columns: 11"."""

_TYPES = {
    "wall": "wall",
    "floor": "floor",
    "open": "floor",
    "corridor": "floor",
    "path": "floor",
    "start": "start",
    "s": "start",
    "goal": "goal",
    "e": "goal",
    "end": "goal",
    "exit": "goal",
}
_TYPE = re.compile(
    rf"(?<![\w'\u2019])(?<!not )(?<!not a )({'|'.join(_TYPES)})\b(?: floor\b| \([se]\))?", re.I
)


def _plain(text: str) -> str:
    """Without markdown, LaTeX wrappers and the numbers of a list."""
    latex = r"\\(?:boxed|text\w{0,2}|mathrm|[A-Za-z]{0,12}arrow|to|mapsto)\b"
    text = re.sub(rf"```\w*\n|{latex}|</?answer>", " ", text)
    text = re.sub(r"(?im)^[ \t]{0,8}(?:step )?\d{1,4}[.):](?=\s)", "", text)
    return re.sub(r"[*_`$]", "", text)


def final_answer(text: str) -> str | None:
    """The paragraph after the last FINAL ANSWER."""
    markers = list(_FINAL.finditer(text))
    if not markers:
        return None
    rest = _plain(text[markers[-1].end() :])
    # A blank line after a colon does not end the paragraph.
    rest = re.sub(r":\s+", ": ", rest).strip()
    return re.split(r"\n[ \t\r]*\n", rest, maxsplit=1)[0]


def _final_or_whole(text: str) -> str:
    return final_answer(text) or _plain(text)


def listed_moves(text: str) -> str:
    """Letters, words or arrows: from the first move up to the next word that is none."""
    text = _SPOKEN.sub(lambda phrase: f" {_spoken_moves(phrase)} ", text)
    # A count beside a lone letter belongs to it, on the side where the answer puts its first.
    counted = _COUNT_THEN_LETTER if re.match(r"\W*\d", text) else _LETTER_THEN_COUNT
    text = counted.sub(r"\1\2", text)
    moves = ""
    for match in _WORD.finditer(text):
        if len(moves) == MAX_MOVES:
            break
        word = match[0].upper()
        if _spells_moves(word):
            moves += _expand_counts(word, limit=MAX_MOVES - len(moves))
        elif moves and word not in _BETWEEN_MOVES:
            break
    # Between letters an arrow is a separator. Alone, arrows are the moves.
    return moves or "".join(_ARROWS.get(sign, "") for sign in text[:MAX_MOVES])


def _spells_moves(word: str) -> bool:
    """As in RRD, R4D2 or 4R2D, with counts of up to four digits."""
    return bool(re.fullmatch(r"[0-9]*[UDLR][0-9UDLR]*", word)) and not re.search(r"\d{5}", word)


def _expand_counts(word: str, *, limit: int) -> str:
    """R2D and 2RD both give RRD, cut to `limit` moves."""
    if word[0].isdecimal():
        pattern = r"(?P<count>\d*)(?P<letter>\D)"
    else:
        pattern = r"(?P<letter>\D)(?P<count>\d*)"
    moves = ""
    for match in re.finditer(pattern, word):
        moves += match["letter"] * int(match["count"] or 1)
        if len(moves) >= limit:
            break
    return moves[:limit]


def _spoken_moves(phrase: re.Match[str]) -> str:
    count = (phrase["before"] or phrase["after"] or "1").lower()
    n_moves = int(count) if count.isdecimal() else _COUNTS.get(count, 1)
    return _WORDS.get(phrase["word"].lower(), "") * min(n_moves, _MAX_REPEATS)


def _cell(match: re.Match[str]) -> Cell:
    return int(match["row"]), int(match["column"])


def listed_runs(text: str) -> list[Run]:
    """Stretches such as `R (1,1) -> (1,5)`, with any arrow or none, up to any prose after them."""
    runs = [Run(None, [])]
    for part in _RUN_PART.finditer(text):
        if part["row"]:
            runs[-1].cells.append(_cell(part))
        elif direction := part["direction"]:
            runs.append(Run(_WORDS.get(direction.lower(), direction.upper()), []))
        elif part["end"]:
            runs.append(Run(None, []))
        elif part["word"].lower() not in _BETWEEN_RUNS and any(run.cells for run in runs):
            break
    return [run for run in runs if run.cells]


def prose_route(text: str, start: Cell, goal: Cell) -> Route:
    """Moves or waypoints from free prose: a string of letters, else listed cells, else words."""
    text = _final_or_whole(text)
    if move_strings := _MOVE_STRING.findall(text):
        return listed_moves(move_strings[-1])
    chain = _longest_chain(text, start)
    spoken = "".join(map(_spoken_moves, _SPOKEN.finditer(text)))[:MAX_MOVES]
    # Replies often name S and E, and perhaps a wall, before they give a route.
    between = [cell for cell in chain if cell not in (start, goal)]
    if len(between) > 1 or (len(chain) > 1 and not spoken):
        waypoints = chain[1:] if chain[0] == start else chain
        if between and waypoints[0] == goal:
            waypoints = waypoints[1:]
        return [Run(None, [start, *waypoints])]
    if spoken:
        return spoken
    has_words = re.search(r"[a-z]{2}", text)
    return "" if has_words else listed_moves(text)


def _longest_chain(text: str, start: Cell) -> list[Cell]:
    """The most cells that are named between two mentions of the start. Ties go to the later."""
    chains: list[list[Cell]] = [[]]
    for cell, _ in groupby(map(_cell, _CELL.finditer(text))):
        if cell == start:
            chains.append([])
        chains[-1].append(cell)
    return max(reversed(chains), key=len)


def points(text: str) -> list[Point]:
    """The (x, y) pairs of the last block that has any. JSON may be broken or cut off."""
    blocks = (final_answer(text) or text).replace("_", "").split("```")
    for pattern in _POINTS:
        for block in reversed(blocks):
            if pairs := pattern.findall(block):
                return [Point(float(x), float(y)) for x, y in pairs]
    return []


def cell_types(text: str, asked: list[Cell]) -> list[str | None]:
    """For each asked cell: by its coordinates if the reply repeats them, else in order."""
    text = re.sub(r"(?i)wall, floor, start,? (?:or|and) goal", "", _final_or_whole(text))
    # Splitting gives the opening, then a row, a column and the text that follows for each cell.
    opening, *pieces = _CELL.split(text)
    by_cell: dict[Cell, str | None] = {}
    for row, column, following in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        if types := _type_words(following):
            by_cell.setdefault((int(row), int(column)), types[0])
    # A type just before the first cell, as in "wall at (0,0)", shows that types come first.
    lead_in = _after_last(":", _after_last("\n", opening))
    if len(by_cell) > 1 and not _type_words(lead_in):
        return [by_cell.get(cell) for cell in asked]
    # Words in a sentence that leads up to the list are not answers.
    in_order = iter(_type_words(_after_last(":\n", text)) or _type_words(text))
    return [next(in_order, None) for _ in asked]


def _after_last(separator: str, text: str) -> str:
    return text.rsplit(separator, maxsplit=1)[-1]


def _type_words(text: str) -> list[str | None]:
    """Where some are written in capitals, as asked, the others are prose."""
    words = _TYPE.findall(text)
    capitals = [word for word in words if word.isupper() and len(word) > 1]
    is_prose = len(re.findall(r"[A-Za-z]{2,}", text)) > len(words) + 1
    if capitals and is_prose:
        words = capitals
    return [_TYPES.get(word.lower()) for word in words]


def grid_size(text: str) -> tuple[int, int] | None:
    """The last size that is stated, as rows and columns. One in brackets is an aside."""
    text = _final_or_whole(text)
    without_asides = re.sub(r"\([^()]{0,200}\)", "", text)
    for version in (without_asides, text):
        if sizes := [match for pattern in _SIZES for match in pattern.finditer(version)]:
            n_rows, n_columns = max(sizes, key=lambda match: match.end()).groups()
            return int(n_rows), int(n_columns)
    return None


def is_looping(text: str) -> bool:
    """Whether the text ends in one stretch repeated four or more times, over 100 characters."""
    tail = text.rstrip()[-2400:]
    for period in range(1, len(tail) // 4 + 1):
        span = max(4 * period, 100)
        if span <= len(tail) and tail[-span:-period] == tail[period - span :]:
            return True
    return False
