"""Counts casino blackjack rounds by outcome, dealing one card to each lane per step, branch-free.

A round is a state machine. A lane is at a *node*, and a table gives the *move* for its node and
card. The low half of a move is the next node. The high half adds finished hands to the round's
*record*. On the hole card it initializes the record instead, and its top byte is the node at which
the dealer will continue. A round ends at one of the first ENDING_COUNT nodes, which identifies the
dealer's outcome and also begins the next round. The record and that ending give the round's *bin*.

A shoe is stored as cumulative counts: the aces, the aces and twos, and so on. A round has at least
four steps, so rounds are counted and shoes are shuffled only once per four steps.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.jit import inline, subroutine
from ..program import LANES, Program, Width
from ..random.streams import Generator, next_bits, open_stream
from ..simd.lanes import Lanes, any_lane, convert, full_like, lane_indices, minimum, view, where
from ..simd.memory import flat_view, gather, gather_fields, load, stack_array, store

ENDING_COUNT, UNFINISHED = 16, 15
IDLE, TO_DEALER, FIRST_DEALER = 16, 17, 18
"""The nodes after the endings. A lane that waits for a shuffle is IDLE."""

_MIN_ROUND_STEPS = 4
_RANKS = 9  # The ranks that have a cumulative count. All other cards are tens.


class CountSystem(NamedTuple):
    """How a running count, in integer tags, converts to the count that a player acts on."""

    initial_count: int  # The running count after a shuffle.
    scale: int  # The integer tags divided by the player's tags.
    balanced: bool  # Whether the count is divided by the number of unseen decks.
    min_count: int  # With `max_count`, the counts that have their own row of the output.
    max_count: int


class ShoeJob(NamedTuple):
    """A job for `ShoeProgram`, and part of a `CounterfactualJob`."""

    key: np.ndarray
    run: int
    shoe_count: int
    block_count: int
    full_shoe: np.ndarray  # (10,) int16 cumulative counts. The last is the shoe's size.
    reserve: int  # A round starts only if more than this many cards remain.
    moves: np.ndarray  # By edge, ``10 * node + card``. Counting needs four items for each.
    first_hole_node: int  # The nodes from this one on wait for the hole card.
    bins: np.ndarray  # By ``record * ENDING_COUNT + ending``.
    count_system: CountSystem


class RoundState(NamedTuple):
    """The state of each lane's round."""

    node: Lanes
    record: Lanes
    dealer_node: Lanes


class _CountState(NamedTuple):
    running: Lanes  # The running count of the cards that the player has seen.
    hole_tag: Lanes
    hole_cards: Lanes  # 1 while the hole card is face down.
    round_start: Lanes  # The running count when the round began.


@inline
def apply_move(state: RoundState, is_hole: Lanes, node: Lanes, increment: Lanes) -> RoundState:
    """Return `state` after the move whose halves are `node` and `increment`."""
    dealer_node = where(is_hole, increment >> 8, state.dealer_node)
    record = where(is_hole, increment & 255, state.record + increment)
    return RoundState(where(node == TO_DEALER, dealer_node, node), record, dealer_node)


@inline
def reaches_index(system: CountSystem, running: Lanes, unseen: Lanes, index: Lanes) -> Lanes:
    """Return whether the count is at least `index`, which is in integer tags, without dividing."""
    return running * 52 >= index * where(system.balanced, unseen, 52)


@inline
def compute_count(system: CountSystem, running: Lanes, unseen: Lanes) -> Lanes:
    """Return the clipped count for the `running` count and the number of `unseen` cards.

    Both are floats, and so is the result. Single precision gives the correct floor.
    """
    count = running * 52 / (where(system.balanced, unseen, 52) * system.scale)
    return minimum(where(count > system.min_count, count, system.min_count), system.max_count)


@inline
def _multiply_high(first: Lanes, second: Lanes) -> Lanes:
    """Return the high 16 bits of the product of the uint16 `first` and `second`."""
    return convert(convert(first, np.uint32) * convert(second, np.uint32) >> 16, np.uint16)


@inline
def _sample_position(generator: Generator, cards_left: Lanes) -> tuple[Generator, Lanes]:
    """Return the generator and a uniform position, ``cards_left * (32 random bits) >> 32``.

    The product is computed in 16-bit halves, so that a vector holds as many lanes as possible.
    """
    generator, words = next_bits(generator)
    bits, size = view(words, np.uint32), view(cards_left, np.uint16)
    high, low = convert(bits >> 16, np.uint16), convert(bits, np.uint16)
    middle = high * size
    carries = middle + _multiply_high(low, size) < middle
    return generator, view(_multiply_high(high, size) + convert(carries, np.uint16), np.int16)


@dataclass(frozen=True)
class ShoeProgram(Program):
    """Counts rounds into uint32 (LANES / 2, counts, bins): one table for each pair of lanes."""

    width: Width
    peek: bool
    finite: bool
    counts_cards: bool
    may_run_out: bool  # Whether a round can exhaust the shoe.

    @property
    def part_count(self) -> int:  # type: ignore[override]
        return LANES // self.width.lanes

    @inline
    def take_card(self, shoe: np.ndarray, position: Lanes, removes: Lanes) -> Lanes:
        """Return the card (0-9) at `position` of the sorted `shoe`. Remove it where `removes`."""
        lanes, card = self.width.lanes, full_like(_RANKS, position)
        for rank in range(_RANKS):
            count = load(shoe, rank * lanes, lanes)
            is_within = position < count
            card -= convert(is_within, np.int16)
            if self.finite:
                store(shoe, rank * lanes, count - convert(is_within & removes, np.int16))
        return card

    @inline
    def reset_shoe(self, job: ShoeJob, shoe: np.ndarray, mask: Lanes) -> None:
        """Return all cards to `shoe` in the lanes of `mask`."""
        lanes = self.width.lanes
        for rank in range(_RANKS):
            count = load(shoe, rank * lanes, lanes)
            store(shoe, rank * lanes, where(mask, job.full_shoe[rank], count))

    @inline
    def copy_shoe(self, source: np.ndarray, target: np.ndarray, mask: Lanes) -> None:
        """Copy the shoe `source` to `target` in the lanes of `mask`."""
        lanes = self.width.lanes
        for rank in range(_RANKS):
            old, new = load(target, rank * lanes, lanes), load(source, rank * lanes, lanes)
            store(target, rank * lanes, where(mask, new, old))

    @inline
    def refill_shoe(
        self, job: ShoeJob, shoe: np.ndarray, round_start_shoe: np.ndarray, mask: Lanes
    ) -> None:
        """Refill `shoe` in the lanes of `mask` with the discards: all but `round_start_shoe`."""
        lanes = self.width.lanes
        for rank in range(_RANKS):
            discards = job.full_shoe[rank] - load(round_start_shoe, rank * lanes, lanes)
            store(shoe, rank * lanes, where(mask, discards, load(shoe, rank * lanes, lanes)))

    @inline
    def look_up_move(
        self, job: ShoeJob, edges: np.ndarray, count: _CountState, is_hole: Lanes, cards_left: Lanes
    ) -> tuple[Lanes, _CountState]:
        """Return the move along each of the `edges`, and `count` after that edge's card."""
        if not self.counts_cards:
            return view(gather(job.moves, edges, 0, self.width.lanes), np.uint32), count
        above, below, index, tags = gather_fields(job.moves, edges, 0, self.width, np.int32)
        tag = convert(tags, np.int16)
        running = count.running + where(is_hole, 0, tag)
        face_down = is_hole & self.peek
        hole_tag = where(face_down, tag, count.hole_tag)
        hole_cards = where(face_down, 1, count.hole_cards)
        unseen = convert(cards_left + hole_cards, np.int32)
        is_above = reaches_index(job.count_system, convert(running, np.int32), unseen, index)
        move = where(is_above, above, below)
        return view(move, np.uint32), _CountState(running, hole_tag, hole_cards, count.round_start)

    @inline
    def count_shoes(self, job: ShoeJob, part: int) -> Lanes:
        """Return the number of shoes for each lane of `part`.

        The remainder is spread over as many pairs of lanes as possible.
        """
        lanes = lane_indices(self.width.lanes) + part * self.width.lanes
        priority = (lanes >> 1) + (lanes & 1) * (job.block_count * LANES // 2)
        quotient, remainder = divmod(job.shoe_count, job.block_count * LANES)
        return convert(priority < remainder, np.uint16) + quotient

    @subroutine
    def run(self, job: ShoeJob, part: int, out: np.ndarray) -> int:
        lanes = self.width.lanes
        shoe_size = job.full_shoe[_RANKS]
        initial_count = job.count_system.initial_count
        streams = lane_indices(self.width.group_generators) + part * self.width.group_generators
        generator = open_stream(job.key, job.run, streams)
        shoes_left = self.count_shoes(job, part)
        shoe = stack_array(np.int16, _RANKS, lanes)
        round_start_shoe = stack_array(np.int16, _RANKS, lanes)
        edges, row_offsets = stack_array(np.uint32, 1, lanes), stack_array(np.uint32, 1, lanes)
        histogram = flat_view(out, np.uint32)
        bin_count = 2 * out.shape[2]
        tables = convert(lane_indices(lanes) >> 1, np.uint32) * (out.shape[1] * bin_count)

        zero = full_like(0, view(shoes_left, np.int16))
        cards_left = round_start_cards = reserve = zero
        state = RoundState(full_like(IDLE, shoes_left), shoes_left, shoes_left)
        count = _CountState(zero, zero, zero, zero)
        self.reset_shoe(job, shoe, zero == 0)
        while any_lane((state.node != IDLE) | (shoes_left != 0)):
            shuffles = (state.node == IDLE) & (shoes_left != 0)
            shoes_left -= convert(shuffles, np.uint16)
            state = RoundState(where(shuffles, 0, state.node), state.record, state.dealer_node)
            cards_left = where(shuffles, shoe_size, cards_left)
            round_start_cards = where(shuffles, shoe_size, round_start_cards)
            reserve = where(shuffles, job.reserve, reserve)
            if self.finite:
                self.reset_shoe(job, shoe, shuffles)
            if self.may_run_out:
                self.copy_shoe(shoe, round_start_shoe, shuffles)
            rows = tables
            if self.counts_cards:
                round_start = where(shuffles, initial_count, count.round_start)
                count = _CountState(
                    where(shuffles, initial_count, count.running),
                    count.hole_tag,
                    count.hole_cards,
                    round_start,
                )
                running = convert(round_start, np.float32)
                unseen = convert(round_start_cards, np.float32)
                bet_count = convert(compute_count(job.count_system, running, unseen), np.int32)
                row = bet_count - job.count_system.min_count
                rows = tables + view(row, np.uint32) * bin_count

            ending = full_like(UNFINISHED, shoes_left)
            for _ in range(_MIN_ROUND_STEPS):
                is_hole = state.node >= job.first_hole_node
                deals = ~is_hole | self.peek  # With no peek, the hole-card step takes no card.
                is_empty = deals & (cards_left == 0)
                if self.may_run_out and any_lane(is_empty):
                    self.refill_shoe(job, shoe, round_start_shoe, is_empty)
                    cards_left = where(is_empty, shoe_size - round_start_cards, cards_left)
                    reserve = where(is_empty, shoe_size, reserve)
                    rebased = where(
                        is_empty, count.running - count.round_start + initial_count, count.running
                    )
                    count = _CountState(
                        rebased, count.hole_tag, count.hole_cards, count.round_start
                    )
                generator, position = _sample_position(generator, cards_left)
                card = self.take_card(shoe, position, deals)
                if self.finite:
                    cards_left -= convert(deals, np.int16)
                edge = convert(state.node, np.uint32) * 10 + convert(
                    view(card, np.uint16), np.uint32
                )
                store(edges, 0, edge << 2 * self.counts_cards)
                move, count = self.look_up_move(job, edges, count, is_hole, cards_left)
                state = apply_move(
                    state, is_hole, convert(move, np.uint16), convert(move >> 16, np.uint16)
                )

                done = state.node < ENDING_COUNT
                ending = minimum(state.node, ending)
                state = RoundState(
                    where(done & (cards_left <= reserve), IDLE, state.node),
                    state.record,
                    state.dealer_node,
                )
                round_start_cards = where(done, cards_left, round_start_cards)
                if self.may_run_out:
                    self.copy_shoe(shoe, round_start_shoe, done)
                if self.counts_cards:
                    revealed = count.running + where(done, count.hole_tag, 0)
                    hole_cards = where(done, 0, count.hole_cards)
                    round_start = where(done, revealed, count.round_start)
                    count = _CountState(revealed, count.hole_tag, hole_cards, round_start)

            # The next round has not reached its hole card, so the record is still the last round's.
            store(
                edges,
                0,
                convert(state.record, np.uint32) * ENDING_COUNT + convert(ending, np.uint32),
            )
            store(row_offsets, 0, rows)
            for lane in range(lanes):
                histogram[row_offsets[lane] + job.bins[edges[lane]]] += 1
        return 0
