"""Online prediction: sample a fixed policy in chunks, and update on their episodes in order."""

import numpy as np

from ...backends.executor import Executor
from ...core.reasons import ONLINE_UPDATES
from ...core.results.base import Fields
from ...estimators.visits import VisitSampler
from ...kernels.reducers.online import ConstantStepRule
from ...kernels.stats.updates import UpdateRule
from ..update_options import UpdateOptions
from .values import OnlineValues, make_training_fields


def _average_q(values: OnlineValues, sampler: VisitSampler) -> np.ndarray:
    """Return the mean of q under the target policy, or by visits if it has no probabilities."""
    weights = sampler.target
    if weights is None:
        weights = values.visits + 1e-9 * sampler.space.allowed
    return np.asarray((weights * values.q).sum(axis=1) / weights.sum(axis=1).clip(1e-300))


def learn_values(
    sampler: VisitSampler,
    rule: UpdateRule,
    options: UpdateOptions,
    episode_count: int,
    seed: int,
    executor: Executor,
) -> Fields:
    """Return the fields of `Values`. `rule` computes the returns, unless the user has a rule."""
    discount = sampler.accumulator_layout.discount
    values = OnlineValues(options, discount, ConstantStepRule(rule, is_control=False))
    values.check_user_rule(sampler)
    checkpoints = np.asarray(options.checkpoints)
    curves = np.empty((2, len(checkpoints), len(values.v)))  # Of v, and of the mean of q.
    totals = np.empty((len(checkpoints), 2))
    lookahead = options.user_rule is None
    for chunk in sampler.iterate_chunks(episode_count, seed, executor, lookahead):
        start = values.episode_count
        stop = start + len(chunk.last_states)
        max_length = np.diff(chunk.offsets).max()
        step_sizes = options.step_size.get_values(start, stop)
        for index in range(*np.searchsorted(checkpoints, [start, stop + 1])):
            first, last = values.episode_count - start, checkpoints[index] - start
            values.learn_episodes(chunk, first, step_sizes[first:last], max_length)
            curves[:, index] = values.v, _average_q(values, sampler)
            totals[index] = values.totals
        first = values.episode_count - start
        values.learn_episodes(chunk, first, step_sizes[first:], max_length)
        values.check_finite()
        executor.record_progress(stop - start)
    # A rule may learn v, or q, or both.
    initial = options.make_initial_values()
    has_v, has_q = not np.array_equal(values.v, initial.v), not np.array_equal(values.q, initial.q)
    has_only_q = has_q and not has_v
    learned_v, learned_q = values.find_learned()
    if has_only_q:
        learned_v = learned_q.any(axis=1)
    # As when returns are averaged, any `initial_values` remain where nothing was learned.
    v_mask = learned_v | options.has_initial | sampler.space.terminal
    q_mask = (learned_q | options.has_initial) & sampler.space.allowed & (has_q or not has_v)
    fields: Fields = {
        "v": np.where(v_mask, _average_q(values, sampler) if has_only_q else values.v, np.nan),
        "q": np.where(q_mask, values.q, np.nan),
    }
    for name, visits in ("v", values.visits.sum(axis=1)), ("q", values.visits):
        fields[f"{name}_visits"] = visits
        fields[f"{name}_ess"] = np.full(visits.shape, np.nan)
        fields[f"{name}_stderr"] = np.full(visits.shape, np.inf)
    return (
        fields
        | {"reason": ONLINE_UPDATES, "curve": curves[int(has_only_q)]}
        | make_training_fields(checkpoints, totals)
    )
