"""`best`: its guarantee, its sample sizes, and its undecided results."""

import json
import threading
from _thread import interrupt_main

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.stats import binom

import fastmc as mc
from fastmc.cli import main
from fastmc.estimators.base import StepBudgets
from fastmc.estimators.race import Race
from problems import selection_problems
from problems.selection_problems import Arm
from problems.small_mdps import BLACKJACK, make_one_state_mdp
from tests.common import assert_within_stderr, assert_within_stderrs, mark_long

THRESHOLD_GRID = {"policy": {total: BLACKJACK.stick_on(total) for total in range(12, 22)}}
TIED_ACTIONS = make_one_state_mdp(*[[(0.5, 1, True), (0.5, 0, True)]] * 2)
NORMAL_GRIDS = [
    name
    for name, arms in selection_problems.ARM_GRIDS.items()
    if not any(arm.probability for arm in arms)
]


def count_errors(arms, seed_count):
    """Return the wrong choices and the missed intervals among `seed_count` decided runs."""
    runs = [selection_problems.choose_arm(arms, seed, threads=1) for seed in range(seed_count)]
    assert all(choice.decided for choice, *_ in runs)
    return np.sum([(not is_right, not covers) for _, is_right, covers in runs], axis=0)


def compute_error_limit(seed_count):
    """Return the count that errors at a rate of 5% exceed with probability 1e-3."""
    return binom.isf(1e-3, seed_count, 0.05)


@pytest.fixture
def _minimal_first_round(monkeypatch):
    """The default first round alone ranks these arms, so it would hide a fault in the bounds."""
    monkeypatch.setattr(
        "fastmc.estimators.simulator.sampler._COMPILED_BUDGETS", StepBudgets(64, 64, 64)
    )


@pytest.mark.long
@pytest.mark.usefixtures("_minimal_first_round")
@pytest.mark.parametrize("name", NORMAL_GRIDS)
def test_best_bounds_hold_at_the_stated_rate(name):
    assert count_errors(selection_problems.ARM_GRIDS[name], 200).max() <= compute_error_limit(200)


@pytest.mark.long
@pytest.mark.usefixtures("_minimal_first_round")
@pytest.mark.parametrize("name", NORMAL_GRIDS)
def test_best_error_limit_detects_bounds_of_one_stderr(name, monkeypatch):
    def make_race_without_risk(estimators, first_level_episodes, within, risk, seed):
        return Race(estimators, first_level_episodes, within, None, seed)

    monkeypatch.setattr("fastmc.api.best.Race", make_race_without_risk)
    assert count_errors(selection_problems.ARM_GRIDS[name], 200)[0] > compute_error_limit(200)


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [name for name in selection_problems.ARM_GRIDS if name not in NORMAL_GRIDS]
)
def test_best_is_right_at_the_stated_rate_with_skewed_returns(name):
    assert count_errors(selection_problems.ARM_GRIDS[name], 100)[0] <= compute_error_limit(100)


@pytest.mark.usefixtures("_minimal_first_round")
@pytest.mark.parametrize("name", selection_problems.BORROWED_OUTCOMES)
def test_best_allows_for_an_outcome_that_another_candidate_showed(name, monkeypatch):
    # The first round is 1,000 times smaller, so outcomes are that much smaller and more frequent.
    arms = [
        arm._replace(probability=min(1000 * arm.probability, 0.3), loss=arm.loss / 1000)
        for arm in selection_problems.BORROWED_OUTCOMES[name]
    ]
    assert count_errors(arms, 40)[0] <= compute_error_limit(40)
    monkeypatch.setattr(Race, "_get_outcome_size", lambda race: 0.0)
    assert count_errors(arms, 40)[0] > compute_error_limit(40)


@pytest.mark.parametrize("name", list(selection_problems.RARE_GRIDS)[:2])
@pytest.mark.parametrize("seed_count", [1, mark_long(20)])
def test_best_finds_an_outcome_of_one_percent_among_many_candidates(name, seed_count):
    for seed in range(seed_count):
        choice, is_right = selection_problems.RARE_GRIDS[name].choose(seed)
        assert (choice.decided, is_right) == (True, True)


def test_best_is_undecided_if_every_return_is_equal():
    runs = [
        selection_problems.RARE_GRIDS["five lotteries at 1e-6"].choose(seed) for seed in range(10)
    ]
    assert not any(choice.decided and not is_right for choice, is_right in runs)
    assert "no candidate's return varied" in runs[0][0].reason


def test_best_decides_among_constant_returns_that_differ():
    env = selection_problems.OFFERS.with_parameters(probability=1.0)
    choice = mc.best({"number": [20, 40, 30]}, env=env, seed=0)
    assert (choice.labels, choice.decided) == ({"number": 40}, True)
    assert (choice.estimate.value, choice.estimate.stderr < 1e-3) == (40, True)


def test_best_decides_a_tie_if_the_simulator_is_deterministic():
    env = mc.Simulator(lambda rng: 0, lambda state, action, rng: (0, 0.1, True), 2, compiled=False)
    assert mc.best({"action": [0, 1]}, env=env, policy=[0], episodes=2000, seed=0).decided


def test_best_does_not_decide_on_a_first_round_that_a_cap_made_tiny():
    grid = {"number": range(100)}
    keywords = {"env": selection_problems.OFFERS.with_parameters(probability=1e-9), "within": 1.0}
    choice = mc.best(grid, episodes=4e5, seed=0, **keywords)
    assert (choice.decided, choice.episodes <= 4e5) == (False, True)
    assert "every candidate had the 4,096" in choice.reason
    assert mc.best(grid, episodes=4e6, seed=0, **keywords).decided


def test_best_sizes_the_first_round_in_steps():
    grid = {"low": [0, 1, 2], "high": [24, 60]}
    choice = mc.best(
        grid, within=1e3, seed=0, **selection_problems.INVENTORY | {"horizon": 100_000}
    )
    assert choice.decided
    assert choice.played.min() < 100 <= choice.played.max() < 1000
    prices = mc.best({"number": range(100)}, env=selection_problems.OFFERS, within=1.0, seed=0)
    assert prices.played.min() > 10_000


def test_best_samples_only_the_incumbent_for_a_loss_that_a_noisy_candidate_showed():
    arms = [Arm(-0.06 * index, 0.1) for index in range(5)] + [Arm(-1e6, 3e3)]
    choice, is_right, _ = selection_problems.choose_arm(arms, 0)
    assert (choice.decided, is_right) == (True, True)
    assert choice.played[0] >= 8 * choice.played[1:].max()


def test_best_matches_the_exact_choice_and_samples_inferior_candidates_little():
    choice, exact = (
        mc.best(THRESHOLD_GRID, env=BLACKJACK, within=0.005, seed=0),
        mc.exact.best(THRESHOLD_GRID, env=BLACKJACK),
    )
    assert choice.decided
    assert exact.gaps[choice.chosen] <= 0.005
    assert_within_stderr(choice.estimate, exact.values[choice.chosen])
    table = choice.to_frame()
    assert_within_stderrs(table.gap, table.gap_stderr, exact.values[choice.chosen] - exact.values)
    assert table.episodes.iloc[-1] < table.episodes.max() / 50
    assert table.episodes.sum() + choice.estimate.episodes == choice.episodes


def test_best_selects_among_a_thousand_reorder_levels():
    choice = mc.best(selection_problems.LEVELS, within=1.0, seed=0, **selection_problems.INVENTORY)
    assert (choice.labels, choice.decided) == ({"low": 1, "high": 24}, True)
    assert choice.episodes < 1e6
    assert choice.plot().images


def test_best_uses_the_mdp_to_find_an_unobserved_reward():
    env = make_one_state_mdp([(1, 1, True)], [(2e-6, 1e6, True), (1 - 2e-6, 0, True)])
    choice = mc.best({"action": [0, 1]}, env=env, policy=[0], within=0.1, seed=0)
    assert (choice.labels, choice.decided) == ({"action": 1}, True)


def test_best_is_undecided_on_a_tie_a_cap_or_an_infinite_stderr(monkeypatch):
    monkeypatch.setattr("fastmc.api.best._MAX_TIE_STEPS", 1 << 24)
    keywords = {"env": TIED_ACTIONS, "policy": [0], "seed": 0}
    assert "too close" in mc.best({"action": [0, 1]}, **keywords).reason
    assert mc.best({"action": [0, 1]}, within=0.01, **keywords).decided
    capped = mc.best(THRESHOLD_GRID, env=BLACKJACK, within=1e-4, episodes=1e5, seed=0)
    assert (capped.decided, "cap was reached" in capped.reason, capped.episodes <= 1e5) == (
        False,
        True,
        True,
    )
    heavy_tailed = mc.Simulator(
        lambda rng: 0, lambda s, a, rng: (s, a * rng.random() ** -0.95, True), 2
    )
    choice = mc.best({"action": [0, 1]}, env=heavy_tailed, policy=[0], within=1e3, seed=0)
    assert (choice.decided, "infinite" in choice.reason) == (False, True)


def test_best_keeps_the_partial_result_on_keyboard_interrupt():
    mc.best({"action": [0, 1]}, env=TIED_ACTIONS, policy=[0], within=1)
    threading.Timer(0.5, interrupt_main).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        mc.best({"action": [0, 1]}, env=TIED_ACTIONS, policy=[0], episodes=1e14)
    choice = caught.value.partial
    assert not choice.decided
    assert choice.to_frame().value.tolist() == pytest.approx([0.5, 0.5], abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"within": -1}, "within must be 0 or more"),
        ({"confidence": 95}, "confidence must be from 0.5"),
        ({"episodes": 5}, "too few for 10 candidates"),
        ({"stderr": 0.1}, "stderr= does not apply"),
        ({"estimator": "model"}, "requires a built-in streaming estimator"),
        (
            {"env": mc.simulate(BLACKJACK, BLACKJACK.uniform_policy(), episodes=9)},
            "best does not take a log",
        ),
    ],
)
def test_best_names_an_invalid_argument(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mc.best(THRESHOLD_GRID, **{"env": BLACKJACK} | options)


def test_best_command_and_candidates_plot_show_the_grid(tmp_path):
    options = ["--grid", "policy=stick:16,stick:20", "--json", "--plot", tmp_path / "a.png"]
    completed = CliRunner().invoke(main, ["best", "blackjack", *map(str, options)])
    assert json.loads(completed.stdout)["labels"] == {"policy": "stick:16"}
    table = mc.sweep("evaluate", THRESHOLD_GRID, env=BLACKJACK, episodes=999, runs=2, seed=0)
    (line,) = mc.plots.candidates(table).lines
    assert line.get_ydata() == pytest.approx(table.groupby("policy").value.mean().to_numpy())
