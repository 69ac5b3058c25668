"""`simulate`: recorded episodes."""

import fastmc as mc
from problems.small_mdps import load_gymnasium_mdp


def test_simulate_episode_repr_shows_the_last_state():
    cliff = load_gymnasium_mdp("CliffWalking-v1")
    lines = repr(mc.simulate(cliff, mc.exact.control(cliff).policy, episodes=2)[1]).splitlines()
    assert lines[0] == "Episode 1, with rewards that sum to -13"
    assert [lines[1].strip(), lines[-1].strip()] == [
        "0  36: action 0, reward -1",
        "terminated in 47",
    ]
    assert repr(mc.simulate(cliff, [0] * 48, episodes=1, horizon=99)).endswith("truncated in 0")
