"""Writing a figure to disk."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def save(figure: "Figure", stem: str | os.PathLike[str]) -> None:
    """Write stem.png and stem.pdf."""
    Path(stem).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(f"{stem}.png", dpi=150)
    figure.set_layout_engine("none")
    figure.savefig(f"{stem}.pdf")
