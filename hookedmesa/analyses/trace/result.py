"""A map of site by time, and the circuit."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from hookedmesa.analyses.trace import pictures, wording
from hookedmesa.analyses.trace.bench import Loss
from hookedmesa.analyses.trace.scoring import CIRCUIT, UNKNOWN
from hookedmesa.analyses.trace.timing import MemoryEntry
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block, Suggestion, meanings
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Screening
from hookedmesa.stats.ratios import Estimate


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
    """

    kind = "trace"
    run: Run
    loss: Loss
    circuit: dict[str, list[int]]
    smallest_sets: dict[str, list[int] | None]
    cells: pd.DataFrame
    units: pd.DataFrame
    memory_entry: MemoryEntry | None
    replays: Sequence[Screening] = ()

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

    def _summary(self) -> list[str]:
        settings = self.run.settings
        said = [wording.loss(self.loss, str(settings["corruption"]), str(settings["readout"]))]
        if self.loss.is_clear:
            shares = self._of_circuit("restored"), self._of_circuit("control")
            said.append(wording.circuit(self.circuit, *shares, list(self.smallest_sets)))
        return said + ([] if self.memory_entry is None else [wording.entry(self.memory_entry)])

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"trace.csv": self.cells, "units.csv": self.units}

    def findings(self) -> dict[str, object]:
        found = self.memory_entry
        entry = found and (
            {"step": found.step} | found.before.columns("before") | found.after.columns("after")
        )
        return {
            "sentence": " ".join(self._summary()),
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
        blocks = [
            Block("lead", " ".join(self._summary()), terms=meanings(self.run.settings["readout"]))
        ]
        if self.loss.is_clear:
            blocks += wording.tables(self.cells, self.units, self.attribution_agreement)
        return [*blocks, *provenance(self.run)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        return [
            Suggestion(
                f"To see whether the policy needs those units of {site}",
                "ablate",
                options=("--layer", site, "--units", "+".join(map(str, units))),
            )
            for site, units in self.circuit.items()
            if len(units) <= wording.MOST_NAMED
        ][:1]

    def screenings(self) -> Sequence[Screening]:
        return self.replays

    def figures(self) -> Figures:
        if not self.loss.is_clear:
            return {}
        return {
            "trace": lambda: pictures.site_by_time(self.cells),
            "attribution": lambda: pictures.attribution(self.units),
        }
