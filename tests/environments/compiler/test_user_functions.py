"""Users' estimators and update rules, step sizes, schedules and curves."""

import numpy as np
import pytest
from hypothesis import given, settings

import fastmc as mc
from fastmc.cli import reference_simulators
from fastmc.core import reasons
from problems.small_mdps import (
    BLACKJACK,
    ONE_STATE_LOOP,
    STICK_20,
    UNIFORM_POLICY,
    load_gymnasium_mdp,
    make_random_problem,
)
from tests.common import assert_within_stderrs, seeds

WALK, LAKE = mc.RandomWalk(), load_gymnasium_mdp("FrozenLake-v1")
WALK_VALUES = np.arange(1, 6) / 6


# Sweep seeds hash the names of `_walk` and `td0`, so the statistical tests depend on them.
def _walk(state, action, rng):
    state += 1 if rng.random() < 0.5 else -1
    return state, float(state == 5), state in (-1, 5)


WALKS = {
    "mdp": WALK,
    "compiled": mc.Simulator(lambda rng: 2, _walk, 1, states=5),
    "python": mc.Simulator(lambda rng: 2, _walk, 1, states=5, compiled=False),
}
parametrize_walk = pytest.mark.parametrize("walk", WALKS.values(), ids=WALKS)


def estimate_weighted(episode):
    value = 0.0
    for reward in episode.rewards[::-1]:
        value = reward + episode.gamma * value
    return value, episode.ratios.prod()


def estimate_ordinary(episode):
    value, weight = estimate_weighted(episode)
    return value * weight, 1


def estimate_last_state(episode):
    is_consistent = (episode.next_states[:-1] == episode.states[1:]).all()
    return episode.next_states[-1] if is_consistent else np.nan, 1.0


def td0(learner, episode):
    v = learner.v
    for state, reward, next_state in zip(episode.states, episode.rewards, episode.next_states):  # noqa: B905
        next_value = v[next_state] if next_state >= 0 else 0.0
        v[state] += learner.step_size * (reward + learner.gamma * next_value - v[state])


def q_learning(learner, episode):
    q = learner.q
    for t, next_state in enumerate(episode.next_states):
        pair = episode.states[t], episode.actions[t]
        next_value = q[next_state].max() if next_state >= 0 else 0.0
        q[pair] += learner.step_size * (episode.rewards[t] + learner.gamma * next_value - q[pair])


@settings(max_examples=5, deadline=None, derandomize=True)
@given(seeds)
def test_user_estimators_share_episodes_with_builtin_estimators(seed):
    env, target, behavior = make_random_problem(seed)
    names = {"a": "weighted", "b": estimate_weighted, "c": "ordinary", "d": estimate_ordinary}
    arguments = {"behavior": behavior, "gamma": 0.9, "runs": 3, "seed": seed}
    result = mc.replicate(
        env, target, episodes=[1, 7, 100, 5000], estimator=names, **arguments
    ).estimates
    np.testing.assert_allclose([result["b"], result["d"]], [result["a"], result["c"]], atol=1e-9)


def test_replicate_supports_log_estimators():
    names = [
        "per_decision",
        "weighted_per_decision",
        "doubly_robust",
        estimate_weighted,
        estimate_weighted,
    ]
    arguments = {"behavior": UNIFORM_POLICY, "episodes": [500, 2000], "seed": 0}
    result = mc.replicate(BLACKJACK, STICK_20, runs=40, estimator=names, **arguments)
    assert list(result.mse) == [*names[:3], "estimate_weighted", "estimate_weighted 2"]
    for name in names[1:3]:
        assert_within_stderrs(result.bias[name], result.bias_stderr[name], 0)
    on_policy = mc.replicate(
        BLACKJACK, UNIFORM_POLICY, runs=3, estimator=["ordinary", names[1]], **arguments
    ).estimates
    np.testing.assert_allclose(on_policy[names[1]], on_policy["ordinary"])


def test_user_estimator_matches_builtin_on_log():
    log = mc.simulate(BLACKJACK, UNIFORM_POLICY, episodes=5000, seed=0)
    actual, expected = (
        mc.evaluate(log, STICK_20, estimator=x) for x in (estimate_weighted, "weighted")
    )
    assert (actual.value, actual.stderr) == pytest.approx((expected.value, expected.stderr))
    assert actual.interval(method="bootstrap") == pytest.approx(
        expected.interval(method="bootstrap")
    )
    truncated_log = mc.simulate(WALK, episodes=100, horizon=2, seed=0)
    assert mc.evaluate(
        truncated_log, estimator=estimate_last_state, horizon=2
    ).value == pytest.approx(truncated_log.last_states.mean())


@parametrize_walk
def test_next_state_is_recorded_after_truncation_but_not_termination(walk):
    # After three steps the walk is at 1 or 3, unless it terminated, with probability 1/4.
    result = mc.evaluate(walk, estimator=estimate_last_state, horizon=3, episodes=20_000, seed=0)
    assert_within_stderrs(result.value, result.stderr, 0.75 * 2 - 0.25)
    assert mc.evaluate(walk, estimator=estimate_last_state, episodes=99, seed=0).value == -1


def test_user_estimator_has_infinite_stderr_for_infinite_variance():
    arguments = {"behavior": ONE_STATE_LOOP.uniform_policy(), "episodes": 1e6, "seed": 0}
    assert (
        mc.evaluate(ONE_STATE_LOOP, [0], estimator=estimate_ordinary, **arguments).stderr == np.inf
    )


def test_user_estimator_has_the_low_ess_of_its_reference():
    arguments = {"behavior": [[0.5, 0.5]], "horizon": 60, "episodes": 1000, "seed": 0}
    env = mc.Simulator(lambda rng: 0, lambda s, a, rng: (0, a, False), 2, states=1, compiled=False)
    builtin, user = (
        mc.evaluate(env, [[0.1, 0.9]], estimator=estimator, **arguments)
        for estimator in ("ordinary", estimate_ordinary)
    )
    assert builtin.reason == user.reason == reasons.LOW_ESS


def test_user_estimator_receives_complete_long_episodes():
    walk, arguments = mc.RandomWalk(99), {"episodes": [3000], "runs": 1, "seed": 0}
    result = mc.replicate(walk, estimator=["weighted", lambda e: (e.rewards.sum(), 1)], **arguments)
    assert result.estimates["lambda"] == pytest.approx(result.estimates["weighted"])


def write_to_rewards(episode):
    episode.rewards[0] = 1
    return 0, 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimator": lambda episode: 1.0}, r"must return \(value, weight\)"),
        ({"estimator": lambda: (1, 1)}, r"must take \(episode\)"),
        (
            {"estimator": lambda episode: (episode.reward, 1)},
            "at line .* of test_user_functions.py: .*\n.*'reward'",
        ),
        ({"estimator": lambda episode: (episode.rewards[5], 1)}, "estimator raised IndexError"),
        ({"estimator": lambda episode: (1, -1)}, "a weight that is negative"),
        ({"estimator": lambda episode: (np.random.rand(), 1)}, "seeds do not govern"),
        ({"estimator": write_to_rewards}, "cannot compile estimator"),
        ({"update": lambda learner, episode: learner.v + 1}, "in place"),
        ({"update": lambda learner, episode: learner.v.fill(np.nan)}, "state 0 is NaN"),
        ({"step_size": 2}, "step_size must be from 0 to 1"),
        ({"step_size": lambda n: 1 - n / 50}, "step_size for episode 51"),
        ({"curve": [5, 5]}, "strictly increasing"),
        ({"curve": [1000]}, "each count in curve"),
        ({"initial_values": [1, 2]}, "initial_values must be"),
    ],
)
def test_invalid_user_functions_and_options_raise(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        (mc.evaluate if "estimator" in options else mc.predict)(
            WALK, episodes=99, seed=0, **options
        )


def test_edited_function_invalidates_store(tmp_path):
    def make_scaled_estimator(factor):
        return lambda episode: (factor * episode.rewards.sum(), 1)

    arguments = {"env": WALK, "episodes": 999, "seed": 0, "store": tmp_path / "s.db"}
    values = [
        mc.sweep("evaluate", {}, estimator=make_scaled_estimator(x), **arguments).value[0]
        for x in (1, 100, 1)
    ]
    assert values[0] == values[2] < 1 < values[1]
    sizes = [mc.sweep("predict", {}, step_size=lambda n, x=x: x / n, **arguments) for x in (1, 0.5)]
    assert sizes[0].result[0] != sizes[1].result[0]
    assert len(mc.read_sweep(arguments["store"])) == 4


@pytest.mark.parametrize("visits", ["first", "every"])
def test_constant_step_and_user_update_match_reference(visits):
    log, size = mc.simulate(WALK, episodes=60, seed=0), 0.1
    by_returns, by_td = np.full((2, 5), 0.5)
    for episode in range(len(log)):
        states, rewards = log[episode].pairs.tolist(), log[episode].rewards
        for t in reversed(range(len(states))):
            if visits == "every" or states[t] not in states[:t]:
                by_returns[states[t]] += size * (
                    0.9 ** (len(states) - 1 - t) * rewards[-1] - by_returns[states[t]]
                )
        for state, reward, next_state in zip(states, rewards, [*states[1:], None], strict=True):
            by_td[state] += size * (
                reward + (0 if next_state is None else 0.9 * by_td[next_state]) - by_td[state]
            )
    arguments = {"step_size": size, "initial_values": 0.5, "gamma": 0.9, "visits": visits}
    np.testing.assert_allclose(mc.predict(log, **arguments).v, by_returns)
    learned = mc.predict(log, update=td0, **arguments)
    np.testing.assert_allclose(learned.v, by_td)
    assert np.isnan(learned.q).all()
    assert np.isinf(learned.v_stderr).all()


@parametrize_walk
def test_td_converges_on_every_environment_type(walk):
    arguments = {"update": td0, "step_size": lambda n: 10 / (n + 100), "episodes": 2000, "seed": 0}
    runs = mc.sweep("predict", {}, env=walk, runs=20, initial_values=0.5, **arguments).result
    values = np.array([run.v for run in runs])
    assert_within_stderrs(
        values.mean(axis=0), values.std(axis=0, ddof=1) / 20**0.5 + 1e-3, WALK_VALUES
    )


def test_episode_order_is_independent_of_length():
    predictions = [
        mc.predict(WALK, episodes=200, update=count_steps, curve=[1], seed=k) for k in range(300)
    ]
    lengths = [run.curve.v[0, 0] for run in predictions]
    assert_within_stderrs(np.mean(lengths), np.std(lengths) / 300**0.5, 9)


def count_steps(learner, episode):
    learner.v[0] += len(episode.rewards)


def test_off_policy_constant_step_is_unbiased():
    env, target, behavior = make_random_problem(1)
    arguments = {"behavior": behavior, "estimator": "per_decision", "gamma": 0.5, "step_size": 1e-2}
    runs = mc.sweep(
        "predict", {}, env=env, policy=target, runs=60, episodes=5000, seed=0, **arguments
    )
    values = np.array([run.v for run in runs.result])
    exact, is_frequent = mc.exact.predict(env, target, gamma=0.5).v, runs.result[0].v_visits > 1500
    assert_within_stderrs(
        values.mean(axis=0)[is_frequent],
        values.std(axis=0)[is_frequent] / 60**0.5,
        exact[is_frequent],
    )


def test_visits_are_counted_unless_update_writes_them():
    def read_visits(learner, episode):
        learner.v[:] = learner.visits[:, 0]

    def write_visits(learner, episode):
        learner.visits[2, 0] += 1
        learner.v[:] = learner.visits[:, 0]

    counted, custom = (
        mc.predict(WALK, episodes=50, update=rule, seed=0) for rule in (read_visits, write_visits)
    )
    assert counted.v.tolist() == counted.v_visits.tolist() == custom.v_visits.tolist()
    assert custom.v.tolist() == [0, 0, 50, 0, 0]


@pytest.mark.parametrize("method", ["exploring_starts", "off_policy"])
@pytest.mark.parametrize("environment_type", ["mdp", "compiled"])
@pytest.mark.long
def test_q_learning_solves_frozen_lake(environment_type, method):
    env = LAKE if environment_type == "mdp" else reference_simulators.make_frozen_lake()
    arguments = {"gamma": 0.9, "seed": 0}
    arguments |= {"step_size": lambda n: 300 / (n + 3000), "update": q_learning}
    arguments |= {"epsilon": 0.5} if method == "off_policy" else {}
    result = mc.control(env, episodes=3e5, method=method, **arguments)
    assert mc.exact.regret(LAKE, result.greedy, gamma=0.9) < 0.004  # The optimal value is 0.069.
    assert result == mc.control(env, episodes=3e5, method=method, threads=1, **arguments)


@pytest.mark.parametrize("method", ["exploring_starts", "epsilon_soft", "off_policy"])
@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.long
def test_constant_step_control_solves_simulator(compiled, method):
    def step(state, action, rng):
        return 1, float(action == state), state == 1

    env = mc.Simulator(lambda rng: 0, step, 2, states=2, compiled=compiled)
    epsilon = None if method == "exploring_starts" else 0.2
    result = mc.control(env, episodes=3000, method=method, epsilon=epsilon, step_size=0.02, seed=0)
    assert result.greedy.tolist() == [0, 1]
    assert result.q[0, 0] == pytest.approx(1.9 if method == "epsilon_soft" else 2, abs=0.12)


def test_constant_step_control_distinguishes_truncation_from_termination():
    non_terminating = mc.MDP.from_step(lambda *_: [(1, 0, 1.0, False)], start=0, actions=1)
    options = {"episodes": 999, "gamma": 0.9, "step_size": 0.5, "seed": 0}
    result = mc.control(non_terminating, **options)
    assert (result.q.item(), result.truncated) == (pytest.approx(10), 999)
    assert mc.control(non_terminating, horizon=3, **options).q.item() == pytest.approx(2.71)


def test_optimistic_initial_values_cause_exploration():
    arms = mc.MDP.from_step(lambda _, arm: [(1, None, arm / 10, True)], start=0, actions=10)
    for options in {}, {"step_size": 0.5}:
        arguments = {"method": "epsilon_soft", "epsilon": 0, "initial_values": 5, "seed": 0}
        assert mc.control(arms, episodes=200, **arguments, **options).greedy.tolist() == [9]


@pytest.mark.parametrize(
    "options", [{}, {"batch": 1}, {"batch": 2000}, {"step_size": 0.01}], ids=str
)
def test_control_records_curve_and_follows_epsilon_schedule(options):
    checkpoints = [0, 10, 5000, 40_000]
    arguments = {"method": "epsilon_soft", "episodes": 1e5, "seed": 0}
    result = mc.control(
        BLACKJACK,
        curve=checkpoints,
        epsilon=lambda n: 1.0 if n < 5e4 else 0.02,
        **arguments,
        **options,
    )
    regrets = mc.exact.learning_curve(result)
    assert result.curve.episodes.tolist() == checkpoints
    assert regrets.tolist() == pytest.approx(
        [mc.exact.regret(BLACKJACK, x) for x in result.curve.greedy]
    )
    assert regrets[0] > 3 * regrets[-1]
    assert result.policy.min() == pytest.approx(0.01)
    # The worse arm is pulled in half of the first half, and in 1% of the second.
    bandit = mc.MDP.from_step(lambda _, arm: [(1.0, 0, arm, True)], start=0, actions=2)
    result = mc.control(bandit, epsilon=lambda n: 1.0 if n < 5e4 else 0.02, **arguments, **options)
    assert_within_stderrs(result.q_visits[0, 0] / 1e5, (0.13 / 1e5) ** 0.5, 0.255)


def test_td_beats_monte_carlo_in_example_6_2():
    arguments = {
        "env": WALK,
        "episodes": 100,
        "initial_values": 0.5,
        "curve": range(101),
        "runs": 100,
    }
    grid = {"update": {"MC": None, "TD": td0}, "step_size": [0.04]}
    table = mc.sweep("predict", grid, visits="every", exact=True, seed=0, **arguments)
    curves = mc.exact.learning_curve(table)
    assert curves.shape == (200, 101)
    np.testing.assert_allclose(curves[:, 0], np.std(WALK_VALUES))
    np.testing.assert_allclose(curves[:, -1], table.rmse)
    assert (
        table.groupby("update").rmse.mean()["TD"] < 0.6 * table.groupby("update").rmse.mean()["MC"]
    )
    ax = mc.plots.learning_curve(table)
    assert (len(ax.lines), len(ax.collections)) == (2, 2)


def test_sample_average_prediction_records_curve():
    log = mc.simulate(WALK, episodes=500, seed=0)
    result = mc.predict(log, curve=[0, 20, 500], initial_values=0.5)
    np.testing.assert_allclose(
        result.curve.v, [[0.5] * 5, mc.predict(log[:20]).v, mc.predict(log).v]
    )
    sampled = mc.predict(WALK, episodes=1e6, curve=[100, 1e6], seed=0)
    assert mc.exact.learning_curve(sampled)[-1] < 0.002 < mc.exact.learning_curve(sampled)[0]


def test_user_functions_run_on_dask_workers():
    from distributed import Client

    arguments = {
        "behavior": UNIFORM_POLICY,
        "estimator": estimate_weighted,
        "episodes": 1e5,
        "seed": 0,
    }
    configuration = {"env": WALK, "update": td0, "episodes": 99, "runs": 2, "seed": 0}
    with Client(n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
        assert mc.evaluate(BLACKJACK, STICK_20, client=client, **arguments) == mc.evaluate(
            BLACKJACK, STICK_20, **arguments
        )
        remote = mc.sweep("predict", {}, client=client, **configuration)
    assert remote.result.tolist() == mc.sweep("predict", {}, **configuration).result.tolist()
