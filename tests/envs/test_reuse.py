"""Simulators that are slow to make are used again, where that changes nothing."""

import gymnasium
import numpy as np
import pytest
import torch

from hookedmesa import GymEnvironment
from hookedmesa.envs.repeatability import Rehearsal


def play(env, seeds):
    """What the episodes show, and which simulators played them."""
    batch = env.start(seeds, torch.device("cpu"))
    simulators, shown = [episode.env for episode in batch._episodes], []
    env.action_space.seed(seeds[0])
    while len(running := batch.running.nonzero()[:, 0]):
        batch.keep(running)
        shown.append(batch.observe().numpy())
        batch.step(torch.as_tensor(np.array([env.action_space.sample() for _ in running])))
    return np.concatenate(shown), simulators


@pytest.mark.parametrize(
    ("name", "wrappers", "is_reused"),
    [
        ("Hopper-v5", [], True),
        ("Ant-v5", [], True),
        ("ALE/Breakout-v5", ["AtariWrapper"], True),
        ("BipedalWalker-v3", [], False),
        ("Hopper-v5", [gymnasium.wrappers.RecordEpisodeStatistics], False),
    ],
)
def test_an_episode_does_not_depend_on_the_one_before(name, wrappers, is_reused):
    env = GymEnvironment(name, max_steps=40, wrappers=wrappers)
    new, _ = play(env, [3])
    env.check_repeats()
    _, first = play(env, [7])
    used, second = play(env, [3])
    assert np.array_equal(new, used) and (first[0] is second[0]) is is_reused


def test_a_simulator_that_remembers_is_found_out():
    def make():
        return gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))

    assert Rehearsal(lambda: gymnasium.make("CartPole-v1"), 20).survives_reuse()
    assert not Rehearsal(make, 20).survives_reuse()
