"""Counts transition records by (pair, next state), with the moments of their rewards.

The counts are in open-addressing hash tables. Each holds the pairs of one *shard*, so that threads
share no memory and the order of summation is fixed.
"""

from typing import NamedTuple

import numpy as np

from ..compiler.jit import inline, kernel
from ..simd.memory import flat_view
from .transitions import NEXT_STATE, PAIR, REWARD, SKIPPED

KEY, COUNT, PIVOT, SUM, SQUARES, MIN_REWARD, MAX_REWARD, SLOT_FIELDS = range(8)
"""The fields of a slot. SUM and SQUARES are of the rewards minus PIVOT, the first reward."""

_NEXT_STATE_BITS = 32
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Fibonacci hashing: the top bits select a slot.


class Shard(NamedTuple):
    """The hash table of the pairs with ``pair % shard_count == shard_index``."""

    shard_index: int
    shard_count: int  # A power of two.
    slots: np.ndarray  # (a power of two, SLOT_FIELDS). KEY is int64, and is 0 in an empty slot.
    used_count: np.ndarray  # (1,) int64


def split_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of `keys`, and their next states, which may be TERMINAL or UNKNOWN."""
    return keys >> _NEXT_STATE_BITS, (keys & ((1 << _NEXT_STATE_BITS) - 1)) + SKIPPED


@inline
def _find_slot(shard: Shard, key: int) -> int:
    """Return the slot of `key` by linear probing, or the empty slot where it belongs."""
    keys = flat_view(shard.slots, np.int64)
    size = len(shard.slots)
    hashed = np.uint64(key) * _HASH_MULTIPLIER >> np.uint64(32)
    slot = np.int64(hashed * np.uint64(size) >> np.uint64(32))
    while keys[slot * SLOT_FIELDS] != key and keys[slot * SLOT_FIELDS] != 0:
        slot = (slot + 1) & (size - 1)
    return int(slot)


@kernel
def count_records(shard: Shard, records: np.ndarray, start: int) -> int:
    """Count `records` from index `start` until `shard` is half full. Return the next index."""
    keys, rewards = flat_view(shard.slots, np.int64), flat_view(records, np.float64)
    for index in range(start, len(records)):
        pair, next_state = records[index, PAIR], records[index, NEXT_STATE]
        if next_state == SKIPPED or pair & (shard.shard_count - 1) != shard.shard_index:
            continue
        key = pair << _NEXT_STATE_BITS | next_state - SKIPPED
        reward = rewards[index * records.shape[1] + REWARD]
        slot = _find_slot(shard, key)
        if keys[slot * SLOT_FIELDS] == 0:
            if 2 * shard.used_count[0] >= len(shard.slots):
                return index
            shard.used_count[0] += 1
            keys[slot * SLOT_FIELDS] = key
            shard.slots[slot, PIVOT] = reward
            shard.slots[slot, MIN_REWARD] = shard.slots[slot, MAX_REWARD] = reward
        deviation = reward - shard.slots[slot, PIVOT]
        shard.slots[slot, COUNT] += 1.0
        shard.slots[slot, SUM] += deviation
        shard.slots[slot, SQUARES] += deviation * deviation
        if reward < shard.slots[slot, MIN_REWARD]:
            shard.slots[slot, MIN_REWARD] = reward
        if reward > shard.slots[slot, MAX_REWARD]:
            shard.slots[slot, MAX_REWARD] = reward
    return len(records)


@kernel
def rehash_slots(old: Shard, new: Shard) -> None:
    """Insert the slots of `old` into `new`, which is empty and larger."""
    old_words, new_words = flat_view(old.slots, np.int64), flat_view(new.slots, np.int64)
    for offset in range(0, len(old_words), SLOT_FIELDS):
        if old_words[offset]:
            slot = _find_slot(new, old_words[offset])
            for field in range(SLOT_FIELDS):
                new_words[slot * SLOT_FIELDS + field] = old_words[offset + field]
