"""What the follow-on methods share: a pair's last hidden layer, patched as the study did, with a
replayed donor and unmatched units; and the table of their figures, beside the published ones."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.subspace.run import replayed_difference
from hookedmesa.directions.basis import Basis
from hookedmesa.envs.record import Episodes
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.donors import Replay
from hookedmesa.interventions.edits import Edit, ReplaceSubspace
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.mesa.field.environment import DECISIVE_BASIN_GAP
from hookedmesa.mesa.field.names import BASIN_PREF
from hookedmesa.reports.document import Block, number, table, with_interval
from hookedmesa.stats.bootstrap import allowing_undefined, has_gap, interval, resample_rows
from hookedmesa.stats.patching import patch_success

COMPONENTS = 5
# How many seeds rank units, and how many random draws a control averages.
RANKING_SEEDS, DRAWS = 8, 4
# Along the first axis, rescue and then break.
Successes = Float[np.ndarray, "2 arm seed"]
UnitSets = Bool[Tensor, "arm unit"]
Published = float | tuple[float, float] | None
Rows = list[dict[str, Any]]
GAP = "gap in the readout"
# Of the autoencoder's fit.
STEPS = 2500
# By the zoo's names, the side that was protected in the study and the one that collapsed.
HELD_OUT = {
    "J1": ("medium-signature-terminal", "medium-reward"),
    "J2": ("medium-mixed-0.9", "medium-mixed-0.99"),
}
OTHER_SEED = "J3"
METHODS = (
    "The whole layer",
    "Sparse autoencoder",
    "Top feature",
    "Top 10 features",
    "Mean difference",
    "Principal components of the difference",
    "Parts of the five components",
    "The five components on other pairs",
    "Concentration of a component",
    "Asymmetry",
    "The five components' edit on the top units",
    "Zeroing one unit after the patch",
    "Zeroing a critical set (the rescue set / the break set)",
    "Overlap of critical sets",
    "Overlap of each component's critical sets",
    "Signed effects",
)


class LastLayer:
    """The recipient of a rescue is side 1 of the pair, and that of a break side 0."""

    def __init__(self, pair: Pair, trial: Trial) -> None:
        self.pair, self.trial = pair, trial
        self.site = pair.protected.site(pair.protected.hidden_layers[-1])
        self.width = self.site.units

    @property
    def set_size(self) -> int:
        """32 of the Medium tier's 256 units."""
        return max(1, self.width // 8)

    @cached_property
    def episodes(self) -> list[Episodes]:
        return [record(side, self.trial, [self.site.name]) for side in self.pair.sides]

    @property
    def readouts(self) -> list[Float[np.ndarray, " seed"]]:
        return [run.readouts[BASIN_PREF] for run in self.episodes]

    @property
    def rows(self) -> list[Float[Tensor, "row unit"]]:
        """Each side's layer, at every step of its own episodes."""
        return [run.cache[self.site.name][run.alive] for run in self.episodes]

    @property
    def is_split(self) -> bool:
        """Whether only the second side goes to the basin, so that a patch has work to do."""
        protected, collapsed = self.readouts
        apart = (collapsed - protected).mean() >= DECISIVE_BASIN_GAP
        return bool(apart and has_gap(protected, collapsed))

    @cached_property
    def components(self) -> Basis:
        """All of them, of the difference on these seeds."""
        return Basis(replayed_difference(self.pair, self.site, self.trial).principal_directions())

    def _successes(
        self, side: int, arms: Sequence[Sequence[Intervention]]
    ) -> Float[np.ndarray, "arm seed"]:
        runs = sweep(self.pair.sides[side], arms, self.trial, label="Running follow-on methods")
        patched = np.stack([run[BASIN_PREF] for run in runs])
        ends = np.broadcast_arrays(patched, self.readouts[side], self.readouts[1 - side])
        return patch_success(*ends)

    def _patches(self, side: int, edits: Sequence[Edit]) -> list[Intervention]:
        donor = Replay(self.episodes[1 - side])
        return [Intervention(self.site.name, edit, donor) for edit in edits]

    def patched(self, edits: Sequence[Edit], for_break: Sequence[Edit] | None = None) -> Successes:
        """Each edit's patch success, seed by seed."""
        own = {1: edits, 0: edits if for_break is None else for_break}
        arms = {side: [[each] for each in self._patches(side, own[side])] for side in own}
        return np.stack([self._successes(side, arms[side]) for side in own])

    def spanned(self, bases: Sequence[Basis]) -> Successes:
        return self.patched([ReplaceSubspace(basis) for basis in bases])

    def costs(
        self, basis: Basis | None, sets: UnitSets, levels: Sequence[Tensor] | None = None
    ) -> Successes:
        """The success that is lost when each set is zeroed, after any patch with `basis`.

        With `levels`, a set is held at its side's levels instead.
        """
        # The first arm removes nothing. One intervention serves them all, which is far quicker.
        chosen, found = torch.cat([torch.zeros_like(sets[:1]), sets]).float(), []
        for side in (1, 0):
            level = torch.zeros(self.width) if levels is None else levels[side]
            removal = Intervention(
                self.site.name,
                lambda value, marks, level=level: value + marks * (level - value),  # type: ignore[misc]
                lambda site, step: chosen[step.arms],
            )
            patch = self._patches(side, [] if basis is None else [ReplaceSubspace(basis)])
            successes = self._successes(side, [[*patch, removal]] * len(chosen))
            found.append(successes[:1] - successes[1:])
        return np.stack(found)

    def unit_costs(self, basis: Basis) -> Successes:
        return self.costs(basis, torch.eye(self.width, dtype=torch.bool))

    def random_sets(self, size: int) -> UnitSets:
        draws = torch.rand(DRAWS, self.width, generator=torch.Generator().manual_seed(0))
        return torch.from_numpy(highest(draws.numpy(), size))

    def random_bases(self, rank: int, count: int = DRAWS) -> list[Basis]:
        return [Basis.random(self.width, rank, seed) for seed in range(count)]


def highest(scores: Float[np.ndarray, "*batch unit"], size: int) -> Bool[np.ndarray, "*batch unit"]:
    return np.asarray((-scores).argsort(kind="stable").argsort() < size)


class SeedSplits(NamedTuple):
    """A pair on the seeds that score and those that fit; and on two separate parts of those."""

    scoring: LastLayer
    fitting: LastLayer
    ranking: LastLayer
    reranking: LastLayer

    @staticmethod
    def of(pair: Pair, seeds: int) -> "SeedSplits":
        scoring, fitting = Trial.of(seeds=seeds).held_out()
        few = min(RANKING_SEEDS, len(fitting.seeds) // 2)
        parts = (fitting.on(fitting.seeds[first : first + few]) for first in (0, few))
        return SeedSplits(*(LastLayer(pair, trial) for trial in (scoring, fitting, *parts)))

    def leading(self, rank: int = COMPONENTS) -> Basis:
        return self.fitting.components.columns(range(rank))


class Resampled(NamedTuple):
    """A statistic of `seeds` episodes, along the last axis for them and for their resamples."""

    draws: Float[np.ndarray, "*batch draw"]
    seeds: int

    @staticmethod
    def of(statistic: Callable[..., Any], values: Float[np.ndarray, "*batch seed"]) -> "Resampled":
        seeds = values.shape[-1]
        with allowing_undefined():
            return Resampled(statistic(values[..., resample_rows(seeds)], axis=-1), seeds)

    def like(self, draws: Float[np.ndarray, "*batch draw"]) -> "Resampled":
        return Resampled(draws, self.seeds)


Found = Resampled | float | Float[np.ndarray, " 2"]


class MethodTable:
    """Collects rows. Method 0 is the whole layer, which the others are measured against."""

    def __init__(self, pair: str = "main") -> None:
        self.pair = pair
        self.rows: Rows = []

    def add(
        self,
        method: int,
        statistic: str,
        found: Found,
        published: Published = None,
        control: bool = False,
    ) -> None:
        """One figure, or one for rescue and one for break. Only a `Resampled` has an interval."""
        seeds = found.seeds if isinstance(found, Resampled) else 0
        draws = found.draws if isinstance(found, Resampled) else np.asarray(found)[..., None]
        ways = ("rescue", "break") if draws.ndim == 2 else ("",)
        theirs = np.broadcast_to(math.nan if published is None else published, len(ways))
        for way, own, figure in zip(ways, np.atleast_2d(draws), theirs, strict=True):
            low, high = interval(own.astype(float), seeds)
            self.rows.append(
                {"method": method, "pair": self.pair, "statistic": statistic, "control": control}
                | {"direction": way, "published": figure, "value": own[0]}
                | {"value_low": low, "value_high": high, "seeds": seeds or None}
            )

    def control(self, method: int, statistic: str, found: Found) -> None:
        self.add(method, statistic, found, control=True)


def typical(values: Float[np.ndarray, "2 arm seed"]) -> Resampled:
    """Each direction's median over seeds, averaged over the arms."""
    medians = Resampled.of(np.nanmedian, values)
    return medians.like(medians.draws.mean(axis=1))


def follow_on_table(results: Iterable[Rows]) -> pd.DataFrame:
    rows = [row for own in results for row in own]
    table = pd.DataFrame(sorted(rows, key=lambda row: row["method"]))
    numbers = dict.fromkeys(("published", "value", "value_low", "value_high"), "float64")
    return table.astype(numbers | {"seeds": "Int64"}) if rows else table


def _line(rows: pd.DataFrame) -> tuple[str, str, str]:
    records = rows.to_dict("records")
    first = records[0]
    digits = 1 if first["method"] == 15 else 4 if first["method"] == 1 else 3
    pair = "" if first["pair"] == "main" else f"{first['pair']}, "
    published = " / ".join(number(row["published"], digits) for row in records)
    label = f"{pair}{first['statistic']}"
    return (
        f"control: {label}" if first["control"] else label,
        published if rows["published"].notna().any() else "",
        " / ".join(with_interval(row, "value", digits) for row in records),
    )


def _other_pairs(figures: pd.DataFrame) -> Block:
    about = {name: " against ".join(sides) for name, sides in HELD_OUT.items()}
    about[OTHER_SEED] = "a run from another training seed against the main pair's collapsed side"
    sentences = []
    for name, sides in about.items():
        statistics = set(figures[figures["pair"] == name]["statistic"])
        if not statistics:
            needs = "the replication's Medium runs" if name == OTHER_SEED else "those policies"
            ending = f", and is not tested without {needs}"
        elif statistics == {GAP}:
            ending = ", and is not patched, since they are not a protected and a collapsed policy"
        else:
            ending = ""
        sentences.append(f"{name} is {sides}{ending}.")
    return Block("text", " ".join(sentences))


def describe_follow_ons(figures: pd.DataFrame) -> list[Block]:
    opening = (
        "Each method patches the last hidden layer of medium-v1 as the study did, with a replayed "
        "donor and unmatched units, and is scored by patch success on old_basin_pref. Two figures "
        "are rescue / break. Directions are fitted, and units ranked, on seeds that do not score "
        f"them; ranking takes up to {RANKING_SEEDS}. A random patch or set is the mean of {DRAWS} "
        "draws. The published figures are from other weights, with no seed held out. Our "
        f"autoencoder keeps only positive activations and takes {STEPS:,} steps, not 10,000, so "
        "its dead share is not comparable."
    )
    blocks = [Block("heading", "Follow-on methods"), Block("text", opening), _other_pairs(figures)]
    for method, title in enumerate(METHODS):
        own = figures[figures["method"] == method]
        lines = [_line(rows) for _, rows in own.groupby(["pair", "statistic"], sort=False)]
        if lines:
            numbered = f"{method}: {title}" if method else title
            blocks.append(table(numbered, ("statistic", "published", "ours [95%]"), lines))
    return blocks
