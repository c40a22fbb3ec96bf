import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from hookedmesa import InputError
from tests.formats.checkpoints import MEAN, OBS, STD, close, hidden, keyed, load, mlp

TRUNK, MU = hidden(6, 8, 7, activation=nn.Tanh), mlp(7, 5, 2, activation=nn.ReLU)
VALUE, MEANS = mlp(7, 1), 9 * MU(TRUNK(OBS))
for values in MU[-1].parameters():
    values *= 9


def network(**heads):
    return {"preprocess.model.model": TRUNK} | {f"{name}.model": net for name, net in heads.items()}


PPO = {"actor": network(mu=MU) | {"sigma_param": torch.zeros(2, 1)}, "critic": network(last=VALUE)}
SAC = {"policy.actor": network(mu=MU, sigma=MU), "critic_old.module": network(last=VALUE)}
TD3 = {"actor": network(last=MU), "actor_old": network(last=VALUE)}


@pytest.mark.parametrize(
    ("parts", "head", "unit"),
    [
        (PPO | {"_actor_critic": PPO}, "clip", MEANS.clamp(-1, 1)),
        (PPO, "tanh", MEANS.tanh()),
        (SAC, "tanh", MEANS.tanh()),
        (SAC, "tanh:1", MEANS.tanh().tanh()),
        (TD3, "tanh", MEANS.tanh()),
        (TD3, "tanh:2", (2 * MEANS.tanh()).clamp(-1, 1)),
    ],
)
def test_continuous_actors(parts, head, unit):
    torch.save(keyed(parts), "policy.pth")
    with pytest.raises(InputError, match=r"activation=.*head=.*action_bounds="):
        load("policy.pth")
    close(load("policy.pth", activation="tanh", head=head, action_bounds="-3,3")(OBS), 3 * unit)


def test_a_discrete_actor_whose_critic_shares_its_trunk():
    torch.save(keyed({"actor": network(last=MU), "critic": network(last=VALUE)}), "policy.pth")
    policy = load("policy.pth", activation="tanh")
    close(policy(OBS), MEANS.argmax(1))
    assert "softmax_output" in policy.info.notes[-1]
    silenced = policy.step(OBS, None, fwd_hooks=[("net.3", lambda value, hook: 0 * value)])
    close(silenced.value, VALUE(torch.zeros(9, 7)))


@pytest.mark.parametrize("apart", [False, True])
def test_statistics_beside_the_weights(apart, monkeypatch):
    module = type(sys)("tianshou.utils.statistics")
    module.RunningMeanStd = type("RunningMeanStd", (), {"__module__": module.__name__})
    moments = module.RunningMeanStd()
    vars(moments).update(mean=MEAN.numpy(), var=STD.numpy() ** 2, clip_max=2.0, eps=1e-7)
    with monkeypatch.context() as patched:
        for name in ("tianshou", module.__name__):
            patched.setitem(sys.modules, name, module)
        torch.save({"model": keyed(PPO), "obs_rms": None if apart else moments}, "policy.pth")
        if apart:
            Path("env_obs_rms.pkl").write_bytes(pickle.dumps(moments))
    policy = load("policy.pth", activation="tanh", head="identity")
    close(policy(OBS), MU(TRUNK(((OBS - MEAN) / STD).clamp(-2, 2))))


def test_a_dueling_distributional_q_network():
    advantage, value, support = mlp(7, 12), mlp(7, 4), torch.linspace(-1, 1, 4)
    net = {"model.model": TRUNK, "Q.model": advantage, "V.model": value}
    torch.save(keyed({"model": net, "model_old": net, "support": support}), "policy.pth")
    each = advantage(TRUNK(OBS)).view(9, 3, 4)
    odds = (each - each.mean(1, keepdim=True) + value(TRUNK(OBS))[:, None]).softmax(2)
    policy = load("policy.pth", activation="tanh")
    close(policy.run_with_cache(OBS)[1]["net.5"], odds @ support)
    assert policy.distribution is None


def test_the_quantiles_of_a_dueling_network_are_counted_at_its_output():
    advantage, value = mlp(7, 5, 12, activation=nn.ReLU), mlp(7, 4)
    trunk = hidden(6, 7, activation=nn.ReLU)
    net = {"model.model": trunk, "Q.model": advantage, "V.model": value}
    torch.save(keyed({"model": net}), "policy.pth")
    policy = load("policy.pth", activation="relu", head="quantiles:4")
    close(policy(OBS), advantage(trunk(OBS)).view(9, 3, 4).mean(2).argmax(1))


def test_quantiles_that_the_file_does_not_count():
    net = mlp(6, 8, 60)
    torch.save(keyed({"model.model.model": net}), "policy.pth")
    with pytest.raises(InputError, match="quantiles:N"):
        load("policy.pth", activation="elu")
    policy = load("policy.pth", activation="elu", head="quantiles:20")
    close(policy(OBS), net(OBS).view(9, 3, 20).mean(2).argmax(1))


@pytest.mark.parametrize("spread", [{"sigma.model": MU}, {"sigma_param": torch.zeros(2, 1)}])
def test_a_bounded_actor_without_critics_may_be_sacs(spread):
    torch.save(keyed({"actor": network(mu=MU) | spread}), "policy.pth")
    given, bounded = {"activation": "tanh", "action_bounds": "-1,1"}, 2 * MEANS.tanh()
    with pytest.raises(InputError, match=r"tanh:2,tanh.*tanh:2,clip"):
        load("policy.pth", head="tanh:2", **given)
    close(load("policy.pth", head="tanh:2,tanh", **given)(OBS), bounded.tanh())
    close(load("policy.pth", head="tanh:2,clip", **given)(OBS), bounded.clamp(-1, 1))
    assert load("policy.pth", head="tanh", **given).distribution is None
