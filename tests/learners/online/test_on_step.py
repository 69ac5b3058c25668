"""Online updates: `on_step` rules, `update` rules and step sizes."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, strategies

import fastmc as mc
from fastmc.kernels.random.alias import make_alias_sampler, sample_alias
from fastmc.kernels.random.streams import make_root_key, next_bits
from fastmc.kernels.sources.sequential import open_sampler_stream
from problems import control_families as families
from problems.small_mdps import (
    load_gymnasium_mdp,
    make_chain_mdp,
    make_one_state_mdp,
    make_random_problem,
)
from tests.common import assert_sample_mean, assert_within_stderrs, mark_long


def update_sarsa(learner, step):
    next_value = 0.0 if step.next_state < 0 else learner.q[step.next_state, step.next_action]
    td_error = step.reward + learner.gamma * next_value - learner.q[step.state, step.action]
    learner.q[step.state, step.action] += learner.step_size * td_error


def update_q_learning(learner, step):
    q, pair = learner.q, (step.state, step.action)
    next_value = q[step.next_state].max() if step.next_state >= 0 else 0.0
    q[pair] += learner.step_size * (step.reward + learner.gamma * next_value - q[pair])


def update_td(learner, step):
    next_value = 0.0 if step.next_state < 0 else learner.v[step.next_state]
    td_error = step.reward + learner.gamma * next_value - learner.v[step.state]
    learner.v[step.state] += learner.step_size * step.ratio * td_error


def run_reference_loop(env, rule, episodes, seed, epsilon, step_size):
    """Run Sarsa or Q-learning at gamma 1, drawing random words in the kernel's order."""
    stream = open_sampler_stream(make_root_key(seed), 0)
    generator, start_words = (stream[:1], stream[1:2]), stream[2:]
    model, actions = env.model, len(env.actions)
    outcomes = make_alias_sampler(model.offsets.copy(), model.probabilities.copy())
    starts = make_alias_sampler(np.array([0, len(env.start)]), env.start.copy())
    uniform_actions = make_alias_sampler(
        np.arange(0, env.allowed.size + 1, actions), env.uniform_policy().ravel()
    )
    q, returns = np.zeros(env.allowed.shape), []

    def draw_word():
        nonlocal generator
        generator, bits = next_bits(generator)
        return bits[0]

    def choose_action(state):
        best = np.flatnonzero(q[state] == q[state].max())
        action = best[(int(draw_word()) >> 32) * len(best) >> 32] if len(best) > 1 else best[0]
        explores = int(draw_word()) >> 11 < epsilon * 2.0**53
        return (
            int(sample_alias(uniform_actions, state, draw_word())) % actions if explores else action
        )

    for _ in range(episodes):
        state, bits = int(sample_alias(starts, 0, start_words[0])), start_words[1]
        start_words = draw_word(), draw_word()
        action, total = choose_action(state), 0.0
        while state >= 0:
            outcome = int(sample_alias(outcomes, state * actions + action, bits))
            next_state, reward = model.successors[outcome], model.rewards[outcome]
            next_action, next_value = -1, 0.0
            if next_state >= 0 and rule is update_sarsa:
                next_action = choose_action(next_state)
                next_value = q[next_state, next_action]
            elif next_state >= 0:
                next_value = q[next_state].max()
            q[state, action] += step_size * (reward + next_value - q[state, action])
            if next_state >= 0 and rule is update_q_learning:
                next_action = choose_action(next_state)
            state, action, total = next_state, next_action, total + reward
            bits = draw_word() if state >= 0 else None
        returns.append(total)
    return q, returns


@pytest.mark.parametrize("rule", [update_sarsa, update_q_learning])
@pytest.mark.parametrize("seed", range(4))
def test_on_step_matches_a_reference_loop_on_the_same_random_numbers(seed, rule):
    env = make_random_problem(seed, integer_rewards=True)[0]
    call = {"episodes": 60, "seed": seed, "epsilon": 0.2, "step_size": 0.5}
    result = mc.control(env, on_step=rule, curve=[20, 60], **call)
    q, returns = run_reference_loop(env, rule, **call)
    np.testing.assert_array_equal(result.q, np.where(result.q_visits, q, np.nan))
    assert result.curve.returns == pytest.approx([np.mean(returns[:20]), np.mean(returns[20:])])
    assert result.curve.steps[-1] == result.steps == result.q_visits.sum()


@pytest.mark.long
def test_on_step_learns_alike_on_an_mdp_and_both_simulator_backends():
    member = families.make_windy_gridworld()
    python_simulator = mc.Simulator(
        **member.simulator.functions,
        actions=4,
        states=70,
        parameters=member.simulator.parameters,
        compiled=False,
    )
    call = {"on_step": update_sarsa, "episodes": 10, "step_size": 0.5, "curve": [10]}

    def count_steps(env, runs):
        return np.array([mc.control(env, seed=x, **call).curve.steps[0] for x in range(runs)])

    expected = count_steps(member.mdp, 400).mean()
    assert_sample_mean(count_steps(member.simulator, 20), expected)
    assert_sample_mean(count_steps(python_simulator, 8), expected)


def test_on_step_breaks_ties_at_random():
    env = make_one_state_mdp(*[[(1, 0, True)]] * 3)
    result = mc.control(
        env, on_step=update_sarsa, epsilon=0, initial_values=0, episodes=3000, seed=0
    )
    assert np.abs(result.q_visits - 1000).max() < 4 * (3000 * 2 / 9) ** 0.5


def test_on_step_td_prediction_converges_on_and_off_policy():
    env, target, behavior = make_random_problem(2)
    call = {"on_step": update_td, "step_size": lambda n: 30 / (n + 100), "gamma": 0.9}
    expected = mc.exact.predict(env, target, gamma=0.9).v
    for behavior_policy in None, behavior:
        result = mc.predict(env, target, behavior=behavior_policy, episodes=3e5, seed=0, **call)
        assert np.abs(result.v - expected).max() < 0.05  # The last steps of 1e-4 leave about 0.01.
    assert result.curve.steps[-1] == result.v_visits.sum()


def test_on_step_results_are_stored_and_errors_name_the_rule(tmp_path):
    env = make_random_problem(0)[0]
    call = {"env": env, "on_step": update_sarsa, "episodes": 99, "runs": 3, "store": tmp_path / "s"}
    first, cached = (mc.sweep("control", {"epsilon": [0.1, 0.3]}, **call) for _ in "ab")
    assert first.result.tolist() == cached.result.tolist()
    with pytest.raises(ValueError, match="pass update= or on_step=, not both"):
        mc.control(env, on_step=update_sarsa, update=update_sarsa, episodes=9)

    def update_out_of_bounds(learner, step):
        learner.q[step.state + 99, 0] = 1

    with pytest.raises(ValueError, match="the on_step raised IndexError"):
        mc.control(env, on_step=update_out_of_bounds, episodes=9)


def test_learning_curve_plots_training_returns_and_infinite_regret():
    cliff, counts = mc.MDP.from_gymnasium("CliffWalking-v1"), [5, 30, 60, 300]
    call = {"on_step": update_q_learning, "step_size": 0.5, "episodes": 300, "curve": counts}
    runs = [mc.control(cliff, seed=seed, **call) for seed in range(9)]
    returns = mc.plots.learning_curve(runs, show="returns").lines[0].get_ydata()
    assert returns == pytest.approx(np.mean([run.curve.returns for run in runs], axis=0))
    steps = mc.plots.learning_curve(runs[0], show="steps").lines[0]
    assert (list(steps.get_xdata()), list(steps.get_ydata())) == (list(runs[0].curve.steps), counts)
    regrets = mc.exact.learning_curve(runs)
    assert np.isinf(regrets).any()
    assert list(mc.plots.learning_curve(runs).lines[0].get_ydata()) == list(np.sort(regrets, 0)[4])


def assert_matches_reference(samples, expected, expected_stderr):
    stderr = np.hypot(np.std(samples, ddof=1) / len(samples) ** 0.5, expected_stderr)
    assert_within_stderrs(np.mean(samples), stderr, expected)


def step_windy(state, action, rng):
    """Sutton and Barto's Example 6.5."""
    row, column = divmod(state, 10)
    row += (-1, 1, 0, 0)[action] - (0, 0, 0, 1, 1, 1, 2, 2, 1, 0)[column]
    next_state = min(max(row, 0), 6) * 10 + min(max(column + (0, 0, -1, 1)[action], 0), 9)
    return next_state, -1.0, next_state == 37


@cache
def make_windy(kind):
    if kind == "mdp":
        return mc.MDP.from_step(
            lambda state, action: [(1, *step_windy(state, action, None))], start=30, actions=4
        )
    return mc.Simulator(lambda rng: 30, step_windy, 4, states=70, compiled=kind == "compiled")


def test_on_step_first_windy_episode_has_the_reference_length():
    keywords = {"on_step": update_sarsa, "step_size": 0.1, "episodes": 1}
    runs = [mc.control(make_windy("mdp"), seed=seed, **keywords) for seed in range(500)]
    assert not any(run.truncated for run in runs)
    assert_matches_reference([run.steps for run in runs], 1398, 27)


@pytest.mark.parametrize("kind", ["mdp", mark_long("compiled"), "python"])
def test_on_step_discount_does_not_truncate_an_episodic_problem(kind):
    run = mc.control(make_windy(kind), on_step=update_q_learning, gamma=0.5, episodes=3, seed=0)
    assert run.truncated == 0
    assert run.curve.steps[-1] > 1000  # The discount is negligible after 40 steps.


def test_on_step_truncates_a_policy_that_never_terminates():
    continuing = make_one_state_mdp([(1, 1, False)])
    run = mc.control(continuing, on_step=update_q_learning, gamma=0.5, episodes=10, seed=0)
    assert (run.truncated, run.steps < 1000) == (10, True)
    # Only the first episode that fails to terminate runs to the limit of 10 million steps.
    looping = make_one_state_mdp([(1, 1, False)], [(1, 0, True)])
    keywords = {"gamma": 0.5, "epsilon": 0, "initial_values": [[1, 0]], "episodes": 10}
    run = mc.control(looping, on_step=update_q_learning, seed=0, **keywords)
    assert (run.truncated, 1e7 < run.steps < 1e7 + 1000) == (10, True)


@pytest.mark.long
def test_on_step_q_learning_on_the_cliff_has_the_reference_return():
    keywords = {"on_step": update_q_learning, "step_size": 0.5, "episodes": 100, "curve": [100]}
    runs = (
        mc.control(load_gymnasium_mdp("CliffWalking-v1"), seed=seed, **keywords)
        for seed in range(3000)
    )
    assert_matches_reference([run.curve.returns[0] for run in runs], -80.7, 0.15)


def step_wall(state, action, rng):
    """Action 0 stays in the state, and action 1 terminates."""
    return 0, -1.0, action == 1


def update_sarsa_by_unpacking(learner, step):
    state, action, reward, _, next_state, next_action = step
    next_value = learner.q[next_state, next_action] if next_state >= 0 else 0.0
    learner.q[state, action] += learner.step_size * (reward + next_value - learner.q[state, action])


@pytest.mark.parametrize("kind", ["mdp", mark_long("compiled"), "python"])
@pytest.mark.parametrize(
    ("rule", "length"),
    [(update_q_learning, 2), (update_sarsa, 3), mark_long(update_sarsa_by_unpacking, 3)],
)
def test_on_step_draws_the_next_action_first_only_if_the_rule_reads_it(kind, rule, length):
    """One update makes action 1 greedy. Sarsa has by then drawn action 0 a second time."""
    env = make_one_state_mdp([(1, -1, False)], [(1, -1, True)])
    if kind != "mdp":
        env = mc.Simulator(lambda rng: 0, step_wall, 2, states=1, compiled=kind == "compiled")
    keywords = {"epsilon": 0, "initial_values": [[0, -0.1]], "step_size": 0.5, "episodes": 1}
    assert mc.control(env, on_step=rule, seed=0, **keywords).curve.steps.tolist() == [length]


def test_on_step_learns_from_a_truncated_step_if_it_needs_no_next_action():
    log = mc.simulate(make_chain_mdp(3), [0, 0, 0], episodes=1, horizon=1, seed=0)
    values = mc.predict(log, on_step=update_td, step_size=0.5, initial_values=2.0)
    assert values.v[0] == 2.5


def update_first_step(learner, episode):
    learner.q[episode.states[0], episode.actions[0]] += episode.rewards[0]


ONLINE_RULES = [{"on_step": update_q_learning}, {"update": update_first_step}, {"step_size": 0.5}]


@pytest.mark.parametrize("keywords", ONLINE_RULES, ids=lambda keywords: next(iter(keywords)))
def test_online_values_of_unvisited_states_are_nan(keywords):
    env = make_chain_mdp(4, reward=-1.0)
    keywords = keywords | {"start": 2, "episodes": 50, "seed": 0}
    solution = mc.control(env, method="epsilon_soft", **keywords)
    for result in solution, mc.predict(env, env.uniform_policy(), **keywords):
        assert np.isnan(result.v).tolist() == [True, True, False, False]
        assert np.isnan(result.q).tolist() == (result.q_visits == 0).tolist()
    assert mc.plots.grid_values(solution).images[0].get_array().mask.sum() == 2
    optimistic = mc.control(env, method="epsilon_soft", initial_values=9, **keywords)
    assert np.isnan(optimistic.v[:2]).all()
    resumed = mc.control(env, method="epsilon_soft", initial_values={0: -4}, **keywords)
    np.testing.assert_allclose(resumed.v[:2], [-4, np.nan])


def test_step_size_gives_no_value_to_a_state_visited_only_after_the_horizon():
    """Steps past the recorded ones complete earlier returns, and are not learned from."""
    env = mc.Simulator(
        lambda rng: 0, lambda t, action, rng: (t + 1, -1.0, False), 1, states=99, compiled=False
    )
    run = mc.control(env, method="epsilon_soft", step_size=1, horizon=9, episodes=2, seed=0)
    assert set(run.v[~np.isnan(run.v)]) == {-9}


@pytest.mark.parametrize("keywords", ONLINE_RULES, ids=lambda keywords: next(iter(keywords)))
@given(strategies.integers(1, 3000), strategies.sampled_from([None, 20]))
def test_online_steps_is_an_exact_budget(keywords, steps, horizon):
    if "step_size" in keywords:  # A horizon would compile another kernel.
        horizon = None
    keywords = keywords | {"method": "epsilon_soft", "horizon": horizon, "seed": steps}
    run = mc.control(make_windy("mdp"), steps=steps, **keywords)
    assert run.steps == run.q_visits.sum() == steps


@pytest.mark.parametrize("kind", [mark_long("compiled"), "python"])
def test_on_step_budget_truncates_a_simulator_episode(kind):
    run = mc.control(make_windy(kind), on_step=update_q_learning, gamma=0.5, steps=12, seed=0)
    assert (run.episodes, run.truncated, len(run.curve)) == (1, 1, 0)
    assert run.q_visits.sum() == 12
    assert (run.q[run.q_visits > 0] < 0).all()


def test_online_steps_budget_counts_real_episodes():
    """Each episode has 10 steps, so the budget truncates episode 101."""
    keywords = {"on_step": update_q_learning, "steps": 1005, "curve": [1, 100, 101, 500], "seed": 0}
    epsilons = [1 - episode / 200 for episode in range(102)]
    run = mc.control(
        make_chain_mdp(10),
        epsilon=lambda n: epsilons[n],
        step_size=lambda n: 1 - n / 150,
        **keywords,
    )
    assert (run.episodes, run.truncated, run.steps) == (101, 1, 1005)
    assert (run.curve.episodes.tolist(), run.curve.steps.tolist()) == ([1, 100], [10, 1000])
    assert run.curve.returns.tolist() == [10, 10]
    assert run.policy.min() == pytest.approx(epsilons[101] / 2)
    with pytest.raises(ValueError, match="step_size for episode 51"):
        mc.control(make_chain_mdp(10), step_size=lambda n: 1 - n / 50, **keywords)


def test_learning_curve_keeps_the_counts_that_every_run_reached():
    keywords = {"on_step": update_q_learning, "curve": [10, 20, 30], "seed": 0}
    runs = [mc.control(make_chain_mdp(10), steps=steps, **keywords) for steps in (250, 400)]
    assert mc.exact.learning_curve(runs).shape == (2, 2)
    assert list(mc.plots.learning_curve(runs, show="returns").lines[0].get_xdata()) == [10, 20]
