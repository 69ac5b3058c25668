"""Families of control problems, each as a simulator and as the equivalent MDP.

Sizes and seeds are arguments, so that a method can be tuned on some members and scored on others.
"""

import math
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

import fastmc as mc


def reset_from_table(rng, table):
    return table[0]


def step_from_table(state, action, rng, table):
    _, thresholds, next_states, rewards, terminates = table
    uniform, outcome = rng.random(), 0
    while thresholds[state, action, outcome] < uniform:
        outcome += 1
    return (
        next_states[state, action, outcome],
        rewards[state, action, outcome],
        terminates[state, action, outcome],
    )


class FamilyMember:
    """`list_outcomes(state, action)` returns (probability, next state, reward, terminated)."""

    def __init__(self, states, actions, list_outcomes, gamma, start=0):
        rows = {
            (state, action): list_outcomes(state, action)
            for state in range(states)
            for action in range(actions)
        }
        table = np.zeros((4, states, actions, max(map(len, rows.values()))))
        for (state, action), row in rows.items():
            table[:, state, action, : len(row)] = np.transpose(row)
        thresholds = table[0].cumsum(axis=2)
        thresholds[thresholds > 1 - 1e-12] = 1
        arrays = (start, thresholds, table[1].astype(int), table[2], table[3].astype(bool))
        self.simulator = mc.Simulator(
            reset_from_table, step_from_table, actions, states=states, parameters=arrays
        )
        self.mdp = mc.MDP.from_step(
            lambda state, action: rows[state, action], start=start, actions=actions
        )
        self.gamma = gamma

    def compute_value(self, policy):
        return mc.exact.evaluate(
            self.mdp, policy, gamma=self.gamma, horizon=None if self.gamma < 1 else 10_000
        )

    @cached_property
    def _best_and_scale(self):
        best = self.compute_value(mc.exact.control(self.mdp, gamma=self.gamma).policy)
        return best, min(abs(best), best - self.compute_value(self.mdp.uniform_policy()))

    def compute_regret(self, greedy):
        """Return the loss of `greedy`, over the optimal value or its gain on the uniform policy."""
        best, scale = self._best_and_scale
        return (best - self.compute_value(lambda state: int(greedy[state]))) / scale


def make_river(length=6, gamma=0.9):
    """RiverSwim: a small reward at hand, and a large one against the current."""

    def list_outcomes(state, swims):
        up, down, top = min(state + 1, length - 1), max(state - 1, 0), state == length - 1
        if not swims:
            return [(1, down, 0.005 * (state == 0), False)]
        if state == 0 or top:
            return [(0.6, up, float(top), False), (0.4, down, 0, False)]
        return [(0.35, up, 0, False), (0.6, state, 0, False), (0.05, down, 0, False)]

    return FamilyMember(length, 2, list_outcomes, gamma)


def make_deep_sea(depth=10, seed=0):
    """One sequence of actions in 2**depth earns anything, and each of its steps costs a little."""
    rights = np.random.default_rng(seed).integers(2, size=depth * depth)

    def list_outcomes(state, action):
        (row, column), right = divmod(state, depth), action == rights[state]
        column, last = column + 1 if right else max(column - 1, 0), row == depth - 1
        next_state = 0 if last else (row + 1) * depth + min(column, depth - 1)
        return [(1, next_state, (last and column == depth) - 0.01 / depth * right, last)]

    return FamilyMember(depth * depth, 2, list_outcomes, 1.0)


def make_garnet(states=50, actions=4, branches=3, gamma=0.99, seed=0):
    """A random MDP that never terminates."""
    rng = np.random.default_rng(seed)

    def list_outcomes(state, action):
        next_states, reward = rng.choice(states, branches, replace=False), rng.random()
        return [
            (p, int(next_state), reward, False)
            for p, next_state in zip(rng.dirichlet(np.ones(branches)), next_states, strict=True)
        ]

    return FamilyMember(states, actions, list_outcomes, gamma)


def make_forest(ages=10, fire=0.1, gamma=0.99):
    """Cut now, or wait for the old wood and risk a fire."""

    def list_outcomes(age, cuts):
        old = age == ages - 1
        if cuts:
            return [(1, 0, (age > 0) + old, False)]
        return [(1 - fire, min(age + 1, ages - 1), 4 * old, False), (fire, 0, 4 * old, False)]

    return FamilyMember(ages, 2, list_outcomes, gamma)


def make_admission(capacity=15, arrivals=0.45, gamma=0.99):
    """Each job that a queue admits pays 10, and costs while it waits."""

    def list_outcomes(jobs, admits):
        joins = int(admits and jobs < capacity - 1)
        return [
            (arrivals, jobs + joins, 10 * joins - 0.4 * jobs, False),
            (1 - arrivals, max(jobs - 1, 0), -0.4 * jobs, False),
        ]

    return FamilyMember(capacity, 2, list_outcomes, gamma)


def make_pig(goal=50):
    """The dice game, played alone in the fewest turns. A state is banked * goal + at risk."""

    def list_outcomes(state, rolls):
        banked, risked = divmod(state, goal)
        if not rolls:
            return [(1, min(banked + risked, goal - 1) * goal, -1, False)]
        wins = {face: banked + risked + face >= goal for face in range(2, 7)}
        return [
            (1 / 6, banked * goal, -1, False),
            *((1 / 6, 0 if won else state + face, -won, won) for face, won in wins.items()),
        ]

    return FamilyMember(goal * goal, 2, list_outcomes, 1.0)


def make_windy_gridworld():
    """Sutton and Barto's windy gridworld, with the random gusts of Exercise 6.10."""

    def list_outcomes(state, action):
        (row, column), (down, right) = divmod(state, 10), [(-1, 0), (1, 0), (0, -1), (0, 1)][action]
        wind = [0, 0, 0, 1, 1, 1, 2, 2, 1, 0][column]
        gusts = [wind - 1, wind, wind + 1] if wind else [0]
        next_states = [
            min(max(row + down - gust, 0), 6) * 10 + min(max(column + right, 0), 9)
            for gust in gusts
        ]
        return [
            (1 / len(next_states), next_state, -1, next_state == 37) for next_state in next_states
        ]

    return FamilyMember(70, 4, list_outcomes, 1.0, start=30)


def make_maze(side=20, pits=0.1, seed=0):
    """A slippery floor with pits, and a prize in the far corner."""
    holes = np.random.default_rng(seed).random((side, side)) < pits
    holes[:2, :2] = holes[-2:, -2:] = False

    def list_outcomes(state, action):
        transitions = []
        for probability, turn in (0.8, 0), (0.1, 1), (0.1, 3):
            down, right = [(1, 0), (0, 1), (-1, 0), (0, -1)][(action + turn) % 4]
            row, column = np.clip(
                [state // side + down, state % side + right], 0, side - 1
            ).tolist()
            won = row == column == side - 1
            transitions.append(
                (probability, row * side + column, float(won), won or bool(holes[row, column]))
            )
        return transitions

    return FamilyMember(side * side, 4, list_outcomes, 0.99)


def make_pricing(seats=20, days=30):
    """Sell seats before a deadline, at one of five prices a day."""

    def list_outcomes(state, level):
        day, left = divmod(state, seats + 1)
        price, last = 1 + level, day == days - 1
        sale = min(1.5 * math.exp(-price / (1.5 + day / days)), 0.95) * (left > 0)
        next_state = state if last else state + seats + 1
        return [(sale, max(next_state - 1, 0), price, last), (1 - sale, next_state, 0, last)]

    return FamilyMember(days * (seats + 1), 5, list_outcomes, 1.0, start=seats)


def make_reservoir(levels=20, seasons=4, gamma=0.98):
    """Release water for a price that follows the season, or spill it. Nothing was tuned on it."""

    def list_outcomes(state, release):
        season, level = divmod(state, levels)
        wet = 0.5 + 0.4 * math.sin(2 * math.pi * season / seasons)
        used = min(release, level)
        income = (2 - wet) * used**0.7 * (1 + level / levels)
        transitions = []
        for rain in range(5):
            probability = math.comb(4, rain) * wet**rain * (1 - wet) ** (4 - rain)
            spilt = max(level - used + rain - (levels - 1), 0)
            next_state = (season + 1) % seasons * levels + level - used + rain - spilt
            transitions.append((probability, next_state, income - 2 * spilt, False))
        return transitions

    return FamilyMember(levels * seasons, 5, list_outcomes, gamma)


def make_duel(health=10, seed=0):
    """Outlast an opponent, with four moves whose odds vary by state. Nothing was tuned on it."""
    odds = np.random.default_rng(seed).dirichlet([6, 6, 2], (health * health, 4))

    def list_outcomes(state, move):
        (player_health, opponent_health), (hit, hurt, neither) = (
            divmod(state, health),
            odds[state, move],
        )
        return [
            (hit, state - (opponent_health > 0), float(opponent_health == 0), opponent_health == 0),
            (hurt, state - health * (player_health > 0), 0, player_health == 0),
            (neither, state, 0, False),
        ]

    return FamilyMember(health * health, 4, list_outcomes, 1.0, start=health * health - 1)


FAMILIES = (
    make_river,
    make_deep_sea,
    make_garnet,
    make_forest,
    make_admission,
    make_pig,
    make_windy_gridworld,
    make_maze,
    make_pricing,
    make_reservoir,
    make_duel,
)


# Problems whose observations hide part of the state. The project's examples have two more.
class HiddenStateProblem(NamedTuple):
    simulator: mc.Simulator
    horizon: int  # Of the return to maximize, at gamma 1.


def _discretize(value, limit, bins):
    return min(max(int((value / limit + 1) * bins / 2), 0), bins - 1)


@cache
def make_cart_pole():
    def reset(rng):
        return (
            rng.uniform(-0.05, 0.05),
            rng.uniform(-0.05, 0.05),
            rng.uniform(-0.05, 0.05),
            rng.uniform(-0.05, 0.05),
        )

    def step(state, action, rng):
        position, speed, angle, spin = state
        cos, sin = math.cos(angle), math.sin(angle)
        push = (20.0 * action - 10 + 0.05 * spin * spin * sin) / 1.1
        turning = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos * cos / 1.1))
        gain = push - 0.05 * turning * cos / 1.1
        next_state = (
            position + 0.02 * speed,
            speed + 0.02 * gain,
            angle + 0.02 * spin,
            spin + 0.02 * turning,
        )
        return next_state, 1.0, abs(next_state[0]) > 2.4 or abs(next_state[2]) > 0.2095

    def observe(state):
        return (
            _discretize(state[0], 2.4, 3),
            _discretize(state[1], 1.5, 3),
            _discretize(state[2], 0.21, 6),
            _discretize(state[3], 1.5, 6),
        )

    return HiddenStateProblem(mc.Simulator(reset, step, 2, observe, states=(3, 3, 6, 6)), 500)


@cache
def make_mountain_car():
    def step(state, push, rng):
        position, speed = state
        speed = min(max(speed + 0.001 * (push - 1) - 0.0025 * math.cos(3 * position), -0.07), 0.07)
        position = max(position + speed, -1.2)
        return (position, speed if position > -1.2 else 0.0), -1.0, position >= 0.5

    def observe(state):
        return _discretize(state[0] + 0.35, 0.85, 20), _discretize(state[1], 0.07, 20)

    return HiddenStateProblem(
        mc.Simulator(lambda rng: (rng.uniform(-0.6, -0.4), 0.0), step, 3, observe, states=(20, 20)),
        1000,
    )
