import copy
import gc
import pickle
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from hookedmesa import ActionHead, HookedMesaPolicy, InputError
from tests.helpers import normal, random_policy
from tests.networks import Block

OBS = normal(5, 6)


def zero(value, hook):
    return value * 0


@pytest.fixture
def policy():
    return random_policy(obs_mean=normal(6), obs_std=normal(6).abs() + 0.5)


def test_the_action_is_the_studys_formula():
    net, mean = random_policy().net, normal(6)
    policy = HookedMesaPolicy(net, mean, [2, 2, 2, 2, 2, 0], action_scale=3)
    expected = 3 * net((OBS - mean) / torch.tensor([2, 2, 2, 2, 2, 1])).tanh()
    torch.testing.assert_close(policy(OBS), expected)


def test_the_cache_has_every_point_and_layer_shorthands(policy):
    action, cache = policy.run_with_cache(OBS)
    assert list(cache) == [
        "input.obs",
        "input.normalized",
        *(f"net.{i}" for i in range(5)),
        "action",
    ]
    assert cache["net.3"] is cache["post", -1]
    assert cache["net.0"] is cache["pre", 0]
    assert cache["action"].equal(action)
    assert [point.name for point in policy.hook_points()] == list(policy.hook_dict) == list(cache)


@pytest.mark.parametrize("selector", ["net.1", ["net.1"], ("net.1",), lambda name: name == "net.1"])
def test_every_kind_of_selector(policy, selector):
    assert list(policy.run_with_cache(OBS, selector)[1]) == ["net.1"]
    assert not policy.run_with_hooks(OBS, [(selector, zero)]).equal(policy(OBS))


@pytest.mark.parametrize(
    ("selector", "message"),
    [("net.11", "Did you mean"), (lambda _: False, "matches no"), ([], "matches no")],
)
def test_a_selector_that_picks_nothing_is_an_error(policy, selector, message):
    with pytest.raises(InputError, match=message):
        policy.run_with_cache(OBS, selector)


def test_an_unknown_keyword_is_not_dropped(policy):
    with pytest.raises(TypeError):
        policy.run_with_cache(OBS, name_filter="net.1")


def test_no_hook_outlives_an_exception(policy):
    before = policy(OBS)
    with pytest.raises(ZeroDivisionError):
        policy.run_with_hooks(OBS, [("net.1", zero), ("net.3", lambda value, hook: 1 / 0)])
    with pytest.raises(ZeroDivisionError), policy.hooks([("net.1", zero)]):
        raise ZeroDivisionError
    with pytest.raises(InputError), policy.hooks([("net.1", zero), ("typo", zero)]):
        pass
    assert policy(OBS).equal(before)


def test_contexts_nest_and_leave_the_users_hooks(policy):
    calls = []

    def note(name):
        return lambda value, hook: calls.append(name)

    with policy.hooks([("net.1", note("outer"))]):
        with policy.hooks([("net.1", note("inner"))]):
            policy.add_hook("net.1", note("user"))
            policy(OBS)
        policy(OBS)
    policy.add_hook("net.1", note("permanent"), is_permanent=True)
    policy(OBS)
    policy.reset_hooks()
    policy(OBS)
    policy.reset_hooks(including_permanent=True)
    policy(OBS)
    assert calls == ["outer", "inner", "user", "outer", "user", "user", "permanent", "permanent"]


def test_a_backward_hook_acts_within_its_context_only(policy):
    seen = []
    with policy.hooks(bwd_hooks=[("input.obs", lambda grad, hook: seen.append(grad))]):
        policy(OBS).sum().backward()
        late = policy(OBS).sum()
    late.backward()
    assert [grad.shape for grad in seen] == [OBS.shape]


def test_a_backward_hook_replaces_the_gradient(policy):
    policy.run_with_hooks(OBS, bwd_hooks=[("net.1", zero)]).sum().backward()
    assert not policy.net[0].weight.grad.any()
    assert policy.net[2].weight.grad.any()


def test_cached_gradients_are_autograds(policy):
    with torch.no_grad():
        _, cache = policy.run_with_cache(OBS, metric=lambda action: action[:, 0].sum())
    hidden = cache["net.1"].clone().requires_grad_()
    [expected] = torch.autograd.grad(policy.net[2:](hidden).tanh()[:, 0].sum(), hidden)
    torch.testing.assert_close(cache["net.1_grad"], expected)
    assert cache["input.obs_grad"].any()
    assert policy.net[0].weight.grad is None
    with pytest.raises(InputError, match="scalar"):
        policy.run_with_cache(OBS, incl_bwd=True)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (lambda v: v[:1], "shape"),
        (lambda v: v[0], "shape"),
        (lambda v: v * torch.nan, "NaN"),
        (lambda v: 3, "not a tensor"),
    ],
)
def test_a_bad_return_names_its_hook_point(policy, returned, message):
    with pytest.raises(InputError, match=f"net.1.*{message}"):
        policy.run_with_hooks(OBS, [("net.1", lambda value, hook: returned(value))])


class DoubleInPlace(nn.Module):
    def forward(self, x):
        return x.mul_(2)


@pytest.mark.parametrize("module", [nn.ReLU(inplace=True), DoubleInPlace(), nn.Identity()])
def test_work_in_place_changes_nothing_already_cached(module):
    net = nn.Sequential(nn.Linear(6, 8), module, nn.Linear(8, 2))
    policy, obs = HookedMesaPolicy(net), OBS.clone()
    with policy.hooks([("net.1", lambda value, hook: value.zero_())]):
        _, cache = policy.run_with_cache(obs)
    policy.run_with_hooks(obs, [("input.obs", lambda value, hook: value.zero_())])
    assert obs.equal(OBS)
    obs.zero_()
    assert cache["net.0"].equal(net[0](OBS))
    assert cache["input.obs"].equal(OBS)


def test_one_activation_module_at_every_depth_gives_a_site_for_each():
    shared = nn.ELU()
    net = nn.Sequential(nn.Linear(6, 8), shared, nn.Linear(8, 4), shared, nn.Linear(4, 2))
    policy = HookedMesaPolicy(net)
    _, cache = policy.run_with_cache(OBS)
    assert policy.hidden_layers == ["net.1", "net.3"]
    assert cache["net.1"].equal(net[:2](OBS))
    assert cache["net.3"].equal(net[:4](OBS))


def test_nested_sequentials_norms_and_dropout():
    block = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(0.5))
    net = nn.Sequential(block, nn.Linear(8, 2))
    policy = HookedMesaPolicy(net, head="identity")
    action, cache = policy.run_with_cache(OBS)
    assert net.training
    assert action.equal(net.eval()(OBS))
    assert cache["post", 0] is cache["net.0.2"]
    assert cache["net.0"].equal(block(OBS))
    torch.testing.assert_close(policy.run(OBS, {}).result, action)


def test_wrapping_leaves_the_users_module_alone():
    net = nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))
    policy = HookedMesaPolicy(net)
    policy.net[0].weight.data.zero_()
    assert net[1].inplace
    assert net[0].weight.any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_a_copy_shares_no_hooks_or_weights(policy, duplicate):
    before = policy(OBS)
    with policy.hooks([("net.1", lambda value, hook: value * 0)]):
        twin = duplicate(policy)
    assert twin(OBS).equal(before)
    twin.add_hook("net.1", zero)
    twin.net[4].bias.data += 1
    assert policy(OBS).equal(before)


def test_device_moves_only_the_cache(policy):
    action, cache = policy.run_with_cache(OBS, device="meta")
    assert cache["net.1"].is_meta
    assert action.is_cpu
    assert policy.net[0].weight.is_cpu


def test_a_single_observation(policy):
    action, cache = policy.run_with_cache(OBS[0].double().numpy(), remove_batch_dim=True)
    assert (action.shape, cache["net.1"].shape) == ((2,), (16,))
    assert policy.run_with_cache(OBS[:1], remove_batch_dim=True)[1]["net.1"].shape == (16,)
    with pytest.raises(InputError, match="batch of 1"):
        policy.run_with_cache(OBS, remove_batch_dim=True)


def test_a_dropped_cache_is_freed_without_the_collector(policy):
    gc.disable()
    try:
        _, cache = policy.run_with_cache(OBS)
        tensor = weakref.ref(cache["net.1"])
        del cache
        assert tensor() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([nn.LSTM(6, 4), nn.Linear(4, 2)], "recurrent"),
        ([nn.Linear(6, 4), nn.Linear(5, 2)], "cannot run on observations of shape"),
    ],
)
def test_a_sequential_that_cannot_run_is_refused(modules, message):
    with pytest.raises(InputError, match=message):
        HookedMesaPolicy(nn.Sequential(*modules))(OBS)


@given(
    widths=st.lists(st.sampled_from([1, 5, 128]), min_size=1, max_size=3),
    activation=st.sampled_from([nn.Tanh, nn.ReLU, nn.ELU, nn.SiLU]),
    rows=st.integers(1, 9),
    data=st.data(),
)
def test_patching_any_site_gives_the_donors_action_on_both_paths(widths, activation, rows, data):
    policy = random_policy((6, *widths, 2), activation)
    site = data.draw(st.sampled_from(list(policy.hook_dict)))
    action, cache = policy.run_with_cache(normal(rows, 6, seed=1))
    assert policy.run_with_hooks(normal(rows, 6), [(site, lambda value, hook: cache[site])]).equal(
        action
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        if site not in ("input.obs", "action"):
            torch.testing.assert_close(policy.run(cache[site], {}, start=site).result, action)
    finally:
        torch.set_num_threads(threads)


def test_a_view_of_the_observation_is_cached_as_it_was():
    policy, obs = HookedMesaPolicy(nn.Sequential(nn.Flatten(), nn.Linear(6, 2))), OBS.clone()
    _, cache = policy.run_with_cache(obs)
    obs.zero_()
    assert cache["net.0"].equal(OBS)


def test_an_in_place_activation_that_a_block_also_uses():
    block = Block(6)
    net = nn.Sequential(nn.Linear(6, 6), block.act, block)
    assert block.act.inplace
    assert HookedMesaPolicy(net).run_with_cache(OBS, "net.0")[1]["net.0"].equal(net[0](OBS))


def test_a_metric_gets_the_logits_that_the_action_is_chosen_from():
    policy, seen = random_policy(head=ActionHead("argmax", masked=True)), []
    metric = lambda logits: seen.append(logits) or logits[:, 0].sum()  # noqa: E731
    doubled = [("distribution.logits", lambda value, hook: 2 * value)]
    _, cache = policy.run_with_cache(OBS, metric=metric, fwd_hooks=doubled, mask=[[1, 0]] * 5)
    assert seen[0].softmax(dim=1)[:, 0].tolist() == [1] * 5
    assert cache["distribution.logits_grad"].tolist() == [[1, 0]] * 5
    assert cache["net.4_grad"].tolist() == [[2, 0]] * 5


def test_a_mask_needs_a_row_for_each_observation():
    policy = random_policy(head=ActionHead("argmax", masked=True))
    assert policy.run_with_hooks(OBS[0], mask=[0, 1]) == 1
    for obs, mask in ((OBS[:2], [0, 1]), (OBS, torch.ones(2, 5))):
        with pytest.raises(InputError, match="mask has shape"):
            policy.run_with_hooks(obs, mask=mask)


def test_a_hook_in_place_leaves_what_an_earlier_one_gave(policy):
    donated = torch.ones_like(policy.run_with_cache(OBS)[1]["net.1"])
    hooks = [lambda value, hook: donated, lambda value, hook: value.zero_()]
    policy.run_with_hooks(OBS, [("net.1", hook) for hook in hooks])
    assert donated.all()
