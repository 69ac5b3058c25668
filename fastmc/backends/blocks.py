"""The interface between a job and the backend that runs it.

A job is split into *blocks* by a rule that depends only on the job. A block's output depends only
on its index, and outputs are returned in order, so a result does not depend on the backend.
"""

from collections.abc import Callable, Generator
from typing import NamedTuple, Protocol

import numpy as np

from ..kernels.program import Program, Width

LAUNCH_SECONDS = 0.05
"""The target duration of a launch. Python handles Ctrl-C and progress only between launches."""

type LaunchResult = tuple[np.ndarray, np.ndarray]
"""For consecutive blocks: their outputs, and their truncation counts or negative error codes."""


class Blocks(NamedTuple):
    """The blocks of one job: `program` is run on `job` for each index below `block_count`."""

    program: Program
    job: object  # A nested tuple of arrays and scalars, whose layout the program defines.
    block_count: int
    output_shape: tuple[int, ...]  # Of one block.
    progress_total: int  # What all the blocks together add to the progress bar.
    host: Host | None = None


class Host(Protocol):
    """The Python side of a job whose kernel calls user code."""

    serial: bool
    """Whether the blocks must run one at a time, on the thread that calls `run`."""

    def run[Output](self, launch: Callable[[], Output]) -> Output:
        """Return ``launch()``, translating its failures into exceptions for the user."""


class Backend(Protocol):
    """Runs blocks on some hardware."""

    width: Width
    """The width for which programs must be built."""
    max_blocks_per_task: int
    """The maximum number of blocks in one Dask task."""

    def run_blocks(self, blocks: Blocks, start: int, stop: int) -> Generator[LaunchResult]:
        """Yield the results of `blocks` with indices in ``range(start, stop)``, in order."""
