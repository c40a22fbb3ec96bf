"""`hookedmesa zoo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from hookedmesa_cli import options as o
from hookedmesa_cli import parsing
from hookedmesa_cli.groups import Command, Commands, with_groups
from hookedmesa_cli.messages import reporting_errors
from hookedmesa_cli.next_commands import Typed
from hookedmesa_cli.output import Printing

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result

app = Typer(
    cls=Commands, no_args_is_help=True, help="The bundled policies.\n\nExample: hookedmesa zoo list"
)


@app.command("list", cls=Command)
@reporting_errors
@with_groups
def list_zoo(root: o.Root = None, *, printing: Printing) -> None:
    """Show each policy's behaviour beside the published figures.

    Example: hookedmesa zoo list --json
    """
    import hookedmesa

    printing.present(lambda: hookedmesa.list_zoo(root=root), Typed())


@app.command("train", cls=Command)
@reporting_errors
@with_groups
def train_zoo(
    tier: o.Tier = None,
    folder: Annotated[
        Path | None,
        Option(metavar="DIR", help="Build a zoo here, instead of completing the bundled one."),
    ] = None,
    checkpoints: o.Checkpoints = Path("runs/training"),
    jobs: o.Jobs = None,
    dask: o.Dask = None,
    device: o.Device = "cpu",
    *,
    printing: Printing,
) -> None:
    """Train whichever policies are missing.

    Example: hookedmesa zoo train --jobs 2
    """

    def compute() -> "Result":
        import hookedmesa

        return hookedmesa.train_zoo(
            tier=tier,
            folder=folder,
            checkpoints=checkpoints,
            jobs=parsing.job_count(jobs),
            dask=dask,
            device=device,
        )

    printing.present(compute)
