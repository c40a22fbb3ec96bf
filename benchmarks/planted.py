"""Score both protocols, and a weight-difference baseline, on pairs with a known answer.

    python -m benchmarks.planted calibration   # prints the thresholds that this set favours
    python -m benchmarks.planted scoring       # prints the table in docs/trust.md

Each pair's measurements are kept in benchmarks/results/, so a run carries on where it stopped.
Delete that file to measure afresh.
"""

import argparse
import json
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.planted_pairs import SETS, Case, cases
from hookedmesa import Pair, Trial
from hookedmesa.analyses.patch.run import audited_sweep, rules_for
from hookedmesa.matching.symmetry import apply_relabelling
from hookedmesa.matching.weights import find_matchings, folded_matrices
from hookedmesa.mesa.patching.registered import registered_verdict
from hookedmesa.mesa.patching.run import registered_sweep
from hookedmesa.stats.audited import HEAD, THRESHOLDS, Thresholds, audited_verdict
from hookedmesa.stats.patching import Actions, Baseline, Cell, Rules, Success, Summary

GRID = {
    "overshoot": (0.15, 0.25, 0.4),
    "disagreement": (0.2, 0.4, 0.6),
    "likeness": (0.5, 0.6, 0.7, 0.8, 0.9),
    "earlier_likeness": (0.5, 0.6, 0.7),
    "detour": (1.1, 1.25, 1.5, 2.0, 3.0),
}
# A wrong layer costs as much as three right ones earn; abstaining costs nothing.
WRONG_COST = 3


def measure(case: Case, seeds: int = 64) -> dict[str, Any]:
    """What `patch` measures, and the two answers that do not depend on the audit's thresholds."""
    pair, trial = Pair.of(*case.build()), Trial.of(seeds=seeds)
    hidden = pair.protected.hidden_layers
    matchings = find_matchings(pair.protected, pair.collapsed)
    measured = registered_sweep(pair, hidden, trial)
    measured = replace(measured, patched=measured.patched | audited_sweep(pair, matchings, trial))
    summary, rules = measured.summary, rules_for(pair, hidden, trial, measured)
    matched = apply_relabelling(pair.collapsed, matchings[0].layers)
    differences = [
        (a - b).norm()
        for a, b in zip(*map(folded_matrices, (pair.protected, matched)), strict=True)
    ]
    record = {name: getattr(case, name) for name in ("name", "group", "kind", "truth")} | {
        "registered": registered_verdict(summary, rules).locus,
        "weights": [*hidden, HEAD][np.argmax(differences)] if max(differences) > 1e-4 else None,
        "rules": rules.to_json(),
        "baselines": summary.baselines,
        "cells": [(c, by, summary.actions[c]) for c, by in summary.cells.items() if c.is_audited],
    }
    return json.loads(json.dumps(record), parse_float=lambda text: round(float(text), 4))


def audited(record: dict[str, Any], limits: Thresholds = THRESHOLDS) -> Any:
    summary = Summary(
        {name: Baseline(*values) for name, values in record["baselines"].items()},
        {Cell(*c): {n: Success(*s) for n, s in by.items()} for c, by, _ in record["cells"]},
        {Cell(*c): Actions(*actions) for c, _, actions in record["cells"]},
    )
    return audited_verdict(summary, Rules.from_json(record["rules"]), limits)


def outcome(answer: str | None, truth: str | None) -> str:
    return "right" if answer == truth else "abstained" if answer is None else "wrong"


def calibrate(records: list[dict[str, Any]]) -> Thresholds:
    """Of the settings that score best, the one nearest the middle of them."""
    places = np.array(list(product(*(range(len(values)) for values in GRID.values()))))
    settings = [
        replace(THRESHOLDS, **{n: GRID[n][i] for n, i in zip(GRID, p, strict=True)}) for p in places
    ]
    outcomes = [
        [outcome(audited(r, limits).locus, r["truth"]) for r in records] for limits in settings
    ]
    scores = np.array(
        [found.count("right") - WRONG_COST * found.count("wrong") for found in outcomes]
    )
    best = np.flatnonzero(scores == scores.max())
    print(f"{len(best)} of {len(settings)} settings share the best score, {scores.max()}.")
    return settings[best[np.square(places[best] - places[best].mean(axis=0)).sum(axis=1).argmin()]]


def score_table(records: list[dict[str, Any]]) -> pd.DataFrame:
    """Right / abstained / wrong. Where there is no locus, naming none is right."""
    rows = {}
    for group, kind in dict.fromkeys((r["group"], r["kind"]) for r in records):
        chosen = [r for r in records if (r["group"], r["kind"]) == (group, kind)]
        row: dict[str, Any] = {"pairs": len(chosen)}
        for method in ("audited", "registered", "weights"):
            found = [
                outcome(audited(r).locus if method == "audited" else r[method], r["truth"])
                for r in chosen
            ]
            row[method] = " / ".join(
                str(found.count(name)) for name in ("right", "abstained", "wrong")
            )
        rows[f"{group}: {kind}"] = row
    return pd.DataFrame(rows).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=SETS)
    name = parser.parse_args().set
    path = Path(__file__).parent / "results" / f"planted-{name}.jsonl"
    path.touch()
    records = [json.loads(line) for line in path.read_text().splitlines()]
    for case in cases(name):
        if case.name not in [record["name"] for record in records]:
            records.append(measure(case))
            with path.open("a") as stream:
                print(json.dumps(records[-1], separators=(",", ":")), file=stream)
    print(score_table(records).to_string())
    for record in records:
        if (verdict := audited(record)).locus != record["truth"]:
            print(f"missed {record['name']}: {verdict.call}, {verdict.locus or verdict.reason}")
    if name == "calibration":
        print(calibrate(records))


if __name__ == "__main__":
    main()
