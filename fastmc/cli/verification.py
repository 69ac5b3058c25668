"""Checks every function, estimator and environment against its exact solution.

Each check samples enough steps to reveal a bias, and computes z = |estimate - exact| / stderr for
each of its values. The threshold on z has a Bonferroni correction over all checks and values.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from statistics import NormalDist
from typing import Any, NamedTuple, get_args

import numpy as np
from numpy.typing import ArrayLike

from ..api import exact
from ..api.best import best
from ..api.control import control
from ..api.difference import difference
from ..api.distribution import distribution
from ..api.evaluate import evaluate
from ..api.predict import Visits, predict
from ..api.replicate import replicate
from ..api.simulate import simulate
from ..casino.casino import Casino
from ..core import checks
from ..core.mdp import MDP
from ..core.policy import make_epsilon_greedy_policy
from ..core.space import Start
from ..environments.builtin.blackjack import Blackjack
from ..environments.builtin.one_state_loop import OneStateLoop
from ..environments.builtin.racetrack import TRACKS, Racetrack
from ..environments.simulator.simulator import Simulator
from ..estimators.sampling.accumulators import join_v_and_q
from ..estimators.sampling.registry import ESTIMATORS, IMPORTANCE_SAMPLING_ESTIMATORS
from ..kernels.stats.moments import compute_mean_and_stderr
from ..learners.monte_carlo.options import MethodName
from ..solvers.policy_evaluation import MarkovChain
from . import reference_simulators

FALSE_POSITIVE_RATE = 0.001
"""The probability that a correct fastmc fails any check of a complete verification."""

type Estimates = tuple[ArrayLike, ArrayLike]
"""Values and their standard errors."""

type Measurement = tuple[ArrayLike, ArrayLike, ArrayLike]
"""Values, their standard errors, and the exact values."""

type Check = Callable[[int], Measurement]
"""A function of the seed."""

_GAMMA = 0.97
_MAX_LOG_STEPS = 5e6  # In one log.
_MAX_RUNS = 250_000  # In one call of `replicate`.
_MIN_ESS = 30_000  # With less, a skewed mean is not normal at six standard errors.
_TOLERANCE = 1e-9  # For rounding.
_GYMNASIUM_IDS = "FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalking-v1", "Taxi-v4"


class Verdict(NamedTuple):
    """The outcome of one check. `threshold` is the limit on `max_z_score`."""

    name: str
    comparison_count: int
    max_z_score: float
    threshold: float

    @property
    def passed(self) -> bool:
        """Whether at least one value was compared, and none exceeded the threshold."""
        return self.comparison_count > 0 and self.max_z_score <= self.threshold


class _TestProblem:
    """An MDP with a target policy, and a behavior close enough that every variance is finite.

    Each `measure_*` method samples about `step_count` steps, from the equivalent `simulator` if
    there is one.
    """

    def __init__(self, mdp: MDP, step_count: float, simulator: Simulator | None = None) -> None:
        self.env = simulator or mdp
        self.mdp = mdp
        self.step_count = step_count
        self.optimum = exact.control(mdp, gamma=_GAMMA)
        target_epsilon, behavior_epsilon = (0.08, 0.1) if len(mdp.states) == 1 else (0.2, 0.24)
        self.target = make_epsilon_greedy_policy(mdp, self.optimum.greedy, target_epsilon)
        self.behavior = make_epsilon_greedy_policy(mdp, self.optimum.greedy, behavior_epsilon)

    def _count_episodes(self, policy: np.ndarray, start: np.ndarray | None = None) -> int:
        """Return the number of episodes in which `policy` takes `step_count` steps from `start`."""
        lengths = MarkovChain(self.mdp, policy).solve(np.ones(len(policy)), 300)
        mean_length = float(lengths @ (self.mdp.start if start is None else start))
        return math.ceil(self.step_count / mean_length)

    def _make_keywords(self, estimator: str | None) -> dict[str, Any]:
        """Return keywords that are off-policy with an `estimator`, and on-policy with None."""
        behavior = self.behavior if estimator else self.target
        return {
            "behavior": behavior,
            "gamma": _GAMMA,
            "episodes": self._count_episodes(behavior),
            "estimator": estimator or "weighted",
        }

    def _compute_target_value(self) -> float:
        return exact.evaluate(self.mdp, self.target, gamma=_GAMMA)

    def measure_card_kernel(self, start: Start, is_optimal: bool, seed: int) -> Measurement:
        game = Blackjack.check(self.mdp)
        policy = self.optimum.policy if is_optimal else game.stick_on(20)
        estimate = evaluate(game, policy, start=start, episodes=self.step_count, seed=seed)
        return estimate.value, estimate.stderr, exact.evaluate(game, policy, start=start)

    def measure_evaluate(self, estimator: str | None, seed: int) -> Measurement:
        estimate = evaluate(self.env, self.target, seed=seed, **self._make_keywords(estimator))
        return estimate.value, estimate.stderr, self._compute_target_value()

    def measure_predict(self, estimator: str | None, visits: Visits, seed: int) -> Measurement:
        keywords = self._make_keywords(estimator)
        result = predict(self.env, self.target, visits=visits, seed=seed, **keywords)
        expected = exact.predict(self.mdp, self.target, gamma=_GAMMA)
        is_compared = join_v_and_q(result.v_ess, result.q_ess) >= _MIN_ESS
        return (
            join_v_and_q(result.v, result.q)[is_compared],
            join_v_and_q(result.v_stderr, result.q_stderr)[is_compared],
            join_v_and_q(expected.v, expected.q)[is_compared],
        )

    def measure_difference(self, seed: int) -> Measurement:
        policies = (self.target, self.behavior)
        episodes = self._count_episodes(self.behavior)
        estimate = difference(self.mdp, *policies, gamma=_GAMMA, episodes=episodes, seed=seed)
        return estimate.value, estimate.stderr, exact.difference(self.mdp, *policies, gamma=_GAMMA)

    def measure_distribution(self, seed: int) -> Measurement:
        """Measure the cumulative distribution function at each possible return but the largest."""
        episodes = self._count_episodes(self.target)
        expected = exact.distribution(self.mdp, self.target)
        result = distribution(self.mdp, self.target, episodes=episodes, seed=seed)
        cdf = np.asarray(result.cdf(expected.values[:-1]))
        return cdf, np.sqrt(cdf * (1 - cdf) / episodes), expected.cdf(expected.values[:-1])

    def measure_replicate(self, seed: int) -> Measurement:
        """Measure the unbiased estimators, which must have no bias at any episode count."""
        keywords = self._make_keywords("ordinary")
        run_count = -(-keywords["episodes"] // 100)
        chunk_count = -(-run_count // _MAX_RUNS)
        keywords |= {
            "estimator": ["ordinary", "per_decision", "discounting_aware"],
            "episodes": [1, 7, 100],
            "runs": -(-run_count // chunk_count),
        }

        def measure_chunk(seed: int) -> Estimates:
            result = replicate(self.env, self.target, seed=seed, **keywords)
            return compute_mean_and_stderr(np.hstack(list(result.estimates.values())))

        return *_pool_chunks(measure_chunk, chunk_count, seed), self._compute_target_value()

    def measure_control(self, method: MethodName, batch: int | None, seed: int) -> Measurement:
        """Measure q from the optimal policy, in one batch or with improvement every `batch`."""
        mdp = self.mdp
        epsilon = 0.1 * (method != "exploring_starts")
        optimum = exact.control(mdp, gamma=_GAMMA, epsilon=epsilon * (method == "epsilon_soft"))
        start = None if epsilon or self.env is not mdp else ~mdp.terminal / np.sum(~mdp.terminal)
        behavior = make_epsilon_greedy_policy(mdp, optimum.greedy, epsilon)
        episodes = self._count_episodes(behavior, start)
        solution = control(
            self.env,
            method=method,
            initial=optimum.greedy,
            episodes=episodes,
            batch=batch or episodes,
            gamma=_GAMMA,
            seed=seed,
        )
        is_compared = (solution.q_visits >= _MIN_ESS) & mdp.allowed
        return solution.q[is_compared], solution.q_stderr[is_compared], optimum.q[is_compared]

    def measure_model_based_control(self, seed: int) -> Measurement:
        """Measure the returned policy's q by the empirical MDP, and its value by rollouts."""
        steps = self.step_count / 10
        solution = control(self.env, method="model", steps=steps, gamma=_GAMMA, seed=seed)
        greedy = np.where(self.mdp.terminal, 0, solution.greedy)
        exact_q = exact.predict(self.mdp, greedy, gamma=_GAMMA).q
        exact_value = exact.evaluate(self.mdp, greedy, gamma=_GAMMA)
        estimate = solution.estimate
        assert estimate is not None
        is_compared = solution.q_visits >= _MIN_ESS
        return (
            np.append(solution.q[is_compared], estimate.value),
            np.append(solution.q_stderr[is_compared], estimate.stderr),
            np.append(exact_q[is_compared], exact_value),
        )

    def measure_best(self, seed: int) -> Measurement:
        """Measure the value of the selected first action, which must equal the best action's."""
        start = self.mdp.states[int(self.mdp.start.argmax())]
        grid = {"action": self.mdp.actions}
        fixed = {"env": self.mdp, "policy": self.target, "start": start, "gamma": _GAMMA}
        episodes = self._count_episodes(self.target)
        estimate = best(grid, episodes=episodes, seed=seed, **fixed).estimate
        assert estimate is not None
        return estimate.value, estimate.stderr, exact.best(grid, **fixed).values.max()

    def measure_logs(self, seed: int) -> Measurement:
        """Measure every importance sampling estimator on logs of the behavior policy."""
        chunk_count = math.ceil(self.step_count / _MAX_LOG_STEPS)
        episodes = -(-self._count_episodes(self.behavior) // chunk_count)
        names: Any = IMPORTANCE_SAMPLING_ESTIMATORS

        def measure_chunk(seed: int) -> Estimates:
            log = simulate(self.env, self.behavior, episodes=episodes, seed=seed)
            estimates = [evaluate(log, self.target, estimator=name, gamma=_GAMMA) for name in names]
            return [item.value for item in estimates], [item.stderr for item in estimates]

        return *_pool_chunks(measure_chunk, chunk_count, seed), self._compute_target_value()


def _pool_chunks(measure: Callable[[int], Estimates], chunk_count: int, seed: int) -> Estimates:
    """Return the mean of `chunk_count` equal calls of `measure`, each of which fits in memory."""
    chunks = np.array([measure(seed * chunk_count + index) for index in range(chunk_count)])
    values, stderr = chunks[:, 0], chunks[:, 1]
    return np.mean(values, axis=0), np.sqrt(np.square(stderr).sum(axis=0)) / chunk_count


def _measure_casino(casino: Casino, round_count: float, seed: int) -> Measurement:
    estimate = evaluate(casino, chart := casino.basic_strategy(), episodes=round_count, seed=seed)
    return estimate.value, estimate.stderr, exact.evaluate(casino, chart)


def _iterate_environment_checks(
    mdp: MDP, step_count: float, simulator: Simulator | None = None
) -> Iterator[tuple[str, Check]]:
    """Yield the named checks of `mdp`, or of its equivalent `simulator`."""
    problem = _TestProblem(mdp, step_count, simulator)
    name = f"Simulated {mdp.name.removesuffix('-v1')}" if simulator else mdp.name
    for estimator in None, *ESTIMATORS:
        title = estimator or "on-policy"
        yield f"{name} evaluate, {title}", partial(problem.measure_evaluate, estimator)
        for visits in get_args(Visits) if estimator in (None, "weighted") else ("first",):
            yield (
                f"{name} predict, {title}, {visits} visit",
                partial(problem.measure_predict, estimator, visits),
            )
    yield f"{name} replicate", problem.measure_replicate
    # The racetrack's simulator allows every action, so its soft policies differ from the MDP's.
    if not (simulator and isinstance(mdp, Racetrack)):
        for method in "exploring_starts", "epsilon_soft":
            yield f"{name} control, {method}", partial(problem.measure_control, method, None)
        yield f"{name} control, model", problem.measure_model_based_control
    if isinstance(mdp, Blackjack):  # Elsewhere a greedy target's ratios have infinite variance.
        yield f"{name} control, off_policy", partial(problem.measure_control, "off_policy", None)
        if not simulator:  # A simulator uses one kernel for every batch size.
            yield (
                f"{name} control, batch=1",
                partial(problem.measure_control, "exploring_starts", 1),
            )
    if isinstance(mdp, Blackjack) or mdp.name == "FrozenLake-v1":
        yield f"{name} logs, every estimator", problem.measure_logs


def _iterate_checks(step_count: float) -> Iterator[tuple[str, Check]]:
    """Yield every check with its name. A check's seed depends on its index."""
    games = [Blackjack(), Blackjack("book"), Blackjack("casino", 1.5, dealer_hits_soft_17=True)]
    for game in games:
        problem = _TestProblem(game, step_count)
        for start in (13, 2, True), (16, 1, False), None:
            for policy_name, is_optimal in ("stick on 20", False), ("optimal", True):
                name = f"{game.name} cards, {policy_name} from {start or 'the deal'}"
                yield name, partial(problem.measure_card_kernel, start, is_optimal)
    tracks = [Racetrack(name) for name in TRACKS]
    imported = [MDP.from_gymnasium(name) for name in _GYMNASIUM_IDS]
    for mdp in games[-1], OneStateLoop(), *tracks, *imported:
        yield from _iterate_environment_checks(mdp, step_count)
    for mdp, simulator in (
        (games[0], reference_simulators.make_blackjack()),
        (imported[0], reference_simulators.make_frozen_lake()),
        (tracks[0], reference_simulators.make_racetrack(Racetrack())),
    ):
        yield from _iterate_environment_checks(mdp, step_count, simulator)
    for mdp in games[-1], imported[-1]:
        yield f"{mdp.name} difference", _TestProblem(mdp, step_count).measure_difference
        yield f"{mdp.name} best", _TestProblem(mdp, step_count).measure_best
    yield f"{games[-1].name} distribution", _TestProblem(games[-1], step_count).measure_distribution
    for casino in Casino(), Casino(decks=1, dealer_hits_soft_17=True), Casino(decks=8, peek=False):
        yield f"{casino} evaluate", partial(_measure_casino, casino, step_count)


def verify(steps: float = 1e9, seed: int = 0, only: str = "") -> Iterator[Verdict]:
    """Run the checks whose names contain `only`, each on about `steps` steps.

    FALSE_POSITIVE_RATE is divided equally among all the checks, including those that are skipped.
    """
    all_checks = list(_iterate_checks(checks.check_integer("steps", steps)))
    seed = checks.resolve_seed(seed)
    if not any(only in name for name, _ in all_checks):
        raise ValueError(f"no check has {only!r} in its name")
    for index, (name, check) in enumerate(all_checks):
        if only not in name:
            continue
        values, stderr, expected = map(np.ravel, check(seed * len(all_checks) + index))
        # An infinite standard error would accept any value, so it fails unless the value is exact.
        is_exact = np.abs(values - expected) <= _TOLERANCE * np.abs(expected)
        stderr = np.where(is_exact & (stderr == np.inf), 0.0, stderr)
        stderr = np.where(np.isfinite(stderr), stderr + _TOLERANCE * (1 + np.abs(expected)), np.nan)
        max_z_score = float((np.abs(values - expected) / stderr).max(initial=0))
        tail_probability = FALSE_POSITIVE_RATE / 2 / len(all_checks) / max(len(values), 1)
        yield Verdict(name, len(values), max_z_score, -NormalDist().inv_cdf(tail_probability))
