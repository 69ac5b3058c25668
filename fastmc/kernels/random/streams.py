"""Random number streams: xoroshiro128++, seeded through the SplitMix64 mixer.

The algorithms are from Blackman and Vigna, "Scrambled linear pseudorandom number generators"
(2021), and Steele, Lea and Flood, "Fast splittable pseudorandom number generators" (2014).
"""

import numpy as np

from ..compiler.jit import Index, inline
from ..simd.lanes import IntegerLanes, Lanes

type Generator = tuple[Lanes, Lanes]
"""The state of xoroshiro128++: two uint64, or two vectors with one generator in each lane."""

STREAM_VERSION = 1
"""Incremented whenever the random bits of a seed change."""

BLOCK_WORDS = 8
"""The number of generators in a block of the card kernel, which gives 512 bits at each step."""

GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = np.uint64(0x94D049BB133111EB)


def make_root_key(seed: int) -> np.ndarray:
    """Expand `seed` into the key (2,) of uint64 from which every stream of a call derives."""
    return np.random.SeedSequence(seed).generate_state(2, np.uint64)


@inline
def splitmix(seed: IntegerLanes, position: IntegerLanes) -> Lanes:
    """Return the output at the zero-based `position` of SplitMix64 started at `seed`."""
    word = position * GOLDEN_GAMMA + GOLDEN_GAMMA + seed
    word = (word ^ (word >> 30)) * _FIRST_MULTIPLIER
    word = (word ^ (word >> 27)) * _SECOND_MULTIPLIER
    return word ^ (word >> 31)


@inline
def open_stream(key: np.ndarray, run: Index | np.ndarray, stream: IntegerLanes) -> Generator:
    """Return the generator with the index `stream` in `run`, under the root `key`.

    The mixer is a bijection, so the streams of one run have distinct initial states.
    """
    run_word = np.uint64(run)
    return (
        splitmix(splitmix(key[0], run_word), stream),
        splitmix(splitmix(key[1], run_word), stream),
    )


@inline
def next_bits(generator: Generator) -> tuple[Generator, Lanes]:
    """Return the next state of `generator`, and 64 random bits for each of its lanes."""
    a, b = generator
    total = a + b
    bits = ((total << 17) | (total >> 47)) + a
    b = b ^ a
    return (((a << 49) | (a >> 15)) ^ b ^ (b << 21), (b << 28) | (b >> 36)), bits


@inline
def force_next_bits(generator: Generator, bits: IntegerLanes) -> Generator:
    """Return `generator` with its second word replaced, so that `next_bits` outputs `bits`.

    The map from `bits` to that word is a bijection, so uniform `bits` keep the state uniform.
    """
    a = generator[0]
    rotated = bits - a
    return a, ((rotated >> 17) | (rotated << 47)) - a
