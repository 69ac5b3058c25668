"""Blackjack against a dealer, from an infinite deck (Sutton and Barto, Example 5.1).

A state is (player's sum, dealer's card, usable ace), with the dealer's ace as 1. The player draws
to 12 without a decision. Action 0 sticks and action 1 hits.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from typing import Any, Literal, NamedTuple, cast, get_args

import numpy as np

from ...core import checks
from ...core.mdp import MDP
from ...core.mdp_builder import enumerate_transitions, reorder_states
from ...kernels.sources import blackjack_rules as rules

STICK, HIT = 0, 1
NATURAL = "natural"
Naturals = Literal["ordinary", "book", "casino"]
_CHART_SHAPE = (10, 10, 2)  # The first 200 states, by sum, dealer's card and usable ace.

_RANK_COUNTS = Counter(rules.get_card_value(rank) for rank in range(1, rules.RANKS + 1))
_CARD_PROBABILITIES = {value: count / rules.RANKS for value, count in _RANK_COUNTS.items()}

type _Hand = tuple[int, int]  # (hard total, ace bonus), as in `blackjack_rules`.
type _State = tuple[Any, ...]  # (sum, dealer's card, usable ace), or (NATURAL, dealer's card).
type _Outcome = tuple[float, _State | None, float, bool]


class HouseRules(NamedTuple):
    """The options of `Blackjack`."""

    naturals: str
    natural_pays: float
    dealer_hits_soft_17: bool


class Blackjack(MDP):
    """Blackjack as an MDP, in which the dealer's whole turn is one transition.

    A state is (player's sum, dealer's card, usable ace). Action 0 sticks and action 1 hits.

    Parameters
    ----------
    naturals : {"ordinary", "book", "casino"}
        With "ordinary", a two-card 21 is any other 21. With "book", the player's wins at once
        unless the dealer has one too. With "casino", the dealer's also beats a drawn 21. Those
        two add the states ``("natural", dealer's card)``, which only stick.
    natural_pays : float
        The reward for a winning natural.
    dealer_hits_soft_17 : bool
        Whether the dealer draws to a 17 that counts an ace as 11.

    Examples
    --------
    >>> mc.Blackjack("casino", natural_pays=1.5)
    <Blackjack(naturals='casino', natural_pays=1.5): 210 states, 2 actions>
    """

    lowest_sum = rules.FIRST_DECISION

    def __init__(
        self,
        naturals: Naturals = "ordinary",
        natural_pays: float = 1.0,
        dealer_hits_soft_17: bool = False,
    ) -> None:
        self.naturals = checks.check_choice("naturals", naturals, get_args(Naturals))
        self.natural_pays = checks.check_number("natural_pays", natural_pays)
        self.dealer_hits_soft_17 = checks.check_boolean("dealer_hits_soft_17", dealer_hits_soft_17)
        if not 0 <= self.natural_pays <= checks.MAX_REWARD:
            raise ValueError(f"natural_pays must be finite and non-negative, got {natural_pays}")
        if naturals == "ordinary" and natural_pays != 1:
            raise ValueError("natural_pays needs naturals='book' or naturals='casino'")
        self.house = HouseRules(self.naturals, self.natural_pays, self.dealer_hits_soft_17)
        options = zip(HouseRules._fields, self.house, ("ordinary", 1.0, False), strict=True)
        arguments = [f"{name}={value!r}" for name, value, default in options if value != default]
        self._copy_from(_build_mdp(self.house), f"Blackjack({', '.join(arguments)})")

    def __reduce__(self) -> tuple[type[Blackjack], tuple[object, ...]]:
        return Blackjack, tuple(self.house)

    def _describe_states(self) -> str:
        return (
            f"a state is (sum from {self.lowest_sum} to 21, dealer's card from 1 to 10, usable ace)"
        )

    def stick_on(self, total: int) -> np.ndarray:
        """Make the policy that sticks on a sum of `total` or more.

        Parameters
        ----------
        total : int
            The lowest sum to stick on. With 22 the policy sticks only where it must.

        Returns
        -------
        ndarray, (states, 2)
            The probabilities of sticking and hitting.

        Examples
        --------
        >>> game = mc.Blackjack()
        >>> game.stick_on(20)[game.index((19, 5, False))]
        array([0., 1.])
        """
        total = checks.check_integer(
            "the total to stick on", total, self.lowest_sum, rules.BEST_TOTAL + 1
        )
        sums = self.cached(
            "sums",
            lambda: np.array([rules.BEST_TOTAL if s[0] == NATURAL else s[0] for s in self.states]),
        )
        hits = (sums < total) & self.allowed[:, HIT]
        return np.column_stack([~hits, hits]).astype(np.float64)


class GymBlackjack(Blackjack):
    """Gymnasium's blackjack, whose player also decides below 12 and may hit a natural.

    The textbook's 200 states come first, then the naturals, then the sums below 12. Gymnasium
    shows a natural as (21, dealer's card, True), so a policy is queried with that label.
    """

    lowest_sum = 4

    def __init__(self, sab: bool, natural: bool) -> None:
        self.sab = bool(sab)
        self.natural = bool(natural and not sab)
        self.naturals = "book" if sab else "ordinary"
        self.natural_pays = 1.5 if self.natural else 1.0
        self.dealer_hits_soft_17 = False
        self.house = HouseRules(self.naturals, self.natural_pays, False)
        mdp = _build_gym_mdp(self.house)
        naturals = [index for index, state in enumerate(mdp.states) if state[0] == NATURAL]
        self.state_aliases = {
            index: mdp.index((rules.BEST_TOTAL, mdp.states[index][1], True)) for index in naturals
        }
        self.default_actions = dict.fromkeys(range(naturals[-1] + 1, len(mdp.states)), HIT)
        suffix = "" if sab else f"(sab=False, natural={self.natural})"
        self._copy_from(mdp, f"Blackjack-v1{suffix}")

    def __reduce__(self) -> tuple[type[Blackjack], tuple[object, ...]]:
        return GymBlackjack, (self.sab, self.natural)


def as_chart(by_state: np.ndarray) -> np.ndarray:
    """Reshape the first 200 entries of `by_state` to (sum from 12, dealer's card, usable ace)."""
    if by_state.shape not in [(200,), (210,), (290,)]:
        raise ValueError(f"blackjack has 200, 210 or 290 states, but the shape is {by_state.shape}")
    return by_state[: math.prod(_CHART_SHAPE)].reshape(_CHART_SHAPE)


def decompose_total(total: int, usable: bool) -> _Hand:
    """Return the hard total and the ace bonus of a hand of sum `total`, with a `usable` ace."""
    return total - rules.ACE_BONUS * usable, rules.ACE_BONUS * usable


def compute_total(hard: int, bonus: int) -> tuple[int, bool]:
    """Return the sum of the hand (`hard`, `bonus`), and whether it counts an ace as 11."""
    total = rules.compute_best_total(hard, bonus)
    return total, total != hard


def _enumerate_draws(hard: int, bonus: int) -> Iterator[tuple[float, _Hand]]:
    """Yield the probability and the new hand for each card that (`hard`, `bonus`) may draw."""
    for value, probability in _CARD_PROBABILITIES.items():
        yield probability, rules.add_card(hard, bonus, value)


@cache
def _compute_final_hands(
    hand: _Hand, card_count: int, hits_soft_17: bool | None
) -> dict[tuple[int, bool, bool], float]:
    """Return the probability of each (sum, usable ace, natural) at which `hand` stops drawing.

    `card_count` is capped at 3. The dealer draws, or if `hits_soft_17` is None the player, to 12.
    """
    total, usable = compute_total(*hand)
    if hits_soft_17 is None:
        stops = total >= rules.FIRST_DECISION
    else:
        stops = rules.dealer_sticks(total, usable, hits_soft_17)
    if stops:
        return {(total, usable, bool(rules.is_natural(*hand, card_count == 2))): 1.0}
    probabilities: dict[tuple[int, bool, bool], float] = defaultdict(float)
    for draw_probability, next_hand in _enumerate_draws(*hand):
        final_hands = _compute_final_hands(next_hand, min(card_count + 1, 3), hits_soft_17)
        for final_hand, probability in final_hands.items():
            probabilities[final_hand] += draw_probability * probability
    return probabilities


@cache
def _list_stick_outcomes(house: HouseRules, player_score: int, upcard: int) -> list[_Outcome]:
    """Return the outcomes of sticking with `player_score` against the dealer's `upcard`."""
    natural_counts = rules.dealer_natural_counts(player_score, house.naturals == "casino")
    payout = house.natural_pays if player_score == rules.NATURAL_SCORE else 1.0
    final_hands = _compute_final_hands(rules.add_card(0, 0, upcard), 1, house.dealer_hits_soft_17)
    probabilities: dict[float, float] = defaultdict(float)
    for (total, _, is_natural), probability in final_hands.items():
        score = rules.compute_score(total, is_natural and natural_counts)
        reward = payout if player_score > score else -1.0 if player_score < score else 0.0
        probabilities[reward] += probability
    return [(probability, None, reward, True) for reward, probability in probabilities.items()]


@cache
def _list_hit_totals(total: int, usable: bool) -> list[tuple[float, int, bool]]:
    """Return each (probability, sum, usable ace) after a hit on (`total`, `usable`)."""
    draws = _enumerate_draws(*decompose_total(total, usable))
    return [(probability, *compute_total(*hand)) for probability, hand in draws]


def _list_outcomes(house: HouseRules, state: _State, action: int) -> list[_Outcome]:
    if state[0] == NATURAL:
        return _list_stick_outcomes(house, rules.NATURAL_SCORE, state[1])
    total, upcard, usable = state
    if action == STICK:
        return _list_stick_outcomes(house, total, upcard)
    return [
        (probability, None, -1.0, True)
        if next_total > rules.BEST_TOTAL
        else (probability, (next_total, upcard, next_usable), 0.0, False)
        for probability, next_total, next_usable in _list_hit_totals(total, usable)
    ]


@lru_cache(256)
def _build_mdp(house: HouseRules) -> MDP:
    start: dict[_State, float] = defaultdict(float)
    for (total, usable, is_natural), probability in _compute_final_hands((0, 0), 0, None).items():
        for upcard, upcard_probability in _CARD_PROBABILITIES.items():
            is_natural_state = is_natural and house.naturals != "ordinary"
            state = (NATURAL, upcard) if is_natural_state else (total, upcard, usable)
            start[state] += probability * upcard_probability
    return MDP.from_step(
        partial(_list_outcomes, house),
        start=start,
        actions=lambda state: [STICK] if state[0] == NATURAL else [STICK, HIT],
    )


def _list_gym_outcomes(house: HouseRules, state: _State, action: int) -> list[_Outcome]:
    """Return the outcomes under Gymnasium's rules, in which a natural may act as a soft 21."""
    if state[0] != NATURAL or (action == STICK and house.naturals == "book"):
        return _list_outcomes(house, state, action)
    outcomes = _list_outcomes(house, (rules.BEST_TOTAL, state[1], True), action)
    payout = house.natural_pays if action == STICK else 1.0
    return [
        (probability, next_state, payout if reward > 0 else reward, terminated)
        for probability, next_state, reward, terminated in outcomes
    ]


@cache
def _build_gym_mdp(house: HouseRules) -> MDP:
    start: dict[_State, float] = defaultdict(float)
    for first_probability, first_hand in _enumerate_draws(0, 0):
        for second_probability, hand in _enumerate_draws(*first_hand):
            total, usable = compute_total(*hand)
            is_natural = rules.is_natural(*hand, True)
            for upcard, upcard_probability in _CARD_PROBABILITIES.items():
                state = (NATURAL, upcard) if is_natural else (total, upcard, usable)
                start[state] += first_probability * second_probability * upcard_probability
    parts = enumerate_transitions(partial(_list_gym_outcomes, house), start, 2, 1000)
    states = cast("list[_State]", parts.states)
    is_below_12 = [state[0] != NATURAL and state[0] < rules.FIRST_DECISION for state in states]
    return MDP(reorder_states(parts, np.argsort(is_below_12, kind="stable")), start, None, "")
