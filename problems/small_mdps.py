"""Small MDPs and policies whose exact solutions are cheap."""

from functools import cache

import numpy as np

import fastmc as mc

BLACKJACK = mc.Blackjack()
STICK_20, UNIFORM_POLICY = BLACKJACK.stick_on(20), BLACKJACK.uniform_policy()
SOFT_13, SOFT_13_VALUE = (13, 2, True), -0.2772041918250022  # A state, and its value for STICK_20.
ONE_STATE_LOOP = mc.OneStateLoop()

load_gymnasium_mdp = cache(mc.MDP.from_gymnasium)


def make_random_problem(seed, cyclic=True, integer_rewards=False):
    """Return an MDP whose last state is terminal, a target policy, and a behavior close to it."""
    rng = np.random.default_rng(seed)
    state_count, action_count = rng.integers(3, 7), rng.integers(2, 4)
    shape = state_count, action_count, state_count
    P = rng.random(shape) * (rng.random(shape) < 0.7)
    P *= 1 if cyclic else np.triu(np.ones((state_count, state_count)), 1)[:, None]
    P[..., -1] += P.sum(axis=2) * 0.4 + 0.1
    P /= P.sum(axis=2, keepdims=True)
    R = rng.normal(size=shape)
    R = np.round(2 * R) if integer_rewards else R
    env = mc.MDP.from_arrays(P, R, terminal=[state_count - 1], layout="states_first")
    target, other = rng.dirichlet(np.full(action_count, 4.0), (2, state_count))
    return env, target, 0.75 * target + 0.25 * other


def make_chain_mdp(length, reward=1.0):
    """Return a path of `length` states, with two equivalent actions that each give `reward`."""
    return mc.MDP.from_step(
        lambda state, _: [(1.0, state + 1, reward, state == length - 1)], start=0, actions=2
    )


def make_inventory_mdp():
    """Return a non-terminating inventory problem, with stock from 0 to 20 and Poisson demand."""
    weights = np.cumprod([1.0, *(4 / np.arange(1, 16))])

    def list_outcomes(stock, order):
        for demand, probability in enumerate(weights / weights.sum()):
            surplus, shortage = max(stock + order - demand, 0), max(demand - stock - order, 0)
            cost = 10 * (order > 0) + 2 * order + 0.5 * surplus + 8 * shortage
            yield probability, surplus, -cost, False

    return mc.MDP.from_step(list_outcomes, start=0, actions=lambda stock: range(21 - stock))


def make_one_state_mdp(*actions):
    """Return an MDP in which each of `actions` is a list of (probability, reward, terminated)."""

    def list_outcomes(_, action):
        return [(p, 0, reward, terminated) for p, reward, terminated in actions[action]]

    return mc.MDP.from_step(list_outcomes, start=0, actions=len(actions))
