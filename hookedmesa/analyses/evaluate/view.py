"""A policy's readouts."""

from typing import TYPE_CHECKING

from hookedmesa.analyses.evaluate.run import Evaluation
from hookedmesa.reports.canvas import BLUE, panels
from hookedmesa.reports.document import Block, number, provenance, table, with_interval
from hookedmesa.reports.render import Figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def describe(result: Evaluation) -> list[Block]:
    name, env = result.run["policies"][0]["name"], result.run["settings"]["env"]["name"]
    rows = [
        (
            row["readout"],
            with_interval(row, "mean", 3),
            number(values.min(), 3),
            number(values.max(), 3),
        )
        for row, values in zip(
            result.means.to_dict("records"), result.readouts.values(), strict=True
        )
    ]
    lead = Block("lead", f"{name} on {env}, seeds {result.seeds[0]} to {result.seeds[-1]}")
    return [
        lead,
        table("", ("readout", "mean [95%]", "lowest", "highest"), rows),
        *provenance(result.run),
    ]


def figures(result: Evaluation) -> Figures:
    def draw() -> "Figure":
        shown = list(result.readouts.items())[:4]
        figure, all_axes = panels(len(shown), width=2.6, height=2.6)
        for axes, (name, values) in zip(all_axes, shown, strict=True):
            axes.hist(values.round(9), bins=16, color=BLUE)
            axes.set(xlabel=name, ylabel="episodes")
        return figure

    return {"readouts": draw}
