"""Compares casino blackjack decisions, or whole strategies, on the same cards.

The kernels are scalar, and use the state machine of `shoe`. The shoe is shuffled lazily, only as
far as some *branch* (one sequence of decisions) has read it, so all branches see the same cards.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.jit import Index, inline, subroutine
from ..program import Program
from ..random.streams import next_bits, open_stream
from ..simd.lanes import Lanes
from ..simd.memory import stack_array
from .shoe import ENDING_COUNT, RoundState, ShoeJob, apply_move, compute_count, reaches_index

PLAY_COUNT = 5
VISITS, SUMS, SQUARES, FIELDS = 0, 1, 1 + PLAY_COUNT, 16
"""An output row: each play's total payoff from SUMS, and squared differences from SQUARES."""

BATCH_COUNT = 32
MAX_CARDS = 5200
_SEQUENCE_CAPACITY = MAX_CARDS + 256


@inline
def get_square_field(low: Lanes, high: Lanes) -> Lanes:
    """Return the field of the squared payoff difference of the plays `low` < `high`."""
    return SQUARES + high * (high - 1) // 2 + low


class CounterfactualJob(NamedTuple):
    """The tables of one strategy."""

    shoe_job: ShoeJob
    moves: np.ndarray  # (edges, PLAY_COUNT): the move for each play.
    situations: np.ndarray  # (edges,): the decision that each edge leads to.
    allowed: np.ndarray  # (situations,): the bit mask of allowed plays.
    payoffs: np.ndarray  # (bins,)
    peek: bool
    finite: bool


class _Deck(NamedTuple):
    cards: np.ndarray  # Shuffled in place.
    sequence: np.ndarray  # The cards drawn so far, in order.
    generator: np.ndarray  # (2,) uint64
    counters: np.ndarray  # (3,) int64, indexed by the constants below.


# The length of `sequence`, and the position and running count at the start of the round.
_DRAWN, _ROUND_START, _ROUND_START_COUNT = range(3)


class _Branch(NamedTuple):
    """The state of a round after one sequence of decisions."""

    state: RoundState
    position: int  # In `_Deck.sequence`.
    running: int  # The running count.
    hole_tag: Index
    unseen: Index  # The number of cards that the player has not seen.


@inline
def _draw_card(job: CounterfactualJob, deck: _Deck) -> None:
    """Take one Fisher-Yates step. An exhausted `deck` continues with the earlier rounds' cards."""
    drawn = deck.counters[_DRAWN]
    size = np.int64(job.shoe_job.full_shoe[-1])
    start, stop = (drawn, size) if drawn < size else (drawn - size, deck.counters[_ROUND_START])
    if not job.finite:
        start, stop = 0, size
    generator, bits = next_bits((deck.generator[0], deck.generator[1]))
    deck.generator[0], deck.generator[1] = generator
    index = start + (np.int64(bits >> 32) * (stop - start) >> 32)
    deck.cards[start], deck.cards[index] = deck.cards[index], deck.cards[start]
    deck.sequence[drawn], deck.counters[_DRAWN] = deck.cards[start], drawn + 1


@inline
def _deal_card(job: CounterfactualJob, deck: _Deck, branch: _Branch) -> tuple[_Branch, int]:
    """Return `branch` with one more card counted, and the edge that the card selects."""
    state, position, running, hole_tag, unseen = branch
    is_hole = state.node >= job.shoe_job.first_hole_node
    if is_hole and not job.peek:
        return branch, 10 * state.node
    if position == deck.counters[_DRAWN]:
        _draw_card(job, deck)
    if position == job.shoe_job.full_shoe[-1]:
        running += job.shoe_job.count_system.initial_count - deck.counters[_ROUND_START_COUNT]
        unseen += deck.counters[_ROUND_START]
    edge = 10 * state.node + deck.sequence[position]
    tag = job.shoe_job.moves[4 * edge + 3]
    if is_hole:
        return _Branch(state, position + 1, running, np.int64(tag), unseen), edge
    return _Branch(state, position + 1, running + tag, hole_tag, unseen - 1), edge


@inline
def _advance_branch(job: CounterfactualJob, branch: _Branch, move: np.integer) -> _Branch:
    """Return `branch` after the packed `move`."""
    bits = np.int64(move)
    is_hole = branch.state.node >= job.shoe_job.first_hole_node
    state = apply_move(branch.state, is_hole, bits & 0xFFFF, bits >> 16 & 0xFFFF)
    return _Branch(state, branch.position, branch.running, branch.hole_tag, branch.unseen)


@inline
def _follow_strategy(job: CounterfactualJob, branch: _Branch, edge: int) -> _Branch:
    """Return `branch` after the strategy's move at `edge`, for the current count."""
    moves = job.shoe_job.moves
    is_above = reaches_index(
        job.shoe_job.count_system, branch.running, branch.unseen, moves[4 * edge + 2]
    )
    return _advance_branch(job, branch, moves[4 * edge + 1 - is_above])


@inline
def _finish_round(job: CounterfactualJob, deck: _Deck, branch: _Branch) -> _Branch:
    """Return `branch` after following the strategy to the end of the round."""
    while branch.state.node >= ENDING_COUNT:
        branch, edge = _deal_card(job, deck, branch)
        branch = _follow_strategy(job, branch, edge)
    return branch


@inline
def _get_payoff(job: CounterfactualJob, branch: _Branch) -> float:
    """Return the payoff of the finished `branch`."""
    return job.payoffs[job.shoe_job.bins[branch.state.record * ENDING_COUNT + branch.state.node]]


@inline
def _get_count_row(job: CounterfactualJob, branch: _Branch) -> np.int64:
    """Return the row index of the current count of `branch`."""
    system = job.shoe_job.count_system
    count = compute_count(system, np.float32(branch.running), np.float32(branch.unseen))
    return np.int64(np.floor(count)) - system.min_count


@inline
def _compare_plays(
    job: CounterfactualJob, deck: _Deck, branch: _Branch, edge: int, out: np.ndarray
) -> None:
    """Finish the round after each allowed play at `edge`, and add the payoffs to `out`."""
    situation = job.situations[edge]
    payoffs = stack_array(np.float64, 1, PLAY_COUNT)
    allowed, row = job.allowed[situation], out[situation, _get_count_row(job, branch)]
    row[VISITS] += 1
    for play in range(PLAY_COUNT):
        if allowed >> play & 1:
            alternative = _advance_branch(job, branch, job.moves[edge, play])
            payoffs[play] = _get_payoff(job, _finish_round(job, deck, alternative))
            row[SUMS + play] += payoffs[play]
            for other in range(play):
                if allowed >> other & 1:
                    row[get_square_field(other, play)] += (payoffs[play] - payoffs[other]) ** 2


@inline
def _begin_round(job: CounterfactualJob, deck: _Deck, position: int, running: int) -> _Branch:
    """Return the branch of a round that begins at `position` with the `running` count."""
    size = np.int64(job.shoe_job.full_shoe[-1])
    if deck.counters[_DRAWN] > size:  # Some branch reshuffled the earlier rounds' cards: undo that.
        for index in range(size):
            deck.cards[index] = deck.sequence[index]
        deck.counters[_DRAWN] = size
    deck.counters[_ROUND_START], deck.counters[_ROUND_START_COUNT] = position, running
    return _Branch(RoundState(0, 0, 0), position, running, 0, size - position)


@inline
def _has_next_round(job: CounterfactualJob, position: int) -> bool:
    """Return whether `position` is the start of the shoe or is before the cut card."""
    return bool(position == 0 or position < job.shoe_job.full_shoe[-1] - job.shoe_job.reserve)


@dataclass(frozen=True)
class _ShoeComparison[Job](Program):
    """Calls `run_shoe` for each of a block's shoes."""

    def get_shoe_job(self, job: Job) -> ShoeJob:
        """Return the `ShoeJob` that defines the shoes and streams of `job`."""
        raise NotImplementedError

    def run_shoe(self, job: Job, deck: _Deck, shoe_index: int, out: np.ndarray) -> None:
        """Deal the block's shoe `shoe_index` from `deck`, and add its results to `out`."""
        raise NotImplementedError

    @subroutine
    def run(self, job: Job, part: int, out: np.ndarray) -> int:
        shoe_job, card = self.get_shoe_job(job), 0
        deck = _Deck(
            stack_array(np.uint8, 1, MAX_CARDS),
            stack_array(np.uint8, 1, _SEQUENCE_CAPACITY),
            stack_array(np.uint64, 1, 2),
            stack_array(np.int64, 1, 3),
        )
        deck.generator[0], deck.generator[1] = open_stream(
            shoe_job.key, shoe_job.run, np.uint64(part)
        )
        for index in range(shoe_job.full_shoe[-1]):
            card += index == shoe_job.full_shoe[card]
            deck.cards[index] = card
        shoe_count = (shoe_job.shoe_count - part + shoe_job.block_count - 1) // shoe_job.block_count
        for shoe_index in range(shoe_count):
            deck.counters[_DRAWN] = 0
            self.run_shoe(job, deck, shoe_index, out)
        return 0


@dataclass(frozen=True)
class ActionComparison(_ShoeComparison[CounterfactualJob]):
    """Compares the plays at each decision, into `out` (situations, counts, FIELDS).

    The VISITS of the last situation count the rounds.
    """

    @inline
    def get_shoe_job(self, job: CounterfactualJob) -> ShoeJob:
        return job.shoe_job

    @inline
    def run_shoe(
        self, job: CounterfactualJob, deck: _Deck, shoe_index: int, out: np.ndarray
    ) -> None:
        position, running = 0, job.shoe_job.count_system.initial_count
        while _has_next_round(job, position):
            branch = _begin_round(job, deck, position, running)
            while branch.position == position or branch.state.node >= ENDING_COUNT:
                branch, edge = _deal_card(job, deck, branch)
                if job.allowed[job.situations[edge]] != 1:
                    _compare_plays(job, deck, branch, edge, out)
                branch = _follow_strategy(job, branch, edge)
            position = branch.position
            running = branch.running + branch.hole_tag
            out[-1, 0, VISITS] += 1


type _Strategies = tuple[tuple[CounterfactualJob, np.ndarray], ...]
"""Two strategies, each with its bet for every count."""


@dataclass(frozen=True)
class StrategyComparison(_ShoeComparison[_Strategies]):
    """Sums two strategies' winnings and rounds, into `out` (BATCH_COUNT, strategies, 2)."""

    @inline
    def get_shoe_job(self, job: _Strategies) -> ShoeJob:
        return job[0][0].shoe_job

    @inline
    def run_shoe(self, job: _Strategies, deck: _Deck, shoe_index: int, out: np.ndarray) -> None:
        for index in range(2):
            (strategy, bets), sums = job[index], out[shoe_index % BATCH_COUNT, index]
            position, running = 0, strategy.shoe_job.count_system.initial_count
            while _has_next_round(strategy, position):
                branch = _begin_round(strategy, deck, position, running)
                bet = bets[_get_count_row(strategy, branch)]
                branch, edge = _deal_card(strategy, deck, branch)
                branch = _finish_round(strategy, deck, _follow_strategy(strategy, branch, edge))
                sums[0] += bet * _get_payoff(strategy, branch)
                sums[1] += 1
                position = branch.position
                running = branch.running + branch.hole_tag
