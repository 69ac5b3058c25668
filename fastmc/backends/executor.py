"""Selects a call's backend, runs its blocks there, and reports progress."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from typing import Self

import numpy as np
lazy from distributed import Client
lazy from tqdm import tqdm

from ..core import checks
from ..kernels.step_buffer import MAX_STEPS, MAX_STEPS_EXCEEDED
from ..kernels.user_functions import StopRequest
from .blocks import Backend, Blocks
from .threads import ThreadBackend, count_available_threads, make_thread_pool
lazy from .cluster import DaskBackend
lazy from .gpu import GpuBackend


class Executor:
    """The backend, progress bar and counters of one call. It is a context manager.

    `threads`, `progress`, `client` and `device` are the public functions' arguments. Another thread
    or process can cancel the call by setting `stop`.
    """

    def __init__(
        self,
        threads: int | None = None,
        progress: bool | None = False,
        client: Client | None = None,
        device: str = "cpu",
        stop: StopRequest | None = None,
    ) -> None:
        if client is not None and not hasattr(client, "nthreads"):
            raise TypeError(f"client must be a dask.distributed.Client, not {client!r:.80}")
        self.threads = count_available_threads()
        if threads is not None:
            self.threads = min(checks.check_integer("threads", threads), self.threads)
        self.client = client
        self.device = device
        self.backend = self._make_backend()
        self.progress_total, self.progress_unit = 0, "episodes"
        self.truncation_count = 0
        self.step_count = 0  # Counted only for estimates whose accumulators track extremes.
        self._progress = None if progress is None else checks.check_boolean("progress", progress)
        self._stop = stop
        self._start_time = time.perf_counter()
        self._completed = 0
        self._bar: tqdm | None = None

    def _make_backend(self) -> Backend:
        local: Backend = ThreadBackend(self.threads if self.client is None else 1)
        if self.device != "cpu":
            local = GpuBackend(self.device)
        if self.client is None:
            return local
        return DaskBackend(self.client, local)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def copy_without_progress(self) -> Executor:
        """Return an executor with the same backend, no progress bar, and counters of its own."""
        return Executor(self.threads, False, self.client, self.device, self._stop)

    def require_local_cpu(self, description: str) -> None:
        """Raise ValueError if there is a Dask client or a GPU, which `description` cannot use."""
        if self.client is not None or self.device != "cpu":
            keyword = "device" if self.client is None else "client"
            raise ValueError(f"{keyword}= does not apply to {description}; leave it out")

    def record_progress(self, amount: int, truncation_count: int = 0) -> None:
        """Add `amount` to the progress, and `truncation_count` to the total.

        Raise if the latter is MAX_STEPS_EXCEEDED, or if the call has been cancelled.
        """
        if truncation_count == MAX_STEPS_EXCEEDED:
            raise ValueError(
                f"an episode passed the limit of {MAX_STEPS:,} steps; "
                "use a horizon or a smaller gamma"
            )
        self._raise_if_cancelled()
        self._completed += amount
        self.truncation_count += truncation_count
        if self._bar is not None:
            self._bar.total = self.progress_total
            self._bar.update(amount)
        elif self._progress or (
            self._progress is None and time.perf_counter() > self._start_time + 1
        ):
            self._bar = tqdm(
                total=self.progress_total,
                initial=self._completed,
                unit=f" {self.progress_unit}",
                unit_scale=True,
                leave=False,
                # None shows the bar only on a terminal.
                disable=False if self._progress or "ipykernel" in sys.modules else None,
            )

    def run_blocks(self, blocks: Blocks) -> Iterator[tuple[int, np.ndarray]]:
        """Run `blocks`, and yield `(first_index, outputs)` for consecutive ranges of them."""
        return self._run_on_backend(self.backend, blocks)

    def run_blocks_locally(self, blocks: Blocks) -> Iterator[tuple[int, np.ndarray]]:
        """Like `run_blocks`, on this machine's cores: for `blocks` that mutate their job."""
        return self._run_on_backend(ThreadBackend(self.threads), blocks)

    def map[Item, Output](
        self, function: Callable[[Item], Output], items: Sequence[Item]
    ) -> list[Output]:
        """Apply `function`, which releases the GIL, to each of `items` on this machine's cores."""

        def apply(item: Item) -> Output:
            self._raise_if_cancelled()
            return function(item)

        if self.threads == 1 or len(items) < 2:
            return list(map(apply, items))
        with make_thread_pool(self.threads) as pool:
            return list(pool.map(apply, items))

    def _raise_if_cancelled(self) -> None:
        if self._stop is not None and self._stop.is_set():
            raise CancelledError

    def _run_on_backend(self, backend: Backend, blocks: Blocks) -> Iterator[tuple[int, np.ndarray]]:
        start, total, block_count = 0, blocks.progress_total, blocks.block_count
        with closing(backend.run_blocks(blocks, 0, block_count)) as launches:
            for out, truncation_counts in launches:
                stop = start + len(out)
                amount = total * stop // block_count - total * start // block_count
                has_failed = truncation_counts.min() < 0
                self.record_progress(
                    amount, MAX_STEPS_EXCEEDED if has_failed else int(truncation_counts.sum())
                )
                yield start, out
                start = stop
