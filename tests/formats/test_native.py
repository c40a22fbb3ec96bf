import json
from pathlib import Path

import gymnasium
import pytest
import safetensors.torch
import torch
from torch import distributions, nn

from hookedmesa import (
    Basis,
    Branch,
    EpsilonGreedy,
    Gaussian,
    HookedMesaPolicy,
    InputError,
    relabel,
    save_basis,
    save_policy,
)
from hookedmesa.formats import container
from hookedmesa.formats.graphs import budget
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.trees import leaves
from tests.helpers import DATA, normal, random_policy
from tests.networks import KINDS, Recurrent, batch_for, policy_of
from tests.policy.test_any_module import Wrapped


def again(policy, name="policy.safetensors"):
    save_policy(policy, name)
    return HookedMesaPolicy.from_pretrained(name)


def assert_alike(first, second, obs):
    """At every site, over two steps."""
    states = [None, None]
    for _ in range(2):
        ours, theirs = (
            policy.step(obs, state, names_filter=lambda name: True)
            for policy, state in zip((first, second), states, strict=True)
        )
        assert list(theirs.cache) == list(ours.cache)
        torch.testing.assert_close(dict(theirs.cache), dict(ours.cache))
        torch.testing.assert_close(leaves(theirs.distribution), leaves(ours.distribution))
        states = [ours.state, theirs.state]
    assert first.sites == second.sites


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_network_keeps_its_sites(kind):
    policy, obs = policy_of(kind, depth=2), batch_for(kind, 4)
    policy.step(obs, None)
    loaded = again(policy)
    assert_alike(policy, loaded, obs)
    assert_alike(policy, again(loaded, "twice.safetensors"), obs)


def test_critics_distributions_and_recorded_spaces_are_kept():
    recurrent, spaces = Recurrent(nn.LSTM, 3, 1), gymnasium.spaces
    info = PolicyInfo(
        action_space=spaces.Box(-1, 1, (2,)),
        observation_space=spaces.Dict(
            a=spaces.Discrete(3, start=1), b=spaces.MultiDiscrete([2, 3])
        ),
    )
    shared = {"critic": Branch(nn.Linear(8, 1), "net.1"), "info": info}
    policies = [
        relabel(
            random_policy(
                (4, 8, 2), distribution=Gaussian(Branch(nn.Linear(8, 2), "net.1")), **shared
            )
        ),
        random_policy((4, 8, 3), head="argmax", distribution=EpsilonGreedy(0.2)),
        random_policy(
            (4, 8, 2), obs_mean=[1e9, 0, 0, 0], head="clip", distribution=Gaussian([0, 1])
        ),
        policy_of("gru", critic=Branch(recurrent, initial_state=recurrent.initial_state)),
    ]
    for index, policy in enumerate(policies):
        loaded = again(policy, f"{index}.safetensors")
        assert_alike(policy, loaded, normal(4, 4))
        assert loaded.head.settings() == policy.head.settings()
        assert loaded.info.action_space == policy.info.action_space
        assert loaded.info.observation_space == policy.info.observation_space


@pytest.mark.parametrize(
    ("forward", "head"),
    [
        (lambda m, x: distributions.Normal(m.layer(x), m.layer(x).exp()), "tanh"),
        (lambda m, x: distributions.Independent(distributions.Normal(m.layer(x), 1), 1), "clip"),
        (lambda m, x: distributions.Categorical(logits=m.layer(x)), "argmax"),
        (lambda m, x: distributions.Categorical(m.layer(x).softmax(-1)), "argmax"),
        (lambda m, x: distributions.Bernoulli(m.layer(x).sigmoid()), "binary"),
    ],
)
def test_a_network_that_returns_a_distribution(forward, head):
    policy = HookedMesaPolicy(Wrapped(forward), head=head)
    assert_alike(policy, again(policy), normal(4, 4))


def test_branches_that_read_a_site_inside_a_custom_module():
    net = Wrapped(lambda m, x: m.layer(x).sin())
    critic, spread = (Branch(nn.Linear(net.layer.out_features, 1), "net.layer") for _ in range(2))
    policy = HookedMesaPolicy(net, critic=critic, distribution=Gaussian(spread))
    assert_alike(policy, again(policy), normal(4, 4))


@pytest.mark.parametrize("other", [nn.Linear(2, 2), "small-reward", None])
def test_what_is_no_policy_is_refused_with_what_to_do(other):
    with pytest.raises(InputError, match=f"{type(other).__name__}.*export"):
        save_policy(other, "policy.safetensors")


def hooked_in_torch():
    policy = random_policy((4, 8, 2))
    policy.net[1].register_forward_hook(lambda module, args, output: 2 * output)
    return policy


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (
            lambda: HookedMesaPolicy(Wrapped(lambda m, x: m.layer(x) * (2 if x.max() > 9 else 1))),
            "__bool__",
        ),
        (lambda: HookedMesaPolicy(Wrapped(lambda m, x: torch.fft.fft(m.layer(x)).real)), "fft"),
        (hooked_in_torch, "torch hooks"),
    ],
)
def test_what_needs_its_code_is_refused_with_what_to_do(make, cause):
    with pytest.raises(InputError, match=f"{cause}.*state_dict"):
        save_policy(make(), "policy.safetensors")
    assert not list(Path().iterdir())


def test_a_save_drops_no_hook_and_passes_for_no_other_format():
    policy = random_policy()
    for name in ("policy.onnx", "policy.ZIP", "policy.pt"):
        with pytest.raises(InputError, match=r"Name it policy\.safetensors"):
            save_policy(policy, name)
    with pytest.raises(InputError, match="another format"):
        save_basis(Basis.random(4, 2), "basis.npy")
    policy.add_perma_hook("net.1", lambda value, hook: value / 2)
    with pytest.raises(InputError, match="hooks attached"):
        save_policy(policy, "policy.safetensors")
    assert not list(Path().iterdir())


def call(operation, *args):
    return {"operation": operation, "arguments": [list(args), {"dict": []}]}


def load_tampered(change):
    save_policy(policy_of("gru"), "policy.safetensors")
    content = Path("policy.safetensors").read_bytes()
    fields = container.metadata_of(content)
    change(fields["net"])
    metadata = {"hookedmesa": json.dumps(fields)}
    safetensors.torch.save_file(safetensors.torch.load(content), "tampered.safetensors", metadata)
    return HookedMesaPolicy.from_pretrained("tampered.safetensors")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([call("torch.save", {"value": 0}, "made")], "unknown operation"),
        ([{"module": "__class__", "arguments": [[], {"dict": []}]}], "not an nn.Module"),
        ([call("torch.zeros", 2**27)], "limit.*in one zeros"),
        ([call("torch.tensor", 2**40), call("torch.arange", {"value": -1})], "in one arange"),
        (
            [
                *(call("torch.ones", 2**10, *[1] * axes) for axes in range(3)),
                call("torch.addcmul", *({"value": -index} for index in (1, 2, 3))),
            ],
            "limit.*in one addcmul",
        ),
        ([call("torch.zeros", 2**18)] * 5, "limit.*at once"),
    ],
)
def test_a_stored_program_can_call_only_what_is_listed_and_within_limits(
    steps, message, monkeypatch
):
    monkeypatch.setattr(budget, "MAX_HELD_VALUES", 2**20)
    with pytest.raises(InputError, match=message):
        load_tampered(lambda net: net["code"]["steps"].extend(steps))
    assert not Path("made").exists()


def test_stored_frames_that_do_not_divide_the_observation_are_refused():
    save_policy(random_policy(), "policy.safetensors")
    tensors, fields = container.decode("policy", 2, Path("policy.safetensors").read_bytes())
    fields["encoder"][0][1]["frames"] = 1009
    Path("policy.safetensors").write_bytes(container.encode("policy", 2, tensors, fields))
    with pytest.raises(InputError, match="is not 1009 frames"):
        HookedMesaPolicy.from_pretrained("policy.safetensors")


def test_modules_that_each_call_the_next_twice_are_refused_before_they_run():
    def nest(net):
        twice = [{"module": "inner", "arguments": [[], {"dict": []}]}] * 2
        for _ in range(40):
            net["children"].append(["inner", inner := net | {"children": []}])
            net["code"] = net["code"] | {"steps": twice}
            net = inner
        net["code"] = None

    with pytest.raises(InputError, match=r"limit of .* calls"):
        load_tampered(nest)


def test_programs_with_the_same_weights_and_other_calls_have_other_fingerprints():
    nets = [Wrapped(lambda m, x: m.layer(x) * 2), Wrapped(lambda m, x: m.layer(x) * 3)]
    nets[1].load_state_dict(nets[0].state_dict())
    first, second = (again(HookedMesaPolicy(net), f"{id(net)}.safetensors") for net in nets)
    assert first.fingerprint() != second.fingerprint()


STORED = DATA / "version-2-programs"
RECORDED = json.loads((STORED / "second-steps.json").read_text())


@pytest.mark.parametrize("name", RECORDED)
def test_stored_programs_keep_their_sites_and_actions(name):
    policy, recorded = HookedMesaPolicy.from_pretrained(STORED / name), RECORDED[name]
    obs = torch.tensor(recorded["obs"])
    step = policy.step(obs, policy.step(obs, None).state)
    assert [n for n in policy.sites if n not in policy.wiring.heads] == recorded["sites"].split()
    torch.testing.assert_close(step.action, torch.tensor(recorded["action"]))


def test_a_file_of_version_two_still_opens():
    policy = HookedMesaPolicy.from_pretrained(DATA / "version-2" / "policy.safetensors")
    first = policy.step(torch.arange(4.0), None)
    second = policy.step(torch.arange(4.0), first.state)
    expected = json.loads((DATA / "version-2" / "second-step.json").read_text())
    assert [*second.action.tolist(), second.value.item()] == pytest.approx(expected, abs=1e-6)
