"""Fitting a dictionary, running the policy on its reconstruction, and what that shows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd
import torch

from hookedmesa.analyses.common import site_to_edit
from hookedmesa.analyses.directions import Directions, dictionary_trial
from hookedmesa.analyses.effects import Experiment, effect_text, failure_text
from hookedmesa.analyses.features.examples import (
    EXAMPLE_EPISODES,
    SHOWN,
    Gallery,
    TopStates,
    in_parts,
)
from hookedmesa.directions.basis import Features, PrincipalComponents
from hookedmesa.directions.dictionary import (
    Dictionary,
    FitSettings,
    dictionary_to_bytes,
    fit_dictionary,
)
from hookedmesa.envs.protocol import Batch
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial, TrialOptions, prepare
from hookedmesa.episodes.watchers import Watcher
from hookedmesa.errors import InputError, option
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.edits import Reconstruct
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.sites import Site
from hookedmesa.policy.step import Step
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
from hookedmesa.stats.bootstrap import allowing_undefined, interval, resample_counts
from hookedmesa.stats.ratios import Estimate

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
        tables = {"reconstructions.csv": self.cells, "features.csv": self.features}
        return tables | {"feature-examples.csv": self.examples}

    def findings(self) -> dict[str, object]:
        names = ("baseline", "unedited_return", "site_matters", "features", "examples")
        return {name: getattr(self, name) for name in names}

    def other_files(self) -> dict[str, bytes]:
        return {DICTIONARY_FILE: dictionary_to_bytes(self.dictionary)}

    def _sentences(self, rows: dict[str, Any]) -> list[Block]:
        own, active = rows[DICTIONARY], self.dictionary.active
        layer, readout, used = own["layer"], own["readout"], self.dictionary.size - own["dead"]
        explained = {name: f"{row['variance_explained']:.1%}" for name, row in rows.items()}
        lead = (
            f"{active} features at a time, of {used:.0f} in use, explain {explained[DICTIONARY]} "
            f"of the variance of {layer}."
        )
        if own["failed"]:
            lead += " " + failure_text("Running on them", own["failed"], self.run.settings["seeds"])
        if not math.isnan(own["effect"]):
            change = f"{with_interval(own, 'effect', 3)}, from {amounts(self.baseline)[0]}"
            lead += f" With them in the layer's place, {readout} changes by {change}."
        lines = [
            f"{active} principal components explain {explained[COMPONENTS]}, and a random "
            f"dictionary {explained[RANDOM]}."
        ]
        lines += [
            f"The {name} {verb} about as much or more, so variance does not show that these "
            "features are the policy's own."
            for name, verb in ((COMPONENTS, "explain"), (RANDOM, "explains"))
            if rows[name]["variance_explained"] >= own["variance_explained"] - 0.01
        ]
        if not self.site_matters:
            lines.append(
                f"Even replacing {layer} by its mean does not measurably change {readout}, so "
                "that says nothing of the reconstructions."
            )
        return [Block("lead", lead, terms=meanings(readout)), *(Block("text", t) for t in lines)]

    def _strongest(self) -> Block:
        examples, rows = self.gallery.by_feature(), []
        for row in self.features.to_dict("records"):
            for peak in examples.get(row["feature"], [])[:1]:
                shares = percent(row["active_share"]), percent(row["energy_share"])
                where = f"{peak.seed}, {peak.step}"
                rows.append((peak.feature, *shares, where, row["traits"] or "-"))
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
                effect_text(row),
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
        shown, energy = list(self.gallery.by_feature())[:SHOWN], self.features["energy_share"]
        if folder is None or not shown:
            return []
        largest = max(shown, key=lambda feature: energy[feature - 1])
        direction = f"{folder / DICTIONARY_FILE}:{largest}"
        options = ("--layer", str(self.run.settings["layer"]), "--direction", direction)
        purpose = f"To see whether the policy needs feature {largest}"
        return [Suggestion(purpose, "ablate", options=options)]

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


class Fidelity(Watcher):
    """For a single arm: how much of the site each of `coders` rebuilds, and what it uses."""

    def __init__(self, site: Site, coders: Mapping[str, Features], trial: Trial) -> None:
        self.site, self.sites, self.coders = site, [site.name], coders
        episodes, zeros = len(trial.seeds), torch.zeros(site.units, dtype=torch.float64)
        self._errors = {name: zeros.new_zeros(episodes) for name in coders}
        # By episode: how many places it had, and their summed values and squared lengths.
        self._places, self._squares = zeros.new_zeros(episodes), zeros.new_zeros(episodes)
        self._sums = zeros.new_zeros(episodes, site.units)
        # By feature: at how many places it was active, and its summed squared activation.
        self.firings = {name: torch.zeros_like(c.encode(zeros)) for name, c in coders.items()}
        self.energies = {name: counts.clone() for name, counts in self.firings.items()}

    @property
    def places(self) -> float:
        return float(self._places.sum())

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        values = self.site.by_unit(move.kept[self.site.name])[step.running]
        rows, exact = step.rows[step.running].cpu(), values.cpu().double()
        self._places[rows] += values.shape[1]
        self._sums[rows] += exact.sum(dim=1)
        self._squares[rows] += exact.square().sum(dim=(1, 2))
        for name, coder in self.coders.items():
            errors = []
            for part in in_parts(values, len(self.firings[name])):
                codes = coder.encode(part)
                errors.append((coder.decode(codes) - part).square().sum(dim=(1, 2)))
                self.firings[name] += codes.count_nonzero(dim=(0, 1)).cpu()
                self.energies[name] += codes.square().sum(dim=(0, 1)).cpu()
            self._errors[name][rows] += torch.cat(errors).cpu()

    def variance_explained(self, name: str) -> Estimate:
        """With an interval from resampling episodes."""
        mean = self._sums.sum(dim=0) / self.places
        spread = self._squares - 2 * self._sums @ mean + self._places * mean.square().sum()
        counts, rounding = resample_counts(len(spread)), 1e-12 * float(self._squares.sum())
        missed, total = self._errors[name].numpy() @ counts, spread.numpy() @ counts
        with allowing_undefined():
            shares = np.where(total > rounding, 1 - missed / total, np.nan)
        return Estimate(float(shares[0]), *interval(shares, len(spread)))


def _unseen(trial: Trial, fitting: Trial, notes: list[str]) -> Trial:
    scored, fitted = trial.held_out()[0], set(fitting.seeds)
    scored.require_interval()
    seeds = [seed for seed in scored.seeds if seed not in fitted]
    span = f"Episodes {fitting.seeds[0]} to {fitting.seeds[-1]} fit the dictionary"
    if len(seeds) < 2:
        raise InputError(f"{span}, so they cannot score it. Pass another {option('seed_start')}.")
    if len(seeds) < len(scored.seeds):
        notes.append(f"{span}, so they were left out of the scores.")
    return trial.on(seeds)


def features(
    policy: PolicySource,
    *,
    layer: str | None = None,
    size: int | None = None,
    active: int | None = None,
    steps: int | None = None,
    **options: Unpack[TrialOptions],
) -> FeaturesResult:
    """Fit a top-k sparse autoencoder at a site, and score it on other episodes.

    With the defaults, its feature N is the direction `feature:N`.

    Args:
        policy: A bundled name, a file or a policy.
        layer: Any site of the actor. By default, the last hidden layer.
        size: How many features. By default four for each unit, and at most 512.
        active: How many are active at once. By default one for every eight units, from 2 to 8.
        steps: Of Adam, each on 256 rows. By default 1,500.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> features("small-reward", size=32, steps=50, seeds=4).dictionary.size
        32
    """
    trial, [ready] = prepare([policy], options)
    site, fitting, notes = site_to_edit(ready, layer), dictionary_trial(trial), list[str]()
    settings = FitSettings.at(site.units, size, active, steps)
    trial = _unseen(trial, fitting, notes)
    finder = Directions(ready, site, fitting)
    rows = finder.fitting_rows()
    dictionary, random = (fit_dictionary(rows, settings, site.name, r) for r in (False, True))
    coders: dict[str, Features] = {
        DICTIONARY: dictionary,
        COMPONENTS: PrincipalComponents.of(rows, settings.active),
        RANDOM: random,
        MEAN: PrincipalComponents.of(rows, 0),
    }

    fidelity, top_states = Fidelity(site, coders, trial), TopStates(site, dictionary, trial)
    [unedited] = sweep(ready, [[]], trial, watchers=[fidelity, top_states], label="Encoding")
    edits = [
        (f"with the {name} in place of {site.name}", [Intervention(site.name, Reconstruct(coder))])
        for name, coder in coders.items()
    ]
    experiment, readout = Experiment(ready, trial, unedited), trial.judged_on
    runs = dict(zip(coders, experiment.run(edits, "Reconstructing"), strict=True))
    cells = [
        {"layer": site.name, "reconstruction": name, "readout": readout}
        | fidelity.variance_explained(name).columns("variance_explained")
        | {"dead": int((firings == 0).sum()) if name in (DICTIONARY, RANDOM) else math.nan}
        | experiment.columns(runs[name])
        | {"mean_return": float(pd.Series(runs[name].readouts["return"]).mean())}
        for name, firings in fidelity.firings.items()
    ]
    if settings != FitSettings.at(site.units) or not trial.env.repeats:
        notes.append("No other command would fit this dictionary again: save it, and use FILE:N.")
    else:
        # At another layer, the same name is another feature.
        where = "" if layer is None else f", with {option('layer', site.name)}"
        notes.append(f"To steer, ablate or trace feature N, name the direction feature:N{where}.")
    if len(trial.seeds) > EXAMPLE_EPISODES:
        notes.append(f"Examples come from the first {EXAMPLE_EPISODES} episodes.")
    gallery = Gallery(top_states.examples(), site, finder.states.obs, trial.env.channel_names)
    energy, examples = fidelity.energies[DICTIONARY], gallery.by_feature()
    each = pd.DataFrame({"feature": range(1, len(energy) + 1)})
    each["active_share"] = (fidelity.firings[DICTIONARY] / fidelity.places).numpy()
    each["energy_share"] = (energy / energy.sum()).numpy()
    each["traits"] = [gallery.traits(examples[n]) if n in examples else "" for n in each["feature"]]
    fit = {"layer": site.name, "fit_seeds": len(fitting.seeds)} | vars(settings)
    run = finder.describe(trial, notes, **fit)
    means = experiment.baseline, float(unedited["return"].mean())
    matters = bool(cells[-1]["is_clear"] or cells[-1]["failed"])
    return FeaturesResult(run, pd.DataFrame(cells), each, dictionary, gallery, *means, matters)
