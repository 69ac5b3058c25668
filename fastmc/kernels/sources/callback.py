"""Fills the step buffer by calling back into Python, for a simulator that is not compiled."""

import ctypes
import threading
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import llvmlite.binding as llvm
import numpy as np
from numba import types

from ..compiler.jit import inline
from ..program import LANES
from ..step_buffer import StepBuffer, StepLimits, StepSource

_ROWS_LEFT, _TRUNCATION_COUNT = 0, 1  # The items of `lane_state`, as int32.

type _CType = type[ctypes.c_int32 | ctypes.c_uint32 | ctypes.c_int64 | ctypes.c_double]

_BUFFER_TYPES: list[_CType] = [ctypes.c_uint32, ctypes.c_double, ctypes.c_double, ctypes.c_int32]


class Rollout(Protocol):
    """Samples episodes in Python for a `CallbackSource`."""

    measure_count: int
    error: BaseException | None  # Set by the callback, for the caller of the kernel to raise.

    def start(self, first_lane: int, episodes_per_lane: list[int], /) -> tuple[int, int]:
        """Sample a block. Return its number of rows and its truncation count."""

    def fill(self, buffer: StepBuffer, /) -> int:
        """Copy the block's next rows to `buffer`. Return the number of rows that remain."""


class _ThreadState(threading.local):
    rollout: Rollout


thread_state = _ThreadState()
"""Its `rollout` serves the kernel that runs on the current thread."""


class CallbackConfig(NamedTuple):
    """The configuration of a `CallbackSource`. The `Rollout` holds everything else."""

    limits: StepLimits


def _view_memory(address: int, item_type: _CType, size: int) -> np.ndarray:
    """Return the `size` items at `address` as an array, without copying."""
    return np.frombuffer((item_type * size).from_address(address), item_type)


@ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)
def _handle_callback(state_address: int, argument: int, *addresses: int) -> None:
    """Call `Rollout.start` or `Rollout.fill`, and write the result to the lane state.

    With one nonzero address, that of `episodes_per_lane`, `argument` is the first lane's index.
    With four, those of a `StepBuffer`'s arrays, it is the number of steps to fill.
    """
    state = _view_memory(state_address, ctypes.c_int32, 2)
    rollout = thread_state.rollout
    try:
        if addresses[1]:
            sizes = argument, argument * rollout.measure_count, argument, argument
            buffer = StepBuffer(*map(_view_memory, addresses, _BUFFER_TYPES, sizes, strict=False))
            state[_ROWS_LEFT] = rollout.fill(buffer)
        else:
            episodes_per_lane = _view_memory(addresses[0], ctypes.c_int64, LANES).tolist()
            state[:] = rollout.start(argument, episodes_per_lane)
    except BaseException as error:  # An exception cannot propagate through the kernel.
        state[:] = 0
        rollout.error = error


llvm.add_symbol("fastmc_rollout", ctypes.cast(_handle_callback, ctypes.c_void_p).value)
_call_rollout = types.ExternalFunction("fastmc_rollout", types.void(*[types.int64] * 6))


@dataclass(frozen=True)
class CallbackSource(StepSource):
    """Copies the steps that the current thread's `Rollout` has sampled to the step buffer."""

    measure_count: int = 1
    state_rows = 1

    @inline
    def start(
        self,
        config: CallbackConfig,
        first_lane: int,
        episodes_per_lane: np.ndarray,
        lane_state: np.ndarray,
    ) -> None:
        _call_rollout(lane_state.ctypes.data, first_lane, episodes_per_lane.ctypes.data, 0, 0, 0)

    @inline
    def advance(
        self,
        config: CallbackConfig,
        lane_state: np.ndarray,
        buffer: StepBuffer,
        start: int,
        stop: int,
    ) -> None:
        offset, step_count = start * LANES, (stop - start) * LANES
        _call_rollout(
            lane_state.ctypes.data,
            step_count,
            buffer.codes[offset:].ctypes.data,
            buffer.rewards[offset:].ctypes.data,
            buffer.ratios[offset:].ctypes.data,
            buffer.next_states[offset:].ctypes.data,
        )

    @inline
    def resolve_pairs(
        self, config: CallbackConfig, buffer: StepBuffer, start: int, stop: int
    ) -> None:
        pass

    @inline
    def is_running(self, config: CallbackConfig, lane_state: np.ndarray) -> bool:
        return bool(lane_state[_ROWS_LEFT] > 0)

    @inline
    def finish(self, config: CallbackConfig, lane_state: np.ndarray) -> int:
        return int(np.int64(np.int32(lane_state[_TRUNCATION_COUNT])))
