"""`hookedmesa timeline`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from hookedmesa_cli.output import Output
from hookedmesa_cli.pair_options import Explaining
from hookedmesa_cli.policy_options import FileOptions
from hookedmesa_cli.trial_options import JudgedOptions
from hookedmesa_cli.watch_options import Watching

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def timeline(
    checkpoints: Annotated[
        list[str],
        Argument(help="One run's checkpoints in any order, or its folder.", show_default=False),
    ],
    at: Annotated[
        int | None,
        Option(metavar="STEP", help="Explain the change up to this step, not the largest drop."),
    ] = None,
    *,
    explaining: Explaining,
    files: FileOptions,
    trial: JudgedOptions,
    watching: Watching,
    output: Output,
) -> None:
    """Find when a training run got worse, and explain the drop.

    Example: hookedmesa timeline logs/rl_model_*_steps.zip --env CartPole-v1
    """

    def compute() -> "Result":
        import hookedmesa
        from hookedmesa.analyses.timeline.order import unfolded

        policies = files.load(list(map(str, unfolded(checkpoints))))
        watched = watching.checked(policies)
        result = hookedmesa.timeline(
            policies,
            at=at,
            budget=explaining.budget,
            signals=explaining.signals(),
            **trial.keywords(),
        )
        return watched(result)

    output.present(compute, "timeline")
