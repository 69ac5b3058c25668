"""Samples two policies on one MDP with common random numbers, for the difference of their values.

The step buffer receives the first policy's reward minus the second's. An episode that terminates
waits for the other, so both are always at the same time step, and the buffer's return is the
difference of their returns.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.jit import inline, kernel, subroutine
from ..simd.lanes import Lanes, any_lane, minimum, view, where
from ..simd.memory import flat_view, gather_fields
from ..step_buffer import DONE, StepBuffer, StepLimits
from .alias_table import AliasTable, MDPArrays
from .tabular import (
    EPISODES_LEFT,
    RANDOM_BITS,
    SLOT,
    TIME,
    TRUNCATION_COUNT,
    TabularSource,
    select_slot,
    start_lanes,
)

_SECOND_SLOT = TabularSource.state_rows  # The row of `lane_state` with the second policy's SLOT.


class Coupling(NamedTuple):
    """The joint distribution of two policies' outcomes in each state."""

    offsets: np.ndarray  # (states + 1,): each state's first joint outcome.
    probabilities: np.ndarray  # (joint outcomes,)
    outcomes: np.ndarray  # (2, joint outcomes): the MDP's outcome under each policy.


@inline
def _find_outcome(
    model: MDPArrays, policy: np.ndarray, pair: int, outcome: int, stop: int
) -> tuple[int, int]:
    """Return the first (pair, outcome) at or after these that `policy` (pairs,) can sample.

    The returned pair is `stop` if there is none before it.
    """
    while pair < stop and (policy[pair] == 0.0 or outcome >= model.offsets[pair + 1]):
        pair += 1
    return pair, outcome if outcome > model.offsets[pair] else model.offsets[pair]


@kernel
def couple_policies(
    model: MDPArrays, common: np.ndarray, residuals: np.ndarray, out: Coupling
) -> None:
    """Fill `out` with a maximal coupling of two policies.

    Each is `common` (pairs,) plus one row of `residuals` (2, pairs). On the common mass both have
    the same outcome. The residual outcomes are matched in order.
    """
    count = 0
    for state in range(len(out.offsets) - 1):
        start, stop = state * model.action_count, (state + 1) * model.action_count
        for pair in range(start, stop):
            for outcome in range(model.offsets[pair], model.offsets[pair + (common[pair] > 0.0)]):
                out.probabilities[count] = common[pair] * model.probabilities[outcome]
                out.outcomes[0, count] = out.outcomes[1, count] = outcome
                count += 1
        pair_a, next_a = _find_outcome(model, residuals[0], start, 0, stop)
        pair_b, next_b = _find_outcome(model, residuals[1], start, 0, stop)
        outcome_a, outcome_b, mass_a, mass_b = next_a, next_b, 0.0, 0.0
        has_mass = pair_a < stop and pair_b < stop
        while has_mass:
            if mass_a == 0.0 and pair_a < stop:
                outcome_a = next_a
                mass_a = residuals[0, pair_a] * model.probabilities[next_a]
                pair_a, next_a = _find_outcome(model, residuals[0], pair_a, outcome_a + 1, stop)
            if mass_b == 0.0 and pair_b < stop:
                outcome_b = next_b
                mass_b = residuals[1, pair_b] * model.probabilities[next_b]
                pair_b, next_b = _find_outcome(model, residuals[1], pair_b, outcome_b + 1, stop)
            # Rounding can exhaust one policy's mass first. The other's rare outcomes must remain.
            probability = minimum(mass_a, mass_b) if mass_a and mass_b else mass_a + mass_b
            out.probabilities[count] = probability
            out.outcomes[0, count], out.outcomes[1, count] = outcome_a, outcome_b
            mass_a, mass_b = max(mass_a - probability, 0.0), max(mass_b - probability, 0.0)
            count += 1
            has_mass = mass_a + mass_b > 0.0 or pair_a < stop or pair_b < stop
        out.offsets[state + 1] = count


class PairedTabularConfig(NamedTuple):
    """The configuration of a `PairedTabularSource`.

    Both tables are built from one `Coupling`, so they have the same layout. Their last state is the
    one in which a terminated episode waits: it terminates with reward 0.
    """

    key: np.ndarray
    run: int
    first_table: AliasTable
    second_table: AliasTable
    limits: StepLimits


@dataclass(frozen=True)
class PairedTabularSource(TabularSource):
    """Steps both tables of a `PairedTabularConfig` with the same random bits."""

    state_rows = TabularSource.state_rows + 1

    @inline
    def start(  # type: ignore[override]
        self,
        config: PairedTabularConfig,
        first_lane: int,
        episodes_per_lane: np.ndarray,
        lane_state: np.ndarray,
    ) -> None:
        restart = config.first_table.links[-1]
        start_lanes(
            self, config.key, config.run, restart, first_lane, episodes_per_lane, lane_state
        )
        for group in range(0, self.width.lanes, self.width.group_lanes):
            self.store_row(lane_state, _SECOND_SLOT, group, self.load_row(lane_state, SLOT, group))

    @inline
    def sample_outcomes(
        self, table: AliasTable, lane_state: np.ndarray, slot_row: int, group: int
    ) -> tuple[Lanes, Lanes]:
        """Return the links and rewards in `table` for the slots in `slot_row` of `lane_state`."""
        width, offset = self.width, slot_row * self.width.lanes + group
        slots, rewards = flat_view(table.slots, np.uint32), flat_view(table.slots[2:], np.uint32)
        low, high, primary_link, alias_link = gather_fields(
            slots, lane_state, offset, width, np.uint32
        )
        primary_reward, alias_reward = gather_fields(rewards, lane_state, offset, width, np.float64)
        bits = self.load_row(lane_state, RANDOM_BITS, group)
        if any_lane(bits == high):
            below = self.break_ties(lane_state, group, low, high)
            bits, high = where(below, 0, bits), where(below, 1, high)
        links = where(bits < high, primary_link, alias_link)
        return links, where(bits < high, primary_reward, alias_reward)

    @subroutine
    def advance(  # type: ignore[override]
        self,
        config: PairedTabularConfig,
        lane_state: np.ndarray,
        buffer: StepBuffer,
        start: int,
        stop: int,
    ) -> None:
        width = self.width
        waiting = config.first_table.links[-2]
        restart = config.first_table.links[-1]
        for buffer_index in range(start * width.lanes, stop * width.lanes, width.group_lanes):
            group = buffer_index & (width.lanes - 1)
            links_a, reward_a = self.sample_outcomes(config.first_table, lane_state, SLOT, group)
            links_b, reward_b = self.sample_outcomes(
                config.second_table, lane_state, _SECOND_SLOT, group
            )
            time = self.load_row(lane_state, TIME, group) + 1
            episodes_left = self.load_row(lane_state, EPISODES_LEFT, group)
            active = view(episodes_left, np.int32) >= 0
            terminated = (links_a == restart) & (links_b == restart)
            done = terminated | (time == config.limits.horizon)
            counts = self.load_row(lane_state, TRUNCATION_COUNT, group)
            code = where(done, DONE, time & 0)
            self.writer.write(buffer, buffer_index, code, reward_a - reward_b, done)
            counts = where(done & ~terminated & active, counts + 1, counts)
            self.store_row(lane_state, TRUNCATION_COUNT, group, counts)
            self.store_row(lane_state, TIME, group, where(done, 0, time))
            episodes_left = where(done & active, episodes_left - 1, episodes_left)
            self.store_row(lane_state, EPISODES_LEFT, group, episodes_left)
            links_a = where(done, restart, where(links_a == restart, waiting, links_a))
            links_b = where(done, restart, where(links_b == restart, waiting, links_b))
            self.sample_slots(lane_state, group, self.load_generator(lane_state, group), links_a)
            slots_b = select_slot(links_b, self.load_row(lane_state, RANDOM_BITS, group))
            self.store_row(lane_state, _SECOND_SLOT, group, slots_b)
            self.writer.finish_group(buffer, buffer_index, done)
