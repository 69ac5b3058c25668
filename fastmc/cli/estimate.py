"""``fastmc estimate``: every off-policy estimator on a log, and a recommendation among them."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import click
lazy import pandas as pd

import fastmc as mc

from . import options, output
lazy from ..environments.logs.counts import FittedMDP
lazy from ..estimators.sampling.registry import IMPORTANCE_SAMPLING_ESTIMATORS

_INPUT_PATH = click.Path(exists=True, dir_okay=False, path_type=Path)
_MAX_Z_SCORE = 3.0  # Two estimates disagree if they differ by more standard errors than this.
_MARKOV_ASSUMPTION = "the logged state is Markov"


def _recommend_estimator(
    estimates: Mapping[str, mc.Estimate], is_behavior_estimated: bool
) -> tuple[str | None, str]:
    """Return the name of the most reliable of `estimates`, or None, and the explanation."""
    finite = {name: estimate for name, estimate in estimates.items() if estimate.stderr < math.inf}
    model = finite.pop("model", None)
    best_name = min(finite, key=lambda name: finite[name].stderr, default=None)
    if best_name is None:
        if model:
            return "model", f"no other standard error is finite. It assumes {_MARKOV_ASSUMPTION}"
        return None, "no standard error is finite"
    best = finite[best_name]
    if model and abs(model.value - best.value) > _MAX_Z_SCORE * math.hypot(
        model.stderr, best.stderr
    ):
        if is_behavior_estimated:
            return None, f"model and {best_name} disagree, and both assume {_MARKOV_ASSUMPTION}"
        return best_name, f"the model disagrees with it, and assumes {_MARKOV_ASSUMPTION}"
    if model and model.stderr < best.stderr:
        low, high = best.interval()
        max_bias = max(high - model.value, model.value - low)
        return "model", (
            f"it has the smallest standard error, and {best_name} rules out only a bias above "
            f"{max_bias:.3g}. It assumes {_MARKOV_ASSUMPTION}"
        )
    assumption = (
        "the behavior policy depended only on the logged state"
        if is_behavior_estimated
        else "the behavior probabilities are correct"
    )
    return best_name, f"it has the smallest standard error. It assumes {assumption}"


def _make_optimal_policy_table(log: mc.Episodes, gamma: float) -> pd.DataFrame:
    """Return the optimal action of the empirical MDP of `log` in each visited state."""
    mdp = cast("FittedMDP", mc.MDP.from_episodes(log))
    optimum = mc.exact.control(mdp, gamma=gamma)
    is_visited = mdp.visits.any(axis=1)
    table = pd.DataFrame(optimum.greedy_by_label.items(), columns=["state", "action"])
    return table.assign(visits=mdp.visits[range(len(is_visited)), optimum.greedy])[is_visited]


def _parse_columns(assignments: tuple[str, ...]) -> dict[str, list[str] | None]:
    """Return the `columns` of `read_episodes` for the values of --column."""
    pairs = (assignment.partition("=")[::2] for assignment in assignments)
    return {
        role: None if names.lower() in ("", "none") else names.split(",") for role, names in pairs
    }


@click.command(short_help="Evaluate a policy from logged episodes, with every estimator.")
@click.argument("log", type=_INPUT_PATH, nargs=-1, required=True)
@click.option(
    "--policy", type=_INPUT_PATH, help="The target: a table of state, action and probability."
)
@click.option(
    "--behavior", metavar="FILE", help="The behavior policy.  [default: behavior_prob, or estimate]"
)
@click.option(
    "--column", multiple=True, metavar="ROLE=NAME[,NAME]", help="Your name for a column, or none."
)
@click.option("--encoding", default="utf-8", help="The encoding of CSV files.")
@click.option("--decimal", default=".", help="The decimal mark of CSV files.")
@click.option("--no-missing-values", is_flag=True, help="Read NA, None and the like as labels.")
@click.option("--horizon", type=int, help="The maximum number of steps in a return.")
@output.make_file_option("--best-policy", "Write the empirical MDP's optimal policy to this CSV.")
@options.combine(options.gamma, options.threads, options.as_json, output.file_options)
def estimate(
    log: tuple[Path, ...], as_json: bool, out: Path | None, plot: Path | None, **values: Any
) -> None:
    """Evaluate a policy from LOG: CSV, Parquet, JSON or Excel files with one row per step.

    With no --policy, the target is the log's target_prob, or else the behavior policy.
    """
    inputs = [*log, values["policy"], values["behavior"]]
    output.check_no_overwrite(inputs, out, plot, values["best_policy"])
    options.announce_compilation()
    dialect = {name: values[name] for name in ("encoding", "decimal")}
    episodes = mc.read_episodes(
        log,
        columns=_parse_columns(values["column"]),
        missing_values=() if values["no_missing_values"] else None,
        **dialect,
    )
    policy = values["policy"] and mc.read_policy(values["policy"], **dialect)
    behavior = values["behavior"]
    off_policy = policy is not None or episodes.target_prob is not None
    if behavior is None and off_policy and episodes.behavior_prob is None:
        behavior = "estimate"
    if not (is_behavior_estimated := behavior == "estimate") and behavior is not None:
        behavior = mc.read_policy(behavior, **dialect)
    keywords = {name: values[name] for name in ("gamma", "horizon", "threads")}
    names: list[Any] = [
        *IMPORTANCE_SAMPLING_ESTIMATORS,
        *["model"] * (policy is not None or not off_policy),
    ]
    estimates = {
        name: mc.evaluate(episodes, policy, behavior=behavior, estimator=name, **keywords)
        for name in names
    }
    rows = [(name, item.value, item.stderr, *item.interval()) for name, item in estimates.items()]
    table = pd.DataFrame(rows, columns=["estimator", "value", "stderr", "low", "high"])
    ess = estimates["weighted"].ess
    recommended, explanation = _recommend_estimator(estimates, is_behavior_estimated)
    gamma = values["gamma"]
    output.write_table(values["best_policy"], lambda: _make_optimal_policy_table(episodes, gamma))
    output.write_files(out, lambda: table, plot, lambda: mc.plots.intervals(estimates))
    if as_json:
        output.print_json(
            {
                "episodes": len(episodes),
                "steps": episodes.steps,
                "ess": ess,
                "gamma": gamma,
                "estimates": {
                    name: item.to_dict() | {"interval": item.interval()}
                    for name, item in estimates.items()
                },
                "trust": recommended,
                "why": explanation,
            }
        )
        return
    truncated = f" ({episodes.truncated.sum():,} truncated)" if episodes.truncated.any() else ""
    click.echo(
        f"{len(episodes):,} episodes{truncated}, {episodes.steps:,} steps, "
        f"effective sample size {ess:,.1f}"
    )
    click.echo("The behavior probabilities were counted from the log.\n" * is_behavior_estimated)
    output.print_table(table.rename(columns={"low": "95% from", "high": "to"}))
    for reason in dict.fromkeys(item.reason for item in estimates.values() if item.reason):
        click.echo(f"\nA standard error is infinite because {output.translate_keywords(reason)}.")
    click.echo(f"\nTrust {recommended or 'no row'}: {explanation}.")
