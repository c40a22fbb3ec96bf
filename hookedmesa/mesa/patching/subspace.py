"""`subspace`: a layer's directions, patched under each protocol, with the study's shape call."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import pandas as pd

from hookedmesa.analyses.common import describe_run
from hookedmesa.analyses.pairs import PairSource, load_pair, prepare_pair
from hookedmesa.analyses.patch.findings import STATUS_WORDS
from hookedmesa.analyses.patch.run import PatchPlan, patched_layers, rules_for, unpatched
from hookedmesa.analyses.subspace import view
from hookedmesa.analyses.subspace.run import (
    CONTROLS,
    LEARNED,
    METHODS,
    PCA,
    Request,
    Subspaces,
    patch_subspaces,
)
from hookedmesa.analyses.subspace.view import Shape
from hookedmesa.directions.basis import Basis, basis_to_bytes, load_basis
from hookedmesa.episodes.trial import TrialOptions
from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.matching.weights import match
from hookedmesa.mesa.patching.registered import (
    DESTRUCTIVE,
    MEANINGS,
    clears,
    is_destructive,
    moved,
    shape_call,
)
from hookedmesa.mesa.patching.run import patch_pair, protocols_for
from hookedmesa.mesa.patching.tables import STUDY_READOUTS, judged_row
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block, as_detail, meanings
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.stats.audited import COUNTING, TRANSFERRED, cell_status
from hookedmesa.stats.patching import AUDITED, Rules, Summary

REPRODUCED_WITHIN = 0.05
MOST_VARIANCE = 0.9


def _shortfall(whole: Summary, rules: Rules) -> str | None:
    """Why the whole layer's two cells do not make it a locus, in the table's own figures."""
    figures = {cell: moved(whole, rules.readout, cell) for cell in whole.cells}
    if whole.protocols() == [AUDITED]:
        statuses = {cell: cell_status(whole, rules, cell) for cell in figures}
        failed = {cell: STATUS_WORDS[s] for cell, s in statuses.items() if s != TRANSFERRED}
    else:
        failed = {cell: DESTRUCTIVE for cell in figures if is_destructive(whole, rules, cell)}
        if not failed and not any(clears(each[rules.readout]) for each in whole.cells.values()):
            return f"{' and '.join(figures.values())}, so neither passes the 80% bar"
    return "; ".join(f"{figures[cell]}, and {why}" for cell, why in failed.items()) or None


def judge(found: Subspaces, rules: Rules) -> tuple[list[dict[str, object]], Shape]:
    """A row for each candidate and direction, and the shape call."""
    whole, cells, spread = found.runs[0].summary, list(found.runs[0].patched), found.spread

    def typical(summary: Summary) -> list[float]:
        """Where seeds are not paired, only the ratio of means has a meaning."""
        successes = (summary.cells[cell][rules.readout] for cell in cells)
        return [each.median if found.runs[0].paired else each.ratio for each in successes]

    rows, reproduced = [], {}
    for candidate, measured in zip(found.candidates, found.runs, strict=True):
        summary = measured.summary
        counts = all(cell_status(summary, rules, c) in COUNTING for c in cells if c.is_audited)
        both = zip(typical(summary), typical(whole), strict=True)
        works = counts and all(part >= layer - REPRODUCED_WITHIN for part, layer in both)
        rank = len(spread.mean) if candidate.basis is None else candidate.basis.rank
        if candidate.kind in METHODS:
            reproduced[rank] = works
        for cell in cells:
            basis = candidate.towards(cell.direction)
            variance = 1.0 if basis is None else float(spread.variance_shares(basis).sum())
            rows.append(
                {"subspace": candidate.kind, "rank": rank, "k_eff": rank}
                | {"variance_captured": variance, "reproduced": works}
                | judged_row(summary, rules, cell)
            )
    has_gap = bool(whole.baselines[rules.readout].has_gap)
    for_variance = spread.rank_holding(MOST_VARIANCE)
    shortfall = _shortfall(whole, rules) if has_gap else None
    # The shape call is about principal components, whose variance it reads.
    is_called = has_gap and any(each.kind == PCA for each in found.candidates)
    call = shape_call(not shortfall, for_variance, reproduced) if is_called else None
    fewest = min((rank for rank, works in reproduced.items() if works), default=None)
    is_slight = found.runs[0].has_slight_gap(rules.readout)
    return rows, Shape(cells[0].layer, call, has_gap, for_variance, fewest, shortfall, is_slight)


def _doubt(row: Any) -> str:
    """Why a row's figure is no evidence, if it is none."""
    if row["protocol"] == AUDITED:
        return "" if row["counts"] else STATUS_WORDS.get(row["status"], "")
    return DESTRUCTIVE if row["destructive"] else ""


@dataclass(frozen=True, repr=False)
class SubspaceResult(Result):
    """`shapes` and `bases` are by protocol. Learned bases are also there as `PROTOCOL-rank-N`."""

    kind = "subspace"
    run: Run
    cells: pd.DataFrame
    controls: pd.DataFrame
    shapes: dict[str, Shape]
    bases: dict[str, Basis]
    sides: tuple[str, str]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"subspace.csv": self.cells, "subspace-controls.csv": self.controls}

    def findings(self) -> dict[str, object]:
        return {"shape": self.shapes, "controls": self.controls}

    def other_files(self) -> dict[str, bytes]:
        return {f"basis-{name}.safetensors": basis_to_bytes(b) for name, b in self.bases.items()}

    def _everything(self) -> pd.DataFrame:
        rows = pd.concat([self.cells, self.controls], ignore_index=True)
        return rows.assign(doubt=[_doubt(row) for row in rows.to_dict("records")])

    def describe(self) -> list[Block]:
        everything, settings = self._everything(), self.run.settings
        short, rest = list[Block](), list[Block]()
        for protocol, shape in sorted(self.shapes.items()):
            own = everything[everything["protocol"] == protocol]
            said = view.sentence(protocol, shape, own)
            remarks = view.head_remarks(own) if shape.has_gap and not shape.shortfall else []
            if not short:
                short = [Block("lead", said, terms=meanings(settings["readout"])), *remarks]
                if shape.has_gap:
                    short.append(view.ranks_table(view.in_view(own, shape), self.sides))
            if protocol != AUDITED and shape.call and settings["readout"] in STUDY_READOUTS:
                meaning = MEANINGS.get(shape.call, "the ranks tried show neither few nor many")
                call = f"The Mesa study's registered call is {shape.call}"
                short.append(Block("text", f"{call}: with replayed activations, {meaning}."))
            title = ": ".join(filter(None, (f"{protocol.title()} protocol", shape.call)))
            rest += [Block("heading", title), Block("text", said), *remarks]
            rest.append(view.ranks_table(own, self.sides))
        legend = (
            "A subspace reproduces the layer's effect when, both ways, its median over seeds is at "
            "most 0.05 under the layer's; or its share of the gap, where episodes do not repeat. "
            f"Whatever was fitted used {settings['fit_seeds']} seeds from "
            f"{settings['fit_seed_start']}."
        )
        rest.append(Block("text", legend))
        return [*short, *as_detail(rest), *provenance(self.run, self.sides)]

    def figures(self) -> Figures:
        return {"subspace-ranks": lambda: view.draw_ranks(self._everything(), self.shapes)}


def subspace(
    pair: PairSource,
    *,
    method: str = PCA,
    layer: str | None = None,
    ranks: Sequence[int] | None = None,
    components: Sequence[int] = (),
    basis: Basis | str | Path | None = None,
    protocol: str | None = None,
    fit_seed_start: int | None = None,
    root: str | Path | None = None,
    **options: Unpack[TrialOptions],
) -> SubspaceResult:
    """Patch only a few of the directions in which two policies' activations differ.

    Args:
        pair: A bundled pair's name, a tuple (better, worse), or a `Pair`.
        method: `pca` takes the leading directions of the difference. `learned` fits each rank
            by gradient, so that the patched actions are the donor's.
        layer: A site of the actor's network. By default, each protocol's locus.
        ranks: By default 1, 2, 3, 5, 10 and 20.
        components: Directions to patch together and alone, counted from 1.
        basis: Saved directions, in place of fitted ones.
        protocol: `registered`, `audited` or `both`. By default both, or `audited` for `learned`.
        fit_seed_start: The first of the seeds to fit on. By default 30000.
        root: The folder of a named pair's original files.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> pair = ("small-signature-terminal", "small-reward")
        >>> subspace(pair, layer="net.3", ranks=[2], seeds=4).bases["audited"].rank
        2
    """
    if method not in METHODS:
        raise unknown_name("method", method, METHODS)
    if method == LEARNED and (basis is not None or len(components)):
        raise InputError(
            f"{option('method', LEARNED)} fits each rank afresh, so it takes neither "
            f"{option('basis')} nor {option('components')}."
        )
    if protocol is None:
        protocol = AUDITED if method == LEARNED else "both"
    trial, ready = prepare_pair(load_pair(pair, root), options)
    trial, fitting = trial.held_out(fit_seed_start)
    hidden, policy, notes = patched_layers(ready), ready.protected, []
    if {*trial.seeds} & {*fitting.seeds}:
        notes.append("The directions were fitted on seeds that also score them.")
    saved = load_basis(basis) if isinstance(basis, str | Path) else basis
    if layer is None and saved is not None:
        layer = saved.layer
    if layer is not None and layer not in policy.wiring.sites:
        raise unknown_name("layer", layer, policy.wiring.sites)
    request = Request(method, saved, ranks, list(components))
    # Finding the locus is slow, so first refuse a rank that no layer could hold.
    if layer is not None or saved is None:
        widest = layer or max(hidden, key=policy.width)
        request.ranks_at(widest, policy.width(widest))
    pairs = dict.fromkeys(protocols_for(protocol, ready, trial, notes), ready)
    if AUDITED in pairs:
        pairs[AUDITED] = replace(ready, collapsed=match(ready.collapsed, to=policy))

    layers = dict.fromkeys(pairs, layer or hidden[-1])
    if layer is None:
        located = patch_pair(ready, trial, PatchPlan(pictures=False), protocol)
        assert located.measured is not None
        alone = replace(located.measured, patched={})
        for name in pairs:
            if (locus := getattr(located, name).locus) in hidden:
                layers[name] = locus
            else:
                notes.append(f"The {name} protocol names no hidden layer, so the last one is used.")
    else:
        alone = unpatched(ready, trial)
        if not policy.site(layer).cuts:
            notes.append(f"Some of the network goes around {layer}, and stays the recipient's.")

    rules, rows, shapes, bases = rules_for(ready, hidden, trial, alone), [], {}, dict[str, Basis]()
    for name, site in layers.items():
        found = patch_subspaces(pairs[name], name, site, request, (trial, fitting), alone)
        judged, shapes[name] = judge(found, rules)
        rows += judged
        bases |= found.bases
    table = pd.DataFrame(rows)
    is_control = table["subspace"].isin(CONTROLS)
    run = describe_run(
        ready.sides,
        trial,
        notes,
        inputs=[basis] if isinstance(basis, str | Path) else [],
        pair=ready.name,
        layers=layers,
        readout=rules.readout,
        method=method,
        protocol=protocol,
        fit_seeds=len(fitting.seeds),
        fit_seed_start=fitting.seeds[0],
    )
    cells, controls = (table[rows].reset_index(drop=True) for rows in (~is_control, is_control))
    return SubspaceResult(run, cells, controls, shapes, bases, ready.names)
