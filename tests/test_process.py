"""What only a new process shows: imports, the compile cache, signals and installation."""

import json
import shutil
import signal
import subprocess
import sys
import time

import pytest

import fastmc as mc
from problems.small_mdps import BLACKJACK, SOFT_13, STICK_20
from tests.common import ROOT, run_python

REFERENCE = ["-m", "fastmc", "reference", "--json", "--seed=0", "--threads=1", "--episodes=1e6"]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reference_value():
    return mc.evaluate(BLACKJACK, STICK_20, start=SOFT_13, episodes=1e6, seed=0).value


@pytest.fixture
def project_copy(tmp_path):
    directory = tmp_path / "copy"
    shutil.copytree(
        ROOT / "fastmc", directory / "fastmc", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, directory)
    return directory


def list_imported_modules(*arguments):
    lines = run_python("-X", "importtime", *arguments).stderr.splitlines()
    return {line.rpartition("|")[2].strip() for line in lines}


def test_libraries_are_imported_only_where_used():
    assert not list_imported_modules("-m", "fastmc", "--help") & {"numba", "numpy"}
    modules = list_imported_modules(*REFERENCE)
    assert "numba" in modules
    assert not modules & {"pandas", "matplotlib", "scipy.sparse", "duckdb", "gymnasium", "tqdm"}
    assert mc.__version__ in run_python("-m", "fastmc", "--version").stdout


def test_cache_is_hit_until_a_callee_is_edited(project_copy, reference_value):
    def run():
        process = run_python(*REFERENCE, cwd=project_copy, NUMBA_CACHE_DIR=None)
        return "Compiling" in process.stderr, json.loads(process.stdout)["value"] == reference_value

    assert [run(), run()] == [(True, True), (False, True)]
    streams = project_copy / "fastmc" / "kernels" / "random" / "streams.py"
    streams.write_text(streams.read_text("utf-8").replace("word >> 31", "word >> 29"), "utf-8")
    assert run() == (True, False)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_cache_is_rebuilt_if_damaged(tmp_path, reference_value, suffix):
    def run():
        process = run_python(*REFERENCE, NUMBA_CACHE_DIR=tmp_path)
        return "Compiling" in process.stderr, json.loads(process.stdout)["value"] == reference_value

    run()
    for path in tmp_path.rglob(f"*.{suffix}"):
        path.write_bytes(b"")
    assert [run(), run()] == [(True, True), (False, True)]


def test_cache_write_failure_keeps_the_result(tmp_path, reference_value):
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (999, 999)); import fastmc.cli; "
    process = run_python(
        "-B", "-c", limit + "fastmc.cli.run()", *REFERENCE[2:], NUMBA_CACHE_DIR=tmp_path
    )
    assert json.loads(process.stdout)["value"] == reference_value


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_predict_refuses_an_overlong_episode_in_little_memory():
    code = (
        "import fastmc as mc, pytest; from problems.small_mdps import make_one_state_mdp\n"
        "env = make_one_state_mdp([(1e-9, 0, True), (1 - 1e-9, 1, False)])\n"
        "with pytest.raises(ValueError, match='passed the limit'):\n"
        "    mc.predict(env, [0], episodes=1000)\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    assert int(run_python("-c", code, cwd=ROOT).stdout) < 800_000


@pytest.mark.long
def test_kernels_stay_within_their_arrays(tmp_path):
    code = "from tests.every_kernel import *; run_every_kernel(); assert_bounds_are_checked()"
    run_python("-c", code, cwd=ROOT, NUMBA_BOUNDSCHECK=1, NUMBA_CACHE_DIR=tmp_path)


def test_cache_is_optional(project_copy, reference_value):
    for package in project_copy.glob("fastmc/**/__init__.py"):
        # Permissions would not stop root, but nobody can make a directory in a file.
        (blocker := package.with_name("__pycache__")).touch()
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], blocker / "home")
    assert (
        json.loads(run_python(*REFERENCE, cwd=project_copy, **homes).stdout)["value"]
        == reference_value
    )


@pytest.mark.parametrize(
    "call",
    [
        "mc.evaluate(game, game.stick_on(20), episodes=n, progress=shown)",
        "mc.predict(game, game.uniform_policy(), episodes=n, progress=shown)",
        "mc.control(game, batch=1, episodes=n, progress=shown)",
        "mc.sweep(mc.control, dict(episodes=[n, n + 1]), env=game, batch=1, progress=shown)",
    ],
    ids=lambda call: call.split("(")[0],
)
def test_long_run_shows_progress_and_stops_at_ctrl_c(call):
    code = (
        "import signal, fastmc as mc; game = mc.Blackjack()\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"for n, shown in (10**7, False), (10**13, True): {call}"
    )
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE, text=True) as child:
        try:
            assert "%|" in child.stderr.read(20)
            time.sleep(0.3)
            child.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in child.communicate(timeout=30)[1]
        finally:
            child.kill()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_the_reference_job(source, project_copy, tmp_path, reference_value):
    if source == "wheel":
        run_python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, project_copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in ["init"], ["add", "."], [*author, "commit", "-m", "Copy"]:
            subprocess.run(["git", *command], cwd=project_copy, check=True, capture_output=True)
        package = f"git+{project_copy.as_uri()}"
    site = tmp_path / "site"
    run_python("-m", "pip", "install", "--no-deps", "--target", site, package)
    code = "import fastmc; fastmc.Racetrack('chicane'); print(fastmc.__file__)"
    assert run_python("-c", code, cwd=tmp_path, PYTHONPATH=site).stdout.startswith(str(site))
    process = run_python(site / "bin" / "fastmc", *REFERENCE[2:], cwd=tmp_path, PYTHONPATH=site)
    assert json.loads(process.stdout)["value"] == reference_value
