"""A sentence follows from its table."""

import numpy as np
import pytest

from hookedmesa.analyses.patch.result import PatchResult
from hookedmesa.analyses.subspace import view
from hookedmesa.analyses.subspace.choice import PCA, WHOLE_LAYER, Candidate
from hookedmesa.analyses.subspace.shape import judge
from hookedmesa.directions.basis import Basis, Spread
from hookedmesa.reports.run import Run
from hookedmesa.stats.patching import ACTION_DISTANCES, DIRECTIONS, Cell, Measurements, Rules
from tests.helpers import normal

RULES = Rules("return", "return", None, ["net.1"])


def measured(protocol, transfer, noise=0.0, distances=(1, 0, 1)):
    """Sixteen seeds, on which the patch moves `transfer` of the gap on average."""
    ones, wobble = np.ones(16), noise * np.tile([-1.5, -0.5, 0.5, 1.5], 4)
    actions = {name: size * ones for name, size in zip(ACTION_DISTANCES, distances, strict=True)}
    returns = (transfer + wobble, 1 - transfer - wobble)
    patched = {
        Cell(protocol, "net.1", direction): {"return": values, "steps": ones} | actions
        for direction, values in zip(DIRECTIONS, returns, strict=True)
    }
    return Measurements(
        list(range(16)), ("return",), {"return": ones}, {"return": 0 * ones}, patched
    )


def headline(found):
    return PatchResult(
        Run(), "pair", ("a", "b"), RULES, found.summary, found, ["clean"]
    ).audited_call


def test_a_call_that_may_not_recur_says_so_and_how_many_seeds_would_help():
    firm, shaky = headline(measured("audited", 1, 0.1)), headline(measured("audited", 0.83, 0.3))
    assert (firm.settled, firm.seeds_needed, "unsettled" in firm.sentence) == (True, None, False)
    assert shaky.verdict.locus == firm.verdict.locus
    assert not shaky.settled and 16 < shaky.seeds_needed <= 256
    assert "unsettled" in shaky.sentence and f"{shaky.seeds_needed} seeds" in shaky.sentence
    assert "over 256 seeds" in headline(measured("audited", 0.801, 0.3)).sentence


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (measured("audited", 1, distances=(1, 1, 1)), "1.00 of the gap, and scores like the donor"),
        (measured("audited", 0.1, distances=(0, 1, 1)), "0.10 of the gap, and transfers nothing"),
        (measured("registered", 1.9), "1.90 of the gap, and takes return well outside"),
        (measured("registered", 0.5), "needs all three at 0.8"),
    ],
)
def test_a_layer_that_is_no_locus_is_described_by_its_own_figures(found, words):
    candidates = [Candidate(WHOLE_LAYER, None), Candidate(PCA, Basis.random(4, 1))]
    _, shape = judge(candidates, [found, found], Spread.of(normal(20, 4)), RULES)
    assert shape.call == "GG6b-shape-C"
    assert words in view.sentence("audited", shape)
