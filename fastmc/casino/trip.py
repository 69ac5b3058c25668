"""Bankroll statistics from a round's mean win and standard deviation.

A bankroll is modeled as Brownian motion with drift, which is accurate once it is many times the
largest bet. The probabilities follow from the reflection principle.
"""

import math
from collections.abc import Callable, Mapping
from typing import Protocol

lazy from scipy.optimize import brentq
lazy from scipy.special import log_ndtr, ndtr

from ..core import checks
from ..core.results.base import Result, result_class
from ..core.results.estimate import format_estimate


class RoundEstimate(Protocol):
    """The members of a `CasinoEstimate` that a trip depends on. That class imports this module."""

    @property
    def value(self) -> float: ...
    @property
    def stderr(self) -> float: ...
    @property
    def sd(self) -> float: ...
    @property
    def seed(self) -> int | None: ...
    @property
    def parameters(self) -> Mapping[str, object]: ...


class Figure(float):
    """A function of an estimate's value, with a `stderr` propagated from the estimate's."""

    stderr: float

    def __repr__(self) -> str:
        return format_estimate(float(self), self.stderr)


def make_figure(estimate: RoundEstimate, function: Callable[[float], float]) -> Figure:
    """Return `function` of `estimate`. Its error is half its change over value ± stderr."""
    figure = Figure(function(estimate.value))
    figure.stderr = math.inf
    if estimate.stderr < math.inf:
        low, high = (function(estimate.value + side * estimate.stderr) for side in (-1, 1))
        figure.stderr = 0.0 if low == high else abs(high - low) / 2
    return figure


def check_non_negative(name: str, value: float) -> float:
    """Return `value`, the argument `name`, as a finite float that is not negative."""
    if not 0 <= checks.check_number(name, value) < math.inf:
        raise ValueError(f"{name} must be 0 or more, not {value}")
    return float(value)


def _compute_probability_above(level: float, win: float, sd: float, bankroll: float) -> float:
    """Return the probability that a trip ends above `level`, without first losing `bankroll`.

    `win` and `sd` are the mean and the standard deviation of the whole trip.
    """
    reflected = -2 * win * bankroll / sd**2 + log_ndtr((win - level - 2 * bankroll) / sd)
    return max(float(ndtr((win - level) / sd)) - math.exp(reflected), 0.0)


def _compute_ruin_probability(win: float, sd: float, bankroll: float) -> float:
    """Return the probability that a trip with mean `win` and deviation `sd` loses `bankroll`."""
    reflected = -2 * win * bankroll / sd**2 + log_ndtr((win - bankroll) / sd)
    return min(float(ndtr((-win - bankroll) / sd)) + math.exp(reflected), 1.0)


@result_class
class Trip(Result):
    """The result of `CasinoEstimate.trip`. Each figure but `sd` has a `stderr`.

    Attributes
    ----------
    per_hour, win : float
        The mean win of an hour, and of the whole trip if it never stops at ruin.
    sd : float
        The standard deviation of that trip's win.
    n0 : float
        The rounds after which the mean win equals one standard deviation.
    ruin : float
        The probability of losing the bankroll within the trip.
    chance_ahead : float
        The probability of ending it with more than the bankroll.
    """

    per_hour: Figure
    win: Figure
    sd: float
    n0: Figure
    ruin: Figure
    chance_ahead: Figure

    @classmethod
    def of(
        cls, estimate: RoundEstimate, bankroll: float, hours: float, rounds_per_hour: float
    ) -> Trip:
        """Return the trip for a round's `estimate`. See `CasinoEstimate.trip`."""
        arguments = {"bankroll": bankroll, "hours": hours, "rounds_per_hour": rounds_per_hour}
        arguments = {name: check_non_negative(name, value) for name, value in arguments.items()}
        rounds = hours * rounds_per_hour
        if not (sd := estimate.sd * math.sqrt(rounds)):
            raise ValueError("a trip needs hours and rounds_per_hour above 0, and a nonzero bet")
        return cls(
            parameters={**estimate.parameters, **arguments},
            seed=estimate.seed,
            per_hour=make_figure(estimate, lambda mean: mean * rounds_per_hour),
            win=make_figure(estimate, lambda mean: mean * rounds),
            sd=sd,
            n0=make_figure(
                estimate, lambda mean: (estimate.sd / mean) ** 2 if mean > 0 else math.inf
            ),
            ruin=make_figure(
                estimate, lambda mean: _compute_ruin_probability(mean * rounds, sd, bankroll)
            ),
            chance_ahead=make_figure(
                estimate, lambda mean: _compute_probability_above(0, mean * rounds, sd, bankroll)
            ),
        )

    def bankroll_for(self, risk: float) -> float:
        """Return the bankroll that this trip loses with probability `risk`."""
        if not 0 < checks.check_number("risk", risk) < 1:
            raise ValueError(f"risk must be between 0 and 1, such as 0.05, not {risk}")
        upper_bound = abs(self.win) + 40 * self.sd
        return float(
            brentq(
                lambda bankroll: _compute_ruin_probability(self.win, self.sd, bankroll) - risk,
                0,
                upper_bound,
            )
        )

    def _format_summary(self) -> str:
        return f"{self.per_hour!r} an hour, ruin {self.ruin!r}, ahead {self.chance_ahead!r}"
