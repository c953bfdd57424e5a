"""Every prompt of the image study. $maze, $cells, $cell and $target are filled in."""

_STEPS = (
    "A step goes to the cell directly above, below, to the left or to the right. Diagonal steps "
    "are not allowed, and no step may enter a wall or leave the grid."
)
_PICTURE = (
    "Walls are drawn in black and corridors in white. You begin on the green cell with the letter "
    "S, and must get to the red cell with the letter E."
)
_AXES = (
    "A cell is named (row, column); where the picture has numbers, those at its left give the "
    "row and those above it the column."
)
_TYPED = (
    "In the grid, # stands for a wall and . for a corridor. You begin at S and must get to E. "
    "A cell is named (row, column), counting from zero at the top left."
)
_FORMATS = {
    "moves": (
        "Spell out the route with one letter for each step: U, D, L or R. Close your reply with "
        "one last line that looks like this:\nFINAL ANSWER: DDRRU"
    ),
    "runs": (
        "Break the route into straight stretches, and give each as its direction (U, D, L or R), "
        "its first cell and its last cell. They must join up, from S to E. Close your reply with "
        "one last line that looks like this:\nFINAL ANSWER: D (1,1) -> (4,1); R (4,1) -> (4,6)"
    ),
}
_SCALE = "x and y run from 0 at the picture's top left corner to 1000 at its bottom right."
_POINT = f'Reply with nothing but JSON such as [{{"point_2d": [x, y], "label": "..."}}]. {_SCALE}'

PROMPTS = {
    "system-text": f"Your task is to find the way through a grid maze.\n\n{_TYPED} {_STEPS}",
    "system-image": (
        f"Your task is to find the way through a pictured maze.\n\n{_PICTURE} {_AXES} {_STEPS}"
    ),
    **{
        f"solve-text-{name}": f"$maze\n\n{_TYPED} {_STEPS}\n\nWhich route leads from S to E? {how}"
        for name, how in _FORMATS.items()
    },
    **{
        f"solve-image-{name}": f"{_PICTURE} {_STEPS}\n\nWhich route leads from S to E? {how}"
        for name, how in _FORMATS.items()
    },
    "minimal-text": "$maze\n\nHow do I get from S to E? Be brief.",
    "minimal-image": "How do I get from S to E? Be brief.",
    "lookup": (
        "The maze's rows and columns are numbered. What is at each of these (row, column) "
        "positions?\n$cells\n\nAnswer in that order, a word for each: WALL, FLOOR, START or GOAL."
    ),
    "size": (
        "Including its outer wall, what is the size of this maze in cells? Answer briefly, as "
        "rows x columns."
    ),
    "point-marker": f"Where is the middle of the cell marked $target? {_POINT}",
    "point-cell": (
        f"Where is the middle of the cell at (row, column) $cell, counting from zero? {_POINT}"
    ),
    "points": (
        "Mark the route from S to E with a point in the middle of every cell on it, in order. "
        f'Reply with nothing but a JSON list of {{"point_2d": [x, y]}} objects. {_SCALE}'
    ),
    "polyline": (
        "Draw the route from S to E as a line through the middle of S, of each corner and of E, "
        'in that order. Reply with nothing but a JSON list of {"point_2d": [x, y]} objects. '
        + _SCALE
    ),
}
