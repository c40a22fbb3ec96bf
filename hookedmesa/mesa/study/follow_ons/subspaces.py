"""Methods 4 to 6 and 8 to 10: the mean difference, and the difference's principal components."""

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from hookedmesa.analyses.pairs import Pair
from hookedmesa.analyses.subspace.gradients import head_rows
from hookedmesa.directions.basis import Basis
from hookedmesa.interventions.edits import Edit, Replace, ReplaceSubspace
from hookedmesa.mesa.study.follow_ons.bench import COMPONENTS, Benches, highest
from hookedmesa.mesa.study.follow_ons.sheet import Resampled, Sheet, typical
from hookedmesa.stats.patching import DIRECTIONS

PUBLISHED_RANKS = {3: (0.881, 0.509), 5: (0.922, 0.830), 10: (0.960, 0.851)}
PUBLISHED_ASYMMETRY = {3: 0.373, 5: 0.092}
RANDOM_VECTORS = 20


def _asymmetry(medians: Resampled) -> Resampled:
    return medians.like(medians.draws[0] - medians.draws[1])


def _mean_difference(benches: Benches, sheet: Sheet) -> None:
    scoring, (protected, collapsed) = benches.scoring, benches.fitting.rows
    mean = Basis.spanning(collapsed.mean(dim=0) - protected.mean(dim=0))

    def turned(towards: Basis) -> Edit:
        """An edit as long as that of the mean difference, along another direction."""
        return lambda value, donated: value + towards.decode(mean.encode(donated - value))

    sheet.add(4, "median success", typical(scoring.spanned([mean])), (0.437, 0.070))
    controls = scoring.patched([turned(each) for each in scoring.random_bases(1)])
    sheet.control(4, "random directions, equal edit norm", typical(controls))


def _ranks(benches: Benches, sheet: Sheet) -> None:
    scoring = benches.scoring
    whole = typical(scoring.patched([Replace()]))
    sheet.add(0, "median success", whole, (0.944, 0.860))
    for rank, published in PUBLISHED_RANKS.items():
        medians = typical(scoring.spanned([benches.leading(rank)]))
        sheet.add(5, f"median success, rank {rank}", medians, published)
        random = typical(scoring.spanned(scoring.random_bases(rank)))
        sheet.control(5, f"random subspaces, rank {rank}", random)
        if rank in PUBLISHED_ASYMMETRY:
            label = f"rescue less break, rank {rank}"
            sheet.add(9, label, _asymmetry(medians), PUBLISHED_ASYMMETRY[rank])
    sheet.add(9, "the whole layer's", _asymmetry(whole), 0.084, control=True)
    head = head_rows(scoring.pair, scoring.site.name, benches.fitting.trial)
    edits = [[ReplaceSubspace(basis)] for way in DIRECTIONS if (basis := head.towards(way))]
    sheet.control(5, "the head's own rows", typical(scoring.patched(*edits)))


def _parts(benches: Benches, sheet: Sheet) -> None:
    leading, numbers = benches.leading(), range(COMPONENTS)
    for label, subsets, published in (
        ("PC {} alone", [[n] for n in numbers], (0.006, 0.008)),
        ("all but PC {}", [[m for m in numbers if m != n] for n in numbers], (0.291, 0.121)),
    ):
        successes = benches.scoring.spanned([leading.columns(subset) for subset in subsets])
        for n in numbers:
            medians = typical(successes[:, n : n + 1])
            sheet.add(6, label.format(n + 1), medians, None if n else published, control=n > 0)


def _concentration(benches: Benches, sheet: Sheet) -> None:
    fitting = benches.fitting

    def shares(basis: Basis) -> Float[Tensor, " rank"]:
        return basis.directions.square().topk(fitting.set_size, dim=0).values.sum(dim=0)

    own, random = shares(benches.leading()), map(shares, fitting.random_bases(1, RANDOM_VECTORS))
    sheet.add(8, f"least share on {fitting.set_size} units", float(own.min()), 0.377)
    sheet.add(8, f"greatest share on {fitting.set_size} units", float(own.max()), 0.663)
    sheet.control(8, "random unit vectors", float(torch.cat(list(random)).mean()))


def _top_units(benches: Benches, sheet: Sheet) -> None:
    scoring, patch = benches.scoring, ReplaceSubspace(benches.leading())
    loadings, size = patch.basis.directions.square().sum(dim=1).numpy(), scoring.set_size

    def within(units: Bool[Tensor, " unit"]) -> Edit:
        return lambda value, donated: patch(value, donated).where(units, value)

    share = float(np.sort(loadings)[-size:].sum() / loadings.sum())
    sheet.add(10, f"share of loadings on {size} units", share, 0.336)
    for count in (size, 2 * size, 4 * size, 6 * size):
        top = typical(scoring.patched([within(torch.from_numpy(highest(loadings, count)))]))
        published = (-0.006, 0.001) if count == size else None
        sheet.add(10, f"median success, top {count} units", top, published, control=count > size)
        random = scoring.patched([within(units) for units in scoring.random_sets(count)])
        sheet.control(10, f"random sets of {count}", typical(random))


def subspaces_cell(pair: Pair, seeds: int) -> str:
    benches, sheet = Benches.of(pair, seeds), Sheet()
    for method in (_mean_difference, _ranks, _parts, _concentration, _top_units):
        method(benches, sheet)
    return sheet.text()
