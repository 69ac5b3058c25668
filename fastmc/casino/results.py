"""The results of `evaluate` and `control` in a casino."""

import math
from dataclasses import field
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from scipy.optimize import isotonic_regression

from ..core import checks
from ..core.results.base import Result, result_class, to_jsonable
from ..core.results.estimate import Estimate
from .casino import Casino
from .chart import Chart
from .counting import Counting
from .trip import Figure, Trip, check_non_negative, make_figure

_RAMP_COUNT = 400  # The scales of bets that `best_ramp` tries.
_PRIOR_SD = 0.001  # About how far the value at a count lies from a parabola through them all.
_MIN_RELATIVE_FREQUENCY = 1e-3  # Of the rounds at the most frequent count.
_LOWEST_COUNT = -999  # A ramp's key for the bet at every low count.


@result_class
class CasinoEstimate(Estimate):
    """The result of `evaluate` in a casino. Its `value` is the mean win of a round.

    Attributes
    ----------
    sd : float
        The standard deviation of a round.
    mean_bet : float
    score : float
        1e6 times the squared mean over the variance, with the mean's sign.
    shoes : int
    counts, wins, rounds : ndarray
        `rounds` (counts, wins) is the histogram of the count before the deal and the win per unit
        bet.
    bets : ndarray
        The bet at each count.
    """

    sd: float
    mean_bet: float
    score: float
    shoes: int
    counts: np.ndarray
    wins: np.ndarray
    rounds: np.ndarray
    bets: np.ndarray

    def _compute_moments(self) -> tuple[np.ndarray, ...]:
        """Return the rounds, the mean win and the mean squared win at each count."""
        rounds = self.rounds.sum(axis=1)
        return rounds, *((self.rounds * self.wins**power).sum(axis=1) / rounds for power in (1, 2))

    @property
    def by_count(self) -> pd.DataFrame:
        """For each count before the deal: its frequency, and the value of a bet of 1 there."""
        rounds, value, mean_square = self._compute_moments()
        variance = (mean_square - value**2).clip(0)
        # A few rounds can all be equal by chance, so their variance is taken to be at least 1.
        stderr = np.sqrt(np.maximum(variance, rounds < 100) / rounds)
        columns = {"frequency": rounds / rounds.sum(), "value": value, "stderr": stderr}
        return pd.DataFrame(columns | {"variance": variance}, pd.Index(self.counts, name="count"))

    @property
    def score_stderr(self) -> float:
        """The standard error of `score`."""
        return make_figure(self, lambda mean: 1e6 * mean * abs(mean) / (self.sd**2 or 1)).stderr

    def scalars(self) -> dict[str, Any]:
        return super().scalars() | {"score_stderr": self.score_stderr}

    def risk_of_ruin(self, bankroll: float) -> Figure:
        """Return the probability of ever losing `bankroll`, by the Brownian approximation."""
        bankroll = check_non_negative("bankroll", bankroll)

        def compute_risk(mean: float) -> float:
            if mean <= 0 or not self.sd:
                return float(mean < 0 or self.sd > 0)
            return math.exp(-2 * mean * bankroll / self.sd**2)

        return make_figure(self, compute_risk)

    def trip(self, bankroll: float, hours: float, rounds_per_hour: float = 100) -> Trip:
        """Return the statistics of `hours` of play, which stops if `bankroll` is lost."""
        return Trip.of(self, bankroll, hours, rounds_per_hour)

    def _smooth_values(self) -> np.ndarray:
        """Return the value at each count, shrunk toward a fitted parabola by its variance."""
        rounds, value, mean_square = self._compute_moments()
        variances = mean_square.clip(1) / rounds
        degree = min(2, len(value) - 1)
        curve = np.polynomial.Polynomial.fit(self.counts, value, degree, w=variances**-0.5)
        # A parabola extrapolates badly, so it is held constant over the rare counts.
        frequent = self.counts[rounds >= _MIN_RELATIVE_FREQUENCY * rounds.max()]
        fitted = curve(self.counts.clip(frequent[0], frequent[-1]))
        return np.asarray(fitted + (value - fitted) * _PRIOR_SD**2 / (_PRIOR_SD**2 + variances))

    def best_ramp(self, spread: int, sit_out: bool | None = None) -> dict[int, float]:
        """Return the non-decreasing bets with the best score, for the `bets` of a `Counting`.

        They are from 1 to `spread` times the smallest bet that was placed. They may be 0 too if
        `sit_out`, which by default is whether the player did.
        """
        spread = checks.check_integer("spread", spread, 1, 10**6)
        sit_out = (
            (self.bets == 0).any() if sit_out is None else checks.check_boolean("sit_out", sit_out)
        )
        unit = self.bets.min(initial=self.bets.max() or 1, where=self.bets > 0)
        rounds, _, mean_square = self._compute_moments()
        value = self._smooth_values()
        # The best bet is proportional to value over mean square. An isotonic fit pools rare counts.
        ratio = isotonic_regression(
            value / mean_square.clip(1e-9), weights=rounds * mean_square + 1e-9
        ).x
        ramps = np.rint(np.geomspace(1, 1e4 * spread, _RAMP_COUNT)[:, None] * ratio).clip(1, spread)
        first_bet_indices = range(len(ratio) if sit_out else 1)
        ramps = np.concatenate(
            [ramps * (np.arange(len(ratio)) >= first) for first in first_bet_indices]
        )
        scores = ramps @ (rounds * value) / np.sqrt(ramps**2 @ (rounds * mean_square)).clip(1e-300)
        best = unit * ramps[scores.argmax()]
        rises = np.flatnonzero(np.diff(best, prepend=best[0]) > 0)
        steps = {_LOWEST_COUNT: best[0]} if best[0] != self.bets[0] or best[0] == 0 else {}
        steps |= dict(zip(self.counts[rises].tolist(), best[rises], strict=True))
        return {count: int(bet) if bet.is_integer() else float(bet) for count, bet in steps.items()}

    def _format_summary(self) -> str:
        return super()._format_summary().replace(" episodes", " rounds")


@result_class
class CasinoSolution(Result):
    """The result of `control` in a casino.

    Attributes
    ----------
    table : Casino
    policy : Chart or Counting
        With ``count=``, it has the indices and the insurance index.
    episodes : int
        The rounds that were played.
    undecided : list
        The cells whose best play is within two standard errors of another.
    indices : list of dict
        What `to_frame` shows, with the most valuable first. "crossing" is the count at which the
        two plays have equal values, with its "stderr". "gain" is what the index adds to a round,
        for the bet that goes with the count at the decision.
    """

    table: Casino = field(compare=False)
    policy: Chart | Counting = field(compare=False)
    episodes: int
    undecided: list[tuple[str, int]]
    indices: list[dict[str, Any]]

    @property
    def chart(self) -> Chart:
        """The policy's chart."""
        return self.policy.chart if isinstance(self.policy, Counting) else self.policy

    def _format_summary(self) -> str:
        indices = f", {len(self.indices)} indices" * (self.chart is not self.policy)
        return (
            f"a chart from {self.episodes:,} rounds, {len(self.undecided)} cells undecided{indices}"
        )

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"chart": to_jsonable(self.chart.to_frame().to_dict("index"))}

    def to_frame(self) -> pd.DataFrame:
        """Return the indices, or the chart if there is no count."""
        if self.chart is self.policy:
            return self.chart.to_frame().reset_index()
        names = "hand", "dealer", "index", "above", "below", "crossing", "stderr", "gain"
        return pd.DataFrame(self.indices, columns=list(names))
