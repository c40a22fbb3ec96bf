"""`hookedmesa patch`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli import options as o
from hookedmesa_cli import parsing
from hookedmesa_cli.next_commands import Typed
from hookedmesa_cli.output import Output
from hookedmesa_cli.pair_options import Explaining, PairOptions
from hookedmesa_cli.trial_options import JudgedOptions
from hookedmesa_cli.watch_options import Watching

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def patch(
    protocol: o.Protocol = "both",
    layers: Annotated[
        str | None, Option(metavar="A,B", help="Layers for the registered sweep. By default, all.")
    ] = None,
    conditions: Annotated[
        str | None, Option(metavar="A,B", help="clean, intervened or, by default, both.")
    ] = None,
    controls: Annotated[
        bool,
        Option("--controls", help="Also run self-patch, untrained, stitch and weight controls."),
    ] = False,
    explain: Annotated[
        bool, Option(help="Run diff if no layer can be named; swap weights within one run.")
    ] = True,
    *,
    pairs: PairOptions,
    explaining: Explaining,
    trial: JudgedOptions,
    watching: Watching,
    output: Output,
) -> None:
    """Find the layer in which two policies differ, or else where one loses to the other.

    Repeat --pair, or --protected with --collapsed, to pool several pairs.

    Example: hookedmesa patch --pair medium-v1

    Example: hookedmesa patch a.zip b.zip --env Pendulum-v1
    """

    def compute() -> "Result":
        import hookedmesa

        loaded = pairs.load()
        watched = watching.checked(side for pair in loaded for side in pair.sides)
        result = hookedmesa.patch(
            loaded,
            protocol=protocol,
            layers=parsing.names(layers),
            conditions=parsing.names(conditions),
            controls=controls,
            explain=explain,
            every_cell=output.printing.details,
            budget=explaining.budget,
            signals=explaining.signals(),
            **trial.keywords(),
        )
        return watched(result)

    output.present(compute, "patch", Typed([pairs, trial]), streams=True)
