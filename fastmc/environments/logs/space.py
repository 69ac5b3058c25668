"""The state and action labels of a log whose environment is unknown."""

from collections.abc import Hashable, Sequence

import numpy as np

from ...core.mdp_builder import MAX_PAIRS
from ...core.space import Space


class LoggedSpace(Space):
    """The `states` and `actions` of a log. A policy is queried only where `is_visited` is set.

    `is_visited` may be shorter than `states`, and the remaining states are then unvisited.
    """

    complete = False

    def __init__(
        self, states: Sequence[Hashable], actions: Sequence[Hashable], is_visited: np.ndarray
    ) -> None:
        if len(states) * len(actions) > MAX_PAIRS:
            raise ValueError(
                f"{len(states):,} states with {len(actions):,} actions are more than {MAX_PAIRS:,} "
                "state-action pairs; fastmc is for tabular problems"
            )
        allowed = np.broadcast_to(True, (len(states), len(actions)))
        super().__init__(states, actions, allowed, np.zeros(len(states), bool))
        self.is_decision_state = np.pad(is_visited, (0, len(states) - len(is_visited)))
