"""Ablations, ranked by effect."""

from typing import TYPE_CHECKING

from hookedmesa.analyses.ablate.run import AblationResult
from hookedmesa.reports.canvas import bars, panels
from hookedmesa.reports.document import Block, number, provenance, table, with_interval
from hookedmesa.reports.render import Figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN = 15


def describe(result: AblationResult) -> list[Block]:
    settings, run = result.run["settings"], result.cells.dropna(subset="effect")
    cells = run.head(SHOWN).to_dict("records")
    lead = (
        f"The largest effect of {settings['method']} ablation at {settings['layer']} is that of "
        f"{cells[0]['target']}: {settings['readout']} changes by "
        f"{with_interval(cells[0], 'effect', 4)}, from {number(result.baseline, 3)}."
    )
    rows = [
        (
            c["target"],
            with_interval(c, "effect", 4),
            number(c["attribution"], 4),
            c["attribution_rank"],
        )
        for c in cells
    ]
    title = f"The top {len(cells)} of {len(run)} ablations, out of {len(result.cells)} targets"
    check = (
        f"Gradient attribution against the real effects: rank correlation "
        f"{number(result.attribution_agreement)}. Intervals are for one target at a time, so the "
        "largest of many effects tends to be overstated."
    )
    header = ("target", "effect [95%]", "attribution", "its rank")
    return [
        Block("lead", lead),
        table(title, header, rows),
        Block("note", check),
        *provenance(result.run),
    ]


def figures(result: AblationResult) -> Figures:
    def draw() -> "Figure":
        figure, (left, right) = panels(2, width=4.4)
        run, readout = result.cells.dropna(subset="effect"), result.run["settings"]["readout"]
        bars(left, run["target"].head(SHOWN), run.head(SHOWN), "effect")
        left.set(xlabel=f"change in {readout}")
        right.scatter(run["attribution"], run["effect"].abs(), 10)
        right.set(xlabel="gradient attribution", ylabel="size of the real effect")
        return figure

    return {"ablation": draw}
