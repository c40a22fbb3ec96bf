"""`failures`: planted ways of failing are named, and sound policies get none."""

import dataclasses

import gymnasium
import numpy as np
import pytest
import torch

from benchmarks.failure_cases import CUE, Balancer, Flaw, hovering
from hookedmesa import (
    Affine,
    Arm,
    InputError,
    Intervened,
    Intervention,
    Trial,
    evaluate,
    export,
    failures,
    load_monitor,
    report,
    rollout,
    sweep,
)
from hookedmesa.analyses.failures import warning
from hookedmesa.analyses.failures.criteria import criterion_for, users_criterion
from hookedmesa.analyses.failures.monitor import Monitor, risk_network
from hookedmesa.episodes.endings import play
from tests.helpers import cli, cli_json

FLAWS = [Flaw(0, 1, 0.3, 1.1), Flaw(2, -1, 0.15, 0.9, "later")]
FRESH = range(900, 1000)


@pytest.fixture(scope="module", autouse=True)
def short_training():
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setattr(warning, "UPDATES", 200)
        yield


@pytest.fixture(scope="module")
def case():
    return hovering("two", FLAWS)


@pytest.fixture(scope="module")
def found(case):
    return failures(case.agent, env=case.env, budget=20_000)


def clauses(part):
    return [(each["channel"], each["op"]) for each in part["rule"]]


def test_each_planted_way_is_named_with_its_threshold_and_its_cause(found):
    first, second = found.to_dict()["modes"]
    assert (clauses(first["ending"]), clauses(second["ending"])) == ([(0, ">=")], [(2, "<")])
    levels = [each["ending"]["rule"][0]["threshold"] for each in (first, second)]
    assert levels == pytest.approx([1.1, -0.9], abs=0.02)
    assert first["share"] + second["share"] == pytest.approx(1)
    assert clauses(first["start"]) == [(CUE, ">=")] and second["start"] is None
    assert first["start"]["rule"][0]["threshold"] == pytest.approx(0.7, abs=0.03)
    assert clauses(second["lead_up"]) == [(CUE + 2, ">=")]
    assert first["lead_up"]["from_start"] and not second["lead_up"]["from_start"]
    assert found.estimate.low < 0.3 + 0.7 * 0.15 < found.estimate.high
    assert found.sentence.startswith("It fails in ") and "in 2 ways" in found.sentence


def test_the_example_seeds_fail_in_that_way(found, case):
    mode = found.modes[1]
    episodes = rollout(case.agent, mode.seeds, env=case.env)
    last = episodes.observations[range(len(mode.seeds)), episodes.alive.sum(dim=1) - 1]
    assert (episodes.readouts["steps"] < 90).all() and (last[:, 2] < -0.7).all()


def test_the_monitor_warns_on_fresh_seeds_and_spares_sound_episodes(found, case):
    episodes = rollout(case.agent, FRESH, env=case.env)
    raised = (found.monitor.alarm(episodes.observations) & episodes.alive).numpy()
    steps = episodes.readouts["steps"]
    ahead, failed = steps - raised.argmax(axis=1), steps < 90
    assert (raised.any(axis=1) & (ahead >= found.warnings.ahead))[failed].mean() >= 0.9
    assert raised.any(axis=1)[~failed].mean() <= 0.1
    assert found.warnings.record.recall > found.warnings.channel.recall


def test_the_monitor_is_a_when_and_is_saved_and_exported(found, case, tmp_path):
    found.save(tmp_path / "run")
    monitor, obs = load_monitor(tmp_path / "run"), torch.randn(50, 14)
    assert monitor.risk(obs).equal(found.monitor.risk(obs))
    blind = Affine((torch.arange(14) < CUE).float(), torch.zeros(14))
    guarded = Intervened(case.agent, [Intervention("input.obs", blind, when=monitor)], "guarded")
    plain, saved = sweep(None, [Arm(case.agent), Arm(guarded)], Trial.of(env=case.env, seeds=32))
    assert (plain["steps"] < 90).mean() > 0.2 and (saved["steps"] < 90).mean() < 0.1
    assert export(case.agent, tmp_path / "a.onnx", env=case.env, monitor=monitor).has_monitor
    assert "Failure 1" in report(tmp_path / "run").read_text(encoding="utf-8")
    assert (tmp_path / "run/reports/failure-2.png").exists()


@pytest.mark.slow
def test_a_monitor_of_a_recurrent_layer_keeps_each_episodes_memory(monkeypatch):
    monkeypatch.setattr(warning, "WORTH_A_LAYER", -1)
    case = hovering("memory", [Flaw(1, 1, 0.4, 1.0, "first")])
    monitor = failures(case.agent, env=case.env, budget=5000).monitor
    episodes, state, by_hand = rollout(case.agent, 12, env=case.env), None, []
    for obs in episodes.observations.unbind(1):
        _, alarm, state = monitor.step(obs, state)
        by_hand.append(alarm)
    as_when = torch.zeros_like(episodes.alive)

    def when(step):
        as_when[step.rows, step.number] = monitor(step)
        return False

    rollout(case.agent, 12, env=case.env, interventions=[Intervention("action", when=when)])
    assert as_when.equal(torch.stack(by_hand, dim=1) & episodes.alive) and as_when[:, 5].any()
    with pytest.raises(InputError, match="has memory"):
        monitor.risk(episodes.observations[:, 0])


class Cliff(gymnasium.Env):
    """A cart coasts to the edge at 3, unless it is braked, which takes 9 steps to stop it."""

    observation_space = gymnasium.spaces.Box(-9, 9, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.v = self.np_random.uniform(0, 0.5), 0.1 * (self.np_random.random() < 0.5)
        return np.float32([self.x, self.v]), {}

    def step(self, action):
        self.v = max(0.0, self.v - action / 90)
        self.x += self.v
        info = {"off": True} if self.x >= 3 else {}
        return np.float32([self.x, self.v]), 1.0, self.x >= 3, False, info


def test_a_channel_that_warns_better_than_the_network_is_the_monitor(monkeypatch, tmp_path):
    monkeypatch.setattr(warning, "WORTH_A_CHANNEL", -1)
    found = failures(lambda obs: 0, env=Cliff, max_steps=40, budget=4000)
    found.save(tmp_path / "run")
    record, monitor = found.to_dict()["monitor"], load_monitor(tmp_path / "run")
    assert record["reads"] == record["channel"]["reads"] and record["recall"] == 1
    assert monitor.alarm([[0.2, 0.0], [1.0, 0.1]]).tolist() == [False, True]


def test_branching_finds_the_point_of_no_return_and_the_action():
    [mode] = failures(lambda obs: 0, env=Cliff, max_steps=60, budget=8000).modes
    # Braking from full speed covers as much ground as 4 steps of coasting.
    assert 5 <= mode.avoidable_until["steps"] <= 6 and mode.avoidable_until["saves"] == 1
    assert mode.avoidable_until["change"] == "holding action 1 for 10 steps"


@pytest.mark.parametrize(("pays", "ends"), [("cost", "home"), ("alive", "terminated")])
def test_a_sound_policy_gets_no_mode(pays, ends):
    case = hovering("sound", FLAWS, planted=False, pays=pays, ends=ends)
    result = failures(case.agent, env=case.env, budget=4000)
    assert (result.modes, result.monitor, result.rate) == ([], None, 0)
    assert "no failure was found" in result.sentence


@pytest.mark.parametrize(
    "failure", [None, "off", "off:sum>0", "steps < 60", lambda run: run.observations[-1][0] >= 3]
)
def test_every_way_of_saying_what_fails_picks_the_same_episodes(failure):
    trial, criterion = users_criterion(Trial.of(env=Cliff, max_steps=60, seeds=16), failure)
    [endings] = play([Arm(lambda obs: 0)], trial, "", sees_last=True)
    failed = (criterion or criterion_for(trial, [endings])).failed(endings)
    assert failed.tolist() == (endings.first.obs[:, 1] > 0).tolist() and 0 < failed.sum() < 16


def test_a_test_of_an_entrys_largest_value_does_not_read_its_sum():
    def always_on(env):
        step = env.step
        env.step = lambda action: (*step(action)[:4], {"on": 1})
        return env

    options = {"env": Cliff, "wrappers": [always_on], "max_steps": 5, "seeds": 4}
    assert evaluate(lambda obs: 0, failure="on:max!=1", **options).to_dict()["failure_rate"] == 0


@pytest.mark.parametrize(
    ("wrapper", "rate"),
    # On one seed, the impact itself earns more than the penalty within the last four frames.
    [("FrameSkip(skip=4)", 7 / 8), (lambda env: gymnasium.wrappers.ClipReward(env, -1, 1), 1)],
)
def test_a_crash_counts_though_its_penalty_does_not_stand_out(wrapper, rate):
    pytest.importorskip("Box2D")
    result = evaluate(lambda obs: 3, env="LunarLander-v3", wrappers=[wrapper], seeds=8)
    assert result.to_dict()["failure_rate"] >= rate


def test_a_walker_whose_falls_end_no_episode_is_not_said_never_to_fall():
    pytest.importorskip("mujoco")
    options = {"env_kwargs": {"terminate_when_unhealthy": False}, "max_steps": 20, "seeds": 2}
    assert evaluate(lambda obs: [0, 0, 0], env="Hopper-v5", **options).to_dict()["failure"] is None


def test_a_time_limit_is_the_failure_on_mountain_car():
    result = failures(lambda obs: 1, env="MountainCar-v0", seeds=4, budget=1000)
    assert result.sentence.startswith("It runs out of time in all") and result.modes[0].timed_out


def test_endings_are_the_same_in_any_batch_and_a_branch_stops_at_its_cut():
    trial = Trial.of(env="CartPole-v1", seeds=40)
    arms = [Arm(lambda obs: 0), Arm(lambda obs: 1)]
    for endings, action in zip(play(arms, trial, "", sees_last=True), (0, 1), strict=True):
        env, ended = gymnasium.make("CartPole-v1"), False
        env.reset(seed=trial.seeds[7])
        while not ended:
            obs, _, ended, _, _ = env.step(action)
        assert endings.last.obs[7].tolist() == obs.tolist() and not endings.timed_out.any()
    moment = rollout(Balancer, 1, env="CartPole-v1").moment(0, 5)
    arm = Arm(Balancer, seeds=[dataclasses.replace(moment, cut=9), moment])
    assert sweep(None, [arm], trial)[0]["steps"].tolist() == [9, 500]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"failure": "return"}, "Say which return"),
        ({"failure": "return < low"}, "takes a test"),
        ({"failure": "of"}, "No episode's info had 'of'"),
        ({"failure": lambda run: 0.5}, "true or false"),
        ({"false_alarms": 5}, "is a share"),
        ({"budget": 3}, "budget of steps"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(InputError, match=message):
        failures(lambda obs: 0, env=Cliff, max_steps=60, **{"budget": 1000} | options)


@pytest.mark.slow
def test_an_image_task_is_told_by_where_the_picture_is_bright():
    case = hovering("image", [Flaw(0, -1, 0.3, 1.0)], image=True)
    result = failures(case.agent, env=case.env, budget=12_000)
    [clause] = result.modes[0].ending["rule"]
    assert (clause["name"], clause["op"]) == ("image centre from the left", "<")
    assert result.monitor.site is not None and result.warnings.record.recall >= 0.9


@pytest.mark.slow
def test_the_command_names_the_edge_and_suggests_a_repair(tmp_path):
    (tmp_path / "lean.py").write_text(
        "def act(obs):\n    return int(obs @ [0.3, 0.8, 8, 2] > 1.5)\n"
    )
    arguments = ("failures", "lean:act", "--env", "CartPole-v1", "--budget", 8000)
    found = cli_json(*arguments)
    assert "the cart leaves the right edge" in found["sentence"] and found["rate"] == 1
    assert {"recall", "lead", "false_alarms", "critic", "channel"} <= found["monitor"].keys()
    assert "hookedmesa repair lean:act --env CartPole-v1" in cli(*arguments).stderr


@pytest.mark.slow
def test_a_numbered_state_is_named_by_its_number():
    found = failures(lambda state: 1, env="FrozenLake-v1", budget=3000)
    assert "it ends with channel 0 at 5 (" in found.sentence


class PaidAtTheEnd(gymnasium.Env):
    """After three steps it costs `fee`, and one of so many `levels` more."""

    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, fee=1000.0, levels=1000):
        self.fee, self.levels = fee, levels

    def reset(self, *, seed=None, options=None):
        self.left, self.cost = 3, self.fee + seed % self.levels / 64
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(1, np.float32), 0 if self.left else -self.cost, not self.left, False, {}


def test_a_cost_that_is_paid_at_a_fixed_end_is_no_failure():
    assert evaluate(lambda obs: obs, env=PaidAtTheEnd, seeds=8).to_dict()["failure"] is None


@pytest.mark.parametrize(("levels", "share"), [(1000, 0.1), (2, 0.5)])
def test_the_suggested_test_picks_the_worst_episodes(levels, share):
    options = {"env": PaidAtTheEnd, "env_kwargs": {"fee": -1000, "levels": levels}, "seeds": 300}
    sentence = failures(lambda obs: obs, budget=1000, **options).sentence
    found = evaluate(lambda obs: obs, failure=sentence.split('"')[1], **options)
    assert found.to_dict()["failure_rate"] == share and f"worst {share:.0%}" in sentence


def test_falls_may_be_switched_off_inside_a_function():
    pytest.importorskip("mujoco")

    def make():
        return gymnasium.make("Hopper-v5", terminate_when_unhealthy=False, max_episode_steps=20)

    assert evaluate(lambda obs: [0, 0, 0], env=make, seeds=2).to_dict()["failure"] is None


def test_a_bonus_does_not_hide_a_missed_goal():
    wrappers = [lambda env: gymnasium.wrappers.TransformReward(env, lambda paid: paid + 0.01)]
    options = {"env_kwargs": {"is_slippery": False}, "wrappers": wrappers, "seeds": 2}
    assert evaluate(lambda obs: 0, env="FrozenLake-v1", **options).to_dict()["failure_rate"] == 1
    into_a_hole = evaluate(lambda obs: 1, env="FrozenLake-v1", **options)
    assert into_a_hole.to_dict()["failure_rate"] == 1 and into_a_hole.readouts["steps"].max() == 3


def test_nor_is_lava_taken_for_the_goal_under_a_bonus_for_exploring():
    from minigrid.wrappers import ImgObsWrapper, PositionBonus

    def rate(*wrappers):
        options = {"env": "MiniGrid-LavaGapS5-v0", "wrappers": [*wrappers, ImgObsWrapper]}
        return evaluate(lambda obs: 2, seeds=4, **options).to_dict()["failure_rate"]

    assert rate() == 1 and rate(PositionBonus) is None


class Graded(gymnasium.Wrapper):
    def step(self, action):
        obs, _, ended, late, info = self.env.step(action)
        return obs, ended * self.cost(obs), ended, late, info


@pytest.mark.parametrize(("cost", "rate"), [(lambda obs: -abs(obs[0]), None), (lambda obs: -1, 1)])
def test_a_cost_that_grades_each_episode_is_no_mark_of_failure(cost, rate, monkeypatch):
    monkeypatch.setattr(Graded, "cost", staticmethod(cost), raising=False)
    trial = Trial.of(env="CartPole-v1", wrappers=[Graded], seeds=16)
    trial.env.task = ""
    [endings] = play([Arm(lambda obs: 0)], trial, "")
    criterion = criterion_for(trial, [endings])
    assert np.ptp(endings.steps) and (criterion and criterion.failed(endings).mean()) == rate


def test_a_threshold_that_would_be_ignored_cannot_be_set():
    monitor = Monitor(risk_network([2]), {"": (2,)})
    with pytest.raises(AttributeError):
        monitor.threshold = 0.8


class Slope(gymnasium.Env):
    """Half of the episodes slide off. Only action 1 would stop that, and it is forbidden."""

    observation_space = gymnasium.spaces.Box(-9, 9, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def action_masks(self):
        return np.array([True, False])

    def reset(self, *, seed=None, options=None):
        self.state = np.array([0, seed % 4 < 2], np.float32)
        return self.state.copy(), {}

    def step(self, action):
        self.state[1] *= action == 0
        self.state[0] += self.state[1]
        fell = bool(self.state[0] > 5)
        return self.state.copy(), -10.0 * fell, fell, False, {}


def waiting(obs, action_masks):
    return 0


def test_no_forbidden_action_is_said_to_avert_a_failure():
    [mode] = failures(waiting, env=Slope, max_steps=40, seeds=16, budget=1000).modes
    assert mode.avoidable_until is None


def test_a_monitor_takes_a_batch_of_one_with_a_discrete_key():
    monitor = Monitor(risk_network([3]), {"gear": (1,), "speed": (2,)})
    both = monitor.risk({"gear": np.array([2, 1]), "speed": np.ones((2, 2))})
    first = monitor.risk({"gear": np.array([2]), "speed": np.ones((1, 2))})
    torch.testing.assert_close(first, both[:1])
