"""`hookedmesa patch`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli import options as o
from hookedmesa_cli.output import present, run_folder

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def patch(
    pair: o.Pairs = None,
    protected: o.Protected = None,
    collapsed: o.Collapsed = None,
    names: o.Names = None,
    root: o.Root = None,
    protocol: o.Protocol = "both",
    layers: Annotated[
        str | None, Option(metavar="A,B", help="Layers for the registered sweep. By default, all.")
    ] = None,
    conditions: Annotated[
        str | None, Option(metavar="A,B", help="clean, intervened or, by default, both.")
    ] = None,
    readout: o.Readout = None,
    controls: Annotated[
        bool,
        Option("--controls", help="Also run self-patch, untrained, stitch and weight controls."),
    ] = False,
    env: o.Env = None,
    max_steps: o.MaxSteps = None,
    observations: o.Observations = None,
    seeds: o.Seeds = None,
    seed_start: o.SeedStart = None,
    device: o.Device = "cpu",
    protected_normalizer: o.Normalizers = None,
    protected_activation: o.Activations = None,
    protected_head: o.Heads = None,
    collapsed_normalizer: o.Normalizers = None,
    collapsed_activation: o.Activations = None,
    collapsed_head: o.Heads = None,
    out: o.Out = None,
    overwrite: o.Overwrite = False,
    json: o.Json = False,
) -> None:
    """Find the layer in which two policies differ.

    Repeat --pair, or --protected with --collapsed, to pool several pairs.

    Example: hookedmesa patch --pair medium-v1

    Example: hookedmesa patch --protected a.zip --collapsed b.zip --env Pendulum-v1
    """

    def compute() -> "Result":
        import hookedmesa
        from hookedmesa_cli import parsing

        first = (protected, (protected_normalizer, protected_activation, protected_head))
        second = (collapsed, (collapsed_normalizer, collapsed_activation, collapsed_head))
        return hookedmesa.patch(
            parsing.pairs(pair, root, first, second, names),
            protocol=protocol,
            layers=parsing.names(layers),
            conditions=parsing.names(conditions),
            readout=readout,
            controls=controls,
            env=parsing.environment(env, max_steps),
            observations=observations,
            seeds=seeds,
            seed_start=seed_start,
            device=device,
        )

    present(compute, json, run_folder("patch", out), overwrite)
