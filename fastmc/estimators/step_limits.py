"""Computes the step at which episodes are truncated, for evaluation and for control.

A `horizon` limits a return to that many steps. Without one, an episode is truncated only where
that does not change the values. A simulator's `time_limit` ends every return: no step follows it.
"""

import math

from ..kernels.stats.updates import Discount
from ..kernels.step_buffer import MAX_STEPS, NO_HORIZON, StepLimits
from ..solvers.discounting import compute_effective_horizon
from .sampling.accumulators import make_discount

MAX_WINDOW = MAX_STEPS // 2
"""The maximum number of steps in a `ReturnWindow`."""

_LEARNING_LOOKAHEAD = 6.0  # Times 1 / (1 - gamma). Ranking actions needs less than valuing them.
_MIN_UNDISCOUNTED_WINDOW = 100
_NEGLIGIBLE_TRUNCATED_FRACTION = 1e-3
_MAX_DETOUR_FACTOR = 256  # Times the shortest path to the farthest state.


def get_step_limits(gamma: float, horizon: int | None, lookahead: bool = False) -> StepLimits:
    """Return the limits for evaluating a fixed policy at discount `gamma`, up to `horizon`.

    With `lookahead`, an episode continues until its last recorded visit has a complete return.
    """
    steps = min(horizon or NO_HORIZON, compute_effective_horizon(gamma))
    return StepLimits(min(2 * steps if lookahead else steps, NO_HORIZON), steps)


def apply_time_limit(limits: StepLimits, time_limit: int | None) -> StepLimits:
    """Return `limits` with episodes truncated after at most `time_limit` steps."""
    return limits._replace(horizon=min(limits.horizon, time_limit or NO_HORIZON))


class ReturnWindow:
    """Control's limits: each visit in the first `recorded_steps` gets a return of `window` steps.

    The window is `horizon`, if there is one. Below gamma 1 the discount sets it. At gamma 1 it
    grows with the lengths of terminated episodes, so that eventually only those of a policy that
    loops are truncated. `recorded_steps` grows if some states are visited only after it. Episodes
    that would exceed `time_limit` are truncated there, and every visit is then recorded with the
    return that remains.

    Args:
        initial_window: the first window at gamma 1.
        max_distance: the length of the shortest path to the farthest state.
        max_episode_length: if episodes need no truncation, more steps than any of them takes.
    """

    def __init__(
        self,
        gamma: float,
        horizon: int | None,
        initial_window: int,
        max_distance: int,
        max_episode_length: int | None = None,
        time_limit: int | None = None,
    ) -> None:
        self.gamma = gamma
        self.max_distance = max_distance
        self.max_episode_length = max_episode_length
        self.time_limit = time_limit
        self.only_first_step = False
        self.horizon = None if max_episode_length or (horizon or 0) >= MAX_WINDOW else horizon
        if gamma < 1:
            window = get_learning_window(gamma, None)
        else:
            window = max(initial_window, _MIN_UNDISCOUNTED_WINDOW)
        self.window = min(self.horizon or window, compute_effective_horizon(gamma), MAX_WINDOW)
        self._min_window = self.window
        self.recorded_steps = min(max(self.window // 3, max_distance + 1), MAX_WINDOW)

    def get_limits(self) -> StepLimits:
        """Return the limits for the episode source."""
        if self.max_episode_length:
            return StepLimits(self.max_episode_length, self.max_episode_length)
        recorded_steps = 1 if self.only_first_step else self.recorded_steps
        if self.time_limit and recorded_steps + self.window > self.time_limit:
            return StepLimits(self.time_limit, 1 if self.only_first_step else self.time_limit)
        return StepLimits(recorded_steps + self.window, recorded_steps)

    def get_discount(self) -> Discount:
        """Return the discount and window for the update rule."""
        return make_discount(self.gamma, NO_HORIZON if self.max_episode_length else self.window)

    def adapt(
        self,
        episode_count: int,
        max_length: float,
        truncated_fraction: float,
        has_late_visits: bool,
    ) -> None:
        """Resize after a stage whose terminated episodes took up to about `max_length` steps.

        `episode_count` is the total so far. `has_late_visits` says whether some state was visited
        only after `recorded_steps`.
        """
        if self.gamma == 1 and not self.horizon:
            # Early policies have very long episodes, which are not worth completing.
            if truncated_fraction < _NEGLIGIBLE_TRUNCATED_FRACTION:
                max_window = self.window
            else:
                max_window = min(2 * self.window, episode_count // 10, MAX_WINDOW)
            self.window = max(
                min(math.ceil(max_length), max_window), self.window // 2, self._min_window
            )
            self.recorded_steps = max(self.recorded_steps, self.window // 3)
        if has_late_visits and self.recorded_steps < _MAX_DETOUR_FACTOR * (self.max_distance + 1):
            self.recorded_steps = min(2 * self.recorded_steps, MAX_WINDOW)

    def lengthen(self) -> None:
        """Make the window long enough for its returns to be reported as values."""
        if not self.horizon:
            window = 8 * self.window if self.gamma == 1 else compute_effective_horizon(self.gamma)
            self.window = self._min_window = min(window, MAX_WINDOW)


def get_learning_window(gamma: float, horizon: int | None) -> int:
    """Return the number of steps that matter for ranking policies at `gamma`, up to `horizon`."""
    lookahead = MAX_STEPS if gamma == 1 else math.ceil(_LEARNING_LOOKAHEAD / (1 - gamma))
    return min(horizon or MAX_STEPS, lookahead, MAX_STEPS)
