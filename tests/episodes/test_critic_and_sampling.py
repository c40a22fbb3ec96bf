import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from hookedmesa import (
    ActionHead,
    Branch,
    Constant,
    EpsilonGreedy,
    Gaussian,
    GymEnvironment,
    HookedMesaPolicy,
    InputError,
    Intervention,
    Live,
    Trial,
    ablate,
    evaluate,
    probe,
    relabel,
    rollout,
    sweep,
)
from tests.helpers import normal, random_policy
from tests.networks import Recurrent, Walk, policy_of, walk

OBS = normal(5, 4)


def with_critic(critic, **options):
    return random_policy((4, 8, 8, 2), critic=critic, **options)


def test_a_separate_critic_is_read_patched_and_probed():
    critic = random_policy((4, 7, 1), seed=1).net
    policy = with_critic(critic)
    torch.testing.assert_close(policy.step(OBS, None).value, critic(OBS)[:, 0])
    episodes = rollout(
        policy, range(6), env=Walk, interventions=[Intervention("critic.1")], names_filter="value"
    )
    assert (episodes.cache["value"][episodes.alive] == critic[2].bias).all()
    assert "critic.1" in set(probe(policy, env=Walk, seeds=12).cells["layer"])
    with pytest.raises(InputError, match="belongs to the critic"):
        ablate(policy, layer="critic.1", env=Walk)
    assert random_policy().step(normal(2, 6), None).value is None


def test_a_shared_trunk_carries_a_patch_to_the_value_and_survives_relabelling():
    head, spread = nn.Linear(8, 1), nn.Linear(8, 2)
    policy = with_critic(Branch(head, "net.3"), distribution=Gaussian(Branch(spread, "net.1")))
    silenced = policy.step(OBS, None, fwd_hooks=[("net.3", lambda value, hook: 0 * value)])
    assert (silenced.value == head.bias).all()
    before, after = policy.step(OBS, None), relabel(relabel(policy), 1).step(OBS, None)
    torch.testing.assert_close(after.value, before.value)
    torch.testing.assert_close(after.distribution.stddev, spread(policy.net[:2](OBS)).exp())


def test_a_critic_with_a_memory_of_its_own():
    net = Recurrent(nn.GRU, 3, 1)
    policy = policy_of("lstm", critic=Branch(net, initial_state=net.initial_state))
    episodes, state = rollout(policy, [3, 0], env=Walk, names_filter="value"), net.initial_state(1)
    for step in range(int(episodes.readouts["steps"][1])):
        value, state = net(episodes.observations[1:, step].float(), state)
        assert episodes.cache["value"][1, step].item() == pytest.approx(value.item(), abs=1e-5)


class Still(Walk):
    def step(self, action):
        return self.observe() * 0, 0.0, False, False, {}

    def observe(self):
        return np.zeros(4, np.float32)


def drawn(policy, discrete):
    env = GymEnvironment(lambda: Still(discrete=discrete), max_steps=60)
    return rollout(policy, range(50), env=env, sample=True).actions.flatten(0, 1)


def test_gaussian_samples_have_the_stated_distribution():
    policy = random_policy((4, 8, 2), head="identity", distribution=Gaussian([-1.0, 0.5]))
    stated = policy.step(torch.zeros(4), None).distribution
    scores = ((drawn(policy, False) - stated.mean) / stated.stddev).detach()
    assert min(stats.kstest(column, "norm").pvalue for column in scores.T) > 0.01
    assert abs(np.corrcoef(scores[:-1, 0], scores[1:, 0])[0, 1]) < 0.06
    assert abs(np.corrcoef(*scores.T)[0, 1]) < 0.06


@pytest.mark.parametrize("reading", ["logits", "probabilities", "values"])
def test_discrete_samples_have_the_stated_distribution(reading):
    net = nn.Sequential(nn.Linear(4, 3), *[nn.Softmax(dim=1)] * (reading == "probabilities"))
    net[0].bias.data = torch.tensor([0.1, 0.3, 0.6]).log()
    options = {"distribution": EpsilonGreedy(0.3)} if reading == "values" else {}
    policy = HookedMesaPolicy(net, head="argmax", **options)
    odds = [0.1, 0.1, 0.8] if reading == "values" else [0.1, 0.3, 0.6]
    assert policy.step(torch.zeros(4), None).distribution.probs.tolist() == pytest.approx(odds)
    assert stats.chisquare(drawn(policy, True).bincount(), 3000 * np.array(odds)).pvalue > 0.01


def test_groups_of_choices_each_have_a_distribution():
    policy = random_policy((4, 8, 5), head=ActionHead("argmax", sizes=[2, 3]))
    out = policy.step(OBS, None, names_filter="net.2")
    torch.testing.assert_close(out.distribution.probs[:, 1], out.cache["net.2"][:, 2:].softmax(1))
    assert out.distribution.mode.equal(out.action)


@pytest.mark.parametrize("discrete", [False, True])
def test_sampled_arms_stay_paired(discrete):
    spread = {} if discrete else {"distribution": Gaussian(Branch(nn.Linear(8, 2), "net.1"))}
    head = "argmax" if discrete else "tanh"
    policy = random_policy((4, 8, 8, 2 + discrete), head=head, **spread).double()
    env = walk("vector", discrete)
    arms = [[], *([Intervention(site, donor=Live(policy))] for site in ("net.3", "action"))]
    alone = rollout(policy, [9, 4], env=env, sample=True).readouts["return"]
    for chosen in (arms, arms[::2]):
        for run in sweep(policy, chosen, Trial.of(env=env, seeds=range(10), sample=True)):
            np.testing.assert_allclose(run["return"][[9, 4]], alone)
    assert (rollout(policy, [9, 4], env=env).readouts["return"] != alone).any()


def test_the_distribution_can_be_patched():
    policy = random_policy((4, 8, 2), distribution=Gaussian([0.0, 0.0]))
    still = [Intervention("distribution.std", donor=Constant(0.0))]
    narrowed = rollout(policy, range(4), env=Walk, sample=True, interventions=still)
    assert narrowed.actions.equal(rollout(policy, range(4), env=Walk).actions)


def test_a_policy_without_a_distribution_does_not_pretend_to_sample():
    with pytest.raises(InputError, match="cannot sample"):
        evaluate(random_policy((4, 8, 2)), env=Walk, sample=True)


def test_epsilon_never_changes_the_deterministic_action():
    net = random_policy((4, 8, 5)).net
    policy = HookedMesaPolicy(net, head="argmax", distribution=EpsilonGreedy(1))
    assert policy(OBS).any() and policy(OBS).equal(net(OBS).argmax(dim=1))
    for head in (ActionHead("argmax", sizes=[2, 3]), "binary"):
        with pytest.raises(InputError, match="does not go with"):
            HookedMesaPolicy(net, head=head, distribution=EpsilonGreedy(0.1))
