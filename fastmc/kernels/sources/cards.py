"""Counts the outcomes of blackjack episodes, dealt card by card in 512 bit-sliced lanes.

A lane samples episodes one after another: the player's turn, then the dealer's. A *pass* offers
every lane a few cards, which it takes until its turn is over, and then advances the lanes whose
turn has ended. A card is four random bits: 1 to 13 are the ranks and the other three values are
rejected, so each rank has probability exactly 1/13.

A block starts exactly its number of episodes and finishes every one that it starts, so long
episodes are not under-counted.

`ThresholdGame` needs only comparisons: it starts from a given hand, sticks at one total, and has no
naturals or soft 17. `TableGame` handles every case.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.jit import inline, subroutine
from ..program import Program, Width
from ..random.streams import BLOCK_WORDS, Generator, next_bits, open_stream
from ..simd.lanes import Lanes, count_bits, full_like, lane_indices, minimum, sum_lanes, where
from ..simd.memory import load, stack_array, store
from ..simd.planes import evaluate_table, from_bits, to_bits, to_coefficients
from . import blackjack_rules as rules

BLOCK_EPISODES = 1 << 22
HAND_COUNT = rules.BEST_TOTAL + 1
ROLE_COUNT = 11
"""Role 0 is the dealer. Roles 1 to 10 are the player, facing that upcard."""

_ALL_BITS = np.uint64(2**64 - 1)
_BLOCK_LANES = 64 * BLOCK_WORDS
_FUNCTION_COUNT = 16  # The number of Boolean functions of two bits.
_SCRATCH_ROWS = HAND_COUNT + _FUNCTION_COUNT
_CARDS_PER_PASS = 3  # More would be wasted on lanes that have stopped. Fewer need more passes.

type _GameState = tuple[Lanes, ...]


class CardJob(NamedTuple):
    """A job for `ThresholdGame` or `TableGame`."""

    key: np.ndarray
    episode_count: int
    hard: int  # With `bonus` and `natural`, the player's first hand. 0 to deal it.
    bonus: int
    natural: bool
    upcard: int  # 0 to deal it.
    naturals_count: bool  # Whether a natural outranks a drawn 21.
    casino: bool  # Whether a dealer's natural also beats a player's drawn 21.
    threshold: int  # The total at which the player sticks, for `ThresholdGame`.
    stick_table: np.ndarray  # From `pack_stick_table`, for `TableGame`.


class _Outcomes(NamedTuple):
    """The masks of the lanes whose episode had each outcome in one pass."""

    done: Lanes
    wins: Lanes
    draws: Lanes
    natural_wins: Lanes


type _PassResult = tuple[Generator, _GameState, _Outcomes]


@inline
def _broadcast_flag(flag: bool, like: Lanes) -> Lanes:
    """Return a mask shaped as `like`, with every bit equal to `flag`."""
    return full_like(_ALL_BITS if flag else np.uint64(0), like)


@inline
def _draw_card(generator: Generator, requested: Lanes) -> tuple[Generator, Lanes]:
    """Return the generator and a card's value, which is 0 if rejected or not `requested`."""
    generator, ones = next_bits(generator)
    generator, twos = next_bits(generator)
    generator, fours = next_bits(generator)
    generator, eights = next_bits(generator)
    rank = from_bits((ones, twos, fours, eights))
    return generator, where(requested & (rank <= rules.RANKS), rules.get_card_value(rank), 0)


@dataclass(frozen=True)
class _Game(Program):
    """Counts episodes, wins, draws and natural wins, in the columns of `out` (BLOCK_WORDS, 4)."""

    width: Width

    @property
    def part_count(self) -> int:  # type: ignore[override]
        return BLOCK_WORDS // self.width.plane_words

    def make_initial_state(self, job: CardJob, all_lanes: Lanes) -> _GameState:
        """Return the state of `all_lanes`, a full mask, before their first pass."""
        raise NotImplementedError

    def run_pass(
        self, job: CardJob, generator: Generator, state: _GameState, scratch: np.ndarray
    ) -> _PassResult:
        """Deal one pass. Return the advanced `generator` and `state`, and the outcomes."""
        raise NotImplementedError

    @inline
    def make_prefix_mask(self, lane_count: int, word_indices: Lanes) -> Lanes:
        """Return the words at `word_indices` of the mask of a block's first `lane_count` lanes."""
        bit_count = minimum(
            full_like(lane_count, word_indices) - minimum(word_indices * 64, lane_count), 64
        )
        # Shift twice, because a shift by 64 is undefined.
        return full_like(_ALL_BITS, word_indices) >> (64 - bit_count >> 1) >> (65 - bit_count >> 1)

    @subroutine
    def run(self, job: CardJob, part: int, out: np.ndarray) -> int:
        width, block = self.width, part // self.part_count
        streams = lane_indices(width.plane_words) + part * width.plane_words
        generator = open_stream(job.key, 0, streams)
        zero = full_like(0, streams)
        scratch = stack_array(np.uint64, _SCRATCH_ROWS, width.plane_words)
        episode_count = minimum(BLOCK_EPISODES, job.episode_count - block * BLOCK_EPISODES)
        completed = wins = draws = natural_wins = active = zero
        state = self.make_initial_state(job, ~zero)
        remaining = episode_count
        while remaining > 0:
            if width.sum_over_block(count_bits(active)) == 0:
                state = self.make_initial_state(job, ~zero)
                active = self.make_prefix_mask(remaining, streams & BLOCK_WORDS - 1)
            # A pass completes at most _BLOCK_LANES episodes. Lanes restart during the passes that
            # cannot exceed `episode_count`. After those, each becomes inactive when it finishes.
            safe_passes = remaining // _BLOCK_LANES - 1
            deactivates = _broadcast_flag(safe_passes < 1, zero)
            for _ in range(1 if safe_passes < 1 else safe_passes):
                generator, state, outcomes = self.run_pass(job, generator, state, scratch)
                completed += count_bits(outcomes.done & active)
                wins += count_bits(outcomes.wins & active)
                draws += count_bits(outcomes.draws & active)
                natural_wins += count_bits(outcomes.natural_wins & active)
                active &= ~(outcomes.done & deactivates)
            remaining = episode_count - np.int64(width.sum_over_block(completed))
        out[0, 0], out[0, 1] = sum_lanes(completed), sum_lanes(wins)
        out[0, 2], out[0, 3] = sum_lanes(draws), sum_lanes(natural_wins)
        return 0


@inline
def _make_initial_hands(job: CardJob, all_lanes: Lanes) -> _GameState:
    """Return the hand's `hard` and `bonus`, the player's score, and the dealer-turn mask."""
    hard, bonus = where(all_lanes, job.hard, 0), where(all_lanes, job.bonus, 0)
    return hard, bonus, where(all_lanes, 0, 0), ~all_lanes


@dataclass(frozen=True)
class ThresholdGame(_Game):
    """The player starts from a given hand, and sticks at `CardJob.threshold`."""

    @inline
    def make_initial_state(self, job: CardJob, all_lanes: Lanes) -> _GameState:
        return _make_initial_hands(job, all_lanes)

    @inline
    def run_pass(
        self, job: CardJob, generator: Generator, state: _GameState, scratch: np.ndarray
    ) -> _PassResult:
        hard, bonus, player_score, is_dealer = state
        zero = full_like(0, is_dealer)
        limit = where(is_dealer, rules.DEALER_LIMIT, job.threshold)
        total = rules.compute_best_total(hard, bonus)
        for _ in range(_CARDS_PER_PASS):
            generator, value = _draw_card(generator, total < limit)
            hard, bonus = rules.add_card(hard, bonus, value)
            total = rules.compute_best_total(hard, bonus)
        stops = total >= limit
        score = rules.compute_score(total, zero)
        done = stops & (is_dealer | (total > rules.BEST_TOTAL))
        dealer_done = stops & is_dealer
        wins, draws = dealer_done & (player_score > score), dealer_done & (player_score == score)
        dealer_hard, dealer_bonus = rules.add_card(0, 0, job.upcard)
        state = (
            where(done, job.hard, where(stops, dealer_hard, hard)),
            where(done, job.bonus, where(stops, dealer_bonus, bonus)),
            where(is_dealer, player_score, total),
            (is_dealer | stops) & ~done,
        )
        return generator, state, _Outcomes(done, wins, draws, zero)


def pack_stick_table(sticks: np.ndarray, width: Width) -> np.ndarray:
    """Convert `sticks`, bool (HAND_COUNT, ROLE_COUNT) by hard total, to `CardJob.stick_table`.

    Hard totals up to 11 stand for the soft hand. The policy is a polynomial over GF(2) in the bits
    of the hand. Each coefficient is f + fours * g + eights * h in the bits of the role, where f, g
    and h are functions of its two low bits. The result (HAND_COUNT, 3) holds the offsets at which
    `TableGame.select_policy_rows` stores those functions.
    """
    coefficients = np.pad(to_coefficients(to_coefficients(sticks).T).T, [(0, 0), (0, 1)])
    rows = coefficients.reshape(HAND_COUNT, 3, 4) @ [1, 2, 4, 8] + HAND_COUNT
    return (rows * width.plane_words).astype(np.uint32)


@inline
def _should_stop_drawing(policy: np.ndarray, hard: Lanes, bonus: Lanes, natural: Lanes) -> Lanes:
    """Return the mask of hands that stick under `policy` (coefficients), bust or are naturals."""
    has_decision = (hard > rules.HIGHEST_SOFT) | (bonus != 0)
    sticks = evaluate_table(policy, hard, HAND_COUNT) & has_decision
    return sticks | (hard > rules.BEST_TOTAL) | natural


@dataclass(frozen=True)
class TableGame(_Game):
    """Any deterministic policy, start and rules."""

    @inline
    def make_initial_state(self, job: CardJob, all_lanes: Lanes) -> _GameState:
        """Return the initial hands, the upcard, and the masks of naturals and one-card hands."""
        hard, bonus, player_score, is_dealer = _make_initial_hands(job, all_lanes)
        upcard = where(all_lanes, job.upcard, 0)
        natural = _broadcast_flag(job.natural, all_lanes)
        return hard, bonus, player_score, is_dealer, upcard, natural, ~all_lanes

    @inline
    def select_policy_rows(self, job: CardJob, role: Lanes, scratch: np.ndarray) -> None:
        """Write to `scratch` the policy of each lane's `role`, as polynomial coefficients."""
        words = self.width.plane_words
        ones, twos, fours, eights, _ = to_bits(role)
        # All hands share the functions of the role's two low bits, which follow the coefficients.
        terms = full_like(_ALL_BITS, ones), ones, twos, ones & twos
        for function in range(_FUNCTION_COUNT):
            mask = full_like(0, ones)
            for bit in range(4):
                mask ^= where(function >> bit & 1 != 0, terms[bit], 0)
            store(scratch, (HAND_COUNT + function) * words, mask)
        for hand in range(HAND_COUNT):
            offsets = job.stick_table[hand]
            mask = (fours & load(scratch, offsets[1], words)) ^ (
                eights & load(scratch, offsets[2], words)
            )
            store(scratch, hand * words, mask ^ load(scratch, offsets[0], words))

    @inline
    def run_pass(
        self, job: CardJob, generator: Generator, state: _GameState, scratch: np.ndarray
    ) -> _PassResult:
        hard, bonus, player_score, is_dealer, upcard, natural, one_card = state
        generator, value = _draw_card(generator, upcard == 0)
        upcard = upcard + value
        has_upcard = upcard != 0
        self.select_policy_rows(job, where(is_dealer, 0, upcard), scratch)
        casino = _broadcast_flag(job.casino, is_dealer)
        natural_counts = (
            is_dealer & rules.dealer_natural_counts(player_score, casino)
        ) | ~is_dealer
        natural_counts &= _broadcast_flag(job.naturals_count, is_dealer)
        stops = _should_stop_drawing(scratch, hard, bonus, natural)
        for _ in range(_CARDS_PER_PASS + 1):
            generator, value = _draw_card(generator, has_upcard & ~stops)
            drew, was_empty = value != 0, hard == 0
            hard, bonus = rules.add_card(hard, bonus, value)
            natural |= natural_counts & rules.is_natural(hard, bonus, drew & one_card)
            one_card = (drew & was_empty) | (one_card & ~drew)
            stops = _should_stop_drawing(scratch, hard, bonus, natural)
        score = rules.compute_score(rules.compute_best_total(hard, bonus), natural)
        done = stops & (is_dealer | (score == rules.BUST_SCORE))
        dealer_done, dealer_begins = stops & is_dealer, stops & ~done
        wins, draws = dealer_done & (player_score > score), dealer_done & (player_score == score)
        outcomes = _Outcomes(done, wins, draws, wins & (player_score == rules.NATURAL_SCORE))
        zero = where(done, 0, 0)
        dealer_hard, dealer_bonus = rules.add_card(zero, zero, upcard)
        state = (
            where(done, job.hard, where(stops, dealer_hard, hard)),
            where(done, job.bonus, where(stops, dealer_bonus, bonus)),
            where(is_dealer, player_score, score),
            (is_dealer | stops) & ~done,
            where(done, job.upcard, upcard),
            (natural & ~stops) | (done & _broadcast_flag(job.natural, done)),
            (one_card & ~stops) | dealer_begins,
        )
        return generator, state, outcomes
