"""Gymnasium's and Stable-Baselines3's batches, and one with the habits of GPU simulators."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from hookedmesa import (
    BatchedEnvironment,
    HookedMesaPolicy,
    InputError,
    Trial,
    diff,
    evaluate,
    failures,
    repair,
    report,
    rollout,
    stress,
)
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.endings import play
from hookedmesa.policy.heads import ActionHead
from tests.envs.test_readouts_and_limits import TwoTrials, five_steps
from tests.helpers import cli_json
from tests.simulators.checks import (
    assert_diff_finds_the_region,
    assert_equals_own_loop,
    first_returns,
    linear,
)

WOBBLER = linear([[0, 0, 0, 0], [0, 0, 1, 0]], "argmax")
HOMING = linear([[-1, -1, 0]], "identity")


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=40)


class Sleds(gymnasium.Env):
    """One global seed, buffers that are refilled, dict observations, and rows that start again."""

    num_envs, max_episode_length = 32, 25
    single_action_space = spaces.Box(-np.inf, np.inf, (1,))
    single_observation_space = spaces.Dict(
        policy=spaces.Box(-np.inf, np.inf, (3,)), critic=spaces.Box(-np.inf, np.inf, (1,))
    )
    action_space = spaces.Box(-np.inf, np.inf, (32, 1))

    def __init__(self, noise=0.0, order=(0, 1, 2)):
        self.noise, self.order, self.state = noise, list(order), torch.zeros(32, 3)
        self.clock, self.reward = torch.zeros(32), torch.zeros(32)
        self.obs = {"policy": torch.zeros(32, 3), "critic": self.clock[:, None]}

    def _restart(self, rows):
        self.state[rows], self.clock[rows] = 2 * torch.rand(int(rows.sum()), 3) - 1, 0
        self.obs["policy"].copy_(self.state[:, self.order])

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            torch.manual_seed(seed)
        self._restart(torch.ones(32, dtype=torch.bool))
        return self.obs, {}

    def step(self, action):
        self.state[:, 1] += 0.4 * action[:, 0].clamp(-2, 2) + self.noise * torch.randn(32)
        self.state[:, 0] += 0.3 * self.state[:, 1]
        self.clock += 1
        fell, late = self.state[:, 0].abs() > 1.5, self.clock >= 25
        self.reward.copy_(1.5 - self.state[:, 0].abs())
        info = {"speed": self.state[:, 1].clone(), "log": {"mean": self.reward.mean()}}
        self._restart(fell | late)
        return self.obs, self.reward, fell, late, info


class ForRslRl:
    num_envs, num_actions, max_episode_length = 32, 1, 25

    def __init__(self):
        self.env, self.seed = Sleds(), torch.manual_seed

    def reset(self):
        return self.env.reset()

    def get_observations(self):
        return self.env.obs

    def step(self, action):
        obs, reward, fell, late, _ = self.env.step(action)
        return obs, reward, (fell | late).long(), {"time_outs": late}


def baselines_batch():
    from stable_baselines3.common.vec_env import DummyVecEnv

    return DummyVecEnv([cartpole] * 5)


@pytest.mark.parametrize("mode", [*AutoresetMode, "baselines"])
def test_a_batch_of_gymnasium_tasks_gives_their_own_episodes(mode):
    """Seeds are spread over several resets, and the last observation is no next episode's."""
    batch = baselines_batch() if mode == "baselines" else None
    batch, seeds = batch or SyncVectorEnv([cartpole] * 5, autoreset_mode=mode), range(9993, 10009)
    own, plain = (
        play([Arm(WOBBLER)], Trial.of(env=env, seeds=seeds), "", sees_last=True)[0]
        for env in (batch, cartpole)
    )
    assert 0 < plain.timed_out.sum() < len(seeds) and (own.timed_out == plain.timed_out).all()
    assert (own.steps == plain.steps).all() and own.last.obs.equal(plain.last.obs)


def test_gymnasiums_own_vector_cartpole():
    env = gymnasium.make_vec("CartPole-v1", 8)
    obs = [env.reset(seed=10000)[0]]

    def step():
        obs[0], reward, fell, late, _ = env.step(WOBBLER(torch.tensor(obs[0])).numpy())
        return reward, fell | late

    assert_equals_own_loop(WOBBLER, first_returns(step, 500), env=env)


@pytest.mark.parametrize("kind", [Sleds, ForRslRl])
def test_a_torch_simulator_equals_its_own_loop(kind):
    env, careless = Sleds(), linear([[-0.3, -0.1, 0]], "identity")
    obs, _ = env.reset(seed=10000)

    def step():
        _, reward, fell, late, _ = env.step(careless(obs["policy"]).detach())
        return reward, fell | late

    assert_equals_own_loop(careless, first_returns(step, 25), env=kind())
    assert rollout(careless, 32, env=kind()).observations[:, :2, 0].diff().any()


@pytest.mark.slow
def test_diff_finds_a_planted_region():
    def act(obs):
        return [-obs[0] - obs[1]]

    assert_diff_finds_the_region(act, lambda obs: [1.0], 2, 0.4, env=Sleds(), seeds=32)


@pytest.mark.slow
def test_failures_repair_and_stress_run_on_it(tmp_path):
    tempted, options = linear([[-1, -1, 2.2]], "identity"), {"env": Sleds(), "seeds": 32}
    found = failures(tempted, budget=8000, **options)
    assert "channel 0" in found.sentence and found.monitor is not None
    found.save(tmp_path / "run")
    assert "last observation" in report(tmp_path / "run").read_text(encoding="utf-8")
    mended = repair(tempted, budget=20_000, **options)
    assert [edit.get("channel") for edit in mended.edits] == [2]
    assert stress(HOMING, changes="action-delay", **options).changes[0].breaks_at in (1, 2, 3)


def test_two_batched_places_are_compared():
    found = diff(HOMING, env=Sleds(), other_env=Sleds(order=(2, 1, 0)), seeds=32).to_dict()
    assert found["findings"][0]["channels"] == [0, 2] and found["findings"][0]["confirmed"]


def test_noise_that_other_rows_shift_is_not_called_paired():
    result = evaluate([HOMING, HOMING], env=Sleds(noise=0.05), seeds=32)
    assert "does not repeat" in str(result)


def test_entries_of_info_are_readouts_and_failures():
    options = {"env": Sleds(), "seeds": 32, "max_steps": 3}
    run = rollout(HOMING, 32, env=Sleds(), max_steps=4, info_readouts=["speed:max"])
    own = evaluate(HOMING, info_readouts=["speed:max"], **options).readouts["speed_max"]
    whole = run.alive.all(dim=1).numpy()
    np.testing.assert_allclose(own[whole], run.observations[whole, 1:, 1].amax(dim=1), 1e-6)
    assert 0.2 < failures(HOMING, failure="speed>0", budget=2000, **options).rate < 0.8
    with pytest.raises(InputError, match="No episode's info had 'sped'"):
        evaluate(HOMING, info_readouts=["sped:sum"], **options)


def test_a_cost_that_only_the_second_agent_pays_is_not_called_missing():
    class Fined(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"fine": 1.0} if action else {}

    env = gymnasium.vector.SyncVectorEnv([lambda: Fined(gymnasium.make("CartPole-v1"))] * 4)
    options = {"env": env, "seeds": 4, "max_steps": 3, "info_readouts": ["fine:sum"]}
    result = evaluate([lambda obs: 0, lambda obs: 1], **options)
    assert [own.readouts["fine_sum"].mean() for own in result.each] == [0, 3]


def test_the_command_takes_a_function_that_makes_one_and_calls_it_once(tmp_path, monkeypatch):
    source = "from tests.simulators.test_batched import Sleds\nmade = []\n"
    source += "def make(**own):\n    made.append(Sleds(**own))\n    return made[-1]\n"
    (tmp_path / "sleds.py").write_text(source + "def act(obs):\n    return [-obs[0] - obs[1]]\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = cli_json("eval", "sleds:act", "--env", "sleds:make", "--env-kwargs", "order=[0,1,2]")
    assert len(__import__("sleds").made) == 1 and "Sleds" in str(found)


def test_what_would_give_a_wrong_number_is_refused():
    from stable_baselines3.common.vec_env import VecNormalize

    normalised = gymnasium.wrappers.vector.NormalizeObservation(SyncVectorEnv([cartpole]))
    for env in (normalised, VecNormalize(baselines_batch())):
        with pytest.raises(InputError, match="Pass it without that"):
            evaluate(WOBBLER, env=env)
    with pytest.raises(InputError, match="taken as it is, without frame_stack"):
        evaluate(HOMING, env=Sleds(), frame_stack=2)
    with pytest.raises(InputError, match="Did you mean 'critic'"):
        BatchedEnvironment(Sleds(), observe="critc")
    with pytest.raises(InputError, match="Unknown simulator 'isaac'"):
        evaluate(HOMING, env="Ant", simulator="isaac")


@pytest.mark.parametrize("kind", ["gymnasium", "baselines"])
def test_the_wrappers_of_each_row_are_checked_too(kind):
    from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
    from stable_baselines3.common.vec_env import DummyVecEnv

    for wrapper, message in [
        (gymnasium.wrappers.NormalizeObservation, "inside NormalizeObservation"),
        (gymnasium.wrappers.NormalizeReward, "inside NormalizeReward"),
        (ClipRewardEnv, "game's score"),
        (EpisodicLifeEnv, "game's score"),
    ]:
        makers = [lambda wrapper=wrapper: gymnasium.wrappers.TimeLimit(wrapper(cartpole()), 9)]
        with pytest.raises(InputError, match=message):
            BatchedEnvironment((SyncVectorEnv if kind == "gymnasium" else DummyVecEnv)(makers))


def test_ales_own_batch_must_pay_the_score():
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    with pytest.raises(InputError, match="reward_clipping=False"):
        BatchedEnvironment(gymnasium.make_vec("ALE/Pong-v5", 1))
    assert BatchedEnvironment(gymnasium.make_vec("ALE/Pong-v5", 1, reward_clipping=False))


def test_a_policy_that_keeps_to_masks_is_not_run_without_them():
    masked = HookedMesaPolicy(WOBBLER.net, head=ActionHead("argmax", masked=True))
    with pytest.raises(InputError, match="trained with action masks"):
        evaluate(masked, env=SyncVectorEnv([cartpole] * 2), seeds=2)


def test_an_entry_of_info_counts_only_for_the_rows_that_have_it():
    env = gymnasium.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([cartpole] * 4))
    found = evaluate(WOBBLER, env=env, seeds=4, info_readouts=["episode.l:min"])
    assert found.readouts["episode_l_min"].tolist() == found.readouts["steps"].tolist()


def test_a_clock_in_info_does_not_undo_pairing():
    class Timed(Sleds):
        resets = 0

        def reset(self, **options):
            self.resets += 1
            return super().reset(**options)

        def step(self, action):
            return *super().step(action)[:4], {"seconds": np.full(32, 1.0 + (self.resets == 1))}

    assert "does not repeat" not in str(evaluate(HOMING, env=Timed(), seeds=4))


def test_rows_may_outlast_the_time_limit_within_their_wrappers():
    options = {"env": SyncVectorEnv([lambda: TwoTrials(five_steps())] * 2), "seeds": 2}
    assert "cut at 5 steps" in evaluate(HOMING, **options).run.notes[0]
    assert evaluate(HOMING, max_steps=20, **options).readouts["steps"].tolist() == [10, 10]


def test_a_missing_library_names_its_install_command(monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, "gymnax", None)
    with pytest.raises(InputError, match=r'pip install "hookedmesa\[gymnax\]"'):
        evaluate(WOBBLER, env="CartPole-v1", simulator="gymnax")
