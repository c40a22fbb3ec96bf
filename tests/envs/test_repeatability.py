"""Environments as people write them: unseeded, on global streams, or refilling one buffer."""

import random
from itertools import count

import numpy as np
import pytest
import torch

from hookedmesa import GymEnvironment, InputError, evaluate, patch, rollout, subspace, verdict
from tests.helpers import random_policy
from tests.networks import Walk

POLICY = random_policy((4, 8, 8, 2))


def alone(make, seed):
    env, total, ended = make(), 0.0, False
    obs, _ = env.reset(seed=seed)
    while not ended:
        obs, reward, ended, _, _ = env.step(POLICY(obs).detach().numpy())
        total += reward
    return total


def on_a_global_stream(seed_it, draw):
    class Global(Walk):
        def reset(self, *, seed=None, options=None):
            seed_it(seed)
            return super().reset(seed=seed)

        def step(self, action):
            self.state += draw()
            return super().step(action)

    return Global


class OneSimulator(Walk):
    shared = np.zeros(4)
    state = property(lambda self: self.shared, lambda self, value: np.copyto(self.shared, value))


class OneBuffer(Walk):
    buffer, info = np.zeros(4, np.float32), {}

    def step(self, action):
        obs, reward, ended, _, _ = super().step(action)
        self.buffer[:], self.info["paid"] = obs, [reward]
        return self.buffer, reward, ended, False, self.info


@pytest.mark.parametrize(
    "make",
    [
        on_a_global_stream(np.random.seed, np.random.normal),
        on_a_global_stream(random.seed, random.random),
        on_a_global_stream(torch.manual_seed, lambda: torch.randn(()).item()),
        OneSimulator,
        OneBuffer,
    ],
    ids=["numpy", "random", "torch", "one simulator", "one buffer"],
)
def test_copies_that_share_something_each_get_their_own_episode(make):
    found = evaluate(POLICY, env=make, seeds=range(5))
    assert found.readouts["return"] == pytest.approx([alone(make, s) for s in range(5)], abs=1e-5)
    assert "does not repeat" not in str(found)


def test_each_step_keeps_its_own_info():
    env = GymEnvironment(OneBuffer, {"paid": lambda run: sum(i["paid"][0] for i in run.infos)})
    episodes = rollout(POLICY, range(5), env=env)
    assert episodes.readouts["paid"] == pytest.approx(episodes.readouts["return"])
    assert episodes.infos["paid"][..., 0].equal(episodes.rewards)


def test_without_repeats_only_what_needs_no_pairing_is_reported():
    other_seeds, worse = count(), random_policy((4, 8, 8, 2))
    worse.net[2].bias.data -= 2 * worse.net[4].weight.data[0].sign()

    class Unseeded(Walk):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=next(other_seeds))

    options = {"env": Unseeded, "seeds": 200}
    result = patch((POLICY, worse), **options)
    assert (result.audited.locus, result.registered) == ("net.3", None)
    assert "does not repeat" in " ".join(result.run.notes)
    assert result.cells["median_patch_success_return"].isna().all()
    folder = result.save("run")
    assert verdict(folder).cells["median_patch_success_return"].isna().all()
    assert verdict(folder / "axis-b-patch-aggregate.csv").audited == result.audited
    assert list(subspace((POLICY, worse), layer="net.3", ranks=[1], **options).shapes) == [
        "audited"
    ]
    with pytest.raises(InputError, match="does not repeat"):
        patch((POLICY, worse), protocol="registered", **options)


@pytest.mark.parametrize("name", ["seed", "align", "distance_between", "return_low", "alignment"])
def test_a_readout_cannot_take_the_name_of_a_column(name):
    with pytest.raises(InputError, match=name):
        GymEnvironment(Walk, {name: lambda run: 0})
