"""Patch success against rank."""

from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.analyses.patch.wording import DIRECTION_NAMES
from hookedmesa.analyses.subspace.choice import RANDOM, WHOLE_LAYER
from hookedmesa.analyses.subspace.shape import Shape
from hookedmesa.reports.canvas import BLUE, GREY, ORANGE, band, panels
from hookedmesa.reports.document import Block, number, table, with_interval
from hookedmesa.reports.run import Run
from hookedmesa.stats.patching import AUDITED, BREAK, RESCUE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHAPES = {
    "GG6b-shape-A": "a few directions carry the difference",
    "GG6b-shape-B": "the difference is spread over many directions",
    "inconclusive": "the ranks that were swept show neither a few directions nor many",
}


def sentence(protocol: str, shape: Shape) -> str:
    opening = f"{protocol.title()} protocol, {shape.layer}"
    if not shape.has_gap:
        return f"{opening}: no call, since the two policies do not measurably differ."
    if shape.call is None:
        return f"{opening}: no shape call, which takes a sweep over fitted ranks."
    if shape.shortfall is not None:
        return (
            f"{opening}: no shape is called, since the whole layer does not count as a locus "
            f"({shape.call}). With all of it patched, {shape.shortfall}."
        )
    rank = shape.rank_for_patch
    works = "no rank that was swept" if rank is None else f"rank {rank}"
    variance = f"Rank {shape.rank_for_variance} holds 90% of the variance"
    found = f"{_SHAPES[shape.call]} ({shape.call})"
    return f"{opening}: {found}. {variance}; {works} reproduces the patch."


def _short(name: str) -> str:
    return name.replace("components", "comp.").replace("mean difference", "mean diff.")


def describe(everything: pd.DataFrame, shapes: dict[str, Shape], run: Run) -> list[Block]:
    settings, blocks = run.settings, []
    for protocol in sorted(shapes, key=lambda name: name != AUDITED):
        rows = []
        own = everything[everything["protocol"] == protocol]
        for (name, rank), both in own.groupby(["subspace", "rank"], sort=False):
            cells = both.to_dict("records")
            void = [
                "*" * (cell.get("counts") is False or cell.get("destructive") is True)
                for cell in cells
            ]
            transfers = [
                with_interval(cell, "transfer") + mark
                for cell, mark in zip(cells, void, strict=True)
            ]
            rows.append(
                (_short(str(name)), rank, number(cells[0]["variance_captured"], 3), *transfers)
            )
        blocks += [
            Block("lead", sentence(protocol, shapes[protocol])),
            table(
                f"Transfer of {settings['readout']}",
                ("subspace", "rank", "variance", "rescue [95%]", "break [95%]"),
                rows,
            ),
        ]
    legend = (
        "*: does not count, or is destructive. A patch is reproduced when both medians are within "
        f"0.05 of the whole layer's. Directions were fitted on {settings['fit_seeds']} seeds from "
        f"{settings['fit_seed_start']}."
    )
    return [*blocks, Block("note", legend)]


def draw_ranks(
    patches: pd.DataFrame, baselines: pd.DataFrame, shapes: dict[str, Shape]
) -> "Figure":
    figure, all_axes = panels(len(shapes), width=4.6)
    for axes, protocol in zip(all_axes, shapes, strict=True):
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
            whole = own[own["subspace"] == WHOLE_LAYER]["transfer"].astype(float).iloc[0]
            axes.axhline(
                whole,
                color=colour,
                linewidth=0.6,
                label=f"{DIRECTION_NAMES[direction]}, whole layer",
            )
        axes.plot(
            rows["rank"], rows["variance_captured"], "--", color=GREY, marker="s", label="variance"
        )
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        axes.set_xticks(rows["rank"], [str(rank) for rank in rows["rank"]])
        axes.set(
            title=f"{protocol}, {shapes[protocol].layer}",
            xlabel="rank",
            ylabel="transfer, variance",
        )
    figure.legend(
        *all_axes[0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=2 * len(all_axes),
    )
    return figure
