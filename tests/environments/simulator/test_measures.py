"""A first measure that is constant leaves the others usable."""

from typing import NamedTuple

import pytest

import fastmc as mc
from fastmc.core import reasons
from tests.common import assert_within_stderr


class Shift(NamedTuple):
    cost: float
    served: int


def evaluate_shifts(count_served):
    def step(state, action, rng):
        return state, Shift(-20_000.0, count_served(rng)), True

    env = mc.Simulator(lambda rng: 0, step, 1, compiled=False)
    return mc.evaluate(env, episodes=2000, seed=0)


def test_evaluate_with_constant_first_measure_reports_the_others():
    estimate = evaluate_shifts(lambda rng: rng.poisson(4))
    assert estimate.value == -20_000
    assert estimate.reason == reasons.CONSTANT_FIRST_MEASURE
    assert "use more" not in repr(estimate)
    assert f"served {estimate.measures['served'].value:.3f} ± " in repr(estimate)
    assert_within_stderr(estimate.measures["served"], 4)
    assert_within_stderr(estimate.ratio("cost", "served"), -5000)


def test_evaluate_with_constant_measures_has_infinite_stderr():
    estimate = evaluate_shifts(lambda rng: int(rng.random() < 1e-12))
    assert estimate.stderr == pytest.approx(float("inf"))
    assert estimate.reason == reasons.CONSTANT_RETURNS
