"""An output never overwrites an input or another file, and survives a late failure."""

import os
import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

import fastmc as mc
from fastmc.cli import main
from fastmc.core.atomic_files import write_atomically
from problems.small_mdps import BLACKJACK, UNIFORM_POLICY
from tests.common import ROOT


@pytest.fixture(autouse=True)
def _copy_examples(tmp_path, monkeypatch):
    for name in "log.csv", "policy.csv":
        shutil.copy(ROOT / "examples" / name, tmp_path)
    (tmp_path / "map.txt").write_text("S.F")
    (tmp_path / "link.csv").symlink_to("log.csv")
    monkeypatch.chdir(tmp_path)


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("estimate log.csv --out log.csv", "would replace log.csv"),
        ("estimate log.csv --out link.csv", "would replace log.csv"),
        ("estimate log.csv --policy policy.csv --out ./policy.csv", "would replace policy.csv"),
        ("predict loop --behavior policy.csv --out policy.csv", "would replace policy.csv"),
        ("control racetrack --track map.txt --out map.txt", "would replace map.txt"),
        ("evaluate loop --out a.png --plot a.png", "would replace a.png"),
        ("evaluate loop --episodes 1e15 --plot x.foo", "does not have an image extension"),
        ("evaluate loop --episodes 1e15 --plot x", "does not have an image extension"),
        (
            "evaluate FrozenLake-v1 --gym map_name=9x9",
            "cannot make 'FrozenLake-v1' with {'map_name': '9x9'}",
        ),
    ],
)
def test_command_with_invalid_options_writes_nothing(command, message, tmp_path):
    before, completed = read_directory(tmp_path), CliRunner().invoke(main, command.split())
    assert message in completed.stderr
    assert (completed.exit_code > 0, read_directory(tmp_path)) == (True, before)


def test_command_writes_its_file_if_stdout_is_closed(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fastmc", "predict", "blackjack", "--out", "v.csv"]
    subprocess.run(command, stdout=writer, check=False)
    os.close(writer)
    assert len((tmp_path / "v.csv").read_text().splitlines()) == 201


@pytest.mark.parametrize("name", ["link.csv", "log.parquet"])
def test_log_writer_preserves_other_files_symlinks_and_modes(name, tmp_path):
    for path in name, f"tmp_{name}", "tmp_log.csv":
        (tmp_path / path).write_text("existing")
    (tmp_path / name).chmod(0o600)
    log, before = (
        mc.simulate(BLACKJACK, UNIFORM_POLICY, episodes=10, seed=0),
        read_directory(tmp_path),
    )
    (log.to_csv if name.endswith("csv") else log.to_parquet)(name)
    assert mc.read_episodes(name, env=BLACKJACK).digest == log.digest
    changed = {path for path, _ in read_directory(tmp_path).items() ^ before.items()}
    assert changed == {name, (tmp_path / name).resolve().name}
    assert (tmp_path / name).stat().st_mode & 0o777 == 0o600


def test_write_atomically_keeps_the_old_file_on_failure(tmp_path):
    def write_and_fail():
        with write_atomically("log.csv") as temporary_path:
            temporary_path.write_text("partial")
            raise KeyboardInterrupt

    before = read_directory(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        write_and_fail()
    assert read_directory(tmp_path) == before


def test_best_writes_a_label_that_looks_like_a_formula_as_text(tmp_path):
    for name, action in ("=1+1.csv", "left"), ("@b.csv", "right"):
        (tmp_path / name).write_text(f"state,action\n0,{action}\n")
    command = "best loop --grid policy==1+1.csv,@b.csv --within 0.5 --out out.csv"
    assert CliRunner().invoke(main, command.split()).exit_code == 0
    labels = [line.split(",")[0] for line in (tmp_path / "out.csv").read_text().split()]
    assert labels == ["policy", "'=1+1.csv'", "'@b.csv'"]
