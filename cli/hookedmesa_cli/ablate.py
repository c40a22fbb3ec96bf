"""`hookedmesa ablate`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli import options as o
from hookedmesa_cli.output import present, run_folder

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def ablate(
    policies: o.Policies,
    layer: o.Layer = None,
    units: Annotated[
        str | None,
        Option(
            metavar="LIST", help="Such as 3,10-12,7+9, where + joins a set. By default, each unit."
        ),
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
        int, Option(metavar="N", help="Run only this many, chosen by gradient attribution.")
    ] = 256,
    changes: Annotated[
        bool, Option("--changes", help="Run the five changes to the world, on policies or a pair.")
    ] = False,
    readout: o.Readout = None,
    against: o.Against = None,
    against_normalizer: o.Normalizer = None,
    against_activation: o.Activation = None,
    against_head: o.Head = None,
    env: o.Env = None,
    max_steps: o.MaxSteps = None,
    observations: o.Observations = None,
    seeds: o.Seeds = None,
    seed_start: o.SeedStart = None,
    device: o.Device = "cpu",
    normalizer: o.Normalizers = None,
    activation: o.Activations = None,
    head: o.Heads = None,
    out: o.Out = None,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Rank units, directions or observation channels by what removing them does.

    Example: hookedmesa ablate medium-v1/protected --layer net.5 --top 20

    Example: hookedmesa ablate medium-v1 --changes
    """

    def compute() -> "Result":
        import hookedmesa
        from hookedmesa.mesa.zoo.catalogue import with_pairs_as_sides
        from hookedmesa_cli import parsing

        sources = with_pairs_as_sides(policies) if changes else policies
        loaded = parsing.policies(sources, (normalizer, activation, head))
        if changes:
            if any((layer, units, direction, channels, readout, against, observations)):
                raise hookedmesa.InputError(
                    "--changes acts on the world, and takes no options for ablation."
                )
            world = parsing.environment(env, max_steps)
            return hookedmesa.world_changes(
                loaded, env=world, seeds=seeds, seed_start=seed_start, device=device
            )
        if len(loaded) > 1:
            raise hookedmesa.InputError("ablate takes one policy; only --changes takes several.")
        return hookedmesa.ablate(
            loaded[0],
            layer=layer,
            units=parsing.unit_sets(units),
            directions=direction or (),
            channels=channels,
            method=method,
            top=top,
            against=against
            and parsing.policy(
                against, against_normalizer, against_activation, against_head, "against-"
            ),
            readout=readout,
            env=parsing.environment(env, max_steps),
            observations=observations,
            seeds=seeds,
            seed_start=seed_start,
            device=device,
        )

    present(compute, json, run_folder("ablate", out), overwrite)
