"""`control` in a casino: Monte Carlo policy iteration, in stages that double in size.

At each decision the kernel tries every allowed play on the same cards, so the plays of a cell are
compared by paired differences.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..backends.blocks import Blocks
from ..backends.executor import Executor
from ..core import checks
from ..core.results.base import Fields
from ..kernels.sources.counterfactual import (
    FIELDS,
    PLAY_COUNT,
    SUMS,
    VISITS,
    ActionComparison,
    get_square_field,
)
from ..learners.base import Learner
from .casino import Casino
from .chart import (
    CODES,
    FIRST_PAIR_ROW,
    PAIR_TOTAL_ROWS,
    PLAY_BY_CODE,
    ROWS,
    Chart,
    compute_code_values,
    find_best_codes,
)
from .counting import Counting, Tags
from .graph import INSURANCE_CELL, get_round_graph
from .index_fitting import PairedDifference, find_crossing
from .results import CasinoSolution
from .rules import HIT, STAND
from .shoe_jobs import PlayerStrategy, count_counterfactual_blocks

_FIRST_STAGE_ROUNDS, _MIN_HALVINGS = 50_000, 7
_RETAINED_STAGES = 3  # Earlier ones followed a worse chart, and are discarded.
_COUNT_RADIUS, _FIT_RADIUS = 12, 3  # For tags of size 1.


def _get_stage_sizes(round_count: int) -> list[int]:
    """Return the rounds in each stage, which sum to `round_count`."""
    halving_count = max(math.ceil(math.log2(round_count / _FIRST_STAGE_ROUNDS)), _MIN_HALVINGS)
    stops = sorted({round_count >> k for k in range(halving_count + 1)} | {0})
    return np.diff(stops).tolist()


class _ActionStatistics:
    """The kernel's `sums` (situations, counts, FIELDS), by the cells of a chart.

    Attributes:
        values: each play's total win (rows, 10, allowed masks, plays, counts).
        codes: the best code of each cell, over all counts.
    """

    def __init__(self, casino: Casino, sums: np.ndarray) -> None:
        self.graph = graph = get_round_graph(casino.rules)
        self.sums = sums
        is_in_chart = graph.cells < INSURANCE_CELL
        values = np.zeros((INSURANCE_CELL, 32, PLAY_COUNT, sums.shape[1]))
        wins = sums[is_in_chart, :, SUMS : SUMS + PLAY_COUNT].transpose(0, 2, 1)
        values[graph.cells[is_in_chart], graph.allowed[is_in_chart]] = wins
        self.values = values.reshape(len(ROWS), -1, *values.shape[1:])
        self.codes = find_best_codes(self.values.sum(axis=-1))

    def compare_codes(self, cell: int, code_a: int, code_b: int) -> PairedDifference:
        """Return the wins of `code_a` less those of `code_b`, where they differ in `cell`."""
        total = np.zeros((3, self.sums.shape[1]))
        for situation in range(*np.searchsorted(self.graph.cells, [cell, cell + 1])):
            a, b = PLAY_BY_CODE[[code_a, code_b], self.graph.allowed[situation]]
            if a != b:
                row = self.sums[situation].T
                squares = row[get_square_field(*sorted((a, b)))]
                total += row[VISITS], row[SUMS + a] - row[SUMS + b], squares
        return PairedDifference(*total)

    def find_undecided_cells(self) -> np.ndarray:
        """Return the mask of the cells with no data, or with a gap within two standard errors."""
        code_values = compute_code_values(self.values.sum(axis=-1))
        has_similar_data = np.nan_to_num(code_values, neginf=0).any(axis=2)
        is_undecided = ~self.values.any(axis=(2, 3, 4)) & ~has_similar_data
        is_undecided[FIRST_PAIR_ROW:] &= is_undecided[PAIR_TOTAL_ROWS]
        for row, column, code in np.argwhere(np.isfinite(code_values)).tolist():
            difference = self.compare_codes(10 * row + column, self.codes[row, column], code)
            visits, gap, squares = np.sum(difference, axis=1)
            is_undecided[row, column] |= visits > 0 and gap * gap <= 4 * squares
        return np.asarray(is_undecided)

    def fit_indices(
        self, counts: np.ndarray, bets: np.ndarray, radius: int
    ) -> Iterator[tuple[float, ...]]:
        """Yield (cell, code above, code below, crossing, stderr, total gain) for each index.

        `bets` holds the bet at each of `counts`, and `radius` is that of `find_crossing`.
        """
        code_values = compute_code_values(self.values).reshape(INSURANCE_CELL, -1, len(counts))
        for cell, code in enumerate([*self.codes.ravel().tolist(), STAND]):
            alternative = HIT
            if cell < INSURANCE_CELL:  # Take the code that gains most on one side of some count.
                values = code_values[cell]
                advantages = values[np.isfinite(values[:, 0])] - values[code]
                gains = np.maximum(advantages.cumsum(axis=1), advantages[:, ::-1].cumsum(axis=1))
                alternative = int(gains.max(axis=1).argmax())
            difference = self.compare_codes(cell, alternative, code)
            crossing = find_crossing(difference, counts, radius)
            if crossing and (crossing.is_rising or cell < INSURANCE_CELL):
                location, stderr, is_rising = crossing
                above, below = (alternative, code) if is_rising else (code, alternative)
                gain = (difference.sums * bets)[(counts >= location) == is_rising].sum()
                yield cell, above, below, location, stderr, gain


def _make_index_rows(fields: Fields) -> list[dict[str, Any]]:
    """Return `CasinoSolution.indices`, from the rows of `fit_indices` in `fields`."""
    rows = []
    for cell, above, below, crossing, stderr, gain in fields["indices"].tolist():
        row, column = divmod(int(cell), 10)
        is_insurance = cell == INSURANCE_CELL
        rows.append(
            {
                "hand": [*ROWS, "insurance"][row],
                "dealer": column + 1,
                "index": math.ceil(crossing),
                "above": "take" if is_insurance else CODES[int(above)],
                "below": "decline" if is_insurance else CODES[int(below)],
                "crossing": crossing,
                "stderr": stderr,
                "gain": gain,
            }
        )
    return rows


class ChartLearner(Learner[CasinoSolution]):
    """Learns a chart for `casino` from `episodes` rounds, and with `count` its indices."""

    def __init__(self, casino: Casino, episodes: object, count: Tags | Counting | None) -> None:
        self.casino = casino
        self.episode_count = checks.check_integer("episodes", episodes)
        self.counts_cards = count is not None
        always_stand = Chart(np.zeros((len(ROWS), 10)))
        if isinstance(count, Counting):
            self.initial_counter = count.replace(chart=always_stand, insurance=None, indices=None)
        else:
            self.initial_counter = Counting(always_stand, [0] * 10 if count is None else count)
        policy = self.initial_counter if self.counts_cards else always_stand
        strategy = PlayerStrategy(casino, policy)
        if self.counts_cards:
            strategy.require_cut_card()
        self.counts = strategy.get_count_range(_COUNT_RADIUS, covers_bets=False)
        self.bets = self.initial_counter.bets_at(self.counts)
        self.cache_key = strategy.digest, self.episode_count
        self.cache_key += () if (self.bets == 1).all() else (self.bets,)

    def _sample_stage(
        self, strategy: PlayerStrategy, round_count: int, seed: int, run: int, executor: Executor
    ) -> np.ndarray:
        """Return the sums (situations, counts, FIELDS) of about `round_count` rounds."""
        graph = get_round_graph(self.casino.rules)
        shoe_count = strategy.count_shoes(round_count)
        block_count = min(count_counterfactual_blocks(round_count), shoe_count)
        job = strategy.make_counterfactual_job(seed, run, shoe_count, block_count, self.counts)
        sums = np.zeros((len(graph.cells), len(self.counts), FIELDS))
        blocks = Blocks(ActionComparison(), job, block_count, sums.shape, round_count)
        for _, outputs in executor.run_blocks(blocks):
            for output in outputs:
                sums += output
        return sums

    def sample(self, seed: int, executor: Executor) -> Fields:
        stage_sizes, round_count = _get_stage_sizes(self.episode_count), 0
        first_retained = len(stage_sizes) - _RETAINED_STAGES
        radius = _FIT_RADIUS * math.ceil(max(map(abs, self.initial_counter.tags)))
        fields: Fields = {"codes": self.initial_counter.chart.codes, "indices": np.empty((0, 6))}
        for stage, size in enumerate(stage_sizes):
            strategy = PlayerStrategy(self.casino, self._make_policy(fields))
            stage_sums = self._sample_stage(strategy, size, seed, stage, executor)
            round_count += int(stage_sums[-1, 0, VISITS])
            if stage <= max(first_retained, 0):
                sums = np.zeros_like(stage_sums)
            sums += stage_sums
            statistics = _ActionStatistics(self.casino, sums)
            fields["codes"] = statistics.codes
            if self.counts_cards and stage >= first_retained:
                rows = list(statistics.fit_indices(self.counts, self.bets, radius))
                indices = np.reshape(rows, (-1, 6))
                indices[:, -1] /= sums[-1, 0, VISITS]
                fields["indices"] = indices[np.argsort(-indices[:, -1], kind="stable")]
        return fields | {"episodes": round_count, "in_doubt": statistics.find_undecided_cells()}

    def _make_policy(self, fields: Fields) -> Chart | Counting:
        chart = Chart(fields["codes"])
        if not self.counts_cards:
            return chart
        indices = {
            (row["hand"], row["dealer"]): (row["index"], row["above"], row["below"])
            for row in _make_index_rows(fields)
        }
        insurance = indices.pop(("insurance", 1), [None])[0]
        return self.initial_counter.replace(chart=chart, insurance=insurance, indices=indices)

    def make_result(self, fields: Fields) -> CasinoSolution:
        tags = self.initial_counter.tags if self.counts_cards else None
        return CasinoSolution(
            parameters={"env": repr(self.casino), "env_digest": self.casino.digest, "count": tags},
            table=self.casino,
            policy=self._make_policy(fields),
            undecided=[
                (ROWS[row], column + 1) for row, column in np.argwhere(fields["in_doubt"]).tolist()
            ],
            indices=_make_index_rows(fields),
            **{name: fields[name] for name in ("episodes", "seed", "version")},
        )
