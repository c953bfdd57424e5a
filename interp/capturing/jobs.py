"""What a capture asks for, and the job that this makes of each example."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from caches import digest
from interp.edits import Edits
from interp.encoding.attended import attended, check_pattern_size
from interp.encoding.encoder import Encoder
from interp.encoding.patches import patch_rows, select_patches
from interp.encoding.rows import POOLS, PooledRows, pooled_rows, token_rows
from interp.encoding.selection import check_nothing_wanted_is_cut
from interp.errors import InputError, about, listed
from interp.examples import Example
from interp.layers import (
    PATTERN,
    Layer,
    Layers,
    StackName,
    Tokens,
    by_depth,
    choose_layers,
    stored_tokens,
)
from interp.models.architecture import Architecture
from interp.models.model import Model
from interp.rows.attended import Attended, Onto
from interp.rows.info import RowInfo
from interp.tracing.requests import Request, make_requests, n_needed, token_keys


@dataclass(frozen=True)
class Selection:
    """Which rows each example gives, at any site and layer."""

    tokens: str | list[int]
    pool: str | None
    edits: Edits = None
    onto: Onto | None = None
    """What attention patterns are summed onto."""
    n_pattern_heads: int = 0
    """In all the layers whose patterns are wanted."""


def make_selection(tokens: Tokens, pool: str | None, edits: Edits) -> Selection:
    if pool is not None and pool not in POOLS:
        raise InputError(f"There is no pool {pool!r}. Use {listed(POOLS)}, or none.")
    return Selection(stored_tokens(tokens), pool, edits)


def layers_by_site(
    architecture: Architecture, site: str | Sequence[str], layers: Layers, selection: Selection
) -> dict[str, list[Layer]]:
    """Each site gets those of `layers` that it has."""
    sites = [site] if isinstance(site, str) else sorted(site, key=lambda name: name == PATTERN)
    if len(sites) == 1 and layers is not None:
        architecture.choose_layers(sites[0], layers)
    available = {name: architecture.layers(name) for name in sites}
    stacks = {architecture.site(name).stack for name in sites}
    if "tower" in stacks and selection.tokens != "image":
        raise InputError("The vision site is captured for the tokens 'image'.")
    wanted = choose_layers(layers, by_depth(k for layers in available.values() for k in layers))
    chosen = {name: [k for k in available[name] if k in wanted] for name in sites}
    if chosen.get(PATTERN) == []:
        architecture.choose_layers(PATTERN, wanted)
    return {name: layers for name, layers in chosen.items() if layers}


@dataclass(frozen=True, eq=False)
class Job:
    """One example's rows in one stack."""

    request: Request
    stack: StackName
    key: str
    """The identity of the stored rows, given the cache's settings."""
    n_rows: int
    pooled: PooledRows | None
    attended: Attended | None = None
    """If its patterns are wanted."""
    onto: Float[Tensor, "place key"] | None = None

    @property
    def n_keys(self) -> int:
        """Of a stored row of its patterns."""
        if self.attended is None:
            return 0
        return len(self.attended.tokens if self.onto is None else self.onto)

    def even_pattern(self) -> Float[Tensor, " key"]:
        """The mean stored row of a head that attends equally to all the tokens that it sees."""
        assert self.attended
        positions = torch.from_numpy(self.request.positions)
        weight = torch.ones(len(positions))
        if self.pooled:
            pooling = self.pooled.pooling
            weight = pooling.source.bincount(pooling.weight, minlength=len(positions))
        last_seen = positions.clamp(min=self.request.prompt.n_bidirectional - 1)
        by_last = last_seen.bincount(weight / (last_seen + 1), len(self.attended.tokens))
        return (by_last.flip(0).cumsum(0).flip(0) / self.n_rows).float()

    def stored_rows(self, model: Model) -> RowInfo:
        return self.pooled.info if self.pooled else _read_rows(model, self.request, self.stack)


def make_jobs(
    encoder: Encoder, selection: Selection, examples: Sequence[Example], stack: StackName
) -> Iterator[Job]:
    requests = make_requests(encoder, examples, tokens=selection.tokens, edits=selection.edits)
    return (make_job(encoder, selection, request, stack) for request in requests)


def make_job(encoder: Encoder, selection: Selection, request: Request, stack: StackName) -> Job:
    model = encoder.model
    prompt = request.prompt
    if prompt.lost_reasoning:
        with about(prompt.example.title):
            check_nothing_wanted_is_cut(prompt, selection.tokens)
    content: list[object]
    keys = None
    onto = None
    with about(prompt.example.title):
        if stack == "tower":
            request = replace(request, positions=select_patches(model, prompt, "image", None))
            content = [[picture.digest for picture in prompt.pictures]]
            content += [digest(p.edit.effect, p.positions) for p in request.tower_edits]
        else:
            content = [token_keys(model.architecture, request), request.positions]
        if stack == "decoder" and selection.n_pattern_heads:
            n_keys = n_needed(model.architecture, request)
            check_pattern_size(len(request.positions), n_keys, selection.n_pattern_heads)
            keys = attended(encoder, prompt, n_keys)
        if keys and selection.onto:
            onto = keys.weights(selection.onto)
            content.append(onto)
        if selection.pool is None:
            return Job(request, stack, digest(*content), len(request.positions), None, keys, onto)
        rows = _read_rows(model, request, stack)
        pooled = pooled_rows(encoder, prompt, rows, tokens=selection.tokens, pool=selection.pool)
    pooling = pooled.pooling
    terms = torch.stack([pooling.target, pooling.source])
    key = digest(*content, terms, pooling.weight, torch.from_numpy(pooled.info.box))
    return Job(request, stack, key, pooling.n_pooled, pooled, keys, onto)


def _read_rows(model: Model, request: Request, stack: StackName) -> RowInfo:
    """The rows that the model gives, before any pooling."""
    if stack == "tower":
        return patch_rows(model, request.prompt)
    return token_rows(request.prompt, request.positions)
