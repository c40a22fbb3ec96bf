import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from hookedmesa import HookedMesaPolicy, InputError, Pair, linear_cka, match, relabel
from hookedmesa.matching import weights as matchings
from hookedmesa.matching.search import best_assignment
from tests.helpers import normal, random_policy

OBS = normal(20, 6)


def with_layer_norm():
    modules = list(random_policy(activation=nn.ReLU).net)
    norm = nn.LayerNorm(16)
    norm.weight.data, norm.bias.data = normal(16), normal(16, seed=1)
    return HookedMesaPolicy(nn.Sequential(modules[0], norm, *modules[1:]))


@pytest.mark.parametrize(
    "policy",
    [*(random_policy(activation=a) for a in (nn.Tanh, nn.ReLU, nn.ELU)), with_layer_norm()],
)
def test_relabelling_keeps_the_actions_and_matching_undoes_it(policy):
    shuffled = relabel(policy, seed=3)
    runs = [p.run_with_cache(OBS) for p in (policy, shuffled, match(shuffled, to=policy))]
    torch.testing.assert_close(runs[1][0], runs[0][0])
    assert not torch.allclose(runs[1][1]["post", -1], runs[0][1]["post", -1], atol=1e-2)
    torch.testing.assert_close(runs[2][1]["post", -1], runs[0][1]["post", -1])


def test_a_leading_batch_norm_is_folded_into_the_match():
    policy, norm = random_policy(), nn.BatchNorm1d(6)
    norm.running_mean, norm.running_var = normal(6), normal(6, seed=1).exp()
    plain = HookedMesaPolicy(nn.Sequential(nn.BatchNorm1d(6), *policy.net))
    scaled = HookedMesaPolicy(nn.Sequential(norm, *policy.net))
    first = scaled.net[1]
    first.bias.data += first.weight.data @ norm.running_mean
    first.weight.data *= norm.running_var.sqrt()
    [found] = matchings.matchings_of(plain, relabel(scaled))
    assert found.similarity == pytest.approx([1, 1], abs=1e-4)


def test_the_normaliser_is_folded_into_the_match():
    policy, std = random_policy(), 10 ** normal(6)
    rescaled = HookedMesaPolicy(policy.net, obs_std=std)
    rescaled.net[0].weight.data *= std
    [found] = matchings.matchings_of(policy, relabel(rescaled))
    assert found.similarity == pytest.approx([1, 1])


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
@pytest.mark.parametrize("layer", [0, 2, 4])
def test_one_layer_can_change_entirely_and_the_others_still_match(activation, layer):
    policy = random_policy(activation=activation)
    changed = HookedMesaPolicy(policy.net)
    changed.net[layer].weight.data.copy_(normal(*policy.net[layer].weight.shape))
    matched = match(relabel(changed), to=policy)
    torch.testing.assert_close(matched.net.state_dict(), changed.net.state_dict())


@given(st.integers(0, 1000), st.integers(1, 30))
def test_prices_leave_the_assignment_optimal(seed, size):
    gain = (normal(size, 2, seed=seed) @ normal(2, size, seed=seed + 1)).double().abs()
    best = gain[linear_sum_assignment(gain.numpy(), maximize=True)].sum()
    assert gain[torch.arange(size), best_assignment(gain)].sum() == pytest.approx(best)


def test_matchings_are_kept_and_a_damaged_one_is_found_again(tmp_path, monkeypatch):
    monkeypatch.setenv("HOOKEDMESA_CACHE", str(tmp_path))
    pair, searches, search = (
        Pair.of(random_policy(), random_policy(seed=1)),
        [],
        matchings.find_matchings,
    )
    monkeypatch.setattr(
        matchings, "find_matchings", lambda *sides: searches.append(1) or search(*sides)
    )
    first, kept = matchings.matchings_of(*pair.sides), matchings.matchings_of(*pair.sides)
    assert len(searches) == 1
    assert all(a.layers[1].order.equal(b.layers[1].order) for a, b in zip(first, kept, strict=True))
    [path] = (tmp_path / "matchings").iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    matchings.matchings_of(*pair.sides)
    assert len(searches) == 2


def test_cka_ignores_rotation_and_sees_independence():
    first = normal(2000, 8)
    assert linear_cka(first, 3 * first @ torch.linalg.qr(normal(8, 8)).Q) == pytest.approx(
        1, abs=1e-5
    )
    assert linear_cka(first, normal(2000, 8, seed=1)) < 0.02


def test_a_linear_policy_has_no_units_to_match():
    first, second = random_policy((6, 2)), random_policy((6, 2), seed=1)
    assert match(first, to=second)(OBS).equal(first(OBS))


def test_weight_norm_does_not_make_unrelated_networks_one_lineage():
    def normed(seed):
        net = random_policy(seed=seed).net
        for layer in net[::2]:
            weight_norm(layer).parametrizations.weight.original0.data *= 2
        return HookedMesaPolicy(net)

    with pytest.raises(InputError, match="not of one lineage"):
        match(normed(0), to=normed(1))
    assert match(normed(0), to=normed(0))(OBS).equal(normed(0)(OBS))


def test_layers_that_are_tied_by_one_parameter_are_not_relabelled():
    net = random_policy((6, 8, 8, 8, 2)).net
    net[4].weight = net[2].weight
    with pytest.raises(InputError, match="share weights"):
        relabel(HookedMesaPolicy(net))


def test_units_that_weight_decay_has_emptied_do_not_break_a_match():
    target, source = (random_policy(activation=nn.ReLU, seed=seed) for seed in (0, 1))
    for index in (0, 2):
        into, out = target.net[index], target.net[index + 2]
        for weights in (into.weight.data, into.bias.data, out.weight.data.T):
            weights[:6] *= 1e-41
    torch.testing.assert_close(match(source, to=target)(OBS), source(OBS))
