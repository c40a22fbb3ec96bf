"""Where outcomes are luck, `failures`, `stress`, `timeline` and `diff` claim no pattern."""

import zlib

import numpy as np
import pytest
from gymnasium.spaces import Box

from hookedmesa import Batch, Environment, diff, failures, stress
from hookedmesa.analyses.failures import run
from hookedmesa.analyses.failures.signs import LeadUp, foretells_any_end
from hookedmesa.analyses.rules import Clause
from hookedmesa.stats.drops import recovered
from tests.analyses.test_how import how_of


class Throws(Batch):
    """Each step's luck follows from the seed and all actions so far, as in a chaotic task."""

    def __init__(self, seeds, task):
        self.states, self.task = np.array(seeds) + task.draw * 10**6, task
        self.way = np.zeros(len(seeds))

    def observe(self):
        return np.stack([self.way, np.full_like(self.way, 0.5)], axis=1).astype(np.float32)

    def step(self, action):
        rows = zip(self.states, np.asarray(action), strict=True)
        self.states = np.array([zlib.crc32(a.tobytes() + b.tobytes()) for a, b in rows])
        luck = np.sin(np.outer(self.states, [0.129898, 0.78233])) * 43758.5453 % 1
        self.way = self.way + self.task.pace * luck[:, 1]
        return self.task.outcome(luck[:, 0], self.way, np.asarray(action))

    def keep(self, rows):
        self.states, self.way = self.states[rows], self.way[rows]


class Dice(Environment):
    observation_space, action_space = Box(-9, 9, (2,)), Box(-2, 2, (2,))

    def __init__(self, outcome, max_steps=1, pace=0.0, draw=0):
        self.outcome, self.max_steps, self.pace, self.draw = outcome, max_steps, pace, draw

    def start(self, seeds, device):
        return Throws(seeds, self)


def copy(obs):
    return obs


def win_or_lose(luck, way, action):
    return np.sign(luck - 0.5), luck < 0


@pytest.fixture(autouse=True)
def no_monitor(monkeypatch):
    monkeypatch.setattr(run, "warnings_for", lambda *_: "none is wanted")


def test_a_change_that_averts_no_more_than_any_other_is_said_to():
    env = Dice(lambda luck, way, action: (np.ones(len(luck)), luck < 0.012), 30)
    [mode] = failures(copy, env=env, budget=6000).modes
    assert "no better than any" in mode.sentence and not mode.avoidable_until["stands_out"]


def test_the_goal_that_ends_every_episode_is_no_way_of_failing_and_no_sign():
    env = Dice(lambda luck, way, action: (1.0 * (way > 1) * (luck > 0.3), way > 1), 100, 0.04, 1)
    result = failures(copy, env=env, failure="return<0.5", budget=6000)
    assert [(mode.ending, mode.lead_up) for mode in result.modes] == [(None, None)]
    near = LeadUp(Clause(0, False, 0.95), 3, False, 1.0, 0.1, "sound episodes")
    assert foretells_any_end(result.history, result.history.failed, near)


def test_the_unluckiest_of_many_sizes_is_no_weakest_spot():
    changes = "action-noise,observation-noise,observation-bias,action-gain"
    result = stress(copy, env=Dice(win_or_lose, draw=2), changes=changes, seeds=32)
    assert result.sentence.startswith("Nothing that was tried clearly breaks")


def test_nor_are_the_unluckiest_cells_of_a_map_a_joint_break():
    env = Dice(lambda luck, way, action: (1.0 * (luck < 0.7), luck < 0), draw=2)
    result = stress(copy, env=env, cross="observation-bias=0:1,action-noise=0:1", seeds=16)
    assert "The mildest is" not in " ".join(str(result).split())


def test_a_few_lucky_seeds_do_not_show_that_a_change_is_survived():
    def sometimes_ruined(luck, way, action):
        return 1.0 - (luck < 0.1) * (action[:, 0] > 0), luck < 0

    env = Dice(sometimes_ruined, draw=1)
    result = stress(copy, env=env, changes="observation-bias=0.5", tolerance=0.05, seeds=4)
    assert result.changes[0].breaks_at is None and "More seeds are needed" in result.sentence


def test_no_gain_is_made_up_for_a_reward_that_is_luck():
    def coin(chance, draw):
        return Dice(lambda luck, way, action: (1.0 * (luck < chance), luck < 0), 4, 1.0, draw)

    assert "times as much" not in diff(copy, env=coin(0.7, 0), other_env=coin(0.4, 2)).sentence


def test_noise_is_neither_a_recovery_nor_the_lack_of_one():
    noise = np.random.default_rng(0).normal(size=(3, 64))
    noise -= noise.mean(axis=1, keepdims=True)
    for level in (0.6, 1.0):
        scores = np.array([[1], [0], [level]]) + noise * [[1], [1], [6]]
        assert not recovered(scores, (0, 1)).any()


def test_no_rest_of_a_gap_is_laid_to_noisy_rewards():
    def falling(luck, way, action):
        return 100 * luck % 2, luck < 0.03 + action[:, 1]

    how, _ = how_of(lambda obs: 0 * obs, lambda obs: 0.3 * obs, Dice(falling, 8))
    found = how.to_json()
    assert found["alive_low"] < 0 < found["alive"] and "the rest" not in how.split()
