"""`hookedmesa probe`."""

import shlex
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from hookedmesa_cli import parsing
from hookedmesa_cli.output import Output, note
from hookedmesa_cli.policy_options import FileOptions, Policies
from hookedmesa_cli.trial_options import EpisodeOptions

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def _as_typed(group: Any) -> Iterator[str]:
    """The options of a group that the user gave."""
    for field in fields(group):
        flag, value = f"--{field.name.replace('_', '-')}", getattr(group, field.name)
        if is_dataclass(value):
            yield from _as_typed(value)
        elif value is True:
            yield flag
        elif value != field.default:
            for each in value if isinstance(value, list) else [value]:
                yield from (flag, str(each))


def _for_one(files: FileOptions, position: int) -> FileOptions:
    given = {name: values for name, values in vars(files).items() if values}
    return FileOptions(**{name: [own[position % len(own)]] for name, own in given.items()})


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
    commands: list[str] = []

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
        for step in result.next_steps:
            shared = [*_as_typed(episodes), *_as_typed(_for_one(files, step.policy))]
            for command, direction in (("steer", step.steer), ("ablate", step.ablate)):
                own = [policies[step.policy], "--layer", step.layer, "--direction", direction]
                commands.append(shlex.join(["hookedmesa", command, *own, *shared]))
        return replace(result, commands=tuple(commands))

    output.present(compute, "probe")
    if commands and not output.printing.json:
        # Among the tables these lines would be broken, and then they could not be pasted.
        for line in ("To see whether the policy uses it:", *commands):
            note(line)
