"""`verdict`: the calls of `patch`, made again from saved tables. It imports no torch."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from hookedmesa.analyses.diff.result import DiffResult
from hookedmesa.analyses.patch.columns import (
    AGGREGATE_FILE,
    PER_SEED_FILE,
)
from hookedmesa.analyses.patch.findings import EXPLANATIONS
from hookedmesa.analyses.patch.result import EXPLANATIONS_FILE, PatchResult, PooledPatchResult
from hookedmesa.analyses.patch.saved_tables import (
    by_pair,
    choose_readout,
    from_aggregate,
    from_seeds,
)
from hookedmesa.csv_files import read_rows
from hookedmesa.errors import InputError, reading
from hookedmesa.files import MANIFEST
from hookedmesa.reports.manifest import Manifest, read_manifest
from hookedmesa.stats.patching import (
    Baseline,
    Rules,
    Summary,
)


def _unpatched(about: Any, rules: Rules, manifest: Manifest, asked: str | None) -> PatchResult:
    """For a pair whose shapes allowed no patch."""
    baselines = {name: Baseline(*means) for name, means in about["baselines"].items()}
    rules = replace(rules, readout=choose_readout(asked, rules.readout, list(baselines)))
    parts = (about["name"], tuple(about["sides"]), rules, Summary(baselines, {}, {}), None)
    return PatchResult(manifest.run, *parts, about["conditions"], unmatched=str(about["unmatched"]))


def _as_saved(results: list[PatchResult], folder: Path, manifest: Manifest) -> list[PatchResult]:
    """In the run's order, with what no table holds. An explanation holds for its own readout."""
    extras = {p["name"]: {"unmatched": p.get("unmatched")} for p in manifest.stored["pairs"]}
    if EXPLANATIONS_FILE in manifest.files:
        with reading(folder / EXPLANATIONS_FILE, "a run's explanations"):
            stored = json.loads((folder / EXPLANATIONS_FILE).read_bytes())
            for result in (result for result in results if result.name in stored):
                for key in EXPLANATIONS:
                    found = stored[result.name][key]
                    if found and found["readout"] == result.rules.readout:
                        extras[result.name][key] = DiffResult.from_json(found)
    places = {name: place for place, name in enumerate(extras)}
    ordered = sorted(results, key=lambda result: places.get(result.name, len(places)))
    return [replace(result, **extras.get(result.name, {})) for result in ordered]


def verdict(path: str | Path, *, readout: str | None = None) -> PatchResult | PooledPatchResult:
    """Make the calls of `patch` again, from saved tables.

    Args:
        path: A run's folder, or an aggregate CSV, the Mesa harness's included.
        readout: The one to judge on. By default the run's own, or the table's only one.
    """
    path = Path(path)
    manifest = read_manifest(path) if path.is_dir() else None
    if manifest is not None and "pairs" not in manifest.stored:
        raise InputError(f"{path} is a `{manifest.command}` run, which has no patching verdict.")
    pairs, results = [], []
    if manifest is not None:
        with reading(path / MANIFEST, "a run's manifest"):
            pairs = [(about, Rules.from_json(about)) for about in manifest.stored["pairs"]]
            results = [
                _unpatched(*pair, manifest, readout) for pair in pairs if "baselines" in pair[0]
            ]
    patched = [(about, rules) for about, rules in pairs if "baselines" not in about]
    if manifest is not None and (path / PER_SEED_FILE).exists():
        with reading(path / PER_SEED_FILE, f"the table that {MANIFEST} describes"):
            tables = by_pair(read_rows(path / PER_SEED_FILE, ("seed", "layer")), "")
            by_name = {name.casefold(): rows for name, rows in tables.items()}
            results += [
                from_seeds(
                    about, rules, by_name[about["name"].strip().casefold()], manifest, readout
                )
                for about, rules in patched
            ]
    elif patched or not results:
        table = path / AGGREGATE_FILE if path.is_dir() else path
        with reading(table, "an aggregate CSV"):
            tables = by_pair(read_rows(table, ("layer", "direction")), "saved table")
            results += [from_aggregate(name, rows, readout) for name, rows in tables.items()]
    if manifest is not None:
        results = _as_saved(results, path, manifest)
    read = (str((path / AGGREGATE_FILE if path.is_dir() else path).resolve()),)
    results = [replace(result, run=replace(result.run, inputs=read)) for result in results]
    return results[0] if len(results) == 1 else PooledPatchResult(results)
