"""`hookedmesa subspace`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli import options as o
from hookedmesa_cli.output import present, run_folder

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def subspace(
    pair: o.Pairs = None,
    protected: o.Protected = None,
    collapsed: o.Collapsed = None,
    names: o.Names = None,
    root: o.Root = None,
    protocol: o.Protocol = "both",
    layer: Annotated[
        str | None, Option(metavar="NAME", help="A hidden layer. By default, the locus.")
    ] = None,
    ranks: Annotated[str | None, Option(metavar="LIST", help="By default 1,2,3,5,10,20.")] = None,
    components: Annotated[
        str | None, Option(metavar="LIST", help="Patch these components together, such as 2-5.")
    ] = None,
    basis: Annotated[
        Path | None, Option(metavar="FILE", help="A basis that an earlier run saved.")
    ] = None,
    fit_seed_start: Annotated[
        int | None, Option(metavar="N", help="The first seed to fit on. By default 30000.")
    ] = None,
    readout: o.Readout = None,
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
    """Find how many directions of a layer carry the difference.

    Example: hookedmesa subspace --pair medium-v1 --layer net.7 --ranks 1,3,5,10
    """

    def compute() -> "Result":
        import hookedmesa
        from hookedmesa_cli import parsing

        first = (protected, (protected_normalizer, protected_activation, protected_head))
        second = (collapsed, (collapsed_normalizer, collapsed_activation, collapsed_head))
        chosen, *others = parsing.pairs(pair, root, first, second, names)
        if others:
            raise hookedmesa.InputError("subspace takes one pair; --basis carries it to another.")
        return hookedmesa.subspace(
            chosen,
            layer=layer,
            ranks=parsing.integers(ranks, "--ranks"),
            components=parsing.integers(components, "--components") or (),
            basis=basis,
            protocol=protocol,
            fit_seed_start=fit_seed_start,
            readout=readout,
            env=parsing.environment(env, max_steps),
            observations=observations,
            seeds=seeds,
            seed_start=seed_start,
            device=device,
        )

    present(compute, json, run_folder("subspace", out), overwrite)
