"""Patching some directions of a layer, rank by rank, beside their controls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hookedmesa.analyses.directions import live_difference, spread_of
from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.patch.sweeps import (
    Patch,
    patch_live,
    patch_replayed,
    patched_layers,
    roles,
)
from hookedmesa.analyses.subspace.fitting import Learner, head_rows
from hookedmesa.directions.basis import Basis, Spread
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError, check_count
from hookedmesa.interventions.edits import Replace, ReplaceSubspace
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import Site
from hookedmesa.stats.patching import AUDITED, BREAK, Cell, Measurements

DEFAULT_RANKS = (1, 2, 3, 5, 10, 20)
MAX_RANKS = 64
PCA, WHOLE_LAYER, RANDOM, MEAN_DIFFERENCE = "pca", "whole layer", "random", "mean difference"
LEARNED, UNTRAINED, HEAD_ROWS = "learned", "untrained donor", "head rows"
METHODS = (PCA, LEARNED)
CONTROLS = (WHOLE_LAYER, RANDOM, MEAN_DIFFERENCE, UNTRAINED, HEAD_ROWS)


class Candidate(NamedTuple):
    """No basis is the whole layer. `for_break` is given where the two recipients' bases differ."""

    kind: str
    basis: Basis | None
    for_break: Basis | None = None

    def towards(self, direction: str) -> Basis | None:
        return self.for_break if direction == BREAK and self.for_break else self.basis


@dataclass(frozen=True)
class Request:
    """The leading directions at each of `ranks`, and the `components` together.

    They are those of a `saved` basis, or else are found by `method`.
    """

    method: str
    saved: Basis | None
    ranks: Sequence[int] | None
    components: Sequence[int]

    def ranks_at(self, layer: str, width: int) -> list[int]:
        """It checks them against the layer, so that a mistake is refused before any episode."""
        available, limit, defaults = width, f"the width of {layer}", list(DEFAULT_RANKS)
        if self.saved is not None:
            self.saved.check_width(width, layer)
            available, limit = self.saved.rank, "the rank of the basis"
            defaults.append(available)
        usual = [] if self.components else [rank for rank in defaults if rank <= available]
        ranks = sorted(set(usual if self.ranks is None else self.ranks))
        check_count("The number of ranks", len(ranks) + bool(self.components), 1, MAX_RANKS)
        for name, numbers, lowest in (("rank", ranks, 0), ("component", self.components, 1)):
            for number in (n for n in numbers if not lowest <= n <= available):
                allowed = f"from {lowest} to {available}, {limit}"
                raise InputError(f"A {name} must be {allowed}, not {number}.")
        return ranks


class Subspaces(NamedTuple):
    """The whole layer comes first. `bases` are those to save, by name."""

    candidates: list[Candidate]
    runs: list[Measurements]
    spread: Spread
    bases: dict[str, Basis]


def replayed_difference(pair: Pair, site: Site, trial: Trial) -> Spread:
    """The second policy's less the first's, each on its own path, while both episodes last."""
    first, second = (record(side, trial, [site.name]) for side in pair.sides)
    steps = min(first.alive.shape[1], second.alive.shape[1])
    both = first.alive[:, :steps] & second.alive[:, :steps]
    before, after = (run.cache[site.name][:, :steps][both] for run in (first, second))
    return spread_of(site, after - before)


def _with_controls(chosen: list[Candidate], spread: Spread) -> list[Candidate]:
    """The whole layer first, then `chosen`, a random subspace of each rank, and the mean."""
    ranks = dict.fromkeys(each.basis.rank for each in chosen if each.basis is not None)
    controls = [Candidate(RANDOM, Basis.random(len(spread.mean), rank)) for rank in ranks]
    if spread.mean.any():
        controls.append(Candidate(MEAN_DIFFERENCE, Basis.spanning(spread.mean)))
    return [Candidate(WHOLE_LAYER, None), *chosen, *controls]


def _measure(
    pair: Pair,
    protocol: str,
    layer: str,
    candidates: list[Candidate],
    trial: Trial,
    sources: Mapping[str, HookedMesaPolicy],
) -> list[dict[Cell, Readouts]]:
    """Each candidate's two cells. `sources`, by direction, give in the donors' place."""
    found: list[dict[Cell, Readouts]] = [{} for _ in candidates]
    for direction, recipient, donor in roles(*pair.sides):
        source = sources.get(direction, donor)
        patches: list[Patch] = [
            (layer, Replace() if basis is None else ReplaceSubspace(basis.to(trial.device)))
            for basis in (each.towards(direction) for each in candidates)
        ]
        if protocol == AUDITED:
            runs = patch_live(recipient, donor, patches, trial, "Patching subspaces", source)
        else:
            runs = patch_replayed(recipient, source, patches, trial)[1]
        for cells, readouts in zip(found, runs, strict=True):
            cells[Cell(protocol, layer, direction)] = readouts
    return found


def patch_subspaces(
    pair: Pair,
    protocol: str,
    layer: str,
    request: Request,
    trials: tuple[Trial, Trial],
    unpatched: Measurements,
) -> Subspaces:
    """`trials` are the one that scores and the one that fits. The audited protocol has a live
    donor, and needs a pair with matched units; any other replays the donor."""
    (trial, fitting), first = trials, pair.sides[0]
    site, ranks = first.site(layer), request.ranks_at(layer, first.width(layer))
    if protocol == AUDITED:
        spread = live_difference(*pair.sides, site, fitting)
    else:
        spread = replayed_difference(pair, site, fitting)
    batches: list[tuple[list[Candidate], Mapping[str, HookedMesaPolicy]]]
    if request.method == LEARNED:
        learner = Learner(pair, layer, protocol, fitting)
        fitted = {f"{protocol}-rank-{rank}": learner.fit(rank) for rank in ranks}
        chosen = [Candidate(LEARNED, basis) for basis in fitted.values()]
        untrained = [Candidate(UNTRAINED, learner.fit(rank, untrained=True)) for rank in ranks]
        batches = [(_with_controls(chosen, spread), {}), (untrained, learner.untrained)]
        bases = {protocol: fitted[f"{protocol}-rank-{ranks[-1]}"]} | fitted
    else:
        directions = request.saved or Basis(spread.principal_directions(), layer, protocol)
        kind = PCA if request.saved is None else "saved basis"
        chosen = [Candidate(kind, directions.columns(range(rank))) for rank in ranks]
        if numbers := sorted(set(request.components)):
            label = f"components {' '.join(map(str, numbers))}"
            chosen.append(Candidate(label, directions.columns([n - 1 for n in numbers])))
        batches = [(_with_controls(chosen, spread), {})]
        bases = {protocol: directions.columns(range(max([*ranks, *numbers])))}
    if layer in (patched_layers(pair)[-1], *first.hidden_layers[-1:]):
        batches.append(([Candidate(HEAD_ROWS, *head_rows(pair, layer, fitting))], {}))
    runs = [
        replace(unpatched, patched=cells)
        for batch, sources in batches
        for cells in _measure(pair, protocol, layer, batch, trial, sources)
    ]
    return Subspaces([each for batch, _ in batches for each in batch], runs, spread, bases)
