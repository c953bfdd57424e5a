"""Two passes side by side on a CPU, each on half of its cores.

Cores that share a pass wait for each other at every step, and all wait for Python.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from functools import cached_property
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch

from interp.tracing.engine import Engine

MIN_WIDTH = 256
"""A narrower model spends its time in Python, which runs one thread at a time."""
_N_LANES = 2
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_current = threading.local()
"""`given_up` is set once nobody waits for this thread's pass any more, as after Ctrl-C."""
_FREE_SIBLINGS: WeakKeyDictionary[Engine, SimpleQueue[Engine]] = WeakKeyDictionary()


class Lanes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._n_threads = torch.get_num_threads()
        is_wide = engine.architecture.decoder.width >= MIN_WIDTH
        can_split = self._n_threads % _N_LANES == 0 and engine.can_have_siblings
        self.n_lanes = _N_LANES if is_wide and can_split else 1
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
        if n_alone < n_items:
            yield from self._side_by_side(run, islice(items, n_items - n_alone))

    def _side_by_side(
        self, run: Callable[[Engine, _Item], _Result], items: Iterator[_Item]
    ) -> Iterator[_Result]:
        free_siblings = _free_siblings(self._engine)
        given_up = threading.Event()
        futures: deque[Future[_Result]] = deque()

        def in_a_lane(item: _Item) -> _Result:
            _current.given_up = given_up
            sibling = free_siblings.get()
            try:
                return run(sibling, item)
            finally:
                free_siblings.put(sibling)

        def oldest_result() -> _Result:
            result = futures[0].result()
            self._started.discard(futures.popleft())
            return result

        try:
            for item in items:
                futures.append(self._threads.submit(in_a_lane, item))
                self._started.add(futures[-1])
                if len(futures) > self.n_lanes:
                    yield oldest_result()
            while futures:
                yield oldest_result()
        finally:
            given_up.set()
            wait(futures)
            self._started.difference_update(futures)

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        threads = ThreadPoolExecutor(_N_LANES)
        all_started = threading.Barrier(_N_LANES)

        def take_share_of_cores(n_cores: int) -> None:
            torch.get_num_threads()  # a thread's first call gives it the default
            torch.set_num_threads(n_cores)
            all_started.wait()

        list(threads.map(take_share_of_cores, [self._n_threads // _N_LANES] * _N_LANES))
        torch.set_num_threads(self._n_threads)  # each call has also set the default
        return threads


def _free_siblings(engine: Engine) -> SimpleQueue[Engine]:
    if engine not in _FREE_SIBLINGS:
        siblings: SimpleQueue[Engine] = SimpleQueue()
        for _ in range(_N_LANES):
            sibling = engine.sibling()
            for block in sibling.architecture.blocks(sibling.twin):
                block.register_forward_pre_hook(_stop_if_given_up)
            siblings.put(sibling)
        _FREE_SIBLINGS[engine] = siblings
    return _FREE_SIBLINGS[engine]


def _stop_if_given_up(*_: object) -> None:
    if _current.given_up.is_set():
        raise CancelledError
