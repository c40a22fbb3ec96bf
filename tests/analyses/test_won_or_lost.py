"""What the first sentences say of luck, and of episodes that are either won or lost."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

from hookedmesa import (
    Batch,
    Environment,
    HookedMesaPolicy,
    InputError,
    ablate,
    evaluate,
    steer,
    subspace,
)
from hookedmesa.analyses import effects
from tests.envs.test_teams import AGENTS, homing, spread


class Jumps(Batch):
    def __init__(self, seeds):
        self.bars = np.array([np.random.default_rng(seed).uniform(-1, 1, 1) for seed in seeds])

    def observe(self):
        return self.bars

    def step(self, action):
        return 1.0 * (action > self.bars)[:, 0], np.ones(len(action), bool)

    def keep(self, rows):
        self.bars = self.bars[rows]


class HighJump(Environment):
    """One step, which is won if the action is over the seed's bar."""

    observation_space, action_space, max_steps = Box(-1, 1, (1,)), Box(-9, 9, (1,)), 1

    def start(self, seeds, device):
        return Jumps(seeds)


def jumper(*parts, lift=0.0, reads=0.0):
    """It jumps `lift` plus its `parts`, one to a hidden unit. The first unit `reads` the bar."""
    first, last = nn.Linear(1, len(parts)), nn.Linear(len(parts), 1)
    first.weight.data[:], first.bias.data = 0, torch.tensor(parts) + 3.0
    first.weight.data[0] = reads
    last.weight.data[:], last.bias.data[:] = 1, lift - 3 * len(parts)
    return HookedMesaPolicy(nn.Sequential(first, nn.ReLU(), last))


def lead(result):
    return result.describe()[0].text


def test_a_clean_sweep_of_a_few_seeds_is_no_lead_among_many():
    policies = [jumper(2), *(jumper(-2) for _ in range(7))]
    few = evaluate(policies, env=HighJump(), seeds=4)
    assert "beats" not in lead(few) and "takes at least 6 seeds" in " ".join(str(few).split())
    assert "beats" in lead(evaluate(policies, env=HighJump(), seeds=6))


@pytest.mark.parametrize("seeds", [4, 6])
def test_a_clean_sweep_of_a_few_seeds_is_no_clear_effect_among_many(seeds):
    result = ablate(jumper(*[0] * 32, lift=1.5), method="zero", env=HighJump(), seeds=seeds)
    assert (result.cells["effect"] == -1).all()
    assert ("could be chance" in lead(result)) == (seeds == 4)


@pytest.mark.parametrize("height", [-0.1, -0.9])
def test_a_policy_fails_most_only_by_more_than_chance(height):
    policies = [jumper(0), jumper(0.5), jumper(height)]
    result = evaluate(policies, env=HighJump(), failure="return<1")
    assert result.each[2].failed.sum() > result.each[0].failed.sum()
    assert ("the most of any" in lead(result)) == (height < -0.5)


def test_a_clear_ablation_allows_for_the_number_of_policies(monkeypatch):
    levels = []
    monkeypatch.setattr(effects, "differs", lambda before, after, alpha: levels.append(alpha))
    ablate([jumper(0, 0)] * 5, method="zero", env=HighJump(), seeds=16)
    assert sum(levels) == pytest.approx(0.05)


def test_the_largest_of_several_has_a_head_start_on_the_controls():
    policy = jumper(0, *[-2.99] * 24, lift=72)
    options = {"method": "zero", "env": HighJump(), "seeds": 16}
    assert "0 did as much." in lead(ablate(policy, units=[0], **options))
    said = lead(ablate(policy, units=range(6), **options))
    assert "the largest of 6 random ones would do as well 24% of the time" in said


def test_steering_without_a_measurable_effect_says_how_large_one_could_be():
    result = steer(jumper(0, reads=0.1), torch.ones(1), strengths=[1], env=HighJump(), seeds=8)
    cells = result.cells.assign(effect=-0.2, effect_low=-0.5, effect_high=0.1)
    assert "room for a change of up to 0.5" in lead(replace(result, cells=cells))


@pytest.mark.parametrize("share", [0.65, 1])
def test_a_subspace_that_wins_just_over_half_of_the_seeds_does_not_reproduce_the_layer(share):
    pair = jumper(share, 1 - share, reads=0.01), jumper(-share, share - 1)
    result = subspace(pair, layer="net.1", ranks=[1], protocol="audited", env=HighJump())
    assert result.cells["transfer"].tolist() == pytest.approx([share] * 2, abs=0.12)
    assert ("rank 1 reproduces" in lead(result)) == (share == 1)


def test_a_subspace_of_one_member_of_a_team():
    def member(landmark, sign=1):
        first, last = homing(landmark).net[0], nn.Linear(5, 5, bias=False)
        first.weight.data[1:3] *= sign
        last.weight.data = torch.eye(5)
        return HookedMesaPolicy(nn.Sequential(first, nn.Tanh(), last), head="argmax")

    sound = {name: member(n) for n, name in enumerate(AGENTS)}
    pair, options = (sound, sound | {"agent_1": member(1, -1)}), {"env": spread, "seeds": 24}
    with pytest.raises(InputError, match=r"Name one with .*net\.agent_1\.1"):
        subspace(pair, **options)
    result = subspace(pair, layer="net.agent_1.1", ranks=[1], protocol="audited", **options)
    assert "rank 1 reproduces" in lead(result)
