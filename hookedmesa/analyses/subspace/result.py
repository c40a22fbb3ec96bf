"""Patch success against rank."""

from dataclasses import dataclass

import pandas as pd

from hookedmesa.analyses.subspace import pictures, view
from hookedmesa.analyses.subspace.shape import Shape
from hookedmesa.directions.basis import Basis, basis_to_bytes
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run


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

    def describe(self) -> list[Block]:
        everything = pd.concat([self.cells, self.controls])
        return [
            *view.describe(everything, self.shapes, self.run, self.sides),
            *provenance(self.run, self.sides),
        ]

    def figures(self) -> Figures:
        return {
            "subspace-ranks": lambda: pictures.draw_ranks(self.cells, self.controls, self.shapes)
        }
