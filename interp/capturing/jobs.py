"""What a capture asks for, and the job that this makes of each example."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from caches import digest
from interp.edits import Edits
from interp.encoding.encoder import Encoder
from interp.encoding.rows import POOLS, PooledRows, patch_rows, pooled_rows, token_rows
from interp.encoding.selection import check_nothing_wanted_is_cut
from interp.errors import InputError, about, listed
from interp.examples import Example
from interp.layers import Layer, Layers, StackName, Tokens, by_depth, choose_layers, stored_tokens
from interp.models.architecture import Architecture
from interp.models.model import Model
from interp.rows.identity import RowIds, numbered_ids, pooled_ids, prefix_ids
from interp.rows.info import RowInfo
from interp.tracing.requests import Request, make_requests, token_keys


@dataclass(frozen=True)
class Selection:
    """Which rows each example gives, at any site and layer."""

    tokens: str | list[int]
    pool: str | None
    edits: Edits = None


def make_selection(tokens: Tokens, pool: str | None, edits: Edits) -> Selection:
    if pool is not None and pool not in POOLS:
        raise InputError(f"There is no pool {pool!r}. Use {listed(POOLS)}, or none.")
    return Selection(stored_tokens(tokens), pool, edits)


def layers_by_site(
    architecture: Architecture, site: str | Sequence[str], layers: Layers, selection: Selection
) -> dict[str, list[Layer]]:
    """Each site gets those of `layers` that it has."""
    sites = [site] if isinstance(site, str) else list(site)
    available = {name: architecture.layers(name) for name in sites}
    stacks = {architecture.site(name).stack for name in sites}
    if "tower" in stacks and (selection.tokens != "image" or selection.edits):
        raise InputError("The vision site is captured for the tokens 'image', with no edits.")
    wanted = choose_layers(layers, by_depth(k for layers in available.values() for k in layers))
    chosen = {name: [k for k in available[name] if k in wanted] for name in sites}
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

    def stored_rows(self, model: Model) -> RowInfo:
        return self.pooled.info if self.pooled else _read_rows(model, self.request, self.stack)

    def row_ids(self, model: Model) -> RowIds:
        if self.stack == "tower":
            return numbered_ids(self.key, self.n_rows)
        ids = prefix_ids(token_keys(model.architecture, self.request))[self.request.positions]
        return pooled_ids(self.pooled.pooling, ids) if self.pooled else ids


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
    if stack == "tower":
        content = [[picture.digest for picture in prompt.pictures]]
    else:
        content = [token_keys(model.architecture, request), request.positions]
    if selection.pool is None:
        n_rows = len(patch_rows(model, prompt) if stack == "tower" else request.positions)
        return Job(request, stack, digest(*content), n_rows, None)
    with about(prompt.example.title):
        rows = _read_rows(model, request, stack)
        pooled = pooled_rows(encoder, prompt, rows, tokens=selection.tokens, pool=selection.pool)
    pooling = pooled.pooling
    terms = torch.stack([pooling.target, pooling.source])
    key = digest(*content, terms, pooling.weight, torch.from_numpy(pooled.info.box))
    return Job(request, stack, key, pooling.n_pooled, pooled)


def _read_rows(model: Model, request: Request, stack: StackName) -> RowInfo:
    """The rows that the model gives, before any pooling."""
    if stack == "tower":
        return patch_rows(model, request.prompt)
    return token_rows(request.prompt, request.positions)
