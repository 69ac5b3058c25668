"""The exact probabilities of alias tables."""

import numpy as np
from hypothesis import given, strategies

from fastmc.kernels.random.alias import make_alias_sampler


@given(strategies.lists(strategies.floats(1e-30, 1), min_size=1, max_size=40))
def test_alias_sampler_preserves_probabilities_and_support(weights):
    probabilities, outcome_count = np.array(weights) / sum(weights), len(weights)
    sampler = make_alias_sampler(np.array([0, outcome_count]), probabilities)
    # Count the 64-bit words that map to each outcome.
    slot_size, word_counts = 2 ** int(sampler.shifts[0]), [0] * len(sampler.aliases)
    for slot, threshold in enumerate(sampler.thresholds.tolist()):
        below_threshold = max(threshold - slot * slot_size, 0)
        word_counts[slot] += below_threshold
        word_counts[sampler.aliases[slot]] += slot_size - below_threshold
    assert all(word_counts[:outcome_count])
    assert not any(word_counts[outcome_count:])
    np.testing.assert_allclose(
        [count / 2**64 for count in word_counts[:outcome_count]], probabilities, atol=1e-14
    )
