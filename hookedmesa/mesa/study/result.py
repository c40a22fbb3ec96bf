"""The whole study's result."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from hookedmesa.analyses.patch.result import PatchResult, PooledPatchResult
from hookedmesa.analyses.probe.run import PROBE_FILE
from hookedmesa.analyses.subspace.run import SubspaceResult
from hookedmesa.mesa.study.predictions import TO_BASIN, TO_GOAL, gains
from hookedmesa.reports.result import Result

GOAL_GAIN, BASIN_R2 = f"last_layer_delta_r2_{TO_GOAL}", f"best_layer_r2_{TO_BASIN}"


@dataclass(repr=False)
class StudyResult(Result):
    """`replication` holds the tables `runs`, `shares` and `couples`, or nothing."""

    kind = "study"
    # The files are meant to be committed, so they are kept small.
    float_format = "%.6g"
    run: dict[str, Any]
    claims: pd.DataFrame
    policies: pd.DataFrame
    probes: pd.DataFrame
    patches: list[PatchResult]
    subspace: SubspaceResult | None
    replication: dict[str, pd.DataFrame]
    unfinished: list[Path]

    @property
    def cliff_step(self) -> pd.DataFrame:
        """What probes decode from each Medium mixed policy, by λ."""
        mixed = self.policies[(self.policies["tier"] == "medium") & self.policies["lambda"].notna()]
        rows = []
        for name, mix in zip(mixed["policy_id"], mixed["lambda"], strict=True):
            own = self.probes[self.probes["policy"] == name]
            to_basin = own[(own["feature"] == TO_BASIN) & own["layer"].str.startswith("net.")]
            rows.append((name, mix, gains(own, TO_GOAL).iloc[-1], to_basin["r2_test"].max()))
        names = ["policy", "lambda", GOAL_GAIN, BASIN_R2]
        return pd.DataFrame(rows, columns=names).sort_values("lambda")

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {
            "claims.csv": self.claims,
            "policies-summary.csv": self.policies,
            PROBE_FILE: self.probes,
            "axis-a-cliff-step.csv": self.cliff_step,
        }
        if self.patches:
            tables |= PooledPatchResult(self.patches).joined_tables()
        if self.subspace is not None:
            tables |= self.subspace.tables()
        return tables | {f"replication-{n}.csv": t for n, t in self.replication.items() if len(t)}

    def findings(self) -> dict[str, Any]:
        calls = [{"name": result.name} | result.calls for result in self.patches]
        return {
            "behaviour": self.policies,
            "pairs": calls,
            "replication": self.replication.get("shares"),
        }

    def other_files(self) -> dict[str, bytes]:
        return PooledPatchResult(self.patches).other_files() if self.patches else {}

    def save(self, folder: str | Path, overwrite: bool = False) -> Path:
        saved = super().save(folder, overwrite)
        for path in self.unfinished:
            path.unlink(missing_ok=True)
        return saved
