"""Monte Carlo control: exploring starts, epsilon-soft and off-policy."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies

import fastmc as mc
from problems.small_mdps import (
    BLACKJACK,
    STICK_20,
    UNIFORM_POLICY,
    load_gymnasium_mdp,
    make_random_problem,
)
from tests import reference_implementation as reference
from tests.common import assert_within_stderrs, seeds

METHODS = ["exploring_starts", "epsilon_soft", "off_policy"]
OPTIMUM = mc.exact.control(BLACKJACK)
STAY_OR_GO = mc.MDP.from_step(lambda _, action: [(1, 0, -1, action == 1)], start=0, actions=2)


@pytest.mark.parametrize(
    ("method", "has_behavior"), [*((m, False) for m in METHODS), ("off_policy", True)]
)
@settings(max_examples=10)
@given(seeds, strategies.sampled_from([0.95, 1.0]), strategies.booleans())
def test_control_with_batch_1_matches_the_reference_implementation(
    method, has_behavior, seed, gamma, cyclic
):
    env, target, behavior = make_random_problem(seed, cyclic)
    options = {"gamma": gamma, "epsilon": 0.3, "behavior": behavior if has_behavior else None}
    arguments = options | (
        {"epsilon": None} if has_behavior or method == "exploring_starts" else {}
    )
    initial = target.argmax(axis=1)
    for episodes in 1, 2, 3, 10, 200:
        solution = mc.control(
            env, method=method, episodes=episodes, batch=1, initial=initial, seed=seed, **arguments
        )
        q, greedy = reference.control(env, method, episodes, seed, greedy=initial, **options)
        np.testing.assert_allclose(solution.q, q, atol=1e-12)
        assert solution.greedy[:-1].tolist() == greedy[:-1]


@pytest.mark.parametrize(
    "options",
    [
        {"method": "exploring_starts"},
        {"method": "epsilon_soft"},
        {"method": "off_policy"},
        {"method": "off_policy", "behavior": UNIFORM_POLICY},
        {"method": "exploring_starts", "batch": 1},
        {"method": "exploring_starts", "batch": 100},
        {"method": "exploring_starts", "batch": 10_000},
    ],
    ids=lambda options: " ".join(f"{k}={v}"[:24] for k, v in options.items()),
)
def test_control_solves_blackjack_within_its_standard_errors(options):
    is_soft = options["method"] == "epsilon_soft"
    expected = mc.exact.control(BLACKJACK, epsilon=0.1 * is_soft)
    solution = mc.control(BLACKJACK, episodes=3e7, initial=STICK_20, seed=0, **options)
    assert_within_stderrs(solution.q, solution.q_stderr, expected.q)
    gaps = np.abs(expected.q[:, 0] - expected.q[:, 1])
    is_significant = gaps > 4 * np.hypot(*solution.q_stderr.T)
    assert is_significant.sum() > 180
    np.testing.assert_array_equal(solution.policy[is_significant], expected.policy[is_significant])
    np.testing.assert_allclose(solution.v, (solution.policy * solution.q).sum(axis=1))


def test_control_default_batches_learn_as_well_as_batch_1():
    def compute_regrets(batch):
        runs = (
            mc.control(BLACKJACK, episodes=500_000, batch=batch, seed=seed) for seed in range(60)
        )
        return np.array([mc.exact.regret(BLACKJACK, run.policy) for run in runs])

    default, textbook = compute_regrets(None), compute_regrets(1)
    assert default.mean() < textbook.mean() + 3 * np.sqrt((default.var() + textbook.var()) / 60)


def test_focused_starts_find_the_optimal_policy():
    runs = [
        mc.control(BLACKJACK, episodes=1e7, explore="focused", seed=seed) for seed in range(100)
    ]
    assert sum(np.array_equal(run.greedy, OPTIMUM.greedy) for run in runs) >= 95
    assert all(len(run.undecided) < 10 for run in runs)


@pytest.mark.parametrize("name", ["bend", "chicane"])
@pytest.mark.parametrize("method", ["model", "exploring_starts"])
def test_control_solves_racetracks_within_two_percent(name, method):
    env, gamma = mc.Racetrack(name), 1
    solution = mc.control(
        env, method=method, episodes=5e6 if method != "model" else 2e5, gamma=gamma, seed=0
    )
    best = env.start @ mc.exact.control(env, gamma=gamma).v
    assert mc.exact.evaluate(env, solution.policy, gamma=gamma) > best - 0.02 * abs(best)


def test_epsilon_soft_finds_a_distant_reward():
    lake = load_gymnasium_mdp("FrozenLake8x8-v1")
    solution = mc.control(lake, method="epsilon_soft", episodes=1e6, gamma=0.99, seed=0)
    assert mc.exact.evaluate(lake, solution.greedy, gamma=0.99) > 0.3


def test_curve_is_log_spaced_and_ends_at_the_final_policy():
    solution = mc.control(BLACKJACK, episodes=1e6, initial=STICK_20, seed=0)
    counts, regret = solution.curve.episodes, mc.exact.learning_curve(solution)
    assert counts[-1] == 1e6
    assert 1 < (counts[1:] / counts[:-1]).min() <= (counts[1:] / counts[:-1]).max() <= 2
    assert regret[-1] == pytest.approx(mc.exact.regret(BLACKJACK, solution.greedy), abs=1e-15)
    assert regret[-1] < regret[0] / 100


@pytest.mark.parametrize("batch", [None, 1])
def test_control_resumes_an_initial_solution_on_new_episodes(batch):
    first = mc.control(BLACKJACK, episodes=100_000, batch=batch, seed=0)
    before = first.to_dict()
    resumed = mc.control(BLACKJACK, episodes=100_000, batch=batch, initial=first, seed=0)
    assert resumed.episodes == resumed.curve.episodes[-1] == 200_000
    assert (resumed.q_visits > first.q_visits).all()
    assert not np.array_equal(resumed.q_visits, 2 * first.q_visits)
    assert first.to_dict() == before
    with pytest.raises(ValueError, match=r"gamma=1\.0, not 0\.5"):
        mc.control(BLACKJACK, episodes=10, gamma=0.5, initial=first)
    with pytest.raises(ValueError, match="another MDP"):
        mc.control(mc.Blackjack("book"), episodes=10, initial=first)


@pytest.mark.parametrize("method", METHODS)
def test_control_ties_keep_the_current_action(method):
    env = mc.MDP.from_step(lambda *_: [(1, 0, 0, True)], start=0, actions=3)
    for batch in None, 1, 5000:
        solution = mc.control(env, method=method, episodes=20_000, batch=batch, initial=[1], seed=0)
        assert solution.greedy.tolist() == [1]


@pytest.mark.parametrize("batch", [None, 1, 5000])
def test_control_truncates_and_counts_episodes_of_a_looping_policy(batch):
    solution = mc.control(
        STAY_OR_GO,
        method="exploring_starts",
        episodes=20_000,
        horizon=50,
        initial=[0],
        batch=batch,
        seed=0,
    )
    assert solution.greedy.tolist() == [1]
    assert 0 < solution.truncated < 5000


def test_control_needs_no_horizon_if_a_policy_can_loop():
    assert mc.control(
        STAY_OR_GO, method="exploring_starts", episodes=1000, initial=[0], seed=0
    ).q.tolist() == [[-2, -1]]


def test_solution_reports_unvisited_states():
    solution = mc.control(BLACKJACK, episodes=20, seed=0)
    assert len(solution.unvisited) > 150
    assert solution.unvisited == BLACKJACK.get_state_labels(np.isnan(solution.q).all(axis=1))
    assert set(solution.unvisited) <= set(BLACKJACK.get_state_labels(np.isnan(solution.v)))
    assert set(solution.unvisited) <= set(solution.undecided)
    np.testing.assert_array_equal(np.isnan(solution.q), solution.q_visits == 0)


def test_exploring_starts_use_every_reachable_allowed_pair():
    taxi, book = load_gymnasium_mdp("Taxi-v4"), mc.Blackjack("book")
    assert (
        len(mc.control(taxi, method="exploring_starts", episodes=1e5, gamma=0.9, seed=0).unvisited)
        == 100
    )
    np.testing.assert_array_equal(mc.control(book, episodes=1e5, seed=0).q_visits > 0, book.allowed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "sarsa"}, "method must be one of"),
        ({"method": "epsilon_soft", "epsilon": 0}, "epsilon above 0"),
        ({"method": "epsilon_soft", "explore": "focused"}, "needs method='exploring_starts'"),
        ({"behavior": UNIFORM_POLICY, "method": "epsilon_soft"}, "needs method='off_policy'"),
        ({"method": "off_policy", "behavior": STICK_20}, "must be soft"),
        ({"batch": 0}, "batch must be"),
        ({"initial": np.zeros(3)}, "initial policy must have shape"),
    ],
)
def test_control_rejects_invalid_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        mc.control(BLACKJACK, episodes=10, **options)
