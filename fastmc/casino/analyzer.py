"""Exact values for a fresh shoe, by enumerating every set of cards.

Every order of a shoe's cards is equally likely. So the hole card may be drawn last, and a split
hand may be valued as if the other hands had not drawn to their first two cards. Those second cards
do matter, since they determine the resplits: each either is the pair's card or is not. By
inclusion-exclusion, a split's value is then a signed sum of the values of one hand with 0, 1, 2,
... more of the pair's card out of the shoe.
"""

from collections.abc import Hashable, Iterator
from functools import cached_property, lru_cache
from math import comb
from typing import NamedTuple, Protocol

import numpy as np

from ..kernels.solvers.card_combinations import (
    SHOES_PER_GROUP,
    PlayerHands,
    compute_dealer_outcomes,
    compute_hand_values,
    propagate_hand_probabilities,
)
from .card_sets import EXTRA_PAIR_CARDS, get_dealer_draws, get_hand_table
from .chart import PLAY_BY_CODE, ROWS, Chart, find_best_codes, get_row, resolve_codes
from .counting import Counting, as_chart
from .rules import (
    ACE,
    CARDS,
    DEALER_OUTCOMES,
    HIT,
    LATER_PLAYS,
    MAX_HANDS,
    MAX_TOTAL,
    NATURAL,
    PLAYS,
    SPLIT,
    STAND,
    SURRENDER,
    TEN,
    Rules,
    compute_payoff,
    is_natural,
    make_hand,
)

_PLAY_NAMES = "stand", "hit", "double", "split", "surrender"
_EXPLORATION_WEIGHT = 1e-9  # Of a play that the chart does not make, so that all cells are reached.
_MAX_ITERATIONS = 30


class CasinoSpec(Hashable, Protocol):
    """The members of a `Casino` that determine exact values. `Casino` imports this module."""

    @property
    def rules(self) -> Rules: ...
    @property
    def shoe(self) -> np.ndarray: ...
    @property
    def finite(self) -> bool: ...
    @property
    def natural_pays(self) -> float: ...
    @property
    def cut_card(self) -> int | None: ...


def _enumerate_second_cards(
    rules: Rules,
    card: int,
    hand_count: int = 2,
    unplayed_count: int = 2,
    resplit_count: int = 0,
    other_count: int = 0,
) -> Iterator[tuple[int, int, int]]:
    """Yield, for each way in which a split of `card` can go, three counts of second cards.

    They are those that are resplit, those of another rank, and those that may have any rank.
    """
    if not unplayed_count or not rules.may_split(card, hand_count):
        yield resplit_count, other_count, unplayed_count
    else:
        yield from _enumerate_second_cards(
            rules, card, hand_count + 1, unplayed_count + 1, resplit_count + 1, other_count
        )
        yield from _enumerate_second_cards(
            rules, card, hand_count, unplayed_count - 1, resplit_count, other_count + 1
        )


def _compute_split_coefficients(rules: Rules, card: int) -> np.ndarray:
    """Return the signed numbers of hands (2, EXTRA_PAIR_CARDS) in the value of splitting `card`.

    Row 0 is for a second card of another rank, and row 1 for the pair's.
    """
    coefficients = np.zeros((2, len(EXTRA_PAIR_CARDS)))
    for resplit_count, other_count, any_count in _enumerate_second_cards(rules, card):
        for k in range(other_count):
            coefficients[0, resplit_count + k] += other_count * (-1) ** k * comb(other_count - 1, k)
        for k in range(other_count + 1 if any_count else 0):
            coefficients[:, resplit_count + k] += any_count * (-1) ** k * comb(other_count, k)
    return coefficients


class _Openings(NamedTuple):
    """Hands of two cards, each with its index in the `HandTable` and its row in a chart."""

    hand: np.ndarray
    row: np.ndarray
    allowed: np.ndarray
    pair: np.ndarray  # The card that may be split, or that was.
    weight: (
        np.ndarray
    )  # (openings, up cards): a probability, or after a split a signed sum of them.


class Analysis:
    """Evaluates and optimizes charts for `casino`, from tables that do not depend on the chart.

    Attributes:
        removal: 1 if a dealt card leaves the shoe, and 0 for an infinite shoe.
        shoes: the card counts (up cards, cards) after the dealer's up card is dealt.
        dealt_cards: every first two cards but a natural, in the order of `dealt`.
    """

    def __init__(self, casino: CasinoSpec) -> None:
        self.casino = casino
        self.rules = casino.rules
        self.removal = float(casino.finite)
        self.hands = get_hand_table()
        self.shoes = casino.shoe - self.removal * np.eye(len(CARDS))
        self.stand_values = [self._compute_stand_values(up_card) for up_card in CARDS]
        self.dealt_cards = [[a, b] for a in CARDS for b in range(a, 11) if not is_natural(a, b)]
        self.natural_probabilities = np.array(
            [self._compute_natural_probability(cards) for cards in self.dealt_cards]
        )
        self.dealt = self._list_dealt_openings()
        self.split = self._list_split_openings()

    def _compute_stand_values(self, up_card: int) -> np.ndarray:
        """Return the value of standing on each hand against `up_card`."""
        shoes = (self.shoes[up_card - 1] - self.removal * self.hands.distinct_removed).clip(0)
        shoes = np.resize(shoes, (-(-len(shoes) // SHOES_PER_GROUP), SHOES_PER_GROUP, len(CARDS)))
        draws = get_dealer_draws(self.rules, up_card)
        probabilities = np.zeros((len(shoes), len(DEALER_OUTCOMES), SHOES_PER_GROUP))
        scratch = np.empty((len(draws.parent), SHOES_PER_GROUP))
        compute_dealer_outcomes(
            draws, shoes.transpose(0, 2, 1).copy(), self.removal, scratch, probabilities
        )
        payoffs = np.array(
            [[compute_payoff(total, x) for x in DEALER_OUTCOMES] for total in range(16, 22)]
        )
        payoffs[:, NATURAL] *= not self.rules.peek
        by_total = np.einsum("ges,te->gst", probabilities, payoffs).reshape(-1, len(payoffs))
        return np.asarray(by_total[self.hands.removed_indices, (self.hands.totals - 16).clip(0)])

    def _compute_draw_probability(self, cards: list[int], removed: list[int]) -> np.ndarray:
        """Return, by up card, the probability of drawing `cards` in order after `removed`."""
        probability, removed = np.ones(len(CARDS)), list(removed)
        for card in cards:
            count = (self.shoes[:, card - 1] - self.removal * removed.count(card)).clip(0)
            probability *= count / (self.shoes[0].sum() - self.removal * len(removed))
            removed.append(card)
        return probability

    def _compute_natural_probability(self, removed: list[int]) -> np.ndarray:
        """Return, by up card, the probability of a dealer's natural after the cards `removed`."""
        probability = np.zeros(len(CARDS))
        for up_card, hole in (ACE, TEN), (TEN, ACE):
            probability[up_card - 1] = self._compute_draw_probability([hole], removed)[up_card - 1]
        return probability

    def _make_opening(
        self, first: int, second: int, hand_count: int, extra: int = 0
    ) -> tuple[int, int, int, int]:
        """Return the fields of `_Openings`, but the weight, for the cards `first` and `second`."""
        allowed = self.rules.get_allowed_plays(first, second, hand_count)
        row = get_row(make_hand(first, second), first * (allowed >> SPLIT & 1))
        hand = self.hands.find_hand([first, second], (first * (hand_count > 1), extra))
        return hand, row, allowed, first

    def _list_dealt_openings(self) -> _Openings:
        weights = [self._compute_draw_probability(x, []) * len(set(x)) for x in self.dealt_cards]
        openings = [self._make_opening(first, second, 1) for first, second in self.dealt_cards]
        return _Openings._make([*np.transpose(openings), np.array(weights)])

    def _list_split_openings(self) -> _Openings:
        openings, weights = [], []
        for card in CARDS:
            coefficients = _compute_split_coefficients(self.rules, card)
            for extra in EXTRA_PAIR_CARDS:
                for second in CARDS:
                    openings.append(self._make_opening(card, second, MAX_HANDS, extra))
                    cards = [card] * extra + [second]
                    probability = self._compute_draw_probability(cards, [card, card])
                    weights.append(coefficients[int(second == card), extra] * probability)
        return _Openings._make([*np.transpose(openings), np.array(weights)])

    def _make_kernel_hands(self, up_card: int) -> PlayerHands:
        peeks = self.rules.peek and up_card in (ACE, TEN)
        peeked_card = ACE + TEN - up_card - 1 if peeks else -1
        shoe = self.shoes[up_card - 1]
        return PlayerHands(self.hands.children, self.hands.removed, shoe, self.removal, peeked_card)

    def _evaluate_plays(self, codes: np.ndarray, up_card: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each play's value for all hands (hands, 3), and for the dealt ones (dealt, 5).

        Later plays follow `codes` (rows,), the chart's column for `up_card`.
        """
        values = np.empty((len(self.hands.rows), 3))
        dealt, split = self.dealt, self.split
        values[:, STAND] = self.stand_values[up_card - 1]
        hits = PLAY_BY_CODE[codes, LATER_PLAYS].astype(np.uint8)[self.hands.rows]
        compute_hand_values(self._make_kernel_hands(up_card), hits, values)
        after_split = values[split.hand, PLAY_BY_CODE[codes[split.row], split.allowed]]
        split_values = np.bincount(split.pair, split.weight[:, up_card - 1] * after_split)
        natural = self.natural_probabilities[:, up_card - 1]
        dealt_values = np.column_stack(
            [values[dealt.hand], split_values[dealt.pair], np.zeros(len(natural))]
        )
        dealt_values -= natural[:, None] * self.rules.peek
        payoff_if_natural = self.rules.get_surrender_payoff(NATURAL)
        dealt_values[:, SURRENDER] = -0.5 * (1 - natural) + payoff_if_natural * natural
        return values, dealt_values

    def evaluate_chart(self, chart: Chart) -> float:
        """Return the expected win of a round under `chart`."""
        codes, dealt = resolve_codes(self.rules, chart.codes), self.dealt
        natural = [ACE, TEN]
        natural_value = self.casino.natural_pays * (1 - self._compute_natural_probability(natural))
        by_up_card = 2 * self._compute_draw_probability(natural, []) * natural_value
        for column, up_card in enumerate(CARDS):
            plays = PLAY_BY_CODE[codes[dealt.row, column], dealt.allowed]
            values = self._evaluate_plays(codes[:, column], up_card)[1]
            by_up_card[column] += dealt.weight[:, column] @ values[range(len(values)), plays]
        return float(by_up_card @ self.casino.shoe / self.casino.shoe.sum())

    def _sum_play_values(self, codes: np.ndarray, up_card: int) -> np.ndarray:
        """Return the column for `up_card` of the values that `find_best_codes` takes.

        Each hand's values are weighted by the probability of reaching it under `codes`.
        """
        values, dealt_values = self._evaluate_plays(codes, up_card)
        dealt, split, rows = self.dealt, self.split, self.hands.rows
        dealt_weights = dealt.weight[:, up_card - 1]
        plays = PLAY_BY_CODE[codes[dealt.row], dealt.allowed]
        split_weights = dealt_weights * np.where(plays == SPLIT, 1, _EXPLORATION_WEIGHT)
        by_pair = np.bincount(dealt.pair, split_weights * (dealt.allowed >> SPLIT & 1))
        sums, occupancy = np.zeros((len(ROWS), 32, len(PLAYS))), np.zeros(len(values))
        hits_later = PLAY_BY_CODE[codes, LATER_PLAYS] == HIT
        hit_weights = np.where(hits_later, 1, _EXPLORATION_WEIGHT)[rows]
        for opening, weights, play_values in (
            (dealt, dealt_weights, dealt_values),
            (split, split.weight[:, up_card - 1] * by_pair[split.pair], values[split.hand]),
        ):
            situations = opening.row, opening.allowed
            np.add.at(sums[..., : play_values.shape[1]], situations, weights[:, None] * play_values)
            hits = PLAY_BY_CODE[codes[opening.row], opening.allowed] == HIT
            occupancy[opening.hand] = weights
            may_hit = opening.allowed >> HIT & 1
            hit_weights[opening.hand] = np.where(hits, 1, _EXPLORATION_WEIGHT * may_hit)
        propagate_hand_probabilities(self._make_kernel_hands(up_card), hit_weights, occupancy)
        occupancy[self.hands.has_two_cards] = 0
        for play in STAND, HIT:
            sums[:, LATER_PLAYS, play] += np.bincount(rows, occupancy * values[:, play], len(ROWS))
        return sums

    @cached_property
    def best_chart(self) -> Chart:
        """The chart in which no cell can be improved, by policy iteration."""
        charts = [Chart(np.zeros((len(ROWS), len(CARDS))))]
        while charts[-1] not in charts[:-1] and len(charts) < _MAX_ITERATIONS:
            columns = [self._sum_play_values(charts[-1].codes[:, x - 1], x) for x in CARDS]
            charts.append(Chart(find_best_codes(np.stack(columns, axis=1))))
        cycle = charts[charts.index(charts[-1]) : -1]
        return cycle[0] if len(cycle) == 1 else max(cycle or charts, key=self.evaluate_chart)

    def evaluate_hand(self, cards: list[int], up_card: int, chart: Chart) -> dict[str, float]:
        """Return the value of each play of `cards` against `up_card`. See `Casino.hand_values`."""
        if len(cards) < 2 or sum(cards) > MAX_TOTAL or sorted(cards) == [ACE, TEN]:
            raise ValueError(f"{cards} has no play: it is a natural, a bust, or too few cards")
        if not self._compute_draw_probability(cards, [])[up_card - 1]:
            raise ValueError(f"the shoe does not hold {cards} and the dealer's {up_card}")
        codes = resolve_codes(self.rules, chart.codes)[:, up_card - 1]
        values, dealt_values = self._evaluate_plays(codes, up_card)
        natural = self._compute_natural_probability(cards)[up_card - 1] * self.rules.peek
        if len(cards) == 2:
            index = self.dealt_cards.index(sorted(cards))
            if self.rules.surrender == "early":  # This choice comes before the dealer's peek.
                natural = 0.0
            play_values = dealt_values[index] + natural
            allowed = self.dealt.allowed[index]
            play_values[SURRENDER] -= natural * (1 + self.rules.get_surrender_payoff(NATURAL))
        else:
            play_values = values[self.hands.find_hand(cards)]
            allowed = LATER_PLAYS
        plays = (play for play in PLAYS if allowed >> play & 1)
        return {_PLAY_NAMES[play]: float(play_values[play] / (1 - natural)) for play in plays}


get_analysis = lru_cache(maxsize=8)(Analysis)


def compute_exact_value(casino: CasinoSpec, policy: object) -> float:
    """Return the expected win of a round under the chart `policy`, or basic strategy if None."""
    if casino.cut_card is not None:
        raise ValueError(
            "a shoe dealt to a cut card has no exact value; "
            "for fresh shoes, use casino.replace(cut_card=None)"
        )
    if isinstance(policy, Counting):
        raise ValueError("a Counting has no exact value; pass its .chart")
    analysis = get_analysis(casino)
    return analysis.evaluate_chart(analysis.best_chart if policy is None else as_chart(policy))
