"""`list_zoo`: the bundled policies, beside the study's published figures."""

from pathlib import Path

import pandas as pd

from hookedmesa.mesa.zoo.catalogue import LARGE, WEIGHTS, ZOO, read_manifest
from hookedmesa.mesa.zoo.result import ZooListing
from hookedmesa.reports.run import Run


def _original_rows(root: Path) -> list[dict[str, object]]:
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
    """The bundled policies' behaviour, beside the published figures.

    Args:
        root: The Mesa study's folder. Its original policies are then evaluated and listed.
        folder: A zoo that `train_zoo` built, in place of the bundled one.
    """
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
        entry = catalogue.get(str(row.pop("role")))
        row["published_alignment"] = entry and entry.published_alignment
        row["published_basin_pref"] = entry and entry.published_basin_pref
    notes = ["These are this project's own training runs, not the Mesa study's weights."]
    run = Run(notes=tuple(notes) if root is None else ())
    return ZooListing(run, pd.DataFrame(rows), missing)
