"""The command line. Commands import their dependencies lazily, so that ``--help`` is fast."""

import gc
import warnings

import click

from ..core.version import __version__
from .batch import figures, verify
from .casino import casino
from .estimate import estimate
from .output import translate_keywords
from .reference import reference
from .sampling_commands import best, control, evaluate, predict


class _CommandGroup(click.Group):
    """Reports invalid input and Ctrl-C in one line, without a traceback."""

    def invoke(self, context: click.Context) -> object:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except (ValueError, TypeError, OSError, ModuleNotFoundError) as error:
            command = self.commands[str(context.invoked_subcommand)]
            raise click.ClickException(translate_keywords(str(error), command)) from error
        except KeyboardInterrupt:
            click.echo("\nStopped.", err=True)
            context.exit(130)


@click.group(
    cls=_CommandGroup,
    commands=[reference, casino, evaluate, predict, control, best, estimate, figures, verify],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(__version__, prog_name="fastmc")
def main() -> None:
    """Monte Carlo methods for tabular reinforcement learning, with exact solutions."""


def run() -> None:
    """Run `main` as the entry point of a process, and tune the garbage collector for that."""
    # Numba's import makes so many objects that collecting them, then and at exit, would take
    # longer than 100 million episodes.
    gc.set_threshold(1_000_000)
    warnings.formatwarning = lambda message, *_, **__: (
        f"Warning: {translate_keywords(str(message))}\n"
    )
    try:
        main(prog_name="fastmc")
    finally:
        gc.freeze()
