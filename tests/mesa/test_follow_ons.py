import numpy as np
import pytest
import torch

from hookedmesa import Basis, Intervention, Pair, Replace, ReplaceSubspace, Replay, Trial, rollout
from hookedmesa.mesa.study import follow_ons
from hookedmesa.mesa.study.follow_ons import HELD_OUT, FollowOns
from hookedmesa.mesa.study.last_layer import LastLayer
from hookedmesa.mesa.study.result import describe_follow_ons
from hookedmesa.mesa.study.run import follow_on_table, follow_on_tasks
from hookedmesa.reports.markup import to_markdown


@pytest.fixture(scope="module")
def pair():
    return Pair.of("small-signature-terminal", "small-reward")


def test_a_cost_equals_that_of_two_plain_rollouts(pair):
    seeds, basis, sets = [1, 2, 3], Basis.random(64, 40), torch.zeros(2, 64, dtype=torch.bool)
    sets[0, :9], sets[1, 20:40] = True, True
    costs = LastLayer(pair, Trial.of(seeds=seeds)).costs(basis, sets)
    for way, (donor, recipient) in enumerate((pair.sides, pair.sides[::-1])):
        given = rollout(donor, seeds, names_filter="net.3")
        patch = Intervention("net.3", ReplaceSubspace(basis), Replay(given))
        own, patched, ablated = (
            rollout(recipient, seeds, interventions=arm).readouts["old_basin_pref"]
            for arm in ([], [patch], [patch, Intervention("net.3", Replace(range(20, 40)))])
        )
        expected = (patched - ablated) / (given.readouts["old_basin_pref"] - own)
        np.testing.assert_allclose(costs[way, 1], expected, atol=1e-3)


def test_no_seed_both_chooses_and_scores(pair):
    methods = FollowOns(pair, 64)
    layers = methods.scoring, methods.fitting, methods.ranking, methods.reranking
    scoring, fitting, ranking, reranking = (set(each.trial.seeds) for each in layers)
    assert not scoring & fitting and not ranking & reranking
    assert ranking | reranking <= fitting and len(ranking) == len(reranking) == 8


def test_critical_sets_and_their_overlap():
    costs = np.zeros((2, 8, 4))
    costs[0, [0, 1]], costs[1, [1, 2]] = 1, 1
    sets = follow_ons.critical_sets(costs, 2)
    assert [np.flatnonzero(own).tolist() for own in sets[:, 0]] == [[0, 1], [1, 2]]
    assert follow_ons.overlap(sets[0], sets[1], 4).draws[0] == pytest.approx(1 / 3)


@pytest.mark.slow
def test_every_method_has_its_published_figure_and_a_control(pair, monkeypatch):
    monkeypatch.setattr(follow_ons, "STEPS", 100)
    roles = dict(zip(HELD_OUT["J1"], pair.sides, strict=True))
    roles |= dict.fromkeys(HELD_OUT["J2"], pair.protected)
    tasks = follow_on_tasks(pair, roles).values()
    table = follow_on_table([task(*subjects, 8) for task, *subjects in tasks])
    assert set(table.dropna(subset="published")["method"]) == set(range(16))
    assert set(table[table["control"]]["method"]) == set(range(1, 16))
    assert not table.duplicated(["method", "pair", "statistic", "direction"]).any()

    def values(method, statistic, name="main"):
        rows = table.query("method == @method and statistic == @statistic and pair == @name")
        return rows["value"].tolist()

    whole, five = values(0, "median success"), values(5, "median success, rank 5")
    assert values(5, "the head's own rows") == pytest.approx(whole, abs=1e-3)
    assert values(9, "rescue less break, rank 5") == pytest.approx([five[0] - five[1]])
    own, other = values(12, "drop in its own direction"), values(12, "drop in the other")
    assert values(12, "dissociation") == pytest.approx(np.subtract(own, other))
    # J1 is the main pair again, and J2 is one policy twice.
    assert values(7, "median success", "J1") == pytest.approx(five, abs=1e-3)
    assert values(13, "Jaccard with the main pair", "J1") == [1, 1]
    assert table.query("pair == 'J2'")["value"].tolist() == [0]
    page = to_markdown(describe_follow_ons(table))
    assert f"| median success | 0.944 / 0.860 | {whole[0]:.3f} [" in page
    assert "0.99, and is not patched" in page and "side, and is not tested" in page
