"""`predict`: a policy's state values v and action values q."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import numpy as np
lazy from distributed import Client

from ..backends.executor import Executor
from ..core import checks
from ..core.policy import Policy
from ..core.results.base import Fields
from ..core.results.values import ValueCurve, Values
from ..core.signatures import hide_annotations
from ..core.space import Start
from ..estimators.base import EvaluationSpec
from ..estimators.prediction import estimate_values
from ..estimators.sampling.registry import ESTIMATORS, EstimatorName
from ..estimators.visits import VisitSampler
from ..learners.update_options import Schedule, UpdateOptions
from .argument_types import Environment, ValuesArgument
from .plan import Plan
lazy from ..core.mdp import MDP
lazy from ..environments.logs.episodes import Episodes
lazy from ..environments.simulator.fingerprints import Fingerprint
lazy from ..environments.simulator.simulator import Simulator
lazy from ..learners.online.prediction import learn_values

Visits = Literal["first", "every"]


class PredictPlan(Plan[Values]):
    """A call of `predict`. `keywords` are those of `EvaluationSpec` and of `UpdateOptions`."""

    function_name = "predict"

    def __init__(
        self, env: Environment, *, episodes: object, estimator: str, visits: str, **keywords: Any
    ) -> None:
        super().__init__(env)
        spec = {name: keywords.pop(name) for name in EvaluationSpec._fields if name in keywords}
        self.sampler: VisitSampler = self.adapter.make_sampler(
            EvaluationSpec(**spec, by_state=True)
        )
        self.episode_count = self.sampler.check_episode_count(episodes)
        self.estimator_name = checks.check_choice("estimator", estimator, ESTIMATORS)
        self.every_visit = checks.check_choice("visits", visits, get_args(Visits)) == "every"
        space = self.sampler.space
        self.updates = UpdateOptions(space, self.episode_count, **keywords)
        sampler_key = self.sampler.get_cache_key(self.function_name)
        self.cache_key = (
            *sampler_key,
            self.episode_count,
            estimator,
            visits,
            *self.updates.cache_key,
        )
        self.parameters = self.sampler.parameters | {"estimator": estimator, "visits": visits}
        self.parameters |= self.updates.parameters
        self.result_bytes = self.updates.curve_bytes + 32 * (space.allowed.size + len(space.states))

    def get_fingerprints(self, traced: bool) -> list[Fingerprint]:
        return [*self.sampler.get_fingerprints(traced), *self.updates.fingerprints]

    def check_executor(self, executor: Executor) -> None:
        super().check_executor(executor)
        self.updates.check_executor(executor)

    def sample(self, seed: int, executor: Executor) -> Fields:
        sampler, updates = self.sampler, self.updates
        if updates.online:
            rule = sampler.make_update_rule(self.estimator_name, self.every_visit)
            return learn_values(sampler, rule, updates, self.episode_count, seed, executor)
        checkpoints = [] if updates.checkpoints is None else updates.checkpoints.tolist()
        return estimate_values(
            sampler,
            self.estimator_name,
            self.every_visit,
            self.episode_count,
            seed,
            executor,
            checkpoints=checkpoints,
            initial_v=updates.make_initial_values().v if checkpoints else None,
        )

    def make_result(self, fields: Fields) -> Values:
        updates, fields = self.updates, dict(fields)
        if updates.checkpoints is not None:
            training = (fields.pop(f"curve_{name}", None) for name in ("steps", "returns"))
            fields["curve"] = ValueCurve(updates.checkpoints, fields["curve"], *training)
        if updates.has_initial and not updates.online:  # Unvisited entries keep the initial value.
            for name, initial in zip("vq", updates.make_initial_values(), strict=True):
                fields[name] = np.where(fields[f"{name}_visits"], fields[name], initial)
        return Values(
            parameters=self.parameters,
            space=self.sampler.space,
            episodes=self.episode_count,
            target=self.sampler.target,
            **fields,
        )


@hide_annotations
def predict(
    env: MDP | Simulator | Episodes,
    policy: Policy | None = None,
    *,
    episodes: float | None = None,
    start: Start = None,
    behavior: Policy | None = None,
    estimator: EstimatorName = "weighted",
    gamma: float = 1.0,
    horizon: int | None = None,
    visits: Visits = "first",
    step_size: Schedule | None = None,
    update: Callable[..., None] | None = None,
    on_step: Callable[..., None] | None = None,
    initial_values: ValuesArgument | None = None,
    curve: Sequence[float] | np.ndarray | None = None,
    seed: int | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    client: Client | None = None,
) -> Values:
    """Estimate a policy's value in every state, v, and for every state-action pair, q.

    Parameters
    ----------
    env : MDP, Simulator or Episodes
        The environment, or logged episodes of it.
    policy : array, dict or function
        The target policy. For a log it may be omitted, as in `evaluate`.
    episodes : int
        The number of episodes to sample. A log takes none.
    start, behavior, estimator, gamma
        As for `evaluate`, with the first five estimators.
    horizon : int, optional
        The maximum number of steps in each visit's return, counted from the visit.
    visits : {"first", "every"}
        First-visit or every-visit Monte Carlo (Sutton and Barto 5.1).
    step_size : float or function, optional
        Update by ``v += step_size * (return - v)`` instead of averaging. A function maps the
        episode number, counted from 1, to the step size.
    update : function, optional
        A custom update rule, ``update(learner, episode)``, which modifies ``learner.v`` or
        ``learner.q``. Its ``learner.step_size`` is 0.1 by default.
    on_step : function, optional
        The same, as ``on_step(learner, step)``, which is called after every step.
    initial_values : number, array or dict, optional
        The values before the first episode, by state or by state and action.
    curve : sequence of int, optional
        The episode counts at which to record v, for `exact.learning_curve`.
    seed, threads, progress, client
        As for `evaluate`.

    Returns
    -------
    Values

    Examples
    --------
    >>> game = mc.Blackjack()
    >>> values = mc.predict(game, game.stick_on(20), episodes=1e6, seed=0)
    >>> print(values.v[game.index((20, 10, False))].round(1))
    0.4
    """
    plan = PredictPlan(
        env,
        policy=policy,
        episodes=episodes,
        start=start,
        behavior=behavior,
        estimator=estimator,
        gamma=gamma,
        horizon=horizon,
        visits=visits,
        step_size=step_size,
        update=update,
        on_step=on_step,
        initial_values=initial_values,
        curve=curve,
    )
    return plan.execute(seed, Executor(threads, progress, client))
