"""The options that commands share."""

from collections.abc import Callable
from typing import Any

import click

lazy from ..kernels.compiler.jit import on_first_compile

type OptionValues = dict[str, Any]
"""A command's parsed options, by parameter name."""

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]
"""Adds options to a command's function."""


class _CountType(click.ParamType):
    """A number that may be written as 1e8. The API checks that it is an integer."""

    name = "count"

    def convert(
        self, value: Any, parameter: click.Parameter | None, context: click.Context | None
    ) -> float:
        try:
            return int(value) if str(value).isdigit() else float(value)
        except ValueError:
            self.fail(f"{value!r} is not a number such as 500000 or 1e8", parameter, context)


COUNT = _CountType()


def combine(*options: Decorator) -> Decorator:
    """Return one decorator that adds all the `options`, in this order."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def make_sampling_options(default_episodes: str | None) -> Decorator:
    """Return --episodes, --seed, --threads and --json, which every sampling command has."""
    return combine(
        click.option(
            "--episodes", type=COUNT, default=default_episodes, help="Episodes to sample."
        ),
        click.option("--seed", type=int, help="The random seed.  [default: drawn at random]"),
        threads,
        as_json,
    )


stderr = click.option("--stderr", type=float, help="Sample until the standard error is this small.")
threads = click.option("--threads", type=int, help="The thread count.  [default: one per core]")
device = click.option("--device", default="cpu", help="Or cuda, or cuda:1, to run on a GPU.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
gamma = click.option("--gamma", default=1.0, help="The discount factor.")
house_rules = combine(
    click.option(
        "--naturals",
        type=click.Choice(["ordinary", "book", "casino"]),
        default="ordinary",
        help="How blackjack treats a two-card 21.",
    ),
    click.option("--natural-pays", default=1.0, help="The payout of a winning natural."),
    click.option("--dealer-hits-soft-17", is_flag=True, help="The dealer draws to a soft 17."),
)
environment = combine(
    click.argument("env"),
    house_rules,
    click.option("--track", default="bend", help="The racetrack: bend, chicane or a map file."),
    click.option(
        "--legend", default="", metavar="MARKS", help="A map's symbols, such as 1=#,0=.,2=S,3=F."
    ),
    click.option("--gym", multiple=True, metavar="NAME=VALUE", help="An option of a Gymnasium id."),
)


def is_default(name: str) -> bool:
    """Return whether the command line omitted the option `name`."""
    source = click.get_current_context().get_parameter_source(name)
    return source is click.core.ParameterSource.DEFAULT


def clear_default_cap(values: OptionValues) -> None:
    """With --stderr, remove the default of --episodes from `values`, so that it is not a cap."""
    if values["stderr"] is not None and is_default("episodes"):
        values["episodes"] = None


def announce_compilation() -> None:
    """Print a notice on standard error when the first kernel misses the compile cache."""
    notice = "Compiling kernels for this machine. Later runs will load them from the cache."
    on_first_compile(lambda: click.echo(notice, err=True))
