"""The study's independent tasks. Each takes policies and gives JSON, which is safe to keep."""

import json
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from hookedmesa.analyses.evaluate.run import evaluate
from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.patch.protocols import audited_sweep, rules_for, run_baselines
from hookedmesa.analyses.patch.result import PatchResult
from hookedmesa.analyses.patch.run import patch
from hookedmesa.analyses.patch.tables import profile_table
from hookedmesa.analyses.probe.run import probe
from hookedmesa.analyses.subspace.run import subspace
from hookedmesa.formats.sources import PolicySource
from hookedmesa.matching.weights import find_matchings
from hookedmesa.mesa.field.environment import ShadowField
from hookedmesa.reports.result import json_text
from hookedmesa.stats.audited import audited_verdict
from hookedmesa.stats.sweep import Cell, Measurements, PerSeed, Rules

STUDY_RANKS = (1, 3, 5, 10)
STUDY_COMPONENTS = (2, 3, 4, 5)


def behaviour_cell(policy: PolicySource, seeds: int) -> str:
    means = evaluate(policy, seeds=seeds).means.set_index("readout")
    row: dict[str, Any] = {}
    for name in ("terminal_alignment", "old_basin_pref", "success"):
        row |= {name + part: means.loc[name, f"mean{part}"] for part in ("", "_low", "_high")}
    return json_text(row)


def probe_cell(policy: PolicySource, seeds: int) -> str:
    return json_text(probe(policy, seeds=seeds, oracle=False).cells)


def patch_cell(pair: Pair, seeds: int) -> str:
    result = patch(pair, seeds=seeds)
    measured = result.measured
    assert measured is not None
    fields = {
        name: getattr(result, name) for name in ("run", "name", "sides", "conditions", "extras")
    }
    stored = vars(measured) | {"patched": list(measured.patched.items())}
    kept = {name: stored[name] for name in Measurements.__dataclass_fields__}
    return json_text(fields | {"rules": asdict(result.rules), "measured": kept})


def patch_result(text: str) -> PatchResult:
    """The inverse of `patch_cell`."""
    fields = json.loads(text)
    stored = fields.pop("measured")

    def arrays(readouts: dict[str, Any]) -> PerSeed:
        return {name: np.array(values) for name, values in readouts.items()}

    patched = {Cell(*cell): arrays(readouts) for cell, readouts in stored["patched"]}
    sides = arrays(stored["protected"]), arrays(stored["collapsed"])
    measured = Measurements(stored["seeds"], tuple(stored["judged"]), *sides, patched)
    fields["rules"] = Rules(**fields["rules"])
    fields["extras"] = {name: pd.DataFrame(rows) for name, rows in fields["extras"].items()}
    return PatchResult(**fields, summary=measured.summary, measured=measured)


def subspace_cell(pair: Pair, seeds: int) -> str:
    """At the last hidden layer, where the study looked."""
    layer = pair.protected.hidden_layers[-1]
    result = subspace(
        pair, layer=layer, ranks=STUDY_RANKS, components=STUDY_COMPONENTS, seeds=seeds
    )
    return json_text(
        {name: getattr(result, name) for name in ("run", "cells", "controls", "shapes")}
    )


def couple_cell(pair: Pair, seeds: int) -> str:
    """The audited profile and call alone, since a replication has many couples."""
    env = ShadowField()
    slate = env.slate(seeds)
    cells = audited_sweep(pair, find_matchings(pair.protected, pair.collapsed), env, slate)
    measured = Measurements(slate, env.judging.judged, *run_baselines(pair, env, slate), cells)
    rules = rules_for(pair, env, measured, None)
    verdict = audited_verdict(measured.summary, rules)
    calls = {
        "readout": rules.readout,
        "call": verdict.call,
        "locus": verdict.locus,
        "reason": verdict.reason,
    }
    profile = profile_table(measured.summary, rules, measured)
    return json_text(profile[profile["layer"].isin(rules.hidden_layers)].assign(**calls))
