"""Maps the names of the built-in estimators to the kernels' estimators."""

import math
from typing import Literal, get_args

import numpy as np

from ...core import checks
from ...kernels.stats.estimators import (
    DiscountingAware,
    Estimator,
    MeanReturn,
    PerDecision,
    WholeEpisode,
)

EstimatorName = Literal[
    "ordinary", "weighted", "per_decision", "discounting_aware", "weighted_discounting_aware"
]
TwoPassName = Literal["weighted_per_decision", "doubly_robust"]

ESTIMATORS: dict[str, Estimator] = {
    "ordinary": WholeEpisode(weighted=False),
    "weighted": WholeEpisode(weighted=True),
    "per_decision": PerDecision(weighted=False),
    "discounting_aware": DiscountingAware(weighted=False),
    "weighted_discounting_aware": DiscountingAware(weighted=True),
}
"""The streaming estimators, which reduce each episode as it is sampled."""
IMPORTANCE_SAMPLING_ESTIMATORS: tuple[str, ...] = (*ESTIMATORS, *get_args(TwoPassName))
"""Those, and the two-pass estimators, which need all the episodes at once."""
ALL_ESTIMATORS = (*IMPORTANCE_SAMPLING_ESTIMATORS, "model")

_SAFE_EXPONENT = 150  # Ratios within 2**150 of 1, times the largest return, can be squared.


def check_estimator(estimator: object, q: object) -> None:
    """Raise unless `estimator` is a function or a built-in name, and accepts `q` if it is given."""
    if q is not None and estimator != "doubly_robust":
        raise ValueError("q needs estimator='doubly_robust'")
    if not callable(estimator):
        checks.check_choice("estimator", estimator, ALL_ESTIMATORS)


def make_kernel_estimator(
    name: str, gamma: float, off_policy: bool, scaled: bool = True
) -> Estimator:
    """Return the simplest kernel estimator that equals estimator `name` at `gamma`.

    With `scaled`, it keeps a separate exponent for products of ratios. See `needs_scaling`.
    """
    if not off_policy:
        return MeanReturn(discounted=gamma < 1)
    estimator = ESTIMATORS[name]
    if estimator.get_carry(gamma) == 1:
        return WholeEpisode(estimator.weighted, scaled, discounted=gamma < 1)
    return estimator


def needs_scaling(ratios: np.ndarray, max_steps: int | None) -> bool:
    """Return whether a product of up to `max_steps` of `ratios` could overflow when squared."""
    extremes = ratios.max(initial=1), ratios.min(initial=1, where=ratios > 0)
    bits_per_step = max(abs(math.frexp(ratio)[1] - 0.5) + 0.5 for ratio in extremes)
    return max_steps is None or bits_per_step * max_steps > _SAFE_EXPONENT


def get_diagnostic_estimator(name: str) -> str:
    """Return the weighted estimator whose weights show whether a sample supports `name`."""
    is_whole_episode = isinstance(ESTIMATORS.get(name), WholeEpisode)
    return "weighted" if is_whole_episode else "weighted_discounting_aware"
