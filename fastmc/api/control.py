"""`control`: select a learner for the environment and the keywords, and learn a policy."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args, overload

import numpy as np
lazy from distributed import Client

from ..backends.executor import Executor
from ..core import checks
from ..core.mdp import MDP
from ..core.policy import Policy
from ..core.results.base import Fields
from ..core.results.values import Solution
from ..core.signatures import hide_annotations
from ..core.space import Start
from ..estimators.base import EnvironmentAdapter
from ..learners.base import Learner
from ..learners.budget import Budget
from ..learners.monte_carlo.learner import AveragingLearner
from ..learners.monte_carlo.options import ControlOptions, Explore, MethodName
from ..learners.update_options import Schedule
from .adapters import is_casino
from .argument_types import Environment, ValuesArgument
from .plan import Plan
lazy from ..casino.casino import Casino
lazy from ..casino.control import ChartLearner
lazy from ..casino.counting import Counting
lazy from ..casino.results import CasinoSolution
lazy from ..environments.logs.episodes import Episodes
lazy from ..environments.simulator.fingerprints import Fingerprint
lazy from ..environments.simulator.simulator import Simulator
lazy from ..learners.model_based.learner import ModelLearner
lazy from ..learners.model_based.log_learner import LogLearner
lazy from ..learners.online.control import OnlineLearner
lazy from ..learners.problems.mdp import is_short_acyclic

_SHARED_KEYWORDS = "initial", "curve"  # Every method accepts these, so they select none.


def select_method(env: Environment, method: str | None, keywords: Mapping[str, object]) -> str:
    """Return `method`, or else the one that `keywords` belong to, or else the default for `env`."""
    names = set(checks.list_non_default_arguments(keywords)) - set(_SHARED_KEYWORDS)
    if method is not None:
        return method
    if "behavior" in names:
        return "off_policy"
    if names & {"epsilon", "on_step"}:
        return "epsilon_soft"
    if names or (isinstance(env, MDP) and is_short_acyclic(env)):
        return "exploring_starts"
    return "model"


def _make_learner(adapter: EnvironmentAdapter, keywords: dict[str, Any]) -> Learner:
    """Return the learner that the `keywords` of `control` select. This consumes `keywords`."""
    env = adapter.env
    if is_casino(env):
        checks.check_default_arguments("a Casino", keywords | {"count": None, "episodes": None})
        return ChartLearner(env, keywords["episodes"], keywords["count"])
    checks.check_default_arguments(
        f"{adapter.description}; it is for a Casino", {"count": keywords.pop("count")}
    )
    budget_keywords = {name: keywords.pop(name) for name in ("episodes", "steps")}
    problem_keywords = {name: keywords.pop(name) for name in ("start", "gamma", "horizon")}
    method = select_method(env, keywords.pop("method"), keywords)
    if not adapter.is_generative:
        checks.check_default_arguments(
            f"{adapter.description}, for which control solves the empirical MDP",
            keywords | budget_keywords | {"method": None if method == "model" else method},
        )
        return LogLearner(env, **problem_keywords)
    budget = Budget.from_arguments(**budget_keywords)
    if checks.check_choice("method", method, get_args(MethodName)) == "model":
        shared_keywords = {name: keywords.pop(name) for name in _SHARED_KEYWORDS}
        checks.check_default_arguments("method='model'", keywords)
        return ModelLearner(adapter, budget, **shared_keywords, **problem_keywords)
    options = ControlOptions(adapter, budget=budget, method=method, **problem_keywords, **keywords)
    return OnlineLearner(options) if options.updates.online else AveragingLearner(options)


class ControlPlan(Plan["Solution | CasinoSolution"]):
    """A call of `control`."""

    function_name = "control"

    def __init__(self, env: Environment, **keywords: object) -> None:
        super().__init__(env)
        self.learner: Learner[Solution | CasinoSolution] = _make_learner(self.adapter, keywords)
        self.episode_count = self.learner.episode_count
        self.cache_key = self.learner.cache_key
        self.result_bytes = self.learner.result_bytes

    def get_fingerprints(self, traced: bool) -> list[Fingerprint]:
        return self.learner.get_fingerprints(traced)

    def check_executor(self, executor: Executor) -> None:
        super().check_executor(executor)
        self.learner.check_executor(executor)

    def sample(self, seed: int, executor: Executor) -> Fields:
        return self.learner.sample(seed, executor)

    def make_result(self, fields: Fields) -> Solution | CasinoSolution:
        return self.learner.make_result(fields)


@overload
def control(
    env: Casino,
    *,
    episodes: float,
    count: str | Sequence[float] | Counting | None = ...,
    seed: int | None = ...,
    threads: int | None = ...,
    progress: bool | None = ...,
    client: Client | None = ...,
) -> CasinoSolution: ...
@overload
def control(
    env: MDP | Simulator | Episodes,
    *,
    episodes: float | None = ...,
    steps: float | None = ...,
    method: MethodName | None = ...,
    epsilon: Schedule | None = ...,
    behavior: Policy | None = ...,
    explore: Explore = ...,
    start: Start = ...,
    initial: Policy | Solution | None = ...,
    batch: int | None = ...,
    gamma: float = ...,
    horizon: int | None = ...,
    step_size: Schedule | None = ...,
    update: Callable[..., None] | None = ...,
    on_step: Callable[..., None] | None = ...,
    initial_values: ValuesArgument | None = ...,
    curve: Sequence[float] | np.ndarray | None = ...,
    seed: int | None = ...,
    threads: int | None = ...,
    progress: bool | None = ...,
    client: Client | None = ...,
) -> Solution: ...
@hide_annotations
def control(
    env: Environment,
    *,
    episodes: float | None = None,
    steps: float | None = None,
    method: MethodName | None = None,
    epsilon: Schedule | None = None,
    behavior: Policy | None = None,
    explore: Explore = "uniform",
    start: Start = None,
    initial: Policy | Solution | None = None,
    batch: int | None = None,
    gamma: float = 1.0,
    horizon: int | None = None,
    step_size: Schedule | None = None,
    update: Callable[..., None] | None = None,
    on_step: Callable[..., None] | None = None,
    initial_values: ValuesArgument | None = None,
    curve: Sequence[float] | np.ndarray | None = None,
    count: str | Sequence[float] | Counting | None = None,
    seed: int | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    client: Client | None = None,
) -> Solution | CasinoSolution:
    """Learn a policy.

    Parameters
    ----------
    env : MDP, Simulator, Episodes or Casino
        The environment, or a log of it. A log takes only `start`, `gamma` and `horizon`, and a
        casino only `episodes` and `count`.
    episodes, steps : int
        The sampling budget; pass exactly one. For "model", an episode, here and in `curve`, counts
        as the mean episode length of the current policy, in steps.
    method : {"model", "exploring_starts", "epsilon_soft", "off_policy"}
        "model" solves the empirical MDP, and samples where it is most uncertain. The others are
        Sutton and Barto's sections 5.3, 5.4 and 5.7. The default is "model", or "exploring_starts"
        on a short, acyclic MDP such as blackjack. `epsilon` or `on_step` selects "epsilon_soft",
        `behavior` "off_policy", and any other keyword that "model" lacks "exploring_starts".
    epsilon : float or function, optional
        The probability of a uniformly random action, for the last two methods. The default is 0.1,
        which "off_policy" lowers for long episodes. A function maps the episode number to it.
    behavior : array, dict or function, optional
        A soft behavior policy for "off_policy", instead of an epsilon-greedy one.
    explore : {"uniform", "focused"}
        The distribution of exploring starts: uniform, or concentrated on undecided states.
    start : label, dict or array, optional
        The start distribution. Exploring starts use every state that is reachable from it.
    initial : policy or Solution, optional
        The initial policy, which "model" returns unless it finds a better one. The other methods
        also resume from the accumulated returns of a `Solution`.
    batch : int, optional
        The number of episodes between policy improvements. 1 is the textbook algorithm. By default
        the batches grow.
    gamma : float
        The discount factor.
    horizon : int, optional
        Evaluate each action by the return over this many steps. The policy is stationary; for a
        time-dependent one, pass ``env.limited(horizon)`` instead.
    step_size, update, on_step, initial_values, curve
        As for `predict`. The policy is greedy with respect to q, and the curve records its actions.
    count : str, ten numbers or Counting, optional
        In a casino, the tags for which to learn indices. A `Counting` also supplies its bets.
    seed, threads, progress, client
        As for `evaluate`.

    Returns
    -------
    Solution
        For a casino it is a `CasinoSolution`.

    Examples
    --------
    >>> game = mc.Blackjack()
    >>> solution = mc.control(game, episodes=1e7, explore="focused", seed=0)
    >>> mc.exact.regret(game, solution.policy)
    0.0
    """
    plan = ControlPlan(
        env=env,
        episodes=episodes,
        steps=steps,
        method=method,
        epsilon=epsilon,
        behavior=behavior,
        explore=explore,
        start=start,
        initial=initial,
        batch=batch,
        gamma=gamma,
        horizon=horizon,
        step_size=step_size,
        update=update,
        on_step=on_step,
        initial_values=initial_values,
        curve=curve,
        count=count,
    )
    return plan.execute(seed, Executor(threads, progress, client))
