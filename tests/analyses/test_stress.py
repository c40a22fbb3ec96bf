"""`stress`, on tasks whose breaking points are known."""

import json
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from typer.testing import CliRunner

from hookedmesa import (
    Arm,
    Batch,
    Environment,
    Gaussian,
    InputError,
    Moment,
    Trial,
    rollout,
    stress,
    sweep,
)
from hookedmesa.analyses.stress.changes import catalogue, with_changes
from hookedmesa.analyses.stress.conditions import Conditions, Setting, changed
from hookedmesa.episodes.rollout import record
from hookedmesa.formats.sources import load_agent
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa_cli.main import app


class Echoes(Batch):
    """It pays 1 while the first action is near the second channel, and ends when that is lost."""

    def __init__(self, seeds):
        self.limit = np.array([np.random.default_rng(seed).uniform(0.2, 0.4) for seed in seeds])
        self.error = np.zeros(len(seeds))

    def observe(self):
        return np.stack([self.limit, np.full_like(self.limit, 0.5), self.error], axis=1)

    def step(self, action):
        self.error = action[:, 0] - 0.5
        lost = np.abs(self.error) > self.limit
        return 1.0 - lost, lost

    def keep(self, rows):
        self.limit, self.error = self.limit[rows], self.error[rows]


class Echo(Environment):
    observation_space, action_space = Box(-9, 9, (3,)), Box(-2, 2, (2,))
    max_steps, channel_names = 4, ("limit", "target", "error")

    def start(self, seeds, device):
        return Echoes(seeds)


def follower(gain=1.0):
    net = torch.nn.Linear(3, 2)
    net.weight.data, net.bias.data = torch.zeros(2, 3), torch.tensor([0.5 - 0.5 * gain, 0])
    net.weight.data[0, 1] = gain
    return HookedMesaPolicy(torch.nn.Sequential(net), head="identity")


def test_the_interval_holds_the_known_breaking_point_and_names_its_channel():
    result = stress(follower(), env=Echo(), changes="observation-bias=0:1,observation-delay")
    bias, delay = result.to_dict()["changes"]
    # A fifth of the limits lie below 0.24.
    assert 0.18 < bias["breaks_at_low"] <= 0.24 <= bias["breaks_at_high"] < 0.32
    assert (bias["name"], bias["carried_by"]) == ("observation-bias", [1])
    assert "error" in bias["failure"]["modes"][0]["condition"]
    assert result.sentence.startswith("The weakest spot of") and "target" in result.sentence
    assert delay["breaks_at"] is None and delay["carried_by"] == []


def test_the_policy_that_survives_more_is_named_and_twins_tie():
    options = {"env": Echo(), "changes": "observation-bias=0:1", "seeds": 64}
    unlike = stress([follower(1.0), follower(0.4)], **options)
    assert unlike.to_dict()["survives_more"] == {"observation-bias": list(unlike.unchanged)[1]}
    assert stress([follower(), follower()], **options).sentence.startswith("No policy clearly")


@pytest.mark.slow
def test_a_map_shows_sizes_that_break_only_together(tmp_path):
    result = stress(follower(), env=Echo(), cross="observation-bias=0:1,action-gain=1:3", seeds=32)
    assert "though each size holds alone" in " ".join(str(result).split())
    result.save(tmp_path / "run")
    assert {"map.png", "curves.png"} <= {each.name for each in tmp_path.glob("run/reports/*")}


def test_a_range_that_begins_beyond_the_break_bounds_it_only_by_no_change():
    result = stress(
        [follower(), follower()], env=Echo(), changes="observation-bias=0.6:1", seeds=32
    )
    assert result.sentence.startswith("No policy clearly")
    found = result.to_dict()["changes"][0]
    assert (found["breaks_at_low"], found["breaks_at_high"]) == (0, 0.6)


def test_a_single_size_in_doubt_is_not_said_to_hold():
    result = stress(
        follower(), env=Echo(), changes="observation-bias=0.235", tolerance=0.3, seeds=16
    )
    assert result.changes[0].breaks_at is None and "More seeds are needed" in result.sentence


def test_a_map_of_ranges_that_leave_out_no_change_still_tries_each_size_alone():
    ranges = "observation-bias=0.18:0.19,action-gain=1.36:1.38"
    result = stress(follower(), env=Echo(), cross=ranges, seeds=32)
    assert "though each size holds alone" in " ".join(str(result).split())


class Screen(gymnasium.Env):
    """It shows the step's number, and pays the action that it was sent."""

    observation_space = Dict(image=Box(0, 255, (12, 12, 3), np.uint8), step=Discrete(9))
    action_space = Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number = 0
        return self.seen(), {}

    def seen(self):
        return {"image": np.full((12, 12, 3), 250 + self.number, np.uint8), "step": self.number}

    def step(self, action):
        self.number += 1
        return self.seen(), float(action), self.number == 4, False, {}


def on_screen(changes, seeds=(0,)):
    trial = with_changes(Trial.of(env=Screen), changes)
    return rollout(lambda obs: 1 + obs["step"] % 3, seeds, env=trial.env)


def test_images_and_discrete_actions_change_where_that_makes_sense():
    assert on_screen("action-delay=2").rewards.tolist() == [[1, 1, 1, 2]]
    assert on_screen("observation-delay=1").observations["step"].flatten().tolist() == [0, 0, 1, 2]
    biased = on_screen("observation-bias=4").observations
    assert biased["image"][0, :, 0, 0, 0].tolist() == [254, 255, 255, 255]
    assert biased["step"].flatten().tolist() == [0, 1, 2, 3]
    noisy = on_screen("action-noise=1", range(8)).rewards
    assert set(noisy[:, 0].tolist()) == {1, 2, 3}
    assert on_screen("action-noise=1", [5]).rewards[0].equal(noisy[5])
    known = catalogue(Trial.of(env=Screen))
    assert known["action-gain"] == "actions are discrete" and "MuJoCo" in known["mass"]


def test_a_change_of_no_size_is_the_unchanged_episode_also_when_actions_are_drawn():
    policy = HookedMesaPolicy(follower().net, head="identity", distribution=Gaussian([-2.0, 0.0]))
    trial, conditions = Trial.of(env=Echo(), seeds=16, sample=True), Conditions()
    seeds = conditions.seeds((Setting("action-gain", 1.0),), trial.seeds)
    there = replace(trial, env=changed(trial.env, conditions), seeds=seeds)
    returns = [sweep(policy, [[]], each)[0]["return"] for each in (trial, there)]
    assert returns[0].tolist() == returns[1].tolist() and np.ptp(returns[0]) > 0


def test_the_shadow_fields_sensors_and_changes_come_through_the_same_door():
    result = stress("hand-coded", changes="noisy-field,reward", tolerance=0.05, seeds=8)
    assert {each.name: each.breaks_at for each in result.changes} == {
        "noisy-field": 1,
        "reward": None,
    }


def swing(obs):
    return [0.5, -0.3, 0.2]


def test_a_changed_model_equals_a_plain_loops_and_reaches_no_other_episode():
    mujoco = pytest.importorskip("mujoco")
    plain = Trial.of(env="Hopper-v5", seeds=2, max_steps=12)
    [before] = sweep(swing, [[]], plain)
    env = gymnasium.make("Hopper-v5")
    env.reset(seed=plain.seeds[0])
    model = env.unwrapped.model
    model.body_mass[1] *= 2
    model.body_inertia[1] *= 2
    model.actuator_gear[:] *= 0.5
    mujoco.mj_setConst(model, mujoco.MjData(model))
    heavy = with_changes(plain, "mass.torso=2,motor=0.5")
    [first] = sweep(swing, [[]], heavy)
    rewards = [env.step(np.float32(swing(None)))[1] for _ in range(int(first["steps"][0]))]
    assert first["return"][0] == pytest.approx(sum(rewards), abs=1e-9)
    for other in ("friction=0.1", "damping=9", "mass=3"):
        assert (
            sweep(swing, [[]], with_changes(plain, other))[0]["return"] != before["return"]
        ).any()
    # The second arm leaves the first at its fourth step, and so runs in a copy.
    script = torch.tensor([swing(None)] * 3 + [[0, 0, 0]])
    arms = [Arm(seeds=[Moment(plain.seeds[0], script)]), Arm(seeds=plain.seeds[:1])]
    assert sweep(swing, arms, heavy)[1]["return"][0] == first["return"][0]
    assert sweep(swing, [[]], plain)[0]["return"].tolist() == before["return"].tolist()


def test_a_push_changes_the_speed_by_its_size():
    pytest.importorskip("mujoco")
    trial = Trial.of(env="InvertedPendulum-v5", env_kwargs={"reset_noise_scale": 0.0})
    run = rollout(lambda obs: [0.0], range(4), env=with_changes(trial, "push=0.1").env)
    jumps = run.observations[:, :, 2].diff().abs().where(run.alive[:, 1:], 0).amax(dim=1)
    # The pole lags behind, so the cart takes a little more than the whole.
    assert ((jumps > 0.09) & (jumps < 0.16)).any() and jumps.max() < 0.3


def test_each_seed_draws_its_own_argument_and_workers_change_nothing():
    trial = with_changes(Trial.of(env="Pendulum-v1", seeds=16, max_steps=3), {"g": (0, 20)})
    seen = rollout(lambda obs: [0.0], trial.seeds, env=trial.env).observations
    gravity = (seen[:, 1, 2] - seen[:, 0, 2]) / (1.5 * 0.05 * seen[:, 0, 1])
    assert -0.1 < gravity.min() < 5 and 15 < gravity.max() < 20.1
    policy = HookedMesaPolicy(torch.nn.Sequential(torch.nn.Linear(3, 1)), head="clip")
    alone, shared = (sweep(policy, [[]], replace(trial, jobs=jobs))[0] for jobs in (1, 2))
    assert alone["return"].tolist() == shared["return"].tolist()


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"changes": "mas"}, "Did you mean 'mass'"),
        ({"changes": "mass"}, "needs a MuJoCo model"),
        ({"changes": "gravity=1:2"}, "does not run with gravity"),
        ({"changes": "action-delay=0:1.5"}, "whole steps"),
        ({"changes": "action-gain=a:b"}, "takes names and ranges"),
        ({"changes": "observation-noise.height"}, "Unknown part"),
        ({"cross": "action-gain"}, "two changes"),
        ({"tolerance": 0}, "above 0"),
        ({"readout": "steps"}, "which way steps is better"),
    ],
)
def test_bad_input_is_named(keywords, said):
    with pytest.raises(InputError, match=said):
        stress(lambda obs: [0.0], env="Pendulum-v1", **keywords)


def test_the_command_prints_its_changes_as_json(tmp_path):
    words = "stress hand-coded --changes action-gain=0:1 --seeds 16 --json --out"
    done = CliRunner().invoke(app, [*words.split(), str(tmp_path / "run")])
    [change] = json.loads(done.stdout)["changes"]
    assert 0 < change["breaks_at_low"] <= change["breaks_at"] <= change["breaks_at_high"] < 1


@pytest.mark.slow
def test_a_loss_of_one_episode_is_not_called_a_break():
    """On slippery ice a few episodes reach the goal, and any change loses one of them by chance."""
    moves = [0, 3, 3, 3, 0, 0, 0, 0, 3, 1, 0, 0, 0, 2, 1, 0]
    asked = {"env": "FrozenLake-v1", "changes": "action-noise=0:0.02", "tolerance": 0.01}
    result = stress(lambda state: moves[int(state)], seeds=16, **asked)
    assert result.changes[0].breaks_at is not None
    assert result.sentence.startswith("Nothing that was tried clearly breaks")


class UnevenEchoes(Echoes):
    def step(self, action):
        reward, lost = super().step(action)
        return reward * np.exp(20 * (self.limit - 0.3)), lost


class UnevenEcho(Echo):
    def start(self, seeds, device):
        return UnevenEchoes(seeds)


def test_the_unchanged_score_is_of_the_same_seeds_as_the_curve():
    result = stress(follower(), env=UnevenEcho(), changes="observation-bias=0.32")
    curve, [unchanged] = result.changes[0].curves[0], result.to_dict()["unchanged"].values()
    assert curve["seeds"].max() > 64
    assert (curve["mean"] + curve["loss"]).tolist() == pytest.approx([unchanged] * len(curve))


def test_a_policy_with_nothing_to_lose_is_not_just_called_unbreakable():
    options = {"env": Echo(), "changes": "observation-bias=0.6", "seeds": 16, "failure": "return<4"}
    good, useless = follower(), lambda obs: np.array([2.0, 0.0])
    alone = stress(useless, **options).sentence
    assert "it fails in all of 16 episodes" in alone and "Unchanged, 100% do." in alone
    assert "its unchanged return is 0, against 4" in stress([good, useless], **options).sentence


def test_less_friction_on_one_surface_is_said_to_be_hidden_by_the_other():
    pytest.importorskip("mujoco")
    options = {"env": "Hopper-v5", "max_steps": 3, "seeds": 2}
    result = stress(lambda obs: np.zeros(3), changes="friction.ground=0.1", **options)
    assert "the larger friction of its two surfaces" in result.sentence


@pytest.mark.parametrize("change", ["observation-noise=0.1", "observation-bias=0.1"])
def test_a_stacked_frame_stays_as_it_was_first_sensed(change):
    trial = with_changes(Trial.of(env="CartPole-v1", frame_stack=3, seeds=4), change)
    episodes = record(load_agent(lambda obs: 0), trial)
    seen, goes_on = episodes.observations, episodes.alive[:, 1:]
    assert len(set(goes_on.sum(dim=1).tolist())) > 1 and not seen[:, 0, :8].any()
    assert seen[:, 1:, :8][goes_on].equal(seen[:, :-1, 4:][goes_on])
    assert seen[:, 0, 8:].abs().max() > 0.06


def test_episodes_that_cannot_be_finished_break_a_score_of_zero():
    class Brittle(gymnasium.Env):
        observation_space, action_space = Box(-1, 1, (1,)), Box(-9, 9, (1,))

        def reset(self, *, seed=None, options=None):
            return np.zeros(1, np.float32), {}

        def step(self, action):
            return np.zeros(1, np.float32), 0.0 if action[0] < 2 else np.nan, True, False, {}

    [gain] = stress(lambda obs: [1.0], env=Brittle, changes="action-gain=1:4", seeds=16).changes
    assert gain.breaks_at == pytest.approx(2, abs=0.2)
