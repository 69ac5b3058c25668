"""The bit-sliced blackjack kernel, against a scalar reference that uses the same random bits."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings, strategies

import fastmc as mc
from fastmc.kernels.random.streams import make_root_key
from problems.small_mdps import BLACKJACK
from tests import reference_implementation as reference
from tests.common import seeds


def compute_reference_return(seed, lane, start, stick_threshold):
    """Return the return of `lane`'s first episode. Each pass draws three cards of four bits."""
    state = (
        reference.splitmix(reference.splitmix(int(key_word), 0), lane // 64)
        for key_word in make_root_key(seed)
    )
    words = reference.xoroshiro(*state)

    def play_hand(cards, threshold):
        @cache
        def compute_total(hand):
            return sum(hand) + 10 * (1 in hand and sum(hand) <= 11)

        while True:
            for _ in range(3):
                rank = sum((next(words) >> lane % 64 & 1) << bit for bit in range(4))
                if 1 <= rank <= 13 and compute_total(cards) < threshold:
                    cards += (min(rank, 10),)
            if compute_total(cards) >= threshold:
                return compute_total(cards)

    player = play_hand((1, start[0] - 11) if start[2] else (10, start[0] - 10), stick_threshold)
    dealer = 0 if player > 21 else play_hand((start[1],), 17)
    return -1 if player > 21 else 1 if dealer > 21 else np.sign(player - dealer)


@settings(max_examples=10)
@given(
    seeds,
    strategies.sampled_from([state for state in BLACKJACK.states if state[0] < 21]),
    strategies.integers(12, 21),
)
def test_card_kernel_matches_scalar_reference(seed, start, stick_threshold):
    returns = [compute_reference_return(seed, lane, start, stick_threshold) for lane in range(300)]
    policy = BLACKJACK.stick_on(stick_threshold)
    for episode_count in 1, 65, 300:
        estimate = mc.evaluate(BLACKJACK, policy, start=start, episodes=episode_count, seed=seed)
        assert estimate.value == pytest.approx(np.mean(returns[:episode_count]))
