"""`hookedmesa timeline`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from hookedmesa.errors import InputError, option
from hookedmesa_cli.failure_options import Failing
from hookedmesa_cli.next_commands import Typed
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
    order: Annotated[
        str,
        Option(metavar="numbers|given", help="Sort by the steps in the names, or keep your order."),
    ] = "numbers",
    *,
    explaining: Explaining,
    files: FileOptions,
    failing: Failing,
    trial: JudgedOptions,
    watching: Watching,
    output: Output,
) -> None:
    """Find when a training run got worse, and explain the drop.

    Example: hookedmesa timeline logs/rl_model_*_steps.zip --env CartPole-v1
    """
    # They are filled in training order, as the checkpoints are read.
    named: list[str] = []
    read_with: dict[str, list[str]] = {name: [] for name in vars(files)}

    def load(sources: Sequence[Any], place: int) -> Any:
        # Each by itself, since one that has diverged must not stop the rest.
        own = {}
        for name, values in vars(files).items():
            is_shared = name != "normalizer" or values == ["none"]
            if values and len(values) != len(sources) and not (len(values) == 1 and is_shared):
                raise InputError(f"Give {option(name)} once for each of the {len(sources)} files.")
            own[name] = values and [values[place % len(values)]]
            read_with[name] += own[name] or []
        named.append(str(sources[place]))
        return FileOptions(**own).load_one(str(sources[place]))

    def compute() -> "Result":
        from hookedmesa.analyses.timeline import timeline
        from hookedmesa.analyses.training_run import TrainingRun

        run = TrainingRun.of(checkpoints, order, load)
        watched = watching.checked([p for p in run.policies if not isinstance(p, Exception)])
        budget, signals = explaining.budget, explaining.signals()
        result = timeline(
            run, at=at, budget=budget, signals=signals, failure=failing.failure, **trial.keywords()
        )
        return watched(result)

    output.present(compute, "timeline", Typed([trial], named, FileOptions(**read_with), failing))
