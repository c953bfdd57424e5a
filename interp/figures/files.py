"""Writing a figure to disk."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from interp.arguments import PATH, checked, of_class

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@checked(figure=of_class("Figure", "a matplotlib figure"), stem=PATH)
def save(figure: "Figure", stem: str | os.PathLike[str]) -> None:
    """Write stem.png and stem.pdf."""
    Path(stem).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(f"{stem}.png", dpi=150)
    figure.set_layout_engine("none")
    figure.savefig(f"{stem}.pdf")
