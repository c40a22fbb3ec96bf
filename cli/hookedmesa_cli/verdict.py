"""`hookedmesa verdict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from hookedmesa_cli.output import Printing

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def verdict(
    path: Annotated[Path, Argument(help="A run's folder, or an aggregate CSV.")],
    readout: Annotated[str | None, Option(metavar="NAME", help="The readout to judge on.")] = None,
    *,
    printing: Printing,
) -> None:
    """Make the calls again from saved results.

    Example: hookedmesa verdict results
    """

    def compute() -> "Result":
        import hookedmesa

        return hookedmesa.verdict(path, readout=readout)

    printing.present(compute, run=path if (path / "manifest.json").is_file() else None)
