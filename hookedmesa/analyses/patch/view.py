"""One pair's patching: the short answer, then each protocol in full."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from hookedmesa.analyses.patch import answer
from hookedmesa.analyses.patch.calls import Call
from hookedmesa.analyses.patch.columns import Columns
from hookedmesa.analyses.patch.findings import PatchFindings
from hookedmesa.analyses.patch.wording import DIRECTION_NAMES, STATUS_WORDS, direction_sentence
from hookedmesa.reports.document import Block, as_detail, number, percent, table, with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.run import Run
from hookedmesa.stats.audited import COUNTING, HEAD, TRANSFERRED
from hookedmesa.stats.patching import REGISTERED

_STATUSES = {status: f"the patched policy {words}" for status, words in STATUS_WORDS.items()} | {
    TRANSFERRED: "the patched policy scores and acts like the donor"
}
_REPLAY_TERMS = {
    "mean, median": "of each seed's own share of its gap. A seed with almost no gap can have a "
    "huge share, which pulls the mean far from the median",
    "ratio of means": "the share of the mean gap that is moved; the steadiest of the three",
    "clears": "all three are 0.8 or more",
    "destructive": "the patched policy scores well outside the range of the two policies",
}
_DESTRUCTIVE_TEST = {
    "blind": "The destructive test is blind here: its band covers the whole range of {}.",
    "not tested": "The destructive test was not tested: the table has no columns for {}.",
}


def _recurs(call: Call[Any] | None) -> list[Block]:
    parts = {} if call is None else call.recurrence
    shares = [f"{p} {share:.0%}" for p, share in parts.items() if call and getattr(call.verdict, p)]
    text = f"Recurs when the seeds are resampled: {', '.join(shares)}."
    return [Block("text", text)] * bool(shares)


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
    used = {status: _STATUSES[status] for status in profile["status"] if status in _STATUSES}
    terms = {"adds": "the transfer less that of the layer before"} | used
    if any(status not in COUNTING for status in used):
        terms["does not count"] = "the figure is no evidence of where the difference is"
    header = ("direction", "layer", "transfer [95%]", "adds", "status")
    blocks.append(table(title, header, rows, terms))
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
    blocks.append(table("Patch success with a replayed donor", header, rows, _REPLAY_TERMS))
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


def _controls_at_one_layer(result: PatchFindings) -> Block:
    controls, hidden = result.extras["controls"], result.rules.hidden_layers
    locus = result.audited and result.audited.locus
    layer = locus if locus in hidden else hidden[-1]
    rows = [
        (control, *map(percent, both["transfer"]))
        for control, both in controls[controls["layer"] == layer].groupby("control", sort=False)
    ]
    terms = {
        "self": "a policy patched with its own activations; 0% unless they are replayed",
        "untrained donor": "what a wrecked agent scores",
        "ridge stitch": "near 0% if the donor's layer still holds what the recipient needs",
    }
    return table(f"Controls at {layer}", ("control", "rescue", "break"), rows, terms)


def describe(result: PatchFindings) -> list[Block]:
    short, blocks = answer.describe(result), list[Block]()
    if result.profile is not None:
        blocks += _audited(result)
    if result.registered is not None:
        blocks += _registered(result)
    if result.disagreement:
        blocks += [
            Block("heading", "Why the protocols disagree"),
            Block("text", result.disagreement),
        ]
    if "controls" in result.extras:
        short.append(_controls_at_one_layer(result))
        blocks += _controls(
            result.extras["controls"], result.extras["cka"], Columns.of(result.rules.main_readout)
        )
    return short + as_detail(blocks)


def notes(run: Run, sides: Sequence[str] | None = None) -> list[Block]:
    """That a condition was not run again, since it equals another, changes no figure."""
    blocks = provenance(run, sides)
    return [replace(b, detail=b.detail or "equals 'clean' exactly" in b.text) for b in blocks]
