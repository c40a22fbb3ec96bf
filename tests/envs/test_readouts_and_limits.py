"""What a Gymnasium episode keeps, where it is cut, and what its simulator is sent."""

import tracemalloc

import gymnasium
import numpy as np
import pytest

from hookedmesa import GymEnvironment, InputError, diff, evaluate, rollout
from tests.networks import Walk


class Fined(Walk):
    """Its info has a fine only when one is paid, and a large picture always."""

    picture = np.zeros(2**18, np.uint8)

    def step(self, action):
        obs, _, ended, truncated, _ = super().step(action)
        fine = float(action[0] > 0 and self.state[0] > 0)
        return (
            obs,
            -fine,
            ended,
            truncated,
            {"picture": self.picture} | ({"fine_cost": 1} if fine else {}),
        )


def careful(obs):
    return np.zeros(2)


def careless(obs):
    return np.full(2, 0.01)


def test_a_cost_that_is_given_only_when_paid_adds_up():
    options = {"env": Fined, "seeds": 16, "info_readouts": ["fine_cost:sum"]}
    for each in evaluate([careful, careless], **options).each:
        assert each.readouts["fine_cost_sum"].tolist() == (-each.readouts["return"]).tolist()
    with pytest.raises(InputError, match="No episode's info had 'fine_cost'"):
        evaluate(careful, **options)
    with pytest.raises(InputError, match=r"on seed 10000 .* fine_cost was missing"):
        evaluate([careful, careless], **options | {"info_readouts": ["fine_cost"]})


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_memory_follows_neither_the_infos_nor_the_cap():
    options = {"env": Fined, "seeds": 32, "info_readouts": ["fine_cost:sum"]}
    assert peak_bytes(lambda: evaluate(careless, **options)) < 80 * Fined.picture.nbytes
    for run in (
        lambda cap: rollout(careless, range(64), env=Walk, max_steps=cap),
        lambda cap: diff((careful, careless), env=Walk, seeds=8, budget=400, max_steps=cap),
    ):
        assert peak_bytes(lambda: run(100_000)) < peak_bytes(lambda: run(20)) + 2**21  # noqa: B023


@pytest.mark.parametrize(
    ("options", "steps", "note"),
    [
        ({"max_steps": 30}, 30, "time limit of 200 steps; episodes were cut at 30"),
        ({"max_steps": 300}, 200, "max_episode_steps=300"),
        ({"wrappers": ["TimeLimit(max_episode_steps=250)"]}, 200, "max_episode_steps=250"),
        ({"env_kwargs": {"max_episode_steps": 210}}, 210, None),
    ],
)
def test_whatever_cut_the_episodes_short_is_told(options, steps, note):
    found = evaluate(lambda obs: -obs[2:], env="Pendulum-v1", seeds=1, **options)
    assert found.readouts["steps"].tolist() == [steps]
    assert [note in each for each in found.run.notes] == ([True] if note else [])


def five_steps():
    return gymnasium.make("Pendulum-v1", max_episode_steps=5)


class TwoTrials(gymnasium.Wrapper):
    def reset(self, **options):
        self.is_first = True
        return self.env.reset(**options)

    def step(self, action):
        obs, reward, ended, late, info = self.env.step(action)
        if late and self.is_first:
            (obs, info), late, self.is_first = self.env.reset(), False, False
        return obs, reward, ended, late, info


def test_a_wrapper_that_outlasts_the_time_limit_is_not_cut_in_silence():
    options = {"env": five_steps, "wrappers": [TwoTrials], "seeds": 1}
    cut, whole = (evaluate(lambda obs: -obs[2:], max_steps=n, **options) for n in (None, 20))
    assert "outlasted" in cut.run.notes[0] and cut.readouts.keys() == {"return", "steps"}
    assert whole.readouts["steps"].tolist() == [10] and not whole.run.notes


def test_a_limit_that_is_set_at_the_reset_is_kept_to():
    env = GymEnvironment("BabyAI-GoToSeq-v0", wrappers=["ImgObsWrapper"])
    assert env.max_steps > 5000


def test_a_box_of_whole_numbers_is_sent_what_the_policy_gave():
    class Shares(Walk):
        def __init__(self):
            super().__init__()
            self.action_space = gymnasium.spaces.Box(-3, 3, (2,), np.int64)

    assert rollout(lambda obs: [0.75, 0], [0], env=Shares).rewards[0, 0] == 0.75
