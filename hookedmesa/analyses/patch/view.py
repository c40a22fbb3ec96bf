"""What the audit of a pair prints and draws: the answer, one table, and then the details."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hookedmesa.analyses.patch.findings import (
    MOST_SIMULATED_SEEDS,
    STATUS_WORDS,
    Call,
    PatchFindings,
)
from hookedmesa.reports import canvas
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    amounts,
    as_detail,
    listing,
    meanings,
    number,
    share_with_interval,
    table,
    with_interval,
)
from hookedmesa.stats.audited import COUNTING, HEAD
from hookedmesa.stats.bootstrap import smallest_gap
from hookedmesa.stats.patching import AUDITED, BREAK, DIRECTION_NAMES, DIRECTIONS, RESCUE, Cell

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLOURS = {RESCUE: canvas.BLUE, BREAK: canvas.ORANGE}
# A patch can move many times the gap, which would flatten the rest of a picture.
LOWEST, HIGHEST = -2.0, 3.0
_CONTROL_TERMS = {
    "self": "a policy patched with its own activations; 0% unless they are replayed",
    "untrained donor": "what a donor that has learned nothing moves",
    "ridge stitch": "near 0% if the donor's layer still holds what the recipient needs; it never "
    "shows a locus",
}


def comparison(found: PatchFindings) -> Block:
    readout, (first, second) = found.rules.readout, found.sides
    ours, theirs, has_gap = found.summary.baselines[readout]
    text = f"Judged on {readout}"
    if found.name != f"{first} vs {second}":
        text += f" ({found.name})"
    if not math.isnan(ours):
        means = amounts(ours, theirs)
        text += f": {first} {means[0]}, {second} {means[1]}"
    text += f", over {found.summary.seeds} seeds." if found.summary.seeds else "."
    if found.measured and (failed := found.measured.failed(readout)):
        text += f" Episodes without a finite score are left out, on seeds {listing(failed)}."
    if has_gap and found.rules.better.get(readout, 0) * (ours - theirs) < 0:
        text += f" {second} is the better one, so here a rescue harms it and a break helps {first}."
    return Block("text", text, terms=meanings(readout))


def no_evidence(reasons: Iterable[str]) -> dict[str, str]:
    """What a star in a table means, if it has any."""
    listed = ", or ".join(dict.fromkeys(reasons))
    return {"*": f"no evidence: the patched policy {listed}"} if listed else {}


def layer_table(
    found: PatchFindings, protocol: str, marks: Mapping[Cell, str], terms: Mapping[str, str]
) -> list[Block]:
    """A row for each hidden layer that was patched. `terms` explain the `marks`."""
    summary, (first, second), rows = found.summary, found.sides, []
    for layer in found.rules.hidden_layers if found.has_gap else ():
        cells = [Cell(protocol, layer, direction) for direction in DIRECTIONS]
        if cells[0] in summary.cells:
            shares = {cell: summary.transfer(cell, found.rules.readout) for cell in cells}
            texts = (share_with_interval(shares[c], "transfer") + marks.get(c, "") for c in cells)
            rows.append((layer, *texts))
    how = "activations" if protocol == AUDITED else "recorded activations"
    ways = {
        "rescue": f"the gap closed when {second} plays on {first}'s {how} there",
        "break": f"the gap closed when {first} plays on {second}'s",
    }
    title = f"Rescue patches {first} into {second}, a layer at a time; break is the reverse"
    header = ("layer", *(f"{way} [95%]" if summary.seeds else way for way in ways))
    return [table(title, header, rows, {**ways, **terms})] if rows else []


def _gap_only_in_diff(found: PatchFindings) -> bool:
    """`diff` adds seeds as it needs them, and counts a gap however widely the seeds vary."""
    explained = found.explanation and found.explanation.call not in ("no-gap", "actions-differ")
    return bool(explained and found.audited and found.audited.call == "no-gap")


def _needs_more_seeds(found: PatchFindings) -> bool:
    """Whether patching would then see the gap that only `diff` found."""
    if not (found.explanation and found.measured and _gap_only_in_diff(found)):
        return False
    readout = found.rules.readout
    alone = np.array([found.measured.first[readout], found.measured.second[readout]])
    variances = alone.var(axis=1, ddof=1, where=np.isfinite(alone).all(axis=0))
    return bool(abs(found.explanation.gap.value) >= smallest_gap(variances))


def answer(found: PatchFindings) -> list[Block]:
    """What was found comes first, and why no layer is named comes after it."""
    call, explanation = found.audited_call, found.explanation
    assert call is not None
    statuses = {c: found.status(c) for c in found.summary.cells if c.protocol == AUDITED}
    void = {c: STATUS_WORDS[s] for c, s in statuses.items() if found.has_gap and s not in COUNTING}
    layers = layer_table(found, AUDITED, dict.fromkeys(void, " *"), no_evidence(void.values()))
    compared = [comparison(found)] if found.summary.cells else []
    if explanation is None:
        swaps = [
            Block("text", f"Swapping weights: {f.sentence}", detail=place > 0 or not f.confirmed)
            for place, f in enumerate(found.weights.found if found.weights else [])
        ]
        return [Block("lead", call.sentence), *compared, *layers, *swaps]
    evidence, said = explanation.evidence(), call.sentence
    if any(block.kind == "table" and not block.detail for block in evidence):
        layers = []
    if _needs_more_seeds(found):
        said = "No layer was judged, since the gap shows only over more seeds than were patched."
    elif _gap_only_in_diff(found):
        said = "No layer was judged: the gap is too small beside the spread between episodes."
    # Two answers of "no gap" say the same, unless one adds a readout to try.
    is_echo = explanation.call == call.verdict.call and not found.other_readouts
    why = Block("text", said, detail=is_echo)
    return [*explanation.answer(), *evidence, *layers, why, *as_detail(compared)]


def in_short(verdict: Any) -> str:
    if verdict is None:
        return "not run"
    return ", ".join(filter(None, (verdict.call or "no call", verdict.locus)))


def heading(protocol: str, call: Call[Any]) -> list[Block]:
    """A protocol's call, and how often each of its parts recurs."""
    verdict = call.verdict
    blocks = [Block("heading", f"{protocol.title()} protocol: {in_short(verdict)}")]
    shares = [f"{p} {share:.0%}" for p, share in call.recurrence.items() if getattr(verdict, p)]
    if shares:
        blocks.append(Block("text", f"Recurs when the seeds are resampled: {', '.join(shares)}."))
    return blocks


def details(found: PatchFindings) -> list[Block]:
    call, profile = found.audited_call, found.profile
    if call is None or profile is None:
        return []
    blocks = heading(AUDITED, call)
    if found.unpatched:
        left_out = f"Only {found.shown_layer} was patched, since no other could change the call."
        blocks.append(Block("text", f"{left_out} With --details, patch runs every layer."))
    if not found.has_gap:
        return blocks
    alone = (f"{DIRECTION_NAMES[d]} {n or 'none'}" for d, n in call.verdict.direction_loci.items())
    blocks.append(Block("text", f"The locus of each direction alone: {', '.join(alone)}."))
    rows, terms = [], {"adds": "the transfer less that of the layer before"}
    for row in profile[profile["layer"] != "input"].to_dict("records"):
        transfer, status = number(1), ""
        if row["layer"] != HEAD:
            transfer, status = with_interval(row, "transfer"), row["status"]
            terms[status] = f"the patched policy {STATUS_WORDS[status]}"
            if status not in COUNTING:
                status += " (does not count)"
                terms["does not count"] = "the figure is no evidence of where the difference is"
        way = DIRECTION_NAMES[row["direction"]]
        rows.append((way, row["layer"], transfer, number(row["share"]), status))
    title = "Transfer with a live donor and matched units: 0 is the recipient, 1 the donor"
    header = ("direction", "layer", "transfer [95%]", "adds", "status")
    blocks.append(table(title, header, rows, terms))
    if found.matching is not None:
        best = found.matching[found.matching["matching"] == 1]
        layers = ", ".join(f"{row.layer} {row.similarity:.2f}" for row in best.itertuples())
        note = f"Matched units' weights agree (cosine) by: {layers}."
        if len(loci := [locus or "none" for locus in call.verdict.loci_by_matching]) > 1:
            note += f" {len(loci)} matchings were run; their loci: {', '.join(loci)}."
        blocks.append(Block("note", note))
    return blocks


def controls(found: PatchFindings) -> list[Block]:
    """Those at the locus, or else at the last hidden layer; and then, as details, all."""
    if found.controls is None:
        return []
    alike = ", ".join(f"{a} {cka:.2f}" for (a, b), cka in found.cka.items() if a == b)
    similarity = Block("text", f"Linear CKA between the two policies: {alike}.", detail=True)
    if not found.has_gap:
        return [Block("note", "Without a gap, the controls' shares of it are noise."), similarity]
    summary, rules, rows = found.controls, found.rules, []
    for control, layer in dict.fromkeys(cell[:2] for cell in summary.cells):
        cells = [Cell(control, layer, direction) for direction in DIRECTIONS]
        shares = (summary.transfer(cell, rules.readout) for cell in cells)
        scores = amounts(*(summary.cells[cell][rules.main_readout].patched for cell in cells))
        texts = (share_with_interval(share, "transfer") for share in shares)
        rows.append((control, layer, *texts, " / ".join(scores)))
    shown, ways = found.shown_layer, ("rescue [95%]", "break [95%]")
    there = [(control, *shares) for control, layer, *shares, _ in rows if layer == shown]
    every = table("Every control", ("control", "layer", *ways, rules.main_readout), rows)
    return [
        table(f"Controls at {shown}", ("control", *ways), there, _CONTROL_TERMS),
        *as_detail([Block("heading", "Controls"), every, similarity]),
    ]


def suggestions(found: PatchFindings) -> Iterator[Suggestion]:
    call = found.audited_call
    if _needs_more_seeds(found) and found.summary.seeds:
        more = ("--seeds", str(min(4 * found.summary.seeds, MOST_SIMULATED_SEEDS)))
        yield Suggestion("To judge the layers on more seeds", "patch", (), more)
    elif others := found.other_readouts:
        yield Suggestion(f"They do differ on {others[0]}", "patch", (), ("--readout", others[0]))
    elif call is None:
        yield Suggestion("To audit this call", "patch", ())
    # A recording has no more seeds to give.
    elif call.seeds_needed and not (found.explanation or "agreement" in found.rules.readout):
        yield Suggestion("To settle the answer", "patch", (), ("--seeds", str(call.seeds_needed)))
    elif (locus := call.verdict.locus) not in (None, HEAD):
        purpose = f"To find how many directions of {locus} carry the difference"
        yield Suggestion(purpose, "subspace", (), ("--layer", str(locus)))


def pooled_tables(pooled: pd.DataFrame) -> list[Block]:
    """For the cells of `pooled_transfers` that several pairs have."""
    shared = pooled[(pooled["n_pairs"] > 1) & ~pooled["layer"].str.contains("+", regex=False)]
    ordered, blocks = shared.sort_values(["protocol", "direction"], ascending=[True, False]), []
    for (_, readout), group in ordered.groupby(["hidden_layers", "readout"], sort=False):
        named = group.replace({"direction": DIRECTION_NAMES}).to_dict("records")
        rows = [
            (r["protocol"], r["direction"], r["layer"], with_interval(r, "transfer"), r["n_pairs"])
            for r in named
        ]
        title = f"Mean transfer of {readout}; the interval resamples pairs, then episodes"
        header = ("protocol", "direction", "layer", "transfer [95%]", "pairs")
        blocks.append(table(title, header, rows))
    rule = "pairs with a gap, the same layers and readout, and each seed's results"
    if not blocks:
        return [Block("note", f"Nothing is pooled: that takes two {rule}.")]
    return [*blocks, Block("note", f"A mean is of all {rule}, even where a cell does not count.")]


def _draw_profile(found: PatchFindings) -> "Figure":
    title = f"{found.name}: how much of the gap each layer's activations carry"
    figure, (axes,) = canvas.panels(height=4.2, title=title)
    places, profile = ["input", *found.rules.hidden_layers, HEAD], found.profile
    replayed = [cell for cell in found.summary.cells if not cell.is_audited]
    for direction, sides in zip(DIRECTIONS, (found.sides, found.sides[::-1]), strict=True):
        name, colour = DIRECTION_NAMES[direction], COLOURS[direction]
        if profile is not None:
            rows, label = profile[profile["direction"] == direction], " into ".join(sides)
            # No line crosses the layers that were not patched.
            rows = rows.set_index("layer").reindex(places)
            canvas.band(
                axes, range(len(places)), rows, "transfer", colour, label=f" {name}: {label}"
            )
        own = [cell for cell in replayed if cell.direction == direction and cell.layer in places]
        if points := sorted((places.index(cell.layer), found.ratio(cell)) for cell in own):
            axes.plot(*np.transpose(points), ".:", color=colour, label=f" {name}, replayed")
    if profile is not None:
        void = profile[profile["status"].notna() & ~profile["status"].isin(COUNTING)]
        if len(void):
            x, label = void["layer"].map(places.index), "no evidence: unlike either policy"
            axes.scatter(x, void["transfer"], 90, "black", marker="x", label=label, zorder=3)
    for level in (0, 1):
        axes.axhline(level, color=canvas.GREY, linewidth=0.6)
    (low, high), label = axes.get_ylim(), f"gap in {found.rules.readout} moved"
    if low < LOWEST or high > HIGHEST:
        axes.set_yscale("symlog", linthresh=1, linscale=2)
        axes.autoscale(axis="y")
        low, high = axes.get_ylim()
        ticks = np.outer([-1, 1], [0, 1, 3, 10, 100, 1000]).ravel()
        axes.set_yticks(np.unique(ticks[(low <= ticks) & (ticks <= high)]))
        label += "\n(log scale past ±100%)"
    rotation, side = (40, "right") if len("".join(places)) > 48 else (0, "center")
    axes.set_xticks(range(len(places)), places, rotation=rotation, ha=side)
    axes.set(ylabel=label)
    canvas.in_percent(axes.yaxis)
    canvas.legend_below(figure)
    return figure


def _draw_readouts(found: PatchFindings) -> "Figure":
    """Without a gap, shares of it would be noise, so this shows the readout itself."""
    summary, readout = found.summary, found.rules.readout
    figure, (axes,) = canvas.panels(title=f"{found.name}: no gap in {readout} to judge layers by")
    protocol = summary.protocols()[0] if found.profile is None else AUDITED
    means = summary.baselines[readout][:2]
    both_ways = found.sides, found.sides[::-1]
    for direction, mean, sides in zip(DIRECTIONS, means, both_ways, strict=True):
        cells = (Cell(protocol, layer, direction) for layer in found.rules.hidden_layers)
        patched = {c.layer: summary.cells[c][readout].patched for c in cells if c in summary.cells}
        colour, label = COLOURS[direction], " into ".join(sides)
        axes.axhline(mean, color=colour, linewidth=0.8, label=f" {sides[0]} alone")
        axes.plot(list(patched), list(patched.values()), "o", color=colour, label=f" {label}")
    axes.set(xlabel="patched layer", ylabel=readout)
    canvas.span_at_least(axes, "y", np.nan_to_num(means[0]))
    canvas.legend_below(figure)
    return figure


def figures(found: PatchFindings) -> Figures:
    """The answer's picture comes first."""
    draw = partial(_draw_profile if found.has_gap else _draw_readouts, found)
    own: Figures = {"profile": draw} if found.summary.cells else {}
    if found.explanation:
        return found.explanation.figures() | own | found.pictures
    return own | found.pictures | (found.weights.figures() if found.weights else {})
