"""`hookedmesa verdict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hookedmesa_cli.output import Printing


def verdict(
    path: Annotated[Path, Argument(help="A run's folder, or an aggregate CSV.")],
    readout: Annotated[str | None, Option(metavar="NAME", help="The readout to judge on.")] = None,
    *,
    printing: Printing,
) -> None:
    """Make the calls again from saved results.

    Example: hookedmesa verdict results
    """
    import hookedmesa

    run = path if (path / "manifest.json").is_file() else None
    printing.present(lambda: hookedmesa.verdict(path, readout=readout), run=run)
