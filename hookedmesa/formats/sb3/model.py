"""What a zip and a live model have in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from gymnasium import Space
from torch import nn

from hookedmesa.formats.layers import State, under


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
