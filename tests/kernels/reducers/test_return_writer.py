"""An on-policy mean buffers only returns, and gives the same bits as with a buffer of steps."""

from unittest.mock import patch

import numpy as np
from hypothesis import given, settings, strategies

import fastmc as mc
from fastmc.api.adapters import get_adapter
from fastmc.backends.executor import Executor
from fastmc.estimators.base import EvaluationSpec
from fastmc.kernels.reducers.forward import ForwardReducer
from problems.small_mdps import make_one_state_mdp
from tests.common import seeds

TERMINATION_PROBABILITIES = strategies.sampled_from([1.0, 0.3, 0.02, 0.004])
HORIZONS = strategies.sampled_from([None, 1, 32, 65, 200])


def assert_matches_step_buffer(env, policy, horizon, seed):
    """Compare the accumulators at several checkpoints, and the counts of steps and truncations."""

    def sample():
        adapter = get_adapter(env)
        sampler = adapter.make_sampler(EvaluationSpec(policy, gamma=0.9, horizon=horizon))
        estimator = adapter.make_estimator(sampler, "weighted")
        runs = sampler.make_runs(estimator.make_source(), 3, [1, 2, 50, 1000])
        executor = Executor(1)
        accumulators, _ = runs.sample_with_extremes(
            estimator.make_kernel_estimators()[:1], seed, executor
        )
        return accumulators, executor.step_count, executor.truncation_count

    actual = sample()
    with patch(
        "fastmc.estimators.sampling.runs.make_forward_reducer",
        lambda source, _, *arguments: ForwardReducer(source, *arguments),
    ):
        np.testing.assert_equal(actual, sample())


@settings(max_examples=25)
@given(TERMINATION_PROBABILITIES, HORIZONS, seeds)
def test_return_writer_matches_step_buffer_on_mdp(probability, horizon, seed):
    env = make_one_state_mdp(
        [(probability / 2, 0.1, True), (probability / 2, 7, True), (1 - probability, -0.3, False)]
    )
    assert_matches_step_buffer(env, [0], horizon, seed)


@settings(max_examples=25)
@given(TERMINATION_PROBABILITIES, HORIZONS, seeds)
def test_return_writer_matches_step_buffer_on_simulator(probability, horizon, seed):
    env = mc.Simulator(
        lambda rng, _: 0,
        lambda state, action, rng, parameters: (0, rng.normal(), rng.random() < parameters[0]),
        actions=1,
        parameters=(probability,),
    )
    assert_matches_step_buffer(env, lambda state, rng, _: 0, horizon, seed)
