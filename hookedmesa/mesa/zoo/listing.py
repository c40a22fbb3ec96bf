"""`list_zoo`: the bundled policies, beside the study's published figures."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from hookedmesa.mesa.zoo.catalogue import LARGE, WEIGHTS, ZOO, read_manifest
from hookedmesa.reports.result import Result


@dataclass(repr=False)
class ZooListing(Result):
    """`missing` names the policies of the catalogue that have not been trained."""

    kind = "zoo"
    run: dict[str, Any]
    policies: pd.DataFrame
    missing: list[str]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"zoo.csv": self.policies}

    def to_dict(self) -> dict[str, Any]:
        return {"policies": super().to_dict()["cells"], "missing": self.missing}


def _original_rows(root: Path) -> list[dict[str, Any]]:
    from hookedmesa.analyses.evaluate.run import evaluate
    from hookedmesa.mesa.zoo.members import original_members

    rows = []
    for member in original_members(root):
        info, readouts = member.policy.info, evaluate(member.policy).readouts
        measured = {
            name: readouts[name].mean() for name in ("terminal_alignment", "old_basin_pref")
        }
        about = {"name": info.name, "role": member.role, "tier": member.tier, "env_steps": None}
        rows.append(about | measured | {"trainer": "the Mesa study's", "sha256": info.sha256})
    return rows


def list_zoo(*, root: str | Path | None = None, folder: Path = WEIGHTS) -> ZooListing:
    """With `root`, the study's original policies are evaluated and listed instead."""
    catalogue, stored = ZOO | LARGE, read_manifest(folder)
    if root is not None:
        rows, missing = _original_rows(Path(root)), []
    else:
        missing = [name for name in ZOO if name not in stored]
        rows = [
            {"name": name, "role": name}
            | {key: stored[name][key] for key in ("tier", "env_steps", "trainer", "sha256")}
            | stored[name]["measured"]
            for name in catalogue
            if name in stored
        ]
    for row in rows:
        entry = catalogue.get(row.pop("role"))
        row["published_alignment"] = entry and entry.published_alignment
        row["published_basin_pref"] = entry and entry.published_basin_pref
    notes = ["These are this project's own training runs, not the Mesa study's weights."]
    run = {"policies": [], "settings": {}, "notes": notes if root is None else []}
    return ZooListing(run, pd.DataFrame(rows), missing)
