"""What `diff` found. It imports no torch, so saved runs open quickly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import pandas as pd

from hookedmesa.analyses.diff import view
from hookedmesa.analyses.diff.finding import Finding, stored_estimate
from hookedmesa.errors import InputError, unknown_name
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block, Suggestion, meanings
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Screening
from hookedmesa.stats.ratios import Estimate

if TYPE_CHECKING:
    from hookedmesa.interventions.intervention import Intervened

Call = Literal["no-gap", "localized", "partial", "spread", "actions-differ"]
_COLUMNS = ["kind", "sentence", "confirmed", "condition", "seeds"]


class Spent(NamedTuple):
    episodes: int = 0
    budget: int = 0
    steps: int = 0


@dataclass(frozen=True, repr=False)
class DiffResult(Result):
    """Where one policy loses to the other.

    Attributes:
        call: `no-gap`, `localized`, `partial`, `spread` or `actions-differ`.
        sentence: The answer in words.
        better: The better policy's place in the pair. None on recorded observations.
        means: Each policy's mean readout, in the pair's order.
        gap: How far the better one is ahead.
        found: Confirmed findings first, and then by how much each explains for how little.
        description: What the two policies do by themselves. None of it is tested.
        hybrids: By each finding's place, and by direction.
    """

    kind = "diff"
    run: Run
    call: Call
    sentence: str
    names: tuple[str, str]
    readout: str
    better: int | None
    means: tuple[float, float]
    gap: Estimate
    found: Sequence[Finding] = ()
    description: Sequence[str] = ()
    spent: Spent = field(default_factory=Spent)
    pictures: Figures = field(default_factory=dict)
    hybrids: "Mapping[int, Mapping[str, Intervened]]" = field(default_factory=dict)
    replays: Sequence[Screening] = ()

    def hybrid(self, finding: int = 0, direction: str = "rescue") -> "Intervened":
        """A finding's mix of the two policies, which `rollout` and `evaluate` take as one policy.

        Args:
            finding: Its place in `found`.
            direction: `rescue`, in which the worse policy drives, or `break`.
        """
        if finding not in self.hybrids:
            places = ", ".join(map(str, self.hybrids)) or "none"
            raise InputError(f"Finding {finding} has no hybrid. Those that have one: {places}.")
        if direction not in self.hybrids[finding]:
            raise unknown_name("direction", direction, self.hybrids[finding])
        return self.hybrids[finding][direction]

    def tables(self) -> dict[str, pd.DataFrame]:
        rows = [finding.row() for finding in self.found]
        return {"findings.csv": pd.DataFrame(rows, columns=None if rows else _COLUMNS)}

    def findings(self) -> dict[str, object]:
        plain = ("call", "sentence", "names", "readout", "better", "means", "description")
        found = {"findings": [finding.to_json() for finding in self.found]}
        numbers = self.gap.columns("gap") | self.spent._asdict()
        return {name: getattr(self, name) for name in plain} | numbers | found

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        """The inverse of `to_dict`, less the pictures, the hybrids and the replays."""
        (first, second), means = map(str, stored["names"]), stored["means"]
        return cls(
            Run.from_json(stored),
            stored["call"],
            str(stored["sentence"]),
            (first, second),
            stored["readout"],
            stored["better"],
            (float(means[0]), float(means[1])),
            stored_estimate(stored, "gap"),
            [Finding.from_json(each) for each in stored["findings"]],
            list(map(str, stored["description"])),
            Spent(*(int(stored[name]) for name in Spent._fields)),
        )

    def lead(self) -> Block:
        return Block("lead", self.sentence, terms=meanings(self.readout))

    def evidence(self) -> list[Block]:
        """What follows the lead."""
        better, worse = self.names[:: -1 if self.better else 1]
        episodes, budget, _ = self.spent
        spent = (
            f"The call is '{self.call}'. {episodes:,} episodes were run, of a budget of "
            f"{budget:,}. Intervals are widened for the number of candidates."
        )
        return [
            *view.tables(self.found, better, worse),
            *view.further_findings(self.found, self.sentence),
            *view.described(self.description),
            *[Block("text", spent, detail=True)] * bool(budget),
        ]

    def describe(self) -> list[Block]:
        return [self.lead(), *self.evidence(), *provenance(self.run, self.names)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        traces = view.suggestions(self.found, self.better or 0, self.readout)
        return [each for each in traces if self.run.policies[each.policies[0]].hidden_layers]

    def screenings(self) -> Sequence[Screening]:
        return self.replays

    def figures(self) -> Figures:
        return self.pictures
