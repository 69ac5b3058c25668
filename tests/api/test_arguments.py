"""Policies, the other arguments of the public functions, and the form of their results."""

import dataclasses
import json
import pickle

import numpy as np
import pytest

import fastmc as mc
from problems.small_mdps import BLACKJACK, SOFT_13, STICK_20, UNIFORM_POLICY


def replace_row(row):
    policy = STICK_20.copy()
    policy[BLACKJACK.index(SOFT_13)] = row
    return policy


@pytest.mark.parametrize(
    "policy",
    [
        STICK_20.astype(np.float32),
        STICK_20.argmax(axis=1),
        STICK_20.tolist(),
        np.asfortranarray(STICK_20),
        {state: int(state[0] < 20) for state in BLACKJACK.states},
        {state: STICK_20[row] for row, state in enumerate(BLACKJACK.states)},
        lambda state: state[0] < 20,
        lambda state: {int(state[0] < 20): 1.0},
    ],
)
def test_evaluate_gives_one_result_for_every_policy_form(policy):
    for game in BLACKJACK, mc.Blackjack("book"):  # Neither queries the policy at a natural.
        result = mc.evaluate(game, policy, episodes=1000, seed=0)
        assert result == mc.evaluate(game, game.stick_on(20), episodes=1000, seed=0)


def test_evaluate_detects_a_policy_modified_in_place():
    policy = BLACKJACK.stick_on(20)
    before = mc.evaluate(BLACKJACK, policy, episodes=1e5, gamma=0.9, seed=0)
    policy[:] = BLACKJACK.stick_on(17)
    assert (
        mc.evaluate(BLACKJACK, policy, episodes=1e5, gamma=0.9, seed=0).value > before.value + 0.1
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policy": STICK_20.T}, "transposed"),
        ({"policy": STICK_20[:100]}, r"shape \(200, 2\)"),
        ({"policy": replace_row([1.5, -0.5])}, r"\(13, 2, True\) include a negative"),
        ({"policy": replace_row([np.nan, 1])}, r"\(13, 2, True\) include NaN"),
        ({"policy": replace_row([0.5, 0.4])}, r"\(13, 2, True\) sum to 0.9"),
        ({"policy": np.full(200, 2)}, "not an action"),
        ({"policy": np.full(200, 0.5)}, "not an action"),
        ({"policy": {SOFT_13: 0}}, r"does not cover state \(12, 1, False\)"),
        ({"policy": lambda state: None}, "not an action"),
        ({"policy": "stick"}, "must hold numbers"),
        ({"policy": None}, "a policy is needed"),
        ({"behavior": BLACKJACK.stick_on(12)}, r"never takes action 1 in state \(12, 1, False\)"),
        ({"start": (22, 2, True)}, "is not a state"),
        ({"start": (13, 11, True)}, "is not a state"),
        ({"start": {SOFT_13: 0.5}}, "start probabilities sum to 0.5"),
        *[({"episodes": n}, "episodes must be a") for n in (0, -5, 2.5, np.nan, 1e30, "9", True)],
        *[({"gamma": gamma}, "gamma must be from 0 to 1") for gamma in (-0.1, 1.1, np.nan)],
        ({"episodes": None}, "pass episodes=|episodes must be a"),
        ({"estimator": "best"}, "estimator must be one of"),
        ({"seed": -1}, "seed must be"),
        ({"threads": 0}, "threads must be"),
        ({"env": "blackjack"}, "env must be a fastmc MDP"),
    ],
)
@pytest.mark.parametrize("function", [mc.evaluate, mc.predict])
def test_evaluate_and_predict_name_an_invalid_argument(function, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(**{"env": BLACKJACK, "policy": STICK_20, "episodes": 10} | arguments)


@pytest.mark.parametrize(
    "make_result",
    [
        lambda: mc.evaluate(BLACKJACK, STICK_20, episodes=1, seed=3),
        lambda: mc.predict(BLACKJACK, STICK_20, episodes=10, seed=3),
        lambda: mc.control(BLACKJACK, episodes=10, seed=3),
        lambda: mc.replicate(BLACKJACK, STICK_20, runs=3, episodes=[1, 10], seed=3),
        lambda: mc.evaluate(mc.simulate(BLACKJACK, UNIFORM_POLICY, episodes=10, seed=0), STICK_20),
        lambda: mc.exact.predict(BLACKJACK, STICK_20),
        lambda: mc.exact.control(BLACKJACK),
        lambda: mc.exact.diagnose(BLACKJACK, STICK_20, behavior=UNIFORM_POLICY),
        lambda: mc.compare(BLACKJACK, STICK_20),
    ],
)
def test_result_is_frozen_and_converts(make_result):
    result = make_result()
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.seed = 4
    assert not any(x.flags.writeable for x in vars(result).values() if isinstance(x, np.ndarray))
    fields = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert fields["version"] == mc.__version__
    assert fields["parameters"]["gamma"] == 1
    assert len(result.to_frame())
    assert len(repr(result)) < 250
    assert "<table" in result._repr_html_()
    assert pickle.loads(pickle.dumps(result)) == result
    assert np.ravel(result.plot())[0].has_data()
