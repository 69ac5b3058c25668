"""The adapter of a `Simulator`."""

from functools import cached_property

from ...core import checks
from ...environments.simulator.simulator import Simulator
from ...kernels.stats.moments import FIELD_COUNT
from ..base import EvaluationSpec
from ..generative_adapter import GenerativeAdapter
from .sampler import SimulatorSampler, compute_simulator_digest, require_states

_ACCUMULATOR_COPIES = 4  # Of all the accumulators: the total, the running blocks, and the result.


class SimulatorAdapter(GenerativeAdapter[SimulatorSampler]):
    """Makes the samplers and value estimators of a `Simulator`."""

    description = "a simulator"
    env: Simulator

    @cached_property
    def digest(self) -> str:
        return compute_simulator_digest(self.env)

    def make_sampler(self, spec: EvaluationSpec) -> SimulatorSampler:
        return SimulatorSampler(self.env, spec)

    def check_supported(self, function_name: str) -> None:
        if function_name in ("predict", "control", "simulate"):
            require_states(self.env, function_name)
        if function_name in ("predict", "control"):
            accumulator_count = self.env.allowed.size + len(self.env.states)
            checks.check_memory_limit(
                f"{function_name} on {len(self.env.states):,} observations",
                _ACCUMULATOR_COPIES * 8 * FIELD_COUNT * accumulator_count,
                "reduce states=",
            )
