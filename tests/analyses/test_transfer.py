"""`diff` of one policy in two environments, on planted mistakes."""

import json

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from typer.testing import CliRunner

from benchmarks.failure_cases import hovering
from benchmarks.transfer_cases import balance, wrapper
from hookedmesa import (
    Batch,
    Environment,
    Gaussian,
    HookedMesaPolicy,
    InputError,
    diff,
    evaluate,
    report,
)
from hookedmesa_cli.main import app


class Pucks(Batch):
    """Two unlike pucks are to be brought to rest. The last channel is an idle gauge."""

    def __init__(self, seeds, env):
        randoms = (np.random.default_rng(seed + env.shift) for seed in seeds)
        self.env, self.waiting = env, np.zeros((len(seeds), env.delay + 1, 2))
        self.state = np.array([each.uniform(-1, 1, 5) for each in randoms]) * [1, 2, 0.3, 0.5, 1]
        self.state[:, 0] += env.ahead

    def observe(self):
        return self.env.sense(self.state.copy())

    def step(self, action):
        self.waiting = np.concatenate([self.waiting[:, 1:], self.env.act(action)[:, None]], axis=1)
        self.state[:, 2:4] += [0.2, 0.4] * self.waiting[:, 0] + self.env.slope * self.state[:, :2]
        self.state[:, :2] += [0.3, 0.2] * self.state[:, 2:4]
        return self.env.pay * -np.abs(self.state[:, :2]).sum(axis=1), np.zeros(len(action), bool)

    def keep(self, rows):
        self.state, self.waiting = self.state[rows], self.waiting[rows]


class Rink(Environment):
    observation_space, action_space = Box(-99, 99, (5,)), Box(-9, 9, (2,))
    max_steps, channel_names = 24, ("x", "y", "x speed", "y speed", "gauge")
    shift, delay, ahead, pay, slope = 0, 0, 0, 1, np.array([0.02, -0.05])

    def __init__(self, sense=np.asarray, act=np.asarray, **settings):
        self.sense, self.act = sense, act
        vars(self).update(settings)

    def start(self, seeds, device):
        return Pucks(seeds, self)


def brake():
    net = torch.nn.Linear(5, 2, bias=False)
    net.weight.data = -torch.tensor([[3.0, 0, 3.5, 0, 0], [0, 2.0, 0, 1.6, 0]])
    return HookedMesaPolicy(torch.nn.Sequential(net), head="identity")


def across(**settings):
    return diff(brake(), env=Rink(), other_env=Rink(**settings), seeds=32)


def named(result):
    return [(each["kind"], each["confirmed"]) for each in result.to_dict()["findings"]]


@pytest.mark.slow
@pytest.mark.parametrize("shift", [0, 5000])
def test_two_mistakes_are_named_beside_a_harmless_one_and_undone(shift, tmp_path):
    mistakes = {"sense": lambda obs: obs[:, [1, 0, 2, 3, 4]] * [1, 1, 1, 1, 3], "shift": shift}
    mistakes["act"] = lambda action: action * [1, 0.2]
    result = across(**mistakes)
    found = {each["kind"]: each for each in result.to_dict()["findings"]}
    assert result.call == "localized" and all(each["confirmed"] for each in found.values())
    assert (found["observation"]["channels"], found["actuation"]["actions"]) == ([0, 1], [1])
    assert "x and y are swapped" in result.sentence and "gauge" not in result.sentence
    assert [each.channels for each in result.others] == [[4]]
    saved = result.save(tmp_path / "run") / "policy.safetensors"
    first = evaluate(brake(), env=Rink(shift=shift)).readouts["return"]
    assert evaluate(saved, env=Rink(**mistakes)).readouts["return"] == pytest.approx(
        first, rel=0.02
    )
    assert "x and y are swapped" in report(tmp_path / "run").read_text()


def test_other_starts_from_the_same_spread_and_a_harmless_offset_are_not_blamed():
    result = across(shift=5000, sense=lambda obs: obs + np.array([0, 0, 0, 0, 2]))
    assert (result.call, result.found, result.policy) == ("no-gap", [], None)
    assert "gauge reads" in str(result)


def test_a_delay_is_confirmed_by_making_it_and_gives_no_policy():
    result = across(delay=2, shift=5000)
    [found] = result.to_dict()["findings"]
    assert (found["kind"], found["steps"], found["rescue"]) == ("delay", 2, None)
    assert found["confirmed"] and found["break"] > 0.7 and result.policy is None


@pytest.mark.parametrize("shift", [0, 5000])
def test_what_cannot_be_undone_is_a_description(shift):
    steep = across(slope=np.array([0.02, 0.9]), shift=shift)
    assert named(steep) == [("dynamics", False)] and steep.found[0].channels[0] in (1, 3)
    assert "description" in steep.sentence and steep.suggestions()[0].command == "repair"
    far = across(ahead=6, shift=shift)
    assert named(far)[0] == ("start", False) and far.found[0].channels == [0]
    assert far.call == "spread" and far.policy is None


@pytest.mark.parametrize("shift", [0, 5000])
def test_other_pay_for_the_same_behaviour_is_only_that(shift):
    result = across(pay=3, shift=shift)
    assert named(result) == [("reward", True)] and "3 times as much" in result.sentence


def test_a_return_that_was_converted_is_not_given_as_the_one_that_was_paid():
    result = across(pay=3, sense=lambda obs: obs[:, [1, 0, 2, 3, 4]])
    assert "in the second, once converted to the first's pay" in result.sentence


def test_a_gain_on_all_actions_has_no_others_for_a_control():
    found = across(act=lambda action: -action).to_dict()["findings"][0]
    assert found["confirmed"] and found["actions"] == [0, 1] and found["control"] is None


def test_a_channel_that_is_always_zero_is_found():
    result = across(sense=lambda obs: obs * [1, 1, 0, 1, 1])
    assert named(result)[0] == ("observation", True) and "x speed is constant" in result.sentence


@pytest.mark.parametrize(
    "flaw", [{"act": lambda action: action * [1, -1]}, {"sense": lambda obs: obs * [1, 1, 0, 1, 1]}]
)
def test_a_mistake_in_the_first_place_is_confirmed_too(flaw):
    result = diff(brake(), env=Rink(**flaw), other_env=Rink(), seeds=16)
    assert (result.call, named(result)[0][1], result.policy) == ("localized", True, None)
    assert "Undoing that loses" in result.sentence and "first loses" not in result.sentence


@pytest.mark.slow
def test_a_picture_that_moves_otherwise_is_not_taken_for_other_pay():
    case = hovering("image", [], image=True, pays="cost")
    swap = lambda env: gymnasium.wrappers.TransformAction(env, lambda a: a[[1, 0, 2]], None)  # noqa: E731
    result = diff(case.agent, env=case.env, other_wrappers=[swap], seeds=8, max_steps=30)
    assert named(result) == [("actuation", True)] and result.found[0].keys["actions"] == [0, 1]


def keyed(env):
    space = Dict(cart=Box(-9, 9, (2,)), pole=Box(-9, 9, (2,)))
    return gymnasium.wrappers.TransformObservation(
        env, lambda o: {"cart": o[:2], "pole": o[2:]}, space
    )


@pytest.mark.slow
def test_a_controller_with_discrete_actions_and_a_dict_is_put_right():
    mistakes = [{"name": "action-swap", "where": [0, 1], "size": 0}]
    mistakes.append({"name": "shift", "where": [2], "size": 0.5})
    second = [wrapper("CartPole", mistakes, True), keyed]
    options = {"env": "CartPole-v1", "max_steps": 60, "seeds": 16}
    result = diff(
        lambda obs: balance(np.append(obs["cart"], obs["pole"])),
        wrappers=[keyed],
        other_wrappers=second,
        **options,
    )
    assert sorted(named(result)) == [("actuation", True), ("observation", True)]
    assert evaluate(result.policy, wrappers=second, **options).readouts["return"].min() == 60


@pytest.mark.slow
def test_one_foots_friction_is_laid_to_that_leg():
    pytest.importorskip("mujoco")
    options = {"env": "Walker2d-v4", "other_env": "Walker2d-v5", "seeds": 4, "max_steps": 30}
    result = diff(lambda obs: np.full(6, 0.3), **options)
    [found] = [each for each in (*result.found, *result.others) if each.kind == "dynamics"]
    assert found.keys["names"][0] == "foot angular velocity"
    assert found.keys["parameters"] == ["friction of foot_geom (0.9 to 1.9)"]


def test_places_that_one_policy_cannot_share_are_refused():
    with pytest.raises(InputError, match="cannot run in both"):
        diff(balance, env="CartPole-v1", other_env="Acrobot-v1")
    with pytest.raises(InputError, match="one policy"):
        diff((balance, balance), env="CartPole-v1", other_env="CartPole-v1")


@pytest.mark.slow
def test_the_command_finds_another_control_rate(tmp_path):
    words = "diff benchmarks.transfer_cases:balance --env CartPole-v1 --max-steps 60 --seeds 16"
    words += " --other-wrappers FrameSkip(skip=5) --readout steps --better higher --json --out"
    done = CliRunner().invoke(app, [*words.split(), str(tmp_path / "run")])
    found = json.loads(done.stdout)["findings"][0]
    assert (found["kind"], found["steps"], found["is_rate"]) == ("delay", 5, True)


def test_the_first_place_is_the_one_that_works_if_no_direction_is_known():
    flipped = Rink(act=np.negative, pay=-1, directions={})
    result = diff(brake(), env=Rink(pay=-1, directions={}), other_env=flipped, seeds=8)
    assert "Undoing that brings back 100%" in result.sentence and result.policy is not None


def test_the_policy_that_is_given_back_samples_as_it_was_scored():
    noisy = HookedMesaPolicy(brake().net, head="identity", distribution=Gaussian(-torch.ones(2)))
    flipped, options = Rink(act=np.negative), {"seeds": 8, "sample": True}
    result = diff(noisy, env=Rink(), other_env=flipped, **options)
    again = evaluate(result.policy, env=flipped, seeds=result.seeds, sample=True)
    assert again.readouts["return"] == pytest.approx(result.scores["second place, put right"])
