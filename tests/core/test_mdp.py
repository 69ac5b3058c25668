"""The MDP constructors, and the built-in environments."""

import gymnasium
import numpy as np
import pytest
from scipy import sparse

import fastmc as mc
from problems.small_mdps import load_gymnasium_mdp
from tests.common import assert_sample_mean, assert_within_stderr

P = np.array([[[0.5, 0.5, 0], [0, 0.2, 0.8]], [[0.1, 0, 0.9], [1, 0, 0]], [[0, 0, 1], [0, 0, 1]]])
R = np.arange(18.0).reshape(P.shape)


def with_entry(array, index, value):
    """Return a copy of `array` with `value` at `index`."""
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    "arrays",
    [
        (P.astype(np.float32), R),
        (P.tolist(), R.tolist()),
        (P, (P * R).sum(axis=2)),
        (sparse.coo_array(P), sparse.coo_array(R)),
        (sparse.csr_matrix(P.reshape(6, 3)), R),
        ([sparse.csr_array(P[:, action]) for action in (0, 1)], R),
    ],
)
def test_from_arrays_layouts_solve_bellman_equation(arrays):
    env = mc.MDP.from_arrays(*arrays, start=0, terminal=[2])
    v = np.linalg.solve(np.eye(2) - P.mean(axis=1)[:2, :2], (P * R).sum(axis=2).mean(axis=1)[:2])
    np.testing.assert_allclose(mc.exact.predict(env, env.uniform_policy()).v, [*v, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"P": P.transpose(1, 0, 2)}, r"axes \(states, actions, states\).*transpose\(1, 0, 2\)"),
        ({"P": P.transpose(2, 1, 0)}, "probabilities for action"),
        ({"P": with_entry(P, (1, 0, 0), 0.2)}, "action 0 in state 1 sum to 1.1"),
        ({"P": with_entry(P, (1, 0), [-0.1, 0.2, 0.9])}, "action 0 in state 1 include a negative"),
        ({"P": with_entry(P, (1, 1, 0), np.nan)}, "action 1 in state 1 include NaN"),
        ({"R": with_entry(R, (1, 0, 2), np.nan)}, "action 0 in state 1 is NaN"),
        ({"R": np.zeros((2, 3))}, "R must have the axes"),
        ({"terminal": [3]}, "a terminal state must be"),
        ({"start": 7}, "7 is not a state"),
        ({"start": [0.5, 0.5]}, "2 probabilities for 3 states"),
    ],
)
def test_from_arrays_rejects_invalid_arrays(arguments, message):
    with pytest.raises(ValueError, match=message):
        mc.MDP.from_arrays(**{"P": P, "R": R, "terminal": [2]} | arguments)


def test_from_step_keeps_outcomes_with_different_rewards():
    outcomes = [(0.25, "a", 1, True), (0.5, "a", -1, True), (0.25, "a", 1, True)]
    env = mc.MDP.from_step(lambda *_: outcomes, start="a", actions=["go"])
    assert env.outcomes("a", "go") == [(0.5, "a", 1.0, True), (0.5, "a", -1.0, True)]
    assert mc.exact.diagnose(env, [0]).variance["ordinary"] == 1


def test_from_step_allows_state_dependent_actions():
    env = mc.MDP.from_step(
        lambda remaining, taken: [(1, remaining - taken, taken * taken, False)],
        start=3,
        actions=lambda remaining: range(1, min(remaining, 2) + 1),
    )
    optimum = mc.exact.control(env)
    assert optimum.v.tolist() == [0, 1, 4, 5]
    assert np.isnan(optimum.q[1, env.action_index(2)])
    assert mc.control(env, episodes=1000, seed=0).v.tolist() == [0, 1, 4, 5]


def test_from_step_stops_at_max_states():
    with pytest.raises(ValueError, match="max_states=5,000"):
        mc.MDP.from_step(lambda s, _: [(1, s + 1, 0, False)], start=0, actions=1, max_states=5000)


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        ([(0.5, 0, 0, True)], "action 0 in state 0 sum to 0.5"),
        ([(1, 0, np.nan, True)], "action 0 in state 0 is NaN"),
        ([(1, 0, 0)], "must each be"),
        ([(1, [0], 0, False)], "hashable"),
        ([], "sum to 0"),
    ],
)
def test_from_step_rejects_invalid_outcomes(outcomes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mc.MDP.from_step(lambda *_: outcomes, start=0, actions=1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FrozenLake-v1", {}),
        ("FrozenLake8x8-v1", {}),
        ("CliffWalking-v1", {"max_episode_steps": 30}),
        ("CliffWalking-v1", {"max_episode_steps": 30, "is_slippery": True}),
        ("Taxi-v4", {"max_episode_steps": 20}),
        ("Taxi-v4", {"max_episode_steps": 20, "is_rainy": True}),
    ],
)
def test_from_gymnasium_matches_rollouts(name, options):
    original = gymnasium.make(name, **options)
    env, rng, returns = mc.MDP.from_gymnasium(original), np.random.default_rng(0), []
    optimum = mc.exact.control(env, gamma=0.99)
    original.reset(seed=0)
    for _ in range(1500):
        state, total, done = original.reset()[0], 0, False
        while not done:
            explores = rng.random() < 0.1
            action = rng.integers(len(env.actions)) if explores else optimum.greedy[state]
            state, reward, terminated, truncated, _ = original.step(int(action))
            total, done = total + reward, terminated or truncated
        returns.append(total)
    policy = 0.9 * optimum.policy + 0.1 * env.uniform_policy()
    exact = mc.exact.evaluate(env, policy, horizon=env.time_limit)
    assert_sample_mean(returns, exact)
    assert_within_stderr(
        mc.evaluate(env, policy, horizon=env.time_limit, episodes=1e6, seed=0), exact
    )


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (lambda: gymnasium.make("Taxi-v4", fickle_passenger=True), "fickle"),
        (lambda: gymnasium.wrappers.ClipReward(gymnasium.make("Taxi-v4"), 0, 1), "ClipReward"),
        (lambda: "CartPole-v1", "no P table"),
        (lambda: "Nothing-v0", "cannot make"),
    ],
)
def test_from_gymnasium_rejects_non_tabular_environments(make_env, message):
    with pytest.raises(ValueError, match=message):
        mc.MDP.from_gymnasium(make_env())


def test_time_limit_comes_from_spec():
    limits = [
        load_gymnasium_mdp(name).time_limit
        for name in ("FrozenLake-v1", "Taxi-v4", "CliffWalking-v1")
    ]
    assert [*limits, mc.Racetrack().time_limit] == [100, 200, None, 1000]


def test_racetrack_matches_analytic_values():
    track = mc.Racetrack("S..F", noise=0)  # Moves of 1 and 2 cells reach the finish.
    assert track.start @ mc.exact.control(track).v == -2
    assert track.outcomes((0, 1, 0, 1), (1, 0)) == [(1.0, (0, 0, 0, 0), -1.0, False)]
    assert track.outcomes((0, 0, 0, 0), (0, 0)) == []  # The car may not stay at rest.
    noisy = mc.Racetrack("SF", noise=0.25)
    assert noisy.start @ mc.exact.control(noisy).v == pytest.approx(-4 / 3)


def test_racetrack_walls_block_motion():
    with pytest.raises(ValueError, match="finish cannot be reached"):
        mc.Racetrack("S.....#F")


@pytest.mark.parametrize(
    ("text", "message"), [("S..", "'F'"), ("S.F\n..", "row 2"), ("S.xF", "'x'"), ("oval", "one of")]
)
def test_racetrack_rejects_invalid_maps(text, message):
    with pytest.raises(ValueError, match=message):
        mc.Racetrack(text)
