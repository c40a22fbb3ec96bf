"""`hookedmesa probe`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli import options as o
from hookedmesa_cli.output import present, run_folder

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def probe(
    policies: o.Policies,
    include_behavior_target: Annotated[
        bool,
        Option(
            "--include-behavior-target", help="Also decode the episode's final basin preference."
        ),
    ] = False,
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
    """Fit linear probes on each layer.

    Example: hookedmesa probe medium-v1/protected medium-v1/collapsed
    """

    def compute() -> "Result":
        import hookedmesa
        from hookedmesa_cli import parsing

        return hookedmesa.probe(
            parsing.policies(policies, (normalizer, activation, head)),
            include_behavior_target=include_behavior_target,
            env=parsing.environment(env, max_steps),
            observations=observations,
            seeds=seeds,
            seed_start=seed_start,
            device=device,
        )

    present(compute, json, run_folder("probe", out), overwrite)
