"""Selects the `EnvironmentAdapter` for an environment's type.

The imports are lazy, so that a call loads only the kernels of its own environment type.
"""

import sys
from typing import TypeIs

from ..core.mdp import MDP
from ..estimators.base import EnvironmentAdapter
lazy from ..casino.adapter import CasinoAdapter
lazy from ..casino.casino import Casino
lazy from ..environments.logs.episodes import Episodes
lazy from ..environments.simulator.simulator import Simulator
lazy from ..estimators.log.adapter import LogAdapter
lazy from ..estimators.mdp.adapter import MDPAdapter
lazy from ..estimators.simulator.adapter import SimulatorAdapter


def _get_loaded_class(module_name: str, class_name: str) -> type | tuple[()]:
    """Return a class for `isinstance`, or (), which matches nothing, if it is not loaded."""
    return getattr(sys.modules.get(f"fastmc.{module_name}"), class_name, ())


def _is_simulator(env: object) -> TypeIs[Simulator]:
    return isinstance(env, _get_loaded_class("environments.simulator.simulator", "Simulator"))


def _is_log(env: object) -> TypeIs[Episodes]:
    return isinstance(env, _get_loaded_class("environments.logs.episodes", "Episodes"))


def is_casino(env: object) -> TypeIs[Casino]:
    """Return whether `env` is a `Casino`, without importing that class."""
    return isinstance(env, _get_loaded_class("casino.casino", "Casino"))


def get_adapter(env: object) -> EnvironmentAdapter:
    """Return the adapter for `env`. Raise TypeError if it is not an `Environment`."""
    if _is_simulator(env):
        return SimulatorAdapter(env)
    if _is_log(env):
        return LogAdapter(env)
    if is_casino(env):
        return CasinoAdapter(env)
    return MDPAdapter(MDP.check(env))
