"""The sweep store: resuming, older formats, corruption and concurrent writers."""

import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import numpy as np
import pytest

import fastmc as mc
from fastmc.api import plan
from fastmc.io import store
from fastmc.io.store import Store
from problems.small_mdps import BLACKJACK, ONE_STATE_LOOP, STICK_20, UNIFORM_POLICY
from tests.common import ROOT, run_python
from tests.data.format_2 import format_2_sweeps
from tests.data.mixed import mixed_sweeps
from tests.data.release_0_3 import run_release_0_3_sweeps

DATA = ROOT / "tests" / "data"
CHILD_SCRIPT = (
    "import sys; from tests.io.test_store import run_long_sweep; run_long_sweep(sys.argv[1])"
)


def list_results(table):
    return [result.to_dict() for result in table["result"]]


def run_long_sweep(store=None):
    options = {
        "env": BLACKJACK,
        "policy": UNIFORM_POLICY,
        "episodes": 300_000,
        "seed": 0,
        "threads": 1,
    }
    return mc.sweep(mc.evaluate, {"gamma": np.linspace(0, 1, 1500)}, store=store, **options)


@pytest.fixture(scope="module")
def uninterrupted_results():
    return list_results(run_long_sweep())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "it's a store.db"


@pytest.fixture
def executed_plans(monkeypatch):
    """A list to which each call of `Plan.run` appends its plan."""
    plans, original = [], plan.Plan.run
    monkeypatch.setattr(plan.Plan, "run", lambda *args: plans.append(args[0]) or original(*args))
    return plans


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(statement).fetchall()


def count_stored_runs(path):
    if not path.exists() or not run_sql(path, "SELECT * FROM sqlite_master"):
        return 0
    return run_sql(path, "SELECT count(*) FROM cells")[0][0]


def run_small_sweeps(store, gammas=(0.5, 1.0), episodes=1, seed=None):
    options = {"env": ONE_STATE_LOOP, "episodes": episodes, "store": store, "seed": seed}
    target = {"policy": [[0.5, 0.5]]}
    functions = {
        mc.evaluate: target,
        mc.predict: target,
        mc.control: {"method": "exploring_starts"},
    }
    return [
        list_results(mc.sweep(function, {"gamma": gammas}, **x, **options))
        for function, x in functions.items()
    ]


def test_sweep_resumes_missing_runs_with_the_stored_seed(path, executed_plans):
    first = run_small_sweeps(path)
    assert run_small_sweeps(path) == first
    assert len(executed_plans) == 6
    assert [rows[:2] for rows in run_small_sweeps(path, [0.5, 1.0, 0.1])] == first
    assert len(executed_plans) == 9


def mask_release_fields(rows):
    """Mask what differs between releases: the last bits of `stderr`, `version` and `steps`."""
    rounded = (
        row | {"stderr": f"{row['stderr']:.12g}"} if row.get("stderr") else row for row in rows
    )
    return [row | {"version": None, "steps": None} for row in rounded]


def test_store_migrates_format_1(path, executed_plans):
    shutil.copy(DATA / "store-format-1.db", path)
    before, old = path.read_bytes(), mc.read_sweep(path)
    assert (len(old), old.attrs["seed"], path.read_bytes()) == (6, 7, before)
    cached = run_small_sweeps(path, episodes=100)
    assert {type(plan).__name__ for plan in executed_plans} == {"ControlPlan"}  # The MDP is cyclic.
    assert list(map(mask_release_fields, cached)) == list(
        map(mask_release_fields, run_small_sweeps(None, episodes=100, seed=7))
    )
    assert set(old.seed) < set(mc.read_sweep(path).seed)
    assert run_sql(path, "PRAGMA user_version") == [(2,)]


def test_sweep_samples_again_only_the_rows_of_format_1_that_changed(path, executed_plans):
    shutil.copy(DATA / "store-format-1-mixed.db", path)
    assert mc.read_sweep(path).stderr.tolist().count(0) == 1
    cached = mixed_sweeps(path)
    assert [(type(plan).__name__, len(plan.adapter.env.states)) for plan in executed_plans] == [
        ("ControlPlan", 5)
    ]
    assert list(map(mask_release_fields, cached)) == list(
        map(mask_release_fields, mixed_sweeps(None))
    )
    assert cached[0][0]["stderr"] > 30


def test_read_sweep_needs_no_grid(path):
    grid = {
        "start": [(13, 2, True), (20, 5, False)],
        "policy": {"coin": UNIFORM_POLICY, 20: STICK_20},
    }
    table = mc.sweep(mc.evaluate, grid, env=BLACKJACK, episodes=100, runs=2, store=path, threads=1)
    columns = ["start", "policy", "run", "value", "stderr", "episodes", "seed"]
    assert mc.read_sweep(path)[columns].equals(table[columns])
    (values,) = mc.sweep(
        mc.predict, {}, env=BLACKJACK, policy=UNIFORM_POLICY, episodes=100, store=path
    ).result
    np.testing.assert_array_equal(mc.read_sweep(path).query("verb == 'predict'").v.item(), values.v)
    with pytest.raises(FileNotFoundError):
        mc.read_sweep(path.with_name("none.db"))
    assert not path.with_name("none.db").exists()


def test_store_splits_a_large_blob(path, executed_plans, monkeypatch):
    monkeypatch.setattr(store, "_MAX_BLOB_BYTES", 16)
    first = run_small_sweeps(path)
    assert run_sql(path, "SELECT max(length(arrays)), count(*) > 20 FROM pieces") == [(16, 1)]
    assert (run_small_sweeps(path), len(executed_plans)) == (first, 6)


@pytest.mark.filterwarnings("ignore:.*(damaged|another sweep)")
def test_store_never_returns_corrupted_rows(path):
    def run_sweep():
        grid = {"gamma": np.linspace(0.1, 1, 20)}
        return list_results(
            mc.sweep(mc.predict, grid, env=ONE_STATE_LOOP, policy=[0], episodes=50, store=path)
        )

    def count_rows():
        return len(mc.read_sweep(path))

    expected_results, expected_row_count, content = run_sweep(), count_rows(), path.read_bytes()
    generator, error_count = np.random.default_rng(0), 0
    for offset in generator.choice(np.flatnonzero(np.frombuffer(content, np.uint8)), 150):
        flipped = bytearray(content)
        flipped[offset] ^= 1 << generator.integers(8)
        for damaged in flipped, content[:offset]:
            for read, expected in (run_sweep, expected_results), (count_rows, expected_row_count):
                path.write_bytes(damaged)
                try:
                    assert read() == expected
                except ValueError, OSError:
                    error_count += 1
    assert error_count > 300


def test_sweep_reports_and_repeats_a_damaged_run(path, executed_plans):
    first = run_small_sweeps(path)
    run_sql(path, "UPDATE cells SET fields = replace(fields, '1', '2') WHERE rowid = 1")
    with pytest.raises(ValueError, match=r"1 stored results of .* are damaged") as error:
        mc.read_sweep(path)
    assert len(error.value.partial) == 5
    with pytest.warns(UserWarning, match="1 stored results .* were damaged"):
        assert run_small_sweeps(path) == first
    assert (len(executed_plans), len(mc.read_sweep(path))) == (7, 6)


@pytest.mark.parametrize(
    "change",
    [
        {"env": mc.Blackjack(dealer_hits_soft_17=True)},
        {"policy": BLACKJACK.stick_on(19)},
        {"behavior": UNIFORM_POLICY},
        {"start": (13, 2, True)},
        {"gamma": 0.9},
        {"horizon": 1},
        {"episodes": 101},
        {"estimator": "ordinary"},
        {"seed": 1},
        "stream version",
    ],
    ids=lambda change: next(iter(change)),
)
def test_sweep_does_not_reuse_a_changed_configuration(path, executed_plans, monkeypatch, change):
    options = {"env": BLACKJACK, "policy": STICK_20, "episodes": 100, "seed": 0, "store": path}
    mc.sweep(mc.evaluate, {}, **options)
    if change == "stream version":
        monkeypatch.setattr(plan, "STREAM_VERSION", plan.STREAM_VERSION + 1)
    mc.sweep(mc.evaluate, {}, **options | (change if isinstance(change, dict) else {}))
    assert len(executed_plans) == count_stored_runs(path) == 2


def test_sweep_resumes_to_the_same_result_after_a_kill(path, uninterrupted_results):
    for delay in np.random.default_rng(0).uniform(0, 0.15, 4):
        before = count_stored_runs(path)
        with subprocess.Popen([sys.executable, "-c", CHILD_SCRIPT, path], cwd=ROOT) as child:
            while count_stored_runs(path) == before and child.poll() is None:
                time.sleep(0.02)
            time.sleep(delay)
            child.kill()
    assert 0 < count_stored_runs(path) < len(uninterrupted_results)
    assert list_results(run_long_sweep(path)) == uninterrupted_results


def test_store_keeps_finished_runs_on_a_full_disk(path, uninterrupted_results):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000)); "
    failed = run_python("-B", "-c", limit + CHILD_SCRIPT, path, cwd=ROOT, check=False)
    assert "disk" in failed.stderr.splitlines()[-2]
    assert "rows finished" in failed.stderr.splitlines()[-1]
    assert 0 < count_stored_runs(path) < len(uninterrupted_results)
    assert list_results(run_long_sweep(path)) == uninterrupted_results


def test_store_keeps_all_runs_of_concurrent_sweeps(path, uninterrupted_results):
    command = [sys.executable, "-c", CHILD_SCRIPT, path]
    children = [
        subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) for _ in "ab"
    ]
    assert "another sweep is writing to" in "".join(child.communicate()[1] for child in children)
    assert [child.returncode for child in children] == [0, 0]
    assert count_stored_runs(path) == len(uninterrupted_results)
    assert list_results(run_long_sweep(path)) == uninterrupted_results


@pytest.mark.parametrize(
    ("create_file", "message"),
    [
        (lambda path: path.write_text("my notes"), "not a fastmc store"),
        (lambda path: path.write_text("x"), "not a fastmc store"),
        (lambda path: run_sql(path, "CREATE TABLE cells (other)"), "not a fastmc store"),
        (
            lambda path: (Store(path).close(), run_sql(path, "PRAGMA user_version = 99")),
            "format 99",
        ),
    ],
)
def test_store_does_not_modify_an_unrecognized_file(path, create_file, message):
    create_file(path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        run_small_sweeps(path)
    assert path.read_bytes() == before


def test_store_reads_format_2_with_the_same_mdp_and_casino_values(path):
    shutil.copy(DATA / "store-format-2.db", path)
    old = mc.read_sweep(path)
    assert len(old) == 8
    resumed = format_2_sweeps(path)
    new = mc.read_sweep(path)
    assert set(old.seed) <= set(new.seed)
    for table in resumed[0], resumed[3], resumed[6]:
        assert old.set_index("seed").value[table.seed[0]] == table.value[0]
    for cached, sampled in zip(resumed, format_2_sweeps(None), strict=True):
        text = repr(cached.result[0].to_dict()).replace("0.2.0", mc.__version__)
        assert text == repr(sampled.result[0].to_dict())


def test_sweep_samples_again_only_the_rows_of_0_3_0_that_changed(path):
    shutil.copy(DATA / "store-0.3.0.db", path)
    old = mc.read_sweep(path)
    assert old.version.tolist() == ["0.3.0"] * 10
    stored = run_release_0_3_sweeps(path)
    assert set(old.seed) <= set(mc.read_sweep(path).seed)
    assert [table.result[0].version for table in stored] == ["0.3.0"] * 4 + [mc.__version__] * 6
    for cached, sampled in zip(stored, run_release_0_3_sweeps(None), strict=True):
        text = repr(cached.result[0].to_dict()).replace("'0.3.0'", repr(mc.__version__))
        assert text == repr(sampled.result[0].to_dict())
