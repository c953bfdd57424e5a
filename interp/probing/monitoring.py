"""A probe that reads a text token by token, and how soon it knows the text's class."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from caches import digest
from interp import figures
from interp.arguments import CLASS, checked, of_class
from interp.cache.reading import Cache, Record
from interp.display import counted, with_interval
from interp.errors import InputError, listed
from interp.probing import targets
from interp.probing.heads import Head
from interp.results import views
from interp.results.provenance import Provenance, cache_sources, subset_option
from interp.results.result import Contents, Result
from interp.text import Json, Label
from probes import metrics

_CHUNK_ROWS = 2**14
_MAX_STEPS = 48
_N_SHOWN = 6
_Probabilities = Float[Tensor, "token class"]


@dataclass(frozen=True, repr=False)
class Monitor(Result):
    """A probe's output along each text.

    Columns:
        id, group, position, token_text: The token.
        n_tokens: How many of the text's tokens have been read.
        probability: The probe's probability of the class, on this token alone.
        running: The same on the mean of the tokens so far.
        held_out: Whether the probe has not seen the text's group.
        accuracy, low, high: Of `running`, with a 95% interval over groups.
        auroc, auroc_low, auroc_high: The area under its ROC curve, likewise.
        majority: The accuracy of always giving the commonest class.
        n_examples: How many texts are held out and have the label.
    """

    table: pd.DataFrame
    """A line for each token."""
    curve: pd.DataFrame
    """A line for each number of tokens. It is empty if no held-out text has the label."""
    legend: str
    cache: Cache
    provenance: Provenance

    def contents(self) -> Contents:
        examples = self._extremes()
        drawings = {"monitor": partial(figures.monitor, self.curve)} if len(self.curve) else {}
        for end, record in (("highest", examples[-1]), ("lowest", examples[0])):
            values = self._tokens(record)["running"].to_numpy()
            drawings[f"{end}-scoring-text"] = partial(
                figures.token_values,
                self.cache,
                record.id,
                values,
                legend=f"{self.legend}, so far",
                limits=(0, 1),
            )
        return Contents(
            f"{self.legend}, token by token",
            [self._finding()],
            {"curve": self.curve} if len(self.curve) else {},
            {"tokens": self.table},
            drawings,
            examples=[*map(self._shown, examples)],
        )

    def _finding(self) -> str:
        if self.curve.empty:
            return "No held-out text has the label, so the probe's accuracy here is unknown."
        first = self.curve.iloc[0]
        last = self.curve.iloc[-1]
        after_one, after_all = (with_interval(x.accuracy, x.low, x.high) for x in (first, last))
        return (
            f"On {counted(int(last.n_examples), 'held-out text')}, accuracy is {after_one} after "
            f"one token, and {after_all} after all. The commonest class gives {last.majority:.3f}."
        )

    def _extremes(self) -> list[Record]:
        """A few from the lowest last score to the highest, and held-out ones if there are any."""
        last = self.table.drop_duplicates("id", keep="last").sort_values("running")
        ids = last["id"][last["held_out"] | ~last["held_out"].any()].tolist()
        return [self.cache.example(ids[n]) for n in views.evenly_spaced(len(ids), _N_SHOWN)]

    def _tokens(self, record: Record) -> pd.DataFrame:
        return self.table[self.table["id"] == record.id]

    def _shown(self, record: Record) -> views.Shown:
        tokens = self._tokens(record)
        example_views = [
            views.value_view(
                self.legend,
                "Probability",
                part,
                tokens[["running", "probability"]].to_numpy().T[None],
                option_name="Read from",
                options=["The tokens so far", "This token alone"],
                is_probability=True,
                note=f"{self.cache.model_name}.",
            )
            for part in views.token_parts(tokens, None)
        ]
        return views.of_record(record, None, example_views)


@checked(head=of_class("Head", "a Head, such as probes.best"), of=CLASS)
def monitor(head: Head, cache: Cache, of: Label | None = None) -> Monitor:
    """Follow a classifier's probability of the class `of` along each example's stored tokens.

    `head` was fitted on such tokens, or on their mean. After each token it is given the mean of
    those so far, which leaves out position 0 once there are others. With two classes, `of` is by
    default the second. Accuracy counts only examples whose group the head has not seen.
    """
    classes = list(head.classes or ())
    if not classes or head.query is not None or head.pool not in (None, "mean"):
        raise InputError(
            "head must be a classifier that was fitted on tokens, or with pool='mean'."
        )
    if cache.settings["pool"] or cache.stack != "decoder" or cache.settings["tokens"] == "image":
        raise InputError("The cache must hold the tokens of a text: capture them with no pool.")
    if changes := head.differences(cache):
        raise InputError(f"The head was fitted on rows with other {'; '.join(changes)}.")
    of = classes[1] if of is None and len(classes) == 2 else of
    if of not in classes:
        raise InputError(f"of must be one of {listed(classes)}.")
    cache = cache.at(head.spec.site)
    by_chunk = [_probabilities(head, chunk) for chunk in cache.chunks(_CHUNK_ROWS)]
    alone, running = (torch.cat(parts) for parts in zip(*by_chunk, strict=True))
    held_out = head.held_out(cache)

    table = cache.table()[["id", "group", "position", "token_text"]]
    table = table.assign(
        n_tokens=table.groupby("id").cumcount() + 1,
        probability=alone[:, classes.index(of)].numpy(),
        running=running[:, classes.index(of)].numpy(),
        held_out=table["id"].isin([record.id for record in held_out.examples]),
    )
    options: dict[str, Json] = {
        "head": digest(head.weight)[:8],
        "layer": head.layer,
        "of": of,
        "examples": subset_option(cache),
    }
    provenance = Provenance("monitor", options, cache_sources([cache]))
    legend = f"Probability of {head.target} = {of}"
    return Monitor(table, _curve(head, held_out, table, running), legend, cache, provenance)


def _probabilities(head: Head, cache: Cache) -> tuple[_Probabilities, _Probabilities]:
    """On each token, and on the mean of its example's tokens up to it."""
    x = cache.vectors(head.layer).flatten(1)
    counts = torch.from_numpy(~cache.at_first_token()).float()[:, None]
    means = []
    for rows, is_counted in zip(x.split(cache.n_rows), counts.split(cache.n_rows), strict=True):
        n_counted = is_counted.cumsum(0)
        means.append(torch.where(n_counted > 0, (rows * is_counted).cumsum(0) / n_counted, rows))
    return head(x), head(torch.cat(means))


def _curve(
    head: Head, held_out: Cache, tokens: pd.DataFrame, running: _Probabilities
) -> pd.DataFrame:
    scored = held_out.select(lambda record: record.labels.get(head.target) is not None)
    if not len(scored):
        return pd.DataFrame()
    examples = targets.labelled(scored, head.target, "mean")
    y = examples.encoded_for(head.classes)
    is_first = (tokens["n_tokens"] == 1) & tokens["id"].isin(examples.table["id"])
    first_rows = np.flatnonzero(is_first)
    lengths = np.array(scored.select(examples.table["id"]).n_rows)
    lines = []
    for n_tokens in _steps(int(lengths.max())):
        outputs = running[first_rows + lengths.clip(max=n_tokens) - 1]
        accuracy = metrics.score(outputs, y, examples.groups, classify=True)
        auroc = metrics.auroc(outputs, y, examples.groups)
        lines.append([n_tokens, *accuracy, *auroc])
    columns = ["n_tokens", "accuracy", "low", "high", "auroc", "auroc_low", "auroc_high"]
    majority = float((y > 0).float().mean(0).max())
    return pd.DataFrame(lines, columns=columns).assign(majority=majority, n_examples=len(y))


def _steps(longest: int) -> Sequence[int]:
    if longest <= _MAX_STEPS:
        return range(1, longest + 1)
    return np.unique(np.geomspace(1, longest, _MAX_STEPS).round().astype(int)).tolist()
