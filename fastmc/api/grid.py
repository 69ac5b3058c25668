"""`Grid`: the Cartesian product of some arguments of a function, for `sweep` and `best`.

A *configuration* is one combination of the axes' values.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sized
from itertools import product
from typing import Any

from ..core import checks
from ..environments.simulator.fingerprints import cache_function_fingerprints
from .adapters import get_adapter
from .argument_types import GridArgument

type Arguments = dict[str, Any]
"""The keyword arguments of one configuration, not yet validated."""

_EXECUTION_ARGUMENTS = ("seed", "threads", "progress", "client", "device")
_ROW_BYTES = 3000  # The memory of one result, without its arrays.


def format_label(label: object) -> str:
    """Return the repr of `label` on one line, in at most 60 characters."""
    return f"{' '.join(repr(label).split()):.60}"


def _parse_axis(name: str, values: object) -> list[tuple[object, object]]:
    """Return the (label, value) pairs of the axis `name`. In a list, a value is its own label."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"grid[{name!r}] must be a list or a dict, got {values!r:.80}")
    axis = (
        list(values.items())
        if isinstance(values, Mapping)
        else [(value, value) for value in values]
    )
    if not axis:
        raise ValueError(f"grid[{name!r}] is empty")
    return axis


class Grid:
    """The configurations of `function` over the axes of `grid`, with the arguments `fixed`.

    An axis that is not an argument of `function` is a field of the simulator's parameters.
    `run_count` is the number of results of each configuration, for the memory limit.

    Attributes:
        names: the name of each axis.
        labels: for each configuration, its label on each axis.
    """

    def __init__(
        self,
        function: Callable[..., object],
        grid: GridArgument,
        fixed: Arguments,
        run_count: int = 1,
    ) -> None:
        if not isinstance(grid, Mapping):
            raise TypeError(f"grid must be a dict of argument names to lists, got {grid!r:.80}")
        for name in grid:
            if name in _EXECUTION_ARGUMENTS:
                raise ValueError(f"{name!r} cannot be in the grid; for independent runs, use runs=")
            if name in fixed:
                raise TypeError(f"{name!r} is both in the grid and a fixed argument")
        signature = inspect.signature(function)
        self.function_name = function.__name__
        self._parameter_fields = [name for name in grid if name not in signature.parameters]
        placeholders = {name: None for name in grid if name not in self._parameter_fields}
        bound = signature.bind(**fixed, **placeholders)
        bound.apply_defaults()
        self._shared_arguments = {
            name: value
            for name, value in bound.arguments.items()
            if name not in _EXECUTION_ARGUMENTS
        }
        self.run_count = run_count
        axis_sizes = (len(values) if isinstance(values, Sized) else 1 for values in grid.values())
        self._check_memory(_ROW_BYTES * math.prod(axis_sizes))
        self._axes = [_parse_axis(name, values) for name, values in grid.items()]
        self._resolved_policies: dict[tuple[int, int], object] = {}
        self.names = list(grid)
        self.labels = list(product(*([label for label, _ in axis] for axis in self._axes)))

    def get_labels(self, index: int) -> dict[str, object]:
        """Return the labels of configuration `index`, by axis name."""
        return dict(zip(self.names, self.labels[index], strict=True))

    def _check_memory(self, bytes_per_run: int) -> None:
        checks.check_memory_limit(
            "this sweep's results",
            bytes_per_run * self.run_count,
            "sweep a part of the grid at a time",
        )

    def _make_arguments(self, values: tuple[object, ...]) -> Arguments:
        """Return the arguments of the configuration that has these `values` on the axes."""
        arguments = self._shared_arguments | dict(zip(self.names, values, strict=True))
        env: Any = arguments["env"]
        # Each policy is validated and stored once per environment.
        for name in "policy", "behavior":
            if (policy := arguments.get(name)) is not None:
                if (key := (id(env), id(policy))) not in self._resolved_policies:
                    self._resolved_policies[key] = get_adapter(env).resolve_policy(policy, name)
                arguments[name] = self._resolved_policies[key]
        if self._parameter_fields:
            if getattr(env, "parameters", None) is None:
                raise TypeError(
                    f"{self._parameter_fields[0]!r} is neither an argument of "
                    f"{self.function_name}, nor a field of a simulator's parameters"
                )
            fields = {name: arguments.pop(name) for name in self._parameter_fields}
            arguments["env"] = env.with_parameters(**fields)
        return arguments

    @cache_function_fingerprints()
    def map_configurations[Output](self, function: Callable[[Arguments], Output]) -> list[Output]:
        """Call `function` with each configuration's arguments. An error names the configuration."""
        outputs: list[Output] = []
        byte_count = 0
        for values in product(*([value for _, value in axis] for axis in self._axes)):
            try:
                outputs.append(function(self._make_arguments(values)))
            except (ValueError, TypeError) as error:
                raise self.add_configuration_context(len(outputs), error) from error
            byte_count += _ROW_BYTES + getattr(outputs[-1], "result_bytes", 0)
            self._check_memory(byte_count)
        return outputs

    def add_configuration_context(self, index: int, error: Exception) -> Exception:
        """Return an error of the built-in type of `error` that names configuration `index`."""
        labels = ", ".join(
            f"{name}={format_label(label)}" for name, label in self.get_labels(index).items()
        )
        error_types = TypeError, ValueError, MemoryError
        error_type = next(base for base in error_types if isinstance(error, base))
        return error_type(f"in configuration {index} ({labels}): {error}")
