"""Enumerates the multisets of cards that a hand can hold. They do not depend on the shoe."""

from collections import Counter
from functools import cache
from typing import NamedTuple

import numpy as np

from ..kernels.solvers.card_combinations import DealerDraws
from .chart import get_row
from .rules import CARDS, MAX_HANDS, MAX_TOTAL, Rules, make_hand

EXTRA_PAIR_CARDS = range(2 * MAX_HANDS - 3)
"""The numbers of a split pair's card, beyond the two dealt, whose removal can affect a hand."""

_KEY_WEIGHTS = 32 ** np.arange(len(CARDS), dtype=np.int64)  # A set's key has five bits per card.


@cache
def _enumerate_dealer_draws(rules: Rules, up_card: int) -> DealerDraws:
    rows = [(0, 0, 0, 0, -1, 1)]  # Each holds the fields of `DealerDraws`.
    level: dict[tuple[int, ...], int] = {(): 0}  # The row of each unfinished set of one size.
    while level:
        order_counts: Counter[tuple[int, ...]] = Counter()
        parents = {}
        for cards, index in level.items():
            for card in CARDS:
                child = tuple(sorted((*cards, card)))
                order_counts[child] += rows[index][-1]
                parents[child] = index, card - 1, cards.count(card), len(cards)
        level = {}
        for cards, parent in parents.items():
            hand = make_hand(up_card, *cards)
            outcome = rules.get_dealer_outcome(hand, has_two_cards=len(cards) == 1)
            if outcome is None:
                level[cards] = len(rows)
            rows.append((*parent, -1 if outcome is None else outcome, order_counts[cards]))
    *columns, order_count_column = np.array(rows, np.int32).T.copy()
    return DealerDraws._make([*columns, order_count_column.astype(float)])


def get_dealer_draws(rules: Rules, up_card: int) -> DealerDraws:
    """Return the sets of cards that the dealer can draw to `up_card`."""
    # Only one rule affects them, so the others are fixed to share the cache.
    dealer_rules = Rules(rules.dealer_hits_soft_17, True, "any", True, 1, False, False, None)
    return _enumerate_dealer_draws(dealer_rules, up_card)


class HandTable(NamedTuple):
    """Every player's hand of two or more cards that has not bust, in every split context.

    The context (0, 0) has no split. In the context (card, extra) the hand comes from splitting
    `card`, and the pair's other card and `extra` more of that rank are out of the shoe.
    """

    hand_indices: dict[tuple[int, int], np.ndarray]  # By context: each set's hand index, or -1.
    set_indices: dict[tuple[int, ...], int]
    children: np.ndarray  # (hands, cards): the hand after a hit, or -1 for a bust.
    totals: np.ndarray
    rows: np.ndarray  # In a chart.
    has_two_cards: np.ndarray
    removed: np.ndarray  # (hands, cards): the counts of the cards that are out of the shoe.
    distinct_removed: np.ndarray  # The distinct rows of `removed`.
    removed_indices: np.ndarray  # Each hand's row of `distinct_removed`.

    def find_hand(self, cards: list[int], context: tuple[int, int] = (0, 0)) -> int:
        """Return the index of the hand that holds `cards` in `context`."""
        return int(self.hand_indices[context][self.set_indices[tuple(sorted(cards))]])


@cache
def get_hand_table() -> HandTable:
    """Return the table of all the player's hands."""
    sets: list[tuple[int, ...]] = [(a, b) for a in CARDS for b in range(a, 11)]
    for cards in sets:
        sets += [(*cards, card) for card in range(cards[-1], min(MAX_TOTAL - sum(cards), 10) + 1)]
    counts = np.array([[cards.count(card) for card in CARDS] for cards in sets], np.int8)
    keys = counts @ _KEY_WEIGHTS
    hands = [make_hand(*cards) for cards in sets]
    order, child_keys = np.argsort(keys), keys[:, None] + _KEY_WEIGHTS
    matches = order[np.searchsorted(keys[order], child_keys).clip(max=len(keys) - 1)]
    child_sets = np.where(keys[matches] == child_keys, matches, -1)

    hand_indices, context_sets, children, removed, offset = {}, [], [], [], 0
    for card, extra in [(0, 0), *((card, extra) for card in CARDS for extra in EXTRA_PAIR_CARDS)]:
        members = np.flatnonzero(counts[:, card - 1]) if card else np.arange(len(sets))
        context_sets.append(members)
        # The last entry is for a bust.
        hand_indices[card, extra] = indices = np.full(len(sets) + 1, -1, np.int32)
        indices[members] = offset + np.arange(len(members))
        children.append(indices[child_sets[members]])
        removed.append(counts[members] + (1 + extra) * (np.array(CARDS) == card))
        offset += len(members)
    set_by_hand = np.concatenate(context_sets)
    all_removed = np.concatenate(removed).astype(np.int8)
    _, first_hands, removed_indices = np.unique(
        all_removed @ _KEY_WEIGHTS, return_index=True, return_inverse=True
    )
    return HandTable(
        hand_indices=hand_indices,
        set_indices={cards: index for index, cards in enumerate(sets)},
        children=np.concatenate(children),
        totals=np.array([hand.total for hand in hands])[set_by_hand],
        rows=np.array([get_row(hand) for hand in hands])[set_by_hand],
        has_two_cards=counts.sum(axis=1)[set_by_hand] == 2,
        removed=all_removed,
        distinct_removed=all_removed[first_hands],
        removed_indices=removed_indices,
    )
