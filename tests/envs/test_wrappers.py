"""The wrappers give what those that agents were trained behind give."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.wrappers import (
    AtariPreprocessing,
    NormalizeObservation,
    NormalizeReward,
    TransformObservation,
)
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.running_mean_std import RunningMeanStd

from hookedmesa import GymEnvironment, InputError, check_environment
from tests.envs.zoo import vectorised


def pendulum():
    return gymnasium.make("Pendulum-v1")


def goal_task():
    env = pendulum()
    space = spaces.Dict({"observation": env.observation_space, "goal": spaces.Box(-1, 1, (1,))})
    return TransformObservation(env, lambda obs: {"observation": obs, "goal": obs[:1]}, space)


def picture(shape):
    image = spaces.Box(0, 255, shape, np.uint8)
    return lambda: TransformObservation(
        pendulum(), lambda obs: np.resize(np.uint8(100 + 10 * obs), shape), image
    )


def play(env, steps=6):
    env.action_space.seed(0)
    actions, seen, rewards = [], [env.reset(seed=3)[0]], []
    for _ in range(steps):
        actions.append(env.action_space.sample())
        obs, reward, *_ = env.step(actions[-1])
        seen.append(obs)
        rewards.append(reward)
    return actions, seen, rewards


def assert_plays_like(ours, theirs, steps=6):
    actions, seen, rewards = play(ours, steps)
    theirs.seed(3)
    expected = [(theirs.reset(),)] + [theirs.step(np.array([action])) for action in actions]
    for obs, (batch, *_) in zip(seen, expected, strict=True):
        row = {k: v[0] for k, v in batch.items()} if isinstance(batch, dict) else batch[0]
        assert data_equivalence(obs, row, exact=True)
    np.testing.assert_allclose(rewards, [step[1][0] for step in expected[1:]], rtol=1e-6)


@pytest.mark.parametrize("make", [pendulum, goal_task, picture((5, 6, 2)), picture((2, 5, 6))])
def test_frames_are_stacked_as_vec_frame_stack_does(make):
    assert_plays_like(GymEnvironment(make, frame_stack=3).factory(), vectorised(make, 3))


@pytest.mark.parametrize("make", [pendulum, goal_task])
@pytest.mark.parametrize("frozen", [False, True])
def test_time_feature_is_sb3_contribs(make, frozen):
    ours = GymEnvironment(make, wrappers=[f"TimeFeatureWrapper(test_mode={frozen})"]).factory()
    assert_plays_like(ours, vectorised(lambda: TimeFeatureWrapper(make(), test_mode=frozen)))


@pytest.mark.parametrize(("game", "sticky"), [("Breakout", 0.0), ("Freeway", 0.5)])
def test_atari_frames_are_sb3s(game, sticky):
    name = f"{game}NoFrameskip-v4"
    wrapper = f"AtariWrapper(action_repeat_probability={sticky})"
    env = GymEnvironment(name, wrappers=[wrapper], frame_stack=4)
    scoring = {"clip_reward": False}
    theirs = vectorised(
        lambda: AtariWrapper(gymnasium.make(name), action_repeat_probability=sticky, **scoring), 4
    )
    assert_plays_like(env.factory(), theirs, 60)
    assert (env.max_steps, env.notes) == (108_000 // 4, ())


def whole_game(env, seed=2):
    env.reset(seed=seed)
    score, over = 0.0, False
    while not over:
        _, reward, over, _, _ = env.step(1)
        score += reward
    return score, env.unwrapped.ale.getEpisodeFrameNumber()


@pytest.mark.parametrize("wrapper", ["AtariWrapper", AtariWrapper])
def test_an_atari_episode_is_the_game_that_sb3s_monitor_scores(wrapper):
    name = "SpaceInvadersNoFrameskip-v4"
    ours = GymEnvironment(name, wrappers=[wrapper]).factory()
    monitor = Monitor(gymnasium.make(name))
    theirs = AtariWrapper(monitor)
    theirs.reset(seed=2)
    while not monitor.get_episode_rewards():
        if theirs.step(1)[2] and not monitor.get_episode_rewards():
            theirs.reset()
    # An episode that was cut short must not leak into the next.
    play(ours)
    assert whole_game(ours) == (*monitor.get_episode_rewards(), *monitor.get_episode_lengths())


def test_atari_preprocessing_goes_on_after_a_lost_life():
    def own(env):
        return AtariPreprocessing(env, terminal_on_life_loss=True)

    env = GymEnvironment("BreakoutNoFrameskip-v4", wrappers=[own]).factory()
    whole_game(env)
    assert env.unwrapped.ale.lives() == 0


class Whitening(gymnasium.ObservationWrapper):
    def __init__(self, env, learns=True):
        super().__init__(env)
        self.moments, self.learns = RunningMeanStd(shape=(3,)), learns

    def observation(self, obs):
        if self.learns:
            self.moments.update(obs[None])
        return obs - self.moments.mean


@pytest.mark.parametrize("wrapper", [NormalizeObservation, NormalizeReward, Whitening])
def test_statistics_that_keep_learning_are_refused(wrapper):
    def frozen(env):
        env = wrapper(env)
        setattr(env, "learns" if wrapper is Whitening else "update_running_mean", False)
        if wrapper is NormalizeObservation:
            env.obs_rms.mean += 1
        return env

    with pytest.raises(InputError, match=f"{wrapper.__name__} keeps updating"):
        GymEnvironment(lambda: TransformObservation(wrapper(pendulum()), np.negative, None))
    assert GymEnvironment("Pendulum-v1", wrappers=[frozen]).max_steps == 200


class Centring(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.obs_mean = 0.0

    def observation(self, obs):
        self.obs_mean = 0.9 * self.obs_mean + 0.1 * obs
        return obs - self.obs_mean


class CentringEachEpisode(Centring):
    def reset(self, **kwargs):
        self.obs_mean = 0.0
        return super().reset(**kwargs)


def test_a_wrappers_own_mean_may_not_outlast_an_episode():
    with pytest.raises(InputError, match="Centring keeps updating"):
        GymEnvironment("Pendulum-v1", wrappers=[Centring])
    assert GymEnvironment("Pendulum-v1", wrappers=[CentringEachEpisode]).max_steps == 200


def test_statistics_that_were_frozen_empty_are_refused():
    def frozen():
        env = NormalizeObservation(pendulum())
        env.update_running_mean = False
        return env

    with pytest.raises(InputError, match="has no statistics"):
        GymEnvironment(frozen)


def test_history_holds_observations_and_then_actions():
    env = GymEnvironment("Pendulum-v1", wrappers=["HistoryWrapper(horizon=2)"])
    (actions, seen, _), (_, bare, _) = play(env.factory(), 2), play(pendulum(), 2)
    np.testing.assert_array_equal(seen[0], [0, 0, 0, *bare[0], 0, 0])
    np.testing.assert_array_equal(seen[2], np.hstack([*bare[1:], *actions]))
    assert env.channel_names[::3] == ("cos angle (t-1)", "cos angle", "last action 0 (t-1)")


@pytest.mark.parametrize(
    ("wrapper", "sent"),
    [("FrameSkip(2)", [1, 1, 1, 1]), ("ActionSmoothingWrapper(smoothing_coef=0.5)", [0.5, 0.75])],
)
def test_what_reaches_the_task(wrapper, sent):
    ours, bare = GymEnvironment("Pendulum-v1", wrappers=[wrapper]).factory(), pendulum()
    ours.reset(seed=0), bare.reset(seed=0)
    total = sum(ours.step(np.ones(1))[1] for _ in range(2))
    assert total == pytest.approx(sum(bare.step(np.array([a], float))[1] for a in sent))


def test_success_ends_an_episode():
    class Succeeding(gymnasium.Wrapper):
        def step(self, action):
            return self.env.step(action)[0], 1.0, False, False, {"is_success": action[0] > 0}

    wrappers = [Succeeding, "TruncatedOnSuccessWrapper(reward_offset=2, n_successes=2)"]
    env = GymEnvironment("Pendulum-v1", wrappers=wrappers).factory()
    env.reset(seed=0)
    steps = [env.step(np.array([torque])) for torque in (1.0, -1.0, 1.0, 1.0)]
    assert [(step[1], step[3]) for step in steps] == [(3, False)] * 3 + [(3, True)]


def test_the_names_of_one_frame_serve_a_stack_on_a_new_axis():
    env = GymEnvironment("CartPole-v1", channels=[*"abcd"], wrappers=["FrameStackObservation(3)"])
    assert env.channel_names[3:5] == ("d (row 0)", "a (row 1)")


def test_no_velocity_ids():
    _, seen, _ = play(GymEnvironment("CartPoleNoVel-v1").factory(), 3)
    _, bare, _ = play(gymnasium.make("CartPole-v1"), 3)
    np.testing.assert_array_equal(seen, np.array(bare) * [1, 0, 1, 0])


@pytest.mark.parametrize(
    ("name", "wrappers"),
    [
        ("CartPole-v1", []),
        ("Pendulum-v1", ["ActionNoiseWrapper"]),
        ("Taxi-v4", []),
        ("LunarLander-v3", []),
        ("BipedalWalker-v3", []),
        ("Hopper-v5", []),
        ("ALE/Pong-v5", ["AtariWrapper(frame_skip=1)"]),
        ("MiniGrid-DoorKey-5x5-v0", []),
    ],
)
def test_standard_tasks_repeat(name, wrappers):
    known = GymEnvironment(name, wrappers=wrappers)
    assert known.stepping.is_known
    # As a function, it is not taken on trust.
    space, options = known.action_space, {"env": lambda: known.factory(), "max_steps": 20}
    check_environment(lambda obs: space.seed(1) and space.sample(), seeds=4, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wrappers": ["FrameSkp"]}, "Did you mean 'FrameSkip'"),
        ({"wrappers": ["FrameSkip(skip=open('x'))"]}, "plain arguments"),
        ({"wrappers": ["FrameSkip({[1]: 2})"]}, "plain arguments"),
        ({"wrappers": ["FrameSkip(skips=2)"]}, "FrameSkip.*skips"),
        ({"wrappers": ["FrameSkip(skip=10000000000)"]}, "between 1 and 1,000"),
        ({"wrappers": ["AtariWrapper"]}, "AtariWrapper failed"),
        ({"wrappers": [lambda env: None]}, "must return one gymnasium.Env"),
        ({"frame_stack": 0}, "between 1 and 256"),
        ({"env_kwargs": {"gravity": 1}}, "gravity"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(InputError, match=message):
        GymEnvironment("Pendulum-v1", **options)
