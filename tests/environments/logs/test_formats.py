"""Logs written by other programs: flags, column aliases, encodings, formats and arrays."""

import json
import pickle
from dataclasses import replace

import duckdb
import gymnasium
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from hypothesis import given, settings

import fastmc as mc
from fastmc.cli import main
from problems.small_mdps import BLACKJACK, STICK_20, load_gymnasium_mdp, make_random_problem
from tests.common import ROOT, seeds

INPUTS = ROOT / "tests" / "data" / "inputs"
HEADER = "episode,state,action,reward\n"
BANDIT_COLUMNS = {"state": "slot", "action": "item", "reward": "click", "episode": None}


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="log.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_file


@pytest.mark.parametrize(
    ("name", "options", "episodes", "value"),
    [
        ("appended-wider-header.csv", {}, 4, 1),
        ("appended-same-header.csv", {}, 4, 1),
        ("restarted-episodes.csv", {}, 4, 2),
        ("restarted-episodes.csv", {"columns": {"done": None}}, 4, 2),
        ("done-flags.csv", {}, 4, 2),
        ("done-flags.csv", {"columns": {"episode": "terminated"}}, 4, 2),
        ("target-probability.csv", {}, 2, 0.9),
        ("windows-csv-writer.csv", {}, 2, 2),
        ("mixed-line-ends.csv", {}, 2, 2),
        ("excel.xlsx", {}, 2, 2),
        ("final-observation.csv", {}, 2, 2),
        ("excel-utf16.txt", {"encoding": "utf-16"}, 2, 2),
        ("excel-cp1252.csv", {"encoding": "cp1252"}, 2, 2),
        ("r-write-csv2.csv", {"decimal": ","}, 2, 2),
        ("batches.json", {}, 3, 2),
        ("batches.json", {"columns": {"episode": "eps_id", "state": "obs"}}, 3, 2),
        ("bandit-no-episode.csv", {"columns": BANDIT_COLUMNS}, 5, 0.6),
        ("blackjack-low-sums.csv", {"env": load_gymnasium_mdp("Blackjack-v1")}, 2, 1),
    ],
)
def test_read_episodes_reads_each_input_file(name, options, episodes, value):
    log = mc.read_episodes(INPUTS / name, **options)
    assert (len(log), mc.evaluate(log).value) == (episodes, pytest.approx(value))
    assert log.truncated.sum() == (name == "done-flags.csv")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("r-na-episode.csv", "row 2: the episode is missing"),
        ("excel-utf16.txt", "can't decode byte 0xff in position 0.*pass encoding="),
        ("excel-cp1252.csv", "can't decode byte 0xe9.*pass encoding="),
        ("r-write-csv2.csv", "row 1: .*decimal=','"),
    ],
)
def test_read_episodes_errors_name_the_required_option(name, message):
    with pytest.raises(ValueError, match=message) as error:
        mc.read_episodes(INPUTS / name)
    output = CliRunner().invoke(main, ["estimate", str(INPUTS / name)]).stderr
    assert ("=" in output, "--" in output) == (False, "=" in str(error.value))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (pickle.dumps([1]), "can't decode byte 0x80.*is read as CSV unless"),
        (HEADER + '0,"a,go,1\n1,b,go,1\n2,c",go,1\n', "field on line 2 spans lines 2-4"),
        (HEADER + '0,"a,go,1\n1,b,go,1\n', "line 2 .*unexpected end of data.*unmatched quote"),
        (HEADER + "0,a,go,1\n0,b,,\n0,c,go,1\n", "row 2: the action is missing"),
        (HEADER + "0,a,go,1\n1,None,go,1\n", "row 2: the state is missing"),
        (HEADER + "0,a,go,1\n1,a,go,(1.0)\n", r"row 2: the reward '\(1.0\)' is not a number"),
        ("state,action,reward\na,go,1\n", "'episode': None"),
        ("state,action,reward,done\na,go,1,2\n", "row 1: the done flag 2"),
        (
            "state,action,reward,next_state,done\na,go,1,b,0\nb,go,1,a,0\nc,go,1,d,1\n",
            "row 2: the next_state",
        ),
    ],
    ids=range(9),
)
def test_read_episodes_reports_malformed_content(write_file, content, message):
    with pytest.raises(ValueError, match=message):
        mc.read_episodes(write_file(content))


def test_read_episodes_merges_only_equivalent_labels(write_file, tmp_path):
    assert mc.read_episodes(INPUTS / "numpy-repr-states.csv").states == ((0, 0), (0, 1))
    assert len(mc.read_episodes(INPUTS / "accents-two-ways.csv").states) == 1
    assert mc.read_episodes(write_file(HEADER + '0,[1 2],0,1\n1,"array([1, 2])",0,1\n')).states == (
        (1, 2),
    )
    assert set(mc.read_episodes(write_file(HEADER + "0,1,0,1\n1,(1),0,1\n")).states) == {1, "(1)"}
    late_text_rows = "".join(f"{k},7,0,1\n" for k in range(60_000)) + "1e3,007,0,1\n10e2,7,0,1\n"
    log = mc.read_episodes(write_file(HEADER + late_text_rows))
    assert (len(log), log.states) == (60_002, (7, "007"))
    rows = [
        {"episode": 0, "state": state, "action": 0, "reward": 1} for state in ("13-2-1", "10:30")
    ]
    assert mc.read_episodes(write_file("\n".join(map(json.dumps, rows)), "a.jsonl")).states == (
        "10:30",
        "13-2-1",
    )
    ids = "SELECT (1000000000000000000::DECIMAL(38, 0) + range) AS episode"
    duckdb.sql(f"{ids}, 0 AS state, 0 AS action, 1.5 AS reward FROM range(5)").write_parquet(
        str(tmp_path / "a.parquet")
    )
    assert mc.read_episodes(tmp_path / "a.parquet").rewards.tolist() == [1.5] * 5


@settings(max_examples=15, deadline=None, derandomize=True)
@given(seeds)
def test_read_episodes_finds_the_same_episodes_with_any_delimiting_columns(seed):
    env, _, behavior = make_random_problem(seed)
    log = mc.simulate(env, behavior, episodes=40, horizon=3, seed=seed)
    frame = log.to_frame()
    if "truncated" not in frame:
        frame["truncated"] = False
    frame["done"] = frame.episode != frame.episode.shift(-1)
    flags = frame.assign(terminated=frame.done & ~frame.truncated).drop(columns="done")
    frames = [
        frame.drop(columns="episode"),
        frame.drop(columns=["episode", "done"]),
        flags.drop(columns=["episode", "step"]),
        flags.drop(columns=["step", "truncated"]),
        frame.assign(episode=frame.episode % 7).drop(columns="done"),
        frame.assign(episode=0).drop(columns="step"),
        frame.sort_values("step", kind="stable").drop(columns=["step", "done"]),
        frame.assign(step=pd.Timestamp("2024-01-01") + pd.to_timedelta(frame.step, "W")).iloc[::-1],
        frame.rename(
            columns={"state": "Obs", "episode": "episodeId", "behavior_prob": "propensity"}
        ),
        frame.groupby("episode").agg(list).drop(columns="step").reset_index(drop=True),
    ]
    for variant in frames:
        assert (
            mc.read_episodes(variant, env=env).digest
            == replace(log, last_states=np.where(log.truncated, log.last_states, -1)).digest
        )


def test_read_episodes_does_not_merge_concatenated_logs(tmp_path):
    logs = [mc.simulate(BLACKJACK, STICK_20, episodes=500, seed=k).to_frame() for k in range(2)]
    paths = [tmp_path / "a.csv", tmp_path / "b.json"]
    for dropped in [], ["step"]:
        frames = [log.drop(columns=dropped) for log in logs]
        frames[0].to_csv(paths[0])
        frames[1].to_json(paths[1])
        for source in pd.concat(frames), paths:
            log = mc.read_episodes(source)
            assert (len(log), log.rewards.tolist()) == (1000, pd.concat(frames).reward.tolist())
    with pytest.raises(ValueError, match="episode id 10 reappears"):
        mc.read_episodes(pd.concat([frames[0], frames[1].query("episode > 9")]))
    paths[0].write_text(HEADER + "0,a,go,x\n")
    with pytest.raises(ValueError, match=r"a\.csv, row 1: the reward 'x'"):
        mc.read_episodes([paths[0], INPUTS / "excel.xlsx"])


def test_read_episodes_warns_of_a_misspelled_column(write_file):
    with pytest.warns(UserWarning, match="'target_prb' is not used; if it is the target_prob"):
        mc.read_episodes(write_file("episode,state,action,reward,target_prb\n0,a,go,1,0.5\n"))


def test_from_arrays_reads_flat_and_per_episode_arrays():
    rows = np.array([[0, 1], [1, 1], [0, 0], [2, 0]], np.float32)
    flat = mc.Episodes.from_arrays(
        rows, [[1], [0], [1], [1]], np.ones((4, 1)), terminals=[0, 1.0, 0, 0], timeouts=[0, 0, 0, 1]
    )
    assert (flat.lengths.tolist(), flat.truncated.tolist(), flat.states[0]) == (
        [2, 2],
        [False, True],
        (0, 0),
    )
    lists = mc.Episodes.from_arrays(
        [[0, 1, 2], [0, 3]], [[1, 1], [0]], [[0, 1], [5]], [[0, 1], [0]], [[0, 0], [1]]
    )
    assert (lists.truncated.tolist(), lists.last_states[1], lists.rewards.tolist()) == (
        [False, True],
        3,
        [0, 1, 5],
    )
    for arrays, message in (
        (([0.5, 1], [0, 0], [1, 1]), "must be discrete"),
        (([0, 1], [0], [1, 1]), r"actions has shape \(1,\)"),
        (([[0], [1]], [[0]], [[1], [1]]), "actions has 1 episodes"),
    ):
        with pytest.raises(ValueError, match=message):
            mc.Episodes.from_arrays(*arrays)


def test_racetrack_and_from_gymnasium_read_external_tables():
    digits = {"1": "#", "0": ".", "2": "S", 3: "F"}
    for name, legend, value in (
        ("spaced-track", None, -2.167195),
        ("track-size-header", None, -2.71697),
        ("track-digits", digits, -2.71697),
    ):
        track = mc.Racetrack(INPUTS / f"{name}.txt", legend=legend)
        assert mc.exact.control(track).v @ track.start == pytest.approx(value, abs=1e-6)
    with pytest.raises(ValueError, match="first line declares"):
        mc.Racetrack("3,3\n..F\nS..")
    lake = mc.MDP.from_gymnasium(gymnasium.make("FrozenLake-v1").unwrapped.P, start=0)
    assert mc.exact.control(lake).v[0] == pytest.approx(14 / 17)
