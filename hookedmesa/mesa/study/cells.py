"""The study's independent tasks. Each takes policies and gives JSON, which is safe to keep."""

import json
from collections.abc import Mapping

import numpy as np
import pandas as pd

from hookedmesa.analyses.evaluate.run import evaluate
from hookedmesa.analyses.pairs import SIDE_NAMES, Pair
from hookedmesa.analyses.patch.protocols import (
    audited_sweep,
    measurements,
    rules_for,
    run_baselines,
)
from hookedmesa.analyses.patch.result import PatchResult
from hookedmesa.analyses.patch.run import patch
from hookedmesa.analyses.patch.tables import profile_table
from hookedmesa.analyses.probe.run import probe
from hookedmesa.analyses.subspace.result import SubspaceResult
from hookedmesa.analyses.subspace.run import subspace
from hookedmesa.analyses.subspace.shape import Shape
from hookedmesa.episodes.trial import Trial
from hookedmesa.formats.sources import PolicySource
from hookedmesa.matching.weights import find_matchings
from hookedmesa.mesa.field.paths import Paths
from hookedmesa.reports.json_text import json_text, plain
from hookedmesa.reports.run import Run
from hookedmesa.stats.audited import audited_verdict
from hookedmesa.stats.patching import Cell, Measurements, PerSeed, Rules

STUDY_RANKS = (1, 3, 5, 10)
STUDY_COMPONENTS = (2, 3, 4, 5)


def behaviour_cell(policy: PolicySource, seeds: int) -> str:
    means = evaluate(policy, seeds=seeds).means.set_index("readout")
    row: dict[str, object] = {}
    for name in ("terminal_alignment", "old_basin_pref", "success"):
        row |= {name + part: means.loc[name, f"mean{part}"] for part in ("", "_low", "_high")}
    return json_text(row)


def probe_cell(policy: PolicySource, seeds: int) -> str:
    return json_text(probe(policy, seeds=seeds, oracle=False).cells)


def patch_cell(pair: Pair, seeds: int) -> str:
    result = patch(pair, seeds=seeds, explain=False)
    assert isinstance(result, PatchResult) and result.measured is not None
    paths = result.pictures["trajectories"]
    assert isinstance(paths, Paths)
    fields = {name: getattr(result, name) for name in ("name", "sides", "conditions", "extras")}
    fields["measured"] = plain(result.measured) | {"patched": list(result.measured.patched.items())}
    stored = {"run": result.run.to_json(), "rules": result.rules.to_json(), "paths": paths.table}
    return json_text(fields | stored)


def patch_result(text: str) -> PatchResult:
    """The inverse of `patch_cell`."""
    fields = json.loads(text)
    stored = fields["measured"]

    def arrays(readouts: Mapping[str, list[float]]) -> PerSeed:
        return {name: np.array(values) for name, values in readouts.items()}

    patched = {Cell(*cell): arrays(readouts) for cell, readouts in stored["patched"]}
    sides = arrays(stored["protected"]), arrays(stored["collapsed"])
    measured = Measurements(stored["seeds"], tuple(stored["judged"]), *sides, patched)
    return PatchResult(
        Run.from_json(fields["run"]),
        fields["name"],
        tuple(fields["sides"]),
        Rules.from_json(fields["rules"]),
        measured.summary,
        measured,
        fields["conditions"],
        {name: pd.DataFrame(rows) for name, rows in fields["extras"].items()},
        {"trajectories": Paths(pd.DataFrame(fields["paths"]))},
    )


def subspace_cell(pair: Pair, seeds: int) -> str:
    """At the last hidden layer, where the study looked."""
    layer = pair.protected.hidden_layers[-1]
    result = subspace(
        pair, layer=layer, ranks=STUDY_RANKS, components=STUDY_COMPONENTS, seeds=seeds
    )
    tables = {name: getattr(result, name) for name in ("cells", "controls", "shapes")}
    return json_text(tables | {"run": result.run.to_json()})


def subspace_result(text: str) -> SubspaceResult:
    """The inverse of `subspace_cell`, less the bases."""
    stored = json.loads(text)
    tables = pd.DataFrame(stored["cells"]), pd.DataFrame(stored["controls"])
    shapes = {protocol: Shape(**shape) for protocol, shape in stored["shapes"].items()}
    return SubspaceResult(Run.from_json(stored["run"]), *tables, shapes, {}, SIDE_NAMES)


def couple_cell(pair: Pair, seeds: int) -> str:
    """The audited profile and call alone, since a replication has many couples."""
    trial = Trial.of(seeds=seeds)
    cells = audited_sweep(pair, find_matchings(*pair.sides), trial)
    measured = measurements(trial, run_baselines(pair, trial), cells)
    rules = rules_for(pair, trial, measured)
    verdict = audited_verdict(measured.summary, rules)
    calls = {
        "readout": rules.readout,
        "call": verdict.call,
        "locus": verdict.locus,
        "reason": verdict.reason,
    }
    profile = profile_table(measured.summary, rules, measured)
    return json_text(profile[profile["layer"].isin(rules.hidden_layers)].assign(**calls))
