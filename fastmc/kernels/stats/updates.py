"""Update rules: which visits in a completed episode count, and which return each one gets.

A reducer traverses an episode backward. At each step it calls `compute_q_suffix` and then
`compute_v_suffix`, and adds `make_term` of each to the accumulators of the pair and the state.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from ..compiler.jit import Index, inline
from ..compiler.static import Static
from ..simd.lanes import minimum
from .estimators import EMPTY_SUFFIX, Estimator, Suffix
from .moments import Term
from .scaled import normalize

_ZERO_RATIO_EXPONENT = 2.0**29  # Far beyond the exponent of any product of nonzero ratios.


class Steps(NamedTuple):
    """Consecutive steps, as arrays of equal length."""

    pairs: np.ndarray  # uint32: state * action_count + action.
    rewards: np.ndarray  # float64
    ratios: np.ndarray  # float64: importance ratios. Not read on-policy.


class Span(NamedTuple):
    """The indices of one episode in a `Steps`."""

    start: int
    recorded_stop: int  # Steps from this index on do not count as visits.
    stop: int
    truncated: bool
    next_state: Index  # The state after a truncation, if the reducer requested it, or else -1.


class Discount(NamedTuple):
    """How rewards are summed into a return. Only rules with a window use more than `gamma`."""

    gamma: float
    window: int = 0  # The number of rewards in a return.
    last_discount: float = 0.0  # gamma ** (window - 1)
    max_exponent: float = np.inf  # The binary exponent at which a scaled weight is clipped.


@dataclass(frozen=True)
class UpdateRule(Static):
    """Each visit gets the return to the end of its episode."""

    estimator: Estimator
    every_visit: bool  # If False, only the first visit in each episode counts.

    windowed: ClassVar[bool] = False

    @property
    def has_unit_weight_returns(self) -> bool:
        """Whether each term is one complete return with weight 1."""
        return self.estimator.on_policy and not self.every_visit and not self.windowed

    @inline
    def compute_q_suffix(
        self, discount: Discount, next_suffix: Suffix, steps: Steps, step: Index, stop: int
    ) -> Suffix:
        """Return the suffix for q at `step`, given `next_suffix`, that for v at ``step + 1``.

        The episode ends at index `stop` of `steps`.
        """
        return self.estimator.backward(discount.gamma, next_suffix, steps.rewards[np.uint64(step)])

    @inline
    def compute_v_suffix(self, q_suffix: Suffix, ratio: float) -> Suffix:
        """Return the suffix for v at a step, given its `q_suffix` and importance `ratio`."""
        return self.estimator.apply_ratio(q_suffix, ratio)

    @inline
    def has_weight(self, q_suffix: Suffix) -> bool:
        """Return whether the importance weight of `q_suffix` is nonzero."""
        return self.estimator.on_policy or q_suffix.weight > 0.0

    @inline
    def make_term(self, discount: Discount, suffix: Suffix) -> Term:
        """Return the term that a visit with this `suffix` adds to its accumulator."""
        return self.estimator.make_term(suffix)


@dataclass(frozen=True)
class FixedHorizon(UpdateRule):
    """Each visit gets the return of the next `Discount.window` steps, under any estimator."""

    @inline
    def compute_q_suffix(
        self, discount: Discount, next_suffix: Suffix, steps: Steps, step: Index, stop: int
    ) -> Suffix:
        estimator = self.estimator
        window_stop = step + discount.window  # This step has just left the window.
        if window_stop < stop and estimator.on_policy:
            value = (
                next_suffix.value - discount.last_discount * steps.rewards[np.uint64(window_stop)]
            )
            next_suffix = Suffix(value, next_suffix.weight, next_suffix.exponent)
        elif window_stop < stop:  # A ratio cannot in general be divided out, so recompute.
            next_suffix = EMPTY_SUFFIX
            for index in range(window_stop - 1, step, -1):
                next_suffix = estimator.backward(
                    discount.gamma, next_suffix, steps.rewards[np.uint64(index)]
                )
                next_suffix = estimator.apply_ratio(next_suffix, steps.ratios[np.uint64(index)])
        return estimator.backward(discount.gamma, next_suffix, steps.rewards[np.uint64(step)])


@dataclass(frozen=True)
class EqualWindows(UpdateRule):
    """Each visit gets the return of the next `Discount.window` steps, under `WholeEpisode`.

    In a truncated episode, returns to the end would be shorter for late visits than for early
    ones, which would favor whichever action is tried late. A ratio of 0 cannot be divided out when
    it leaves the window, so it is applied as a very negative exponent instead.
    """

    windowed = True

    @inline
    def compute_q_suffix(
        self, discount: Discount, next_suffix: Suffix, steps: Steps, step: Index, stop: int
    ) -> Suffix:
        value, weight, exponent = next_suffix
        window_stop = np.uint64(step + discount.window)  # This step has just left the window.
        if step + discount.window < stop:
            value -= discount.last_discount * steps.rewards[window_stop]
            ratio = 1.0 if self.estimator.on_policy else steps.ratios[window_stop]
            if ratio == 0.0:
                exponent += _ZERO_RATIO_EXPONENT
            else:
                weight, exponent = self.estimator.multiply_ratio(weight, exponent, 1.0 / ratio)
        reward = steps.rewards[np.uint64(step)]
        return self.estimator.backward(discount.gamma, Suffix(value, weight, exponent), reward)

    @inline
    def compute_v_suffix(self, q_suffix: Suffix, ratio: float) -> Suffix:
        if ratio == 0.0:
            return Suffix(q_suffix.value, q_suffix.weight, q_suffix.exponent - _ZERO_RATIO_EXPONENT)
        return self.estimator.apply_ratio(q_suffix, ratio)

    @inline
    def has_weight(self, q_suffix: Suffix) -> bool:
        return self.estimator.on_policy or q_suffix.exponent > -_ZERO_RATIO_EXPONENT / 2

    @inline
    def make_term(self, discount: Discount, suffix: Suffix) -> Term:
        value, weight, exponent = suffix
        if self.estimator.scaled:
            weight, exponent = normalize(weight, exponent)
        return self.estimator.make_term(
            Suffix(value, weight, minimum(exponent, discount.max_exponent))
        )
