"""Labels are never read as positions, and an imported MDP equals its Gymnasium environment."""

import pickle
from collections import defaultdict

import gymnasium
import numpy as np
import pandas as pd
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from hypothesis import given

import fastmc as mc
from problems.small_mdps import (
    BLACKJACK,
    STICK_20,
    UNIFORM_POLICY,
    load_gymnasium_mdp,
    make_one_state_mdp,
    make_random_problem,
)
from tests.common import assert_sample_mean, seeds

SIGNED_ACTIONS = mc.MDP.from_step(
    lambda s, a: [(1, "b", a * (1 if s == "a" else -1), s == "b")], start="a", actions=[-1, 0, 1]
)


def shuffle_table(array, seed, index=None):
    """Return `array` as a pandas table with its rows shuffled and its columns reversed."""
    table = pd.Series(array, index) if array.ndim == 1 else pd.DataFrame(array, index).iloc[:, ::-1]
    return table.sample(frac=1, random_state=seed % 2**31)


@given(seeds)
def test_pandas_arguments_are_read_by_label(seed):
    env, target, behavior = make_random_problem(seed)
    start, greedy = (
        np.random.default_rng(seed).dirichlet(np.ones(len(target))),
        target.argmax(axis=1),
    )
    for policy in target, greedy:
        value = mc.exact.evaluate(
            env, shuffle_table(policy, seed), start=shuffle_table(start, seed)
        )
        assert value == pytest.approx(mc.exact.evaluate(env, policy, start=start))
    expected, log = mc.exact.predict(env, target), mc.simulate(env, behavior, episodes=200, seed=0)
    assert mc.compare(env, target, v=shuffle_table(expected.v, seed)).passed
    assert mc.compare(env, target, q=shuffle_table(expected.q, seed)).passed
    array_value = mc.evaluate(log, target, estimator="doubly_robust", q=expected.q).value
    options = {"estimator": "doubly_robust", "q": shuffle_table(expected.q, seed)}
    assert mc.evaluate(log, shuffle_table(target, seed), **options).value == pytest.approx(
        array_value
    )


def test_pandas_policy_accepts_multi_index_or_range_index():
    index, value = (
        pd.MultiIndex.from_tuples(BLACKJACK.states),
        mc.exact.evaluate(BLACKJACK, STICK_20),
    )
    for policy in (
        shuffle_table(STICK_20, 0, index),
        pd.DataFrame(STICK_20),
        shuffle_table(STICK_20.argmax(1), 0, index),
    ):
        assert mc.exact.evaluate(BLACKJACK, policy) == value
    with pytest.raises(ValueError, match="twice"):
        mc.exact.evaluate(SIGNED_ACTIONS, pd.Series([0, 1, 1], ["a", "b", "b"]))


def test_from_arrays_reads_pandas_by_label():
    P, R = np.tile([0.0, 0, 1], (3, 2, 1)), np.array([[1.0, 2], [3, 4], [0, 0]])
    assert (
        mc.MDP.from_arrays(P, shuffle_table(R, 1), terminal=[2]).digest
        == mc.MDP.from_arrays(P, R, terminal=[2]).digest
    )
    with pytest.raises(ValueError, match="labels of R must be the integers"):
        mc.MDP.from_arrays(P, pd.DataFrame(R, list("abc")), terminal=[2])


def test_greedy_by_label_maps_states_to_actions():
    for result in (
        mc.exact.control(SIGNED_ACTIONS),
        mc.control(SIGNED_ACTIONS, episodes=1000, seed=0),
    ):
        assert result.greedy_by_label == {"a": 1, "b": -1}
        assert result.to_frame().greedy.tolist() == [1, -1]
        assert mc.exact.evaluate(SIGNED_ACTIONS, result.to_frame().set_index("state").greedy) == 2
    with pytest.raises(
        ValueError, match="an array holds indices from 0 to 2, and a dict holds labels"
    ):
        mc.exact.evaluate(SIGNED_ACTIONS, [1, -1])


def test_policy_integer_among_named_actions_is_a_label():
    env = mc.MDP.from_step(lambda _, a: [(1, 0, a == 5, True)], start=0, actions=["wait", 5])
    assert mc.exact.evaluate(env, {0: 5}) == 1
    with pytest.raises(ValueError, match="not an action"):
        mc.exact.evaluate(env, {0: 1})


def test_policy_error_explains_unused_action_column():
    env = mc.MDP.from_step(lambda _, a: [(1, 0, a, True)], start=0, actions=[1, 2, 3])
    for policy in [[0, 0, 1]], {0: [0, 0, 1]}:
        with pytest.raises(ValueError, match=r"its own column, so \[0\] must have a column too"):
            mc.exact.evaluate(env, policy)


def test_from_arrays_rejects_integer_terminal_mask():
    with pytest.raises(ValueError, match=r"repeats one.*bool"):
        mc.MDP.from_arrays(
            np.full((4, 1, 4), 0.25), np.zeros((4, 1)), terminal=np.array([0, 0, 0, 1])
        )


@pytest.mark.parametrize("actions", [2, 3])
def test_from_arrays_layout_selects_axis_order(actions):
    rng = np.random.default_rng(0)
    P, R = rng.dirichlet(np.ones(3), (3, actions)), rng.random((3, actions, 3))
    swapped = mc.MDP.from_arrays(P.swapaxes(0, 1), R.swapaxes(0, 1), layout="actions_first")
    assert swapped.digest == mc.MDP.from_arrays(P, R, layout="states_first").digest
    if actions == 3:
        with pytest.warns(UserWarning, match="can be read in two ways"):
            assert mc.MDP.from_arrays(P, R).digest == swapped.digest


@pytest.mark.parametrize("name", ["start", "time_limit", "natural_pays", "states", "digest"])
def test_mdp_is_immutable(name):
    for env in mc.Blackjack(), pickle.loads(pickle.dumps(BLACKJACK)):
        with pytest.raises(AttributeError, match="cannot be changed"):
            setattr(env, name, None)
        with pytest.raises(AttributeError, match="cannot be changed"):
            delattr(env, name)


def test_episodes_convert_or_reject_arrays():
    log = mc.simulate(BLACKJACK, UNIFORM_POLICY, episodes=100, seed=0)
    valid = {
        name: getattr(log, name) for name in ("ids", "offsets", "pairs", "rewards", "behavior_prob")
    }
    other_dtypes = {
        "offsets": log.offsets.astype(np.int32),
        "pairs": log.pairs.tolist(),
        "rewards": log.rewards.astype(int),
    }
    assert mc.evaluate(mc.Episodes(BLACKJACK, **valid | other_dtypes), STICK_20) == mc.evaluate(
        log, STICK_20
    )
    for name, invalid in [
        ("offsets", log.offsets + 1),
        ("offsets", log.offsets[::-1]),
        ("offsets", log.offsets / 1),
        ("pairs", log.pairs + 400),
        ("ids", log.ids[1:]),
        ("rewards", log.rewards[1:]),
        ("behavior_prob", log.behavior_prob * 0),
    ]:
        with pytest.raises(ValueError, match=name):
            mc.Episodes(BLACKJACK, **valid | {name: invalid})


def test_gymnasium_blackjack_has_reference_values():
    game = load_gymnasium_mdp("Blackjack-v1")
    assert mc.exact.evaluate(game, lambda _: 0) == pytest.approx(-0.1829248, abs=5e-8)
    assert mc.exact.evaluate(game, game.uniform_policy()) == pytest.approx(-0.3941746, abs=5e-8)
    textbook = dict(zip(BLACKJACK.states, STICK_20, strict=True))
    for policy in game.stick_on(20), STICK_20, textbook, lambda state: int(state[0] < 20):
        assert mc.exact.evaluate(game, policy) == pytest.approx(-0.3501111, abs=5e-8)


def sample_gymnasium_log(policy, episodes, **options):
    env, rows = gymnasium.make("Blackjack-v1", **options).unwrapped, []
    env.reset(seed=0)
    for episode in range(episodes):
        (state, _), terminated = env.reset(), False
        while not terminated:
            next_state, reward, terminated, *_ = env.step(action := policy(state))
            rows.append((episode, state, action, reward))
            state = next_state
    return pd.DataFrame(rows, columns=["episode", "state", "action", "reward"])


@pytest.mark.parametrize("options", [{}, {"sab": False}, {"sab": False, "natural": True}], ids=str)
def test_gymnasium_blackjack_matches_rollouts(options):
    def policy(state):
        return int((state[0] + state[1]) % 3 == 0)

    returns = sample_gymnasium_log(policy, 30_000, **options).groupby("episode").reward.sum()
    assert_sample_mean(
        returns, mc.exact.evaluate(load_gymnasium_mdp("Blackjack-v1", **options), policy)
    )


def test_gymnasium_blackjack_accepts_observations_as_labels():
    game, rows = (
        load_gymnasium_mdp("Blackjack-v1"),
        sample_gymnasium_log(lambda state: int(state[0] < 20), 60_000),
    )
    returns = defaultdict(list)
    for state, episode_return in zip(
        rows.state, rows.groupby("episode").reward.transform("sum"), strict=True
    ):
        returns[state].append(episode_return)
    v, visits = ({state: f(samples) for state, samples in returns.items()} for f in (np.mean, len))
    assert mc.compare(game, game.stick_on(20), v=v, visits=visits).passed
    logged = mc.predict(mc.read_episodes(rows, env=game))
    assert logged.v_visits[game.index(("natural", 10))] > 500
    assert mc.compare(game, game.stick_on(20), v=logged.v, visits=logged.v_visits).passed


@pytest.mark.parametrize("method", ["step", "reset"])
def test_from_gymnasium_rejects_overridden_dynamics(method):
    with pytest.raises(ValueError, match="overrides step or reset"):
        mc.MDP.from_gymnasium(type("Lake", (FrozenLakeEnv,), {method: lambda *_: None})())
    assert len(mc.MDP.from_gymnasium(type("Lake", (FrozenLakeEnv,), {})()).states) == 16


@pytest.mark.parametrize("rows", [["SFFFFFFF", "FFFHFFFG"], ["SFF", "FHG"]])
def test_frozen_lake_plot_has_grid_shape(rows):
    optimum = mc.exact.control(mc.MDP.from_gymnasium("FrozenLake-v1", desc=rows), gamma=0.9)
    np.testing.assert_array_equal(optimum.plot().images[0].get_array(), optimum.v.reshape(2, -1))


@pytest.mark.parametrize(
    "make_environments",
    [
        lambda: (mc.Racetrack("S.F", noise=0.1), mc.Racetrack("S.F", noise=0.2)),
        lambda: (
            load_gymnasium_mdp("FrozenLake-v1"),
            load_gymnasium_mdp("FrozenLake-v1", is_slippery=False),
        ),
        lambda: (make_one_state_mdp([(1, 0, True)]), make_one_state_mdp([(1, 1, True)])),
    ],
)
def test_provenance_distinguishes_environments(make_environments):
    first, second = (mc.exact.control(env, gamma=0.9).parameters for env in make_environments())
    assert first != second


def test_error_messages_name_the_argument_to_pass():
    P = np.array([[[0.0, 1]], [[0, 1]]])
    absorbing = mc.MDP.from_arrays(P, [[1], [0]], start=0)
    for call in (
        mc.exact.control,
        lambda e: mc.exact.evaluate(e, [0, 0]),
        lambda e: mc.control(e, episodes=9),
    ):
        with pytest.raises(ValueError, match=r"state 1 is terminal.*terminal="):
            call(absorbing)
    with pytest.raises(ValueError, match=r"-inf.*allowed="):
        mc.MDP.from_arrays(P, [[-np.inf], [0]])
