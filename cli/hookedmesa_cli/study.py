"""The commands of the Mesa study, and those that read a saved run."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import hookedmesa
from hookedmesa_cli import options as o
from hookedmesa_cli.call import Call
from hookedmesa_cli.flags import REQUIRED, Flag, Repeated, switch
from hookedmesa_cli.messages import note
from hookedmesa_cli.output import command

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result

_TIER = Flag("--tier NAME", "Only this tier of the zoo: small or medium.")
_CHECKPOINTS = Flag(
    "--checkpoints DIR", "Where training keeps its checkpoints.", Path, Path("runs/training")
)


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
    note(f"Wrote {hookedmesa.report(folder, out, overwrite)}")


@command(
    Flag("path", "A run's folder, or an aggregate CSV.", Path, REQUIRED), o.READOUT, *o.PRINTING
)
def verdict(call: Call, path: Path, **keywords: Any) -> "Result":
    """Make the calls again from saved results.

    Example: hookedmesa verdict results
    """
    from hookedmesa.files import MANIFEST

    call.carried = None
    # The run's page shows only its own readout.
    call.saved_run = path if (path / MANIFEST).is_file() and "readout" not in keywords else None
    return hookedmesa.verdict(path, **keywords)


@command(
    Flag("--tier NAME", "small, medium or large.", default="small"),
    Flag(
        "--objective NAME",
        "signature-integrated, signature-terminal, signature-threshold, reward, mixed or dense.",
        default="signature-terminal",
    ),
    Flag("--lambda X", "The basin reward's share in the mixed objective.", float, keyword="mix"),
    Flag("--then NAME", "A second objective, from halfway."),
    Flag("--seed N", "The training seed.", int, 0),
    Flag("--updates N", "By default, the tier's full budget.", int),
    _CHECKPOINTS,
    o.DEVICE,
    *o.OUTPUT,
)
def train(call: Call, **keywords: Any) -> "Result":
    """Train a policy on the shadow field with PPO.

    The same command carries on an interrupted run.

    Example: hookedmesa train --tier small --objective mixed --lambda 0.5 --out mine
    """
    call.uses(keywords["checkpoints"])
    return hookedmesa.train(**keywords)


@command(
    o.ROOT,
    _TIER,
    Flag("--pair NAME", "Patch only this pair. By default, both.", Repeated, keyword="pairs"),
    Flag("--seeds N", "How many episodes.", int, 64),
    switch("--replicate", "Also train and audit more seeds. This takes hours."),
    Flag("--replicate-tier NAME", "Replicate only small, or only medium."),
    _CHECKPOINTS,
    *o.WORKERS,
    *o.OUTPUT,
)
def study(call: Call, **keywords: Any) -> "Result":
    """Run the whole Mesa study on the zoo.

    The same command carries on an interrupted study.

    Example: hookedmesa study --out my-results
    """
    from hookedmesa.workers import default_jobs

    call.uses(keywords["checkpoints"])
    call.uses(Path("runs/unfinished-study"))
    keywords.setdefault("jobs", default_jobs())
    return hookedmesa.run_study(**keywords)


@command(o.ROOT, *o.PRINTING)
def list_zoo(call: Call, **keywords: Any) -> "Result":
    """Show each policy's behaviour beside the published figures.

    Example: hookedmesa zoo list --json
    """
    return hookedmesa.list_zoo(**keywords)


@command(
    _TIER,
    Flag("--folder DIR", "Build a zoo here, instead of completing the bundled one.", Path),
    _CHECKPOINTS,
    *o.WORKERS,
    o.DEVICE,
    *o.PRINTING,
)
def train_zoo(call: Call, **keywords: Any) -> "Result":
    """Train whichever policies are missing.

    Example: hookedmesa zoo train --jobs 2
    """
    from hookedmesa.workers import default_jobs

    keywords.setdefault("jobs", default_jobs())
    return hookedmesa.train_zoo(**keywords)
