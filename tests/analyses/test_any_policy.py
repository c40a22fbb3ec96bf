"""Every analysis, on every kind of network."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from hookedmesa import (
    Gaussian,
    GymEnvironment,
    HookedMesaPolicy,
    InputError,
    ablate,
    evaluate,
    inspect,
    match,
    patch,
    probe,
    relabel,
    rollout,
    steer,
    subspace,
    verdict,
)
from hookedmesa.policy.variants import weighted_layers
from tests.analyses.gap_kit import chain, task
from tests.helpers import normal, random_policy
from tests.networks import KINDS, Walk, policy_of, walk

every_kind = pytest.mark.parametrize("kind", KINDS)


def world(kind, seeds=8):
    return {"env": GymEnvironment(walk(kind), max_steps=12), "seeds": seeds}


@every_kind
def test_evaluate_and_inspect(kind):
    policy = policy_of(kind)
    assert "net" in " ".join(inspect(policy).to_dict()["hook_points"])
    expected = rollout(policy, range(10000, 10008), env=walk(kind)).readouts["return"]
    np.testing.assert_allclose(
        evaluate(policy, **world(kind)).readouts["return"], expected, atol=1e-4
    )
    table = inspect(policy_of(kind), env=walk(kind)).to_frame()
    assert table["hook_point"].tolist() == list(policy.sites)
    assert table["parameters"].sum() == sum(weight.numel() for weight in policy.net.parameters())


@every_kind
def test_the_last_hidden_layer_decodes_the_output(kind):
    policy = policy_of(kind)
    output = {"output": lambda episodes: episodes.actions.atanh()}
    cells = probe(policy, targets=output, **world(kind, 60)).cells.set_index("layer")
    assert ("memory" in cells.index) == policy.has_memory
    assert cells["r2_test"].iloc[-1] > max(0.9, cells["r2_untrained"].iloc[-1])


@every_kind
def test_a_unit_that_nothing_reads_has_no_effect(kind):
    policy = policy_of(kind, obs_shape=(2, 6, 6) if kind == "convolutional" else None)
    rollout(policy, [0], env=walk(kind))
    list(weighted_layers(policy).values())[-1].weight.data[:, 2] = 0
    layer = "net.rnn" if policy.has_memory else None
    cells = ablate(policy, layer=layer, method="resample", **world(kind)).cells.set_index("target")
    assert cells.loc["unit 2", "attribution"] == 0
    assert cells["effect"].abs().max() > 1e-3 > 100 * abs(cells.loc["unit 2", "effect"])
    channels = ablate(policy, channels=True, **world(kind)).cells
    assert len(channels) == (2 if kind == "convolutional" else 4)


@every_kind
def test_steering_along_the_actions_probe_moves_the_return(kind):
    cells = steer(policy_of(kind), "probe:action:1", strengths=[0, 1], **world(kind, 12)).cells
    nothing, some = cells.query("not is_random")["effect"]
    assert abs(nothing) < 1e-4 < abs(some)


# The layer that is changed, and the first site after it through which everything passes.
PLANTED = {
    "gru": ("rnn", "net.rnn"),
    "lstm": ("embed", "net.rnn.input"),
    "convolutional": ("3", "net.4"),
    "residual": ("2.second", "net.2.act#1"),
    "dict": ("inputs.goal", "net.mix.input"),
    "attention": ("block.linear2", "net.head.input"),
}


def planted(kind):
    """The change is a step against the gradient of the action that the environment pays for."""
    policy = policy_of(kind, depth=2 if kind == "residual" else 1)
    episodes, changed = rollout(policy, range(16), env=walk(kind)), copy.deepcopy(policy)
    seen = episodes.observations
    obs = (
        {k: v[episodes.alive] for k, v in seen.items()} if kind == "dict" else seen[episodes.alive]
    )
    optimizer = torch.optim.Adam(changed.net.get_submodule(PLANTED[kind][0]).parameters(), 0.03)
    for _ in range(10):
        optimizer.zero_grad()
        changed.step(obs, None).action[:, 0].mean().backward()
        optimizer.step()
    return policy, changed


@pytest.mark.slow
@every_kind
def test_patch_and_subspace_on_one_lineage(kind):
    pair, locus = planted(kind), PLANTED[kind][1]
    result = patch(pair, controls=True, **world(kind, 16))
    assert (result.audited.call, result.audited.locus) == ("localized", locus)
    transfer = result.extras["controls"].set_index(["control", "layer"]).sort_index()["transfer"]
    assert transfer["self"].abs().max() < 1e-3
    assert transfer["weights", f"net.{PLANTED[kind][0]}"].tolist() == pytest.approx(
        [1, 1], abs=1e-3
    )
    folder = result.save("run")
    assert verdict(folder).to_dict()["audited"] == result.to_dict()["audited"]
    assert verdict(folder / "axis-b-patch-aggregate.csv").audited == result.audited
    full = subspace(pair, layer=locus, ranks=[0, pair[0].width(locus)], **world(kind)).cells
    audited = full.query("protocol == 'audited'")["transfer"]
    assert audited.tolist() == pytest.approx([0, 0, 1, 1], abs=1e-3)


@pytest.mark.slow
def test_a_stretch_of_several_layers_is_not_called_one_layer():
    sentence = patch(planted("residual"), **world("residual", 16)).audited_call.sentence
    assert "the weights of net.2.second" in sentence
    assert "one layer" not in sentence


@pytest.mark.parametrize(
    ("options", "words"),
    [({"action_scale": 0.3}, "action scale"), ({"obs_mean": [0, 0, 3, 3]}, "normalisers")],
)
@pytest.mark.slow
def test_a_difference_outside_the_weights_is_not_blamed_on_them(options, words):
    policy = random_policy((4, 8, 8, 2))
    policy.net[4].bias.data += 0.5
    pair = policy, HookedMesaPolicy(policy.net, **options)
    sentence = patch(pair, protocol="audited", **world("vector", 16)).audited_call.sentence
    assert words in sentence
    assert "weights" not in sentence and "one layer" not in sentence


def test_a_norm_after_a_patched_layer_is_named():
    layers = [*chain().net]
    nets = [nn.Sequential(*layers[:2], nn.BatchNorm1d(8), *layers[2:]) for _ in range(2)]
    nets[1][2].running_var[1::4] = 100
    pair = tuple(HookedMesaPolicy(net, head="clip") for net in nets)
    result = patch(pair, protocol="audited", env=task(), seeds=16, budget=500)
    assert result.audited_call.sentence.endswith("at net.4, from the weights of net.2.")
    assert result.weights.found[0].condition == "the weights of net.2"


class Scaled(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.body, self.gain = chain().net, nn.Parameter(torch.tensor(gain))

    def forward(self, obs):
        return self.body(obs) * self.gain


@pytest.mark.parametrize(
    ("gain", "log_std", "words"), [(0.1, -4.0, "(net.gain)"), (1.0, -0.5, "the noise")]
)
@pytest.mark.slow
def test_a_head_with_equal_weights_is_not_blamed(gain, log_std, words):
    pair = tuple(
        HookedMesaPolicy(Scaled(own), head="clip", distribution=Gaussian([noise] * 2))
        for own, noise in ((1.0, -4.0), (gain, log_std))
    )
    found = patch(pair, protocol="audited", explain=False, env=task(), seeds=16, sample=True)
    assert words in found.audited_call.sentence


def test_nor_is_one_that_differs_in_a_plain_number():
    nets = Scaled(1.0), Scaled(1.0)
    for net, gain in zip(nets, (1.0, 0.1), strict=True):
        del net.gain
        net.gain = gain
    pair = tuple(HookedMesaPolicy(net, head="clip") for net in nets)
    found = patch(pair, protocol="audited", explain=False, env=task(), seeds=16)
    assert "(net.gain)" in found.audited_call.sentence


@every_kind
def test_unrelated_networks_are_not_patched_unit_for_unit(kind):
    with pytest.raises(InputError, match="cannot be matched"):
        subspace((policy_of(kind), policy_of(kind, seed=1)), ranks=[1], **world(kind))


class Cumulative(nn.Module):
    def forward(self, x):
        return x.cumsum(dim=-1)


@pytest.mark.parametrize("tying", [nn.GroupNorm(2, 8, affine=False), Cumulative()])
def test_units_are_not_reordered_across_a_layer_that_ties_them(tying):
    policy = HookedMesaPolicy(nn.Sequential(nn.Linear(4, 8), tying, nn.Tanh(), nn.Linear(8, 2)))
    with pytest.raises(InputError, match="ties units"):
        relabel(policy)
    assert match(policy, to=policy)(normal(5, 4)).equal(policy(normal(5, 4)))


@pytest.mark.slow
def test_likeness_covers_episodes_far_shorter_than_their_cap():
    pair = random_policy((4, 8, 8, 2)), random_policy((4, 8, 8, 2), seed=1)
    tight, loose = (
        patch(pair, protocol="audited", env=GymEnvironment(Walk, max_steps=cap), seeds=8).cells
        for cap in (12, 5000)
    )
    np.testing.assert_allclose(loose["action_likeness"], tight["action_likeness"])
