"""`exact.best`: the configuration of a grid that has the highest exact value."""

import numpy as np

from ...core.results.choice import Choice
from ...core.results.estimate import Estimate
from ...core.signatures import hide_annotations
from ..argument_types import GridArgument
from ..grid import Grid
from .values import evaluate


@hide_annotations
def best(grid: GridArgument, **fixed: object) -> Choice:
    """Compute which candidate has the highest value. A tie goes to the first.

    Parameters
    ----------
    grid : dict
        Lists for arguments of `evaluate`. Each combination is a candidate.
    **fixed
        Its other arguments, including `env`.

    Returns
    -------
    Choice

    Examples
    --------
    >>> game = mc.Blackjack()
    >>> fixed = {"env": game, "policy": game.stick_on(17), "start": (12, 9, False)}
    >>> choice = mc.exact.best({"action": [0, 1]}, **fixed)
    >>> choice.labels, round(choice.estimate.value, 7)
    ({'action': 1}, -0.3400133)
    """
    candidates = Grid(evaluate, grid, fixed)
    values = np.array(candidates.map_configurations(lambda arguments: evaluate(**arguments)))
    best_index = int(values.argmax())
    parameters = {"grid": candidates.names, "within": 0.0}
    value = float(values[best_index])
    return Choice(
        parameters=parameters,
        labels=candidates.get_labels(best_index),
        estimate=Estimate(parameters=parameters, value=value, stderr=0.0, episodes=0, ess=0.0),
        episodes=0,
        decided=True,
        reason=None,
        candidates=candidates.labels,
        chosen=best_index,
        values=values,
        gaps=value - values,
        gap_stderr=np.zeros(len(values)),
        played=np.zeros(len(values), np.int64),
    )
