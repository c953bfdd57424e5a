"""The KV cache of the prefix that every prompt so far has begun with."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from interp.layers import Tap
from interp.tracing.mixers import Memory
from interp.tracing.plan import Keys, n_common
from interp.tracing.requests import Request, horizon, token_keys
from interp.tracing.run import Runner
from interp.tracing.tree_path import KeptState


class WarmPrefix:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._keys: Keys | None = None
        self.memory = Memory()

    def __len__(self) -> int:
        return len(self.memory.nodes)

    def fit(self, requests: Sequence[Request]) -> None:
        """Shorten the prefix until these begin with it too, and want no row of it."""
        architecture = self._runner.engine.architecture
        first = requests[0]
        keys = token_keys(architecture, first) if self._keys is None else self._keys
        for request in requests:
            before_rows = token_keys(architecture, request)[: request.positions[0]]
            keys = keys[: n_common(keys, before_rows)]
        # A prefix cannot end inside an image whose tokens all see each other.
        last_seen = horizon(architecture, first.prompt)
        while last_seen is not None and len(keys) and last_seen[len(keys) - 1] >= len(keys):
            keys = keys[:-1]
        if self._keys is not None and len(keys) == len(self._keys):
            return
        kept = KeptState()
        if len(keys):
            prefix = replace(first, positions=np.array([len(keys) - 1]))
            last_layer = Tap("residual", architecture.decoder.n_blocks)
            self._runner.read([prefix], [last_layer], kept=kept)
        self._keys = keys
        self.memory = kept.memory
