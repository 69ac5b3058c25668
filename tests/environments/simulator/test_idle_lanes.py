"""A lane that takes no step raises no error."""

import pytest

import fastmc as mc


def step_list(state, action, rng):
    return [state[0] + 1 + action], 1.0, state[0] + 1 + action > 4


def make_simulator(**options):
    """Return a simulator whose observation starts at 1 and increases, so 0 is unreachable."""
    return mc.Simulator(lambda rng: [1], step_list, 2, lambda state: state[0], 5, **options)


SLOW, FAST = (dict.fromkeys(range(1, 5), action) for action in (0, 1))


def test_evaluate_accepts_policy_without_unreachable_observation():
    assert mc.evaluate(make_simulator(), SLOW, episodes=9).value == 4


def test_evaluate_accepts_allowed_without_unreachable_observation():
    env = make_simulator(allowed=lambda observation, action: observation > 0)
    assert mc.evaluate(env, FAST, episodes=9).value == 2


def test_evaluate_rejects_policy_without_reachable_observation():
    with pytest.raises(ValueError, match=r"does not cover a state.*: 3"):
        mc.evaluate(make_simulator(), {1: 0, 2: 0, 4: 0}, episodes=9)


def test_difference_skips_lane_that_waits_for_other_policy():
    assert mc.difference(make_simulator(), SLOW, FAST, episodes=9).value == 2
