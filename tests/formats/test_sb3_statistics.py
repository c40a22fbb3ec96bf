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

from hookedmesa import InputError, evaluate, export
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


def pendulums(copies=1):
    return make_vec_env(lambda: gymnasium.make("Pendulum-v1", max_episode_steps=14), copies)


def unsettled():
    """A raw model, whose last observations do not show that it is."""
    return model_of(SAC, Anything(spaces.Box(-9, 9, (3,)))).learn(20)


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
    assert "steps after" not in caplog.text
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
    assert "steps after the model" in caplog.text


def test_statistics_that_an_earlier_run_left_are_not_given_to_an_unsettled_zip():
    model, env, _ = run(SAC)
    evaluate_policy(model, env, 1)
    env.save("vecnormalize.pkl")
    unsettled().save("model.zip")
    with pytest.raises(InputError, match="not clear"):
        load("model.zip")


@BOTH
@pytest.mark.parametrize("frozen", [True, False])
def test_statistics_that_were_saved_after_an_evaluation(algorithm, frozen):
    model, env, _ = run(algorithm, copies=4)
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
    raw = model_of(algorithm, pendulums(4), seed=1).learn(32)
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


def unbounded(dtype):
    return Anything(spaces.Box(-np.inf, np.inf, (3,), dtype))


@BOTH
@pytest.mark.parametrize(("dtype", "copies"), [(np.float64, 1), (np.float32, 4)])
def test_a_zip_that_settles_it_runs_quietly_or_stops(algorithm, dtype, copies):
    def saved(wrap):
        env = wrap(DummyVecEnv([lambda: unbounded(dtype)] * copies))
        model_of(algorithm, env).learn(16).save("model.zip")
        return "model.zip"

    assert not load(saved(lambda env: env)).info.notes
    with pytest.raises(InputError, match="trained under VecNormalize"):
        load(saved(VecNormalize))


def test_a_value_that_a_step_left_alone_shows_raw_observations():
    def with_a_flag(obs):
        return np.float32([*obs[:2], 1])

    env = TransformObservation(unbounded(np.float32), with_a_flag, None)
    model_of(SAC, env).learn(8).save("model.zip")
    assert not load("model.zip").info.notes


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_a_zip_that_cannot_settle_it_says_so_until_it_is_told(wrap):
    model_of(SAC, wrap(DummyVecEnv([lambda: unbounded(np.float32)]))).learn(8).save("model.zip")
    [note] = load("model.zip").info.notes
    assert "normalizer=FILE" in note
    assert not load("model.zip", normalizer="none").info.notes
    Path("config.yml").write_text("policy: MlpPolicy\n")
    assert not load("model.zip").info.notes


def test_an_unsettled_zip_asks_about_statistics_unless_they_are_named_for_another():
    owner, env, _ = run(PPO)
    owner.save("ppo.zip")
    env.save("ppo_vecnormalize.pkl")
    model = unsettled()
    model.save("sac.zip")
    assert_close(load("sac.zip")(OBS), predict(model, OBS))
    env.save("vecnormalize.pkl")
    with pytest.raises(InputError, match="not clear"):
        load("sac.zip")


def test_float32_on_a_float64_task_is_the_trace_of_normalize_observation():
    model_of(PPO, NormalizeObservation(unbounded(np.float64))).learn(16).save("model.zip")
    options = {"env": lambda: unbounded(np.float64), "seeds": 1, "max_steps": 2, "jobs": 1}
    with pytest.raises(InputError, match="NormalizeObservation"):
        evaluate("model.zip", **options)
    assert evaluate(load("model.zip", normalizer="none"), **options).readouts["steps"][0] == 2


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


class Silent(gymnasium.Env):
    """Only every fifth observation is not all zeros. The reward is the action."""

    observation_space, action_space = spaces.Box(-9, 9, (2,)), spaces.Box(-9, 9, (1,))

    def reset(self, seed=None, options=None):
        self.time = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.time += 1
        obs = np.float32([1, 3]) * (self.time % 5 == 0)
        return obs, float(action[0]), self.time == 12, False, {}


def test_real_frames_of_zeros_are_not_taken_for_padding():
    inner = VecNormalize(DummyVecEnv([Silent]), norm_reward=False)
    stacked = VecFrameStack(inner, 3)
    model = model_of(PPO, stacked).learn(32)
    model.save("model.zip")
    inner.save("vecnormalize.pkl")
    inner.training = False
    [expected], _ = evaluate_policy(model, stacked, 1, return_episode_rewards=True, warn=False)
    options = {"env": Silent, "frame_stack": 3, "seeds": 2, "jobs": 1}
    for name in ("stored.safetensors", "stored.onnx"):
        export("model.zip", name, **options)
    for name in ("model.zip", "stored.safetensors", "stored.onnx"):
        assert_close(evaluate(name, **options).readouts["return"][0], expected)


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


def test_a_stack_of_normalised_dicts_has_a_value():
    space = spaces.Dict({"a": VECTOR, "b": VECTOR})
    env = VecFrameStack(VecNormalize(DummyVecEnv([lambda: Anything(space)])), 2)
    model = model_of(PPO, env, "MultiInputPolicy")
    env.reset()
    first = env.get_original_obs()
    env.step(np.zeros((1, 2)))
    frames = [first, env.get_original_obs()]
    raw, seen = (
        {key: np.hstack([each[key] for each in stack]) for key in space}
        for stack in (frames, list(map(env.normalize_obs, frames)))
    )
    values = model.policy.predict_values(model.policy.obs_to_tensor(seen)[0])
    assert_close(load(model).step(raw, None).value, values)
