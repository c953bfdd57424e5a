"""Two passes side by side on a CPU, each on half of its cores.

Cores that share a pass wait for each other at every step, and all wait for Python.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from interp.tracing.engine import Engine

MIN_WIDTH = 256
"""A narrower model spends its time in Python, which runs one thread at a time."""
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Lanes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._n_threads = torch.get_num_threads()
        is_wide = engine.architecture.decoder.width >= MIN_WIDTH
        can_split = self._n_threads % 2 == 0 and engine.can_have_siblings
        self.n_lanes = 2 if is_wide and can_split else 1
        self._started: set[Future[Any]] = set()

    def map(
        self, run: Callable[[Engine, _Item], _Result], items: Iterator[_Item], n_items: int
    ) -> Iterator[_Result]:
        """The results for the next `n_items`, in order. Each may wait for the one before it."""
        n_alone = n_items if self.n_lanes == 1 else n_items % self.n_lanes
        if self._started:  # the cores are divided already
            n_alone = 0
        for item in islice(items, n_alone):
            yield run(self._engine, item)
        futures: deque[Future[_Result]] = deque()
        try:
            for item in islice(items, n_items - n_alone):
                futures.append(self._threads.submit(self._on_a_free_engine, run, item))
                self._started.add(futures[-1])
                futures[-1].add_done_callback(self._started.discard)
                if len(futures) > self.n_lanes:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()
        finally:
            for future in reversed(futures):
                future.cancel()
            wait(futures)

    def _on_a_free_engine(self, run: Callable[[Engine, _Item], _Result], item: _Item) -> _Result:
        engine = self._free_engines.get()
        try:
            return run(engine, item)
        finally:
            self._free_engines.put(engine)

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        self._free_engines: SimpleQueue[Engine] = SimpleQueue()
        for engine in self._engine.siblings:
            self._free_engines.put(engine)
        threads = ThreadPoolExecutor(self.n_lanes)
        all_started = threading.Barrier(self.n_lanes)

        def take_share_of_cores(n_cores: int) -> None:
            torch.get_num_threads()  # a thread's first call gives it the default
            torch.set_num_threads(n_cores)
            all_started.wait()

        list(threads.map(take_share_of_cores, [self._n_threads // self.n_lanes] * self.n_lanes))
        torch.set_num_threads(self._n_threads)  # each call has also set the default
        return threads
