"""The commands that look inside one network."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from typer import Option

import hookedmesa
from hookedmesa import user_code
from hookedmesa.errors import InputError
from hookedmesa_cli import options as o
from hookedmesa_cli import parsing
from hookedmesa_cli.next_commands import Typed
from hookedmesa_cli.output import Output, Printing
from hookedmesa_cli.policy_options import AgainstOptions, FileOptions, Policies, Policy
from hookedmesa_cli.trial_options import EnvOptions, EpisodeOptions, JudgedOptions
from hookedmesa_cli.watch_options import Watching

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def inspect(policy: Policy, *, where: EnvOptions, files: FileOptions, printing: Printing) -> None:
    """Show a policy's format, layers, hook points, normaliser and head.

    Example: hookedmesa inspect model_7999.pt --activation elu
    """

    def compute() -> "Result":
        return hookedmesa.inspect(files.load_one(policy), **where.keywords())

    printing.present(compute, Typed([where], [policy], files))


def ablate(
    policies: Policies,
    layer: o.Layer = None,
    units: Annotated[
        str | None,
        Option(metavar="LIST", help="Such as 3,10-12,7+9, where + joins a set. By default, each."),
    ] = None,
    direction: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A direction, named as for steer. It can repeat."),
    ] = None,
    channels: Annotated[
        bool, Option("--channels", help="Ablate observation channels instead of units.")
    ] = False,
    method: Annotated[str, Option(metavar="NAME", help="zero, mean or resample.")] = "mean",
    top: Annotated[
        int | None, Option(metavar="N", help="Run only the N that move the action most.")
    ] = None,
    controls: Annotated[
        int, Option(metavar="N", help="Random ones of like size for --units and --direction.")
    ] = 19,
    changes: Annotated[
        bool, Option("--changes", help="Run the five changes to the world, on policies or a pair.")
    ] = False,
    *,
    against: AgainstOptions,
    trial: JudgedOptions,
    files: FileOptions,
    watching: Watching,
    output: Output,
) -> None:
    """Rank units, directions or observation channels by what removing them does.

    Example: hookedmesa ablate medium-v1/protected --layer net.5 --top 20

    Example: hookedmesa ablate small-reward small-signature-terminal --units 3+9+12

    Example: hookedmesa ablate medium-v1 --changes
    """

    def compute() -> "Result":
        from hookedmesa.analyses.pairs import with_pairs_as_sides

        loaded = files.load(with_pairs_as_sides(policies) if changes else policies)
        watched = watching.checked(loaded)
        if changes:
            if any((layer, units, direction, channels, trial.readout, against.against)):
                raise InputError("--changes acts on the world, and takes no options for ablation.")
            return watched(hookedmesa.world_changes(loaded, **trial.keywords()))
        result = hookedmesa.ablate(
            loaded,
            layer=layer,
            units=parsing.unit_sets(units),
            directions=direction or (),
            channels=channels,
            method=method,
            top=top,
            controls=controls,
            against=against.load(),
            **trial.keywords(),
        )
        return watched(result)

    output.present(compute, "ablate", Typed([trial], policies, files))


def trace(
    policy: Policy,
    corrupt: Annotated[
        str,
        Option(
            metavar="LIST",
            help="Channels such as 2,4-6 or their names, keys of a Dict, patch:ROWS:COLUMNS of "
            "an image, or a function as module:callable.",
        ),
    ],
    method: Annotated[
        str | None, Option("--with", metavar="NAME", help="mean (the default), zero or resample.")
    ] = None,
    layer: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A site to search. It can repeat. By default, the hidden layers and the memory.",
        ),
    ] = None,
    direction: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A direction to restore, named as for steer. It can repeat."),
    ] = None,
    window: Annotated[
        int | None, Option(metavar="N", help="How many steps a window of the map holds.")
    ] = None,
    *,
    trial: JudgedOptions,
    files: FileOptions,
    watching: Watching,
    output: Output,
) -> None:
    """Corrupt some inputs, and find the units and steps that carry them.

    Example: hookedmesa trace medium-v1/protected --corrupt 2,3
    """

    def compute() -> "Result":
        named = parsing.names(corrupt) or []
        loaded = files.load_one(policy)
        watched = watching.checked([loaded])
        result = hookedmesa.trace(
            loaded,
            user_code.resolve(corrupt) if user_code.is_reference(corrupt) else named,
            method=method,
            layer=layer,
            directions=direction or (),
            window=window,
            **trial.keywords(),
        )
        return watched(result)

    output.present(compute, "trace", Typed([trial], [policy], files))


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
        bool, Option("--include-behavior-target", help="Also decode the final basin preference.")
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


def steer(
    policy: Policy,
    direction: Annotated[
        str,
        Option(
            metavar="NAME",
            help="probe:TARGET, such as probe:info:KEY; component:N, feature:N, mean-difference, "
            "or a file.",
        ),
    ],
    layer: o.Layer = None,
    strengths: Annotated[
        str, Option(metavar="LIST", help="In units of the layer's spread.")
    ] = "-1,-0.5,-0.25,0,0.25,0.5,1",
    *,
    against: AgainstOptions,
    trial: JudgedOptions,
    files: FileOptions,
    watching: Watching,
    output: Output,
) -> None:
    """Add a direction to a layer at a range of strengths.

    Example: hookedmesa steer medium-v1/protected --direction probe:vec_to_x_goal:1
    """

    def compute() -> "Result":
        loaded = files.load_one(policy)
        watched = watching.checked([loaded])
        result = hookedmesa.steer(
            loaded,
            direction,
            layer=layer,
            strengths=parsing.floats(strengths, "--strengths"),
            against=against.load(),
            **trial.keywords(),
        )
        return watched(result)

    output.present(compute, "steer")


def features(
    policy: Policy,
    layer: o.Layer = None,
    size: Annotated[
        int | None, Option(metavar="N", help="Features. By default 4 a unit, and at most 512.")
    ] = None,
    active: Annotated[
        int | None, Option(metavar="N", help="How many are active at once. By default up to 8.")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Of the fit. By default 1500.")] = None,
    *,
    trial: JudgedOptions,
    files: FileOptions,
    output: Output,
) -> None:
    """Split a layer into sparse features, and run the policy on them.

    Example: hookedmesa features medium-v1/protected --layer net.7
    """

    def compute() -> "Result":
        fit = {"size": size, "active": active, "steps": steps}
        return hookedmesa.features(files.load_one(policy), layer=layer, **fit, **trial.keywords())

    output.present(compute, "features", Typed([trial], [policy], files))
