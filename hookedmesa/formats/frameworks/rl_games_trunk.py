"""What comes before the output layers in rl_games's networks."""

import math
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import nn

from hookedmesa.errors import InputError
from hookedmesa.formats.frameworks.networks import (
    Clamp,
    Trunk,
)
from hookedmesa.formats.frameworks.settings import Settings
from hookedmesa.formats.layers import (
    Activation,
    hidden_layers,
    layer_norm,
    linear_layers,
    recurrent_layer,
    take,
)
from hookedmesa.formats.normalizers import Normalizer


class _Order(NamedTuple):
    """Where the RNN goes, in the words of the config."""

    before_mlp: bool
    concat_input: bool
    concat_output: bool


_ORDERS = [_Order(*flags) for flags in product((False, True), repeat=3)]


def _fits(order: _Order, mlp: list[nn.Linear], rnn: nn.RNNBase, outputs_read: int) -> bool:
    if order.before_mlp:
        gives = rnn.hidden_size + order.concat_output * rnn.input_size
        ends = (mlp[0].in_features, mlp[-1].out_features) if mlp else None
        return not order.concat_input and ends == (gives, outputs_read)
    inputs = mlp[0].in_features if mlp else rnn.input_size // (1 + order.concat_input)
    reads = (mlp[-1].out_features if mlp else inputs) + order.concat_input * inputs
    gives = rnn.hidden_size + order.concat_output * inputs
    return (rnn.input_size, outputs_read) == (reads, gives)


def trunk_of(
    state: dict[str, Any], role: str, outputs_read: int, network: Settings, activation: Activation
) -> Trunk:
    """`outputs_read` is the width that the output layer takes."""
    mlp = hidden_layers(take(state, f"{role}_mlp."), activation)
    network["mlp"].check_widths("units", mlp)
    own = f"{role[0]}_" * any(key.startswith("a_rnn.") for key in state)
    rnn = recurrent_layer(take(state, f"{own}rnn.rnn.") or take(state, f"{own}rnn."))
    if rnn is None:
        return Trunk(mlp)
    scales = take(state, f"{own}layer_norm.")
    norm = layer_norm(rnn.hidden_size, scales["weight"], scales["bias"], 1e-5) if scales else None
    layers = linear_layers(mlp)
    fitting = [order for order in _ORDERS if _fits(order, layers, rnn, outputs_read)]
    if network:
        before, joins_input, joins_output = map(network["rnn"].flag, _Order._fields)
        # Without an MLP there is no order, and before it there is nothing to join.
        said = _Order(before and bool(layers), joins_input and not before, joins_output)
        fitting = [order for order in fitting if order == said]
    if len(fitting) != 1:
        raise InputError("its shapes do not show where its RNN goes. Put its own config beside it.")
    [order] = fitting
    first, last = ([], mlp) if order.before_mlp else (mlp, [])
    return Trunk(first, rnn, last, norm, order.concat_input, order.concat_output)


def raw_clip(params: Settings, statistics: Normalizer) -> list[nn.Module]:
    """Isaac Lab's wrapper clips observations before they are normalised."""
    limit = params["env"].number("clip_observations", math.inf)
    mean, std = (0.0, 1.0) if statistics.mean is None else (statistics.mean, statistics.std)
    low, high = (torch.as_tensor((end - mean) / std) for end in (-limit, limit))  # type: ignore[operator]
    bound = statistics.clip or math.inf
    if (low <= -bound).all() and (high >= bound).all():
        return []
    return [Clamp(low.clamp(-bound, bound), high.clamp(-bound, bound))]
