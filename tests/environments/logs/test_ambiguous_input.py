"""Logs that could be misread: misleading column names, misspellings and implicit truncation."""

import json

import openpyxl
import pytest

import fastmc as mc
from problems import control_families
from tests.common import ROOT, assert_within_stderr

ROWS = "episode,state,action,reward\n0,new,a,1\n0,old,b,-2\n1,new,a,4\n"


def read_text(tmp_path, text, name="log.csv", **options):
    (tmp_path / name).write_text(text, "utf-8")
    return mc.read_episodes(tmp_path / name, **options)


def test_read_episodes_does_not_split_ids_at_an_inferred_flag():
    columns = {"episode": "drive", "state": "down", "action": "play", "reward": "yards"}
    log = mc.read_episodes(ROOT / "tests/data/inputs/timeout-column.csv", columns=columns)
    assert (len(log), mc.evaluate(log).value) == (3, pytest.approx(20))


def test_read_episodes_infers_a_horizon_from_equal_lengths():
    river = control_families.make_river().mdp
    frame = mc.simulate(river, [1] * 6, episodes=500, horizon=30, seed=0).to_frame()
    log = mc.read_episodes(frame.drop(columns=["truncated", "terminated", "done"], errors="ignore"))
    for horizon in 30, None:
        estimate = mc.evaluate(log, estimator="model", horizon=horizon)
        assert_within_stderr(estimate, 4.512)
    assert "30 steps" in repr(estimate)


@pytest.mark.parametrize(
    ("cell", "text", "message"), [("E", "=1=1", "formula"), ("B", "#REF!", "#REF!")]
)
def test_read_episodes_reports_invalid_workbook_cells(tmp_path, cell, text, message):
    book = openpyxl.Workbook()
    for row in [
        ["episode", "state", "action", "reward", "done"],
        [0, "x", 0, 1, True],
        [1, "y", 0, 2, True],
    ]:
        book.active.append(row)
    book.active[f"{cell}2"] = book.active[f"{cell}3"] = text
    book.save(tmp_path / "log.xlsx")
    with pytest.raises(ValueError, match=message):
        mc.read_episodes(tmp_path / "log.xlsx")


def test_from_arrays_matches_dict_observations_by_key():
    observations = [{"x": 1, "y": 2}, {"y": 2, "x": 1}]
    log = mc.Episodes.from_arrays(observations, [0, 0], [1.0, 1.0], [True, True])
    assert len(log.states) == 1


def test_read_episodes_accepts_a_bom_a_comment_prefix_and_a_unicode_minus(tmp_path):
    expected = read_text(tmp_path, ROWS).to_dict()
    header, *rows = (line.split(",") for line in ROWS.split())
    records = [dict(zip(header, [int(a), b, c, int(d)], strict=True)) for a, b, c, d in rows]
    assert read_text(tmp_path, "\ufeff" + json.dumps(records), "log.json").to_dict() == expected
    assert read_text(tmp_path, "# " + ROWS).to_dict() == expected
    assert read_text(tmp_path, ROWS.replace("-", "\N{MINUS SIGN}")).to_dict() == expected


@pytest.mark.parametrize("typo", ["New", "new."])
def test_read_episodes_reports_a_misspelled_state(tmp_path, typo):
    with pytest.raises(ValueError, match=f"(?=.*'new')(?=.*'{typo}')"):
        read_text(
            tmp_path, ROWS + "".join(f"{k},new,a,1\n" for k in range(2, 40)) + f"99,{typo},a,1\n"
        )


def test_read_episodes_accepts_a_log_with_no_action_or_no_state(tmp_path):
    clicks = read_text(tmp_path, "episode,state,reward\n0,home,0\n0,cart,5\n1,home,1\n")
    assert (len(clicks.actions), mc.evaluate(clicks).value) == (1, 3)
    arms = read_text(tmp_path, "action,reward\na,1\nb,5\n")
    assert (len(arms), len(arms.states)) == (2, 1)
