"""Rebuilding a zip's features extractor."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from gymnasium import Space, spaces
from torch import nn

from hookedmesa.errors import InputError, option
from hookedmesa.formats.layers import State, named_linear, take_convolution, under
from hookedmesa.formats.networks import ByKey
from hookedmesa.formats.sb3.classes import LIVE_INSTEAD, Activation, plain_arguments
from hookedmesa.formats.sb3.weights import built, with_weights

STANDARD = {
    f"stable_baselines3.common.torch_layers.{name}"
    for name in ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
}
_NATURE_STRIDES = (4, 2, 1)
_MAX_STRIDE = 8


def flattened(space: Space[Any]) -> list[nn.Module]:
    """The encoder flattens other arrays, so that an MLP stays a plain one."""
    is_volume = isinstance(space, spaces.Box) and len(space.shape) > 2
    return [nn.Flatten()] if is_volume else []


def joined(parts: Mapping[str, list[nn.Module]]) -> list[nn.Module]:
    each = {key: nn.Sequential(*own) if own else nn.Flatten() for key, own in parts.items()}
    return [ByKey(each)]


def _cnn(state: State, strides: tuple[int, ...], activation: Activation) -> list[nn.Module]:
    names = [f"cnn.{2 * depth}" for depth in range(len(strides))]
    if {key.rpartition(".")[0] for key in state} != {*names, "linear.0"}:
        raise InputError("the weights of its features extractor are not those of a NatureCNN.")
    layers: list[nn.Module] = []
    for name, stride in zip(names, strides, strict=True):
        layers += [take_convolution(dict(state), name, stride), activation()]
    return [*layers, nn.Flatten(), named_linear(state, "linear.0"), activation()]


def standard(state: State, space: Space[Any]) -> list[nn.Module]:
    """Stable-Baselines3's own extractors, which their weights and the space tell apart."""
    if not isinstance(space, spaces.Dict):
        return _cnn(state, _NATURE_STRIDES, nn.ReLU) if state else flattened(space)
    owned = {key: under(state, f"extractors.{key}.") for key in space.spaces}
    if sum(map(len, owned.values())) != len(state):
        raise InputError("its features extractor has weights that belong to no key.")
    return joined({key: standard(owned[key], part) for key, part in space.spaces.items()})


def _only_strides(state: State, space: Space[Any]) -> tuple[int, ...] | None:
    """For a CNN laid out as in Stable-Baselines3's guide, the strides if only one reading fits.

    The readings tried have any stride up to the kernel's size, padding that keeps the size or
    none, and pooling at the end or none. Only one without padding or pooling is taken.
    """
    depth = sum(bool(re.fullmatch(r"cnn\.\d+\.weight", key)) for key in state)
    names = [f"cnn.{2 * index}" for index in range(depth)]
    layout = {key.rpartition(".")[0] for key in state} == {*names, "linear.0"}
    kernels = [state[f"{name}.weight"].shape for name in names] if layout else []
    if not kernels or len(space.shape or ()) != 3 or any(len(kernel) != 4 for kernel in kernels):
        return None
    # For each size so far, up to two ways to reach it. A padded layer has a negative stride.
    ways: dict[tuple[int, ...], list[tuple[int, ...]]] = {(space.shape or ())[1:]: [()]}
    for _, _, *kernel in kernels:
        reached: dict[tuple[int, ...], list[tuple[int, ...]]] = {}
        strides = range(1, min(max(kernel), _MAX_STRIDE) + 1)
        for size, stride, pad in product(ways, strides, {0, (min(kernel) - 1) // 2}):
            after = tuple(
                (n + 2 * pad - k) // stride + 1 for n, k in zip(size, kernel, strict=True)
            )
            new = [(*way, -stride if pad else stride) for way in ways[size]]
            reached[after] = (reached.get(after, []) + new)[:2]
        ways = {size: found for size, found in reached.items() if min(size) > 0}
    places = state["linear.0.weight"].shape[-1] / kernels[-1][0]
    fitting = [way for (h, w), found in ways.items() if h * w == places for way in found]
    pooled = places == 1 or any((h // 2) * (w // 2) == places for h, w in ways)
    return fitting[0] if len(fitting) == 1 and not pooled and min(fitting[0]) > 0 else None


@dataclass(frozen=True)
class CustomExtractor:
    """A class that a zip names and does not hold. The user names it, or gives its activation."""

    name: str
    space: Space[Any]
    kwargs: Mapping[str, Any]
    named: Callable[..., Any] | None
    activation: Activation | None

    def __call__(self, state: State) -> list[nn.Module]:
        if self.named is not None:
            kwargs = {} if isinstance(self.named, nn.Module) else plain_arguments(self.kwargs)
            return [with_weights(built(self.named, self.space, **kwargs), state)]
        strides = _only_strides(state, self.space)
        if strides is not None and self.activation is not None:
            return _cnn(state, strides, self.activation)
        plain = (
            f" If it only runs its convolutions (strides {strides}, no padding) and its Linear "
            f"layer, each with one activation, pass that as {option('activation', 'NAME')}."
        )
        raise InputError(
            f"its features extractor is custom ({self.name}), and is not run from a file. Name "
            f"the class as {option('module', 'MODULE:CLASS')}, {LIVE_INSTEAD}."
            f"{plain * (strides is not None)}"
        )
