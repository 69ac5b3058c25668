"""The commands' results and error messages."""

import json

import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib.image import imread

import fastmc as mc
from fastmc.cli import main
from problems.small_mdps import (
    BLACKJACK,
    SOFT_13,
    SOFT_13_VALUE,
    STICK_20,
)
from tests.common import LOG_ESTIMATORS, ROOT, assert_within_stderrs

LOG, POLICY = (str(ROOT / "examples" / name) for name in ("log.csv", "policy.csv"))


def run_command(command, *arguments):
    completed = CliRunner().invoke(
        main, [*command.split(), *map(str, arguments)], catch_exceptions=False
    )
    assert completed.exit_code == 0, completed.output
    return json.loads(completed.stdout) if "--json" in command else completed.stdout


def test_reference_matches_evaluate_and_prints_the_exact_value():
    fields = run_command("reference --json --seed 1")
    assert (
        fields["value"]
        == mc.evaluate(BLACKJACK, STICK_20, start=SOFT_13, episodes=1e8, seed=1).value
    )
    assert (fields["exact"], fields["episodes"], fields["seed"]) == (
        pytest.approx(SOFT_13_VALUE),
        10**8,
        1,
    )
    assert fields["episodes_per_second"] == 1e8 / fields["seconds"]
    text = run_command("reference --episodes 1000")
    for phrase in "95% interval", "-0.2772041918", "standard errors", "-0.27726", "per second":
        assert phrase in text


def test_reference_accepts_other_rules():
    command = "reference --from-deal --stick-on 17 --naturals casino --natural-pays 1.5 --seed 0"
    game, fields = mc.Blackjack("casino", 1.5), run_command(command + " --json")
    assert_within_stderrs(
        fields["value"], fields["stderr"], mc.exact.evaluate(game, game.stick_on(17))
    )
    assert "-0.27726" not in run_command(command)
    assert run_command("reference --episodes 1 --json")["stderr"] is None


@pytest.mark.parametrize(
    "arguments",
    [
        "blackjack --start 13,2,true --behavior uniform --estimator per_decision",
        "racetrack --policy optimal --track chicane",
        "FrozenLake-v1 --gym is_slippery=false --horizon 10",
        "loop --gamma 0.5",
    ],
)
def test_evaluate_matches_the_exact_value(arguments):
    fields = run_command(f"evaluate {arguments} --seed 0 --json")
    assert_within_stderrs(fields["value"], fields["stderr"], fields["exact"])


@pytest.mark.parametrize("command", ["reference", "casino", "evaluate walk"])
def test_commands_sample_until_the_target_stderr(command):
    fields = json.loads(CliRunner().invoke(main, f"{command} --stderr 1e-3 --json --seed 0").stdout)
    assert 0.9e-3 < fields["stderr"] <= 1e-3


@pytest.mark.parametrize("command_name", ["evaluate", "predict", "control"])
@pytest.mark.parametrize("env", ["blackjack", "racetrack", "FrozenLake-v1"])
def test_commands_write_matching_csv_json_and_plot(command_name, env, tmp_path):
    command = f"{command_name} {env} --episodes 2e4 --gamma 0.9 --seed 0"
    command += " --method exploring_starts" * (command_name == "control")
    text = run_command(command, "--out", tmp_path / "table.csv", "--plot", tmp_path / "plot.png")
    table, fields = pd.read_csv(tmp_path / "table.csv"), run_command(command + " --json")
    name = "value" if command_name == "evaluate" else "v"
    pd.testing.assert_series_equal(
        table[name], pd.Series(fields[name], dtype=float), check_names=False
    )
    assert "20,000" in text
    assert imread(tmp_path / "plot.png").std() > 0.05


def test_estimate_matches_evaluate_for_every_estimator(tmp_path):
    estimates = run_command("estimate --json --gamma 0.9", LOG, "--policy", POLICY)["estimates"]
    log, policy = mc.read_episodes(LOG), mc.read_policy(POLICY)
    assert {name: fields["value"] for name, fields in estimates.items()} == {
        name: mc.evaluate(log, policy, estimator=name, gamma=0.9).value
        for name in [*LOG_ESTIMATORS, "model"]
    }
    assert "effective sample size" in run_command("estimate", LOG, "--plot", tmp_path / "plot.png")


def test_figures_writes_every_figure(tmp_path):
    run_command("figures --out", tmp_path / "new")
    paths = sorted((tmp_path / "new").iterdir())
    assert [path.stem for path in paths] == [*(f"figure-5.{k}" for k in "1234"), "racetrack"]
    assert all(imread(path).std() > 0.05 for path in paths)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        *[
            (f"reference --episodes {n}", "episodes must be an integer")
            for n in (0, -1, 2.5, "nan")
        ],
        ("reference --episodes many", "not a number"),
        ("reference --sum 25", "is not a state"),
        ("reference --stick-on 5", "total to stick on"),
        ("reference --natural-pays 1.5", "natural_pays needs"),
        ("evaluate Nothing-v0", "cannot make"),
        ("evaluate FrozenLake-v1 --gym slippy=1", "slippy"),
        ("evaluate racetrack --track nowhere.txt", "nowhere.txt"),
        ("evaluate racetrack --naturals book", "does not apply"),
        ("predict blackjack --policy nowhere.csv", "not a policy file"),
        ("predict blackjack --out nowhere/v.csv", "does not exist"),
        ("evaluate CliffWalking-v1 --policy stick:3", "is not a policy file"),
        ("estimate nowhere.csv", "does not exist"),
        ("verify --only nothing", "no check"),
    ],
)
def test_commands_report_invalid_input_without_a_traceback(command, message):
    completed = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert completed.exit_code in (1, 2)
    assert message in completed.stderr
