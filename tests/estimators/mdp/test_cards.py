"""`evaluate` on `Blackjack` through the card kernel, against the exact values of the MDP."""

import numpy as np
import pytest
from hypothesis import given, strategies

import fastmc as mc
from fastmc.backends.executor import Executor
from fastmc.backends.threads import ThreadBackend
from fastmc.estimators.mdp.cards import deal_hands
from fastmc.kernels.sources.cards import BLOCK_EPISODES
from fastmc.solvers.problem import PredictionProblem
from problems.small_mdps import BLACKJACK, SOFT_13, SOFT_13_VALUE, STICK_20
from tests.common import assert_sample_mean, assert_within_stderr, assert_within_stderrs, seeds

SOFT_13_VARIANCE = 0.8734897
HOUSE_RULES = [
    ("ordinary", 1, False),
    ("ordinary", 1, True),
    ("book", 1, False),
    ("book", 1.5, True),
    ("casino", 1, False),
    ("casino", 1.5, True),
]


def test_card_kernel_matches_the_reference_value_and_stderr():
    estimate = mc.evaluate(BLACKJACK, STICK_20, start=SOFT_13, episodes=1e8, seed=0)
    assert_within_stderr(estimate, SOFT_13_VALUE)
    assert estimate.stderr == pytest.approx(9.346e-5, rel=1e-3)
    assert estimate.interval() == pytest.approx(
        estimate.value + estimate.stderr * np.array([-1, 1]) * 1.959964
    )


def test_card_kernel_counts_episodes_beyond_32_bits():
    estimate = mc.evaluate(BLACKJACK, STICK_20, start=SOFT_13, episodes=5e9, seed=0)
    assert_within_stderr(estimate, SOFT_13_VALUE)
    assert estimate.stderr == pytest.approx(np.sqrt(SOFT_13_VARIANCE / 5e9), rel=1e-4)


def capture_blocks(start, episode_count):
    """Return the `Blocks` that `evaluate` would run, having run only the first of them."""
    captured = []

    class SpyExecutor(Executor):
        def run_blocks(self, blocks):
            captured.append(blocks)
            return super().run_blocks(blocks._replace(block_count=1))

    problem = PredictionProblem(BLACKJACK, STICK_20, start=start)
    deal_hands(problem, episode_count, 0, SpyExecutor(1))
    return captured[0]


@pytest.mark.parametrize("start", [SOFT_13, None])
@pytest.mark.parametrize("episode_count", [1, 63, 64, 511, 512, 513, 1025, 99_999, 10**13 + 7])
def test_card_kernel_last_block_samples_exactly_the_remainder(start, episode_count):
    blocks = capture_blocks(start, episode_count)
    ((out, _),) = ThreadBackend(1).run_blocks(blocks, blocks.block_count - 1, blocks.block_count)
    counts = out.sum(axis=(0, 1))
    assert (blocks.block_count - 1) * BLOCK_EPISODES + counts[0] == episode_count


@pytest.mark.parametrize("episode_count", [1, 7, 1000])
@pytest.mark.parametrize("game", [BLACKJACK, mc.Blackjack(dealer_hits_soft_17=True)], ids=repr)
def test_card_kernel_short_runs_have_the_exact_mean_and_variance(game, episode_count):
    options = {"start": SOFT_13, "episodes": episode_count}
    values = np.array([mc.evaluate(game, STICK_20, seed=s, **options).value for s in range(4000)])
    exact = mc.exact.diagnose(game, STICK_20, start=SOFT_13)
    assert_sample_mean(values, exact.value)
    assert_sample_mean((values - exact.value) ** 2, exact.variance["ordinary"] / episode_count)


@pytest.mark.parametrize("rules", HOUSE_RULES, ids=str)
def test_card_kernel_matches_the_mdp_in_every_state(rules):
    game = mc.Blackjack(*rules)
    for policy in game.stick_on(18), np.random.default_rng(0).integers(0, 2, 200):
        estimates = [
            mc.evaluate(game, policy, start=state, episodes=300_000, seed=seed)
            for seed, state in enumerate(game.states)
        ]
        expected = mc.exact.predict(game, policy).v
        assert_within_stderrs([e.value for e in estimates], [e.stderr for e in estimates], expected)


@given(
    seeds, strategies.sampled_from(HOUSE_RULES), strategies.integers(12, 22), strategies.booleans()
)
def test_card_kernel_matches_the_mdp_from_the_deal(seed, rules, threshold, is_random):
    game = mc.Blackjack(*rules)
    policy = (
        np.random.default_rng(seed).integers(0, 2, 200) if is_random else game.stick_on(threshold)
    )
    estimate = mc.evaluate(game, policy, episodes=2e7, seed=seed)
    assert_within_stderr(estimate, mc.exact.evaluate(game, policy))
