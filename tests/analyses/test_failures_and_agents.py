"""An edit or a checkpoint that fails costs only itself, and an agent is taken for what it is."""

import copy
import pickle
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from hookedmesa import (
    HookedMesaPolicy,
    InputError,
    Intervened,
    Intervention,
    Replace,
    ablate,
    evaluate,
    features,
    inspect,
    probe,
    report,
    steer,
    timeline,
    trace,
)
from tests.analyses.gap_kit import QUICK, chain, task
from tests.helpers import cli, cli_json


class Brittle(gymnasium.Env):
    """The first action should repeat the observation. On every eighth seed, the simulator blows up
    if `breaks` holds of the action."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(-100, 100, (2,))

    def __init__(self, breaks):
        self.breaks = breaks

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_brittle, self.steps = seed % 8 == 3, 0
        self.seen = self.np_random.uniform(0.2, 1, 1).astype(np.float32)
        return self.seen, {}

    def step(self, action):
        if self.is_brittle and self.breaks(*action, *self.seen):
            raise FloatingPointError("unstable")
        self.steps += 1
        return self.seen, -abs(float(action[0] - self.seen[0])), False, self.steps == 3, {}


def brittle(breaks):
    return {"env": lambda: Brittle(breaks), "seeds": 8, "jobs": 1}


@pytest.fixture
def echo():
    """Units 0 and 1 each give the observation to one action. Unit 2 feeds nothing."""
    first, last = nn.Linear(1, 3, bias=False), nn.Linear(3, 2, bias=False)
    first.weight.data[:], last.weight.data = 1, torch.eye(3)[:2]
    return HookedMesaPolicy(nn.Sequential(first, nn.ReLU(), last), head="identity")


def failures(result):
    assert str(result).count("10003") == sum("10003" in note for note in result.run.notes)
    return [note.partition(" failed")[0] for note in result.run.notes if "unstable" in note]


def test_a_unit_whose_ablation_breaks_the_simulator(echo):
    result = ablate(echo, method="zero", **brittle(lambda a, b, seen: b == 0))
    cells = result.cells.set_index("target")
    assert cells["failed"].to_dict() == {"unit 0": 0, "unit 1": 1, "unit 2": 0}
    sound = ablate(echo, method="zero", **brittle(lambda *_: False)).cells
    assert cells["effect"].tolist() == sound["effect"].tolist()
    assert result.sentence.startswith("Zeroing unit 1 of net.1 makes 1 of 8 episodes fail")
    assert failures(result) == ["The episode of policy without unit 1 on seed 10003"]


def test_one_policys_failure_is_not_anothers(echo):
    other = echo.variant()
    other.info = replace(other.info, name="other")
    both = ablate([echo, other], method="zero", **brittle(lambda a, b, seen: b == 0))
    assert [len(failures(each)) for each in both.each] == [1, 1]


def test_a_strength_that_breaks_the_simulator(echo):
    world = brittle(lambda a, b, seen: a > seen + 2 and b == seen)
    result = steer(echo, torch.eye(3)[0], strengths=[1, 10], **world)
    own = result.cells.query("not is_random")
    assert own["failed"].tolist() == [0, 1] and (own["effect_high"] < 0).all()
    assert failures(result) == ["The episode of policy with direction at strength 10 on seed 10003"]
    assert (result.save("run") / "steering.csv").exists()


def test_a_reconstruction_that_breaks_the_simulator(echo):
    result = features(echo, steps=5, **brittle(lambda a, b, seen: abs(b - seen) > 1e-3))
    cells = result.cells.set_index("reconstruction")
    assert cells["failed"][["principal components", "mean"]].tolist() == [0, 1]
    assert cells["effect"].notna().all() and cells["mean_return"].notna().all()
    assert "The episode of policy with the mean in place of net.1 on seed 10003" in failures(result)


def test_a_restoration_that_breaks_the_simulator(echo):
    result = trace(echo, 0, method="zero", **brittle(lambda a, b, seen: a == 0 < b))
    assert result.circuit == {"net.1": [0]} and result.restored == pytest.approx(1)
    assert "The episode of policy with unit 1 of net.1 restored on seed 10003" in failures(result)


def test_a_corruption_that_breaks_the_simulator(echo):
    result = trace(echo, 0, method="zero", **brittle(lambda a, b, seen: a == 0))
    assert result.circuit == {"net.1": [0]}
    assert result.sentence.startswith("The corruption makes 1 of 8 episodes fail")
    assert failures(result) == ["The episode of policy with channel 0 set to zero on seed 10003"]
    with pytest.raises(InputError, match=r"Too few episodes.*seed 3 .*unstable"):
        trace(echo, 0, method="zero", **brittle(lambda a, b, seen: a == 0) | {"seeds": [3, 4]})


@pytest.mark.parametrize("head", ["identity", "argmax"])
def test_a_checkpoint_whose_actions_are_nan_diverged(head):
    def checkpoint(size):
        net = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
        for layer in net[:3]:
            layer.weight.data, layer.bias.data = size * layer.weight.data.abs(), torch.zeros(2)
        net[3].weight.data = torch.tensor([[1.0, -1], [-1, 1]])
        return HookedMesaPolicy(net, head=head)

    env = task() if head == "identity" else "CartPole-v1"
    result = timeline([checkpoint(1), checkpoint(1e30)], env=env, seeds=4)
    assert result.cells["diverged"].tolist() == [False, True]
    assert result.sentence.startswith("The run diverged at policy (2)") and "NaN" in result.sentence


def test_a_policy_that_breaks_the_simulator_is_named_and_spares_the_timeline(echo):
    run = [copy.deepcopy(echo) for _ in range(3)]
    run[1].net[2].weight.data *= 0.5
    run[2].net[2].weight.data *= 5
    options = brittle(lambda first, second, seen: first > 2 * seen)
    with pytest.raises(InputError, match=r"policy \(3\) on seed 10003"):
        evaluate(run, **options)
    result = timeline(run, budget=400, **options)
    assert result.change == (0, 1) and not result.cells["diverged"].any()
    assert "cannot be scored at policy (3)" in result.sentence and "10003" in result.sentence
    assert report(result.save("run"))
    with pytest.raises(InputError, match="10003"):
        timeline(run, **brittle(lambda *_: True))


def test_probe_suggests_no_edit_of_a_site_that_feeds_nothing():
    class Forked(nn.Module):
        def __init__(self):
            super().__init__()
            self.aside, self.out = nn.Linear(4, 8), nn.Linear(4, 2)

        def forward(self, obs):
            self.aside(obs)
            return self.out(obs)

    policy = HookedMesaPolicy(Forked(), head="clip")
    result = probe(policy, targets=["obs:3"], layers=["net.aside"], env=task(), seeds=16)
    assert result.cells["r2_test"].min() > 0.9 and not result.next_steps


@pytest.mark.slow
def test_an_sb3_checkpoint_whose_normaliser_is_nan_diverged():
    env = VecNormalize(make_vec_env("CartPole-v1"))
    model = PPO("MlpPolicy", env, seed=0, device="cpu").learn(0)
    Path("run").mkdir()
    for step, mean in ((100, 0), (200, 0), (300, np.nan)):
        env.obs_rms.mean[:] = mean
        model.save(f"run/rl_model_{step}_steps.zip")
        Path(f"run/rl_model_vecnormalize_{step}_steps.pkl").write_bytes(pickle.dumps(env))
    found = cli_json("timeline", "run", "--env", "CartPole-v1", "--seeds", 4)
    assert [cell["diverged"] for cell in found["cells"]] == [False, False, True]
    assert found["sentence"].startswith("The run diverged at checkpoint 300, after checkpoint 200")
    assert timeline("run", env="CartPole-v1", seeds=4).to_dict()["cells"] == found["cells"]


@pytest.mark.parametrize("lag", [0.5, 0.6, 3])
def test_the_ranking_and_its_sentence_agree(lag):
    result = evaluate([chain()] * 3, env=task(), seeds=16)
    noise = np.tile([-1.0, 1.0], 8)
    scores = (0 * noise, noise - lag, 0 * noise - 9)
    each = [replace(e, readouts={"return": s}) for e, s in zip(result.each, scores, strict=True)]
    lead, table, *_ = replace(result, each=tuple(each)).describe()
    high = float(table.rows[2][2].split(", ")[1].rstrip("]"))
    assert ("does not measurably differ" in lead.text) == (high >= 0) == (lag < 1)


def repeat(obs):
    return obs[:2]


def idle(obs):
    return 0 * obs[:2]


def halved():
    return Intervened(chain(), [Intervention("net.3", Replace([1, 5]))], "halved")


NEEDS_NETWORK = {
    ablate: [],
    features: [],
    inspect: [],
    probe: [],
    steer: ["--direction", "component:1"],
    trace: ["--corrupt", "0"],
}


@pytest.mark.parametrize("analysis", NEEDS_NETWORK)
def test_looking_inside_needs_a_network(analysis):
    more = NEEDS_NETWORK[analysis]
    for agent, name in ((repeat, "repeat"), (halved(), "halved")):
        with pytest.raises(InputError, match=f"^This looks inside one network, and {name} is a"):
            analysis(agent, *more[1:])
    ran = cli(analysis.__name__, f"{__name__}:repeat", *more)
    assert ran.exit_code == 2 and "This looks inside one network" in ran.stderr


@pytest.mark.slow
@pytest.mark.parametrize("analysis", [evaluate, timeline])
def test_any_agent_is_named_saved_and_reported(analysis, caplog):
    options = QUICK if analysis is timeline else {"seeds": 4}
    result = analysis([repeat, halved()], env=task(), **options)
    described = [(each["name"], each["format"]) for each in result.to_dict()["policies"]]
    assert described == [("repeat", "controller"), ("halved", "policy with interventions")]
    assert "repeat beats halved" in str(result) or "from repeat to halved" in result.sentence
    report(result.save("run"))
    assert any("halved" in page.read_text("utf-8") for page in Path("run").rglob("*.html"))
    assert "could not be made" not in caplog.text


def test_the_command_compares_controllers_and_suggests_a_diff():
    world = ["--env", "tests.analyses.gap_kit:Echo", "--max-steps", 4, "--seeds", 4]
    ran = cli("eval", f"{__name__}:repeat", f"{__name__}:idle", *world, "--out", "run")
    assert ran.exit_code == 0, ran.stderr
    assert f"hookedmesa diff {__name__}:repeat {__name__}:idle" in ran.stderr
