"""`sweep`: grids of calls, locally and on Dask."""

import os
import signal
import threading
import time

import numpy as np
import pytest
from distributed import Client

import fastmc as mc
from problems.small_mdps import BLACKJACK, STICK_20, UNIFORM_POLICY, load_gymnasium_mdp
from tests.common import assert_within_stderrs

POLICIES = {"stick 12": BLACKJACK.stick_on(12), "stick 20": STICK_20}
LAKE = load_gymnasium_mdp("FrozenLake-v1")
LAKE_POLICY = mc.exact.control(LAKE, gamma=0.99).policy
SOFT_LAKE_POLICY = 0.9 * LAKE_POLICY + 0.025


def list_results(frame):
    return [result.to_dict() for result in frame["result"]]


def test_sweep_rows_have_labels_fields_and_reproducible_seeds():
    grid = {"policy": POLICIES, "gamma": [0.5, 1.0]}
    frame = mc.sweep(mc.evaluate, grid, env=BLACKJACK, episodes=1e5, runs=2, seed=0)
    assert frame["policy"].tolist() == ["stick 12"] * 4 + ["stick 20"] * 4
    assert frame["run"].tolist() == [0, 1] * 4
    assert frame["seed"].nunique() == 8
    exact = []
    for row in frame.itertuples():
        policy = POLICIES[row.policy]
        assert row.result == mc.evaluate(
            BLACKJACK, policy, gamma=row.gamma, episodes=1e5, seed=row.seed
        )
        exact.append(mc.exact.evaluate(BLACKJACK, policy, gamma=row.gamma))
    assert_within_stderrs(frame["value"], frame["stderr"], exact)


@pytest.mark.parametrize(
    ("function", "fixed"),
    [
        (mc.evaluate, {"policy": UNIFORM_POLICY}),
        (mc.predict, {"policy": UNIFORM_POLICY}),
        (mc.control, {"batch": 1}),
    ],
)
def test_sweep_results_are_unchanged_when_the_grid_grows(function, fixed):
    games = {"ordinary": BLACKJACK, "book": mc.Blackjack("book")}
    small = mc.sweep(function, {"env": games}, episodes=500, seed=1, threads=1, **fixed)
    grid = {"episodes": [100, 500.0], "env": {"casino": mc.Blackjack("casino")} | games}
    large = mc.sweep(function, grid, runs=2, seed=1, **fixed)
    assert list_results(
        large.query("episodes == 500 and env != 'casino' and run == 0")
    ) == list_results(small)


def test_sweep_accepts_a_log():
    log, grid = mc.simulate(BLACKJACK, UNIFORM_POLICY, episodes=5000, seed=0), {"policy": POLICIES}
    frame = mc.sweep(mc.evaluate, grid, env=log, seed=0)
    assert frame["value"].tolist() == [
        mc.evaluate(log, policy).value for policy in POLICIES.values()
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {"gamma": [0.5, 2]}}, r"in configuration 1 \(gamma=2\): gamma must be"),
        (
            {"grid": {"behavior": {"greedy": POLICIES["stick 12"]}}},
            "behavior='greedy'.*does not cover",
        ),
        ({"grid": {"gama": [1]}}, "gama"),
        ({"grid": {"gamma": 1}}, "must be a list"),
        ({"grid": {"gamma": []}}, "is empty"),
        ({"grid": {"seed": [1]}}, "use runs="),
        ({"grid": {"episodes": [1]}}, "both in the grid and a fixed"),
        ({"grid": {"horizon": range(1, 10**12)}}, "GiB of memory"),
        ({"runs": 1e12}, "GiB of memory"),
        ({"verb": print}, "verb must be one of"),
    ],
)
def test_sweep_rejects_invalid_arguments_before_sampling(arguments, message):
    valid_arguments = {
        "verb": mc.evaluate,
        "grid": {},
        "env": BLACKJACK,
        "policy": STICK_20,
        "episodes": 1e15,
    }
    with pytest.raises((ValueError, TypeError), match=message):
        mc.sweep(**valid_arguments | arguments)


def test_sweep_names_a_failed_configuration_and_keeps_the_others(tmp_path):
    outcomes = [(1 - 1e-12, 0, 1, False), (1e-12, 0, 0, True)]
    env = mc.MDP.from_step(lambda *_: outcomes, start=0, actions=1)
    options = {"env": env, "policy": [0], "episodes": 1, "store": tmp_path / "store.db"}
    with pytest.raises(
        ValueError, match=r"configuration 2 \(horizon=None\).*10,000,000 steps"
    ) as raised:
        mc.sweep(mc.evaluate, {"horizon": [3, 4, None]}, **options)
    assert raised.value.partial["value"].tolist() == [3, 4]
    assert list_results(mc.sweep(mc.evaluate, {"horizon": [3, 4]}, **options)) == list_results(
        raised.value.partial
    )


@pytest.mark.parametrize(
    ("function", "fixed", "column"),
    [
        ("difference", {"a": LAKE_POLICY, "b": SOFT_LAKE_POLICY}, "exact"),
        ("distribution", {"policy": LAKE_POLICY}, "exact"),
        ("replicate", {"policy": LAKE_POLICY, "estimator": ["weighted", "doubly_robust"]}, "exact"),
        ("control", {"method": "exploring_starts", "curve": [9]}, "regret"),
        ("predict", {"policy": LAKE_POLICY, "step_size": 0.1}, "rmse"),
    ],
)
def test_sweep_stores_each_function_and_adds_its_exact_column(function, fixed, column, tmp_path):
    keywords = {
        "env": LAKE,
        "episodes": 500,
        "runs": 2,
        "seed": 0,
        "store": tmp_path / "s.db",
    } | fixed
    first, second = (
        mc.sweep(function, {"gamma": [0.5, 0.9]}, exact=True, **keywords) for _ in range(2)
    )
    assert first.result.tolist() == second.result.tolist()
    assert (
        len(first) == len(mc.read_sweep(keywords["store"])) == (2 if function == "replicate" else 4)
    )
    assert first[column].iloc[-1] > first[column].iloc[0] >= 0


class TestOnDask:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls):
        options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
        with Client(host="127.0.0.1", **options) as client:
            yield client

    def test_dask_results_equal_the_local_ones(self, client):
        lake = load_gymnasium_mdp("FrozenLake-v1")
        for env, policy in (BLACKJACK, STICK_20), (lake, lake.uniform_policy()):
            options = {"episodes": 1e7, "seed": 0}
            assert mc.evaluate(env, policy, client=client, **options) == mc.evaluate(
                env, policy, **options
            )
        options = {"env": lake, "episodes": 5000, "runs": 3, "seed": 0}
        grid = {"gamma": [0.9, 0.99], "batch": [1, None]}
        on_dask = mc.sweep(mc.control, grid, client=client, **options)
        assert list_results(on_dask) == list_results(mc.sweep(mc.control, grid, **options))

    def test_sweep_pickles_an_mdp_once(self, client, monkeypatch):
        lake, pickled, original = load_gymnasium_mdp("FrozenLake-v1"), [], mc.MDP.__getstate__
        monkeypatch.setattr(mc.MDP, "__getstate__", lambda env: pickled.append(1) or original(env))
        options = {"env": lake, "policy": lake.uniform_policy(), "episodes": 100, "client": client}
        mc.sweep(mc.evaluate, {"gamma": np.linspace(0, 1, 50)}, **options)
        assert len(pickled) == 1

    @pytest.mark.parametrize(
        "call",
        [
            lambda **options: mc.evaluate(
                BLACKJACK, UNIFORM_POLICY, episodes=6e8, seed=0, **options
            ).to_dict(),
            lambda **options: list_results(
                mc.sweep(
                    mc.evaluate,
                    {},
                    env=BLACKJACK,
                    policy=UNIFORM_POLICY,
                    episodes=1e7,
                    runs=60,
                    seed=0,
                    **options,
                )
            ),
        ],
        ids=["evaluate", "sweep"],
    )
    def test_dask_result_is_unchanged_when_a_worker_is_killed(self, client, call):
        client.wait_for_workers(2)
        processes, killed = client.run(os.getpid), []

        def kill_busy_worker():
            while not (
                busy := [worker for worker, tasks in client.processing().items() if len(tasks) > 1]
            ):
                time.sleep(0.005)
            os.kill(processes[busy[0]], signal.SIGKILL)
            killed.append(time.monotonic())

        threading.Thread(target=kill_busy_worker, daemon=True).start()
        on_dask = call(client=client)
        assert killed
        assert on_dask == call()
