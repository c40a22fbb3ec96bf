"""What must hold on every batched simulator."""

import numpy as np
import torch

from hookedmesa import Arm, HookedMesaPolicy, Trial, diff, sweep


def linear(weights, head):
    layer = torch.nn.Linear(len(weights[0]), len(weights), bias=False)
    layer.weight.data = torch.tensor(weights).float()
    return HookedMesaPolicy(torch.nn.Sequential(layer), head=head)


def first_returns(step, steps):
    """`step` advances a library's own batch, and gives its rewards and endings."""
    total, running = 0.0, True
    for _ in range(steps):
        reward, ended = map(np.asarray, step())
        total, running = total + running * reward.astype(float), running & ~ended.astype(bool)
    return total


def assert_equals_own_loop(agent, expected, **options):
    """And that an empty arm changes nothing."""
    trial = Trial.of(seeds=len(expected), **options)
    plain, empty = sweep(agent, [Arm(), Arm()], trial)
    assert np.ptp(expected) > 0 and trial.env.repeats
    np.testing.assert_allclose(plain["return"], expected, 1e-5)
    assert (plain["return"] == empty["return"]).all()


def assert_diff_finds_the_region(act, wrong, channel, level, **options):
    def flawed(obs):
        return wrong(obs) if obs[channel] > level else act(obs)

    found = diff((act, flawed), **options).to_dict()["findings"]
    first = next(each for each in found if each["kind"] == "region")
    assert first["confirmed"] and channel in [clause.get("channel") for clause in first["rule"]]
