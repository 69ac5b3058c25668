"""`difference`: the difference of two policies' values, with common random numbers."""

from typing import Any

lazy from distributed import Client

from ..backends.executor import Executor
from ..core.policy import Policy
from ..core.results.estimate import Estimate
from ..core.signatures import hide_annotations
from ..core.space import Start
from ..estimators.base import EstimatorArgument, EvaluationSpec
from .argument_types import AnyPolicy, Environment
from .plan import EstimatePlan


class DifferencePlan(EstimatePlan):
    """A call of `difference`. `spec` holds the `EvaluationSpec` fields that `a` and `b` share."""

    function_name = "difference"

    def __init__(
        self,
        env: Environment,
        a: AnyPolicy | None,
        b: AnyPolicy | None,
        *,
        episodes: object,
        stderr: object,
        estimator: EstimatorArgument,
        **spec: Any,
    ) -> None:
        super().__init__(env)
        sampler_a = self.adapter.make_sampler(EvaluationSpec(a, **spec))
        sampler_b = self.adapter.make_sampler(EvaluationSpec(b, **spec))
        value_estimator = self.adapter.make_difference_estimator(sampler_a, sampler_b, estimator)
        self.set_estimator([sampler_a, sampler_b], value_estimator, episodes, stderr)


@hide_annotations
def difference(
    env: Environment,
    a: AnyPolicy | None,
    b: AnyPolicy | None,
    *,
    episodes: float | None = None,
    stderr: float | None = None,
    start: Start = None,
    behavior: Policy | None = None,
    estimator: EstimatorArgument = "weighted",
    gamma: float = 1.0,
    horizon: int | None = None,
    seed: int | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    client: Client | None = None,
    device: str = "cpu",
) -> Estimate:
    """Estimate the value of policy `a` minus that of `b`, with common random numbers.

    The noise that they share cancels, so the standard error is smaller than that of two
    independent runs.

    Parameters
    ----------
    env : MDP, Simulator, Casino or Episodes
        The environment, or a log, whose episodes are then used for both policies.
    a, b : policy
        In any of the forms that `evaluate` accepts.
    episodes : int
        The number of episodes to sample with each policy.
    behavior, estimator
        For a log, as in `evaluate`.
    stderr, start, gamma, horizon, seed, threads, progress, client, device
        As for `evaluate`.

    Returns
    -------
    Estimate

    Examples
    --------
    >>> game = mc.Blackjack()
    >>> a, b = game.stick_on(17), game.stick_on(20)
    >>> round(mc.difference(game, a, b, episodes=1e7, seed=0).value, 2)
    0.27
    """
    spec = {"start": start, "behavior": behavior, "gamma": gamma, "horizon": horizon}
    plan = DifferencePlan(env, a, b, episodes=episodes, stderr=stderr, estimator=estimator, **spec)
    return plan.execute(seed, Executor(threads, progress, client, device))
