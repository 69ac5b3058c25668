"""`evaluate`: a policy's expected return from the start distribution."""

from collections.abc import Callable, Hashable
from typing import Any, Literal, overload

lazy from distributed import Client
lazy from numpy.typing import ArrayLike

from ..backends.executor import Executor
from ..core.policy import Policy
from ..core.results.estimate import Estimate
from ..core.signatures import hide_annotations
from ..core.space import Start
from ..estimators.base import EstimatorArgument, EvaluationSpec
from ..estimators.sampling.registry import EstimatorName, TwoPassName
from .argument_types import AnyPolicy, Environment
from .plan import EstimatePlan
lazy from ..casino.casino import Casino
lazy from ..casino.chart import Chart
lazy from ..casino.counting import Counting
lazy from ..casino.results import CasinoEstimate
lazy from ..core.mdp import MDP
lazy from ..core.results.values import ValueTable
lazy from ..environments.logs.episodes import Episodes
lazy from ..environments.simulator.simulator import Simulator
lazy from ..estimators.log.intervals import LogEstimate

type AnyEstimator = EstimatorName | TwoPassName | Literal["model"] | Callable[..., object]


class EvaluatePlan(EstimatePlan):
    """A call of `evaluate`. `spec` holds the fields of an `EvaluationSpec`."""

    function_name = "evaluate"

    def __init__(
        self,
        env: Environment,
        *,
        episodes: object,
        stderr: object,
        estimator: EstimatorArgument,
        q: object,
        **spec: Any,
    ) -> None:
        super().__init__(env)
        sampler = self.adapter.make_sampler(EvaluationSpec(**spec))
        value_estimator = self.adapter.make_estimator(sampler, estimator, getattr(q, "q", q))
        self.set_estimator([sampler], value_estimator, episodes, stderr)


@overload
def evaluate(
    env: MDP | Simulator,
    policy: Policy | None = ...,
    *,
    episodes: float | None = ...,
    stderr: float | None = ...,
    start: Start = ...,
    behavior: Policy | None = ...,
    estimator: AnyEstimator = ...,
    gamma: float = ...,
    horizon: int | None = ...,
    q: ArrayLike | ValueTable | None = ...,
    action: Hashable = ...,
    seed: int | None = ...,
    threads: int | None = ...,
    progress: bool | None = ...,
    client: Client | None = ...,
    device: str = ...,
) -> Estimate: ...
@overload
def evaluate(
    env: Casino,
    policy: Chart | Counting | None = ...,
    *,
    episodes: float | None = ...,
    stderr: float | None = ...,
    seed: int | None = ...,
    threads: int | None = ...,
    progress: bool | None = ...,
    client: Client | None = ...,
    device: str = ...,
) -> CasinoEstimate: ...
@overload
def evaluate(
    env: Episodes,
    policy: Policy | None = ...,
    *,
    start: Start = ...,
    behavior: Policy | None = ...,
    estimator: AnyEstimator = ...,
    gamma: float = ...,
    horizon: int | None = ...,
    q: ArrayLike | ValueTable | None = ...,
    seed: int | None = ...,
    threads: int | None = ...,
    progress: bool | None = ...,
) -> LogEstimate: ...
@hide_annotations
def evaluate(
    env: Environment,
    policy: AnyPolicy | None = None,
    *,
    episodes: float | None = None,
    stderr: float | None = None,
    start: Start = None,
    behavior: Policy | None = None,
    estimator: EstimatorArgument = "weighted",
    gamma: float = 1.0,
    horizon: int | None = None,
    q: ArrayLike | ValueTable | None = None,
    action: Hashable = None,
    seed: int | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    client: Client | None = None,
    device: str = "cpu",
) -> Estimate:
    """Estimate a policy's value, by sampling episodes or from a log.

    Parameters
    ----------
    env : MDP, Simulator, Casino or Episodes
        The environment, or logged episodes of it.
    policy : array, dict, function, Chart or Counting
        The target policy. A casino's default is basic strategy. A log's default is its target_prob
        column, or the behavior policy if it has no such column.
    episodes : int
        The number of episodes to sample, which may be written as 1e8. A log takes none.
    stderr : float, optional
        Sample until the standard error is at most this. `episodes` is then an optional cap.
    start : label, dict or array, optional
        A state, or a distribution over states; for a simulator, a full state. The default is the
        environment's start distribution.
    behavior : array, dict or function, optional
        The policy that selects actions, if it is not the target. For a log, "estimate" uses the
        log's action frequencies.
    estimator : str or function
        "weighted" or "ordinary" (Sutton and Barto 5.5), "discounting_aware" or
        "weighted_discounting_aware" (5.8), or "per_decision" (5.9). Three more keep every
        episode in memory: "weighted_per_decision", "doubly_robust", and "model", which needs no
        behavior probabilities. A function takes an episode, and returns its value and its weight.
    gamma : float
        The discount factor.
    horizon : int, optional
        The maximum number of steps in a return. If a simulator's time limit is smaller, it applies.
    q : array, (states, actions), optional
        The action values that "doubly_robust" uses. By default they are cross-fitted.
    action : label, optional
        The first action, after which the policy acts. The result is then an action value.
    seed : int, optional
        Determines every bit of the result. By default a seed is drawn, and recorded in the result.
    threads : int, optional
        The number of threads, by default one per core. The result does not depend on it.
    progress : bool, optional
        Whether to show a progress bar. By default a terminal or notebook shows one after a second.
    client : dask.distributed.Client, optional
        Sample the episodes on this client's workers.
    device : str
        "cpu", or "cuda" or "cuda:1" for a GPU, which gives the same result.

    Returns
    -------
    Estimate
        For a log it is a `LogEstimate`, which has more kinds of confidence interval. For a casino
        it is a `CasinoEstimate`.

    Examples
    --------
    >>> game = mc.Blackjack()
    >>> mc.evaluate(game, game.stick_on(20), start=(13, 2, True), episodes=1e7, seed=5)
    <Estimate: -0.27682 ± 0.00030 from 10,000,000 episodes, seed 5>
    """
    plan = EvaluatePlan(
        env,
        policy=policy,
        episodes=episodes,
        stderr=stderr,
        start=start,
        behavior=behavior,
        estimator=estimator,
        gamma=gamma,
        horizon=horizon,
        q=q,
        action=action,
    )
    return plan.execute(seed, Executor(threads, progress, client, device))
