from pathlib import Path

import pytest
import torch
from torch import nn

from hookedmesa import InputError
from tests.formats.checkpoints import (
    MEAN,
    OBS,
    STD,
    close,
    keyed,
    last_step,
    listed,
    load,
    mlp,
    remembered,
    seeded,
    write_yaml,
)

ACTOR, CRITIC, SPREAD = mlp(6, 8, 2), mlp(6, 8, 1, seed=3), torch.tensor([0.5, 2.0])
MOMENTS = {"_mean": MEAN[None], "_std": STD[None], "_var": STD[None] ** 2}
OLD = keyed({"std": SPREAD, "actor": ACTOR, "critic": CRITIC})


def normalised(obs):
    return (obs - MEAN) / (STD + 0.01)


def save(**entries):
    torch.save(entries | {"iter": 1, "infos": None}, "model_1.pt")


def version_4(spread):
    return {
        "actor_state_dict": keyed({"mlp": ACTOR, "obs_normalizer": MOMENTS} | spread),
        "critic_state_dict": keyed({"mlp": CRITIC, "obs_normalizer": MOMENTS}),
    }


@pytest.mark.parametrize(
    "saved",
    [
        {"model_state_dict": OLD, "obs_norm_state_dict": MOMENTS},
        {
            "model_state_dict": OLD
            | keyed({"actor_obs_normalizer": MOMENTS, "critic_obs_normalizer": MOMENTS})
        },
        version_4({"log_std": SPREAD.log()}),
        version_4({"distribution.std_param": SPREAD}),
        version_4({"distribution.log_std_param": SPREAD.log()}),
    ],
    ids=["version 2", "version 3", "version 4", "version 5", "version 5, log"],
)
def test_each_version(saved):
    save(**saved)
    with pytest.raises(InputError, match="activation="):
        load("model_1.pt")
    Path("params").mkdir()
    Path("params/agent.yaml").write_text("x: !!python/tuple [1]\npolicy:\n  activation: elu\n")
    step = load("model_1.pt").step(OBS, None)
    close(step.action, ACTOR(normalised(OBS)))
    close(step.value, CRITIC(normalised(OBS)))
    close(step.distribution.stddev[0], SPREAD)


def test_a_critic_gets_its_own_observations_or_is_left_out():
    save(model_state_dict=OLD | keyed({"actor_obs_normalizer": MOMENTS}))
    close(load("model_1.pt", activation="elu").step(OBS, None).value, CRITIC(OBS))
    write_yaml("agent.yaml", {"obs_groups": {"policy": ["noisy"], "critic": ["exact"]}})
    assert load("model_1.pt", activation="elu").critic is None


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_student_acts_and_not_its_teacher(kind):
    rnn, student = seeded(kind, 6, 5, 2), mlp(5, 8, 2)
    parts = {"std": SPREAD, "teacher": ACTOR, "student": student, "memory_s.rnn": rnn}
    save(model_state_dict=keyed(parts | {"student_obs_normalizer": MOMENTS}, "_orig_mod."))
    policy = load("model_1.pt", activation="elu")
    close(last_step(policy).action, student(remembered(rnn, normalised)))


def test_a_last_layer_that_also_gives_the_spread():
    actor = mlp(6, 8, 4)
    first, second = actor(OBS).chunk(2, dim=1)
    alpha, beta = (nn.functional.softplus(half) + 1 for half in (first, second))
    save(actor_state_dict=keyed({"mlp": actor}))
    with pytest.raises(InputError, match=r"activation=.*head="):
        load("model_1.pt")
    close(load("model_1.pt", activation="elu", head="mean")(OBS), first)
    policy = load("model_1.pt", activation="elu", head="beta", action_bounds="0,1")
    close(policy(OBS), alpha / (alpha + beta))

    drawn = {"class_name": "HeteroscedasticGaussianDistribution", "std_type": "log"}
    write_yaml("agent.yaml", {"actor": {"activation": "elu", "distribution_cfg": drawn}})
    close(load("model_1.pt").step(OBS, None).distribution.stddev, second.exp())

    ranges = {"range_scale": torch.tensor(2.0), "range_offset": torch.tensor(1.0)}
    save(actor_state_dict=keyed({"mlp": actor, "distribution": ranges}))
    close(load("model_1.pt")(OBS), 2 * first.tanh() + 1)


def test_actions_are_clipped_as_isaac_labs_wrapper_does():
    save(model_state_dict=OLD)
    write_yaml("agent.yaml", {"clip_actions": 0.1, "policy": {"activation": "elu"}})
    close(load("model_1.pt")(OBS), ACTOR(OBS).clamp(-0.1, 0.1))


@pytest.mark.parametrize(
    ("settings", "entries", "message"),
    [
        ({"actor_obs_normalization": True}, {}, "normalizer="),
        ({"actor_hidden_dims": [16]}, {}, "another run"),
        ({"class_name": "ActorCriticSquashed"}, {}, "ActorCriticSquashed.*module="),
        ({"distribution_cfg": {"class_name": "mine:GaussianDistribution"}}, {}, "mine:Gaussian"),
        ({"clip_actions": "yes please"}, {}, "clip_actions"),
        ({}, {"estimator_state_dict": CRITIC.state_dict()}, "estimator_state_dict"),
        ({}, {"model_state_dict": OLD | keyed({"adaptation": CRITIC})}, "adaptation"),
    ],
)
def test_what_is_not_understood_stops_the_load(settings, entries, message):
    save(**{"model_state_dict": OLD} | entries)
    write_yaml("agent.yaml", {"policy": {"activation": "elu"} | settings})
    with pytest.raises(InputError, match=message):
        load("model_1.pt")


def test_an_unflatten_after_the_last_layer_is_not_asked_about():
    actor = nn.Sequential(*mlp(6, 8, 4), nn.Unflatten(1, (2, 2)))
    save(actor_state_dict=listed({"mlp": actor}))
    with pytest.raises(InputError, match=r"Pass head=[^;]*$"):
        load("model_1.pt", activation="elu")
    close(load("model_1.pt", activation="elu", head="mean")(OBS), actor(OBS)[:, 0])
