"""Walker's alias method, with probabilities accurate to 2**-64.

Each distribution is a *row*, whose number of slots is a power of two. The top bits of a 64-bit draw
select a slot. A draw below the slot's threshold gives the slot's own outcome, and any other gives
its alias.
"""

from typing import NamedTuple

import numpy as np

from ..compiler.jit import Index, inline, kernel, subroutine
from ..simd.lanes import minimum, where


class AliasSampler(NamedTuple):
    """Alias tables for a list of discrete distributions."""

    offsets: np.ndarray  # (rows + 1,) int64: the index of each row's first outcome.
    first_slots: np.ndarray  # (rows + 1,) int64: the index of each row's first slot.
    shifts: np.ndarray  # (rows,) uint64: 64 minus the number of bits that select a slot.
    thresholds: np.ndarray  # (slots,) uint64
    aliases: np.ndarray  # (slots,) int32, relative to the row's first outcome.


def count_slot_bits(outcome_counts: np.ndarray) -> np.ndarray:
    """Return log2 of the slot counts of rows with `outcome_counts`. A row has at least 2 slots."""
    return np.frexp(np.maximum(outcome_counts, 2) - 1)[1].astype(np.int64)


@subroutine
def fill_alias_row(
    mass: np.ndarray,
    slot_bits: Index,
    thresholds: np.ndarray,
    aliases: np.ndarray,
    stack: np.ndarray,
) -> None:
    """Fill the first ``2**slot_bits`` items of `thresholds` and `aliases`.

    `mass` (float64) has each slot's unnormalized probability, and is overwritten. `stack` (int32)
    is scratch. Both need an item for each slot.
    """
    slot_count = 1 << slot_bits
    total, largest_slot = 0.0, 0
    for slot in range(slot_count):
        total += mass[slot]
        largest_slot = slot if mass[slot] > mass[largest_slot] else largest_slot
    # Underfull slots are in stack[:small_stop], and the others in stack[large_start:].
    small_stop, large_start = 0, slot_count
    for slot in range(slot_count):
        mass[slot] = mass[slot] / total * slot_count
        # Rounding can leave a slot unpaired. It is then its own alias, unless it is padding.
        thresholds[slot], aliases[slot] = 0, slot if mass[slot] > 0.0 else largest_slot
        if mass[slot] < 1.0:
            stack[small_stop] = slot
            small_stop += 1
        else:
            large_start -= 1
            stack[large_start] = slot
    slot_size = np.float64(np.uint64(1) << np.uint64(64 - slot_bits))
    while small_stop > 0 and large_start < slot_count:
        slot, donor = stack[small_stop - 1], stack[large_start]
        # Rounding up keeps every outcome of positive probability possible.
        cutoff = np.uint64(minimum(np.ceil(mass[slot] * slot_size), slot_size * (1.0 - 2.0**-53)))
        thresholds[slot] = (np.uint64(slot) << np.uint64(64 - slot_bits)) + cutoff
        aliases[slot] = donor
        mass[donor] -= 1.0 - mass[slot]
        if mass[donor] < 1.0:
            stack[small_stop - 1] = donor
            large_start += 1
        else:
            small_stop -= 1


@kernel
def _fill_sampler(
    sampler: AliasSampler, probabilities: np.ndarray, mass: np.ndarray, stack: np.ndarray
) -> None:
    for row in range(len(sampler.shifts)):
        slot_bits = 64 - np.int64(sampler.shifts[row])
        first_slot = sampler.first_slots[row]
        for slot in range(1 << slot_bits):
            outcome = sampler.offsets[row] + slot
            mass[slot] = probabilities[outcome] if outcome < sampler.offsets[row + 1] else 0.0
        fill_alias_row(
            mass, slot_bits, sampler.thresholds[first_slot:], sampler.aliases[first_slot:], stack
        )


def make_alias_sampler(offsets: np.ndarray, probabilities: np.ndarray) -> AliasSampler:
    """Return a sampler whose row r draws from ``probabilities[offsets[r] : offsets[r + 1]]``."""
    slot_bits = count_slot_bits(np.diff(offsets))
    first_slots = np.concatenate([[0], np.cumsum(1 << slot_bits)])
    slot_count = first_slots[-1]
    shifts = (64 - slot_bits).astype(np.uint64)
    sampler = AliasSampler(
        offsets,
        first_slots,
        shifts,
        np.empty(slot_count, np.uint64),
        np.empty(slot_count, np.int32),
    )
    max_row_size = 1 << int(slot_bits.max())
    _fill_sampler(sampler, probabilities, np.empty(max_row_size), np.empty(max_row_size, np.int32))
    return sampler


@inline
def sample_alias(sampler: AliasSampler, row: Index, bits: np.uint64) -> np.uint64:
    """Map 64 random `bits` to an outcome of `row`. Return its index among all the outcomes."""
    column = bits >> sampler.shifts[row]
    slot = np.uint64(sampler.first_slots[row]) + column
    alias = np.uint64(sampler.aliases[slot])
    return np.uint64(sampler.offsets[row]) + where(bits < sampler.thresholds[slot], column, alias)
