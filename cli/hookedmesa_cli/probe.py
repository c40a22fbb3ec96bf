"""`hookedmesa probe`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli import parsing
from hookedmesa_cli.next_commands import Typed
from hookedmesa_cli.output import Output
from hookedmesa_cli.policy_options import FileOptions, Policies
from hookedmesa_cli.trial_options import EpisodeOptions

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def probe(
    policies: Policies,
    target: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="info:KEY, obs:CHANNEL, value or module:callable, then perhaps =VALUE, :class or "
            ":number. It can repeat. By default, the environment's own.",
        ),
    ] = None,
    layers: Annotated[
        str | None,
        Option(metavar="A,B", help="Any sites. By default the memory and the hidden layers."),
    ] = None,
    nonlinear: Annotated[
        bool, Option("--nonlinear", help="Also fit a small network, beside a control task.")
    ] = False,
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
    """Find which layers hold a concept, with a probe on each.

    Example: hookedmesa probe medium-v1/protected medium-v1/collapsed

    Example: hookedmesa probe ppo.zip --env CartPole-v1 --target obs:2 --target value
    """
    typed = Typed([episodes], policies, files)

    def compute() -> "Result":
        import hookedmesa

        result = hookedmesa.probe(
            files.load(policies),
            targets=target or None,
            layers=parsing.names(layers),
            nonlinear=nonlinear,
            include_behavior_target=include_behavior_target,
            **episodes.keywords(),
        )
        return replace(result, commands=tuple(map(typed.line, result.suggestions())))

    output.present(compute, "probe", typed)
