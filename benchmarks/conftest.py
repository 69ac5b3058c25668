"""The `bench` fixture. A missed target is marked in the table; only a wrong answer fails."""

import pytest

from .timing import Bench

_ORDER = [
    "headlines",
    "reference",
    "tables",
    "control",
    "sweeps",
    "logs",
    "simulators",
    "casino",
    "user_functions",
    "jax",
    "machines",
    "first",
    "calls",
    "learning",
    "model_based",
    "best",
    "errors",
    "panel",
    "coverage",
    "gpu",
]


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items.sort(key=lambda item: _ORDER.index(item.path.stem.removeprefix("bench_")))


@pytest.fixture
def bench(benchmark, request: pytest.FixtureRequest) -> Bench:
    benchmark.group = request.module.__doc__.rstrip(".")
    return Bench(benchmark)
