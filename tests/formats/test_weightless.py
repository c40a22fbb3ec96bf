"""Modules without weights, which a state dict lists and does not describe."""

from pathlib import Path

import pytest
import torch
from torch import nn

from hookedmesa import InputError
from tests.formats.checkpoints import OBS, close, hidden, layer, listed, load, mlp

TRUNK, OUT, VALUE, SPREAD = hidden(6, 8, 7), layer(7, 2), layer(7, 1), torch.ones(2)
MEANS = OUT(TRUNK(OBS))
NAMED = {"fc1": TRUNK[0], "fc2": TRUNK[2], "fc3": OUT}


def actor(*last):
    return nn.Sequential(*TRUNK, OUT, *last)


# From the Sequential that gives the action to the saved file.
WHOLE = {
    "bare": lambda net: net.state_dict(),
    "compiled": lambda net: listed({"_orig_mod.net": net}),
    "class": lambda net: {"agent": listed({"actor": net, "critic": mlp(6, 8, 1)})},
    "rsl_rl": lambda net: {
        "model_state_dict": listed(
            {"actor": net, "std": SPREAD, "actor_obs_normalizer": nn.Identity()}
        )
    },
    "CleanRL": lambda net: listed({"actor_mean": net, "actor_logstd": SPREAD}),
    "skrl": lambda net: {"policy": listed({"net": net, "log_std_parameter": SPREAD})},
}
# The same, from the one that gives the last hidden layer.
TRUNKS = {
    "Tianshou": lambda net: listed(
        {"actor.preprocess.model.model": net, "actor.mu.model.0": OUT, "actor.sigma_param": SPREAD}
    ),
    "rl_games": lambda net: {
        "model": listed(
            {
                f"a2c_network.{name}": part
                for name, part in {
                    "actor_cnn": nn.Sequential(),
                    "actor_mlp": net,
                    "critic_mlp": nn.Sequential(),
                    "mu": OUT,
                    "mu_act": nn.Identity(),
                    "value": VALUE,
                    "sigma": SPREAD,
                }.items()
            }
        )
    },
    "Sample Factory": lambda net: {
        "model": listed(
            {
                "obs_normalizer": nn.Module(),
                "encoder.encoders.obs.mlp_head": net,
                "core": nn.Identity(),
                "decoder.mlp": nn.Identity(),
                "critic_linear": VALUE,
                "action_parameterization.distribution_linear": OUT,
                "action_parameterization.learned_stddev": SPREAD,
            }
        )
    },
}


def loaded(saved, **options):
    torch.save(saved, "model.pt")
    Path("config.json").write_text("{}")
    return load(
        "model.pt", **{"activation": "elu", "head": "identity", "normalizer": "none"} | options
    )


@pytest.mark.parametrize("saved", WHOLE.values(), ids=WHOLE)
def test_a_last_module_is_named_or_stops_the_load(saved):
    close(loaded(saved(actor()))(OBS), MEANS)
    for head in ("identity", "clip"):
        with pytest.raises(InputError, match="elu,LAST"):
            loaded(saved(actor(nn.Tanh())), head=head)
    squashed = loaded(saved(actor(nn.Tanh())), head="tanh")
    close(squashed(OBS), MEANS.tanh())
    assert squashed.distribution is None
    close(loaded(saved(actor(nn.Sigmoid())), activation="elu,sigmoid")(OBS), MEANS.sigmoid())


@pytest.mark.parametrize("saved", WHOLE.values(), ids=WHOLE)
@pytest.mark.parametrize(
    "net", [actor(nn.Tanh(), nn.Tanh()), nn.Sequential(nn.Tanh(), *actor())], ids=["two", "first"]
)
def test_any_other_module_stops_the_load(saved, net):
    with pytest.raises(InputError, match="module="):
        loaded(saved(net), head="tanh")


@pytest.mark.parametrize("saved", TRUNKS.values(), ids=TRUNKS)
def test_a_frameworks_trunk_ends_as_the_file_lists_it(saved):
    close(loaded(saved(TRUNK))(OBS), MEANS)
    close(loaded(saved(TRUNK[:-1]))(OBS), OUT(TRUNK[:-1](OBS)))
    with pytest.raises(InputError, match="a module without weights"):
        loaded(saved(nn.Sequential(*TRUNK, nn.Tanh())))


@pytest.mark.parametrize(
    "parts",
    [
        {"body": TRUNK, "mu": OUT},
        {"layers": nn.ModuleList(TRUNK[::2]), "mu": OUT},
        NAMED | {"elu": nn.ELU(), "dropout": nn.Dropout(), "loss": nn.MSELoss()},
        NAMED | {"act1": nn.ELU(), "act2": nn.ELU()},
        {"body": TRUNK, "mu": OUT, "log_std": nn.Sequential(layer(7, 2), nn.Tanh())},
    ],
)
def test_a_class_whose_modules_are_accounted_for(parts):
    close(loaded(listed(parts))(OBS), MEANS)


@pytest.mark.parametrize(
    "parts",
    [
        {"body": TRUNK[:-1], "mu": OUT},
        {"body": nn.Sequential(*TRUNK, nn.Tanh()), "mu": OUT},
        {"body": TRUNK[:2], "mu": nn.Sequential(TRUNK[2], OUT)},
        NAMED | {"norm": nn.LayerNorm(8, elementwise_affine=False)},
        NAMED | {"relu": nn.ReLU()},
        NAMED | {"elu1": nn.ELU()},
        NAMED | {"tanh": nn.Tanh()},
        NAMED | {"elu1": nn.ELU(), "elu2": nn.ELU(), "elu3": nn.ELU()},
    ],
)
def test_a_class_whose_modules_are_not(parts):
    with pytest.raises(InputError, match=r"module=|LAST"):
        loaded(listed(parts))


def test_the_activation_is_asked_for_before_modules_are_held_against_it():
    with pytest.raises(InputError, match="Pass activation=NAME"):
        loaded(listed(NAMED | {"elu": nn.ELU()}), activation=None)


def test_a_last_leaky_relu_needs_its_slope():
    net = actor(nn.LeakyReLU(0.3))
    with pytest.raises(InputError, match="elu,leakyrelu:SLOPE"):
        loaded(net.state_dict(), activation="elu,leakyrelu")
    close(loaded(net.state_dict(), activation="elu,leakyrelu:0.3")(OBS), net(OBS))


def test_a_critic_that_ends_in_an_unknown_module_is_left_out():
    critic = hidden(6, 8, 1)
    assert loaded(listed({"actor": actor(), "critic": critic})).critic is None
    close(
        loaded(listed({"actor": actor(), "critic": critic[:-1]})).step(OBS, None).value,
        critic[:-1](OBS),
    )


def test_a_list_of_modules_that_renaming_left_behind_is_not_used():
    state = actor().state_dict()
    for key in list(state):
        state[f"pi.{key}"] = state.pop(key)
    close(loaded(state)(OBS), MEANS)
