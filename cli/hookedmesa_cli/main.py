"""The `hookedmesa` command."""

import atexit
import gc
import io
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from hookedmesa_cli import behaviour, inside, study
from hookedmesa_cli.messages import note, reporting_errors, stop_on_sigterm

# In the order of the help.
_COMMANDS: dict[str, list[Callable[..., Any]]] = {
    "Why does it fail?": [behaviour.failures],
    "Can I fix it?": [behaviour.repair, behaviour.export],
    "Will it survive elsewhere?": [behaviour.stress],
    "Is the new one worse?": [behaviour.gate, behaviour.evaluate],
    "Why is this policy worse?": [behaviour.diff, inside.patch, inside.subspace],
    "What broke in my run?": [behaviour.timeline],
    "How does it use this input?": [
        inside.trace,
        inside.probe,
        inside.ablate,
        inside.steer,
        inside.features,
    ],
    "What is in this file, or this saved run?": [inside.inspect, study.report, study.verdict],
    "Does the Mesa study replicate?": [study.train, study.study],
}


class _Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        """In help, typer would show Python's types beside flags and arguments."""
        parameters: list[Any] = super().get_params(ctx)
        for each in parameters:
            if each.param_type_name == "argument" or each.is_flag:
                each.display_type_rich = lambda ctx: None
        return parameters

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Many options can repeat. Of the others, typer would silently keep the last value."""
        typed: list[Any] = self.make_parser(ctx).parse_args([*args])[2]
        for each in typed:
            if typed.count(each) > 1 and not (each.multiple or each.is_flag):
                note(f"Error: {each.opts[0]} is given twice, and takes one {each.metavar}.")
                raise typer.Exit(2)
        return super().parse_args(ctx, args)


class _Commands(TyperGroup, _Command):
    pass


app = typer.Typer(
    cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
for question, commands in _COMMANDS.items():
    for command in commands:
        name = command.__name__.replace("evaluate", "eval")
        app.command(name, cls=_Command, rich_help_panel=question)(reporting_errors(command))
zoo = typer.Typer(
    cls=_Commands,
    no_args_is_help=True,
    help="The bundled policies.\n\nExample: hookedmesa zoo list",
)
zoo.command("list", cls=_Command)(reporting_errors(study.list_zoo))
zoo.command("train", cls=_Command)(reporting_errors(study.train_zoo))
app.add_typer(zoo, name="zoo", rich_help_panel=[*_COMMANDS][-1])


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
