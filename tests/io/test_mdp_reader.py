"""`read_mdp` and `MDP.to_csv`."""

import enum
import json
from functools import cache

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given, settings, strategies

import fastmc as mc
from fastmc.cli import main
from problems.small_mdps import BLACKJACK, load_gymnasium_mdp
from tests.common import ROOT

INPUTS = ROOT / "tests" / "data" / "inputs"
HEADER = "state,action,next_state,probability,reward\n"


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, **options):
        (tmp_path / "mdp.csv").write_text(text)
        return mc.read_mdp(tmp_path / "mdp.csv", **options)

    return read_text


def assert_round_trip(env, path):
    env.to_csv(path)
    restored = mc.read_mdp(path)
    assert (list(restored.states), list(restored.actions)) == (list(env.states), list(env.actions))
    assert restored.digest == env.digest  # Outcomes, start, terminal states and time limit.
    assert np.array_equal(restored.next_states, env.next_states)


def test_read_mdp_reads_a_transition_list():
    env = mc.read_mdp(INPUTS / "transition-list.csv")
    assert mc.exact.predict(env, gamma=0.5).v == pytest.approx([0.9 / 0.55, 0])


def test_read_mdp_normalizes_a_rounded_matrix():
    env = mc.read_mdp(INPUTS / "rounded-matrix.csv", start=1, time_limit=9)
    assert (len(env.actions), env.start.tolist(), env.time_limit) == (1, [0, 1, 0], 9)
    assert env.model.probabilities == pytest.approx([1 / 3] * 3 + [0.5, 0.5, 1], abs=1e-15)
    assert not env.model.rewards.any()


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("0.75,0.25\n0,1\n", [0, 1]),
        ("dry,wet\n3/4,1/4\n,1\n", ["dry", "wet"]),
        ("Weather\n\n,wet,dry\ndry,25%,75%\nwet,1,0\n", ["dry", "wet"]),
        ("from;dry;wet\ndry;.75;.25\nwet;0;1\n", ["dry", "wet"]),
        ('"dry" "wet"\n"dry" 0.75 0.25\n"wet" 0 1\n', ["dry", "wet"]),
        (",V1,V2\n1,0.75,0.25\n2,0,1\n", [1, 2]),
    ],
)
def test_read_mdp_reads_matrix_labels(read_text, text, labels):
    env = read_text(text)
    assert list(env.states) == labels
    outcomes = {next_state: p for p, next_state, *_ in env.outcomes(labels[0], 0)}
    assert outcomes == dict(zip(labels, [0.75, 0.25], strict=True))


def test_read_mdp_reads_a_matrix_with_decimal_commas_or_in_a_frame(read_text):
    expected = read_text("0.75,0.25\n0.5,0.5\n").digest
    assert read_text("0,75;0,25\n0,5;0,5\n", decimal=",").digest == expected
    assert mc.read_mdp(pd.DataFrame([[0.75, 0.25], [0.5, 0.5]])).digest == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "a,x,a,0.5,1\na,x,b,0.4,1\n", "action 'x' in state 'a' sum to 0.9, not 1"),
        (HEADER + "a,x,a,0.3333,1\na,x,b,0.6657,1\n", "sum to 0.999, not 1"),
        (HEADER + "a,x,a,-0.5,1\na,x,b,1.5,1\n", "row 1: the probability must be from 0 to 1"),
        (HEADER + "a,x,a,1,\n", "row 1: the reward is missing"),
        (HEADER + "a,x,NA,1,1\n", "row 1: the next_state is missing"),
        (HEADER + "a,x\n", "row 1: the next_state is missing"),
        (HEADER + "low,x,Low,1,1\n", "row 1: the state is spelled both 'low' and 'Low'"),
        (HEADER + "a,x,a,1,1\nSource: a survey\n", "row 2: the action is missing"),
        (",a,b\na,0.5,half\nb,0,1\n", "row 1: the probability 'half' is not a number"),
        ("from,to,p,cost\na,b,1,5\n", r"no column 'reward'; if it is one of \['cost'\]"),
        ("from,to,start\na,a,0.5\na,b,1\n", "state 'a' has two start probabilities"),
        ("0.9,0.5\n0.1,0.5\n", "transpose it"),
        ("0.5,0.5\n0,0\n", "row 2: the probabilities sum to 0"),
        ("state,action,reward\na,x,1\nb,x,1\n", "no column 'next_state'.*nor .* a square matrix"),
    ],
)
def test_read_mdp_reports_invalid_input(read_text, text, message):
    with pytest.raises(ValueError, match=message):
        read_text(text)


@pytest.mark.parametrize(
    "make_env",
    [
        lambda: BLACKJACK,
        lambda: load_gymnasium_mdp("FrozenLake-v1"),
        lambda: mc.RandomWalk().limited(3),
    ],
    ids=["blackjack", "lake", "walk"],
)
def test_to_csv_round_trips_built_in_mdps(make_env, tmp_path):
    assert_round_trip(make_env(), tmp_path / "mdp.csv")


scalar_labels = strategies.integers(-3, 2**70) | strategies.sampled_from(
    ["=1+1", "-x", "007", "7", "true", "a,b", 'say "hi"', " x", "", "NA", "ab", "Ab", "a\nb", 0.5]
)
label_lists = strategies.lists(
    scalar_labels | strategies.tuples(scalar_labels, scalar_labels),
    min_size=1,
    max_size=5,
    unique=True,
)


@pytest.mark.filterwarnings("ignore:the state is spelled both")
@settings(max_examples=15)
@given(label_lists, label_lists, strategies.integers(0, 2**32))
def test_to_csv_round_trips_any_labels(tmp_path_factory, states, actions, seed):
    rng = np.random.default_rng(seed)

    @cache
    def list_outcomes(state, action):
        next_states = [states[index] for index in rng.integers(len(states), size=2)]
        rewards, terminated = rng.normal(size=2), rng.random(2) < 0.3
        return list(zip(rng.dirichlet([1, 1]), next_states, rewards, terminated, strict=True))

    @cache
    def list_actions(state):
        return [x for x in actions if rng.random() < 0.6] or actions[-1:] * (state == states[0])

    env = mc.MDP.from_step(list_outcomes, start={states[0]: 1}, actions=list_actions, time_limit=7)
    assert_round_trip(env, path := tmp_path_factory.mktemp("mdp") / "mdp.csv")
    cells = pd.read_csv(path, dtype=str)[["state", "action", "next_state"]].stack().dropna()
    assert not cells.str.match(r"[=+@]|-\D").any()


def test_to_csv_rejects_a_label_that_would_change(tmp_path):
    state = enum.Enum("Level", "LOW").LOW
    env = mc.MDP.from_step(lambda *_: [(1, state, 0, True)], start=state, actions=1)
    with pytest.raises(ValueError, match=r"cannot write the state <Level\.LOW"):
        env.to_csv(tmp_path / "mdp.csv")


def test_cli_accepts_an_mdp_file(tmp_path):
    path = str(INPUTS / "transition-list.csv")
    options = ["--gamma=0.5", "--start=0", "--episodes=100", "--json"]
    result = CliRunner().invoke(main, ["evaluate", path, *options])
    assert json.loads(result.stdout)["exact"] == pytest.approx(0.9 / 0.55)
    assert "would replace" in CliRunner().invoke(main, ["control", path, "--out", path]).stderr
    assert "No such file" in CliRunner().invoke(main, ["predict", f"{tmp_path}/x.csv"]).stderr
