"""A sentence follows from its table."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from hookedmesa import verdict
from hookedmesa.analyses.subspace import PCA, RANDOM, WHOLE_LAYER, Candidate, Subspaces
from hookedmesa.directions.basis import Basis, Spread
from hookedmesa.mesa.patching.result import PatchResult
from hookedmesa.mesa.patching.subspace import SubspaceResult, judge
from hookedmesa.reports.run import Run
from hookedmesa.stats.patching import ACTION_DISTANCES, DIRECTIONS, Cell, Measurements, Rules
from tests.helpers import normal

RULES = Rules("return", "return", None, ["net.1"], better={"return": 1})


def measured(protocol, rescue, breaking=None, noise=0.0, distances=(1, 0, 1), scale=1.0):
    """Sixteen seeds, on which the first policy scores `scale` and the second 0."""
    ones, wobble = np.ones(16), noise * np.tile([-1.5, -0.5, 0.5, 1.5], 4)
    actions = {name: size * ones for name, size in zip(ACTION_DISTANCES, distances, strict=True)}
    returns = (rescue + wobble, 1 - (rescue if breaking is None else breaking) - wobble)
    patched = {
        Cell(protocol, "net.1", direction): {"return": scale * values, "steps": ones} | actions
        for direction, values in zip(DIRECTIONS, returns, strict=True)
    }
    first, second = ({"return": score * ones, "steps": ones} for score in (scale, 0))
    return Measurements(list(range(16)), ("return",), first, second, patched)


def result(found, better=1):
    rules = replace(RULES, better={"return": better} if better else {})
    run = Run(settings={"seeds": 16, "seed_start": 0})
    return PatchResult(run, "a vs b", ("a", "b"), rules, found.summary, found)


def said(result):
    return " ".join(result.details().split())


def test_a_call_that_may_not_recur_says_so_and_how_many_seeds_would_help():
    firm, shaky, open_ended = (
        result(measured("audited", transfer, noise=noise)).audited_call
        for transfer, noise in ((1, 0.1), (0.83, 0.3), (0.801, 0.3))
    )
    assert (firm.settled, firm.seeds_needed, "unsettled" in firm.sentence) == (True, None, False)
    assert shaky.verdict.locus == firm.verdict.locus
    assert not shaky.settled and 16 < shaky.seeds_needed <= 256
    assert "unsettled" in shaky.sentence and f"{shaky.seeds_needed} seeds" in shaky.sentence
    assert "over 256 seeds" in open_ended.sentence


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (measured("audited", 0.98), "adds nearly all of it"),
        (measured("audited", 0.98, 0.82), "adds most of it"),
        (measured("audited", 1, 2), "at the last one, net.1, the break overshoots the donor."),
        (measured("audited", -1, 1), "*: no evidence: the patched policy moves away from the"),
        (measured("audited", 1, scale=2e-5), "a 2e-05, b 0,"),
        (measured("registered", 0.9, 0.7), "break moves 70% [70, 70] of the gap, so only rescue"),
        (measured("registered", 0.95, 0.79, 0.1), "Which directions pass is unsettled"),
    ],
)
def test_a_call_is_told_in_its_own_figures(found, words):
    assert words in said(result(found))


@pytest.mark.parametrize("better", [1, -1, None])
def test_only_a_known_direction_makes_a_policy_better(better):
    under, over = (result(measured("registered", r, 1 - r), better) for r in (-2, 3))
    assert {under.registered.call, over.registered.call} == {"GG6b-loc-D"}
    assert ("b is the better one" in said(under)) == (better == -1)
    assert said(verdict(under.save("run"))) == said(under)


@pytest.mark.parametrize("reading", [np.nan, -np.inf])
def test_an_episode_without_a_score_costs_only_its_seed_and_is_named(reading):
    found = measured("audited", 1, noise=0.01)
    rescue, _ = found.patched.values()
    found.first["return"][2] = rescue["return"][5] = reading
    rescue["steps"] = np.where(np.arange(16) == 5, np.nan, 1)
    for each in (result(found), verdict(result(found).save("run"))):
        assert each.audited.locus == "net.1"
        assert each.cells["transfer"].tolist() == pytest.approx([1, 1], abs=0.01)
        assert "left out, on seeds 2 and 5." in said(each)


def test_a_patch_without_any_score_is_no_evidence():
    assert "the rescue fails or reaches NaN" in said(result(measured("audited", np.nan, 1)))
    assert "could not be compared" in said(result(measured("audited", 1, scale=np.nan)))


def subspace_text(whole, by_rank, random=0.0):
    [protocol] = whole.summary.protocols()
    runs = [whole, *by_rank.values(), *(measured(protocol, random) for _ in by_rank)]
    candidates = [Candidate(WHOLE_LAYER, None)]
    candidates += [Candidate(k, Basis.random(4, rank)) for k in (PCA, RANDOM) for rank in by_rank]
    rows, shape = judge(Subspaces(candidates, runs, Spread.of(normal(20, 4)), {}), RULES)
    table = pd.DataFrame(rows)
    run = Run(settings={"readout": "return", "fit_seeds": 16, "fit_seed_start": 30000})
    cells, controls = table[table["subspace"] == PCA], table[table["subspace"] != PCA]
    return said(SubspaceResult(run, cells, controls, {protocol: shape}, {}, ("a", "b")))


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (measured("audited", 1, distances=(1, 1, 1)), "100] of the gap, and scores like the donor"),
        (measured("audited", 0.1, distances=(0, 1, 1)), "of the gap, and transfers a fifth or"),
        (measured("registered", 1.9), "190] of the gap, and scores well outside"),
        (measured("registered", 0.5), "50] of the gap, so neither passes"),
    ],
)
def test_a_layer_that_is_no_locus_is_described_by_its_own_figures(found, words):
    text = subspace_text(found, {1: found})
    assert "GG6b-shape-C" in text and words in text


def test_a_rank_stands_beside_those_that_were_tried_and_its_control():
    whole, half = measured("audited", 1), measured("audited", 0.5)
    found = subspace_text(whole, {1: half, 3: whole})
    assert "rank 3 reproduces the layer's effect, the lowest of those tried (1 and 3)" in found
    assert "0% / 0% for a random subspace" in found and "The random one" not in found
    assert "none of the ranks tried (1 and 2)" in subspace_text(whole, {1: half, 2: half})
    assert "The random one gives half" in subspace_text(whole, {3: whole}, random=0.6)
