"""One pair's patching: the audited answer first, and the registered one beside it."""

from typing import TYPE_CHECKING, Any

import pandas as pd

from hookedmesa.analyses.patch.calls import Call
from hookedmesa.analyses.patch.columns import Columns
from hookedmesa.analyses.patch.findings import PatchFindings
from hookedmesa.analyses.patch.wording import DIRECTION_NAMES, direction_sentence
from hookedmesa.reports.canvas import BLUE, GREY, ORANGE, Figures, band, panels
from hookedmesa.reports.document import Block, number, table, with_interval
from hookedmesa.stats.audited import COUNTING, HEAD
from hookedmesa.stats.patching import BREAK, REGISTERED, RESCUE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DESTRUCTIVE_TEST = {
    "blind": "The destructive test is blind here: its band covers the whole range of {}.",
    "not tested": "The destructive test was not tested: the table has no columns for {}.",
}


def _recurs(call: Call[Any] | None) -> list[Block]:
    parts = {} if call is None else call.recurrence
    shares = [f"{p} {share:.0%}" for p, share in parts.items() if call and getattr(call.verdict, p)]
    text = f"Recurs when the seeds are resampled: {', '.join(shares)}."
    return [Block("text", text)] * bool(shares)


def _comparison(result: PatchFindings) -> Block:
    first, second = result.sides
    baseline, readout = result.summary.baselines[result.rules.readout], result.rules.readout
    means = f" ({first} {number(baseline.protected, 3)}, {second} {number(baseline.collapsed, 3)})"
    seeds = f", over {len(result.measured.seeds)} seeds" if result.measured else ""
    return Block(
        "text",
        f"{result.name}, judged on {readout}{means * pd.notna(baseline.protected)}{seeds}. "
        f"Rescue patches {first} into {second}; break is the reverse.",
    )


def _matching_note(matching: pd.DataFrame, loci: list[str | None]) -> Block:
    best = matching[matching["matching"] == 1]
    layers = ", ".join(f"{row.layer} {row.similarity:.2f}" for row in best.itertuples())
    rivals = f" {len(loci)} matchings were run; their loci: {', '.join(n or 'none' for n in loci)}."
    return Block(
        "note", f"Matched units' weights agree (cosine) by: {layers}.{rivals * (len(loci) > 1)}"
    )


def _audited(result: PatchFindings) -> list[Block]:
    verdict, profile = result.audited, result.profile
    assert verdict is not None and profile is not None
    blocks = [
        Block(
            "heading",
            f"Audited protocol: {verdict.call}" + f", {verdict.locus}" * bool(verdict.locus),
        )
    ]
    if verdict.call == "no-gap":
        return blocks
    for direction, name in DIRECTION_NAMES.items():
        sentence = direction_sentence(verdict, result.summary, result.rules, direction)
        blocks.append(Block("text", f"{name.title()}: {sentence}"))
    rows = [
        (
            DIRECTION_NAMES[row["direction"]],
            row["layer"],
            number(1) if row["layer"] == HEAD else with_interval(row, "transfer"),
            number(row["share"]),
            ""
            if row["layer"] == HEAD
            else row["status"] + " (does not count)" * (row["status"] not in COUNTING),
        )
        for row in profile[profile["layer"] != "input"].to_dict("records")
    ]
    blocks += _recurs(result.audited_call)
    title = "Transfer with a live donor and matched units: 0 is the recipient, 1 the donor"
    blocks.append(table(title, ("direction", "layer", "transfer [95%]", "adds", "status"), rows))
    if "matching" in result.extras:
        blocks.append(_matching_note(result.extras["matching"], verdict.loci_by_matching))
    return blocks


def _registered(result: PatchFindings) -> list[Block]:
    verdict, call = result.registered, result.registered_call
    assert verdict is not None and call is not None
    blocks = [
        Block(
            "heading",
            f"Registered protocol: {verdict.call or 'no call'}"
            + f", {verdict.locus}" * bool(verdict.locus),
        )
    ]
    if result.audited is not None:
        blocks.append(Block("text", call.sentence))
    if verdict.withheld == "no-gap":
        return blocks
    blocks += _recurs(call)
    blocks.append(Block("text", f"Minimal patch: {verdict.minimal_patch or 'none'}."))
    cells = result.cells[result.cells["protocol"] == REGISTERED]
    mean, median, _ = Columns.of(result.rules.readout).statistics
    main = Columns.of(result.rules.main_readout)
    # A pair of whole layers repeats its deeper layer, unless the table came from elsewhere.
    deeper = cells.assign(layer=cells["layer"].str.rpartition("+")[2])
    shown = cells[~deeper.duplicated(["layer", "direction", mean])]
    rows = [
        (
            DIRECTION_NAMES[row["direction"]],
            row["layer"],
            number(row[mean]),
            number(row[median]),
            with_interval(row, "transfer"),
            number(row.get(main.mean("patched"))),
            "destructive" if row["destructive"] else "clears" if row["clears_p4"] else "",
        )
        for row in shown.sort_values("direction", ascending=False, kind="stable").to_dict("records")
    ]
    header = ("direction", "layer", "mean", "median", "ratio of means", main.label, "")
    blocks.append(table("Patch success with a replayed donor", header, rows))
    if len(shown) < len(cells):
        blocks.append(Block("note", "Each consecutive pair of layers equals its deeper layer."))
    if verdict.destructive_test in _DESTRUCTIVE_TEST:
        blocks.append(
            Block(
                "note",
                _DESTRUCTIVE_TEST[verdict.destructive_test].format(result.rules.main_readout),
            )
        )
    return blocks


def _controls(controls: pd.DataFrame, cka: pd.DataFrame, main: Columns) -> list[Block]:
    rows = []
    for (control, layer), both in controls.groupby(["control", "layer"], sort=False):
        values = [*both["transfer"], *both[main.mean("patched")]]
        rows.append((control, layer, *map(number, values[:2]), " / ".join(map(number, values[2:]))))
    same_depth = cka[cka["protected_layer"] == cka["collapsed_layer"]]
    similarity = ", ".join(
        f"{row.protected_layer} {row.cka:.2f}" for row in same_depth.itertuples()
    )
    return [
        Block("heading", "Controls"),
        table(
            "Transfer under each control",
            ("control", "layer", "rescue", "break", main.label),
            rows,
        ),
        Block(
            "note",
            "The two matched self-patches should give 0. The replayed one and the untrained donor "
            "show what a wrecked agent scores. A ridge stitch near 0 means that the donor's layer "
            "still holds what the recipient needs; it never shows a locus.",
        ),
        Block("text", f"Linear CKA between the two policies: {similarity}."),
    ]


def _opening(result: PatchFindings) -> list[Block]:
    """What was found comes first, and why no layer is named comes after it."""
    call, explanation = result.audited_call or result.registered_call, result.explanation
    assert call is not None
    if explanation is not None:
        layers = [Block("heading", "Layer by layer"), Block("text", call.sentence)]
        return [Block("lead", explanation.sentence), *explanation.evidence(), *layers]
    swaps = result.weights.found if result.weights else []
    lead = [call.sentence, *(f"Swapping weights: {f.sentence}" for f in swaps if f.confirmed)]
    return [
        Block("lead", " ".join(lead)),
        *(Block("text", f.sentence) for f in swaps if not f.confirmed),
    ]


def describe(result: PatchFindings) -> list[Block]:
    blocks = _opening(result)
    if result.summary.cells:
        blocks.append(_comparison(result))
    if result.profile is not None:
        blocks += _audited(result)
    if result.registered is not None:
        blocks += _registered(result)
    if result.audited is None and result.registered and result.registered.locus:
        blocks.append(Block("note", "This call is not audited; replay can name the wrong layer."))
    if result.disagreement:
        blocks += [
            Block("heading", "Why the protocols disagree"),
            Block("text", result.disagreement),
        ]
    if "controls" in result.extras:
        blocks += _controls(
            result.extras["controls"], result.extras["cka"], Columns.of(result.rules.main_readout)
        )
    return blocks


def draw_profile(result: PatchFindings) -> "Figure":
    figure, (axes,) = panels(width=7)
    places = ["input", *result.rules.hidden_layers, HEAD]
    cells = result.cells[result.cells["layer"].isin(places)]
    for direction, colour in ((RESCUE, BLUE), (BREAK, ORANGE)):
        name = DIRECTION_NAMES[direction]
        if result.profile is not None:
            rows = result.profile[result.profile["direction"] == direction]
            band(axes, range(len(places)), rows, "transfer", colour, label=f"{name}, audited")
            void = rows[rows["status"].notna() & ~rows["status"].isin(COUNTING)]
            label = "does not count" if len(void) and direction == BREAK else None
            axes.scatter(
                void["layer"].map(places.index),
                void["transfer"],
                90,
                "black",
                marker="x",
                label=label,
                zorder=3,
            )
        replayed = cells[(cells["protocol"] == REGISTERED) & (cells["direction"] == direction)]
        if len(replayed):
            x = replayed["layer"].map(places.index)
            axes.plot(
                x, replayed["transfer"], ":", color=colour, marker=".", label=f"{name}, registered"
            )
    for level in (0, 1):
        axes.axhline(level, color=GREY, linewidth=0.6)
    axes.set_xticks(range(len(places)), places)
    axes.set(title=result.name, ylabel=f"transfer of {result.rules.readout}")
    figure.legend(loc="outside right upper")
    return figure


def figures(result: PatchFindings) -> Figures:
    profile: Figures = {"profile": lambda: draw_profile(result)} if result.summary.cells else {}
    explained = result.explanation or result.weights
    return profile | result.pictures | (explained.figures() if explained else {})
