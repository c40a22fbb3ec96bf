"""`hookedmesa stress`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

import hookedmesa
from hookedmesa_cli.failure_options import Failing
from hookedmesa_cli.next_commands import Typed
from hookedmesa_cli.output import Output
from hookedmesa_cli.policy_options import FileOptions, Policies
from hookedmesa_cli.trial_options import JudgedOptions

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result

_CHANGES = (
    "action-delay, observation-delay, action-noise, observation-noise, observation-bias, "
    "action-gain, mass, friction, damping, motor, push; with a part or a range, as mass.torso=1:2; "
    "or an argument of the environment, as wind_power=0:20. By default, all that apply."
)
_TOLERANCE = "It breaks when the readout loses more than this share of its unchanged size."
_CROSS = "Two changes to vary together, as a map: mass,friction."


def stress(
    policies: Policies,
    changes: Annotated[list[str] | None, Option(metavar="LIST", help=_CHANGES)] = None,
    tolerance: Annotated[float, Option(metavar="SHARE", help=_TOLERANCE)] = 0.2,
    cross: Annotated[str | None, Option(metavar="A,B", help=_CROSS)] = None,
    *,
    failing: Failing,
    trial: JudgedOptions,
    files: FileOptions,
    output: Output,
) -> None:
    """Find how much delay, noise, mass or friction a policy survives.

    Example: hookedmesa stress hopper.zip --env Hopper-v5

    Example: hookedmesa stress sac.zip ppo.zip --env Pendulum-v1 --changes action-delay,g=10:30
    """

    def compute() -> "Result":
        return hookedmesa.stress(
            files.load(policies),
            changes=changes,
            tolerance=tolerance,
            failure=failing.failure,
            cross=cross,
            **trial.keywords(),
        )

    output.present(compute, "stress", Typed([trial], policies, files, failing))
