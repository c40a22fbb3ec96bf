"""What patching one pair found. It imports no torch, so saved runs open quickly."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pandas as pd

from hookedmesa.analyses.diff.result import DiffResult
from hookedmesa.analyses.patch import wording
from hookedmesa.analyses.patch.calls import Call, make_call
from hookedmesa.analyses.patch.tables import aggregate_table, profile_table
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Screening
from hookedmesa.stats.audited import AuditedVerdict, audited_verdict
from hookedmesa.stats.patching import (
    AUDITED,
    DIRECTIONS,
    REGISTERED,
    Cell,
    Measurements,
    Rules,
    Summary,
)
from hookedmesa.stats.registered import RegisteredVerdict, registered_verdict

EXPLANATIONS = ("explanation", "weights")


@dataclass(frozen=True, repr=False)
class PatchFindings:
    """
    Attributes:
        measured: None for a result that was read from an aggregate table alone.
        extras: The tables `matching`, `controls` and `cka`, where the run has them.
        pictures: Of episodes, where the environment can draw them.
        unmatched: Why the audit could not be run, if the two networks' units do not line up.
        explanation: What `diff` found, if no layer is named.
        weights: What swapping weights found, if a layer is named and the two are of one lineage.
        replays: What the viewer shows, unless there is an `explanation`.
    """

    run: Run
    name: str
    sides: tuple[str, str]
    rules: Rules
    summary: Summary
    measured: Measurements | None
    conditions: list[str]
    extras: dict[str, pd.DataFrame] = field(default_factory=dict)
    pictures: Figures = field(default_factory=dict)
    unmatched: str | None = None
    explanation: DiffResult | None = None
    weights: DiffResult | None = None
    replays: Sequence[Screening] = ()

    @cached_property
    def registered(self) -> RegisteredVerdict | None:
        ran = REGISTERED in self.summary.protocols()
        return registered_verdict(self.summary, self.rules) if ran else None

    @cached_property
    def audited(self) -> AuditedVerdict | None:
        if self.unmatched:
            return AuditedVerdict("not-comparable", reason="unmatchable")
        ran = AUDITED in self.summary.protocols()
        return audited_verdict(self.summary, self.rules) if ran else None

    @cached_property
    def registered_call(self) -> Call[RegisteredVerdict] | None:
        if self.registered is None:
            return None
        sentence = wording.registered_sentence(self.registered, self.summary, self.rules)
        return make_call(registered_verdict, self.registered, sentence, self.measured, self.rules)

    @cached_property
    def audited_call(self) -> Call[AuditedVerdict] | None:
        if self.audited is None:
            return None
        if self.unmatched:
            return Call(self.audited, f"No layer can be named. {self.unmatched}", {})
        sentence = wording.audited_sentence(self.audited, self.summary, self.rules)
        return make_call(audited_verdict, self.audited, sentence, self.measured, self.rules)

    @property
    def disagreement(self) -> str | None:
        if self.audited is None or self.registered is None:
            return None
        return wording.disagreement_sentence(self.audited, self.registered, self.rules)

    @cached_property
    def profile(self) -> pd.DataFrame | None:
        ran = AUDITED in self.summary.protocols()
        return profile_table(self.summary, self.rules, self.measured) if ran else None

    @cached_property
    def cells(self) -> pd.DataFrame:
        """A row for each cell, once, whatever the conditions."""
        return aggregate_table(self.summary, self.rules, self.measured)

    def calls(self) -> dict[str, object]:
        audited, registered = self.audited_call, self.registered_call
        return {
            "audited": audited and audited.to_json() | {"profile": self.profile},
            "registered": registered and registered.to_json(),
            "disagreement": self.disagreement,
        } | self.explanations()

    def explanations(self) -> dict[str, object]:
        both = {name: getattr(self, name) for name in EXPLANATIONS}
        return {name: found and found.to_dict() for name, found in both.items()}

    def about_pair(self) -> dict[str, object]:
        """What the manifest needs for the calls to be made again."""
        # Without any cells, no table holds the two policies' means.
        unpatched = {} if self.summary.cells else {"baselines": self.summary.baselines}
        return (
            {
                "name": self.name,
                "sides": self.sides,
                "conditions": self.conditions,
                "judged": list(self.summary.baselines),
                "protocols": self.summary.protocols(),
                "paired": self.measured is None or self.measured.paired,
                "unmatched": self.unmatched,
            }
            | self.rules.to_json()
            | unpatched
        )

    def minimal_patch(self) -> dict[str, object]:
        """The registered protocol's smallest qualifying set of layers."""
        layers = self.registered.minimal_patch if self.registered else None
        found = layers not in (None, "distributed")
        success = None
        if layers is not None and found:
            cells = {d: self.summary.cells[Cell(REGISTERED, layers, d)] for d in DIRECTIONS}
            success = {d: cell[self.rules.readout]._asdict() for d, cell in cells.items()}
        registered, audited = self.registered_call, self.audited_call
        return {
            "pair": self.name,
            "readout": self.rules.readout,
            "minimal_patch": layers,
            "single_layer": layers if found and "+" not in str(layers) else None,
            "layer_pair": layers.split("+") if layers and "+" in layers else None,
            "patch_success": success,
            "claim": registered.sentence if registered else "The registered protocol was not run.",
            "audited_claim": audited and audited.sentence,
        }
