"""The first call."""

from functools import partial
from pathlib import Path

import pytest

from .timing import run_python, time_as_baseline

PLAIN = "import baselines; baselines.evaluate_with_prange(500_000)"
PLAIN_LOOP = time_as_baseline(
    "a plain `prange` loop", partial(run_python, "-c", PLAIN, PYTHONPATH=str(Path(__file__).parent))
)


def run_cold(command, directories):
    run_python("-m", "fastmc", *command.split(), NUMBA_CACHE_DIR=str(directories.mktemp("cache")))


@pytest.mark.parametrize(
    ("command", "max_ratio"),
    [
        ("evaluate FrozenLake-v1 --episodes 5e5", 4),
        ("predict blackjack --episodes 5e5", 4),
        ("control blackjack --episodes 5e5", 4),
        ("figures", 12),
    ],
)
def test_cold(bench, command, max_ratio, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("work"))
    job = partial(run_cold, command, tmp_path_factory)
    bench.time_with_baseline(
        f"`fastmc {command}`", job, PLAIN_LOOP, min_ratio=1 / max_ratio, rounds=3
    )
