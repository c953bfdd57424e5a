"""The logit lens (nostalgebraist, 2020): each layer, read by the model's vocabulary head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp import figures
from interp.arguments import ANSWER_LIST, NOTHING, REGIONS, SWITCH, TEXT, checked
from interp.cache.tables import BOX
from interp.encoding.encoder import Encoder
from interp.encoding.regions import region_positions
from interp.encoding.rows import pooled_rows, token_rows
from interp.errors import about
from interp.examples import Example
from interp.inference.choices import Answer
from interp.inference.spellings import check_open, first_token_spellings
from interp.inference.views import lens_example
from interp.layers import Layers, Regions, Tap, Tokens, choose_layers, describe, stored_tokens
from interp.models.model import Model
from interp.results.model_sources import examples_source, model_options, model_source
from interp.results.provenance import Provenance
from interp.results.result import Contents, Result
from interp.results.views import Shown
from interp.rows.regions import region_numbers
from interp.tracing.requests import make_requests
from interp.tracing.run import Runner

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_ROWS_AT_ONCE = 256
"""A vocabulary's logits take about 1 MB a row."""
_RULES = {"regions": REGIONS | SWITCH | NOTHING, "words": ANSWER_LIST | TEXT}


@checked(**_RULES)
def logit_lens(
    model: Model,
    example: Example,
    *,
    tokens: Tokens = "last",
    regions: Regions | bool = False,
    layers: Layers = None,
    top: int = 5,
    words: str | Sequence[Answer] | None = None,
) -> pd.DataFrame:
    """The `top` tokens when a layer goes straight through the final norm and the head.

    It has a line for each layer, rank and position, or with `regions` area-weighted region: those
    that are named, or with True all. With `words`, it follows the first token of each instead. That
    has a space before it or none, whichever gets more probability over all the lines.

    Columns:
        layer, position, region: Where the stream is read.
        word: With `words`, the one that is followed.
        rank, token, probability: A token of the vocabulary, and its rank from 1.
        image, thumbnail, x0, y0, x1, y1: Where a visual token lies.
    """
    taps = [Tap("residual", k) for k in choose_layers(layers, model.architecture.layers())]
    encoder = Encoder(model)
    by_region = regions is not None and regions is not False
    (request,) = make_requests(encoder, [example], tokens="image" if by_region else tokens)
    rows = token_rows(request.prompt, request.positions)
    pooling = None
    places = pd.DataFrame({"position": request.positions})
    with about(example.title):
        if by_region:
            pooling = pooled_rows(
                encoder, request.prompt, rows, tokens="image", pool="regions"
            ).pooling
            places = pd.DataFrame({"region": range(pooling.n_pooled)})
            if regions is not True:
                region_positions(request.prompt, regions)  # which refuses one that it lacks
                places = places.loc[np.unique(region_numbers(example.region_labels, regions))]
        elif (rows.image >= 0).any():
            places = places.assign(image=rows.image, thumbnail=rows.thumbnail)
            places[BOX] = rows.box
        elif isinstance(tokens, str) and tokens == "last":
            check_open(encoder, request.prompt)
    words = [words] if isinstance(words, str) else words
    followed = first_token_spellings(encoder, request.prompt, words) if words else None
    runner = Runner(encoder)
    (streams,) = runner.read([request], taps)
    tables = []
    for tap in taps:
        stream = pooling(streams[tap])[places["region"].tolist()] if pooling else streams[tap]
        normed = stream if tap.layer == "final" else runner.normed(stream)
        pieces = (runner.logits(x).softmax(-1) for x in normed.split(_ROWS_AT_ONCE))
        lines = pd.concat([_lines(x, top, followed) for x in pieces], ignore_index=True)
        of_lines = places.iloc[np.arange(len(places)).repeat(len(lines) // len(places))]
        tables.append(of_lines.reset_index(drop=True).join(lines).assign(layer=tap.layer))
    table = pd.concat(tables, ignore_index=True)
    if words and followed is not None:
        table = _in_likelier_spellings(table, words, followed)
    table["token"] = encoder.token_texts(table["token"].tolist())
    first = ["layer", places.columns[0], *table.filter(["word"]), "rank", "token", "probability"]
    return table[[*first, *places.columns[1:]]]


def _lines(
    probabilities: Float[Tensor, "place token"],
    top: int,
    followed: Int[np.ndarray, "word spelling"] | None,
) -> pd.DataFrame:
    """As many for each place."""
    if followed is None:
        values, ids = probabilities.topk(top)
        ranks = torch.arange(1, top + 1).expand_as(ids)
    else:
        ids = torch.from_numpy(followed).flatten().expand(len(probabilities), -1)
        values = probabilities[:, ids[0]]
        ranks = 1 + torch.stack([(probabilities > p[:, None]).sum(1) for p in values.T], dim=1)
    columns = {"rank": ranks, "token": ids, "probability": values}
    return pd.DataFrame({name: x.flatten().tolist() for name, x in columns.items()})


def _in_likelier_spellings(
    table: pd.DataFrame, words: Sequence[Answer], followed: Int[np.ndarray, "word spelling"]
) -> pd.DataFrame:
    lines = np.arange(len(table)).reshape(-1, *followed.shape)
    likelier = table["probability"].to_numpy()[lines].sum(0).argmax(1)
    chosen = table.iloc[lines[:, range(len(words)), likelier].ravel()]
    return chosen.assign(word=[str(word) for word in words] * len(lines)).reset_index(drop=True)


@dataclass(frozen=True, repr=False)
class Lens(Result):
    """The logit lens on one example. Its table is that of `logit_lens`."""

    table: pd.DataFrame
    """That of `logit_lens`."""
    title: str
    note: str
    example: Example
    shown: Shown
    provenance: Provenance

    @property
    def likeliest(self) -> pd.DataFrame:
        """The top token, or each word's rank, for each place (down) at each layer (across)."""
        place = "region" if "region" in self.table else "position"
        if "word" in self.table:
            return self.table.pivot_table(
                "rank", [place, "token"], "layer", "first", sort=False
            ).reset_index()
        best = self.table[self.table["rank"] == 1]
        quoted = best.assign(token=best["token"].map(repr))
        return quoted.pivot_table("token", place, "layer", "first", sort=False).reset_index()

    def contents(self) -> Contents:
        drawings = {"lens": self._draw}
        return Contents(
            self.title,
            [self.note],
            {"likeliest": self.likeliest},
            {"lens": self.table},
            drawings,
            examples=[self.shown],
            defined_by=[logit_lens],
        )

    def _draw(self) -> "Figure":
        return figures.lens(self.table, self.example)


@checked(**_RULES)
def lens_analysis(
    model: Model,
    example: Example,
    *,
    tokens: Tokens = "last",
    regions: Regions | bool = False,
    layers: Layers = None,
    top: int = 5,
    words: str | Sequence[Answer] | None = None,
) -> Lens:
    """`logit_lens` as a result, which prints a summary, draws itself and can be saved.

    `top` and `words` are as there.
    """
    chosen = choose_layers(layers, model.architecture.layers())
    table = logit_lens(
        model, example, tokens=tokens, regions=regions, layers=chosen, top=top, words=words
    )
    options = {
        "tokens": stored_tokens(tokens),
        "regions": regions,
        "layers": chosen,
        "top": top,
        "words": words,
    }
    encoder = Encoder(model)
    prompt = encoder.encode(example)
    sources = [model_source(model), examples_source([prompt])]
    return Lens(
        table,
        title="Logit lens",
        note=_finding(table, example),
        example=example,
        shown=lens_example(encoder, prompt, table),
        provenance=Provenance("lens", {**options, **model_options(model)}, sources),
    )


def _place_name(line: pd.Series) -> str:
    if pd.notna(line.get("x0")):
        x = (line.x0 + line.x1) / 2
        y = (line.y0 + line.y1) / 2
        return f"the visual token around x = {x:.0f}, y = {y:.0f}"
    return f"region {line['region']}" if "region" in line else f"position {line['position']}"


def _finding(table: pd.DataFrame, example: Example) -> str:
    if "word" not in table:
        place = "region" if "region" in table else "position"
        last = table[(table["rank"] == 1) & (table[place] == table[place].iloc[-1])]
        token = last["token"].iloc[-1]
        layers = describe(last["layer"][last["token"] == token].tolist())
        return (
            f"In the example {example.id}, the likeliest token at {_place_name(last.iloc[0])} "
            f"is {token!r} at these of the layers that were read: {layers}."
        )
    best = table.loc[table.groupby("word", sort=False)["rank"].idxmin()]
    ranks = (
        f"{line['rank']:,} for {line['word']} (as {line['token']!r}, at layer {line['layer']} and "
        f"{_place_name(line)})"
        for _, line in best.iterrows()
    )
    return f"In the example {example.id}, the best rank in the lens is {'; '.join(ranks)}."
