"""The `hookedmesa` command."""

import atexit
import gc
import io
import sys
from importlib import import_module
from typing import Annotated

import typer

from hookedmesa_cli import zoo
from hookedmesa_cli.groups import Command, Commands, with_groups
from hookedmesa_cli.messages import reporting_errors, stop_on_sigterm

app = typer.Typer(
    cls=Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
# In the order of the help. Each is a function in the module of its name, unless it names one.
_COMMANDS = (
    *("failures", "repair", "stress"),
    *("patch", "diff", "timeline", "verdict", "inside.trace", "inside.probe", "inside.features"),
    *("subspace", "inside.ablate", "inside.steer", "export", "evaluate", "inside.inspect"),
    *("train", "study", "report"),
)
for path in _COMMANDS:
    module, name = path.partition(".")[0], path.rpartition(".")[2]
    function = getattr(import_module(f"hookedmesa_cli.{module}"), name)
    command = reporting_errors(with_groups(function))
    app.command("eval" if name == "evaluate" else name, cls=Command)(command)
app.add_typer(zoo.app, name="zoo")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"hookedmesa {version('hookedmesa')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Find how a reinforcement-learning policy works, and why one is worse than another.

    Example: hookedmesa patch --pair large-v3
    """


def main() -> None:
    # A name that the terminal's code page lacks is escaped, rather than ending the run.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Importing torch makes a million long-lived objects. Scanning them again and again, and once
    # more on the way out, takes about two seconds.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    stop_on_sigterm()
    app(prog_name="hookedmesa")
