"""A dictionary, beside principal components and a random dictionary."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from hookedmesa.analyses.features.examples import SHOWN, Gallery
from hookedmesa.directions.dictionary import Dictionary, dictionary_to_bytes
from hookedmesa.reports.canvas import GREY, Figures, bars, panels, span_at_least
from hookedmesa.reports.document import (
    Block,
    Suggestion,
    amounts,
    as_detail,
    meanings,
    number,
    percent,
    table,
    with_interval,
)
from hookedmesa.reports.notes import provenance
from hookedmesa.reports.result import Result
from hookedmesa.reports.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DICTIONARY, COMPONENTS = "dictionary", "principal components"
RANDOM, MEAN = "random dictionary", "mean"
DICTIONARY_FILE = "dictionary.safetensors"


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
        return {DICTIONARY_FILE: dictionary_to_bytes(self.dictionary)}

    def _sentences(self, rows: dict[str, Any]) -> list[Block]:
        settings, own = self.run.settings, rows[DICTIONARY]
        layer, readout = settings["layer"], settings["readout"]
        explained = {name: f"{row['variance_explained']:.1%}" for name, row in rows.items()}
        active, used = self.dictionary.active, self.dictionary.size - own["dead"]
        lead = (
            f"{active} features at a time, of {used:.0f} in use, explain {explained[DICTIONARY]} "
            f"of the variance of {layer}. With them in the layer's place, {readout} changes by "
            f"{with_interval(own, 'effect', 3)}, from {amounts(self.baseline)[0]}."
        )
        rivals = (
            f"{active} principal components explain {explained[COMPONENTS]}, and a random "
            f"dictionary {explained[RANDOM]}."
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
        return [
            Block("lead", lead, terms=meanings(readout)),
            *(Block("text", line) for line in (rivals, *remarks)),
        ]

    def _strongest(self) -> Block:
        examples = self.gallery.by_feature()
        rows = [
            (
                row["feature"],
                percent(row["active_share"]),
                percent(row["energy_share"]),
                f"{own[0].seed}, {own[0].step}",
                row["traits"] or "-",
            )
            for row in self.features.to_dict("records")
            if (own := examples.get(row["feature"]))
        ]
        header = ("feature", "active", "energy", "peak: seed, step", "strongest at")
        terms = {
            "active": "the share of steps at which it is on",
            "energy": "its share of all the features' squared activity",
        }
        title = f"The leading {min(SHOWN, len(rows))} of {len(rows)} features"
        return table(title, header, rows[:SHOWN], terms)

    def describe(self) -> list[Block]:
        settings = self.run.settings
        rows = {row["reconstruction"]: row for row in self.cells.to_dict("records")}
        lines = [
            (
                {COMPONENTS: "components", RANDOM: "random"}.get(name, name),
                with_interval(row, "variance_explained", 3),
                number(row["dead"], 0),
                amounts(row["mean_return"])[0],
                with_interval(row, "effect", 3),
            )
            for name, row in rows.items()
        ]
        header = ("replaced by", "variance [95%]", "dead", "return", "change [95%]")
        note = (
            f"Fitted on {settings['fit_seeds']} episodes from seed {settings['fit_seed_start']}, "
            f"and scored on {settings['seeds']} others, whose return is "
            f"{amounts(self.unedited_return)[0]} without an edit. The change is "
            f"in {settings['readout']}. There are {self.dictionary.active} principal components. "
            "The random dictionary has a fitted encoder. A dead feature is never active."
        )
        title = f"The policy, with {settings['layer']} replaced by each reconstruction"
        rest = as_detail([table(title, header, lines), Block("text", note)])
        return [*self._sentences(rows), self._strongest(), *provenance(self.run), *rest]

    def suggestions(self, folder: Path | None = None) -> list[Suggestion]:
        if folder is None:
            return []
        shown = self.features[
            self.features["feature"].isin(list(self.gallery.by_feature())[:SHOWN])
        ]
        options = ("--layer", str(self.run.settings["layer"]), "--direction")
        purpose, file = "To see whether the policy needs feature", folder / DICTIONARY_FILE
        return [
            Suggestion(f"{purpose} {largest}", "ablate", options=(*options, f"{file}:{largest}"))
            for largest in shown.nlargest(1, "energy_share")["feature"]
        ]

    def _draw_reconstructions(self) -> "Figure":
        title = f"{self.run.names[0]}, with {self.run.settings['layer']} replaced"
        figure, (upper, lower) = panels(2, height=1.9, title=title)
        bars(upper, self.cells["reconstruction"], self.cells, "variance_explained")
        bars(lower, self.cells["reconstruction"], self.cells, "effect")
        lower.axvline(0, color=GREY, linewidth=0.6)
        upper.set(xlabel="variance explained")
        lower.set(xlabel=f"change in {self.run.settings['readout']}")
        span_at_least(lower, "x", self.baseline)
        return figure

    def figures(self) -> Figures:
        return {"reconstructions": self._draw_reconstructions} | self.gallery.figures()
