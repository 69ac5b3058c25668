"""Samples episodes of an MDP from its `AliasTable`, in SIMD lanes that step without branching."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.jit import inline, subroutine
from ..random.streams import Generator, next_bits, open_stream, splitmix
from ..simd.lanes import Lanes, any_lane, full_like, lane_indices, sum_lanes, view, where
from ..simd.memory import flat_view, gather_fields, load, store
from ..step_buffer import (
    DONE,
    FLAG_BITS,
    MAX_STEPS,
    MAX_STEPS_EXCEEDED,
    TRUNCATED,
    UNRECORDED,
    StepBuffer,
    StepLimits,
    StepSource,
    decode_pair,
)
from .alias_table import AliasTable

# The rows of `lane_state`, which is one array so that it needs one register. Two lanes share a
# generator: each holds half of its two words, and uses half of each draw.
_RNG_FIRST, _RNG_SECOND = 0, 1
RANDOM_BITS, SLOT = 2, 3  # The draw for the next step, and 8 times the slot that it selects.
TIME, TRUNCATION_COUNT = 4, 5
EPISODES_LEFT = 6  # After the current one. Negative once the lane has finished.

_ALIAS_SIDE = 1 << FLAG_BITS
_PAIR_MASK = np.uint32(TRUNCATED - _ALIAS_SIDE)


class TabularConfig(NamedTuple):
    """The configuration of a `TabularSource`."""

    key: np.ndarray
    run: int
    table: AliasTable
    limits: StepLimits


@inline
def _is_active(episodes_left: Lanes) -> Lanes:
    """Return the mask of lanes that have not finished, from `episodes_left` in uint32."""
    return view(episodes_left, np.int32) >= 0


@inline
def select_slot(links: Lanes, bits: Lanes) -> Lanes:
    """Return 8 times the slot that the random `bits` select in the row of each of the `links`."""
    return ((links >> 5) + (bits >> (links & 31))) << 3


@inline
def start_lanes(
    source: TabularSource,
    key: np.ndarray,
    run: int,
    restart_link: np.uint32,
    first_lane: int,
    episodes_per_lane: np.ndarray,
    lane_state: np.ndarray,
) -> None:
    """Reset the lanes' counters, open their streams, and select their slots of the restart row."""
    width = source.width
    for lane in range(width.lanes):
        lane_state[TIME * width.lanes + lane] = 0
        lane_state[TRUNCATION_COUNT * width.lanes + lane] = 0
        lane_state[EPISODES_LEFT * width.lanes + lane] = episodes_per_lane[lane] - 1
    for group in range(0, width.lanes, width.group_lanes):
        streams = lane_indices(width.group_generators) + (first_lane + group) // 2
        links = full_like(restart_link, source.load_row(lane_state, TIME, group))
        source.sample_slots(lane_state, group, open_stream(key, run, streams), links)


@dataclass(frozen=True)
class TabularSource(StepSource):
    """Steps one SIMD group of lanes at a time. `group` is the index of the group's first lane.

    Until `resolve_pairs`, a step's code holds its table entry instead of its state-action pair.
    """

    state_rows = 7

    @property
    def lanes_per_write(self) -> int:  # type: ignore[override]
        return self.width.group_lanes

    @inline
    def load_row(self, lane_state: np.ndarray, row: int, group: int) -> Lanes:
        """Return the values of `group` in `row` of `lane_state`."""
        return load(lane_state, row * self.width.lanes + group, self.width.group_lanes)

    @inline
    def store_row(self, lane_state: np.ndarray, row: int, group: int, values: Lanes) -> None:
        """Write the `values` of `group` to `row` of `lane_state`."""
        store(lane_state, row * self.width.lanes + group, values)

    @inline
    def load_generator(self, lane_state: np.ndarray, group: int) -> Generator:
        """Return the generators of `group`."""
        first_word = self.load_row(lane_state, _RNG_FIRST, group)
        second_word = self.load_row(lane_state, _RNG_SECOND, group)
        return view(first_word, np.uint64), view(second_word, np.uint64)

    @inline
    def sample_slots(
        self, lane_state: np.ndarray, group: int, generator: Generator, links: Lanes
    ) -> None:
        """Draw the bits for the next step of `group`, and select slots in the rows of `links`."""
        (first_word, second_word), random_words = next_bits(generator)
        bits = view(random_words, np.uint32)
        self.store_row(lane_state, _RNG_FIRST, group, view(first_word, np.uint32))
        self.store_row(lane_state, _RNG_SECOND, group, view(second_word, np.uint32))
        self.store_row(lane_state, RANDOM_BITS, group, bits)
        self.store_row(lane_state, SLOT, group, select_slot(links, bits))

    @inline
    def break_ties(self, lane_state: np.ndarray, group: int, low: Lanes, high: Lanes) -> Lanes:
        """Return the mask of lanes that tie on a threshold's `high` half and are below its `low`.

        A lane draws only 32 bits. The other 32 come from mixing the generator's two words.
        """
        first_word, second_word = self.load_generator(lane_state, group)
        tied = self.load_row(lane_state, RANDOM_BITS, group) == high
        return tied & (view(splitmix(first_word, second_word), np.uint32) < low)

    @inline
    def start(
        self,
        config: TabularConfig,
        first_lane: int,
        episodes_per_lane: np.ndarray,
        lane_state: np.ndarray,
    ) -> None:
        restart = config.table.links[-1]
        start_lanes(
            self, config.key, config.run, restart, first_lane, episodes_per_lane, lane_state
        )

    @inline
    def finish(self, config: TabularConfig, lane_state: np.ndarray) -> int:
        lanes = self.width.lanes
        count = int(np.int64(sum_lanes(load(lane_state, TRUNCATION_COUNT * lanes, lanes))))
        return MAX_STEPS_EXCEEDED if count and config.limits.horizon > MAX_STEPS else count

    @inline
    def is_running(self, config: TabularConfig, lane_state: np.ndarray) -> bool:
        active = _is_active(load(lane_state, EPISODES_LEFT * self.width.lanes, self.width.lanes))
        return any_lane(active) and self.finish(config, lane_state) != MAX_STEPS_EXCEEDED

    @subroutine
    def advance(
        self,
        config: TabularConfig,
        lane_state: np.ndarray,
        buffer: StepBuffer,
        start: int,
        stop: int,
    ) -> None:
        width = self.width
        horizon, recorded_steps = config.limits
        restart = config.table.links[-1]
        # Each view has eight items per slot, so the same offsets index all three.
        slots = flat_view(config.table.slots, np.uint32)
        ratios = flat_view(config.table.ratios, np.uint16)
        rewards = flat_view(config.table.slots[2:], np.uint32)
        for buffer_index in range(start * width.lanes, stop * width.lanes, width.group_lanes):
            # Groups are interleaved and have their next slots selected, so their loads overlap.
            group = buffer_index & (width.lanes - 1)
            offset = SLOT * width.lanes + group
            low, high, primary_link, alias_link = gather_fields(
                slots, lane_state, offset, width, np.uint32
            )
            bits = self.load_row(lane_state, RANDOM_BITS, group)
            time = self.load_row(lane_state, TIME, group) + 1
            episodes_left = self.load_row(lane_state, EPISODES_LEFT, group)
            code = self.load_row(lane_state, SLOT, group)

            # Ties and truncations are rare. They share one branch, which only patches the inputs of
            # the code below, because keeping masks live across a branch is slow.
            if any_lane((bits == high) | (time == horizon)):
                below = self.break_ties(lane_state, group, low, high)
                bits, high = where(below, 0, bits), where(below, 1, high)
                truncated = (time == horizon) & (
                    where(bits < high, primary_link, alias_link) != restart
                )
                counts = self.load_row(lane_state, TRUNCATION_COUNT, group)
                counts = where(truncated & _is_active(episodes_left), counts + 1, counts)
                self.store_row(lane_state, TRUNCATION_COUNT, group, counts)
                primary_link = where(truncated, restart, primary_link)
                alias_link = where(truncated, restart, alias_link)
                code = where(truncated, code | TRUNCATED, code)

            is_primary = bits < high
            primary_reward, alias_reward = gather_fields(
                rewards, lane_state, offset, width, np.float64
            )
            links = where(is_primary, primary_link, alias_link)
            done = links == restart
            # Set UNRECORDED if either operand is negative.
            code |= (episodes_left | recorded_steps - time) >> 30 & UNRECORDED
            code = where(is_primary, code, code + _ALIAS_SIDE)
            code = where(done, code + DONE, code)
            reward = where(is_primary, primary_reward, alias_reward)
            self.writer.write(buffer, buffer_index, code, reward, done)
            self.store_row(lane_state, TIME, group, where(done, 0, time))
            self.store_row(
                lane_state, EPISODES_LEFT, group, where(done, episodes_left - 1, episodes_left)
            )
            if self.off_policy:
                primary_ratio, alias_ratio = gather_fields(
                    ratios, lane_state, offset, width, np.float64
                )
                store(buffer.ratios, buffer_index, where(is_primary, primary_ratio, alias_ratio))
            self.sample_slots(lane_state, group, self.load_generator(lane_state, group), links)
            self.writer.finish_group(buffer, buffer_index, done)
        episodes_left = load(lane_state, EPISODES_LEFT * width.lanes, width.lanes)
        # Clamp a finished lane's counter at -1, so that it cannot wrap around.
        self.store_row(
            lane_state, EPISODES_LEFT, 0, where(_is_active(episodes_left), episodes_left, -1)
        )

    @subroutine
    def resolve_pairs(
        self, config: TabularConfig, buffer: StepBuffer, start: int, stop: int
    ) -> None:
        indices = range(np.uint64(start * self.width.lanes), np.uint64(stop * self.width.lanes))
        if len(config.table.next_states):
            for index in indices:
                entry = np.uint32(decode_pair(buffer.codes[index]))
                buffer.next_states[index] = config.table.next_states[entry]
        for index in indices:
            code = buffer.codes[index]
            pair = config.table.pairs[np.uint32(decode_pair(code))]
            buffer.codes[index] = code & ~_PAIR_MASK | pair << FLAG_BITS
