"""The importance-sampling estimators of Sutton and Barto, chapter 5, as recurrences over steps.

Each has a forward and a backward recurrence, for both sampled and logged episodes. With R_t the
product of the first t importance ratios, r_t the rewards and G the discounted return, an episode
of T steps gives a value and a weight:

    whole episode (5.5)       G, with weight R_T
    per-decision (5.9)        sum_t gamma**(t-1) R_t r_t, with weight 1
    discounting-aware (5.8)   the mean over h of r_1 + ... + r_h, with weights
                              R_h gamma**(h-1) (1 - gamma), without the last factor at h = T

A *weighted* estimator averages the values by their weights. An *ordinary* one takes the unweighted
mean of value times weight.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ..compiler.jit import inline
from ..compiler.static import Static
from ..simd.lanes import FloatLanes, Lanes, Mask, full_like, where
from . import moments
from .moments import Moments, Term
from .scaled import align, keep_in_range, to_float

_MIN_DISCOUNT = 1e-250  # A smaller one is set to 0, or it would stay subnormal, which is slow.


class WeightedSum(NamedTuple):
    """A weighted sum of values and the sum of their weights, both divided by ``2**exponent``."""

    total: FloatLanes
    weight: FloatLanes
    exponent: FloatLanes


class Prefix(NamedTuple):
    """The state of the forward recurrence, which summarizes an episode's steps so far."""

    value: FloatLanes
    discount: FloatLanes  # gamma**t. Only `WholeEpisode` uses it: the others discount `ratio`.
    ratio: FloatLanes  # The mantissa of R_t.
    exponent: FloatLanes  # The exponent of R_t.
    sum_total: FloatLanes  # These three are the `WeightedSum` of `DiscountingAware`.
    sum_weight: FloatLanes
    sum_exponent: FloatLanes


class Suffix(NamedTuple):
    """The state of the backward recurrence: the value and weight of the rest of an episode."""

    value: FloatLanes
    weight: FloatLanes
    exponent: FloatLanes  # The binary exponent of `weight`.


EMPTY_PREFIX = Prefix(0.0, 1.0, 1.0, 0.0, 0.0, 0.0, 0.0)
EMPTY_SUFFIX = Suffix(0.0, 1.0, 0.0)


@inline
def add_weighted(
    sums: WeightedSum, value: FloatLanes, weight: FloatLanes, exponent: FloatLanes, scaled: bool
) -> WeightedSum:
    """Return `sums` plus `value`, with the weight ``weight * 2**exponent``."""
    total, total_weight, common_exponent = sums
    if scaled:
        old_factor, new_factor, common_exponent = align(
            total_weight, common_exponent, weight, exponent
        )
        total, total_weight, weight = (
            total * old_factor,
            total_weight * old_factor,
            weight * new_factor,
        )
    return WeightedSum(total + weight * value, total_weight + weight, common_exponent)


@inline
def compute_weighted_mean(sums: WeightedSum) -> Suffix:
    """Return the mean of `sums`, or 0 if it has no weight, together with its total weight."""
    value = where(sums.weight == 0.0, 0.0, sums.total / sums.weight)
    return Suffix(value, sums.weight, sums.exponent)


@dataclass(frozen=True)
class Estimator(Static):
    """Turns rewards and ratios into terms. Subclasses define the first three methods."""

    weighted: bool
    scaled: bool = True  # Whether products of ratios need a separate exponent.

    on_policy: ClassVar[bool] = False
    """Whether every ratio is 1, so that none has to be read."""

    def forward(
        self, gamma: float, prefix: Prefix, reward: FloatLanes, ratio: FloatLanes, done: Mask
    ) -> tuple[Prefix, Suffix]:
        """Append a step to `prefix`.

        Where `done`, the returned suffix is that of the complete episode, and the prefix is reset.
        """
        raise NotImplementedError

    def backward(self, gamma: float, next_suffix: Suffix, reward: FloatLanes) -> Suffix:
        """Prepend a step to `next_suffix`, without its ratio. The result is the suffix for q."""
        raise NotImplementedError

    def get_carry(self, gamma: float) -> float:
        """Return the fraction of a reward's weight that later ratios multiply.

        It is the constant c in the recursion of `fastmc.solvers.variance`.
        """
        raise NotImplementedError

    @inline
    def multiply_ratio(
        self, product: FloatLanes, exponent: FloatLanes, ratio: FloatLanes
    ) -> tuple[Lanes, Lanes]:
        """Return the mantissa and exponent of ``product * 2**exponent * ratio``."""
        return (
            keep_in_range(product * ratio, exponent) if self.scaled else (product * ratio, exponent)
        )

    @inline
    def apply_ratio(self, q_suffix: Suffix, ratio: FloatLanes) -> Suffix:
        """Return the suffix for v at a step, given its `q_suffix` and importance `ratio`."""
        weight, exponent = self.multiply_ratio(q_suffix.weight, q_suffix.exponent, ratio)
        return Suffix(q_suffix.value, weight, exponent)

    @inline
    def make_term(self, suffix: Suffix) -> Term:
        """Return the term of `suffix` for weighted or for ordinary importance sampling."""
        value, weight, exponent = suffix
        if self.weighted:
            return Term(value, weight, exponent, weight > 0.0)
        product = to_float(value * weight, exponent, self.scaled)
        return Term(product, full_like(1.0, value), full_like(0.0, value), weight > 0.0)

    @inline
    def add(self, sums: Moments, suffix: Suffix, mask: Mask) -> Moments:
        """Add the term of `suffix` to `sums` where `mask`. Call `finalize` before reading them."""
        return moments.add(sums, self.make_term(suffix), mask, self.scaled)

    @inline
    def finalize(self, sums: Moments) -> Moments:
        """Fill in the fields of `sums` that `add` skips."""
        return sums


@inline
def _reset_prefix(estimator: Estimator, prefix: Prefix, done: Mask) -> Prefix:
    """Reset the value and the product of ratios in `prefix` where `done`."""
    value, discount, product, exponent, total, weight, sum_exponent = prefix
    exponent = where(done, 0.0, exponent) if estimator.scaled else exponent
    product = product if estimator.on_policy else where(done, 1.0, product)
    return Prefix(where(done, 0.0, value), discount, product, exponent, total, weight, sum_exponent)


@dataclass(frozen=True)
class WholeEpisode(Estimator):
    """Weights the return by the product of all the episode's ratios (section 5.5)."""

    discounted: bool = True  # Whether gamma may be below 1.

    def get_carry(self, gamma: float) -> float:
        return 1.0

    @inline
    def forward(
        self, gamma: float, prefix: Prefix, reward: FloatLanes, ratio: FloatLanes, done: Mask
    ) -> tuple[Prefix, Suffix]:
        value, discount, product, exponent, total, weight, sum_exponent = prefix
        product, exponent = self.multiply_ratio(product, exponent, ratio)
        if self.discounted:
            value += discount * reward
            discount = where(done, 1.0, where(discount < _MIN_DISCOUNT, 0.0, discount * gamma))
        else:
            value += reward
        prefix = Prefix(value, discount, product, exponent, total, weight, sum_exponent)
        return _reset_prefix(self, prefix, done), Suffix(value, product, exponent)

    @inline
    def backward(self, gamma: float, next_suffix: Suffix, reward: FloatLanes) -> Suffix:
        next_value = gamma * next_suffix.value if self.discounted else next_suffix.value
        return Suffix(reward + next_value, next_suffix.weight, next_suffix.exponent)


@dataclass(frozen=True)
class MeanReturn(WholeEpisode):
    """The sample mean of returns, which every estimator equals on-policy. It computes no weight."""

    weighted: bool = True
    scaled: bool = False
    on_policy = True

    @inline
    def multiply_ratio(
        self, product: FloatLanes, exponent: FloatLanes, ratio: FloatLanes
    ) -> tuple[Lanes, Lanes]:
        return product, exponent

    @inline
    def make_term(self, suffix: Suffix) -> Term:
        return Term(suffix.value, suffix.weight, suffix.exponent, suffix.weight > 0.0)

    @inline
    def add(self, sums: Moments, suffix: Suffix, mask: Mask) -> Moments:
        return moments.add_unweighted(sums, suffix.value, mask)

    @inline
    def finalize(self, sums: Moments) -> Moments:
        return moments.finalize_unweighted(sums)


@dataclass(frozen=True)
class PerDecision(Estimator):
    """Weights each reward by the product of the ratios up to its step (section 5.9).

    A suffix's weight is 1, or 0 if a zero ratio has left it no contribution.
    """

    def get_carry(self, gamma: float) -> float:
        return 0.0

    @inline
    def forward(
        self, gamma: float, prefix: Prefix, reward: FloatLanes, ratio: FloatLanes, done: Mask
    ) -> tuple[Prefix, Suffix]:
        value, discount, product, exponent, total, weight, sum_exponent = prefix
        product, exponent = self.multiply_ratio(product, exponent, ratio)
        value += to_float(product * reward, exponent, True)
        suffix_weight = where((product > 0.0) | (value != 0.0), full_like(1.0, value), 0.0)
        prefix = Prefix(value, discount, product * gamma, exponent, total, weight, sum_exponent)
        return _reset_prefix(self, prefix, done), Suffix(
            value, suffix_weight, full_like(0.0, value)
        )

    @inline
    def backward(self, gamma: float, next_suffix: Suffix, reward: FloatLanes) -> Suffix:
        # Value times weight is the per-decision return, so its magnitude can go in the exponent.
        next_value = gamma * next_suffix.value * next_suffix.weight
        reward_factor, next_factor, common_exponent = align(
            reward, full_like(0.0, reward), next_value, next_suffix.exponent
        )
        value, exponent = keep_in_range(
            reward * reward_factor + next_value * next_factor, common_exponent
        )
        weight = where((next_suffix.weight > 0.0) | (value != 0.0), full_like(1.0, value), 0.0)
        return Suffix(value, weight, exponent)


@dataclass(frozen=True)
class DiscountingAware(Estimator):
    """Averages flat partial returns, with 1 - gamma as a termination probability (section 5.8)."""

    def get_carry(self, gamma: float) -> float:
        return gamma

    @inline
    def forward(
        self, gamma: float, prefix: Prefix, reward: FloatLanes, ratio: FloatLanes, done: Mask
    ) -> tuple[Prefix, Suffix]:
        value, discount, product, exponent, total, weight, sum_exponent = prefix
        product, exponent = self.multiply_ratio(product, exponent, ratio)
        value += reward
        step_weight = where(done, product, product * (1.0 - gamma))
        sums = add_weighted(
            WeightedSum(total, weight, sum_exponent), value, step_weight, exponent, True
        )
        total, weight = where(done, 0.0, sums.total), where(done, 0.0, sums.weight)
        prefix = Prefix(value, discount, product * gamma, exponent, total, weight, sums.exponent)
        return _reset_prefix(self, prefix, done), compute_weighted_mean(sums)

    @inline
    def backward(self, gamma: float, next_suffix: Suffix, reward: FloatLanes) -> Suffix:
        one_step_return = WeightedSum(
            reward * (1.0 - gamma), full_like(1.0 - gamma, reward), full_like(0.0, reward)
        )
        weight = gamma * next_suffix.weight
        return compute_weighted_mean(
            add_weighted(
                one_step_return, reward + next_suffix.value, weight, next_suffix.exponent, True
            )
        )
