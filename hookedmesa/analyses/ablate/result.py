"""Ablations, ranked by effect."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hookedmesa.analyses.several import by_name, by_policy
from hookedmesa.reports.canvas import ORANGE, Figures, bars, panels
from hookedmesa.reports.document import Block, number, table, with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.stats.bootstrap import allowing_undefined

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHOWN = 15


@dataclass(frozen=True, repr=False)
class AblationResult(Result):
    """Rows are ranked by the size of `effect`. A row without one was not among the `top` run."""

    kind = "ablate"
    run: Run
    cells: pd.DataFrame
    baseline: float

    @property
    def attribution_agreement(self) -> float:
        """Spearman's correlation between the quick ranking and the real one."""
        run = self.cells.dropna(subset="effect")
        if len(run) < 3:
            return np.nan
        with allowing_undefined():
            return float(run["attribution"].rank().corr(run["effect"].abs().rank()))

    @property
    def _labelled(self) -> pd.DataFrame:
        """The targets that were run, with each channel's name after its number."""
        run = self.cells.dropna(subset="effect")
        if "name" not in run:
            return run
        return run.assign(
            target=run["target"] + (" (" + run["name"].astype("string") + ")").fillna("")
        )

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"ablation.csv": self.cells}

    def findings(self) -> dict[str, object]:
        return {"baseline": self.baseline, "attribution_agreement": self.attribution_agreement}

    def _controls(self) -> list[Block]:
        if "controls" not in self.cells:
            return []
        rows = [
            (
                c["target"],
                f"{number(c['control_lowest'], 3)} to {number(c['control_highest'], 3)}",
                f"{c['controls_as_large']:.0f} of {c['controls']:.0f}",
                with_interval(c, "excess", 3),
            )
            for c in self._labelled.head(SHOWN).dropna(subset="controls").to_dict("records")
        ]
        header = ("target", "their effects", "as large", "effect less their mean [95%]")
        return [table("Random sets or subspaces of the same size", header, rows)]

    def own_blocks(self) -> list[Block]:
        """What `describe` says, without how the policy was made."""
        settings, run = self.run.settings, self._labelled
        cells = run.head(SHOWN).to_dict("records")
        first, what = cells[0], f"{settings['method']} ablation at {settings['layer']}"
        change = f"{with_interval(first, 'effect', 4)}, from {number(self.baseline, 3)}."
        if len(run) == 1:
            lead = f"With {what} of {first['target']}, {settings['readout']} changes by {change}"
        else:
            lead = (
                f"The largest effect of {what} is that of {first['target']}: "
                f"{settings['readout']} changes by {change}"
            )
        if first["effect_low"] <= 0 <= first["effect_high"]:
            lead += " That cannot be told from no effect."
        elif first.get("controls", 0) > 0:
            lead += (
                f" Of {first['controls']:.0f} random controls of the same size, "
                f"{first['controls_as_large']:.0f} did as much."
            )
        rows = [
            (
                c["target"],
                with_interval(c, "effect", 4),
                number(c["attribution"], 4),
                c["attribution_rank"],
            )
            for c in cells
        ]
        title = f"The top {len(cells)} of {len(run)} ablations, out of {len(self.cells)} targets"
        check = (
            f"Gradient attribution against the real effects: rank correlation "
            f"{number(self.attribution_agreement)}. Intervals are for one target at a time, so the "
            "largest of many effects tends to be overstated."
        )
        header = ("target", "effect [95%]", "attribution", "its rank")
        return [
            Block("lead", lead),
            table(title, header, rows),
            *self._controls(),
            *[Block("note", check)] * (len(run) > 1),
        ]

    def describe(self) -> list[Block]:
        return [*self.own_blocks(), *provenance(self.run)]

    def figures(self) -> Figures:
        def draw() -> "Figure":
            figure, (left, right) = panels(2, width=4.4)
            run, readout = self._labelled, self.run.settings["readout"]
            shown = run.head(SHOWN)
            bars(left, shown["target"], shown, "effect")
            if "controls" in run:
                ends = (shown["control_lowest"], shown["control_highest"])
                places = np.arange(len(shown)) + 0.25
                left.hlines(places, *ends, ORANGE, linewidth=4, label="range of random controls")
                figure.legend(loc="outside lower left")
            left.set(xlabel=f"change in {readout}")
            right.scatter(run["attribution"], run["effect"].abs(), 10)
            right.set(xlabel="gradient attribution", ylabel="size of the real effect")
            return figure

        return {"ablation": draw}


@dataclass(frozen=True, repr=False)
class Ablations(Result):
    """The same ablations in several policies. `each` holds their own results, in order."""

    kind = "ablate"
    run: Run
    each: tuple[AblationResult, ...]

    @property
    def _named(self) -> dict[str, AblationResult]:
        return by_name(self.each)

    @property
    def cells(self) -> pd.DataFrame:
        return by_policy({name: own.cells for name, own in self._named.items()})

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"ablation.csv": self.cells}

    def findings(self) -> dict[str, object]:
        return {"each": [{"policy": name} | own.findings() for name, own in self._named.items()]}

    def describe(self) -> list[Block]:
        parts = [
            block
            for name, own in self._named.items()
            for block in (Block("heading", name), *own.own_blocks())
        ]
        note = "Units are numbered as each policy has them, and are not matched between policies."
        return [*parts, Block("note", note), *provenance(self.run)]

    def figures(self) -> Figures:
        return {f"ablation-{n}": own.figures()["ablation"] for n, own in enumerate(self.each, 1)}
