"""Runs blocks on this machine's cores."""

import math
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from functools import cache, partial

import numba
import numpy as np

from ..kernels.compiler.jit import specialize_kernel
from ..kernels.program import CPU_WIDTH, FAILED, run_parallel, run_parts
from ..kernels.user_functions import STOP_REQUEST
from .blocks import LAUNCH_SECONDS, Blocks, LaunchResult

_TARGET_LAUNCH_BYTES, _MAX_LAUNCH_BYTES = 1 << 25, 1 << 32  # Of a launch's outputs.
_MIN_PARALLEL_SECONDS = 0.3  # Less kernel time would not amortize compiling the parallel driver.
_IMPORTING_PROCESS_ID = os.getpid()
_total_kernel_seconds = 0.0  # Of all jobs in this process, excluding compilation.


def count_available_threads() -> int:
    """Return the number of cores that this process may use, or ``NUMBA_NUM_THREADS``."""
    return int(numba.config.NUMBA_NUM_THREADS)


def run_interruptibly[Output](
    function: Callable[[], Output], on_interrupt: Callable[[], object] | None = None
) -> Output:
    """Run `function`, which releases the GIL, on another thread, so that Ctrl-C ends the wait.

    An interruption calls `on_interrupt`, and stops the ``while`` loops of compiled user code.
    """
    future: Future[Output] = Future()
    outer_request, request = STOP_REQUEST.get(), threading.Event()

    def run() -> None:
        STOP_REQUEST.set(request)
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        while not wait([future], LAUNCH_SECONDS).done:  # Without a timeout, Ctrl-C may be ignored.
            if outer_request is not None and outer_request.is_set():
                raise CancelledError
    except BaseException:
        request.set()
        if on_interrupt is not None:
            on_interrupt()
        raise
    return future.result()


def make_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return a pool of `thread_count` threads that inherit the calling thread's stop request."""
    return ThreadPoolExecutor(
        thread_count, initializer=STOP_REQUEST.set, initargs=(STOP_REQUEST.get(),)
    )


def _can_use_parallel_runtime() -> bool:
    # Numba's runtime aborts under concurrent callers and hangs after a fork.
    return (
        os.getpid() == _IMPORTING_PROCESS_ID
        and threading.current_thread() is threading.main_thread()
        and multiprocessing.parent_process() is None
    )


@cache
def get_parallel_driver() -> int:
    """Return the address of the ``prange`` loop, which is compiled or loaded on first use."""
    signature = (numba.int64,) * 3
    run_parallel.compile(signature)  # type: ignore[attr-defined]
    result = run_parallel.overloads[signature]  # type: ignore[attr-defined]
    return int(result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name))


def _launch_blocks(
    blocks: Blocks, start: int, block_count: int, thread_count: int, prefer_prange: bool
) -> LaunchResult:
    """Run `block_count` of `blocks` from index `start`, on `thread_count` threads."""
    out = np.zeros((block_count, *blocks.output_shape))
    truncation_counts = np.zeros(block_count, np.int64)
    kernel = specialize_kernel(run_parts, blocks.program)

    def run_block(index: int) -> None:
        row = slice(index, index + 1)
        kernel(blocks.job, start + index, out[row], truncation_counts[row], 0)

    if thread_count == 1:
        kernel(blocks.job, start, out, truncation_counts, 0)
    elif prefer_prange and _can_use_parallel_runtime():
        previous_thread_count = numba.get_num_threads()
        numba.set_num_threads(thread_count)
        try:
            kernel(blocks.job, start, out, truncation_counts, get_parallel_driver())
        finally:
            numba.set_num_threads(previous_thread_count)
        # An exception cannot leave ``prange``, so a failed block is rerun here to raise it.
        for index in np.flatnonzero(truncation_counts == FAILED).tolist():
            out[index] = 0
            run_block(index)
    else:
        with make_thread_pool(thread_count) as pool:
            list(pool.map(run_block, range(block_count)))
    return out, truncation_counts


class ThreadBackend:
    """The `Backend` that uses up to `thread_count` threads.

    It uses a thread pool until this process has enough work, past and projected, for ``prange``.
    """

    width = CPU_WIDTH
    max_blocks_per_task = 64

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count

    def run_blocks(self, blocks: Blocks, start: int, stop: int) -> Generator[LaunchResult]:
        """See `Backend`. Each launch is sized to take about LAUNCH_SECONDS."""
        global _total_kernel_seconds
        block_bytes = 8 * math.prod(blocks.output_shape)
        max_blocks = min(stop - start, _MAX_LAUNCH_BYTES // block_bytes)
        thread_count = max(min(self.thread_count, count_available_threads(), max_blocks), 1)
        thread_count = 1 if blocks.host and blocks.host.serial else thread_count
        kernel = specialize_kernel(run_parts, blocks.program)
        blocks_per_thread = 1
        remaining_seconds = 0.0
        while start < stop:
            block_count = min(blocks_per_thread * thread_count, stop - start)
            is_compiled = bool(kernel.overloads)  # type: ignore[attr-defined]
            start_time = time.perf_counter()
            is_large = _total_kernel_seconds + remaining_seconds > _MIN_PARALLEL_SECONDS
            launch = partial(_launch_blocks, blocks, start, block_count, thread_count, is_large)
            result = blocks.host.run(launch) if blocks.host else launch()
            seconds = time.perf_counter() - start_time + 1e-6
            start += block_count
            if is_compiled:
                _total_kernel_seconds += seconds
                remaining_seconds = seconds * (stop - start) / block_count
            time_limit = int(blocks_per_thread * LAUNCH_SECONDS / seconds)
            memory_limit = _TARGET_LAUNCH_BYTES // (block_bytes * thread_count)
            blocks_per_thread = max(min(time_limit, memory_limit), 1)
            yield result
