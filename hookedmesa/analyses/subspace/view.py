"""The gap that a subspace carries against its rank, in words, a table and a picture.

Each takes one protocol's rows: a subspace in a direction, with any `doubt` about its figure.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from hookedmesa.analyses.patch.findings import TOO_SLIGHT
from hookedmesa.analyses.patch.view import COLOURS, no_evidence
from hookedmesa.analyses.subspace.run import (
    CONTROLS,
    HEAD_ROWS,
    LEARNED,
    METHODS,
    PCA,
    RANDOM,
    UNTRAINED,
    WHOLE_LAYER,
)
from hookedmesa.reports.canvas import GREY, band, in_percent, legend_below, panels
from hookedmesa.reports.document import Block, listing, percent, share_with_interval, table
from hookedmesa.stats.patching import AUDITED, DIRECTION_NAMES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_KINDS = {
    PCA: "the principal components of the two policies' difference",
    HEAD_ROWS: "the directions that the last Linear layer reads",
}
_STYLES = {RANDOM: (":", 6), UNTRAINED: ("x-.", 6), HEAD_ROWS: ("*", 16)}
MOST_RANKS = 8


@dataclass(frozen=True)
class Shape:
    """How many directions of a layer carry its patch.

    Attributes:
        rank_for_variance: How many principal components hold 90% of the difference's variance.
        rank_for_patch: The lowest rank that was tried and reproduces the whole layer's effect.
        shortfall: Why patching the whole layer does not make it a locus, if it does not.
        has_slight_gap: Whether the policies differ, though by too little for `has_gap`.
    """

    layer: str
    call: str | None
    has_gap: bool
    rank_for_variance: int
    rank_for_patch: int | None
    shortfall: str | None
    has_slight_gap: bool


def _rows(own: pd.DataFrame, kind: str, rank: int | None = None) -> pd.DataFrame:
    rows = own[own["subspace"] == kind]
    return rows if rank is None else rows[rows["rank"] == rank]


def _moves(own: pd.DataFrame, kind: str, rank: int | None = None) -> str:
    return " / ".join(map(percent, _rows(own, kind, rank)["transfer"]))


def sentence(protocol: str, shape: Shape, own: pd.DataFrame) -> str:
    """Of the lowest rank that reproduces the layer's effect, or else of the best."""
    opening = f"At {shape.layer}"
    if protocol != AUDITED:
        opening += ", with recorded activations replayed"
    if shape.has_slight_gap:
        return f"The two policies differ on {own['readout'].iloc[0]}, {TOO_SLIGHT}"
    if not shape.has_gap:
        return (
            f"{opening}, there is nothing to find: on these seeds the two policies do not "
            f"measurably differ on {own['readout'].iloc[0]}."
        )
    if shape.shortfall is not None:
        return (
            f"{opening}, even the whole layer does not cleanly carry the difference, so no part of "
            f"it shows where that is. With all of it patched, {shape.shortfall}."
        )
    chosen = own[~own["subspace"].isin(CONTROLS)]
    fitted = chosen[chosen["subspace"].isin(METHODS)]
    if fitted.empty:
        kind, rank = chosen.sort_values("rank").iloc[-1][["subspace", "rank"]]
        found = f"patching {kind} (rank {rank})"
    else:
        # A patch whose episodes fail has no figure, and is the worst.
        weaker_way = fitted["transfer"].fillna(-math.inf).groupby(fitted["rank"]).min()
        kind = fitted["subspace"].iloc[0]
        tried = f"tried ({listing(list(weaker_way.index), MOST_RANKS)})"
        name = "a learned subspace" if kind == LEARNED else "a subspace"
        rank = shape.rank_for_patch
        if rank is None:
            rank = weaker_way.idxmax()
            found = f"none of the ranks {tried} reproduces the layer's effect."
            found += f" The best, rank {rank},"
        else:
            found = f"{name} of rank {rank} reproduces the layer's effect"
            if len(weaker_way) > 1:
                found += f", the lowest of those {tried} to do so"
            found += ". It"
    controls = [f"{_moves(own, WHOLE_LAYER)} for the whole layer"]
    if kind == LEARNED:
        controls.append(f"{_moves(own, UNTRAINED, rank)} for the same fit with an untrained donor")
    controls.append(f"{_moves(own, RANDOM, rank)} for a random subspace")
    there = _rows(own, kind, rank).set_index("direction")
    both = " / ".join(share_with_interval(row, "transfer") for row in there.to_dict("records"))
    text = f"{opening}, {found} moves {both} of the gap (rescue / break), against "
    text += f"{listing(controls)}."
    if doubts := [doubt for doubt in there["doubt"].unique() if doubt]:
        text += f" That is no evidence, since the patched policy {', or '.join(doubts)}."
    for control, name in ((UNTRAINED, "The fit alone"), (RANDOM, "The random one")):
        shares = _rows(own, control, rank).set_index("direction")["transfer"]
        half = there["transfer"] / 2
        ways = [DIRECTION_NAMES[d] for d in shares.index if shares[d] >= half[d] > 0]
        if ways:
            text += f" {name} gives half of its {listing(ways)} or more."
    if kind == PCA:
        needed = shape.rank_for_variance
        text += f" It takes rank {needed} to pass 90% of the difference's variance."
    return text


def head_remarks(own: pd.DataFrame) -> list[Block]:
    rows = _rows(own, HEAD_ROWS)
    if not rows["reproduced"].any():
        return []
    both, rank = _moves(own, HEAD_ROWS), rows["rank"].iloc[0]
    text = (
        f"The action is read from {rank} of this layer's directions, which do as much without any "
        f"fit ({both}). So a rank of {rank} or more is no discovery here."
    )
    return [Block("text", text)]


def ranks_table(own: pd.DataFrame, sides: Sequence[str]) -> Block:
    rows = []
    for (name, rank), both in own.groupby(["subspace", "rank"], sort=False):
        cells = both.to_dict("records")
        shares = (share_with_interval(c, "transfer") + (" *" if c["doubt"] else "") for c in cells)
        rows.append((name, rank, percent(cells[0]["variance_captured"]), *shares))
    first, second = sides
    terms = {
        "rescue": f"the gap closed when {second} takes just those directions from {first}",
        "break": "the gap closed by the reverse",
    }
    terms |= {kind: words for kind, words in _KINDS.items() if kind in set(own["subspace"])}
    title = f"The gap in {own['readout'].iloc[0]} that each subspace carries"
    header = ("directions", "rank", "variance", "rescue [95%]", "break [95%]")
    return table(title, header, rows, terms | no_evidence(filter(None, own["doubt"])))


def in_view(own: pd.DataFrame, shape: Shape) -> pd.DataFrame:
    """The fitted subspaces and the whole layer, with the random control of just one rank."""
    fitted = own[~own["subspace"].isin(CONTROLS)]
    ranks = sorted(set(fitted["rank"]))
    rank = shape.rank_for_patch or ranks[-1]
    shown = {*ranks[:: -(-len(ranks) // MOST_RANKS)], rank}
    controls = _rows(own, WHOLE_LAYER), _rows(own, RANDOM, rank)
    return pd.concat([fitted[fitted["rank"].isin(shown)], *controls])


def draw_ranks(everything: pd.DataFrame, shapes: dict[str, Shape]) -> "Figure":
    """A panel for each protocol."""
    figure, all_axes = panels(len(shapes), height=3 + 1 / len(shapes))
    for axes, (protocol, shape) in zip(all_axes, sorted(shapes.items()), strict=True):
        own = everything[everything["protocol"] == protocol]
        chosen = own[~own["subspace"].isin(CONTROLS)]
        ranked = chosen[~chosen["subspace"].str.startswith("components")]
        chosen = ranked if len(ranked) else chosen
        for direction, colour in COLOURS.items():
            rows, controls = (t[t["direction"] == direction] for t in (chosen, own))
            way = DIRECTION_NAMES[direction]
            band(axes, rows["rank"], rows, "transfer", colour, label=way)
            for kind, (style, size) in _STYLES.items():
                if len(control := _rows(controls, kind).sort_values("rank")):
                    x, y = control["rank"], control["transfer"]
                    axes.plot(x, y, style, c=colour, ms=size, label=f"{way}, {kind}")
            whole = _rows(controls, WHOLE_LAYER)["transfer"].astype(float).iloc[0]
            axes.axhline(whole, color=colour, linewidth=0.6, label=f"{way}, whole layer")
        axes.plot(rows["rank"], rows["variance_captured"], "s--", c=GREY, label="variance held")
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        axes.set_xticks(rows["rank"], [str(rank) for rank in rows["rank"]])
        how = "live" if protocol == AUDITED else "replayed"
        title = f"Directions of {shape.layer}, from a {how} donor ({protocol})"
        if not shape.has_gap:
            title += ": too little gap, so the shares are noise"
        axes.set(title=title, xlabel="number of directions (rank)", ylabel="gap moved")
        axes.axhline(0, color=GREY, linewidth=0.6)
        # A very wide interval may leave the picture, rather than flatten the curves.
        (low, high), shares = axes.get_ylim(), own["transfer"]
        axes.set_ylim(max(low, min(-1, shares.min() - 0.1)), min(high, max(2, shares.max() + 0.1)))
        in_percent(axes.yaxis)
    legend_below(figure)
    return figure
