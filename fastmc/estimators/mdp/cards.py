"""Evaluates a blackjack policy on the card kernel, which deals every card, the dealer's too."""

from typing import Any, cast

import numpy as np

from ...backends.blocks import Blocks
from ...backends.executor import Executor
from ...core.results.base import Fields
from ...core.standard_errors import SampleSummary
from ...environments.builtin.blackjack import (
    NATURAL,
    STICK,
    Blackjack,
    as_chart,
    compute_total,
    decompose_total,
)
from ...kernels.program import Program, Width
from ...kernels.random.streams import BLOCK_WORDS, make_root_key
from ...kernels.sources import blackjack_rules, cards
from ...kernels.stats.moments import accumulate_counts
from ...solvers.problem import PredictionProblem
from ..base import SufficientStatistics, ValueEstimator
from .sampler import MDPSampler


def can_deal(problem: PredictionProblem) -> bool:
    """Return whether `problem` is undiscounted blackjack under one deterministic policy."""
    return (
        type(problem.env) is Blackjack
        and not problem.off_policy
        and problem.gamma == 1
        and problem.horizon is None
        and np.count_nonzero(problem.target) == len(problem.target)
        and (problem.start is problem.env.start or np.count_nonzero(problem.start) == 1)
    )


def _make_stick_table(game: Blackjack, sticks: np.ndarray) -> np.ndarray:
    """Return whether to stick, by hand and role. `sticks` is by total, upcard and usable ace."""
    table = np.zeros((cards.HAND_COUNT, cards.ROLE_COUNT), bool)
    for hard in range(2, cards.HAND_COUNT):
        total, usable = compute_total(hard, blackjack_rules.ACE_BONUS)
        table[hard, 0] = blackjack_rules.dealer_sticks(total, usable, game.dealer_hits_soft_17)
        table[hard, 1:] = sticks[total - blackjack_rules.FIRST_DECISION, :, int(usable)]
    return table


def _find_threshold(sticks: np.ndarray) -> int:
    """Return the total from which `sticks` (totals, 2) is true, or 0 if it is no threshold rule."""
    hit_count = len(sticks) - int(sticks.sum()) // 2
    is_threshold = sticks[hit_count:].all() and not sticks[:hit_count].any()
    return blackjack_rules.FIRST_DECISION + hit_count if is_threshold else 0


def _select_program(
    problem: PredictionProblem, game: Blackjack, width: Width
) -> tuple[Program, dict[str, Any]]:
    """Return the kernel for `problem`, and its `CardJob` fields other than the key and count."""
    sticks = as_chart(problem.target[:, STICK]) > 0
    hard = bonus = upcard = threshold = 0
    natural, casino = False, game.naturals == "casino"
    if np.count_nonzero(problem.start) == 1:
        state = game.states[int(problem.start.argmax())]
        natural, upcard = state[0] == NATURAL, state[1]
        total, usable = (blackjack_rules.BEST_TOTAL, True) if natural else (state[0], state[2])
        hard, bonus = decompose_total(total, usable)
        natural_matters = natural or (casino and upcard in (1, 10))
        if not natural_matters and not game.dealer_hits_soft_17:
            threshold = _find_threshold(sticks[:, upcard - 1])
    return (cards.ThresholdGame if threshold else cards.TableGame)(width), {
        "hard": hard,
        "bonus": bonus,
        "natural": natural,
        "upcard": upcard,
        "naturals_count": game.naturals != "ordinary",
        "casino": casino,
        "threshold": threshold,
        "stick_table": cards.pack_stick_table(_make_stick_table(game, sticks), width),
    }


def deal_hands(
    problem: PredictionProblem, episode_count: int, seed: int, executor: Executor
) -> np.ndarray:
    """Deal `episode_count` hands. Return the counts of episodes, wins, draws and natural wins."""
    game = Blackjack.check(problem.env)
    width = executor.backend.width
    program, options = problem.cached(
        ("deal", width), lambda: _select_program(problem, game, width)
    )
    job = cards.CardJob(make_root_key(seed), episode_count, **options)
    block_count = -(-episode_count // cards.BLOCK_EPISODES)
    blocks = Blocks(program, job, block_count, (BLOCK_WORDS, 4), episode_count)
    counts = np.zeros(4)
    for _, outputs in executor.run_blocks(blocks):
        counts += outputs.sum(axis=(0, 1))
    return counts


class CardEstimator(ValueEstimator[np.ndarray]):
    """The mean return where `can_deal`. On-policy, that equals every streaming estimator `name`."""

    def __init__(self, sampler: MDPSampler, name: str) -> None:
        self.sampler = sampler
        self.name = name
        self.cache_key = sampler.key, sampler.gamma, None
        self.estimator_key = (name,)
        self.parameters = sampler.parameters | {"estimator": name}

    def sample(self, episode_count: int, seed: int, executor: Executor) -> np.ndarray:
        return deal_hands(self.sampler.problem, episode_count, seed, executor)

    def report(self, statistics: np.ndarray) -> Fields:
        episodes, wins, draws, naturals = statistics.tolist()
        natural_pays = cast(Blackjack, self.sampler.space).natural_pays
        returns = np.array([natural_pays, 1, 0, -1], np.float64)
        counts = np.array([naturals, wins - naturals, draws, episodes - wins - draws])
        accumulator = accumulate_counts(returns, counts)
        summary = SampleSummary.from_accumulators(accumulator)
        bounds = self.sampler.get_variance_bounds(self.name, summary)
        return SufficientStatistics(accumulator).to_fields(summary, bounds)
