"""The result of `best`."""

from dataclasses import field
from typing import Any

import numpy as np
lazy import pandas as pd

from .base import Result, result_class, to_jsonable
from .estimate import Estimate, format_estimate


@result_class
class Choice(Result):
    """The result of `best`.

    Attributes
    ----------
    labels : dict
        The chosen candidate's label for each name of the grid.
    estimate : Estimate
        Its value, from independent episodes. None in the partial result of an interrupted call.
    episodes : int
        The total number of sampled episodes.
    decided : bool
        Whether the selection guarantee holds.
    reason : str or None
        Why `decided` is false.
    """

    labels: dict[str, Any]
    estimate: Estimate | None
    episodes: int
    decided: bool
    reason: str | None
    # The rest are for `to_frame`. `chosen` is an index into the others, which are by candidate.
    candidates: list[tuple[object, ...]] = field(compare=False)
    chosen: int
    values: np.ndarray
    gaps: np.ndarray
    gap_stderr: np.ndarray
    played: np.ndarray  # Episode counts.

    def _format_summary(self) -> str:
        summary = ", ".join(f"{name}={label!r:.40}" for name, label in self.labels.items())
        if self.estimate is not None:
            summary += f", value {format_estimate(self.estimate.value, self.estimate.stderr)}"
        if not self.decided:
            summary += f" (undecided: {self.reason})"
        return f"{summary}, among {len(self.candidates):,} candidates in {self.episodes:,} episodes"

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"candidates": to_jsonable(self.candidates)}

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each candidate: its labels, `value`, `gap` to the choice, `episodes`.

        A gap is measured on paired episodes, so it is more precise than the two values.
        """
        names = list(self.labels)
        frame = pd.DataFrame([dict(zip(names, row, strict=True)) for row in self.candidates])
        frame.attrs["grid"] = names
        return frame.assign(
            value=self.values, gap=self.gaps, gap_stderr=self.gap_stderr, episodes=self.played
        )
