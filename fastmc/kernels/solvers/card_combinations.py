"""The loops of the exact blackjack analyzer, over multisets of cards drawn from a shoe.

A shoe is a count for each of the 10 card values. `removal` is 1 if a dealt card leaves the shoe,
and 0 if the shoe is infinite.
"""

from typing import NamedTuple

import numpy as np

from ..compiler.jit import inline, kernel
from ..simd.memory import load, stack_array, store

SHOES_PER_GROUP = 16
"""The number of shoes in one SIMD vector."""
_MAX_DRAWS = 16


class DealerDraws(NamedTuple):
    """The multisets of cards that a dealer can draw. Each is an earlier one plus one card."""

    parent: np.ndarray  # The index of that earlier multiset. Multiset 0 is empty.
    card: np.ndarray  # The added card.
    copies: np.ndarray  # The number of copies of that card in the parent.
    size: np.ndarray  # The number of cards in the parent.
    outcome: np.ndarray  # The index of the dealer's final outcome, or -1 if the dealer draws again.
    order_count: np.ndarray  # The number of orders in which it can be drawn, all equally likely.


@kernel
def compute_dealer_outcomes(
    draws: DealerDraws, shoes: np.ndarray, removal: float, scratch: np.ndarray, out: np.ndarray
) -> None:
    """Add the probabilities of the dealer's outcomes to `out` (groups, outcomes, SHOES_PER_GROUP).

    `shoes` is (groups, 10, SHOES_PER_GROUP), and `scratch` is (multisets, SHOES_PER_GROUP).
    """
    n = SHOES_PER_GROUP
    reciprocals = stack_array(np.float64, _MAX_DRAWS, SHOES_PER_GROUP)
    scratch[0] = 1
    for group in range(len(shoes)):
        shoe, probabilities = shoes[group], out[group]
        shoe_size = load(shoe, 0, SHOES_PER_GROUP)
        for card in range(1, 10):
            shoe_size += load(shoe, card * n, SHOES_PER_GROUP)
        for size in range(_MAX_DRAWS):
            store(reciprocals, size * n, 1 / (shoe_size - removal * size))
        for k in range(1, len(draws.parent)):
            count = load(shoe, draws.card[k] * n, SHOES_PER_GROUP) - removal * draws.copies[k]
            probability = load(scratch, draws.parent[k] * n, SHOES_PER_GROUP) * count
            probability *= load(reciprocals, draws.size[k] * n, SHOES_PER_GROUP)
            if draws.outcome[k] < 0:
                store(scratch, k * n, probability)
            else:
                total = load(probabilities, draws.outcome[k] * n, SHOES_PER_GROUP)
                store(
                    probabilities, draws.outcome[k] * n, total + probability * draws.order_count[k]
                )


class PlayerHands(NamedTuple):
    """The player's hands against one dealer upcard. Each hand precedes its children."""

    children: np.ndarray  # (hands, 10): the hand after one more card, or -1 for a bust.
    removed: np.ndarray  # (hands, 10): the cards that are out of the shoe, including the hand's.
    shoe: np.ndarray  # (10,): the shoe without the upcard.
    removal: float
    peeked_card: int  # The hole card that the dealer peeks for, which ends the round, or -1.


@inline
def _count_remaining_cards(hands: PlayerHands, hand: int) -> float:
    remaining = 0.0
    for card in range(10):
        remaining += hands.shoe[card] - hands.removal * hands.removed[hand, card]
    return remaining


@kernel
def compute_hand_values(hands: PlayerHands, hits: np.ndarray, values: np.ndarray) -> None:
    """Fill columns 1 (hit) and 2 (double) of `values` (hands, 3), given column 0 (stand).

    `hits` (hands,) is 1 where the player hits again, and 0 otherwise. A round that ends at the
    dealer's peek has the value 0.
    """
    shoe, removal, peeked_card = hands.shoe, hands.removal, hands.peeked_card
    for hand in range(len(values) - 1, -1, -1):
        remaining, hit, double = _count_remaining_cards(hands, hand), 0.0, 0.0
        natural_count = (
            0.0
            if peeked_card < 0
            else shoe[peeked_card] - removal * hands.removed[hand, peeked_card]
        )
        reciprocal = 1 / (remaining - removal)
        for card in range(10):
            count = shoe[card] - removal * hands.removed[hand, card]
            child = hands.children[hand, card]
            if child < 0:  # A bust loses 1, unless the dealer's natural has ended the round.
                policy_value = stand_value = (
                    natural_count - removal * (card == peeked_card)
                ) * reciprocal - 1
            else:
                policy_value, stand_value = values[child, hits[child]], values[child, 0]
            hit += count * policy_value
            double += count * stand_value
        values[hand, 1], values[hand, 2] = hit / remaining, 2 * double / remaining


@kernel
def propagate_hand_probabilities(
    hands: PlayerHands, hit_probabilities: np.ndarray, reach_probabilities: np.ndarray
) -> None:
    """Add to `reach_probabilities` (hands,) the probability of reaching each hand by hitting."""
    for hand in range(len(reach_probabilities)):
        probability_per_card = (
            reach_probabilities[hand]
            * hit_probabilities[hand]
            / _count_remaining_cards(hands, hand)
        )
        for card in range(10):
            child = hands.children[hand, card]
            if child >= 0:
                reach_probabilities[child] += probability_per_card * (
                    hands.shoe[card] - hands.removal * hands.removed[hand, card]
                )
