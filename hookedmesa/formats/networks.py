"""The modules that the networks of several frameworks are put together from."""

from collections.abc import Collection, Mapping

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.policy.trees import Tree


class ByKey(nn.Module):
    """A module for each key of a Dict observation.

    Args:
        parts: By key.
        join: Whether their outputs are put side by side, or else stay a dict.
        numbered: Whether their sites are `parts.N`, or else `extractors.KEY`.
    """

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

    Args:
        stages: In the order that they run. Those that are None are left out.
        also_observing: The stages whose input has the observation appended. If a stage is named
            `before`, its output counts as the observation.
    """

    def __init__(
        self, stages: Mapping[str, nn.Module | None], also_observing: Collection[str] = ()
    ) -> None:
        super().__init__()
        self.also_observing = also_observing
        for name, stage in stages.items():
            if stage is not None:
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


def zero_state(rnn: nn.RNNBase, batch: int) -> Tree:
    zeros = torch.zeros(rnn.num_layers, batch, rnn.hidden_size)
    return (zeros, zeros.clone()) if isinstance(rnn, nn.LSTM) else zeros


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
            self.support = nn.Buffer(support.detach().float().flatten().clone())
            self.width, self.axis = support.numel(), 2

    def forward(self, x: Float[Tensor, "row output"]) -> Float[Tensor, "row action"]:
        each: Tensor = x.unflatten(1, (-1, self.width))
        return each.mean(dim=self.axis) if self.of_quantiles else each.softmax(dim=2) @ self.support
