"""Every call and command."""

import json
from functools import partial

import pytest

from problems.random_mdps import EXAMPLES

from .timing import format_duration, measure_seconds, run_python

# A new process times one call: first on the small MDP, and then again on each.
PROGRAM = """
import json, time, numpy as np, fastmc as mc
from problems.random_mdps import make_sparse_arrays

def measure(states, n, repeats):
    arrays = make_sparse_arrays(states)
    times = []
    for _ in range(repeats):
        env = mc.MDP.from_arrays(**arrays)  # A new one, so that nothing is cached on it.
        policy, behavior = np.tile([0.45, 0.55], (states, 1)), env.uniform_policy()
        {prepare}
        began = time.perf_counter()
        {call}
        times.append(time.perf_counter() - began)
    return times

first, *warm = measure(30, 1000, {repeats})
print(json.dumps([first, min(warm, default=0), warm and min(measure(100_000, 1_000_000, 2))]))
"""
LOG = "log = mc.simulate(env, behavior, episodes=n // 4, seed=0)"
CALLS = {
    "MDP.from_arrays": "mc.MDP.from_arrays(**arrays)",
    "MDP.from_step": "mc.MDP.from_step(lambda s, a: [(0.5, (s + a + 1) % states, 1, False), "
    "(0.5, s, 0, True)], start=0, actions=2)",
    "evaluate": "mc.evaluate(env, policy, behavior=behavior, episodes=n)",
    "predict": "mc.predict(env, policy, episodes=n)",
    "control": "mc.control(env, episodes=n)",
    "simulate": "mc.simulate(env, policy, episodes=n)",
    "replicate": "mc.replicate(env, policy, runs=100, episodes=[1, n // 100])",
    "difference": "mc.difference(env, policy, behavior, episodes=n)",
    "distribution": "mc.distribution(env, policy, episodes=n)",
    "sweep": "mc.sweep(mc.evaluate, dict(gamma=[0.9, 1]), env=env, policy=policy, episodes=n // 2)",
    "compare": "mc.compare(env, policy, v=np.zeros(states), visits=n)",
    "exact.evaluate": "mc.exact.evaluate(env, policy)",
    "exact.predict": "mc.exact.predict(env, policy)",
    "exact.control": "mc.exact.control(env)",
    "exact.diagnose": "mc.exact.diagnose(env, policy, behavior=behavior)",
    "evaluate(log)": "mc.evaluate(log, policy)",
    "predict(log)": "mc.predict(log, policy)",
    "MDP.from_episodes(log)": "mc.MDP.from_episodes(log)",
    "read_episodes(frame)": "mc.read_episodes(frame)",
}
COMMANDS = {
    "--help": None,
    "reference": "--episodes 1e10",
    "evaluate blackjack --behavior uniform": "--episodes 1e9",
    "predict Taxi-v4 --policy optimal": "--episodes 2e7",
    "control racetrack": None,
    "estimate {examples}/log.csv --policy {examples}/policy.csv": None,
    "casino": "--episodes 1e9",
    "figures --out {scratch}": None,
}


def fill_row(bench, title, *durations):
    names = "Empty cache", "First in a process", "Warm, small", "Warm, large"
    cells = (format_duration(duration) if duration else "" for duration in durations)
    bench.row |= {"Call": f"`{title}`", **dict(zip(names, cells, strict=True))}


@pytest.mark.parametrize("name", CALLS)
def test_call(bench, name, tmp_path):
    prepare = LOG if "log" in name else f"{LOG}; frame = log.to_frame()" if "frame" in name else ""

    def run(repeats):
        program = PROGRAM.format(prepare=prepare, call=CALLS[name], repeats=repeats)
        return json.loads(run_python("-c", program, NUMBA_CACHE_DIR=str(tmp_path)))

    fill_row(bench, name, run(1)[0], *bench.run(partial(run, 6), 1)[0])


@pytest.mark.parametrize("command", COMMANDS)
def test_command(bench, command, tmp_path):
    words = [word.format(examples=EXAMPLES, scratch=tmp_path) for word in command.split()]
    run, larger = (
        partial(run_python, "-m", "fastmc", NUMBA_CACHE_DIR=str(tmp_path)),
        COMMANDS[command],
    )
    cold, warm = measure_seconds(partial(run, *words)), min(bench.run(partial(run, *words), 2)[1])
    title = " ".join(word for word in command.split()[:2] if "{" not in word and word != "--out")
    large = larger and min(measure_seconds(partial(run, *words, *larger.split())) for _ in range(2))
    fill_row(bench, f"fastmc {title}", cold, warm, None, large)
    if large:
        bench.row["Warm, large"] += f" with `{larger}`"
