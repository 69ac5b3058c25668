"""Computes the estimators that need two passes over a log, as means of one term per episode."""

import numpy as np

from ...kernels.compiler.jit import specialize_kernel
from ...kernels.reducers.logged import compute_td_errors
from ...kernels.reducers.per_decision import (
    StepStatistics,
    accumulate_step_weights,
    compute_influences,
    compute_weighted_value,
)
from ...kernels.stats.estimators import PerDecision
from ...kernels.stats.moments import FIELD_COUNT, W, summarize
from ...kernels.stats.updates import UpdateRule
from ..sampling.accumulators import make_accumulator_layout, make_discount
from .importance_weights import WeightedLog, slice_episodes

_FIT_EPISODES_PER_PAIR = 500  # Fitting q to more would hardly lower the variance.


def compute_weighted_per_decision(weighted_log: WeightedLog) -> tuple[float, np.ndarray]:
    """Return the weighted per-decision estimate, and its linearization as one term per episode.

    The estimate is sum_t gamma**t * sum_i(w_it * r_it) / sum_i(w_it), where w_it is the product of
    episode i's ratios up to step t.
    """
    log = weighted_log.to_kernel_log()
    max_length = weighted_log.log.longest
    estimator = weighted_log.make_kernel_estimator("weighted")

    def accumulate_chunk(chunk: slice) -> np.ndarray:
        sums = np.zeros((2, max_length + 1, 3))
        kernel = specialize_kernel(accumulate_step_weights, estimator)
        kernel(slice_episodes(log, chunk), sums)
        return sums

    statistics = StepStatistics(
        weighted_sums=np.zeros((max_length, 3)),
        means=np.empty(max_length),
        scales=np.empty(max_length),
        tails=np.zeros((max_length + 1, 3)),
    )
    chunk_sums = np.array(weighted_log.map_chunks(accumulate_chunk, accumulator_count=max_length))
    value = compute_weighted_value(chunk_sums, log.gamma, statistics)
    influence_kernel = specialize_kernel(compute_influences, estimator)
    influences = np.empty(len(weighted_log.log))
    weighted_log.map_chunks(
        lambda chunk: influence_kernel(slice_episodes(log, chunk), statistics, influences[chunk])
    )
    return value, value + len(influences) * influences


def compute_doubly_robust(weighted_log: WeightedLog, q: np.ndarray | None) -> np.ndarray:
    """Return each episode's v(s_0), plus the per-decision estimate of r + gamma * v' - q.

    If `q` is None it is cross-fitted: even episodes use a fit to the odd ones, and vice versa.
    """
    log, target = weighted_log.log, weighted_log.problem.target
    kernel_log = weighted_log.to_kernel_log()
    q_by_parity = np.array(
        [_fit_q(weighted_log, 1), _fit_q(weighted_log, 0)] if q is None else [q, q]
    )
    # Without a target policy, q has one value for all of a state's actions.
    v = (
        q_by_parity[..., :1]
        if target is None
        else (q_by_parity * target).sum(axis=2, keepdims=True)
    )
    models = np.stack(np.broadcast_arrays(q_by_parity, v, 0.0), axis=3).reshape(2, -1, 3)
    td_errors, terms = np.empty(log.steps), np.empty(len(log))
    weighted_log.map_chunks(
        lambda chunk: compute_td_errors(
            models, slice_episodes(kernel_log, chunk), td_errors, terms[chunk]
        )
    )
    error_log = weighted_log.to_kernel_log(td_errors)
    terms += weighted_log.reduce(PerDecision(False), error_log, column_count=1)[1][:, 0]
    return terms


def _fit_q(weighted_log: WeightedLog, parity: int) -> np.ndarray:
    """Return q by weighted importance sampling, from episodes whose index has `parity`.

    A pair that has no weight gets its state's v, which is 0 if that has no weight either.
    """
    space = weighted_log.log.space
    pair_count = space.allowed.size
    stride = 2 * max(len(weighted_log.log) // (2 * _FIT_EPISODES_PER_PAIR * pair_count), 1)
    accumulators = np.zeros((pair_count + len(space.states), FIELD_COUNT))
    weighted_log.accumulate_visits(
        UpdateRule(weighted_log.make_kernel_estimator("weighted"), every_visit=True),
        make_accumulator_layout(space, make_discount(weighted_log.problem.gamma, None)),
        slice(parity, None, stride),
        accumulators,
    )
    q, v = np.split(summarize(accumulators)[0], [pair_count])
    has_q = (accumulators[:pair_count, W] > 0) & (weighted_log.problem.target is not None)
    return np.where(has_q.reshape(len(v), -1), q.reshape(len(v), -1), v[:, None])
