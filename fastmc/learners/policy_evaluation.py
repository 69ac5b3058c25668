"""Rollouts of learned policies: to select the best of several, and to estimate its value."""

import math
from collections.abc import Mapping

import numpy as np

from ..backends.executor import Executor
from ..core.hashing import compute_fingerprint
from ..core.reasons import NON_TERMINATING_GREEDY_POLICY
from ..core.results.base import Fields
from ..core.results.estimate import Estimate
from ..core.space import Start
from ..core.standard_errors import RULE_OF_THREE_FACTOR
from ..estimators.base import (
    EnvironmentAdapter,
    EvaluationSpec,
    SufficientStatistics,
    ValueEstimator,
    derive_round_seed,
)
from ..estimators.race import CandidateError, Race
from ..estimators.step_limits import get_step_limits
from ..kernels.program import LANES
from ..kernels.step_buffer import MAX_STEPS
from .budget import Budget
from .problems.base import ControlProblem

ESTIMATE_FRACTION = 0.05
"""The fraction of a Python simulator's step budget that estimates the policy's value."""

_ESTIMATE_FIELDS = "value", "stderr", "episodes", "ess", "truncated", "reason"
_ESTIMATE_ROUND, _PILOT_ROUND, _RACE_ROUND = 1, 2, 100  # Learning is round 0.
# With no horizon or discount, an episode is truncated at this many times the mean length,
_MAX_LENGTH_FACTOR = 50
_MIN_LENGTH_LIMIT = 1000  # but never before this many steps.
_FIRST_LEVEL_DIVISOR = 3  # A race's first level takes at most its steps over this.
_MIN_COMPILED_EPISODES = 256  # In an estimate that a kernel samples.
_MIN_PYTHON_EPISODES, _MAX_ESTIMATE_FRACTION = 4, 0.25  # Of one in Python, with its pilot run.


def reserve_estimate_steps(problem: ControlProblem, step_budget: int, mean_length: float) -> int:
    """Return the part of `step_budget` to keep for an estimate from episodes of `mean_length`."""
    if problem.is_compiled:
        return 0
    limits = ESTIMATE_FRACTION * step_budget, _MAX_ESTIMATE_FRACTION * step_budget
    if mean_length >= problem.window:  # An estimate's episodes then run past the window.
        mean_length = get_step_limits(problem.gamma, problem.horizon).horizon
    return int(np.clip(_MIN_PYTHON_EPISODES * mean_length, *limits))


class PolicyEvaluator:
    """Samples fixed policies on `problem`, whose episodes have about `mean_length` steps.

    Attributes:
        step_count, episode_count: what it has charged to the budget, which is every race, and
            the estimates that run in Python.
        is_unbounded: whether neither a horizon nor a discount bounds an episode's length.
        length_limit: the length at which episodes are then truncated.
    """

    def __init__(
        self,
        adapter: EnvironmentAdapter,
        start: Start,
        problem: ControlProblem,
        mean_length: float,
        executor: Executor,
    ) -> None:
        self.adapter = adapter
        self.start = start
        self.problem = problem
        self.mean_length = max(mean_length, 1.0)
        self.executor = executor
        self.step_count = 0
        self.episode_count = 0
        self.is_unbounded = problem.gamma == 1 and problem.horizon is None
        length_limit = max(math.ceil(_MAX_LENGTH_FACTOR * self.mean_length), _MIN_LENGTH_LIMIT)
        self.length_limit = min(length_limit, MAX_STEPS)

    def _make_estimator(self, policy: np.ndarray, horizon: int | None) -> ValueEstimator:
        spec = EvaluationSpec(policy, None, self.start, self.problem.gamma, horizon, paired=True)
        return self.adapter.make_estimator(self.adapter.make_sampler(spec), "weighted")

    def select_best(self, policies: list[np.ndarray], step_budget: int, seed: int) -> int:
        """Race `policies` for about `step_budget` steps, and return the index of the best.

        The earliest wins a tie, and the latest are left out if the budget is too small for all.
        """
        window = self.length_limit if self.is_unbounded else self.problem.window
        first_index_by_digest = {
            compute_fingerprint(policy): index
            for index, policy in reversed(list(enumerate(policies)))
        }
        first_level_episodes = step_budget / self.mean_length / _FIRST_LEVEL_DIVISOR
        indices = sorted(first_index_by_digest.values())[: int(first_level_episodes / 2)]
        if len(indices) < 2:
            return 0
        estimators = [self._make_estimator(policies[index], window) for index in indices]
        race_seed = derive_round_seed(seed, _RACE_ROUND)
        race = Race(estimators, int(first_level_episodes / len(indices)), 0.0, None, race_seed)

        def get_stop_reason(candidates: np.ndarray, has_contenders: bool) -> str | None:
            counts = race.episode_counts[candidates]
            lengths = np.where(
                counts, race.step_counts[candidates] / counts.clip(1), self.mean_length
            )
            next_steps = race.get_next_level_episodes(candidates) @ lengths
            return "step budget" if race.step_counts.sum() + next_steps > step_budget else None

        try:
            race.run(self.executor, get_stop_reason)
        except CandidateError as failure:
            raise failure.error from None
        self.step_count += int(race.step_counts.sum())
        self.episode_count += int(race.episode_counts.sum())
        return indices[race.incumbent]

    def _sample_returns(
        self, estimator: ValueEstimator, episode_count: int, seed: int
    ) -> tuple[SufficientStatistics, Executor]:
        """Return the statistics of `episode_count` episodes, and the executor that counted them."""
        executor = self.executor.copy_without_progress()
        statistics = estimator.sample(episode_count, seed, executor)
        if not self.problem.is_compiled:
            self.step_count += executor.step_count
            self.episode_count += episode_count
        return statistics, executor

    def estimate_value(
        self,
        policy: np.ndarray,
        learning_steps: int,
        seed: int,
        budget: Budget | None = None,
        max_deviation: float = 0.0,
    ) -> Fields:
        """Estimate `policy`'s value. Return the fields for `pop_estimate`, and a "reason".

        A kernel samples `learning_steps` again. Python samples what they leave of `budget`.
        The standard error allows for a rare return that is `max_deviation` from the mean.
        """
        problem, is_compiled = self.problem, self.problem.is_compiled
        full_length = get_step_limits(problem.gamma, problem.horizon).horizon
        max_length = self.length_limit if self.is_unbounded else full_length
        max_steps = budget.size if budget is not None and budget.counts_steps else None
        if is_compiled:
            step_count, min_episodes, pilot_episodes = learning_steps, _MIN_COMPILED_EPISODES, LANES
            if max_steps is not None and self.is_unbounded:
                max_length = min(max_length, max(max_steps, _MIN_LENGTH_LIMIT))
        else:
            step_count, min_episodes, pilot_episodes = int(ESTIMATE_FRACTION * learning_steps), 2, 2
            if max_steps is not None:
                step_count = max_steps - learning_steps
                steps_per_episode = int(_MAX_ESTIMATE_FRACTION / _MIN_PYTHON_EPISODES * max_steps)
                max_length = min(max_length, max(steps_per_episode, 1))
        is_shortened = self.is_unbounded or max_length < full_length
        estimator = self._make_estimator(policy, max_length if is_shortened else problem.horizon)
        # The pilot run measures the length. Its returns are discarded, since the episode count
        # depends on them.
        episode_count = pilot_episodes
        statistics, executor = self._sample_returns(
            estimator, episode_count, derive_round_seed(seed, _PILOT_ROUND)
        )
        if not (is_shortened and executor.truncation_count):
            length = max(executor.step_count / episode_count, min(self.mean_length, max_length))
            step_count -= executor.step_count * (not is_compiled)
            episode_count = max(int(step_count / length), min_episodes)
            statistics, executor = self._sample_returns(
                estimator, episode_count, derive_round_seed(seed, _ESTIMATE_ROUND)
            )
        fields = estimator.report(statistics) | {"truncated": executor.truncation_count}
        unobserved_stderr = RULE_OF_THREE_FACTOR * max_deviation / episode_count
        fields["stderr"] = max(fields["stderr"], unobserved_stderr)
        reason = None
        if is_shortened and executor.truncation_count:
            reason = NON_TERMINATING_GREEDY_POLICY if self.is_unbounded else None
            min_steps = math.ceil(full_length * _MIN_PYTHON_EPISODES / _MAX_ESTIMATE_FRACTION)
            budget_reason = (
                "the budget is too small for complete episodes; "
                f"pass steps={min_steps:,}, or call evaluate"
            )
            fields |= {"stderr": math.inf, "reason": reason or budget_reason}
        return {f"estimate {name}": fields[name] for name in _ESTIMATE_FIELDS} | {"reason": reason}


def pop_estimate(parameters: Mapping[str, object], fields: Fields) -> Estimate | None:
    """Remove the estimate from a solution's `fields` and return it, or None if there is none."""
    if "estimate value" not in fields:
        return None
    estimate_fields = {name: fields.pop(f"estimate {name}") for name in _ESTIMATE_FIELDS}
    return Estimate(
        parameters={**parameters, "estimator": "weighted"}, seed=fields["seed"], **estimate_fields
    )
