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
_COMMANDS = {
    "Why does it fail?": ("failures",),
    "Can I fix it?": ("repair", "export"),
    "Will it survive elsewhere?": ("stress",),
    "Is the new one worse?": ("gate", "evaluate"),
    "Why is this policy worse?": ("diff", "patch", "subspace"),
    "What broke in my run?": ("timeline",),
    "How does it use this input?": tuple(
        f"inside.{name}" for name in ("trace", "probe", "ablate", "steer", "features")
    ),
    "What is in this file, or this saved run?": ("inside.inspect", "report", "verdict"),
    "Does the Mesa study replicate?": ("train", "study"),
}
for question, paths in _COMMANDS.items():
    for path in paths:
        module, name = path.partition(".")[0], path.rpartition(".")[2]
        function = getattr(import_module(f"hookedmesa_cli.{module}"), name)
        command, name = reporting_errors(with_groups(function)), name.replace("evaluate", "eval")
        app.command(name, cls=Command, rich_help_panel=question)(command)
app.add_typer(zoo.app, name="zoo", rich_help_panel=[*_COMMANDS][-1])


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
