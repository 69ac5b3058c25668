"""Observations may be any ranges, and any of Gymnasium's discrete spaces."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, strategies

import fastmc as mc


class Constant(gymnasium.Env):
    """One step from a fixed observation, whose reward is the action."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, observation):
        self.observation_space, self.observation = space, observation

    def reset(self, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, action, True, False, {}


@pytest.mark.parametrize(
    ("space", "observation", "label", "state_count"),
    [
        (spaces.Discrete(3, start=1), 3, 3, 3),
        (spaces.MultiDiscrete([2, 3], start=[-1, 5]), np.array([-1, 7]), (-1, 7), 6),
        (spaces.MultiBinary(3), np.array([1, 0, 1], np.int8), (1, 0, 1), 8),
        (spaces.MultiBinary([2, 2]), np.eye(2, dtype=np.int8), (1, 0, 0, 1), 16),
        (spaces.Tuple([spaces.Discrete(2, start=4), spaces.Discrete(2)]), (5, 0), (5, 0), 4),
        (
            spaces.Dict(b=spaces.MultiBinary(2), a=spaces.Discrete(3, start=7)),
            {"b": np.array([0, 1]), "a": 9},
            (9, 0, 1),
            12,
        ),
    ],
    ids=lambda value: str(value) if isinstance(value, spaces.Space) else "",
)
def test_from_gymnasium_accepts_a_discrete_space(space, observation, label, state_count):
    env = mc.Simulator.from_gymnasium(Constant(space, observation))
    assert len(env.states) == state_count
    assert mc.evaluate(env, {label: 1}, episodes=2).value == 1


ranges = strategies.builds(
    lambda start, size, step: range(start, start + size * step, step),
    strategies.integers(-99, 99),
    strategies.integers(1, 5),
    strategies.integers(-50, 50).filter(bool),
)


@given(ranges | strategies.tuples(ranges, ranges))
def test_index_inverts_the_labels(states):
    env = mc.Simulator(lambda rng: 0, lambda s, a, rng: (s, 0, True), 1, states=states)
    assert list(map(env.index, env.states)) == list(range(len(env.states)))


def step_price(state, action, rng, parameters):
    price, stock = state
    return (price + 50, stock - parameters[0]), float(price), price == 150


@pytest.mark.parametrize("compiled", [True, False])
def test_states_may_be_ranges_with_a_step(compiled):
    def make_shop(sold):
        options = {"states": (range(50, 200, 50), range(6, 0, -2)), "compiled": compiled}
        return mc.Simulator(lambda rng, _: (50, 6), step_price, 1, parameters=(sold,), **options)

    log = mc.simulate(make_shop(2), episodes=1)
    assert log.to_frame().state.tolist() == [(50, 6), (100, 4), (150, 2)]
    with pytest.raises(ValueError, match=r"outside states=\(range\(50, 200, 50\).*\(100, 5\)"):
        mc.simulate(make_shop(1), episodes=1)


def test_empirical_mdp_keeps_the_labels_of_a_range():
    def step(price, action, rng):
        return price + 50, float(price), price == 150

    env = mc.Simulator(lambda rng: 50, step, 1, states=range(50, 200, 50), compiled=False)
    empirical_mdp = mc.MDP.from_episodes(mc.simulate(env, episodes=2))
    assert mc.exact.evaluate(empirical_mdp, start=100) == pytest.approx(250)
