"""Running a gate live: passes stop at the head that is sure, and the shared prefix stays warm."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from interp.capturing.jobs import Job, make_jobs, make_spec
from interp.encoding.prompts import Encoder
from interp.errors import InputError
from interp.inputs import Inputs, read_examples
from interp.layers import depth
from interp.models.model import Model
from interp.probing.gating import EarlyExit
from interp.probing.heads import Head
from interp.tracing.plan import n_common
from interp.tracing.requests import horizon, n_needed, token_keys
from interp.tracing.run import Kept, Runner
from interp.tracing.tree import Memory

_BATCH_BYTES = 256 * 2**20


class Predictor:
    """Call it with one example or many. Each leaves its batch at the head that accepts it."""

    def __init__(self, model: Model, policy: EarlyExit, *, keep_warm: bool = True) -> None:
        source = policy.heads[0].source
        if changed := [name for name, value in model.settings().items() if value != source[name]]:
            raise InputError(
                f"The gate was made for {source['model']} in {source['dtype']}, and this model "
                f"differs in its {' and '.join(changed)}. Load that one, or fit the gate again."
            )
        self.model, self.policy = model, policy
        self._spec = make_spec(
            model, source["tokens"], None, "residual", source["stored_pool"], None
        )
        self._runner = Runner(Encoder(model))
        self._keep_warm = keep_warm and self._runner.engine.branches
        self._prefix: np.ndarray | None = None
        self._warm = Memory()

    def __call__(self, examples: Inputs) -> pd.DataFrame:
        """A line for each example: id, prediction, confidence, exit layer, blocks that ran."""
        given = read_examples([examples] if isinstance(examples, str) else examples)
        encoder = self._runner.encoder
        jobs = list(make_jobs(encoder, self._spec, given))
        encoder.forget_pictures()
        if self._keep_warm:
            self._warm_up(jobs)
        longest = max(len(job.request.prompt.ids) for job in jobs) - len(self._warm.nodes)
        size = max(1, _BATCH_BYTES // (4 * self.model.d_model * longest))
        parts = [self._predict(jobs[start : start + size]) for start in range(0, len(jobs), size)]
        return pd.DataFrame([line for part in parts for line in part])

    def _warm_up(self, jobs: Sequence[Job]) -> None:
        """Keep the state of the prefix that every example so far has begun with."""
        first = jobs[0].request
        prefix = token_keys(self.model, first) if self._prefix is None else self._prefix
        for job in jobs:
            prefix = prefix[
                : n_common(prefix, token_keys(self.model, job.request)[: job.request.rows[0]])
            ]
        ahead = horizon(self.model, first.prompt)
        while ahead is not None and len(prefix) and ahead[len(prefix) - 1] >= len(prefix):
            prefix = prefix[:-1]
        if self._prefix is None or len(prefix) < len(self._prefix):
            kept = Kept()
            if len(prefix):
                request = replace(first, rows=np.array([len(prefix) - 1]))
                self._runner.read([request], [("residual", self.model.n_layers)], kept=kept)
            self._prefix, self._warm = prefix, kept.memory

    def _predict(self, jobs: Sequence[Job]) -> list[dict[str, object]]:
        model, heads, n_warm = self.model, self.policy.heads, len(self._warm.nodes)
        going = {
            index: replace(job.request, rows=np.arange(n_warm, n_needed(model, job.request)))
            for index, job in enumerate(jobs)
        }
        lines, blocks, before, start = {}, [], None, 0
        gate = self.policy.gate
        first = len(heads) - 1 if gate.threshold is None else gate.earliest - gate.agree
        for number, head in list(enumerate(heads))[max(first, 0) :]:
            taps = [("residual", head.layer)]
            streams = self._runner.read([*going.values()], taps, start=start, warm=self._warm)
            blocks += self._runner.engine.blocks_run
            pairs = list(zip(going, streams, strict=True))
            now = head(torch.stack([_features(jobs[i], head, x[0], n_warm) for i, x in pairs]))
            if not now.isfinite().all():
                raise InputError("The activations are not finite. Use float32 or bfloat16.")
            leaves = gate.accepts(number, now, before) | (head is heads[-1])
            for (index, stream), p, leaving in zip(pairs, now, leaves.tolist(), strict=True):
                going[index] = replace(going[index], resume=stream[0])
                if leaving:
                    lines[index] = {
                        "id": going.pop(index).prompt.example.id,
                        "prediction": (head.classes or [])[int(p.argmax())],
                        "confidence": float(p.max()),
                        "layer": head.layer,
                        "blocks": list(blocks),
                    }
            if not going:
                break
            before, start = now[~leaves], depth(head.layer, model.n_layers)
        return [lines[index] for index in range(len(jobs))]


def _features(job: Job, head: Head, stream: Tensor, n_warm: int) -> Tensor:
    """The one row that a cache would give this head for this example."""
    rows = stream[job.request.rows - n_warm]
    if job.pooled:
        rows = (job.pooled[0].to_dense().to(rows.device) @ rows.float()).to(rows.dtype)
    features = rows.float().mean(0) if head.source["pool"] == "mean" else rows.flatten()
    if len(features) != head.weight.shape[1]:
        raise InputError(
            f"{job.request.prompt.example.title} has more or fewer rows than the head takes."
        )
    return features
