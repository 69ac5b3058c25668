"""`distribution`: the empirical distributions of returns and of episode lengths."""

from typing import Any

lazy from distributed import Client

from ..backends.executor import Executor
from ..core.results.base import Fields
from ..core.results.distribution import Distribution
from ..core.signatures import hide_annotations
from ..core.space import Start
from ..estimators.base import EvaluationSpec
from ..estimators.sampling.histograms import (
    HISTOGRAM_RESULT_BYTES,
    count_episodes,
    summarize_histogram,
)
from .argument_types import AnyPolicy, Environment
from .plan import Plan
lazy from ..environments.simulator.fingerprints import Fingerprint

_LENGTHS_PREFIX = "lengths "  # Marks the fields of the distribution of episode lengths.


class DistributionPlan(Plan[Distribution]):
    """A call of `distribution`. `spec` holds the fields of an `EvaluationSpec`."""

    function_name = "distribution"
    result_bytes = HISTOGRAM_RESULT_BYTES

    def __init__(self, env: Environment, *, episodes: object, **spec: Any) -> None:
        super().__init__(env)
        self.sampler = self.adapter.make_sampler(EvaluationSpec(**spec))
        self.episode_count = self.sampler.check_episode_count(episodes)
        self.cache_key = *self.sampler.get_cache_key(self.function_name), self.episode_count

    def get_fingerprints(self, traced: bool) -> list[Fingerprint]:
        return self.sampler.get_fingerprints(traced)

    def sample(self, seed: int, executor: Executor) -> Fields:
        returns, lengths = self.sampler.sample_histograms(self.episode_count, seed, executor)
        fields: Fields = {"episodes": count_episodes(returns)}
        for prefix, histogram in ("", returns), (_LENGTHS_PREFIX, lengths):
            summary = summarize_histogram(histogram)
            fields |= {prefix + name: value for name, value in summary.items()}
        return fields | {"truncated": self.sampler.count_truncations(executor)}

    def make_result(self, fields: Fields) -> Distribution:
        parameters = self.sampler.parameters
        return_fields = {
            name: value for name, value in fields.items() if not name.startswith(_LENGTHS_PREFIX)
        }
        length_fields = {
            name.removeprefix(_LENGTHS_PREFIX): value
            for name, value in fields.items()
            if name not in return_fields
        }
        lengths = None
        if length_fields:
            lengths = Distribution(parameters=parameters, **return_fields | length_fields)
        return Distribution(parameters=parameters, lengths=lengths, **return_fields)


@hide_annotations
def distribution(
    env: Environment,
    policy: AnyPolicy | None = None,
    *,
    episodes: float | None = None,
    start: Start = None,
    gamma: float = 1.0,
    horizon: int | None = None,
    seed: int | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    client: Client | None = None,
) -> Distribution:
    """Estimate the distribution of an episode's return, for its quantiles and CVaR.

    Parameters
    ----------
    env : MDP, Simulator, Casino or Episodes
        The environment, or a log, whose logged returns are counted.
    policy : policy
        In any of the forms that `evaluate` accepts. A log takes none.
    episodes, start, gamma, horizon, seed, threads, progress, client
        As for `evaluate`.

    Returns
    -------
    Distribution

    Examples
    --------
    >>> game = mc.Blackjack()
    >>> mc.distribution(game, game.stick_on(17), episodes=1e6, seed=0).quantile([0.25, 0.5, 0.75])
    array([-1.,  0.,  1.])
    """
    spec = {"policy": policy, "start": start, "gamma": gamma, "horizon": horizon}
    plan = DistributionPlan(env, episodes=episodes, **spec)
    return plan.execute(seed, Executor(threads, progress, client))
