"""`gate`: its calls, its error rates, and its exit codes."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import hookedmesa
from benchmarks import gates
from hookedmesa import GymEnvironment, InputError, gate, report
from hookedmesa.stats.betting import Margin
from tests.helpers import cli

HERE = "tests.analyses.test_gate"


class Ledge(gymnasium.Env):
    """One step, which earns `pay` and the action. Below -0.5 it is a fall, which costs `fall`."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, pay=10.0, fall=10.0, noise=0.0):
        self.pay, self.fall, self.noise = pay, fall, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.array([self.np_random.random(), 0], np.float32), {}

    def step(self, action):
        fell = bool(action[0] < -0.5)
        reward = self.pay + (-self.fall if fell else float(action[0]))
        reward += self.noise * np.random.default_rng().normal() if self.noise else 0
        info = {"fell": fell, "cost": -reward}
        return np.array([0.5, -fell], np.float32), reward, True, False, info


def steady(obs):
    return [0.0]


def stumbling(obs):
    """It falls in 3% of episodes, and is otherwise `steady`."""
    return [-1.0 if obs[0] < 0.03 else 0.0]


def falling(obs):
    return [-1.0]


def on_ledge(new, old, world=None, **options):
    return gate(new, old, env=Ledge, env_kwargs=world, **{"explain": False} | options)


def test_a_copy_passes_and_a_large_loss_fails_at_the_first_look():
    same, worse = on_ledge(steady, steady), on_ledge(falling, steady)
    assert (same.call, same.exit_code, same.loss.value) == ("pass", 0, 0)
    assert same.sentence.startswith("Passed: new scores as old does on return")
    assert (worse.call, worse.exit_code, worse.to_dict()["seeds"]) == ("fail", 1, 64)
    assert worse.allowed == 0.5 < worse.loss.low < worse.loss.value == 10
    assert on_ledge(steady, falling).call == "pass"


@pytest.mark.parametrize("pay", [10, -10])
def test_the_tolerance_is_a_share_of_the_old_size_whatever_its_sign(pay):
    options = {"world": {"pay": pay}, "worst": pay - 1, "seeds": 32}
    assert on_ledge(lambda obs: [-0.3], steady, tolerance=0.05, **options).call == "pass"
    assert on_ledge(lambda obs: [-0.3], steady, tolerance=0.01, **options).call == "fail"


def test_a_cost_is_judged_the_way_that_the_user_says():
    options = {"info_readouts": ["cost"], "readout": "cost", "seeds": 16}
    found = on_ledge(falling, steady, better="lower", **options)
    assert (found.call, found.loss.value, found.run.settings["worst"]) == ("fail", 10, 0)
    assert on_ledge(falling, steady, better="higher", **options).call == "pass"
    with pytest.raises(InputError, match="which way cost is better"):
        on_ledge(falling, steady, **options)


def test_a_rare_crash_is_waited_for_and_described():
    starts = {seed: Ledge().reset(seed=seed)[0][0] for seed in range(200)}
    harmless = [seed for seed, start in starts.items() if start >= 0.03][:128]
    found = on_ledge(stumbling, steady, {"fall": 200}, seeds=harmless, failure="fell")
    assert found.call == "fail" and found.run.settings["worst"] == -190
    assert "(steady in 0%)" in found.sentence and "channel 1 drops below" in found.sentence
    crashed = found.episodes.query("side == 'new' and `return` < 0")["seed"]
    assert f"most on seeds {crashed.iloc[0]}," in found.sentence
    # Told that no episode can lose much, it does not wait.
    assert on_ledge(stumbling, steady, {"fall": 200}, seeds=harmless, worst=5).call == "pass"


def test_the_budget_ends_it_undecided():
    found = on_ledge(steady, steady, seeds=8, budget=41)
    assert (found.call, found.exit_code, len(found.episodes)) == ("undecided", 3, 40)
    assert found.loss.low < found.allowed < found.loss.high and "budget=N" in found.sentence


@pytest.mark.slow
def test_an_old_mean_of_zero():
    nothing = {"pay": 0}
    assert on_ledge(steady, steady, nothing).call == "pass"
    assert on_ledge(stumbling, steady, nothing).call == "fail"
    assert on_ledge(lambda obs: [-0.1], steady, nothing, margin=1).call == "pass"
    either_way = on_ledge(lambda obs: [(obs[0] - 0.5) / 2], lambda obs: [0.5 - obs[0]], nothing)
    assert either_way.call == "undecided" and "margin=X" in either_way.sentence


@pytest.mark.slow
def test_an_environment_that_does_not_repeat():
    assert on_ledge(steady, steady, {"noise": 0.1}).call == "pass"
    found = on_ledge(falling, steady, {"noise": 1})
    assert found.call == "fail" and "does not repeat" in found.markdown()


@pytest.mark.parametrize("kind", ["new crashes", "old crashes"])
def test_at_the_tolerance_it_keeps_its_error_rate_where_a_t_test_does_not(kind):
    random, sound, dead = np.random.default_rng(0), np.full(8, -100.0), np.full(8, -600.0)
    pairs = [gates.planted(kind, gates.TOLERANCE, sound, dead, random) for _ in range(60)]
    ours, theirs = (
        [gates.decided(test, *pair, -600)[0] for pair in pairs]
        for test in (gates.by_betting, gates.by_t_test)
    )
    assert max(ours.count("pass"), ours.count("fail")) <= 4
    assert theirs.count("pass" if kind == "new crashes" else "fail") > 20


@pytest.mark.parametrize("shift", [-30, 0, 4, 5, 7, 30])
def test_the_bounds_on_the_loss_agree_with_the_call(shift):
    old, new = np.random.default_rng(1).normal(100, 10, (2, 400))
    test = Margin(new - shift, old, 0.05, 0, 50, 0.05)
    assert test.loss.low < shift < test.loss.high
    assert (test.call == "pass") == (test.loss.high <= test.allowed)
    assert (test.call == "fail") == (test.loss.low >= test.allowed)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tolerance": 5}, "is a share"),
        ({"tolerance": float("nan")}, "is a share"),
        ({"error_rate": 0}, "between 0 and 0.5"),
        ({"margin": -1}, "0 or more"),
        ({"worst": float("inf")}, "finite"),
        ({"budget": 100}, "between 128 and"),
        ({"observations": np.zeros((4, 2))}, "recording"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        on_ledge(steady, steady, **options)


def test_an_episode_without_a_score_gives_no_call():
    with pytest.raises(InputError, match=r"episode of lambda on seed \d+ failed"):
        on_ledge(lambda obs: [np.nan if obs[0] < 0.1 else 0], steady)
    env = GymEnvironment(Ledge, {"odd": lambda run: np.inf})
    with pytest.raises(InputError, match="NaN or infinite"):
        gate(steady, steady, env=env, readout="odd", better="higher")


def run_gate(new, *options):
    return cli("gate", f"{HERE}:{new}", f"{HERE}:steady", "--env", f"{HERE}:Ledge", *options)


@pytest.mark.slow
def test_the_command_exits_by_its_call_and_saves_a_summary():
    assert run_gate("steady").exit_code == 0
    assert run_gate("steady", "--seeds", 4, "--budget", 8).exit_code == 3
    assert run_gate("missing").exit_code == 2
    failed = run_gate("falling", "--names", "<b>|new,old", "--out", "run", "--json")
    found, summary = json.loads(failed.stdout), Path("run/summary.md").read_text()
    assert (failed.exit_code, found["call"], found["explanation"]["better"]) == (1, "fail", 1)
    assert summary.startswith(r"**Failed: \<b\>\|new is 10 worse than old")
    assert r"| new | \<b\>\|new | 0 |" in summary and "old beats" in summary
    assert "Failed: &lt;b&gt;" in report("run").read_text()
    assert json.loads(run_gate("falling", "--no-explain", "--json").stdout)["explanation"] is None


@pytest.mark.parametrize(
    ("error", "code"),
    [(RuntimeError, 70), (EOFError, 70), (BrokenPipeError, 141), (SystemExit(0), 2), (OSError, 2)],
)
def test_a_crash_does_not_look_like_a_call(monkeypatch, error, code):
    def crash(*policies, **options):
        raise error

    monkeypatch.setattr(hookedmesa, "gate", crash)
    assert run_gate("steady").exit_code == code


class Doors(Ledge):
    """The first door is shut, and trying it costs far more than any policy could lose."""

    def __init__(self, action_space):
        self.action_space = action_space

    def action_masks(self):
        return np.arange(getattr(self.action_space, "nvec", np.array(3)).sum()) > 0

    def step(self, action):
        return np.zeros(2, np.float32), -1e6 if np.ravel(action)[0] == 0 else 1.0, True, False, {}


@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.MultiDiscrete([3, 2])])
def test_a_crash_is_not_reckoned_by_actions_that_a_mask_forbids(space):
    def keeps_to_masks(obs, action_masks):
        return np.ones(space.shape, int)

    found = gate(keeps_to_masks, keeps_to_masks, env=lambda: Doors(space))
    assert (found.call, found.run.settings["worst"]) == ("pass", 0)
