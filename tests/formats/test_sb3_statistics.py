"""A model gets the VecNormalize that it was trained with, and no other."""

from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import NormalizeObservation, TransformObservation
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize

from hookedmesa import InputError
from tests.formats.sb3_kit import (
    VECTOR,
    Anything,
    assert_close,
    load,
    model_of,
    predict,
    samples,
    zipped_and_live,
)

OBS = samples(spaces.Box(-1, 1, (3,)))
BOTH = pytest.mark.parametrize("algorithm", [PPO, SAC])


class Clock(Anything):
    def reset(self, seed=None, options=None):
        self.time = 0
        return np.zeros(5, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.full(5, self.time / 2, np.float32), 0.0, self.time == 14, False, {}


def pendulums(copies=1):
    return make_vec_env(lambda: gymnasium.make("Pendulum-v1", max_episode_steps=14), copies)


def run(algorithm, seed=0, steps=32, copies=1, callback=None, **settings):
    """A model that was trained under VecNormalize, that wrapper, and its actions on `OBS`."""
    env = VecNormalize(pendulums(copies), **{"clip_obs": 1.7, **settings})
    model = model_of(algorithm, env, seed=seed).learn(steps, callback)
    return model, env, predict(model, env.normalize_obs(OBS))


@pytest.mark.parametrize("place", ["vecnormalize.pkl", "model/vec_normalize.pkl", "stats.pkl"])
def test_statistics_that_prove_themselves_are_taken_under_any_name(place, caplog):
    model, env, expected = run(PPO)
    model.save("model.zip")
    Path(place).parent.mkdir(exist_ok=True)
    env.save(place)
    run(PPO, seed=1)[1].save("a_vecnormalize.pkl")
    assert_close(load("model.zip")(OBS), expected)
    assert place in caplog.text


@BOTH
def test_each_checkpoint_gets_its_own_statistics(algorithm, caplog):
    run(algorithm, callback=CheckpointCallback(16, ".", save_vecnormalize=True))
    for steps in (16, 32):
        name = f"rl_model_{steps}_steps.zip"
        own = VecNormalize.load(f"rl_model_vecnormalize_{steps}_steps.pkl", pendulums())
        assert_close(load(name)(OBS), predict(algorithm.load(name), own.normalize_obs(OBS)))
    assert "not saved together" not in caplog.text
    Path("rl_model_vecnormalize_16_steps.pkl").unlink()
    with pytest.raises(InputError, match="normalizer="):
        load("rl_model_16_steps.zip")


@BOTH
def test_an_earlier_checkpoint_takes_its_runs_last_statistics_and_says_so(algorithm, caplog):
    model, env, _ = run(algorithm, callback=CheckpointCallback(20, "."))
    Path("rl_model_20_steps.zip").rename("best_model.zip")
    model.save("final.zip")
    env.save("vecnormalize.pkl")
    expected = predict(algorithm.load("best_model.zip"), env.normalize_obs(OBS))
    assert_close(load("best_model.zip")(OBS), expected)
    assert "not saved together" in caplog.text


@BOTH
@pytest.mark.parametrize("frozen", [True, False])
def test_statistics_that_were_saved_after_an_evaluation(algorithm, frozen):
    model, env, _ = run(algorithm)
    env.training = not frozen
    evaluate_policy(model, env, 1)
    env.save("vecnormalize.pkl")
    for policy in zipped_and_live(model):
        assert_close(policy(OBS), predict(model, env.normalize_obs(OBS)))


@BOTH
@pytest.mark.parametrize("name", ["vecnormalize.pkl", "model_vecnormalize.pkl"])
@pytest.mark.parametrize("steps", [16, 32, 48])
def test_statistics_that_another_run_wrote_are_not_taken(algorithm, name, steps):
    run(algorithm)[0].save("model.zip")
    run(algorithm, seed=1, steps=steps)[1].save(name)
    with pytest.raises(InputError, match="normalizer="):
        load("model.zip")


@BOTH
def test_naming_another_runs_statistics_does_not_make_them_its_own(algorithm):
    model = run(algorithm)[0]
    model.save("model.zip")
    run(algorithm, seed=1)[1].save("other.pkl")
    for source in ("model.zip", model):
        with pytest.raises(InputError, match=r"not trained with other\.pkl"):
            load(source, normalizer="other.pkl")


@BOTH
def test_a_raw_model_beside_another_models_statistics_runs_raw(algorithm):
    owner, env, expected = run(algorithm, copies=4)
    owner.save("owner.zip")
    env.save("vecnormalize.pkl")
    raw = model_of(algorithm, pendulums(), seed=1).learn(32)
    raw.save("raw.zip")
    assert_close(load("owner.zip")(OBS), expected)
    assert_close(load("raw.zip")(OBS), predict(raw, OBS))
    with pytest.raises(InputError, match="not trained with"):
        load("raw.zip", normalizer="vecnormalize.pkl")


@pytest.mark.parametrize("algorithm", [PPO, SAC, DQN])
def test_lost_statistics_stop_the_load(algorithm):
    def unbounded():
        return Anything(
            spaces.Box(-np.inf, np.inf, (3,)), *[spaces.Discrete(2)] * (algorithm is DQN)
        )

    env = VecNormalize(DummyVecEnv([unbounded] * 5), clip_obs=1.7)
    model = model_of(algorithm, env).learn(40)
    model.save("model.zip")
    for source in ("model.zip", algorithm.load("model.zip")):
        with pytest.raises(InputError, match="normalizer="):
            load(source)
    assert_close(load("model.zip", normalizer="none")(OBS), predict(model, OBS))
    assert_close(load(model)(OBS), predict(model, env.normalize_obs(OBS)))


def test_a_sign_of_a_normaliser_that_proves_nothing_is_noted():
    def shifted():
        env = gymnasium.make("Pendulum-v1")
        return TransformObservation(env, lambda obs: obs + 3, env.observation_space)

    model_of(PPO, shifted()).learn(16).save("shifted.zip")
    model_of(SAC, Clock()).learn(14).save("just_reset.zip")
    model_of(SAC, Clock()).learn(20).save("plain.zip")
    assert "outside its bounds" in load("shifted.zip").info.notes[0]
    assert "far from the one before" in load("just_reset.zip").info.notes[0]
    assert not load("plain.zip").info.notes


def test_statistics_of_rewards_alone_leave_observations_raw():
    for algorithm in (PPO, SAC):
        model, env, expected = run(algorithm, norm_obs=False)
        env.save("vecnormalize.pkl")
        assert_close(zipped_and_live(model)[0](OBS), expected)
    Path("vecnormalize.pkl").unlink()
    assert_close(load("model.zip")(OBS), expected)


def test_a_live_model_whose_environment_hides_or_lacks_its_statistics():
    wrapped = model_of(PPO, NormalizeObservation(gymnasium.make("Pendulum-v1")))
    run(PPO)[0].save("model.zip")
    for model in (wrapped, PPO.load("model.zip", VecNormalize(pendulums()))):
        with pytest.raises(InputError, match="normalizer="):
            load(model)


def test_a_zoo_config_that_normalises_needs_its_statistics():
    model_of(SAC, Anything()).save("model.zip")
    Path("config.yml").write_text("policy: MlpPolicy\nnormalize: true\n")
    with pytest.raises(InputError, match=r"config\.yml"):
        load("model.zip")


@BOTH
def test_frames_are_normalised_one_by_one_and_padding_stays_zero(algorithm):
    inner = VecNormalize(pendulums())
    stacked = VecFrameStack(inner, 3)
    model = model_of(algorithm, stacked)
    # Stable-Baselines3's replay buffer cannot hold frames that are stacked after the normaliser.
    model.learn(32 * (algorithm is PPO))
    inner.save("vecnormalize.pkl")
    for padding in range(3):
        blank = [np.zeros_like(OBS)] * padding
        frames = [OBS * (1 + age) for age in range(3 - padding)]
        expected = predict(model, np.hstack(blank + [inner.normalize_obs(f) for f in frames]))
        for policy in zipped_and_live(model):
            assert_close(policy(np.hstack(blank + frames)), expected)


def test_statistics_of_a_narrower_task_are_not_taken_for_a_stack():
    model_of(PPO, Anything(spaces.Box(-1, 1, (6,)))).save("model.zip")
    run(PPO)[1].save("other.pkl")
    with pytest.raises(InputError, match=r"shape \(6,\)"):
        load("model.zip", normalizer="other.pkl")


def test_only_the_chosen_keys_of_a_dict_are_normalised():
    space = spaces.Dict(goal=VECTOR, state=VECTOR)
    env = VecNormalize(DummyVecEnv([lambda: Anything(space)]), norm_obs_keys=["state"], clip_obs=1)
    model, obs = model_of(PPO, env, "MultiInputPolicy").learn(16), samples(space)
    env.save("vecnormalize.pkl")
    for policy in zipped_and_live(model):
        assert_close(policy(obs), predict(model, env.normalize_obs(obs)))
