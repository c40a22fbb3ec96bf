"""`hookedmesa repair`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

import hookedmesa
from hookedmesa_cli.failure_options import Failing
from hookedmesa_cli.next_commands import Typed
from hookedmesa_cli.other_options import OtherPlace
from hookedmesa_cli.output import Output
from hookedmesa_cli.policy_options import FileOptions, Policy
from hookedmesa_cli.trial_options import JudgedOptions
from hookedmesa_cli.watch_options import Watching

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result

_AIM = "failures, or a readout such as cost:lower. By default, the one that is judged on."
_HOLD = "Another that must not get worse, such as x_velocity_mean:higher. It can repeat."
_TEACHER = "A better policy, such as an earlier checkpoint, to learn from where it is better."
_CHANGES = "Mend it for a range of the changes of stress, such as mass=1:1.4. It can repeat."
_BUDGET = "The most simulator steps to run. By default up to 1,400,000."


def repair(
    policy: Policy,
    aim: Annotated[str | None, Option(metavar="NAME", help=_AIM)] = None,
    hold: Annotated[list[str] | None, Option(metavar="NAME", help=_HOLD)] = None,
    teacher: Annotated[str | None, Option(metavar="POLICY", help=_TEACHER)] = None,
    budget: Annotated[int | None, Option(metavar="STEPS", help=_BUDGET)] = None,
    changes: Annotated[list[str] | None, Option(metavar="NAME=LOW:HIGH", help=_CHANGES)] = None,
    *,
    failing: Failing,
    other: OtherPlace,
    trial: JudgedOptions,
    files: FileOptions,
    watching: Watching,
    output: Output,
) -> None:
    """Find the smallest edit that makes a policy better, and prove it on fresh seeds.

    If it is interrupted, the same command carries on.

    Example: hookedmesa repair sac.zip --env Hopper-v5

    Example: hookedmesa repair late.zip --teacher early.zip --env CartPole-v1
    """

    def compute() -> "Result":
        agent, *teachers = files.load([policy, teacher] if teacher else [policy])
        watched = watching.checked([agent])
        return watched(
            hookedmesa.repair(
                agent,
                aim=aim,
                hold=hold or (),
                teacher=teachers[0] if teachers else None,
                failure=failing.failure,
                budget=budget,
                changes=changes,
                **other.keywords(),
                **trial.keywords(),
            )
        )

    # The next commands would run in the first place.
    output.present(
        compute, "repair", None if other.any_given else Typed([trial], [policy], files, failing)
    )
