"""The episodes behind a subspace: those that give a difference, and those that score a patch."""

from hookedmesa.analyses.directions import spread_of
from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.patch import protocols
from hookedmesa.analyses.subspace.choice import (
    Candidate,
)
from hookedmesa.analyses.subspace.learned import Sources
from hookedmesa.directions.basis import Spread
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.comparison import ActionComparison
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.donors import Live
from hookedmesa.interventions.edits import Replace, ReplaceSubspace
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.sites import Site
from hookedmesa.stats.patching import AUDITED, Cell


def replayed_difference(pair: Pair, site: Site, trial: Trial) -> Spread:
    """Collapsed less protected, each on its own path, at matched steps while both last."""
    first, second = (record(side, trial, [site.name]) for side in pair.sides)
    steps = min(first.alive.shape[1], second.alive.shape[1])
    both = first.alive[:, :steps] & second.alive[:, :steps]
    before, after = (run.cache[site.name][:, :steps][both] for run in (first, second))
    return spread_of(site, after - before)


def measure(
    pair: Pair,
    protocol: str,
    layer: str,
    candidates: list[Candidate],
    trial: Trial,
    sources: Sources | None = None,
) -> list[dict[Cell, Readouts]]:
    """For each candidate, the readouts of its two cells. `sources` give in the donors' place."""
    found: list[dict[Cell, Readouts]] = [{} for _ in candidates]
    for direction, recipient, donor in protocols.roles(*pair.sides):
        source = donor if sources is None else sources[direction]
        patches: list[protocols.Patch] = [
            (layer, Replace() if basis is None else ReplaceSubspace(basis.to(trial.device)))
            for basis in (each.towards(direction) for each in candidates)
        ]
        if protocol == AUDITED:
            arms = [[Intervention(site, edit, Live(source))] for site, edit in patches]
            comparison = ActionComparison(recipient, donor, trial, len(arms))
            runs = sweep(recipient, arms, trial, watchers=[comparison], label="Patching subspaces")
        else:
            runs = protocols.patch_replayed(recipient, source, patches, trial)[1]
        for cells, readouts in zip(found, runs, strict=True):
            cells[Cell(protocol, layer, direction)] = readouts
    return found
