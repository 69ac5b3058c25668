"""``fastmc figures`` and ``fastmc verify``, which each run a fixed set of experiments."""

from pathlib import Path

import click

from ..core.atomic_files import write_atomically
from . import options
lazy from ..plots.book import FIGURES
lazy from . import verification

_seed_option = click.option("--seed", default=0, help="The random seed.")


@click.command()
@click.option(
    "--out",
    default="figures",
    type=click.Path(file_okay=False, path_type=Path),
    help="The output directory.",
)
@options.combine(_seed_option, options.threads)
def figures(out: Path, seed: int, threads: int | None) -> None:
    """Draw the figures of Sutton and Barto's chapter 5."""
    options.announce_compilation()
    out.mkdir(parents=True, exist_ok=True)
    for name, draw_figure in FIGURES.items():
        click.echo(f"Sampling {name} ...", err=True)
        with write_atomically(out / f"{name}.png") as temporary_path:
            draw_figure(seed, threads).savefig(temporary_path, dpi=110)
        click.echo(out / f"{name}.png")


@click.command()
@click.option("--steps", type=options.COUNT, default="1e9", help="Steps for each check.")
@click.option("--only", default="", metavar="TEXT", help="Run the checks whose names contain TEXT.")
@_seed_option
def verify(steps: float, only: str, seed: int) -> None:
    """Check every function and estimator against its exact solution."""
    options.announce_compilation()
    verdicts = []
    click.echo("      values  max z  limit")
    for verdict in verification.verify(steps, seed, only):
        verdicts.append(verdict)
        columns = (
            f"{verdict.comparison_count:7,} {verdict.max_z_score:6.2f} {verdict.threshold:6.2f}"
        )
        click.echo(f"{'ok  ' if verdict.passed else 'FAIL'} {columns}  {verdict.name}")
    if failure_count := sum(not verdict.passed for verdict in verdicts):
        raise click.ClickException(f"{failure_count} of {len(verdicts)} checks failed")
    comparison_count = sum(verdict.comparison_count for verdict in verdicts)
    click.echo(f"All {len(verdicts)} checks passed, with {comparison_count:,} values.")
