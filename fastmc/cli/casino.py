"""``fastmc casino``: the house edge of a blackjack table, or a card counter's expected win."""

import math
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

import fastmc as mc

from . import loaders, options, output
from .options import OptionValues
lazy from ..casino.indices import NAMED_INDICES, Entry, Indices, as_index_list
lazy from ..casino.trip import Figure
lazy from ..core.results.estimate import format_estimate

_DEFAULT_PENETRATION = 0.75
_MIN_PRINTED_FREQUENCY = 0.005


def _parse_ramp(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> dict[int, float] | None:
    if text is None:
        return None
    try:
        steps = (step.split(":") for step in text.split(","))
        return {int(count): float(bet) for count, bet in steps}
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a ramp such as 1:2,2:4,3:8") from None


def _parse_indices(
    context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> list[tuple[str, str, int, str, str]]:
    entries = []
    for text in texts:
        try:
            row, card, count, above, below = text.rsplit(",", 4)
            entries.append((row, card, int(count), above, below))
        except ValueError:
            raise click.BadParameter(
                f"{text!r} is not an index such as 'hard 16,10,0,S,H'"
            ) from None
    return entries


def _pop_counter(chart: mc.Chart, values: OptionValues) -> mc.Counting | None:
    """Remove the counting options from `values`, and return the counter, or None if none is set."""
    system = {name: values.pop(name) for name in ("bets", "minimum", "insurance", "first_count")}
    tags, source, entries = values.pop("count"), values.pop("indices"), values.pop("index")
    has_system = any(value is not None for value in system.values())
    if not (tags or source or entries or values["learn"] or has_system):
        return None
    if "," in (tags or ""):
        tags = loaders.parse_state(tags)
    if (
        source
        and source.split("+")[0].lower() not in NAMED_INDICES
        and (Path(source).suffix or Path(source).exists())
    ):
        source = mc.read_indices(source)
    counter = mc.Counting(chart, tags or "hi-lo", indices=source, **system)
    extra_indices = Indices(tuple(Entry(*entry) for entry in entries))
    indices = {cell: as_index_list(value) for cell, value in counter.indices.items()}
    for cell, value in counter.replace(indices=extra_indices).indices.items():
        indices[cell] = indices.get(cell, []) + as_index_list(value)
    return counter.replace(indices=indices)


def _learn_counter(
    table: mc.Casino, counter: mc.Counting | None, values: OptionValues, path: Path
) -> mc.Counting:
    """Learn a chart and its indices for the tags of `counter`, and write the indices to `path`."""
    keywords = {name: values[name] for name in ("episodes", "seed", "threads")}
    learned = mc.control(table, count=counter, **keywords).policy
    assert isinstance(learned, mc.Counting)
    learned.to_csv(path)
    return learned


def _format_percent(probability: Figure) -> str:
    return f"{format_estimate(100 * probability, 100 * probability.stderr)} %"


def _describe_trip(trip: mc.Trip) -> dict[str, str]:
    return {
        "win per hour": repr(trip.per_hour),
        "sd of the trip": f"{trip.sd:,.0f}",
        "N0": f"{trip.n0!r} rounds",
        "ruin in the trip": _format_percent(trip.ruin),
        "probability ahead": _format_percent(trip.chance_ahead),
    }


@click.command(short_help="The house edge of a blackjack table, or a card counter's win.")
@click.option("--decks", default="6", type=options.COUNT, help="From 1 to 100, or inf.")
@click.option(
    "--cut-card",
    type=int,
    help="Cards dealt before a shuffle.  [default: fresh shoes, or 75% for a counter]",
)
@click.option("--dealer-hits-soft-17", is_flag=True, help="The dealer draws to a soft 17.")
@click.option("--natural-pays", default=1.5, help="The payout of a natural.")
@click.option("--peek/--no-peek", default=True, help="Whether the dealer has a hole card.")
@click.option(
    "--double",
    type=click.Choice(["any", "9-11", "10-11"]),
    default="any",
    help="The totals that may double.",
)
@click.option(
    "--double-after-split/--no-double-after-split",
    default=True,
    help="Whether split hands may double.",
)
@click.option("--split-hands", default=4, help="The maximum number of hands after splitting.")
@click.option("--resplit-aces", is_flag=True, help="Aces may be split again.")
@click.option("--hit-split-aces", is_flag=True, help="Split aces may draw.")
@click.option("--surrender", type=click.Choice(["late", "early"]), help="[default: none]")
@click.option("--chart", metavar="FILE", help="A CSV or Excel chart.  [default: basic strategy]")
@click.option("--count", metavar="TAGS", help="Such as hi-lo, ko, zen, or ten numbers with commas.")
@click.option(
    "--bets", "--ramp", metavar="RAMP", callback=_parse_ramp, help="Such as 1:2,2:4,3:8,4:12."
)
@click.option("--minimum", type=float, help="The bet below the ramp.  [default: 1]")
@click.option("--first-count", type=int, help="The running count after a shuffle, such as KO's.")
@click.option("--insurance", type=int, help="The minimum count at which to take insurance.")
@click.option(
    "--indices", metavar="NAME", help="illustrious-18, fab-4, both joined by +, or a file."
)
@click.option("--index", multiple=True, callback=_parse_indices, help="Such as 'hard 16,10,0,S,H'.")
@output.make_file_option("--learn", "Learn the indices first, and write them to this file.")
@click.option("--bankroll", type=float, help="Show the risk of ruin for this bankroll.")
@click.option("--hours", type=float, help="With --bankroll, show a trip of this length.")
@click.option("--rounds-per-hour", default=100.0, help="The rate of play during the trip.")
@options.combine(
    options.make_sampling_options("1e8"), options.stderr, options.device, output.file_options
)
def casino(as_json: bool, out: Path | None, plot: Path | None, **values: Any) -> None:
    """Deal finite shoes, and show the estimated and the exact house edge.

    Any counting option makes the player a counter, by default with Hi-Lo. Then --out and --plot
    write the edge by count, and otherwise they write the chart.
    """
    output.check_no_overwrite([values["chart"], values["indices"]], out, plot, values["learn"])
    options.announce_compilation()
    table = mc.Casino(**{field.name: values.pop(field.name) for field in fields(mc.Casino)})
    chart_path, bankroll = values.pop("chart"), values.pop("bankroll")
    hours, rounds_per_hour = values.pop("hours"), values.pop("rounds_per_hour")
    if hours is not None and bankroll is None:
        raise click.UsageError("--hours needs --bankroll")
    chart = table.basic_strategy() if chart_path is None else mc.read_chart(chart_path)
    counter = _pop_counter(chart, values)
    if counter and table.cut_card is None and table.finite:
        table = table.replace(cut_card=round(52 * table.decks * _DEFAULT_PENETRATION))
    if indices_path := values.pop("learn"):
        counter = _learn_counter(table, counter, values, indices_path)
    options.clear_default_cap(values)
    estimate = mc.evaluate(table, counter or chart, **values)
    exact = math.nan if counter or table.cut_card else mc.exact.evaluate(table, chart)
    risk = None if bankroll is None else estimate.risk_of_ruin(bankroll)
    trip = None if hours is None else estimate.trip(bankroll, hours, rounds_per_hour)
    if counter:
        output.write_files(out, estimate.by_count.reset_index, plot, estimate.plot)
    else:
        output.write_files(out, chart.to_frame().reset_index, plot, lambda: chart.plot(table=table))

    json_fields, lines = output.describe_estimate(estimate, exact)
    if as_json:
        by_count = estimate.by_count.reset_index().to_dict("records")
        output.print_json(json_fields | {"by_count": by_count, "risk_of_ruin": risk, "trip": trip})
        return
    strategy = "a learned chart" if indices_path else chart_path or "basic strategy"
    click.echo(f"{table!r}, {strategy}")
    if counter:
        click.echo(repr(counter)[1:-1])
        value_lines = {
            "win per round": lines["estimate"],
            "mean bet": f"{estimate.mean_bet:.4g}",
            "SCORE": format_estimate(estimate.score, estimate.score_stderr),
        }
    else:
        value_lines = {
            "house edge": f"{format_estimate(-100 * estimate.value, 100 * estimate.stderr)} %",
            "exact": None if math.isnan(exact) else f"{-100 * exact:.7f} %",
            "distance": lines["distance"] and f"{-json_fields['distance']:+.2f} standard errors",
        }
    risk_lines = {
        "note": estimate.reason,
        "sd of a round": f"{estimate.sd:.5g}",
        "risk of ruin": None if risk is None else _format_percent(risk),
        **({} if trip is None else _describe_trip(trip)),
        "rounds": lines["episodes"],
        "seed": estimate.seed,
    }
    click.echo()
    output.print_lines(value_lines | risk_lines)
    if counter:
        click.echo()
        output.print_table(
            estimate.by_count.query(f"frequency >= {_MIN_PRINTED_FREQUENCY}").reset_index()
        )
