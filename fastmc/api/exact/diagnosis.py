"""`exact.diagnose`: the exact coverage, variance and efficiency of importance sampling."""

import math

lazy import pandas as pd

from ...core import checks
from ...core.mdp import MDP
from ...core.policy import Policy
from ...core.results.base import Result, result_class
from ...core.signatures import hide_annotations
from ...core.space import Start
from ...solvers.problem import PredictionProblem
from ...solvers.variance import compute_importance_sampling_variances


@result_class
class Diagnosis(Result):
    """The result of `diagnose`.

    Attributes
    ----------
    covered : bool
        Whether the behavior policy can take every action that the target takes, in the states that
        the target reaches.
    uncovered : str or None
        An action that it cannot take, and its state.
    value : float
        The target's exact value.
    variance : dict
        For "ordinary" and "weighted", the limit of the episode count times the mean squared error.
        It may be infinite.
    efficiency : float
        The limit of the effective sample size divided by the episode count.
    """

    covered: bool
    uncovered: str | None
    value: float
    variance: dict[str, float]
    efficiency: float

    def _format_summary(self) -> str:
        if not self.covered:
            return f"not covered: the behavior never takes {self.uncovered}"
        variances = ", ".join(f"{variance:.6g} {name}" for name, variance in self.variance.items())
        return f"covered; variance {variances}"

    def episodes_for(self, stderr: float, estimator: str = "weighted") -> float:
        """Return the number of episodes that `estimator` needs to reach `stderr`, or infinity."""
        if not checks.check_number("stderr", stderr) > 0:
            raise ValueError(f"stderr must be positive, got {stderr}")
        variance = self.variance[checks.check_choice("estimator", estimator, self.variance)]
        episode_count = variance / stderr / stderr
        return max(math.ceil(episode_count), 1) if episode_count < math.inf else math.inf

    def to_frame(self) -> pd.DataFrame:
        """Return one row for each estimator."""
        return pd.DataFrame(list(self.variance.items()), columns=["estimator", "variance"])


@hide_annotations
def diagnose(
    env: MDP,
    policy: Policy,
    *,
    behavior: Policy | None = None,
    start: Start = None,
    gamma: float = 1.0,
    horizon: int | None = None,
) -> Diagnosis:
    """Compute the coverage, variance and efficiency of importance sampling, without sampling.

    Parameters
    ----------
    env : MDP
        The environment.
    policy : array, dict or function
        The target policy.
    behavior : array, dict or function, optional
        The policy that would select actions. The default is the target.
    start : label, dict or array, optional
        The start distribution. The default is the environment's.
    gamma : float
        The discount factor.
    horizon : int, optional
        The maximum number of steps in an episode.

    Returns
    -------
    Diagnosis

    Examples
    --------
    >>> game = mc.Blackjack()
    >>> uniform = game.uniform_policy()
    >>> mc.exact.diagnose(game, game.stick_on(20), behavior=uniform, start=(13, 2, True))
    <Diagnosis: covered; variance 10.1562 ordinary, 9.57803 weighted>
    """
    problem = PredictionProblem(env, policy, behavior, start, gamma, horizon)
    uncovered = problem.find_uncovered_action()
    if problem.gamma == 1 and problem.horizon is None and not uncovered:
        problem.check_termination()
    variance = {"ordinary": math.inf, "weighted": math.inf}
    efficiency = 0.0
    for name in () if uncovered else variance:
        variances = compute_importance_sampling_variances(problem, weighted=name == "weighted")
        variance[name], efficiency = variances.start, 1 / (1 + variances.weight)
    return Diagnosis(
        parameters=problem.parameters,
        covered=not uncovered,
        uncovered=uncovered,
        value=problem.compute_exact_value(),
        variance=variance,
        efficiency=efficiency,
    )
