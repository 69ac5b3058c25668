"""Casinos and blackjack strategies, fixed and random."""

import math
from pathlib import Path

import numpy as np

import fastmc as mc
from fastmc.casino.chart import CODES, FIRST_PAIR_ROW, FIRST_SPLIT_CODE, ROWS

S17, H17 = (mc.read_chart(Path(__file__).with_name(f"{name}.csv")) for name in ("s17", "h17"))
SHOE, SHOE_VALUE = mc.Casino(cut_card=234), -0.004271  # ± 0.000004, from two other simulators.

_STANDS = {(16, 10): 0, (15, 10): 4, (16, 9): 5, (13, 2): -1, (13, 3): -2}
_STANDS |= {(12, 2): 3, (12, 3): 2, (12, 4): 0, (12, 5): -2, (12, 6): -1}
_DOUBLES = {(11, 1): 1, (10, 10): 4, (10, 1): 4, (9, 2): 1, (9, 7): 3}
INDICES = {
    (f"hard {total}", up_card): (index, code, "H")
    for code, cells in (("S", _STANDS), ("Dh", _DOUBLES))
    for (total, up_card), index in cells.items()
} | {("pair 10", 5): (5, "P", "S"), ("pair 10", 6): (4, "P", "S")}
COUNTER = mc.Counting(S17, "hi-lo", {1: 2, 2: 4, 3: 8, 4: 12}, insurance=3, indices=INDICES)


def count_matching_indices(policy):
    """Return how many of the 18 published indices `policy` has, to within 1."""
    match_count = abs((math.inf if policy.insurance is None else policy.insurance) - 3) <= 1
    for cell, (index, *codes) in INDICES.items():
        learned, *plays = policy.indices.get(cell, [math.inf])
        match_count += abs(learned - index) <= 1 and plays == codes
    return match_count


def make_random_casino(rng, **fixed):
    hands, flip = int(rng.choice([1, 2, 3, 4, 4])), lambda: bool(rng.integers(2))
    rules = {
        "decks": rng.choice([1, 1, 2, 8, math.inf]),
        "dealer_hits_soft_17": flip(),
        "natural_pays": rng.choice([1, 1.2, 1.5]),
        "peek": flip(),
        "double": str(rng.choice(["any", "9-11", "10-11"])),
        "double_after_split": flip(),
        "split_hands": hands,
        "resplit_aces": hands > 2 and flip(),
        "hit_split_aces": flip(),
        "surrender": [None, "late", "early"][rng.integers(3)],
    }
    return mc.Casino(**rules | fixed)


def make_random_chart(rng):
    """Most pairs are split, so that resplits are common."""
    codes = rng.integers(FIRST_SPLIT_CODE, size=(len(ROWS), 10))
    splits = rng.integers(FIRST_SPLIT_CODE, len(CODES), size=(10, 10))
    codes[FIRST_PAIR_ROW:] = np.where(rng.random((10, 10)) < 0.7, splits, codes[FIRST_PAIR_ROW:])
    return mc.Chart(codes)


def make_random_counter(rng):
    above, below, tags = (
        make_random_chart(rng),
        make_random_chart(rng),
        rng.choice(["zen", "ko", "halves"]),
    )
    cells = [(row, up_card) for row in ROWS for up_card in range(1, 11) if rng.random() < 0.4]
    indices = {cell: (int(rng.integers(-4, 5)), above[cell], below[cell]) for cell in cells}
    insurance, first = int(rng.integers(-2, 3)), -4 * (tags == "ko")
    return mc.Counting(make_random_chart(rng), str(tags), None, insurance, indices, int(first))
