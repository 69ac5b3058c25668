"""Problems for measuring 95% intervals: hard ones, where samples mislead, and easy ones."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

import fastmc as mc
from examples.machine import LOGGING_POLICY, machine
from fastmc.core.policy import make_epsilon_greedy_policy
from fastmc.estimators.sampling.registry import ESTIMATORS, IMPORTANCE_SAMPLING_ESTIMATORS

from .random_mdps import EXAMPLES


class CoverageProblem(NamedTuple):
    is_hard: bool
    env: mc.MDP
    target: Any
    behavior: Any
    episodes: int
    gamma: float = 1.0


def make_one_step_mdp(probabilities, rewards) -> mc.MDP:
    outcomes = [
        (p, 0, r, True) for p, r in zip(probabilities / np.sum(probabilities), rewards, strict=True)
    ]
    return mc.MDP.from_step(lambda *_: outcomes, start=0, actions=1)


def make_action_reward_mdp(steps: int) -> mc.MDP:
    return mc.MDP.from_step(lambda t, a: [(1, t + 1, a, t + 1 == steps)], start=0, actions=2)


@cache
def get_problems() -> dict[str, CoverageProblem]:
    blackjack, lake = mc.Blackjack(), mc.MDP.from_gymnasium("FrozenLake-v1")
    best, sizes = mc.exact.control(lake, gamma=0.99).greedy, 1.2 ** np.arange(150)
    greedy_policy, soft_policy = (
        make_epsilon_greedy_policy(lake, best, 0),
        make_epsilon_greedy_policy(lake, best, 0.1),
    )
    rare_reward_mdp = mc.MDP.from_step(
        lambda *_: [(0.9, 0, 0, False), (0.1 - 3e-5, 0, 0, True), (3e-5, 0, 1e4, True)],
        start=0,
        actions=1,
    )

    def make_ratio_problem(steps: int, probability: float) -> tuple[Any, ...]:
        return (
            make_action_reward_mdp(steps),
            np.tile([1 - probability, probability], (steps, 1)),
            np.full((steps, 2), 0.5),
        )

    return {
        "60 steps of ratios": CoverageProblem(True, *make_ratio_problem(60, 0.9), 5000),
        "20 steps of ratios": CoverageProblem(True, *make_ratio_problem(20, 0.75), 5000),
        "lake, from uniform play": CoverageProblem(
            True, lake, greedy_policy, lake.uniform_policy(), 20_000
        ),
        "lake, from 0.1-greedy play": CoverageProblem(
            True, lake, greedy_policy, soft_policy, 20_000, 0.99
        ),
        "the same, for 100 steps": CoverageProblem(
            True, lake.limited(100), *np.repeat([greedy_policy, soft_policy], 100, axis=1), 20_000
        ),
        "one-state loop": CoverageProblem(True, mc.OneStateLoop(), [0], [[0.5, 0.5]], 20_000, 0.99),
        "rewards with a power tail": CoverageProblem(
            True, make_one_step_mdp(sizes**-1.3, sizes), [0], None, 5000
        ),
        "a lighter power tail": CoverageProblem(
            True, make_one_step_mdp(sizes**-1.7, sizes), [0], None, 5000
        ),
        "a reward at chance 1e-7": CoverageProblem(
            True, make_one_step_mdp([1, 1e-7], [0, 1e8]), [0], None, 20_000
        ),
        "a reward in 3 episodes of a loop": CoverageProblem(
            True, rare_reward_mdp, [0], None, 10_000
        ),
        "blackjack, 300 episodes": CoverageProblem(
            True, blackjack, blackjack.stick_on(20), blackjack.uniform_policy(), 300
        ),
        "blackjack": CoverageProblem(False, blackjack, blackjack.stick_on(20), None, 20_000),
        "blackjack, from coin flips": CoverageProblem(
            False, blackjack, blackjack.stick_on(20), blackjack.uniform_policy(), 20_000
        ),
        "lake": CoverageProblem(False, lake, greedy_policy, None, 5000, 0.99),
        "machine": CoverageProblem(
            False, machine, mc.read_policy(EXAMPLES / "policy.csv"), LOGGING_POLICY, 2000, 0.9
        ),
    }


def list_calls(problem: CoverageProblem, logged: bool) -> list[tuple[str, dict[str, str]]]:
    """Return each function's name with each of its estimators. On-policy those coincide."""
    names = [*ESTIMATORS] if problem.behavior is not None else ["weighted"]
    log_estimators = IMPORTANCE_SAMPLING_ESTIMATORS[len(ESTIMATORS) :] if logged else ()
    return [
        *(("evaluate", {"estimator": name}) for name in (*names, *log_estimators)),
        *(("predict", {"estimator": name}) for name in names),
        ("predict", {"visits": "every"}),
    ]


def measure_intervals(
    problem: CoverageProblem, logged: bool, seeds: range
) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each interval is finite, and whether it misses, as (calls, seeds).

    For `predict`, the interval is that of the likeliest first state.
    """
    env, first = problem.env, int(problem.env.start.argmax())
    v = mc.exact.predict(env, problem.target, gamma=problem.gamma).v
    exact_values, rows = {"evaluate": env.start @ v, "predict": v[first]}, []
    for seed in seeds:
        source, arguments = env, {"episodes": problem.episodes, "seed": seed}
        if logged:
            source = mc.simulate(
                env, problem.target if problem.behavior is None else problem.behavior, **arguments
            )
        arguments = {} if logged else arguments | {"behavior": problem.behavior}
        for function, options in list_calls(problem, logged):
            result = getattr(mc, function)(
                source, problem.target, gamma=problem.gamma, threads=1, **arguments, **options
            )
            is_scalar = function == "evaluate"
            value, stderr = (
                (result.value, result.stderr)
                if is_scalar
                else (result.v[first], result.v_stderr[first])
            )
            rows.append(
                (stderr < np.inf, abs(value - exact_values[function]) > 1.959964 * stderr + 1e-9)
            )
    finite, misses = np.array(rows).reshape(len(seeds), -1, 2).T
    return finite, misses
