"""A dictionary, beside principal components and a random dictionary."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from hookedmesa.analyses.features.examples import SHOWN, Gallery
from hookedmesa.directions.dictionary import Dictionary
from hookedmesa.directions.dictionary_files import dictionary_to_bytes
from hookedmesa.reports.canvas import GREY, Figures, bars, panels
from hookedmesa.reports.document import Block, number, table, with_interval
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DICTIONARY, COMPONENTS = "dictionary", "principal components"
RANDOM, MEAN = "random dictionary", "mean"


@dataclass(frozen=True, repr=False)
class FeaturesResult(Result):
    """A `dictionary`, and how well it stands in for its site.

    Attributes:
        cells: A row for each reconstruction of the site.
        features: A row for each feature.
        gallery: Its `examples` are the observations that excite each feature most.
        baseline: The mean readout without any edit, and `unedited_return` the mean return.
        site_matters: Whether replacing the site by its mean measurably changes the readout.
    """

    kind = "features"
    run: Run
    cells: pd.DataFrame
    features: pd.DataFrame
    dictionary: Dictionary
    gallery: Gallery
    baseline: float
    unedited_return: float
    site_matters: bool

    @property
    def examples(self) -> pd.DataFrame:
        return self.gallery.table()

    def tables(self) -> dict[str, pd.DataFrame]:
        return {
            "reconstructions.csv": self.cells,
            "features.csv": self.features,
            "feature-examples.csv": self.examples,
        }

    def findings(self) -> dict[str, object]:
        names = ("baseline", "unedited_return", "site_matters", "features", "examples")
        return {name: getattr(self, name) for name in names}

    def other_files(self) -> dict[str, bytes]:
        return {"dictionary.safetensors": dictionary_to_bytes(self.dictionary)}

    def _sentences(self, rows: dict[str, Any]) -> list[Block]:
        settings, own = self.run.settings, rows[DICTIONARY]
        layer, readout = settings["layer"], settings["readout"]
        lead = (
            f"{self.dictionary.active} of {self.dictionary.size} features at a time explain "
            f"{number(own['variance_explained'], 3)} of the variance of {layer}; "
            f"{own['dead']:.0f} are dead. With their reconstruction in its place, {readout} "
            f"changes by {with_interval(own, 'effect', 3)}, from {number(self.baseline, 3)}."
        )
        remarks = [
            f"The {name} {verb} as much or more, so variance does not show that these features are "
            "the policy's own."
            for name, verb in ((COMPONENTS, "explain about"), (RANDOM, "explains about"))
            if rows[name]["variance_explained"] >= own["variance_explained"] - 0.01
        ]
        if not self.site_matters:
            remarks.append(
                f"Even replacing {layer} by its mean does not measurably change {readout}, so "
                "that says nothing of the reconstructions."
            )
        return [Block("lead", lead), *(Block("text", remark) for remark in remarks)]

    def _strongest(self) -> Block:
        examples = self.gallery.by_feature()
        rows = [
            (
                row["feature"],
                number(row["active_share"], 3),
                number(row["energy_share"], 3),
                f"{own[0].seed}, {own[0].step}",
                row["traits"] or "-",
            )
            for row in self.features.to_dict("records")
            if (own := examples.get(row["feature"]))
        ]
        header = ("feature", "active", "energy", "peak: seed, step", "its top states share")
        return table("The leading features", header, rows[:SHOWN])

    def describe(self) -> list[Block]:
        settings = self.run.settings
        rows = {row["reconstruction"]: row for row in self.cells.to_dict("records")}
        lines = [
            (
                {COMPONENTS: "components", RANDOM: "random"}.get(name, name),
                with_interval(row, "variance_explained", 3),
                number(row["dead"], 0),
                number(row["mean_return"], 1),
                with_interval(row, "effect", 3),
            )
            for name, row in rows.items()
        ]
        header = ("replaced by", "variance [95%]", "dead", "return", "change [95%]")
        note = (
            f"Fitted on {settings['fit_seeds']} episodes from seed {settings['fit_seed_start']}, "
            f"and scored on {settings['seeds']} others, whose return is "
            f"{number(self.unedited_return, 1)} without an edit. The change is "
            f"in {settings['readout']}. There are {self.dictionary.active} principal components. "
            "The random dictionary has a fitted encoder. A dead feature is never active."
        )
        return [
            *self._sentences(rows),
            table("", header, lines),
            self._strongest(),
            Block("note", note),
            *provenance(self.run),
        ]

    def _draw_reconstructions(self) -> "Figure":
        figure, (left, right) = panels(2, width=4.4, height=2.6)
        bars(left, self.cells["reconstruction"], self.cells, "variance_explained")
        bars(right, [""] * len(self.cells), self.cells, "effect")
        right.axvline(0, color=GREY, linewidth=0.6)
        left.set(xlabel="variance explained", title=str(self.run.settings["layer"]))
        right.set(xlabel=f"change in {self.run.settings['readout']}")
        return figure

    def figures(self) -> Figures:
        return {"reconstructions": self._draw_reconstructions} | self.gallery.figures()
