"""Unusual modules act as they do unwrapped: in a pass, with every site read, and in episodes."""

import math
from types import MethodType

import pytest
import torch
from torch import nn
from torch.nn import functional

from hookedmesa import HookedMesaPolicy, InputError, Intervention, Live, rollout, save_policy
from tests.helpers import normal

OBS = normal(6, 8)
WINDOW = ~torch.ones(4, 4).tril().triu(-1).bool()
pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


class Calls(nn.Module):
    def __init__(self, call, **parts):
        super().__init__()
        self.call, self.layer = call, nn.Linear(8, 8)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, obs):
        return self.call(self, obs).flatten(1)


class Residual(nn.Sequential):
    def __call__(self, x):
        return x + super().__call__(x)


def patched(module):
    module.forward = MethodType(lambda own, x: x + type(own).forward(own, x), module)
    return nn.Sequential(nn.Linear(8, 8), module, nn.Tanh())


def routed(net, obs):
    output, chosen = obs.clone(), obs[:, 0] > 99
    output[chosen] = net.layer(obs[chosen])
    return output


@torch.enable_grad()
def slope(net, obs):
    action = obs.detach().requires_grad_()
    return torch.autograd.grad((net.layer(action) * action).sum(), action)[0]


def shortcut(net, obs):
    skipped = net.skip(hidden := net.layer(obs))
    return net.relu(hidden) + skipped


def channels_last(net, obs):
    return net.conv(obs.view(-1, 2, 2, 2).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).view(-1, 12)


def windowed(net, obs):
    x = obs.view(-1, 4, 2)
    return net.attn(x, x, x, attn_mask=WINDOW, is_causal=True)[0]


def encoded(masks):
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder = nn.TransformerEncoder(block, 1, nn.LayerNorm(4))
    return Calls(
        lambda net, obs: net.encoder(obs.repeat(1, 2).view(-1, 4, 4), **masks(obs)).mean(dim=1),
        encoder=encoder,
    )


def padded():
    return encoded(lambda obs: {"src_key_padding_mask": obs[:, :4] > obs[:, :1]})


NETWORKS = {
    "a patched layer": lambda: patched(nn.Linear(8, 8)),
    "a patched Sequential": lambda: patched(nn.Sequential(nn.Linear(8, 8))),
    "its own __call__": lambda: Residual(nn.Linear(8, 8)),
    "an expert without rows": lambda: Calls(routed),
    "one bias": lambda: Calls(
        lambda net, obs: functional.linear(obs, net.layer.weight, net.bias),
        bias=nn.Parameter(torch.ones(1)),
    ),
    "a vector of weights": lambda: Calls(
        lambda net, obs: functional.linear(obs, net.layer.bias, None)[:, None]
    ),
    "complex powers": lambda: Calls(lambda net, obs: ((1j * net.layer.bias).exp() ** obs).abs()),
    "an inner gradient": lambda: Calls(slope),
    "an overwritten shortcut": lambda: Calls(shortcut, skip=nn.Identity(), relu=nn.ReLU(True)),
    "a view of channels": lambda: Calls(channels_last, conv=nn.Conv2d(2, 3, 1)),
    "a window": lambda: Calls(windowed, attn=nn.MultiheadAttention(2, 1, batch_first=True)),
    "a mean over padding": padded,
}


def wrapped(net):
    return HookedMesaPolicy(net, head="identity", obs_shape=(8,))


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_it_acts_as_in_a_plain_loop(name):
    torch.manual_seed(0)
    net = NETWORKS[name]().eval()
    policy, expected = wrapped(net), torch.cat([net(row[None]) for row in OBS])
    in_episodes = policy.for_episodes().run(OBS, {}).result
    for found in (policy(OBS), policy.run_with_cache(OBS)[0], in_episodes):
        torch.testing.assert_close(found, expected)
    read = dict.fromkeys(policy.wiring.sites, torch.clone)
    assert policy.for_episodes().run(OBS, read).result.equal(in_episodes)


@torch.no_grad()
def test_a_saved_encoder_zeroes_its_padding_too():
    save_policy(policy := wrapped(padded()), "padded.safetensors")
    loaded = HookedMesaPolicy.from_pretrained("padded.safetensors")
    torch.testing.assert_close(loaded(OBS), policy(OBS))


@torch.no_grad()
def test_episodes_take_half_precision_under_autocast():
    net = Calls(torch.autocast("cpu")(lambda net, obs: net.layer(obs.bfloat16()).float()))
    found = wrapped(net).for_episodes().run(OBS, {}).result
    torch.testing.assert_close(found, net(OBS), atol=0.03, rtol=0)


def test_a_site_in_half_precision_is_recorded():
    net = Calls(lambda net, obs: net.same(obs[:, :2].bfloat16()).float(), same=nn.Tanh())
    policy = HookedMesaPolicy(net, head="clip", obs_shape=(6,))
    episodes = rollout(policy, [0], names_filter="net.same")
    assert episodes.cache["net.same"].float().equal(episodes.actions.float())


@torch.no_grad()
def test_a_relu_passes_nan_on_in_episodes():
    policy = wrapped(nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 2)))
    assert policy.for_episodes().run(OBS * math.nan, {}).result.isnan().all()


def test_a_mask_that_torchs_fast_path_misreads_is_refused_until_that_is_off():
    net = encoded(lambda _: {"mask": -torch.arange(16.0).view(4, 4).tril(-1) / 16}).eval()
    with pytest.raises(InputError, match="set_fastpath_enabled"):
        wrapped(net)
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        torch.testing.assert_close(wrapped(net).run_with_cache(OBS)[0], net(OBS))
    finally:
        torch.backends.mha.set_fastpath_enabled(True)


def test_a_site_whose_rows_depend_on_the_data_says_so():
    def most(net, obs):
        return obs + net.layer(obs[obs[:, 0] < 99]).sum() * 0

    with pytest.raises(InputError, match="module layer depends on the data"):
        wrapped(Calls(most)).run_with_cache(OBS * 1000)


def test_heads_are_listed_where_they_are_computed():
    def attends(net, obs):
        x = net.layer(obs).view(-1, 1, 4, 2)
        return net.last(functional.scaled_dot_product_attention(x, x, x))

    sites = list(wrapped(Calls(attends, last=nn.Linear(2, 2))).sites)
    assert sites.index("net.layer") < sites.index("net.z") < sites.index("net.last.input")


def test_a_live_donor_within_ones_own_is_fitted_to_the_environment():
    policy = HookedMesaPolicy(nn.Linear(3, 1), head="clip")
    nn.init.constant_(policy.net.bias, 9)
    live, world = Live(policy), {"env": "Pendulum-v1", "max_steps": 2}
    own = Intervention("action", donor=lambda site, step: live(site, step))
    found = rollout(policy, [0], interventions=[own], **world).actions
    assert found.equal(rollout(policy, [0], **world).actions) and (found == 2).all()
