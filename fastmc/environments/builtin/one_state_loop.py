"""The MDP on which ordinary importance sampling has infinite variance."""

from ...core.mdp import MDP

_OUTCOMES: dict[str, list[tuple[float, int | None, float, bool]]] = {
    "left": [(0.9, 0, 0.0, False), (0.1, None, 1.0, True)],
    "right": [(1.0, None, 0.0, True)],
}


class OneStateLoop(MDP):
    """Sutton and Barto's Example 5.5. The only state is 0.

    "left" (action 0) loops with probability 0.9, and otherwise terminates with reward 1. "right"
    terminates with reward 0.

    Examples
    --------
    >>> round(mc.exact.evaluate(mc.OneStateLoop(), {0: "left"}), 9)
    1.0
    """

    def __init__(self) -> None:
        mdp = MDP.from_step(lambda _, action: _OUTCOMES[action], start=0, actions=list(_OUTCOMES))
        self._copy_from(mdp, "OneStateLoop()")
