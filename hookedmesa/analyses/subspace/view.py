"""Patch success against rank."""

from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.analyses.patch.wording import DIRECTION_NAMES
from hookedmesa.analyses.subspace.choice import HEAD_ROWS, LEARNED, RANDOM, UNTRAINED, WHOLE_LAYER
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


def _transfers(own: pd.DataFrame, kind: str, rank: int | None = None) -> "pd.Series[float]":
    rows = own[own["subspace"] == kind]
    return (rows if rank is None else rows[rows["rank"] == rank])["transfer"]


def learned_sentence(protocol: str, shape: Shape, own: pd.DataFrame) -> str:
    """Of the lowest rank that reproduces the patch, or else of the best. `own` is the table."""
    if not shape.has_gap:
        return sentence(protocol, shape)
    opening = f"{protocol.title()} protocol, {shape.layer}"
    if shape.shortfall is not None:
        return (
            f"{opening}: the whole layer does not count as a locus, so a learned subspace says "
            f"nothing of where the difference is. With all of it patched, {shape.shortfall}."
        )
    worse_way = own[own["subspace"] == LEARNED].groupby("rank")["transfer"].min()
    rank = (
        int(worse_way.index[int(worse_way.argmax())])
        if shape.rank_for_patch is None
        else shape.rank_for_patch
    )
    learned, untrained, random = (
        " / ".join(map(number, _transfers(own, kind, rank)))
        for kind in (LEARNED, UNTRAINED, RANDOM)
    )
    found = (
        f"no learned subspace reproduces the patch. The best, of rank {rank},"
        if shape.rank_for_patch is None
        else f"a learned subspace of rank {rank} reproduces the patch. It"
    )
    text = (
        f"{opening}: {found} transfers {learned} (rescue / break), against {untrained} for the "
        f"same fit with an untrained donor and {random} for a random subspace."
    )
    if _transfers(own, UNTRAINED, rank).mean() >= _transfers(own, LEARNED, rank).mean() / 2 > 0:
        text += " The fit alone gives half of that or more, so it shows little of the donor."
    return text


def _head_remarks(own: pd.DataFrame) -> list[Block]:
    ranks = own[(own["subspace"] == HEAD_ROWS) & own["reproduced"]]["rank"]
    if ranks.empty:
        return []
    both, rank = " / ".join(map(number, _transfers(own, HEAD_ROWS))), ranks.iloc[0]
    text = (
        f"The head's own rows reproduce the patch ({both}) at rank {rank} without any fit, so "
        f"a rank of {rank} or more is no discovery at this layer."
    )
    return [Block("text", text)]


def _short(name: str) -> str:
    name = name.replace("components", "comp.").replace("mean difference", "mean diff.")
    return name.replace(UNTRAINED, "untrained")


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
        shape, is_learned = shapes[protocol], settings.get("method") == LEARNED
        blocks += [
            Block(
                "lead",
                learned_sentence(protocol, shape, own) if is_learned else sentence(protocol, shape),
            ),
            *(_head_remarks(own) if shape.has_gap else []),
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
