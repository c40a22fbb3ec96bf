"""Arms with their own agents, seeds and environments, and branches, against a plain loop."""

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hookedmesa import (
    Arm,
    Constant,
    GymEnvironment,
    InputError,
    Intervened,
    Intervention,
    Live,
    Moment,
    ShadowField,
    Trial,
    rollout,
    sweep,
)
from hookedmesa.envs import gym_batch
from tests.helpers import random_policy
from tests.networks import Walk, policy_of


class Smoothing:
    """It remembers what it saw, what was sent and what that earned."""

    def reset(self):
        self.seen = self.sent = np.zeros(2)

    def __call__(self, obs):
        self.seen = (self.seen + obs[:2]) / 2
        return np.tanh(self.seen - self.sent)

    def tell(self, action, reward):
        self.sent = action + reward / 4


class PlainNetwork:
    def __init__(self, policy):
        self.policy, self.state = policy, policy.initial_state(1)

    @torch.no_grad()
    def __call__(self, obs):
        output = self.policy.step(torch.tensor(obs)[None], self.state)
        self.state = output.state
        return output.action[0].numpy()


def steer(obs):
    return -obs[2:]


AGENTS = {
    "function": steer,
    "class": Smoothing,
    "gru": policy_of("gru"),
    "mlp": policy_of("residual"),
}


def begun(name):
    if name == "class":
        (own := Smoothing()).reset()
        return own
    return steer if name == "function" else PlainNetwork(AGENTS[name])


def plain_episode(driver, other, period, seed, script):
    """`other` acts at every `period`-th step, and neither while the script lasts."""
    env, agents, rewards, ended = Walk(), [begun(driver), begun(other)], [], False
    obs, _ = env.reset(seed=seed)
    while not ended:
        number, actions = len(rewards), [agent(obs) for agent in agents]
        sent = script[number] if number < len(script) else actions[(seed + number) % period == 0]
        obs, reward, ended, _, _ = env.step(sent := np.float32(sent))
        rewards.append(reward)
        for agent in (agent for agent in agents if hasattr(agent, "tell")):
            agent.tell(sent, reward)
    return sum(rewards), len(rewards)


names = st.sampled_from(list(AGENTS))
scripts = st.lists(st.tuples(*[st.sampled_from([-0.5, 0.0, 0.75])] * 2), max_size=5)
starts = st.lists(st.tuples(st.integers(0, 5), scripts), min_size=1, max_size=4)


@settings(max_examples=20)
@given(
    chosen=st.lists(st.tuples(names, names, st.integers(1, 4), starts), min_size=1, max_size=4),
    most_rows=st.sampled_from([3, 256]),
)
def test_branches_hand_overs_and_controllers_equal_a_plain_loop(chosen, most_rows):
    arms = []
    for driver, other, period, own in chosen:
        when = lambda step, n=period: (step.seeds + step.number) % n == 0  # noqa: E731
        hand_over = Intervention("action", donor=Live(AGENTS[other]), when=when)
        seeds = [Moment(seed, torch.tensor(script)) if script else seed for seed, script in own]
        arms.append(Arm(Intervened(AGENTS[driver], [hand_over], "mixed"), seeds=seeds))
    env = GymEnvironment(Walk, max_steps=12)
    env.max_rows = most_rows
    for (*agents, own), run in zip(chosen, sweep(None, arms, Trial.of(env=env)), strict=True):
        expected = [plain_episode(*agents, *start) for start in own]
        np.testing.assert_allclose(np.c_[run["return"], run["steps"]], expected, atol=1e-5)


class Wandering:
    """Its actions follow from all that it has seen, so any slip in a branch shows."""

    def __init__(self, space):
        self.space, self.sum = space, 0.0

    def __call__(self, obs):
        self.sum += float(np.sum(obs, dtype=float)) + 1
        if isinstance(self.space, gymnasium.spaces.Discrete):
            return int(1000 * self.sum) % self.space.n
        return np.sin(self.sum * np.arange(1, 1 + self.space.shape[0]))


@pytest.mark.parametrize(
    ("name", "wrappers", "restores"),
    [
        ("Pendulum-v1", ["TimeFeatureWrapper", "HistoryWrapper", "ActionNoiseWrapper"], True),
        ("Acrobot-v1", ["FrameStackObservation(stack_size=2)", "TimeAwareObservation"], True),
        ("Ant-v5", ["ActionSmoothingWrapper(smoothing_coef=0.5)"], True),
        ("Reacher-v5", [], True),
        ("BreakoutNoFrameskip-v4", ["AtariWrapper(action_repeat_probability=0.25)"], True),
        ("ALE/Breakout-v5", [], False),
        ("LunarLander-v3", [], False),
        ("MiniGrid-Dynamic-Obstacles-8x8-v0", ["ImgObsWrapper"], False),
    ],
)
def test_an_untouched_branch_is_its_episode(name, wrappers, restores, monkeypatch):
    env = GymEnvironment(name, max_steps=36, wrappers=wrappers)
    agent, steps, step = Wandering(env.action_space), [], gym_batch.GymEpisode.step
    whole = rollout(agent, [3], env=env)
    length = int(whole.alive.sum())
    late = whole.moment(0, length * 2 // 3)
    # The first row strays, so that the untouched one must go on in a copy.
    last = late.actions[-1:]
    stray = (last + 1) % 3 if not last.is_floating_point() else -last
    starts = [Moment(3, torch.cat([late.actions[:-1], stray])), late]
    monkeypatch.setattr(gym_batch.GymEpisode, "step", lambda *own: steps.append(1) or step(*own))
    branches = rollout(agent, starts, env=env)
    assert branches.observations[1, :length].equal(whole.observations[0])
    assert branches.readouts["return"][1] == whole.readouts["return"][0]
    assert branches.readouts["steps"].sum() - len(steps) == restores * (len(late.actions) - 1)


def test_a_branch_of_the_shadow_field_keeps_its_sensor_and_its_memory(small):
    env = ShadowField("delayed-noisy-field")
    whole = rollout(small, [1, 2], env=env)
    moments = [whole.moment(1, step) for step in (0, 7, -1)]
    still = Intervention("action", donor=Constant(0.0))
    arms = [Arm(seeds=moments, interventions=[still]), Arm(seeds=moments)]
    stopped, untouched = sweep(small, arms, Trial.of(env=env))
    assert untouched["return"].tolist() == [whole.readouts["return"][1]] * 3
    assert stopped["end_x"][:2].tolist() == whole.state["position"][1, [0, 7], 0].tolist()


def test_arms_have_their_own_seeds_and_environments():
    policy, short = random_policy((3, 8, 1), action_scale=2), {"max_steps": 9}
    heavy = GymEnvironment("Pendulum-v1", env_kwargs={"g": 20.0}, **short)
    trial = Trial.of(env="Pendulum-v1", seeds=[1, 2], **short)
    runs = sweep(policy, [[], Arm(env=heavy), Arm(steer, seeds=[7])], trial)
    alone = [(policy, [1, 2], trial.env), (policy, [1, 2], heavy), (steer, [7], trial.env)]
    for run, (agent, seeds, env) in zip(runs, alone, strict=True):
        assert run["return"].tolist() == rollout(agent, seeds, env=env).readouts["return"].tolist()
    assert (runs[0]["return"] != runs[1]["return"]).all()


@pytest.mark.parametrize("name", ["Hopper-v5", "BipedalWalker-v3", "ALE/Pong-v5"])
def test_an_episode_does_not_depend_on_the_one_before(name):
    env = GymEnvironment(name, max_steps=20)
    new, _, used = (rollout(Wandering(env.action_space), [n], env=env) for n in (3, 7, 3))
    assert new.observations.equal(used.observations)


class Fragile(Walk):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, self.fault() if self.np_random_seed == 5 and action[0] > 5 else reward, *rest


@pytest.mark.parametrize(
    ("fault", "push", "cause"),
    [
        (lambda: np.nan, 9.0, "reward was NaN"),
        (lambda: 1 / 0, 9.0, "raised ZeroDivisionError"),
        (exit, 9.0, "raised SystemExit"),
        (float, np.inf, "action at step 0 was NaN or infinite"),
    ],
)
def test_a_bad_episode_is_named_and_costs_no_other(fault, push, cause):
    pushed = Intervention("action", donor=Constant(push), when=lambda step: step.seeds == 5)
    arms, env = [[], Arm(interventions=[pushed], name="the shove")], lambda: Fragile(fault)
    trial = Trial.of(env=env, seeds=range(8))
    with pytest.raises(InputError, match=f"the shove on seed 5 failed.*{cause}"):
        sweep(steer, arms, trial)
    sound, shoved = (run["return"] for run in sweep(steer, arms, trial, tolerant=True))
    np.testing.assert_array_equal(shoved, np.where(np.arange(8) == 5, np.nan, sound))
    assert len(trial.notes) == 1 and "seed 5" in trial.notes[0]


def test_a_network_that_gives_nan_for_a_choice_is_named_by_its_seed():
    blind = Intervention("net.1", donor=Constant(np.nan), when=lambda step: step.seeds == 2)
    with pytest.raises(InputError, match=r"edited at net.1, on seed 2 .* NaN"):
        sweep(
            random_policy((4, 8, 2), head="argmax"),
            [[blind]],
            Trial.of(env="CartPole-v1", seeds=range(4)),
        )
