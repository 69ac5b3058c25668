"""``method="model"`` on a log: the best policy of the log's empirical MDP."""

import numpy as np

from ...backends.executor import Executor
from ...core import checks
from ...core.hashing import compute_fingerprint
from ...core.results.base import Fields
from ...core.results.values import Solution
from ...core.space import Start
from ...environments.logs.counts import LogCounts
from ...environments.logs.episodes import Episodes
from ...estimators.log.survival import depends_on_step_index
from ...estimators.step_limits import get_learning_window
from ..base import Learner
from .learner import make_solution
from .model import APPROXIMATE_SWEEPS, PlanningModel
from .planner import plan_policy
from .report import PolicyReport


class LogLearner(Learner[Solution]):
    """Plans on the empirical MDP of `log`, using only the actions that it contains."""

    def __init__(self, log: Episodes, start: Start, gamma: float, horizon: int | None) -> None:
        self.log = log.cut_at_its_horizon()
        self.episode_count = len(log)
        self.gamma = checks.check_unit_interval("gamma", gamma)
        self.horizon = checks.check_horizon(horizon) or log.horizon
        logged_start = np.bincount(log.first_states, minlength=len(log.states)) / len(log)
        self.start = logged_start if start is None else log.space.make_start_distribution(start)
        self.parameters = {"env": "log", "method": "model", "gamma": self.gamma}
        self.parameters |= {"horizon": self.horizon, "start": compute_fingerprint(self.start)}
        self.cache_key = tuple(self.parameters.values())

    def sample(self, seed: int, executor: Executor) -> Fields:
        log, gamma, horizon = self.log, self.gamma, self.horizon
        counts = LogCounts(log, horizon)
        data = log.space, counts.outcomes, counts.find_deadline()
        model = PlanningModel(*data)
        if model.is_frontier.all():
            raise ValueError(
                f"no transition has a known next state: all {len(log):,} episodes were truncated "
                "before they entered a state in which the log has an action"
            )
        if model.is_frontier.any():
            sweep_count = min(get_learning_window(gamma, horizon), APPROXIMATE_SWEEPS)
            worst_state = model.find_worst_state(model.iterate_values(gamma, sweep_count))
            model = PlanningModel(*data, worst_state)
        greedy = plan_policy(model, self.start, gamma, horizon)
        executor.record_progress(len(log))
        report = PolicyReport(model, greedy, gamma, horizon)
        return report.make_fields(is_markov=not depends_on_step_index(log)) | {
            "episodes": len(log),
            "steps": log.steps,
            "truncated": int(np.count_nonzero(log.truncated)),
            "curve_episodes": np.array([len(log)], np.int64),
            "curve_steps": np.array([log.steps], np.int64),
            "curve_greedy": greedy[None],
            "greedy": greedy,
        }

    def make_result(self, fields: Fields) -> Solution:
        return make_solution(self.log.space, self.start, self.parameters, fields)
