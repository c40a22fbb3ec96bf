"""`hookedmesa features`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli import options as o
from hookedmesa_cli.next_commands import Typed
from hookedmesa_cli.output import Output
from hookedmesa_cli.policy_options import FileOptions, Policy
from hookedmesa_cli.trial_options import JudgedOptions

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def features(
    policy: Policy,
    layer: o.Layer = None,
    size: Annotated[
        int | None, Option(metavar="N", help="Features. By default 4 a unit, and at most 512.")
    ] = None,
    active: Annotated[
        int | None, Option(metavar="N", help="How many are active at once. By default up to 8.")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Of the fit. By default 1500.")] = None,
    *,
    trial: JudgedOptions,
    files: FileOptions,
    output: Output,
) -> None:
    """Split a layer into sparse features, and run the policy on them.

    Example: hookedmesa features medium-v1/protected --layer net.7
    """

    def compute() -> "Result":
        from hookedmesa.analyses.features.run import features

        return features(
            files.load_one(policy),
            layer=layer,
            size=size,
            active=active,
            steps=steps,
            **trial.keywords(),
        )

    output.present(compute, "features", Typed([trial], [policy], files))
