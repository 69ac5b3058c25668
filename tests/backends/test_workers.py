"""Dask clusters with mismatched, interrupted or late workers."""

import _thread
import threading

import pytest
from distributed import Client, LocalCluster

import fastmc as mc
from problems.small_mdps import BLACKJACK, STICK_20
from tests.common import ROOT, run_python

CALLS = {
    "blocks": lambda n, **options: mc.evaluate(BLACKJACK, STICK_20, episodes=n, seed=0, **options),
    "sweep": lambda n, **options: mc.sweep(
        mc.evaluate, {}, env=BLACKJACK, policy=STICK_20, episodes=n / 40, runs=40, seed=0, **options
    ).value.tolist(),
}
parametrize_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        yield client


@parametrize_call
def test_dask_rejects_worker_of_another_version(client, call):
    client.run(setattr, mc, "__version__", "0.0.9")
    try:
        with pytest.raises(ValueError, match=r"worker has fastmc 0\.0\.9 and this process has"):
            call(1e6, client=client)
    finally:
        client.run(setattr, mc, "__version__", mc.__version__)


@parametrize_call
def test_dask_interrupt_frees_workers(client, call):
    call(1e6, client=client)
    threading.Timer(1.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        call(1e14, client=client)
    assert client.submit(abs, -1, pure=False).result(timeout=30) == 1


@parametrize_call
@pytest.mark.long
def test_dask_uses_workers_that_join_late(call):
    options = {
        "n_workers": 1,
        "threads_per_worker": 1,
        "processes": False,
        "dashboard_address": None,
        "host": "127.0.0.1",
        "protocol": "tcp",
    }
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        threading.Timer(0.3, cluster.scale, [2]).start()
        assert call(2e10, client=client) == call(2e10)
        task_counts = client.run(lambda dask_worker: dask_worker.state.executed_count)
        assert (len(task_counts), min(task_counts.values()) > 1) == (2, True)


def test_dask_sends_labels_whose_class_is_defined_in_main():
    code = """
import enum, fastmc as mc
from distributed import Client
Mood = enum.Enum("Mood", "CALM")
env = mc.MDP.from_step(lambda s, a: [(1, s, 3, True)], start=Mood.CALM, actions=1)
with Client(n_workers=1, dashboard_address=None) as client:
    print(mc.sweep(mc.evaluate, {}, env=env, policy=[0], episodes=9, client=client).value.item())
"""
    assert run_python("-c", code, cwd=ROOT).stdout == "3.0\n"
