"""The rules of blackjack, shared by the card kernel and the MDP builder.

A hand is its `hard` total, with aces counted as 1, and a `bonus` that is 10 if it holds an ace.
The inlined functions accept integers and Booleans, or the card kernel's bit planes and masks.
"""

from ..compiler.jit import inline
from ..simd.lanes import Lanes, where

RANKS = 13
ACE_BONUS = 10
BEST_TOTAL = 21
HIGHEST_SOFT = BEST_TOTAL - ACE_BONUS
FIRST_DECISION = 12
DEALER_LIMIT = 17
BUST_SCORE = 0
NATURAL_SCORE = 22


@inline
def get_card_value(rank: Lanes) -> Lanes:
    """Return the hard value of `rank`, which is from 1 (ace) to 13 (king)."""
    return where(rank < 10, rank, 10)


@inline
def add_card(hard: Lanes, bonus: Lanes, value: Lanes) -> tuple[Lanes, Lanes]:
    """Return `hard` and `bonus` after a card of `value`. A `value` of 0 changes nothing."""
    return hard + value, where(value == 1, ACE_BONUS, bonus)


@inline
def compute_best_total(hard: Lanes, bonus: Lanes) -> Lanes:
    """Return `hard` plus the ace `bonus`, or `hard` alone if the sum would bust."""
    return hard + where(hard <= HIGHEST_SOFT, bonus, 0)


@inline
def is_natural(hard: Lanes, bonus: Lanes, two_cards: Lanes) -> Lanes:
    """Return whether the hand has `two_cards`, and they are an ace and a ten-valued card."""
    return two_cards & (hard == HIGHEST_SOFT) & (bonus != 0)


def dealer_sticks(total: int, soft: bool, hits_soft_17: bool) -> bool:
    """Return whether the dealer stands on `total`, which is `soft` if an ace counts as 11."""
    return total >= DEALER_LIMIT + (soft and hits_soft_17)


@inline
def dealer_natural_counts(player_score: Lanes, casino: Lanes) -> Lanes:
    """Return whether a dealer's natural outranks a drawn 21, against `player_score`."""
    return (player_score == NATURAL_SCORE) | casino


@inline
def compute_score(total: Lanes, natural: Lanes) -> Lanes:
    """Rank a finished hand by `total`. The higher score wins, but a player's bust loses at once."""
    return where(natural, NATURAL_SCORE, where(total > BEST_TOTAL, BUST_SCORE, total))
