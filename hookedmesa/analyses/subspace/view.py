"""Patch success against rank."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from hookedmesa.analyses.patch.wording import NO_EVIDENCE
from hookedmesa.analyses.subspace.choice import (
    CONTROLS,
    HEAD_ROWS,
    LEARNED,
    PCA,
    RANDOM,
    UNTRAINED,
    WHOLE_LAYER,
)
from hookedmesa.analyses.subspace.shape import Shape
from hookedmesa.registry import REGISTRY
from hookedmesa.reports.document import (
    Block,
    as_detail,
    meanings,
    percent,
    share_with_interval,
    table,
)
from hookedmesa.reports.run import Run
from hookedmesa.stats.patching import AUDITED

SHAPES = {
    "GG6b-shape-A": "a few directions carry the difference",
    "GG6b-shape-B": "the difference is spread over many directions",
    "GG6b-shape-C": "even the whole layer does not cleanly carry the difference",
    "inconclusive": "the ranks that were tried show neither a few directions nor many",
}
_KINDS = {
    PCA: "the principal components of the two policies' difference",
    HEAD_ROWS: "the directions that the last Linear layer reads",
}
MOST_RANKS = 8


def _opening(protocol: str, shape: Shape) -> str:
    return f"At {shape.layer}" + ", with recorded activations replayed" * (protocol != AUDITED)


def sentence(protocol: str, shape: Shape) -> str:
    opening = _opening(protocol, shape)
    if not shape.has_gap:
        return f"{opening}, there is nothing to find: the two policies do not measurably differ."
    if shape.shortfall is not None:
        return f"{opening}, {SHAPES[str(shape.call)]}. With all of it patched, {shape.shortfall}."
    rank = shape.rank_for_patch
    takes = "No rank that was tried" if rank is None else f"Rank {rank}"
    return (
        f"{opening}, {SHAPES[str(shape.call)]}. {takes} reproduces the layer's effect, and rank "
        f"{shape.rank_for_variance} holds 90% of the difference's variance."
    )


def _transfers(own: pd.DataFrame, kind: str, rank: int | None = None) -> "pd.Series[float]":
    rows = own[own["subspace"] == kind]
    return (rows if rank is None else rows[rows["rank"] == rank])["transfer"]


def learned_sentence(protocol: str, shape: Shape, own: pd.DataFrame) -> str:
    """Of the lowest rank that reproduces the patch, or else of the best. `own` is the table."""
    if not shape.has_gap:
        return sentence(protocol, shape)
    opening = _opening(protocol, shape)
    if shape.shortfall is not None:
        return (
            f"{opening}, even the whole layer does not cleanly carry the difference, so a learned "
            f"subspace says nothing of where it is. With all of it patched, {shape.shortfall}."
        )
    worse_way = own[own["subspace"] == LEARNED].groupby("rank")["transfer"].min()
    rank = (
        int(worse_way.index[int(worse_way.argmax())])
        if shape.rank_for_patch is None
        else shape.rank_for_patch
    )
    learned, untrained, random = (
        " / ".join(map(percent, _transfers(own, kind, rank)))
        for kind in (LEARNED, UNTRAINED, RANDOM)
    )
    found = (
        f"no learned subspace reproduces the layer's effect. The best, of rank {rank},"
        if shape.rank_for_patch is None
        else f"a learned subspace of rank {rank} reproduces the layer's effect. It"
    )
    text = (
        f"{opening}, {found} moves {learned} of the gap (rescue / break), against "
        f"{untrained} for the same fit with an untrained donor and {random} for a random subspace."
    )
    if _transfers(own, UNTRAINED, rank).mean() >= _transfers(own, LEARNED, rank).mean() / 2 > 0:
        text += " The fit alone gives half of that or more, so it shows little of the donor."
    return text


def _chosen_sentence(protocol: str, shape: Shape, own: pd.DataFrame) -> str:
    """For directions that the user chose. Of several ranks, it speaks of the highest."""
    chosen = own[~own["subspace"].isin(CONTROLS)].sort_values("rank").iloc[-1]
    part, whole = (
        " / ".join(map(percent, _transfers(own, *which)))
        for which in ((chosen["subspace"], chosen["rank"]), (WHOLE_LAYER,))
    )
    said = (
        f"{_opening(protocol, shape)}, patching {chosen['subspace']} (rank {chosen['rank']}) moves "
        f"{part} of the gap (rescue / break), against {whole} for the whole layer."
    )
    return said + " Even that does not cleanly carry the difference." * bool(shape.shortfall)


def _answer(protocol: str, shape: Shape, own: pd.DataFrame) -> str:
    if (own["subspace"] == LEARNED).any():
        return learned_sentence(protocol, shape, own)
    if shape.has_gap and shape.call is None:
        return _chosen_sentence(protocol, shape, own)
    return sentence(protocol, shape)


def _head_remarks(own: pd.DataFrame) -> list[Block]:
    ranks = own[(own["subspace"] == HEAD_ROWS) & own["reproduced"]]["rank"]
    if ranks.empty:
        return []
    both, rank = " / ".join(map(percent, _transfers(own, HEAD_ROWS))), ranks.iloc[0]
    text = (
        f"The action is read from {rank} of this layer's directions, which do as much without any "
        f"fit ({both}). So a rank of {rank} or more is no discovery here."
    )
    return [Block("text", text)]


def _share(cell: Any) -> str:
    is_void = cell.get("counts") is False or cell.get("destructive") is True
    return share_with_interval(cell, "transfer") + " *" * is_void


def _table(own: pd.DataFrame, title: str, sides: Sequence[str]) -> Block:
    rows = []
    for (name, rank), both in own.groupby(["subspace", "rank"], sort=False):
        cells = both.to_dict("records")
        rows.append((name, rank, percent(cells[0]["variance_captured"]), *map(_share, cells)))
    first, second = sides
    terms = {
        "rescue": f"the gap closed when {second} takes just those directions from {first}",
        "break": "the gap opened by the reverse",
    }
    terms |= {kind: words for kind, words in _KINDS.items() if kind in set(own["subspace"])}
    if any(str(cell).endswith("*") for row in rows for cell in row[3:]):
        terms["*"] = NO_EVIDENCE
    header = ("directions", "rank", "variance", "rescue [95%]", "break [95%]")
    return table(title, header, rows, terms)


def _in_view(own: pd.DataFrame, shape: Shape) -> pd.DataFrame:
    """The fitted subspaces and the whole layer, with the random control of just one rank."""
    random = own[own["subspace"] == RANDOM]["rank"]
    rank = shape.rank_for_patch or random.max()
    fitted = own[~own["subspace"].isin(CONTROLS)]
    ranks = sorted(set(fitted["rank"]))
    shown = {*ranks[:: -(-len(ranks) // MOST_RANKS) or 1], rank}
    controls = own[
        (own["subspace"] == WHOLE_LAYER) | ((own["subspace"] == RANDOM) & (own["rank"] == rank))
    ]
    return pd.concat([fitted[fitted["rank"].isin(shown)], controls])


def describe(
    everything: pd.DataFrame, shapes: dict[str, Shape], run: Run, sides: Sequence[str]
) -> list[Block]:
    settings, short, rest = run.settings, list[Block](), list[Block]()
    readout = str(settings["readout"])
    for protocol in sorted(shapes, key=lambda name: name != AUDITED):
        own, shape = everything[everything["protocol"] == protocol], shapes[protocol]
        said = _answer(protocol, shape, own)
        remarks = _head_remarks(own) if shape.has_gap else []
        title = f"The gap in {readout} that each subspace carries"
        if not short:
            short = [Block("lead", said, terms=meanings(readout)), *remarks]
            short += [_table(_in_view(own, shape), title, sides)] * shape.has_gap
        if protocol != AUDITED and shape.call and readout in REGISTRY.readout_columns:
            call = f"The Mesa study's registered call is {shape.call}: with replayed activations,"
            short.append(Block("text", f"{call} {SHAPES[shape.call]}."))
        heading = f"{protocol.title()} protocol" + f": {shape.call}" * bool(shape.call)
        rest += [
            Block("heading", heading),
            Block("text", said),
            *remarks,
            _table(own, title, sides),
        ]
    legend = (
        "A subspace reproduces the layer's effect when both medians over seeds are within 0.05 of "
        f"the layer's. Directions were fitted on {settings['fit_seeds']} seeds from "
        f"{settings['fit_seed_start']}."
    )
    return [*short, *as_detail([*rest, Block("text", legend)])]
