"""The option that says what counts as a failure."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option


@dataclass(frozen=True)
class Failing:
    failure: Annotated[
        str | None,
        Option(
            metavar="TEST",
            help="What counts as a failure: a test such as 'cost>5', an entry of info, or "
            "module:callable. By default, what is known of the task, or the worst ending.",
        ),
    ] = None
