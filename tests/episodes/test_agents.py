"""Functions, classes and objects as agents, in every command that needs no sites."""

import random
from collections import deque
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from hookedmesa import (
    Add,
    InputError,
    Intervened,
    Intervention,
    Live,
    ablate,
    diff,
    evaluate,
    patch,
    rollout,
    timeline,
)
from tests.helpers import cli, cli_json, random_policy
from tests.networks import Walk

SEEDS = list(range(6))
PENDULUM = {"env": "Pendulum-v1", "max_steps": 12}


def plain_returns(begin, make=Walk):
    """`begin` gives the function that acts for one episode."""
    totals = []
    for seed in SEEDS:
        env, act, total, ended = make(), begin(), 0.0, False
        obs, _ = env.reset(seed=seed)
        while not ended:
            obs, reward, *endings, _ = env.step(np.asarray(act(obs), env.action_space.dtype)[()])
            total, ended = total + reward, any(endings)
        totals.append(total)
    return totals


def steer(obs):
    return -obs[2:]


class Integral:
    def reset(self):
        self.sum = np.zeros(2)

    def __call__(self, obs):
        self.sum += obs[:2]
        return np.tanh(self.sum)


class Chunks(nn.Module):
    """As LeRobot's policies are: it plans three actions at once, and hands them out in turn."""

    def __init__(self):
        super().__init__()
        self.plan, self.queue = nn.Linear(4, 6), deque()

    def reset(self):
        self.queue.clear()

    def select_action(self, batch):
        if not self.queue:
            self.queue.extend(self.plan(batch["observation.state"]).view(3, 1, 2))
        return self.queue.popleft()


class Predicting:
    """As a model of SBX is: its state goes through `predict`."""

    def predict(self, observation, state=None, episode_start=None, deterministic=False):
        assert deterministic and episode_start[0] == (state is None)
        state = (0 if state is None else state) + observation[:2]
        return np.tanh(state), state


def integrating():
    total = np.zeros(2)
    return lambda obs: np.tanh(np.add(total, obs[:2], out=total))


def begun(controller, method="__call__"):
    controller.reset()
    return getattr(controller, method)


def test_each_kind_of_agent_equals_a_plain_loop():
    chunks = Chunks().requires_grad_(False)

    def planning():
        act = begun(chunks, "select_action")
        return lambda obs: act({"observation.state": torch.tensor(obs)[None]})[0]

    integral = plain_returns(lambda: begun(Integral()))
    for agent, expected in [
        (steer, plain_returns(lambda: steer)),
        (Integral, integral),
        (Integral(), integral),
        (Integral().__call__, integral),
        (Predicting(), integral),
        (Predicting, integral),
        (lambda: Integral(), integral),
        (lambda: integrating(), integral),
        (chunks, plain_returns(planning)),
    ]:
        found = evaluate(agent, env=Walk, seeds=SEEDS).readouts["return"]
        np.testing.assert_allclose(found, expected, atol=1e-5)
        assert rollout(agent, SEEDS, env=Walk).readouts["return"].tolist() == found.tolist()


def test_discrete_actions_and_observations_are_whole_numbers():
    def downhill(place):
        assert type(place) is int
        return 1 if place % 4 == 2 else 2

    make = lambda: gymnasium.make("FrozenLake-v1")  # noqa: E731
    found = evaluate(downhill, env="FrozenLake-v1", seeds=SEEDS).readouts["return"]
    assert found.tolist() == plain_returns(lambda: downhill, make)


def test_a_live_model_is_an_agent():
    from stable_baselines3 import PPO

    model = PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu")
    both = evaluate([model, model.predict], env="CartPole-v1", seeds=SEEDS)
    assert both.each[0].readouts["steps"].tolist() == both.each[1].readouts["steps"].tolist()


stream, space = np.random.default_rng(0), gymnasium.spaces.Box(-1, 1, (1,))


class OwnStream:
    def __init__(self):
        self.stream = np.random.default_rng(0)

    def act(self, obs):
        return self.stream.normal(size=1)


@pytest.mark.parametrize(
    "agent",
    [
        lambda obs: np.random.normal(size=1),
        lambda obs: [random.random()],
        lambda obs: torch.randn(1),
        lambda obs: stream.normal(size=1),
        lambda obs: space.sample(),
        OwnStream(),
        OwnStream,
    ],
)
def test_each_episode_has_its_own_random_stream(agent):
    before = np.random.get_state()[1].copy()
    together, alone = (rollout(agent, seeds, **PENDULUM).actions for seeds in (SEEDS, [4]))
    assert together[4].equal(alone[0]) and len(together.unique()) == together.numel()
    assert (np.random.get_state()[1] == before).all()


def test_state_that_episodes_would_share_is_refused():
    class Averaging:
        recent = deque(maxlen=3)  # noqa: RUF012

        def __call__(self, obs):
            self.recent.append(obs[:2])
            return np.mean(self.recent, axis=0)

    for agent in (integrating(), Averaging):
        with pytest.raises(InputError, match="Write it as a class"):
            evaluate(agent, env=Walk, seeds=4)


def test_a_model_that_takes_masks_is_given_them():
    def first_allowed(obs, action_masks):
        return np.flatnonzero(action_masks)[-1]

    episodes = rollout(first_allowed, range(4), env="Taxi-v4", max_steps=5)
    assert (episodes.rewards[episodes.alive] > -10).all()


@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [
        (lambda obs: obs, "Pendulum-v1", "the actions are Box"),
        (lambda obs: None, "Pendulum-v1", "gave None"),
        (lambda obs: 0.5, "CartPole-v1", "the actions are Discrete"),
        (lambda obs: 2, "CartPole-v1", "the actions are Discrete"),
        (
            lambda obs: obs[9],
            "CartPole-v1",
            "lambda on seed 10000 failed: at step 0, it raised IndexError",
        ),
        (steer, None, "does not say where it runs"),
        (object(), "CartPole-v1", "is not a policy"),
    ],
)
def test_mistakes_are_named(agent, env, message):
    with pytest.raises(InputError, match=message):
        evaluate(agent, env=env, seeds=2)


def test_an_analysis_that_needs_sites_says_so():
    for run in (lambda: ablate(steer, env=Walk), lambda: patch((steer, Integral), env=Walk)):
        with pytest.raises(InputError, match="looks inside one network"):
            run()
    with pytest.raises(InputError, match=r"only input.obs and action"):
        rollout(steer, [0], env=Walk, interventions=[Intervention("net.1")])


def test_observations_and_actions_of_any_agent_can_be_edited():
    shift = Intervention("input.obs", Add(torch.tensor([0, 0, 0.5, 0])))
    found = evaluate(Intervened(steer, [shift], "shifted"), env=Walk, seeds=SEEDS)
    expected = plain_returns(lambda: lambda obs: -obs[2:] - [0.5, 0])
    np.testing.assert_allclose(found.readouts["return"], expected, atol=1e-5)


def pushing(obs):
    return np.array([0.5, 0.0])


class Slipping:
    """It stops pushing wherever channel 0 is above a half."""

    def act(self, obs):
        return np.array([0.5 * (obs[0] <= 0.5), 0.0])


@pytest.mark.slow
def test_diff_explains_controllers_and_its_hybrid_is_an_agent():
    options = {"env": Walk, "seeds": 32, "budget": 900}
    found = diff((Slipping, pushing), **options)
    [clause] = found.to_dict()["findings"][0]["rule"]
    assert (found.better, clause["channel"], clause["op"]) == (1, 0, ">=")
    assert clause["threshold"] == pytest.approx(0.5, abs=0.15)
    against_worse = diff((found.hybrid(0), Slipping), **options)
    assert against_worse.better == 0 and against_worse.found[0].condition.startswith("channel 0")
    assert found.save("run").joinpath("reports/episodes.json").exists()


@pytest.mark.slow
def test_timeline_takes_any_agents():
    network = random_policy((4, 8, 2))
    network.net[2].weight.data *= 0
    network.net[2].bias.data[0] = 0.55
    found = timeline([network, pushing, Slipping()], env=Walk, seeds=16, budget=500)
    assert found.change == (1, 2)


def test_a_controller_is_told_what_was_sent():
    class Echo:
        last = np.zeros(1)

        def __call__(self, obs):
            return self.last + 0.25

        def tell(self, action, reward):
            assert reward < 0
            self.last = action

    early = Intervention("action", donor=Live(lambda obs: [-1.0]), when=lambda s: s.number == 1)
    actions = rollout(Echo, [0], interventions=[early], **PENDULUM).actions
    assert actions[0, :4, 0].tolist() == [0.25, -1, -0.75, -0.5]


@pytest.mark.slow
def test_the_command_line_takes_functions_classes_and_what_makes_them():
    Path("my_controllers.py").write_text(
        "def damp(obs):\n    return -obs[2:]\n\n"
        "class Damper:\n    def act(self, obs):\n        return damp(obs)\n\n"
        "def make():\n    return Damper()\n\ninstance = Damper()\n"
        "import hookedmesa\nedited = hookedmesa.Intervened(damp, [], 'edited')\n"
    )
    names = [f"my_controllers:{name}" for name in ("damp", "Damper", "make", "instance", "edited")]
    world = ["--env", "Pendulum-v1", "--seeds", 4, "--max-steps", 10]
    returns = [cli_json("eval", name, *world)["readouts"]["return"] for name in names]
    assert returns == [returns[0]] * 5
    assert cli_json("diff", *names[:2], *world)["call"] == "no-gap"
    assert cli_json("timeline", *names[:3], *world)["change"] is None
    assert "looks inside one network" in " ".join(cli("ablate", names[0], *world).stderr.split())


class Carrying:
    def act(self, state, hidden=0):
        return [hidden / 8], hidden + 1


def carrying(obs, state=None, episode_start=None):
    return [(state or 0) / 8], (state or 0) + 1


@pytest.mark.parametrize("agent", [Carrying, carrying, lambda obs, state=0: carrying(obs, state)])
def test_a_returned_state_is_handed_back_at_every_step(agent):
    late = Intervention("action", donor=Live(agent), when=lambda step: step.number >= 4)
    run = rollout(lambda obs: 0, [0], interventions=[late], **PENDULUM)
    assert run.actions[0, 4:, 0].tolist() == [step / 8 for step in range(4, 12)]


def test_what_a_partial_binds_is_not_overridden():
    agent = partial(lambda obs, deterministic=True: [deterministic], deterministic=False)
    assert not rollout(agent, [0], **PENDULUM).actions.any()


class Stumbling:
    steps = 0

    def act(self, obs):
        self.steps += 1
        return [1 / (self.steps - 2)]


def test_a_controller_that_raised_while_it_waited_does_not_take_over():
    late = Intervention("action", donor=Live(Stumbling), when=lambda step: step.number >= 4)
    with pytest.raises(InputError, match="ZeroDivisionError"):
        rollout(steer, [0], interventions=[late], **PENDULUM)
