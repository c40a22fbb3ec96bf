"""The modules, beyond torch's own, that frameworks' networks are put together from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.sites import NORMALIZED
from hookedmesa.policy.trees import Tree
from hookedmesa.policy.wiring import InitialState

Number = int | float | Float[Tensor, "..."]
Layers = Sequence[nn.Module]


def as_buffer(values: Number) -> Float[Tensor, "..."]:
    return nn.Buffer(torch.as_tensor(values).detach().float().clone())


class ByKey(nn.Module):
    """A module for each key of a Dict observation, at the sites `extractors.KEY` or `parts.N`."""

    def __init__(
        self, parts: Mapping[str, nn.Module], join: bool = True, numbered: bool = False
    ) -> None:
        super().__init__()
        self.names, self.join = list(parts), join
        if numbered:
            self.parts = nn.ModuleList(parts.values())
        else:
            self.extractors = nn.ModuleDict(parts)

    def forward(self, obs: dict[str, Tensor]) -> Tree:
        [parts] = self.children()
        each = zip(self.names, parts._modules.values(), strict=True)
        results = {key: part(obs[key]) for key, part in each if part is not None}
        return torch.cat(list(results.values()), dim=1) if self.join else results


class Recurrent(nn.Module):
    """One step through named stages, of which one is an LSTM or a GRU.

    Those that are None or empty are left out. Those that are `also_observing` have the observation
    appended to their input: the output of the stage named `before`, if there is one.
    """

    def __init__(
        self, stages: Mapping[str, nn.Module | None], also_observing: Collection[str] = ()
    ) -> None:
        super().__init__()
        self.also_observing = also_observing
        for name, stage in stages.items():
            if stage:
                self.add_module(name, stage)

    def forward(self, obs: Tree, state: Tree) -> tuple[Float[Tensor, "row output"], Tree]:
        x = obs
        for name, stage in self.named_children():
            if name in self.also_observing:
                x = torch.cat([x, obs], dim=1)
            if isinstance(stage, nn.RNNBase):
                steps, state = stage(x.unsqueeze(0), state)
                x = steps.squeeze(0)
            else:
                x = stage(x)
            if name == "before":
                obs = x
        return x, state

    def zero_state(self, batch: int) -> Tree:
        [rnn] = (stage for stage in self.children() if isinstance(stage, nn.RNNBase))
        zeros = torch.zeros(rnn.num_layers, batch, rnn.hidden_size)
        return (zeros, zeros.clone()) if isinstance(rnn, nn.LSTM) else zeros


def first_state(network: nn.Module) -> InitialState | None:
    return network.zero_state if isinstance(network, Recurrent) else None


class ExpectedValue(nn.Module):
    """Q-values, from each action's logits over `support`, or from its quantiles.

    Args:
        support: One value for each of an action's outputs, which lie next to each other.
        of_quantiles: Whether the outputs are quantiles.
        actions: In place of `support`, their number, if each quantile's actions lie together.
    """

    def __init__(
        self,
        support: Float[Tensor, "..."] | None = None,
        of_quantiles: bool = False,
        actions: int = 0,
    ) -> None:
        super().__init__()
        self.of_quantiles, self.width, self.axis = of_quantiles, actions, 1
        if support is not None:
            self.support = as_buffer(support.flatten())
            self.width, self.axis = support.numel(), 2

    def forward(self, x: Float[Tensor, "row output"]) -> Float[Tensor, "row action"]:
        each: Tensor = x.unflatten(1, (-1, self.width))
        return each.mean(dim=self.axis) if self.of_quantiles else each.softmax(dim=2) @ self.support


class ScaleShift(nn.Module):
    def __init__(self, scale: Number, shift: Number = 0.0) -> None:
        super().__init__()
        self.scale, self.shift = as_buffer(scale), as_buffer(shift)

    def forward(self, x: Float[Tensor, "row unit"]) -> Float[Tensor, "row unit"]:
        return x * self.scale + self.shift


class Clamp(nn.Module):
    def __init__(self, low: Number, high: Number) -> None:
        super().__init__()
        self.low, self.high = as_buffer(low), as_buffer(high)

    def forward(self, x: Float[Tensor, "row unit"]) -> Float[Tensor, "row unit"]:
        return torch.clamp(x, self.low, self.high)


class LogOfDeviation(nn.Module):
    """One that is not positive counts as nearly 0."""

    def forward(self, x: Float[Tensor, "row unit"]) -> Float[Tensor, "row unit"]:
        return x.clamp(min=1e-6).log()


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.inner = nn.Sequential(*layers)

    def forward(self, x: Float[Tensor, "row ..."]) -> Float[Tensor, "row ..."]:
        inner: Tensor = self.inner(x)
        return x + inner


class QFunction(nn.Module):
    """The critics' value of an action, which they take on -1 to 1: their least, or their mean."""

    def __init__(
        self, features: Layers, critics: Layers, low: Number, high: Number, average: bool = False
    ) -> None:
        super().__init__()
        self.features = nn.Sequential(*features) if features else None
        self.q, self.average = nn.ModuleList(critics), average
        self.centre, self.half_range = as_buffer((high + low) / 2), as_buffer((high - low) / 2)

    def forward(self, obs: Tree, action: Float[Tensor, "row action"]) -> Float[Tensor, "row 1"]:
        features = obs if self.features is None else self.features(obs)
        both = torch.cat([features, (action - self.centre) / self.half_range], dim=1)
        values = torch.cat([critic(both) for critic in self.q], dim=1)
        return values.mean(1, True) if self.average else values.amin(1, True)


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
            "before": nn.Sequential(*self.before),
            "encoder": nn.Sequential(*self.layers),
            "rnn": self.rnn,
            "norm": self.norm,
            "decoder": nn.Sequential(*self.after),
            "output": nn.Sequential(*output),
        }
        joins = {"rnn": self.joins_input, "decoder" if self.after else "output": self.joins_output}
        return Recurrent(stages, [name for name in joins if joins[name]])

    def shared_by(self, *output: nn.Module) -> Branch:
        """Other output layers on the actor's own trunk."""
        depth = len(self.before) + len(self.layers) + len(self.after)
        last = f"net.{depth - 1}" if depth else NORMALIZED
        return Branch(nn.Sequential(*output), last if self.rnn is None else "net.output.input")

    def noise(self, *log_std: nn.Module) -> Gaussian:
        """A deviation from such layers."""
        return Gaussian(self.shared_by(*log_std))

    def critic(self, *output: nn.Module) -> Branch:
        """A critic of which this is the trunk."""
        network = self.network(output)
        return Branch(network, initial_state=first_state(network))


def squashed_between(low: float, high: float) -> list[nn.Module]:
    """How SAC's variants keep a log deviation in its range."""
    return [nn.Tanh(), ScaleShift((high - low) / 2, (high + low) / 2)]
