"""`diff` takes any two agents, whatever they observe and however they act."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from hookedmesa import HookedMesaPolicy, Intervened, Intervention, Live, diff, report, trace
from tests.analyses.gap_kit import STEPS, Echo, Lit, Pick, chain, task, written

SMALL = {"seeds": 8, "budget": 500}


class Signs(Echo):
    """Each of two choices should say whether its number is positive."""

    action_space = spaces.MultiDiscrete([2, 2])

    def errors(self, action):
        return (action != (self.seen[:2] > 0)).astype(float).tolist()


class Picture(Pick):
    """One flat image, whose brightness is the first number."""

    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)

    def observe(self):
        return np.full((16, 16, 3), 127 * (1 + super().observe()[0]), np.uint8)

    def errors(self, action):
        return float(action != (self.seen[0] > 0)), 0.0


def echo(obs):
    return obs[:2]


def careless(obs):
    return obs[:2] * (-1 if obs[3] >= 0.4 else 1)


class Clocked:
    def reset(self):
        self.clock = -1

    def act(self, obs):
        self.clock += 1
        return (obs[:3].argmax() + (self.clock >= 9)) % 3


def handing_over():
    late = Intervention("action", donor=Live(careless), when=lambda step: step.number > 0)
    return Intervened(chain(), [late], "hand-over")


PAIRS = {
    "controllers": (Echo, echo, careless, "channel 3 >="),
    "a hand-over": (Echo, echo, handing_over(), "channel 3 >="),
    "a network and a class": (Pick, written(discrete=True), Clocked, "steps from 9 on"),
    "multi-discrete": (Signs, lambda o: o[:2] > 0, lambda o: [o[0] > 0, o[1] < 0], "action 1"),
    "a Dict": (Lit, lambda o: o["target"], lambda o: o["target"] * [1, -1], "action 1"),
    "images": (Picture, lambda o: o[0, 0, 0] >= 127, lambda o: 2 * (o[0, 0, 0] > 200), "action"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", PAIRS)
def test_the_flaw_is_found_and_watched_and_nothing_suggests_looking_inside(kind):
    env, sound, flawed, flaw = PAIRS[kind]
    result = diff((sound, flawed), env=task(env), **SMALL)
    assert result.found[0].confirmed and result.found[0].condition.startswith(flaw)
    assert result.suggestions() == []
    page = report(result.save("run")).read_text()
    assert 'id="scenes"' in page and "<img" in page and "could not be made" not in page
    scene = json.loads(Path("run/reports/episodes.json").read_text())[0]["scenes"][0]
    assert len(scene["episodes"]) == 3 and scene["episodes"][2]["handed"]
    assert not any("not the episode" in note for note in scene["notes"])


@pytest.mark.slow
def test_an_episode_that_the_simulator_cannot_finish_costs_only_its_test():
    class Brittle(Echo):
        """Neither policy by itself gets only the first number wrong."""

        def errors(self, action):
            first, second = super().errors(action)
            if first > 0.1 and second < 1e-6:
                raise RuntimeError("It broke.")
            return first, second

    result = diff((chain(), careless), env=task(Brittle), **SMALL)
    assert result.call == "localized" and result.found[0].kind == "region"
    assert any("action" in each.test for each in result.failed)
    assert result.spent.steps <= STEPS * result.spent.episodes


class Reader(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale, self.net = scale, chain().net

    def forward(self, obs):
        parts = obs.values() if isinstance(obs, dict) else [obs]
        flat = torch.cat([part.flatten(1) for part in parts], dim=1)
        return self.net(flat[:, -4:]) * torch.tensor([1, self.scale])


@pytest.mark.slow
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("shapes", [{"": (2, 2)}, {"": (1, 2, 2)}, {"a": (2,), "b": (1, 2, 2)}])
def test_the_suggested_trace_corrupts_the_channel_that_was_found(shapes, named):
    boxes = {key: spaces.Box(-1, 1, shape) for key, shape in shapes.items()}

    class Shaped(Echo):
        observation_space = boxes.get("") or spaces.Dict(boxes)

        def observe(self):
            seen = super().observe()
            parts = {key: np.resize(seen * (key != "a"), box.shape) for key, box in boxes.items()}
            return parts.get("", parts)

    pair = [
        HookedMesaPolicy(Reader(s), head="clip", obs_shape=shapes.get("", shapes)) for s in (1, 0)
    ]
    names = list("uvwxyz"[: sum(map(np.prod, shapes.values()))]) if named else None
    where = {"env": task(Shaped), "channel_names": names}
    result = diff(tuple(pair), seeds=16, budget=900, **where)
    suggestion = result.suggestions()[0]
    corrupt = suggestion.options[1].split(",")
    traced = trace(pair[suggestion.policies[0]], corrupt, method="zero", seeds=16, **where)
    clean, corrupted, *_ = (np.mean([*each.scores.values()]) for each in traced.replays[0].agents)
    # Without the second number, the sound policy is the flawed one.
    assert [clean, corrupted] == pytest.approx(result.means, abs=0.6)
