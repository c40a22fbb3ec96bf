"""What a user tells a loader: action bounds, and code of their own."""

import sys
from pathlib import Path

import gymnasium
import pytest
import torch

from hookedmesa import HookedMesaPolicy, InputError, evaluate
from hookedmesa.envs.spaces import fitted_to_spaces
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
