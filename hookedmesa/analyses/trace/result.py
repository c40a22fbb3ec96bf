"""A map of site by time, and the circuit, in sentences, tables and figures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hookedmesa.analyses.effects import failure_text
from hookedmesa.analyses.trace.restoring import MOST_NAMED, Loss, MemoryEntry, units_text
from hookedmesa.analyses.trace.search import ENOUGH, OVERSHOOT
from hookedmesa.reports.canvas import Figures, in_percent, panels
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    amounts,
    as_detail,
    meanings,
    number,
    share_with_interval,
    table,
    with_interval,
)
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Replayable
from hookedmesa.stats.ratios import Estimate

if TYPE_CHECKING:
    from matplotlib.figure import Figure

UNKNOWN = Estimate(math.nan, math.nan, math.nan)
WHOLE, SMALLEST, CIRCUIT = "whole site", "smallest set", "circuit"
MOST_COLUMNS, MOST_LABELLED = 8, 10


def _said(estimate: Estimate) -> str:
    return share_with_interval(estimate.columns("share"), "share")


def _loss_text(found: Loss, corruption: object, readout: object) -> str:
    changes = found.change, found.fitting_change
    here, there = (with_interval(each.columns("change"), "change", 3) for each in changes)
    clean, corrupted = amounts(found.clean, found.corrupted)
    if found.is_clear:
        change = f"goes from {clean} to {corrupted}, a change of {here}"
        return f"With {corruption}, {readout} {change}."
    return (
        f"With {corruption}, there is no clear {found.word} to trace: {readout} changes by "
        f"{here} from {clean}, and by {there} on the seeds of the search. "
        "More seeds, another readout or a stronger corruption may show one."
    )


def _circuit_text(units: str, restored: Estimate, control: Estimate) -> str:
    said = (
        f"Restoring {units} undoes {_said(restored)} of that, against "
        f"{_said(control)} for the median random set of the same size."
    )
    if not ENOUGH <= restored.value <= OVERSHOOT:
        miss = f"falls short of {ENOUGH:.0%}" if restored.value < ENOUGH else "overshoots"
        said += f" The set passed on the seeds that chose it, but {miss} on these."
    if not control.high < restored.low:
        said += " It is not clearly better than they are, so these units are not singled out."
    return said


def _by_window(cells: pd.DataFrame) -> pd.DataFrame:
    """The map: a row for each target that has windows, and a column for each span of steps."""
    labelled = cells.assign(label=cells["site"] + ", " + cells["target"])
    grid = labelled.pivot(index="label", columns="steps", values="restored")
    return grid.reindex(labelled["label"].unique(), columns=labelled["steps"].unique()).dropna()


def _unit_tables(units: pd.DataFrame, agreement: float) -> list[Block]:
    tried = units.dropna(subset="alone")
    tried = tried.sort_values(["in_circuit", "attribution"], ascending=False, kind="stable")
    rows = []
    for row in tried.to_dict("records"):
        unit, inside = f"{row['site']} unit {row['unit']}", "yes" if row["in_circuit"] else ""
        shares = with_interval(row, "alone"), with_interval(row, "without")
        rows.append((unit, inside, number(row["attribution"]), *shares))
    header = ("unit", "in circuit", "attribution", "restored alone", "circuit without it")
    verdict = "undefined" if math.isnan(agreement) else number(agreement)
    note = (
        f"The rank correlation of attribution with what these {len(rows)} units restore alone is "
        f"{verdict}. Units that act only together have attribution, but restore little alone."
    )
    terms = {"attribution": "a quick guess, from gradients, of the share that the unit restores"}
    title = f"{len(rows)} of {len(units)} units, each restored alone"
    return [table(title, header, rows, terms), Block("text", note)]


def _tables(cells: pd.DataFrame, units: pd.DataFrame, agreement: float, word: str) -> list[Block]:
    whole = cells[cells["steps"] == "all"].to_dict("records")
    # The circuit is usually one site's smallest set, which then needs no row of its own.
    same = {(c["site"], c["size"], c["restored"]) for c in whole if c["target"] == CIRCUIT}
    rows = []
    for c in whole:
        if c["target"] != SMALLEST or (c["site"], c["size"], c["restored"]) not in same:
            shares = share_with_interval(c, "restored"), share_with_interval(c, "control")
            rows.append((c["site"], c["target"], c["size"], *shares))
    header = ("layer", "restored", "units", f"{word} undone [95%]", "random units [95%]")
    terms = {
        "restored": "given the values that they would have on the uncorrupted input",
        CIRCUIT: f"the fewest units found that undo {ENOUGH:.0%} of the {word}",
        WHOLE: "always 100% for a layer that everything passes through",
    }
    evidence = table("Tested on seeds that did not choose the units", header, rows, terms)
    blocks = []
    grid = _by_window(cells).drop(columns="all")
    for first in range(0, grid.shape[1], MOST_COLUMNS):
        part = grid.iloc[:, first : first + MOST_COLUMNS]
        lines = [(label, *map(number, values)) for label, *values in part.itertuples()]
        blocks.append(table("Restored in these steps only", ("", *part.columns), lines))
    return [evidence, *as_detail([*blocks, *_unit_tables(units, agreement)])]


def _draw_map(cells: pd.DataFrame) -> "Figure":
    grid = _by_window(cells)
    (rows, columns), shares = grid.shape, grid.to_numpy(float)
    title = "Where and when restoring units undoes the corruption"
    figure, [axes] = panels(height=2 + 0.35 * rows, title=title)
    image = axes.imshow(shares, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
    every = -(-columns // MOST_LABELLED)
    axes.set_xticks(range(0, columns, every), grid.columns[::every], rotation=45, ha="right")
    axes.set_yticks(range(rows), grid.index)
    axes.axvline(0.5, color="white", linewidth=3)
    axes.set(xlabel="steps at which it is restored")
    for (row, column), share in np.ndenumerate(shares) if every == 1 else ():
        colour = "white" if abs(share) > 0.6 else "black"
        text = f"{number(100 * share, 0)}%"
        axes.text(column, row, text, ha="center", va="center", color=colour, size=9)
    scale = figure.colorbar(image, ax=axes, label="share undone", location="bottom", shrink=0.6)
    in_percent(scale.ax.xaxis)
    return figure


@dataclass(frozen=True, repr=False)
class TraceResult(Result):
    """Shares run from 0, the corrupted policy's mean readout, to 1, the clean one's.

    Attributes:
        loss: What the corruption does to the readout.
        circuit: The smallest set of units found that restores 0.8 of the loss, by site. It is
            empty if there is no clear loss, or no such set.
        smallest_sets: The same within each site alone, or None.
        cells: The share that each site, set and direction restores, in all steps and by window.
        units: Each unit's attribution. Some have what they restore `alone`, and what the circuit
            restores `without` them.
        memory_entry: The step at which the input enters memory, if there is one such step.
        kinds: The sites whose units are heads or tokens, with which.
    """

    kind = "trace"
    run: Run
    loss: Loss
    circuit: dict[str, list[int]]
    smallest_sets: dict[str, list[int] | None]
    cells: pd.DataFrame
    units: pd.DataFrame
    memory_entry: MemoryEntry | None
    replays: Sequence[Replayable] = ()
    kinds: Mapping[str, str] = field(default_factory=dict)
    pictures: Figures = field(default_factory=dict)

    def _of_circuit(self, column: str) -> Estimate:
        if not self.circuit:
            return UNKNOWN
        row = self.cells[self.cells["target"] == CIRCUIT].iloc[0]
        return Estimate(*(float(row[name]) for name in UNKNOWN.columns(column)))

    @property
    def restored(self) -> float:
        """The share of the loss that the circuit restores, on seeds that did not choose it."""
        return self._of_circuit("restored").value

    @property
    def control(self) -> float:
        """The median share for random sets of the circuit's size."""
        return self._of_circuit("control").value

    @property
    def attribution_agreement(self) -> float:
        """Spearman's correlation of attribution with what units restore alone."""
        # Differences of rounding are no ranks.
        tried = self.units.dropna(subset="alone")[["attribution", "alone"]].astype(float).round(3)
        if len(tried) < 3 or (tried.nunique() < 2).any():
            return np.nan
        return float(tried["attribution"].rank().corr(tried["alone"].rank()))

    def _in_attention(self) -> Iterator[str]:
        """The fewest heads and the fewest tokens that do it, unless they are the circuit or all."""
        whole = self.cells[self.cells["target"] == WHOLE].groupby("site")["size"].first()
        rows = self.cells[self.cells["target"] == SMALLEST].sort_values("size", kind="stable")
        for kind in ("head", "token"):
            for row in rows.to_dict("records"):
                site, own = row["site"], self.smallest_sets[row["site"]] or []
                if self.kinds.get(site) == kind and len(own) < whole[site]:
                    if self.circuit != {site: own}:
                        yield (
                            f"By {kind}, restoring {units_text({site: own}, self.kinds)} undoes "
                            f"{share_with_interval(row, 'restored')} (at random, "
                            f"{share_with_interval(row, 'control')})."
                        )
                    break

    @property
    def sentence(self) -> str:
        settings, said = self.run.settings, []
        if self.loss.failed:
            said.append(failure_text("The corruption", self.loss.failed, settings["seeds"]))
        said.append(_loss_text(self.loss, settings["corruption"], settings["readout"]))
        if self.circuit:
            shares = self._of_circuit("restored"), self._of_circuit("control")
            said.append(_circuit_text(units_text(self.circuit, self.kinds), *shares))
        elif self.loss.is_clear:
            sites = ", ".join(self.smallest_sets)
            said.append(f"No set of units at {sites} was found to restore {ENOUGH:.0%} of that.")
        said += self._in_attention()
        if self.memory_entry is not None:
            step, before, after = self.memory_entry
            said.append(
                f"The input enters memory at step {step}: restoring the memory that enters each "
                f"step up to {step} undoes {_said(before)}, and up to {step + 1}, {_said(after)}."
            )
        return " ".join(said)

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"trace.csv": self.cells, "units.csv": self.units}

    def findings(self) -> dict[str, object]:
        found = self.memory_entry
        entry = found and (
            {"step": found.step} | found.before.columns("before") | found.after.columns("after")
        )
        return {
            "sentence": self.sentence,
            "clean": self.loss.clean,
            "corrupted": self.loss.corrupted,
            **self.loss.change.columns("change"),
            "circuit": self.circuit,
            **self._of_circuit("restored").columns("restored"),
            **self._of_circuit("control").columns("control"),
            "smallest_sets": self.smallest_sets,
            "memory_entry": entry,
            "attribution_agreement": self.attribution_agreement,
        }

    def describe(self) -> list[Block]:
        blocks = [Block("lead", self.sentence, terms=meanings(self.run.settings["readout"]))]
        if self.loss.is_clear:
            blocks += _tables(self.cells, self.units, self.attribution_agreement, self.loss.word)
        return [*blocks, *provenance(self.run)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        for site, units in self.circuit.items():
            if len(units) <= MOST_NAMED:
                purpose = f"To see whether the policy needs those units of {site}"
                options = ("--layer", site, "--units", "+".join(map(str, units)))
                return [Suggestion(purpose, "ablate", options=options)]
        return []

    def figures(self) -> Figures:
        drawn = {"trace": lambda: _draw_map(self.cells)} if self.loss.is_clear else {}
        return {**drawn, **self.pictures}
