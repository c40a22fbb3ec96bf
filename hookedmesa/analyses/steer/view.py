"""A dose-response curve."""

from typing import TYPE_CHECKING

from hookedmesa.analyses.steer.run import SteeringResult
from hookedmesa.mesa.field.path_picture import draw_paths
from hookedmesa.reports.canvas import BLUE, GREY, band, panels
from hookedmesa.reports.document import Block, number, provenance, table, with_interval
from hookedmesa.reports.render import Figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def describe(result: SteeringResult) -> list[Block]:
    settings, cells = result.run["settings"], result.cells
    readout, random = settings["readout"], cells[cells["is_random"]].groupby("strength")["effect"]
    rows = [
        (
            f"{row['strength']:g}",
            number(row[f"mean_{readout}"], 3),
            with_interval(row, "effect", 3),
            f"{number(low, 3)} to {number(high, 3)}",
        )
        for row, low, high in zip(
            cells[~cells["is_random"]].to_dict("records"), random.min(), random.max(), strict=True
        )
    ]
    note = (
        f"Strength 1 adds a vector of length {settings['unit_length']:.3g}, "
        "the layer's typical distance from its mean."
    )
    return [
        Block(
            "lead", f"What adding {settings['direction']} to {settings['layer']} does to {readout}"
        ),
        table("", ("strength", readout, "change [95%]", "random directions"), rows),
        Block("note", note),
        *provenance(result.run),
    ]


def figures(result: SteeringResult) -> Figures:
    def draw() -> "Figure":
        figure, (axes,) = panels(width=6.5)
        for (is_random, name), rows in result.cells.groupby(["is_random", "direction"]):
            style = {"marker": ".", "linestyle": ":"} if is_random else {}
            band(
                axes,
                rows["strength"],
                rows,
                "effect",
                GREY if is_random else BLUE,
                label=f" {name}",
                **style,
            )
        axes.set(xlabel="strength", ylabel=f"change in {result.run['settings']['readout']}")
        axes.legend()
        return figure

    paths = result.paths
    return {"dose-response": draw} | (
        {} if paths is None else {"trajectories": lambda: draw_paths(paths)}
    )
