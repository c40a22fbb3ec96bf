import shlex
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from hookedmesa import HookedMesaPolicy, InputError, ablate, probe, rollout, save_policy, steer
from hookedmesa.analyses.probe.concepts import probe_direction
from hookedmesa.analyses.probe.run import concept_direction
from hookedmesa.directions.probes import control_task, fit_nonlinear, whitened
from hookedmesa.directions.targets import Split, Target
from hookedmesa.episodes.trial import prepare
from tests.helpers import cli, cli_json, normal
from tests.networks import KINDS, policy_of, walk


class Signs(gymnasium.Env):
    """Each observation is drawn afresh, so an `info` that is one step out tells nothing."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    action_space = spaces.Box(-np.inf, np.inf, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        obs, info = self.draw()
        return obs, info | {"start": float(obs[3])}

    def draw(self):
        obs = self.np_random.normal(size=4).astype(np.float32)
        third = int(np.digitize(obs[1], [-0.5, 0.5]))
        return obs, {
            "first": float(obs[0]),
            "deep": {"first": float(obs[0])},
            # Its numbers are out of order, so no line through them fits.
            "room": [0, 2, 1][third],
            "as_float": [0.0, 2.0, 1.0][third],
            "side": ["left", "middle", "right"][third],
            "alarm": bool(self.np_random.random() < 0.05),
            "same": bool(obs[0] * obs[1] > 0),
            "serial": int(1000 * obs[0]),
        }

    def step(self, action):
        self.steps += 1
        obs, info = self.draw()
        ended = self.steps == 30
        return obs, float(action[0]), ended, False, info | ({"score": 1.0} if ended else {})


@pytest.fixture
def reader():
    """Its layer holds every channel. Its action reads the first alone, and its value the third."""
    mixing = normal(24, 4)
    layers = nn.Linear(4, 24, bias=False), nn.Identity(), nn.Linear(24, 1, bias=False)
    layers[0].weight.data, layers[2].weight.data = mixing, mixing.pinverse()[:1]
    critic = nn.Linear(4, 1)
    critic.weight.data = torch.eye(4)[2:3]
    return HookedMesaPolicy(nn.Sequential(*layers), head="identity", critic=critic)


def scores(policy, targets, **options):
    options = {"env": Signs, "seeds": 40, "layers": ["net.0"]} | options
    cells = probe(policy, targets=targets, **options).cells
    return cells[cells["layer"] == cells["layer"].iloc[-1]].set_index("feature")


def test_info_goes_with_the_observation_that_it_came_with(reader):
    targets = {name: name for name in ("info:first", "info:deep.first", "info:start")}
    cells = scores(reader, targets | {"late": lambda run: run.infos["first"]})
    assert (cells["r2_test"].iloc[:3] > 0.99).all()
    assert cells["n_samples"].tolist() == [1200, 1200, 40, 1200]
    assert cells.loc["late", "r2_test"] < 0.05


def test_channels_and_the_value_are_targets(reader):
    reader.net[0].weight.data[:, 3] = 0
    targets = ["obs:2", "obs:c", "obs:d", "value"]
    cells = scores(reader, targets, channel_names=list("abcd"))
    assert (cells["r2_test"] > 0.99).tolist() == [True, True, False, True]
    found = [concept_direction(reader, t, layer="net.0", env=Signs) for t in ("obs:2", "value")]
    torch.testing.assert_close(*(basis.directions for basis in found), atol=1e-4, rtol=0)


def test_no_layer_gains_on_a_channel_that_is_merely_small(reader):
    reader.net[0].weight.data *= 1000
    tiny = normal(12, 30, 4) / 1000
    cells = probe(reader, targets="obs:2", layers=["net.0"], observations=tiny).cells
    assert cells["delta_r2_vs_input"].abs().max() < 0.01


def test_a_dicts_channels_are_counted_key_after_key():
    policy = policy_of("dict")
    targets = ["obs:1", "obs:2", "obs:position"]
    cells = scores(policy, targets, env=walk("dict"), layers=["net.inputs.position"])
    assert (cells["r2_test"] > 0.99).tolist() == [False, True, True]


def test_classes_are_not_regressed_on_their_numbers(reader):
    cells = scores(reader, ["info:room", "info:side", "info:room:number", "info:side=left"])
    room, side, number, left = cells.to_dict("records")
    assert room["balanced_accuracy"] > 0.95 > 0.5 > number["r2_test"]
    assert room["balanced_accuracy"] == pytest.approx(side["balanced_accuracy"], abs=0.01)
    assert room["r2_test"] == pytest.approx(side["r2_test"])
    assert [room["chance"], left["chance"]] == pytest.approx([1 / 3, 1 / 2])
    assert np.isnan(number["balanced_accuracy"])
    assert scores(reader, "info:as_float")["balanced_accuracy"].item() == room["balanced_accuracy"]


def test_a_rare_class_that_nothing_shows_scores_as_a_guess(reader):
    [row] = scores(reader, "info:alarm").to_dict("records")
    # Always saying no would be right at 95% of the steps.
    assert row["balanced_accuracy_low"] < 0.5 < row["balanced_accuracy_high"] < 0.95


def test_a_discrete_observation_is_a_class():
    policy = HookedMesaPolicy(
        nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4)),
        obs_categories=[16],
        head="argmax",
    )
    cells = scores(policy, "obs:0", env="FrozenLake-v1", sample=True)
    assert cells["balanced_accuracy"].item() > 0.9 > 0.3 > cells["chance"].item()


@pytest.mark.slow
def test_the_nonlinear_probe_finds_what_a_line_cannot_and_not_noise(reader):
    targets = {
        "same": "info:same",
        "product": lambda run: run.observations[..., :2].prod(dim=-1),
        "noise": lambda run: normal(*run.alive.shape),
    }
    same, product, noise = scores(reader, targets, nonlinear=True).to_dict("records")
    assert same["nonlinear"] > 0.9 > 0.65 > same["balanced_accuracy"]
    assert product["nonlinear"] > 0.9 > 0.1 > product["r2_test"]
    assert min(same["selectivity_low"], product["selectivity_low"]) > 0.1
    assert noise["nonlinear"] < 0.05 > noise["selectivity"]


def test_a_target_that_is_as_arbitrary_as_the_control_has_no_selectivity(reader):
    corners = lambda run: ((run.observations > 0) * 2 ** torch.arange(4)).sum(dim=-1)  # noqa: E731
    labels = torch.tensor([0, 1, 1, 0, 1, 0, 0, 1] * 2)
    episodes = rollout(reader, range(40), env=Signs)
    inputs = episodes.observations.flatten(0, 1).sign().numpy()
    target = Target.of("rote", labels[corners(episodes)].reshape(-1, 1).numpy(), "class")
    split = Split.by_episode(np.repeat(np.arange(40), 30))
    control = control_task(inputs, target, split)
    assert 0.2 < (control.labels == target.labels).mean() < 0.8
    # With only 16 different inputs, any labelling of them can be learned.
    for task in (target, control):
        assert fit_nonlinear(whitened(inputs, split), task, split)[0] > 0.99


def test_steering_tells_what_is_used_from_what_is_only_there(reader):
    options = {"layer": "net.0", "env": Signs, "seeds": 64}
    used, idle = (
        steer(reader, f"probe:obs:{channel}", strengths=[1], **options).cells["effect"][0]
        for channel in (0, 2)
    )
    assert used > 10 * abs(idle)


def test_the_weights_read_a_channel_and_the_pattern_writes_it(reader):
    trial, [ready] = prepare([reader], {"env": Signs})
    mixing = reader.net[0].weight.detach()
    for spec, wanted in {"obs:1": mixing[:, 1], "obs:1:weights": mixing.pinverse()[1]}.items():
        found = probe_direction(ready, ready.site("net.0"), trial, spec).directions[:, 0]
        assert torch.cosine_similarity(found, wanted, dim=0) > 0.995
    assert torch.cosine_similarity(mixing[:, 1], mixing.pinverse()[1], dim=0) < 0.99


def test_ablating_a_pattern_leaves_no_line_to_decode(reader):
    basis = concept_direction(reader, "obs:0", layer="net.0", env=Signs).directions
    reader.net[0].weight.data -= basis @ basis.T @ reader.net[0].weight.data
    # Four channels that are mixed into 24 units leave three directions.
    assert scores(reader, "obs:0")["r2_test"].item() < 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_policy_has_concepts_and_directions(kind):
    policy = policy_of(kind, discrete=True)
    options = {"env": walk(kind, discrete=True), "seeds": 30, "sample": True}
    cells = probe(policy, targets=["info:x", "action"], **options).cells.groupby("feature")
    assert cells["balanced_accuracy"].count().gt(0).to_dict() == {"action": True, "info:x": False}
    result = ablate(policy, directions=["probe:info:x:pattern"], controls=2, **options)
    assert result.cells["controls"].item() == 2


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("info:frist", "Did you mean 'first'"),
        ("info:score", "only as an episode ends"),
        ("info:serial", "info:serial:number"),
        ("info:deep", "other than numbers"),
        ("info:side:number", "other than numbers"),
        ("info:side=up", "left, middle, right"),
        ("info:room:clas", ":class or :number"),
        ("obs:4", "between 0 and 3"),
        ("obs:speed", "channel_names"),
        ("valu", "Did you mean 'value'"),
        ("no_such_module:f", "No module"),
        ("math:sqrt", "math:sqrt failed with TypeError"),
        ([], "number of targets"),
    ],
)
def test_targets_that_cannot_be_used(reader, target, message):
    with pytest.raises(InputError, match=message):
        scores(reader, target, seeds=8)


@pytest.mark.slow
def test_the_commands_that_a_probe_prints_run_as_they_are(reader):
    save_policy(reader, "my agent.safetensors")
    Path("my_concepts.py").write_text("def high(run):\n    return run.observations[..., 0] > 0\n")
    where = ["my agent.safetensors", "--env", f"{__name__}:Signs", "--seeds", 16, "--max-steps", 9]
    targets = ["--target", "my_concepts:high", "--target", "info:side", "--layers", "net.0"]
    shown = cli("probe", *where, *targets, "--target", "info:alarm").stderr
    commands = [shlex.split(line)[1:] for line in shown.splitlines() if line[:10] == "hookedmesa"]
    assert [words[0] for words in commands] == ["steer", "ablate"] * 2
    results = [cli_json(*words) for words in commands]
    assert {result["settings"]["env"]["max_steps"] for result in results} == {9}
    assert results[0]["cells"][6]["effect_low"] > 0


@pytest.mark.parametrize("targets", [None, {"third": lambda run: run.observations[..., 2]}])
def test_scores_do_not_depend_on_the_scale_of_an_input_or_a_layer(reader, targets):
    """An untrained layer's values are often small, and it would seem to hold less."""
    reader.net[0].weight.data /= 10
    options = {"targets": targets, "layers": ["net.0"], "observations": normal(12, 30, 4) / 1000}
    cells = probe(reader, **options).cells
    assert (cells["r2_test"] > 0.99).all()
    assert (cells["r2_untrained"].dropna() > 0.99).all()


def test_a_linear_layer_never_beats_its_input(reader):
    # Two channels move together, so that the ridge's penalty costs the input a little.
    seen = normal(40, 30, 4)
    seen[..., 1] = seen[..., 0] + seen[..., 1] / 2
    result = probe(reader, targets=["obs:0", "obs:1"], layers=["net.0"], observations=seen)
    assert (result.cells["delta_r2_vs_input_low"].iloc[-2:] > 0).all()
    assert "obs:0 and obs:1, but not clearly better" in result.describe()[0].text


def test_two_test_episodes_seldom_decode_a_coin(reader):
    coins = np.random.default_rng(0).integers(2, size=(30, 8, 30))
    targets = {f"coin {n}": lambda _, own=own: own for n, own in enumerate(coins)}
    cells = scores(reader, targets, seeds=8)
    assert (cells["balanced_accuracy_low"] > cells["chance"]).sum() <= 2


def test_a_blurred_input_is_noted():
    net = nn.Sequential(nn.Conv2d(1, 2, 20, 20), nn.Flatten(), nn.Linear(8, 1))
    policy = HookedMesaPolicy(net, obs_shape=(1, 40, 40))
    result = probe(policy, layers=["net.1"], observations=normal(6, 4, 1, 40, 40))
    assert any("was blurred" in note for note in result.run.notes)
