"""What `diff` found. It imports no torch, so saved runs open quickly."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import pandas as pd

from hookedmesa.analyses.diff.finding import Finding, stored_estimate
from hookedmesa.errors import InputError, unknown_name
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block, number, provenance, table, with_interval
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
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
        """The inverse of `to_dict`, less the pictures and the hybrids."""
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

    def _table(self) -> list[Block]:
        rows = [
            (
                f"{place}. {finding.condition}",
                f"{finding.scores['share'].value:.0%}",
                *(with_interval(finding.row(), name) for name in ("rescue", "break")),
                number(finding.scores["control"].value),
                "yes" if finding.confirmed else "no",
            )
            for place, finding in enumerate(self.found, start=1)
            if "rescue" in finding.scores
        ]
        title = "Parts of the gap carried, on seeds that the search never saw"
        header = ("handed over", "share", "rescue", "break", "control", "confirmed")
        key = (
            "Rescue: the worse policy drives, and the better acts there. Break: the reverse. "
            "Control: their mean, when as many steps are handed over at random. The 95% intervals "
            "are widened for the number of candidates."
        )
        return [table(title, header, rows), Block("note", key)] * bool(rows)

    def evidence(self) -> list[Block]:
        """What follows the lead."""
        others = [
            Block("text", f"{place}. {finding.sentence}")
            for place, finding in enumerate(self.found, start=1)
            if finding.sentence not in self.sentence
            and (finding.confirmed or "rescue" not in finding.scores)
        ]
        blocks = [Block("heading", f"Hand-over tests: {self.call}"), *self._table(), *others]
        described = [Block("text", line) for line in self.description]
        episodes, budget, _ = self.spent
        spent = Block("note", f"{episodes:,} episodes were run, of a budget of {budget:,}.")
        return [
            *blocks * (len(blocks) > 1 and self.better is not None),
            *others * (self.better is None),
            *[Block("heading", "Description, not tested"), *described] * bool(described),
            *[spent] * bool(budget),
        ]

    def describe(self) -> list[Block]:
        notes = provenance(self.run)
        ending = [Block("heading", "Notes"), *notes] * bool(notes)
        return [Block("lead", self.sentence), *self.evidence(), *ending]

    def figures(self) -> Figures:
        return self.pictures
