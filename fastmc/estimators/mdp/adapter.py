"""The adapter of an `MDP`. It selects the card kernel for blackjack, where that applies."""

from typing import cast

from ...core.mdp import MDP
from ...core.policy import Policy, resolve_policy
from ..base import EstimatorArgument, EvaluationSpec, ValueEstimator
from ..generative_adapter import GenerativeAdapter
from ..sampling.registry import ESTIMATORS
from .cards import CardEstimator, can_deal
from .sampler import MDPSampler


class MDPAdapter(GenerativeAdapter[MDPSampler]):
    """Makes the samplers and value estimators of an `MDP`."""

    description = "an MDP"
    env: MDP

    def make_sampler(self, spec: EvaluationSpec) -> MDPSampler:
        return MDPSampler(self.env, spec)

    def make_estimator(
        self, sampler: MDPSampler, estimator: EstimatorArgument, q: object = None
    ) -> ValueEstimator:
        is_streaming = isinstance(estimator, str) and estimator in ESTIMATORS and q is None
        if is_streaming and not sampler.spec.paired and can_deal(sampler.problem):
            return CardEstimator(sampler, cast(str, estimator))
        return super().make_estimator(sampler, estimator, q)

    def resolve_policy(self, policy: object, name: str) -> object:
        return resolve_policy(self.env, cast(Policy, policy), name)
