"""An error that only a rare episode reaches is raised by the kernel, and names the function."""

import math
from typing import NamedTuple

import numpy as np
import pytest

import fastmc as mc
from tests.common import ROOT, assert_within_stderr, run_python

CASES = BACKOFF, DOUBLING, SHIFT, TRUNCATION, ROOT_OF_NEGATIVE, DRAW, NONE = range(7)


def step_rarely(state, action, rng, parameters):
    """One function for all the cases, so that it compiles once. `is_rare` evades the check."""
    case, is_rare = parameters[0], rng.random() < 1e-5
    if case == BACKOFF:
        reward = min(2 ** (70 if is_rare else 3), 60)
    elif case == DOUBLING:
        state = 2 * state if state or not is_rare else 1
        return state, 0.0, state == 0
    elif case == SHIFT:
        reward = 1 << (64 if is_rare else 3)
    elif case == TRUNCATION:
        reward = int(4e19 if is_rare else 8.5)
    elif case == ROOT_OF_NEGATIVE:
        reward = math.sqrt(-1.0 if is_rare else 0.5) < 1
    elif case == DRAW:
        reward = rng.integers(8 + 292 * is_rare, 9 + 292 * is_rare, dtype=np.uint8)
    else:
        reward = 8
    return state, float(reward), True


def evaluate_case(case):
    env = mc.Simulator(lambda rng, parameters: 0, step_rarely, 1, parameters=(case,))
    return mc.evaluate(env, episodes=2e6, horizon=100, seed=0)


@pytest.mark.parametrize("case", [BACKOFF, DOUBLING, SHIFT, TRUNCATION])
def test_rare_overflow_raises_overflow_error(case):
    with pytest.raises(OverflowError, match="the simulator's step raised OverflowError"):
        evaluate_case(case)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (ROOT_OF_NEGATIVE, "math domain error in math.sqrt"),
        (DRAW, "high is out of bounds for uint8"),
    ],
)
def test_rare_invalid_argument_raises_value_error(case, message):
    with pytest.raises(ValueError, match=f"the simulator's step raised ValueError: {message}"):
        evaluate_case(case)


def test_untaken_branches_raise_nothing():
    assert evaluate_case(NONE).value == 8


def test_rare_overflow_in_estimator_names_estimator():
    def estimate(episode):
        return float(1 << 4 * len(episode.rewards)), 1.0

    env = mc.MDP.from_step(lambda s, a: [(0.5, 0, 1, False), (0.5, 0, 1, True)], start=0, actions=1)
    with pytest.raises(OverflowError, match="the estimator raised OverflowError"):
        mc.evaluate(env, [0], estimator=estimate, episodes=1e6, seed=0)


class Deck(NamedTuple):
    ranks: list
    suits: int


def draw_card(state, action, rng, deck):
    return state, rng.choice(deck.ranks * deck.suits), True


def test_list_parameter_is_repeated_in_python_and_rejected_when_compiled():
    def evaluate(ranks, **options):
        env = mc.Simulator(lambda rng, deck: 0, draw_card, 1, parameters=Deck(ranks, 4), **options)
        return mc.evaluate(env, episodes=2000, seed=0)

    assert_within_stderr(evaluate([1, 2, 3, 4, 5], compiled=False), 3)
    assert_within_stderr(
        evaluate(np.arange(1, 6)), 12
    )  # It has the same compiled types as the list.
    with pytest.raises(TypeError, match=r"deck\.ranks \* deck\.suits.*\n.*list\(\.\.\.\)"):
        evaluate([1, 2, 3, 4, 5])


@pytest.mark.slow
def test_simulator_compiles_with_lazy_imports_and_without_source():
    code = """
import cloudpickle, fastmc as mc
exec("def step(s, a, rng): return s, sum(rng.random() < 2 for _ in range(3)), True")
step = cloudpickle.loads(cloudpickle.dumps(step))
print(mc.evaluate(mc.Simulator(lambda rng: 0, step, 1), episodes=9).value)
"""
    assert run_python("-X", "lazy_imports=all", "-c", code, cwd=ROOT).stdout == "3.0\n"
