"""Functions agree on every environment type, and each keyword has an effect or is rejected."""

import inspect
from functools import cache
from itertools import product

import pytest

import fastmc as mc
from problems.small_mdps import make_one_state_mdp
from tests.common import assert_sample_mean, assert_within_stderr, assert_within_stderrs, mark_long


def list_outcomes(position, action):
    up_probability = 0.35 + 0.3 * action
    moves = (up_probability, position + 1), (1 - up_probability, position - 1)
    return [
        (probability, next_position, (next_position == 4) - 0.05 * action, next_position in (0, 4))
        for probability, next_position in moves
    ]


def step(position, action, rng):
    position += 1 if rng.random() < 0.35 + 0.3 * action else -1
    return position, (position == 4) - 0.05 * action, position in (0, 4)


MDP = mc.MDP.from_step(list_outcomes, start=2, actions=2)
TARGET, OTHER = ({state: [1 - p, p] for state in range(5)} for p in (0.7, 0.5))
GENERATIVE_KINDS = "mdp", "compiled", "python"
KINDS = *GENERATIVE_KINDS, "log"


@cache
def get_environment(kind):
    if kind == "log":
        return mc.simulate(MDP, OTHER, start={1: 0.5, 2: 0.5}, episodes=20_000, seed=9)
    if kind in ("mdp", "casino"):
        return MDP if kind == "mdp" else mc.Casino(decks=1)
    return mc.Simulator(lambda rng: 2, step, 2, states=range(1, 4), compiled=kind == "compiled")


def make_policies(kind):
    labels = get_environment(kind).states
    return [{state: policy[state] for state in labels} for policy in (TARGET, OTHER)]


def make_budget(kind, episodes=4000):
    return {"seed": 0} | ({} if kind == "log" else {"episodes": episodes})


@pytest.mark.parametrize(
    ("kind", "has_horizon"),
    [
        mark_long(*case) if case == ("compiled", False) else case
        for case in product(KINDS, [False, True])
    ],
)
def test_functions_match_the_exact_solution(kind, has_horizon):
    spec = {"gamma": 0.9, "horizon": 3} if has_horizon else {}
    env, (target, other) = get_environment(kind), make_policies(kind)
    expected, other_expected = (mc.exact.evaluate(MDP, x, **spec) for x in (TARGET, OTHER))
    keywords = make_budget(kind) | spec | {"start": 2}
    assert_within_stderr(mc.evaluate(env, target, **keywords), expected)
    for estimator in "ordinary", "doubly_robust", "model":
        behavior = None if kind == "log" else other
        assert_within_stderr(
            mc.evaluate(env, target, behavior=behavior, estimator=estimator, **keywords), expected
        )
    assert_within_stderr(mc.difference(env, target, other, **keywords), expected - other_expected)
    values, start_index = mc.predict(env, target, **keywords), env.index(2)
    assert_within_stderrs(values.v[start_index], values.v_stderr[start_index], expected)
    distribution = mc.distribution(env, None if kind == "log" else other, **keywords)
    assert_within_stderrs(
        distribution.mean, distribution.std / distribution.episodes**0.5, other_expected
    )
    solution = mc.control(env, method="model", **keywords)
    greedy_value = mc.exact.evaluate(MDP, lambda x: solution.greedy_by_label[x], **spec)
    assert greedy_value == pytest.approx(mc.exact.evaluate(MDP, lambda x: 1, **spec), abs=0.03)
    greedy_pair = start_index, solution.greedy[start_index]
    assert_within_stderrs(solution.q[greedy_pair], solution.q_stderr[greedy_pair], greedy_value)
    if kind in GENERATIVE_KINDS:
        assert_within_stderr(solution.estimate, greedy_value)
        runs = mc.replicate(env, target, **keywords | {"runs": 40, "episodes": 100})
        assert_sample_mean(runs.estimates["weighted"].ravel(), expected)
        choice = mc.best(
            {"policy": {"a": other, "b": target}}, env=env, **keywords | {"episodes": None}
        )
        assert (choice.labels, choice.decided) == ({"policy": "b"}, True)
        assert_within_stderr(choice.estimate, expected)


def test_functions_match_the_exact_solution_in_a_casino():
    casino = get_environment("casino")
    expected, basic = mc.exact.evaluate(casino), casino.basic_strategy()
    hit_11 = basic.replace({("hard 11", card): "H" for card in range(1, 11)})
    keywords = {"episodes": 1e6, "seed": 0}
    assert_within_stderr(mc.evaluate(casino, **keywords), expected)
    assert_within_stderr(
        mc.difference(casino, basic, hit_11, **keywords),
        expected - mc.exact.evaluate(casino, hit_11),
    )
    distribution = mc.distribution(casino, **keywords)
    assert_within_stderrs(distribution.mean, distribution.std / 1e3, expected)
    runs = mc.replicate(casino, runs=30, episodes=1e4, seed=0)
    assert_sample_mean(runs.estimates["weighted"].ravel(), runs.exact)
    choice = mc.best({"policy": {"hit 11": hit_11, "basic": basic}}, env=casino, seed=0)
    assert (choice.labels, choice.decided) == ({"policy": "basic"}, True)


@pytest.mark.parametrize(
    ("kind", "function_name"),
    [("log", "replicate"), ("log", "simulate"), ("casino", "predict"), ("casino", "simulate")],
)
def test_unsupported_function_raises_with_a_hint(kind, function_name):
    with pytest.raises(TypeError, match=f"{function_name} does not take a .*; .*(MDP|Blackjack)"):
        getattr(mc, function_name)(
            get_environment(kind), episodes=9, **{"runs": 2} if function_name == "replicate" else {}
        )


def update_first_pair(learner, episode):
    learner.q[episode.states[0], episode.actions[0]] += 0.5


def add_reward(learner, step):
    learner.q[step.state, step.action] += step.reward


KEYWORD_VALUES = {
    "start": 1,
    "gamma": 0.5,
    "horizon": 2,
    "stderr": 0.1,
    "action": 0,
    "q": 0.5,
    "visits": "every",
    "step_size": 0.3,
    "curve": [10],
    "epsilon": 0.4,
    "batch": 7,
    "explore": "focused",
    "steps": 500,
    "count": "hi-lo",
    "initial_values": 5.0,
    "estimator": "ordinary",
    "method": "off_policy",
    "update": update_first_pair,
    "on_step": add_reward,
}
# Required arguments, and execution options, which other tests show to have no effect.
NOT_VARIED = {
    "env",
    "policy",
    "a",
    "b",
    "episodes",
    "runs",
    "seed",
    "threads",
    "progress",
    "client",
    "device",
}


FUNCTION_NAMES = "evaluate", "predict", "difference", "distribution", "replicate", "control"
UNSUPPORTED = {("log", "replicate"), ("casino", "predict")}
LEARNER_KEYWORDS = {"batch", "curve", "initial", "initial_values", "step_size", "update"}
METHOD_KEYWORDS = {"behavior", "epsilon", "explore", "method", "on_step"}
# The only keywords that may be rejected. Any other must be accepted, and change the result.
REJECTABLE = {
    ("mdp", "difference"): {"behavior", "estimator"},
    ("mdp", "control"): {"count"},
    ("python", "difference"): {"behavior", "estimator"},
    ("python", "control"): {"count", "explore"},
    ("log", "evaluate"): {"action", "stderr"},
    ("log", "difference"): {"stderr"},
    ("log", "control"): LEARNER_KEYWORDS | METHOD_KEYWORDS | {"count", "steps"},
    **{
        ("casino", function_name): {*KEYWORD_VALUES, "behavior", "initial"} - {"count", "stderr"}
        for function_name in FUNCTION_NAMES
    },
}


def get_prerequisites(kind, function_name, name):
    """Return the other keywords without which the keyword `name` has no effect."""
    if name in REJECTABLE.get((kind, function_name), ()):
        return {}
    if name == "estimator" and kind in GENERATIVE_KINDS:  # The estimators differ only off-policy.
        return {"behavior": make_policies(kind)[1]}
    keywords = {
        "initial_values": {"step_size": 0.01},  # A sample average ignores them.
        "q": {"estimator": "doubly_robust"},
    }.get(name, {})
    if function_name == "control" and name in LEARNER_KEYWORDS | {"explore"}:
        keywords |= {"method": "exploring_starts" if name == "explore" else "epsilon_soft"}
    return keywords


def assert_keywords_have_effect(function, kind, function_name):
    """Assert that each keyword changes the result, or is in REJECTABLE and is named by an error."""
    env = mc.Casino(1, 26) if kind == "casino" else get_environment(kind)
    target, other = [None] * 2 if kind == "casino" else make_policies(kind)
    arguments = {
        "difference": [target, other],
        "control": [],
        "distribution": [None if kind == "log" else target],
    }.get(function_name, [target])
    changes = KEYWORD_VALUES | {"behavior": target or [0], "initial": other or [0]}
    if kind in GENERATIVE_KINDS and function_name != "control":
        changes["behavior"] = other
    defaults = make_budget(kind, 1e5 if kind == "casino" else 300)
    defaults |= {"runs": 2} if function_name == "replicate" else {}

    def compute_fields(keywords):
        budget = {"episodes": None} if "steps" in keywords and kind in GENERATIVE_KINDS else {}
        fields = function(env, *arguments, **defaults | budget | keywords).to_dict()
        # Where every state can be reached, control's start changes only where it is evaluated.
        start = fields["parameters"].get("start") if function_name == "control" else None
        return fields | {"parameters": start}

    default_fields = compute_fields({})
    assert compute_fields({}) == default_fields
    for name in sorted(
        inspect.signature(getattr(mc, function_name)).parameters.keys() - NOT_VARIED
    ):
        prerequisites = get_prerequisites(kind, function_name, name)
        baseline = compute_fields(prerequisites) if prerequisites else default_fields
        try:
            changed = compute_fields(prerequisites | {name: changes[name]})
        except (ValueError, TypeError) as error:
            message = str(error)
        else:
            assert changed != baseline, f"{name}= was ignored"
            continue
        assert name in REJECTABLE.get((kind, function_name), ()), f"{name}= was rejected: {message}"
        assert name in message or f"{changes[name]}" in message


@pytest.mark.parametrize(
    ("kind", "function_name"),
    [
        x
        for x in product(["mdp", "python", "log", "casino"], FUNCTION_NAMES)
        if x not in UNSUPPORTED
    ],
)
def test_each_keyword_changes_the_result_or_is_rejected(kind, function_name):
    assert_keywords_have_effect(getattr(mc, function_name), kind, function_name)


def test_keyword_check_detects_an_ignored_or_rejected_keyword():
    def ignore_gamma(*arguments, gamma=1.0, **keywords):
        return mc.distribution(*arguments, **keywords)

    def reject_gamma(*arguments, **keywords):
        if "gamma" in keywords:
            raise TypeError("gamma= does not apply")
        return mc.distribution(*arguments, **keywords)

    def reject_everything(*arguments, **keywords):
        raise TypeError("rejected")

    with pytest.raises(AssertionError, match="gamma= was ignored"):
        assert_keywords_have_effect(ignore_gamma, "mdp", "distribution")
    with pytest.raises(AssertionError, match="gamma= was rejected"):
        assert_keywords_have_effect(reject_gamma, "mdp", "distribution")
    with pytest.raises(TypeError, match="rejected"):
        assert_keywords_have_effect(reject_everything, "mdp", "distribution")


@pytest.mark.parametrize("compiled", [mark_long(True), False])
def test_functions_use_the_smaller_of_horizon_and_time_limit(compiled):
    env = mc.Simulator(
        lambda rng: 0,
        lambda s, a, rng: (s, 1.0, False),
        1,
        states=1,
        time_limit=5,
        compiled=compiled,
    )
    keywords = {"horizon": 20, "episodes": 200, "seed": 0}
    values = [mc.evaluate(env, **keywords).value, mc.predict(env, **keywords).v[0]]
    values += [
        mc.control(env, method=name, **keywords).q.item() for name in ("model", "epsilon_soft")
    ]
    # Every visit of "epsilon_soft" counts, with the 5, 4, ..., 1 steps that remain.
    assert values == pytest.approx([5, 5, 5, 3])


def test_control_with_a_step_size_converges_to_the_finite_horizon_value():
    keywords = {"method": "exploring_starts", "step_size": 0.1, "episodes": 5000, "seed": 0}
    solution = mc.control(make_one_state_mdp([(1, -1, False)]), horizon=10, **keywords)
    assert solution.q.item() == pytest.approx(-10)


def test_predict_control_and_best_give_the_same_results_on_dask():
    distributed = pytest.importorskip("distributed")

    def run_functions(**options):
        return [
            mc.predict(MDP, TARGET, episodes=1e5, seed=0, **options),
            mc.control(
                MDP, method="exploring_starts", batch=50_000, episodes=1e5, seed=0, **options
            ),
            mc.control(MDP, method="model", steps=5000, seed=0, **options),
            mc.best({"action": [0, 1]}, env=MDP, policy=TARGET, seed=0, **options),
        ]

    with distributed.Client(processes=False, n_workers=1, dashboard_address=None) as client:
        assert run_functions(client=client) == run_functions(threads=1) == run_functions(threads=2)
