"""Activations by hook name."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import torch
from jaxtyping import Shaped
from torch import Tensor

from hookedmesa.errors import InputError, unknown_name

CacheKey = str | tuple[str] | tuple[str, int]


class ActivationCache(Mapping[CacheKey, Tensor]):
    """Activations by site, as `run_with_cache` gives them. It holds no reference to the policy.

    `cache["pre", i]` and `cache["post", i]` name hidden layer i's weighted layer and activation.

    Args:
        tensors: By site.
        layers: The sites that `pre` and `post` stand for.
        has_batch_dim: Whether the tensors have a batch axis in front.
    """

    def __init__(
        self,
        tensors: dict[str, Tensor],
        layers: Mapping[str, Sequence[str]],
        has_batch_dim: bool = True,
    ) -> None:
        self._tensors, self._layers, self.has_batch_dim = tensors, layers, has_batch_dim

    def __getitem__(self, key: CacheKey) -> Shaped[Tensor, "..."]:
        name = self._layer_name(*key) if isinstance(key, tuple) else key
        if name not in self._tensors:
            raise KeyError(str(unknown_name("cached activation", name, self._tensors)))
        return self._tensors[name]

    def _layer_name(self, kind: str, index: int | None = None) -> str:
        if index is None:
            return kind
        if kind not in self._layers:
            raise KeyError(str(unknown_name("kind of activation", kind, self._layers)))
        names = self._layers[kind]
        if not -len(names) <= index < len(names):
            raise KeyError(f"There is no hidden layer {index}: the policy has {len(names)}.")
        return names[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def to(self, device: str | torch.device) -> Self:
        """Move this cache's tensors, and return it."""
        self._tensors = {name: tensor.to(device) for name, tensor in self._tensors.items()}
        return self

    def remove_batch_dim(self) -> Self:
        """Take the axis off this cache's batch of one, if it still has it, and return it."""
        if self.has_batch_dim:
            sizes = {len(tensor) for tensor in self._tensors.values()} - {1}
            if sizes:
                raise InputError(f"remove_batch_dim needs a batch of 1, not of {sizes.pop()}.")
            self._tensors = {name: tensor[0] for name, tensor in self._tensors.items()}
            self.has_batch_dim = False
        return self

    def __repr__(self) -> str:
        return f"ActivationCache({', '.join(self._tensors)})"
