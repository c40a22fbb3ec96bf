"""PettingZoo's parallel environments, and named groups of channels and actions."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from hookedmesa import (
    ActionHead,
    HookedMesaPolicy,
    InputError,
    ablate,
    diff,
    evaluate,
    failures,
    rollout,
)
from tests.helpers import cli_json

AGENTS = [f"agent_{n}" for n in range(3)]


def spread(continuous=False):
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(max_cycles=12, continuous_actions=continuous)


def homing(landmark, continuous=False, sign=1):
    """It makes for one landmark. The outputs are: stay, left, right, down and up."""
    layer, pull = nn.Linear(18, 5, bias=False), torch.zeros(2, 18)
    pull[:, :2], pull[:, 4 + 2 * landmark : 6 + 2 * landmark] = (
        -0.6 * torch.eye(2),
        2 * torch.eye(2),
    )
    layer.weight.data = sign * torch.stack([0 * pull[0], -pull[0], pull[0], -pull[1], pull[1]])
    head = ActionHead("clip", 0, 1) if continuous else "argmax"
    return HookedMesaPolicy(nn.Sequential(layer), head=head)


def team(continuous=False, broken=None):
    """Listed backwards, since a team goes by its names."""
    own = {name: homing(n, continuous, 1 - 2 * (name == broken)) for n, name in enumerate(AGENTS)}
    return dict(reversed(own.items()))


class Sticky(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = homing(0).net

    def forward(self, obs, state):
        state = 0.7 * state + self.net(obs)
        return state, state


def plain_return(members, seed, continuous=False):
    env, total, states = spread(continuous), 0.0, dict.fromkeys(AGENTS)
    obs, _ = env.reset(seed=seed)
    while env.agents:
        actions = {}
        for name, own in members.items():
            if isinstance(own, HookedMesaPolicy):
                output = own.step(obs[name], states[name])
                actions[name], states[name] = output.action.detach().numpy()[()], output.state
            else:
                actions[name] = own(obs[name])
        obs, rewards, *_ = env.step(actions)
        total += sum(rewards.values())
    return total


@pytest.mark.parametrize("kind", ["discrete", "continuous", "shared", "mixed", "shared memory"])
def test_a_team_equals_pettingzoos_own_loop(kind):
    continuous = kind == "continuous"
    sticky = HookedMesaPolicy(Sticky(), head="argmax", initial_state=lambda n: torch.zeros(n, 5))
    members = given = team(continuous)
    if kind == "mixed":
        members |= {"agent_0": sticky, "agent_2": lambda obs: 1 + int(obs[8] > 0)}
    elif "shared" in kind:
        given = sticky if "memory" in kind else homing(0)
        members = dict.fromkeys(AGENTS, given)
    expected = [plain_return(members, seed, continuous) for seed in range(4)]
    for run in (partial(evaluate, seeds=range(4)), partial(rollout, seeds=range(4))):
        own = run(given, env=partial(spread, continuous)).readouts["return"]
        np.testing.assert_allclose(own, expected, 1e-4)


def test_each_of_a_shared_controller_draws_its_own_numbers():
    actions = rollout(lambda obs: np.random.randint(5), 2, env=spread).actions
    assert (actions[..., 0] != actions[..., 1]).any()


@pytest.mark.slow
@pytest.mark.parametrize("continuous", [False, True])
def test_diff_names_the_broken_agent(continuous):
    pair = team(continuous), team(continuous, "agent_1")
    first = diff(pair, env=partial(spread, continuous), seeds=24, budget=800).to_dict()["findings"][
        0
    ]
    assert first["confirmed"] and first["group"] == "agent_1"
    assert "The gap arises in the actions of agent_1" in first["sentence"]


@pytest.mark.slow
def test_ablate_and_failures_name_the_agent():
    members = team() | {name: homing(0, sign=0) for name in AGENTS[:2]}
    table = ablate(members, channels=True, env=spread, seeds=8).to_frame()
    assert table["target"][0] == "the channels of agent_2" and not table["effect"][1:].any()

    def strays(episode):
        return abs(episode.observations[-1]["agent_1"][2]) > 2

    found = failures(team(broken="agent_1"), env=spread, failure=strays, budget=2400)
    assert "agent_1[" in found.sentence


def test_what_does_not_fit_is_named():
    with pytest.raises(InputError, match="has policies for agent_0, agent_1, and the agents are"):
        evaluate({name: homing(0) for name in AGENTS[:2]}, env=spread)
    with pytest.raises(InputError, match="needs a PettingZoo environment"):
        evaluate({"a": lambda obs: 0}, env="CartPole-v1")
    with pytest.raises(InputError, match="take turns"):
        evaluate(team(), env="mpe2.simple_spread_v4:env")
    with pytest.raises(InputError, match="pass a function that makes one"):
        evaluate(team(), env=spread())
    with pytest.raises(InputError, match="Each of the actions of 'leg'"):
        evaluate("small-reward", groups={"leg": {"actions": [2]}})
    with pytest.raises(InputError, match="a single choice"):
        evaluate(lambda obs: 0, env="CartPole-v1", groups={"leg": {"actions": [0]}})


@pytest.mark.slow
def test_a_group_of_your_own_is_named(small):
    found = cli_json(
        "ablate", small.info.name, "--channels", "--seeds", "4", "--groups", "field=2,3,4,5"
    )
    assert [row["target"] for row in found["cells"]] == ["the channels of field"]
    lame = copy.deepcopy(small)
    lame.net[-1].bias.data[1] -= 2
    result = diff((small, lame), groups={"up": {"actions": [1]}}, seeds=16, budget=600)
    assert "the actions of up" in [each.condition for each in result.found]
