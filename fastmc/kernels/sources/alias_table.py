"""Builds the alias table of an MDP under a fixed policy, so that sampling a step is one lookup.

The row of state s samples an action and an outcome jointly, with probability b(a|s) p(s', r|s, a).
A slot is 32 bytes and holds all that a step needs, for its primary outcome and for its alias:

    threshold (8)  primary link (4)  alias link (4)  primary reward (8)  alias reward (8)

An *entry* is one of those two outcomes, with index ``2 * slot + side``. A *link* encodes the next
row as ``first_slot << 5 | 32 - slot_bits``. The row at slot 0 is the restart row: it samples a
start state and the first step jointly. An outcome ends its episode exactly when it links there.
"""

from typing import NamedTuple

import numpy as np

from ..compiler.jit import kernel
from ..random.alias import count_slot_bits, fill_alias_row
from ..simd.memory import flat_view

MAX_SLOTS = 1 << 27
TERMINAL = -1
"""The successor of an outcome that terminates its episode."""

NO_STATES = np.empty(0, np.int32)


class MDPArrays(NamedTuple):
    """An MDP in compressed sparse row form.

    The state-action pair ``state * action_count + action`` has the outcomes from ``offsets[pair]``
    to ``offsets[pair + 1]``.
    """

    action_count: int
    offsets: np.ndarray  # (pairs + 1,) int64. A disallowed pair has no outcomes.
    probabilities: np.ndarray  # (outcomes,) float64, all positive.
    successors: np.ndarray  # (outcomes,) int32: the next state, or TERMINAL.
    rewards: np.ndarray  # (outcomes,) float64


class AliasTable(NamedTuple):
    """One alias row for each state, and the restart row."""

    slots: np.ndarray  # (4 * slots,) uint64
    pairs: np.ndarray  # (entries,) uint32
    ratios: np.ndarray  # (entries,) float64 importance ratios, or empty when on-policy.
    links: np.ndarray  # (states + 1,) uint32. The last is the restart row's.
    next_states: np.ndarray  # (entries,) int32, set for terminal outcomes too. May be empty.


class BehaviorArrays(NamedTuple):
    """The behavior policy of an `AliasTable`. The first three arrays are (pairs,) float64."""

    action_probabilities: np.ndarray
    start_probabilities: np.ndarray  # The probability that the pair is an episode's first.
    ratios: np.ndarray  # Importance ratios, or empty when on-policy.
    ends_at_zero_ratio: bool  # Whether an action with ratio 0 ends its episode.
    next_states: np.ndarray = NO_STATES  # (outcomes,) int32, for `AliasTable.next_states`.


class _RowScratch(NamedTuple):
    """Scratch arrays for building one row, each as long as the widest row."""

    mass: np.ndarray
    thresholds: np.ndarray
    aliases: np.ndarray
    stack: np.ndarray
    pairs: np.ndarray
    outcomes: np.ndarray


def allocate_table(
    row_sizes: np.ndarray, restart_row_size: int, off_policy: bool, stores_next_states: bool
) -> AliasTable:
    """Return an unfilled table with capacity for `row_sizes` (states,) outcomes in each state."""
    slot_bits = count_slot_bits(np.append(row_sizes, restart_row_size))
    widths = 1 << slot_bits
    slot_count = int(widths.sum())
    if slot_count > MAX_SLOTS:
        raise ValueError(
            f"this MDP and policy need {slot_count:,} table slots; the limit is {MAX_SLOTS:,}"
        )
    first_slots = np.cumsum(widths) - widths + widths[-1]
    first_slots[-1] = 0
    # Align to a cache line, so that no slot straddles two.
    words = np.empty(4 * slot_count + 8, np.uint64)
    padding = -words.ctypes.data % 64 // 8
    return AliasTable(
        words[padding : padding + 4 * slot_count],
        np.empty(2 * slot_count, np.uint32),
        np.empty(2 * slot_count if off_policy else 0),
        (first_slots << 5 | 32 - slot_bits).astype(np.uint32),
        np.empty(2 * slot_count if stores_next_states else 0, np.int32),
    )


def fill_rows(
    table: AliasTable, model: MDPArrays, policy: BehaviorArrays, rows: np.ndarray
) -> None:
    """Fill the `rows` of `table`. The row after the last state's is the restart row."""
    max_width = 1 << (32 - int((table.links[rows] & 31).min()))
    scratch = _RowScratch(
        np.empty(max_width), np.empty(max_width, np.uint64), *np.empty((4, max_width), np.int32)
    )
    _fill_rows(table, model, policy, rows, scratch)


@kernel
def _fill_rows(
    table: AliasTable,
    model: MDPArrays,
    policy: BehaviorArrays,
    rows: np.ndarray,
    scratch: _RowScratch,
) -> None:
    restart_row = len(table.links) - 1
    mass, thresholds, aliases, stack, pairs, outcomes = scratch
    links, rewards = flat_view(table.slots, np.uint32), flat_view(table.slots, np.float64)
    for row in rows:
        is_restart = row == restart_row
        probabilities = policy.start_probabilities if is_restart else policy.action_probabilities
        first_pair = 0 if is_restart else row * model.action_count
        stop_pair = len(probabilities) if is_restart else first_pair + model.action_count
        count = 0
        for pair in range(first_pair, stop_pair):
            if probabilities[pair] == 0.0:
                continue
            if policy.ends_at_zero_ratio and policy.ratios[pair] == 0.0:
                mass[count] = probabilities[pair]
                pairs[count] = pair
                outcomes[count] = -1
                count += 1
                continue
            for outcome in range(model.offsets[pair], model.offsets[pair + 1]):
                mass[count] = probabilities[pair] * model.probabilities[outcome]
                pairs[count], outcomes[count] = pair, outcome
                count += 1
        slot_bits = 32 - (table.links[row] & 31)
        first_slot = np.int64(table.links[row] >> 5)
        for column in range(count, 1 << slot_bits):  # Padding, which is never sampled.
            mass[column], pairs[column], outcomes[column] = 0.0, 0, -1
        fill_alias_row(mass, slot_bits, thresholds, aliases, stack)
        for column in range(1 << slot_bits):
            slot = first_slot + column
            table.slots[4 * slot] = thresholds[column]
            for side in range(2):
                selected = np.int64(aliases[column]) if side else column
                outcome = outcomes[selected]
                entry = 2 * slot + side
                # TERMINAL is -1, which indexes the restart row's link.
                links[8 * slot + 2 + side] = table.links[
                    model.successors[outcome] if outcome >= 0 else TERMINAL
                ]
                rewards[4 * slot + 2 + side] = model.rewards[outcome] if outcome >= 0 else 0.0
                table.pairs[entry] = pairs[selected]
                if len(table.ratios):
                    table.ratios[entry] = policy.ratios[pairs[selected]]
                if len(table.next_states):
                    table.next_states[entry] = policy.next_states[outcome]
