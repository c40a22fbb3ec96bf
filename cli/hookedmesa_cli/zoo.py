"""`hookedmesa zoo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer

from hookedmesa_cli import options as o
from hookedmesa_cli.output import present, reporting_errors

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result

app = Typer(no_args_is_help=True, help="The bundled policies.\n\nExample: hookedmesa zoo list")


@app.command("list")
@reporting_errors
def list_zoo(root: o.Root = None, json: o.Json = False) -> None:
    """Show each policy's behaviour beside the published figures.

    Example: hookedmesa zoo list --json
    """
    import hookedmesa

    present(lambda: hookedmesa.list_zoo(root=root), json)


@app.command("train")
@reporting_errors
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
    json: o.Json = False,
) -> None:
    """Train whichever policies are missing.

    Example: hookedmesa zoo train --jobs 2
    """

    def compute() -> "Result":
        import hookedmesa
        from hookedmesa_cli import parsing

        return hookedmesa.train_zoo(
            tier=tier,
            folder=folder,
            checkpoints=checkpoints,
            jobs=parsing.job_count(jobs),
            dask=dask,
            device=device,
        )

    present(compute, json)
