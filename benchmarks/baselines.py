"""The reference job as a user would otherwise write it. Each returns the mean return."""

import random

import numba
import numpy as np


def _compute_reward(player: int, dealer: int) -> int:
    return 1 if dealer > 21 or player > dealer else 0 if player == dealer else -1


def _draw_until(hard: int, ace: bool, limit: int) -> int:
    while (total := hard + 10 if ace and hard <= 11 else hard) < limit:
        value = min(int(random.random() * 13) + 1, 10)
        hard, ace = hard + value, ace or value == 1
    return total


def evaluate_in_python(episodes: int) -> float:
    total = 0
    for _ in range(episodes):
        player = _draw_until(3, True, 20)
        total += -1 if player > 21 else _compute_reward(player, _draw_until(2, False, 17))
    return total / episodes


_compiled_draw, _compiled_reward = numba.njit(_draw_until), numba.njit(_compute_reward)


@numba.njit(parallel=True)
def evaluate_with_prange(episodes: int) -> float:
    total = 0
    for _ in numba.prange(episodes):
        player = _compiled_draw(3, True, 20)
        total += -1 if player > 21 else _compiled_reward(player, _compiled_draw(2, False, 17))
    return total / episodes


def evaluate_with_numpy(episodes: int) -> float:
    generator = np.random.default_rng()

    def draw_until(first: int, has_ace: bool, limit: int, hands: int) -> np.ndarray:
        totals, drawing = np.empty(hands, np.int8), np.arange(hands)
        hard, ace = np.full(hands, first, np.int8), np.full(hands, has_ace)
        while len(drawing):
            values = np.minimum(generator.integers(1, 14, len(drawing), np.int8), 10)
            hard, ace = hard + values, ace | (values == 1)
            totals[drawing] = now = np.where(ace & (hard <= 11), hard + 10, hard)
            drawing, hard, ace = (array[now < limit] for array in (drawing, hard, ace))
        return totals

    player = draw_until(3, True, 20, episodes)
    standing = player[player <= 21]
    dealer = draw_until(2, False, 17, len(standing))
    won = np.where(dealer > 21, 1, np.sign(standing - dealer)).sum()
    return float(won - (episodes - len(standing))) / episodes


def evaluate_with_gymnasium(episodes: int) -> float:
    import gymnasium

    env, total = gymnasium.make("Blackjack-v1").unwrapped, 0.0
    env.reset()
    for _ in range(episodes):
        env.player, env.dealer = [1, 2], [2, min(random.randint(1, 13), 10)]
        player, terminated = 13, False
        while not terminated:
            (player, _, _), reward, terminated, _, _ = env.step(int(player < 20))
        total += reward
    return total / episodes
