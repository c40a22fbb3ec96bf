"""The convolutional networks that several frameworks share, whose strides no file saves."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from hookedmesa.formats.frameworks.checkpoint import Checkpoint, encoder_of
from hookedmesa.formats.frameworks.networks import Residual
from hookedmesa.formats.layers import Activation, UnknownLayoutError, take_convolution
from hookedmesa.formats.normalizers import Normalizer
from hookedmesa.policy.encoder import ObservationEncoder


def strided(
    state: dict[str, Any], name: str, kernels: Sequence[tuple[int, int]], activation: Activation
) -> list[nn.Module]:
    """Convolutions at positions 0, 2 and so on, given each one's kernel size and stride."""
    layers: list[nn.Module] = []
    for index, (size, stride) in enumerate(kernels):
        layer = take_convolution(state, f"{name}.{2 * index}", stride)
        if layer.kernel_size != (size, size):
            raise UnknownLayoutError("its convolutions are unusual, and strides are not saved.")
        layers += [layer, activation()]
    return [*layers, nn.Flatten()]


def impala_stage(
    state: dict[str, Any], first: str, inner: Sequence[str], activation: Activation
) -> list[nn.Module]:
    """A convolution, a pool and two residual blocks, whose four convolutions `inner` names."""
    entry, a, b, c, d = (take_convolution(state, name, padding=1) for name in (first, *inner))
    blocks = [Residual(activation(), x, activation(), y) for x, y in ((a, b), (c, d))]
    return [entry, nn.MaxPool2d(3, 2, 1), *blocks]


def procgen_trunk(
    state: dict[str, Any], name: str, hidden: nn.Linear, activation: Activation
) -> tuple[list[nn.Module], tuple[int, int, int]]:
    """IMPALA's network as Procgen agents name it, and the shape of its square image."""
    layers: list[nn.Module] = []
    channels = state[f"{name}.0.conv.weight"].shape[1]
    side = 8 * math.isqrt(hidden.in_features // len(state[f"{name}.2.conv.weight"]))
    for stage in range(3):
        inner = [f"{name}.{stage}.res_block{b}.conv{c}" for b in range(2) for c in range(2)]
        layers += impala_stage(state, f"{name}.{stage}.conv", inner, activation)
    return [*layers, nn.Flatten(), activation(), hidden, activation()], (channels, side, side)


def pixel_encoder(file: Checkpoint, image: tuple[int, ...]) -> ObservationEncoder:
    """For a network that divides its image by 255, unless the user says otherwise."""
    usual = Normalizer(std=np.array(255.0)) if file.options.normalizer is None else None
    return encoder_of(file.normalizer(usual), image)
