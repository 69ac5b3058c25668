"""Columns that order a log's rows or identify its environments, and tables of transitions."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings

import fastmc as mc
from problems.small_mdps import make_random_problem
from tests.common import ROOT, seeds

INPUTS = ROOT / "tests" / "data" / "inputs"
pytestmark = pytest.mark.filterwarnings("ignore:the column .* is taken as the step")


def make_frame(**columns):
    """Return two episodes of three steps, whose rewards are 0 to 5 in row order."""
    rows = {"episode": [0, 0, 0, 1, 1, 1], "state": [*"abcabc"], "action": 0, "reward": range(6)}
    return pd.DataFrame(rows | columns)


@pytest.mark.parametrize(
    ("name", "columns", "value"),
    [
        ("newest-first.csv", None, 1.5),
        ("newest-first.csv", {"step": None}, 6),
        ("vector-env.csv", None, 7 / 3),
        ("day-first-dates.csv", None, 2),
        ("day-first-dates.csv", {"step": "date"}, 2),
    ],
)
@pytest.mark.parametrize("suffix", [".csv", ".jsonl", None])
def test_read_episodes_uses_time_and_env_id(name, columns, value, suffix, tmp_path):
    source = INPUTS / name if suffix == ".csv" else pd.read_csv(INPUTS / name)
    if suffix == ".jsonl":
        source.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
        source = tmp_path / "log.jsonl"
    log = mc.read_episodes(source, columns=columns)
    assert mc.evaluate(log, gamma=0.5).value == pytest.approx(value)


@pytest.mark.parametrize(
    "notation",
    [None, "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%y %H:%M", "%m/%d/%Y %I:%M %p", "%d %b %Y", "%B %d, %Y"],
)
def test_read_episodes_sorts_dates_in_any_notation(notation):
    dates = pd.to_datetime(["2021-02-01 13:00", "2021-01-02 09:00", "2020-12-25 10:00"] * 2)
    log = mc.read_episodes(make_frame(date=dates.strftime(notation) if notation else dates))
    assert log.rewards.tolist() == [2, 1, 0, 5, 4, 3]


@pytest.mark.parametrize("last_date", ["'2021-01-01'", "NULL"])
@pytest.mark.parametrize("sql_type", ["DATE", "TIMESTAMP_NS", "TIMESTAMPTZ"])
def test_read_episodes_sorts_parquet_times(sql_type, last_date, tmp_path):
    rows = f"VALUES ('2021-01-03', 3), ('2021-01-02', 2), ({last_date}, 1)"
    columns = f"0 AS episode, 0 AS state, 0 AS action, col1 AS reward, col0::{sql_type} AS date"
    duckdb.sql(f"SELECT {columns} FROM ({rows})").write_parquet(path := str(tmp_path / "a.parquet"))
    if last_date == "NULL":
        with pytest.raises(ValueError, match="row 3: the step is missing"):
            mc.read_episodes(path)
    else:
        assert mc.read_episodes(path).rewards.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"day": [3, 2, 1] * 2}, "row 2: the column 'day' looks like a time"),
        ({"time": [0.5, 2.5, 1.5] * 2}, "row 3: the column 'time'"),
        ({"time": ["10:00", "09:00", "08:00"] * 2}, "row 2: the column 'time'"),
        ({"Datum": ["15.01.2021", "14.01.2021", "13.01.2021"] * 2}, "the column 'Datum'"),
        ({"date": ["01/02/2021", "02/01/2021", "03/03/2021"] * 2}, "'date'.*both day-first and"),
        ({"date": ["13/02/2021", "02/13/2021", "01/01/2021"] * 2}, "not a date like the column's"),
        ({"date": ["2021-01-02", "2021-01-02", "2021-01-01"] * 2}, "value of 'date' repeated"),
        ({"day": [3, 2, 1] * 2, "done": [1, 0, 0] * 2}, "the column 'day'"),
        ({"worker": [0, 1, 0, 1, 0, 1]}, "row 2: the column 'worker' changes within an episode"),
    ],
)
def test_read_episodes_reports_a_contradicting_column(columns, message, tmp_path):
    make_frame(**columns).to_csv(tmp_path / "log.csv")
    with pytest.raises(ValueError, match=message):
        mc.read_episodes(tmp_path / "log.csv")
    log = mc.read_episodes(tmp_path / "log.csv", columns={"step": None, "env_id": None})
    assert log.rewards.tolist() == [*range(6)]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"timestamp": range(6, 0, -1)}, "'timestamp' .* sort the rows"),
        ({"t": [2, 1, 0] * 2, "done": [1, 0, 0] * 2}, "'t' neither increases nor restarts"),
        ({"user_id": [7, 8] * 3}, "'user_id' changes within an episode"),
    ],
)
def test_read_episodes_without_ids_reports_a_contradicting_column(columns, message):
    frame = make_frame(**{"done": [0, 0, 1] * 2} | columns).drop(columns="episode")
    with pytest.raises(ValueError, match=message):
        mc.read_episodes(frame)


@pytest.mark.parametrize(
    "columns",
    [
        {"date": ["2021-01-01", "2021-01-01", "2021-01-02"] * 2},
        {"birth_date": ["1990-01-01"] * 3 + ["1980-01-01"] * 3},
        {"month": [11, 12, 1, 1, 2, 3]},
        {"day": ["Monday", "Friday", "Sunday"] * 2},
        {"time": [0.9, 0.2, 0.4] * 2, "done": [0, 0, 1] * 2},
        {"time": [0, 1, 2] * 2, "done": [0, 0, 1] * 2, "episode": 0},
        {"env_id": "CartPole-v1", "seed": [1, 1, 1, 2, 2, 2]},
        {"worker": [0, 1, 0, 1, 0, 1], "step": [0, 1, 2] * 2},
    ],
)
def test_read_episodes_keeps_a_consistent_row_order(columns):
    log = mc.read_episodes(make_frame(**columns))
    assert (log.lengths.tolist(), log.rewards.tolist()) == ([3, 3], [*range(6)])


@settings(max_examples=8)
@given(seeds)
def test_read_episodes_separates_interleaved_environments(seed):
    env, _, behavior = make_random_problem(seed)
    frame = mc.simulate(env, behavior, episodes=12, horizon=4, seed=seed).to_frame()
    frame = frame.assign(done=frame.episode != frame.episode.shift(-1), env_id=frame.episode % 3)
    frame = frame.iloc[np.argsort(frame.groupby("env_id").cumcount().to_numpy(), kind="stable")]
    expected = sorted(frame.groupby("episode").reward.agg(tuple))
    for dropped in ["episode"], ["episode", "step"], ["step", "done"], ["done"]:
        log = mc.read_episodes(frame.assign(episode=frame.episode // 3).drop(columns=dropped))
        assert sorted(map(tuple, np.split(log.rewards, log.offsets[1:-1]))) == expected


@pytest.mark.parametrize("header", [None, ["s", "a", "r", "s'"]])
def test_transition_table_is_truncated_one_step_episodes(header):
    source = INPUTS / "transitions-only.csv"
    log = mc.read_episodes(pd.read_csv(source).set_axis(header, axis=1) if header else source)
    assert (log.lengths.tolist(), log.truncated.all()) == ([1] * 6, True)
    solution = mc.control(log, gamma=0.9)
    assert (solution.greedy_by_label[0], solution.v.tolist()) == ("go", pytest.approx([45, 50]))


def test_transition_table_reads_a_state_with_no_rows_as_terminal():
    frame = pd.DataFrame({"state": "a", "action": 0, "reward": 1, "next_state": ["a", "goal"]})
    with pytest.warns(UserWarning, match=r"\['goal'\] have no rows"):
        log = mc.read_episodes(frame)
    assert mc.exact.evaluate(mc.MDP.from_episodes(log)) == pytest.approx(2)


def test_from_episodes_fits_the_same_mdp_to_a_shuffled_replay_buffer():
    log = mc.simulate(walk := mc.RandomWalk(), episodes=200, seed=0)
    frame = log.to_frame()
    frame["done"] = frame.episode != frame.episode.shift(-1)
    frame["next_state"] = frame.state.shift(-1).mask(frame.done)
    buffer = frame.drop(columns=["episode", "step"]).sample(frac=1, random_state=0)
    logs = log, mc.read_episodes(buffer, env=walk)
    expected, actual = (mc.exact.predict(mc.MDP.from_episodes(each)).v for each in logs)
    assert (len(logs[1]), actual) == (log.steps, pytest.approx(expected))


def test_read_episodes_requires_a_state_if_a_column_is_unused():
    frame = make_frame().rename(columns={"state": "position"})
    with pytest.raises(ValueError, match=r"no column 'state'; if it is one of \['position'\]"):
        mc.read_episodes(frame)
    assert len(mc.read_episodes(frame, columns={"state": None}).states) == 1
    with pytest.raises(ValueError, match="'next_state' but no column 'state'"):
        mc.read_episodes(make_frame().rename(columns={"state": "next_state"}))
