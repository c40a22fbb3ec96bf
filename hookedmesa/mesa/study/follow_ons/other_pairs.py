"""Method 7, and 11 to 13 again: the main pair's components on pairs that they never saw."""

from typing import NamedTuple

from hookedmesa.analyses.pairs import Pair
from hookedmesa.interventions.edits import Replace
from hookedmesa.mesa.study.follow_ons import units
from hookedmesa.mesa.study.follow_ons.bench import COMPONENTS, Benches
from hookedmesa.mesa.study.follow_ons.sheet import Published, Resampled, Sheet, typical

GAP = "gap in the readout"


class _Figures(NamedTuple):
    success: Published = None
    largest_cost: Published = None
    main_sets: Published = None
    own_sets: Published = None
    overlap: Published = None


_PUBLISHED = {
    "J1": _Figures((0.941, 0.162), (0.114, 0.068), (0.113, 0.151), (0.128, 0.208), (0.255, 0.422)),
    "J2": _Figures((1.001, 0.631), (0.081, 0.374), (0.096, 0.508), (0.253, 0.392), (0.067, 0.684)),
}


def other_pair_cell(pairs: tuple[Pair, Pair], seeds: int) -> str:
    """For the main pair and another. One that does not split gets only the row of its gap."""
    main, own = (Benches.of(pair, seeds) for pair in pairs)
    sheet, scoring, size = Sheet(pairs[1].name), own.scoring, own.scoring.set_size
    protected, collapsed = scoring.readouts
    sheet.control(7, GAP, Resampled.means(collapsed - protected))
    if not scoring.splits:
        return sheet.text()
    basis, published = main.leading(), _PUBLISHED.get(pairs[1].name, _Figures())
    sheet.add(7, "median success", typical(scoring.spanned([basis])), published.success)
    sheet.control(7, "its whole layer", typical(scoring.patched([Replace()])))
    sheet.control(7, "its own components", typical(scoring.spanned([own.leading()])))
    sheet.control(7, "random subspaces", typical(scoring.spanned(scoring.random_bases(COMPONENTS))))

    costs = own.ranking.unit_costs(basis)
    units.single_units(own, basis, costs, sheet, published.largest_cost)
    theirs, ours = (units.critical_sets(c, size) for c in (main.ranking.unit_costs(basis), costs))
    for label, sets, figures in (
        ("the main pair's sets", theirs, published.main_sets),
        ("its own sets", ours, published.own_sets),
    ):
        sheet.add(12, f"dissociation, {label}", units.drops(scoring, basis, sets[:, 0])[2], figures)
    units.random_dissociation(scoring, basis, sheet)
    sheet.control(12, "dissociation, with no patch", units.drops(scoring, None, ours[:, 0])[2])
    shared = units.overlap(theirs, ours, costs.shape[-1])
    sheet.add(13, "Jaccard with the main pair", shared, published.overlap)
    return sheet.text()
