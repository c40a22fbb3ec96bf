"""The sweep, against torch's own hooks in a loop that runs one episode at a time."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from hookedmesa import (
    Add,
    Constant,
    GymEnvironment,
    HookedMesaPolicy,
    InputError,
    Intervention,
    Live,
    Replace,
    Trial,
    rollout,
    sweep,
)
from hookedmesa.episodes import record
from hookedmesa.policy.trees import mapped
from tests.networks import KINDS, Walk, policy_of, walk

SEEDS = [3, 0, 11, 7]
# For each kind, modules whose output is one tensor with the batch first.
MODULES = {
    "gru": ["embed", "head"],
    "lstm": ["embed", "head"],
    "convolutional": ["0", "1"],
    "residual": ["0", "1.first", "1.second", "1"],
    "dict": ["inputs.goal", "mix"],
    "attention": ["embed", "block.linear1", "block"],
}


class Plain:
    """A bare network, with one torch hook."""

    def __init__(self, policy, path, hook):
        self.net, self.state = copy.deepcopy(policy.net), policy.initial_state(1)
        self.net.get_submodule(path).register_forward_hook(lambda _, __, out: hook(out))

    def __call__(self, obs):
        rows = mapped(lambda part: part[None].double(), torch.utils.data.default_convert(obs))
        if isinstance(rows, torch.Tensor) and rows.ndim == 4:
            rows = rows / 255
        if self.state is None:
            return self.net(rows)[0]
        output, self.state = self.net(rows, self.state)
        return output[0]


@torch.no_grad()
def plain_return(kind, recipient, donor, path, edit, acts, seed):
    env, donated, clock = Walk(kind, recipient.head.discrete), [], [0]
    giver = Plain(donor, path, lambda out: donated.append(out.clone()))
    driver = Plain(
        recipient, path, lambda out: edit(out, donated[-1]) if acts(seed, clock[0]) else out
    )
    obs, total, ended = env.reset(seed=seed)[0], 0.0, False
    while not ended:
        giver(obs)
        output = driver(obs)
        action = int(output.argmax()) if recipient.head.discrete else output.tanh().float().numpy()
        obs, reward, ended, _, _ = env.step(action)
        total, clock[0] = total + reward, clock[0] + 1
    return total, clock[0]


def first_unit(axis):
    def edit(value, donated):
        return value.index_copy(axis, torch.tensor([0]), donated.narrow(axis, 0, 1))

    return edit


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=5)
@given(width=st.integers(2, 5), depth=st.integers(1, 2), discrete=st.booleans(), data=st.data())
def test_a_sweep_equals_plain_hooks_in_a_plain_loop(kind, width, depth, discrete, data):
    recipient, donor = (policy_of(kind, width, depth, discrete, seed).double() for seed in (0, 1))
    env = GymEnvironment(walk(kind, discrete), max_steps=12)
    env.max_rows = data.draw(st.sampled_from([3, 256]))
    conditions = [lambda seed, step: True, lambda seed, step: (seed + step) % 3 == 0]
    edits = [
        (Replace(), lambda value, donated: donated),
        (Replace([0]), first_unit(1 if kind == "convolutional" else -1)),
        (lambda value, donated: (value + donated) / 2,) * 2,
    ]
    choice = st.tuples(*map(st.sampled_from, (MODULES[kind], edits, conditions)))
    chosen = data.draw(st.lists(choice, min_size=1, max_size=3))
    arms = [
        [Intervention(f"net.{path}", edit, Live(donor), lambda s, f=acts: f(s.seeds, s.number))]
        for path, (edit, _), acts in chosen
    ]
    runs = sweep(recipient, arms, Trial.of(env=env, seeds=SEEDS))
    for (path, (_, edit), acts), run in zip(chosen, runs, strict=True):
        expected = [plain_return(kind, recipient, donor, path, edit, acts, seed) for seed in SEEDS]
        np.testing.assert_allclose(np.c_[run["return"], run["steps"]], expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_memory_stays_with_its_episode(kind):
    policy = policy_of(kind).double()
    together = rollout(policy, SEEDS, env=walk(kind), names_filter="memory")
    assert len(set(together.readouts["steps"])) > 2
    assert not together.cache["memory"][:, 0].any()
    for row, seed in enumerate(SEEDS):
        alone = rollout(policy, [seed], env=walk(kind), names_filter="memory").cache["memory"][0]
        torch.testing.assert_close(together.cache["memory"][row, : len(alone)], alone)


def test_in_a_convolution_a_unit_is_a_channel():
    policy, vector = policy_of("convolutional", width=4), torch.arange(4.0)
    kept = lambda *arm: rollout(  # noqa: E731
        policy, SEEDS, env=walk("convolutional"), interventions=arm, names_filter="net.1"
    ).cache["net.1"][:, 0]
    clean, per_channel = kept(), vector[:, None, None]
    assert clean.shape == (4, 4, 4, 4)
    torch.testing.assert_close(kept(Intervention("net.1", Add(vector))), clean + per_channel)
    assert kept(Intervention("net.1", donor=Constant(vector))).equal(per_channel.expand_as(clean))


@pytest.mark.parametrize("when", [lambda step: None, lambda step: step.seeds, lambda step: [True]])
def test_a_condition_that_is_not_true_or_false_is_refused(when):
    with pytest.raises(InputError, match="true or false"):
        rollout(
            policy_of("gru"), SEEDS, env=Walk, interventions=[Intervention("memory", when=when)]
        )


def test_episodes_keep_raw_observations_and_infos():
    images = rollout(policy_of("convolutional"), SEEDS, env=walk("convolutional")).observations
    assert (images.dtype, images.shape[2:]) == (torch.uint8, (2, 6, 6))
    episodes = rollout(policy_of("dict"), SEEDS, env=walk("dict"))
    assert [len(infos) for infos in episodes.infos] == episodes.readouts["steps"].tolist()
    assert episodes.infos["x"][0, 1] == episodes.infos[0][1]["x"]
    later = episodes.alive[:, 1:]
    moved_to = episodes.observations["position"][:, 1:, 0][later]
    torch.testing.assert_close(episodes.infos["x"][:, :-1][later], moved_to, atol=1e-6, rtol=0)


class Endless(Walk):
    taken = 0

    def step(self, action):
        Endless.taken += 1
        return self.observe(), 0.0, False, False, {}


def test_a_record_that_would_not_fit_is_refused_before_the_work(monkeypatch):
    monkeypatch.setattr(record, "MAX_RECORD_BYTES", 2**21)
    monkeypatch.setattr(Endless, "taken", 0)
    policy = HookedMesaPolicy(nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2)))
    env = GymEnvironment(Endless, max_steps=100)
    before = Endless.taken
    with pytest.raises(InputError, match="GiB"):
        rollout(policy, range(200), env=env, names_filter="net.1")
    assert Endless.taken - before < 100
    # Episodes that end long before their cap still fit.
    assert rollout(policy, range(200), env=Walk, names_filter="net.1").alive.shape[1] < 12


class Cue(Walk):
    """A sign is shown at step 2 alone, and repeating it pays from step 5 on."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign, self.clock = self.np_random.choice([-1.0, 1.0]), 0
        return np.zeros(4, np.float32), {}

    def step(self, action):
        reward = float(action[0] * self.sign * (self.clock >= 5))
        self.clock += 1
        return (
            np.float32([self.sign * (self.clock == 2), 0, 0, 0]),
            reward,
            self.clock == 8,
            False,
            {},
        )


def test_zeroing_memory_matters_only_after_the_cue():
    policy, signs = policy_of("gru", width=8), torch.tensor([-1.0, 1.0])
    optimizer = torch.optim.Adam(policy.parameters(), 0.03)
    for _ in range(60):
        state, earned = None, 0
        for clock in range(8):
            out = policy.step(torch.eye(4)[0] * signs[:, None] * (clock == 2), state)
            state, earned = out.state, earned + (out.action[:, 0] * signs).mean() * (clock >= 5)
        optimizer.zero_grad()
        (-earned).backward()
        optimizer.step()

    def mean_return(forgets_at):
        forget = Intervention("memory", when=lambda step: step.number == forgets_at)
        return rollout(policy, range(64), env=Cue, interventions=[forget]).readouts["return"].mean()

    assert min(mean_return(None), mean_return(1), mean_return(2)) > 2.7
    assert max(abs(mean_return(3)), abs(mean_return(4))) < 0.8
