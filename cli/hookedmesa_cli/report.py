"""`hookedmesa report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hookedmesa_cli.messages import note


def report(
    folder: Annotated[Path, Argument(help="A run's folder.")],
    out: Annotated[
        Path | None, Option(metavar="FILE", help="By default, report.html in the folder.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing page.")] = False,
) -> None:
    """Write one self-contained HTML page for a run.

    Example: hookedmesa report results
    """
    import hookedmesa

    note(f"Wrote {hookedmesa.report(folder, out, overwrite)}")
