"""Runs blocks on an NVIDIA GPU, through the CUDA driver API.

Each block of a job is run by `Program.part_count` CUDA threads.
"""

import math
import re
import time
from collections import deque
from collections.abc import Generator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np
from numba import types

from ..core import checks
from ..kernels.compiler.jit import specialize_kernel
from ..kernels.program import FAILED, GPU_WIDTH, Program, Width, run_parts
from . import ptx
from .blocks import LAUNCH_SECONDS, Blocks, LaunchResult

_STREAM_COUNT = 2  # One launch fills the GPU while the last threads of another finish.
_MAX_LAUNCH_BYTES = 1 << 27


def _call_driver(name: str, *arguments: object) -> Any:
    """Call the driver's function `name`, check its status, and return its first result if any."""
    driver = checks.import_optional("cuda.bindings.driver", "cuda")
    status, *results = getattr(driver, name)(*arguments)
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise MemoryError("the GPU has too little free memory for this job")
    if status.name != "CUDA_SUCCESS":
        raise OSError(f"the CUDA driver returned {status.name} from {name}")
    return results[0] if results else None


@cache
def get_context(device_index: int) -> tuple[object, int]:
    """Return a GPU's primary context, which other libraries share, and its multiprocessor count."""
    driver = checks.import_optional("cuda.bindings.driver", "cuda")
    try:
        _call_driver("cuInit", 0)
    except (OSError, RuntimeError) as error:  # RuntimeError means that no driver is installed.
        cause = str(error).splitlines()[0]
        raise OSError(
            f"device='cuda' needs an NVIDIA GPU and its driver, and found none: {cause}"
        ) from error
    if device_index >= (device_count := _call_driver("cuDeviceGetCount")):
        raise ValueError(
            f"there is no device 'cuda:{device_index}': this machine has {device_count} GPUs"
        )
    device = _call_driver("cuDeviceGet", device_index)
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    context = _call_driver("cuDevicePrimaryCtxRetain", device)
    return context, _call_driver("cuDeviceGetAttribute", attribute, device)


@cache
def _load_kernel(
    device_index: int, program: Program, signature: tuple[types.Type, ...]
) -> tuple[object, int]:
    """Load `program` into the current context. Return its handle and maximum resident threads."""
    module = _call_driver("cuModuleLoadData", ptx.get_ptx(program, signature).encode() + b"\0")
    function = _call_driver("cuModuleGetFunction", module, ptx.ENTRY_NAME.encode())
    cuda_blocks_per_multiprocessor = _call_driver(
        "cuOccupancyMaxActiveBlocksPerMultiprocessor", function, ptx.THREADS_PER_CUDA_BLOCK, 0
    )
    threads_per_multiprocessor = cuda_blocks_per_multiprocessor * ptx.THREADS_PER_CUDA_BLOCK
    return function, threads_per_multiprocessor * get_context(device_index)[1]


def _allocate_memory(byte_count: int, cleanup: ExitStack) -> int:
    """Return the address of `byte_count` bytes of device memory, which `cleanup` frees."""
    address = _call_driver("cuMemAlloc", max(byte_count, 1))
    cleanup.callback(_call_driver, "cuMemFree", address)
    return int(address)


def _upload_job(value: object, cleanup: ExitStack) -> list[int]:
    """Copy the arrays in `value` to the GPU. Return a word for each flattened Numba argument."""
    if isinstance(value, tuple):
        return [word for member in value for word in _upload_job(member, cleanup)]
    if not isinstance(value, np.ndarray):
        return [int.from_bytes(np.asarray(value).tobytes(), "little")]
    address = _allocate_memory(value.nbytes, cleanup)
    array = np.ascontiguousarray(value)
    if array.nbytes:
        _call_driver("cuMemcpyHtoD", address, array.ctypes.data, array.nbytes)
    return ptx.make_array_words(address, array.shape, array.itemsize)


class _CudaStream:
    """A CUDA stream, with device memory for the results of up to `capacity` of `blocks`."""

    def __init__(self, blocks: Blocks, capacity: int, cleanup: ExitStack) -> None:
        self.blocks = blocks
        self.block_count = 0  # In the latest launch.
        self.out_address = _allocate_memory(8 * capacity * math.prod(blocks.output_shape), cleanup)
        self.counts_address = _allocate_memory(8 * capacity * blocks.program.part_count, cleanup)
        self.handle = _call_driver("cuStreamCreate", 0)
        # Callbacks run in reverse, so the stream finishes before its memory is freed.
        cleanup.callback(_call_driver, "cuStreamDestroy", self.handle)
        cleanup.callback(_call_driver, "cuStreamSynchronize", self.handle)

    def launch(self, function: object, job_words: list[int], start: int, block_count: int) -> None:
        """Enqueue the kernel `function` for `block_count` blocks from index `start`."""
        blocks = self.blocks
        part_count = blocks.program.part_count
        self.block_count = block_count
        thread_count = block_count * part_count
        out_shape = thread_count, *ptx.get_thread_output_shape(blocks)
        out_words = ptx.make_array_words(self.out_address, out_shape, 8)
        counts_words = ptx.make_array_words(self.counts_address, (thread_count,), 8)
        arguments = np.array(
            [thread_count, *job_words, start * part_count, *out_words, *counts_words], np.uint64
        )
        pointers = arguments.ctypes.data + 8 * np.arange(len(arguments), dtype=np.uint64)
        out_bytes = 8 * block_count * math.prod(blocks.output_shape)
        _call_driver("cuMemsetD8Async", self.out_address, 0, out_bytes, self.handle)
        grid_size = -(-thread_count // ptx.THREADS_PER_CUDA_BLOCK)
        dimensions = grid_size, 1, 1, ptx.THREADS_PER_CUDA_BLOCK, 1, 1
        _call_driver(
            "cuLaunchKernel", function, *dimensions, 0, self.handle, pointers.ctypes.data, 0
        )

    def download_result(self) -> LaunchResult:
        """Wait for the latest launch. Return its outputs, and each thread's truncation count."""
        out = np.empty((self.block_count, *self.blocks.output_shape))
        truncation_counts = np.empty(self.block_count * self.blocks.program.part_count, np.int64)
        _call_driver("cuStreamSynchronize", self.handle)
        for array, address in (out, self.out_address), (truncation_counts, self.counts_address):
            _call_driver("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self.handle)
        _call_driver("cuStreamSynchronize", self.handle)
        return out, truncation_counts


def _raise_if_failed(blocks: Blocks, start: int, truncation_counts: np.ndarray) -> None:
    """Rerun the first failed thread of the launch at block `start` on the CPU, to raise its error.

    A GPU cannot propagate an exception.
    """
    for thread in np.flatnonzero(truncation_counts == FAILED)[:1].tolist():
        kernel = specialize_kernel(run_parts, blocks.program)
        out = np.zeros((1, *ptx.get_thread_output_shape(blocks)))
        part = start * blocks.program.part_count + thread
        launch = partial(kernel, blocks.job, part, out, truncation_counts[:1], 0)
        blocks.host.run(launch) if blocks.host else launch()
        raise ValueError(
            "the simulator failed on the GPU, but not on the CPU, which rounds differently"
        )


class GpuBackend:
    """The `Backend` for the GPU named `device`.

    The driver is first called in `run_blocks`, so only a Dask worker needs to have the GPU.
    """

    width: Width = GPU_WIDTH
    max_blocks_per_task = 1 << 15

    def __init__(self, device: str) -> None:
        if not isinstance(device, str) or not (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
            raise ValueError(f"device must be 'cpu', 'cuda' or such as 'cuda:1', not {device!r}")
        self.device_index = int(match[1] or 0)

    def run_blocks(self, blocks: Blocks, start: int, stop: int) -> Generator[LaunchResult]:
        """See `Backend`. A launch has as many waves as take about LAUNCH_SECONDS."""
        with ExitStack() as cleanup:
            _call_driver("cuCtxPushCurrent", get_context(self.device_index)[0])
            cleanup.callback(_call_driver, "cuCtxPopCurrent")
            program = blocks.program
            signature = ptx.get_kernel_signature(program, blocks.job, len(blocks.output_shape))
            function, resident_threads = _load_kernel(self.device_index, program, signature)
            job_words = _upload_job(blocks.job, cleanup)
            wave_size = max(resident_threads // program.part_count, 1)  # Blocks that run at once.
            memory_limit = max(_MAX_LAUNCH_BYTES // (8 * math.prod(blocks.output_shape)), 1)
            capacity = min(memory_limit, stop - start, 16 * wave_size)
            idle = [_CudaStream(blocks, capacity, cleanup) for _ in range(_STREAM_COUNT)]
            busy: deque[_CudaStream] = deque()
            wave_count = 1
            start_time = time.perf_counter()
            next_block = start
            completed_count = 0
            while next_block < stop or busy:
                while next_block < stop and idle:
                    block_count = min(wave_count * wave_size, capacity, stop - next_block)
                    busy.append(idle.pop())
                    busy[-1].launch(function, job_words, next_block, block_count)
                    next_block += block_count
                idle.append(busy.popleft())
                out, truncation_counts = idle[-1].download_result()
                _raise_if_failed(blocks, start + completed_count, truncation_counts)
                completed_count += len(out)
                seconds = time.perf_counter() - start_time
                wave_count = max(int(LAUNCH_SECONDS * completed_count / wave_size / seconds), 1)
                yield out, truncation_counts
