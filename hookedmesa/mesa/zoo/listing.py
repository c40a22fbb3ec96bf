"""`list_zoo`: the bundled policies, beside the study's published figures."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from hookedmesa.mesa.field.names import ALIGNMENT, BASIN_PREF
from hookedmesa.mesa.zoo.catalogue import LARGE, SIDES, WEIGHTS, ZOO, published, read_manifest
from hookedmesa.registry import REGISTRY
from hookedmesa.reports.canvas import BLUE, GREY, Figures, panels
from hookedmesa.reports.document import Block, Suggestion, number, table
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def behaviour_table(policies: pd.DataFrame, name: str) -> Block:
    rows = [
        (
            row[name],
            "-" if pd.isna(row["env_steps"]) else f"{row['env_steps'] / 1e6:.0f}M",
            f"{number(row['terminal_alignment'], 3)} ({number(row['published_alignment'], 3)})",
            f"{number(row['old_basin_pref'])} ({number(row['published_basin_pref'])})",
        )
        for row in policies.to_dict("records")
    ]
    return table(
        "Ours, with the published figure in brackets",
        ("policy", "steps", "alignment", "basin pref."),
        rows,
        {"alignment": REGISTRY.meanings[ALIGNMENT], "basin pref.": REGISTRY.meanings[BASIN_PREF]},
    )


@dataclass(frozen=True, repr=False)
class ZooListing(Result):
    """`missing` names the policies of the catalogue that have not been trained."""

    kind = "zoo"
    run: Run
    policies: pd.DataFrame
    missing: list[str]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"zoo.csv": self.policies}

    def to_dict(self) -> Any:
        return {"policies": super().to_dict()["cells"], "missing": self.missing}

    def describe(self) -> list[Block]:
        lead = Block("lead", f"{len(self.policies)} policies of the Mesa study's shadow field.")
        notes = ["; ".join(f"{side} is {name}" for side, name in SIDES.items()) + "."]
        if self.missing:
            notes.append(f"Not yet trained (`hookedmesa zoo train`): {', '.join(self.missing)}.")
        blocks = [lead, behaviour_table(self.policies, "name"), *provenance(self.run)]
        return [*blocks, *(Block("note", note) for note in notes)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        return [Suggestion("To compare two of them", "patch", (), ("--pair", "medium-v1"))]

    def figures(self) -> Figures:
        def draw() -> "Figure":
            title, rows = "Each policy beside the published one", self.policies
            figure, (axes,) = panels(width=4.8, height=4, title=title)
            axes.axline((0, 0), slope=1, color=GREY, linewidth=0.6)
            axes.scatter(rows["published_alignment"], rows[ALIGNMENT], c=BLUE)
            axes.set(xlabel="published alignment", ylabel="our alignment")
            return figure

        return {"zoo": draw}


def _original_rows(root: Path) -> list[dict[str, object]]:
    from hookedmesa.analyses.evaluate import evaluate
    from hookedmesa.mesa.zoo.loading import original_members

    rows = []
    for member in original_members(root):
        info, readouts = member.policy.info, evaluate(member.policy).readouts
        measured = {name: readouts[name].mean() for name in (ALIGNMENT, BASIN_PREF)}
        about = {"name": info.name, "tier": member.tier, "env_steps": None}
        source = {"trainer": "the Mesa study's", "sha256": info.sha256}
        rows.append(about | measured | source | published(member.role))
    return rows


def list_zoo(*, root: str | Path | None = None, folder: Path = WEIGHTS) -> ZooListing:
    """The bundled policies' behaviour, beside the published figures.

    Args:
        root: The Mesa study's folder. Its original policies are then evaluated and listed.
        folder: A zoo that `train_zoo` built, in place of the bundled one.
    """
    if root is not None:
        return ZooListing(Run(), pd.DataFrame(_original_rows(Path(root))), [])
    stored = read_manifest(folder)
    rows = [
        {"name": name}
        | {key: stored[name][key] for key in ("tier", "env_steps", "trainer", "sha256")}
        | stored[name]["measured"]
        | published(name)
        for name in ZOO | LARGE
        if name in stored
    ]
    run = Run(notes=("These are this project's own training runs, not the Mesa study's weights.",))
    return ZooListing(run, pd.DataFrame(rows), [name for name in ZOO if name not in stored])
