"""How `control` selects its method."""

import pytest

import fastmc as mc
from fastmc.api.control import select_method
from problems.small_mdps import BLACKJACK, ONE_STATE_LOOP, UNIFORM_POLICY


@pytest.mark.parametrize(
    ("env", "method", "keywords", "expected"),
    [
        (BLACKJACK, None, {}, "exploring_starts"),
        (ONE_STATE_LOOP, None, {}, "model"),
        (ONE_STATE_LOOP, None, {"initial": [0], "curve": [9], "explore": "uniform"}, "model"),
        (ONE_STATE_LOOP, None, {"batch": 1}, "exploring_starts"),
        (BLACKJACK, None, {"epsilon": 0.1}, "epsilon_soft"),
        (BLACKJACK, None, {"epsilon": 0.1, "behavior": UNIFORM_POLICY}, "off_policy"),
        (BLACKJACK, "model", {"epsilon": 0.1}, "model"),
    ],
)
def test_select_method_follows_the_method_then_keywords_then_environment(
    env, method, keywords, expected
):
    assert select_method(env, method, keywords) == expected


def test_select_method_defaults_to_model_for_a_log():
    log = mc.simulate(BLACKJACK, UNIFORM_POLICY, episodes=9, seed=0)
    assert select_method(log, None, {}) == "model"
