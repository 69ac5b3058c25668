"""Grids with known values, on which to measure the guarantee of `best`."""

from typing import NamedTuple

import numpy as np

import fastmc as mc

WITHIN = 0.05


class Arm(NamedTuple):
    """A reward with private and common normal noise, and a rare loss."""

    mean: float = 0.0
    private_scale: float = 1.0
    common_scale: float = 0.0
    probability: float = 0.0
    loss: float = 0.0
    position: int = 0


def step_arm(state, action, rng, arm):
    common = arm.common_scale * rng.normal()
    for _ in range(arm.position):  # So that each arm's own draws are other words of the stream.
        rng.random()
        rng.random()
    lost = arm.loss * ((rng.random() < arm.probability) - arm.probability)
    return state, arm.mean + common + arm.private_scale * rng.normal() - lost, True


_WORSE = -1.01 * WITHIN
ARM_GRIDS = {
    "every rival just outside": [Arm(_WORSE)] * 19 + [Arm()],
    "the best is the noisiest": [Arm(_WORSE, private_scale=0.1, common_scale=2)] * 9
    + [Arm(private_scale=3, common_scale=2)],
    "the best is the steadiest": [Arm(_WORSE, private_scale=3)] * 9 + [Arm(private_scale=0.1)],
    "rivals with rare large costs": [Arm(_WORSE, 0.1, 1, 2e-4, 1000)] * 9 + [Arm(0, 0.1, 1)],
    "the best has a rare large gain": [Arm(_WORSE, 0.1, 1)] * 9 + [Arm(0, 0.1, 1, 2e-3, -100)],
}


# In about half of all seeds, only the last, poor candidate shows the outcome in its first round.
BORROWED_OUTCOMES = {
    "a gain that only a poor candidate shows": [
        Arm(0, 0.1),
        Arm(0.1, 0.1, 0, 1e-5, -2e4),
        Arm(-30, 0.1, 0, 1e-3, -2e4),
    ],
    "a loss that only a poor candidate shows": [
        Arm(0, 0.1),
        Arm(-0.1, 0.1, 0, 5e-6, 4e4),
        Arm(-60, 0.1, 0, 1e-3, 4e4),
    ],
}
_ARM_SIMULATOR = mc.Simulator(lambda rng, arm: 0, step_arm, 1, parameters=Arm())


def choose_arm(arms: list[Arm], seed: int, **options) -> tuple[mc.Choice, bool, bool]:
    """Return the choice, whether it is WITHIN of the best, and whether its estimate covers."""
    envs = {
        index: _ARM_SIMULATOR.with_parameters(**Arm(*map(float, arm[:-1]), index)._asdict())
        for index, arm in enumerate(arms)
    }
    choice = mc.best({"env": envs}, within=WITHIN, seed=seed, **options)
    exact_value = arms[choice.chosen].mean
    low, high = choice.estimate.interval()
    return choice, exact_value >= max(arm.mean for arm in arms) - WITHIN, low <= exact_value <= high


def generate_arms(seed: int) -> list[Arm]:
    """Return 2 to 12 close arms. Half have a rare gain or loss that can change their rank."""
    rng = np.random.default_rng([seed, *b"arms"])
    arms = []
    for _ in range(rng.integers(2, 13)):
        probability = 10 ** rng.uniform(-4.5, -1.5) * (rng.random() < 0.5)
        loss = rng.uniform(-10, 10) * WITHIN / (probability or 1)
        noise = 10 ** rng.uniform(-1.5, 0.5, 2)
        arms.append(Arm(rng.uniform(0, 4 * WITHIN), *noise, probability, loss))
    return arms


PRICE, JACKPOT, LOTTERY = range(3)


class Offer(NamedTuple):
    """The candidate `number` of a grid of that `kind`, whose rare outcome has `probability`."""

    kind: int = PRICE
    number: int = 0
    probability: float = 0.01


def sample_offer(state, action, rng, offer):
    is_rare = rng.random() < offer.probability
    if offer.kind == PRICE:  # A rare customer pays any price, and the others up to U(0, 12).
        reward = float(offer.number) * (is_rare or offer.number <= rng.uniform(0, 12))
    elif offer.kind == JACKPOT:
        reward = 200.0 * is_rare if offer.number == 500 else rng.normal(1, 1)
    else:
        reward = (1.0 + offer.number) * is_rare
    return state, reward, True


OFFERS = mc.Simulator(lambda rng, offer: 0, sample_offer, 1, parameters=Offer())


class RareGrid(NamedTuple):
    """A grid of `numbers`, the `keywords` of `best`, and the numbers that count as right."""

    env: mc.Simulator
    numbers: range
    keywords: dict[str, float]
    acceptable: range

    def choose(self, seed: int) -> tuple[mc.Choice, bool]:
        """Return the choice, and whether it is acceptable."""
        choice = mc.best({"number": self.numbers}, env=self.env, seed=seed, **self.keywords)
        return choice, choice.labels["number"] in self.acceptable


RARE_GRIDS = {
    "1,000 prices, and a rich customer at 1%": RareGrid(
        OFFERS, range(1, 1001), {"within": 1.0}, range(900, 1001)
    ),
    "one of 1,000 pays 200 at 1%": RareGrid(
        OFFERS.with_parameters(kind=JACKPOT), range(1000), {"confidence": 0.99}, range(500, 501)
    ),
    "five lotteries at 1e-6": RareGrid(
        OFFERS.with_parameters(kind=LOTTERY, probability=1e-6), range(5), {}, range(4, 5)
    ),
}


class Levels(NamedTuple):
    low: int = 3
    high: int = 20


def step_inventory(stock, order, rng, levels):
    demand = rng.poisson(4.0)
    left = max(stock + order - demand, 0)
    return left, -(32.0 * (order > 0) + 0.5 * left + 5 * max(demand - stock - order, 0)), False


def choose_order(stock, rng, levels):
    return levels.high - stock if stock <= levels.low else 0


INVENTORY = {
    "env": mc.Simulator(lambda rng, levels: 0, step_inventory, 70, parameters=Levels()),
    "policy": choose_order,
    "horizon": 365,
}
LEVELS = {"low": np.arange(20), "high": np.arange(20, 70)}
