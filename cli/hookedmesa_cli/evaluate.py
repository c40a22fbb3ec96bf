"""`hookedmesa eval`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

import hookedmesa
from hookedmesa.errors import InputError
from hookedmesa_cli.failure_options import Failing
from hookedmesa_cli.next_commands import Typed
from hookedmesa_cli.output import Output
from hookedmesa_cli.policy_options import FileOptions, Policies
from hookedmesa_cli.trial_options import JudgedOptions
from hookedmesa_cli.watch_options import Watching

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def evaluate(
    policies: Policies,
    sensor: Annotated[
        str | None, Option(metavar="NAME", help="One of the shadow field's five sensors.")
    ] = None,
    change: Annotated[
        str | None, Option(metavar="NAME", help="One of the shadow field's five changes.")
    ] = None,
    *,
    failing: Failing,
    trial: JudgedOptions,
    files: FileOptions,
    watching: Watching,
    output: Output,
) -> None:
    """Run policies, or the oracle or hand-coded controller. Several are compared seed by seed.

    Example: hookedmesa eval ppo.zip --env CartPole-v1 --seeds 8
    """

    def compute() -> "Result":
        agents, options = files.load(policies), trial.keywords()
        if sensor or change:
            if options["env"]:
                raise InputError("--sensor and --change go with the shadow field, not --env.")
            options["env"] = hookedmesa.ShadowField(sensor or "local-probe-field", change)
        watched = watching.checked(agents)
        return watched(hookedmesa.evaluate(agents, failure=failing.failure, **options))

    # No other command takes a sensor or a change.
    typed = None if sensor or change else Typed([trial], policies, files, failing)
    output.present(compute, None, typed)
