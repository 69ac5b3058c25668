"""Decoding and decompression failures, missing values, and the logs of earlier releases."""

import gzip
import io
import json
import zipfile
from compression import zstd

import pytest
from click.testing import CliRunner

import fastmc as mc
from fastmc.cli import main
from tests.common import ROOT

INPUTS = ROOT / "tests" / "data" / "inputs"
CSV = b"episode,state,action,reward\n" + b"".join(b"%d,a,go,1\n" % k for k in range(3000))
RECORD = json.dumps({"episode": 0, "state": "a", "action": "go", "reward": 1}) + "\n"
REWARDS = [1, -2, 0.5, 0, 4, 1e-7, 3, 8]
OTHER_STATES = ["=1+1", "007", (1, "a"), "a,b", 7]


def corrupt_bytes(content, offset):
    return content[:offset] + b"\xff" * 4 + content[offset:][4:]


def make_damaged_workbook():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", make_damaged_workbook(), r"Excel workbook: KeyError.*Content_Types"),
        ("a.xlsx", (INPUTS / "excel.xlsx").read_bytes()[:-99], "not a zip file"),
        ("a.csv.gz", corrupt_bytes(gzip.compress(CSV), 10), "decompress .*: Error -3"),
        ("a.csv.gz", corrupt_bytes(gzip.compress(CSV), -8), "CRC check failed"),
        ("a.csv.gz", gzip.compress(CSV)[:-9], "ended before the end-of-stream"),
        ("a.csv.zst", zstd.compress(CSV)[:-9], "ended before the end-of-stream"),
        ("a.jsonl.gz", gzip.compress(RECORD.encode() * 999)[:-8], "ended before the end-of-stream"),
        ("a.json", RECORD.encode("utf-16"), "can't decode byte 0xff.*JSON must be UTF-8"),
        ("a.jsonl", f"# Run 1\n{RECORD}".encode(), "Malformed JSON.*unexpected character"),
        ("a.csv", b"Title\n" + CSV + b"9," + b"x" * 140_000 + b",go,1\n", r"limit \(131072\)$"),
        ("a.parquet", CSV, "No magic bytes"),
    ],
    ids=range(11),
)
def test_read_episodes_reports_the_library_error(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        mc.read_episodes(tmp_path / name)


def test_read_episodes_reports_an_unknown_encoding():
    with pytest.raises(ValueError, match="unknown encoding: utf-9"):
        mc.read_episodes(INPUTS / "done-flags.csv", encoding="utf-9")


def test_read_episodes_reports_the_row_of_a_missing_value():
    path = INPUTS / "missing-labels.csv"
    with pytest.raises(ValueError, match=r"row 2: the state is missing.*missing_values=\(\)"):
        mc.read_episodes(path)
    assert "--no-missing-values" in CliRunner().invoke(main, ["estimate", str(path)]).stderr
    assert CliRunner().invoke(main, ["estimate", str(path), "--no-missing-values"]).exit_code == 0


@pytest.mark.parametrize("path", sorted((INPUTS / "releases").iterdir()), ids=lambda x: x.name)
def test_read_episodes_reads_logs_of_earlier_releases(path):
    # 0.1.0 wrote the label NA unquoted, which is byte for byte a missing value.
    options = {"missing_values": ()} if path.name == "0.1.0-markers.csv" else {}
    log = mc.read_episodes(path, **options)
    states = (["NA", "None", "nan"] if "markers" in path.name else [*"xyz"]) + OTHER_STATES
    rows = [0, 1, 3, 4, 5, 6] if "truncated" in path.name else range(8)
    assert log.to_dict()["state"] == [states[row] for row in rows]
    assert log.rewards.tolist() == [REWARDS[row] for row in rows]
    assert log.truncated.tolist() == ["truncated" in path.name, False, "truncated" in path.name]
