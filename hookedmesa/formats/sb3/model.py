"""What a zip and a live model have in common, and the modules that torch lacks for them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space, spaces
from jaxtyping import Float, Int
from torch import Tensor, nn

from hookedmesa.formats.layers import State, under
from hookedmesa.policy.trees import Tree


@dataclass(frozen=True)
class Model:
    """
    Attributes:
        attributes: The algorithm's, such as `observation_space` and `_last_obs`.
        state: The policy's tensors.
        settings: Its `policy_kwargs`, with any default that depends on its class.
        masked: Whether it is MaskablePPO's.
        layers: The modules at a path of the policy, in the order that they run. With `hidden`,
            the last Linear layer has an activation too.
        extractor: The same for the features extractor at a path. It is empty for a Flatten.
        lstm: The LSTM at a path.
    """

    attributes: Mapping[str, Any]
    state: State
    settings: Mapping[str, Any]
    masked: bool
    layers: Callable[[str, bool], list[nn.Module]]
    extractor: Callable[[str], list[nn.Module]]
    lstm: Callable[[str], nn.LSTM]

    @property
    def observations(self) -> Space[Any]:
        space: Space[Any] = self.attributes["observation_space"]
        return space

    @property
    def actions(self) -> Space[Any]:
        space: Space[Any] = self.attributes["action_space"]
        return space

    def has(self, path: str) -> bool:
        return any(key == path or key.startswith(f"{path}.") for key in self.state)

    def same_weights(self, first: str, second: str) -> bool:
        """Whether two paths hold equal tensors, as they do when one module is saved twice."""
        ours, theirs = under(self.state, f"{first}."), under(self.state, f"{second}.")
        same_keys = bool(ours) and ours.keys() == theirs.keys()
        return same_keys and all(torch.equal(ours[key], theirs[key]) for key in ours)


class OneHot(nn.Module):
    """Codes the values 0 to count - 1 of each channel."""

    channel: Int[Tensor, " code"]
    value: Int[Tensor, " code"]

    def __init__(self, counts: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("channel", torch.repeat_interleave(torch.tensor(counts)))
        self.register_buffer("value", torch.cat([torch.arange(count) for count in counts]))

    def forward(self, obs: Float[Tensor, "row ..."]) -> Float[Tensor, "row code"]:
        channels = obs.unsqueeze(-1).flatten(1).index_select(1, self.channel)
        return (channels == self.value).type_as(obs)


class StateDependentLogStd(nn.Module):
    """gSDE's noise is a random linear map of the last hidden layer, so its spread follows that."""

    variance: Float[Tensor, "unit action"]

    def __init__(self, std: Float[Tensor, "unit action"]) -> None:
        super().__init__()
        self.register_buffer("variance", std.detach().float().cpu() ** 2)

    def forward(self, latent: Float[Tensor, "row unit"]) -> Float[Tensor, "row action"]:
        return 0.5 * torch.log(latent**2 @ self.variance + 1e-6)


class QFunction(nn.Module):
    """The critics' value of an action: their minimum, or for TQC the mean of their quantiles."""

    centre: Float[Tensor, " action"]
    half_range: Float[Tensor, " action"]

    def __init__(
        self,
        features: Sequence[nn.Module],
        critics: Sequence[nn.Module],
        actions: spaces.Box,
        average: bool,
    ) -> None:
        super().__init__()
        self.features = nn.Sequential(*features) if features else None
        self.q, self.average = nn.ModuleList(critics), average
        low, high = (torch.tensor(bound).float().flatten() for bound in (actions.low, actions.high))
        self.register_buffer("centre", (high + low) / 2)
        self.register_buffer("half_range", (high - low) / 2)

    def forward(self, obs: Tree, action: Float[Tensor, "row action"]) -> Float[Tensor, "row 1"]:
        features = obs if self.features is None else self.features(obs)
        both = torch.cat([features, (action - self.centre) / self.half_range], dim=1)
        values = torch.cat([critic(both) for critic in self.q], dim=1)
        return values.mean(1, True) if self.average else values.amin(1, True)


class Method(nn.Module):
    """One method of a module, such as the actor's side of a custom `mlp_extractor`."""

    def __init__(self, owner: nn.Module, name: str) -> None:
        super().__init__()
        self.owner, self.name = owner, name

    def forward(self, features: Tree) -> Tree:
        return getattr(self.owner, self.name)(features)
