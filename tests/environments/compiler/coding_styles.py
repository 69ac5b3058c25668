"""Step functions in common coding styles. Each entry of `STYLES` creates a simulator."""

import math
from collections import namedtuple
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

import fastmc as mc

DEMANDS, PROBABILITIES = [0, 1, 2, 3], [0.1, 0.4, 0.3, 0.2]
MOVES = {0: (-1, 0), 1: (1, 0), 2: (0, -1), 3: (0, 1)}
MAZE = [[0, 0, 0, 1], [0, 1, 0, 0], [0, 0, 0, 0]]
LADDERS = {3: 22, 5: 8, 11: 26, 17: 4, 19: 7, 27: 1}
LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
DECK = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 10, 10, 10]
HOLES = {(1, 1), (1, 3), (2, 3)}
COSTS = {"hold": 0.5, "order": 2.0, "short": 4}


@dataclass
class QueueParameters:
    arrivals: float = 0.6
    speeds: tuple = (0.3, 0.8)
    capacity: int = 10


def step_inventory(stock, order, rng, capacity=10):
    stock = min(stock + order, capacity)
    demand = rng.choice(DEMANDS, p=PROBABILITIES)
    cost = COSTS["order"] * order + COSTS["hold"] * stock + COSTS["short"] * max(demand - stock, 0)
    return max(stock - demand, 0), -cost, False


def step_maze(state, action, rng):
    row, col = state
    d_row, d_col = MOVES[action]
    new_row, new_col = np.clip(row + d_row, 0, 2), np.clip(col + d_col, 0, 3)
    if MAZE[new_row][new_col] == 1:
        new_row, new_col = row, col
    done = (new_row, new_col) == (2, 3)
    return (new_row, new_col), 10 if done else -1, done


def step_snakes(square, action, rng):
    square += np.sum(rng.integers(1, 7, size=2))
    square = LADDERS.get(square, square)
    return square, -1, square >= 30


def has_won(board, player):
    return any([board[a] == board[b] == board[c] == player for a, b, c in LINES])  # noqa: C419


def step_noughts(board, action, rng):
    if board[action] != 0:
        return board, -1.0, True
    board[action] = 1
    free = [i for i in range(9) if board[i] == 0]
    if has_won(board, 1) or not free:
        return board, float(has_won(board, 1)), True
    board[rng.choice(free)] = 2
    return board, -float(has_won(board, 2)), has_won(board, 2)


def step_twenty_one(hand, hit, rng):
    if hit:
        hand += rng.choice(DECK)
        return hand, -1 if hand > 21 else 0, hand > 21
    dealer = 0
    while dealer < 17:
        dealer += rng.choice(DECK)
    return hand, 1 if dealer > 21 or hand > dealer else -1, True


def step_server(waiting, speed, rng, queue):
    waiting += rng.random() < queue.arrivals
    waiting -= waiting > 0 and rng.random() < queue.speeds[speed]
    return min(waiting, queue.capacity), -waiting - speed, False


def step_slippery(state, action, rng):
    action = rng.choice([action, (action + 1) % 4, (action - 1) % 4], p=[0.8, 0.1, 0.1])
    position = [state[0] + MOVES[action][0], state[1] + MOVES[action][1]]
    position = [min(3, max(0, x)) for x in position]
    return position, float(position == [3, 3]), (position[0], position[1]) in HOLES


def step_high_card(score, action, rng):
    deck = np.arange(52)
    rng.shuffle(deck)
    return score + 1, float(np.sign(deck[0] % 13 - deck[1] % 13)), score == 4


def step_lottery(state, action, rng):
    drawn = rng.choice(20, size=4, replace=False)
    return state, len([x for x in drawn if x in range(4)]), True


def step_project(day, action, rng):
    work = rng.triangular(1, 2, 6) + rng.permutation(3)[0]
    return day + work, -work, day > 20


def step_rental(cars, moved, rng):
    first, second = cars[0] - moved, cars[1] + moved
    rented = min(rng.poisson(3), max(first, 0)) + min(rng.poisson(4), max(second, 0))
    return (
        (int(np.clip(first, 0, 20)), int(np.clip(second, 0, 20))),
        10 * rented - abs(moved),
        False,
    )


def step_gambler(capital, stake, rng):
    stake = min(stake + 1, capital, 100 - capital)
    capital += stake if rng.binomial(1, 0.4) else -stake
    return capital, int(capital == 100), capital in (0, 100)


Patient = namedtuple("Patient", "health age")
Account = namedtuple("Account", "cash shares price")
TREATMENT = [[0.7, 0.25, 0.05], [0.3, 0.5, 0.2], [0.0, 0.4, 0.6]]
PRICES = range(5, 30, 5)
PAYOUTS = {(1, 1): 30, (6, 6): 30, (3, 4): 5}
STEPS = [(0, 1), (1, 0), (0, -1), (-1, 0)]
WALLS = [(1, 1), (2, 2)]


class Config:
    SEATS = 10
    DAYS = 15


class Move(IntEnum):
    ROLL = 0
    HOLD = 1


def step_clinic(patient, treat, rng):
    health = rng.choice(3, p=TREATMENT[max(patient.health - treat, 0)])
    return Patient(health, patient.age + 1), 1 - 0.3 * health - 0.1 * treat, patient.age >= 10


def step_airline(state, choice, rng):
    seats, day = state
    price = PRICES[choice]
    sold = min(seats, rng.poisson(3 * math.exp(-price / 15)))
    return (seats - sold, day + 1), price * sold, seats == sold or day + 1 == Config.DAYS


def step_craps(point, action, rng):
    dice = sorted([rng.integers(1, 7), rng.integers(1, 7)])
    total = sum(dice)
    bonus = PAYOUTS.get((dice[0], dice[1]), 0)
    if point == 0:
        if total in [7, 11]:
            return 0, 1 + bonus, True
        if total in [2, 3, 12]:
            return 0, bonus - 1, True
        return total, bonus, False
    return point, bonus + (total == point) - (total == 7), total in (point, 7)


def step_pig(state, move, rng):
    banked, turn = state
    if move == Move.HOLD:
        return (banked + turn, 0), -1, banked + turn >= 30
    roll = rng.integers(1, 6, endpoint=True)
    return (banked, 0 if roll == 1 else turn + roll), -int(roll == 1), False


def step_rooms(position, action, rng):
    target = (position[0] + STEPS[action][0], position[1] + STEPS[action][1])
    if target in WALLS or not all([0 <= x < 4 for x in target]):  # noqa: C419
        target = position
    return target, -0.04 + (target == (3, 3)), target == (3, 3)


def step_trader(account, action, rng):
    cash, shares, price = account
    if action == 1 and cash >= price:
        cash, shares = cash - price, shares + 1
    elif action == 2 and shares > 0:
        cash, shares = cash + price, shares - 1
    new_price = round(price * rng.lognormal(0, 0.02), 2)
    return Account(cash, shares, new_price), shares * (new_price - price), False


def step_pipeline(orders, amount, rng):
    stock = orders.pop(0)
    orders.append(amount)
    demand = max(0, int(rng.normal(2, 1)))
    orders[0] += max(stock - demand, 0)
    return orders, 3 * min(stock, demand) - amount, False


def step_connect(board, column, rng):
    board = board.copy()
    empty = np.where(board[:, column] == 0)[0]
    if len(empty) == 0:
        return board, -1, True
    board[empty[-1], column] = rng.choice([1, 2])
    return board, 0, bool(np.all(board[-1] == 1))


def step_yahtzee(dice, keep, rng):
    dice = np.where(dice == keep + 1, dice, rng.integers(1, 7, 5))
    counts = np.bincount(dice)
    return dice, counts.max() == 5, counts.max() == 5


def step_nim(heaps, action, rng):
    heaps = list(heaps)
    heaps[action] = max(heaps[action] - rng.integers(1, 3), 0)
    done = sum(heap > 0 for heap in heaps) == 0
    return (heaps[0], heaps[1], heaps[2]), float(done), done


def step_repair(machines, crew, rng):
    failed = rng.binomial(machines, 0.1)
    fixed = min(crew, 8 - machines)
    downtime = sum([rng.exponential(2.0) for _ in range(failed)])
    return machines - failed + fixed, machines - downtime - crew, False


def step_epidemic(state, lockdown, rng):
    infections = rng.binomial(state["well"], min(1, 0.003 * state["ill"] / (1 + lockdown)))
    state = {"well": state["well"] - infections, "ill": state["ill"] // 2 + infections}
    return state, -infections - lockdown, state["ill"] == 0


def step_products(stock, order, rng):
    stock = np.minimum(stock + order, 9)
    sold = np.minimum(stock, rng.poisson(PROBABILITIES))
    return stock - sold, np.dot(sold, DEMANDS) - np.mean([stock[0], 1]), False


def step_claims(account, cover, rng):
    losses = rng.lognormal(size=rng.poisson(2))
    account = account._replace(
        cash=account.cash + 3 - losses.sum() / (1 + cover), shares=2 if cover else 0
    )
    return account, account.cash, account.cash < 0


def step_regulator(x, push, rng):
    motion = np.array([[1, 0.1], [0, 1]])
    x = (motion @ motion.T) @ x + np.array([0, push - 0.5]) + rng.normal(size=len(x))
    return x, -(x @ motion @ x), False


def step_counters(board, square, rng):
    cells = list(board)
    cells[square] += rng.integers(3)
    return tuple(cells), np.max(board), tuple(np.clip(cells, 0, 2)) == (2, 2, 2)


STYLES = {
    "products": lambda: mc.Simulator(lambda rng: np.zeros(4, int), step_products, 3),
    "claims": lambda: mc.Simulator(lambda rng: Account(9, 0, 1), step_claims, 2),
    "regulator": lambda: mc.Simulator(lambda rng: np.zeros(2), step_regulator, 2),
    "counters": lambda: mc.Simulator(lambda rng: (0, 0, 0), step_counters, 3),
    "inventory": lambda: mc.Simulator(lambda rng: 0, step_inventory, 4),
    "maze": lambda: mc.Simulator(lambda rng: (0, 0), step_maze, 4),
    "snakes": lambda: mc.Simulator(lambda rng: 0, step_snakes, 1),
    "noughts": lambda: mc.Simulator(lambda rng: [0] * 9, step_noughts, 9),
    "twenty-one": lambda: mc.Simulator(lambda rng: rng.choice(DECK), step_twenty_one, 2),
    "server": lambda: mc.Simulator(
        lambda rng, queue: 0, step_server, 2, parameters=QueueParameters()
    ),
    "slippery": lambda: mc.Simulator(lambda rng: [0, 0], step_slippery, 4),
    "high card": lambda: mc.Simulator(lambda rng: 0, step_high_card, 1),
    "lottery": lambda: mc.Simulator(lambda rng: 0, step_lottery, 1),
    "project": lambda: mc.Simulator(lambda rng: 0, step_project, 1),
    "rental": lambda: mc.Simulator(lambda rng: (10, 10), step_rental, range(-2, 3)),
    "gambler": lambda: mc.Simulator(lambda rng: 50, step_gambler, 5),
    "clinic": lambda: mc.Simulator(lambda rng: Patient(0, 0), step_clinic, 2),
    "airline": lambda: mc.Simulator(lambda rng: (Config.SEATS, 0), step_airline, len(PRICES)),
    "craps": lambda: mc.Simulator(lambda rng: 0, step_craps, 1),
    "pig": lambda: mc.Simulator(lambda rng: (0, 0), step_pig, 2),
    "rooms": lambda: mc.Simulator(lambda rng: (0, 0), step_rooms, 4),
    "trader": lambda: mc.Simulator(lambda rng: Account(100, 0, 10), step_trader, 3),
    "pipeline": lambda: mc.Simulator(lambda rng: [0, 0, 0], step_pipeline, 5),
    "connect": lambda: mc.Simulator(lambda rng: np.zeros((4, 4), dtype=int), step_connect, 4),
    "yahtzee": lambda: mc.Simulator(lambda rng: rng.integers(1, 7, 5), step_yahtzee, 6),
    "nim": lambda: mc.Simulator(lambda rng: (3, 4, 5), step_nim, 3),
    "repair": lambda: mc.Simulator(lambda rng: 8, step_repair, 3),
    "epidemic": lambda: mc.Simulator(lambda rng: {"well": 99, "ill": 3}, step_epidemic, 2),
}
