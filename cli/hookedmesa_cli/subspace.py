"""`hookedmesa subspace`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from hookedmesa_cli import parsing
from hookedmesa_cli.output import Output
from hookedmesa_cli.pair_options import PairOptions
from hookedmesa_cli.trial_options import JudgedOptions

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def subspace(
    method: Annotated[
        str, Option(metavar="NAME", help="pca, or learned: fitted to give the donor's actions.")
    ] = "pca",
    protocol: Annotated[
        str | None,
        Option(metavar="NAME", help="registered, audited or both: the default for pca."),
    ] = None,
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
    *,
    pairs: PairOptions,
    trial: JudgedOptions,
    output: Output,
) -> None:
    """Find how many directions of a layer carry the difference.

    Example: hookedmesa subspace --pair medium-v1 --layer net.7 --ranks 1,3,5,10
    """

    def compute() -> "Result":
        import hookedmesa

        chosen, *others = pairs.load()
        if others:
            raise hookedmesa.InputError("subspace takes one pair; --basis carries it to another.")
        return hookedmesa.subspace(
            chosen,
            method=method,
            layer=layer,
            ranks=parsing.integers(ranks, "--ranks"),
            components=parsing.integers(components, "--components") or (),
            basis=basis,
            protocol=protocol,
            fit_seed_start=fit_seed_start,
            **trial.keywords(),
        )

    output.present(compute, "subspace")
