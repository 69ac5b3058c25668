"""Builds and summarizes the histograms of episodes' returns and lengths.

Each is a table (histogram.ROW_COUNT, 4). A bin's row has its edge, its count, and the sum and the
sum of squares of its values' offsets from that edge. The last row is the header.
"""

import numpy as np

from ...backends.blocks import Blocks
from ...backends.episode_source import EpisodeSource
from ...backends.executor import Executor
from ...core.results.base import Fields
from ...core.results.distribution import make_distribution_fields
from ...kernels.program import CPU_WIDTH
from ...kernels.random.streams import make_root_key
from ...kernels.reducers.histogram import HistogramReducer
from ...kernels.stats import histogram
from ...kernels.stats.estimators import MeanReturn

HISTOGRAM_RESULT_BYTES = 32 * histogram.MAX_BINS
"""The maximum size of the arrays in a `Distribution`."""

_MERGE_COST = 1 << 18  # Of widening and merging a block's tables, in accumulators.


def make_histograms(
    returns: np.ndarray, counts: np.ndarray, lengths: np.ndarray | None
) -> np.ndarray:
    """Return the two tables of `returns` and of `lengths`, which occurred `counts` times."""
    tables = np.zeros((2, histogram.ROW_COUNT, 4))
    for table, values in zip(tables, (returns, lengths), strict=True):
        if values is not None:
            histogram.add_all(table, values.astype(np.float64), counts.astype(np.float64))
    return tables


def sample_histograms(
    source: EpisodeSource, gamma: float, episode_count: int, seed: int, executor: Executor
) -> np.ndarray:
    """Return the two tables of returns and of lengths, for `episode_count` episodes of `source`."""
    stream = make_root_key(seed), 0
    episodes, block_count, host = source.split_into_blocks(stream, episode_count, _MERGE_COST)
    program = HistogramReducer(source.make_source(CPU_WIDTH), MeanReturn(discounted=gamma < 1))
    tables = np.zeros((2, histogram.ROW_COUNT, 4))
    blocks = Blocks(program, (episodes, gamma), block_count, tables.shape, episode_count, host)
    for _, outputs in executor.run_blocks(blocks):
        for returns, lengths in outputs:
            histogram.merge_into(tables[0], returns)
            histogram.merge_into(tables[1], lengths)
    return tables


def count_episodes(table: np.ndarray) -> int:
    """Return the total count of the bins in `table`."""
    return int(table[:-1, histogram.COUNT].sum())


def summarize_histogram(table: np.ndarray) -> Fields:
    """Return the fields of a `Distribution` for `table`, or no fields if it is empty."""
    edges, counts, sums, squares = table[:-1][table[:-1, histogram.COUNT] > 0].T
    if not len(counts):
        return {}
    within_bin_squares = (squares - sums**2 / counts).clip(0).sum()
    fields = make_distribution_fields(edges + sums / counts, counts, within_bin_squares)
    return fields | {"resolution": histogram.get_relative_width(table)}
