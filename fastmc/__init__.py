"""Fast Monte Carlo methods for tabular reinforcement learning, with exact solutions."""

from .core.version import __version__ as __version__
from .kernels.lazy_imports import exempt_compiled_modules as _exempt_compiled_modules

# Names load on first use, so that `fastmc --help` does not wait for Numba.
lazy from . import exact, plots
lazy from .api.best import best
lazy from .api.compare import compare
lazy from .api.comparison import Comparison
lazy from .api.control import control
lazy from .api.difference import difference
lazy from .api.distribution import distribution
lazy from .api.evaluate import evaluate
lazy from .api.exact.diagnosis import Diagnosis
lazy from .api.predict import predict
lazy from .api.replicate import replicate
lazy from .api.simulate import simulate
lazy from .api.sweep import read_sweep, sweep
lazy from .casino.casino import Casino
lazy from .casino.chart import Chart
lazy from .casino.chart_reader import read_chart
lazy from .casino.counting import Counting
lazy from .casino.indices import Indices, read_indices
lazy from .casino.results import CasinoEstimate, CasinoSolution
lazy from .casino.trip import Trip
lazy from .core.mdp import MDP
lazy from .core.results.choice import Choice
lazy from .core.results.distribution import Distribution
lazy from .core.results.estimate import Estimate
lazy from .core.results.replication import Replication
lazy from .core.results.values import Optimum, Solution, Values, ValueTable
lazy from .environments.builtin.blackjack import Blackjack
lazy from .environments.builtin.one_state_loop import OneStateLoop
lazy from .environments.builtin.racetrack import Racetrack
lazy from .environments.builtin.random_walk import RandomWalk
lazy from .environments.logs.episodes import Episodes
lazy from .environments.logs.reader import read_episodes
lazy from .environments.simulator.simulator import Simulator
lazy from .estimators.log.intervals import LogEstimate
lazy from .io.mdp_reader import read_mdp
lazy from .io.policy_reader import read_policy

_exempt_compiled_modules()

__all__ = [
    "MDP",
    "Blackjack",
    "Casino",
    "CasinoEstimate",
    "CasinoSolution",
    "Chart",
    "Choice",
    "Comparison",
    "Counting",
    "Diagnosis",
    "Distribution",
    "Episodes",
    "Estimate",
    "Indices",
    "LogEstimate",
    "OneStateLoop",
    "Optimum",
    "Racetrack",
    "RandomWalk",
    "Replication",
    "Simulator",
    "Solution",
    "Trip",
    "ValueTable",
    "Values",
    "best",
    "compare",
    "control",
    "difference",
    "distribution",
    "evaluate",
    "exact",
    "plots",
    "predict",
    "read_chart",
    "read_episodes",
    "read_indices",
    "read_mdp",
    "read_policy",
    "read_sweep",
    "replicate",
    "simulate",
    "sweep",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
