"""Prints results, and writes them to files."""

import json
import math
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import click
lazy import matplotlib
lazy import numpy as np
lazy import pandas as pd
lazy from matplotlib.backend_bases import FigureCanvasBase

from ..core.atomic_files import write_atomically
from .options import Decorator, combine
lazy from ..core.labels import format_label
lazy from ..core.results.base import Fields, to_jsonable
lazy from ..core.results.estimate import Estimate, format_estimate

_MAX_PRINTED_ROWS = 250
_OUTPUT_PATH = click.Path(dir_okay=False, writable=True, path_type=Path)
_KEYWORD_HINT = r"\b(give|pass|try|raise|increase|or) (\w+)= ?"  # Such as "pass horizon=".


def _check_directory(
    context: click.Context, parameter: click.Parameter, path: Path | None
) -> Path | None:
    if path is not None and not path.parent.is_dir():
        raise click.BadParameter(f"the directory {path.parent} does not exist")
    return path


def _check_image_path(
    context: click.Context, parameter: click.Parameter, path: Path | None
) -> Path | None:
    if path and path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise click.BadParameter(f"{path} does not have an image extension, such as .png or .pdf")
    return _check_directory(context, parameter, path)


def make_file_option(name: str, help_text: str) -> Decorator:
    """Return the option `name`, whose value is a file to write."""
    return click.option(name, type=_OUTPUT_PATH, callback=_check_directory, help=help_text)


file_options = combine(
    make_file_option("--out", "Write the table to this CSV file."),
    click.option(
        "--plot",
        type=_OUTPUT_PATH,
        callback=_check_image_path,
        help="Write the plot to this file, such as values.png.",
    ),
)


def check_no_overwrite(inputs: Sequence[object], *outputs: Path | None) -> None:
    """Raise UsageError if one of `outputs` is a file that `inputs` name, or another output."""
    names = [str(name).rpartition(":")[0] if ".py:" in str(name) else name for name in inputs]
    used_paths = [Path(str(name)) for name in names if name and Path(str(name)).is_file()]
    for path in filter(None, outputs):
        for other in used_paths:
            if (
                path.samefile(other)
                if path.exists() and other.exists()
                else path.resolve() == other.resolve()
            ):
                raise click.UsageError(
                    f"writing {path} would replace {other}, which this command needs"
                )
        used_paths.append(path)


def _format_column_option(match: re.Match[str]) -> str:
    """Return the --column option for a match of ``columns={role: name}``."""
    role, name = match.groups()
    return f"--column {shlex.quote(f'{role}={name or "none"}')}" if role else "--column"


def translate_keywords(message: str, command: click.Command | None = None) -> str:
    """Return a `message` of the API, with the options of `command` instead of keywords."""
    if (context := click.get_current_context(silent=True)) is None:
        return message
    command = command or context.command
    flags = {option.name: option.opts[0] for option in command.params if option.opts[0][0] == "-"}
    if "column" in flags:
        pattern = r"columns=(?:\{'(\w+)': (?:None|'(.*?)')\})?"
        message = re.sub(pattern, _format_column_option, message)
        message = message.replace("missing_values=()", "--no-missing-values")
    else:  # The command has no options for parsing files, so suggest editing the file.
        message = re.sub(
            r"; (if it is CSV|for a decimal comma), pass (encoding|decimal)=.*",
            "; save it as UTF-8 with decimal points",
            message,
        )
        message = re.sub(r"pass columns=\{'(\w+)': '.*?'\}", r"rename it to \1", message)
        message = re.sub(r"pass columns=\{'\w+': None\}", "delete those columns", message)
        message = message.replace("map other names with columns=", "rename the one that is meant")
    message = re.sub(
        _KEYWORD_HINT,
        lambda match: f"{match[1]} {flags[match[2]]} " if match[2] in flags else match[0],
        message,
    )
    return message.replace(" ,", ",").rstrip()


def print_json(fields: Mapping[str, object]) -> None:
    """Print `fields` as one JSON object, with null for numbers that are not finite."""
    click.echo(json.dumps(to_jsonable(fields)))


def print_lines(lines: Mapping[str, object]) -> None:
    """Print the names and values of `lines` in two columns. A value of None is omitted."""
    width = max(map(len, lines)) + 2
    for name, value in lines.items():
        if value is not None:
            click.echo(f"{name:{width}}{value}")


def print_table(frame: pd.DataFrame) -> None:
    """Print `frame`, or only its first and last rows if it is long."""
    max_rows = None if len(frame) <= _MAX_PRINTED_ROWS else 20
    click.echo(
        frame.to_string(index=False, max_rows=max_rows, float_format="{:.5g}".format, na_rep="-")
    )
    if max_rows:
        click.echo(f"({len(frame):,} rows; --out writes them all)")


def describe_estimate(estimate: Estimate, exact: float) -> tuple[Fields, dict[str, object]]:
    """Return `estimate` and the `exact` value, or NaN, for `print_json` and for `print_lines`."""
    low, high = estimate.interval()
    has_z_score = 0 < estimate.stderr < math.inf and not math.isnan(exact)
    z_score = (estimate.value - exact) / estimate.stderr if has_z_score else math.nan
    fields = estimate.to_dict() | {"interval": [low, high], "exact": exact, "distance": z_score}
    return fields, {
        "estimate": format_estimate(estimate.value, estimate.stderr),
        "note": estimate.reason,
        "95% interval": f"{low:.7g} to {high:.7g}",
        "exact": None if math.isnan(exact) else f"{exact:.10g}",
        "distance": f"{z_score:+.2f} standard errors" if has_z_score else None,
        "episodes": f"{estimate.episodes:,}",
        "seed": estimate.seed,
    }


def _escape_formula(cell: object) -> object:
    """Return `cell`, quoted as a label if it is text that a spreadsheet would evaluate."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return format_label(cell) if is_formula else cell


def write_table(path: Path | None, make_table: Callable[[], pd.DataFrame]) -> None:
    """Write the result of `make_table` to `path` as CSV, unless `path` is None."""
    if path is None:
        return
    frame = make_table().copy()
    for name in frame.columns:
        if name in ("state", "action"):
            frame[name] = frame[name].map(format_label)
        elif frame[name].dtype.kind == "O":
            frame[name] = frame[name].astype(object).map(_escape_formula)
    with write_atomically(path) as temporary_path:
        frame.rename(columns=_escape_formula).to_csv(temporary_path, index=False)


def write_files(
    table_path: Path | None,
    make_table: Callable[[], pd.DataFrame],
    plot_path: Path | None,
    draw: Callable[[], object],
) -> None:
    """Write the table and the plot whose paths are not None. `draw` returns one or more axes.

    Call this before printing, because a closed pipe ends the command.
    """
    write_table(table_path, make_table)
    if plot_path is not None:
        matplotlib.use("agg")
        with write_atomically(plot_path) as temporary_path:
            np.asarray(draw()).flat[0].figure.savefig(temporary_path, dpi=130)
