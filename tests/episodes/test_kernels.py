"""The float32 kernels that episodes run on: torch's own values, and the same in any batch."""

import numpy as np
import pytest
import torch
from torch import nn

from hookedmesa import Gaussian, HookedMesaPolicy, Intervention, Trial, evaluate, rollout, sweep
from hookedmesa.policy import kernels
from hookedmesa.policy.kernels import SameInAnyBatch
from tests.helpers import normal
from tests.networks import KINDS, batch_for, policy_of

ACTIVATIONS = [nn.Tanh, nn.ReLU, nn.ELU, nn.SiLU, nn.Sigmoid]


def chain(activation, width, inputs=5, outputs=3, **options):
    torch.manual_seed(0)
    layers = [nn.Linear(inputs, width), activation(), nn.Linear(width, width), nn.LayerNorm(width)]
    net = nn.Sequential(*layers, activation(), nn.Linear(width, outputs))
    for layer in net[::5]:
        nn.init.normal_(layer.bias)
    return HookedMesaPolicy(net, head="tanh", **options)


def cases():
    for activation in ACTIVATIONS:
        for width in (7, 200):
            yield pytest.param(lambda a=activation, w=width: (chain(a, w), normal(70, 5)))
    for kind in KINDS:
        yield pytest.param(lambda k=kind: (policy_of(k, 7), batch_for(k, 70)), id=kind)


@pytest.mark.parametrize("make", list(cases()))
@torch.no_grad()
def test_they_give_torchs_values_and_each_row_the_same_in_any_batch(make):
    policy, obs = make()
    expected = policy.step(obs, policy.initial_state(70)).action
    fast, rows = policy.for_episodes(), policy.as_rows(obs)

    def actions(part, taps):
        own = {k: v[part] for k, v in rows.items()} if isinstance(rows, dict) else rows[part]
        return fast.run(own, taps, fast.first_memory(len(range(70)[part]))).result

    whole = actions(slice(None), {})
    torch.testing.assert_close(whole, expected, atol=2e-5, rtol=0)
    for part in (slice(3, 4), slice(1, 4), slice(9, 22), slice(30, 63)):
        assert actions(part, {}).equal(whole[part])
    idle = {site: lambda value: value for site in policy.sites if site.startswith("net")}
    assert actions(slice(None), idle).equal(whole)


@pytest.mark.parametrize(
    "function",
    [
        *(torch.sinh, torch.cosh, torch.atanh, torch.exp2, torch.special.expit),
        *(lambda x: x**1.7, lambda x: 1.7**x, lambda x: torch.atan2(x, 1 - x)),
    ],
)
def test_a_modules_own_arithmetic_is_the_same_in_any_batch(function):
    rows, run = normal(200, 2).sigmoid(), SameInAnyBatch().around(function)
    torch.testing.assert_close(run(rows), function(rows))
    assert torch.cat([run(row[None]) for row in rows]).equal(run(rows))


@pytest.mark.skipif(not kernels._HAS_ONEDNN, reason="Only packed products are looked up.")
@pytest.mark.parametrize(("room", "worked_out"), [(1000, [10, 5]), (20, [10, 10, 15])])
@torch.no_grad()
def test_a_large_network_works_each_observation_out_once(room, worked_out, monkeypatch):
    net = nn.Sequential(nn.Linear(3, 9), nn.Tanh(), nn.Linear(9, 2))
    policy, obs = HookedMesaPolicy(net, head="identity"), normal(15, 3)
    expected = policy.for_episodes().run(obs, {}).result
    padded, counts = kernels._padded, []
    monkeypatch.setattr(kernels, "FEWEST_WEIGHTS_TO_LOOK_UP", 1)
    monkeypatch.setattr(kernels, "MOST_VALUES_KEPT", room)
    monkeypatch.setattr(
        kernels, "_padded", lambda own: lambda x: counts.append(len(x)) or padded(own)(x)
    )
    fast = policy.for_episodes()
    for rows in ([*range(10), 3, 3], [*range(14, 4, -1)], [*range(15)]):
        found = fast.run(obs[rows], {}).result
        assert found.equal(expected[rows])
        found.zero_()
    assert counts == worked_out
    assert fast.run(obs, {"input.obs": lambda x: x.flip(0)}).result.equal(expected.flip(0))
    silenced = fast.run(obs, {"net.1": torch.zeros_like}).result
    torch.testing.assert_close(silenced, net[2].bias.expand(15, 2))


@pytest.mark.parametrize("site", ["net.0", "net.1", "net.4"])
def test_a_float32_sweep_equals_torchs_hooks(site):
    policy, trial = (
        chain(nn.Tanh, 200, 3, 1, action_scale=2),
        Trial.of(env="Pendulum-v1", seeds=3, max_steps=8),
    )
    halved = Intervention(site, lambda value, donated: value / 2)
    fast, plain = (sweep(policy, [[], [halved]], trial, exact=exact) for exact in (False, True))
    for ours, theirs in zip(fast, plain, strict=True):
        np.testing.assert_allclose(ours["return"], theirs["return"], atol=1e-4)
    assert abs(fast[0]["return"] - fast[1]["return"]).max() > 1e-3


@pytest.mark.parametrize("sample", [False, True])
def test_a_seed_is_one_episode_in_every_command(sample):
    policy = chain(nn.ELU, 50, 17, 6, distribution=Gaussian(torch.zeros(6)))
    world = {"env": "HalfCheetah-v5", "max_steps": 60, "sample": sample, "jobs": 1}
    scored = evaluate(policy, seeds=range(17), **world).readouts["return"]
    hooked = rollout(policy, [16, 2], fwd_hooks=[("net.0", lambda h, hook: h)], **world)
    assert hooked.readouts["return"].tolist() == scored[[16, 2]].tolist()


def test_a_network_in_training_mode_is_run_as_in_evaluation_and_left_as_it_was():
    net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    policy, world = HookedMesaPolicy(net, action_scale=2), {"env": "Pendulum-v1", "max_steps": 5}
    expected = rollout(policy, range(3), **world).actions
    policy.net[1:3].train()
    assert rollout(policy, range(3), **world).actions.equal(expected)
    assert [each.training for each in policy.net] == [False, True, True, False]
