"""The result of `patch`, for one pair or several. It imports no torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import pandas as pd

from hookedmesa.analyses.patch import view
from hookedmesa.analyses.patch.findings import (
    SETTLED_FROM,
    Call,
    PatchFindings,
    make_call,
    pooled_transfers,
)
from hookedmesa.mesa.patching.registered import (
    DESTRUCTIVE,
    MEANINGS,
    REGISTERED,
    RegisteredVerdict,
    clears,
    disagreement_sentence,
    is_destructive,
    registered_sentence,
    registered_verdict,
)
from hookedmesa.mesa.patching.tables import (
    AGGREGATE_FILE,
    PER_SEED_FILE,
    SIDES,
    STUDY_READOUTS,
    Columns,
    aggregate_table,
    cell_row,
    per_seed_table,
)
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block, Suggestion, as_detail, number, table, with_interval
from hookedmesa.reports.json_text import json_text
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Replayable
from hookedmesa.stats.patching import AUDITED, DIRECTION_NAMES, DIRECTIONS, Cell

MINIMAL_PATCH_FILE = "reports/minimal-patch-summary.json"
EXPLANATIONS_FILE = "explanations.json"
INTERVENED_NOTE = (
    "'intervened' equals 'clean' exactly, and is not run again: it moves the basin, which enters "
    "only a reward that no policy observes."
)
_UNAUDITED = Block("note", "Only replay was run, with no audit; it can name the wrong layer.")
_PARTS = {AUDITED: ("call", "locus"), REGISTERED: ("call", "locus", "mech")}
_REPLAY_TERMS = {
    "mean, median": "of each seed's own share of its gap. A seed with almost no gap can have a "
    "huge share, which pulls the mean far from the median",
    "ratio of means": "the share of the mean gap that is moved; the steadiest of the three",
    "clears": "all three are 0.8 or more",
    "destructive": f"the patched policy {DESTRUCTIVE}",
}
_DESTRUCTIVE_TEST = {
    "blind": "The destructive test is blind here: its band covers the whole range of {}.",
    "not tested": "The destructive test was not tested: the table has no columns for {}.",
}


def notes(run: Run, sides: Sequence[str] | None = None) -> list[Block]:
    """That a condition was not run again, since it equals another, changes no figure."""
    said = provenance(run, sides)
    return [replace(block, detail=block.detail or block.text == INTERVENED_NOTE) for block in said]


@dataclass(frozen=True, repr=False)
class PatchResult(PatchFindings, Result):
    """In which layer two policies differ.

    Attributes:
        audited: An `AuditedVerdict`, or None if that protocol was not run.
        registered: A `RegisteredVerdict`, likewise.
        explanation: What `diff` found, if no layer is named.
        weights: What swapping weights found, if a layer is named and the two are of one lineage.
    """

    kind = "patch"
    conditions: Sequence[str] = ("clean",)

    @cached_property
    def registered(self) -> RegisteredVerdict | None:
        ran = REGISTERED in self.summary.protocols()
        return registered_verdict(self.summary, self.rules) if ran else None

    @cached_property
    def registered_call(self) -> Call[RegisteredVerdict] | None:
        if self.registered is None:
            return None
        sentence = registered_sentence(self, self.registered)
        call = make_call(registered_verdict, sentence, self, _PARTS[REGISTERED])
        if call.settled and (share := call.recurrence["mech"]) < SETTLED_FROM:
            doubt = f"Which directions pass is unsettled: it recurs in {share:.0%} of resamples."
            return replace(call, sentence=f"{sentence} {doubt}", doubt=doubt)
        return call

    @property
    def disagreement(self) -> str | None:
        if self.audited is None or self.registered is None:
            return None
        return disagreement_sentence(self.audited, self.registered)

    @cached_property
    def cells(self) -> pd.DataFrame:
        """A row for each cell, once, whatever the conditions."""
        return aggregate_table(self.summary, self.rules)

    @property
    def extras(self) -> dict[str, pd.DataFrame]:
        """The tables `matching`, `controls` and `cka`, where the run has them."""
        tables = {} if self.matching is None else {"matching": self.matching}
        if self.controls is not None:
            rows = [cell_row(self.controls, self.rules, cell) for cell in self.controls.cells]
            tables["controls"] = pd.DataFrame(rows).rename(columns={"protocol": "control"})
            alike = [(*layers, cka) for layers, cka in self.cka.items()]
            tables["cka"] = pd.DataFrame(alike, columns=[*(f"{s}_layer" for s in SIDES), "cka"])
        return tables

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
        others = {"audited-profile": self.profile, "findings": found}
        for name, other in (others | self.extras).items():
            if other is not None:
                tables[f"{name}.csv"] = other.assign(pair=self.name)[["pair", *other.columns]]
        return tables

    def explanations(self) -> dict[str, object]:
        both = {"explanation": self.explanation, "weights": self.weights}
        return {name: found and found.to_dict() for name, found in both.items()}

    def findings(self) -> dict[str, object]:
        audited, registered = self.audited_call, self.registered_call
        return {
            "readout": self.rules.readout,
            "audited": audited and audited.to_json() | {"profile": self.profile},
            "registered": registered and registered.to_json(),
            "disagreement": self.disagreement,
            **self.explanations(),
            **self.extras,
        }

    def about_pair(self) -> dict[str, object]:
        """What the manifest needs for the calls to be made again."""
        about = {
            "name": self.name,
            "sides": self.sides,
            "conditions": self.conditions,
            "judged": list(self.summary.baselines),
            "protocols": self.summary.protocols(),
            "paired": self.measured is None or self.measured.paired,
            "unmatched": self.unmatched,
            **self.rules.to_json(),
        }
        if self.measured and (failed := self.measured.failed(*self.measured.judged)):
            about["failed_seeds"] = failed
        # Without any cells, no table holds the two policies' means.
        return about if self.summary.cells else about | {"baselines": self.summary.baselines}

    def about(self) -> dict[str, object]:
        return self.run.to_json() | {"pairs": [self.about_pair()]}

    def minimal_patch(self) -> dict[str, object]:
        """The registered protocol's smallest qualifying set of layers."""
        registered, audited = self.registered_call, self.audited_call
        minimal = self.registered.minimal_patch if self.registered else None
        layers, success = list[str](), None
        if minimal and minimal != "distributed":
            cells = {d: self.summary.cells[Cell(REGISTERED, minimal, d)] for d in DIRECTIONS}
            success = {d: cell[self.rules.readout]._asdict() for d, cell in cells.items()}
            layers = minimal.split("+")
        return {
            "pair": self.name,
            "readout": self.rules.readout,
            "minimal_patch": minimal,
            "single_layer": minimal if len(layers) == 1 else None,
            "layer_pair": layers if len(layers) == 2 else None,
            "patch_success": success,
            "claim": registered.sentence if registered else "The registered protocol was not run.",
            "audited_claim": audited and audited.sentence,
        }

    def other_files(self) -> dict[str, bytes]:
        return _json_files(self.minimal_patch(), [self])

    def blocks(self) -> list[Block]:
        """All that it says, less the notes on the run."""
        rest = [*view.details(self), *_registered_details(self)]
        if self.disagreement:
            rest.append(Block("heading", "Why the protocols disagree"))
            rest.append(Block("text", self.disagreement))
        controls = view.controls(self)
        return [*_answer(self), *controls[:1], *as_detail(rest), *controls[1:]]

    def describe(self) -> list[Block]:
        scope = Block("note", "A verdict concerns this one pair, on these seeds.", detail=True)
        return [*self.blocks(), *notes(self.run, self.sides), scope]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        return list(view.suggestions(self))

    def figures(self) -> Figures:
        return view.figures(self)


def _json_files(minimal_patch: object, pairs: Sequence[PatchResult]) -> dict[str, bytes]:
    files = {MINIMAL_PATCH_FILE: minimal_patch}
    if explained := {p.name: p.explanations() for p in pairs if p.explanation or p.weights}:
        files[EXPLANATIONS_FILE] = explained
    return {name: json_text(content).encode() for name, content in files.items()}


def _answer(result: PatchResult) -> list[Block]:
    """The audit's, if it was run. The registered call is a detail, off the study's readouts."""
    summary, rules, call = result.summary, result.rules, result.registered_call
    if result.audited is not None:
        if call is None or call.verdict.withheld == "no-gap":
            return view.answer(result)
        said = call.sentence
        if call.verdict.locus and not result.audited.locus:
            said += " The audit does not confirm it."
        if result.disagreement:
            said += " Rely on the answer above."
        is_detail = rules.readout not in STUDY_READOUTS
        return [*view.answer(result), Block("text", said, detail=is_detail)]
    assert call is not None
    marks, terms = {}, dict[str, str]()
    for cell in (cell for cell in summary.cells if cell.layer in rules.hidden_layers):
        if is_destructive(summary, rules, cell):
            marks[cell] = " *"
            terms |= view.no_evidence([DESTRUCTIVE])
        elif clears(summary.cells[cell][rules.readout]):
            marks[cell] = " passes"
            terms["passes"] = "80% or more, overall and as the seeds' mean and median"
    blocks = [Block("lead", call.sentence), view.comparison(result)]
    blocks += view.layer_table(result, REGISTERED, marks, terms)
    return [*blocks, _UNAUDITED] if call.verdict.locus else blocks


def _registered_details(result: PatchResult) -> list[Block]:
    if result.registered_call is None:
        return []
    verdict, rules = result.registered_call.verdict, result.rules
    blocks = view.heading(REGISTERED, result.registered_call)
    if verdict.withheld == "no-gap":
        return blocks
    blocks.append(Block("text", f"Minimal patch: {verdict.minimal_patch or 'none'}."))
    cells = result.cells[result.cells["protocol"] == REGISTERED]
    (mean, median, _), main = Columns.of(rules.readout).statistics, Columns.of(rules.main_readout)
    # A pair of whole layers repeats its deeper layer, unless the table came from elsewhere.
    deeper = cells.assign(layer=cells["layer"].str.rpartition("+")[2])
    shown = cells[~deeper.duplicated(["layer", "direction", mean])]
    rows = [
        (
            DIRECTION_NAMES[row["direction"]],
            row["layer"],
            number(row[mean]),
            number(row[median]),
            with_interval(row, "transfer"),
            number(row.get(main.mean("patched"))),
            "destructive" if row["destructive"] else "clears" if row["clears_p4"] else "",
        )
        for row in shown.sort_values("direction", ascending=False, kind="stable").to_dict("records")
    ]
    header = ("direction", "layer", "mean", "median", "ratio of means", main.label, "")
    blocks.append(table("Patch success with a replayed donor", header, rows, _REPLAY_TERMS))
    if len(shown) < len(cells):
        blocks.append(Block("note", "Each consecutive pair of layers equals its deeper layer."))
    if note := _DESTRUCTIVE_TEST.get(verdict.destructive_test):
        blocks.append(Block("note", note.format(rules.main_readout)))
    return blocks


def _place(pair: PatchResult) -> str:
    """A pair's answer in a few words."""
    verdict = pair.audited or pair.registered
    assert verdict is not None
    if verdict.locus is not None:
        return f"{'built up by' if verdict.call == 'distributed' else 'at'} {verdict.locus}"
    is_explained = pair.explanation is not None and pair.explanation.call != "no-gap"
    is_slight = pair.measured is not None and pair.measured.has_slight_gap(pair.rules.readout)
    differs = pair.has_gap or is_slight or is_explained
    return "not placed in a layer" if differs else "not measurable"


@dataclass(repr=False)
class PooledPatchResult(Result):
    """Several pairs. Those with the same layers and readout, and with a gap, are pooled."""

    kind = "pooled_patch"
    pairs: list[PatchResult]

    def __post_init__(self) -> None:
        self.run = Run.joined(pair.run for pair in self.pairs)

    @cached_property
    def pooled(self) -> pd.DataFrame:
        return pooled_transfers(self.pairs)

    def shared_call(self, protocol: str) -> dict[str, str | None] | None:
        """What every pair gives. Where they differ, the call is `mixed` and the rest None."""
        verdicts = [getattr(pair, protocol) for pair in self.pairs]
        if None in verdicts:
            return None
        shared = {}
        for part in _PARTS[protocol]:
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
        shared = {protocol: self.shared_call(protocol) for protocol in _PARTS}
        return {**shared, "pairs": each, "pooled": self.pooled}

    def other_files(self) -> dict[str, bytes]:
        return _json_files({"pairs": [pair.minimal_patch() for pair in self.pairs]}, self.pairs)

    def answers(self) -> list[Block]:
        rows, terms, unsettled = [], dict[str, str](), 0
        is_coded = all(pair.rules.readout in STUDY_READOUTS for pair in self.pairs)
        for pair in self.pairs:
            call = pair.audited_call or pair.registered_call
            explained = pair.explanation or pair.weights
            confirmed = [f.condition for f in (explained.found if explained else []) if f.confirmed]
            row = [pair.name, _place(pair), confirmed[0] if confirmed else "-"]
            if call and call.settled is False:
                row[1], unsettled = f"{row[1]} (unsettled)", unsettled + 1
            rows.append([*row, view.in_short(pair.registered)] if is_coded else row)
            if is_coded and pair.registered and pair.registered.call:
                terms[pair.registered.call] = MEANINGS[pair.registered.call]
        lead = f"The {len(rows)} pairs do not give one answer."
        if len(places := set(map(_place, self.pairs))) == 1:
            lead = f"In each of the {len(rows)} pairs, the difference is {places.pop()}."
        if unsettled:
            lead += f" It is unsettled for {unsettled} of them, and needs more seeds."
        header = ("pair", "the difference is", "the gap is traced to", "registered")[: len(rows[0])]
        blocks = [Block("lead", lead), table("", header, rows, terms)]
        return blocks if all(pair.audited for pair in self.pairs) else [*blocks, _UNAUDITED]

    def describe(self) -> list[Block]:
        rest = view.pooled_tables(self.pooled)
        for pair in self.pairs:
            rest += [Block("heading", pair.name), *pair.blocks()]
        return [*self.answers(), *as_detail(rest), *notes(self.run)]

    @property
    def replays(self) -> Sequence[Replayable]:
        return [each for pair in self.pairs for each in pair.replays]

    def figures(self) -> Figures:
        drawn: Figures = {}
        for place, pair in enumerate(self.pairs, 1):
            # Only a bundled pair's name is safe in a file name.
            label = pair.name if re.fullmatch(r"[a-z]+-v\d", pair.name) else f"pair-{place}"
            drawn |= {f"{label}-{name}": draw for name, draw in pair.figures().items()}
        return drawn
