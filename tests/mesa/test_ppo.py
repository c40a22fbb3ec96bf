import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from hookedmesa import InputError, evaluate, train
from hookedmesa.mesa.field.world import FieldWorld
from hookedmesa.mesa.recipe import OBJECTIVES, TIERS, Recipe
from hookedmesa.mesa.training import run as runs
from hookedmesa.mesa.training.ppo import REWARDS, Trainer, advantages
from hookedmesa.mesa.training.run import train_further, trained_policy

CPU = torch.device("cpu")


@pytest.mark.slow
def test_training_learns():
    recipe = Recipe("small", "signature-integrated", updates=15)
    before = evaluate(trained_policy(recipe, train_further(recipe, None, 0, "cpu")))
    after = train("small", "signature-integrated", updates=15)
    assert after.readouts["return"].mean() > 1.5 * before.readouts["return"].mean()


def test_an_interrupted_run_resumes_exactly(monkeypatch):
    monkeypatch.setitem(
        TIERS, "small", dataclasses.replace(TIERS["small"], updates_per_checkpoint=1)
    )
    options = {"then": "mixed", "mix": 0.5, "updates": 3}
    recipe = Recipe("small", "reward", **options)

    def interrupted(recipe, checkpoint, *rest):
        if checkpoint is not None:
            raise KeyboardInterrupt
        return train_further(recipe, checkpoint, *rest)

    with monkeypatch.context() as patcher, pytest.raises(KeyboardInterrupt):
        patcher.setattr(runs, "train_further", interrupted)
        train("small", "reward", **options)
    assert runs.read_checkpoint(recipe, Path(f"runs/training/{recipe.name}.checkpoint"))[1] == 1
    straight = runs.Workers().submit(train_further, recipe, None, 3, "cpu").result()
    assert (
        train("small", "reward", **options).policy.fingerprint()
        == trained_policy(recipe, straight).fingerprint()
    )


def test_the_gradients_are_those_of_the_loss():
    trainer = Trainer(Recipe("small", "reward"), CPU)
    batch = trainer.collect().select(torch.arange(256))
    trainer.log_std.data += 0.2
    trainer.set_gradients(batch)
    normal = torch.distributions.Normal(trainer.actor(batch.obs).tanh(), trainer.log_std.exp())
    constant = torch.tensor(2 * torch.pi).log()
    ratio = (normal.log_prob(batch.action).sum(1) + constant - batch.log_prob).exp()
    assert 0.1 < ((ratio - 1).abs() > 0.2).float().mean() < 0.9
    policy = -torch.minimum(ratio * batch.advantage, ratio.clamp(0.8, 1.2) * batch.advantage).mean()
    value = 0.5 * (trainer.critic(batch.obs)[:, 0] - batch.value_target).square().mean()
    loss = policy + 0.5 * value - 0.01 * normal.entropy().sum(1).mean()
    for parameter, expected in zip(
        trainer.parameters, torch.autograd.grad(loss, trainer.parameters), strict=True
    ):
        torch.testing.assert_close(parameter.grad, expected, atol=1e-4, rtol=1e-4)


def test_networks_start_as_torchs_default_would():
    with torch.random.fork_rng():
        torch.manual_seed(5)
        expected = nn.Linear(6, 64)
    first = Trainer(Recipe("small", "reward", seed=5), CPU).actor[0]
    assert first.weight.equal(expected.weight)
    assert first.bias.equal(expected.bias)


def test_advantages_stop_at_an_episodes_end():
    reward, value = torch.ones(3, 1), torch.tensor([[0.0], [2], [4], [8]])
    found = advantages(reward, value, torch.tensor([[True], [False], [True]]))
    assert found[:, 0].tolist() == pytest.approx([1 + 0.99 * 2 - 0.99 * 0.95, -1, 1 + 0.99 * 8 - 4])


def test_each_objective():
    world = FieldWorld([0, 1], CPU)
    world.position, world.steps = (
        world.goal + torch.tensor([[1.5, 0], [3, 0]]),
        torch.tensor([199, 0]),
    )
    world.position = world.position.clamp(-5, 5)
    world.advance(torch.zeros(2, 2))
    signature, basin = world.signature(), world.basin_reward()
    expected = [
        signature,
        signature * torch.tensor([1, 0]),
        torch.tensor([1.0, 0]),
        basin,
        0.7 * signature + 0.3 * basin,
        -world.goal_distance,
    ]
    for name, values in zip(OBJECTIVES, expected, strict=True):
        assert REWARDS[name](world, 0.3).tolist() == pytest.approx(values.tolist()), name
    curriculum = Recipe("small", "reward", then="dense")
    assert [curriculum.objective_at(update) for update in (60, 61)] == ["reward", "dense"]


def test_another_runs_checkpoint_is_refused():
    Path("small-reward.checkpoint").write_bytes(
        train_further(Recipe("small", "dense"), None, 0, "cpu")
    )
    with pytest.raises(InputError, match="another run"):
        train("small", "reward", checkpoints=".")


def test_a_recipe_of_numpy_numbers_is_the_same_run(monkeypatch):
    monkeypatch.setitem(TIERS, "small", dataclasses.replace(TIERS["small"], steps=4))
    train("small", "mixed", mix=np.float64(0.5), seed=np.int64(1), updates=1, checkpoints=".")
    recipe = Recipe("small", "mixed", 0.5, seed=1, updates=1)
    assert runs.read_checkpoint(recipe, Path(f"{recipe.name}.checkpoint"))[1] == 1
