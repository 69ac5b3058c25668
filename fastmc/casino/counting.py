"""Card counting: a chart, with bets and plays that follow a count."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, cast

import numpy as np
lazy import pandas as pd
lazy from matplotlib.axes import Axes

from ..core import checks
from ..core.atomic_files import write_atomically
from .chart import COLUMNS, Chart, parse_card
from .chart_reader import read_chart
from .indices import Indices, as_index_list, check_count, get_named_indices, parse_indices
from .rules import CARDS, DECK
lazy from .. import plots

type Tags = str | Sequence[float] | Mapping[Any, float]
"""A counting system: its name, its ten tags with the ace's first, or its tags by card."""

SYSTEMS: dict[str, tuple[float, ...]] = {
    "hi-lo": (-1, 1, 1, 1, 1, 1, 0, 0, 0, -1),
    "ko": (-1, 1, 1, 1, 1, 1, 1, 0, 0, -1),
    "hi-opt-i": (0, 0, 1, 1, 1, 1, 0, 0, 0, -1),
    "hi-opt-ii": (0, 1, 1, 2, 2, 1, 1, 0, 0, -2),
    "omega-ii": (0, 1, 1, 2, 2, 2, 1, 0, -1, -2),
    "zen": (-1, 1, 1, 2, 2, 2, 1, 0, 0, -2),
    "halves": (-1, 0.5, 1, 1, 1.5, 1, 0.5, 0, -0.5, -1),
}
_MAX_TAG, _MAX_BET, _MAX_SCALE = 20, 1e9, 100
_UNREACHABLE_COUNT = -50  # A ramp that starts this low never bets the minimum.
_MIN_MONEY_BET, _MAX_UNITS = 5, 20  # No table's minimum is lower, and few counters spread wider.


def _parse_tags(tags: Tags) -> tuple[tuple[float, ...], int]:
    """Return the ten `tags`, and the smallest factor that makes them all integers."""
    if isinstance(tags, str):
        names = {name.replace("-", ""): name for name in SYSTEMS}
        normalized = "".join(filter(str.isalnum, tags.lower()))
        tags = SYSTEMS[checks.check_choice("tags", names.get(normalized, tags), SYSTEMS)]
    if isinstance(tags, Mapping):
        by_card = {
            (parse_card(card), checks.check_number("a tag", tag)) for card, tag in tags.items()
        }
        if len(by_card) > len(dict(by_card)):
            raise ValueError("tags must be the same for 10, J, Q and K")
        tags = [dict(by_card).get(card, 0) for card in CARDS]
    values = checks.check_numeric_array("tags", tags).astype(float)
    if values.shape != (10,) or not (np.abs(values) <= _MAX_TAG).all():
        raise ValueError(
            f"tags must be a name, or ten numbers within ±{_MAX_TAG} with the ace's first, "
            f"not {tags!r:.80}"
        )
    for name, system in SYSTEMS.items():
        if np.array_equal(np.roll(values, 1), system):
            raise ValueError(
                f"these are the tags of {name!r} from 2 to the ace, but the ace's must come first; "
                "pass its name, or a dict by card"
            )
    for scale in range(1, _MAX_SCALE + 1):
        if np.allclose(values * scale, np.rint(values * scale), rtol=0, atol=1e-6):
            return tuple(values.tolist()), scale
    raise ValueError(f"tags must have at most two decimals, not {tags!r:.80}")


def _check_bet(name: str, bet: float) -> float:
    if not 0 <= checks.check_number(name, bet) <= _MAX_BET:
        raise ValueError(f"{name} must be from 0 to {_MAX_BET:g}, not {bet}")
    return float(bet)


def _parse_bets(bets: Mapping[int, float] | None) -> dict[int, float]:
    if bets is not None and not isinstance(bets, Mapping) and not checks.is_pandas(bets):
        raise TypeError(f"bets must be a dict, not {bets!r:.80}")
    ramp = {
        check_count("a count in bets", count): _check_bet(f"the bet at count {count}", bet)
        for count, bet in ({} if bets is None else dict(bets)).items()
    }
    return dict(sorted(ramp.items()))


def _check_not_money(ramp: dict[int, float]) -> None:
    """Raise if `ramp` appears to be in money, where the default minimum of 1 would mislead."""
    if not ramp or min(ramp) <= _UNREACHABLE_COUNT or min(ramp.values()) < _MIN_MONEY_BET:
        return
    if min(ramp) <= 0 or max(ramp.values()) > _MAX_UNITS:
        raise ValueError(
            f"these bets look like money, so pass minimum=, the bet below a count of {min(ramp)}"
        )


def as_chart(chart: object) -> Chart:
    """Return `chart`, which is a `Chart` or a DataFrame, as a `Chart`."""
    if isinstance(chart, Chart):
        return chart
    if not checks.is_pandas(chart):
        raise TypeError(
            "a casino is played by a chart, from basic_strategy() or read_chart(), "
            f"not by {chart!r:.80}"
        )
    return read_chart(cast("pd.DataFrame", chart))


class Counting:
    """A player who counts cards.

    The running count is the sum of the tags of the cards seen since the shuffle. If a deck's tags
    sum to 0, "the count" is the true count: the floor of 52 times the running count over the unseen
    cards. Otherwise it is the running count itself.

    Parameters
    ----------
    chart : Chart
        The plays that have no index.
    tags : str, a dict by card, or ten numbers with the ace's first
        The names are "hi-lo", "ko", "hi-opt-i", "hi-opt-ii", "omega-ii", "zen" and "halves".
    bets : dict, optional
        From a count to the bet from there upward. A bet of 0 sits out.
    insurance : int, optional
        The count from which to take insurance. By default, that of a list of `indices`.
    indices : str, Indices or dict, optional
        "illustrious-18", "fab-4" or both joined by +, which are Schlesinger's for Hi-Lo; one from
        `read_indices`; or a dict from (a row, the dealer's card) to (a count, the code at or above
        it, the code below it). A cell may have a list of two, if just one of them surrenders.
    first_count : int, optional
        The running count after a shuffle, for tags that do not sum to 0. By default it is 0, or for
        "ko" 4 less 4 for each deck.
    minimum : float, optional
        The bet below every count in `bets`, by default 1. Results are in the units of the bets.

    Examples
    --------
    >>> chart = mc.Casino().basic_strategy()
    >>> mc.Counting(chart, bets={1: 2, 2: 4}, indices={("hard 16", 10): (0, "S", "H")})
    <Counting: hi-lo, bets 1, 2 from 1, 4 from 2, 1 index, no insurance>
    """

    def __init__(
        self,
        chart: Chart,
        tags: str | Sequence[float] | Mapping[Any, float] = "hi-lo",
        bets: Mapping[int, float] | None = None,
        insurance: int | None = None,
        indices: str | Indices | Mapping[tuple[str, int], Any] | None = None,
        first_count: int | None = None,
        minimum: float | None = None,
    ) -> None:
        self.chart = as_chart(chart)
        self.tags, self.scale = _parse_tags(tags)
        self.bets = _parse_bets(bets)
        self.minimum = None if minimum is None else _check_bet("minimum", minimum)
        if minimum is None:
            _check_not_money(self.bets)
        if isinstance(indices, str):
            indices = get_named_indices(indices)
            if self.tags != SYSTEMS["hi-lo"]:
                raise ValueError(
                    "the named indices are Hi-Lo's; control learns those of other tags"
                )
        if isinstance(indices, Indices) and insurance is None:
            insurance = indices.insurance
        self.indices = parse_indices(indices, self.chart)
        self.insurance = None if insurance is None else check_count("insurance", insurance)
        self.first_count = None if first_count is None else check_count("first_count", first_count)
        if self.first_count and self.balanced:
            raise ValueError("first_count is for tags that do not sum to 0 over a deck")

    def _get_arguments(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "scale"}

    def replace(self, **changes: Any) -> Counting:
        """Return a copy with the arguments in `changes` replaced."""
        return Counting(**self._get_arguments() | changes)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Counting) and vars(self) == vars(other)

    def __repr__(self) -> str:
        name = next((name for name, tags in SYSTEMS.items() if tags == self.tags), self.tags)
        steps = (f", {bet:g} from {count}" for count, bet in self.bets.items())
        indices = sum(len(as_index_list(value)) for value in self.indices.values())
        insurance = "no insurance" if self.insurance is None else f"insurance from {self.insurance}"
        return (
            f"<Counting: {name}, bets {self.least_bet:g}{''.join(steps)}, "
            f"{indices} {'index' if indices == 1 else 'indices'}, {insurance}>"
        )

    @property
    def whole_tags(self) -> np.ndarray:
        """The tags times `scale`."""
        return np.rint(np.multiply(self.tags, self.scale)).astype(np.int64)

    @property
    def balanced(self) -> bool:
        """Whether a deck's tags sum to 0."""
        return bool(self.whole_tags @ DECK == 0)

    @property
    def least_bet(self) -> float:
        """The bet below every count in `bets`."""
        return 1.0 if self.minimum is None else self.minimum

    def starts_at(self, decks: float) -> int:
        """Return the running count after a shuffle of `decks` decks."""
        default = 4 - 4 * int(decks) if self.tags == SYSTEMS["ko"] else 0
        return default if self.first_count is None else self.first_count

    def bets_at(self, counts: np.ndarray) -> np.ndarray:
        """Return the bet at each of `counts`."""
        steps = np.searchsorted(list(self.bets), counts, side="right")
        return np.asarray(np.array([self.least_bet, *self.bets.values()])[steps])

    def to_csv(self, path: str | PathLike[str]) -> None:
        """Write the indices to `path`, in a format that `read_indices` reads."""
        lines = ["hand,dealer,index,play,below"]
        if self.insurance is not None:
            lines.append(f"insurance,A,{self.insurance},take,decline")
        for (hand, card), value in self.indices.items():
            for count, above, below in as_index_list(value):
                lines.append(f"{hand},{COLUMNS[card - 2]},{count},{above},{below}")
        with write_atomically(path) as temporary_path:
            temporary_path.write_text("".join(f"{line}\n" for line in lines), "utf-8")

    def plot(self, ax: Axes | None = None, *, table: Any = None) -> Axes:
        """Draw the chart as `Chart.plot` does, with each index in its cell."""
        return plots.strategy_card(self, table, ax)


def as_counter(policy: object) -> Counting:
    """Return `policy` as a `Counting`. A chart becomes one whose tags are all 0."""
    return policy if isinstance(policy, Counting) else Counting(as_chart(policy), [0] * 10)
