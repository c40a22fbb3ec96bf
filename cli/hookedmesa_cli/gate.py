"""`hookedmesa gate`."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import hookedmesa
from hookedmesa.errors import InputError
from hookedmesa_cli.failure_options import Failing
from hookedmesa_cli.next_commands import Typed
from hookedmesa_cli.output import Output
from hookedmesa_cli.pair_options import TwoPolicies
from hookedmesa_cli.policy_options import FileOptions
from hookedmesa_cli.trial_options import JudgedOptions
from hookedmesa_cli.watch_options import Watching

if TYPE_CHECKING:
    from hookedmesa.analyses.gate.result import GateResult
    from hookedmesa.reports.result import Result

CRASHED, PIPE_CLOSED = 70, 141
_TOLERANCE = "The loss that is allowed, as a share of the size of OLD's mean."
_MARGIN = "A loss that is allowed in any case, in the readout's units, for a mean near 0."
_ERROR_RATE = "The chance of a wrong pass, and that of a wrong fail."
_WORST = "The worst that an episode can score. By default, the worst of random actions."
_BUDGET = "The most episodes to run for the call, two for each seed. By default 4,000."


@contextmanager
def _never_exiting_1() -> Iterator[None]:
    """Python exits 1 after any exception, and rich and typer do when a pipe is closed."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if any(isinstance(each, BrokenPipeError) for each in (error, error.__context__)):
            raise Exit(PIPE_CLOSED) from None
        if isinstance(error, InputError | OSError | SystemExit):
            raise
        traceback.print_exc()
        raise Exit(CRASHED) from None


def gate(
    new: Annotated[str, Argument(help="The policy to judge: whatever eval takes.")],
    old: Annotated[str, Argument(help="The one that it would replace.")],
    tolerance: Annotated[float, Option(metavar="SHARE", help=_TOLERANCE)] = 0.05,
    margin: Annotated[float, Option(metavar="X", help=_MARGIN)] = 0.0,
    error_rate: Annotated[float, Option(metavar="SHARE", help=_ERROR_RATE)] = 0.05,
    worst: Annotated[float | None, Option(metavar="SCORE", help=_WORST)] = None,
    budget: Annotated[int | None, Option(metavar="N", help=_BUDGET)] = None,
    explain: Annotated[bool, Option(help="Whether a fail is followed by a diff.")] = True,
    names: Annotated[str | None, Option(metavar="NEW,OLD", help="What to call the two.")] = None,
    *,
    failing: Failing,
    trial: JudgedOptions,
    files: FileOptions,
    watching: Watching,
    output: Output,
) -> None:
    """Decide whether NEW is worse than OLD by more than a tolerance, for CI.

    It exits 0 if not, 1 if so, and 3 if the budget ends first. Bad input exits 2, and a crash 70.

    Example: hookedmesa gate new.onnx old.onnx --env Hopper-v5 --tolerance 0.05
    """
    found: list[GateResult] = []

    def compute() -> "Result":
        labels, agents = TwoPolicies(files, names=names).labels(), files.load([new, old])
        watched = watching.checked(agents)
        result = hookedmesa.gate(
            *agents,
            tolerance=tolerance,
            margin=margin,
            error_rate=error_rate,
            worst=worst,
            budget=budget,
            explain=explain,
            failure=failing.failure,
            names=labels,
            **trial.keywords(),
        )
        found.append(result)
        return watched(result)

    with _never_exiting_1():
        output.present(compute, "gate", Typed([trial], [new, old], files, failing))
    raise Exit(found[0].exit_code)
