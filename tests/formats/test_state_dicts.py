import argparse
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from hookedmesa import InputError
from hookedmesa.errors import NotFiniteError
from tests.formats.checkpoints import MEAN, OBS, STD, close, keyed, layer, load, mlp
from tests.helpers import cli

NET, CRITIC = mlp(6, 8, 8, 8, 2), mlp(6, 8, 1, seed=5)
A, B, C, D = NET[::2]
OWN_CLASS = """
import torch
from torch import nn
from hookedmesa import HookedMesaPolicy

class Skip(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.inner, self.out = nn.Linear(6, width), nn.Linear(6 + width, 2)

    def forward(self, obs):
        return self.out(torch.cat([obs, self.inner(obs).relu()], 1))

def wide():
    return Skip(9)

def wrapped():
    return HookedMesaPolicy(Skip(), action_scale=3)
"""
SKIP = {"inner": A, "out": layer(14, 2)}


@pytest.mark.parametrize(
    "saved",
    [
        NET.state_dict(),
        keyed({"_orig_mod": NET}),
        keyed({"module.net": NET}),
        keyed({"fc3": C, "fc1": A, "fc10": D, "fc2": B}),
        keyed({"input": A, "hidden_1": B, "hidden_2": C, "output": D}),
        keyed({"layers": nn.ModuleList([A, B, C]), "head": D}),
        keyed({"body": NET[:-1], "mean": D, "log_std": layer(8, 2)}),
        {"model_state": NET.state_dict(), "score": np.float64(1), "args": argparse.Namespace(a=1)},
        {"agent": {"actor": NET.state_dict(), "critic": CRITIC.state_dict()}, "step": 1},
        {"online": NET.state_dict(), "target": mlp(6, 8, 8, 8, 2, seed=9).state_dict()},
    ],
)
def test_layers_that_can_run_in_one_order(saved):
    torch.save(saved, "weights.pt")
    close(load("weights.pt", activation="elu", head="tanh")(OBS), NET(OBS).tanh())


def test_only_a_bare_sequential_needs_no_head():
    torch.save(NET.state_dict(), "bare.pt")
    close(load("bare.pt", activation="elu")(OBS), NET(OBS))
    torch.save(keyed({"actor": NET, "log_std": torch.zeros(2)}), "own.pt")
    result = cli("inspect", "own.pt")
    assert result.exit_code == 2
    assert "--activation NAME; and --head NAME" in result.stderr


def test_normalisation_layers_in_a_sequential():
    batch = nn.BatchNorm1d(8)
    batch(A(OBS))
    net = nn.Sequential(A, batch, nn.ELU(), B, nn.ELU(), nn.LayerNorm(8), D).eval()
    torch.save(net.state_dict(), "weights.pt")
    close(load("weights.pt", activation="elu")(OBS), net(OBS))


@pytest.mark.parametrize(
    ("parts", "value"),
    [
        ({"actor": NET, "critic": CRITIC}, CRITIC(OBS)),
        ({"body": NET[:-1], "pi": D, "v": layer(8, 1)}, layer(8, 1)(NET[:-1](OBS))),
    ],
)
def test_a_critic_is_told_by_its_name(parts, value):
    torch.save(keyed(parts), "weights.pt")
    step = load("weights.pt", activation="elu", head="argmax:2").step(OBS, None)
    close(step.action, NET(OBS).argmax(1))
    close(step.value, value)


@pytest.mark.parametrize(
    "saved",
    [
        keyed({"a": A, "b": B, "c": C, "d": D}),
        keyed({"fc1": A, "fc2": layer(8, 6), "fc3": A, "fc4": layer(8, 1)}),
        keyed({"fc1": A, "advantage": D, "value": layer(8, 1)}),
        keyed({"fc1": A, "ln1": nn.LayerNorm(8), "fc2": D}),
        keyed({"fc1": A, "fc2": D, "gain": torch.ones(2)}),
        keyed({"conv": nn.Conv2d(1, 2, 3), "fc": D}),
        keyed({"fc1": A, "fc2": B, "fc3": D, "action_scale": torch.ones(2)}),
        keyed(SKIP),
        nn.Sequential(A, nn.ELU(), nn.Dropout(), D).state_dict(),
        {"encoder": NET.state_dict(), "actor_critic": NET.state_dict()},
    ],
)
def test_any_other_layout_shows_how_to_give_the_class(saved):
    torch.save(saved, "weights.pt")
    with pytest.raises(InputError, match=r"module=.*def make"):
        load("weights.pt", activation="elu", head="identity")


@pytest.mark.parametrize(
    "entry",
    [
        {"obs_mean": MEAN.numpy()},
        {"config": {"normalize_obs": True}},
        {"obs_rms": [MEAN, STD]},
        {"centre": MEAN},
        {"extras": {"a": {"m": MEAN.tolist()}}},
        {"pair": (MEAN.numpy(), STD.numpy())},
        {"obs_scale": 255},
    ],
)
def test_statistics_beside_the_weights_are_not_skipped(entry):
    torch.save({"model": NET.state_dict()} | entry, "weights.pt")
    with pytest.raises(InputError, match="normalizer="):
        load("weights.pt", activation="elu", head="identity")


@pytest.mark.parametrize("name", ["obs_rms.pkl", "weights_norm.npz", "state_mean.npy", "scaler.pt"])
def test_statistics_in_the_same_folder_are_not_skipped(name):
    torch.save({"model": NET.state_dict(), "scores": MEAN, "sizes": [8] * 6}, "weights.pt")
    given = {"activation": "elu", "head": "identity"}
    for other in ("reward_rms.pkl", "statistics.json"):
        Path(other).touch()
    close(load("weights.pt", **given)(OBS), NET(OBS))
    Path(name).touch()
    with pytest.raises(InputError, match=f"normalizer=.*{name}"):
        load("weights.pt", **given)
    close(load("weights.pt", normalizer="none", **given)(OBS), NET(OBS))


def test_an_activations_parameters():
    net = mlp(6, 8, 2, activation=lambda: nn.LeakyReLU(0.3))
    torch.save(net.state_dict(), "weights.pt")
    with pytest.raises(InputError, match="leakyrelu:SLOPE"):
        load("weights.pt", activation="leakyrelu", head="identity")
    close(load("weights.pt", activation="leakyrelu:0.3", head="identity")(OBS), net(OBS))
    assert "alpha" in load("weights.pt", activation="elu", head="identity").info.notes[0]
    assert not load("weights.pt", activation="elu:0.5", head="identity").info.notes
    for wrong in ("relu:2", "elu:steep", "hardtanh:2:1", "prelu", "relu,tanh"):
        with pytest.raises(InputError, match=r"Write it as|not a prelu|leave out"):
            load("weights.pt", activation=wrong, head="identity")


def save_parametrised(path):
    net = mlp(6, 8, 2)
    nn.utils.parametrizations.weight_norm(net[2])
    torch.save(net.state_dict(), path)


@pytest.mark.parametrize(
    ("save", "remedy"),
    [
        (lambda path: torch.save((NET.state_dict(), MEAN.numpy()), path), "normalizer="),
        (lambda path: torch.save(NET.state_dict(), path, pickle_protocol=5), "pickle_protocol"),
        (lambda path: Path(path).write_bytes(pickle.dumps([MEAN.numpy()])), "torch.save"),
        (lambda path: torch.save([MEAN.numpy()], path), "state_dict"),
        (lambda path: torch.save({"0.weight": A.weight, "1.bias": A.bias}, path), "module="),
        (lambda path: torch.save(keyed({"a2c_network.mu": D}), path), "rl_games.*module="),
        (save_parametrised, "module="),
    ],
)
def test_a_sound_file_is_refused_with_its_remedy(save, remedy):
    save("weights.pt")
    with pytest.raises(InputError, match=remedy) as refusal:
        load("weights.pt", activation="elu", head="identity")
    assert "damaged" not in str(refusal.value)


def test_a_run_that_diverged_with_its_statistics_is_told_apart():
    state = {"actor": NET, "std": STD[:2], "actor_obs_normalizer": {"_mean": MEAN, "_std": STD}}
    torch.save({key: torch.nan * value for key, value in keyed(state).items()}, "weights.pt")
    with pytest.raises(NotFiniteError):
        load("weights.pt", activation="elu")


def test_a_policy_loaded_in_inference_mode_still_has_gradients():
    torch.save(NET.state_dict(), "weights.pt")
    with torch.inference_mode():
        policy = load("weights.pt", activation="elu", head="identity")
    obs = OBS.clone().requires_grad_()
    close(*(torch.autograd.grad(each(obs).sum(), obs)[0] for each in (policy, NET)))


def test_an_array_of_objects_stays_inert():
    torch.save({"model": NET.state_dict(), "log": np.array([{"a": 1}, None])}, "weights.pt")
    close(load("weights.pt", activation="elu", head="identity")(OBS), NET(OBS))


def test_the_users_own_class(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own_class.py").write_text(OWN_CLASS)
    torch.save({"agent": keyed({"actor": SKIP, "critic": CRITIC}), "epoch": 3}, "weights.pt")
    expected = SKIP["out"](torch.cat([OBS, A(OBS).relu()], 1))
    close(load("weights.pt", module="own_class:Skip", head="identity")(OBS), expected)
    close(load("weights.pt", module="own_class:wrapped")(OBS), 3 * expected.tanh())
    own = sys.modules["own_class"].Skip()
    nn.init.zeros_(own.inner.weight)
    close(load("weights.pt", module=own, head="identity")(OBS), expected)
    assert not own.inner.weight.any()

    with pytest.raises(InputError, match=r"inner.weight has shape \(8, 6\)"):
        load("weights.pt", module="own_class:wide", head="identity")
    with pytest.raises(InputError, match="head="):
        load("weights.pt", module="own_class:Skip")
    for name in ("gain", "obs_std"):
        torch.save(keyed(SKIP | {"log_std": STD[:2], name: STD}), "more.pt")
        with pytest.raises(InputError, match=f"{name}, and Skip has no place"):
            load("more.pt", module="own_class:Skip", head="identity")
    torch.save({"actor": keyed(SKIP), "model_of_world": keyed({"m": A}), "m": MEAN}, "more.pt")
    with pytest.raises(InputError, match="normalizer="):
        load("more.pt", module="own_class:Skip", head="identity")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_the_users_class_with_normalised_weights(norm):
    def make(seed=1):
        return nn.Sequential(norm(layer(6, 2, seed).requires_grad_()))

    torch.save(make(seed=0).state_dict(), "weights.pt")
    close(load("weights.pt", module=make, head="identity")(OBS), make(seed=0)(OBS))


class WithLambda(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 2)
        self.squashed = lambda obs: self.layer(obs).tanh()

    def forward(self, obs):
        return self.squashed(obs)


def test_a_function_that_holds_layers_gets_the_files_weights_or_is_refused():
    torch.save(keyed({"layer": layer(6, 2)}), "weights.pt")
    close(load("weights.pt", module=WithLambda, head="identity")(OBS), layer(6, 2)(OBS).tanh())
    with pytest.raises(InputError, match="Make it a method"):
        load("weights.pt", module=WithLambda(), head="identity")
