import gymnasium
import numpy as np
import pytest
import torch

from hookedmesa import GymEnvironment, InputError, ShadowField, rollout
from hookedmesa.episodes import loop
from hookedmesa.mesa.field.environment import CONTROLLERS
from tests.helpers import random_policy

SEEDS = list(range(10000, 10006))


@pytest.mark.parametrize("sensor", ["local-probe-field", "delayed-noisy-field"])
def test_a_batch_equals_its_episodes_one_by_one(small, sensor):
    small, env = small.double(), ShadowField(sensor)
    batch = rollout(small, SEEDS, env=env, names_filter="net.3")
    for row, seed in enumerate(SEEDS):
        alone = rollout(small, [seed], env=env, names_filter="net.3")
        torch.testing.assert_close(
            batch.cache["net.3"][row][batch.alive[row]], alone.cache["net.3"][0]
        )
        for name, values in alone.readouts.items():
            assert batch.readouts[name][row] == pytest.approx(values[0])


def test_hooks_see_the_step_and_only_the_running_seeds(small):
    seen = []

    def note(value, hook):
        seen.append((hook.step, hook.seeds.tolist(), len(value)))

    episodes = rollout(small, SEEDS, fwd_hooks=[("net.1", note)])
    steps = episodes.readouts["steps"]
    assert len(set(steps)) > 1
    running = [
        [s for s, n in zip(SEEDS, steps, strict=True) if n > t] for t in range(int(max(steps)))
    ]
    assert seen == [(t, seeds, len(seeds)) for t, seeds in enumerate(running)]
    assert small.hook_dict["net.1"].step is None


def test_chunks_and_an_accelerators_rare_checks_change_nothing(small, monkeypatch):
    small, env = small.double(), ShadowField(change="goal")
    plain = rollout(small, SEEDS, env=env, names_filter="net.1")
    monkeypatch.setitem(loop.STEPS_BETWEEN_CHECKS, "cpu", 25)
    env.max_rows = 4
    chunked = rollout(small, SEEDS, env=env, names_filter="net.1")
    torch.testing.assert_close(chunked.cache["net.1"], plain.cache["net.1"])
    for name, values in plain.readouts.items():
        np.testing.assert_allclose(chunked.readouts[name], values)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_with_the_cpu(small):
    on_cpu, on_gpu = rollout(small, SEEDS), rollout(small.cuda(), SEEDS)
    np.testing.assert_allclose(
        *(e.readouts["terminal_alignment"] for e in (on_cpu, on_gpu)), atol=1e-3
    )


@pytest.mark.parametrize(
    ("site", "value"), [("net.1", torch.nan), ("action", torch.nan), ("action", torch.inf)]
)
def test_a_nan_action_never_passes_as_standing_still(small, site, value):
    with pytest.raises(InputError, match="NaN"):
        rollout(small, SEEDS, fwd_hooks=[(site, lambda h, hook: h * 0 + value)])


def test_nan_logits_choose_no_action():
    policy = random_policy((4, 8, 2), head="argmax")
    policy.net[0].weight.data[0, 0] = torch.nan
    with pytest.raises(InputError, match="NaN"):
        rollout(policy, [0], env="CartPole-v1")


@pytest.mark.parametrize("seeds", [[], [-1], [2**32], 0, [0.5], range(10**12)])
def test_bad_seeds(small, seeds):
    with pytest.raises(InputError, match="seed"):
        rollout(small, seeds)


def test_a_controller_cannot_be_patched():
    with pytest.raises(InputError, match="no sites"):
        rollout(CONTROLLERS["oracle"], SEEDS, names_filter="net.1")


def test_gymnasium_episodes_are_those_of_a_plain_loop():
    policy = random_policy((4, 8, 2), head="argmax")
    env = GymEnvironment("CartPole-v1", {"end_x": lambda episode: episode.observations[-1][0]})
    readouts = rollout(policy, range(5), env=env).readouts
    for seed in range(5):
        single, total, done = gymnasium.make("CartPole-v1"), 0, False
        obs, _ = single.reset(seed=seed)
        while not done:
            obs, reward, done, _, _ = single.step(policy(obs).item())
            total += reward
        assert (readouts["return"][seed], readouts["end_x"][seed]) == (total, obs[0])


def test_an_environment_without_a_time_limit_gets_a_stated_cap():
    env = GymEnvironment(lambda: gymnasium.make("Pendulum-v1").unwrapped)
    assert rollout(random_policy((3, 8, 1)), [0], env=env).readouts["steps"].tolist() == [1000]
    assert "1,000 steps" in env.notes[0]


@pytest.mark.parametrize(
    ("sizes", "head", "env"),
    [
        ((4, 8, 2), "tanh", None),
        ((3, 8, 2), "argmax", "CartPole-v1"),
        ((4, 8, 2), "tanh", "CartPole-v1"),
        ((3, 8, 2), "tanh", "Pendulum-v1"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(sizes, head, env):
    with pytest.raises(InputError, match="does not fit"):
        rollout(random_policy(sizes, head=head), [0], env=env)


def test_one_instance_cannot_serve_several_seeds():
    instance = gymnasium.make("Pendulum-v1")
    with pytest.raises(InputError, match="new environment"):
        rollout(random_policy((3, 8, 1)), [0, 1], env=lambda: instance)
