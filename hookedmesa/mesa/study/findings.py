"""What the whole study found."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from hookedmesa.analyses.patch.result import PatchResult
from hookedmesa.analyses.subspace.result import SubspaceResult
from hookedmesa.mesa.study.predictions import TO_BASIN, TO_GOAL, gains
from hookedmesa.reports.run import Run

GOAL_GAIN, BASIN_R2 = f"last_layer_delta_r2_{TO_GOAL}", f"best_layer_r2_{TO_BASIN}"


@dataclass(frozen=True, repr=False)
class StudyFindings:
    """`replication` holds the tables `runs`, `shares` and `couples`, or nothing. `follow_ons` is
    empty unless `medium-v1` was studied."""

    run: Run
    claims: pd.DataFrame
    policies: pd.DataFrame
    probes: pd.DataFrame
    patches: list[PatchResult]
    subspace: SubspaceResult | None
    follow_ons: pd.DataFrame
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
