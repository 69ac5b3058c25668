"""Estimates a strategy's mean win in a casino. An episode is a round.

With a cut card the rounds of a shoe are not independent, so the standard error is over batches of
shoes. Wins are bounded, and the largest bet bounds the influence of an unobserved round.
"""

import math
from dataclasses import dataclass

import numpy as np

from ..backends.blocks import Blocks
from ..backends.executor import Executor
from ..core import checks
from ..core.results.base import Fields
from ..core.standard_errors import SampleSummary, VarianceBounds, compute_error_fields
from ..estimators.base import (
    BatchMeans,
    EnvironmentAdapter,
    EstimatorArgument,
    EvaluationSpec,
    Sampler,
    ValueEstimator,
)
from ..estimators.sampling.histograms import make_histograms
from ..kernels.program import LANES
from ..kernels.sources.counterfactual import BATCH_COUNT, StrategyComparison
from ..kernels.stats.extremes import accumulate_terms
from ..kernels.stats.moments import accumulate_counts
from .analyzer import compute_exact_value
from .casino import Casino
from .graph import get_bin_payoffs
from .results import CasinoEstimate
from .shoe_jobs import BLOCK_GROUPS, PlayerStrategy, count_counterfactual_blocks

_MAX_BATCHES = 1024


@dataclass(frozen=True)
class _RoundHistogram:
    """The `batches` (batches, counts, bins) of the rounds in `shoe_count` shoes."""

    batches: np.ndarray
    shoe_count: int

    def __add__(self, other: _RoundHistogram) -> _RoundHistogram:
        batches = np.concatenate([self.batches, other.batches])
        batches = batches[batches.any(axis=(1, 2))]
        if len(batches) > _MAX_BATCHES:  # Merge the smallest into the next smallest.
            batches = batches[np.argsort(batches.sum(axis=(1, 2)), kind="stable")]
            excess = len(batches) - _MAX_BATCHES
            batches[excess : 2 * excess] += batches[:excess]
            batches = batches[excess:]
        return _RoundHistogram(batches, self.shoe_count + other.shoe_count)


class _WinEstimator(ValueEstimator[_RoundHistogram]):
    """The total win of `strategy` over its total rounds.

    Attributes:
        payoffs: the win per unit bet in each bin.
        wins: the win (counts, bins) at each count's bet.
    """

    def __init__(self, strategy: PlayerStrategy) -> None:
        self.strategy = strategy
        self.counts = strategy.get_count_range()
        self.bets = strategy.counter.bets_at(self.counts)
        self.payoffs = get_bin_payoffs(strategy.casino.natural_pays)
        self.wins = self.bets[:, None] * self.payoffs
        self.cache_key = strategy.digest, self.counts, self.bets
        self.parameters = strategy.parameters
        self.result_bytes = 8 * self.wins.size

    def sample(self, episode_count: int, seed: int, executor: Executor) -> _RoundHistogram:
        shoe_count = self.strategy.count_shoes(episode_count)
        batches = self.strategy.sample_rounds(shoe_count, episode_count, seed, executor)
        return _RoundHistogram(batches, shoe_count)

    def sample_batches(self, episode_count: int, seed: int, executor: Executor) -> BatchMeans:
        shoe_count = max(self.strategy.count_shoes(episode_count), LANES)
        batches = self.strategy.sample_rounds(shoe_count, episode_count, seed, executor)
        groups = np.arange(len(batches)) % LANES
        totals = np.bincount(groups, (batches * self.wins).sum(axis=(1, 2)), LANES)
        weights = np.bincount(groups, batches.sum(axis=(1, 2)), LANES)
        max_win = float(np.abs(self.wins[batches.any(axis=0)]).max())
        return BatchMeans(totals, weights, int(weights.sum()), -max_win, max_win)

    def _compute_error_fields(self, batches: np.ndarray, rounds: np.ndarray) -> Fields:
        """Return the standard error's fields, from `batches` and their sum `rounds`."""
        if self.strategy.casino.cut_card:
            sizes = batches.sum(axis=(1, 2))
            totals = (batches * self.wins).sum(axis=(1, 2))
            means = totals[sizes > 0] / sizes[sizes > 0]
            accumulator = accumulate_terms(means, sizes[sizes > 0], bucket_count=1)
        else:
            accumulator = accumulate_counts(self.wins[rounds > 0], rounds[rounds > 0])
        max_influence = max(self.bets.max(), np.abs(self.wins[rounds > 0]).max()) / rounds.sum()
        bounds = VarianceBounds(max_influence=max_influence, is_deterministic=lambda: True)
        return compute_error_fields(SampleSummary.from_accumulators(accumulator), bounds)

    def report(self, statistics: _RoundHistogram) -> Fields:
        rounds = statistics.batches.sum(axis=0)
        by_count, total = rounds.sum(axis=1), int(rounds.sum())
        value = float((rounds * self.wins).sum() / total)
        variance = float((rounds * (self.wins - value) ** 2).sum() / max(total - 1, 1))
        return self._compute_error_fields(statistics.batches, rounds) | {
            "value": value,
            "episodes": total,
            "ess": float(total),
            "sd": math.sqrt(variance),
            "mean_bet": float((by_count * self.bets).sum() / total),
            "score": 1e6 * value * abs(value) / variance if variance else 0.0,
            "shoes": statistics.shoe_count,
            "counts": self.counts[by_count > 0],
            "rounds": rounds[by_count > 0],
        }

    def make_result(self, fields: Fields) -> CasinoEstimate:
        bets = self.strategy.counter.bets_at(fields["counts"])
        return CasinoEstimate(parameters=self.parameters, wins=self.payoffs, bets=bets, **fields)


class _WinDifferenceEstimator(ValueEstimator[np.ndarray]):
    """The mean win of `strategy_a` less that of `strategy_b`, on the same shoes.

    Its statistics (batches, strategies, 2) hold the total win and the number of rounds.
    """

    def __init__(self, strategy_a: PlayerStrategy, strategy_b: PlayerStrategy) -> None:
        self.strategies = strategy_a, strategy_b
        self.cache_key = tuple(strategy.parameters["policy"] for strategy in self.strategies)
        self.parameters = strategy_a.parameters | {
            "other": self.cache_key[1],
            "estimator": "difference",
        }

    def sample(self, episode_count: int, seed: int, executor: Executor) -> np.ndarray:
        if executor.device != "cpu":
            raise ValueError("a casino's difference cannot run on a GPU; leave out device=")
        shoe_count = self.strategies[0].count_shoes(episode_count)
        block_count = min(max(count_counterfactual_blocks(episode_count), BLOCK_GROUPS), shoe_count)
        jobs = []
        for strategy in self.strategies:
            counts = strategy.get_count_range()
            job = strategy.make_counterfactual_job(seed, 0, shoe_count, block_count, counts)
            jobs.append((job, strategy.counter.bets_at(counts)))
        sums = np.zeros((BLOCK_GROUPS, BATCH_COUNT, 2, 2))
        blocks = Blocks(
            StrategyComparison(), tuple(jobs), block_count, sums.shape[1:], episode_count
        )
        for first, outputs in executor.run_blocks(blocks):
            for block, batches in enumerate(outputs, first):
                sums[block % BLOCK_GROUPS] += batches
        return sums.reshape(-1, 2, 2)

    def report(self, statistics: np.ndarray) -> Fields:
        sums = statistics[statistics[:, 0, 1] > 0]
        wins, rounds = sums.sum(axis=0).T
        influences = np.diff((sums[..., 0] - wins / rounds * sums[..., 1]) / rounds).ravel()
        # An unobserved round may change the largest bet from a loss to a win.
        max_deviation = 2 * max(
            bet for x in self.strategies for bet in x.counter.bets_at(x.get_count_range())
        )
        is_same = self.cache_key[0] == self.cache_key[1]
        bounds = VarianceBounds(
            max_influence=0.0 if is_same else max_deviation / rounds[0],
            is_deterministic=lambda: is_same,
        )
        accumulator = accumulate_terms(len(influences) * influences, bucket_count=1)
        return compute_error_fields(SampleSummary.from_accumulators(accumulator), bounds) | {
            "value": float(wins[0] / rounds[0] - wins[1] / rounds[1]),
            "episodes": int(rounds[0]),
            "ess": float(rounds[0]),
        }


class CasinoSampler(Sampler):
    """Samples the rounds of the policy of `spec` in the casino `env`."""

    def __init__(self, env: Casino, spec: EvaluationSpec) -> None:
        unsupported = "behavior", "start", "gamma", "horizon", "action"
        checks.check_default_arguments("a Casino", {x: getattr(spec, x) for x in unsupported})
        self.strategy = PlayerStrategy(env, spec.policy)
        counter = self.strategy.counter
        if counter.bets or counter.indices or counter.insurance is not None:
            self.strategy.require_cut_card()
        self.parameters = self.strategy.parameters

    def get_cache_key(self, function_name: str) -> tuple[object, ...]:
        return "evaluate", *_WinEstimator(self.strategy).cache_key

    def sample_histograms(self, episode_count: int, seed: int, executor: Executor) -> np.ndarray:
        estimator = _WinEstimator(self.strategy)
        rounds = estimator.sample(episode_count, seed, executor).batches.sum(axis=0)
        return make_histograms(estimator.wins[rounds > 0], rounds[rounds > 0], None)

    def compute_exact_value(self) -> float:
        casino = self.strategy.casino
        if casino.cut_card or self.strategy.counts_cards:
            return math.nan
        return float(compute_exact_value(casino, self.strategy.counter.chart))


class CasinoAdapter(EnvironmentAdapter[CasinoSampler]):
    """Makes the samplers and estimators of a `Casino`."""

    description = "a Casino"
    env: Casino
    unsupported = frozendict(
        {
            "predict": "evaluate gives its value at each count, and Blackjack() that of each hand",
            "simulate": "distribution counts its wins, and Blackjack() can be logged",
        }
    )

    def make_sampler(self, spec: EvaluationSpec) -> CasinoSampler:
        return CasinoSampler(self.env, spec)

    def make_estimator(
        self, sampler: CasinoSampler, estimator: EstimatorArgument, q: object = None
    ) -> ValueEstimator:
        checks.check_default_arguments("a Casino", {"estimator": estimator, "q": q})
        return _WinEstimator(sampler.strategy)

    def make_difference_estimator(
        self, sampler_a: CasinoSampler, sampler_b: CasinoSampler, estimator: EstimatorArgument
    ) -> ValueEstimator:
        checks.check_default_arguments("a Casino", {"estimator": estimator})
        return _WinDifferenceEstimator(sampler_a.strategy, sampler_b.strategy)
