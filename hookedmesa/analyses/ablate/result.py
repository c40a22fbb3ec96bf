"""Ablations, ranked by effect."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from hookedmesa.analyses.ablate import view
from hookedmesa.analyses.several import by_name, by_policy
from hookedmesa.envs.recorded import NAME as RECORDING
from hookedmesa.policy.sites import OBSERVATION
from hookedmesa.reports.canvas import Figures
from hookedmesa.reports.document import Block, Suggestion, as_detail
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Screening
from hookedmesa.stats.bootstrap import allowing_undefined

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_TOLD = 3


@dataclass(frozen=True, repr=False)
class AblationResult(Result):
    """Rows are ranked by the size of `effect`. A row without one was not among the `top` run."""

    kind = "ablate"
    run: Run
    cells: pd.DataFrame
    baseline: float
    replays: Sequence[Screening] = ()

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

    @property
    def sentence(self) -> str:
        return view.sentence(self._labelled, self.run.settings, self.baseline)

    def full_tables(self) -> list[Block]:
        return view.full_tables(self._labelled, len(self.cells), self.attribution_agreement)

    def describe(self) -> list[Block]:
        evidence = view.evidence({"": self._labelled}, str(self.run.settings["readout"]))
        rest = as_detail(self.full_tables())
        return [Block("lead", self.sentence), *evidence, *provenance(self.run), *rest]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        settings: Any = self.run.settings
        run = self.cells.dropna(subset="effect")
        clear = next(filter(view.is_clear, run.to_dict("records")), None)
        one = clear and re.fullmatch(r"(unit|channel) (\d+)", clear["target"])
        if not (clear and one) or settings["env"]["name"] == RECORDING:
            return []
        method, layer = settings["method"], clear["layer"]
        if one[1] == "channel" and layer == OBSERVATION and self.run.policies[0].hidden_layers:
            purpose = f"To find the units that carry {one[0]}"
            return [Suggestion(purpose, "trace", options=("--corrupt", one[2], "--with", method))]
        fresh = str(settings["seed_start"] + settings["seeds"])
        options = ("--layer", layer, "--units", one[2], "--method", method, "--seed-start", fresh)
        purpose = f"To test {one[0]} on fresh seeds, against random units"
        return [Suggestion(purpose, "ablate", options=options)] * (len(run) > 1)

    def draw(self, name: str) -> "Figure":
        settings = self.run.settings
        title = f"{name}: {settings['method']} ablation at {settings['layer']}"
        return view.draw(self._labelled, title, str(settings["readout"]), self.baseline)

    def screenings(self) -> Sequence[Screening]:
        return self.replays

    def figures(self) -> Figures:
        return {"ablation": partial(self.draw, self.run.policies[0].name)}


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
        named, readout = self._named, str(self.each[0].run.settings["readout"])
        lead = " ".join(f"{name}: {own.sentence}" for name, own in named.items())
        if len(named) > MOST_TOLD:
            clear = sum(view.is_clear(own.cells.iloc[0]) for own in self.each)
            lead = (
                f"In {clear} of {len(named)} policies, the top ablation clearly changes {readout}."
            )
        evidence = view.evidence({name: own._labelled for name, own in named.items()}, readout)
        note = "Units are numbered as each policy has them, and are not matched between policies."
        has_units = not self.cells["layer"].str.startswith("input").all()
        rest = [
            block
            for name, own in named.items()
            for block in (Block("heading", name), Block("text", own.sentence), *own.full_tables())
        ]
        notes = [*[Block("note", note)] * has_units, *provenance(self.run)]
        return [Block("lead", lead), *evidence, *notes, *as_detail(rest)]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        each = (own.suggestions() for own in self.each)
        return [
            found._replace(purpose=f"{found.purpose}, in {name}", policies=(place,))
            for place, (name, own) in enumerate(zip(self._named, each, strict=True))
            for found in own
        ][:1]

    def screenings(self) -> Sequence[Screening]:
        return [each for own in self.each for each in own.replays]

    def figures(self) -> Figures:
        named = enumerate(self._named.items(), 1)
        return {f"ablation-{n}": partial(own.draw, name) for n, (name, own) in named}
