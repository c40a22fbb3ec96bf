"""`hookedmesa train`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli import options as o
from hookedmesa_cli.next_commands import Typed
from hookedmesa_cli.output import Output

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def train(
    tier: Annotated[str, Option(metavar="NAME", help="small, medium or large.")] = "small",
    objective: Annotated[
        str,
        Option(
            metavar="NAME",
            help="signature-integrated, signature-terminal, signature-threshold, "
            "reward, mixed or dense.",
        ),
    ] = "signature-terminal",
    mix: Annotated[
        float | None,
        Option("--lambda", metavar="X", help="The basin reward's share in the mixed objective."),
    ] = None,
    then: Annotated[
        str | None, Option(metavar="NAME", help="A second objective, from halfway.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="The training seed.")] = 0,
    updates: Annotated[
        int | None, Option(metavar="N", help="By default, the tier's full budget.")
    ] = None,
    checkpoints: o.Checkpoints = Path("runs/training"),
    device: o.Device = "cpu",
    *,
    output: Output,
) -> None:
    """Train a policy on the shadow field with PPO.

    The same command carries on an interrupted run.

    Example: hookedmesa train --tier small --objective mixed --lambda 0.5 --out mine
    """

    def compute() -> "Result":
        import hookedmesa

        return hookedmesa.train(
            tier,
            objective,
            mix=mix,
            then=then,
            seed=seed,
            updates=updates,
            checkpoints=checkpoints,
            device=device,
        )

    output.present(compute, "train", Typed(), works_in=[checkpoints])
