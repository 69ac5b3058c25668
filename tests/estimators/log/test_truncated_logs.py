"""Intervals on logs with truncated episodes: never narrow and wrong, and finite where possible."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import fastmc as mc
from fastmc.cli import main
from tests.common import LOG_ESTIMATORS

METHODS = {}, {"method": "bootstrap", "resamples": 50}, {"method": "bernstein", "bound": (0, 240)}


def make_log(lifetimes, limits, get_state=lambda episodes, steps: 0 * steps, has_next=True):
    """Return subscriptions that pay 10 a month for `lifetimes`, truncated at `limits`."""
    lengths = np.minimum(lifetimes, limits)
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    steps = np.arange(len(episodes)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    columns = {"episode": episodes, "state": get_state(episodes, steps), "action": 0, "reward": 10}
    columns |= {"done": steps + 1 == lifetimes[episodes], "behavior_prob": 1}
    if has_next:
        columns["next_state"] = get_state(episodes, steps + 1)
    return mc.read_episodes(pd.DataFrame(columns))


def sample_mixture(seed, count=20_000, loyal_fraction=0.04):
    """Return lifetimes, the mask of loyal subscribers, and the true value."""
    rng = np.random.default_rng(seed)
    is_loyal = rng.random(count) < loyal_fraction
    return rng.geometric(np.where(is_loyal, 0.005, 0.5)), is_loyal, 20 + loyal_fraction * 1980


def contains_value(interval, value):
    return interval[0] < value < interval[1]


@pytest.mark.parametrize("estimator", [*LOG_ESTIMATORS, "model"])
def test_subscription_intervals_cover_the_value(estimator):
    lifetimes, _, value = sample_mixture(0)
    estimate = mc.evaluate(make_log(lifetimes, 24), estimator=estimator)
    assert estimate.stderr < math.inf or "pass horizon=" in estimate.reason
    for options in METHODS[:2] if estimator == "model" else METHODS:
        assert contains_value(estimate.interval(**options), value)
        assert contains_value(estimate.interval(0.5, **options), value)


@pytest.mark.parametrize("months", [6, 10, 14, 18, 24, 60])
def test_subscription_intervals_cover_for_any_follow_up(months):
    for seed in range(3):
        lifetimes, _, value = sample_mixture(seed)
        log = make_log(lifetimes, months)
        for estimator in "weighted", "model":
            assert contains_value(mc.evaluate(log, estimator=estimator).interval(), value)
        values = mc.predict(log)
        assert abs(values.v[0] - value) < 1.96 * values.v_stderr[0]


@pytest.mark.parametrize("has_next", [True, False])
def test_model_does_not_terminate_at_the_last_logged_month(has_next):
    lifetimes, _, value = sample_mixture(0)
    log = make_log(lifetimes, 24, lambda _, steps: steps, has_next)
    assert contains_value(mc.evaluate(log, estimator="model").interval(), value)


def test_stderr_is_infinite_with_a_rare_non_terminating_state():
    lifetimes, is_loyal, _ = sample_mixture(0, loyal_fraction=0.001)
    log = make_log(lifetimes, 5, lambda episodes, _: is_loyal[episodes].astype(int))
    assert mc.evaluate(log).stderr == math.inf


def test_difference_interval_covers_the_value():
    def list_outcomes(state, action):
        if state == "new":
            return [(0.04 * action, "loyal", 0, False), (1 - 0.04 * action, "casual", 0, False)]
        rate = 0.005 if state == "loyal" else 0.5
        return [(rate, state, 10, True), (1 - rate, state, 10, False)]

    env = mc.MDP.from_step(list_outcomes, start="new", actions=lambda x: range(1 + (x == "new")))
    log = mc.simulate(env, env.uniform_policy(), episodes=20_000, horizon=25, seed=0)
    for estimator in "weighted", "ordinary", "model":
        estimate = mc.difference(log, {"new": 1}, {"new": 0}, estimator=estimator)
        assert contains_value(estimate.interval(), 79.2)
    assert (estimate.tail, estimate.reason) == (0, None)  # The state is Markov.
    assert mc.evaluate(log, {"new": 0}).stderr < 0.3  # This target has no truncated episode.


def test_distribution_rejects_material_truncation():
    log = make_log(sample_mixture(0)[0], 24)
    with pytest.raises(ValueError, match=r"of 20,000 episodes are truncated.*horizon=24"):
        mc.distribution(log)
    assert mc.distribution(log, horizon=24).mean == pytest.approx(mc.evaluate(log).value)
    assert mc.distribution(log, gamma=0.5).quantile(0.25) == 10


def test_discounted_bound_allows_for_the_sampled_fraction():
    """The bound is tight if truncated episodes never end, so its own noise decides the coverage."""
    miss_count = 0
    for seed in range(40):
        lifetimes = np.where(np.random.default_rng(seed).random(500) < 0.1, 10**6, 1)
        miss_count += not contains_value(
            mc.evaluate(make_log(lifetimes, 3), gamma=0.99).interval(), 109
        )
    assert miss_count <= 40 * 0.05 + 3 * math.sqrt(40 * 0.05 * 0.95)


@pytest.mark.parametrize("limit", ["fixed", "last episodes"])
def test_stderr_is_finite_where_the_data_suffice(limit):
    estimates = []
    for seed in range(20):
        lifetimes = np.random.default_rng(seed).geometric(0.2, 2000)
        log = make_log(lifetimes, 24 if limit == "fixed" else np.repeat([999, 2], [1990, 10]))
        estimates += [mc.evaluate(log, estimator=name) for name in ("weighted", "model")]
    # The sampling error alone is 1.0. The test for a falling rate has a level of 2.5%.
    assert sum(estimate.stderr > 3 for estimate in estimates) <= 2
    assert sum(not contains_value(estimate.interval(), 50) for estimate in estimates) <= 6


def test_periodic_terminations_are_not_a_falling_rate():
    logs = (mc.simulate(mc.RandomWalk(), episodes=20_000, horizon=30, seed=k) for k in range(10))
    assert sum(mc.evaluate(log).stderr == math.inf for log in logs) <= 2


def test_estimate_command_quantifies_the_check_of_the_model(tmp_path):
    make_log(np.random.default_rng(0).geometric(0.2, 500), 5).to_csv(tmp_path / "log.csv")
    result = CliRunner().invoke(main, ["estimate", f"{tmp_path}/log.csv", "--gamma=0.9", "--json"])
    report = json.loads(result.stdout)
    model, weighted = (report["estimates"][name] for name in ("model", "weighted"))
    assert weighted["stderr"] > 5 * model["stderr"]
    assert "agree" not in report["why"]
    assert f"only a bias above {model['value'] - weighted['interval'][0]:.3g}" in report["why"]
