"""What a capture asks for, and the work that this makes of each example."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from caches import Block, digest
from interp.edits import Edits, Tokens
from interp.encoding import selection
from interp.encoding.prompts import Encoder, Prompt
from interp.encoding.selection import POOLS, Rows
from interp.errors import InputError, about, listed
from interp.examples import Example
from interp.layers import Layer, Tap, choose_layers, site_layers
from interp.models.hardware import dtype_name
from interp.models.model import Model
from interp.tracing.requests import Request, token_keys


@dataclass(frozen=True)
class Spec:
    tokens: Tokens
    pool: str | None
    layers: dict[str, list[Layer]]
    """By site."""
    edits: Edits = None

    @property
    def taps(self) -> list[Tap]:
        return [(site, layer) for site, layers in self.layers.items() for layer in layers]

    def width(self, model: Model) -> int:
        return int(model.config.vision_config.hidden_size if self.in_tower else model.d_model)

    @property
    def in_tower(self) -> bool:
        return "vision" in self.layers


def make_spec(
    model: Model,
    tokens: Tokens,
    layers: Any,
    site: str | Sequence[str],
    pool: str | None,
    edits: Edits,
) -> Spec:
    sites, n_blocks = [site] if isinstance(site, str) else list(site), model.n_layers
    if pool is not None and pool not in POOLS:
        raise InputError(f"There is no pool {pool!r}. Use {listed(POOLS)}, or none.")
    if "vision" in sites:
        if not (model.vision and model.vision.tower):
            raise InputError(f"The layout of a vision tower is not known for {model.name}.")
        if len(sites) > 1 or tokens != "image" or edits:
            raise InputError("The vision site is captured alone, for tokens 'image', unedited.")
        tower = model.config.vision_config
        n_blocks = getattr(tower, "depth", None) or tower.num_hidden_layers
    available = {name: site_layers(name, n_blocks) for name in sites}
    wanted = choose_layers(layers, max(available.values(), key=len, default=[]))
    chosen = {name: [k for k in own if k in wanted] for name, own in available.items()}
    if not isinstance(tokens, str):
        tokens = torch.as_tensor(tokens).reshape(-1).tolist()
    return Spec(tokens, pool, {name: own for name, own in chosen.items() if own}, edits)


@dataclass(frozen=True, eq=False)
class Job:
    request: Request
    key: str
    """The identity of the stored rows, given the cache's settings."""
    n_rows: int
    pooled: tuple[Tensor, Rows] | None

    def token_rows(self, encoder: Encoder, spec: Spec) -> Rows:
        if spec.in_tower:
            return selection.patch_rows(encoder, self.request.prompt)
        return selection.token_rows(self.request.prompt, self.request.rows)


def make_jobs(encoder: Encoder, spec: Spec, examples: Sequence[Example]) -> Iterator[Job]:
    return (_job(encoder, spec, prompt) for prompt in encoder.encode_all(examples))


def _job(encoder: Encoder, spec: Spec, prompt: Prompt) -> Job:
    with about(prompt.example.title):
        at = selection.positions(encoder, prompt, spec.tokens)
        request = Request(prompt, at, selection.place_edits(encoder, prompt, spec.edits))
        content: list[Any] = [token_keys(encoder.model, request), at]
        rows = None
        if spec.in_tower:
            content, rows = (
                [[p.digest for p in prompt.pictures]],
                selection.patch_rows(encoder, prompt),
            )
        if not spec.pool:
            return Job(request, digest(*content), len(rows or at), None)
        rows = rows or selection.token_rows(prompt, at)
        weights, pooled = selection.pooling(encoder, prompt, rows, spec.tokens, spec.pool)
        sparse = weights.to_sparse()
        key = digest(*content, sparse.indices(), sparse.values(), pooled.box)
        return Job(request, key, len(pooled), (sparse, pooled))


def compute(encoder: Encoder, spec: Spec, jobs: Sequence[Job]) -> Iterator[Block]:
    """Run the jobs, and yield their rows a pass at a time."""
    from interp.tracing.run import Runner

    runner, requests = Runner(encoder), [job.request for job in jobs]
    if spec.in_tower:
        layers = [int(layer) for layer in spec.layers["vision"]]
        towers = runner.tower.layers([request.prompt for request in requests], layers)
        finished = (([index], rows) for index, rows in enumerate(towers))
    else:
        finished = runner.run(requests, spec.taps)  # type: ignore[assignment]
    for done, values in finished:
        own = [jobs[index] for index in done]
        if spec.pool:
            pools = [job.pooled for job in own if job.pooled]
            parts = values.split([weights.shape[1] for weights, _ in pools], dim=1)
            means = [
                w.to_dense().to(x.device) @ x.float()
                for (w, _), x in zip(pools, parts, strict=True)
            ]
            values, rows = torch.cat(means, dim=1).to(values.dtype), [rows for _, rows in pools]
        else:
            rows = [job.token_rows(encoder, spec) for job in own]
        values, ready = _to_host(values, own)
        tensors = {f"{site}/{layer}": x for (site, layer), x in zip(spec.taps, values, strict=True)}
        tensors |= {name: torch.cat([vars(r)[name] for r in rows]) for name in vars(rows[0])}
        yield Block("rows", [job.key for job in own], [*map(len, rows)], tensors, ready)


def _to_host(values: Tensor, jobs: Sequence[Job]) -> tuple[Tensor, Callable[[], None]]:
    """Start the copy off the device. The function waits for it, and refuses what is not finite."""
    # NaN and infinity both survive a minimum or a maximum, which is one pass and no copy.
    extremes = torch.stack(torch.aminmax(values)).to("cpu", non_blocking=values.is_cuda)
    host, copied = values.to("cpu", non_blocking=values.is_cuda), None
    if values.is_cuda:
        copied = torch.cuda.current_stream(values.device).record_event()

    def ready() -> None:
        if copied:
            copied.synchronize()
        if not extremes.isfinite().all():
            parts = host.split([job.n_rows for job in jobs], dim=1)
            job = next(job for job, x in zip(jobs, parts, strict=True) if not x.isfinite().all())
            raise InputError(
                f"{job.request.prompt.example.title}: its activations are not finite in "
                f"{dtype_name(host.dtype)}. float16 overflows on many models, so use float32 or "
                "bfloat16; if you did, check the weights and the edits."
            )

    return host, ready
