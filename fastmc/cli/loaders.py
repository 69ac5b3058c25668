"""Builds the environments, policies and states that options name."""

import sys
from collections.abc import Callable, Hashable, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Any

import click
lazy import numpy as np

import fastmc as mc

from .options import OptionValues
lazy from ..core.labels import parse_label
lazy from ..core.policy import Policy

_BUILT_IN_ENVIRONMENTS = "blackjack", "racetrack", "loop", "walk"
_ENVIRONMENT_KIND_BY_OPTION = {
    "naturals": "blackjack",
    "natural_pays": "blackjack",
    "dealer_hits_soft_17": "blackjack",
    "track": "racetrack",
    "legend": "racetrack",
    "gym": "gymnasium",
}


def _execute_file(path: str) -> ModuleType:
    """Return the module of the Python file `path`, which is executed once per command.

    Like a script, it can import the files in its directory.
    """
    modules: dict[Path, ModuleType] = click.get_current_context().meta.setdefault("files", {})
    if (resolved_path := Path(path).resolve()) in modules:
        return modules[resolved_path]
    sys.path.insert(0, str(resolved_path.parent))
    module = ModuleType("simulator_file")
    vars(module)["__file__"] = path
    sys.modules[module.__name__] = module
    try:
        with redirect_stdout(sys.stderr):  # Standard output is reserved for the command's result.
            exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    except Exception as error:
        raise ValueError(f"cannot run {path}: {type(error).__name__}: {error}") from error
    modules[resolved_path] = module
    return module


def _load_object(reference: str, types: tuple[Any, ...], description: str) -> Any:
    """Return the object that `reference`, as ``file.py:name``, names. It must be of the `types`."""
    path, _, name = reference.rpartition(":")
    if not isinstance(value := getattr(_execute_file(path), name, None), types):
        raise ValueError(f"{path} has no {name!r} that is {description}")
    return value


def _classify_environment(name: str) -> str:
    """Return "python", "table", "gymnasium", or the built-in environment that `name` is."""
    if ".py:" in name:
        return "python"
    if name.lower() in _BUILT_IN_ENVIRONMENTS:
        return name.lower()
    return "table" if Path(name).is_file() or Path(name).suffix[1:].isalpha() else "gymnasium"


def pop_environment(values: OptionValues) -> mc.MDP | mc.Simulator:
    """Remove the options of `options.environment` from `values`, and build the environment."""
    name = values.pop("env")
    settings = {option: values.pop(option) for option in _ENVIRONMENT_KIND_BY_OPTION}
    kind = _classify_environment(name)
    for option, required_kind in _ENVIRONMENT_KIND_BY_OPTION.items():
        source = click.get_current_context().get_parameter_source(option)
        if required_kind != kind and source is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--{option.replace('_', '-')} does not apply to {name}")
    track, gym_options, legend = (settings.pop(option) for option in ("track", "gym", "legend"))
    if kind == "python":
        return _load_object(name, (mc.MDP, mc.Simulator), "an MDP or a Simulator")
    if kind == "table":
        if name.endswith(".py"):
            raise ValueError(f"name the environment in {name}, as {name}:NAME")
        return mc.read_mdp(name)
    if kind == "blackjack":
        return mc.Blackjack(**settings)
    if kind == "racetrack":
        marks = dict(entry.rpartition("=")[::2] for entry in legend.split(",") if entry)
        return mc.Racetrack(track, legend=marks)
    if kind in ("loop", "walk"):
        return mc.OneStateLoop() if kind == "loop" else mc.RandomWalk()
    assignments = (option.partition("=") for option in gym_options)
    return mc.MDP.from_gymnasium(name, **{key: parse_label(text) for key, _, text in assignments})


def load_policy(env: mc.MDP | mc.Simulator, name: str | None, gamma: float) -> Policy | None:
    """Return the policy `name`: "uniform", "optimal", "stick:N", a file, or ``file.py:name``."""
    if name is None:
        return None
    if name == "uniform":
        return env.uniform_policy()
    if ".py:" in name:
        return _load_object(name, (Callable, Mapping, np.ndarray, list), "a policy")
    if name == "optimal":
        return mc.exact.control(mc.MDP.check(env), gamma=gamma).policy
    if name.startswith("stick:") and name[6:].isdigit() and isinstance(env, mc.Blackjack):
        return env.stick_on(int(name[6:]))
    if not Path(name).is_file():
        raise ValueError(
            f"{name!r} is not a policy file, uniform, optimal, or stick:N in blackjack"
        )
    return mc.read_policy(name)


def parse_state(text: str | None) -> Hashable:
    """Return the label that `text` spells, such as 5 or 13,2,true."""
    if text is None:
        return None
    parts = [parse_label(part) for part in text.strip("()[] ").split(",")]
    return tuple(parts) if len(parts) > 1 else parts[0]
