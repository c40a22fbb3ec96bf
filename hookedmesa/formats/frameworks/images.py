"""Convolutional networks, whose strides no file saves, and two agents that are nothing more."""

import math
from collections.abc import Sequence

import numpy as np
from torch import nn

from hookedmesa.formats.frameworks.checkpoint import Checkpoint, encoder_of
from hookedmesa.formats.frameworks.networks import Residual, Trunk
from hookedmesa.formats.layers import Parts, UnknownLayoutError, recurrent_layer
from hookedmesa.formats.normalizers import Normalizer
from hookedmesa.policy.encoder import ObservationEncoder
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

# Each convolution's kernel size and stride.
NATURE_CNN = ((8, 4), (4, 2), (3, 1))


def strided(
    file: Checkpoint, state: Parts, name: str, kernels: Sequence[tuple[int, int]]
) -> list[nn.Module]:
    """Convolutions at positions 0, 2 and so on, each with one module after it."""
    layers: list[nn.Module] = []
    for index, (size, stride) in enumerate(kernels):
        layer = state.convolution(f"{name}.{2 * index}", stride)
        if layer.kernel_size != (size, size):
            raise UnknownLayoutError("its convolutions are unusual, and strides are not saved.")
        file.expect(f"{name}.{2 * index + 1}", state=state)
        layers += [layer, file.activation()]
    return [*layers, nn.Flatten()]


def impala_stage(
    file: Checkpoint, state: Parts, first: str, inner: Sequence[str]
) -> list[nn.Module]:
    """A convolution, a pool and two residual blocks, whose four convolutions `inner` names."""
    entry, a, b, c, d = (state.convolution(name, padding=1) for name in (first, *inner))
    blocks = [Residual(file.activation(), x, file.activation(), y) for x, y in ((a, b), (c, d))]
    return [entry, nn.MaxPool2d(3, 2, 1), *blocks]


def pixel_encoder(file: Checkpoint, image: tuple[int, ...]) -> ObservationEncoder:
    """For a network that divides its image by 255, unless the user says otherwise."""
    usual = Normalizer(std=np.array(255.0)) if file.options.normalizer is None else None
    return encoder_of(file.normalizer(usual), image)


def procgen_trunk(
    file: Checkpoint, name: str, hidden: str
) -> tuple[list[nn.Module], ObservationEncoder]:
    """IMPALA's network as Procgen agents name it, for a square image."""
    state, layers, last = file.state, list[nn.Module](), file.state.linear(hidden)
    channels = state[f"{name}.0.conv.weight"].shape[1]
    side = 8 * math.isqrt(last.in_features // len(state[f"{name}.2.conv.weight"]))
    file.state.drop(rf"{name}\.\d\.max_pool2d\.")
    for stage in range(3):
        inner = [f"{name}.{stage}.res_block{b}.conv{c}" for b in range(2) for c in range(2)]
        layers += impala_stage(file, state, f"{name}.{stage}.conv", inner)
    layers += [nn.Flatten(), file.activation(), last, file.activation()]
    return layers, pixel_encoder(file, (channels, side, side))


def pfrl_wrote(file: Checkpoint) -> bool:
    return all(map(file.state.has, (r"conv_seqs\.2\.res_block1\.", r"hidden_fc\.", r"logits_fc\.")))


def read_pfrl(file: Checkpoint) -> HookedMesaPolicy:
    """The IMPALA agent of train-procgen-pfrl, on which much work on Procgen builds."""
    file.choose_activation(usual="IMPALA's network has relu")
    layers, encoder = procgen_trunk(file, "conv_seqs", "hidden_fc")
    trunk, logits = Trunk(layers), file.state.linear("logits_fc")
    critic = trunk.shared_by(file.state.linear("value_fc"))
    return file.policy(trunk, [logits], file.argmax(), encoder, critic)


def torch_ac_wrote(file: Checkpoint) -> bool:
    kernels = [file.state.get(f"image_conv.{index}.weight") for index in (0, 3, 5)]
    return all(weight is not None and weight.shape[2:] == (2, 2) for weight in kernels)


def read_torch_ac(file: Checkpoint) -> HookedMesaPolicy:
    """The MiniGrid agent of torch-ac's rl-starter-files, with or without memory."""
    file.options.refuse("activation")
    file.notes.append(
        "It is read as rl-starter-files' ACModel: convolutions with ReLU, one max-pool, and Tanh "
        "in the actor and the critic. It takes MiniGrid's image, unscaled."
    )
    first, second, third = (file.state.convolution(f"image_conv.{i}") for i in (0, 3, 5))
    layers = [first, nn.ReLU(), nn.MaxPool2d(2), second, nn.ReLU(), third, nn.ReLU(), nn.Flatten()]
    file.expect(*(f"image_conv.{index}" for index in (1, 2, 4, 6)))
    cell = file.state.take("memory_rnn.")
    trunk = Trunk(layers, recurrent_layer({f"{key}_l0": value for key, value in cell.items()}))
    features = (cell["weight_ih"] if cell else file.state["actor.0.weight"]).shape[1]
    # MiniGrid's view has an odd side.
    side = 2 * math.isqrt(features // third.out_channels) + 5
    actor, critic = (file.state.layers(n, nn.Tanh) for n in ("actor.", "critic."))
    encoder = encoder_of(file.normalizer(), (first.in_channels, side, side))
    return file.policy(trunk, actor, file.argmax(), encoder, trunk.shared_by(*critic))
