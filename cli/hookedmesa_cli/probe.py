"""`hookedmesa probe`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli import parsing
from hookedmesa_cli.output import Output
from hookedmesa_cli.policy_options import FileOptions, Policies
from hookedmesa_cli.trial_options import EpisodeOptions

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def probe(
    policies: Policies,
    layers: Annotated[
        str | None,
        Option(metavar="A,B", help="Any sites. By default the memory and the hidden layers."),
    ] = None,
    include_behavior_target: Annotated[
        bool,
        Option(
            "--include-behavior-target", help="Also decode the episode's final basin preference."
        ),
    ] = False,
    *,
    episodes: EpisodeOptions,
    files: FileOptions,
    output: Output,
) -> None:
    """Fit linear probes on each layer.

    Example: hookedmesa probe medium-v1/protected medium-v1/collapsed
    """

    def compute() -> "Result":
        import hookedmesa

        return hookedmesa.probe(
            files.load(policies),
            layers=parsing.names(layers),
            include_behavior_target=include_behavior_target,
            **episodes.keywords(),
        )

    output.present(compute, "probe")
