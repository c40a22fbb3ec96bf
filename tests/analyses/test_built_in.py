from pathlib import Path

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

from hookedmesa import (
    ActionHead,
    Add,
    Affine,
    Branch,
    Gaussian,
    HookedMesaPolicy,
    InputError,
    Intervened,
    Intervention,
    Live,
    Monitor,
    Replace,
    Trial,
    export,
    rollout,
    save_policy,
)
from hookedmesa.analyses.export import building, switching
from hookedmesa.analyses.export.building import built_in
from hookedmesa.analyses.failures.monitor import risk_network
from hookedmesa.analyses.rules import Clause, Rule, Where
from hookedmesa.analyses.signals import Signals
from hookedmesa.interventions.edits import Remap, Switch
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.step import Step
from tests.analyses.test_export import onnx_actions
from tests.helpers import cli, normal, random_policy
from tests.networks import batch_for, policy_of, walk

STEP, INFO = 4, 5
slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)  # noqa: E731


def mlp(name="ppo", outputs=2, seed=0, **options):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, outputs))
        critic = nn.Linear(4, 1)
    net[2].weight.data *= 4
    statistics = normal(4, seed=seed) / 3, 1 + normal(4, seed=seed + 1).abs()
    return HookedMesaPolicy(net, *statistics, critic=critic, info=PolicyInfo(name), **options)


def where(*clauses, kind="vector", inside=True):
    rows = torch.arange(5)
    step = Step(0, rows, rows, batch_for(kind), rows >= 0, rows, rows, [{"x": 0.0}] * 5)
    signals = Signals([step], Trial.of(env=walk(kind)), {}, [])
    return Where(Rule.of(*(Clause(*each) for each in clauses)), signals, inside)


def monitor_of(policy=None, site=None, shapes=None):
    """Its alarm is up where the first number that it reads is above -0.2."""
    width = 4 if policy is None else policy.width(site)
    net = risk_network([width])
    net[0].weight.data, net[0].bias.data = 5 * torch.eye(width)[:1], torch.ones(1)
    return Monitor(net, shapes or {"": (4,)}, policy, site)


def affine(site, policy, gain=None, when=None):
    units = policy.width(site)
    gain = 1 + normal(units, seed=3) / 4 if gain is None else torch.tensor(gain)
    return Intervention(site, Affine(gain, normal(units, seed=4) / 2), when=when)


def assert_files_act_as(agent, env):
    """In whole episodes, which the edits change. The graph is also read back as a policy."""
    wanted = rollout(agent, range(6), env=env)
    plain = rollout(agent.policy, range(6), env=env)
    assert not wanted.actions[:, :3].allclose(plain.actions[:, :3], atol=0.01)
    result = export(agent, "agent.onnx", env=env, seeds=2)
    save_policy(agent, "agent.safetensors")
    found = [rollout(name, range(6), env=env) for name in ("agent.onnx", "agent.safetensors")]
    sent = wanted.actions[wanted.alive]
    torch.testing.assert_close(onnx_actions("agent.onnx", wanted), sent, atol=1e-4, rtol=0)
    # In an episode of its own, an action's last digit can turn a pixel to the next byte.
    atol = 2e-3 if getattr(wanted.observations, "dtype", None) == torch.uint8 else 1e-4
    for each in found:
        torch.testing.assert_close(each.actions[each.alive], sent, atol=atol, rtol=0)
    return result


def test_folded_edits_keep_the_layers_the_critic_and_the_deviation():
    spread = Gaussian(Branch(nn.Linear(8, 2), "net.1"))
    policy = mlp(obs_clip=1.5, distribution=spread)
    arm = [
        affine("input.obs", policy, [0.0, -2.0, 0.5, 1.0]),
        Intervention("input.obs", Remap([2, 0, 1, 3], torch.ones(4), torch.ones(4))),
        affine("net.1", policy),
        Intervention("net.0", Add(torch.ones(8))),
        affine("net.2", policy),
    ]
    built, obs = built_in(Intervened(policy, arm, "mended")), 3 * normal(50, 4)
    assert list(built.sites) == list(policy.sites)
    hooks = [(e.site, lambda value, hook, e=e: e.edit(value, value)) for e in arm]
    found, wanted = built.step(obs, None), policy.step(obs, None, fwd_hooks=hooks)
    for read in (lambda s: s.action, lambda s: s.value, lambda s: s.distribution.scale):
        torch.testing.assert_close(read(found), read(wanted), atol=1e-4, rtol=1e-4)
        assert not read(found).allclose(read(policy.step(obs, None)), atol=0.01)


@pytest.mark.parametrize("kind", ["dict", slow("lstm"), slow("convolutional"), slow("residual")])
def test_repairs_fold_into_every_kind_of_policy(kind):
    policy = policy_of(kind)
    policy.split_batch(batch_for(kind))
    first, last = policy.input_sites("input.obs")[0], list(policy.wiring.sites)[-1]
    gain = [0.5, 2.0] if kind == "convolutional" else [0.0, -1.0, 2.0, 1.0][: policy.width(first)]
    arm = [affine(first, policy, gain), affine(policy.hidden_layers[-1], policy)]
    agent = Intervened(policy, [*arm, affine(last, policy)], "mended")
    assert list(built_in(agent).sites) == list(policy.sites)
    assert_files_act_as(agent, walk(kind))


def test_an_edit_that_a_skip_connection_also_carries_is_not_folded():
    policy = policy_of("residual", obs_shape=(4,), depth=2)
    assert building.folded(policy, [affine("net.1", policy)]) is None
    assert building.folded(policy, [affine("net.2", policy)]) is not None


def test_a_network_that_ends_in_a_clip_gets_one_more_layer():
    policy = HookedMesaPolicy(nn.Sequential(*mlp().net, nn.Hardtanh()), critic=nn.Linear(4, 1))
    edit = affine("net.3", policy)
    built, obs = built_in(Intervened(policy, [edit], "")), 3 * normal(9, 4)
    torch.testing.assert_close(built(obs), edit.edit(*[policy.net(obs)] * 2).tanh())
    assert built.critic is not None


def conditional(case):
    own, other = mlp(), mlp("sac", seed=5, head=ActionHead("clip", -0.5, 0.5))
    gru, rule = policy_of("gru", obs_shape=(4,)), where((0, True, 0.1), (1, False, -0.4))
    hand_over = lambda donor, **more: Intervention("action", donor=Live(donor), **more)  # noqa: E731
    bounded = Affine(torch.tensor(2.0), torch.ones(2) / 4, (-torch.ones(2), torch.ones(2)))
    swap = Remap([1, 0], torch.tensor([1.0, -1.0]), torch.zeros(2))
    return {
        "rule": (own, [hand_over(other, when=rule)]),
        "parts": (own, [hand_over(other, edit=Replace([1]))]),
        "step": (own, [affine("net.1", own, when=where((STEP, False, 1.5)))]),
        "alarm": (own, [affine("input.obs", own, when=monitor_of())]),
        "layer": (own, [hand_over(other, when=monitor_of(own, "net.1"))]),
        "action": (own, [Intervention("action", swap), Intervention("action", bounded, when=rule)]),
        "memories": (gru, [hand_over(policy_of("lstm", obs_shape=(4,)), when=rule)]),
        "two": (gru, [affine("input.obs", gru, when=rule), affine("net", gru, when=monitor_of())]),
        "nested": (own, [hand_over(Intervened(other, [hand_over(gru, when=rule)], "mix"))]),
    }[case]


@pytest.mark.parametrize(
    "case",
    ["step", "action", *map(slow, ["alarm", "parts", "layer", "memories", "two", "nested"])],
)
def test_conditions_and_hand_overs(case):
    result = assert_files_act_as(Intervened(*conditional(case), ""), walk("vector"))
    assert all(0 < held < result.check.states for held in result.check.held)


def test_a_hybrid_is_named_for_what_it_is():
    result = assert_files_act_as(Intervened(*conditional("rule"), ""), walk("vector"))
    words = "ppo, handing over to sac where channel 0 is below 0.1 and channel 1 is above -0.4"
    assert words in result.describe()[0].text
    assert words in HookedMesaPolicy.from_pretrained("agent.safetensors").info.provenance


@pytest.mark.parametrize("switches", [True, slow(False)])
def test_discrete_hand_overs(switches):
    own, other = (mlp(str(seed), 3, seed, head="argmax") for seed in (0, 1))
    env, obs = walk("vector", discrete=True), batch_for("vector", 6)
    old, new = next(
        p for p in zip(own(obs).tolist(), other(obs).tolist(), strict=True) if p[0] != p[1]
    )
    edit = {"edit": Switch(old, new)} if switches else {"when": where((0, True, 0), inside=False)}
    agent = Intervened(own, [Intervention("action", donor=Live(other), **edit)], "")
    assert_files_act_as(agent, env)


@pytest.mark.slow
def test_a_rule_on_one_key_of_a_dict():
    own, other = policy_of("dict"), policy_of("dict", seed=1)
    for each in (own, other):
        each.split_batch(batch_for("dict"))
    when = where((3, True, 0.2), kind="dict")
    agent = Intervened(own, [Intervention("action", donor=Live(other), when=when)], "")
    assert_files_act_as(agent, walk("dict"))


@pytest.mark.parametrize("clause", [(0, True, 50.0), (STEP, False, 60)])
def test_the_check_reaches_a_side_that_no_episode_does(clause, monkeypatch):
    policy = mlp()
    agent = Intervened(policy, [affine("net.2", policy, when=where(clause))], "")
    monkeypatch.setattr(switching, "least_not_below", lambda clause: 1000.0)
    with pytest.raises(InputError, match="actions differ"):
        save_policy(agent, "agent.safetensors")


def test_the_check_reaches_an_alarm_that_no_episode_sets_off():
    policy, monitor = mlp(), monitor_of()
    monitor.net[0].bias -= 30
    agent = Intervened(policy, [affine("net.2", policy, when=monitor)], "")
    assert export(agent, "agent.safetensors", env=walk("vector"), seeds=2).check.held[0] > 0


def test_a_rule_on_an_info_value_is_refused():
    agent = Intervened(mlp(), [Intervention("net.1", when=where((INFO, True, 0)))], "")
    with pytest.raises(InputError, match="a rule on x"):
        built_in(agent)


@pytest.mark.parametrize("kind", ["vector", slow("gru"), slow("convolutional")])
def test_the_graph_gives_the_monitors_risk(kind):
    policy, obs = mlp() if kind == "vector" else policy_of(kind), batch_for(kind).float()
    policy.split_batch(obs)
    monitor = monitor_of() if kind == "vector" else monitor_of(policy, policy.hidden_layers[0])
    export(policy, "agent.onnx", monitor=monitor, env=walk(kind), seeds=2)
    graph, given = ReferenceEvaluator("agent.onnx"), {"obs": obs.numpy()}
    assert graph.output_names[:2] == ["action", "risk"]
    if kind == "gru":
        given["state_in_0"] = np.zeros((1, 5, 6), np.float32)
    wanted = monitor.step(obs, None).risk
    assert wanted.std() > 0.001
    np.testing.assert_allclose(graph.run(["risk"], given)[0], wanted, atol=1e-5)
    again = HookedMesaPolicy.from_pretrained("agent.onnx")
    torch.testing.assert_close(again.step(obs, None).action, policy.step(obs, None).action)


def test_where_a_monitor_does_not_go():
    policy = mlp()
    save_policy(policy, "agent.safetensors")
    Path("run").mkdir()
    monitor_of(policy, "net.1").save("run/monitor.safetensors")
    command = ["export", "agent.safetensors", "--monitor", "run"]
    assert "monitor.safetensors, or" in cli(*command, "other.safetensors").stderr
    for other in (mlp(seed=1), Intervened(policy, [affine("net.2", policy)], "")):
        with pytest.raises(InputError, match="only with that one, unedited"):
            export(other, "agent.onnx", monitor="run")
    with pytest.raises(InputError, match="other observations"):
        export(random_policy((3, 4, 2)), "agent.onnx", monitor=monitor_of())
    with pytest.raises(InputError, match="risk is not the monitor's"):
        export(policy.variant(encoder=mlp(seed=1).encoder), "agent.onnx", monitor="run")
    assert "risk" in cli(*command, "agent.onnx").stdout
