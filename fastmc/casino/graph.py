"""A round of blackjack as a state machine, which the shoe's kernels advance a card at a time.

The graph holds all the rules and none of the strategy: from each node, each card and each play
lead to a *move*. `kernels.sources.shoe` defines how nodes are numbered and moves are packed.
"""

from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from ..kernels.sources import shoe
from .chart import PLAY_BY_CODE, ROWS, get_row
from .indices import PlayTable
from .rules import (
    ACE,
    BUST,
    CARDS,
    DEALER_OUTCOMES,
    DOUBLE,
    HIT,
    LATER_PLAYS,
    MAX_TOTAL,
    NATURAL,
    PLAYS,
    SPLIT,
    STAND,
    SURRENDER,
    TEN,
    Hand,
    Rules,
    add_card,
    compute_payoff,
    is_natural,
    make_hand,
)

INSURANCE_CELL, NO_DECISION_CELL = 10 * len(ROWS), 10 * len(ROWS) + 1
"""The cells after those of a chart. To take insurance is to HIT, and to decline it is to STAND."""

# A finished hand is four bits of the round's record: 1 + its index in _TOTALS, plus _DOUBLED.
_TOTALS, _DOUBLED = (22, 16, 17, 18, 19, 20, 21), 7
_SURRENDERED, _HAS_NATURAL = 0x0F, 0xF0  # Records that no hands produce.
_INSURED = len(DEALER_OUTCOMES)  # Added to the dealer's outcome.
_UP_CARDS = np.array([*CARDS, ACE])  # The last is an ace against which the player is insured.
# The exits of the player's graph: with a live hand, with none, or with one that only the dealer's
# natural can change. They are negative, so they index the end of an array of nodes.
_LIVE, _DEAD, _PENDING = -3, -2, -1

HALF_BETS = np.arange(-17, 17)
NATURAL_BINS = len(HALF_BETS), len(HALF_BETS) + 1
BIN_COUNT = len(HALF_BETS) + 4
"""A round's bin is its index in HALF_BETS, or that of a paid natural, uninsured or insured."""


def get_bin_payoffs(natural_pays: float) -> np.ndarray:
    """Return the win per unit bet of a round in each bin, but the last two, which count none."""
    return np.array([*HALF_BETS / 2, natural_pays, natural_pays - 0.5])


class _SplitState(NamedTuple):
    """The state of a round's splits. For the last hand, only `has_live_hand` matters."""

    card: int = 0
    hand_count: int = 1
    waiting_count: int = 0  # The hands after this one.
    has_live_hand: bool = False  # Whether an earlier hand has not bust.


class _Decision(NamedTuple):
    """A state in which the player makes one of the plays in the mask `allowed`."""

    hand: Hand
    splits: _SplitState
    allowed: int
    is_doubled: bool = False


class _Draw(NamedTuple):
    """A state in which the player waits for a card: a hand's second, or one more for `hand`."""

    kind: Literal["second", "hit", "double"]
    splits: _SplitState
    hand: Hand = Hand()


_NATURAL_DECISION = _Decision(Hand(), _SplitState(), 1 << STAND)


def _apply_card(rules: Rules, draw: _Draw, card: int) -> _Decision:
    """Return the decision that follows `card` in the state `draw`."""
    kind, splits, hand = draw
    if kind != "second":
        hand = add_card(hand, card)
        is_finished = kind == "double" or hand.total > MAX_TOTAL
        return _Decision(hand, splits, 1 << STAND if is_finished else LATER_PLAYS, kind == "double")
    if splits.hand_count == 1 and is_natural(splits.card, card):
        return _NATURAL_DECISION
    allowed = rules.get_allowed_plays(splits.card, card, splits.hand_count)
    hand = make_hand(splits.card, card)
    if not (splits.waiting_count or allowed >> SPLIT & 1):
        splits = _SplitState(has_live_hand=splits.has_live_hand)
    return _Decision(hand, splits, allowed)


def _apply_play(rules: Rules, decision: _Decision, play: int) -> tuple[_Draw | int, int]:
    """Return the draw or the exit that follows `play`, and the bits that it adds to the record."""
    card, hand_count, waiting_count, is_live = splits = decision.splits
    if decision == _NATURAL_DECISION:
        return _PENDING, _HAS_NATURAL
    if play == SURRENDER:
        return _PENDING if rules.surrender == "late" else _DEAD, _SURRENDERED
    if play == SPLIT:
        return _Draw("second", _SplitState(card, hand_count + 1, waiting_count + 1, is_live)), 0
    if play != STAND:
        splits = splits if waiting_count else _SplitState(has_live_hand=is_live)
        return _Draw("double" if play == DOUBLE else "hit", splits, decision.hand), 0
    bits = 1 + _TOTALS.index(max(decision.hand.total, 16)) + _DOUBLED * decision.is_doubled
    is_live |= decision.hand.total <= MAX_TOTAL
    if not waiting_count:
        return _LIVE if is_live else _DEAD, bits
    next_hand = _Draw("second", _SplitState(card, hand_count, waiting_count - 1, is_live))
    return next_hand, bits << 4 * (hand_count - waiting_count)


class _Indexer[Key: Hashable](dict[Key, int]):
    """Gives each new key the next index. `discovered` lists them, and may grow while iterated."""

    def __init__(self) -> None:
        self.discovered: list[Key] = []

    def __missing__(self, key: Key) -> int:
        self[key] = len(self.discovered)
        self.discovered.append(key)
        return self[key]


def _build_player_graph(rules: Rules) -> tuple[list[_Decision], np.ndarray, np.ndarray]:
    """Return the decisions, and the tables of `_apply_card` and `_apply_play` as indices.

    They are (draws, cards) and (decisions, plays, 2). The first ten draws wait for the second card
    of the deal, so the first decisions open a round.
    """
    draws, decisions = _Indexer[_Draw](), _Indexer[_Decision]()
    for card in CARDS:
        draws[_Draw("second", _SplitState(card))]
    after_card = []
    after_play: list[list[tuple[int, int]]] = []

    def iterate_results(decision: _Decision) -> Iterator[tuple[int, int]]:
        for play in PLAYS:
            if play == STAND or decision.allowed >> play & 1:
                successor, bits = _apply_play(rules, decision, play)
                result = successor if isinstance(successor, int) else draws[successor], bits
            yield result  # A play that is not allowed is never made, so any result will do.

    for draw in draws.discovered:
        after_card.append([decisions[_apply_card(rules, draw, card)] for card in CARDS])
        after_play += [list(iterate_results(x)) for x in decisions.discovered[len(after_play) :]]
    return decisions.discovered, np.array(after_card), np.array(after_play)


def _build_dealer_graph(rules: Rules) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the dealer's moves, and by up card the node for each hole card and for each exit."""
    states = _Indexer[tuple[Hand, int, bool, bool]]()

    def get_node(hand: Hand, card_count: int, is_insured: bool, only_checks: bool = False) -> int:
        """If `only_checks`, the dealer draws one card to check for a natural, and stops."""
        outcome = rules.get_dealer_outcome(hand, has_two_cards=card_count == 2)
        if outcome is None and not (only_checks and card_count == 2):
            state = hand, 1 if card_count == 1 else 2, is_insured, only_checks
            return shoe.FIRST_DEALER + states[state]
        return (BUST if outcome is None else outcome) + _INSURED * is_insured

    holes, exits = [], []
    for up_index, up_card in enumerate(_UP_CARDS.tolist()):
        is_insured, up_hand = up_index == len(CARDS), make_hand(up_card)
        if rules.peek:
            holes.append([get_node(add_card(up_hand, card), 2, is_insured) for card in CARDS])
        else:
            holes.append([get_node(up_hand, 1, is_insured)] * len(CARDS))
        # With no live hand, all the dealer's outcomes but a natural pay the same.
        finished = BUST + _INSURED * is_insured
        may_have_natural = not rules.peek and up_card in (ACE, TEN)
        check = get_node(up_hand, 1, is_insured, True) if may_have_natural else finished
        exits.append([shoe.TO_DEALER, check if is_insured else finished, check])
    moves = [
        [get_node(add_card(hand, card), card_count + 1, is_insured, only_checks) for card in CARDS]
        for hand, card_count, is_insured, only_checks in states.discovered
    ]
    return np.array(moves), np.array(holes), np.array(exits)


def _build_bins(rules: Rules) -> np.ndarray:
    """Return the bin of each record and ending, flattened. Wins are in half bets."""
    bins = np.full((1 << 16, shoe.ENDING_COUNT), BIN_COUNT - 1, np.uint8)
    for outcome in DEALER_OUTCOMES:
        undoubled = [2 * compute_payoff(total, outcome) for total in _TOTALS]
        one_hand = np.array([0, *undoubled, *(2 * x for x in undoubled), 0], np.int8)
        two_hands = np.add.outer(one_hand, one_hand).ravel()
        wins = np.add.outer(two_hands, two_hands).ravel()
        wins[_SURRENDERED] = 2 * rules.get_surrender_payoff(outcome)
        bins[:, outcome] = wins - HALF_BETS[0]
        bins[:, outcome + _INSURED] = wins - HALF_BETS[0] + (2 if outcome == NATURAL else -1)
        if outcome != NATURAL:
            bins[_HAS_NATURAL, [outcome, outcome + _INSURED]] = NATURAL_BINS
    return bins.ravel()


class RoundGraph(NamedTuple):
    """The graph of a round.

    An *edge* is a node and a card, with the index ``10 * node + card - 1``. A *situation* is a
    chart cell with a mask of allowed plays.
    """

    moves: np.ndarray  # (edges, plays)
    situations: np.ndarray  # (edges,): the situation's index in `cells` and `allowed`.
    cells: np.ndarray  # ``10 * row + up card - 1``, INSURANCE_CELL or NO_DECISION_CELL.
    allowed: np.ndarray
    first_hole_node: int
    bins: np.ndarray

    def _map_to_situations(self, by_cell: np.ndarray, insurance: int = 0) -> np.ndarray:
        """Index `by_cell`, an array of a `PlayTable`, by situation. `insurance` is for its cell."""
        cells = np.column_stack([by_cell.reshape(2, -1), [[insurance, 0]] * 2])
        return np.asarray(cells[self.allowed >> SURRENDER & 1, self.cells])

    def make_moves(self, codes: np.ndarray, insures: bool = False) -> np.ndarray:
        """Return the move along each edge, for the `codes` of a `PlayTable`."""
        plays = PLAY_BY_CODE[self._map_to_situations(codes), self.allowed]
        plays = np.where(self.cells == INSURANCE_CELL, HIT if insures else STAND, plays)
        offsets = np.arange(0, self.moves.size, len(PLAYS))
        return self.moves.take(offsets + plays.take(self.situations))

    def make_counting_moves(
        self, plays: PlayTable, insurance: int | None, tags: np.ndarray, scale: int
    ) -> np.ndarray:
        """Return four int32 for each edge: its moves from and below its index, the index, the tag.

        `tags` are integers, `scale` times the player's. `insurance` is the index for insurance.
        """
        indices = scale * self._map_to_situations(plays.indices, insurance or 0)
        table = np.empty((len(self.moves), 4), np.int32)
        table[:, 0] = self.make_moves(plays.above, insurance is not None)
        table[:, 1] = self.make_moves(plays.below)
        table[:, 2] = indices.take(self.situations)
        table.reshape(-1, len(CARDS), 4)[:, :, 3] = tags
        return table.ravel()


@lru_cache(maxsize=8)
def get_round_graph(rules: Rules) -> RoundGraph:
    """Return the dealer's graph under `rules`, joined to a copy of the player's per up card."""
    decisions, after_card, after_play = _build_player_graph(rules)
    dealer_moves, holes, exits = _build_dealer_graph(rules)
    up_count = len(_UP_CARDS)
    opening_count = after_card[: len(CARDS)].max() + 1
    first_up_node = shoe.FIRST_DEALER + len(dealer_moves)  # These wait for the player's first card.
    first_draw_node = first_up_node + len(CARDS)
    first_hole_node = first_draw_node + up_count * len(after_card)
    all_draw_nodes = np.arange(first_draw_node, first_hole_node).reshape(up_count, -1)
    all_hole_nodes = first_hole_node + np.arange(up_count * opening_count).reshape(up_count, -1)

    moves = np.zeros((all_hole_nodes.max() + 1, len(CARDS), len(PLAYS)), np.uint32)
    moves[: shoe.ENDING_COUNT] = first_up_node + np.arange(len(CARDS))[:, None]
    moves[shoe.IDLE] = shoe.IDLE
    moves[shoe.FIRST_DEALER : first_up_node] = dealer_moves[:, :, None]
    moves[first_up_node:first_draw_node] = all_draw_nodes[: len(CARDS), : len(CARDS), None]
    # Each edge's situation has the key 32 * cell + allowed plays.
    keys = np.full(moves.shape[:2], 32 * NO_DECISION_CELL + (1 << STAND))
    allowed = np.array([decision.allowed for decision in decisions])
    rows = np.array(
        [
            get_row(decision.hand, decision.splits.card * (decision.allowed >> SPLIT & 1))
            if decision.allowed != 1 << STAND
            else -1
            for decision in decisions
        ]
    )
    for up_index, up_card in enumerate(_UP_CARDS):
        draw_nodes, hole_nodes = all_draw_nodes[up_index], all_hole_nodes[up_index]
        nodes = np.concatenate([draw_nodes, exits[up_index]])
        results = (nodes[after_play[..., 0]] | after_play[..., 1] << 16).astype(np.uint32)
        decision_keys = 32 * np.where(rows < 0, NO_DECISION_CELL, 10 * rows + up_card - 1) + allowed
        moves[draw_nodes], keys[draw_nodes] = results[after_card], decision_keys[after_card]

        # The first decision waits for the hole card. Insurance is offered before that.
        deal_nodes, openings = draw_nodes[: len(CARDS)], after_card[: len(CARDS)]
        moves[deal_nodes], keys[deal_nodes] = hole_nodes[openings, None], keys[shoe.IDLE, 0]
        if up_index == 0:
            moves[deal_nodes, :, HIT] = all_hole_nodes[-1, openings]
            keys[deal_nodes] = 32 * INSURANCE_CELL + LATER_PLAYS
        first, hole = results[:opening_count, None], holes[up_index, :, None]
        # A natural that the dealer peeks at leaves no play but surrender.
        lost = np.where(np.arange(len(PLAYS)) == SURRENDER, first, first[..., :1]) >> 16 << 16
        is_peeked = (hole < shoe.ENDING_COUNT) & (hole % _INSURED == NATURAL)
        moves[hole_nodes] = np.where(is_peeked, lost | hole, first | hole << 24)
        keys[hole_nodes] = decision_keys[:opening_count, None]

    distinct_keys = np.flatnonzero(np.bincount(keys.ravel()))
    index_by_key = np.zeros(distinct_keys[-1] + 1, np.int16)
    index_by_key[distinct_keys] = range(len(distinct_keys))
    return RoundGraph(
        moves=moves.reshape(-1, len(PLAYS)),
        situations=index_by_key[keys.ravel()],
        cells=distinct_keys // 32,
        allowed=distinct_keys % 32,
        first_hole_node=first_hole_node,
        bins=_build_bins(rules),
    )
