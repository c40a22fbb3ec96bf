"""`hookedmesa eval`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli.output import Output
from hookedmesa_cli.policy_options import FileOptions, Policy
from hookedmesa_cli.trial_options import EpisodeOptions

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def evaluate(
    policy: Policy,
    sensor: Annotated[
        str | None, Option(metavar="NAME", help="One of the shadow field's five sensors.")
    ] = None,
    change: Annotated[
        str | None, Option(metavar="NAME", help="One of the shadow field's five changes.")
    ] = None,
    *,
    episodes: EpisodeOptions,
    files: FileOptions,
    output: Output,
) -> None:
    """Run a policy, or the oracle or hand-coded controller.

    Example: hookedmesa eval ppo.zip --env CartPole-v1 --seeds 8
    """

    def compute() -> "Result":
        import hookedmesa

        agent, options = files.load_one(policy), episodes.keywords()
        if sensor or change:
            if options["env"]:
                raise hookedmesa.InputError(
                    "--sensor and --change go with the shadow field, not --env."
                )
            options["env"] = hookedmesa.ShadowField(sensor or "local-probe-field", change)
        return hookedmesa.evaluate(agent, **options)

    output.present(compute, None)
