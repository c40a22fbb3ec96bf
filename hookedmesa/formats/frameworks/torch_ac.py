"""The MiniGrid agent of torch-ac's rl-starter-files, with or without memory."""

import math

from torch import nn

from hookedmesa.formats.frameworks.checkpoint import Checkpoint, encoder_of
from hookedmesa.formats.frameworks.networks import Trunk
from hookedmesa.formats.layers import numbered_layers, recurrent_layer, take, take_convolution
from hookedmesa.policy.hooked_policy import HookedMesaPolicy


def wrote(file: Checkpoint) -> bool:
    kernels = [file.state.get(f"image_conv.{index}.weight") for index in (0, 3, 5)]
    return all(weight is not None and weight.shape[2:] == (2, 2) for weight in kernels)


def read(file: Checkpoint) -> HookedMesaPolicy:
    file.options.refuse("activation")
    file.notes.append(
        "It is read as rl-starter-files' ACModel: convolutions with ReLU, one max-pool, and Tanh "
        "in the actor and the critic. It takes MiniGrid's image, unscaled."
    )
    first, second, third = (take_convolution(file.state, f"image_conv.{i}") for i in (0, 3, 5))
    layers = [first, nn.ReLU(), nn.MaxPool2d(2), second, nn.ReLU(), third, nn.ReLU(), nn.Flatten()]
    cell = take(file.state, "memory_rnn.")
    trunk = Trunk(layers, recurrent_layer({f"{key}_l0": value for key, value in cell.items()}))
    features = (cell["weight_ih"] if cell else file.state["actor.0.weight"]).shape[1]
    # MiniGrid's view has an odd side.
    side = 2 * math.isqrt(features // third.out_channels) + 5
    actor, critic = (numbered_layers(take(file.state, n), nn.Tanh) for n in ("actor.", "critic."))
    encoder = encoder_of(file.normalizer(), (first.in_channels, side, side))
    return file.policy(trunk, actor, file.argmax(), encoder, trunk.shared_by(*critic))
