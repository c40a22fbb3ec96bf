"""The result of `subspace`: the gap that each rank carries, and the study's shape call."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from hookedmesa.analyses.patch.findings import STATUS_WORDS, TOO_SLIGHT
from hookedmesa.analyses.patch.view import COLOURS, no_evidence
from hookedmesa.analyses.subspace import (
    CONTROLS,
    HEAD_ROWS,
    LEARNED,
    METHODS,
    PCA,
    RANDOM,
    UNTRAINED,
    WHOLE_LAYER,
    Subspaces,
)
from hookedmesa.directions.basis import Basis, basis_to_bytes
from hookedmesa.mesa.patching.registered import (
    DESTRUCTIVE,
    MEANINGS,
    clears,
    is_destructive,
    moved,
    shape_call,
)
from hookedmesa.mesa.patching.tables import STUDY_READOUTS, judged_row
from hookedmesa.reports.canvas import GREY, Figures, band, in_percent, legend_below, panels
from hookedmesa.reports.document import (
    Block,
    as_detail,
    listing,
    meanings,
    percent,
    share_with_interval,
    table,
)
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.stats.audited import COUNTING, THRESHOLDS, TRANSFERRED, cell_status
from hookedmesa.stats.patching import AUDITED, DIRECTION_NAMES, Cell, Rules, Summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REPRODUCED_WITHIN = 0.05
MOST_VARIANCE = 0.9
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


def _shortfall(whole: Summary, rules: Rules, cells: list[Cell]) -> str | None:
    """Why the whole layer's two cells do not make it a locus, in the table's own figures."""
    figures = {cell: moved(whole, rules.readout, cell) for cell in cells}
    if whole.protocols() == [AUDITED]:
        statuses = {cell: cell_status(whole, rules, cell) for cell in figures}
        failed = {cell: STATUS_WORDS[s] for cell, s in statuses.items() if s != TRANSFERRED}
    else:
        failed = {cell: DESTRUCTIVE for cell in figures if is_destructive(whole, rules, cell)}
        if not failed and not any(clears(each[rules.readout]) for each in whole.cells.values()):
            return f"{' and '.join(figures.values())}, so neither passes the 80% bar"
    return "; ".join(f"{figures[cell]}, and {why}" for cell, why in failed.items()) or None


def judge(found: Subspaces, rules: Rules) -> tuple[list[dict[str, object]], Shape]:
    """A row for each candidate and direction, and the shape call."""
    whole, spread = found.runs[0].summary, found.spread
    # Any that follow the patched layer's two are the last hidden layer's.
    cells = list(found.runs[0].patched)[:2]

    def typical(summary: Summary) -> list[float]:
        """Where seeds are not paired, only the ratio of means has a meaning."""
        successes = (summary.cells[cell][rules.readout] for cell in cells)
        return [each.median if found.runs[0].paired else each.ratio for each in successes]

    def passes_audit(summary: Summary, cell: Cell) -> bool:
        """Where episodes are won or lost, the median is 1 as soon as half of the gap has moved."""
        part, layer = (each.cells[cell][rules.readout].ratio for each in (summary, whole))
        is_most = part >= min(THRESHOLDS.complete * layer, layer)
        return is_most and cell_status(summary, rules, cell) in COUNTING

    rows, reproduced = [], {}
    for candidate, measured in zip(found.candidates, found.runs, strict=True):
        summary = measured.summary
        counts = all(passes_audit(summary, cell) for cell in cells if cell.is_audited)
        both = zip(typical(summary), typical(whole), strict=True)
        works = counts and all(part >= layer - REPRODUCED_WITHIN for part, layer in both)
        rank = len(spread.mean) if candidate.basis is None else candidate.basis.rank
        if candidate.kind in METHODS:
            reproduced[rank] = works
        for cell in cells:
            basis = candidate.towards(cell.direction)
            variance = 1.0 if basis is None else float(spread.variance_shares(basis).sum())
            rows.append(
                {"subspace": candidate.kind, "rank": rank, "k_eff": rank}
                | {"variance_captured": variance, "reproduced": works}
                | judged_row(summary, rules, cell)
            )
    has_gap = bool(whole.baselines[rules.readout].has_gap)
    for_variance = spread.rank_holding(MOST_VARIANCE)
    shortfall = _shortfall(whole, rules, cells) if has_gap else None
    # The shape call is about principal components, whose variance it reads.
    is_called = has_gap and any(each.kind == PCA for each in found.candidates)
    call = shape_call(not shortfall, for_variance, reproduced) if is_called else None
    fewest = min((rank for rank, works in reproduced.items() if works), default=None)
    is_slight = found.runs[0].has_slight_gap(rules.readout)
    return rows, Shape(cells[0].layer, call, has_gap, for_variance, fewest, shortfall, is_slight)


def _doubt(row: Any) -> str:
    """Why a row's figure is no evidence, if it is none."""
    if row["protocol"] == AUDITED:
        return "" if row["counts"] else STATUS_WORDS.get(row["status"], "")
    return DESTRUCTIVE if row["destructive"] else ""


@dataclass(frozen=True, repr=False)
class SubspaceResult(Result):
    """`shapes` and `bases` are by protocol. Learned bases are also there as `PROTOCOL-rank-N`."""

    kind = "subspace"
    run: Run
    cells: pd.DataFrame
    controls: pd.DataFrame
    shapes: dict[str, Shape]
    bases: dict[str, Basis]
    sides: tuple[str, str]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"subspace.csv": self.cells, "subspace-controls.csv": self.controls}

    def findings(self) -> dict[str, object]:
        return {"shape": self.shapes, "controls": self.controls}

    def other_files(self) -> dict[str, bytes]:
        return {f"basis-{name}.safetensors": basis_to_bytes(b) for name, b in self.bases.items()}

    def _everything(self) -> pd.DataFrame:
        rows = pd.concat([self.cells, self.controls], ignore_index=True)
        return rows.assign(doubt=[_doubt(row) for row in rows.to_dict("records")])

    def describe(self) -> list[Block]:
        everything, settings = self._everything(), self.run.settings
        short, rest = list[Block](), list[Block]()
        for protocol, shape in sorted(self.shapes.items()):
            own = everything[everything["protocol"] == protocol]
            said = _sentence(protocol, shape, own)
            remarks = _head_remarks(own) if shape.has_gap and not shape.shortfall else []
            if not short:
                short = [Block("lead", said, terms=meanings(settings["readout"])), *remarks]
                if shape.has_gap:
                    in_view = ~own["subspace"].isin(CONTROLS) | own["subspace"].eq(WHOLE_LAYER)
                    short.append(_ranks_table(own[in_view], self.sides))
            if protocol != AUDITED and shape.call and settings["readout"] in STUDY_READOUTS:
                meaning = MEANINGS.get(shape.call, "the ranks tried show neither few nor many")
                call = f"The Mesa study's registered call is {shape.call}"
                short.append(Block("text", f"{call}: with replayed activations, {meaning}."))
            title = ": ".join(filter(None, (f"{protocol.title()} protocol", shape.call)))
            rest += [Block("heading", title), Block("text", said), *remarks]
            rest.append(_ranks_table(own, self.sides))
        legend = (
            "A subspace reproduces the layer's effect when, both ways, its median over seeds is at "
            "most 0.05 under the layer's; or its share of the gap, where episodes do not repeat. "
            f"In the audit it must also move {THRESHOLDS.complete:.0%} of what the layer moves. "
            f"Whatever was fitted used {settings['fit_seeds']} seeds from "
            f"{settings['fit_seed_start']}."
        )
        rest.append(Block("text", legend))
        return [*short, *as_detail(rest), *provenance(self.run, self.sides)]

    def figures(self) -> Figures:
        return {"subspace-ranks": lambda: _draw_ranks(self._everything(), self.shapes)}


def _rows(own: pd.DataFrame, kind: str, rank: int | None = None) -> pd.DataFrame:
    rows = own[own["subspace"] == kind]
    return rows if rank is None else rows[rows["rank"] == rank]


def _moves(own: pd.DataFrame, kind: str, rank: int | None = None) -> str:
    return " / ".join(map(percent, _rows(own, kind, rank)["transfer"]))


def _sentence(protocol: str, shape: Shape, own: pd.DataFrame) -> str:
    """From one protocol's rows: of the lowest rank that reproduces the layer, or else the best."""
    opening = f"At {shape.layer}"
    if protocol != AUDITED:
        opening += ", with recorded activations replayed"
    if shape.has_slight_gap:
        return f"The two policies differ on {own['readout'].iloc[0]}, {TOO_SLIGHT}"
    if not shape.has_gap:
        return (
            f"{opening}, there is no gap to place: on these seeds the two policies do not "
            f"measurably differ on {own['readout'].iloc[0]}. More seeds may show one."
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
            found = f"none of the ranks {tried} is shown to reproduce the layer's effect."
            found += f" The best, rank {rank},"
        else:
            found = f"{name} of rank {rank} reproduces the layer's effect"
            if protocol != AUDITED:
                found += " on the median seed"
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


def _head_remarks(own: pd.DataFrame) -> list[Block]:
    rows = _rows(own, HEAD_ROWS)
    if not rows["reproduced"].any():
        return []
    both, rank = _moves(own, HEAD_ROWS), rows["rank"].iloc[0]
    text = (
        f"The action is read from {rank} of this layer's directions, which do as much without any "
        f"fit ({both}). So a rank of {rank} or more is no discovery here."
    )
    return [Block("text", text)]


def _ranks_table(own: pd.DataFrame, sides: tuple[str, str]) -> Block:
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


def _draw_ranks(everything: pd.DataFrame, shapes: dict[str, Shape]) -> "Figure":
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
