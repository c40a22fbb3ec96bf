"""`hookedmesa trace`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli import parsing
from hookedmesa_cli.next_commands import Typed
from hookedmesa_cli.output import Output
from hookedmesa_cli.policy_options import FileOptions, Policy
from hookedmesa_cli.trial_options import JudgedOptions
from hookedmesa_cli.watch_options import Watching

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def trace(
    policy: Policy,
    corrupt: Annotated[
        str,
        Option(
            metavar="LIST",
            help="Channels such as 2,4-6 or their names, keys of a Dict, patch:ROWS:COLUMNS of "
            "an image, or a function as module:callable.",
        ),
    ],
    method: Annotated[
        str | None,
        Option("--with", metavar="NAME", help="mean (the default), zero or resample."),
    ] = None,
    layer: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A site to search. It can repeat. By default, the hidden layers and the memory.",
        ),
    ] = None,
    direction: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A direction to restore, as for steer, such as feature:3. It can repeat.",
        ),
    ] = None,
    window: Annotated[
        int | None, Option(metavar="N", help="How many steps a window of the map holds.")
    ] = None,
    *,
    trial: JudgedOptions,
    files: FileOptions,
    watching: Watching,
    output: Output,
) -> None:
    """Corrupt some inputs, and find the units and steps that carry them.

    Example: hookedmesa trace medium-v1/protected --corrupt 2,3
    """

    def compute() -> "Result":
        from hookedmesa import user_code
        from hookedmesa.analyses.trace.run import trace

        named = parsing.names(corrupt) or []
        loaded = files.load_one(policy)
        watched = watching.checked([loaded])
        result = trace(
            loaded,
            user_code.resolve(corrupt) if user_code.is_reference(corrupt) else named,
            method=method,
            layer=layer,
            directions=direction or (),
            window=window,
            **trial.keywords(),
        )
        return watched(result)

    output.present(compute, "trace", Typed([trial], [policy], files))
