"""Reading and writing charts and indices."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

import fastmc as mc
from fastmc.casino.chart import ROWS
from problems.casino_strategies import COUNTER, S17, make_random_counter
from tests.common import ROOT

INPUTS = ROOT / "tests" / "data" / "inputs"
CASINO = mc.Casino(dealer_hits_soft_17=True, surrender="late")


def test_chart_round_trips_through_csv_and_frames(tmp_path):
    S17.to_csv(path := tmp_path / "chart.csv")
    assert mc.read_chart(path) == mc.read_chart(pd.read_csv(path)) == S17
    assert mc.read_chart(S17.to_frame().iloc[::-1, ::-1]) == S17
    text = path.read_text().replace(",", ";").replace("Dh", "d").replace("hard ", "")
    for old, new in ("soft 18", "A,7"), ("pair 8", "8-8"), ("pair 10", "T,T"), ("\n17;", "\n17+;"):
        text = text.replace(old, new)
    lines = [line for line in text.splitlines() if line[:3] not in ("18;", "19;", "20;", "21;")]
    path.write_text("\r\n;".join(["My card", "", *lines]), "utf-8-sig")
    assert mc.read_chart(path) == S17


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hard 9,H,Dh", "hard 9,H,X", "hard 9 against 3 has 'X'"),
        ("hard 9,H,Dh", "hard 9,H,", "no play for hard 9 against 3"),
        ("hard 9,H,Dh", "hard 9,H,P", "only a pair can be split"),
        ("hard 9,", "hard 8,", "the row hard 8 twice"),
        ("hard 9,", "hard 29,", "'hard 29' is not a row"),
        ("hard 9,H,Dh,Dh,Dh,Dh,H,H,H,H,H\n", "", "no row for hard 9"),
        ("hard 9,", "hard 9,H,", "'hard 9' has more cells"),
        ("10,A", "10,10", "no columns for the dealer's A"),
    ],
)
def test_read_chart_names_the_invalid_cell(old, new, message, tmp_path):
    S17.to_csv(path := tmp_path / "chart.csv")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        mc.read_chart(path)


@pytest.mark.parametrize("path", sorted((INPUTS / "charts").iterdir()), ids=lambda path: path.stem)
def test_read_chart_accepts_common_layouts(path):
    basic, chart = CASINO.basic_strategy(), mc.read_chart(path)
    omitted = {  # The cells that these layouts cannot express.
        "plain-dr": {("hard 16", 10): "Rh"},
        "usual-rows": {("soft 12", 6): "H"},
        "yes-no": {("pair 8", "A"): "P"},
    }
    expected = basic.replace(omitted.get(path.stem, {}))
    assert mc.exact.evaluate(CASINO, chart) == pytest.approx(
        mc.exact.evaluate(CASINO, expected), abs=1e-12
    )


def test_read_chart_accepts_a_sheet_for_each_kind(tmp_path):
    book, frame = openpyxl.Workbook(), S17.to_frame()
    for kind, title in ("hard", "Hard totals"), ("soft", "Soft totals"), ("pair", "Pair splitting"):
        sheet = book.create_sheet(title)
        sheet.append([None, *range(2, 11), "A"])
        for hand in (row for row in ROWS if row.startswith(kind)):
            label = hand.split()[1]
            sheet.append([int(label) if label.isdigit() else label, *frame.loc[hand]])
    book.save(tmp_path / "chart.xlsx")
    assert mc.read_chart(tmp_path / "chart.xlsx") == S17


def test_read_chart_rejects_ambiguous_columns(tmp_path):
    frame = S17.to_frame()
    frame[["A", *frame.columns[:-1]]].to_csv(tmp_path / "ace first.csv", header=False)
    with pytest.raises(ValueError, match="add a header row"):
        mc.read_chart(tmp_path / "ace first.csv")
    with pytest.raises(ValueError, match="hard 4 has different plays against 10, J, Q and K"):
        mc.read_chart(frame.assign(J="S", Q=frame["10"], K=frame["10"]))


def test_read_indices_takes_the_play_below_from_the_chart():
    counter = mc.Counting(CASINO.basic_strategy(), indices=mc.read_indices(INPUTS / "indices.csv"))
    assert counter.insurance == 3
    assert counter.indices == {
        ("hard 10", 10): (4, "Dh", "H"),
        ("hard 13", 2): (-1, "S", "H"),
        ("hard 15", 10): [(4, "S", "H"), (0, "Rh", "H")],
        ("hard 16", 10): (0, "S", "H"),
        ("soft 19", 6): (1, "Ds", "S"),
        ("pair 10", 5): (5, "P", "S"),
    }


def test_indices_load_by_name_and_round_trip_through_csv(tmp_path):
    assert mc.Counting(S17, bets=COUNTER.bets, indices="illustrious-18") == COUNTER
    both = mc.Counting(S17, indices="illustrious-18+fab-4")
    for counter in both, make_random_counter(np.random.default_rng(0)):
        counter.to_csv(tmp_path / "indices.csv")
        assert (
            counter.replace(indices=mc.read_indices(tmp_path / "indices.csv"), insurance=None)
            == counter
        )
    (tmp_path / "indices.csv").write_text("hand,dealer,index,play\n16,10,soon,S")
    with pytest.raises(
        ValueError, match="in the row '16,10,soon,S': 'soon' is not an integer count"
    ):
        mc.read_indices(tmp_path / "indices.csv")


def test_read_chart_accepts_u_for_surrender(tmp_path):
    (chart := CASINO.basic_strategy()).to_csv(path := tmp_path / "chart.csv")
    text = path.read_text().replace(",R", ",U")
    assert all(code in text for code in ("Uh", "Us", "Up"))
    path.write_text(text)
    assert mc.read_chart(path) == chart
