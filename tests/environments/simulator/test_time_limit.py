"""No call steps a simulator past its time limit, or a Gymnasium environment past truncation."""

import gymnasium
import numpy as np
import pytest

import fastmc as mc
from tests.common import assert_within_stderrs, mark_long

PRICES = np.array([3.0, 1.0, 4.0, 1.0, 5.0, 9.0])
DAYS = len(PRICES)
REMAINING = np.cumsum(PRICES[::-1])[::-1]


class Market(gymnasium.Env):
    """Action 1 earns the day's price. There is no price after the last day."""

    action_space = gymnasium.spaces.Discrete(2)
    observation_space = gymnasium.spaces.Discrete(DAYS + 1)

    def reset(self, seed=None, options=None):
        self.day = 0
        return 0, {}

    def step(self, action):
        self.day += 1
        return self.day, action * PRICES[self.day - 1], False, False, {}


def step_market(day, action, rng):
    return day + 1, action * PRICES[day], False


def make_market(backend):
    if backend == "gymnasium":
        return mc.Simulator.from_gymnasium(gymnasium.wrappers.TimeLimit(Market(), DAYS))
    options = {"states": DAYS + 1, "time_limit": DAYS, "compiled": backend == "compiled"}
    return mc.Simulator(lambda rng: 0, step_market, 2, **options)


ALWAYS_SELL = [1] * (DAYS + 1)


@pytest.mark.parametrize("backend", ["gymnasium", "python", mark_long("compiled")])
def test_predict_estimates_remaining_return(backend):
    values = mc.predict(make_market(backend), ALWAYS_SELL, episodes=9)
    np.testing.assert_allclose(values.v[:DAYS], REMAINING)


@pytest.mark.parametrize("options", [{}, {"step_size": 1.0}], ids=str)
def test_predict_ends_a_shorter_horizon_at_the_time_limit(options):
    values = mc.predict(make_market("gymnasium"), ALWAYS_SELL, horizon=4, episodes=9, **options)
    np.testing.assert_allclose(values.v[:4], [PRICES[day : day + 4].sum() for day in range(4)])


def test_predict_agrees_with_the_exact_values_under_a_deadline():
    time_aware = gymnasium.wrappers.TimeAwareObservation(
        gymnasium.make("FrozenLake-v1", max_episode_steps=3, reward_schedule=(1, -1, 0.5)),
        flatten=False,
    )
    env = mc.Simulator.from_gymnasium(
        time_aware, observe=lambda x: (x["obs"], x["time"][0]), states=(16, range(4))
    )
    values = mc.predict(env, env.uniform_policy(), episodes=2000, seed=0)
    lake = mc.MDP.from_gymnasium("FrozenLake-v1", reward_schedule=(1, -1, 0.5))
    rows = [env.index((0, time)) for time in range(2)]
    expected = [
        mc.exact.evaluate(lake, lake.uniform_policy(), horizon=3 - time) for time in range(2)
    ]
    assert_within_stderrs(values.v[rows], values.v_stderr[rows], expected)


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("gymnasium", {"method": "exploring_starts"}),
        ("python", {"method": "exploring_starts"}),
        ("compiled", {"method": "exploring_starts"}),
        ("gymnasium", {"method": "epsilon_soft"}),
        ("gymnasium", {"method": "off_policy"}),
        ("gymnasium", {"method": "model"}),
        ("python", {"method": "exploring_starts", "step_size": 0.2}),
        ("python", {"method": "epsilon_soft", "step_size": 0.2, "epsilon": 0.3}),
        mark_long("compiled", {"method": "exploring_starts", "step_size": 0.2}),
        mark_long("compiled", {"method": "epsilon_soft"}),
    ],
    ids=str,
)
def test_control_learns_every_day_within_the_time_limit(backend, options):
    solution = mc.control(make_market(backend), episodes=2000, seed=0, **options)
    if "step_size" not in options:  # A constant step size leaves the early days noisy.
        assert solution.greedy[:DAYS].tolist() == [1] * DAYS
    assert solution.q[DAYS - 1] == pytest.approx([0, PRICES[-1]])


def test_evaluate_difference_and_simulate_stop_at_truncation():
    env = make_market("gymnasium")
    assert mc.evaluate(env, ALWAYS_SELL, horizon=99, episodes=9).value == PRICES.sum()
    assert mc.difference(env, ALWAYS_SELL, [0] * (DAYS + 1), episodes=9).value == PRICES.sum()
    log = mc.simulate(env, ALWAYS_SELL, episodes=9)
    assert (log.longest, log.truncated.all()) == (DAYS, True)
