"""A function that is tabulated must be a pure function of its arguments."""

import itertools
import random
import secrets
from collections import defaultdict
from functools import cache, lru_cache, partial

import gymnasium
import numba
import numpy as np
import pytest
from hypothesis import given, strategies
from scipy import stats

import fastmc as mc
from fastmc.core.policy import as_probabilities
from problems.small_mdps import BLACKJACK, STICK_20, UNIFORM_POLICY, make_chain_mdp

TWO_STATES = make_chain_mdp(2)
RARE = 1e-3


class Agent:
    def __init__(self, epsilon):
        self.epsilon = epsilon
        self.settings = {"generator": np.random.default_rng(0)}
        self.call_count = 0

    def act(self, state):
        return int(self.settings["generator"].random() < self.epsilon)

    def act_on_schedule(self, state):
        self.call_count += 1
        return int(self.call_count % 1000 == 0)


def close_over(value, get_action):
    return lambda state: get_action(value)


def count_visits(counts, state):
    counts[state] += 1
    return int(counts[state] > 500)


IMPURE = {
    "random.choice": lambda: lambda state: random.choice([0, 1]),
    "rare np.random": lambda: lambda state: int(np.random.rand() < 1e-9),
    "one state draws": lambda: lambda state: int(state == 1 and random.random() < 1e-9),
    "closure": lambda: close_over(np.random.default_rng(0), lambda x: int(x.random() < 1e-9)),
    "bound method": lambda: Agent(1e-9).act,
    "action space": lambda: close_over(gymnasium.spaces.Discrete(2), lambda x: x.sample()),
    "scipy": lambda: lambda state: stats.bernoulli.rvs(1e-9),
    "new generator": lambda: lambda state: int(np.random.default_rng().random() < 10 * RARE),
    "secrets": lambda: lambda state: int(secrets.randbelow(1000) == 0),
    "numba": lambda: numba.njit(lambda state: int(np.random.random() < RARE)),
    "cycle": lambda: close_over(itertools.cycle([0, 1]), next),
    "exhausted iterator": lambda: close_over(iter([0, 0]), next),
    "rare iterator": lambda: close_over(itertools.count(), lambda x: int(next(x) == 999)),
    "rare counter": lambda: Agent(0).act_on_schedule,
    "array of counts": lambda: partial(count_visits, np.zeros(2)),
}


def get_global_states():
    return random.getstate(), repr(np.random.get_state()[1].tolist()), np.random.get_state()[2:]


@pytest.mark.parametrize("name", IMPURE)
def test_policy_that_is_impure_is_rejected(name):
    policy, before = IMPURE[name](), get_global_states()
    with pytest.raises(ValueError, match=r"not a pure function.*return the probabilities.*rng"):
        mc.exact.evaluate(TWO_STATES, policy)
    assert get_global_states() == before


def test_policy_leaves_a_private_generator_unchanged():
    agent = Agent(0.5)
    with pytest.raises(ValueError, match="not a pure function"):
        as_probabilities(BLACKJACK, agent.act)
    assert agent.settings["generator"].random() == np.random.default_rng(0).random()


def choose_randomly(state):
    return random.choice([0, 1])


SIMULATOR = mc.Simulator(lambda rng: 0, lambda s, a, rng: (s, a, True), 2, states=2, compiled=False)


@pytest.mark.parametrize(
    ("subject", "call"),
    [
        ("policy", lambda x: mc.evaluate(BLACKJACK, x, episodes=9)),
        ("policy", lambda x: mc.predict(SIMULATOR, x, episodes=9)),
        ("policy", lambda x: mc.difference(BLACKJACK, UNIFORM_POLICY, x, episodes=9)),
        ("policy", lambda x: mc.exact.predict(BLACKJACK, x)),
        ("policy", lambda x: mc.evaluate(mc.simulate(SIMULATOR, [[0.5] * 2] * 2, episodes=9), x)),
        ("policy", lambda x: mc.sweep("evaluate", {"policy": [x]}, env=BLACKJACK, episodes=9)),
        ("behavior", lambda x: mc.evaluate(BLACKJACK, STICK_20, behavior=x, episodes=9)),
        ("behavior", lambda x: mc.control(BLACKJACK, method="off_policy", behavior=x, episodes=9)),
        ("policy", lambda x: mc.control(BLACKJACK, initial=x, episodes=9)),
        (
            "allowed",
            lambda x: mc.Simulator(
                **SIMULATOR.functions, actions=2, states=2, allowed=lambda s, a: x(s)
            ),
        ),
    ],
)
def test_tabulated_functions_are_all_checked(subject, call):
    with pytest.raises(ValueError, match=f"{subject} is not a pure function"):
        call(choose_randomly)


def test_from_step_rejects_random_outcomes():
    def list_outcomes(state, action):
        return [(1.0, state + 1, float(random.random() < 1e-9), state == 3)]

    with pytest.raises(ValueError, match=r"outcomes is not a pure function.*use a Simulator"):
        mc.MDP.from_step(list_outcomes, start=0, actions=2)
    assert len(mc.MDP.from_step(cache(list_outcomes), start=0, actions=2).states) == 4


def stick_on_20(state):
    return int(state[0] < 20)


def make_q_policy(make_row):
    q = defaultdict(make_row)
    return lambda state: int(np.argmax(q[state] + 9 * np.eye(2)[stick_on_20(state)]))


def reseed_and_stick(state):
    random.seed(state[0])
    return stick_on_20(state) + int(random.random())


def write_to_buffer(buffer, state):
    buffer[:] = np.eye(2)[stick_on_20(state)]
    return buffer


PURE = {
    "cache": lambda: cache(stick_on_20),
    "small cache": lambda: lru_cache(8)(stick_on_20),
    "defaultdict": lambda: make_q_policy(lambda: np.zeros(2)),
    "defaultdict with random initial values": lambda: make_q_policy(lambda: np.random.rand(2)),
    "seeded by the state": lambda: reseed_and_stick,
    "logs its calls": lambda: partial(lambda log, state: log.append(1) or stick_on_20(state), []),
    "reuses its result": lambda: partial(write_to_buffer, np.zeros(2)),
}


@pytest.mark.parametrize("name", PURE)
def test_policy_that_is_pure_is_accepted(name):
    before = get_global_states()
    np.testing.assert_array_equal(as_probabilities(BLACKJACK, PURE[name]()), STICK_20)
    assert get_global_states() == before


@given(strategies.integers(1, 40), strategies.integers(2, 3000))
def test_policy_with_counter_of_any_period_is_rejected(state_count, period):
    counter = itertools.count(1)
    with pytest.raises(ValueError, match="two results"):
        as_probabilities(
            make_chain_mdp(state_count), lambda state: int(next(counter) % period == 0)
        )


def test_purity_check_repeats_only_a_sample_of_a_large_table(monkeypatch):
    env = mc.Simulator(**SIMULATOR.functions, actions=2, states=50_000)
    lookups = []
    monkeypatch.setattr(env, "states", type("Labels", (tuple,), {})(env.states))
    type(env.states).__getitem__ = lambda self, index: lookups.append(index) or index
    as_probabilities(env, lambda state: state % 2)
    assert 50_000 < len(lookups) <= 51_024
