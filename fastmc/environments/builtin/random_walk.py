"""The random walk: a Markov reward process on which to compare prediction methods."""

from ...core import checks
from ...core.mdp import MDP


class RandomWalk(MDP):
    """Sutton and Barto's Example 6.2. It has one action, so it needs no policy.

    States 0, 1, ... lie in a row, and a walk begins in the middle. Each step goes left or right
    with equal probability. Exiting on the right terminates with reward 1.

    Parameters
    ----------
    states : int
        The number of non-terminal states.
    left_reward : float
        The reward for exiting on the left. Example 7.1 has 19 states, and -1.

    Examples
    --------
    >>> (6 * mc.exact.predict(mc.RandomWalk()).v).round(9)
    array([1., 2., 3., 4., 5.])
    """

    def __init__(self, states: int = 5, left_reward: float = 0.0) -> None:
        states = checks.check_integer("states", states)
        left_reward = checks.check_number("left_reward", left_reward)
        exit_rewards = {-1: left_reward, states: 1.0}

        def list_outcomes(state: int, _: int) -> list[tuple[float, int | None, float, bool]]:
            return [
                (0.5, None, exit_rewards[next_state], True)
                if next_state in exit_rewards
                else (0.5, next_state, 0.0, False)
                for next_state in (state - 1, state + 1)
            ]

        mdp = MDP.from_step(list_outcomes, start=states // 2, actions=1)
        self._copy_from(mdp, f"RandomWalk({states}{f', {left_reward:g}' * bool(left_reward)})")
