"""`hookedmesa failures`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

import hookedmesa
from hookedmesa_cli.failure_options import Failing
from hookedmesa_cli.next_commands import Typed
from hookedmesa_cli.output import Output
from hookedmesa_cli.policy_options import FileOptions, Policy
from hookedmesa_cli.trial_options import JudgedOptions
from hookedmesa_cli.watch_options import Watching

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def failures(
    policy: Policy,
    false_alarms: Annotated[
        float,
        Option(metavar="SHARE", help="The most of the sound episodes that may raise the alarm."),
    ] = 0.05,
    budget: Annotated[
        int | None,
        Option(metavar="STEPS", help="About the most steps to run. By default up to 400,000."),
    ] = None,
    *,
    failing: Failing,
    trial: JudgedOptions,
    files: FileOptions,
    watching: Watching,
    output: Output,
) -> None:
    """Find how a policy fails and what foretells it, and fit a monitor that warns ahead.

    Example: hookedmesa failures sac.zip --env Hopper-v5

    Example: hookedmesa failures ppo.zip --env my_robots:make --failure collided
    """

    def compute() -> "Result":
        [agent] = files.load([policy])
        watched = watching.checked([agent])
        return watched(
            hookedmesa.failures(
                agent,
                failure=failing.failure,
                false_alarms=false_alarms,
                budget=budget,
                **trial.keywords(),
            )
        )

    output.present(compute, "failures", Typed([trial], [policy], files, failing))
