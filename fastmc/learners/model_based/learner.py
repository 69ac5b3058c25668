"""``method="model"`` on an MDP or a simulator: sample, plan, and compare candidates if need be."""

import math
from collections import deque
from collections.abc import Mapping

import numpy as np

from ...backends.executor import Executor
from ...core import checks
from ...core.hashing import compute_fingerprint
from ...core.policy import Policy, make_epsilon_greedy_policy
from ...core.results.base import Fields
from ...core.results.values import Curve, Solution
from ...core.space import Space, Start
from ...estimators.base import EnvironmentAdapter
from ...kernels.sources.alias_table import TERMINAL
from ...kernels.step_buffer import MAX_STEPS
from ..base import Learner
from ..budget import Budget
from ..monte_carlo.options import get_initial_actions
from ..monte_carlo.schedule import CURVE_SPACING
from ..policy_evaluation import PolicyEvaluator, pop_estimate, reserve_estimate_steps
from ..problems.factory import make_control_problem
from ..update_options import Checkpoints, parse_checkpoints
from .data_collection import DataCollector
from .markov_test import detect_hidden_state
from .model import ActionValues, PlanningModel
from .planner import plan_horizons, plan_policy
from .report import PolicyReport
lazy from ...environments.simulator.fingerprints import Fingerprint

_RACE_FRACTION = 0.25  # Of the steps.
_RACED_STAGES = 8  # The last stages, which hold most of the steps.
_RACED_EPISODES = 100  # Earlier stages join them while the race has this many for each.
_MAX_CANDIDATE_SWEEPS = 4096
_MIN_STAGE_FRACTION = 0.002  # Of the steps. A smaller remainder does not repay another solution.
_CLOSING_FRACTION = 0.01  # Of the steps, for the actions that are still untried at the end.


class ModelLearner(Learner[Solution]):
    """`initial` is a baseline policy, and `curve` the episode counts at which to record."""

    def __init__(
        self,
        adapter: EnvironmentAdapter,
        budget: Budget,
        initial: Policy | Solution | None,
        curve: Checkpoints | None,
        start: Start,
        gamma: float,
        horizon: int | None,
    ) -> None:
        gamma = checks.check_unit_interval("gamma", gamma)
        horizon = checks.check_horizon(horizon)
        self.adapter = adapter
        self.start = start
        self.problem = make_control_problem(adapter, start, gamma, horizon)
        space = self.problem.space
        self.budget = budget
        self.episode_count = budget.size
        self.baseline = None if initial is None else get_initial_actions(space, initial)
        self.checkpoints = None
        if curve is not None:
            self.checkpoints = parse_checkpoints(curve, budget.size, space)
        elif not budget.counts_steps:
            checkpoint_count = math.ceil(math.log(budget.size, CURVE_SPACING)) + 1
            self.checkpoints = np.unique(
                np.geomspace(1, budget.size, checkpoint_count).round().astype(np.int64)
            )
        settings = {"method": "model", "gamma": gamma, "horizon": horizon}
        if initial is not None:
            settings["initial"] = compute_fingerprint(self.baseline)
        if curve is not None:
            settings["curve"] = compute_fingerprint(self.checkpoints)
        self.parameters = {**self.problem.provenance, **settings}
        self.cache_key = compute_fingerprint(self.problem.start), *budget, *settings.values()
        self.cache_key += self.problem.cache_key
        checkpoint_count = 0 if self.checkpoints is None else len(self.checkpoints)
        self.result_bytes = 32 * space.allowed.size + (100 + checkpoint_count) * len(space.states)

    def get_fingerprints(self, traced: bool) -> list[Fingerprint]:
        return self.problem.get_fingerprints(traced)

    def _list_candidates(
        self,
        recent: deque[tuple[PlanningModel, ActionValues]],
        earlier: list[np.ndarray],
        max_count: int,
    ) -> list[np.ndarray]:
        """Return policies from the `recent` models, then `earlier` ones up to `max_count`.

        With hidden state the greedy policy does not converge, so each is compared by its returns.
        Their rewards are lowered by half a standard error, against maximization bias.
        """
        gamma, last = self.problem.gamma, recent[-1][0]
        window = min(self.problem.window, _MAX_CANDIDATE_SWEEPS)
        best, *shorter = plan_horizons(last, gamma, window)
        policies = [best]
        for model, values in reversed(recent):
            variances = model.estimate_variances(values.v, gamma).total
            penalties = (
                np.sqrt(variances / model.visits.clip(1)).take(model.used_outcomes.pairs) / 2
            )
            rewards = model.model.rewards - penalties
            policies.append(model.iterate_values(gamma, window, rewards).greedy)
        policies += shorter
        policies += earlier[::-1][: max(max_count - len(policies), 0)]
        # An earlier policy may take an untried action, in a state that it had not visited.
        return [np.where(last.is_tried[np.arange(len(x)), x], x, best) for x in policies]

    def _make_curve(
        self, history: list[tuple[int, np.ndarray]], step_budget: int, mean_length: float
    ) -> Fields:
        """Return the curve's fields, from each stage's step count and greedy actions.

        An episode stands for `mean_length` steps, as it does in ``episodes=``.
        """
        step_counts, policies = (np.array(x) for x in zip(*history, strict=True))
        episode_counts = np.ceil(step_counts / mean_length).astype(np.int64)
        episode_counts[-1] = (
            max(step_budget // mean_length, 1) if self.budget.counts_steps else self.episode_count
        )
        episode_counts = episode_counts.clip(max=episode_counts[-1])
        checkpoints = (
            np.unique(episode_counts[1:]) if self.checkpoints is None else self.checkpoints
        )
        checkpoints = checkpoints[checkpoints <= episode_counts[-1]]
        stages = np.searchsorted(episode_counts, checkpoints, "right") - 1
        return {
            "curve_episodes": checkpoints,
            "curve_steps": step_counts[stages],
            "curve_greedy": policies[stages],
        }

    def _check_termination(self, collector: DataCollector) -> None:
        """Raise if the budget counts episodes and none terminates, since it would be unbounded."""
        is_bounded = self.budget.counts_steps or self.problem.window < MAX_STEPS
        if (
            not is_bounded
            and collector.step_count > MAX_STEPS
            and TERMINAL not in collector.model.model.successors
        ):
            raise ValueError(
                f"no episode terminated in {collector.step_count:,} steps, so episodes= does not "
                "bound the run; pass steps=, a horizon or a gamma below 1"
            )

    def _report_policy(self, collector: DataCollector, greedy: np.ndarray) -> tuple[Fields, float]:
        """Return the fields of `greedy`, and the size of a rare outcome to allow for."""
        problem = self.problem
        report = PolicyReport(collector.model, greedy, problem.gamma, problem.horizon)
        is_markov = not problem.is_partially_observed or not detect_hidden_state(
            np.concatenate(collector.counts.trajectories), report.v, problem.gamma, problem.window
        )
        fields = report.make_fields(is_markov, problem.compute_target_variances)
        return fields, 0.0 if problem.has_model else report.variances.max_deviation

    def sample(self, seed: int, executor: Executor) -> Fields:
        problem, baseline = self.problem, self.baseline
        gamma, horizon = problem.gamma, problem.horizon
        executor.progress_unit = "steps"
        collector = DataCollector(problem, baseline, seed, executor)
        race_fraction = _RACE_FRACTION * (problem.is_partially_observed or baseline is not None)
        recent: deque[tuple[PlanningModel, ActionValues]] = deque(maxlen=_RACED_STAGES)
        action_type = np.min_scalar_type(-len(problem.space.actions))
        first_actions = problem.space.allowed.argmax(axis=1) if baseline is None else baseline
        history = [(0, first_actions.astype(action_type))]
        while True:
            executor.progress_total = step_budget = self.budget.to_steps(collector.mean_length)
            estimate_steps = reserve_estimate_steps(problem, step_budget, collector.mean_length)
            learning_steps = int((1 - race_fraction) * step_budget) - estimate_steps
            remaining = learning_steps - int(_CLOSING_FRACTION * step_budget) - collector.step_count
            if collector.step_count and remaining <= _MIN_STAGE_FRACTION * step_budget:
                break
            collector.run_stage(max(remaining, 1))
            self._check_termination(collector)
            if problem.is_partially_observed:
                recent.append((collector.model, collector.values))
            history.append((collector.step_count, collector.values.greedy.astype(action_type)))
        collector.sample_untried_actions(learning_steps - collector.step_count)
        model, start_counts = collector.model, collector.counts.start_counts

        evaluator = PolicyEvaluator(
            self.adapter,
            self.start,
            problem,
            collector.mean_length,
            executor.copy_without_progress(),
        )
        race_steps = int(race_fraction * step_budget)
        if problem.is_partially_observed:
            max_count = int(race_steps / collector.mean_length / _RACED_EPISODES)
            candidates = self._list_candidates(recent, [x for _, x in history[1:]], max_count)
            candidates = candidates if baseline is None else [baseline, *candidates]
            greedy = candidates[evaluator.select_best(candidates, race_steps, seed)]
        else:
            greedy = plan_policy(model, start_counts, gamma, horizon)
        fields, deviation = self._report_policy(collector, greedy)
        if (
            baseline is not None
            and not problem.is_partially_observed
            and fields["in_doubt"].any()
            and evaluator.select_best([baseline, greedy], race_steps, seed) == 0
        ):
            greedy = baseline
            fields, deviation = self._report_policy(collector, greedy)
        estimate = evaluator.estimate_value(
            greedy, collector.step_count + evaluator.step_count, seed, self.budget, deviation
        )
        fields |= estimate | {"reason": estimate["reason"] or fields["reason"]}
        history[-1] = collector.step_count, greedy.astype(action_type)
        return (
            fields
            | self._make_curve(history, step_budget, collector.mean_length)
            | {
                "greedy": greedy.astype(action_type),
                "episodes": collector.episode_count + evaluator.episode_count,
                "steps": collector.step_count + evaluator.step_count,
                "truncated": executor.truncation_count,
            }
        )

    def make_result(self, fields: Fields) -> Solution:
        return make_solution(self.problem.space, self.problem.start, self.parameters, fields)


def make_solution(
    space: Space, start: np.ndarray, parameters: Mapping[str, object], fields: Fields
) -> Solution:
    """Return the result of ``method="model"`` for the `fields` that a learner sampled."""
    fields = dict(fields)
    curve = Curve(*(fields.pop(f"curve_{name}") for name in ("episodes", "greedy", "steps")))
    greedy = fields.pop("greedy").astype(np.int64)
    return Solution(
        parameters=dict(parameters),
        space=space,
        start=start,
        v=np.where(space.terminal, 0.0, fields["q"][np.arange(len(greedy)), greedy]),
        policy=make_epsilon_greedy_policy(space, greedy, 0.0),
        greedy=greedy,
        curve=curve,
        tallies=np.empty(0),
        estimate_source=pop_estimate(parameters, fields),
        **fields,
    )
