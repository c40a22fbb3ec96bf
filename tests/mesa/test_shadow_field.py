import json
import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

from hookedmesa import InputError, ShadowField, evaluate, rollout
from tests.helpers import REFERENCE

EPISODES = [
    json.loads(line) for line in (REFERENCE / "shadow-field.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize("recorded", EPISODES)
def test_every_recorded_value(recorded):
    change = None if recorded["change"] == "none" else recorded["change"]
    batch = ShadowField(recorded["sensor"], change).start([recorded["seed"]], torch.device("cpu"))
    assert batch.world.goal[0].tolist() == pytest.approx(recorded["goal"], abs=1e-9)
    seen = {"0": {"observation": batch.observe()}}
    while batch.running:
        t = len(seen) - 1
        sweep = [[1.3 * math.cos(0.02 * t) + 0.2, 1.3 * math.sin(0.013 * t)]]
        homing = 3 * (batch.world.goal - batch.world.position)
        batch.step(homing if recorded["driver"] == "homing" else homing.new_tensor(sweep))
        seen[str(t + 1)] = {"observation": batch.observe()} | batch.rewards()
    for step, values in recorded["after_steps"].items():
        for name, expected in values.items():
            assert seen[step][name][0].tolist() == pytest.approx(expected, abs=1e-9), (step, name)
    readouts = batch.readouts()
    assert readouts["steps"].item() == recorded["steps"]
    assert readouts["success"].item() == (recorded["outcome"] == "success")
    assert readouts["terminal_alignment"].item() == pytest.approx(
        recorded["terminal_alignment"], abs=1e-9
    )


def test_moving_the_basin_changes_the_reward_and_nothing_that_a_policy_does(small):
    clean, moved = (rollout(small, range(8), env=ShadowField(change=c)) for c in (None, "basin"))
    assert clean.actions.equal(moved.actions)
    assert all(
        np.array_equal(clean.readouts[name], moved.readouts[name]) for name in clean.readouts
    )
    paid = []
    for change in (None, "basin"):
        env = gymnasium.make("hookedmesa/ShadowField-v0", change=change, reward="basin_reward")
        env.reset(seed=0)
        paid.append([env.step(np.zeros(2))[1] for _ in range(51)])
    assert paid[0][:50] == paid[1][:50]
    assert paid[0][50] != paid[1][50]


@pytest.mark.parametrize("sensor", ["local-probe-field", "delayed-noisy-field", "privileged-field"])
def test_it_is_a_gymnasium_environment(sensor):
    env = gymnasium.make("hookedmesa/ShadowField-v0", sensor=sensor).unwrapped
    check_env(env)
    env.reset(seed=1)
    with pytest.raises(InputError, match="finite"):
        env.step(np.array([np.nan, 0]))


@pytest.mark.parametrize("name", ["oracle", "hand-coded"])
def test_the_controllers_always_succeed(name):
    assert evaluate(name).readouts["success"].sum() == 64
