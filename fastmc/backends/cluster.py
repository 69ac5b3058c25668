"""Runs blocks, or any other function, on the workers of a Dask cluster."""

import pickle
import sys
import time
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Self

import numpy as np
lazy import cloudpickle  # Unlike pickle, it can send a class that a notebook defined.
lazy from distributed import Client, Event, Future

from ..core.version import __version__
from ..kernels.compiler.jit import SOURCE_DIGEST
from ..kernels.user_functions import STOP_REQUEST
from .blocks import Backend, Blocks, LaunchResult

_POLL_SECONDS = 0.25
_MIN_SLOT_COUNT = 8  # Work is split for at least this many, to leave some for workers that join.


class StopSignal:
    """Asks running tasks to stop, which Dask's own cancellation cannot do."""

    def __init__(self) -> None:
        self.name = f"fastmc-stop-{uuid.uuid4().hex}"
        self._last_poll_time = 0.0

    def is_set(self) -> bool:
        """Return whether to stop. A worker polls the scheduler only once a task has run a while."""
        now = time.monotonic()
        self._last_poll_time = self._last_poll_time or now
        if now < self._last_poll_time + _POLL_SECONDS:
            return False
        self._last_poll_time = now
        return bool(Event(self.name).is_set())


def _make_version_checked_call() -> Callable[..., object]:
    """Return a function that checks a worker's version of fastmc, then calls a pickled function.

    As a closure it is pickled by value, so it runs even where fastmc differs or is missing.
    """
    expected = __version__, SOURCE_DIGEST

    def call(pickled_function: bytes, *arguments: object) -> object:
        try:
            from fastmc.kernels.compiler.jit import SOURCE_DIGEST as worker_digest
        except ImportError:  # The package is missing, or is a release without that module.
            worker_digest = ""
        actual = getattr(sys.modules.get("fastmc"), "__version__", "(none)"), worker_digest
        if actual != expected:
            raise ValueError(
                f"a Dask worker has fastmc {actual[0]} and this process has {expected[0]}"
                + ", with different kernels" * (actual[0] == expected[0])
                + "; install the same version on every worker"
            )
        return pickle.loads(pickled_function)(*arguments)

    return call


def _call_with_stop_signal(
    pickled_function: bytes, shared: object, stop: StopSignal, *arguments: object
) -> object:
    """Call the function with `stop` as the thread's stop request, and as its second argument."""
    token = STOP_REQUEST.set(stop)
    try:
        return pickle.loads(pickled_function)(shared, stop, *arguments)
    finally:
        STOP_REQUEST.reset(token)


_PICKLED_CALL_WITH_STOP_SIGNAL = pickle.dumps(_call_with_stop_signal)


class DaskTaskGroup[Output]:
    """Calls of `function` on `client` that share the value `shared`, which a worker fetches once.

    It is a context manager, whose exit stops the tasks that are still `running`.
    """

    def __init__(self, client: Client, function: Callable[..., Output], shared: object) -> None:
        self.client = client
        self._pickled_function = pickle.dumps(function)
        self._call = _make_version_checked_call()
        self._stop = StopSignal()
        self._slot_count = 0
        self._last_count_time = -np.inf
        self.running: set[Future] = set()
        # Dask recomputes a task's result if its workers die, but loses scattered data.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            loads, data = pickle.dumps(pickle.loads), cloudpickle.dumps(shared)
            self._shared = client.submit(self._call, loads, data, pure=False)

    def __enter__(self) -> Self:
        if error := self._shared.exception():
            raise error
        return self

    def __exit__(self, *_: object) -> None:
        if self.running:
            with suppress(OSError, RuntimeError):  # The cluster may have shut down.
                Event(self._stop.name, self.client).set()
                self.client.cancel(list(self.running))

    def count_slots(self) -> int:
        """Return the number of concurrent tasks to plan for. It grows as workers join."""
        if time.monotonic() > self._last_count_time + _POLL_SECONDS:
            self._slot_count = sum(self.client.nthreads().values())
            self._last_count_time = time.monotonic()
        return max(self._slot_count, _MIN_SLOT_COUNT)

    def submit(self, *arguments: object) -> Future:
        """Start ``function(shared, stop_signal, *arguments)``."""
        prefix = _PICKLED_CALL_WITH_STOP_SIGNAL, self._pickled_function, self._shared, self._stop
        future = self.client.submit(self._call, *prefix, *arguments, pure=False)
        self.running.add(future)
        return future

    def gather(self, futures: list[Future]) -> list[Output]:
        """Wait for `futures`, and return their results in order."""
        results = self.client.gather(futures)
        self.running.difference_update(futures)
        return list(results)


def _run_block_range(
    shared: tuple[Backend, Blocks], signal: StopSignal, start: int, stop: int
) -> LaunchResult:
    """On a worker, run the blocks in ``range(start, stop)`` and concatenate their results."""
    backend, blocks = shared
    results = []
    for result in backend.run_blocks(blocks, start, stop):
        if signal.is_set():
            raise CancelledError
        results.append(result)
    outputs, truncation_counts = zip(*results, strict=True)
    return np.concatenate(outputs), np.concatenate(truncation_counts)


class DaskBackend:
    """The `Backend` in which each worker of `client` runs blocks on its copy of `local`."""

    def __init__(self, client: Client, local: Backend) -> None:
        self.client = client
        self.local = local
        self.width = local.width
        self.max_blocks_per_task = local.max_blocks_per_task

    def run_blocks(self, blocks: Blocks, start: int, stop: int) -> Generator[LaunchResult]:
        """See `Backend`."""
        with DaskTaskGroup(self.client, _run_block_range, (self.local, blocks)) as tasks:
            pending: deque[Future] = deque()
            while start < stop or pending:
                # A bounded queue keeps memory constant in the number of blocks.
                while start < stop and len(pending) < 4 * tasks.count_slots():
                    size = -(-blocks.block_count // (2 * tasks.count_slots()))
                    task_stop = min(start + min(size, self.max_blocks_per_task), stop)
                    pending.append(tasks.submit(start, task_stop))
                    start = task_stop
                yield from tasks.gather([pending.popleft()])
