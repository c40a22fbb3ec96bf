"""The result of patching one pair, or several."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from hookedmesa.analyses.patch import answer, pictures, pooled_view, view
from hookedmesa.analyses.patch.columns import AGGREGATE_FILE, PER_SEED_FILE
from hookedmesa.analyses.patch.findings import PatchFindings
from hookedmesa.analyses.patch.tables import per_seed_table
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block, Suggestion
from hookedmesa.reports.json_text import json_text
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Screening
from hookedmesa.stats.bootstrap import mean_over_pairs
from hookedmesa.stats.patching import AUDITED, REGISTERED, Cell

MINIMAL_PATCH_FILE = "reports/minimal-patch-summary.json"
EXPLANATIONS_FILE = "explanations.json"


def _explanations_file(pairs: Sequence[PatchFindings]) -> dict[str, bytes]:
    found = {p.name: p.explanations() for p in pairs if p.explanation or p.weights}
    return {EXPLANATIONS_FILE: json_text(found).encode()} if found else {}


class PatchResult(PatchFindings, Result):
    """In which layer two policies differ.

    Attributes:
        audited: An `AuditedVerdict`, or None if that protocol was not run.
        registered: A `RegisteredVerdict`, likewise.
        explanation: What `diff` found, if no layer is named.
        weights: What swapping weights found, if a layer is named and the two are of one lineage.
    """

    kind = "patch"

    def _for_each_condition(self, table: pd.DataFrame) -> pd.DataFrame:
        copies = [table.assign(pair=self.name, condition=name) for name in self.conditions]
        return pd.concat(copies, ignore_index=True)[["pair", "condition", *table.columns]]

    def to_frame(self) -> pd.DataFrame:
        return self._for_each_condition(self.cells)

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {AGGREGATE_FILE: self.to_frame()}
        if self.measured is not None and self.measured.patched:
            tables[PER_SEED_FILE] = self._for_each_condition(per_seed_table(self.measured))
        explained = self.explanation or self.weights
        found = explained.to_frame() if explained else None
        for name, table in (
            {"audited-profile": self.profile, "findings": found} | self.extras
        ).items():
            if table is not None:
                tables[f"{name}.csv"] = table.assign(pair=self.name)[["pair", *table.columns]]
        return tables

    def about(self) -> dict[str, object]:
        return self.run.to_json() | {"pairs": [self.about_pair()]}

    def findings(self) -> dict[str, object]:
        return {"readout": self.rules.readout, **self.calls(), **self.extras}

    def other_files(self) -> dict[str, bytes]:
        return {MINIMAL_PATCH_FILE: json_text(self.minimal_patch()).encode()} | _explanations_file(
            [self]
        )

    def describe(self) -> list[Block]:
        scope = Block("note", "A verdict concerns this one pair, on these seeds.", detail=True)
        return [*view.describe(self), *view.notes(self.run, self.sides), scope]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        return list(answer.suggestions(self))

    def screenings(self) -> Sequence[Screening]:
        return self.explanation.replays if self.explanation else self.replays

    def figures(self) -> Figures:
        return pictures.figures(self)


@dataclass(repr=False)
class PooledPatchResult(Result):
    """Several pairs. Those with the same layers and readout, and with a gap, are pooled."""

    kind = "pooled_patch"
    pairs: list[PatchResult]

    def __post_init__(self) -> None:
        self.run = Run.joined(pair.run for pair in self.pairs)

    @cached_property
    def pooled(self) -> pd.DataFrame:
        groups: dict[tuple[str, str, Cell], list[np.ndarray]] = {}
        for pair in self.pairs:
            readout, layers = pair.rules.readout, " ".join(pair.rules.hidden_layers)
            if pair.measured is not None and pair.summary.baselines[readout].has_gap:
                for cell, draws in pair.measured.draws.items():
                    if cell.protocol in (REGISTERED, AUDITED):
                        groups.setdefault((layers, readout, cell), []).append(draws[readout][:, 2])
        rows = [
            (layers, readout, *cell, len(draws), *mean_over_pairs(np.stack(draws)))
            for (layers, readout, cell), draws in groups.items()
        ]
        numbers = ["n_pairs", "transfer", "transfer_low", "transfer_high"]
        return pd.DataFrame(rows, columns=["hidden_layers", "readout", *Cell._fields, *numbers])

    def shared_call(self, protocol: str) -> dict[str, str | None] | None:
        """What every pair gives. Where they differ, the call is `mixed` and the rest None."""
        verdicts = [getattr(pair, protocol) for pair in self.pairs]
        if None in verdicts:
            return None
        shared = {}
        for part in ("call", "locus", *["mech"] * (protocol == REGISTERED)):
            answers = {getattr(verdict, part) for verdict in verdicts}
            shared[part] = answers.pop() if len(answers) == 1 else {"call": "mixed"}.get(part)
        return shared

    def joined_tables(self) -> dict[str, pd.DataFrame]:
        each = [pair.tables() for pair in self.pairs]
        names = dict.fromkeys(name for tables in each for name in tables)
        parts = {name: [tables[name] for tables in each if name in tables] for name in names}
        return {
            name: pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)
            for name, tables in parts.items()
        }

    def tables(self) -> dict[str, pd.DataFrame]:
        return self.joined_tables() | {"pooled.csv": self.pooled}

    def about(self) -> dict[str, object]:
        return self.run.to_json() | {"pairs": [pair.about_pair() for pair in self.pairs]}

    def findings(self) -> dict[str, object]:
        each = [pair.about_pair() | pair.findings() for pair in self.pairs]
        shared = {protocol: self.shared_call(protocol) for protocol in (AUDITED, REGISTERED)}
        return {**shared, "pairs": each, "pooled": self.pooled}

    def other_files(self) -> dict[str, bytes]:
        summaries = {"pairs": [pair.minimal_patch() for pair in self.pairs]}
        return {MINIMAL_PATCH_FILE: json_text(summaries).encode()} | _explanations_file(self.pairs)

    def describe(self) -> list[Block]:
        blocks = pooled_view.describe(self.pairs, self.pooled)
        return [*blocks, *view.notes(self.run)]

    def screenings(self) -> Sequence[Screening]:
        return [each for pair in self.pairs for each in pair.screenings()]

    def figures(self) -> Figures:
        return pooled_view.figures(self.pairs)
