"""The result of `evaluate`: a value with its standard error and confidence interval."""

import math
from dataclasses import field, replace
from statistics import NormalDist
from typing import Any

import numpy as np

from ...kernels.stats.extremes import accumulate_terms
from .. import checks
from ..reasons import CONSTANT_FIRST_MEASURE, CONSTANT_RETURNS
from ..standard_errors import Diagnostics, SampleSummary, VarianceBounds, compute_error_fields
from .base import Fields, Result, result_class

MEASURE_FIELDS = "value", "stderr", "reason"
"""The fields that differ between the measures of an estimate."""


def compute_tail_probability(level: float) -> float:
    """Return the probability in each tail of a two-sided interval at confidence `level`."""
    if not 0 < checks.check_number("level", level) < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level}")
    return (1 - level) / 2


def format_estimate(value: float, stderr: float) -> str:
    """Return "`value` ± `stderr`", both rounded to the second significant digit of `stderr`."""
    if not 1e-12 < stderr < 1e12:
        return f"{value:.7g} ± {stderr:.2g}"
    digits = max(1 - math.floor(math.log10(stderr)), 0)
    return f"{value:.{digits}f} ± {stderr:.{digits}f}"


@result_class
class Estimate(Result):
    """The result of `evaluate`.

    Attributes
    ----------
    value, stderr : float
        The estimate and its standard error.
    episodes : int
    ess : float
        The effective sample size, sum(R)**2 / sum(R**2) over the episodes' importance ratios R.
    truncated : int
        The number of episodes truncated at a horizon, whether explicit or implied by gamma.
    reason : str or None
        Why `stderr` is infinite.
    measures : dict
        If a simulator's reward is a NamedTuple, an Estimate for each of its fields.
    """

    value: float
    stderr: float
    episodes: int
    ess: float
    truncated: int = 0
    reason: str | None = None
    measures: dict[str, Estimate] = field(default_factory=dict)
    # The means (batches, measures) of independent batches of episodes, and the batches' weights.
    batches: np.ndarray | None = field(compare=False, default=None)
    batch_weights: np.ndarray | None = field(compare=False, default=None)

    @classmethod
    def of(cls, parameters: dict[str, Any], fields: Fields) -> Estimate:
        """Build an estimate from `fields`, in which a measure's keys are "measure NAME FIELD"."""
        top_level = {key: value for key, value in fields.items() if not key.startswith("measure ")}
        shared = {key: value for key, value in top_level.items() if not key.startswith("batch")}
        measures = {}
        for name in dict.fromkeys(key.split()[1] for key in fields if key not in top_level):
            specific = {key: fields[f"measure {name} {key}"] for key in MEASURE_FIELDS}
            measures[name] = cls(parameters=parameters | {"measure": name}, **shared | specific)
        reasons = [measure.reason for measure in measures.values()]
        if reasons[:1] == [CONSTANT_RETURNS] and None in reasons:
            top_level["reason"] = CONSTANT_FIRST_MEASURE
        return cls(parameters=parameters, measures=measures, **top_level)

    def ratio(self, a: str, b: str) -> Estimate:
        """Estimate the mean of measure `a` over the mean of measure `b`, such as sales / demand."""
        if self.batches is None or self.batch_weights is None:
            raise ValueError("a ratio needs a simulator whose reward is a NamedTuple of measures")
        names = list(self.measures)
        numerator, denominator = (
            self.measures[checks.check_choice("a measure", name, names)] for name in (a, b)
        )
        if not denominator.value:
            raise ValueError(f"the mean of {b} is 0, so the ratio is undefined")
        value = numerator.value / denominator.value
        # By the delta method, the ratio's error is that of the mean of (a - value * b) / mean(b).
        terms = self.batches[:, names.index(a)] - value * self.batches[:, names.index(b)]
        sample = SampleSummary.from_accumulators(
            accumulate_terms(terms / denominator.value, self.batch_weights, bucket_count=1)
        )
        diagnostics: Diagnostics = {
            measure.reason: True
            for measure in (numerator, denominator)
            if measure.reason and measure.reason != CONSTANT_RETURNS
        }
        bounds = VarianceBounds(
            is_deterministic=lambda: a == b or numerator.stderr == denominator.stderr == 0
        )
        parameters = self.parameters | {"measure": f"{a} / {b}"}
        error_fields = compute_error_fields(sample, bounds, diagnostics)
        return replace(numerator, parameters=parameters, value=value, **error_fields)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Return the normal confidence interval at `level`."""
        margin = -NormalDist().inv_cdf(compute_tail_probability(level)) * self.stderr
        return (
            (self.value - margin, self.value + margin) if margin < math.inf else (-margin, margin)
        )

    def scalars(self) -> Fields:
        scalars = {name: x for name, x in super().scalars().items() if not name.startswith("batch")}
        for name, measure in self.measures.items():
            column = f"measure_{name}" if name in scalars else name
            scalars |= {column: measure.value, f"{column}_stderr": measure.stderr}
        return scalars

    def __float__(self) -> float:
        return self.value

    def _format_summary(self) -> str:
        estimate = format_estimate(self.value, self.stderr)
        reason = f" ({self.reason})" if self.reason else ""
        ess = f", ess {self.ess:,.0f}" if round(self.ess) != self.episodes else ""
        summary = f"{estimate}{reason} from {self.episodes:,} episodes{ess}{self._format_groups()}"
        if self.reason == CONSTANT_FIRST_MEASURE:
            for name, measure in list(self.measures.items())[1:]:
                summary += f", {name} {format_estimate(measure.value, measure.stderr)}"
        return summary
