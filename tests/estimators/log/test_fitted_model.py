"""Estimates from truncated logs and logs without propensities, through the empirical MDP."""

import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import fastmc as mc
from fastmc.cli import main
from problems import logs_without_propensities
from problems.small_mdps import (
    BLACKJACK,
    STICK_20,
    UNIFORM_POLICY,
    make_inventory_mdp,
    make_random_problem,
)
from tests.common import LOG_ESTIMATORS, assert_within_stderrs

INVENTORY = make_inventory_mdp()
OPTIMAL_POLICY = mc.exact.control(INVENTORY, gamma=0.95).greedy
WEEKLY_LOG = mc.simulate(INVENTORY, OPTIMAL_POLICY, episodes=2000, horizon=52, seed=0)


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_log_files_preserve_truncation(file_format, tmp_path):
    getattr(WEEKLY_LOG, f"to_{file_format}")(tmp_path / "log")
    assert mc.read_episodes(tmp_path / "log", env=INVENTORY).digest == WEEKLY_LOG.digest
    assert WEEKLY_LOG.truncated.all()


def test_estimates_do_not_treat_truncation_as_termination():
    expected, values = (
        mc.exact.predict(INVENTORY, OPTIMAL_POLICY, gamma=0.95).v,
        mc.predict(WEEKLY_LOG, gamma=0.95),
    )
    is_visited = values.v_visits > 1
    assert (np.abs(values.v - expected) < 2 * values.v_stderr)[is_visited].all()
    for options in {}, {"method": "bootstrap"}, {"method": "bernstein", "bound": (-999, 0)}:
        low, high = mc.evaluate(WEEKLY_LOG, gamma=0.95).interval(**options)
        assert low < expected[0] < high < math.inf
    assert "pass horizon=" in mc.evaluate(WEEKLY_LOG).reason
    assert np.isinf(mc.predict(WEEKLY_LOG).v_stderr[is_visited]).all()
    year = mc.evaluate(WEEKLY_LOG, horizon=52)
    assert_within_stderrs(
        year.value, year.stderr, mc.exact.evaluate(INVENTORY, OPTIMAL_POLICY, horizon=52)
    )
    assert year.stderr < 2


@pytest.mark.parametrize("has_last_states", [True, False])
def test_fitted_mdp_does_not_terminate_at_truncations(has_last_states):
    log = WEEKLY_LOG if has_last_states else replace(WEEKLY_LOG, last_states=None)
    fitted = mc.MDP.from_episodes(log)
    assert fitted.visits.sum() == log.steps - (not has_last_states) * len(log)
    assert (fitted.allowed == (fitted.visits > 0))[~fitted.terminal].all()
    estimate = mc.evaluate(log, OPTIMAL_POLICY, estimator="model", gamma=0.95)
    assert estimate.value == pytest.approx(mc.exact.control(fitted, gamma=0.95).v[0])
    assert_within_stderrs(
        estimate.value, estimate.stderr, mc.exact.evaluate(INVENTORY, OPTIMAL_POLICY, gamma=0.95)
    )
    assert estimate.stderr < 0.003 * abs(estimate.value)
    assert "may never terminate" in mc.evaluate(log, OPTIMAL_POLICY, estimator="model").reason


def test_fitted_mdp_is_unbiased_without_last_states():
    coin = mc.MDP.from_step(lambda *_: [(0.5, 0, 1, False), (0.5, 0, 1, True)], start=0, actions=1)
    log = replace(mc.simulate(coin, episodes=1e5, horizon=2, seed=0), last_states=None)
    assert mc.exact.evaluate(mc.MDP.from_episodes(log)) == pytest.approx(2, abs=0.03)


def test_model_estimator_reports_an_uncovered_action():
    estimate = mc.evaluate(WEEKLY_LOG, np.zeros(21, int), estimator="model", gamma=0.9)
    assert (estimate.stderr, estimate.covered, "action 0 in state 0" in estimate.reason) == (
        math.inf,
        False,
        True,
    )


def test_model_estimator_stderr_matches_the_jackknife():
    env, target, behavior = make_random_problem(2)
    log = mc.simulate(env, behavior, episodes=1500, seed=0)
    options = {"estimator": "model", "gamma": 0.9}
    for horizon in None, 3:
        jackknife_values = [
            mc.evaluate(log[np.arange(1500) % 100 != k], target, horizon=horizon, **options).value
            for k in range(100)
        ]
        estimate = mc.evaluate(log, target, horizon=horizon, **options)
        assert estimate.stderr == pytest.approx(np.std(jackknife_values) * 99**0.5, rel=0.25)


@pytest.mark.parametrize("name", ["inventory, 52 weeks", "machine", "lake, from 0.1-greedy play"])
def test_intervals_cover_without_propensities(name):
    problem, seed_count = logs_without_propensities.get_problems()[name], 100
    rates = logs_without_propensities.measure_intervals(problem, 1000, range(seed_count))
    finite_rates, miss_rates = rates.T
    assert finite_rates[0] > 0.95
    assert miss_rates.max() < 0.05 + 3 * math.sqrt(0.05 * 0.95 / seed_count)


def test_estimate_command_works_without_propensities(tmp_path):
    log = mc.simulate(INVENTORY, INVENTORY.uniform_policy(), episodes=3000, horizon=52, seed=0)
    replace(log, behavior_prob=None).to_csv(tmp_path / "log.csv")
    pd.DataFrame({"state": range(21), "action": OPTIMAL_POLICY}).to_csv(tmp_path / "policy.csv")
    files = [
        f"{tmp_path}/log.csv",
        f"--policy={tmp_path}/policy.csv",
        f"--best-policy={tmp_path}/best.csv",
    ]
    output = CliRunner().invoke(main, ["estimate", *files, "--gamma=0.95"]).stdout
    assert ("Trust model:" in output, "counted from the log" in output) == (True, True)
    assert mc.exact.regret(INVENTORY, mc.read_policy(tmp_path / "best.csv"), gamma=0.95) < 3


def test_estimate_command_detects_a_misspecified_model(tmp_path):
    rng = np.random.default_rng(0)
    # The second state does not reveal the first action, so it is not Markov.
    first, second = rng.integers(2, size=(2, 5000))
    steps = {
        "state": np.tile([0, 1], 5000),
        "action": np.c_[first, second].ravel(),
        "behavior_prob": 0.5,
    }
    frame = pd.DataFrame(
        steps
        | {
            "reward": np.c_[0 * first, first + 0.1 * second].ravel(),
            "episode": np.arange(10_000) // 2,
        }
    )
    frame.to_csv(tmp_path / "log.csv")
    (tmp_path / "policy.csv").write_text("state,0,1\n0,0.1,0.9\n1,0.5,0.5\n")
    result = CliRunner().invoke(
        main, ["estimate", f"{tmp_path}/log.csv", f"--policy={tmp_path}/policy.csv", "--json"]
    )
    assert "the model disagrees" in json.loads(result.stdout)["why"]


def test_estimates_do_not_depend_on_the_thread_count():
    log = mc.simulate(BLACKJACK, UNIFORM_POLICY, episodes=4e5, seed=0)
    for name in LOG_ESTIMATORS:
        serial, estimate = (
            mc.evaluate(log[:], STICK_20, estimator=name, gamma=0.9, threads=k) for k in (1, 2)
        )
        assert serial == estimate
        assert_within_stderrs(
            estimate.value, estimate.stderr, mc.exact.evaluate(BLACKJACK, STICK_20, gamma=0.9)
        )
    assert mc.predict(log, STICK_20, threads=1) == mc.predict(log, STICK_20, threads=2)
