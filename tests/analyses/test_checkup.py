"""`checkup` and its callback: what they log, and that training goes on as it would have."""

import random
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import EveryNTimesteps
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, configure
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from hookedmesa import HookedMesaPolicy, InputError, checkup
from hookedmesa.sb3 import CheckupCallback
from tests.analyses.test_gate import Ledge

SHORT = {"env": "CartPole-v1", "max_steps": 40, "seeds": 32, "explain": False}
LEFT, RIGHT = "failure_modes/pole_angle_low", "failure_modes/pole_angle_high"


def cartpole(weights, bias=0.0):
    net = nn.Linear(4, 2)
    net.weight.data, net.bias.data = torch.tensor([[0.0] * 4, weights]), torch.tensor([0.0, bias])
    return HookedMesaPolicy(net, head="argmax")


def run_of(policies, **options):
    found = [None]
    for step, policy in enumerate(policies):
        found.append(checkup(policy, step, found[-1], **options))
    return found[1:]


def test_keys_stay_and_a_drop_is_told_once():
    sound, left, right = cartpole([0.0, 0, 3, 1]), cartpole([0.0] * 4, 1), cartpole([0.0] * 4, -1)
    found = run_of([left, sound, right, right, sound, left], **SHORT)
    assert [each.scalars[LEFT] for each in found] == [1, 0, 0, 0, 0, 1]
    assert [each.scalars.get(RIGHT) for each in found] == [None, None, 1, 1, 0, 0]
    assert [each.scalars["checkup/failure_rate"] for each in found] == [1, 0, 1, 1, 0, 1]
    assert [each.scalars["checkup/drop"] for each in found] == [0, 0, 1, 0, 0, 1]
    assert "real drop: step 2 is" in found[2].sentence and "than step 1" in found[2].sentence
    assert "the pole falls to the right" in found[2].drop.sentence
    assert min(found[2].drop.episodes["seed"]) == 10032


def test_an_earlier_rule_names_a_single_failure():
    first = checkup(cartpole([0.0] * 4, 1), 0, **SHORT)
    seen = [gymnasium.make("CartPole-v1").reset(seed=seed)[0][0] for seed in range(10000, 10032)]

    class FailsOnce:
        start = None

        def act(self, obs):
            self.start = obs[0] if self.start is None else self.start
            return int(self.start == max(seen) or 3 * obs[2] + obs[3] > 0)

    scalars = checkup(FailsOnce, 1, first, **SHORT).scalars
    assert (scalars[LEFT], scalars["failure_modes/other"]) == (1 / 32, 0)


def test_a_function_is_kept_as_it_was():
    action = [0.0]

    def policy(obs):
        return action

    options = {"env": Ledge, "seeds": 32, "explain": False}
    first = checkup(policy, 0, **options)
    action[0] = -1.0
    assert checkup(policy, 1, first, **options).drop.loss.value == 10


SHARED = [0.0]


def reads_a_global(obs):
    return SHARED


def test_a_policy_that_cannot_be_kept_is_said_to_be(monkeypatch):
    first = checkup(reads_a_global, 0, env=Ledge, seeds=16)
    monkeypatch.setitem(globals(), "SHARED", [-1.0])
    assert (
        "could not be confirmed" in checkup(reads_a_global, 1, first, env=Ledge, seeds=16).sentence
    )


@pytest.mark.slow
def test_luck_among_many_checkups_is_no_drop():
    def falling_in(start, share):
        return lambda obs: [-1.0 if (obs[0] - start) % 1 < share else 0.0]

    equals = [falling_in(start, 0.4) for start in np.random.default_rng(0).random(60)]
    *level, last = run_of([*equals, falling_in(0, 0.9)], env=Ledge, seeds=24, explain=False)
    assert level[-1]._memory.tests > 1 and not any(each.drop for each in level)
    assert last.drop


class Rows(KVWriter):
    def __init__(self):
        self.own, self.ours = [], []

    def write(self, key_values, key_excluded, step=0):
        row = {k: v for k, v in key_values.items() if k not in ("time/fps", "time/time_elapsed")}
        (self.ours if "checkup/return" in row else self.own).append((step, row))


class Jittery(gymnasium.Wrapper):
    """As many a user's environment does, it draws from the global streams."""

    def reset(self, **options):
        random.random(), np.random.rand(), torch.rand(1)
        return super().reset(**options)


def trained(algorithm, task, settings, callback):
    env = VecNormalize(make_vec_env(task, 2, seed=0))
    model = algorithm("MlpPolicy", env, seed=0, device="cpu", **settings)
    logger, rows = configure(None, ["stdout"]), Rows()
    logger.output_formats.append(rows)
    model.set_logger(logger)
    model.learn(512, callback, log_interval=1)
    state = [
        *model.policy.state_dict().values(),
        *(env.obs_rms.mean, env.obs_rms.var, env.obs_rms.count, env.ret_rms.var, env.old_obs),
        *(torch.get_rng_state(), np.random.get_state()[1], np.random.rand(), random.random()),
        *(torch.get_num_threads(), torch.is_grad_enabled(), env.training),
        [module.training for module in model.policy.modules()],
    ]
    return [np.asarray(each).tobytes() for each in state], rows


OFF_POLICY = {"learning_starts": 64, "train_freq": 8, "batch_size": 16}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "task", "settings"),
    [
        (PPO, "Pendulum-v1", {"n_steps": 64, "n_epochs": 2, "use_sde": True}),
        (PPO, "CartPole-v1", {"n_steps": 64, "n_epochs": 2}),
        (SAC, "Pendulum-v1", OFF_POLICY | {"use_sde": True, "policy_kwargs": {"net_arch": [16]}}),
        (DQN, "CartPole-v1", OFF_POLICY | {"learning_rate": 0.02}),
    ],
)
def test_training_is_the_same_bit_for_bit(algorithm, task, settings):
    def env():
        return Jittery(gymnasium.make(task))

    callback = CheckupCallback(env, 128, seeds=8, max_steps=30, tolerance=0, budget=32)
    state, rows = trained(algorithm, task, settings, None)
    watched_state, watched = trained(algorithm, task, settings, callback)
    assert watched_state == state
    assert rows.own and repr(watched.own) == repr(rows.own)
    assert [step for step, _ in watched.ours] == [0, 128, 256, 384, 512]


@pytest.mark.slow
def test_the_callback_explains_a_drop_and_outlives_a_broken_checkup(caplog, monkeypatch):
    monkeypatch.setattr("os.fork", None)
    model = PPO(
        "MlpPolicy", "CartPole-v1", n_steps=64, learning_rate=0, policy_kwargs={"net_arch": []}
    )
    model.set_logger(configure("log", ["csv", "stdout"]))
    callback = CheckupCallback("CartPole-v1", 10**6, seeds=32, max_steps=30)
    for weights in ([0.0, 0, 3, 1], [0.0, 0, -3, -1]):
        model.policy.action_net.weight.data = torch.tensor([[0.0] * 4, weights])
        model.learn(64, callback, reset_num_timesteps=False)
    assert [*callback.drops] == [128] and callback.drops[128].explanation.found
    assert "That is a real drop: step 128 is" in caplog.text
    callback.options["env"] = "Pendulum-v1"
    model.learn(64, callback, reset_num_timesteps=False)
    assert "There is no checkup at step 192" in caplog.text
    with pytest.raises(InputError):
        model.learn(64, CheckupCallback("Pendulum-v1"))


@pytest.mark.slow
def test_as_a_child_it_runs_when_it_is_called():
    callback = CheckupCallback("CartPole-v1", seeds=4, max_steps=10)
    PPO("MlpPolicy", "CartPole-v1", n_steps=64).learn(64, EveryNTimesteps(50, callback))
    assert callback.last.step == 50


@pytest.mark.slow
def test_only_the_callback_imports_stable_baselines():
    code = "import sys; from hookedmesa import *; assert 'stable_baselines3' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


class EndsItself(gymnasium.Env):
    """It pays for each step, and terminates after 12, or sooner where the action is too low."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.steps, self.weak_at = 0, 2 + seed % 5
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        ends = self.steps == 12 or (self.steps == self.weak_at and action[0] < 0.1)
        return np.zeros(1, np.float32), 1.0, bool(ends), False, {}


def test_reaching_the_tasks_own_end_is_no_failure_though_the_first_policy_never_did():
    weak, sound = lambda obs: [0.0], lambda obs: [1.0]
    found = run_of([weak, sound, weak], env=EndsItself, seeds=16, explain=False)
    assert [each.scalars["checkup/failure_rate"] for each in found] == [1, 0, 1]


def test_a_drop_that_the_budget_cannot_settle_is_told():
    options = {"env": Ledge, "env_kwargs": {"fall": 100}, "seeds": 8, "budget": 16}
    _, later = run_of([lambda obs: [1.0], lambda obs: [-0.5]], **options)
    assert later.drop is None and "may be a drop from step 0" in later.sentence


@pytest.mark.slow
def test_steps_count_on_when_learn_begins_again():
    model = PPO("MlpPolicy", "CartPole-v1", n_steps=64, n_epochs=1)
    callback = CheckupCallback("CartPole-v1", seeds=4, max_steps=10)
    for total in (64, 128, 192):
        model.learn(64, callback)
        assert callback.last.step == total
