"""A policy's readouts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hookedmesa.envs.record import Readouts
from hookedmesa.reports.canvas import BLUE, Figures, panels, span_at_least
from hookedmesa.reports.document import Block, Suggestion, meanings, number, table, with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run
from hookedmesa.reports.viewer.scenes import Screening
from hookedmesa.stats.bootstrap import mean_with_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    """One policy's episodes. `readouts` has, by name, a value for each of `seeds`."""

    kind = "eval"
    run: Run
    env_name: str
    seeds: list[int]
    readouts: Readouts
    judged_on: str = field(default="return", kw_only=True)
    lower_is_better: bool = field(default=False, kw_only=True)
    replays: Sequence[Screening] = field(default=(), kw_only=True)

    @property
    def means(self) -> pd.DataFrame:
        """A row for each readout, with its 95% interval."""
        rows = [(name, *mean_with_interval(values)) for name, values in self.readouts.items()]
        return pd.DataFrame(rows, columns=["readout", "mean", "mean_low", "mean_high"])

    def tables(self) -> dict[str, pd.DataFrame]:
        episodes = pd.DataFrame({"seed": self.seeds} | self.readouts)
        return {"episodes.csv": episodes, "means.csv": self.means}

    def findings(self) -> dict[str, object]:
        return {"seeds": self.seeds, "readouts": self.readouts, "means": self.means}

    def describe(self) -> list[Block]:
        rows = [
            (
                row["readout"],
                with_interval(row, "mean", 3),
                number(values.min(), 3),
                number(values.max(), 3),
            )
            for row, values in zip(
                self.means.to_dict("records"), self.readouts.values(), strict=True
            )
        ]
        mean = with_interval(self.means.set_index("readout").loc[self.judged_on], "mean", 3)
        lead = f"{self._name} has a mean {self.judged_on} of {mean} {self.scope}."
        header = ("readout", "mean [95%]", "lowest", "highest")
        means = table("", header, rows, meanings(*self.readouts))
        return [Block("lead", lead), means, *provenance(self.run)]

    @property
    def _name(self) -> str:
        """Agents from a zoo are often saved under their environment's name."""
        own, env = (re.sub(r"-v\d+$", "", name) for name in (self.run.names[0], self.env_name))
        return "The policy" if own == env else self.run.names[0]

    @property
    def scope(self) -> str:
        first, last, count = self.seeds[0], self.seeds[-1], len(self.seeds)
        seeds = f"{count:,} episodes (seeds {first} to {last})" if count > 1 else f"seed {first}"
        return f"on {self.env_name}, over {seeds}"

    @property
    def can_be_analysed(self) -> bool:
        return len(self.seeds) > 1 and self.run.policies[0].fingerprint is not None

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        inputs = Suggestion("To see which inputs it relies on", "ablate", options=("--channels",))
        return [inputs] * self.can_be_analysed

    def screenings(self) -> Sequence[Screening]:
        return self.replays

    def figures(self) -> Figures:
        def draw() -> "Figure":
            shown = list(dict.fromkeys([self.judged_on, *self.readouts]))[:4]
            title = f"{self._name} {self.scope}"
            figure, all_axes = panels(len(shown), width=3.2, height=2.6, title=title)
            for axes, name in zip(all_axes, shown, strict=True):
                values = self.readouts[name][np.isfinite(self.readouts[name])]
                axes.plot(values, np.zeros_like(values), "|", color="black")
                span_at_least(axes, "x", float(np.abs(values).max(initial=0)))
                axes.hist(values, bins=17, range=axes.get_xlim(), color=BLUE)
                axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
                axes.set(xlabel=name, ylabel="episodes")
            return figure

        return {"readouts": draw}
