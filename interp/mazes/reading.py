"""Reading moves, cells, points and sizes out of what models really write.

Each reader settles on one reading from the text alone. None tries several to find one that passes.
"""

import re
from itertools import groupby

from interp.mazes.maze import Cell

MAX_MOVES = 20_000
Run = tuple[str | None, list[Cell]]
"""A direction, if one was written, and the cells that were listed with it."""

_FINAL = re.compile(
    r"final[ _*-]{0,4}answer[ \t*_`]{0,8}(?:is\b)?[ \t*_`]{0,8}[:=\uff1a]"
    r"|^[ \t#*_>`-]{0,12}final[ _]?answer\b(?: is\b)?",
    re.I | re.M,
)
_CELL = re.compile(
    r"[(\[] ?(?:r(?:ow)? ?)?(-?\d{1,6}) ?, {0,3}(?:c(?:ol(?:umn)?)? ?)?(-?\d{1,6}) ?[)\]]", re.I
)
_ARROWS = {"↑": "U", "⬆": "U", "→": "R", "➡": "R", "↓": "D", "⬇": "D", "←": "L", "⬅": "L"}
_WORDS = {"up": "U", "north": "U", "right": "R", "east": "R"}
_WORDS |= {"down": "D", "south": "D", "left": "L", "west": "L"}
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
_NUMBER = r"(-?\d{1,9}(?:\.\d{1,20})?)"
_POINT = re.compile(
    rf"\[\s*{_NUMBER}\s*,\s*{_NUMBER}\s*\]|\bx\W{{1,4}}{_NUMBER}\W{{1,20}}y\W{{1,4}}{_NUMBER}"
)
_TYPES = {"wall": "wall", "floor": "floor", "open": "floor", "corridor": "floor", "start": "start"}
_TYPES |= {"s": "start", "goal": "goal", "e": "goal", "end": "goal", "exit": "goal"}
_TYPE = re.compile(rf"(?<![\w'\u2019])({'|'.join(_TYPES)})\b(?: floor\b| \([se]\))?", re.I)


def _plain(text: str) -> str:
    """Without markdown, LaTeX wrappers and the numbers of a list."""
    text = re.sub(
        r"```\w*\n|\\(?:boxed|text\w{0,2}|mathrm|rightarrow|to)\b|</?[a-z]{4,12}>", " ", text
    )
    text = re.sub(r"(?im)^[ \t]{0,8}(?:step )?\d{1,4}[.):](?=\s)", "", text)
    return re.sub(r"[*_`$]", "", text)


def final_answer(text: str) -> str | None:
    """The paragraph after the last FINAL ANSWER."""
    ends = [found.end() for found in _FINAL.finditer(text)]
    return (
        re.split(r"\n[ \t\r]*\n", _plain(text[ends[-1] :]).strip(), maxsplit=1)[0] if ends else None
    )


def listed_moves(text: str) -> str:
    """Letters, words or arrows at the start of the text, up to the first word that is no move."""
    text, moves = _SPOKEN.sub(lambda found: f" {_spoken(found)} ", text), ""
    text = re.sub(r"(?i)(?<=[udlr]) ?[x\xd7] ?(?=\d)", "", text)
    for token in re.finditer(r"[^\W_]+", text):
        word = token[0].upper()
        if re.fullmatch(r"[0-9]*[UDLR][0-9UDLR]*", word) and not re.search(r"\d{5}", word):
            counted_first = word[0].isdecimal()
            for pair in re.findall(r"(\d*)(\D)" if counted_first else r"(\D)(\d*)", word):
                count, letter = pair if counted_first else pair[::-1]
                moves += (letter * int(count or 1))[: MAX_MOVES - len(moves)]
        elif word not in ("AND", "THEN", "S", "MOVE", "GO"):
            text = text[: token.start()]
            break
    # Between letters an arrow is a separator. Alone, arrows are the moves.
    return moves or "".join(_ARROWS.get(sign, "") for sign in text[:MAX_MOVES])


def _spoken(found: re.Match[str]) -> str:
    count = (found["before"] or found["after"] or "1").lower()
    n_moves = int(count) if count.isdecimal() else _COUNTS.get(count, 1)
    return _WORDS.get(found["word"].lower(), "") * min(n_moves, 200)


def cells(text: str) -> list[Cell]:
    return [(int(row), int(column)) for row, column in _CELL.findall(text)]


def listed_runs(text: str) -> list[Run]:
    """Stretches such as `R (1,1) -> (1,5)`, with any arrow or none, up to any prose after them."""
    runs: list[Run] = [(None, [])]
    way = rf"\b(?P<way>[udlr]|{'|'.join(_WORDS)})\b"
    pattern = rf"{_CELL.pattern}|{way}|(?P<end>[;\n])|(?P<prose>[a-z]{{3,}})"
    for found in re.finditer(pattern, text, re.I | re.A):
        if found["prose"] and found["prose"].lower() not in ("from", "then", "and", "run", "move"):
            if any(own for _, own in runs):
                break
        elif found["way"] or found["end"]:
            word = found["way"] or ""
            runs.append((_WORDS.get(word.lower(), word.upper()) or None, []))
        elif found[1]:
            runs[-1][1].append((int(found[1]), int(found[2])))
    return [run for run in runs if run[1]]


def prose_path(text: str, start: Cell) -> str | list[Cell]:
    """Moves or waypoints from free prose: a string of letters, else listed cells, else words."""
    text = final_answer(text) or _plain(text)
    if strings := re.findall(r"\b[UDLR](?:[ ,>→-]{0,4}[UDLR]){3,}\b(?! ?\()", text):
        return listed_moves(strings[-1])
    chains: list[list[Cell]] = [[]]
    for cell, _ in groupby(cells(text)):
        if cell == start:
            chains.append([])
        chains[-1].append(cell)
    chain = max(reversed(chains), key=len)
    spoken = "".join(map(_spoken, _SPOKEN.finditer(text)))[:MAX_MOVES]
    # Two cells are mostly just S and E being named.
    if len(chain) > 2 or (len(chain) == 2 and not spoken):
        return chain if chain[0] == start else [start, *chain]
    return spoken or listed_moves(text)


def points(text: str) -> list[tuple[float, float]]:
    """The (x, y) pairs of the last block that has any. JSON may be broken or cut off."""
    blocks = [_POINT.findall(block) for block in (final_answer(text) or text).split("```")]
    found: list[tuple[str, ...]] = next((block for block in reversed(blocks) if block), [])
    return [(float(a or c), float(b or d)) for a, b, c, d in found]


def cell_types(text: str, asked: list[Cell]) -> list[str | None]:
    """For each asked cell: by its coordinates if the reply repeats them, else in order."""
    text = re.sub(
        r"(?i)wall, floor, start,? (?:or|and) goal", "", final_answer(text) or _plain(text)
    )
    first, *rest = _CELL.split(text)
    named = {
        (int(row), int(column)): _TYPES.get(word[1].lower())
        for row, column, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True)
        if (word := _TYPE.search(after))
    }
    in_order = [_TYPES.get(word.lower()) for word in _TYPE.findall(text)]
    word_first = _TYPE.search(first.rpartition("\n")[2]) is not None
    if named and not word_first and (len(named) > 1 or len(in_order) == 1):
        return [named.get(cell) for cell in asked]
    return [*in_order, *[None] * len(asked)][: len(asked)]


def grid_size(text: str) -> tuple[int, int] | None:
    """The last size that is stated, as rows and columns."""
    text, n = final_answer(text) or _plain(text), r"(?<!\d)(\d{1,4})(?!\d)"
    forms = (
        rf"{n}(?: rows?)? ?(?:x|\xd7|by|\\times) ?{n}",
        rf"{n} rows?\D{{1,30}}{n} col",
        rf"rows?\W{{1,4}}{n}\W{{1,10}}col\w{{0,5}}\W{{1,4}}{n}",
    )
    found = [match for form in forms for match in re.finditer(form, text, re.I)]
    last = max(found, key=lambda match: match.end(), default=None)
    return last and (int(last[1]), int(last[2]))


def is_looping(text: str) -> bool:
    """Whether the text ends in one stretch repeated four or more times, over 100 characters."""
    tail = text.rstrip()[-2400:]
    for period in range(1, len(tail) // 4 + 1):
        span = max(4 * period, 100)
        if span <= len(tail) and tail[-span:-period] == tail[period - span :]:
            return True
    return False
