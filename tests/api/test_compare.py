"""`compare` accepts correct values, and detects incorrect ones."""

import numpy as np
import pytest

import fastmc as mc
from problems.small_mdps import BLACKJACK, SOFT_13, STICK_20


def test_compare_accepts_correct_estimates_at_any_visit_count():
    for seed, episodes in enumerate([100, 1000, 10_000, 1_000_000]):
        values = mc.predict(BLACKJACK, STICK_20, episodes=episodes, seed=seed)
        assert not mc.compare(BLACKJACK, STICK_20, v=values.v, visits=values.v_visits).outliers
        assert not mc.compare(BLACKJACK, STICK_20, q=values.q, visits=values.q_visits).outliers


def test_compare_detects_one_incorrect_state():
    values = mc.predict(BLACKJACK, STICK_20, episodes=1e7, seed=0)
    v = dict(zip(BLACKJACK.states, values.v, strict=True))
    v[SOFT_13] += 0.06
    assert mc.compare(BLACKJACK, STICK_20, v=v, visits=values.v_visits).outliers == [SOFT_13]
    assert mc.compare(BLACKJACK, STICK_20, v=v, stderr=values.v_stderr).outliers == [SOFT_13]
    assert not mc.compare(BLACKJACK, STICK_20, v=v, visits=100).outliers


def test_compare_tests_a_labeled_q_against_the_optimum():
    optimal_q = mc.exact.control(BLACKJACK).q[BLACKJACK.index(SOFT_13)]
    q = {(SOFT_13, 0): optimal_q[0], (SOFT_13, 1): optimal_q[1] + 1e-3}
    assert mc.compare(BLACKJACK, q=q).outliers == [(SOFT_13, 1)]


def test_compare_reports_the_regret_of_a_policy():
    comparison = mc.compare(BLACKJACK, STICK_20)
    assert comparison.regret == pytest.approx(0.3535540 - 0.0465560, abs=1e-7)
    assert comparison.outliers == BLACKJACK.get_state_labels(
        mc.exact.control(BLACKJACK).greedy != STICK_20.argmax(axis=1)
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one of v and q"),
        ({"v": np.zeros(3)}, "shape"),
        ({"v": np.zeros(200), "visits": -1}, "0 or more"),
    ],
)
def test_compare_names_an_invalid_argument(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mc.compare(BLACKJACK, **arguments)
