"""Builds the jobs of the shoe's kernels from a casino and a strategy, and runs the simulation."""

import math
from functools import lru_cache

import numpy as np

from ..backends.blocks import Blocks
from ..backends.executor import Executor
from ..core.hashing import compute_fingerprint
from ..kernels.program import LANES
from ..kernels.random.streams import make_root_key
from ..kernels.sources.counterfactual import CounterfactualJob
from ..kernels.sources.shoe import CountSystem, ShoeJob, ShoeProgram
from .casino import Casino
from .counting import Counting, as_counter
from .graph import BIN_COUNT, NATURAL_BINS, get_bin_payoffs, get_round_graph
from .indices import make_play_table
from .rules import DECK

BLOCK_GROUPS = 32
"""Blocks are summed into this many groups. In each, a pair of lanes is an independent batch."""

_MIN_BLOCK_ROUNDS, _MAX_BLOCK_ROUNDS = 1 << 18, 1 << 21
_MIN_BLOCKS, _TARGET_BLOCKS = 8, 256  # The target is enough for many cores.
_PILOT_CARDS, _PILOT_RUN = 1 << 20, 1 << 32
_COUNT_RADIUS, _MAX_COUNT_ROWS = 20, 2500  # For tags of size 1, counts past ±20 share a row.


def _count_blocks(round_count: int, min_rounds: int, max_rounds: int) -> int:
    """Return the number of blocks for `round_count`, each of `min_rounds` to `max_rounds`."""
    return max(-(-round_count // max_rounds), min(-(-round_count // min_rounds), _TARGET_BLOCKS))


def count_counterfactual_blocks(round_count: int) -> int:
    """Return the number of blocks for `round_count` rounds of a scalar, counterfactual kernel."""
    return _count_blocks(round_count, _MIN_BLOCK_ROUNDS // 4, _MAX_BLOCK_ROUNDS // 2)


class PlayerStrategy:
    """The chart or `Counting` `policy` in `casino`. Strategies that differ only in bets are equal.

    With no `policy`, it is basic strategy.
    """

    def __init__(self, casino: Casino, policy: object) -> None:
        policy = casino.basic_strategy() if policy is None else policy
        self.casino = casino
        self.counter = counter = as_counter(policy)
        self.counts_cards = isinstance(policy, Counting)
        if self.counts_cards and not casino.finite:
            raise ValueError("an infinite shoe has no count; pass a finite number of decks")
        self.first_count = counter.starts_at(casino.decks)
        tags = counter.whole_tags * casino.shoe
        max_running_count = max(tags.clip(0).sum(), -tags.clip(None, 0).sum())
        if max_running_count + abs(self.first_count * counter.scale) >= 2**15:
            raise ValueError(f"the tags are too large or too fine for {casino.decks} decks")
        self.plays = make_play_table(counter.chart, counter.indices, casino.rules)
        # Where surrender changes no index, the digest covers only one of the two layers.
        plays = (x[0] if np.array_equal(*x) else x for x in self.plays)
        parts = *plays, counter.tags, self.first_count, counter.insurance, self.counts_cards
        self.digest = compute_fingerprint(casino.digest, *parts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlayerStrategy) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def parameters(self) -> dict[str, object]:
        """The `parameters` of a result."""
        minimum = [] if self.counter.least_bet == 1 else [self.counter.least_bet]
        policy = compute_fingerprint(self.digest, self.counter.bets, *minimum)
        return {"env": repr(self.casino), "env_digest": self.casino.digest, "policy": policy}

    def require_cut_card(self) -> None:
        """Raise ValueError if every round has a fresh shoe, which makes counting useless."""
        if self.casino.cut_card is None:
            raise ValueError(
                "with no cut_card each round has a fresh shoe, so a count is always 0 at the bet; "
                f"give the Casino one, such as cut_card={round(39 * self.casino.decks)}"
            )

    def get_count_range(self, radius: int = _COUNT_RADIUS, covers_bets: bool = True) -> np.ndarray:
        """Return the counts that results distinguish. The first and last pool all beyond them.

        They extend `radius` times the largest tag past the expected counts of a shoe.
        """
        counter, first = self.counter, self.first_count
        tags = np.array(counter.tags)
        max_tag = math.ceil(np.abs(tags).max())
        last = first + round(float(tags @ DECK) * (self.casino.cut_card or 0) / 52)
        bounds = [min(first, last) - radius * max_tag, max(first, last) + radius * max_tag]
        if covers_bets:  # Each step of the ramp needs its row, unless no shoe can reach it.
            limit = 52 * max_tag if counter.balanced else math.ceil(np.abs(tags) @ self.casino.shoe)
            steps = [count - offset for count in counter.bets for offset in (0, 1)]
            bounds += np.clip(steps, first - limit, first + limit).astype(int).tolist()
        if max(bounds) - min(bounds) > _MAX_COUNT_ROWS:
            raise ValueError(f"these tags give more than {_MAX_COUNT_ROWS:,} different counts")
        return np.arange(min(bounds), max(bounds) + 1)

    def _make_job(
        self,
        seed: int,
        run: int,
        shoe_count: int,
        block_count: int,
        counts: np.ndarray,
        counts_cards: bool,
    ) -> ShoeJob:
        casino, counter = self.casino, self.counter
        graph = get_round_graph(casino.rules)
        full_shoe = np.cumsum(casino.shoe).astype(np.int16)
        initial_count = self.first_count * counter.scale
        return ShoeJob(
            key=make_root_key(seed),
            run=run,
            shoe_count=shoe_count,
            block_count=block_count,
            full_shoe=full_shoe,
            reserve=int(full_shoe[-1]) - (casino.cut_card or 0),
            moves=_get_moves(self, counts_cards),
            first_hole_node=graph.first_hole_node,
            bins=graph.bins,
            count_system=CountSystem(
                initial_count, counter.scale, counter.balanced, int(counts[0]), int(counts[-1])
            ),
        )

    def make_counterfactual_job(
        self, seed: int, run: int, shoe_count: int, block_count: int, counts: np.ndarray
    ) -> CounterfactualJob:
        """Return the job for `shoe_count` shoes in `block_count` blocks, with rows for `counts`."""
        casino, graph = self.casino, get_round_graph(self.casino.rules)
        job = self._make_job(seed, run, shoe_count, block_count, counts, True)
        payoffs = get_bin_payoffs(casino.natural_pays)
        return CounterfactualJob(
            job, graph.moves, graph.situations, graph.allowed, payoffs, casino.peek, casino.finite
        )

    def count_shoes(self, round_count: int) -> int:
        """Return the number of shoes that hold about `round_count` rounds."""
        if not self.casino.cut_card:
            return round_count
        return max(round(round_count / _estimate_rounds_per_shoe(self)), 1)

    def sample_rounds(
        self, shoe_count: int, round_count: int, seed: int, executor: Executor, run: int = 0
    ) -> np.ndarray:
        """Deal `shoe_count` shoes, and return the histogram (batches, counts, bins) of the rounds.

        `round_count` is the expected number, which sizes the blocks and the progress bar.
        """
        casino, counts = self.casino, self.get_count_range()
        block_count = _count_blocks(round_count, _MIN_BLOCK_ROUNDS, _MAX_BLOCK_ROUNDS)
        block_count = min(max(block_count, _MIN_BLOCKS), -(-shoe_count // (LANES // 2)))
        job = self._make_job(seed, run, shoe_count, block_count, counts, self.counts_cards)
        may_run_out = bool(casino.cut_card) and job.reserve < casino.rules.bound_round_cards(
            casino.shoe
        )
        width = executor.backend.width.as_single_group()
        program = ShoeProgram(width, casino.peek, casino.finite, self.counts_cards, may_run_out)
        shape = LANES // 2, len(counts), BIN_COUNT // 2  # A float64 holds two uint32 bins.
        batches = np.zeros((min(block_count, BLOCK_GROUPS), *shape[:2], BIN_COUNT), np.int64)
        blocks = Blocks(program, job, block_count, shape, round_count)
        for first, outputs in executor.run_blocks(blocks):
            for block, histograms in enumerate(outputs.view(np.uint32), first):
                batches[block % BLOCK_GROUPS] += histograms
        return batches.reshape(-1, len(counts), BIN_COUNT)[..., : NATURAL_BINS[-1] + 1]


@lru_cache(maxsize=4)
def _get_moves(strategy: PlayerStrategy, counts_cards: bool) -> np.ndarray:
    graph, counter = get_round_graph(strategy.casino.rules), strategy.counter
    if not counts_cards:
        return graph.make_moves(strategy.plays.above)
    return graph.make_counting_moves(
        strategy.plays, counter.insurance, counter.whole_tags, counter.scale
    )


@lru_cache(maxsize=256)
def _estimate_rounds_per_shoe(strategy: PlayerStrategy) -> float:
    """Return the mean from a pilot run, since each lane's shoes must be fixed in advance."""
    shoe_count = _PILOT_CARDS // ((strategy.casino.cut_card or 0) + 20)
    rounds = strategy.sample_rounds(shoe_count, 0, 0, Executor(1), run=_PILOT_RUN)
    return float(rounds.sum() / shoe_count)
