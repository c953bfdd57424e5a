"""The logit lens (nostalgebraist, 2020): each layer, read by the model's vocabulary head."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from interp.arguments import NOTHING, REGIONS, SWITCH, checked
from interp.encoding.encoder import Encoder
from interp.encoding.regions import region_numbers, region_positions
from interp.encoding.rows import pooled_rows, token_rows
from interp.errors import about
from interp.examples import Example
from interp.inference.spellings import check_open
from interp.layers import Layers, Regions, Tap, Tokens, choose_layers, stored_tokens
from interp.models.model import Model
from interp.results.model_sources import examples_source, model_options, model_source
from interp.results.provenance import Provenance
from interp.results.result import Contents, Result
from interp.tracing.requests import make_requests
from interp.tracing.run import Runner

_ROWS_AT_ONCE = 256
"""A vocabulary's logits take about 1 MB a row."""


@checked(regions=REGIONS | SWITCH | NOTHING)
def logit_lens(
    model: Model,
    example: Example,
    *,
    tokens: Tokens = "last",
    regions: Regions | bool = False,
    layers: Layers = None,
    top: int = 5,
) -> pd.DataFrame:
    """The likeliest tokens when a layer goes straight through the final norm and the head.

    It has a line for each layer, rank and position, or with `regions` area-weighted region:
    those with these numbers, or with True all.
    """
    taps = [Tap("residual", k) for k in choose_layers(layers, model.architecture.layers())]
    encoder = Encoder(model)
    by_region = regions is not None and regions is not False
    (request,) = make_requests(encoder, [example], tokens="image" if by_region else tokens)
    pooling = None
    places = request.positions
    with about(example.title):
        if by_region:
            rows = token_rows(request.prompt, request.positions)
            pooled = pooled_rows(encoder, request.prompt, rows, tokens="image", pool="regions")
            pooling = pooled.pooling
            places = np.arange(pooling.n_pooled)
            if regions is not True:
                region_positions(request.prompt, regions)  # which refuses a number that it lacks
                places = np.unique(region_numbers(example, regions))
        elif isinstance(tokens, str) and tokens == "last":
            check_open(encoder, request.prompt)
    runner = Runner(encoder)
    (streams,) = runner.read([request], taps)
    tables = []
    for tap in taps:
        stream = pooling(streams[tap])[places] if pooling else streams[tap]
        normed = stream if tap.layer == "final" else runner.engine.normed(stream)
        best = [runner.logits(x).softmax(-1).topk(top) for x in normed.split(_ROWS_AT_ONCE)]
        token_ids = torch.cat([part.indices for part in best]).flatten().tolist()
        table = {
            "layer": tap.layer,
            "region" if by_region else "position": places.repeat(top),
            "rank": np.tile(np.arange(1, top + 1), len(places)),
            "token": encoder.token_texts(token_ids),
            "probability": torch.cat([part.values for part in best]).flatten().tolist(),
        }
        tables.append(pd.DataFrame(table))
    return pd.concat(tables, ignore_index=True)


@dataclass(frozen=True, repr=False)
class Lens(Result):
    table: pd.DataFrame
    """That of `logit_lens`."""
    title: str
    note: str
    provenance: Provenance

    @property
    def likeliest(self) -> pd.DataFrame:
        """The top token of each place (down) at each layer (across)."""
        place = "region" if "region" in self.table else "position"
        best = self.table[self.table["rank"] == 1]
        quoted = best.assign(token=best["token"].map(repr))
        return quoted.pivot_table(
            "token", place, "layer", aggfunc="first", sort=False
        ).reset_index()

    def contents(self) -> Contents:
        return Contents(
            self.title, [self.note], {"likeliest": self.likeliest}, {"lens": self.table}
        )


@checked(regions=REGIONS | SWITCH | NOTHING)
def lens_analysis(
    model: Model,
    example: Example,
    *,
    tokens: Tokens = "last",
    regions: Regions | bool = False,
    layers: Layers = None,
    top: int = 5,
) -> Lens:
    """`logit_lens` as a result, which prints a summary and can be saved for a report."""
    chosen = choose_layers(layers, model.architecture.layers())
    table = logit_lens(model, example, tokens=tokens, regions=regions, layers=chosen, top=top)
    options = {"tokens": stored_tokens(tokens), "regions": regions, "layers": chosen, "top": top}
    sources = [model_source(model), examples_source([Encoder(model).encode(example)])]
    return Lens(
        table,
        title=f"Lens: {model.name}",
        note=f"The likeliest token by layer in {example.id}.",
        provenance=Provenance("lens", {**options, **model_options(model)}, sources),
    )
