"""Generated families of samples with known means, on which to score the standard errors.

Members 0 to 2 of each family were used to tune the rule. Later ones are for scoring it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import fastmc as mc

LOGNORMAL, NORMAL, POWER, BY_ACTION = range(4)


class Draw(NamedTuple):
    """With `probability`, a step pays a draw of some kind, which `shape` widens."""

    kind: int
    shape: float = 0.0
    probability: float = 1.0
    steps: int = 1
    offset: float = 0.0
    scale: float = 1.0


def _step(time, action, rng, draw):
    normal, power = rng.normal(), (1 - rng.random()) ** -draw.shape
    size = math.exp(draw.shape * normal) if draw.kind == LOGNORMAL else normal
    size = (
        power
        if draw.kind == POWER
        else action + draw.shape * normal
        if draw.kind == BY_ACTION
        else size
    )
    reward = size if rng.random() < draw.probability else 0.0
    return time + 1, draw.offset + draw.scale * reward, time + 1 == draw.steps


def _make_simulator(draw: Draw) -> mc.Simulator:
    return mc.Simulator(lambda rng, _: 0, _step, 2, lambda time, _: 0, states=1, parameters=draw)


class Member(NamedTuple):
    draw: Draw
    episodes: int
    target_probability: float = 0.5  # Of action 1. The behavior's is 0.5.

    @property
    def exact_value(self) -> float:
        kind, shape, probability, steps, offset, scale = self.draw
        size = {
            LOGNORMAL: math.exp(shape * shape / 2),
            NORMAL: 0,
            BY_ACTION: self.target_probability,
        }.get(kind)
        return steps * (offset + scale * probability * (1 / (1 - shape) if size is None else size))


def _draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _make_event_member(
    rng: np.random.Generator, draw: Draw, min_events: float, max_events: float
) -> Member:
    probability = _draw_log_uniform(rng, 0.002, 0.3)
    return Member(
        draw._replace(probability=probability),
        int(_draw_log_uniform(rng, min_events, max_events) / probability) + 30,
    )


def _make_shifted_member(rng: np.random.Generator) -> Member:
    offset, scale = (
        _draw_log_uniform(rng, 1, 1e6),
        _draw_log_uniform(rng, 1e-3, 1e3) * rng.choice([-1, 1]),
    )
    return _make_event_member(rng, Draw(LOGNORMAL, offset=offset, scale=float(scale)), 10, 200)


def _draw_episode_count(rng: np.random.Generator) -> int:
    return int(_draw_log_uniform(rng, 300, 10_000))


ORDINARY: dict[str, Callable[[np.random.Generator], Member]] = {
    "proportions": lambda rng: _make_event_member(rng, Draw(LOGNORMAL), 10, 200),
    "skewed rewards": lambda rng: Member(
        Draw(LOGNORMAL, rng.uniform(0.4, 1.1)), _draw_episode_count(rng)
    ),
    "mixed rewards": lambda rng: _make_event_member(
        rng, Draw(LOGNORMAL, rng.uniform(0.3, 0.8)), 30, 300
    ),
    "few episodes": lambda rng: Member(Draw(NORMAL), int(_draw_log_uniform(rng, 3, 30))),
    "offsets and scales": _make_shifted_member,
    "light power tails": lambda rng: Member(
        Draw(POWER, rng.uniform(0.15, 0.33)), _draw_episode_count(rng)
    ),
    "bandit clicks": lambda rng: _make_event_member(rng, Draw(BY_ACTION), 40, 400)._replace(
        target_probability=rng.uniform(0.6, 1)
    ),
    "short ratios": lambda rng: Member(
        Draw(BY_ACTION, 1.0, steps=int(rng.integers(2, 7))),
        _draw_episode_count(rng) + 700,
        rng.uniform(0.55, 0.75),
    ),
}
HARD: dict[str, Callable[[np.random.Generator], Member]] = {
    "heavy power tails": lambda rng: Member(
        Draw(POWER, rng.uniform(0.5, 0.9)), _draw_episode_count(rng)
    ),
    "wide lognormals": lambda rng: Member(
        Draw(LOGNORMAL, rng.uniform(1.8, 3)), _draw_episode_count(rng)
    ),
    "a few events": lambda rng: _make_event_member(rng, Draw(LOGNORMAL), 0.5, 8),
    "long ratios": lambda rng: Member(
        Draw(BY_ACTION, steps=int(rng.integers(15, 60))),
        _draw_episode_count(rng),
        rng.uniform(0.65, 0.85),
    ),
}
FAMILIES = ORDINARY | HARD


def make_member(family: str, index: int) -> Member:
    return FAMILIES[family](np.random.default_rng([index, *family.encode()]))


def estimate_weighted(episode):
    return episode.rewards.sum(), episode.ratios.prod()


def _run_each_seed(call: Callable[[int], Any], seeds: int) -> np.ndarray:
    return np.array([(result.value, result.stderr) for result in map(call, range(seeds))]).T


def sample_estimates(member: Member, call_path: str, seeds: int) -> np.ndarray:
    """Return values and errors (2, seeds), through `call_path`, one of CALL_PATHS."""
    env, uniform_policy = _make_simulator(member.draw), [[0.5, 0.5]]
    target = [[1 - member.target_probability, member.target_probability]]
    call: dict[str, Any] = {"episodes": member.episodes, "threads": 1}
    if call_path.startswith("log"):
        options = {"estimator": call_path.partition(", ")[2] or "weighted", "threads": 1}
        return _run_each_seed(
            lambda seed: mc.evaluate(
                mc.simulate(env, uniform_policy, seed=seed, **call), target, **options
            ),
            seeds,
        )
    call["behavior"] = uniform_policy
    if call_path == "replicate":
        runs = mc.replicate(env, target, runs=seeds, seed=0, **call)
        return np.array([runs.estimates["weighted"], runs.stderr["weighted"]])[..., 0]
    if call_path == "predict":
        results = (mc.predict(env, target, seed=seed, **call) for seed in range(seeds))
        return np.array([(values.v[0], values.v_stderr[0]) for values in results]).T
    call["estimator"] = {"own estimator": estimate_weighted, "evaluate": "weighted"}.get(
        call_path, call_path
    )
    return _run_each_seed(lambda seed: mc.evaluate(env, target, seed=seed, **call), seeds)


CALL_PATHS = (
    "evaluate",
    "ordinary",
    "predict",
    "replicate",
    "own estimator",
    "log",
    "log, doubly_robust",
)


class Score(NamedTuple):
    finite_rate: float
    miss_rate: float  # Of all the runs: those whose interval is finite, and misses.
    width: float  # The median error, over the values' true spread.


def score_intervals(member: Member, call_path: str, seeds: int) -> Score:
    values, errors = sample_estimates(member, call_path, seeds)
    misses = np.abs(values - member.exact_value) > 1.959964 * errors
    spread = np.sqrt(np.mean(np.square(values - member.exact_value)))
    return Score(np.isfinite(errors).mean(), misses.mean(), np.median(errors) / spread)
