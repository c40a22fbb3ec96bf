"""What a user tells a loader: action bounds, and code of their own."""

import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiDiscrete

from hookedmesa import HookedMesaPolicy, InputError, evaluate
from hookedmesa.envs.spaces import fitted_to_spaces, unused_range
from hookedmesa.user_code import resolve
from tests.helpers import cli_json, normal, random_policy

NET, OBS = random_policy((3, 8, 1)).net, 3 * normal(9, 3)
load = HookedMesaPolicy.from_pretrained


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_code", None)


@pytest.mark.parametrize(("bounds", "scale"), [("env", 2), ("-1,1", 1), (([-0.5], [0.5]), 0.5)])
def test_action_bounds_scale_a_tanh_head(bounds, scale):
    torch.save(NET.state_dict(), "actor.pt")
    policy = load("actor.pt", activation="tanh", head="tanh", action_bounds=bounds)
    env = gymnasium.make("Pendulum-v1")
    fitted = fitted_to_spaces(policy, env.observation_space, env.action_space)
    torch.testing.assert_close(fitted(OBS), scale * NET(OBS).tanh())


@pytest.mark.parametrize(
    ("head", "bounds", "message"),
    [
        ("identity", "env", "tanh or clip"),
        ("tanh", "2", "LOW,HIGH"),
        ("tanh", "2,-2", "LOW,HIGH"),
        ("tanh", "nan,1", "LOW,HIGH"),
        ("clip", ([0, 0], [1, 1]), "does not fit"),
    ],
)
def test_action_bounds_that_cannot_apply(head, bounds, message):
    torch.save(NET.state_dict(), "actor.pt")
    with pytest.raises(InputError, match=message):
        load("actor.pt", activation="tanh", head=head, action_bounds=bounds)


@pytest.mark.parametrize("file", ["actor.pt", "actor.pt2"])
def test_without_a_stated_head_actions_keep_to_the_bounds(file):
    torch.save(NET.state_dict(), "actor.pt")
    torch.export.save(torch.export.export(NET, (OBS[:1],)), "actor.pt2")
    given = {"activation": "tanh"} if file == "actor.pt" else {}
    observed, narrow = Box(-9, 9, (3,)), Box(0.0, 0.01, (1,))
    fitted = fitted_to_spaces(load(file, **given), observed, narrow)
    torch.testing.assert_close(fitted(OBS), NET(OBS).clamp(0, 0.01))
    assert "clipped" in unused_range(fitted, narrow)[0]
    stated = fitted_to_spaces(load(file, head="identity", **given), observed, narrow)
    torch.testing.assert_close(stated(OBS), NET(OBS))
    assert not unused_range(stated, narrow)


def test_a_box_of_whole_numbers_takes_real_actions():
    torch.save(NET.state_dict(), "actor.pt")
    policy = load("actor.pt", activation="tanh", head="tanh", action_bounds="env")
    fitted = fitted_to_spaces(policy, Box(-9, 9, (3,)), Box(-3, 3, (1,), np.int64))
    torch.testing.assert_close(fitted(OBS), 3 * NET(OBS).tanh())


@pytest.mark.parametrize(
    ("actions", "advice"),
    [
        (Box(-1, 1, (2,)), "only the means"),
        (MultiDiscrete([2, 2]), "argmax:2,2"),
        (Box(-1, 1, (3,)), r"\)\.$"),
    ],
)
def test_a_misfit_gets_only_advice_that_would_help(actions, advice):
    with pytest.raises(InputError, match=advice):
        fitted_to_spaces(random_policy((3, 8, 4)), Box(-9, 9, (3,)), actions)


def test_recorded_bounds_are_not_replaced():
    with pytest.raises(InputError, match="its own bounds"):
        load("small-reward", action_bounds="env")


def test_a_policy_from_the_users_code():
    Path("my_code.py").write_text(
        "from tests.helpers import random_policy\n"
        "def policy(): return random_policy((3, 8, 1), action_scale=2)\n"
        "def net(): return policy().net\n"
    )
    wanted = evaluate(HookedMesaPolicy(NET, action_scale=2), env="Pendulum-v1", seeds=2).to_dict()
    trial = ("--env", "Pendulum-v1", "--seeds", 2)
    for given in (["my_code:policy"], ["my_code:net", "--head", "tanh", "--action-bounds", "env"]):
        assert cli_json("eval", *given, *trial)["readouts"] == wanted["readouts"]
    with pytest.raises(InputError, match="head="):
        load("my_code:net")


@pytest.mark.parametrize(
    ("code", "reference", "message"),
    [
        ("", "my_code", "not module:callable"),
        ("", "no_such_code:make", "No module no_such_code"),
        ("", "my_code:make", "has no make"),
        ("import no_such_package", "my_code:make", "Importing my_code failed.*no_such_package"),
        ("1 / 0", "my_code:make", "ZeroDivisionError"),
    ],
)
def test_a_reference_that_leads_nowhere(code, reference, message):
    Path("my_code.py").write_text(code)
    with pytest.raises(InputError, match=message):
        resolve(reference)


def test_the_shape_of_an_observation_for_the_users_class():
    net = torch.nn.Sequential(torch.nn.Conv2d(1, 2, 3), torch.nn.Flatten(), torch.nn.Linear(12, 2))
    torch.save(net.state_dict(), "actor.pt")
    given = {"module": net, "head": "argmax"}
    assert load("actor.pt", obs_shape="1,4,5", **given).sites["net.0"].shape == (2, 2, 3)
    for shape, message in (("1x4x5", "takes sizes"), ((9999, 9999), "limit")):
        with pytest.raises(InputError, match=message):
            load("actor.pt", obs_shape=shape, **given)
