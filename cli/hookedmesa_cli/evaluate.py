"""`hookedmesa eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli import options as o
from hookedmesa_cli.output import present

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def evaluate(
    policy: o.Policy,
    sensor: Annotated[
        str | None, Option(metavar="NAME", help="One of the shadow field's five sensors.")
    ] = None,
    change: Annotated[
        str | None, Option(metavar="NAME", help="One of the shadow field's five changes.")
    ] = None,
    env: o.Env = None,
    max_steps: o.MaxSteps = None,
    seeds: o.Seeds = None,
    seed_start: o.SeedStart = None,
    device: o.Device = "cpu",
    normalizer: o.Normalizer = None,
    activation: o.Activation = None,
    head: o.Head = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Also save, in this new or empty folder.")
    ] = None,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Run a policy, or the oracle or hand-coded controller.

    Example: hookedmesa eval ppo.zip --env CartPole-v1 --seeds 8
    """

    def compute() -> "Result":
        import hookedmesa
        from hookedmesa_cli import parsing

        world = parsing.environment(env, max_steps)
        if sensor or change:
            if env:
                raise hookedmesa.InputError(
                    "--sensor and --change go with the shadow field, not --env."
                )
            world = hookedmesa.ShadowField(sensor or "local-probe-field", change)
        agent = parsing.policy(policy, normalizer, activation, head)
        return hookedmesa.evaluate(
            agent, env=world, seeds=seeds, seed_start=seed_start, device=device
        )

    present(compute, json, out, overwrite)
