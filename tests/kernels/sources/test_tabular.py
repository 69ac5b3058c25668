"""Single steps of the source that samples an MDP from its alias table."""

import numpy as np

import fastmc as mc
from fastmc.backends.episode_source import BufferRequirements
from fastmc.estimators.mdp import alias_tables
from fastmc.kernels.compiler.jit import specialize_kernel
from fastmc.kernels.program import CPU_WIDTH, LANES
from fastmc.kernels.random.streams import make_root_key
from fastmc.kernels.sources.tabular import RANDOM_BITS, SLOT, TabularConfig, TabularSource
from fastmc.kernels.step_buffer import DONE, FLAG_BITS, TRUNCATED, StepBuffer, StepLimits
from fastmc.solvers.problem import PredictionProblem
from tests.common import assert_sample_mean


def start_lanes(source, key, table, limits):
    """Start `source` on one episode per lane. Return its config, lane state and a 1-row buffer."""
    config = TabularConfig(key, 0, table, limits)
    lane_state = np.zeros(source.state_rows * LANES, np.uint32)
    specialize_kernel(TabularSource.start, source)(config, 0, np.ones(LANES, np.int64), lane_state)
    dtypes = np.uint32, np.float64, np.float64, np.int32
    return config, lane_state, StepBuffer(*(np.zeros(LANES, dtype) for dtype in dtypes))


def test_step_codes_distinguish_truncation_from_termination():
    env = mc.MDP.from_step(
        lambda *_: [(0.5, 0, 1.0, True), (0.5, 0, 0.0, False)], start=0, actions=2
    )
    source, limits = TabularSource(CPU_WIDTH, False), StepLimits(1, 1)
    table, _ = alias_tables.get_table(PredictionProblem(env, [1]), limits, BufferRequirements())
    config, lane_state, buffer = start_lanes(source, make_root_key(0), table, limits)
    specialize_kernel(TabularSource.advance, source)(config, lane_state, buffer, 0, 1)
    specialize_kernel(TabularSource.resolve_pairs, source)(config, buffer, 0, 1)
    last_code = 1 << FLAG_BITS | DONE
    assert set(zip(buffer.rewards, buffer.codes, strict=True)) == {
        (1, last_code),
        (0, last_code | TRUNCATED),
    }


def test_tabular_source_breaks_tie_in_high_bits_with_low_bits():
    env = mc.MDP.from_step(
        lambda *_: [(2.0**-34, 0, 1.0, True), (1 - 2.0**-34, 0, 0.0, True)], start=0, actions=1
    )
    source, limits, rewards = TabularSource(CPU_WIDTH, False), StepLimits(9, 9), []
    table, _ = alias_tables.get_table(PredictionProblem(env, [0]), limits, BufferRequirements())
    for seed in range(200):
        config, lane_state, buffer = start_lanes(source, make_root_key(seed), table, limits)
        # Force the high 32 bits to 0, which has probability 2**-32.
        lane_state[RANDOM_BITS * LANES : (SLOT + 1) * LANES] = 0
        specialize_kernel(TabularSource.advance, source)(config, lane_state, buffer, 0, 1)
        rewards += buffer.rewards.tolist()
    assert_sample_mean(rewards, 1 / 4)
