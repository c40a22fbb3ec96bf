"""What `repair` found, and how that is said."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hookedmesa.analyses.common import table_of
from hookedmesa.analyses.gate.result import seed_by_seed
from hookedmesa.analyses.repair.confirm import KEEPS, Tested
from hookedmesa.analyses.repair.goal import FAILURES, Goal
from hookedmesa.errors import option
from hookedmesa.files import POLICY_FILE
from hookedmesa.formats.native.policy_file import policy_to_bytes
from hookedmesa.interventions.intervention import Agent
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    amounts,
    listing,
    percent,
    share_with_interval,
    with_interval,
)
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Replayable
from hookedmesa.stats.ratios import Estimate, mean_estimate

# A gain is small under this part of the readout, unless the failure rate falls by so much.
SMALL_GAIN, FEWER_FAILURES = 0.1, 0.05
_FITTED = "The edit is fitted to this simulator. Stress it before you rely on it elsewhere."
_TERMS = {
    "random": "the gain of random edits that change the actions as much",
    "chosen": f"the simplest that is confirmed, keeps {percent(KEEPS)} of the best gain, and does "
    "not clearly fail more often than the best",
}
_LADDER = ["edit", "numbers", "seeds", "before", "after", "gain", "gain_low", "gain_high"]
_LADDER += ["control", "failure_rate_before", "failure_rate_after", "confirmed", "chosen"]


def _figures(tested: Tested) -> dict[str, Any]:
    """`control` is what random edits of its size gain."""
    goal, (scores, _, baseline) = tested.goal, tested.outcome
    found: dict[str, Any] = {"seeds": len(tested.seeds), "confirmed": tested.confirmed}
    for when, own in (("before", baseline), ("after", scores)):
        found[when] = goal.row(own, goal.aim.name).mean()
        found[f"failure_rate_{when}"] = goal.row(own, FAILURES).mean() if goal.criterion else None
    found["control"] = (tested.gains - tested.beyond_control).mean()
    return found | mean_estimate(tested.gains, tested.alpha).columns("gain")


def _changes(tested: Tested) -> pd.DataFrame:
    """Of every readout."""
    goal, (scores, _, baseline), rows = tested.goal, tested.outcome, []
    for name in dict.fromkeys([goal.aim.name, *goal.names[0 if goal.criterion else 1 :]]):
        before, after = goal.row(baseline, name), goal.row(scores, name)
        change = mean_estimate(after - before).columns("change")
        rows.append({"readout": name, "before": before.mean(), "after": after.mean()} | change)
    return pd.DataFrame(rows)


def _from_to(name: str, before: float, after: float) -> str:
    first, second = map(percent, (before, after)) if name == FAILURES else amounts(before, after)
    return f"from {first} to {second}"


def _objection(tested: Tested) -> str:
    goal, figures = tested.goal, _figures(tested)
    if tested.failed_on is not None:
        return f"broke the simulator on seed {tested.failed_on}"
    change = _from_to(goal.aim.name, figures["before"], figures["after"])
    own = f"took its {goal.aim.label} {change} on {len(tested.seeds)} fresh seeds"
    bounds = [mean_estimate(claim, tested.alpha).low for claim in tested.claims()]
    if bounds[0] <= 0:
        return f"{own}, which is no clear gain"
    if tested.fails_more:
        return f"{own}, but it failed more often"
    if unheld := [each.label for each, low in zip(goal.holds, bounds[2:], strict=True) if low <= 0]:
        return f"{own}, but may not have held its {listing(unheld)}"
    if bounds[1] <= 0:
        return f"{own}, but random edits did about as well"
    if not tested.outweighs_crashes:
        return f"{own}, which a bad episode that is too rare to have turned up could undo"
    return f"{own}, but that is too little"


@dataclass(frozen=True, repr=False)
class RepairResult(Result):
    """An edit that makes a policy better, if one was confirmed. Figures are from fresh seeds.

    Attributes:
        original: The policy as it was.
        rungs: The edits that were tested, from the simplest up.
        chosen: The simplest that keeps most of the best one's gain, and does not clearly fail more
            often. None if none was confirmed.
        tried: How many edits the search ran.
        steps: How many the simulator took, of the `budget`.
        untested: In words, the edits that did well in the search and that the budget never reached.
    """

    kind = "repair"

    run: Run
    original: Agent
    goal: Goal
    rungs: Sequence[Tested]
    chosen: Tested | None
    tried: int
    steps: int
    budget: int
    replays: Sequence[Replayable] = ()
    untested: Sequence[str] = ()

    @property
    def repaired(self) -> bool:
        """Whether an edit was confirmed."""
        return self.chosen is not None

    @property
    def policy(self) -> Agent | None:
        """One `HookedMesaPolicy` with the edit built in, or an `Intervened` controller. None unless
        `repaired`."""
        return self.chosen.candidate.agent if self.chosen else None

    @property
    def edits(self) -> Sequence[Mapping[str, object]]:
        """Each has its `kind`, `amount` and `sentence`, and its `channel`, `action` or `layer`."""
        return self.chosen.candidate.edits if self.chosen else []

    @property
    def before(self) -> float:
        """The mean of what it aimed at."""
        scores = self.chosen.outcome.baseline if self.chosen else self.goal.unedited
        return float(self.goal.row(scores, self.goal.aim.name).mean())

    @property
    def after(self) -> float | None:
        """The same with the edit, on the same seeds."""
        return float(_figures(self.chosen)["after"]) if self.chosen else None

    @property
    def gain(self) -> Estimate | None:
        """Positive for the better, with an interval that allows for the edits that were tested."""
        return mean_estimate(self.chosen.gains, self.chosen.alpha) if self.chosen else None

    @property
    def ladder(self) -> pd.DataFrame:
        """A row for each of `rungs`."""
        rows = []
        for each in self.rungs:
            own = {"edit": each.candidate.words, "numbers": each.candidate.numbers}
            rows.append(own | _figures(each) | {"chosen": each is self.chosen})
        return pd.DataFrame(rows, columns=_LADDER)

    @property
    def sentence(self) -> str:
        goal, name = self.goal, self.goal.aim.name
        if not self.tried:
            return (
                "No repair is confirmed: no small edit applies. A controller needs channels or "
                "actions that are real numbers, or a sign of failure that shows where to act."
            )
        if self.chosen is None:
            said = f"None of {self.tried:,} edits was seen to better its {goal.aim.label}."
            if self.rungs:
                best = max(self.rungs, key=lambda e: np.nan_to_num(e.gains.mean(), nan=-np.inf))
                said = f"The best of {self.tried:,} edits, {best.candidate.words}, "
                said += f"{_objection(best)}."
            elif self.untested:
                said = f"The steps ran out before {self.untested[0]} was tried on fresh seeds."
            return f"No repair is confirmed. {said} A larger {option('budget')} may find one."
        own, words = _figures(self.chosen), self.chosen.candidate.words
        words += "," if ", only " in words else ""
        rates, size = (own["failure_rate_before"], own["failure_rate_after"]), abs(own["before"])
        is_safer = rates[0] and rates[0] - rates[1] >= FEWER_FAILURES
        if name != FAILURES and own["gain"] < SMALL_GAIN * size and not is_safer:
            words = f"only a small gain, of {percent(own['gain'] / size)}: {words}"
        said = f"{words[0].upper()}{words[1:]} takes its {goal.aim.label} "
        said += _from_to(name, own["before"], own["after"])
        changes = {row["readout"]: row for row in _changes(self.chosen).to_dict("records")[1:]}
        if name != FAILURES and any(rates) and rates[0] != rates[1]:
            said += f", and its failure rate {_from_to(FAILURES, *rates)}"
            if changes[FAILURES]["change_low"] <= 0 <= changes[FAILURES]["change_high"]:
                said += " (which may be chance)"
        said += f", on {own['seeds']} fresh seeds."
        if name != FAILURES and rates[0] and rates[0] == rates[1]:
            said += f" It still fails in {percent(rates[0])} of them."
        for row in changes.values():
            sign = goal.signs.get(row["readout"], 0)
            if sign and max(sign * row["change_low"], sign * row["change_high"]) < 0:
                change = _from_to(row["readout"], row["before"], row["after"])
                said += f" It costs {row['readout']}, which goes {change}."
        if self.chosen.candidate.oversteps:
            said += " But its actions then leave the environment's bounds: its head does not clip."
        if ties := [words for words, fits in self.chosen.candidate.rivals.items() if fits]:
            said += f" The search could not tell it from {', or from '.join(ties)}."
        return said

    def tables(self) -> dict[str, pd.DataFrame]:
        found = {"ladder.csv": self.ladder}
        if self.chosen is None:
            return found
        (scores, _, baseline), changes = self.chosen.outcome, _changes(self.chosen)
        episodes = pd.DataFrame({"seed": self.chosen.seeds})
        for name in changes["readout"]:
            episodes[f"{name}_before"] = self.goal.row(baseline, name)
            episodes[f"{name}_after"] = self.goal.row(scores, name)
        return found | {"readouts.csv": changes, "episodes.csv": episodes}

    def findings(self) -> dict[str, object]:
        goal = self.goal
        failing = goal.row(goal.unedited, FAILURES).mean() if goal.criterion else None
        own = dict.fromkeys(_LADDER[2:-2]) | {"before": self.before, "failure_rate_before": failing}
        edits = pd.Series([each.candidate.edits for each in self.rungs], dtype=object)
        return (_figures(self.chosen) if self.chosen else own) | {
            "repaired": self.repaired,
            "sentence": self.sentence,
            "aim": self.goal.aim.name,
            "hold": [each.name for each in self.goal.holds],
            "failure": self.goal.criterion and self.goal.criterion.to_json(),
            "edits": self.edits,
            "about_as_good": list(self.chosen.candidate.rivals) if self.chosen else [],
            "ladder": self.ladder.assign(edits=edits),
            "readouts": _changes(self.chosen) if self.chosen else [],
            **{name: getattr(self, name) for name in ("tried", "steps", "budget")},
        }

    @property
    def _has_file(self) -> bool:
        return bool(self.chosen and not self.chosen.candidate.unsaved)

    def other_files(self) -> dict[str, bytes]:
        return {POLICY_FILE: policy_to_bytes(self.policy)} if self._has_file else {}  # type: ignore[arg-type]

    def _ladder(self) -> list[Block]:
        is_rate, rows, lines = self.goal.aim.name == FAILURES, [], []
        said = percent if is_rate else lambda value: amounts(value)[0]
        for place, row in enumerate(self.ladder.to_dict("records"), start=1):
            rate = row["failure_rate_after"]
            own = {"edit": place, self.goal.aim.label: said(row["after"])}
            own["gain [95%]"] = (share_with_interval if is_rate else with_interval)(row, "gain")
            own["random"] = said(row["control"])
            own["fails"] = "" if is_rate or rate is None else percent(rate)
            verdict = "chosen" if row["chosen"] else "yes" if row["confirmed"] else "no"
            rows.append(own | {"seeds": row["seeds"], "confirmed": verdict})
            lines.append(Block("text", f"{place}. {row['edit'][0].upper()}{row['edit'][1:]}."))
        title = "From the simplest edit to the best, on fresh seeds"
        return [table_of(title, rows, _TERMS), *lines] if rows else []

    def describe(self) -> list[Block]:
        blocks = [Block("lead", self.sentence), *self._ladder()]
        if self.chosen is not None:
            rows, rung = [], self.chosen.candidate
            for row in _changes(self.chosen).to_dict("records"):
                before, after = amounts(row["before"], row["after"])
                own = {"readout": row["readout"], "before": before, "after": after}
                rows.append(own | {"change [95%]": with_interval(row, "change")})
            blocks.append(replace(table_of("Every readout", rows), detail=len(rows) <= 3))
            if others := "; ".join(words for words, fits in rung.rivals.items() if not fits):
                said = "As good in the search, but a worse fit to what the policy learned"
                blocks.append(Block("text", f"{said}: {others}."))
            blocks += [Block("note", note) for note in (_FITTED, rung.unsaved) if note]
        spent = f"{self.tried:,} edits were tried, in {self.steps:,} of {self.budget:,} steps."
        if self.goal.criterion is not None:
            spent += f" {self.goal.criterion.meaning}"
        return [*blocks, Block("text", spent, detail=True), *provenance(self.run)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        fails = self.goal.row(self.goal.unedited, FAILURES).any()
        if not self.repaired and fails and self.goal.aim.name != FAILURES:
            return [Suggestion("To aim at fewer failures", "repair", options=("--aim", FAILURES))]
        if folder is None or not self._has_file:
            return []
        file = str(folder / POLICY_FILE)
        return [
            Suggestion("To see what it survives", "stress", (), (file,)),
            Suggestion("To ship it", "export", (), (file, "repaired.onnx")),
        ]

    def figures(self) -> Figures:
        if self.chosen is None:
            return {}
        name = self.goal.main.name if self.goal.aim.name == FAILURES else self.goal.aim.name
        after, _, before = (self.goal.row(own, name) for own in self.chosen.outcome)
        return {"seeds": partial(seed_by_seed, name, before, after, "before", "after")}
