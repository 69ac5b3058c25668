"""Builds the control problem for an environment."""

from ...core.mdp import MDP
from ...core.space import Start
from ...estimators.base import EnvironmentAdapter
from .base import ControlProblem
lazy from ...estimators.simulator.sampler import resolve_horizon
lazy from .mdp import MDPProblem
lazy from .simulator import SimulatorProblem


def make_control_problem(
    adapter: EnvironmentAdapter, start: Start, gamma: float, horizon: int | None
) -> ControlProblem:
    """Return the problem for the environment of `adapter`, which is an MDP or a simulator."""
    env = adapter.env
    if isinstance(env, MDP):
        return MDPProblem(env, start, gamma, horizon)
    return SimulatorProblem(env, start, gamma, resolve_horizon(env, horizon))
