"""A channel is the same in every command, odd readings are met, and sentences say what was run."""

from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from hookedmesa import (
    HookedMesaPolicy,
    InputError,
    ablate,
    evaluate,
    export,
    features,
    probe,
    steer,
    trace,
)


class Dial(gymnasium.Env):
    """It shows fresh noise at each step, and pays the action times `pay`."""

    action_space = spaces.Box(-100, 100, (1,))

    def __init__(self, space, pay=1.0, spoil=None):
        self.observation_space, self.pay, self.spoil = space, pay, spoil

    def look(self):
        flat = self.np_random.uniform(0, 1, spaces.flatdim(self.observation_space))
        if self.spoil is not None and flat[0] > 0.7:
            flat[0] = self.spoil
        return spaces.unflatten(self.observation_space, flat.astype(np.float32))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.look(), {}

    def step(self, action):
        self.steps += 1
        return self.look(), self.pay * float(action[0]), False, self.steps == 6, {}


def box(*shape):
    return spaces.Box(-np.inf, np.inf, shape)


def world(space, **options):
    return {"env": lambda: Dial(space, **options), "seeds": 8, "jobs": 1}


class Reader(nn.Module):
    """Its action is one value of the flattened observation, through one of three units."""

    def __init__(self, size, place):
        super().__init__()
        self.first, self.act, self.last = nn.Linear(size, 3), nn.ReLU(), nn.Linear(3, 1)
        for weight in self.parameters():
            weight.data.zero_()
        self.first.weight.data[0, place] = self.last.weight.data[0, 0] = 1

    def forward(self, obs):
        parts = obs.values() if isinstance(obs, dict) else [obs]
        flat = torch.cat([part.flatten(1) for part in parts], dim=1)
        return self.last(self.act(self.first(flat.nan_to_num(2, 2, 2))))


def reader(space, place):
    is_dict = isinstance(space, spaces.Dict)
    shape = {key: part.shape for key, part in space.items()} if is_dict else space.shape
    return HookedMesaPolicy(Reader(spaces.flatdim(space), place), obs_shape=shape)


@pytest.mark.parametrize(
    "space", [box(3, 4), spaces.Dict(a=box(3), b=box(2, 4))], ids=["matrix", "dict"]
)
def test_a_channel_is_one_value_of_the_flattened_observation(space):
    policy, options = reader(space, 9), world(space)
    cells = ablate(policy, channels=True, method="zero", **options).cells
    assert len(cells) == spaces.flatdim(space)
    assert cells.query("effect != 0")["target"].tolist() == ["channel 9"]
    change = trace(policy, 9, method="zero", **options).loss.change.value
    assert change == pytest.approx(cells["effect"][0])
    assert probe(policy, targets=["obs:9"], layers=["net.act"], **options).cells["r2_test"][1] > 0.5
    if "name" in cells:
        by_name = trace(policy, cells["name"][0], method="zero", **options)
        assert by_name.loss.change.value == change


def test_a_file_holds_the_ablation_of_one_value_of_a_matrix():
    layers = nn.Sequential(nn.Flatten(), nn.Linear(12, 1))
    policy, options = HookedMesaPolicy(layers, obs_shape=(3, 4)), world(box(3, 4))
    tried = ablate(policy, channels=True, units=[9], controls=0, **options).cells["mean_return"]
    export(policy, "held.safetensors", channels=True, units=[9], **options)
    held = evaluate("held.safetensors", **options).readouts["return"].mean()
    assert held == pytest.approx(tried[0], abs=1e-5)


def test_the_channels_of_an_image_are_its_planes_and_a_value_has_brackets():
    space = box(2, 3, 3)
    policy, options = reader(space, 13), world(space) | {"layers": ["net.act"]}
    assert ablate(policy, channels=True, **world(space)).cells["target"][0] == "channel 1"
    assert probe(policy, targets=["obs:[13]"], **options).cells["r2_test"][1] > 0.5
    with pytest.raises(InputError, match=r"write \[N\]"):
        probe(policy, targets=["obs:13"], **options)


def test_every_target_is_run_unless_the_answer_says_otherwise():
    policy, options = reader(box(300), 299), world(box(300)) | {"method": "zero", "seeds": 2}
    assert ablate(policy, channels=True, **options).cells["effect"].notna().all()
    few = ablate(policy, channels=True, top=2, **options)
    assert "channel 299" in few.sentence and "other 298 of 300 were not run" in few.sentence


@pytest.mark.parametrize("spoil", [np.inf, np.nan])
def test_readings_that_are_not_finite(spoil):
    policy, options = reader(box(2), 0), world(box(2), spoil=spoil)
    found = ablate(policy, channels=True, **options)
    # The finite readings lie between 0 and 0.7, and there are six steps.
    assert found.cells["mean_return"][0] == pytest.approx(6 * 0.35, abs=0.4)
    assert "finite ones" in str(found)
    traced = trace(policy, 0, **options)
    assert traced.loss.change.value == pytest.approx(found.cells["effect"][0], abs=1e-5)
    assert "left out" in str(probe(policy, targets=["obs:0"], **options))
    assert "nan" not in str(features(policy, layer="net.act", steps=5, **options))
    with pytest.raises(InputError, match="NaN or infinite readings"):
        steer(policy, "component:1", layer="input.obs", **options)


class Dice(Dial):
    def look(self):
        return self.np_random.integers(3)


def test_a_category_is_not_steered_and_then_rounded():
    policy = HookedMesaPolicy(nn.Sequential(nn.Embedding(3, 4), nn.Flatten(), nn.Linear(4, 1)))
    with pytest.raises(InputError, match="holds categories"):
        steer(
            policy, "component:1", layer="input.obs", env=lambda: Dice(spaces.Discrete(3)), jobs=1
        )


def test_a_discrete_channel_is_not_said_to_be_held_at_a_mean():
    policy = HookedMesaPolicy(nn.Linear(3, 1), obs_categories=[3])
    result = ablate(policy, channels=True, env=lambda: Dice(spaces.Discrete(3)), seeds=4, jobs=1)
    assert result.sentence.startswith("Holding channel 0 at its most common value")


def test_a_small_effect_is_not_printed_as_zero():
    options = world(box(2), pay=1e-6) | {"layer": "net.act"}
    shown = str(steer(reader(box(2), 0), torch.eye(3)[0], strengths=[1], **options))
    assert "changes return by 9.9e-07" in shown and "0.00" not in shown


def test_a_gain_is_not_called_a_loss():
    policy, options = reader(box(2), 0), world(box(2)) | {"method": "zero"}
    assert "loss undone" in str(trace(policy, 0, **options))
    assert "loss" not in str(trace(policy, 0, better="lower", **options))


def test_a_probe_says_when_an_untrained_network_does_as_well():
    wide = HookedMesaPolicy(nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1)))
    lead = probe(wide, targets=["obs:0"], **world(box(2)) | {"seeds": 32}).describe()[0].text
    assert "An untrained network does about as well on obs:0" in lead


def test_a_built_in_targets_direction_is_its_pattern(small):
    names = ["probe:vec_to_x_goal", "probe:vec_to_x_goal:pattern"]
    plain, pattern = ablate(small, directions=names, seeds=6, controls=0).cells["effect"]
    assert plain == pattern != 0


def test_a_steady_effect_of_a_layer_counts_however_much_the_seeds_vary():
    class Lottery(Dial):
        def step(self, action):
            obs, _, *rest = super().step(action)
            return obs, 100 * self.np_random.normal() + float(action[0] - 0.5) ** 2, *rest

    options = {"env": lambda: Lottery(box(2)), "seeds": 16, "jobs": 1}
    result = features(reader(box(2), 0), layer="net.act", steps=5, **options)
    assert result.cells.set_index("reconstruction")["effect_high"]["mean"] < 0
    assert result.site_matters and "Even replacing" not in str(result)


def test_steering_calls_an_effect_clear_only_if_its_table_does():
    options = world(box(2)) | {"layer": "net.act", "strengths": [1, 2]}
    result = steer(reader(box(2), 0), torch.eye(3)[0], **options)

    def lead(is_clear):
        return replace(result, cells=result.cells.assign(is_clear=is_clear)).describe()[0].text

    weaker = lead(result.cells["strength"] == 1)
    assert "at strength 1 changes" in weaker and "largest clear effect" in weaker
    assert "clear effect" not in lead(False) and "could be chance" in lead(False)


def test_the_input_is_probed_once_also_when_it_is_named():
    layers = ["input.obs", "net.act"]
    result = probe(reader(box(2), 0), targets=["obs:0"], layers=layers, **world(box(2)))
    assert result.cells["layer"].tolist() == layers and result.plot()
