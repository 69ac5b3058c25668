"""The result of `replicate`: estimators' bias, variance and mean squared error over runs."""

from dataclasses import field
from typing import Any

import numpy as np
lazy import pandas as pd

from ...kernels.stats.moments import compute_mean_and_stderr
from .base import Result, result_class

SUMMARY_FIELDS = ("bias", "bias_stderr", "variance", "variance_stderr", "mse", "mse_stderr")


def summarize_errors(errors: np.ndarray) -> list[np.ndarray]:
    """Return the SUMMARY_FIELDS of `errors` (runs, checkpoints): estimates minus the exact value.

    With a single run, the variance is NaN.
    """
    run_count, bias = len(errors), compute_mean_and_stderr(errors)
    with np.errstate(over="ignore", invalid="ignore"):
        bessel_factor = run_count / (run_count - 1) if run_count > 1 else np.nan
        squares = np.square(errors - bias[0]) * bessel_factor
        variance = compute_mean_and_stderr(squares)
        mse = compute_mean_and_stderr(np.square(errors, out=squares))
    return [*bias, *variance, *mse]


@result_class
class Replication(Result):
    """The result of `replicate`. Each dict other than `question` is keyed by estimator.

    Attributes
    ----------
    question : dict or None
        On an MDP, the arguments of `exact.diagnose` for the same problem.
    exact : float
        The true value, or NaN if it is unknown.
    runs : int
    episodes : ndarray, (checkpoints,)
        The episode counts at which each run's estimate was recorded.
    estimates, stderr : dict of ndarray, (runs, checkpoints)
        As `evaluate` reports them.
    bias, variance, mse : dict of ndarray, (checkpoints,)
        Over the runs, relative to `exact`.
    bias_stderr, variance_stderr, mse_stderr : dict of ndarray, (checkpoints,)
        The standard errors of those three.
    reasons : dict of str
        For an estimator whose standard errors are all infinite, the reason.
    """

    question: dict[str, Any] | None = field(compare=False)
    exact: float
    runs: int
    episodes: np.ndarray
    estimates: dict[str, np.ndarray]
    stderr: dict[str, np.ndarray]
    bias: dict[str, np.ndarray]
    bias_stderr: dict[str, np.ndarray]
    variance: dict[str, np.ndarray]
    variance_stderr: dict[str, np.ndarray]
    mse: dict[str, np.ndarray]
    mse_stderr: dict[str, np.ndarray]
    reasons: dict[str, str]

    def _format_summary(self) -> str:
        errors = ", ".join(f"{mse[-1]:.3g} {name}" for name, mse in self.mse.items())
        return f"{self.runs:,} runs of {self.episodes[-1]:,} episodes; final MSE {errors}"

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each estimator and episode count."""
        tables = (
            {"estimator": name, "episodes": self.episodes}
            | {column: getattr(self, column)[name] for column in SUMMARY_FIELDS}
            for name in self.estimates
        )
        return pd.concat(map(pd.DataFrame, tables), ignore_index=True)
