"""Arms that act alike share a simulator, and nobody can tell."""

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from hookedmesa import (
    Constant,
    GymEnvironment,
    HookedMesaPolicy,
    InputError,
    Intervention,
    Replace,
    Trial,
    sweep,
)
from hookedmesa.analyses.trace.restoring import Restoration


class Counted(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        Counted.steps += 1
        stepped = super().step(action)
        if isinstance(action, np.ndarray):
            action *= 0
        return stepped


def with_dead_units(env):
    """Units 4 to 7 never fire."""
    torch.manual_seed(1)
    discrete = isinstance(env.action_space, gymnasium.spaces.Discrete)
    outputs = env.action_space.n if discrete else env.action_space.shape[0]
    net = nn.Sequential(
        nn.Linear(*env.observation_space.shape, 8), nn.ReLU(), nn.Linear(8, outputs)
    )
    net[0].bias.data[:4], net[0].bias.data[4:], net[2].bias.data[:] = 0.1, -1000, 0
    net[2].weight.data[:, :4] -= net[2].weight.data[:, :4].mean(dim=1, keepdim=True)
    return HookedMesaPolicy(net, head="argmax" if discrete else "identity")


ZERO = Constant()
ARMS = [[], *([Intervention("net.1", Replace([unit]), ZERO)] for unit in range(8))]


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "LunarLander-v3", "Hopper-v5"])
def test_each_arm_is_what_it_is_alone_for_fewer_steps(name):
    readouts = {"sent": lambda run: np.sum(run.actions), "end": lambda run: run.observations[-1][0]}
    env = GymEnvironment(lambda: Counted(gymnasium.make(name)), readouts, max_steps=70)
    policy, trial = with_dead_units(env), Trial.of(env=env, seeds=3, jobs=1)
    alone = [sweep(policy, [arm], trial)[0] for arm in ARMS]
    Counted.steps = 0
    together = sweep(policy, ARMS, trial)
    np.testing.assert_equal(together, alone)
    assert any(not np.array_equal(each["end"], alone[0]["end"]) for each in alone)
    assert Counted.steps < 0.8 * sum(each["steps"].sum() for each in alone)


def test_an_environment_that_stops_repeating_is_not_spliced():
    class Unseeded(gymnasium.Env):
        """It shows a number of its own, which only the seeds of the rehearsal fix."""

        observation_space = action_space = gymnasium.spaces.Box(-9, 9, (1,))

        def reset(self, *, seed=None, options=None):
            self.shown = np.float32([np.random.default_rng().random() * (seed < 100)])
            return self.shown, {}

        def step(self, action):
            return self.shown, float(action[0] == self.shown[0]), False, False, {}

    net = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.ones_(net[0].weight)
    # Both arms give back what they saw, and earn 1 for it, but for the second's fourth step.
    [late] = Restoration.whole("net.0").during(range(3, 4)).interventions(ZERO)
    earned = {"echoed": lambda run: sum(a == run.observations[0] for a in run.actions)[0]}
    trial = Trial.of(env=GymEnvironment(Unseeded, earned, max_steps=6), seeds=[1])
    runs = sweep(HookedMesaPolicy(net, head="identity"), [[], [late]], trial)
    assert [(run["return"], run["echoed"]) for run in runs] == [(6, 6), (5, 5)]


def test_a_unit_that_is_not_there_is_refused_among_others():
    policy = with_dead_units(gymnasium.make("CartPole-v1"))
    arms = [[Intervention("net.1", Replace([unit]), ZERO)] for unit in (0, 8)]
    with pytest.raises(InputError, match="between 0 and 7"):
        sweep(policy, arms, Trial.of(env="CartPole-v1", seeds=2))
