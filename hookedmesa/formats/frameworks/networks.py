"""The pieces, beyond torch's own, from which frameworks' networks are put together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.formats.normalizers import Normalizer
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.memory import InitialState
from hookedmesa.policy.sites import NORMALIZED
from hookedmesa.policy.trees import Tree

Number = int | float | Float[Tensor, "..."]
Layers = Sequence[nn.Module]


class Affine(nn.Module):
    def __init__(self, scale: Number, shift: Number = 0.0) -> None:
        super().__init__()
        self.scale, self.shift = _buffer(scale), _buffer(shift)

    def forward(self, x: Float[Tensor, "row unit"]) -> Float[Tensor, "row unit"]:
        return x * self.scale + self.shift


class Clamp(nn.Module):
    def __init__(self, low: Number, high: Number) -> None:
        super().__init__()
        self.low, self.high = _buffer(low), _buffer(high)

    def forward(self, x: Float[Tensor, "row unit"]) -> Float[Tensor, "row unit"]:
        return torch.clamp(x, self.low, self.high)


class Log(nn.Module):
    """From a deviation to its logarithm. One that is not positive counts as nearly 0."""

    def forward(self, x: Float[Tensor, "row unit"]) -> Float[Tensor, "row unit"]:
        return x.clamp(min=1e-6).log()


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.inner = nn.Sequential(*layers)

    def forward(self, x: Float[Tensor, "row ..."]) -> Float[Tensor, "row ..."]:
        inner: Tensor = self.inner(x)
        return x + inner


class ExpectedValue(nn.Module):
    """Q-values, from each action's logits over `support`, or from its quantiles."""

    def __init__(self, support: Float[Tensor, "..."], of_quantiles: bool = False) -> None:
        super().__init__()
        self.support, self.count = _buffer(support.flatten()), support.numel()
        self.of_quantiles = of_quantiles

    def forward(self, x: Float[Tensor, "row output"]) -> Float[Tensor, "row action"]:
        each: Tensor = x.unflatten(1, (-1, self.count))
        return each.mean(dim=2) if self.of_quantiles else each.softmax(dim=2) @ self.support


class Joined(nn.Module):
    """A network for each key of a Dict observation, with their outputs side by side."""

    def __init__(self, parts: Mapping[str, Layers]) -> None:
        super().__init__()
        self.names = list(parts)
        self.parts = nn.ModuleList(nn.Sequential(*layers) for layers in parts.values())

    def forward(self, obs: dict[str, Tensor]) -> Float[Tensor, "row feature"]:
        return torch.cat([net(obs[k]) for k, net in zip(self.names, self.parts, strict=True)], 1)


class OfBoth(nn.Module):
    """A Q-function, which reads the observation and then the action."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.q = nn.Sequential(*layers)

    def forward(
        self, obs: Float[Tensor, "row obs"], action: Float[Tensor, "row action"]
    ) -> Float[Tensor, "row 1"]:
        value: Tensor = self.q(torch.cat([obs, action], dim=1))
        return value


@dataclass(frozen=True)
class Trunk:
    """Everything before a network's output layers: `layers`, `rnn`, `norm`, then `after`.

    Attributes:
        before: What is done to the observation first, wherever it then goes.
        joins_input: Whether the observation is appended to what the RNN reads.
        joins_output: Whether it is appended to what the RNN and its norm give.
    """

    layers: Layers = ()
    rnn: nn.LSTM | nn.GRU | None = None
    after: Layers = ()
    norm: nn.Module | None = None
    joins_input: bool = False
    joins_output: bool = False
    before: Layers = ()

    def network(self, output: Layers) -> nn.Module:
        if self.rnn is None:
            return nn.Sequential(*self.before, *self.layers, *self.after, *output)
        return Recurrent(self, output)

    @property
    def initial_state(self) -> InitialState | None:
        if self.rnn is None:
            return None
        depth, width, pair = self.rnn.num_layers, self.rnn.hidden_size, self.rnn.mode == "LSTM"
        return lambda batch: (
            (torch.zeros(depth, batch, width), torch.zeros(depth, batch, width))
            if pair
            else torch.zeros(depth, batch, width)
        )

    def shared_by(self, *output: nn.Module) -> Branch:
        """Other output layers on the actor's own trunk."""
        depth = len(self.before) + len(self.layers) + len(self.after)
        last = f"net.{depth - 1}" if depth else NORMALIZED
        return Branch(nn.Sequential(*output), last if self.rnn is None else "net.output.input")

    def critic(self, *output: nn.Module) -> Branch:
        """A critic of which this is the trunk."""
        return Branch(self.network(output), initial_state=self.initial_state)


class Recurrent(nn.Module):
    def __init__(self, trunk: Trunk, output: Layers) -> None:
        super().__init__()
        assert trunk.rnn is not None
        self.before = nn.Sequential(*trunk.before) if trunk.before else None
        self.encoder = nn.Sequential(*trunk.layers) if trunk.layers else None
        self.rnn, self.norm = trunk.rnn, trunk.norm
        self.decoder = nn.Sequential(*trunk.after) if trunk.after else None
        self.output = nn.Sequential(*output)
        self.joins_input, self.joins_output = trunk.joins_input, trunk.joins_output

    def forward(self, obs: Tree, state: Tree) -> tuple[Float[Tensor, "row output"], Tree]:
        obs = obs if self.before is None else self.before(obs)
        x = obs if self.encoder is None else self.encoder(obs)
        if self.joins_input:
            x = torch.cat([x, obs], dim=1)
        steps, state = self.rnn(x.unsqueeze(0), state)
        x = steps.squeeze(0) if self.norm is None else self.norm(steps.squeeze(0))
        if self.joins_output:
            x = torch.cat([x, obs], dim=1)
        return self.output(x if self.decoder is None else self.decoder(x)), state


def squashed_between(low: float, high: float) -> list[nn.Module]:
    """How SAC's variants keep a log deviation in its range."""
    return [nn.Tanh(), Affine((high - low) / 2, (high + low) / 2)]


def denormalising(values: Normalizer | None) -> list[nn.Module]:
    """From a critic's output back to the units of the return."""
    if values is None or values.clip is None:
        return []
    scale, shift = torch.as_tensor(values.std), torch.as_tensor(values.mean)
    return [Clamp(-values.clip, values.clip), Affine(scale, shift)]


def _buffer(values: Number) -> Float[Tensor, "..."]:
    return nn.Buffer(torch.as_tensor(values).detach().float().clone())
