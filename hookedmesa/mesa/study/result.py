"""The whole study's result."""

from pathlib import Path

import pandas as pd

from hookedmesa.analyses.patch.result import PooledPatchResult
from hookedmesa.analyses.probe.result import PROBE_FILE
from hookedmesa.mesa.study import view
from hookedmesa.mesa.study.findings import StudyFindings
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block
from hookedmesa.reports.markup import to_markdown
from hookedmesa.reports.result import Result


class StudyResult(StudyFindings, Result):
    """The study's `claims`, with the `policies`, `probes` and `patches` that they rest on."""

    kind = "study"
    # The files are meant to be committed, so they are kept small.
    float_format = "%.6g"

    def describe(self) -> list[Block]:
        return view.describe(self)

    def figures(self) -> Figures:
        return view.figures(self)

    def about(self) -> dict[str, object]:
        pairs = [result.about_pair() for result in self.patches]
        return self.run.to_json() | ({"pairs": pairs} if pairs else {})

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
        if len(self.follow_ons):
            tables["follow-ons.csv"] = self.follow_ons
        return tables | {f"replication-{n}.csv": t for n, t in self.replication.items() if len(t)}

    def findings(self) -> dict[str, object]:
        calls = [{"name": result.name} | result.calls() for result in self.patches]
        return {
            "behaviour": self.policies,
            "pairs": calls,
            "follow_ons": self.follow_ons,
            "replication": self.replication.get("shares"),
        }

    def other_files(self) -> dict[str, bytes]:
        links = "".join(f"\n![{name}](reports/{name}.png)\n" for name in self.figures())
        page = f"# The Mesa study, run again\n\n{to_markdown(self.describe())}\n## Figures\n{links}"
        patches = PooledPatchResult(self.patches).other_files() if self.patches else {}
        return patches | {"README.md": page.encode()}

    def save(self, folder: str | Path, overwrite: bool = False) -> Path:
        saved = super().save(folder, overwrite)
        for path in self.unfinished:
            path.unlink(missing_ok=True)
        return saved
