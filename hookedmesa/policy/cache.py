"""Activations by hook name."""

from collections.abc import Iterator, Mapping

import torch
from jaxtyping import Shaped
from torch import Tensor

from hookedmesa.errors import InputError, unknown_name

CacheKey = str | tuple[str, int]


class ActivationCache(Mapping[CacheKey, Tensor]):
    """A read-only mapping. `cache["pre", i]` and `cache["post", i]` name hidden layer i's Linear
    output and activation. It holds no reference to the policy."""

    def __init__(self, tensors: dict[str, Tensor], layers: Mapping[str, list[str]]) -> None:
        self._tensors = tensors
        self._layers = layers

    def __getitem__(self, key: CacheKey) -> Shaped[Tensor, "..."]:
        name = self._layer_name(*key) if isinstance(key, tuple) else key
        if name not in self._tensors:
            raise KeyError(str(unknown_name("cached activation", name, self._tensors)))
        return self._tensors[name]

    def _layer_name(self, kind: str, index: int) -> str:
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

    def to(self, device: str | torch.device) -> "ActivationCache":
        return ActivationCache({n: t.to(device) for n, t in self._tensors.items()}, self._layers)

    def remove_batch_dim(self) -> "ActivationCache":
        sizes = {len(tensor) for tensor in self._tensors.values()} - {1}
        if sizes:
            raise InputError(f"remove_batch_dim needs a batch of 1, not of {sizes.pop()}.")
        return ActivationCache({n: t[0] for n, t in self._tensors.items()}, self._layers)

    def __repr__(self) -> str:
        return f"ActivationCache({', '.join(self._tensors)})"
