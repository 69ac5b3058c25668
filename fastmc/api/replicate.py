"""`replicate`: independent runs of `evaluate`, to measure an estimator's bias and variance."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
lazy from distributed import Client

from ..backends.executor import Executor
from ..core import checks
from ..core.policy import Policy
from ..core.reasons import HEAVY_TAIL, INFINITE_VARIANCE
from ..core.results.base import Fields
from ..core.results.replication import SUMMARY_FIELDS, Replication, summarize_errors
from ..core.signatures import hide_annotations
from ..core.space import Start
from ..environments.compiler.user_functions import get_function_name
from ..estimators.base import EstimatorArgument, EvaluationSpec
from .argument_types import AnyPolicy, Environment
from .plan import Plan
lazy from ..casino.casino import Casino
lazy from ..core.mdp import MDP
lazy from ..environments.simulator.fingerprints import Fingerprint
lazy from ..environments.simulator.simulator import Simulator

type EstimatorArguments = (
    EstimatorArgument | Sequence[EstimatorArgument] | Mapping[str, EstimatorArgument]
)


def _name_estimators(estimator: Any) -> dict[str, EstimatorArgument]:
    """Return the estimators of an unvalidated `estimator` argument, by their names in the result.

    Functions with the same name are numbered.
    """
    if isinstance(estimator, Mapping) and estimator:
        return {str(name): item for name, item in estimator.items()}
    by_name: dict[str, EstimatorArgument] = {}
    for item in estimator if isinstance(estimator, list | tuple) and estimator else [estimator]:
        name = get_function_name(item) if callable(item) else str(item)
        ordinal = 1 + sum(other.partition(" ")[0] == name for other in by_name)
        by_name[f"{name} {ordinal}" if ordinal > 1 and callable(item) else name] = item
    return by_name


class ReplicatePlan(Plan[Replication]):
    """A call of `replicate`. `spec` holds the fields of an `EvaluationSpec`."""

    function_name = "replicate"
    supports_gpu = True

    def __init__(
        self, env: Environment, *, runs: object, episodes: object, estimator: object, **spec: Any
    ) -> None:
        super().__init__(env)
        self.sampler = sampler = self.adapter.make_sampler(EvaluationSpec(**spec))
        self.run_count = checks.check_integer("runs", runs)
        arguments = _name_estimators(estimator)
        self.estimators = {
            name: self.adapter.make_replicated_estimator(sampler, argument)
            for name, argument in arguments.items()
        }
        counts = episodes if isinstance(episodes, list | tuple | range | np.ndarray) else [episodes]
        checkpoint_size = sampler.get_checkpoint_size(len(arguments))
        self.result_bytes = 8 * self.run_count * len(counts) * checkpoint_size
        checks.check_memory_limit(
            "these estimates", self.result_bytes, "use fewer runs or fewer episode counts"
        )
        self.checkpoints = np.array(
            [checks.check_integer("episodes", count) for count in counts], np.int64
        )
        if not len(counts) or (np.diff(self.checkpoints) <= 0).any():
            raise ValueError(
                "episodes must be a count, or a strictly increasing list of counts, "
                f"got {episodes!r:.80}"
            )
        self.episode_count = checks.check_integer(
            "runs times episodes", self.run_count * int(self.checkpoints[-1])
        )
        estimator_keys = {
            name: self.estimators[name].estimator_key if callable(argument) else argument
            for name, argument in arguments.items()
        }
        sampler_key = sampler.get_cache_key(self.function_name)
        self.cache_key = *sampler_key, self.run_count, self.checkpoints, repr(estimator_keys)

    def get_fingerprints(self, traced: bool) -> list[Fingerprint]:
        return [
            *self.sampler.get_fingerprints(traced),
            *(item for estimator in self.estimators.values() for item in estimator.fingerprints),
        ]

    def sample(self, seed: int, executor: Executor) -> Fields:
        estimators = list(self.estimators.values())
        replicates = self.adapter.replicate(
            self.sampler, estimators, self.run_count, self.checkpoints, seed, executor
        )
        fields: Fields = {}
        for name, (values, stderr, reason) in zip(self.estimators, replicates, strict=True):
            fields |= {f"estimates {name}": values, f"stderr {name}": stderr}
            fields |= {f"reason {name}": reason} if reason else {}
        return fields

    def make_result(self, fields: Fields) -> Replication:
        exact_value = self.sampler.compute_exact_value()
        # Each of these fields of the result is a dict by estimator name.
        attributes: Fields = {
            attribute: {} for attribute in ("estimates", "stderr", "reasons", *SUMMARY_FIELDS)
        }
        for name in self.estimators:
            attributes["estimates"][name] = estimates = fields[f"estimates {name}"]
            attributes["stderr"][name] = fields[f"stderr {name}"]
            if reason := fields.get(f"reason {name}"):
                attributes["reasons"][name] = reason
            summaries = summarize_errors(estimates - np.nan_to_num(exact_value))
            for attribute, values in zip(SUMMARY_FIELDS, summaries, strict=True):
                if np.isnan(exact_value) and not attribute.startswith("variance"):
                    values = np.full_like(values, np.nan)
                if attribute.endswith("stderr") and reason in (INFINITE_VARIANCE, HEAVY_TAIL):
                    values = np.full_like(values, np.inf)
                attributes[attribute][name] = values
        return Replication(
            parameters=self.sampler.parameters | {"estimator": list(self.estimators)},
            seed=fields["seed"],
            version=fields["version"],
            question=self.sampler.get_exact_arguments(),
            exact=exact_value,
            runs=self.run_count,
            episodes=self.checkpoints,
            **attributes,
        )


@hide_annotations
def replicate(
    env: MDP | Simulator | Casino,
    policy: AnyPolicy | None = None,
    *,
    runs: float,
    episodes: float | Sequence[float] | np.ndarray,
    estimator: EstimatorArguments = "weighted",
    start: Start = None,
    behavior: Policy | None = None,
    gamma: float = 1.0,
    horizon: int | None = None,
    seed: int | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    client: Client | None = None,
    device: str = "cpu",
) -> Replication:
    """Run `evaluate` many times independently, and measure its error against the exact value.

    Parameters
    ----------
    env : MDP, Simulator or Casino
        The environment. If it has no exact value, the bias and mean squared error are NaN.
    policy : policy
        The target policy.
    runs : int
        The number of independent runs.
    episodes : int or sequence of int
        Increasing episode counts. The estimate at count n uses a run's first n episodes.
    estimator : str, function, list or dict
        Any estimator of `evaluate`. Several share the same episodes, and a dict names them.
    start, behavior, gamma, horizon, seed, threads, progress, client, device
        As for `evaluate`.

    Returns
    -------
    Replication

    Examples
    --------
    >>> game = mc.Blackjack()
    >>> runs = mc.replicate(game, game.stick_on(20), runs=50, episodes=[10, 1000], seed=0)
    >>> runs.estimates["weighted"].shape
    (50, 2)
    """
    spec = {"start": start, "behavior": behavior, "gamma": gamma, "horizon": horizon}
    plan = ReplicatePlan(
        env, policy=policy, runs=runs, episodes=episodes, estimator=estimator, **spec
    )
    return plan.execute(seed, Executor(threads, progress, client, device))
