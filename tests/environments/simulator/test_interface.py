"""What a simulator accepts: ordinary Python, allowed actions, starts and measures."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

import fastmc as mc
from fastmc.api.adapters import get_adapter
from fastmc.environments.compiler import compiler
from fastmc.estimators.base import EvaluationSpec
from problems.small_mdps import make_random_problem
from tests.common import assert_within_stderr, assert_within_stderrs, mark_long
from tests.environments.compiler import coding_styles

parametrize_compiled = pytest.mark.parametrize("compiled", [True, False])
REJECTED_STYLES = {"epidemic": "a dict cannot be part of a state; use a NamedTuple"}


def compile_and_check(env):
    sampler = get_adapter(env).make_sampler(EvaluationSpec(env.uniform_policy(), horizon=20))
    sampler.backend.check_functions(sampler.get_behavior_probabilities(), sampler.get_limits())
    return sampler.backend.code


@pytest.mark.slow
@pytest.mark.parametrize("name", coding_styles.STYLES)
def test_compiler_accepts_style_or_rejects_it_in_two_lines(name):
    env = coding_styles.STYLES[name]()
    if name not in REJECTED_STYLES:
        assert compile_and_check(env).checked_cases
        return
    with pytest.raises(TypeError, match=REJECTED_STYLES[name]) as error_info:
        compile_and_check(env)
    assert str(error_info.value).count("\n") <= 1


def test_compiled_assignment_expression_matches_python():
    def step(state, action, rng):
        total = both = 2.0 * state
        if (above := state + 1) > state:
            total += above
        while (total := total * 2) < 50:
            both += abs(less := both - 30) + less
        total += sum(half for x in range(state) if (half := x / 2) > 0.7)
        return state, total + both + (shared := state * 3) + (lambda: shared)(), True

    estimate = mc.evaluate(mc.Simulator(lambda rng: 5, step, 1), episodes=9)
    assert estimate.value == step(5, 0, None)[1]


@pytest.mark.parametrize(
    ("step", "hint"),
    [
        (lambda s, a, rng: (s, math.comb(s, 2), True), "math.comb cannot be compiled"),
        (lambda s, a, rng: (s, Shop(s).mean, True), "Make this class a NamedTuple"),
        (lambda s, a, rng: (s, sum(tuple(np.ones(s))), True), "Use a list, or write the parts"),
        (lambda s, a, rng: (s, len(f"{s:3}"), True), "Leave the format"),
        (
            lambda s, a, rng: (s, np.linalg.det(s), True),
            "det does not take arguments of these types",
        ),
    ],
)
def test_compile_error_has_hint(step, hint):
    with pytest.raises(TypeError, match=rf"test_interface\.py.*\n.*{hint}"):
        compile_and_check(mc.Simulator(lambda rng: 3, step, 1))


def test_evaluate_rejects_tuple_of_other_length_than_state():
    env = mc.Simulator(lambda rng: (0, 0), lambda s, a, rng: (s, sum(tuple(np.ones(3))), True), 1)
    with pytest.raises(ValueError, match="as long as the state"):
        mc.evaluate(env, episodes=9)


def test_evaluate_rejects_rare_negative_integer_power():
    def step(state, action, rng):
        return state, 2 ** (-1 if rng.random() < 1e-5 else 3), True

    with pytest.raises(ValueError, match="negative power needs a float"):
        mc.evaluate(mc.Simulator(lambda rng: 0, step, 1), episodes=1e7, seed=0)


@pytest.mark.parametrize("reset", [lambda rng: [0, 0], mark_long(lambda rng: np.zeros(2, int))])
def test_control_accepts_list_or_array_observation(reset):
    def step(dials, dial, rng):
        dials = dials.copy()
        dials[dial] += 1
        return dials, dials[0] * dials[1], sum(dials) == 2

    solution = mc.control(mc.Simulator(reset, step, 2, states=(3, 3)), steps=1e4, seed=0)
    assert [solution.greedy_by_label[observation] for observation in [(1, 0), (0, 1)]] == [1, 0]
    with pytest.raises(ValueError, match=r"one number for each part|outside states"):
        mc.control(mc.Simulator(reset, step, 2, states=(3, 3, 3)), steps=1e4)


def test_compile_error_names_recursion():
    def compute_depth(n):
        return 0 if n == 0 else 1 + compute_depth(n - 1)

    with pytest.raises(TypeError, match=r"test_interface\.py.*\n.*recursion"):
        compile_and_check(
            mc.Simulator(lambda rng: 3, lambda s, a, rng: (s, compute_depth(s), True), 1)
        )


@parametrize_compiled
def test_evaluate_rejects_gymnasium_five_tuple(compiled):
    env = mc.Simulator(
        lambda rng: 0, lambda s, a, rng: (s, 1, True, False, {}), 1, compiled=compiled
    )
    with pytest.raises(TypeError, match="five values are Gymnasium's"):
        mc.evaluate(env, episodes=9)


class Day(NamedTuple):
    profit: float
    sold: int
    demand: int


@dataclass
class Shop:
    mean: float = 4.0
    level: int = 5


def step_shop(stock, order, rng, shop):
    demand = rng.poisson(shop.mean)
    sold = min(stock + order, demand)
    return stock + order - sold, Day(3.0 * sold - order, sold, demand), False


def order_up_to_level(stock, rng, shop):
    return max(shop.level - stock, 0)


def make_shop(compiled):
    options = {"states": 9, "parameters": Shop(), "compiled": compiled}
    return mc.Simulator(lambda rng, _: 0, step_shop, 9, allowed=lambda x, a: x + a < 9, **options)


def compute_mean_sales(level):
    return stats.poisson(4).expect(lambda x: np.minimum(x, level))


@parametrize_compiled
def test_evaluate_estimates_measures_and_their_ratio(compiled):
    estimate = mc.evaluate(make_shop(compiled), order_up_to_level, horizon=3, episodes=5000, seed=0)
    assert estimate.measures["profit"].value == estimate.value
    assert_within_stderr(estimate.measures["sold"], 3 * compute_mean_sales(5))
    assert_within_stderr(estimate.measures["demand"], 12)
    assert_within_stderr(estimate.ratio("sold", "demand"), compute_mean_sales(5) / 4)
    difference = mc.difference(
        make_shop(compiled), order_up_to_level, [0] * 9, horizon=3, episodes=2000, seed=0
    )
    assert_within_stderr(difference.measures["sold"], 3 * compute_mean_sales(5))
    assert difference.measures["demand"].value == 0  # Both use the same random demand.


def test_ratio_stderr_matches_standard_deviation_over_seeds():
    arguments = {"horizon": 3, "episodes": 2000}
    runs = [
        mc.evaluate(make_shop(True), order_up_to_level, seed=x, **arguments).ratio("sold", "demand")
        for x in range(300)
    ]
    values, stderrs = np.array([(run.value, run.stderr) for run in runs]).T
    assert 0.85 < np.median(stderrs) / values.std() < 1.3


def test_sweep_has_parameter_axes_and_measure_columns(tmp_path, monkeypatch):
    arguments = {
        "env": make_shop(True),
        "policy": order_up_to_level,
        "horizon": 1,
        "episodes": 1e4,
        "seed": 0,
    }
    sweep = partial(
        mc.sweep, "evaluate", {"level": [3, 5, 7]}, paired=True, store=tmp_path / "s", **arguments
    )
    mc.evaluate(**arguments)
    monkeypatch.setattr(compiler, "lower_to_ir", None)
    table = sweep()
    assert_within_stderrs(table.sold, table.sold_stderr, [compute_mean_sales(x) for x in (3, 5, 7)])
    assert table.demand.nunique() == 1
    assert sweep().result[2].ratio("sold", "demand") == table.result[2].ratio("sold", "demand")
    with pytest.raises(TypeError, match="'levle' is not a field"):
        mc.sweep("evaluate", {"levle": [3]}, **arguments)


@parametrize_compiled
def test_evaluate_takes_a_start_and_first_action(compiled):
    estimate = mc.evaluate(
        make_shop(compiled), order_up_to_level, horizon=1, start=2, action=1, episodes=5000, seed=0
    )
    assert_within_stderr(estimate, 3 * compute_mean_sales(3) - 1)
    with pytest.raises(ValueError, match="allowed= forbids"):
        mc.evaluate(
            make_shop(compiled), order_up_to_level, horizon=1, start=8, action=1, episodes=9
        )
    with pytest.raises(ValueError, match=r"outside states=\(9,\): 77"):
        mc.evaluate(make_shop(compiled), order_up_to_level, horizon=1, start=77, episodes=9)


class Board(NamedTuple):
    cells: np.ndarray
    turn: int


@parametrize_compiled
def test_evaluate_copies_start_for_each_episode(compiled):
    def step(board, action, rng):
        board.cells[action] += 1
        return Board(board.cells, board.turn + 1), float(board.cells[0]), board.turn == 2

    env = mc.Simulator(lambda rng: Board(np.zeros(2, np.int64), 0), step, 2, compiled=compiled)
    start = Board(np.array([5, 0]), 1)
    assert mc.evaluate(env, lambda board, rng: 0, start=start, episodes=999).value == 13
    assert start.cells[0] == 5


@pytest.mark.parametrize("off_policy", [False, True])
def test_evaluate_with_first_action_on_mdp_estimates_q(off_policy):
    env, target, behavior = make_random_problem(1)
    q = mc.exact.predict(env, target, gamma=0.9).q
    assert mc.exact.evaluate(env, target, action=1, gamma=0.9) == pytest.approx(env.start @ q[:, 1])
    arguments = {
        "behavior": behavior if off_policy else None,
        "gamma": 0.9,
        "episodes": 1e5,
        "seed": 0,
    }
    assert_within_stderr(mc.evaluate(env, target, start=1, action=0, **arguments), q[1, 0])


@parametrize_compiled
def test_evaluate_requires_allowed_action_only_in_non_terminal_states(compiled):
    def make_walk(stop):
        def step(position, action, rng):
            return position + 1, 1.0, position + 1 == stop

        options = {"states": range(-2, 5), "allowed": lambda position, action: position < 2}
        return mc.Simulator(lambda rng: -2, step, 2, compiled=compiled, **options)

    assert mc.evaluate(make_walk(2), lambda position: 1, episodes=9).value == 4
    with pytest.raises(ValueError, match="no action is allowed there: 2"):
        mc.evaluate(make_walk(3), lambda position: 1, episodes=9)
