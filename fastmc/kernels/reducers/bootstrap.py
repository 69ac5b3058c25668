"""Computes bootstrap replicates of a weighted mean over episodes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.jit import subroutine
from ..program import Program
from ..random.streams import next_bits, open_stream


class BootstrapJob(NamedTuple):
    """A job for `Resampler`. Each block is one resample."""

    key: np.ndarray
    sums: np.ndarray  # (episodes, 2): each episode's weight times value, and its weight.


@dataclass(frozen=True)
class Resampler(Program):
    """Resamples the episodes with replacement, and writes their weighted mean to ``out[0]``."""

    @subroutine
    def run(self, job: BootstrapJob, block: int, out: np.ndarray) -> int:
        generator = open_stream(job.key, 0, np.uint64(block))
        count = np.uint64(len(job.sums))
        total = weight = 0.0
        for _ in range(len(job.sums)):
            generator, bits = next_bits(generator)
            # bits * count >> 64, in halves: each probability has a relative error below 2**-32.
            episode = ((bits >> 32) * count + (np.uint32(bits) * count >> 32)) >> 32
            total += job.sums[episode, 0]
            weight += job.sums[episode, 1]
        out[0] = total / weight if weight else 0.0
        return 0
