"""What `diff` found, and how that is shown. It imports no torch, so saved runs open quickly."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, cast

import pandas as pd

from hookedmesa.errors import InputError, unknown_name
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    as_detail,
    listing,
    meanings,
    number,
    percent,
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
    from hookedmesa.interventions.intervention import Intervened

Call = Literal["no-gap", "localized", "partial", "spread", "actions-differ"]
Kind = Literal["region", "time", "action", "input", "weights"]
_CONTROLS = ("control_rescue", "control_break")
_PLAIN = ("kind", "sentence", "confirmed", "condition", "seeds")
_ANSWER = ("call", "sentence", "names", "readout", "better", "means")
_DESCRIBED = ("description", "direction", "gap_seeds", "not_searched", "how")


def _stored_estimate(stored: Any, name: str) -> Estimate:
    """The inverse of `Estimate.columns`, after JSON has made null of what was not finite."""
    values = (stored[name + part] for part in ("", "_low", "_high"))
    return Estimate(*(math.nan if value is None else float(value) for value in values))


def _stored_how(stored: Any) -> dict[str, Any] | None:
    """Earlier versions have none. What is shown is read here, where a damaged file is refused."""
    if stored is None:
        return None
    traits = [{**each, "kind": str(each["kind"])} for each in stored["traits"]]
    failure = stored["failure"] and {**stored["failure"], "meaning": stored["failure"]["meaning"]}
    return {**stored, "traits": traits, "failure": failure}


@dataclass(frozen=True)
class Finding:
    """One tested answer to where a gap arises.

    Attributes:
        kind: `region`, `time`, `action`, `input` or `weights`.
        sentence: The finding in words.
        confirmed: Whether it held on seeds that the search never saw.
        condition: What was handed over or resampled, in a few words.
        seeds: How many it was scored on.
        scores: `rescue`, `break`, `share`, `control`, `control_rescue`, `control_break`, and the
            `margin` over the control. An `input` finding has `better_loss`, `worse_loss` and their
            `difference`, in the readout's units.
        where: The condition for programs: `rule`, `steps`, `actions`, `channels` or `layers`. A
            confirmed hand-over also has the worse policy's `behaviour` there, and `rivals`.
    """

    kind: Kind
    sentence: str
    confirmed: bool
    condition: str
    seeds: int
    scores: Mapping[str, Estimate]
    where: Mapping[str, object]

    @property
    def carries(self) -> float:
        """The part of the gap that it carries in its weaker direction."""
        both = [self.scores[name].value for name in ("rescue", "break") if name in self.scores]
        return min(both, default=0.0)

    def row(self) -> dict[str, object]:
        row = {name: getattr(self, name) for name in _PLAIN}
        for name, score in self.scores.items():
            row |= score.columns(name)
        return row

    def to_json(self) -> dict[str, object]:
        return self.row() | dict(self.where)

    @classmethod
    def from_json(cls, stored: Any) -> Self:
        scores = {key: _stored_estimate(stored, key) for key in stored if f"{key}_low" in stored}
        taken = {*_PLAIN, *(k for name, score in scores.items() for k in score.columns(name))}
        where = {key: value for key, value in stored.items() if key not in taken}
        kind, text, confirmed, condition, seeds = (stored[name] for name in _PLAIN)
        return cls(kind, str(text), confirmed is True, str(condition), int(seeds), scores, where)


def _share(finding: Finding, name: str) -> str:
    """A share has no bounds when the gap on its seeds could be 0."""
    score = finding.scores[name]
    text = share_with_interval(finding.row(), name)
    return text if math.isfinite(score.high - score.low) else f"{text} [any]"


def _cells(place: int, finding: Finding, better: str, worse: str, verb: str) -> dict[str, str]:
    """A finding's row in its table, by column."""
    row, scores, name = finding.row(), finding.scores, f"{place}. {finding.condition}"
    if "disagreement" in scores:
        share, held = (share_with_interval(row, each) for each in ("share", "disagreement"))
        return {"where": name, "of the steps [95%]": share, "of the disagreement [95%]": held}
    if finding.kind == "input":
        cells = {
            "scrambled input": name,
            f"{better} {verb}": with_interval(row, "better_loss"),
            f"{worse} {verb}": with_interval(row, "worse_loss"),
        }
    else:
        cells = {
            "handed over": name,
            "share": percent(scores["share"].value),
            "rescue": _share(finding, "rescue"),
            "break": _share(finding, "break"),
            "random": "/".join(number(100 * scores[each].value, 0) for each in _CONTROLS) + "%",
        }
    return cells | {"confirmed": "yes" if finding.confirmed else "no"}


def _tables(found: Sequence[Finding], better: str, worse: str, verb: str) -> list[Block]:
    """The first finding's table is the evidence, and any other is a detail."""
    groups: dict[tuple[str, ...], list[list[str]]] = {}
    for place, finding in enumerate(found, start=1):
        cells = _cells(place, finding, better, worse, verb)
        groups.setdefault(tuple(cells), []).append([*cells.values()])
    explained = {
        "share": "how much was handed over, of the steps, actions or weights",
        "rescue": f"the gap closed when {worse} plays and {better} takes over just that",
        "break": f"the gap opened when {better} plays and {worse} takes over just that",
        "random": "rescue/break when as much is handed over at random",
        "confirmed": "it carries clearly more than its share, and than random",
    }
    blocks = []
    for header, rows in groups.items():
        terms = explained if "rescue" in header else {}
        if any(cell.endswith(" [any]") for row in rows for cell in row[1:]):
            terms["[any]"] = (
                "on these seeds the gap is too uncertain to put bounds on a share of it"
            )
        title = "Tested on fresh seeds, with 95% intervals" if "confirmed" in header else ""
        blocks.append(table(title, header, rows, terms))
    return [*blocks[:1], *as_detail(blocks[1:])]


def _further_findings(found: Sequence[Finding], answer: str) -> list[Block]:
    """In words. A confirmed one stays in view if the table of evidence has no row for it."""
    blocks = []
    for place, finding in enumerate(found, start=1):
        is_tabled = (finding.kind == "input") == (found[0].kind == "input")
        if finding.sentence not in answer and (finding.confirmed or "rescue" not in finding.scores):
            detail = is_tabled or not finding.confirmed
            blocks.append(Block("text", f"{place}. {finding.sentence}", detail=detail))
    return blocks


class Failure(NamedTuple):
    """A `test` with an episode, on that `seed`, which the simulator could not finish."""

    test: str
    seed: int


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
        better: The better policy's place in the pair. None on recorded observations, and where
            no `direction` is known: rescue and break then count higher as better.
        means: Each policy's mean readout, in the pair's order.
        gap: How far apart those are.
        found: Confirmed findings first, and then by how much each explains for how little.
        description: What the two policies do by themselves. None of it is tested.
        direction: `higher` or `lower`: which way the readout is better, if that is known.
        gap_seeds: How many seeds the means and the gap are from.
        not_searched: The signals and actions that the search did not try.
        failed: The tests in which the simulator failed. None of those episodes counts in favour.
        how: With the better policy first: the `failure_rates`, the gap's two parts `failing` and
            `alive`, the `modes` of failing, and the `traits` that differ.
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
    direction: str | None = None
    gap_seeds: int | None = None
    not_searched: Sequence[str] = ()
    failed: Sequence[Failure] = ()
    spent: Spent = field(default_factory=Spent)
    how: Mapping[str, Any] | None = None
    pictures: Figures = field(default_factory=dict)
    hybrids: "Mapping[int, Mapping[str, Intervened]]" = field(default_factory=dict)
    replays: Sequence[Replayable] = ()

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
        return {"findings.csv": pd.DataFrame(rows, columns=None if rows else _PLAIN)}

    def findings(self) -> dict[str, object]:
        found = {name: getattr(self, name) for name in (*_ANSWER, *_DESCRIBED)}
        found |= self.gap.columns("gap") | self.spent._asdict()
        found["findings"] = [finding.to_json() for finding in self.found]
        return found | {"failed": [each._asdict() for each in self.failed]}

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
            _stored_estimate(stored, "gap"),
            [Finding.from_json(each) for each in stored["findings"]],
            list(map(str, stored["description"])),
            stored.get("direction"),
            stored.get("gap_seeds"),
            list(map(str, stored.get("not_searched", ()))),
            [Failure(str(each["test"]), int(each["seed"])) for each in stored.get("failed", ())],
            Spent(*(int(stored[name]) for name in Spent._fields)),
            _stored_how(stored.get("how")),
        )

    def answer(self) -> list[Block]:
        """The sentence. Where it says how the worse policy loses, that is a paragraph to itself."""
        how = str((self.how or {}).get("sentence") or self.sentence)
        where = self.sentence.removeprefix(how).strip()
        lead = Block("lead", how, terms=meanings(self.readout))
        return [lead, Block("text", where)] if where else [lead]

    def _more_of_how(self) -> Iterator[Block]:
        how = self.how or {}
        if (habits := str(how.get("habits", ""))) not in self.sentence:
            is_telling = any(each["kind"] in ("reward", "speed") for each in how["traits"])
            yield Block("text", habits, detail=not is_telling)
        if how.get("failure"):
            yield Block("text", str(how["failure"]["meaning"]), detail=not how.get("modes"))

    @property
    def _ahead(self) -> int:
        """The place of the policy that a rescue hands over to."""
        return int(self.means[1] > self.means[0]) if self.better is None else self.better

    def evidence(self) -> list[Block]:
        """What follows the answer."""
        better, worse = self.names[self._ahead], self.names[1 - self._ahead]
        blocks = _tables(self.found, better, worse, "falls by" if self.better is None else "loses")
        blocks += [*_further_findings(self.found, self.sentence), *self._more_of_how()]
        if self.failed:
            tests = listing([f"{test} (seed {seed})" for test, seed in self.failed], 3)
            rule = "Such a candidate is set aside, and such an episode of a control is a tie."
            blocks.append(Block("note", f"The simulator failed in {tests}. {rule}"))
        if self.not_searched:
            left = listing(self.not_searched)
            text = f"The search began where the actions differ most, and did not try {left}."
            blocks.append(Block("text", text, detail=self.call == "localized"))
        # A doubt about the findings stays in view.
        doubts = [e for e in self.description if e.startswith("Every seed gives the same gap")]
        blocks += [Block("note", line) for line in doubts]
        if rest := [Block("text", line) for line in self.description if line not in doubts]:
            blocks += as_detail([Block("heading", "Description, not tested"), *rest])
        if self.spent.budget:
            spent = (
                f"The call is '{self.call}'. {self.spent.episodes:,} episodes were run, of a "
                f"budget of {self.spent.budget:,}. Intervals are widened for the number of "
                "candidates."
            )
            blocks.append(Block("text", spent, detail=True))
        return blocks

    def describe(self) -> list[Block]:
        return [*self.answer(), *self.evidence(), *provenance(self.run, self.names)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        return [*self._tracing(), *self.repairs()]

    def repairs(self) -> list[Suggestion]:
        """If some hand-over rescues the worse policy, and that is a network."""
        rescues = any(each.confirmed and each.kind != "input" for each in self.found)
        if self.better is None or not (rescues and self.run.policies[1 - self.better].fingerprint):
            return []
        purpose = f"To mend {self.names[1 - self.better]} with {self.names[self.better]}'s help"
        return [Suggestion(purpose, "repair", (1 - self.better, self.better))]

    def _tracing(self) -> list[Suggestion]:
        """For the first input on which one policy is confirmed to rely more."""
        for finding in (each for each in self.found if each.kind == "input" and each.confirmed):
            losses = [finding.scores[name].value for name in ("better_loss", "worse_loss")]
            side = self._ahead if losses[0] > losses[1] else 1 - self._ahead
            # `trace` follows a loss through a network.
            if max(losses) <= 0 or not self.run.policies[side].hidden_layers:
                continue
            # It takes the labels, whereas in a grid it would read a number as a whole plane.
            labels = cast(list[str], finding.where["labels"])
            corrupt = ",".join(re.sub(r"^channel (\d+)$", r"\1", label) for label in labels)
            options = ["--corrupt", corrupt, "--with", "resample", "--readout", self.readout]
            if self.direction and (self.readout, self.direction) != ("return", "higher"):
                options += ["--better", self.direction]
            purpose = f"To find the units that carry {finding.condition}"
            return [Suggestion(purpose, "trace", (side,), tuple(options))]
        return []

    def figures(self) -> Figures:
        return self.pictures
