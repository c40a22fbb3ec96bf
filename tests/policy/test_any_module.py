"""Sites, hooks and caches on every kind of network."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from hookedmesa import HookedMesaPolicy, InputError
from hookedmesa.policy.trees import leaves, mapped, take
from tests.helpers import normal
from tests.networks import KINDS, Block, Recurrent, batch_for, policy_of

every_kind = pytest.mark.parametrize("kind", KINDS)
EVERYTHING = lambda name: True  # noqa: E731


def ready(kind):
    policy, obs = policy_of(kind), batch_for(kind)
    policy.step(obs, None)
    return policy, obs


def act(policy, obs, **options):
    return policy.step(obs, None, **options).action


@every_kind
def test_the_action_is_the_modules_own_and_reading_changes_nothing(kind):
    policy, obs = ready(kind)
    given = obs / 255 if kind == "convolutional" else mapped(torch.clone, obs)
    state = policy.initial_state(5)
    output = policy.net(given) if state is None else policy.net(given, state)[0]
    out = policy.step(obs, state, names_filter=EVERYTHING)
    torch.testing.assert_close(out.action, output.tanh())
    assert list(out.cache) == list(policy.sites)
    assert {name: value.shape for name, value in out.cache.items()} == {
        name: (5, *site.shape) for name, site in policy.sites.items()
    }


@every_kind
def test_a_site_cuts_exactly_when_it_alone_decides_the_action(kind):
    policy, obs = ready(kind)
    other = mapped(lambda part: part.flip(0), obs)
    donor = policy.step(other, None, names_filter=EVERYTHING)
    for name, site in policy.sites.items():
        patched = act(policy, obs, fwd_hooks=[(name, lambda value, hook: donor.cache[hook.name])])
        assert torch.allclose(patched, donor.action, atol=1e-6) == site.cuts, name


def test_a_way_round_through_the_memory_is_no_cut():
    class Delayed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.head = nn.Linear(4, 3), nn.Linear(3, 3), nn.Linear(3, 2)

        def forward(self, obs, state):
            features = self.first(obs)
            return self.head(self.second(features) + state), features

    sites = HookedMesaPolicy(Delayed(), initial_state=lambda batch: torch.zeros(batch, 3)).sites
    assert [sites[name].cuts for name in ("net.first", "net.second")] == [True, False]


@every_kind
def test_in_place_work_changes_nothing_that_is_cached_or_the_callers(kind):
    policy, obs = ready(kind)
    before, clean = mapped(torch.clone, obs), policy.step(obs, None, names_filter=EVERYTHING).cache
    names = list(policy.sites)
    for position, name in enumerate(names):
        hooks = [(name, lambda value, hook: value.zero_())]
        cache = policy.step(obs, None, fwd_hooks=hooks, names_filter=EVERYTHING).cache
        assert all(cache[earlier].equal(clean[earlier]) for earlier in names[:position]), name
        assert not cache[name].any()
    assert all(map(torch.equal, leaves(obs), leaves(before)))


def test_an_activation_that_is_used_twice_and_as_a_statement():
    block = Block(4)
    policy, obs = HookedMesaPolicy(nn.Sequential(block), head="identity"), normal(5, 4)
    _, cache = policy.run_with_cache(obs)
    hidden = block.first(obs)
    torch.testing.assert_close(cache["net.0.first"], hidden)
    torch.testing.assert_close(cache["net.0.act#0"], hidden.relu())
    torch.testing.assert_close(cache["net.0.second"], block.second(hidden.relu()))
    doubled = policy.run_with_hooks(obs, [("net.0.act#0", lambda value, hook: 2 * value)])
    torch.testing.assert_close(doubled, (block.second(2 * hidden.relu()) + obs).relu())
    # A module's input is its own: the skip still carries the observation.
    blind = policy.run_with_hooks(obs, [("net.0.first.input", lambda value, hook: 0 * value)])
    torch.testing.assert_close(blind, (block.second(block.first.bias.relu()) + obs).relu())


def test_each_tensor_of_a_tuple_can_be_edited():
    policy, obs = ready("lstm")
    zero = lambda value, hook: 0 * value  # noqa: E731
    silenced = policy.step(obs, None, fwd_hooks=[("net.rnn", zero)])
    assert silenced.action.equal(policy.net.head.bias.tanh().expand(5, -1))
    hidden, cell = policy.step(obs, None, fwd_hooks=[("net.rnn.output2", zero)]).state
    assert hidden.any() and not cell.any()


@every_kind
def test_no_hook_outlives_an_exception_and_a_hook_may_run_its_own_policy(kind):
    policy, obs = ready(kind)
    before, site = act(policy, obs), policy.hidden_layers[0]
    with pytest.raises(ZeroDivisionError):
        act(policy, obs, fwd_hooks=[(site, lambda value, hook: 1 / 0)])
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in policy.modules())
    again = lambda value, hook: policy.step(obs, None, names_filter=site).cache[site]  # noqa: E731
    assert act(policy, obs, fwd_hooks=[(site, again)]).equal(before)
    with pytest.raises(InputError, match="returned shape"):
        act(policy, obs, fwd_hooks=[(site, lambda value, hook: value[:1])])


@every_kind
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_a_copy_shares_no_hooks_or_weights(kind, duplicate):
    policy, obs = ready(kind)
    before, zero = act(policy, obs), lambda value, hook: value * 0
    with policy.hooks([(policy.hidden_layers[0], zero)]):
        twin = duplicate(policy)
    assert act(twin, obs).equal(before)
    twin.add_hook(twin.hidden_layers[0], zero)
    assert not act(twin, obs).equal(before)
    next(twin.parameters()).data += 1
    assert act(policy, obs).equal(before)


@every_kind
def test_a_single_observation_even_as_the_first(kind):
    policy, obs = ready(kind)
    out = policy_of(kind).step(take(obs, 0), None, names_filter=policy.hidden_layers)
    torch.testing.assert_close(out.action, act(policy, obs)[0])
    assert all(value.shape == policy.site(name).shape for name, value in out.cache.items())


@every_kind
def test_gradients_and_a_dropped_cache(kind):
    policy, obs = ready(kind)
    site, state = policy.hidden_layers[0], policy.initial_state(5)
    gc.disable()
    try:
        _, cache = policy.run_with_cache(obs, site, metric=torch.sum, state=state)
        nudge = 1e-3 * normal(*cache[site].shape)
        moved = act(policy, obs, fwd_hooks=[(site, lambda value, hook: value + nudge)])
        change = (moved - act(policy, obs)).sum().item()
        assert (cache[f"{site}_grad"] * nudge).sum().item() == pytest.approx(change, rel=0.05)
        tensor = weakref.ref(cache[site])
        del cache
        assert tensor() is None
    finally:
        gc.enable()


def test_hooks_can_be_attached_before_the_first_image():
    policy = policy_of("convolutional")
    policy.add_hook("net.4", lambda value, hook: 0 * value)
    assert policy(batch_for("convolutional"))[0].equal(policy.net[5].bias.tanh())
    assert policy.width("net.1") == 6


def test_memory_is_carried_by_step_and_never_silently_forgotten():
    policy, obs = ready("gru")
    for call in (policy, policy.run_with_cache, policy.run_with_hooks):
        with pytest.raises(InputError, match=r"policy\.step"):
            call(obs)
    first = policy.step(obs, policy.initial_state(5))
    second = policy.step(obs, first.state, names_filter="memory")
    torch.testing.assert_close(second.action, policy.net(obs, first.state)[0].tanh())
    assert second.cache["memory"].equal(first.state[0])
    with pytest.raises(InputError, match="laid out"):
        policy.step(obs, policy.initial_state(4))


class Wrapped(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.layer, self.run, self.total = nn.Linear(4, 2), forward, 0

    def forward(self, obs):
        return self.run(self, obs)


def keeps_a_total(module, obs):
    module.total += 1
    return module.layer(obs) * module.total


class OptionalState(Recurrent):
    def forward(self, obs, state=None):
        return super().forward(obs, state)


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (Wrapped(keeps_a_total), "different outputs"),
        (Wrapped(lambda m, obs: torch.normal(m.layer(obs), 1)), "different outputs"),
        (Wrapped(lambda m, obs: m.layer(obs - obs.mean(dim=0))), "others in its batch"),
        (Wrapped(lambda m, obs: {"a": m.layer(obs), "b": obs}), "not clear which"),
        (OptionalState(nn.GRU, 4, 2), "initial_state"),
        (Recurrent(nn.GRU, 4, 2), "initial_state"),
    ],
)
def test_a_network_that_would_give_wrong_episodes_is_refused(net, message):
    with pytest.raises(InputError, match=message):
        HookedMesaPolicy(net)(normal(5, 4))


def test_a_site_that_the_data_skips_is_an_error_not_a_silent_miss():
    policy = HookedMesaPolicy(Wrapped(lambda m, x: x[:, :2] if x.max() > 50 else m.layer(x)))
    with pytest.raises(InputError, match="ran 0 times"):
        policy.run_with_hooks(torch.full((2, 4), 99.0), [("net.layer", lambda v, hook: 0 * v)])


def test_whole_numbers_reach_an_embedding():
    net = nn.Sequential(nn.Embedding(9, 4), nn.Tanh(), nn.Linear(4, 3))
    states = torch.arange(9)
    assert HookedMesaPolicy(net, head="argmax")(states).equal(net(states).argmax(dim=1))


def test_a_far_off_channel_is_normalised_before_it_is_rounded():
    net, mean = nn.Sequential(nn.Linear(2, 1)), torch.tensor([2.0**31, 0])
    obs = mean.double() + normal(8, 2)
    policy = HookedMesaPolicy(net, mean, [1, 1], head="identity").float()
    torch.testing.assert_close(policy(obs), net(normal(8, 2)))
