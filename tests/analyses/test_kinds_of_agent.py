"""The research commands against truths planted in transformers, teams and masked agents."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn import functional

from hookedmesa import (
    ActionHead,
    HookedMesaPolicy,
    InputError,
    ablate,
    concept_direction,
    features,
    inspect,
    probe,
    steer,
    trace,
)
from hookedmesa.analyses.probe.result import NEITHER, _beats, best_layers
from tests.envs.test_teams import Sticky, spread, team
from tests.helpers import normal, random_policy


class Cued(gymnasium.Env):
    """It pays for a first choice that matches the sign of b[1]. The last action is not allowed."""

    observation_space = spaces.Dict({"b": spaces.Box(-9, 9, (3,)), "room": spaces.Discrete(4)})
    action_space = spaces.MultiDiscrete([2, 3])

    def action_masks(self):
        return np.arange(5) < 4

    def observe(self):
        self.b = self.np_random.normal(size=3).astype(np.float32)
        return {"b": self.b, "room": self.np_random.choice([0, 3, 3])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        return self.observe(), {}

    def step(self, action):
        paid, self.clock = float(action[0] == (self.b[1] > 0)), self.clock + 1
        return self.observe(), paid, self.clock == 8, False, {}


class Chooser(nn.Module):
    """Unit 1 decides. Unit 0 moves all of the second choice's logits alike."""

    def __init__(self, masks_itself):
        super().__init__()
        self.masks_itself, self.hidden, self.room = masks_itself, nn.Tanh(), nn.Embedding(4, 1)
        self.out = nn.Linear(3, 5, bias=False)
        self.out.weight.data = torch.tensor([[0.0, 0, 0], [0, 1, 0], *[[9, 0, 0]] * 3])

    def forward(self, obs):
        logits = self.out(self.hidden(obs["b"])) + self.room(obs["room"]).flatten(1)
        return logits.masked_fill(torch.arange(5) == 4, -1e9) if self.masks_itself else logits


def chooser(masks_itself=False):
    head = ActionHead("argmax", sizes=[2, 3], masked=not masks_itself)
    return HookedMesaPolicy(Chooser(masks_itself), head=head)


CUED = {"env": Cued, "seeds": 8, "layer": "net.hidden"}


@pytest.mark.parametrize("masks_itself", [False, True])
def test_top_runs_the_unit_that_decides_and_logits_have_no_features(masks_itself):
    first = ablate(chooser(masks_itself), top=1, **CUED).cells.iloc[0]
    assert first["target"] == "unit 1" and first["is_clear"]
    with pytest.raises(InputError, match="masked logits"):
        features(chooser(masks_itself), steps=1, **CUED | {"layer": "distribution.logits"})


def test_probe_suggests_steering_by_the_channel_that_it_read():
    assert trace(chooser(), "b:1", **CUED).circuit == {"net.hidden": [1]}
    found = probe(chooser(), targets=["obs:b[1]", "obs:b"], layers="net.hidden", env=Cued, seeds=16)
    steered = [step.steer.removeprefix("probe:") for step in found.next_steps]
    directions = [concept_direction(chooser(), name, **CUED).directions for name in steered]
    assert [each.abs().argmax() for each in directions] == [1, 0]


@pytest.mark.parametrize("layer", ["input.obs.room", "net.room.input"])
def test_categories_are_held_at_their_mode_and_have_no_directions(layer):
    options = CUED | {"layer": layer}
    assert "at its most common value" in ablate(chooser(), **options).sentence
    with pytest.raises(InputError, match="holds categories"):
        steer(chooser(), np.ones(1), **options)
    with pytest.raises(InputError, match="holds categories"):
        features(chooser(), steps=1, **options)


class Reader(nn.Module):
    """The second of three tokens decides, and the first logit is constant."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Tanh()

    def forward(self, obs):
        tokens = self.hidden(obs["b"])[:, None, :, None].expand(-1, 2, -1, 2)
        mixed = functional.scaled_dot_product_attention(tokens, 30 * tokens, tokens)
        return functional.pad(mixed[:, 0, 1, :1], (1, 3))


def test_the_picture_is_of_the_deciding_query_and_heads_have_no_directions():
    policy, options = HookedMesaPolicy(Reader(), head="argmax:2,3"), {"env": Cued, "seeds": 8}
    picture = ablate(policy, layer="net.z", **options).figures()["attention"]()
    assert "query 1 of net" in picture.get_suptitle()
    with pytest.raises(InputError, match="whole heads"):
        steer(policy, "probe:obs:b[1]", layer="net.z", **options)
    assert not probe(policy, targets=["obs:b[1]"], layers="net.z", **options).next_steps
    layers = ["net.hidden", "net.z"]
    cells = trace(policy, "b:1", layer=layers, directions="component:1", **options).cells
    assert set(cells.query("target == 'component:1'")["site"]) == {"net.hidden"}


def test_causal_attention_keeps_its_padding_mask():
    class Padded(nn.Module):
        def forward(self, obs):
            x, kept = obs[:, None], (torch.arange(4) != 1)[None]
            return functional.scaled_dot_product_attention(x, x, x, kept, is_causal=True).flatten(1)

    policy, obs = HookedMesaPolicy(Padded(), head="identity", obs_shape=(4, 6)), normal(5, 4, 6)
    torch.testing.assert_close(policy.run_with_cache(obs)[0], Padded()(obs))


def test_the_best_of_many_layers_is_no_likelier_to_read_a_coin():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.each = nn.ModuleList(random_policy((3, 1, 5), seed=n).net for n in range(12))

        def forward(self, obs):
            return sum(net(obs["b"]) for net in self.each)

    coins = {
        f"coin{n}": lambda run, n=n: np.random.default_rng(n).integers(2, size=run.alive.shape)
        for n in range(40)
    }
    policy = HookedMesaPolicy(Branches(), head="argmax:2,3")
    rows = probe(policy, targets=coins, env=Cued).cells.to_dict("records")
    assert sum(_beats(row) != NEITHER for row in best_layers(rows, 64)) <= 2


def test_a_team_says_whose_layer_was_edited():
    shared, options = random_policy((18, 2, 5), head="argmax"), {"env": spread, "seeds": 2}
    assert "net.agent_2.1 is agent_2's alone" in " ".join(ablate(shared, **options).run.notes)
    assert "whole team" in " ".join(inspect(shared, **options).run.notes)
    sticky = HookedMesaPolicy(Sticky(), head="argmax", initial_state=lambda n: torch.zeros(n, 5))
    for command, agent in ((inspect, sticky), (probe, team() | {"agent_0": sticky})):
        with pytest.raises(InputError, match="inside one network"):
            command(agent, **options)
