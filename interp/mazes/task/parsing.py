"""Reading moves, cells, points and sizes out of what models really write.

Each reader settles on one reading from the text alone. None tries several to find one that passes.
"""

import re
from itertools import groupby

from interp.mazes.task.maze import Cell

MAX_MOVES = 20_000
Run = tuple[str | None, list[Cell]]
"""A direction, if one was written, and the cells that were listed with it."""

_FINAL = re.compile(
    r"final[ _*-]{0,4}answer[ \t*_`]{0,8}"
    r"(?:(?:is\b)?[ \t*_`]{0,8}[:=\uff1a]|is\b(?! correct)"
    r"|(?=\r?\n|(?-i:[UDLR]+\b)))",
    re.I,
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
_PAIR = rf"\s{{0,40}}{_NUMBER}\s{{0,40}},\s{{0,40}}{_NUMBER}\s{{0,40}}"
_POINTS = (
    re.compile(rf"point(?:2d)?\W{{0,6}}[(\[]{_PAIR}[)\]]", re.I),
    re.compile(rf"\bx\W{{1,4}}{_NUMBER}\W{{1,20}}y\W{{1,4}}{_NUMBER}", re.I),
    re.compile(rf"\[{_PAIR}\]"),
)
_TYPES = {"wall": "wall", "floor": "floor", "open": "floor", "corridor": "floor", "path": "floor"}
_TYPES |= {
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
    ends = [found.end() for found in _FINAL.finditer(text)]
    if not ends:
        return None
    rest = re.sub(r":\s+", ": ", _plain(text[ends[-1] :])).strip()
    return re.split(r"\n[ \t\r]*\n", rest, maxsplit=1)[0]


def listed_moves(text: str) -> str:
    """Letters, words or arrows: from the first move up to the next word that is none."""
    text, moves = _SPOKEN.sub(lambda found: f" {_spoken(found)} ", text), ""
    # A count beside a lone letter belongs to it, on the side where the answer puts its first.
    counted_first = re.match(r"\W*\d", text)
    before, after = (
        r"(\d) ?[x\xd7]? ?([udlr])\b",
        r"\b([udlr]) ?[x\xd7(]? ?(\d+\b)(?! ?(?:moves|steps))",
    )
    text = re.sub(before if counted_first else after, r"\1\2", text, flags=re.I)
    for token in re.finditer(r"(?<!['\u2019])\b[^\W_]+", text):
        word = token[0].upper()
        if len(moves) == MAX_MOVES:
            break
        if re.fullmatch(r"[0-9]*[UDLR][0-9UDLR]*", word) and not re.search(r"\d{5}", word):
            for pair in re.findall(r"(\d*)(\D)" if word[0].isdecimal() else r"(\D)(\d*)", word):
                count, letter = pair if word[0].isdecimal() else pair[::-1]
                moves += (letter * int(count or 1))[: MAX_MOVES - len(moves)]
        elif moves and word not in ("AND", "THEN", "MOVE", "GO"):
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


def prose_path(text: str, start: Cell, goal: Cell) -> str | list[Cell]:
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
    # Replies often name S and E, and perhaps a wall, before they give a route.
    between = [cell for cell in chain if cell not in (start, goal)]
    if len(between) > 1 or (len(chain) > 1 and not spoken):
        rest = chain[1:] if chain[0] == start else chain
        return [start, *(rest[1:] if rest[0] == goal and between else rest)]
    return spoken or (listed_moves(text) if not re.search(r"[a-z]{2}", text) else "")


def points(text: str) -> list[tuple[float, float]]:
    """The (x, y) pairs of the last block that has any. JSON may be broken or cut off."""
    blocks = (final_answer(text) or text).replace("_", "").split("```")
    readings = (pattern.findall(block) for pattern in _POINTS for block in reversed(blocks))
    return [(float(x), float(y)) for x, y in next(filter(None, readings), list[tuple[str, str]]())]


def cell_types(text: str, asked: list[Cell]) -> list[str | None]:
    """For each asked cell: by its coordinates if the reply repeats them, else in order."""
    text = re.sub(
        r"(?i)wall, floor, start,? (?:or|and) goal", "", final_answer(text) or _plain(text)
    )
    first, *rest = _CELL.split(text)
    named: dict[Cell, str | None] = {}
    for row, column, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if words := _type_words(after):
            named.setdefault((int(row), int(column)), words[0])
    if len(named) > 1 and not _type_words(first.rpartition("\n")[2].rpartition(":")[2]):
        return [named.get(cell) for cell in asked]
    # Words in a sentence that leads up to the list are not answers.
    in_order = _type_words(text.rpartition(":\n")[2]) or _type_words(text)
    return [*in_order, *[None] * len(asked)][: len(asked)]


def _type_words(text: str) -> list[str | None]:
    """Where some are written in capitals, as asked, the others are prose."""
    words = _TYPE.findall(text)
    capitals = [word for word in words if word.isupper() and len(word) > 1]
    is_prose = len(re.findall(r"[A-Za-z]{2,}", text)) > len(words) + 1
    return [_TYPES.get(word.lower()) for word in (capitals if capitals and is_prose else words)]


def grid_size(text: str) -> tuple[int, int] | None:
    """The last size that is stated, as rows and columns. One in brackets is an aside."""
    text, n = final_answer(text) or _plain(text), r"(?<!\d)(\d{1,4})(?!\d)"
    forms = (
        rf"{n}(?: rows?| cells?)? ?(?:x|\xd7|by|\\times) ?{n}",
        rf"{n} rows?\D{{1,30}}{n} col",
        rf"rows?\W{{1,4}}{n}\W{{1,10}}col\w{{0,5}}\W{{1,4}}{n}",
    )
    for own in (re.sub(r"\([^()]{0,200}\)", "", text), text):
        if found := [match for form in forms for match in re.finditer(form, own, re.I)]:
            last = max(found, key=lambda match: match.end())
            return int(last[1]), int(last[2])
    return None


def is_looping(text: str) -> bool:
    """Whether the text ends in one stretch repeated four or more times, over 100 characters."""
    tail = text.rstrip()[-2400:]
    for period in range(1, len(tail) // 4 + 1):
        span = max(4 * period, 100)
        if span <= len(tail) and tail[-span:-period] == tail[period - span :]:
            return True
    return False
