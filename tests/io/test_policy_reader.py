"""`read_policy` on long and wide tables, unnamed indices, and grids of actions."""

import json

import pandas as pd
import pytest

import fastmc as mc
from problems.small_mdps import BLACKJACK
from tests.common import ROOT

INPUTS = ROOT / "tests" / "data" / "inputs"


@pytest.mark.parametrize(
    ("name", "actions"),
    [
        ("indexed-policy.csv", {(0, 0): 2, (0, 1): 1}),
        ("grid-policy.csv", {(1, 0): 1, (1, 1): 0, (0, 0): 2, (0, 1): 1}),
    ],
)
def test_read_policy_uses_the_unnamed_index(name, actions):
    expected = {state: {action: 1} for state, action in actions.items()}
    assert mc.read_policy(INPUTS / name) == expected
    assert mc.read_policy(pd.read_csv(INPUTS / name)) == expected


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (pd.DataFrame({"action": ["up"]}, ["NA"]), {"NA": {"up": 1}}),
        (pd.Series({(0, "a"): "up"}).to_frame(), {(0, "a"): {"up": 1}}),
        (pd.DataFrame([[1.0, 0.0], [0.0, 1.0]]), {0: {0: 1}, 1: {1: 1}}),
        (pd.DataFrame([[2.0, None], [None, 0.0]]), {(0, 0): {2: 1}, (1, 1): {0: 1}}),
        (pd.DataFrame({"left": [1], "right": [0]}), {0: {"left": 1}}),
        (pd.DataFrame([["up", None], [None, "down"]]), {(0, 0): {"up": 1}, (1, 1): {"down": 1}}),
    ],
)
def test_read_policy_reads_what_pandas_writes(frame, expected, tmp_path):
    assert mc.read_policy(frame) == expected
    frame.rename({"NA": "'NA'"}).to_csv(tmp_path / "policy.csv")
    assert mc.read_policy(tmp_path / "policy.csv") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",0,1\n0,1,0\n1,0,1\n", "may hold probabilities or a grid of actions"),
        (",0,1\n0,0.5,0.4\n", "not probabilities that sum to 1"),
        (",situation,action\n0,a,x\n", r"no column 'state' among \['', 'situation', 'action'\]"),
        ("row,0,1\n1,1,0\n0,2,1\n", r"no column 'state' among \['row', '0', '1'\]"),
    ],
)
def test_read_policy_rejects_an_ambiguous_table(text, message, tmp_path):
    (tmp_path / "policy.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        mc.read_policy(tmp_path / "policy.csv")


def test_read_policy_reads_the_long_format(tmp_path):
    path = tmp_path / "policy.csv"
    path.write_text('state,action,probability\n"(13, 2, True)",0,0.25\n"(13, 2, True)",1,0.75\n')
    assert mc.read_policy(path) == {(13, 2, True): {0: 0.25, 1: 0.75}}
    path.write_text("State;Action\nhome;stay\n")
    assert mc.read_policy(path) == {"home": {"stay": 1}}
    path.write_text("state,action\nhome,stay\nhome,stay\n")
    with pytest.raises(ValueError, match=r"row 2: .* twice"):
        mc.read_policy(path)


def test_read_policy_reads_each_file_layout(tmp_path):
    for name in "policy-prob.csv", "policy-wide.csv":
        assert mc.read_policy(INPUTS / name) == {"a": {"x": 0.9, "y": 0.1}}
    best = mc.exact.control(BLACKJACK, epsilon=0.2)
    (path := tmp_path / "policy.csv").write_text(best.to_frame().to_csv())
    restored = mc.read_policy(path)
    assert mc.exact.evaluate(BLACKJACK, restored) == pytest.approx(
        mc.exact.evaluate(BLACKJACK, best.policy)
    )
    (tmp_path / "p.json").write_text(json.dumps({k: k % 2 for k in range(300)}))
    assert mc.read_policy(tmp_path / "p.json")[299] == {1: 1}
    with pytest.raises(ValueError, match="'Repair'"):
        mc.evaluate(
            mc.read_episodes(ROOT / "examples" / "log.csv"),
            mc.read_policy(INPUTS / "policy-capital.csv"),
        )
    path.write_text("state,action,share\na,x,0.9\na,y,0.1\n")
    with pytest.raises(ValueError, match="no column is called probability"):
        mc.read_policy(path)
