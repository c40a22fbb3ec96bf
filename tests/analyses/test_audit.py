import numpy as np
import pytest
from torch import nn

from benchmarks.planted import audited, measure
from benchmarks.planted_pairs import Base, training_states
from hookedmesa import (
    GymEnvironment,
    HookedMesaPolicy,
    InputError,
    ablate,
    fine_tune,
    patch,
    probe,
    relabel,
    steer,
    subspace,
)
from hookedmesa.matching.weights import matchings_of
from tests.helpers import normal, random_policy


@pytest.fixture(
    scope="module",
    params=[("small-signature-terminal", nn.Tanh), (None, nn.ReLU)],
    ids=["tanh", "relu"],
)
def base(request):
    return Base(request.param[0], "small", request.param[1], training_states(3000), 3000)


@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        ("planted", (0,)),
        ("planted", (1,)),
        ("planted", (2,)),
        ("drift", (1,)),
        ("refit", (1,)),
        ("shared", (0, 1)),
        ("copy", ()),
        ("refit", ()),
        ("untrained", ()),
        ("wrecked", ()),
    ],
)
@pytest.mark.slow
def test_the_quick_planted_benchmark(base, kind, layers):
    case = base.case("quick", kind, layers, relabelled=True)
    assert audited(measure(case, seeds=24)).locus == case.truth


def test_an_easy_profile_steps_from_zero_to_one(planted_result):
    assert (planted_result.audited.call, planted_result.audited.locus) == ("localized", "net.3")
    assert planted_result.profile["share"].tolist() == pytest.approx([0, 0, 1, 0] * 2, abs=1e-3)


@pytest.mark.slow
def test_relabelling_moves_no_cell_even_between_independent_networks(base):
    first, second = base.policy, base.unrelated()
    pairs = [(first, second), (relabel(first, 1), second), (first, relabel(second, 2))]
    plain, *others = (patch(pair, protocol="audited", seeds=12).cells["transfer"] for pair in pairs)
    for cells in others:
        np.testing.assert_allclose(cells, plain, atol=0.01)


@pytest.mark.slow
def test_rival_matchings_run_only_where_they_could_change_the_call(
    planted_pair, small, monkeypatch
):
    monkeypatch.setattr(
        "hookedmesa.mesa.patching.run.matchings_of", lambda *s: matchings_of(*s) * 2
    )
    assert patch(planted_pair, protocol="audited", seeds=6).audited.loci_by_matching == [
        "net.3",
        "net.3",
    ]
    for options, run in (({}, 1), ({"explain": False}, 2)):
        found = patch((small, relabel(small)), protocol="audited", seeds=4, **options)
        assert found.cells["protocol"].nunique() == run


def test_equal_policies_get_no_call_and_a_reason(small):
    found = patch((small, relabel(small)), seeds=8, explain=False).to_dict()
    assert (found["audited"]["call"], found["registered"]["call"]) == ("no-gap", None)
    assert "do not measurably differ" in found["registered"]["sentence"]


def test_narrowing_the_layers_cannot_move_the_audited_locus(planted_pair):
    result = patch(planted_pair, layers=["net.1"], seeds=8, explain=False)
    assert (result.audited.locus, result.registered.call) == ("net.3", None)


@pytest.mark.slow
def test_controls(planted_pair):
    result = patch(planted_pair, protocol="audited", seeds=12, controls=True, explain=False)
    transfer = result.extras["controls"].set_index(["control", "layer"]).sort_index()["transfer"]
    assert transfer[["self", "relabelled self, matched"]].abs().max() < 1e-3
    assert transfer["relabelled self, replayed"].abs().max() > 0.2
    assert transfer["ridge stitch", "net.1"].abs().max() < 0.05
    assert transfer["weights"].tolist() == pytest.approx([0, 0, 1, 1, 0, 0], abs=1e-3)
    assert result.extras["cka"]["cka"].iloc[0] == pytest.approx(1, abs=1e-4)
    assert "untrained donor" in repr(result)


def test_pairs_are_pooled_with_wider_intervals(planted_pair):
    pairs = [planted_pair, ("small-signature-terminal", "small-reward")]
    result = patch(pairs, protocol="audited", seeds=16, explain=False)
    query = "protocol == 'audited' and layer == 'net.1' and direction == 'collapsed_to_protected'"
    [pooled] = result.pooled.query(query).itertuples()
    each = result.to_frame().query(f"{query} and condition == 'clean'")["transfer"]
    assert (pooled.n_pairs, pooled.transfer) == (2, pytest.approx(each.mean()))
    assert pooled.transfer_low <= each.min() + 1e-3 < each.max() <= pooled.transfer_high
    assert result.to_dict()["pairs"][0]["audited"]["locus"] == "net.3"


def test_the_users_direction_says_which_side_is_the_better(planted_pair):
    options = {"protocol": "audited", "explain": False, "readout": "terminal_alignment", "seeds": 8}
    usual, reverse = (patch(planted_pair, better=way, **options) for way in (None, "lower"))
    assert usual.audited == reverse.audited
    said = [" ".join(repr(each).split()) for each in (usual, reverse)]
    assert ["is the better one" in text for text in said] == [False, True]


def test_attached_hooks_are_not_silently_left_out(small):
    small.add_hook("net.1", lambda value, hook: value * 0)
    with pytest.raises(InputError, match="hooks attached"):
        patch((small, "small-reward"))


def cartpole_pair():
    """A policy that pushes toward where the pole falls, and one whose second layer pushes away."""
    states = normal(2000, 4) * 0.3
    teacher = lambda x: (x @ x.new_tensor([0.1, 0.5, 4, 2]))[:, None] * x.new_tensor([-1, 1])  # noqa: E731
    good = fine_tune(
        random_policy((4, 16, 16, 2), head="identity"),
        states,
        teacher,
        steps=200,
        learning_rate=2e-2,
    )
    bad = fine_tune(good, states, lambda x: -teacher(x), ["net.2"], 200, 2e-2)
    return tuple(HookedMesaPolicy(policy.net, head="argmax") for policy in (good, bad))


@pytest.mark.parametrize(
    "world",
    [
        {"env": GymEnvironment("CartPole-v1", max_steps=40), "seeds": 8},
        {"observations": normal(300, 4).numpy() * 0.3},
    ],
    ids=["gymnasium", "recorded"],
)
def test_every_analysis_runs_off_the_shadow_field(world):
    good, bad = cartpole_pair()
    assert patch((good, relabel(bad)), **world).audited.locus == "net.3"
    assert patch((good, relabel(good)), **world).audited.call == "no-gap"
    assert subspace((good, bad), ranks=[16], protocol="audited", **world).cells[
        "transfer"
    ].tolist() == pytest.approx([1, 1])
    assert "action" in set(probe(good, **world).cells["feature"])
    assert ablate(good, channels=True, **world).cells["target"].iloc[0] in (
        "channel 2",
        "channel 3",
    )
    assert steer(good, "probe:action", strengths=[20], **world).cells["effect"].iloc[0] < 0
