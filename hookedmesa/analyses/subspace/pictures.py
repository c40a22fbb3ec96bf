"""The gap that a subspace carries, against its rank."""

from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.analyses.patch.wording import DIRECTION_NAMES
from hookedmesa.analyses.subspace.choice import HEAD_ROWS, RANDOM, UNTRAINED, WHOLE_LAYER
from hookedmesa.analyses.subspace.shape import Shape
from hookedmesa.reports.canvas import BLUE, GREY, ORANGE, band, in_percent, legend_below, panels
from hookedmesa.stats.patching import AUDITED, BREAK, RESCUE

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw_ranks(
    patches: pd.DataFrame, baselines: pd.DataFrame, shapes: dict[str, Shape]
) -> "Figure":
    figure, all_axes = panels(len(shapes), height=3 + 1 / len(shapes))
    protocols = sorted(shapes, key=lambda name: name != AUDITED)
    for axes, protocol in zip(all_axes, protocols, strict=True):
        cells, controls = (t[t["protocol"] == protocol] for t in (patches, baselines))
        ranked = cells[~cells["subspace"].str.startswith("components")]
        cells = ranked if len(ranked) else cells
        for direction, colour in ((RESCUE, BLUE), (BREAK, ORANGE)):
            rows, own = (t[t["direction"] == direction] for t in (cells, controls))
            band(axes, rows["rank"], rows, "transfer", colour, label=DIRECTION_NAMES[direction])
            random = own[own["subspace"] == RANDOM].sort_values("rank")
            axes.plot(
                random["rank"],
                random["transfer"],
                ":",
                color=colour,
                label=f"{DIRECTION_NAMES[direction]}, random",
            )
            for kind, style, size in ((UNTRAINED, "x-.", 6), (HEAD_ROWS, "*", 16)):
                if len(control := own[own["subspace"] == kind]):
                    label = f"{DIRECTION_NAMES[direction]}, {kind}"
                    axes.plot(
                        control["rank"], control["transfer"], style, c=colour, ms=size, label=label
                    )
            whole = own[own["subspace"] == WHOLE_LAYER]["transfer"].astype(float).iloc[0]
            axes.axhline(
                whole,
                color=colour,
                linewidth=0.6,
                label=f"{DIRECTION_NAMES[direction]}, whole layer",
            )
        axes.plot(
            rows["rank"],
            rows["variance_captured"],
            "--",
            color=GREY,
            marker="s",
            label="variance held",
        )
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        axes.set_xticks(rows["rank"], [str(rank) for rank in rows["rank"]])
        how = "live" if protocol == AUDITED else "replayed"
        title = f"Directions of {shapes[protocol].layer}, from a {how} donor ({protocol})"
        title += ": no measurable gap, so the shares are noise" * (not shapes[protocol].has_gap)
        axes.set(title=title, xlabel="number of directions (rank)", ylabel="gap moved")
        axes.axhline(0, color=GREY, linewidth=0.6)
        # A very wide interval may leave the picture, rather than flatten the curves.
        (low, high), shares = axes.get_ylim(), pd.concat([cells, controls])["transfer"]
        axes.set_ylim(max(low, min(-1, shares.min() - 0.1)), min(high, max(2, shares.max() + 0.1)))
        in_percent(axes.yaxis)
    legend_below(figure)
    return figure
