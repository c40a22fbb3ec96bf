"""Heads and tokens as sites, and policies that read or write runs of steps."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from hookedmesa import (
    Arm,
    HookedMesaPolicy,
    InputError,
    Intervention,
    Replace,
    Trial,
    ablate,
    chunked,
    evaluate,
    export,
    rollout,
    save_policy,
    sweep,
    trace,
)
from hookedmesa.episodes.states import states_along
from tests.helpers import normal
from tests.manual import ROOT, examples

OBS = normal(5, 4, 6)


class Layer(nn.Module):
    def __init__(self, batch_first=True, weights=False):
        super().__init__()
        self.attn, self.weights = nn.MultiheadAttention(6, 2, batch_first=batch_first), weights

    def forward(self, obs):
        x = obs if self.attn.batch_first else obs.transpose(0, 1)
        later = torch.ones(4, 4, dtype=torch.bool).triu(1)
        mixed, pattern = self.attn(x, x, x, attn_mask=later, need_weights=self.weights)
        last = mixed[:, -1] if self.attn.batch_first else mixed[-1]
        return last + pattern[:, -1, :1] if self.weights else last


class Fused(nn.Module):
    """Two heads of queries share one of keys, and it has a layer that is called q."""

    def __init__(self):
        super().__init__()
        self.q = nn.Linear(6, 6)

    def forward(self, obs):
        query, key = self.q(obs).unflatten(2, (2, 3)).transpose(1, 2), obs[:, None, :, :3]
        options = {"is_causal": True, "scale": 0.7, "enable_gqa": True}
        return functional.scaled_dot_product_attention(query, key, -key, **options).flatten(1)


def encoder():
    block = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    return nn.Sequential(nn.Identity(), nn.Identity(), block, nn.Flatten(), nn.Linear(24, 2))


NETWORKS = {
    "net.attn": Layer,
    "net.attn ": lambda: Layer(batch_first=False, weights=True),
    "net": Fused,
    "net.2.self_attn": encoder,
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_parts_make_up_the_networks_own_attention_and_edits_act(name):
    torch.manual_seed(0)
    net, layer = NETWORKS[name]().eval(), name.strip()
    policy = HookedMesaPolicy(net, head="identity", obs_shape=(4, 6))
    action, cache = policy.run_with_cache(OBS)
    torch.testing.assert_close(action, net(OBS))
    pattern, values = cache[f"{layer}.pattern"], cache[f"{layer}.v"]
    assert pattern.shape == (5, 2, 4, 4) and policy.width(f"{layer}.tokens") == 4
    torch.testing.assert_close(pattern @ values, cache[f"{layer}.z"])
    torch.testing.assert_close(policy.run_with_cache(OBS[0])[1][f"{layer}.pattern"], pattern[0])
    parts = ["q_" if name == "net" else "q", "k", "v", "tokens", "pattern", "z"]
    for part in parts:
        edited = policy.run_with_hooks(OBS, [(f"{layer}.{part}", lambda own, hook: 2 * own)])
        assert not torch.allclose(edited, action, atol=1e-4), part
    assert not set(policy.hidden_layers) & set(policy.wiring.heads)


def test_silencing_a_head_equals_cutting_its_weights_and_no_file_holds_it():
    policy = HookedMesaPolicy(Layer(), head="identity", obs_shape=(4, 6))
    silenced = policy.run_with_hooks(
        OBS, [("net.attn.z", lambda z, hook: z * torch.tensor([1.0, 0])[:, None, None])]
    )
    with pytest.raises(InputError, match="within torch's attention"):
        export(policy, "a.safetensors", interventions=[Intervention("net.attn.z", Replace([1]))])
    policy.net.attn.out_proj.weight.data[:, 3:] = 0
    torch.testing.assert_close(silenced, policy(OBS))


def test_a_hook_may_run_the_policy_again():
    policy = HookedMesaPolicy(encoder(), head="identity", obs_shape=(4, 6))
    hooks = [("net.2.self_attn.input", lambda own, hook: own + 0 * policy(OBS).sum())]
    hooks += [("net.2.self_attn.z", lambda own, hook: own)]
    torch.testing.assert_close(policy.run_with_hooks(OBS, hooks), policy(OBS))


@pytest.mark.slow
def test_trace_and_ablate_name_the_head_and_the_token_of_a_trained_transformer(tmp_path):
    manual = {}
    exec(examples(ROOT / "docs/transformers.md")[0].code, manual)
    policy, options = manual["trained"](), {"env": manual["Recall"], "method": "resample"}
    head = int(policy.net.attn.out_proj.weight.view(12, 3, 4).norm(dim=(0, 2)).argmax())
    found = trace(policy, corrupt=[0], **options)
    assert f"head {head} of net.attn.z" in found.sentence
    assert "token 0 of net.attn.tokens" in found.sentence
    found.save(tmp_path / "run")
    assert Path("run/reports/attention.png").exists()
    for site, first in (("z", f"head {head}"), ("tokens", "token 0")):
        table = ablate(policy, layer=f"net.attn.{site}", **options).to_frame()
        assert table["target"][0] == first and table["is_clear"].sum() == 1


class Planner(nn.Module):
    runs = 0

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 5)

    def forward(self, obs):
        Planner.runs += 1
        return self.layer(obs)[..., None]


def test_a_chunk_is_planned_once_and_played_as_a_plain_loop_plays_it():
    net, env, total = Planner(), gymnasium.make("Pendulum-v1"), 0.0
    obs, _ = env.reset(seed=3)
    for step in range(12):
        plan = net(torch.tensor(obs)[None])[0].detach().numpy() if step % 4 == 0 else plan  # noqa: F821
        obs, reward, *_ = env.step(plan[step % 4].clip(-2, 2))
        total += reward
    policy = chunked(net, steps=4, outputs=1, head="clip", obs_shape=(3,))
    trial, Planner.runs = Trial.of(env="Pendulum-v1", seeds=[3], max_steps=12), 0
    assert sweep(policy, [[]], trial)[0]["return"] == pytest.approx(total, 1e-5)
    assert Planner.runs == 3
    late = Intervention("net.planner.layer", when=lambda step: step.number % 4 > 0)
    handed = Intervention("action", when=lambda step: step.number == 1)
    same, other = sweep(policy, [[late], [handed]], trial)
    assert same["return"] == pytest.approx(total, 1e-5) != other["return"]
    save_policy(policy, "chunks.safetensors")
    stored = evaluate("chunks.safetensors", env="Pendulum-v1", seeds=[3], max_steps=12)
    assert stored.readouts["return"] == pytest.approx(total, 1e-5)


class Counting(nn.Module):
    """It acts by the rewards so far and its last action."""

    def forward(self, obs, state):
        return 0.01 * state[:, :1] + 0.5 * state[:, 1:] + obs[:, :1], state

    def tell(self, state, action, reward):
        return torch.cat([state[:, :1] + reward[:, None], action], dim=1)


def test_a_network_is_told_what_was_sent_and_earned():
    policy = HookedMesaPolicy(
        Counting(), head="identity", obs_shape=(3,), initial_state=lambda n: torch.zeros(n, 2)
    )
    handed = [Intervention("action", when=lambda step: step.number == 2)]
    options = {"env": "Pendulum-v1", "max_steps": 6, "names_filter": "memory"}
    run = rollout(policy, 3, interventions=handed, **options)
    rebuilt = states_along(run, [policy]).memories[policy]
    torch.testing.assert_close(rebuilt, run.cache["memory"][run.alive])
    after = 0.01 * run.rewards[:, :3].sum(1) + run.observations[:, 3, 0]
    np.testing.assert_allclose(run.actions[:, 3, 0], after, atol=1e-5)
    assert sweep(policy, [Arm()], Trial.of(env="Pendulum-v1", seeds=2, max_steps=3))
    with pytest.raises(InputError, match="told each reward, which no file holds"):
        save_policy(policy, "a.safetensors")
    with pytest.raises(InputError, match="a recording lacks"):
        evaluate(policy, observations=run)
