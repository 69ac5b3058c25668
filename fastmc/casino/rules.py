"""The rules of casino blackjack, shared by the simulator's graph and the exact analyzer.

Cards are 1 (the ace) to 10. A set of plays is a mask with a bit for each.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

CARDS = range(1, 11)
ACE, TEN = 1, 10
DECK = np.array([4] * 9 + [16])
MAX_TOTAL = 21
MAX_HANDS = 4

STAND, HIT, DOUBLE, SPLIT, SURRENDER = PLAYS = range(5)
LATER_PLAYS = 1 << STAND | 1 << HIT
"""The plays that a hand of three or more cards allows."""
DOUBLE_TOTALS = {"any": None, "9-11": (9, 10, 11), "10-11": (10, 11)}

# The dealer's outcomes. Those between these two are the totals 17 to 21.
BUST, NATURAL = 0, 6
DEALER_OUTCOMES = range(7)


class Hand(NamedTuple):
    """A total, and whether an ace counts as 11 in it."""

    total: int = 0
    soft: bool = False


@cache
def add_card(hand: Hand, card: int) -> Hand:
    """Return `hand` with `card` added. Every bust has the total 22."""
    hard = hand.total - 10 * hand.soft + card
    soft = (hand.soft or card == ACE) and hard + 10 <= MAX_TOTAL
    return Hand(min(hard + 10 * soft, MAX_TOTAL + 1), soft)


def make_hand(*cards: int) -> Hand:
    """Return the hand that holds `cards`."""
    return add_card(make_hand(*cards[:-1]), cards[-1]) if cards else Hand()


def is_natural(first: int, second: int) -> bool:
    """Return whether the cards `first` and `second`, if not from a split, are a natural."""
    return {first, second} == {ACE, TEN}


def compute_payoff(total: int, outcome: int) -> int:
    """Return the win per unit bet of a `total` that is no natural, given the dealer's `outcome`."""
    if total > MAX_TOTAL or outcome == NATURAL:
        return -1
    return 1 if outcome == BUST else int(np.sign(total - 16 - outcome))


@dataclass(frozen=True)
class Rules:
    """The rules of a round: the fields of a `Casino` other than its shoe and `natural_pays`."""

    dealer_hits_soft_17: bool
    peek: bool
    double: Literal["any", "9-11", "10-11"]
    double_after_split: bool
    split_hands: int
    resplit_aces: bool
    hit_split_aces: bool
    surrender: Literal["late", "early"] | None

    def get_dealer_outcome(self, hand: Hand, has_two_cards: bool) -> int | None:
        """Return the outcome of the dealer's `hand`, or None if the dealer draws to it."""
        if hand.total > MAX_TOTAL:
            return BUST
        if hand.total < 17 + (hand.soft and self.dealer_hits_soft_17):
            return None
        return NATURAL if has_two_cards and hand.total == MAX_TOTAL else hand.total - 16

    def may_split(self, card: int, hand_count: int) -> bool:
        """Return whether a player with `hand_count` hands may split a pair of `card`."""
        is_allowed = card != ACE or hand_count == 1 or self.resplit_aces
        return hand_count < self.split_hands and is_allowed

    def get_allowed_plays(self, first: int, second: int, hand_count: int) -> int:
        """Return the mask of plays for two cards. If `hand_count` exceeds 1, `first` was split."""
        plays = 1 << STAND | (first == second and self.may_split(first, hand_count)) << SPLIT
        if hand_count > 1 and first == ACE and not self.hit_split_aces:
            return plays
        hand = make_hand(first, second)
        totals = DOUBLE_TOTALS[self.double]
        may_double = (totals is None or hand.total in totals) and (
            hand_count == 1 or self.double_after_split
        )
        may_surrender = hand_count == 1 and self.surrender is not None
        return plays | 1 << HIT | may_double << DOUBLE | may_surrender << SURRENDER

    def get_surrender_payoff(self, outcome: int) -> float:
        """Return the win per unit bet of a surrender, given the dealer's `outcome`."""
        return -1.0 if outcome == NATURAL and self.surrender == "late" else -0.5

    def bound_round_cards(self, shoe: np.ndarray) -> int:
        """Return an upper bound on the cards in one round, from the card counts `shoe`."""
        # Before its last card, a hand has at most 21 pips, and the dealer's 16.
        pips = np.cumsum(np.repeat(CARDS, shoe))
        return int((pips <= MAX_TOTAL * self.split_hands + 16).sum()) + self.split_hands + 1
