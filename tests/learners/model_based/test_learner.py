"""Model-based control."""

import numpy as np
import pytest
from hypothesis import given, settings

import fastmc as mc
from examples import perishable, queues
from fastmc.backends.executor import Executor
from fastmc.environments.logs.counts import LogCounts
from fastmc.estimators.sampling import transitions
from problems import control_families as families
from problems.small_mdps import load_gymnasium_mdp, make_one_state_mdp, make_random_problem
from tests.common import assert_sample_mean, assert_within_stderr, assert_within_stderrs, seeds


@given(seeds)
@settings(max_examples=10)
def test_transition_counts_match_a_dict(seed):
    env, _, behavior = make_random_problem(seed)
    log = mc.simulate(env, behavior, episodes=500, horizon=3, seed=seed)
    records, expected = np.zeros((log.steps, 4), np.int64), {}
    log_counts = LogCounts(log)
    records[:, :2] = np.transpose(log_counts.outcomes[:2])[log_counts.outcome_indices]
    records[:, 2] = log.rewards.view(np.int64)
    # Many distinct pairs, so that the hash tables grow.
    records[:, 0] += 50 * np.random.default_rng(seed).integers(40, size=log.steps)
    for (pair, next_state), reward in zip(records[:, :2].tolist(), log.rewards, strict=True):
        expected.setdefault((pair, next_state), []).append(reward)
    counts = transitions.TransitionCounts((2000, 1), 0, threads=1 + seed % 4)
    counts.add(records, Executor())
    rows = [
        (*key, len(x), np.mean(x), len(x) * np.var(x), min(x), max(x))
        for key, x in sorted(expected.items())
    ]
    np.testing.assert_allclose(np.transpose(counts.get_outcomes()), rows, atol=1e-12)


def test_control_tries_a_rare_state_so_that_others_are_decided():
    member = families.make_reservoir()  # Its driest state follows at most one step in 10,000.
    for seed in range(8):
        solution = mc.control(member.simulator, steps=1e6, gamma=member.gamma, seed=seed)
        # An untried action would leave every state undecided, however clear its own choice.
        rows = np.array(member.mdp.states)
        assert solution.q_visits[rows][solution.q_visits[rows].any(axis=1)].all()
        assert len(solution.undecided) <= 0.05 * len(rows)


@pytest.mark.parametrize("family", families.FAMILIES, ids=lambda family: family.__name__)
@pytest.mark.long
def test_control_solves_and_evaluates_each_family(family):
    member = family()
    solution = mc.control(member.simulator, steps=1e6, gamma=member.gamma, seed=0)
    assert member.compute_regret(solution.greedy) < 0.03
    assert solution.steps == pytest.approx(1e6, rel=0.03)
    rows = np.array(member.mdp.states)
    q = mc.exact.predict(member.mdp, solution.greedy[rows], gamma=member.gamma).q
    is_sampled = solution.q_visits[rows] >= 100
    assert_within_stderrs(
        solution.q[rows][is_sampled], solution.q_stderr[rows][is_sampled] + 1e-6, q[is_sampled]
    )
    expected = member.compute_value(solution.greedy[rows])
    if family is families.make_deep_sea:  # Its returns are all equal.
        assert solution.estimate.value == pytest.approx(expected)
    else:
        assert_within_stderr(solution.estimate, expected)
    best = mc.exact.control(member.mdp, gamma=member.gamma)
    losses = best.v - best.q[np.arange(len(rows)), solution.greedy[rows]]
    is_suboptimal = losses > 0.01 * np.ptp(best.v)
    is_decided = ~solution.in_doubt[rows]
    assert is_decided.mean() > 0.5
    assert is_suboptimal[is_decided].mean() <= 0.01


@pytest.mark.parametrize(
    ("env", "horizon", "min_value"),
    [
        (perishable.shop, 365, 1270),
        (queues.servers, 1000, -2700),
        (*families.make_cart_pole(), 450),
        (*families.make_mountain_car(), -145),
    ],
    ids=["shop", "queues", "pole", "car"],
)
@pytest.mark.long
def test_control_finds_a_good_policy_with_hidden_state(env, horizon, min_value):
    runs = (mc.control(env, steps=1e6, horizon=horizon, seed=seed) for seed in range(3))
    values = [mc.evaluate(env, x.greedy, horizon=horizon, episodes=500, seed=9).value for x in runs]
    assert np.median(values) > min_value


def test_control_explores_a_python_simulator_without_resuming():
    member = families.make_deep_sea(12)
    env = mc.Simulator(
        **member.simulator.functions,
        actions=2,
        states=144,
        parameters=member.simulator.parameters,
        compiled=False,
    )
    assert member.compute_regret(mc.control(env, steps=3e4, seed=0).greedy) == pytest.approx(0)


def test_control_is_invariant_to_shifted_or_scaled_rewards():
    member = families.make_garnet(30)
    *rest, rewards, terminates = member.simulator.parameters

    def learn_actions(shift, scale):
        parameters = *rest, shift + scale * rewards, terminates
        env = mc.Simulator(
            families.reset_from_table, families.step_from_table, 4, states=30, parameters=parameters
        )
        return mc.control(env, steps=2e5, gamma=0.99, seed=0).greedy.tolist()

    assert learn_actions(0, 1) == learn_actions(-1000, 1) == learn_actions(5, 1e-3)


def test_control_is_reproducible_across_threads_and_stores(tmp_path, monkeypatch):
    monkeypatch.setattr(transitions, "_MIN_PARALLEL_RECORDS", 1)
    call = {"env": families.make_pig(20).simulator, "steps": 3e5}
    stored = [mc.sweep("control", {}, store=tmp_path / "s", **call).result[0] for _ in "ab"]
    assert stored[0] == stored[1] == mc.control(**call, seed=stored[0].seed, threads=1)


def test_untried_actions_leave_their_predecessors_undecided():
    member = families.make_river(40, 0.99)
    solution = mc.control(member.simulator, steps=2000, gamma=0.99, seed=0)
    assert solution.greedy[0] == 0
    assert 0 in solution.undecided
    assert 39 not in solution.undecided  # The data never reach it.


@pytest.mark.parametrize(
    ("member", "method"),
    [(families.make_river(), "epsilon_soft"), (families.make_deep_sea(14), "off_policy")],
)
def test_undecided_states_propagate_under_monte_carlo_methods(member, method):
    best = mc.exact.control(member.mdp, gamma=member.gamma)
    for seed in range(4):
        solution = mc.control(
            member.mdp, method=method, episodes=2e4, gamma=member.gamma, seed=seed
        )
        losses = best.v - best.q[np.arange(len(best.v)), solution.greedy]
        is_suboptimal = losses > 0.01 * np.ptp(best.v)
        assert solution.in_doubt[is_suboptimal].all()


@pytest.mark.parametrize("method", ["model", "exploring_starts"])
def test_tied_actions_are_not_undecided(method):
    env = make_one_state_mdp([(1, 1, True)], [(1, 1, True)], [(1, 0, True)])
    assert mc.control(env, method=method, episodes=1000, seed=0).undecided == []


def test_solution_reports_a_non_terminating_policy():
    cliff = load_gymnasium_mdp("CliffWalking-v1")
    runs = [mc.control(cliff, method="epsilon_soft", episodes=200, seed=seed) for seed in range(8)]
    is_non_terminating = [mc.exact.regret(cliff, run.greedy) == np.inf for run in runs]
    assert any(is_non_terminating)
    assert is_non_terminating == ["never terminate" in repr(run) for run in runs]
    stuck = mc.Simulator(
        lambda rng: 0, lambda s, a, rng: (s, -1.0, False), 2, states=1, compiled=False
    )
    solution = mc.control(stuck, steps=2000, seed=0)
    assert ("never terminate" in solution.reason, solution.estimate.stderr) == (True, np.inf)


@pytest.mark.parametrize(
    "options", [{}, {"method": "off_policy"}, {"batch": 1}, {"step_size": 0.1}]
)
@pytest.mark.parametrize("name", ["Blackjack-v1", "FrozenLake-v1"])
def test_control_honors_a_step_budget_for_every_method(name, options):
    solution = mc.control(load_gymnasium_mdp(name), steps=5e5, gamma=0.95, seed=0, **options)
    assert solution.steps == pytest.approx(5e5, rel=0.05)
    assert_within_stderr(
        solution.estimate, mc.exact.evaluate(load_gymnasium_mdp(name), solution.policy, gamma=0.95)
    )


def test_control_of_a_log_uses_only_logged_actions():
    env = make_one_state_mdp([(1, -2, True)], [(1, -1, True)], [(1, 0, True)])
    solution = mc.control(mc.simulate(env, [[0.5, 0.5, 0]], episodes=99, seed=0))
    assert (solution.greedy_by_label, solution.undecided, solution.estimate) == ({0: 1}, [0], None)


def step_bandit(context, action, rng, probabilities):
    return context, 1.0 * (rng.random() < probabilities[0][context, action]), True


def reset_bandit(rng, probabilities):
    return rng.integers(len(probabilities[0]))


@pytest.mark.parametrize("steps", [1e5, 1e6])
def test_control_finds_every_first_state_and_stratifies_draws(steps):
    probabilities = np.random.default_rng(0).uniform(0.4, 0.6, (300, 2))
    env = mc.Simulator(reset_bandit, step_bandit, 2, states=300, parameters=(probabilities,))
    solution = mc.control(env, steps=steps, seed=0)
    assert solution.q_visits.all()
    z_scores = (solution.q - probabilities) / np.sqrt(
        probabilities * (1 - probabilities) / solution.q_visits
    )
    # Independent draws would give a mean square of 1, with a standard error of sqrt(2 / 600).
    assert np.mean(z_scores**2) < 1 - 4 * np.sqrt(2 / probabilities.size)
    assert_sample_mean(z_scores.ravel(), 0)


def test_resumed_step_draws_later_numbers_independently():
    def step(context, action, rng, probabilities):
        return (
            context,
            1.0 * (rng.random() < 0.5) * (rng.random() < probabilities[0][context, 0]),
            True,
        )

    probabilities = np.random.default_rng(0).uniform(0.2, 0.8, (300, 1))
    env = mc.Simulator(reset_bandit, step, 2, states=300, parameters=(probabilities,))
    solution = mc.control(env, steps=1e6, seed=0)
    assert_within_stderrs(solution.q, solution.q_stderr, probabilities / 2)
    assert_sample_mean((solution.q - probabilities / 2).ravel(), 0)
