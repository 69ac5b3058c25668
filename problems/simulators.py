"""Simulators of different kinds, each with a policy that sees the whole state."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numba.extending import register_jitable

import fastmc as mc
from examples import perishable, queues


class SimulatorProblem(NamedTuple):
    env: mc.Simulator
    policy: Any
    episodes: int
    kind: str  # A key of TARGETS.


TARGETS = {
    "uniform": (2.5, 5),
    "poisson": (5, 8),
    "exponential": (2, 4),
    "normal": (1.5, 3),
    "loops": (1.2, 1.2),
}
"""The target speedups over a hand-written Numba loop, with AVX2 and with AVX-512."""


def step_walk(position, action, rng):
    position += 1 if rng.random() < 0.45 + 0.1 * action else -1
    return position, 1.0 if position == 10 else 0.0, position == 0 or position == 10


def step_wear(state, repair, rng):
    worn, age = state
    worn = 0.0 if repair else worn + 0.2 * rng.random()
    broken = rng.random() < 0.1 * worn * worn
    return (worn, age + 1), 1.0 - worn - 2.0 * repair, broken or age == 49


def step_pig(state, hold, rng):
    banked, at_risk = state
    roll = rng.integers(1, 7)
    banked, at_risk = banked + hold * at_risk, 0 if hold or roll == 1 else at_risk + roll
    return (banked, at_risk), -1.0, banked >= 100


def step_car(state, push, rng):
    position, speed = state
    speed = min(max(speed + 0.001 * (push - 1) - 0.0025 * math.cos(3 * position), -0.07), 0.07)
    position = max(position + speed, -1.2)
    return (position, speed if position > -1.2 else 0.0), -1.0, position >= 0.5


def step_stock(state, order, rng):
    held, day = state
    left = (20 if order else held) - rng.poisson(4.0)
    return (left, day + 1), -1.0 * max(left, 0) - 9.0 * max(-left, 0), day == 49


class Demand(NamedTuple):
    mean: float = 4.0


def step_stock_with_parameters(state, order, rng, demand):
    held, day = state
    left = (20 if order else held) - rng.poisson(demand.mean)
    return (left, day + 1), -1.0 * max(left, 0) - 9.0 * max(-left, 0), day == 49


def step_queue(state, _, rng):
    wait, served = state
    wait = max(wait + rng.exponential(0.8) - rng.exponential(1.0), 0.0)
    return (wait, served + 1), -wait, served == 49


def step_wealth(state, _, rng):
    money, year = state
    money = max(money * (1 + rng.normal(0.04, 0.15)) - 0.04, 0.0)
    return (money, year + 1), 1.0 * (money > 0), year == 49


NEXT_STATES = np.random.default_rng(0).integers(64, size=(64, 4))
REWARDS = np.random.default_rng(1).random(64)


def step_lookup(state, _, rng):
    position, time = state
    position = NEXT_STATES[position, rng.integers(0, 4)]
    return (position, time + 1), REWARDS[position], time == 49


def step_perishable(state, order, rng):
    return shop_step(state, order, rng, SHOP)


register_jitable(queues.sample_job_size)  # For the hand-written loop; fastmc finds helpers itself.
shop_step, SHOP = njit(perishable.step), perishable.Shop()

NO_CHOICE = njit(lambda state, rng: 0)
SIMULATORS = {
    "random walk": SimulatorProblem(
        mc.Simulator(lambda rng: 5, step_walk, 2),
        njit(lambda position, rng: int(position < 5)),
        1_000_000,
        "uniform",
    ),
    "machine wear": SimulatorProblem(
        mc.Simulator(lambda rng: (0.0, 0), step_wear, 2),
        njit(lambda state, rng: int(state[0] > 0.7)),
        1_000_000,
        "uniform",
    ),
    "the dice game pig": SimulatorProblem(
        mc.Simulator(lambda rng: (0, 0), step_pig, 2),
        njit(lambda state, rng: int(state[1] >= 20)),
        500_000,
        "uniform",
    ),
    "a look-up table": SimulatorProblem(
        mc.Simulator(lambda rng: (0, 0), step_lookup, 1), NO_CHOICE, 200_000, "uniform"
    ),
    "stock, Poisson draws": SimulatorProblem(
        mc.Simulator(lambda rng: (0, 0), step_stock, 2),
        njit(lambda state, rng: int(state[0] <= 5)),
        200_000,
        "poisson",
    ),
    "stock, with the mean in `parameters`": SimulatorProblem(
        mc.Simulator(lambda rng, _: (0, 0), step_stock_with_parameters, 2, parameters=Demand()),
        njit(lambda state, rng, _: int(state[0] <= 5)),
        200_000,
        "poisson",
    ),
    "a queue, exponential draws": SimulatorProblem(
        mc.Simulator(lambda rng: (1.0, 0), step_queue, 1), NO_CHOICE, 200_000, "exponential"
    ),
    "wealth, normal draws": SimulatorProblem(
        mc.Simulator(lambda rng: (1.0, 0), step_wealth, 1), NO_CHOICE, 200_000, "normal"
    ),
    "mountain car, a cosine": SimulatorProblem(
        mc.Simulator(lambda rng: (rng.uniform(-0.6, -0.4), 0.0), step_car, 3),
        njit(lambda state, rng: 2 * int(state[1] >= 0)),
        100_000,
        "loops",
    ),
    "perishable stock, Poisson draws": SimulatorProblem(
        mc.Simulator(lambda rng: (0, 0, 0, 0, 0, 0), step_perishable, 11, time_limit=100),
        njit(lambda stock, rng: min(max(14 - sum(stock), 0), 10)),
        50_000,
        "poisson",
    ),
    "queues, an array": SimulatorProblem(
        mc.Simulator(queues.reset, queues.step, 3, time_limit=200),
        njit(lambda state, rng: state[0].argmin()),
        10_000,
        "loops",
    ),
}
