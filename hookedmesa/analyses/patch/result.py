"""The result of patching one pair, or several. It imports no torch, so saved runs open quickly."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hookedmesa.analyses.patch import wording
from hookedmesa.analyses.patch.columns import AGGREGATE_FILE, PER_SEED_FILE
from hookedmesa.analyses.patch.tables import aggregate_table, per_seed_table, profile_table
from hookedmesa.reports.result import Result, json_text
from hookedmesa.stats.audited import AuditedVerdict, audited_verdict
from hookedmesa.stats.bootstrap import mean_over_pairs
from hookedmesa.stats.registered import RegisteredVerdict, registered_verdict
from hookedmesa.stats.sweep import (
    AUDITED,
    DIRECTIONS,
    REGISTERED,
    Cell,
    Measurements,
    Rules,
    Summary,
)

MINIMAL_PATCH_FILE = "reports/minimal-patch-summary.json"


@dataclass(repr=False)
class PatchResult(Result):
    """`measured` is None for a result that was read from an aggregate table alone."""

    kind = "patch"
    run: dict[str, Any]
    name: str
    sides: tuple[str, str]
    rules: Rules
    summary: Summary
    measured: Measurements | None
    conditions: list[str]
    # `matching`, `controls`, `cka` and `paths`, where the run has them.
    extras: dict[str, pd.DataFrame] = field(default_factory=dict)

    def __post_init__(self) -> None:
        about: dict[str, Any] = {
            "name": self.name,
            "sides": self.sides,
            "conditions": self.conditions,
        }
        about |= {"judged": list(self.summary.baselines), "protocols": self.summary.protocols()}
        self.run = self.run | {"pairs": [about | asdict(self.rules)]}

    @cached_property
    def registered(self) -> RegisteredVerdict | None:
        ran = REGISTERED in self.summary.protocols()
        return registered_verdict(self.summary, self.rules) if ran else None

    @cached_property
    def audited(self) -> AuditedVerdict | None:
        ran = AUDITED in self.summary.protocols()
        return audited_verdict(self.summary, self.rules) if ran else None

    @cached_property
    def profile(self) -> pd.DataFrame | None:
        return profile_table(self.summary, self.rules, self.measured) if self.audited else None

    @cached_property
    def cells(self) -> pd.DataFrame:
        """A row for each cell, once, whatever the conditions."""
        return aggregate_table(self.summary, self.rules, self.measured)

    def _recurrence(self, call: Callable[[Summary, Rules], Any], *names: str) -> dict[str, Any]:
        """How often each part of a call comes out the same when the seeds are resampled."""
        if self.measured is None:
            return {}
        original = call(self.summary, self.rules)
        others = [call(summary, self.rules) for summary in self.measured.resampled_summaries]
        return {
            f"{name}_recurrence": float(
                np.mean([getattr(other, name) == getattr(original, name) for other in others])
            )
            for name in names
        }

    @cached_property
    def calls(self) -> dict[str, Any]:
        calls: dict[str, Any] = dict.fromkeys(("audited", "registered", "disagreement"))
        if self.audited is not None:
            calls["audited"] = asdict(self.audited) | {
                "sentence": wording.audited_sentence(self.audited, self.summary, self.rules),
                **self._recurrence(audited_verdict, "call", "locus"),
                "profile": self.profile,
            }
        if self.registered is not None:
            calls["registered"] = asdict(self.registered) | {
                "sentence": wording.registered_sentence(self.registered, self.summary, self.rules),
                **self._recurrence(registered_verdict, "call", "locus", "mech"),
            }
        if self.audited is not None and self.registered is not None:
            calls["disagreement"] = wording.disagreement_sentence(
                self.audited, self.registered, self.rules
            )
        return calls

    def _for_each_condition(self, table: pd.DataFrame) -> pd.DataFrame:
        copies = [table.assign(pair=self.name, condition=name) for name in self.conditions]
        return pd.concat(copies, ignore_index=True)[["pair", "condition", *table.columns]]

    def to_frame(self) -> pd.DataFrame:
        return self._for_each_condition(self.cells)

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {AGGREGATE_FILE: self.to_frame()}
        if self.measured is not None:
            tables[PER_SEED_FILE] = self._for_each_condition(per_seed_table(self.measured))
        others = {"audited-profile": self.profile} | self.extras
        for name, table in others.items():
            if table is not None and name != "paths":
                tables[f"{name}.csv"] = table.assign(pair=self.name)[["pair", *table.columns]]
        return tables

    def findings(self) -> dict[str, Any]:
        extras = {name: table for name, table in self.extras.items() if name != "paths"}
        return {"readout": self.rules.readout} | self.calls | extras

    def minimal_patch(self) -> dict[str, Any]:
        """The registered protocol's smallest qualifying set of layers."""
        layers = self.registered.minimal_patch if self.registered else None
        found = layers not in (None, "distributed")
        success = None
        if layers is not None and found:
            cells = {d: self.summary.cells[Cell(REGISTERED, layers, d)] for d in DIRECTIONS}
            success = {d: cell[self.rules.readout]._asdict() for d, cell in cells.items()}
        sentences = {
            name: (self.calls[name] or {}).get("sentence") for name in (REGISTERED, AUDITED)
        }
        return {
            "pair": self.name,
            "readout": self.rules.readout,
            "minimal_patch": layers,
            "single_layer": layers if found and "+" not in str(layers) else None,
            "layer_pair": layers.split("+") if layers and "+" in layers else None,
            "patch_success": success,
            "claim": sentences[REGISTERED] or "The registered protocol was not run.",
            "audited_claim": sentences[AUDITED],
        }

    def other_files(self) -> dict[str, bytes]:
        return {MINIMAL_PATCH_FILE: json_text(self.minimal_patch()).encode()}


@dataclass(repr=False)
class PooledPatchResult(Result):
    """Several pairs. Those with the same layers and readout, and with a gap, are pooled."""

    kind = "pooled_patch"
    pairs: list[PatchResult]

    def __post_init__(self) -> None:
        runs = [pair.run for pair in self.pairs]
        policies = {json_text(policy): policy for run in runs for policy in run["policies"]}
        self.run = {
            "policies": list(policies.values()),
            "settings": runs[0]["settings"],
            "notes": list(dict.fromkeys(note for run in runs for note in run["notes"])),
            "pairs": [run["pairs"][0] for run in runs],
        }

    @cached_property
    def pooled(self) -> pd.DataFrame:
        groups: dict[tuple[str, str, Cell], list[Any]] = {}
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

    def shared_call(self, protocol: str) -> dict[str, Any] | None:
        """What every pair gives. Where they differ, the call is `mixed` and the rest None."""
        calls = [pair.calls[protocol] for pair in self.pairs]
        if None in calls:
            return None
        names = ("call", "locus", "mech") if protocol == REGISTERED else ("call", "locus")
        same = {name: len({call[name] for call in calls}) == 1 for name in names}
        return {n: calls[0][n] if same[n] else "mixed" if n == "call" else None for n in names}

    def joined_tables(self) -> dict[str, pd.DataFrame]:
        each = [pair.tables() for pair in self.pairs]
        names = dict.fromkeys(name for tables in each for name in tables)
        return {n: pd.concat([t[n] for t in each if n in t], ignore_index=True) for n in names}

    def tables(self) -> dict[str, pd.DataFrame]:
        return self.joined_tables() | {"pooled.csv": self.pooled}

    def findings(self) -> dict[str, Any]:
        each = [pair.run["pairs"][0] | pair.findings() for pair in self.pairs]
        shared = {protocol: self.shared_call(protocol) for protocol in (AUDITED, REGISTERED)}
        return shared | {"pairs": each, "pooled": self.pooled}

    def other_files(self) -> dict[str, bytes]:
        summaries = {"pairs": [pair.minimal_patch() for pair in self.pairs]}
        return {MINIMAL_PATCH_FILE: json_text(summaries).encode()}
