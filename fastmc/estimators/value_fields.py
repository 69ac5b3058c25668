"""Converts accumulators, of every q and then of every v, to the fields of `Values`."""

import numpy as np

from ..backends.executor import Executor
from ..core.results.base import Fields
from ..core.space import Space
from ..core.standard_errors import Diagnostics, SampleSummary
from .base import SufficientStatistics
from .sampling.accumulators import join_v_and_q
from .visits import VisitSampler

SUFFIXES = "", "_stderr", "_visits", "_ess"
"""What follows "v" and "q" in the names of the fields."""


def make_error_fields(
    sampler: VisitSampler, summary: SampleSummary, stderr: np.ndarray, reasons: Diagnostics
) -> Fields:
    """Return v, q, their `stderr` and the "reason". Unvisited and undefined values are NaN."""
    space, is_visited = sampler.space, summary.term_count > 0
    is_terminal = join_v_and_q(space.terminal, np.zeros(space.allowed.size, bool))
    has_value = is_visited & ~np.asarray(sampler.find_undefined())
    value = np.where(has_value, summary.value, np.nan)
    stderr = np.where(has_value, stderr, np.where(is_visited, np.nan, np.inf))
    is_unexplained, reported = has_value & ~is_terminal, []
    for reason, mask in reasons.items():
        if (mask & is_unexplained).any():
            reported.append(reason)
            is_unexplained &= ~np.asarray(mask)
    message = "some errors are infinite: " + "; or ".join(reported) if reported else None
    arrays = {"": np.where(is_terminal, 0.0, value), "_stderr": np.where(is_terminal, 0.0, stderr)}
    return {"reason": message} | _split_v_and_q(space, arrays)


def _split_v_and_q(space: Space, arrays_by_suffix: dict[str, np.ndarray]) -> Fields:
    pair_count = space.allowed.size
    fields = {}
    for suffix, array in arrays_by_suffix.items():
        fields[f"v{suffix}"] = array[pair_count:]
        fields[f"q{suffix}"] = array[:pair_count].reshape(space.allowed.shape)
    return fields


def make_value_fields(
    sampler: VisitSampler,
    name: str,
    every_visit: bool,
    statistics: SufficientStatistics,
    executor: Executor,
) -> Fields:
    """Return every field of v and q, from the `statistics` of estimator `name`."""
    summary = SampleSummary.from_accumulators(statistics.terms)
    stderr, reasons = sampler.compute_visit_stderr(name, every_visit, statistics, summary, executor)
    sizes = {"_visits": summary.term_count.astype(np.int64), "_ess": statistics.compute_ess()}
    fields = make_error_fields(sampler, summary, stderr, reasons)
    return fields | _split_v_and_q(sampler.space, sizes)
