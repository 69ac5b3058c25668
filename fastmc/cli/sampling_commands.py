"""``fastmc evaluate``, ``predict``, ``control`` and ``best``."""

import math
import sys
from collections.abc import Hashable
from contextlib import AbstractContextManager, redirect_stdout
from pathlib import Path
from typing import Any

import click
lazy import numpy as np
lazy import pandas as pd

import fastmc as mc

from . import loaders, options, output
from .options import OptionValues
lazy from ..api.control import select_method
lazy from ..core.labels import parse_label
lazy from ..environments.builtin.blackjack import as_chart
lazy from ..solvers.policy_iteration import solve_finite_horizon, solve_optimum

_DEFAULT_STEPS, _STEPS_PER_PAIR = 1_000_000, 300  # The default budget of `control`.
_MAX_PRINTED_CANDIDATES = 10
_ENV_HELP = (
    "ENV is blackjack, racetrack, loop, walk, a Gymnasium id, an MDP's table file, or file.py:name."
)
_POLICY_HELP = "uniform, optimal, stick:N, a policy file or file.py:name."

_behavior_option = click.option(
    "--behavior", metavar="POLICY", help="The behavior policy, for off-policy sampling."
)
_policy_option = click.option(
    "--policy", metavar="POLICY", help=f"{_POLICY_HELP}  [default: stick:20 or uniform]"
)
_estimator_options = options.combine(
    _policy_option,
    _behavior_option,
    click.option(
        "--estimator", default="weighted", help="Or another, such as ordinary or per_decision."
    ),
)
_return_options = options.combine(
    click.option(
        "--start", metavar="STATE", help="Such as 5 or 13,2,true.  [default: the environment's]"
    ),
    options.gamma,
    click.option("--horizon", type=int, help="The maximum number of steps in an episode."),
)


def _resolve_options(
    values: OptionValues, out: Path | None, plot: Path | None
) -> mc.MDP | mc.Simulator:
    """Convert `values` in place to an API function's keywords, and return the environment."""
    inputs = [values.get(name) for name in ("env", "policy", "behavior", "initial", "track")]
    output.check_no_overwrite(inputs, out, plot)
    options.announce_compilation()
    env = loaders.pop_environment(values)
    if "policy" in values and values["policy"] is None:
        values["policy"] = "stick:20" if isinstance(env, mc.Blackjack) else "uniform"
    for name in values.keys() & {"policy", "behavior", "initial"}:
        values[name] = loaders.load_policy(env, values[name], values["gamma"])
    values["start"] = loaders.parse_state(values["start"])
    return env


def _redirect_user_output() -> AbstractContextManager[object]:
    """Send what users' functions print to standard error, apart from the command's result."""
    return redirect_stdout(sys.stderr)


@click.command(epilog=_ENV_HELP)
@options.combine(
    _estimator_options,
    _return_options,
    options.make_sampling_options("1e6"),
    options.stderr,
    options.device,
    output.file_options,
    options.environment,
)
def evaluate(as_json: bool, out: Path | None, plot: Path | None, **values: Any) -> None:
    """Estimate a policy's value, and show the exact value."""
    env = _resolve_options(values, out, plot)
    options.clear_default_cap(values)
    with _redirect_user_output():
        estimate = mc.evaluate(env, **values)
    spec = {name: values[name] for name in ("policy", "start", "gamma", "horizon")}
    exact = mc.exact.evaluate(env, **spec) if isinstance(env, mc.MDP) else math.nan
    output.write_files(
        out,
        lambda: estimate.to_frame().assign(exact=exact),
        plot,
        lambda: mc.plots.intervals({values["estimator"]: estimate}, exact),
    )
    fields, lines = output.describe_estimate(estimate, exact)
    if as_json:
        output.print_json(fields)
    else:
        ess = None if values["behavior"] is None else f"{estimate.ess:,.0f}"
        output.print_lines(lines | {"ess": ess})


@click.command(epilog=_ENV_HELP)
@click.option(
    "--visits", type=click.Choice(["first", "every"]), default="first", help="Which visits count."
)
@options.combine(
    _estimator_options,
    _return_options,
    options.make_sampling_options("1e6"),
    output.file_options,
    options.environment,
)
def predict(as_json: bool, out: Path | None, plot: Path | None, **values: Any) -> None:
    """Estimate every state's value, and show the exact values."""
    env = _resolve_options(values, out, plot)
    with _redirect_user_output():
        result = mc.predict(env, **values)
    exact_v, exact_q = {}, {}
    if isinstance(env, mc.MDP):
        exact = mc.exact.predict(
            env, values["policy"], gamma=values["gamma"], horizon=values["horizon"]
        )
        exact_v, exact_q = {"exact_v": exact.v}, {"exact_q": exact.q}
    output.write_files(out, lambda: result.to_frame().assign(**exact_v), plot, result.plot)
    if as_json:
        output.print_json(result.to_dict() | exact_v | exact_q)
    else:
        output.print_table(
            result.to_frame()[["state", "v", "v_stderr", "v_visits"]].assign(**exact_v)
        )
        click.echo(repr(result)[1:-1])


def _get_default_steps(env: mc.MDP | mc.Simulator, values: OptionValues) -> int | None:
    """Return the default budget of `control` in steps, or None if it is in episodes."""
    if not isinstance(env, mc.MDP):
        return _DEFAULT_STEPS
    keywords = {name: values[name] for name in ("epsilon", "behavior", "explore", "batch")}
    if select_method(env, values["method"], keywords) != "model":
        return None
    return max(_DEFAULT_STEPS, _STEPS_PER_PAIR * int(env.allowed.sum()))


def _print_chart(greedy: np.ndarray, optimal: np.ndarray) -> None:
    """Print blackjack's `greedy` actions, in lower case where they are not the `optimal` ones."""
    marks = as_chart(np.array(list("SHsh"))[greedy + 2 * (greedy != optimal)])
    click.echo(
        f"    {'No usable ace':24}Usable ace\nSum " + "    ".join(["A 2 3 4 5 6 7 8 9 10"] * 2)
    )
    for total, row in reversed(list(enumerate(marks, 12))):
        click.echo(f" {total} " + "     ".join(" ".join(half) for half in row.T))
    click.echo("H hits and S sticks; lower case is not optimal.\n")


@click.command(epilog=_ENV_HELP)
@click.option(
    "--method",
    help="model, exploring_starts, epsilon_soft or off_policy.  "
    "[default: model, but exploring_starts on a short MDP]",
)
@click.option(
    "--steps",
    type=options.COUNT,
    help="Steps to sample, instead of episodes.  [default for model: 1e6 or more]",
)
@click.option(
    "--epsilon", type=float, help="The probability of a random action.  [default: up to 0.1]"
)
@click.option(
    "--explore",
    type=click.Choice(["uniform", "focused"]),
    default="uniform",
    help="The distribution of exploring starts.",
)
@click.option("--initial", metavar="POLICY", help=f"The initial policy: {_POLICY_HELP}")
@click.option(
    "--batch", type=options.COUNT, help="Episodes between improvements.  [default: growing]"
)
@options.combine(
    _behavior_option,
    _return_options,
    options.make_sampling_options("1e7"),
    output.file_options,
    options.environment,
)
def control(as_json: bool, out: Path | None, plot: Path | None, **values: Any) -> None:
    """Learn a policy, and show its exact regret."""
    env = _resolve_options(values, out, plot)
    if options.is_default("episodes") and (
        steps := values["steps"] or _get_default_steps(env, values)
    ):
        values |= {"episodes": None, "steps": steps}
    with _redirect_user_output():
        solution = mc.control(env, **values)
    optimal, regret = {}, {}
    if isinstance(env, mc.MDP):
        gamma, horizon = values["gamma"], values["horizon"]
        optimal["optimal_v"] = (
            solve_finite_horizon(env, gamma, horizon) if horizon else solve_optimum(env, gamma).v
        )
        regret["regret"] = mc.exact.regret(
            env, solution.greedy, start=values["start"], gamma=gamma, horizon=horizon
        )

    def make_table() -> pd.DataFrame:
        frame = solution.to_frame().assign(**optimal)
        frame.insert(1, "action", frame.pop("greedy"))
        return frame

    output.write_files(out, make_table, plot, solution.plot)
    if as_json:
        output.print_json(solution.to_dict() | regret | optimal)
        return
    if isinstance(env, mc.Blackjack):
        _print_chart(solution.greedy, mc.exact.control(env, gamma=values["gamma"]).greedy)
    else:
        output.print_table(make_table()[["state", "action", "v", *optimal, "in_doubt"]])
    click.echo(repr(solution)[1:-1])
    if regret:
        click.echo(f"Regret of the greedy policy: {regret['regret']:.4g}")


def _parse_grid(
    context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> dict[str, list[Hashable]]:
    grid: dict[str, list[Hashable]] = {}
    for text in texts:
        name, _, labels = text.partition("=")
        if not labels or name in grid:
            raise click.BadParameter(f"{text!r} is not a new axis, such as low=0:20 or fee=1,2.5")
        parts = [parse_label(part) for part in labels.split(":")]
        bounds = [part for part in parts if type(part) is int]
        is_range = 1 < len(parts) < 4 and len(bounds) == len(parts)
        grid[name] = list(range(*bounds) if is_range else map(parse_label, labels.split(",")))
    return grid


@click.command(epilog=_ENV_HELP)
@click.option(
    "--grid",
    multiple=True,
    required=True,
    callback=_parse_grid,
    metavar="NAME=VALUES",
    help="A field of the parameters, action or policy, as low=0:20 (0 to 19) or fee=1,2.5.",
)
@click.option("--within", default=0.0, help="The difference in value to ignore.")
@click.option(
    "--confidence", default=0.95, help="The probability that the choice is that near the best."
)
@options.combine(
    _policy_option,
    _return_options,
    options.make_sampling_options(None),
    output.file_options,
    options.environment,
)
def best(as_json: bool, out: Path | None, plot: Path | None, **values: Any) -> None:
    """Select the candidate with the highest value. --episodes is a cap."""
    grid = values.pop("grid")
    output.check_no_overwrite(grid.get("policy", []), out, plot)
    env = _resolve_options(values, out, plot)
    if "policy" in grid:
        grid["policy"] = {
            label: loaders.load_policy(env, str(label), values["gamma"]) for label in grid["policy"]
        }
    fixed = {
        name: value
        for name, value in values.items()
        if name not in grid or not options.is_default(name)
    }
    with _redirect_user_output():
        choice = mc.best(grid, env=env, **fixed)
    output.write_files(out, choice.to_frame, plot, choice.plot)
    if as_json:
        output.print_json(choice.to_dict())
    else:
        output.print_table(choice.to_frame().nsmallest(_MAX_PRINTED_CANDIDATES, "gap"))
        click.echo(repr(choice)[1:-1])
