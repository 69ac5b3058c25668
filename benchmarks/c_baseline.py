"""Builds and times the C baselines. Needs gcc."""

import ctypes
import functools
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

TERMINAL = 1 << 16
NO_HORIZON = 2**31 - 1


@functools.cache
def build_library() -> ctypes.CDLL:
    source = Path(__file__).with_name("c_baseline.c")
    with tempfile.TemporaryDirectory() as directory:
        library_path = Path(directory, "c_baseline.so")
        flags = ["-O3", "-march=native", "-fno-tree-vectorize", "-shared", "-fPIC"]
        subprocess.run(["gcc", *flags, source, "-o", library_path], check=True)
        return ctypes.CDLL(str(library_path))


def make_card_table() -> np.ndarray:
    """The reference job as a chain that takes one card a step."""
    nodes, table = [(0, 13, True)], []  # (total stuck on or 0, total being drawn to, soft)
    for stuck, total, soft in nodes:
        for rank in range(1, 14):
            hard = total - 10 * soft + min(rank, 10)
            now_soft = (soft or rank == 1) and hard <= 11
            now = hard + 10 * now_soft
            if now > 21:
                table.append((1 if stuck else -1) << 24 | TERMINAL)
            elif stuck and now >= 17:
                table.append(((stuck > now) - (stuck < now)) << 24 | TERMINAL)
            else:
                node = (now, 2, False) if not stuck and now >= 20 else (stuck, now, now_soft)
                if node not in nodes:
                    nodes.append(node)
                table.append(13 * nodes.index(node))
    return np.array(table, np.int32)


def make_gymnasium_table(name: str, outcomes: int) -> tuple[np.ndarray, int, np.ndarray]:
    """The uniform policy's chain, where each action has `outcomes` equally likely results."""
    import gymnasium

    env = gymnasium.make(name).unwrapped
    width = outcomes * int(env.action_space.n)
    table = [
        int(reward) << 24 | (TERMINAL if terminated else int(next_state) * width)
        for state in range(len(env.P))
        for results in env.P[state].values()
        for _, next_state, reward, terminated in (results * outcomes)[:outcomes]
    ]
    starts = np.flatnonzero(env.initial_state_distrib) * width
    return np.array(table, np.int32), width, starts.astype(np.int32)


def make_gymnasium_chain(name: str, outcomes: int, horizon: int) -> tuple:
    table, width, starts = make_gymnasium_table(name, outcomes)
    return "chain", table, width, starts, len(starts), horizon


JOBS = {  # name: (episodes a thread, the C function and its extra arguments)
    "reference": (10**7, lambda: ("reference",)),
    "reference_tuned": (5 * 10**7, lambda: ("chain_lanes", make_card_table(), 13)),
    "off_policy": (2 * 10**7, lambda: ("off_policy",)),
    "predict": (10**7, lambda: ("predict",)),
    "exploring_starts": (10**7, lambda: ("exploring_starts",)),
    "lake": (2 * 10**6, lambda: make_gymnasium_chain("FrozenLake8x8-v1", 3, NO_HORIZON)),
    "lake_tuned": (
        5 * 10**6,
        lambda: ("chain_lanes", *make_gymnasium_table("FrozenLake8x8-v1", 3)[:2]),
    ),
    "casino": (8 * 10**6, lambda: ("casino",)),
    "taxi": (4 * 10**5, lambda: make_gymnasium_chain("Taxi-v4", 1, 200)),
}


def measure_job(job: str, threads: int) -> tuple[float, float]:
    """Return episodes per second and the estimate, from one run of about 0.25 s."""
    episodes, describe = JOBS[job]
    name, *extra = describe()
    function = getattr(build_library(), name)
    arguments = [getattr(value, "ctypes", value) for value in extra]

    def run_stream(stream: int) -> np.ndarray:
        state, sums = np.random.SeedSequence(stream).generate_state(4, np.uint64), np.zeros(3)
        function(state.ctypes, ctypes.c_int64(episodes), sums.ctypes, *arguments)
        return sums

    with ThreadPoolExecutor(threads) as pool:
        start_time = time.perf_counter()
        episode_count, total, weight = sum(pool.map(run_stream, range(threads)))
        return episode_count / (time.perf_counter() - start_time), total / weight
