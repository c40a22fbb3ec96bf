"""`hookedmesa ablate`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli import options as o
from hookedmesa_cli import parsing
from hookedmesa_cli.next_commands import Typed
from hookedmesa_cli.output import Output
from hookedmesa_cli.policy_options import AgainstOptions, FileOptions, Policies
from hookedmesa_cli.trial_options import JudgedOptions
from hookedmesa_cli.watch_options import Watching

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def ablate(
    policies: Policies,
    layer: o.Layer = None,
    units: Annotated[
        str | None,
        Option(
            metavar="LIST", help="Such as 3,10-12,7+9, where + joins a set. By default, each unit."
        ),
    ] = None,
    direction: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A direction, named as for steer. It can repeat."),
    ] = None,
    channels: Annotated[
        bool, Option("--channels", help="Ablate observation channels instead of units.")
    ] = False,
    method: Annotated[str, Option(metavar="NAME", help="zero, mean or resample.")] = "mean",
    top: Annotated[
        int | None, Option(metavar="N", help="Run only the N that move the action most.")
    ] = None,
    controls: Annotated[
        int,
        Option(
            metavar="N", help="Random ones of the same size for each of --units and --direction."
        ),
    ] = 19,
    changes: Annotated[
        bool, Option("--changes", help="Run the five changes to the world, on policies or a pair.")
    ] = False,
    *,
    against: AgainstOptions,
    trial: JudgedOptions,
    files: FileOptions,
    watching: Watching,
    output: Output,
) -> None:
    """Rank units, directions or observation channels by what removing them does.

    Example: hookedmesa ablate medium-v1/protected --layer net.5 --top 20

    Example: hookedmesa ablate small-reward small-signature-terminal --units 3+9+12

    Example: hookedmesa ablate medium-v1 --changes
    """

    def compute() -> "Result":
        import hookedmesa
        from hookedmesa.analyses.pairs import with_pairs_as_sides

        loaded = files.load(with_pairs_as_sides(policies) if changes else policies)
        watched = watching.checked(loaded)
        if changes:
            if any((layer, units, direction, channels, trial.readout, against.against)):
                raise hookedmesa.InputError(
                    "--changes acts on the world, and takes no options for ablation."
                )
            return watched(hookedmesa.world_changes(loaded, **trial.keywords()))
        result = hookedmesa.ablate(
            loaded,
            layer=layer,
            units=parsing.unit_sets(units),
            directions=direction or (),
            channels=channels,
            method=method,
            top=top,
            controls=controls,
            against=against.load(),
            **trial.keywords(),
        )
        return watched(result)

    output.present(compute, "ablate", Typed([trial], policies, files))
