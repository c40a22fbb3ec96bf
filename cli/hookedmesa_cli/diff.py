"""`hookedmesa diff`."""

from typing import TYPE_CHECKING

from hookedmesa_cli.failure_options import Failing
from hookedmesa_cli.next_commands import Typed
from hookedmesa_cli.other_options import OtherPlace
from hookedmesa_cli.output import Output
from hookedmesa_cli.pair_options import Explaining, TwoPolicies
from hookedmesa_cli.trial_options import JudgedOptions
from hookedmesa_cli.watch_options import Watching

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def diff(
    *,
    two: TwoPolicies,
    explaining: Explaining,
    failing: Failing,
    trial: JudgedOptions,
    other: OtherPlace,
    watching: Watching,
    output: Output,
) -> None:
    """Find how and where one policy loses to another, whatever their architectures.

    With --other-env, find why one policy does worse in a second environment.

    Example: hookedmesa diff sac.zip ppo.zip --env Pendulum-v1

    Example: hookedmesa diff --pair large-v3

    Example: hookedmesa diff walker.zip --env Walker2d-v4 --other-env Walker2d-v5
    """

    def across() -> "Result":
        import hookedmesa

        if len(two.policies or []) != 1 or two.pair or two.names:
            raise hookedmesa.InputError("Two environments are compared with one policy.")
        if any(vars(watching).values()):
            raise hookedmesa.InputError("A diff of two environments has no episodes to watch.")
        [policy] = two.files.load(two.policies or [])
        return hookedmesa.diff(
            policy,
            budget=explaining.budget,
            signals=explaining.signals(),
            failure=failing.failure,
            **other.keywords(),
            **trial.keywords(),
        )

    if other.any_given:
        return output.present(across, "diff", Typed([trial, other], two.policies or [], two.files))

    def compute() -> "Result":
        import hookedmesa

        pairs = two.load()
        if len(pairs) != 1:
            raise hookedmesa.InputError("diff takes two policies, or one --pair NAME.")
        watched = watching.checked(pairs[0].sides)
        result = hookedmesa.diff(
            pairs[0],
            budget=explaining.budget,
            signals=explaining.signals(),
            failure=failing.failure,
            **trial.keywords(),
        )
        return watched(result)

    typed = Typed([trial], two.sources(), two.files, failing)
    return output.present(compute, "diff", typed, streams=True)
