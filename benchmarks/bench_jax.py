"""Beside JAX, on one core."""

import os
from functools import partial

import gymnasium
import numpy as np
import pytest

import fastmc as mc
from problems.simulators import NEXT_STATES, REWARDS, SIMULATORS

from .bench_user_functions import update_q_learning
from .timing import time_as_baseline

jax = pytest.importorskip("jax")
jax.config.update("jax_enable_x64", True)
jnp, random = jax.numpy, jax.random


@pytest.fixture(autouse=True)
def _on_one_core():
    """JAX has no setting for its threads, so every thread of the process is held to one core."""
    cores = os.sched_getaffinity(0)

    def allow(allowed):
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), allowed)

    allow({min(cores)})
    yield
    allow(cores)


# Each takes a key and an array of states, and gives the next states and the rewards.
def step_wear(key, state):
    worn, alive = state
    first, second = random.uniform(key, (2, len(worn)))
    repair = worn > 0.7
    worn = jnp.where(repair, 0.0, worn + 0.2 * first)
    return (worn, alive * (second >= 0.1 * worn * worn)), alive * (1 - worn - 2.0 * repair)


def step_lookup(key, position):
    position = jnp.asarray(NEXT_STATES)[
        position, random.randint(key, position.shape, 0, 4, jnp.int32)
    ]
    return position, jnp.asarray(REWARDS)[position]


def step_stock(key, held):
    left = jnp.where(held <= 5, 20, held) - random.poisson(key, 4.0, held.shape)
    return left, -1.0 * jnp.maximum(left, 0) - 9.0 * jnp.maximum(-left, 0)


def step_queue(key, wait):
    service, gap = random.exponential(key, (2, len(wait)))
    wait = jnp.maximum(wait + 0.8 * service - gap, 0.0)
    return wait, -wait


def step_wealth(key, money):
    money = jnp.maximum(money * (1.04 + 0.15 * random.normal(key, money.shape)) - 0.04, 0.0)
    return money, 1.0 * (money > 0)


BATCH, BATCHES = 4096, 24
STEPS = {
    "machine wear": (step_wear, (np.zeros(BATCH), np.ones(BATCH))),
    "a look-up table": (step_lookup, np.zeros(BATCH, int)),
    "stock, Poisson draws": (step_stock, np.zeros(BATCH, int)),
    "a queue, exponential draws": (step_queue, np.ones(BATCH)),
    "wealth, normal draws": (step_wealth, np.ones(BATCH)),
}


@pytest.mark.parametrize("name", STEPS)
def test_simulators(bench, name):
    (env, policy, *_), (step, first), episodes = SIMULATORS[name], STEPS[name], BATCH * BATCHES

    def advance(carry, key):
        state, rewards = step(key, carry[0])
        return (state, carry[1] + rewards), None

    def batch(key):
        return jax.lax.scan(advance, (first, jnp.zeros(BATCH)), random.split(key, 50))[0][1].mean()

    run_jax = jax.jit(lambda key: jax.lax.map(batch, random.split(key, BATCHES)).mean())
    baseline = time_as_baseline("JAX", lambda: float(run_jax(random.key(0))), episodes)
    job = partial(mc.evaluate, env, policy, episodes=episodes, seed=0, threads=1)
    result = bench.time_with_baseline(name, job, baseline, episodes, "episodes", 2, rounds=3)
    assert abs(result.value - float(run_jax(random.key(0)))) < 5 * 2**0.5 * result.stderr < np.inf


def test_a_sweep_of_q_learning(bench):
    cliff, runs = mc.MDP.from_gymnasium("CliffWalking-v1"), 64
    rows = gymnasium.make("CliffWalking-v1").unwrapped.P
    table = np.array([[rows[s][a][0][1:] for a in range(4)] for s in range(48)], float)
    next_states, rewards, terminates = (jnp.asarray(table[..., k]) for k in range(3))
    call = {
        "env": cliff,
        "on_step": update_q_learning,
        "step_size": 0.5,
        "episodes": 2000,
        "threads": 1,
    }
    job = partial(mc.sweep, mc.control, {}, runs=runs, seed=0, **call)
    steps = sum(x.steps for x in job().result) // runs

    def advance(carry, uniform):
        q, state = carry
        action = jnp.where(uniform < 0.1, (uniform * 40).astype(int), q[state].argmax())
        next_state, terminated = next_states[state, action].astype(int), terminates[state, action]
        error = rewards[state, action] + (1 - terminated) * q[next_state].max() - q[state, action]
        return (q.at[state, action].add(0.5 * error), jnp.where(terminated, 36, next_state)), None

    def run(key):
        return jax.lax.scan(advance, (jnp.zeros((48, 4)), 36), random.uniform(key, steps))[0][0]

    run_jax = partial(jax.jit(jax.vmap(run)), random.split(random.key(0), runs))
    baseline = time_as_baseline("JAX", lambda: run_jax().block_until_ready(), runs * steps)
    table = bench.time_with_baseline(
        "64 runs of Q-learning on the cliff", job, baseline, runs * steps, "steps", 2, 3
    )
    assert table.result[0].q[36].max() == pytest.approx(float(run_jax()[0, 36].max()), abs=0.01)
