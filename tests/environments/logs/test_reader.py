"""`read_episodes` on clean and malformed files, and round trips through each format."""

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies

import fastmc as mc
from problems.small_mdps import BLACKJACK, STICK_20, UNIFORM_POLICY
from tests.common import assert_within_stderr

CLEAN = """episode,step,state,action,reward,behavior_prob
a,0,home,0,1.5,0.5
a,1,shop,1,-2,0.25
b,0,shop,0,0.25,0.75
c,0,home,1,0,0.5
c,1,home,0,4,0.5
"""
HEADER, *ROWS = CLEAN.splitlines()


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, name="it's [a] log.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return mc.read_episodes(path, **options)

    return read_content


def test_read_episodes_reads_a_clean_file(read_content):
    log = read_content(CLEAN)
    assert (log.states, list(log.ids), log.lengths.tolist()) == (
        ("home", "shop"),
        [*"abc"],
        [2, 1, 2],
    )
    assert log.rewards.tolist() == [1.5, -2, 0.25, 0, 4]


@pytest.mark.parametrize(
    "text",
    {
        "semicolons": CLEAN.replace(",", ";"),
        "tabs": CLEAN.replace(",", "\t"),
        "byte-order mark": "\ufeff" + CLEAN,
        "CRLF": CLEAN.replace("\n", "\r\n"),
        "header case and spaces": CLEAN.replace(
            HEADER, "Episode, STEP ,State,Action,Reward,Behavior Prob"
        ),
        "spaces in cells": CLEAN.replace(",", ", "),
        "empty lines": CLEAN.replace("\n", "\n\n"),
        "empty rows": CLEAN + ",,,,,\n,,,,,\n",
        "title": "Shop visits\n" + CLEAN,
        "padded title": "Shop visits,,,,,\n,,,,,\n" + CLEAN,
        "title and semicolons": "Shop visits\r\n" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        "extra column": CLEAN.replace("\n", ',"a, b"\n'),
        "shuffled": "\n".join([HEADER, *ROWS[::-1]]),
        "steps from 1": CLEAN.replace("a,1", "a,2")
        .replace("c,1", "c,2")
        .replace(",0,h", ",1,h")
        .replace(",0,s", ",1,s"),
    }.items(),
    ids=lambda item: item[0],
)
def test_read_episodes_accepts_csv_variants(read_content, text):
    assert read_content(text[1]).to_dict() == read_content(CLEAN).to_dict()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace(",", ";").replace(".", ","), "row 1: .*decimal comma"),
        (CLEAN.replace("1.5", "1,5"), "row 1 .*decimal comma"),
        (CLEAN.replace("0.75", "0"), "row 3: the behavior_prob is 0"),
        (CLEAN.replace("0.75", "-0.29"), "row 3: .*log-probability"),
        (CLEAN.replace("0.75", "75"), "row 3: .*above 1"),
        (CLEAN.replace("-2", ""), "row 2: the reward is missing"),
        (CLEAN.replace("-2", "inf"), "reward in row 2 is inf"),
        (CLEAN.replace("-2", "lost"), "row 2: the reward 'lost' is not a number"),
        (CLEAN.replace("b,0,shop", "b,0,"), "row 3: the state is missing"),
        (CLEAN.replace("a,0,home,0,1.5,0.5", "a,0,home"), "row 1: the action is missing"),
        (CLEAN.replace("c,1", "c,0"), "episode 'c' has step 0 repeated"),
        (CLEAN.replace("c,1", "c,2"), "episode 'c' skips step 1"),
        (CLEAN.replace("reward", "gain"), "no column 'reward'"),
        (CLEAN.replace("step", "reward"), "reward could be in any of"),
        (CLEAN + "Total,,,,3,\n", "the state is missing"),
        (HEADER, "no rows"),
        ("", "is empty"),
        (CLEAN.replace("home", "café").encode("latin-1"), "(?i)unicode|utf-8"),
    ],
    ids=lambda value: "" if len(value) > 40 else str(value),
)
def test_read_episodes_reports_invalid_input(read_content, text, message):
    with pytest.raises(ValueError, match=message):
        read_content(text)


@pytest.mark.parametrize("cell", ["NULL", "' '"])
def test_read_episodes_reports_a_missing_label_in_parquet(cell, tmp_path):
    rows = (
        f"(VALUES ('a', 'home', 0, 1), ('a', {cell}, 0, 1)) AS log(episode, state, action, reward)"
    )
    duckdb.sql(f"FROM {rows}").write_parquet(str(tmp_path / "log.parquet"))
    with pytest.raises(ValueError, match="row 2: the state is missing"):
        mc.read_episodes(tmp_path / "log.parquet")


def test_read_episodes_does_not_round_a_fraction_after_many_integers(read_content):
    rows = "".join(f"{episode},0,0,1\n" for episode in range(50_000))
    assert read_content(f"episode,state,action,reward\n{rows}50000,0,0,0.4\n").rewards[-1] == 0.4


def test_read_episodes_distinguishes_ids_that_are_equal_as_floats(read_content):
    ids = ["1.1", "1.10", "9007199254740992", "9007199254740993"]
    assert (
        len(read_content("episode,state,action,reward\n" + "".join(f"{k},0,0,1\n" for k in ids)))
        == 4
    )


def test_read_episodes_combines_state_columns(read_content):
    text = "game,sum,card,ace,action,reward\n1,13,2,true,1,0\n1,20,2,false,0,1\n"
    names = {"episode": "game", "state": ["sum", "card", "ace"]}
    assert read_content(text, columns=names).states == ((13, 2, True), (20, 2, False))
    assert read_content(text, columns=names, env=BLACKJACK).pairs.tolist() == [47, 324]
    with pytest.raises(ValueError, match=r"\(23, 2, True\) is not a state"):
        read_content(text.replace("13", "23"), columns=names, env=BLACKJACK)


@pytest.mark.parametrize("file_format", ["csv", "parquet", "jsonl", "frame"])
def test_simulated_log_round_trips_through_each_format(file_format, tmp_path):
    log, path = (
        mc.simulate(BLACKJACK, UNIFORM_POLICY, episodes=50_000, seed=0),
        tmp_path / f"log.{file_format}",
    )
    if file_format == "jsonl":
        log.to_frame().to_json(path, orient="records", lines=True)
    elif file_format != "frame":
        getattr(log, f"to_{file_format}")(path)
    restored = mc.read_episodes(
        log.to_frame().sample(frac=1, random_state=0) if file_format == "frame" else path
    )
    assert restored.to_dict() == log.to_dict()
    assert_within_stderr(
        mc.evaluate(restored, lambda state: int(state[0] < 20)),
        mc.exact.evaluate(BLACKJACK, STICK_20),
    )


simple_labels = strategies.one_of(
    strategies.integers(-(2**70), 2**70),
    strategies.sampled_from(
        ["=1+1", "-x", "007", "7", "true", "a,b", 'say "hi"', " x", "NA", "null"]
    ),
    strategies.text("abé,;\n\t'\" 1.", min_size=1).filter(lambda text: text.strip()[:1].isalnum()),
)
labels = simple_labels | strategies.tuples(simple_labels, simple_labels)


@given(
    strategies.lists(strategies.tuples(labels, labels, strategies.floats(-1e90, 1e90)), min_size=1)
)
def test_episodes_round_trip_any_labels_and_rewards(tmp_path_factory, rows):
    frame = pd.DataFrame(rows, columns=["episode", "state", "reward"], dtype=object).assign(
        action=0
    )
    log, directory = mc.read_episodes(frame), tmp_path_factory.mktemp("labels")
    log.to_csv(directory / "log.csv")
    log.to_parquet(directory / "log.parquet")
    for path in directory.iterdir():
        assert mc.read_episodes(path).to_dict() == log.to_dict()


def test_to_csv_quotes_a_label_that_is_a_formula(read_content, tmp_path):
    read_content(CLEAN.replace("home", "=SUM(A1)")).to_csv(tmp_path / "out.csv")
    assert ",'=SUM(A1)'," in (tmp_path / "out.csv").read_text()


def test_episodes_support_indexing_and_truncation(read_content):
    log = read_content(CLEAN)
    assert (
        log[1:].rewards.tolist()
        == log[np.array([False, True, True])].rewards.tolist()
        == [0.25, 0, 4]
    )
    assert log.cut(1).rewards.tolist() == [1.5, 0.25, 0]
