"""`hookedmesa study`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli import options as o
from hookedmesa_cli import parsing
from hookedmesa_cli.output import Output

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def study(
    root: o.Root = None,
    tier: o.Tier = None,
    pair: Annotated[
        list[str] | None, Option(metavar="NAME", help="Patch only this pair. By default, both.")
    ] = None,
    seeds: Annotated[int, Option(metavar="N", help="How many episodes.")] = 64,
    replicate: Annotated[
        bool, Option("--replicate", help="Also train and audit more seeds. This takes hours.")
    ] = False,
    replicate_tier: Annotated[
        str | None, Option(metavar="NAME", help="Replicate only small, or only medium.")
    ] = None,
    checkpoints: o.Checkpoints = Path("runs/training"),
    jobs: o.Jobs = None,
    dask: o.Dask = None,
    *,
    output: Output,
) -> None:
    """Run the whole Mesa study on the zoo.

    The same command carries on an interrupted study.

    Example: hookedmesa study --out my-results
    """

    def compute() -> "Result":
        import hookedmesa

        return hookedmesa.run_study(
            root=root,
            tier=tier,
            pairs=pair,
            seeds=seeds,
            replicate=replicate,
            replicate_tier=replicate_tier,
            checkpoints=checkpoints,
            jobs=parsing.job_count(jobs),
            dask=dask,
        )

    output.present(compute, "study", works_in=[checkpoints, Path("runs/unfinished-study")])
