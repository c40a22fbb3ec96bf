"""`hookedmesa verdict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from hookedmesa_cli import options as o
from hookedmesa_cli.output import present

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def verdict(
    path: Annotated[Path, Argument(help="A run's folder, or an aggregate CSV.")],
    readout: o.Readout = None,
    json: o.Json = False,
) -> None:
    """Make the calls again from saved results.

    Example: hookedmesa verdict results
    """

    def compute() -> "Result":
        import hookedmesa

        return hookedmesa.verdict(path, readout=readout)

    present(compute, json)
