"""Single options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

Root = Annotated[
    Path | None,
    Option(metavar="DIR", help="The Mesa study's folder, to use its original checkpoints."),
]
Protocol = Annotated[str, Option(metavar="NAME", help="registered, audited or both.")]
Layer = Annotated[
    str | None,
    Option(metavar="NAME", help="A site of the actor. By default, the last hidden layer."),
]
Device = Annotated[str, Option(metavar="NAME", help="cpu or cuda.")]
Checkpoints = Annotated[Path, Option(metavar="DIR", help="Where training keeps its checkpoints.")]
Jobs = Annotated[
    int | None, Option(metavar="N", help="Local processes. By default, one for each core.")
]
Dask = Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler to run on instead.")]
Tier = Annotated[
    str | None, Option(metavar="NAME", help="Only this tier of the zoo: small or medium.")
]


def in_panel(panel: str, shown: str, text: str) -> Any:
    """`shown` stands for the option's value in help. For a switch, it is the flag itself."""
    if shown.startswith("--"):
        return Option(shown, help=text, rich_help_panel=panel)
    return Option(metavar=shown, help=text, rich_help_panel=panel)
