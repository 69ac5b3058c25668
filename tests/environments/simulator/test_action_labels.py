"""A simulator's action label is never silently compared with an index."""

import pickle
from collections import Counter
from dataclasses import dataclass
from enum import Enum, IntEnum, StrEnum, auto

import numpy as np
import pytest

import fastmc as mc
from fastmc.api.adapters import get_adapter
from fastmc.estimators.base import EvaluationSpec
from tests.common import assert_within_stderr, mark_long


class Action(Enum):
    RUN = 0
    REPAIR = 1


class Numbered(IntEnum):
    RUN = auto()
    REPAIR = auto()


class Named(StrEnum):
    RUN = auto()
    REPAIR = auto()


@dataclass(frozen=True)
class Repair:
    part: int


class Settings:
    costly = "repair"


TEXT, MEMBERS, TUPLES = ["run", "repair"], list(Action), [("run", 0), ("repair", 1)]
BY_TEXT, BY_MEMBER = {"run": 0, "repair": 1}, {Action.RUN: 0, Action.REPAIR: 1}
BY_INDEX, PRICES, FLAGS = {0: 0, 1: 1}, {"repair": 1, "output": 5}, np.array([0, 1])
REPAIR = Action.REPAIR


def match_member(action):
    match action:
        case Action.REPAIR:
            return 1
    return 0


def match_text(action):
    match action:
        case "repair":
            return 1
    return 0


def is_repair(action):
    return action is Action.REPAIR


def define_step(expression):
    """Return a step whose reward is `expression`, which should be 1 for the second action only."""
    return eval(f"lambda state, action, rng: (state, float({expression}), True)")


def get_rewards(labels, expression, compiled):
    """Return the reward of each action. Compiled, only `step` is built, and no kernel."""
    env = mc.Simulator(lambda rng: 0, define_step(expression), labels, compiled=compiled)
    if not compiled:
        return [mc.evaluate(env, [index], episodes=2).value for index in range(2)]
    sampler = get_adapter(env).make_sampler(EvaluationSpec(env.uniform_policy()))
    # This compares the compiled results of both actions with Python's.
    sampler.backend.check_functions(sampler.get_behavior_probabilities(), sampler.get_limits())
    code = sampler.backend.code
    return [code.functions["step"](0, action, None)[1] for action in code.action_arguments]


BY_LABEL = [
    (MEMBERS, "action == Action.REPAIR"),
    (MEMBERS, "Action.RUN != action"),
    (MEMBERS, "action is Action.REPAIR"),
    (MEMBERS, "REPAIR is action"),
    (MEMBERS, "action in {Action.REPAIR}"),
    (MEMBERS, "BY_MEMBER[action]"),
    (MEMBERS, "match_member(action)"),
    (list(Numbered), "action is Numbered.REPAIR"),
    (list(Numbered), "action == Numbered.REPAIR.value"),
    (list(Named), "action == Named.REPAIR"),
    (list(Named), "action == 'repair'"),
    (TEXT, "action == 'repair'"),
    (TEXT, "action == Settings.costly"),
    (TEXT, "action in {'repair', 'replace'}"),
    (TEXT, "action not in ('run',)"),
    (TEXT, "BY_TEXT.get(action, 7)"),
    (TEXT, "BY_TEXT[action] + BY_INDEX[0]"),
    (TEXT, "match_text(action)"),
    (TUPLES, "action == ('repair', 1)"),
]
BY_LABEL_IN_PYTHON = [
    (MEMBERS, "action.name == 'REPAIR'"),
    (TEXT, "action.startswith('re')"),
    (TEXT, "{'run': 0, 'repair': 1}[action]"),
    (TEXT, "f'{action}' == 'repair'"),
    (TUPLES, "action[0] == 'repair'"),
    (["run", Repair(1)], "isinstance(action, Repair)"),
    (["run", None], "action is None"),
]
BY_ACTION_INDEX = [
    (MEMBERS, "action == Action.REPAIR.value"),
    (TEXT, "1 if action else 0"),
    (TEXT, "FLAGS[action]"),
    (TEXT, "BY_INDEX[action]"),
    (TEXT, "TEXT[action] == 'repair'"),
    (TEXT, "action * PRICES['repair']"),
    (TEXT, "(action in {1, 2}) and TEXT[action] != 'run'"),
    (["N", "S"], "'NS'[action] == 'S'"),
]
BY_ACTION_INDEX_IN_PYTHON = [
    (MEMBERS, "Action(action) == Action.REPAIR"),
    (MEMBERS, "BY_MEMBER[Action(action)]"),
    (TEXT, "int(str(action))"),
    (TUPLES, "TUPLES[action][1]"),
]


@pytest.mark.parametrize(
    ("labels", "expression"),
    BY_LABEL + BY_LABEL_IN_PYTHON + BY_ACTION_INDEX + BY_ACTION_INDEX_IN_PYTHON,
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_python_step_distinguishes_actions(labels, expression):
    assert get_rewards(labels, expression, compiled=False) == [0, 1]


@pytest.mark.parametrize(
    ("labels", "expression"),
    BY_LABEL + BY_ACTION_INDEX,
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_compiled_step_distinguishes_actions(labels, expression):
    assert get_rewards(labels, expression, compiled=True) == [0, 1]


@pytest.mark.parametrize(
    ("labels", "expression", "message"),
    [
        (MEMBERS, "is_repair(action)", "is_repair may test an action with `is`.*Compare with =="),
        (MEMBERS, "Action(action) is Action.REPAIR", "Compare with =="),
        (TEXT, "action in set(TEXT[1:])", r"look up int\(action\)"),
        (TEXT, "(action in {1, 2}) * PRICES['repair']", r"look up int\(action\)"),
        ([5, 1, "wait"], "action == 5", "mixes numbers with other labels"),
    ],
)
def test_simulator_rejects_ambiguous_use_of_action(labels, expression, message):
    with pytest.raises((TypeError, ValueError), match=message):
        get_rewards(labels, expression, compiled=False)


def step_machine(wear, action, rng):
    repair = action == Action.REPAIR
    wear = 0 if repair else min(wear + (rng.random() < 0.3), 9)
    return wear, 1 - wear / 9 - 2 * repair, rng.random() < 0.02


def repair_at_3(wear, rng):
    return Action.REPAIR if wear >= 3 else Action.RUN


@pytest.mark.parametrize("compiled", [True, False])
def test_evaluate_with_enum_actions_matches_exact_value(compiled):
    machine = mc.Simulator(lambda rng: 0, step_machine, Action, states=10, compiled=compiled)
    estimate = mc.evaluate(machine, repair_at_3, episodes=1e6 if compiled else 2000, seed=0)
    assert_within_stderr(estimate, 35.21)


@pytest.mark.parametrize("compiled", [mark_long(True), False])
def test_step_compares_label_in_rare_branch(compiled):
    step = define_step("state == 999 and action == 'repair'")
    env = mc.Simulator(lambda rng: rng.integers(1000), step, TEXT, compiled=compiled)
    assert_within_stderr(mc.evaluate(env, [1], episodes=30_000, seed=0), 1e-3)


def test_compiled_state_may_hold_a_label():
    def step(previous, action, rng):
        return action, float(previous != action and previous == Action.RUN), rng.random() < 0.2

    env = mc.Simulator(lambda rng: Action.RUN, step, Action)
    sampler = get_adapter(env).make_sampler(EvaluationSpec(env.uniform_policy()))
    sampler.backend.check_functions(sampler.get_behavior_probabilities(), sampler.get_limits())
    assert sampler.backend.code.checked_cases


def test_action_in_the_state_keeps_its_label():
    def step(state, action, rng):
        time, previous = state
        return (time + 1, action), float(previous in {"repair"}), time == 2

    env = mc.Simulator(lambda rng: (0, 0), step, TEXT, states=(3, 2), compiled=False)
    assert mc.evaluate(env, lambda state: "repair", episodes=2).value == 2
    assert mc.evaluate(env, lambda state, rng: "run", action="repair", episodes=2).value == 1


@pytest.mark.parametrize(
    ("labels", "allowed"),
    [
        (MEMBERS, lambda wear, action: wear or action != Action.REPAIR),
        (MEMBERS, lambda wear, action: wear or action is Action.RUN),
        (TEXT, lambda wear, action: wear or action in {"run"}),
        (TEXT, lambda wear, action: wear >= action),
    ],
)
def test_allowed_receives_same_action_type_as_step(labels, allowed):
    env = mc.Simulator(lambda rng: 0, define_step("0"), labels, states=2, allowed=allowed)
    assert env.allowed.tolist() == [[True, False], [True, True]]


def test_stored_actions_do_not_affect_later_calls():
    counts = Counter()

    def step(state, action, rng):
        counts[action] += 1
        return state, BY_TEXT[action], True

    env = mc.Simulator(lambda rng: 0, step, TEXT, compiled=False)
    assert [mc.evaluate(env, [1], episodes=2).value for _ in range(2)] == [1, 1]
    assert list(counts) == ["repair"]


def test_action_arguments_survive_pickling():
    env = mc.Simulator(lambda rng: 0, define_step("BY_TEXT[action]"), TEXT, compiled=False)
    arguments = get_adapter(env).make_sampler(EvaluationSpec([0])).backend.passed_actions
    assert [(BY_TEXT[x], int(x)) for x in pickle.loads(pickle.dumps(arguments))] == [(0, 0), (1, 1)]
