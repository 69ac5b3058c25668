"""The generators, against their published outputs and a reference implementation."""

from itertools import islice

import numba
import numpy as np
from hypothesis import given, strategies

from fastmc.kernels.random.streams import (
    BLOCK_WORDS,
    force_next_bits,
    next_bits,
    open_stream,
    splitmix,
)
from fastmc.kernels.simd.lanes import lane_indices
from fastmc.kernels.simd.memory import store
from tests import reference_implementation as reference


@numba.njit
def generate_words(a, b, count):
    generator, out = (a, b), np.empty(count, np.uint64)
    for index in range(count):
        generator, out[index] = next_bits(generator)
    return out


@numba.njit
def generate_block_words(key, run, block, count):
    generator = open_stream(key, run, lane_indices(BLOCK_WORDS) + block * BLOCK_WORDS)
    out = np.empty((count, BLOCK_WORDS), np.uint64)
    for index in range(count):
        generator, bits = next_bits(generator)
        store(out, index * BLOCK_WORDS, bits)
    return out


def test_xoroshiro_matches_published_outputs():
    assert generate_words(np.uint64(1), np.uint64(2), 5).tolist() == [
        393217,
        669327710093319,
        1732421326133921491,
        11394790081659126983,
        9555452776773192676,
    ]


def test_splitmix_matches_published_outputs():
    compiled = numba.njit(lambda seed, position: splitmix(seed, position))
    assert [compiled(np.uint64(1234567), np.uint64(k)) for k in range(3)] == [
        6457827717110365317,
        3203168211198807973,
        9817491932198370423,
    ]


@given(*[strategies.integers(0, 2**64 - 1)] * 2, *[strategies.integers(0, 2**50)] * 2)
def test_open_stream_gives_each_lane_a_separate_xoroshiro(first, second, run, block):
    words = generate_block_words(np.array([first, second], np.uint64), run, block, 4)
    for lane in range(BLOCK_WORDS):
        state = (
            reference.splitmix(reference.splitmix(key_word, run), block * BLOCK_WORDS + lane)
            for key_word in (first, second)
        )
        assert words[:, lane].tolist() == list(islice(reference.xoroshiro(*state), 4))


@given(*[strategies.integers(0, 2**64 - 1)] * 3)
def test_force_next_bits_sets_any_output(first, second, expected):
    first, second, expected = np.array([[first], [second], [expected]], np.uint64)
    assert next_bits(force_next_bits((first, second), expected))[1] == expected
