"""Small calls that reach every kernel, to be run with NUMBA_BOUNDSCHECK=1."""

from collections import namedtuple
from unittest import mock

import numpy as np
import pytest

import fastmc as mc
from fastmc.backends.episode_source import BufferRequirements
from fastmc.estimators.mdp import alias_tables
from fastmc.kernels.step_buffer import StepLimits
from fastmc.learners.monte_carlo import updaters
from fastmc.solvers.problem import PredictionProblem
from problems.casino_strategies import COUNTER
from problems.small_mdps import BLACKJACK, SOFT_13, STICK_20, UNIFORM_POLICY, make_random_problem

Measures = namedtuple("Measures", "won steps")


def step_random_walk(position, action, rng):
    position += 1 if rng.random() < 0.3 + 0.4 * action else -1
    return position, Measures(float(position == 4), 1), position in (0, 4)


def add_reward_to_q(learner, step):
    learner.q[step.state, step.action] += step.reward


def run_user_function_kernels():
    env, uniform = mc.Simulator(lambda rng: 2, step_random_walk, 2, states=5), np.full((5, 2), 0.5)
    options = {"episodes": 500, "seed": 0}
    mc.difference(env, uniform, uniform[:, 0] * 2, horizon=7, **options)
    mc.control(env, **options)
    mc.control(mc.RandomWalk(), horizon=3, **options)
    mc.control(env, on_step=add_reward_to_q, **options)
    mc.evaluate(mc.RandomWalk(), estimator=lambda episode: (episode.states[-1], 1), **options)


def run_every_kernel():
    run_user_function_kernels()
    env, target, behavior = make_random_problem(0)
    options = {"episodes": 5000, "seed": 0}
    mc.evaluate(BLACKJACK, STICK_20, start=SOFT_13, **options)
    mc.evaluate(BLACKJACK, STICK_20, **options)
    mc.predict(BLACKJACK, STICK_20, **options)
    mc.predict(BLACKJACK, STICK_20, behavior=UNIFORM_POLICY, **options)
    mc.predict(env, target, behavior=behavior, visits="every", **options)
    mc.replicate(env, target, behavior=behavior, runs=3, episodes=[1, 7, 500], horizon=3, seed=0)
    mc.control(BLACKJACK, batch=7, **options)
    mc.control(env, method="off_policy", horizon=2, episodes=80_000, seed=0)
    with mock.patch.object(updaters, "_MIN_SHARDED_PAIRS", 1):
        mc.control(env, method="off_policy", horizon=2, episodes=80_000, seed=0)
    mc.predict(env, target, step_size=0.1, **options)
    mc.difference(env, target, behavior, **options)
    mc.distribution(env, target, **options)
    mc.exact.control(env)
    mc.evaluate(mc.Casino(1, 52), COUNTER, **options)
    mc.control(mc.Casino(1, 52), count="zen", **options)
    mc.Casino(1).basic_strategy()
    log = mc.simulate(env, behavior, **options)
    mc.predict(log, target)
    for estimator in "doubly_robust", "weighted_per_decision":
        mc.evaluate(log, target, estimator=estimator).interval(method="bootstrap", resamples=9)


def assert_bounds_are_checked():
    env, target, _ = make_random_problem(0)
    limits = StepLimits(9, 9)
    table, _ = alias_tables.get_table(PredictionProblem(env, target), limits, BufferRequirements())
    with pytest.raises(IndexError):
        alias_tables.estimate_episode_length(
            table._replace(slots=np.array(table.slots[:8])), limits
        )
