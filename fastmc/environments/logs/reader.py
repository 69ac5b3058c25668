"""Reads logs from files and DataFrames."""

from collections.abc import Collection, Sequence
from os import PathLike

import pandas as pd

from ...core.labels import MISSING_VALUE_TEXTS
from ...core.mdp import MDP
from ...core.signatures import hide_annotations
from ...io.column_roles import ColumnNames
from ...io.files import Dialect
from .episodes import Episodes
from .parser import parse_log


@hide_annotations
def read_episodes(
    source: str | PathLike[str] | Sequence[str | PathLike[str]] | pd.DataFrame,
    *,
    columns: ColumnNames | None = None,
    env: MDP | None = None,
    encoding: str = "utf-8",
    decimal: str = ".",
    missing_values: Collection[str] | None = None,
) -> Episodes:
    """Read a log with one row per step, from CSV, Parquet, JSON, Excel or a DataFrame.

    It needs the columns reward, and state or action, and either episode or the flags done,
    terminated or truncated. It may have step, next_state, env_id, group, behavior_prob and
    target_prob. Rows of state, action, reward and next_state alone are truncated one-step episodes.

    Parameters
    ----------
    source : path, list of paths, or DataFrame
        The log. Files need the extra ``logs``.
    columns : dict, optional
        Your column names, such as ``{"episode": "game", "state": ["sum", "card"]}``. None omits a
        role, and ``{"episode": None}`` with no flags makes each row an episode.
    env : MDP, optional
        Index states and actions as this MDP does, so that its policy arrays apply.
    encoding, decimal : str
        The text encoding and decimal mark of a CSV file.
    missing_values : collection of str, optional
        The cells of a CSV or Excel file that mean a missing value, in place of ``NA``, ``None``,
        ``null`` and the like. With ``()``, all of those are labels, as fastmc 0.1.0 wrote them.

    Returns
    -------
    Episodes

    Examples
    --------
    >>> rows = {"episode": [0, 0, 1], "state": "a", "action": "go", "reward": [1, 2, 5]}
    >>> mc.read_episodes(pd.DataFrame(rows))
    <Episodes: 2 episodes, 3 steps>
    """
    markers = MISSING_VALUE_TEXTS if missing_values is None else missing_values
    if isinstance(markers, str) or not all(isinstance(marker, str) for marker in markers):
        raise TypeError(f"missing_values must be a collection of str, got {markers!r:.80}")
    return Episodes(**parse_log(source, columns, env, Dialect(encoding, decimal, markers)))
