"""Value iteration from 0: v_k(s) = max over a of E[r + gamma v_{k-1}(s')].

After k sweeps, v is the optimal value with k steps left, and `greedy` the best first action. That
is defined for every MDP, including one with no optimal policy over an infinite horizon.
"""

import numpy as np

from ..kernels.solvers import backups
from ..kernels.sources.alias_table import TERMINAL, MDPArrays

_MIN_LAUNCH_WORK, _MAX_LAUNCH_WORK = 1 << 15, 1 << 24  # In outcomes. Ctrl-C waits for a launch.
_MIN_LAUNCH_SWEEPS = 8
_TIE_TOLERANCE = 1e-12


class ValueIteration:
    """Synchronous sweeps over the states of `model` with outcomes. Ties keep `greedy` actions.

    It converges when no value changes by more than `tolerance` times its own magnitude, or that of
    the median state. The scale is thus that of the values, whatever other actions might cost.
    """

    def __init__(
        self, model: MDPArrays, gamma: float, greedy: np.ndarray, tolerance: float
    ) -> None:
        is_usable = np.diff(model.offsets) > 0
        self.model = model
        self.tolerance = tolerance
        self.greedy = greedy.copy()
        self.sweep_count = 0
        self.has_converged = False
        tie_tolerance = _TIE_TOLERANCE if tolerance else 0.0
        self._search = backups.PolicySearch(
            gamma, 0.0, is_usable, np.zeros(len(is_usable)), self.greedy, tie_tolerance
        )
        self._states = np.flatnonzero(np.diff(model.offsets[:: model.action_count]))
        self._values = np.zeros((2, len(greedy) + 1))
        # Without termination, a change that is the same in every state affects no action.
        self._is_relative = tolerance > 0 and TERMINAL not in model.successors

    @property
    def v(self) -> np.ndarray:
        """The values (states + 1,). The last is 0, for termination."""
        return np.asarray(self._values[0])

    def _test_convergence(self) -> bool:
        """Return whether the last sweep changed every value by at most the tolerance."""
        latest, previous = self._values[:, self._states]
        changes = latest - previous
        middle = len(latest) // 2
        rounding = 8 * np.spacing(np.abs(latest)) * self._is_relative
        if self._is_relative:
            median_index = np.argpartition(latest, middle)[middle]
            changes, latest = changes - changes[median_index], latest - latest[median_index]
        magnitudes = np.abs(latest)
        magnitudes = np.maximum(magnitudes, np.partition(magnitudes, middle)[middle])
        return bool((np.abs(changes) <= self.tolerance * magnitudes + rounding).all())

    def run_until(self, sweep_count: int) -> None:
        """Sweep until there have been `sweep_count` in all, or the values converge."""
        work = len(self.model.successors)
        while self.sweep_count < sweep_count and not self.has_converged:
            count = max(_MIN_LAUNCH_SWEEPS, _MIN_LAUNCH_WORK // work, self.sweep_count // 4)
            count = min(count, -(-_MAX_LAUNCH_WORK // work), sweep_count - self.sweep_count)
            backups.iterate_values(self.model, self._search, self._states, self._values, count)
            self.sweep_count += count
            self.has_converged = self._test_convergence()
