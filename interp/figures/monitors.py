"""How soon in a text a probe knows its class."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from interp.arguments import TABLE, checked
from interp.figures.annotations import record_curve, set_caption
from interp.figures.style import COLOURS, panels, styled


@styled
@checked(curve=TABLE)
def monitor(curve: pd.DataFrame) -> Figure:
    """Accuracy and AUROC by the number of tokens read, from the `curve` of a `Monitor`."""
    figure, ((left, right),) = panels(1, 2, (3.2, 2.8))
    n_tokens = curve["n_tokens"]
    scores = (
        (left, "Accuracy", ["accuracy", "low", "high"], "majority", curve["majority"]),
        (right, "AUROC", ["auroc", "auroc_low", "auroc_high"], "chance", [0.5] * len(curve)),
    )
    for axes, name, columns, baseline_name, baseline in scores:
        value, low, high = (curve[column] for column in columns)
        axes.plot(n_tokens, value, "o-", markersize=3, color=COLOURS[0], label="probe")
        axes.fill_between(n_tokens, low, high, color=COLOURS[0], alpha=0.18, lw=0)
        axes.plot(n_tokens, baseline, "--", color=COLOURS[-1], label=baseline_name)
        record_curve(axes, "probe", n_tokens, value, low, high)
        record_curve(axes, baseline_name, n_tokens, baseline)
        axes.set(xlabel="Tokens read", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    set_caption(
        figure,
        "How well the probe tells the class of a held-out text from its first tokens. A text that "
        "has ended keeps its last score. Bands are 95% intervals over groups.",
    )
    return figure
