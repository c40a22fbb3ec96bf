import copy

import numpy as np
import pytest
import torch
from torch import nn

from hookedmesa import Basis, HookedMesaPolicy, InputError, load_basis, patch, subspace
from hookedmesa.analyses.subspace import rows_of_head
from hookedmesa.directions import basis as basis_fit
from hookedmesa.episodes.states import States
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.variants import weighted_layers
from hookedmesa.stats import audited
from tests.helpers import cli_json, normal, random_policy
from tests.networks import KINDS, policy_of, walk


def transfers(table, kind):
    return table[table["subspace"] == kind]["transfer"]


@pytest.mark.slow
def test_rank_two_carries_the_medium_pairs_gap():
    command = "subspace --pair medium-v1 --method learned --layer net.5 --ranks 2 --seeds 32"
    found = cli_json(*command.split(), "--readout", "terminal_alignment", "--out", "run")
    assert [row["transfer"] >= 0.9 for row in found["cells"]] == [True, True]
    controls = [row for row in found["controls"] if row["rank"] == 2]
    assert {row["subspace"] for row in controls} == {"random", "untrained donor"}
    assert max(row["transfer"] for row in controls) < 0.8
    assert load_basis("run/basis-audited-rank-2.safetensors").layer == "net.5"


@pytest.mark.slow
@pytest.mark.parametrize(
    "head", ["tanh", "clip", "argmax", "binary", ActionHead("argmax", sizes=[2, 2])], ids=str
)
def test_a_quiet_unit_that_matters_is_learned_where_components_take_a_loud_one(head):
    net = nn.Sequential(nn.Linear(4, 6), nn.LeakyReLU(0.9), nn.Linear(6, 4))
    net[0].weight.data, net[2].weight.data = normal(6, 4), normal(4, 6, seed=1)
    net[0].bias.data[:], net[2].bias.data[:], net[2].weight.data[:, 5] = 0, 0, 0
    other = copy.deepcopy(net)
    other[0].weight.data[0] += normal(4, seed=2)
    other[0].weight.data[5] += 5 * normal(4, seed=3)
    pair = tuple(HookedMesaPolicy(each, head=head) for each in (net, other))
    options = {"layer": "net.1", "ranks": [1], "observations": normal(16, 50, 4, seed=4)}
    options["protocol"] = "registered"
    learned, components = (subspace(pair, method=m, **options) for m in ("learned", "pca"))
    assert learned.cells["transfer"].min() > 0.9 > 0.5 > components.cells["transfer"].min()
    assert transfers(learned.controls, "untrained donor").min() < 0.7
    assert "rank 1 reproduces" in " ".join(str(learned).split())
    for result in (learned, components):
        rows, whole = (transfers(result.controls, k) for k in ("head rows", "whole layer"))
        np.testing.assert_allclose(rows, whole, atol=1e-3)
        assert "no discovery" in " ".join(str(result).split())


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_it_runs_on_every_kind_of_network(kind, monkeypatch):
    monkeypatch.setattr(basis_fit, "STEPS", 5)
    discrete = KINDS.index(kind) % 2 == 0
    policy = policy_of(kind, discrete=discrete)
    world = {"env": walk(kind, discrete), "seeds": 8, "sample": discrete}
    policy.split_batch(world["env"]().reset(seed=0)[0])
    other = copy.deepcopy(policy)
    first = next(iter(weighted_layers(other).values()))
    first.weight.data += 0.5 * first.weight.std().item() * normal(*first.weight.shape)
    layer = "net.1" if kind == "convolutional" else next(iter(weighted_layers(other)))
    width = policy.width(layer)
    result = subspace((policy, other), method="learned", layer=layer, ranks=[0, 1, width], **world)
    patched = "mean_patched_return"
    whole = result.controls.query("subspace == 'whole layer'")[patched]
    np.testing.assert_allclose(result.cells.query("rank == @width")[patched], whole, atol=1e-3)
    assert result.bases["audited-rank-1"].directions.shape == (width, 1)
    assert result.save("run").exists()


def test_a_layer_that_patch_names_is_not_denied(monkeypatch):
    # Only the last layer's actions are then enough like the donor's by themselves.
    monkeypatch.setitem(vars(audited.THRESHOLDS), "likeness", 0.995)
    policy = random_policy((4, 8, 8, 2))
    other = copy.deepcopy(policy)
    other.net[0].weight.data += 0.1 * normal(8, 4)
    other.net[2].weight.data += 0.002 * normal(8, 8)
    options = {"observations": normal(16, 20, 4), "protocol": "audited"}
    assert patch((policy, other), explain=False, **options).audited.locus == "net.1"
    result = subspace((policy, other), ranks=[8], **options)
    assert result.shapes["audited"].layer == "net.1" and result.shapes["audited"].shortfall is None
    assert set(result.cells["layer"]) == {"net.1"}


def test_the_heads_rows_are_its_weights():
    policy = random_policy((4, 9, 3), head="argmax")
    found = rows_of_head(policy, "net.1", States(normal(5, 4), {})).directions
    weights = Basis.spanning(policy.net[2].weight.detach().T).directions
    torch.testing.assert_close(found @ found.T, weights @ weights.T)


def test_two_copies_have_nothing_to_explain(monkeypatch):
    monkeypatch.setattr(basis_fit, "STEPS", 5)
    policy = random_policy((4, 8, 2))
    result = subspace((policy, policy), method="learned", ranks=[1], env=walk("vector"), seeds=4)
    text = " ".join(str(result).split())
    assert "do not measurably differ" in text and "no discovery" not in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "learnt"}, "Did you mean 'learned'"),
        ({"method": "learned", "components": [1]}, "neither"),
        ({"method": "learned", "basis": Basis.random(256, 1)}, "neither"),
    ],
)
def test_it_refuses(options, message):
    with pytest.raises(InputError, match=message):
        subspace("medium-v1", **options)
