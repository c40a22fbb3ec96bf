"""`hookedmesa steer`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli import options as o
from hookedmesa_cli import parsing
from hookedmesa_cli.output import Output
from hookedmesa_cli.policy_options import AgainstOptions, FileOptions, Policy
from hookedmesa_cli.trial_options import JudgedOptions
from hookedmesa_cli.watch_options import Watching

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def steer(
    policy: Policy,
    direction: Annotated[
        str,
        Option(
            metavar="NAME",
            help="probe:TARGET, such as probe:info:KEY; component:N, feature:N, mean-difference, "
            "or a file.",
        ),
    ],
    layer: o.Layer = None,
    strengths: Annotated[
        str, Option(metavar="LIST", help="In units of the layer's spread.")
    ] = "-1,-0.5,-0.25,0,0.25,0.5,1",
    *,
    against: AgainstOptions,
    trial: JudgedOptions,
    files: FileOptions,
    watching: Watching,
    output: Output,
) -> None:
    """Add a direction to a layer at a range of strengths.

    Example: hookedmesa steer medium-v1/protected --direction probe:vec_to_x_goal:1
    """

    def compute() -> "Result":
        import hookedmesa

        loaded = files.load_one(policy)
        watched = watching.checked([loaded])
        result = hookedmesa.steer(
            loaded,
            direction,
            layer=layer,
            strengths=parsing.floats(strengths, "--strengths"),
            against=against.load(),
            **trial.keywords(),
        )
        return watched(result)

    output.present(compute, "steer")
