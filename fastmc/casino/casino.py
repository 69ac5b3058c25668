"""`Casino`: the rules and the shoe of a blackjack table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from ..core import checks
from ..core.hashing import compute_fingerprint
from .chart import Chart, parse_card
from .counting import as_chart
from .rules import DECK, DOUBLE_TOTALS, MAX_HANDS, Rules
lazy from .analyzer import get_analysis

MAX_DECKS = 100


@dataclass(frozen=True)
class Casino:
    """Casino blackjack for one player, who has one spot. An episode is a round.

    Parameters
    ----------
    decks : int
        From 1 to 100, or ``math.inf``.
    cut_card : int, optional
        A round starts only while fewer cards than this have been dealt. By default each round has
        a fresh shoe.
    dealer_hits_soft_17 : bool
    natural_pays : float
        1.5 is 3 to 2, and 1.2 is 6 to 5.
    peek : bool
        Whether the dealer looks for a natural before the player acts. If not, there is no hole
        card, and a natural takes doubles and splits too.
    double : {"any", "9-11", "10-11"}
        The totals of two cards that may double.
    double_after_split : bool
    split_hands : int
        The most hands that splitting may make, from 1 to 4.
    resplit_aces, hit_split_aces : bool
    surrender : {"late", "early"}, optional
        Whether half of the bet may be given up, after the dealer's natural or before it.

    Examples
    --------
    >>> casino = mc.Casino(decks=2, dealer_hits_soft_17=True)
    >>> round(mc.exact.evaluate(casino, casino.basic_strategy()), 4)
    -0.0039
    """

    decks: float = 6
    cut_card: int | None = None
    dealer_hits_soft_17: bool = False
    natural_pays: float = 1.5
    peek: bool = True
    double: Literal["any", "9-11", "10-11"] = "any"
    double_after_split: bool = True
    split_hands: int = 4
    resplit_aces: bool = False
    hit_split_aces: bool = False
    surrender: Literal["late", "early"] | None = None

    not_an_mdp: ClassVar[str] = (
        "a casino has no states, so fastmc.exact supports only evaluate, difference and best"
    )

    def __post_init__(self) -> None:
        validated: dict[str, object] = {
            field.name: checks.check_boolean(field.name, getattr(self, field.name))
            for field in fields(self)
            if field.type is bool
        }
        is_infinite = checks.check_number("decks", self.decks) == math.inf
        decks = math.inf if is_infinite else checks.check_integer("decks", self.decks, 1, MAX_DECKS)
        validated["decks"] = decks
        if self.cut_card is not None:
            if is_infinite:
                raise ValueError("an infinite shoe has no cut_card")
            validated["cut_card"] = checks.check_integer(
                "cut_card", self.cut_card, 1, 52 * int(decks)
            )
        validated["natural_pays"] = checks.check_number("natural_pays", self.natural_pays)
        if not 0 <= self.natural_pays <= 1000:
            raise ValueError(f"natural_pays must be from 0 to 1,000, not {self.natural_pays}")
        validated["split_hands"] = checks.check_integer(
            "split_hands", self.split_hands, 1, MAX_HANDS
        )
        if self.resplit_aces and self.split_hands < 3:
            raise ValueError(f"resplit_aces needs split_hands of 3 or 4, not {self.split_hands}")
        checks.check_choice("double", self.double, DOUBLE_TOTALS)
        if self.surrender is not None:
            checks.check_choice("surrender", self.surrender, ("late", "early"))
        vars(self).update(validated)

    def __repr__(self) -> str:
        changed = (f.name for f in fields(self) if getattr(self, f.name) != f.default)
        return f"Casino({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    def replace(self, **changes: Any) -> Casino:
        """Return a copy with the arguments in `changes` replaced."""
        return replace(self, **changes)

    @cached_property
    def rules(self) -> Rules:
        """The rules other than the shoe and `natural_pays`."""
        return Rules(**{field.name: getattr(self, field.name) for field in fields(Rules)})

    @property
    def finite(self) -> bool:
        """Whether a card that is dealt leaves the shoe."""
        return self.decks < math.inf

    @property
    def shoe(self) -> np.ndarray:
        """The number of each card, aces first. An infinite shoe has those of one deck."""
        return np.asarray(DECK * (int(self.decks) if self.finite else 1))

    @cached_property
    def digest(self) -> str:
        """A fingerprint of every rule."""
        return compute_fingerprint("casino", *(getattr(self, f.name) for f in fields(self)))

    def basic_strategy(self) -> Chart:
        """Compute the best chart for these rules, with a fresh shoe.

        Returns
        -------
        Chart
        """
        return get_analysis(self.replace(cut_card=None)).best_chart

    def hand_values(
        self, cards: Sequence[int | str], dealer: int | str, chart: Chart | None = None
    ) -> dict[str, float]:
        """Compute the value of each play of a hand, off the top of a fresh shoe.

        Parameters
        ----------
        cards : sequence
            The player's two cards or more, such as ``(10, 6)`` or ``("A", 7)``.
        dealer : int or str
            The dealer's card. A dealer who peeks is known to have no natural, unless the hand may
            still surrender early.
        chart : Chart, optional
            The strategy for later plays. By default, basic strategy.

        Returns
        -------
        dict
            From the name of each play that is allowed, to the mean win.

        Examples
        --------
        >>> round(mc.Casino().hand_values((10, 6), 10)["stand"], 6)
        -0.540954
        """
        chart = self.basic_strategy() if chart is None else as_chart(chart)
        analysis = get_analysis(self.replace(cut_card=None))
        return analysis.evaluate_hand(
            [parse_card(card) for card in cards], parse_card(dealer), chart
        )
