"""`hookedmesa export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from hookedmesa_cli import options as o
from hookedmesa_cli import parsing
from hookedmesa_cli.next_commands import Typed
from hookedmesa_cli.output import Output, Printing
from hookedmesa_cli.policy_options import AgainstOptions, FileOptions, Policy
from hookedmesa_cli.trial_options import JudgedOptions

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def export(
    policy: Policy,
    file: Annotated[Path, Argument(help="NAME.onnx or NAME.safetensors.", show_default=False)],
    layer: o.Layer = None,
    units: Annotated[
        str | None, Option(metavar="LIST", help="To ablate, all together: 3+9, or 3,10-12.")
    ] = None,
    channels: Annotated[
        bool, Option("--channels", help="--units are the observation's channels.")
    ] = False,
    method: Annotated[
        str | None, Option(metavar="NAME", help="Ablate with the mean, or with zero.")
    ] = None,
    direction: Annotated[
        str | None,
        Option(metavar="NAME", help="As for steer. Add it with --strength, or ablate by --method."),
    ] = None,
    strength: Annotated[
        float | None, Option(metavar="S", help="In units of the layer's spread, as for steer.")
    ] = None,
    monitor: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="A monitor, or the run of failures. ONNX then also gives risk."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Keep a record of the export here.", rich_help_panel="Output"),
    ] = None,
    overwrite: Annotated[
        bool,
        Option("--overwrite", help="Replace FILE, and a run in --out.", rich_help_panel="Output"),
    ] = False,
    *,
    against: AgainstOptions,
    trial: JudgedOptions,
    files: FileOptions,
    printing: Printing,
) -> None:
    """Write a policy as ONNX or safetensors, with any ablation or steering built in.

    Example: hookedmesa export ppo.zip ppo.onnx --env CartPole-v1

    Example: hookedmesa export small-reward steered.onnx --direction component:1 --strength 0.5
    """

    def compute() -> "Result":
        from hookedmesa.analyses.export.run import export

        return export(
            files.load_one(policy),
            file,
            layer=layer,
            units=parsing.integers(units and units.replace("+", ","), "--units"),
            channels=channels,
            method=method,
            direction=direction,
            strength=strength,
            against=against.load(),
            monitor=monitor,
            overwrite=overwrite,
            **trial.keywords(),
        )

    Output(printing, out, overwrite).present(compute, None, Typed(), works_in=[file])
