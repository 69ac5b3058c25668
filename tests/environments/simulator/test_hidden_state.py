"""`start=` needs functions whose entire state is the value that they pass."""

import random
import sqlite3
from contextlib import closing

import pytest

import fastmc as mc
from tests.common import assert_within_stderr


class Corridor:
    """Each of 250 steps costs 1. Only the position is returned as the state."""

    def reset(self, rng):
        self.time = 0
        return 0

    def step(self, position, action, rng):
        self.time += 1
        return position, -1.0, self.time >= 250


class HiddenCoin:
    """`reset` draws a rarely used value that `step` only reads."""

    def reset(self, rng):
        self.prize = rng.random()
        return 0

    def step(self, state, action, rng):
        return state, self.prize * (rng.random() < 1e-4), True


class Cycle:
    """It ignores the state that it is given, and returns to its start by itself."""

    position = 0

    def reset(self, rng):
        return 0

    def step(self, state, action, rng):
        self.position = (self.position + 1) % 3
        return self.position, 1.0, self.position == 0


def make_simulator(model):
    return mc.Simulator(model.reset, model.step, 1, states=3, compiled=False)


@pytest.mark.parametrize("model", [Corridor, HiddenCoin, Cycle])
@pytest.mark.parametrize("function", [mc.evaluate, mc.predict, mc.simulate, mc.control])
def test_start_rejects_stateful_object(model, function):
    env = make_simulator(model())
    with pytest.raises(ValueError, match=r"start= replaces reset.*stateful object"):
        function(env, start=1, episodes=10)


def test_evaluate_accepts_stateful_object_without_start():
    env = make_simulator(Corridor())
    assert mc.evaluate(env, episodes=10).value == -250
    assert mc.difference(env, [0] * 3, lambda state, rng: 0, episodes=3).value == 0


def test_start_rejects_state_outside_fingerprint():
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:

        def reset(rng):
            database.execute("PRAGMA user_version = 0")
            return 0

        def step(state, action, rng):
            (time,) = database.execute("PRAGMA user_version").fetchone()
            database.execute(f"PRAGMA user_version = {time + 1}")
            return state, -1.0, time >= 9

        with pytest.raises(ValueError, match="step gave two results"):
            mc.evaluate(mc.Simulator(reset, step, 1, compiled=False), start=0, episodes=10)


class Model:
    """Its methods are pure, though they fill a cache and draw from `random`."""

    def __init__(self):
        self.costs = {}

    def get_cost(self, position):
        return self.costs.setdefault(position, -1.0)

    def reset(self, rng):
        return [int(self.get_cost(rng.integers(99)) + 1)]

    def step(self, state, action, rng):
        state[0] += random.random() < 0.5
        return state, self.get_cost(state[0]), state[0] == 5


def test_start_accepts_pure_functions():
    model = Model()
    env = mc.Simulator(model.reset, model.step, 1, compiled=False)
    assert_within_stderr(mc.evaluate(env, start=[3], episodes=2000, seed=0), -4)


def test_start_needs_no_policy_for_the_states_of_reset():
    env = mc.Simulator(lambda rng: 0, lambda s, a, rng: (s, a, True), 2, states=2, compiled=False)
    assert mc.evaluate(env, {1: 1}, start=1, episodes=2).value == 1


def test_start_accepts_object_that_is_the_state():
    corridor = Corridor()

    def reset(rng):
        corridor.reset(rng)
        return corridor

    def step(state, action, rng):
        return state, *state.step(0, action, rng)[1:]

    start = Corridor()
    start.time = 240
    env = mc.Simulator(reset, step, 1, compiled=False)
    assert mc.evaluate(env, start=start, episodes=10).value == -10
