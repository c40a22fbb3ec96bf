"""The 15 methods that followed the study, each with a control and on seeds that no fit saw.

1 to 3 patch a sparse autoencoder's features, and 4 to 10 the mean and the principal components of
the difference. 11 to 15 ask which units a patch needs. 7 takes the components to other pairs.
"""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from hookedmesa.analyses.pairs import SIDE_NAMES, Pair
from hookedmesa.analyses.subspace import head_rows
from hookedmesa.directions.basis import Basis, Features, PrincipalComponents
from hookedmesa.directions.dictionary import Dictionary, FitSettings, fit_dictionary
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.edits import Edit, Replace, ReplaceSubspace
from hookedmesa.mesa.field.environment import DECISIVE_BASIN_GAP
from hookedmesa.mesa.study.last_layer import LastLayer, Successes
from hookedmesa.stats.bootstrap import Resampled, has_gap, interval

COMPONENTS, TOP_FEATURES, TRAINING_SHARE = 5, 10, 0.8
# How many seeds rank units, and how many random draws a control averages.
RANKING_SEEDS, DRAWS = 8, 4
RANDOM_VECTORS, SHUFFLES = 20, 1000
# Of the autoencoder's fit.
STEPS = 2500
# The mean cost from which zeroing a unit counts as hurting, or, below its negative, as helping.
NOTABLE_COST = 0.01
GAP = "gap in the readout"
Published = float | tuple[float, float] | None
PUBLISHED_RANKS = {3: (0.881, 0.509), 5: (0.922, 0.830), 10: (0.960, 0.851)}
PUBLISHED_ASYMMETRY = {3: 0.373, 5: 0.092}
# Median success, largest cost, dissociation of the main pair's sets and of its own, and Jaccard.
PUBLISHED_PAIRS: dict[str, list[Published]] = {
    "J1": [(0.941, 0.162), (0.114, 0.068), (0.113, 0.151), (0.128, 0.208), (0.255, 0.422)],
    "J2": [(1.001, 0.631), (0.081, 0.374), (0.096, 0.508), (0.253, 0.392), (0.067, 0.684)],
    "J3": [None] * 5,
}
# By the zoo's names, the side that was protected in the study and the one that collapsed.
HELD_OUT = {
    "J1": ("medium-signature-terminal", "medium-reward"),
    "J2": ("medium-mixed-0.9", "medium-mixed-0.99"),
}
OTHER_SEED = "J3"
Sets = Bool[np.ndarray, "*batch unit"]
Found = Resampled | float | Float[np.ndarray, " 2"]


def typical(values: Successes) -> Resampled:
    """Each direction's median over seeds, averaged over the arms."""
    medians = Resampled.medians(values)
    return medians.like(medians.draws.mean(axis=1))


def highest(scores: Float[np.ndarray, "*batch unit"], size: int) -> Sets:
    return np.asarray((-scores).argsort(kind="stable").argsort() < size)


def mean_costs(costs: Successes) -> Float[np.ndarray, "2 unit"]:
    return Resampled.means(costs).draws[..., 0]


def critical_sets(costs: Successes, size: int) -> Bool[np.ndarray, "2 draw unit"]:
    """For the seeds themselves, in draw 0, and for each of their resamples."""
    return highest(Resampled.means(costs).draws.swapaxes(1, 2), size)


def jaccard(first: Sets, second: Sets) -> Float[np.ndarray, "*batch"]:
    return np.asarray((first & second).sum(axis=-1) / (first | second).sum(axis=-1))


def overlap(first: Sets, second: Sets, seeds: int) -> Resampled:
    """Its value is the median over resamples, as published."""
    draws = jaccard(first, second)
    draws[..., 0] = np.median(draws[..., 1:], axis=-1)
    return Resampled(draws, seeds)


def drops(layer: LastLayer, basis: Basis | None, sets: Sets) -> list[Resampled]:
    """For each direction's critical set: its drop in that direction, in the other, and the
    difference."""
    medians = Resampled.medians(layer.costs(basis, torch.from_numpy(sets[:, 0])))
    own, other = (medians.draws[ways, [0, 1]] for ways in ([0, 1], [1, 0]))
    return [medians.like(draws) for draws in (own, other, own - other)]


def _asymmetry(medians: Resampled) -> Resampled:
    return medians.like(medians.draws[0] - medians.draws[1])


def _opposed(means: Float[np.ndarray, "2 *batch unit"]) -> Bool[np.ndarray, "2 *batch unit"]:
    """The units that hurt each direction and help the other."""
    return np.asarray((means >= NOTABLE_COST) & (means[::-1] <= -NOTABLE_COST))


def _explained(features: Features, rows: Float[Tensor, "row unit"]) -> float:
    missed = features.decode(features.encode(rows)) - rows
    return float(1 - missed.square().sum() / (rows - rows.mean(dim=0)).square().sum())


def _peaks(dictionary: Dictionary, layer: LastLayer) -> Float[np.ndarray, "episode feature"]:
    """Each feature's maximum in the first side's episodes, and then in the second's."""
    peaks = []
    for run in layer.episodes:
        for values, alive in zip(run.cache[layer.site.name], run.alive, strict=True):
            peaks.append(dictionary.encode(values[alive]).amax(dim=0))
    return torch.stack(peaks).double().numpy()


def _correlations(
    peaks: Float[np.ndarray, "episode feature"], readouts: Float[np.ndarray, " episode"]
) -> Float[np.ndarray, " feature"]:
    """NaN for a feature that does not vary."""
    peaks, readouts = peaks - peaks.mean(axis=0), readouts - readouts.mean()
    scale = np.linalg.norm(peaks, axis=0) * np.linalg.norm(readouts)
    return np.asarray(readouts @ peaks / np.where(scale > 0, scale, np.nan))


class FollowOns:
    """The methods on one pair, each of which adds to `rows`. Method 0 is the whole layer.

    Directions come from the `fitting` seeds, and units are ranked on two separate parts of those.
    """

    def __init__(self, pair: Pair, seeds: int, name: str = "main") -> None:
        scoring, fitting = Trial.of(seeds=seeds).held_out()
        self.few = min(RANKING_SEEDS, len(fitting.seeds) // 2)
        self.scoring, self.fitting = LastLayer(pair, scoring), LastLayer(pair, fitting)
        self.ranking = LastLayer(pair, fitting.on(fitting.seeds[: self.few]))
        self.reranking = LastLayer(pair, fitting.on(fitting.seeds[self.few : 2 * self.few]))
        self.width = self.scoring.site.units
        # 32 of the Medium tier's 256 units.
        self.size = max(1, self.width // 8)
        self.name, self.rows = name, list[dict[str, Any]]()

    def add(
        self, method: int, label: str, found: Found, published: Published, control: bool = False
    ) -> None:
        """One figure, or one for rescue and one for break. Only a `Resampled` has an interval."""
        draws, seeds = found if isinstance(found, Resampled) else (np.asarray(found)[..., None], 0)
        ways = ("rescue", "break") if draws.ndim == 2 else ("",)
        theirs = np.broadcast_to(math.nan if published is None else published, len(ways))
        for way, own, figure in zip(ways, np.atleast_2d(draws).astype(float), theirs, strict=True):
            low, high = interval(own, seeds)
            self.rows.append(
                {"method": method, "pair": self.name, "statistic": label, "control": control}
                | {"direction": way, "published": figure, "value": own[0]}
                | {"value_low": low, "value_high": high, "seeds": seeds or None}
            )

    def control(self, method: int, label: str, found: Found, published: Published = None) -> None:
        self.add(method, label, found, published, control=True)

    def leading(self, rank: int = COMPONENTS) -> Basis:
        return self.fitting.components.columns(range(rank))

    def random_bases(self, rank: int, count: int = DRAWS) -> list[Basis]:
        return [Basis.random(self.width, rank, seed) for seed in range(count)]

    def random_sets(self, size: int) -> Bool[Tensor, "arm unit"]:
        draws = torch.rand(DRAWS, self.width, generator=torch.Generator().manual_seed(0))
        return torch.from_numpy(highest(draws.numpy(), size))

    def success(self, *patches: Basis | Edit) -> Resampled:
        """The `typical` one, on the seeds that score."""
        edits = [ReplaceSubspace(each) if isinstance(each, Basis) else each for each in patches]
        return typical(self.scoring.patched(edits))

    def autoencoder(self) -> Dictionary:
        rows, unseen = (torch.cat(layer.rows) for layer in (self.fitting, self.scoring))
        rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
        training, test = rows.tensor_split([int(TRAINING_SHARE * len(rows))])
        settings = FitSettings(4 * self.width, self.size, STEPS)
        dictionary = fit_dictionary(training, settings)
        self.add(1, "R², split by row", _explained(dictionary, test), 0.9998)
        dead = (dictionary.encode(training) == 0).all(dim=0)
        self.add(1, "dead share", float(dead.float().mean()), 0.001)
        for name, features in (
            ("split by episode", dictionary),
            (f"{self.size} components", PrincipalComponents.of(training, self.size)),
            ("random dictionary", fit_dictionary(training, settings, random=True)),
        ):
            self.control(1, f"R², {name}", _explained(features, unseen))
        return dictionary

    def features(self) -> None:
        dictionary, fitting = self.autoencoder(), self.fitting
        chosen_by = _correlations(_peaks(dictionary, fitting), np.concatenate(fitting.readouts))
        live = np.flatnonzero(np.isfinite(chosen_by))
        ranked = live[np.argsort(-np.abs(chosen_by[live]), kind="stable")]

        def span(features: np.ndarray) -> Basis:
            return Basis.spanning(dictionary.directions[:, features[:TOP_FEATURES]])

        best, peaks, ends = ranked[0], _peaks(dictionary, self.scoring), self.scoring.readouts
        self.add(2, "r with the readout", chosen_by[best], -0.892)
        self.control(2, "r on other seeds", _correlations(peaks, np.concatenate(ends))[best])
        for side, own, readouts in zip(SIDE_NAMES, np.split(peaks, 2), ends, strict=True):
            self.control(2, f"r within the {side} policy", _correlations(own, readouts)[best])
        self.add(2, "median success", self.success(span(ranked[:1])), (0.0, 0.0))
        self.control(2, "random directions", self.success(*self.random_bases(1)))
        self.add(3, "median success", self.success(span(ranked)), (0.028, 0.372))
        others = [span(np.random.default_rng(seed).permutation(live)) for seed in range(DRAWS)]
        self.control(3, "random live features", self.success(*others))

    def mean_difference(self) -> None:
        protected, collapsed = self.fitting.rows
        mean = Basis.spanning(collapsed.mean(dim=0) - protected.mean(dim=0))

        def turned(towards: Basis) -> Edit:
            """An edit as long as that of the mean difference, along another direction."""
            return lambda value, donated: value + towards.decode(mean.encode(donated - value))

        self.add(4, "median success", self.success(mean), (0.437, 0.070))
        random = self.success(*map(turned, self.random_bases(1)))
        self.control(4, "random directions, equal edit norm", random)

    def ranks(self) -> None:
        whole = self.success(Replace())
        self.add(0, "median success", whole, (0.944, 0.860))
        for rank, published in PUBLISHED_RANKS.items():
            own, random = self.success(self.leading(rank)), self.success(*self.random_bases(rank))
            self.add(5, f"median success, rank {rank}", own, published)
            self.control(5, f"random subspaces, rank {rank}", random)
            if theirs := PUBLISHED_ASYMMETRY.get(rank):
                self.add(9, f"rescue less break, rank {rank}", _asymmetry(own), theirs)
        self.control(9, "the whole layer's", _asymmetry(whole), 0.084)
        head = head_rows(self.fitting.pair, self.fitting.site.name, self.fitting.trial)
        edits = [[ReplaceSubspace(basis)] for basis in head]
        self.control(5, "the head's own rows", typical(self.scoring.patched(*edits)))

    def parts(self) -> None:
        leading, numbers = self.leading(), range(COMPONENTS)
        for label, subsets, published in (
            ("PC {} alone", [[n] for n in numbers], (0.006, 0.008)),
            ("all but PC {}", [[m for m in numbers if m != n] for n in numbers], (0.291, 0.121)),
        ):
            successes = self.scoring.patched([ReplaceSubspace(leading.columns(s)) for s in subsets])
            self.add(6, label.format(1), typical(successes[:, :1]), published)
            for n in numbers[1:]:
                self.control(6, label.format(n + 1), typical(successes[:, n : n + 1]))

    def concentration(self) -> None:
        def shares(basis: Basis) -> Float[Tensor, " rank"]:
            return basis.directions.square().topk(self.size, dim=0).values.sum(dim=0)

        own, random = shares(self.leading()), map(shares, self.random_bases(1, RANDOM_VECTORS))
        self.add(8, f"least share on {self.size} units", float(own.min()), 0.377)
        self.add(8, f"greatest share on {self.size} units", float(own.max()), 0.663)
        self.control(8, "random unit vectors", float(torch.cat(list(random)).mean()))

    def top_units(self) -> None:
        patch, size = ReplaceSubspace(self.leading()), self.size
        loadings = patch.basis.directions.square().sum(dim=1).numpy()

        def within(units: Bool[Tensor, " unit"]) -> Edit:
            return lambda value, donated: patch(value, donated).where(units, value)

        share = float(np.sort(loadings)[-size:].sum() / loadings.sum())
        self.add(10, f"share of loadings on {size} units", share, 0.336)
        for count in (size, 2 * size, 4 * size, 6 * size):
            top = self.success(within(torch.from_numpy(highest(loadings, count))))
            published = (-0.006, 0.001) if count == size else None
            self.add(10, f"median success, top {count} units", top, published, control=count > size)
            random = self.success(*map(within, self.random_sets(count)))
            self.control(10, f"random sets of {count}", random)

    def subspaces(self) -> None:
        self.mean_difference()
        self.ranks()
        self.parts()
        self.concentration()
        self.top_units()

    def single_units(self, basis: Basis, costs: Successes, published: Published) -> None:
        means = mean_costs(costs)
        self.add(11, "largest mean cost", means.max(axis=1), published)
        for label, patch, levels in (
            ("that unit on other seeds", basis, []),
            ("that unit, with no patch", None, []),
            ("that unit, set to its mean", basis, [rows.mean(0) for rows in self.fitting.rows]),
        ):
            again = self.scoring.costs(patch, torch.from_numpy(highest(means, 1)), levels)
            self.control(11, label, Resampled.means(again[[0, 1], [0, 1]]))

    def dissociation_controls(self, basis: Basis, sets: Sets) -> None:
        random = typical(self.scoring.costs(basis, self.random_sets(self.size)))
        difference = random.like(random.draws - random.draws[::-1])
        self.control(12, "drop, random sets", random)
        self.control(12, "dissociation, random sets", difference)
        self.control(12, "dissociation, with no patch", drops(self.scoring, None, sets)[2])

    def units(self) -> None:
        basis, size = self.leading(), self.size
        costs, again = (layer.unit_costs(basis) for layer in (self.ranking, self.reranking))
        self.single_units(basis, costs, (0.040, 0.096))

        sets, other_sets = critical_sets(costs, size), critical_sets(again, size)
        own, other, dissociation = drops(self.scoring, basis, sets)
        self.add(12, "drop in its own direction", own, (0.077, 0.579))
        self.add(12, "drop in the other", other, (-0.097, -0.083))
        self.add(12, "dissociation", dissociation, (0.174, 0.662))
        self.dissociation_controls(basis, sets)
        in_sample = drops(self.ranking, basis, sets)[2]
        self.control(12, "dissociation, on the seeds that chose", in_sample)

        self.add(13, "Jaccard between directions", overlap(sets[0], sets[1], self.few), 0.049)
        self.control(13, "chance", size / (2 * self.width - size), 0.067)
        self.control(13, "between two sets of seeds", overlap(sets, other_sets, self.few))

        means = mean_costs(costs)
        opposed, copies = _opposed(means), np.repeat(means[:, None], SHUFFLES, axis=1)
        shuffled = _opposed(np.random.default_rng(0).permuted(copies, axis=-1))
        self.add(15, "units that hurt it and help the other", opposed.sum(1, float), (9, 22))
        self.control(15, "with shuffled unit labels", shuffled.sum(axis=2).mean(axis=1))
        kept = opposed & _opposed(mean_costs(again))
        self.control(15, "those that do on other seeds too", kept.sum(1, float))

    def mean_overlap(self, bases: Sequence[Basis]) -> Resampled:
        sets = [critical_sets(self.ranking.unit_costs(basis), self.size) for basis in bases]
        overlaps = [jaccard(first, second) for first, second in combinations(sets, 2)]
        return Resampled(np.mean(overlaps, axis=0), self.few)

    def each_component(self) -> None:
        bases = [self.leading().columns([number]) for number in range(COMPONENTS)]
        self.add(14, "mean Jaccard", self.mean_overlap(bases), (0.322, 0.430))

    def each_random_direction(self) -> None:
        self.control(14, "random directions", self.mean_overlap(self.random_bases(1, COMPONENTS)))

    def held_out(self, main: "FollowOns") -> None:
        """With the `main` pair's components. A pair that does not split gets only its gap."""
        protected, collapsed = self.scoring.readouts
        self.control(7, GAP, Resampled.means(collapsed - protected))
        if (collapsed - protected).mean() < DECISIVE_BASIN_GAP or not has_gap(protected, collapsed):
            return
        success, largest_cost, main_sets, own_sets, shared = PUBLISHED_PAIRS[self.name]
        basis = main.leading()
        self.add(7, "median success", self.success(basis), success)
        self.control(7, "its whole layer", self.success(Replace()))
        self.control(7, "its own components", self.success(self.leading()))
        self.control(7, "random subspaces", self.success(*self.random_bases(COMPONENTS)))

        costs = self.ranking.unit_costs(basis)
        self.single_units(basis, costs, largest_cost)
        theirs = critical_sets(main.ranking.unit_costs(basis), self.size)
        ours = critical_sets(costs, self.size)
        with_theirs, with_ours = (drops(self.scoring, basis, sets)[2] for sets in (theirs, ours))
        self.add(12, "dissociation, the main pair's sets", with_theirs, main_sets)
        self.add(12, "dissociation, its own sets", with_ours, own_sets)
        self.dissociation_controls(basis, ours)
        self.add(13, "Jaccard with the main pair", overlap(theirs, ours, self.few), shared)


# Each group of methods is one task. The longest come first, so that workers finish together.
GROUPS = ("each_component", "each_random_direction", "features", "units", "subspaces")


def main_pair_task(group: str, pair: Pair, seeds: int) -> list[dict[str, Any]]:
    methods = FollowOns(pair, seeds)
    getattr(methods, group)()
    return methods.rows


def other_pair_task(main: Pair, pair: Pair, seeds: int) -> list[dict[str, Any]]:
    methods = FollowOns(pair, seeds, pair.name)
    methods.held_out(FollowOns(main, seeds))
    return methods.rows
