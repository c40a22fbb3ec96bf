from pathlib import Path

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn

from hookedmesa import (
    ActionHead,
    Add,
    Basis,
    Constant,
    HookedMesaPolicy,
    InputError,
    Intervened,
    Intervention,
    Live,
    Replace,
    ReplaceSubspace,
    ablate,
    evaluate,
    rollout,
    save_policy,
    steer,
)
from hookedmesa.analyses.export import run as exporting
from hookedmesa.analyses.export.run import export
from hookedmesa.policy.info import PolicyInfo
from tests.helpers import cli, cli_json, normal, random_policy
from tests.networks import KINDS, Block, Recurrent, policy_of, walk


def edits_everywhere(policy):
    """Each kind of edit in turn, at every site before the head that a file can hold."""
    sites = [s for name, s in policy.sites.items() if name not in ("action", *policy.wiring.heads)]
    return [
        Intervention(
            site.name,
            [
                Add(normal(site.units, seed=n) / 5),
                Replace([0]),
                ReplaceSubspace(Basis.random(site.units, 1, n)),
            ][n % 3],
            Constant(normal(*site.shape, seed=n) / 5),
        )
        for n, site in enumerate(sites)
    ]


def onnx_actions(path, episodes):
    """As a user would run the file: every episode at once, from zeros, by the inputs' names."""
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    evaluator, rows = ReferenceEvaluator(model), len(episodes.seeds)
    state = {
        entry.name: np.zeros(
            [axis.dim_value or rows for axis in entry.type.tensor_type.shape.dim], np.float32
        )
        for entry in model.graph.input
        if entry.name.startswith("state_in")
    }
    seen, actions = episodes.observations, []
    for step in range(episodes.alive.shape[1]):
        parts = seen if isinstance(seen, dict) else {"obs": seen}
        obs = {key: part[:, step].float().numpy() for key, part in parts.items()}
        action, *following = evaluator.run(None, obs | state)
        state = dict(zip(state, following, strict=True))
        actions.append(action)
    return torch.from_numpy(np.stack(actions, axis=1))[episodes.alive]


def assert_both_files_act_alike(policy, arm, env):
    wanted = rollout(policy, range(3), env=env, interventions=arm)
    for name in ("agent.onnx", "agent.safetensors"):
        export(policy, name, interventions=arm, env=env, seeds=2)
    stored = rollout("agent.safetensors", range(3), env=env)
    for found in (onnx_actions("agent.onnx", wanted), stored.actions[stored.alive]):
        torch.testing.assert_close(found, wanted.actions[wanted.alive], atol=1e-4, rtol=0)
    return wanted


SLOW = {kind: pytest.param(kind, marks=pytest.mark.slow) for kind in ("attention", "gru")}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [SLOW.get(kind, kind) for kind in KINDS])
def test_edits_at_every_site_of_every_kind_of_policy(kind):
    policy = policy_of(kind)
    plain = rollout(policy, range(3), env=walk(kind))
    edited = assert_both_files_act_alike(policy, edits_everywhere(policy), walk(kind))
    assert (edited.actions[:, 0] - plain.actions[:, 0]).abs().max() > 0.05
    assert edited.actions[edited.alive].std(dim=0).max() > 1e-3


def test_an_edit_of_one_call_leaves_the_modules_other_calls_alone():
    block = Block(4)
    policy = HookedMesaPolicy(nn.Sequential(block, block, nn.Linear(4, 2)), obs_shape=(4,))
    arm = [Intervention("net.1.act#0", Add(torch.ones(4)))]
    assert_both_files_act_alike(policy, arm, walk("vector"))


class Squeezing(nn.Module):
    def __init__(self, squeeze):
        super().__init__()
        self.first, self.last, self.squeeze = nn.Linear(4, 6), nn.Linear(3, 2), squeeze

    def forward(self, x):
        return self.last(self.squeeze(self.first(x), 0)[..., :3])


def test_a_graph_takes_one_observation_though_its_network_squeezes():
    policy, obs = HookedMesaPolicy(Squeezing(torch.squeeze), obs_shape=(4,)), normal(1, 4)
    export(policy, "agent.onnx")
    [action] = ReferenceEvaluator("agent.onnx").run(None, {"obs": obs.numpy()})
    torch.testing.assert_close(torch.tensor(action), policy(obs))


def test_a_graph_that_fails_on_one_observation_is_not_written():
    with pytest.raises(InputError, match="not written"):
        export(HookedMesaPolicy(Squeezing(torch.Tensor.squeeze_), obs_shape=(4,)), "agent.onnx")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_attention_is_written_without_gradients_too(mode):
    policy = policy_of("attention")
    policy(normal(2, 4))
    with mode():
        assert export(policy, "agent.onnx").check.largest_error < 1e-4


def test_a_graph_in_float64_comes_with_a_warning():
    policy = HookedMesaPolicy(nn.Sequential(nn.Linear(4, 2), nn.ELU()).double())
    assert "policy.float()" in str(export(policy, "doubles.onnx").run.notes)
    assert "float64" not in str(export(policy.float(), "floats.onnx").run.notes)


def test_a_memory_that_does_not_start_at_zero():
    policy = HookedMesaPolicy(
        Recurrent(nn.GRU, 5, 3), head="argmax", initial_state=lambda n: torch.ones(1, n, 5)
    )
    arm = [Intervention("distribution.logits", Add(torch.tensor([0.1, 0, 0])))]
    assert_both_files_act_alike(policy, arm, walk("vector", discrete=True))


def test_the_normaliser_its_clip_and_the_environments_bounds_are_built_in():
    policy = random_policy(
        (3, 8, 1), obs_mean=[1, 2, 3], obs_std=[1, 1, 2], obs_clip=2, head="clip"
    )
    policy.net[-1].bias.data += 50
    with pytest.raises(InputError, match="bounds"):
        export(policy, "agent.onnx")
    env = lambda: gymnasium.make("Pendulum-v1", max_episode_steps=5)  # noqa: E731
    assert assert_both_files_act_alike(policy, [], env).actions.unique().tolist() == [2]
    policy.net[-1].bias.data -= 50
    for path in Path().glob("agent.*"):
        path.unlink()
    assert_both_files_act_alike(policy, [Intervention("input.obs", Add(torch.ones(3)))], env)


def test_a_discrete_observation_is_coded_in_the_file():
    policy = random_policy((16, 8, 4), head="argmax", obs_categories=[16])
    assert_both_files_act_alike(policy, [Intervention("net.1", Replace([0]))], "FrozenLake-v1")


class Offset(gymnasium.Wrapper):
    """FrozenLake, with its states counted from 5 and its actions from -2."""

    def __init__(self):
        super().__init__(gymnasium.make("FrozenLake-v1", max_episode_steps=8))
        self.observation_space = gymnasium.spaces.Discrete(16, start=5)
        self.action_space = gymnasium.spaces.Discrete(4, start=-2)

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return obs + 5, info

    def step(self, action):
        obs, *rest = self.env.step(int(action) + 2)
        return obs + 5, *rest


@pytest.mark.parametrize("arm", [[], [Intervention("net.1", Replace([0]))]])
def test_spaces_that_do_not_start_at_zero(arm):
    policy = random_policy((16, 8, 4), head="argmax", obs_categories=[16])
    assert_both_files_act_alike(policy, arm, Offset)
    with pytest.raises(InputError, match="start=-2"):
        rollout("agent.onnx", [0], env=Offset)


def test_masks_are_an_input_of_the_graph():
    policy = random_policy((4, 8, 3), head=ActionHead("argmax", masked=True))
    assert export(policy, "agent.onnx").checked_on == "random draws"
    given = {"obs": normal(3, 4).numpy(), "action_masks": np.eye(3, dtype=np.float32)}
    assert ReferenceEvaluator("agent.onnx").run(None, given)[0].tolist() == [0, 1, 2]


@pytest.mark.slow
def test_named_edits_are_those_that_steer_and_ablate_tried():
    policy, world = policy_of("gru"), {"env": walk("gru"), "seeds": 12}
    tried = [
        steer(policy, "probe:obs:2", strengths=[0.5], **world),
        ablate(policy, units=[[1, 2]], controls=0, **world),
        ablate(policy, directions=["component:1"], method="zero", controls=0, **world),
        ablate(policy, units=[3], channels=True, controls=0, **world),
    ]
    named = [
        {"direction": "probe:obs:2", "strength": 0.5},
        {"units": [1, 2]},
        {"direction": "component:1", "method": "zero"},
        {"units": [3], "channels": True},
    ]
    for result, edits in zip(tried, named, strict=True):
        written = export(policy, "agent.safetensors", overwrite=True, **edits, **world)
        found = evaluate([policy, "agent.safetensors"], **world)
        wanted = pytest.approx(result.cells["effect"][0], abs=1e-4)
        assert found.differences["difference"][0] == wanted != 0
        assert written.cells["effect"][0] == wanted
        assert written.edits[0] in found.run.policies[1].provenance


@pytest.mark.parametrize("name", ["agent.onnx", "agent.safetensors"])
@pytest.mark.parametrize("discrete", [False, True])
def test_a_file_that_acts_otherwise_is_not_written(name, discrete, monkeypatch):
    monkeypatch.setattr(exporting, "built_in", lambda agent, edits: agent.policy)
    policy = random_policy(head="argmax" if discrete else "tanh")
    Path(name).write_text("earlier")
    with pytest.raises(InputError, match="not written"):
        export(Intervened(policy, [Intervention("net.1")], "silenced"), name, overwrite=True)
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [(name, "earlier")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"interventions": [Intervention("net.1", when=lambda step: True)]}, "some steps"),
        ({"interventions": [Intervention("net.1", lambda value, _: 2 * value)]}, "edit other"),
        ({"interventions": [Intervention("net.1", donor=Live(random_policy()))]}, "donor other"),
        ({"interventions": [Intervention("action", donor=Live(lambda obs: obs))]}, "controller"),
        ({"interventions": [Intervention("net.1", Replace([16]))]}, "between 0 and 15"),
        ({"interventions": [Intervention("net.1", donor=Constant(np.nan))]}, "NaN"),
        ({"units": [1], "method": "resample"}, "zero or mean"),
        ({"direction": "component:1"}, "strength"),
        ({"strength": 1.0}, "goes with direction"),
        ({"layer": "net.1"}, "does nothing"),
        ({"path": "agent.pt"}, "must end in"),
    ],
)
def test_what_a_file_cannot_hold_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        export(random_policy(), **{"path": "agent.safetensors"} | options)
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_the_command_replaces_no_file_unasked_and_never_its_input():
    save_policy(random_policy(), "agent.safetensors")
    assert cli_json("export", "agent.safetensors", "agent.onnx")["check"]["states"] == 500
    before = {path: path.read_bytes() for path in Path().iterdir()}
    edited = ["export", "agent.safetensors", "--units", "1+2", "--seeds", 2]
    assert "--overwrite" in cli(*edited, "agent.onnx").stderr
    assert "an input" in cli(*edited, "agent.safetensors", "--overwrite").stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
    assert "units 1+2" in cli(*edited, "agent.onnx", "--overwrite", "--out", "run").stdout
    assert Path("agent.onnx").read_bytes() != before[Path("agent.onnx")]


@pytest.mark.parametrize("name", ["agent.onnx", "agent.safetensors"])
def test_an_ablated_reading_may_be_infinite(name):
    policy, obs = random_policy((4, 8, 2), head="identity"), normal(3, 4)
    export(policy, name, interventions=[Intervention("input.obs", Replace([1]))])
    found = HookedMesaPolicy.from_pretrained(name)(obs.index_fill(1, torch.tensor(1), torch.inf))
    torch.testing.assert_close(found, policy(obs.index_fill(1, torch.tensor(1), 0)))


def test_an_mlp_with_ablated_units_is_read_back_as_an_mlp():
    policy, arm = random_policy((4, 8, 2)), [Intervention("net.1", Replace([1]), Constant(0.5))]
    for name in ("agent.onnx", "agent.safetensors"):
        export(policy, name, interventions=arm)
    graph, stored = map(HookedMesaPolicy.from_pretrained, ("agent.onnx", "agent.safetensors"))
    assert type(graph.net) is nn.Sequential
    torch.testing.assert_close(graph(normal(3, 4)), stored(normal(3, 4)))


@pytest.mark.parametrize("name", ["agent.onnx", "agent.safetensors"])
@pytest.mark.parametrize(("unstated", "action"), [(False, 50), (True, 2)])
def test_a_file_is_clipped_to_the_bounds_only_if_its_policy_was(name, unstated, action):
    policy = random_policy((3, 8, 1), head="identity", info=PolicyInfo(head_unstated=unstated))
    nn.init.zeros_(policy.net[-1].weight)
    nn.init.constant_(policy.net[-1].bias, 50)
    export(policy, name)
    env = lambda: gymnasium.make("Pendulum-v1", max_episode_steps=2)  # noqa: E731
    assert rollout(name, [0], env=env).actions.unique().tolist() == [action]


def test_nested_interventions_are_built_in_and_a_controller_is_refused():
    arms = [[Intervention("net.1", Replace([unit]))] for unit in (0, 1)]
    nested = Intervened(Intervened(random_policy(), arms[0], "one"), arms[1], "two")
    assert len(export(nested, "agent.safetensors").edits) == 2
    for agent in (lambda obs: obs, Intervened(lambda obs: obs, [], "same")):
        with pytest.raises(InputError, match="is a controller"):
            export(agent, "agent.onnx")
        with pytest.raises(InputError, match="controller"):
            save_policy(agent, "other.safetensors")
