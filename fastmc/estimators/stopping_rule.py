"""Samples a value estimator in rounds, until it reaches an episode count or a standard error."""

import math
from typing import NamedTuple

from ..backends.executor import Executor
from ..core import checks
from ..core.reasons import INFINITE_VARIANCE
from ..core.results.base import Fields
from .base import Sampler, ValueEstimator, derive_round_seed

_MIN_GROWTH, _MAX_GROWTH = 1.02, 1.2  # Factors by which a round multiplies the episode count.
_MAX_STEP_BUDGET = 1 << 30  # In tabular steps. An uncapped call with infinite stderr stops there.


class StoppingRule(NamedTuple):
    """Stop after `max_episodes`, or as soon as the standard error is at most `target_stderr`."""

    max_episodes: int
    target_stderr: float | None = None
    has_cap: bool = True  # Whether the user set `max_episodes`.


def make_stopping_rule(sampler: Sampler, episodes: object, stderr: object) -> StoppingRule:
    """Validate the `episodes` and `stderr` arguments for `sampler`."""
    max_episodes = sampler.check_episode_count(episodes, stderr)
    if stderr is None:
        return StoppingRule(max_episodes)
    if not (stderr and 0 < (target_stderr := checks.check_number("stderr", stderr)) < math.inf):
        raise ValueError(f"stderr must be a number above 0, not {stderr}")
    return StoppingRule(max_episodes, target_stderr, has_cap=episodes is not None)


def make_cache_key(estimator: ValueEstimator, rule: StoppingRule) -> tuple[object, ...]:
    """Return what determines `run_estimator`'s result, other than the environment and the seed."""
    target = () if rule.target_stderr is None else ("stderr", rule.target_stderr)
    return *estimator.cache_key, rule.max_episodes, *estimator.estimator_key, *target


def run_estimator(
    estimator: ValueEstimator, rule: StoppingRule, seed: int, executor: Executor
) -> Fields:
    """Sample `estimator` until `rule` stops it, and return its report."""
    episode_count, round_index = rule.max_episodes, 0
    if rule.target_stderr is not None:
        episode_count = min(estimator.first_round_episodes, rule.max_episodes)
    statistics = estimator.sample(episode_count, seed, executor)
    while True:
        fields = estimator.report(statistics)
        round_size = _get_next_sample_size(estimator, rule, fields, episode_count, executor)
        if round_size <= 0:
            return fields
        episode_count += round_size
        round_index += 1
        statistics += estimator.sample(round_size, derive_round_seed(seed, round_index), executor)


def _get_next_sample_size(
    estimator: ValueEstimator,
    rule: StoppingRule,
    fields: Fields,
    episode_count: int,
    executor: Executor,
) -> int:
    """Return the next round's size, or 0 to stop, given the `fields` of `episode_count` episodes.

    The projected total also becomes the progress total of `executor`.
    """
    if rule.target_stderr is None or fields["reason"] == INFINITE_VARIANCE:
        return 0
    if (ratio := fields["stderr"] / rule.target_stderr) <= 1:
        return 0
    if ratio == math.inf:
        has_budget = rule.has_cap or episode_count * estimator.get_episode_cost() < _MAX_STEP_BUDGET
        growth = _MAX_GROWTH if has_budget else 1
    else:
        projected = episode_count * ratio * ratio
        if not rule.has_cap and projected > 100 * checks.MAX_EPISODES:
            raise ValueError(
                f"a standard error of {rule.target_stderr:g} would take about {projected:.0e} "
                f"episodes, and the limit is {checks.MAX_EPISODES:.0e}"
            )
        executor.progress_total = int(min(projected, rule.max_episodes))
        # A standard error falls no faster than 1 / n, so growth by `ratio` cannot overshoot.
        growth = max(ratio, min(ratio * ratio, _MAX_GROWTH), _MIN_GROWTH)
    return min(math.ceil(episode_count * growth), rule.max_episodes) - episode_count
