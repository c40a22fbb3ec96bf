"""Sites, hooks and caches on every kind of network."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref
from collections import OrderedDict, deque, namedtuple
from dataclasses import make_dataclass
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from hookedmesa import HookedMesaPolicy, InputError, fine_tune, rollout
from hookedmesa.errors import NotFiniteError
from hookedmesa.policy.encoder import ObservationEncoder
from hookedmesa.policy.info import EnvironmentRecord, PolicyInfo
from hookedmesa.policy.trees import leaves, mapped, take
from hookedmesa.policy.variants import untrained_like
from tests.helpers import normal
from tests.networks import BUILDERS, KINDS, Block, Recurrent, batch_for, policy_of, walk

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


@every_kind
def test_a_block_removes_its_own_hooks_and_a_mistake_is_an_error(kind):
    policy, obs = ready(kind)
    site, state, calls = policy.hidden_layers[0], policy.initial_state(5), []
    with policy.hooks(bwd_hooks=[(site, lambda grad, hook: calls.append("backward"))]):
        act(policy, obs).sum().backward()
        late = act(policy, obs).sum()
        policy.add_hook(site, lambda value, hook: calls.append("user"))
    late.backward()
    _, cache = policy.run_with_cache(obs, (site,), device="meta", state=state)
    assert calls == ["backward", "user"] and cache[site].is_meta and policy.device.type == "cpu"
    for selector in (site + "x", lambda name: False):
        with pytest.raises(InputError, match="Choose from"):
            policy.run_with_cache(obs, selector, state=state)


@every_kind
def test_wrapping_and_running_leave_the_users_module_as_it_was(kind):
    net = BUILDERS[kind](6, 2, 1)
    look = lambda: [(str(m), m.training, len(m._forward_hooks)) for m in net.modules()]  # noqa: E731
    before = look()
    policy = HookedMesaPolicy(net, initial_state=getattr(net, "initial_state", None))
    act(policy, batch_for(kind), names_filter=EVERYTHING).sum().backward()
    assert before == look()
    assert all(weight.grad is None for weight in net.parameters())


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_memory_stays_with_its_episode_as_others_end(kind):
    policy, world = policy_of(kind), {"env": walk(kind), "jobs": 1}
    together = rollout(policy, range(5), **world).readouts
    alone = [rollout(policy, [seed], **world).readouts["return"][0] for seed in range(5)]
    assert len(set(together["steps"].tolist())) > 1
    assert together["return"].tolist() == pytest.approx(list(map(float, alone)), abs=1e-4)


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
        self.log, self.queue, self.helper = [], deque(), SimpleNamespace(offset=None)
        self.register_buffer("clock", torch.zeros(()))

    def forward(self, obs):
        return self.run(self, obs)


def keeps_a_total(module, obs):
    module.total += 1
    return module.layer(obs) * module.total


def counts_up_to_a_change(module, obs):
    module.total += 1
    return module.layer(obs) * (1 if module.total < 10_000 else -1)


def keeps_a_window(module, obs):
    module.log.append(obs)
    return module.layer(module.log[-500] if len(module.log) > 500 else obs)


def counts_in_a_buffer(module, obs):
    return module.layer(obs) * (module.clock.add_(1) < 10_000)


def calibrates_once(module, obs):
    if module.helper.offset is None:
        module.helper.offset = obs.clone()
    return module.layer(obs - module.helper.offset)


def latches(module, obs):
    module.helper.offset = module.helper.offset or bool(obs.max() > 20)
    return module.layer(obs) * (not module.helper.offset)


def acts_in_chunks(module, obs):
    if not module.queue or len(module.queue[0]) != len(obs):
        module.queue.extendleft([module.layer(obs)] * 9)
    return module.queue.popleft()


def only_takes_notes(module, obs):
    module.total += 1
    module.latest = module.helper.offset = module.layer(obs)
    module.log.append(obs)
    return module.helper.offset + 0 * module.latest


class TwoStates(nn.LSTMCell):
    def forward(self, obs, mask=None, h=None, c=None):
        h, c = super().forward(obs, None if h is None else (h, c))
        return h[:, :2], h, c


class Derivative(nn.Linear):
    def forward(self, obs, previous=None):
        return super().forward(obs if previous is None else 2 * obs - previous), obs[:, :1]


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
        (Wrapped(counts_up_to_a_change), "on itself, in total"),
        (Wrapped(keeps_a_window), "on itself, in log"),
        (Wrapped(counts_in_a_buffer), "on itself, in clock"),
        (Wrapped(latches), "on itself, in offset"),
        (Wrapped(calibrates_once), "different outputs"),
        (Wrapped(acts_in_chunks), "different outputs"),
        (TwoStates(4, 3), "initial_state"),
        (Derivative(4, 2), "takes it as `previous`"),
        (OptionalState(nn.GRU, 4, 2), "initial_state"),
        (Recurrent(nn.GRU, 4, 2), "initial_state"),
    ],
)
def test_a_network_that_would_give_wrong_episodes_is_refused(net, message):
    with pytest.raises(InputError, match=message):
        HookedMesaPolicy(net)(normal(5, 4))


def test_a_module_may_take_notes_on_itself():
    net, obs = Wrapped(only_takes_notes), normal(5, 4)
    expected, policy = net(obs), HookedMesaPolicy(net, head="identity")
    assert policy(obs).equal(expected) and copy.deepcopy(policy)(obs).equal(expected)


def test_optional_arguments_that_are_no_state():
    class ActorCritic(nn.Linear):
        def forward(self, obs, action=None, action_mask=None):
            logits = super().forward(obs) * (1 if action_mask is None else action_mask)
            return logits, obs.sum(dim=1, keepdim=True) + (0 if action is None else action)

    net, obs = ActorCritic(4, 3), normal(9, 4)
    assert HookedMesaPolicy(net, head="argmax")(obs).equal(net(obs)[0].argmax(dim=1))


def test_a_shift_by_the_whole_batch_moves_no_argmax():
    net, obs = Wrapped(lambda m, obs: m.layer(obs) - m.layer(obs).mean()), normal(9, 4)
    assert HookedMesaPolicy(net, head="argmax")(obs).equal(net(obs).argmax(dim=1))
    by_action = Wrapped(lambda m, obs: m.layer(obs) - m.layer(obs).mean(dim=0))
    for refused, head in ((net, "identity"), (by_action, "argmax")):
        with pytest.raises(InputError, match="others in its batch"):
            HookedMesaPolicy(refused, head=head)(obs)


class ReadsItems(OrderedDict):
    def __getattr__(self, name):
        return self[name] if name in self else object.__getattribute__(self, name)


class IsItsAttributes(dict):
    def __init__(self, **fields):
        super().__init__(fields)
        self.__dict__ = self


@pytest.mark.parametrize(
    "fields",
    [
        ReadsItems,
        IsItsAttributes,
        SimpleNamespace,
        namedtuple("Fields", ["extra", "logits"]),
        make_dataclass("Fields", ["extra", "logits"], frozen=True),
    ],
)
def test_outputs_with_named_fields_can_be_read_and_edited(fields):
    net = Wrapped(lambda m, obs: fields(extra=obs, logits=m.layer(m.inner(obs).logits)))
    net.inner = Wrapped(lambda m, obs: fields(extra=obs, logits=obs.tanh()))
    policy, obs = HookedMesaPolicy(net, head="identity"), normal(5, 4)
    assert policy(obs).equal(net(obs).logits)
    halved = policy.run_with_hooks(obs, [("net.inner.output1", lambda value, hook: value / 2)])
    assert halved.equal(net.layer(obs.tanh() / 2))


class TwoHeads(nn.Module):
    def __init__(self, mode=torch.enable_grad, passing=lambda hidden: hidden):
        super().__init__()
        self.trunk, self.pi = nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 2)
        self.v = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
        self.mode, self.passing = mode, passing

    def forward(self, obs):
        with self.mode():
            hidden = self.trunk(obs)
            return self.pi(self.passing(hidden)), self.v(hidden)


@pytest.mark.parametrize(
    "net",
    [
        TwoHeads(torch.no_grad),
        TwoHeads(torch.inference_mode),
        TwoHeads(passing=torch.detach),
        TwoHeads(passing=lambda hidden: (hidden > 0).float()),
    ],
)
def test_hidden_layers_are_those_that_feed_the_action_with_or_without_gradients(net):
    policy = HookedMesaPolicy(net)
    assert policy.hidden_layers == ["net.trunk.1"] and policy.site("net.trunk.1").cuts


def test_a_site_that_feeds_nothing_can_be_read_but_not_edited():
    net, obs, zero = TwoHeads(), normal(5, 4), [("net.v.1", lambda value, hook: 0 * value)]
    policy = HookedMesaPolicy(net)
    assert policy.run_with_cache(obs)[1]["net.v"].equal(net(obs)[1])
    assert not policy.site("net.v.1").feeds_action
    with pytest.raises(InputError, match="no effect"):
        policy.run_with_hooks(obs, zero)
    value = HookedMesaPolicy(net, critic="net.v").step(obs, None, fwd_hooks=zero).value
    assert value.equal(net.v[2].bias.expand(5))
    by_list = TwoHeads(passing=lambda hidden: torch.tensor(hidden.tolist()))
    assert HookedMesaPolicy(by_list).site("net.trunk.1").feeds_action


def normalised(norm):
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    norm(net[0])
    net(normal(5, 4))
    return net.eval()


NORMS = [
    nn.utils.weight_norm,
    nn.utils.spectral_norm,
    parametrizations.weight_norm,
    parametrizations.spectral_norm,
    parametrizations.orthogonal,
    lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", NORMS)
def test_computed_weights_survive_copies_and_are_reset_in_an_untrained_one(norm):
    net, obs = normalised(norm), normal(5, 4)
    policy = HookedMesaPolicy(net, head="identity")
    policy(obs)
    untrained = untrained_like(policy)
    untrained(obs)
    assert not torch.allclose(untrained.net[0].weight, net[0].weight, atol=1e-2)
    for twin in (policy, copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))):
        assert twin(obs).equal(net(obs))
        assert list(twin.net.state_dict()) == list(net.state_dict())


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@every_kind
def test_a_policy_that_was_wrapped_without_gradients_has_them(kind, mode):
    policy, obs = ready(kind)
    options = {"metric": torch.sum, "state": policy.initial_state(5)}
    expected = dict(policy.run_with_cache(obs, **options)[1])
    with mode():
        inside = copy.deepcopy(policy_of(kind))
        found = dict(inside.run_with_cache(batch_for(kind), **options)[1])
    assert inside.sites == policy.sites and inside.hidden_layers == policy.hidden_layers
    torch.testing.assert_close(found, expected)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_padded_transformer_and_a_normalised_lstm():
    padding = torch.arange(4) == 3
    attends = lambda m, x: m.inner(x, src_key_padding_mask=padding.expand(len(x), 4))  # noqa: E731
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    lstm = parametrizations.weight_norm(nn.LSTM(4, 4, batch_first=True), "weight_hh_l0")
    for inner, call in ((encoder, attends), (lstm, lambda m, x: m.inner(x)[0])):
        net = Wrapped(lambda m, obs, call=call: m.layer(call(m, obs).mean(dim=1)))
        net.inner, obs = inner, normal(5, 4, 4)
        policy = HookedMesaPolicy(net, head="identity", obs_shape=(4, 4))
        with torch.no_grad():
            action, _ = pickle.loads(cloudpickle.dumps(policy)).run_with_cache(obs)
            torch.testing.assert_close(action, net.eval()(obs))


def test_weights_that_diverged_have_an_error_of_their_own():
    net = nn.Sequential(nn.Linear(4, 2))
    net[0].weight.data[0, 0] = torch.nan
    torch.save(net.state_dict(), "diverged.pt")
    with pytest.raises(NotFiniteError, match=r"diverged\.pt"):
        HookedMesaPolicy.from_pretrained("diverged.pt", activation="tanh", head="tanh")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_fresh_process_gives_the_same_actions():
    nets = [*map(normalised, NORMS), Wrapped(lambda m, obs: m.layer(obs))]
    nets += [torch.jit.script(Block(4)), torch.jit.trace(Block(4), normal(5, 4))]
    cases = [(HookedMesaPolicy(net, obs_shape=(4,)), normal(5, 4)) for net in nets]
    cases += map(ready, KINDS)
    expected = [act(*case) for case in cases]
    Path("cases").write_bytes(cloudpickle.dumps((sys.path, cloudpickle.dumps(cases))))
    program = (
        "import pickle, sys; sys.path, cases = pickle.load(open('cases', 'rb')); import torch;"
        "torch.save([p.step(obs, None).action for p, obs in pickle.loads(cases)], 'actions')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert all(a.equal(b) for a, b in zip(torch.load("actions"), expected, strict=True))


def test_a_site_that_the_data_skips_is_an_error_not_a_silent_miss():
    policy = HookedMesaPolicy(Wrapped(lambda m, x: x[:, :2] if x.max() > 50 else m.layer(x)))
    with pytest.raises(InputError, match="ran 0 times"):
        policy.run_with_hooks(torch.full((2, 4), 99.0), [("net.layer", lambda v, hook: 0 * v)])


def test_a_dict_for_a_network_that_takes_an_array():
    with pytest.raises(InputError, match="an array, not a dict"):
        HookedMesaPolicy(Block(4))({"goal": normal(5, 4)})


def test_whole_numbers_reach_an_embedding():
    net = nn.Sequential(nn.Embedding(9, 4), nn.Tanh(), nn.Linear(4, 3))
    states = torch.arange(9)
    assert HookedMesaPolicy(net, head="argmax")(states).equal(net(states).argmax(dim=1))


def test_a_far_off_channel_is_normalised_before_it_is_rounded():
    net, mean = nn.Sequential(nn.Linear(2, 1)), torch.tensor([2.0**31, 0])
    obs = mean.double() + normal(8, 2)
    policy = HookedMesaPolicy(net, mean, [1, 1], head="identity").float()
    torch.testing.assert_close(policy(obs), net(normal(8, 2)))


class TwoLayers(nn.GRU):
    def forward(self, obs, state):
        output, state = super().forward(obs[None], state)
        return output[0], state


def test_a_state_with_its_batch_on_another_axis_is_refused():
    policy = HookedMesaPolicy(TwoLayers(4, 3, 2), initial_state=lambda n: torch.zeros(2, n, 3))
    with pytest.raises(InputError, match="laid out"):
        policy.step(normal(5, 4), torch.zeros(5, 2, 3))


def test_statistics_with_their_channels_last_are_not_scrambled():
    net = nn.Sequential(nn.Conv2d(3, 2, 2), nn.Flatten(), nn.Linear(24, 2))
    mean, obs = normal(4, 5, 3), normal(6, 4, 5, 3, seed=1)
    encoder = ObservationEncoder((3, 4, 5), mean, channels_first=True)
    policy = HookedMesaPolicy(net, encoder=encoder, head="identity")
    torch.testing.assert_close(policy(obs), net((obs - mean).movedim(-1, 1)))
    with pytest.raises(InputError, match="another order"):
        HookedMesaPolicy(net, mean, obs_shape=(3, 4, 5))


def test_an_untrained_copy_keeps_no_matrix_that_lies_outside_a_layer():
    net = Wrapped(lambda m, obs: m.layer(obs @ m.mixing) * m.scale)
    net.mixing, net.scale = nn.Parameter(normal(4, 4)), nn.Parameter(normal(1, 2))
    untrained = untrained_like(HookedMesaPolicy(net)).net
    assert not untrained.mixing.isclose(net.mixing).any() and untrained.scale.equal(net.scale)


def test_fine_tuning_keeps_what_decides_the_actions_and_does_not_broadcast():
    info = PolicyInfo(head_unstated=True, environment=EnvironmentRecord("Pendulum-v1"), sha256="0")
    policy = HookedMesaPolicy(nn.Sequential(nn.Linear(3, 1)), head="identity", info=info)
    obs = normal(256, 3)
    tuned = fine_tune(policy, obs, lambda obs: 50 * obs[:, :1], steps=400, learning_rate=1)
    torch.testing.assert_close(tuned(obs), 50 * obs[:, :1], atol=0.1, rtol=0)
    assert rollout(tuned, [0], max_steps=5).actions.abs().max() == 2 and not tuned.info.sha256
    with pytest.raises(InputError, match=r"must give shape \(256, 1\)"):
        fine_tune(policy, obs, lambda obs: obs[:, 0])


class Stateful(nn.Module):
    def __init__(self, following):
        super().__init__()
        self.following = following

    def forward(self, obs, state):
        return obs, self.following(obs, state)


def stateful(following, first):
    return HookedMesaPolicy(Stateful(following), obs_shape=(4,), initial_state=first)


def test_a_dict_in_the_state_may_come_back_in_another_order():
    policy = stateful(
        lambda obs, state: [{"c": state[0]["c"] + 2, "h": state[0]["h"] + 1}, None],
        lambda rows: [{"h": torch.zeros(rows), "c": torch.zeros(rows)}, None],
    )
    state, _ = policy.step(normal(1, 4), None).state
    assert (state["h"], state["c"]) == (1, 2)


def test_a_count_in_the_state_that_would_stand_still_is_refused():
    with pytest.raises(InputError, match="type int, and only tensors"):
        stateful(lambda obs, state: (obs, state[1] + 1), lambda rows: (torch.zeros(rows, 4), 0))


def test_rows_that_mix_their_states_are_refused():
    with pytest.raises(InputError, match="others in its batch"):
        stateful(lambda obs, h: obs + h / (h.norm() + 1), lambda rows: torch.zeros(rows, 4))


def test_one_row_of_entities_with_time_first_is_laid_out_as_in_a_batch():
    net = Wrapped(lambda m, obs: m.layer(obs.flatten(0, 1).transpose(0, 1))[-1].view(len(obs), -1))
    policy, obs = HookedMesaPolicy(net, obs_shape=(3, 5, 4)), normal(2, 3, 5, 4)
    assert policy.run_with_cache(obs[:1])[1]["net.layer.input"].equal(obs[:1])


def test_probabilities_for_a_binary_head_and_categories_for_a_dict_are_refused():
    with pytest.raises(InputError, match="last sigmoid"):
        HookedMesaPolicy(Wrapped(lambda m, obs: m.layer(obs).sigmoid()), head="binary")
    HookedMesaPolicy(Wrapped(lambda m, obs: m.layer(obs.sigmoid())), head="binary")
    with pytest.raises(InputError, match="obs_categories is for an array"):
        HookedMesaPolicy(nn.Linear(3, 2), obs_shape={"a": (1,)}, obs_categories=[3])
