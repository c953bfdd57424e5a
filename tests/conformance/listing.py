"""The table of decoders in the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
TREE_FILE = ROOT / "interp/models/tree_decoders.txt"
DOC = ROOT / "docs/models.md"
_TABLE = re.compile(r"\| Path \| Types \| Count \|\n(?:\|.*\n)+")
_HEADINGS = {
    "tree": "Shares prefixes",
    "kind": "Plain: some blocks are recurrent, convolutional, chunked or indexed",
    "plain": "Plain: the tree does not give its activations",
    "refused": "Refused, with the reason",
    "not built": "Untested, since it does not build small. It takes the plain path",
}


def heading(outcome):
    return _HEADINGS["kind" if "blocks of the kind" in outcome.reason else outcome.path]


def write_table(heading_of):
    lines = ["| Path | Types | Count |", "| --- | --- | --- |"]
    for name in _HEADINGS.values():
        types = [f"`{type}`" for type, found in heading_of.items() if found == name]
        lines.append(f"| {name} | {', '.join(types)} | {len(types)} |")
    DOC.write_text(_TABLE.sub("\n".join(lines) + "\n", DOC.read_text()))


def read_table():
    _, _, *lines = _TABLE.search(DOC.read_text())[0].splitlines()
    rows = [line.split(" | ") for line in lines]
    return {type: row[0][2:] for row in rows for type in re.findall("`(.+?)`", row[1])}
