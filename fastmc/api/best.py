"""`best`: the configuration of a grid that has the highest value, by successive elimination.

`estimators.race` has the algorithm. This module sizes its first round, decides when to stop
without a decision, and estimates the selected candidate's value from fresh episodes.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np
lazy from distributed import Client

from ..backends.executor import Executor
from ..core import checks
from ..core.reasons import CONSTANT_RETURN_REASONS
from ..core.results.choice import Choice
from ..core.results.estimate import Estimate
from ..core.signatures import hide_annotations
from ..core.standard_errors import RULE_OF_THREE_FACTOR
from ..estimators.base import derive_round_seed
from ..estimators.race import CandidateError, Race, round_up_to_lanes
from .adapters import get_adapter
from .argument_types import GridArgument
from .evaluate import EvaluatePlan, evaluate
from .grid import Arguments, Grid

MAX_CANDIDATES = 100_000

# With no cap and no `within`, a tie is reported after this much work, in tabular MDP steps.
_MAX_TIE_STEPS = 1 << 32
_ESTIMATE_CAP_DIVISOR = 10  # The cap divided by this is reserved for the final estimate.
_MAX_FIRST_ROUND_REDUCTION = 16  # A cap may divide the first round by this, and still decide.
_PILOT_CANDIDATES, _PILOT_EPISODES = 16, 8
_PILOT_SEED = derive_round_seed(0, 1000)  # Fixed, so that sample sizes do not depend on the seed.

_TIE_REASON = (
    "{} too close to the incumbent to distinguish; pass within=, the difference in value to ignore"
)
_CAP_REASON = (
    "the episode cap was reached with {} still possibly better; raise episodes=, or within="
)
_UNDERSAMPLED_REASON = (
    "the episode cap was reached before {} had the {:,} episodes needed to observe rare outcomes; "
    "raise episodes="
)
_NO_VARIATION_REASON = (
    "no candidate's return varied in {:,} episodes, so the size of a rare outcome is unknown; "
    "evaluate the candidates on more episodes"
)


def _format_contenders(contender_count: int) -> str:
    return "one contender" if contender_count == 1 else f"{contender_count:,} contenders"


def _plan_candidate(arguments: Arguments) -> EvaluatePlan:
    checks.check_default_arguments("best, which has within=", {"stderr": arguments["stderr"]})
    get_adapter(arguments["env"]).check_supported("best")
    overrides: Arguments = {"episodes": 1, "paired": True}  # The race sets the sample sizes.
    return EvaluatePlan(**arguments | overrides)


class _Selection:
    """A race among the configurations of `grid`, with an optional `cap` on the total episodes.

    Attributes:
        max_episodes: the cap, or infinity.
        max_race_episodes: the part of the cap that is not reserved for the final estimate.
        min_tie_episodes: the episodes after the first round before a tie can be reported.
    """

    def __init__(
        self, grid: Grid, within: float, confidence: float, cap: object, seed: int
    ) -> None:
        self.grid = grid
        self.plans = grid.map_configurations(_plan_candidate)
        self.max_episodes = self.max_race_episodes = math.inf
        if cap is not None:
            self.max_episodes = count = checks.check_integer("episodes", cap)
            self.max_race_episodes = count - max(count // _ESTIMATE_CAP_DIVISOR, 2)
        if self.max_race_episodes < 2 * len(self.plans):
            raise ValueError(f"episodes={cap} is too few for {len(self.plans):,} candidates")
        self.race = Race([plan.estimator for plan in self.plans], 0, within, 1 - confidence, seed)
        self.race.min_incumbent_episodes = max(
            plan.samplers[0].first_round_episodes for plan in self.plans
        )
        self.min_tie_episodes = 0
        self.parameters = {"grid": grid.names, "within": within, "confidence": confidence}

    def run(self, executor: Executor) -> str | None:
        """Run the race. Return None if it is decided, or else the reason that it is not."""
        self._set_sample_sizes(executor)
        reason = self.race.run(executor, partial(self._get_stop_reason, executor))
        return reason or self._check_variation()

    def _measure_episode_length(self, executor: Executor) -> float:
        """Return the mean episode length, from a pilot run on evenly spaced candidates."""
        pilot = Race(self.race.estimators, _PILOT_EPISODES, 0.0, None, _PILOT_SEED)
        candidates = np.linspace(0, len(self.plans) - 1, _PILOT_CANDIDATES).round().astype(int)
        pilot.advance(np.unique(candidates), executor.copy_without_progress())
        return max(float(pilot.step_counts.sum() / pilot.episode_counts.sum()), 1.0)

    def _set_sample_sizes(self, executor: Executor) -> None:
        """Size the first round and the minimum samples, in steps if a candidate is a simulator."""
        race, candidate_count, first_round_episodes = self.race, len(self.plans), 0.0
        step_budgets = (estimator.step_budgets for estimator in race.estimators)
        if budgets := min(filter(None, step_budgets), default=None):
            length = self._measure_episode_length(executor)
            first_round_episodes = budgets.first_round / length
            race.min_episodes = int(first_round_episodes / _MAX_FIRST_ROUND_REDUCTION)
            race.min_incumbent_episodes = min(
                race.min_incumbent_episodes, round_up_to_lanes(budgets.incumbent / length)
            )
            self.min_tie_episodes = int(
                max(budgets.tie / length, first_round_episodes * candidate_count)
            )
        race.first_level_episodes = round_up_to_lanes(
            max(first_round_episodes, race.min_incumbent_episodes / candidate_count)
        )
        if self.max_race_episodes < 4 * race.first_level_episodes * candidate_count:
            race.first_level_episodes = max(int(self.max_race_episodes) // (4 * candidate_count), 2)

    def _get_stop_reason(
        self, executor: Executor, candidates: np.ndarray, has_contenders: bool
    ) -> str | None:
        """Return why the next round, which samples `candidates`, must not run, or None."""
        race = self.race
        total = int(race.episode_counts.sum() + race.get_next_level_episodes(candidates).sum())
        executor.progress_total = total
        if total > self.max_race_episodes:
            return self._get_cap_reason()
        if has_contenders and self._exceeds_tie_budget() and (count := race.count_contenders()):
            return _TIE_REASON.format(_format_contenders(count) + (" is" if count == 1 else " are"))
        return None

    def _get_cap_reason(self) -> str:
        """Return the `reason` for a race whose next round would exceed the cap."""
        race = self.race
        if contender_count := race.count_contenders():
            return _CAP_REASON.format(_format_contenders(contender_count))
        if race.episode_counts.min() < race.min_episodes:
            return _UNDERSAMPLED_REASON.format("every candidate", race.min_episodes)
        required_episodes = max(race.min_incumbent_episodes, int(race.episode_counts.max()))
        return _UNDERSAMPLED_REASON.format("the incumbent", required_episodes)

    def _exceeds_tie_budget(self) -> bool:
        """Return whether a race with no cap and no `within` has run long enough to report a tie."""
        race = self.race
        if race.within or self.max_episodes < math.inf:
            return False
        later_episodes = race.episode_counts.sum() - race.first_level_episodes * len(self.plans)
        episode_cost = race.estimators[race.incumbent].get_episode_cost()
        return bool(later_episodes > max(_MAX_TIE_STEPS / episode_cost, self.min_tie_episodes))

    def _check_variation(self) -> str | None:
        """Return a `reason` if no candidate's return varied, and that leaves the race undecided.

        Unless the simulators are deterministic, the range of the candidates' values is taken as the
        size of a rare outcome.
        """
        race = self.race
        samplers = [plan.samplers[0] for plan in self.plans if plan.estimator.step_budgets]
        if race.get_max_deviation() or all(sampler.is_deterministic() for sampler in samplers):
            return None
        race.min_outcome_size = float(np.ptp(race.get_values()))
        if (race.min_outcome_size or len(self.plans) == 1) and not race.count_contenders():
            return None
        return _NO_VARIATION_REASON.format(int(race.episode_counts.sum()))

    def estimate_incumbent(self, executor: Executor) -> Estimate:
        """Estimate the incumbent's value from fresh episodes, which avoids maximization bias."""
        race, plan = self.race, self.plans[self.race.incumbent]
        remaining_episodes = max(self.max_episodes - race.episode_counts.sum(), 2)
        requested_episodes = max(race.episode_counts[race.incumbent], race.min_incumbent_episodes)
        episode_count = int(min(requested_episodes, remaining_episodes))
        plan.stopping_rule = plan.stopping_rule._replace(max_episodes=episode_count)
        executor.progress_total = int(race.episode_counts.sum()) + episode_count
        estimate = plan.make_result(plan.run(race.seed, executor))
        if estimate.reason in CONSTANT_RETURN_REASONS and (deviation := race.get_max_deviation()):
            stderr = RULE_OF_THREE_FACTOR * deviation / estimate.episodes
            return replace(estimate, stderr=stderr, reason=None)
        return estimate

    def make_choice(self, estimate: Estimate | None, reason: str | None) -> Choice:
        """Return the current state of the race as a result, undecided if there is a `reason`."""
        race, gap_bounds = self.race, self.race.compute_gap_bounds()
        if estimate is not None and estimate.reason not in (None, *CONSTANT_RETURN_REASONS):
            reason = f"the incumbent's standard error is infinite: {estimate.reason}"
        return Choice(
            parameters=self.parameters,
            seed=race.seed,
            labels=self.grid.get_labels(race.incumbent),
            estimate=estimate,
            episodes=int(race.episode_counts.sum()) + (estimate.episodes if estimate else 0),
            decided=reason is None,
            reason=reason,
            candidates=self.grid.labels,
            chosen=race.incumbent,
            values=race.get_values(),
            gaps=0.0 - gap_bounds.gaps,
            gap_stderr=gap_bounds.stderr,
            played=race.episode_counts.copy(),
        )


@hide_annotations
def best(
    grid: GridArgument,
    *,
    within: float = 0.0,
    confidence: float = 0.95,
    episodes: float | None = None,
    seed: int | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    client: Client | None = None,
    device: str = "cpu",
    **fixed: object,
) -> Choice:
    """Find the candidate with the highest value, sampling few episodes of the inferior ones.

    Parameters
    ----------
    grid : dict
        As for `sweep`: lists for arguments of `evaluate`, such as "policy", "env" or "action", or
        for fields of a simulator's `parameters`. Each combination is a candidate.
    within : float
        The indifference zone: the difference in value to ignore. With 0, a tie is never decided.
    confidence : float
        The minimum probability that a decided choice is within `within` of the best. It assumes
        that no relevant rare outcome is larger than the largest observed for any candidate.
    episodes : int, optional
        A cap on the total number of episodes.
    seed, threads, progress, client, device
        As for `evaluate`.
    **fixed
        The other arguments of `evaluate`, including `env`.

    Returns
    -------
    Choice
        An exception raised during sampling, including KeyboardInterrupt, has the result so far in
        its attribute ``partial``.

    Examples
    --------
    >>> game = mc.Blackjack()
    >>> grid = {"policy": {total: game.stick_on(total) for total in range(12, 22)}}
    >>> mc.best(grid, env=game, within=0.001, seed=0).labels
    {'policy': 16}
    """
    if not 0 <= checks.check_number("within", within) < math.inf:
        raise ValueError(f"within must be 0 or more, got {within}")
    if not 0.5 <= checks.check_number("confidence", confidence) < 1:
        raise ValueError(f"confidence must be from 0.5 up to 1, such as 0.95, got {confidence}")
    candidates = Grid(evaluate, grid, fixed)
    executor = Executor(threads, progress, client, device)
    checks.check_integer("the number of candidates", len(candidates.labels), 1, MAX_CANDIDATES)
    selection = _Selection(
        candidates, float(within), float(confidence), episodes, checks.resolve_seed(seed)
    )
    try:
        with executor:
            try:
                reason = selection.run(executor)
            except CandidateError as failure:
                cause = failure.error
                raise candidates.add_configuration_context(failure.candidate, cause) from cause
            return selection.make_choice(selection.estimate_incumbent(executor), reason)
    except BaseException as error:
        vars(error)["partial"] = selection.make_choice(None, "the call was interrupted")
        error.add_note("the result so far is in this error's .partial")
        raise
