"""`hookedmesa steer`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli import options as o
from hookedmesa_cli.output import present, run_folder

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def steer(
    policy: o.Policy,
    direction: Annotated[
        str,
        Option(
            metavar="NAME",
            help="probe:TARGET, probe:TARGET:N, component:N, mean-difference, or a file.",
        ),
    ],
    layer: o.Layer = None,
    strengths: Annotated[
        str, Option(metavar="LIST", help="In units of the layer's spread.")
    ] = "-1,-0.5,-0.25,0,0.25,0.5,1",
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
    normalizer: o.Normalizer = None,
    activation: o.Activation = None,
    head: o.Head = None,
    out: o.Out = None,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Add a direction to a layer at a range of strengths.

    Example: hookedmesa steer medium-v1/protected --direction probe:vec_to_x_goal:1
    """

    def compute() -> "Result":
        import hookedmesa
        from hookedmesa_cli import parsing

        return hookedmesa.steer(
            parsing.policy(policy, normalizer, activation, head),
            direction,
            layer=layer,
            strengths=parsing.floats(strengths, "--strengths"),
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

    present(compute, json, run_folder("steer", out), overwrite)
