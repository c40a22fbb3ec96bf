"""The pieces, beyond torch's own, from which frameworks' networks are put together."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.formats.networks import Recurrent, zero_state
from hookedmesa.formats.normalizers import Normalizer
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.memory import InitialState
from hookedmesa.policy.sites import NORMALIZED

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
        stages = {
            "before": nn.Sequential(*self.before) or None,
            "encoder": nn.Sequential(*self.layers) or None,
            "rnn": self.rnn,
            "norm": self.norm,
            "decoder": nn.Sequential(*self.after) or None,
            "output": nn.Sequential(*output),
        }
        joins = {"rnn": self.joins_input, "decoder" if self.after else "output": self.joins_output}
        return Recurrent(stages, [name for name in joins if joins[name]])

    @property
    def initial_state(self) -> InitialState | None:
        return None if self.rnn is None else partial(zero_state, self.rnn)

    def shared_by(self, *output: nn.Module) -> Branch:
        """Other output layers on the actor's own trunk."""
        depth = len(self.before) + len(self.layers) + len(self.after)
        last = f"net.{depth - 1}" if depth else NORMALIZED
        return Branch(nn.Sequential(*output), last if self.rnn is None else "net.output.input")

    def critic(self, *output: nn.Module) -> Branch:
        """A critic of which this is the trunk."""
        return Branch(self.network(output), initial_state=self.initial_state)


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
