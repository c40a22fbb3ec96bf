"""A trace in sentences and tables."""

import math
from collections.abc import Mapping, Sequence

import pandas as pd

from hookedmesa.analyses.trace.bench import Loss
from hookedmesa.analyses.trace.scoring import CIRCUIT, WHOLE
from hookedmesa.analyses.trace.search import ENOUGH, OVERSHOOT
from hookedmesa.analyses.trace.timing import MemoryEntry
from hookedmesa.reports.document import (
    Block,
    as_detail,
    number,
    share_with_interval,
    table,
    with_interval,
)
from hookedmesa.stats.ratios import Estimate

MOST_NAMED, MOST_COLUMNS = 24, 8


def _change(estimate: Estimate) -> str:
    return with_interval(estimate.columns("change"), "change", 3)


def _said(estimate: Estimate) -> str:
    return share_with_interval(estimate.columns("share"), "share")


def loss(found: Loss, corruption: str, readout: str) -> str:
    change = _change(found.change)
    if found.is_clear:
        return (
            f"With {corruption}, {readout} goes from {number(found.clean, 3)} to "
            f"{number(found.corrupted, 3)}, a change of {change}."
        )
    return (
        f"With {corruption}, there is no clear loss to trace: {readout} changes by {change} from "
        f"{number(found.clean, 3)}, and by {_change(found.fitting_change)} on the seeds of the "
        "search. More seeds, another readout or a stronger corruption may show one."
    )


def circuit(
    units: Mapping[str, Sequence[int]], restored: Estimate, control: Estimate, sites: Sequence[str]
) -> str:
    if not units:
        return f"No set of units at {', '.join(sites)} was found to restore {ENOUGH:.0%} of that."
    named = " and ".join(
        f"unit{'s' * (len(members) > 1)} {', '.join(map(str, members))} of {site}"
        if len(members) <= MOST_NAMED
        else f"{len(members)} units of {site}"
        for site, members in units.items()
    )
    said = (
        f"Restoring {named} undoes {_said(restored)} of that, against {_said(control)} for the "
        "median random set of the same size."
    )
    if not ENOUGH <= restored.value <= OVERSHOOT:
        miss = f"falls short of {ENOUGH:.0%}" if restored.value < ENOUGH else "overshoots"
        said += f" The set passed on the seeds that chose it, but {miss} on these."
    if not control.high < restored.low:
        said += " It is not clearly better than they are, so these units are not singled out."
    return said


def entry(found: MemoryEntry) -> str:
    return (
        f"The input enters memory at step {found.step}: restoring the memory that enters each step "
        f"up to {found.step} undoes {_said(found.before)}, and up to {found.step + 1}, "
        f"{_said(found.after)}."
    )


def by_window(cells: pd.DataFrame) -> pd.DataFrame:
    """The map: a row for each target that has windows, and a column for each span of steps."""
    labelled = cells.assign(label=cells["site"] + ", " + cells["target"])
    grid = labelled.pivot(index="label", columns="steps", values="restored")
    return grid.reindex(labelled["label"].unique(), columns=labelled["steps"].unique()).dropna()


def _unit_tables(units: pd.DataFrame, agreement: float) -> list[Block]:
    tried = units.dropna(subset="alone")
    tried = tried.sort_values(["in_circuit", "attribution"], ascending=False, kind="stable")
    rows = [
        (
            f"{row['site']} unit {row['unit']}",
            "yes" if row["in_circuit"] else "",
            number(row["attribution"]),
            with_interval(row, "alone"),
            with_interval(row, "without"),
        )
        for row in tried.to_dict("records")
    ]
    header = ("unit", "in circuit", "attribution", "restored alone", "circuit without it")
    verdict = "undefined" if math.isnan(agreement) else number(agreement)
    note = (
        f"The rank correlation of attribution with what these {len(rows)} units restore alone is "
        f"{verdict}. Units that act only together have attribution, but restore little alone."
    )
    terms = {"attribution": "a quick guess, from gradients, of the share that the unit restores"}
    return [table("Single units", header, rows, terms), Block("text", note)]


def tables(cells: pd.DataFrame, units: pd.DataFrame, agreement: float) -> list[Block]:
    whole = cells[cells["steps"] == "all"].to_dict("records")
    # The circuit is usually one site's smallest set, which then needs no row of its own.
    same = {(c["site"], c["size"], c["restored"]) for c in whole if c["target"] == CIRCUIT}
    rows = [
        (
            c["site"],
            c["target"],
            c["size"],
            *(share_with_interval(c, k) for k in ("restored", "control")),
        )
        for c in whole
        if c["target"] in (CIRCUIT, WHOLE) or (c["site"], c["size"], c["restored"]) not in same
    ]
    header = ("layer", "restored", "units", "loss undone [95%]", "random units [95%]")
    terms = {
        "restored": "given the values that they would have on the uncorrupted input",
        CIRCUIT: f"the fewest units found that undo {ENOUGH:.0%} of the loss",
        WHOLE: "always 100% for a layer that everything passes through",
    }
    evidence = table("Tested on seeds that did not choose the units", header, rows, terms)
    blocks = []
    grid = by_window(cells).drop(columns="all")
    for first in range(0, grid.shape[1], MOST_COLUMNS):
        part = grid.iloc[:, first : first + MOST_COLUMNS]
        lines = [(label, *map(number, values)) for label, *values in part.itertuples()]
        blocks.append(table("Restored in these steps only", ("", *part.columns), lines))
    return [evidence, *as_detail([*blocks, *_unit_tables(units, agreement)])]
