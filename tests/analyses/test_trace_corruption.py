"""A corruption changes the values that were named, and no others."""

import gymnasium
import numpy as np
import pytest
import torch
from torch import nn

from hookedmesa import HookedMesaPolicy, InputError, rollout
from hookedmesa.analyses.trace.restoring import corruption_of
from hookedmesa.episodes.trial import prepare
from hookedmesa.policy.encoder import ObservationEncoder
from tests.networks import policy_of, walk


def shown(policy, env, corrupt, method=None, **options):
    """What the policy was given, and what the environment gave, at each step."""
    trial, [ready] = prepare([policy], {"env": env, "seeds": 6, **options})
    arm = corruption_of(corrupt, method, ready, trial.held_out()[1]).interventions(ready)
    sites = ready.input_sites("input.obs")
    seen = rollout(ready, trial.seeds, env=env, interventions=arm, names_filter=sites)
    clean = seen.observations if len(sites) > 1 else {"input.obs": seen.observations}
    given = [seen.cache[site][seen.alive] for site in sites]
    return given, [clean[site.removeprefix("input.obs.")][seen.alive] for site in sites]


def changed(kind, corrupt, **options):
    given, clean = shown(policy_of(kind), walk(kind), corrupt, **options)
    return [(a != b).any(dim=0) for a, b in zip(given, clean, strict=True)]


@pytest.mark.parametrize(
    ("kind", "corrupt", "expected"),
    [
        ("gru", np.array([1, 3]), [1, 3]),
        ("gru", "1-2", [1, 2]),
        ("gru", ["c", 0], [0, 2]),
        ("dict", "position", [2, 3]),
        ("dict", ["goal:1", "d"], [1, 3]),
        ("dict", 2, [2]),
        ("gru", lambda obs: obs.mul_(torch.tensor([1, -1, 1, 1])), [1]),
        ("dict", lambda obs: obs | {"goal": -obs["goal"].numpy()}, [0, 1]),
    ],
)
def test_channels_keys_and_functions(kind, corrupt, expected):
    masks = changed(kind, corrupt, channel_names=list("abcd"))
    assert torch.cat(masks).nonzero()[:, 0].tolist() == expected


def test_a_patch_and_a_channel_of_an_image():
    expected = torch.zeros(2, 6, 6, dtype=torch.bool)
    expected[:, 1:3, 4] = True
    assert changed("convolutional", "patch:1-2:4")[0].equal(expected)
    expected[1] = True
    assert changed("convolutional", ["patch:1-2:4", 1])[0].equal(expected)


def test_a_patch_of_an_image_whose_channels_come_last():
    def env():
        space = gymnasium.spaces.Box(0, 255, (6, 6, 2), np.uint8)
        inner = walk("convolutional")()
        return gymnasium.wrappers.TransformObservation(inner, lambda x: x.transpose(1, 2, 0), space)

    encoder = ObservationEncoder((2, 6, 6), std=255, channels_first=True)
    policy = HookedMesaPolicy(policy_of("convolutional").net, encoder=encoder)
    [given], [clean] = shown(policy, env, "patch:0:2-3")
    differs = (given != clean.movedim(-1, 1)).any(dim=0).nonzero().tolist()
    assert differs == [[0, 0, 2], [0, 0, 3], [1, 0, 2], [1, 0, 3]]


def test_the_values_come_from_the_fitting_seeds():
    policy, env = policy_of("residual"), walk("residual")
    fitted = rollout(policy, range(30000, 30006), env=env)
    bank = fitted.observations[fitted.alive][:, 1].float()
    zero, mean, drawn = (shown(policy, env, 1, m)[0][0][:, 1] for m in ("zero", None, "resample"))
    assert not zero.any() and torch.allclose(mean, bank.mean())
    assert torch.isin(drawn, bank).all() and len(drawn.unique()) > 10


def test_a_discrete_observation_takes_its_most_common_value():
    policy = HookedMesaPolicy(nn.Linear(16, 4), head="argmax", obs_categories=[16])
    fitted = rollout(policy, range(30000, 30006), env="FrozenLake-v1")
    [given], _ = shown(policy, "FrozenLake-v1", 0)
    assert (given == fitted.observations[fitted.alive].flatten().mode().values).all()


@pytest.mark.parametrize(
    ("kind", "corrupt", "message"),
    [
        ("gru", [4], "between 0 and 3"),
        ("gru", [-1], "neither a channel's number"),
        ("gru", "3-1", "between 3 and 3"),
        ("gru", [1.5], "takes channel numbers"),
        ("gru", [], "at least one"),
        ("gru", "speed", "channel_names"),
        ("gru", "patch:0:0", "not an image"),
        ("gru", "goal:0", "not a Dict"),
        ("dict", "gaol", "Did you mean 'goal'"),
        ("convolutional", "patch:0-6:0", "A row must be between 0 and 5"),
        ("gru", lambda obs: obs[0], "must return finite observations"),
        ("gru", lambda obs: None, "must return finite observations"),
        ("gru", lambda obs: obs / 0, "must return finite observations"),
        ("gru", lambda obs: obs[:, 9], "The corruption <lambda> failed"),
    ],
)
def test_what_names_no_input_is_refused(kind, corrupt, message):
    with pytest.raises(InputError, match=message):
        changed(kind, corrupt)
