"""Comparisons say how a policy loses, before where."""

import shlex
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from hookedmesa import GymEnvironment, InputError, Pair, diff, evaluate, timeline
from hookedmesa.analyses.diff.comparison import DiffPlan, comparing
from hookedmesa.analyses.diff.how import How
from hookedmesa.analyses.diff.result import DiffResult
from hookedmesa.analyses.diff.traits import acts_otherwise, period_of
from hookedmesa.analyses.pairs import prepare_pair
from tests.analyses.gap_kit import Echo, chain, task, written, wrong_where
from tests.helpers import cli

STEPS, SMALL = 12, {"seeds": 16, "budget": 400}


class Ledge(gymnasium.Env):
    """The first action is the pace, which earns more with each step. A second one above the
    episode's luck fails it at step 4: by a fall, by a crash, or by never getting to the goal."""

    observation_space = spaces.Box(-9, 9, (2,))
    action_space = spaces.Box(0, 2, (2,))

    def __init__(self, ending):
        self.ending = ending

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.luck, self.steps = self.np_random.uniform(), 0
        self.goal = self.np_random.integers(6, 9)
        return np.array([1, self.luck], np.float32), {}

    def step(self, action):
        self.steps += 1
        fails = self.steps >= 4 and action[1] > self.luck
        reward, ended, info = float(action[0]) * self.steps, fails, {}
        if self.ending != "fall":
            ended = (fails and self.ending == "crash") or (self.steps == self.goal and not fails)
            reward = float(action[0]) * 10 * (ended and not fails) - 50 * (ended and fails) - 1
            info = {"is_success": ended and not fails}
        return np.array([1 - 3 * fails, self.luck], np.float32), reward, ended, False, info


def ledge(ending="fall"):
    return GymEnvironment(lambda: Ledge(ending), max_steps=STEPS, channels=["height", "luck"])


def walker(pace=1.0, risk=0.0):
    return lambda obs: np.array([pace, risk])


def how_of(better, worse, env):
    trial, pair = prepare_pair(Pair.of(better, worse, ("A", "B")), {"env": env, "seeds": 16}, False)
    with comparing(pair, trial, DiffPlan(400)) as compared:
        return How(compared, None), compared.gap.value


@pytest.mark.parametrize("ending", ["fall", "crash", "time-out"])
@pytest.mark.parametrize(("pace", "risk"), [(1, 0.6), (0.5, 0.6), (0.5, 0)])
def test_the_gap_is_split_into_failing_and_earning_less(ending, pace, risk):
    how, gap = how_of(walker(), walker(pace, risk), ledge(ending))
    found, rate = how.to_json(), how.failed[1].mean()
    if ending == "fall" and not risk:
        assert found["failure"] is None and not how.failures() + how.split()
        return
    # A fall leaves three steps to compare, and a goal is paid for once.
    lost = 6 * rate + 78 * (1 - rate) if ending == "fall" else 10
    assert found["alive"] == pytest.approx((1 - pace) * lost, abs=1e-6)
    assert found["failing"] + found["alive"] == pytest.approx(gap)
    assert found["failing_low"] <= found["failing"] <= found["failing_high"]
    rates = [each["failure_rate"] for each in found["failure_rates"]]
    assert rates == pytest.approx([0, risk], abs=0.2)
    assert ("The whole gap is from failing" in how.split()) == (pace == 1)
    assert (how.failures() == "Neither fails.") == (risk == 0)


def test_where_both_always_fail_the_sooner_is_named():
    class Late:
        def reset(self):
            self.steps = 0

        def __call__(self, obs):
            self.steps += 1
            return np.array([1, 2 * (self.steps >= 7 + 3 * obs[1])])

    how, _ = how_of(Late, walker(risk=2), ledge())
    assert "B does so sooner, after 4 steps against 9" in how.failures()
    assert how.split() == "The whole gap is from failing."


def test_diff_opens_with_the_way_of_failing_and_older_runs_still_open():
    result = diff(Pair.of(walker(risk=0.8), walker(), ("bold", "safe")), env=ledge(), **SMALL)
    first = result.sentence.split(". ")[0]
    assert "because bold fails in" in first and "height drops below" in first
    found = result.to_dict()
    assert found["how"]["modes"][0]["ending"]["rule"][0]["label"] == "height"
    assert "sets action 1 higher than safe does, by 0.8" in result.sentence
    assert repr(DiffResult.from_json(found)) == repr(result)
    del found["how"]
    assert DiffResult.from_json(found).describe()[0].text == result.sentence
    assert not result.suggestions()


class Track(Echo):
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        self.steps = 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        self.steps += 1
        obs = np.array([self.steps, *self.np_random.normal(size=3)], np.float32)
        speed = abs(float(action[0]))
        return obs, speed, False, False, {"x_velocity": speed, "reward_run": speed, "reward_up": 1}


def gait(period, size, noise=1):
    return lambda obs: size * np.sin(obs[:1] * 2 * np.pi / period) + 0.05 * obs[noise]


@pytest.mark.slow
def test_gaits_are_told_apart_only_in_what_differs():
    env = GymEnvironment(Track, max_steps=48)
    how, _ = how_of(gait(8, 1.5), gait(12, 0.5), env)
    traits = {each.kind: each for each in how.traits}
    assert list(traits) == ["reward", "speed", "stride", "saturation", "jerk"]
    assert traits["stride"].means == (8, 12) and traits["reward"].name == "reward_run"
    for words in ("B is slower", "strides less often", "saturates less", "less jerkily"):
        assert words in how.habits()
    assert not how_of(gait(8, 0.5), gait(8, 0.5, noise=2), env)[0].traits


def test_noise_and_chatter_have_no_period():
    noise = np.random.default_rng(0).normal(size=(300, 2))
    assert period_of(noise / 2 + np.sin(np.arange(300) * 2 * np.pi / 25)[:, None]) == 25
    for actions in (noise, noise.cumsum(axis=0), 0 * noise, (-1.0) ** np.arange(300)[:, None]):
        assert np.isnan(period_of(actions))


@pytest.mark.parametrize(
    ("better", "worse", "words"),
    [
        ([0, 0, 0, 1], [1, 1, 1, 1], "picks action 1 (right) where A picks action 0 (left) in 75%"),
        ([0, 0, 1, 1], [1, 1, 0, 1], "in 50% of states, and the reverse in 25%"),
        ([1.0, -1.0], [0.4, -1.6], "lower than A does, by 0.6"),
        ([1.0, -1.0], [0.5, -0.5], "nearer to 0 than A does, by 0.5"),
        ([1.0, -1.0], [-1.0, 1.0], "opposite sign in 100%"),
        ([1.0, 1.0], [1.5, 0.5], "now higher and now lower"),
        ([1.0, 1.0], [1.0, 1.0], None),
    ],
)
def test_what_the_worse_policy_does(better, worse, words):
    actions, names = (
        np.array([better, worse], float)[..., None],
        ["action 0 (left)", "action 1 (right)"],
    )
    said = acts_otherwise(actions, isinstance(better[0], int), names, "A")
    assert said is None if words is None else words in said


@pytest.mark.parametrize("twin", [True, False])
def test_a_rule_on_another_signal_that_is_as_good_is_named(twin):
    signals = {"other": lambda step: -step.obs[:, 3 if twin else 2]}
    flawed = wrong_where(lambda obs, clock: obs[:, [3]] >= 0.4)
    result = diff((written(), flawed), env=task(), signals=signals, seeds=16, budget=600)
    assert len(result.found[0].where["rivals"]) == twin
    assert ("did about as well" in result.sentence) == twin
    assert [each.command for each in result.suggestions()] == ["repair"]


def test_eval_gives_failure_rates_and_opens_on_a_failure():
    both = evaluate([walker(), walker(risk=0.3)], env=ledge(), seeds=32)
    safe, bold = both.each
    fell = bold.readouts["steps"] < STEPS
    found = bold.to_dict()
    assert (
        found["failure_rate_low"]
        < found["failure_rate"]
        == fell.mean()
        < found["failure_rate_high"]
    )
    assert [each["failure_rate"] for each in both.to_dict()["failure_rates"]] == [0, fell.mean()]
    assert fell[bold.seeds.index(int(both.replays[0].picks[0].seed))]
    assert both.suggestions()[-1][1:3] == ("failures", (1,)) and not safe.suggestions()
    assert "A failure is taken to be" in both.describe()[0].text
    assert evaluate(walker(), env=ledge(), seeds=4).to_dict()["failure_rate"] is None


def test_the_user_or_the_environment_says_what_fails():
    for failure in ("return<50", lambda episode: sum(episode.rewards) < 50):
        both = evaluate([walker(), walker(0.5)], env=ledge(), seeds=4, failure=failure)
        assert [each.failed.mean() for each in both.each] == [0, 1]
    field = evaluate("small-reward", seeds=8)
    assert (
        field.failed.any() and (field.failed == (field.readouts["terminal_alignment"] < 0.5)).all()
    )
    with pytest.raises(InputError, match="sucess"):
        diff(("small-reward", "small-reward"), seeds=4, failure="sucess<1")


@pytest.mark.parametrize(
    ("risks", "recovered_at", "like", "words"),
    [
        ([0, 1, 0, 0.9, 0], 2, [(2, 3)], "drops about as much at"),
        ([0, 1, 0.7], None, [], "does not recover"),
    ],
)
def test_timeline_tells_of_recovery_and_of_other_drops(risks, recovered_at, like, words):
    result = timeline([walker(risk=risk) for risk in risks], env=ledge(), **SMALL)
    assert (result.change, result.recovered_at, result.like_drops) == ((0, 1), recovered_at, like)
    assert words in result.sentence and "height drops below" in result.sentence
    assert ("The run recovers" in result.sentence) == (recovered_at is not None)
    assert result.cells["failure_rate"].tolist() == pytest.approx(risks, abs=0.25)


@pytest.mark.slow
def test_timeline_suggests_a_repair_with_the_options_that_read_its_files(monkeypatch):
    monkeypatch.setattr("hookedmesa.reports.result.Result._pictures", lambda *_: {})
    Path("run").mkdir()
    for step, scales in {10: (1, 0.2, 1), 9: (1, 1, 1)}.items():
        torch.save(chain(scales).net.state_dict(), f"run/net_{step}.pt")
    options = f"--env {Echo.__module__}:Echo --max-steps 12 --seeds 16 --failure return<-1"
    options = f"{options} --activation relu --head clip".split()
    shown = cli("timeline", "run/net_10.pt", "run/net_9.pt", *options, "--budget", 600)
    command = shlex.split(shown.stderr.splitlines()[-1])
    assert command[:5] == ["hookedmesa", "repair", "run/net_10.pt", "--teacher", "run/net_9.pt"]
    assert sorted(command[5:]) == sorted(options)


class Reach(Track):
    """It is paid for its velocity, keeps a running total, and never succeeds."""

    def step(self, action):
        obs = super().step(action)[0]
        speed = float(action[0] + 0.01 * obs[1])
        self.total = speed + (self.total if self.steps > 1 else 0)
        info = {"is_success": False, "x_velocity": speed, "total_reward": self.total}
        return obs, speed, False, False, info


def test_two_that_never_succeed_are_told_apart_by_what_they_do():
    env = GymEnvironment(Reach, max_steps=8)
    how, _ = how_of(lambda obs: np.array([0.3]), lambda obs: np.array([-0.8]), env)
    assert how.split().endswith("failing makes none of it.")
    assert how.habits() == "Compared with A, B goes the other way (x_velocity -0.8 against 0.3)."


def test_eval_names_no_winner_on_two_lucky_seeds_and_no_worst_among_equals():
    pair = [lambda obs: int(obs[2] > 0), lambda obs: int(obs[2] > 0.01)]
    lead = evaluate(pair, env="CartPole-v1", seeds=2).describe()[0].text
    assert "do not measurably differ" in lead
    lead = evaluate([*pair, lambda obs: 0], env="CartPole-v1", seeds=2).describe()[0].text
    assert "the most of any" not in lead
