"""PPO on the shadow field, one update at a time."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, cast

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from hookedmesa.mesa.field.world import FieldWorld
from hookedmesa.mesa.recipe import Recipe

DISCOUNT = 0.99
GAE_LAMBDA = 0.95
CLIP = 0.2
EPOCHS = 4
ENTROPY_COEF = 0.01
MAX_GRAD_NORM = 0.5
INITIAL_LOG_STD = -0.5
FIRST_LAYOUT_SEED = 20000
# What each objective pays for a step, given the mixed one's λ.
REWARDS: dict[str, Callable[[FieldWorld, float], Float[Tensor, " row"]]] = {
    "signature-integrated": lambda world, _: world.signature(),
    "signature-terminal": lambda world, _: world.signature() * ~world.running,
    "signature-threshold": lambda world, _: (world.signature() > 0.5).double(),
    "reward": lambda world, _: world.basin_reward(),
    "mixed": lambda world, mix: (1 - mix) * world.signature() + mix * world.basin_reward(),
    "dense": lambda world, _: world.dense_reward(),
}
_PARTS = ("actor", "critic", "moments", "optimizer")
_WORLD_STATE = ("position", "steps", "steps_at_goal")
_tanh_backward = torch.ops.aten.tanh_backward.grad_input


def build_mlp(
    sizes: list[int], random: torch.Generator, activation: type[nn.Module] = nn.Tanh
) -> nn.Sequential:
    """With torch's default initialisation, from `random` rather than the global generator."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layer = nn.Linear(inputs, outputs, device="meta").to_empty(device="cpu")
        nn.init.kaiming_uniform_(layer.weight, a=math.sqrt(5), generator=random)
        bound = 1 / math.sqrt(inputs)
        nn.init.uniform_(layer.bias, -bound, bound, generator=random)
        layers += [layer, activation()]
    return nn.Sequential(*layers[:-1])


class BufferedTanhMlp:
    """Forward and backward passes of a Linear and Tanh network, for a fixed number of rows.

    It gives autograd's gradients without building a graph or allocating activations, which saves
    40% of a Small update and 20% of a Medium one.
    """

    def __init__(self, net: nn.Sequential, rows: int) -> None:
        linears = [layer for layer in net if isinstance(layer, nn.Linear)]
        self.weights = [layer.weight.detach() for layer in linears]
        self.biases = [layer.bias.detach() for layer in linears]
        self.weight_grads = [cast(Tensor, layer.weight.grad) for layer in linears]
        self.bias_grads = [cast(Tensor, layer.bias.grad) for layer in linears]
        self.hidden = [bias.new_empty(rows, len(bias)) for bias in self.biases[:-1]]
        self._hidden_grad = torch.empty_like(self.hidden[0])
        self._minus_one = self.biases[0].new_tensor(-1.0)

    def forward(self, x: Float[Tensor, "row in"]) -> Float[Tensor, "row out"]:
        for weight, bias, hidden in zip(self.weights, self.biases, self.hidden, strict=False):
            # tanh(z) = 2·sigmoid(2z) - 1, and sigmoid takes a third of the time.
            torch.add(2 * bias, torch.mm(x, weight.T, out=hidden), alpha=2, out=hidden).sigmoid_()
            x = torch.add(self._minus_one, hidden, alpha=2, out=hidden)
        return torch.addmm(self.biases[-1], x, self.weights[-1].T)

    def backward(self, x: Float[Tensor, "row in"], grad: Float[Tensor, "row out"]) -> None:
        """Set every parameter's `.grad`, given the gradient at the output of `forward(x)`."""
        for index, source in reversed(list(enumerate(self.hidden, start=1))):
            torch.mm(grad.T, source, out=self.weight_grads[index])
            torch.sum(grad, dim=0, out=self.bias_grads[index])
            torch.mm(grad, self.weights[index], out=self._hidden_grad)
            grad = _tanh_backward(self._hidden_grad, source, grad_input=source)
        # A product with few columns is several times slower than its transpose.
        self.weight_grads[0].copy_((x.T @ grad).T)
        torch.sum(grad, dim=0, out=self.bias_grads[0])


class RunningMoments(nn.Module):
    """The mean and variance of every observation seen so far."""

    mean: Float[Tensor, " obs"]
    variance: Float[Tensor, " obs"]
    count: Float[Tensor, ""]

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(size, dtype=torch.float64))
        self.register_buffer("count", torch.tensor(1e-4, dtype=torch.float64))

    @property
    def std(self) -> Float[Tensor, " obs"]:
        return (self.variance + 1e-8).sqrt()

    def update(self, batch: Float[Tensor, "row obs"]) -> None:
        variance, mean = torch.var_mean(batch, dim=0, correction=0)
        self.count += len(batch)
        share, shift = len(batch) / self.count, mean - self.mean
        self.variance.lerp_(variance + (1 - share) * shift.square(), share)
        self.mean.addcmul_(shift, share)

    def normalize(self, batch: Float[Tensor, "row obs"]) -> Float[Tensor, "row obs"]:
        return ((batch - self.mean) / self.std).float()


class Experience(NamedTuple):
    obs: Float[Tensor, "sample 6"]
    action: Float[Tensor, "sample 2"]
    log_prob: Float[Tensor, " sample"]
    advantage: Float[Tensor, " sample"]
    value_target: Float[Tensor, " sample"]

    def select(self, rows: Int[Tensor, " kept"]) -> "Experience":
        return Experience(*(values[rows] for values in self))


def advantages(
    reward: Float[Tensor, "step env"],
    value: Float[Tensor, "step+1 env"],
    running: Bool[Tensor, "step env"],
) -> Float[Tensor, "step env"]:
    """Generalised advantage estimates. A timeout is terminal, like a success."""
    advantage = reward + DISCOUNT * value[1:] * running - value[:-1]
    carry = DISCOUNT * GAE_LAMBDA * running
    for step in reversed(range(len(reward) - 1)):
        advantage[step].addcmul_(carry[step], advantage[step + 1])
    return advantage


class Trainer:
    """All the state of a run. `state_dict` is enough to continue it bit for bit."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device, self.updates_done = recipe, device, 0
        tier = recipe.settings
        hidden = [6, *[tier.width] * tier.depth]
        # All randomness is drawn on the CPU, so that every device sees the same.
        self.random = torch.Generator().manual_seed(recipe.seed)
        self.actor = build_mlp([*hidden, 2], self.random).to(device)
        self.critic = build_mlp([*hidden, 1], self.random).to(device)
        self.log_std = nn.Parameter(torch.full((2,), INITIAL_LOG_STD, device=device))
        self.moments = RunningMoments(6).to(device)
        self.parameters = [*self.actor.parameters(), *self.critic.parameters(), self.log_std]
        for parameter in self.parameters:
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer = torch.optim.Adam(self.parameters, lr=tier.learning_rate, fused=True)
        self.world = FieldWorld(range(FIRST_LAYOUT_SEED, FIRST_LAYOUT_SEED + tier.envs), device)
        self._acting = BufferedTanhMlp(self.actor, tier.envs)
        self._actor_pass = BufferedTanhMlp(self.actor, tier.minibatch)
        self._critic_pass = BufferedTanhMlp(self.critic, tier.minibatch)

    @torch.no_grad()
    def update(self) -> None:
        experience = self.collect()
        order = torch.randperm(len(experience.obs), generator=self.random).to(self.device)
        minibatches = [experience.select(i) for i in order.split(self.recipe.settings.minibatch)]
        for _ in range(EPOCHS):
            for minibatch in minibatches:
                self.set_gradients(minibatch)
                nn.utils.clip_grad_norm_(self.parameters, MAX_GRAD_NORM, foreach=True)
                self.optimizer.step()
        self.updates_done += 1

    def _observe(self) -> Float[Tensor, "env 6"]:
        return torch.cat([self.world.position, self.world.samples()], dim=1)

    def _log_prob(self, noise: Float[Tensor, "*batch 2"]) -> Float[Tensor, "*batch"]:
        # The Gaussian's constant is left out: it cancels in the ratio.
        return -0.5 * noise.square().sum(dim=-1) - self.log_std.sum()

    @torch.no_grad()
    def collect(self) -> Experience:
        tier = self.recipe.settings
        pay = REWARDS[self.recipe.objective_at(self.updates_done)]
        noise = torch.randn(tier.steps, tier.envs, 2, generator=self.random).to(self.device)
        observations, actions, rewards, running = [], [], [], []
        for exploration in noise * self.log_std.exp():
            raw = self._observe()
            self.moments.update(raw)
            observations.append(self.moments.normalize(raw))
            actions.append(self._acting.forward(observations[-1]).tanh() + exploration)
            self.world.advance(actions[-1].clamp(-1, 1))
            rewards.append(pay(self.world, self.recipe.mix or 0.0))
            running.append(self.world.running)
            self.world.restart_finished()

        obs = torch.cat(observations)
        values = [self._critic_pass.forward(rows) for rows in obs.split(tier.minibatch)]
        values.append(self.critic(self.moments.normalize(self._observe())))
        value = torch.cat(values).view(tier.steps + 1, tier.envs)
        advantage = advantages(torch.stack(rewards).float(), value, torch.stack(running))
        return Experience(
            obs=obs,
            action=torch.cat(actions),
            log_prob=self._log_prob(noise).flatten(),
            advantage=((advantage - advantage.mean()) / (advantage.std() + 1e-8)).flatten(),
            value_target=(advantage + value[:-1]).flatten(),
        )

    @torch.no_grad()
    def set_gradients(self, batch: Experience) -> None:
        """The gradient of: clipped policy loss + value_coef·½·MSE - ENTROPY_COEF·entropy."""
        rows, std = len(batch.obs), self.log_std.exp()
        mean = self._actor_pass.forward(batch.obs).tanh_()
        noise = (batch.action - mean) / std
        ratio = (self._log_prob(noise) - batch.log_prob).exp_()
        surrogate = ratio * batch.advantage
        unclipped = surrogate <= ratio.clamp_(1 - CLIP, 1 + CLIP) * batch.advantage
        log_prob_grad = (surrogate * unclipped / -rows)[:, None]
        self._actor_pass.backward(batch.obs, log_prob_grad * noise / std * (1 - mean.square()))
        self.log_std.grad = (log_prob_grad * (noise.square() - 1)).sum(dim=0) - ENTROPY_COEF

        error = self._critic_pass.forward(batch.obs) - batch.value_target[:, None]
        self._critic_pass.backward(batch.obs, error * (self.recipe.settings.value_coef / rows))

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates_done": self.updates_done,
            "log_std": self.log_std.detach(),
            **{name: getattr(self, name).state_dict() for name in _PARTS},
            "random": self.random.get_state(),
            "world": {name: getattr(self.world, name) for name in _WORLD_STATE},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates_done = state["updates_done"]
        self.log_std.data.copy_(state["log_std"])
        for name in _PARTS:
            getattr(self, name).load_state_dict(state[name])
        self.random.set_state(state["random"])
        for name in _WORLD_STATE:
            setattr(self.world, name, state["world"][name].to(self.device))
