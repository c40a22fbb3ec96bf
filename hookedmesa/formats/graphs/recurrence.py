"""LSTM, GRU and plain RNN layers, as one torch cell for each layer and direction."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs import layout
from hookedmesa.formats.graphs.arithmetic import is_all
from hookedmesa.formats.graphs.budget import spend
from hookedmesa.formats.graphs.modules import Weight, layer_name, with_weights
from hookedmesa.formats.graphs.nodes import MisfitError, Node, Shape, Value, emit, filled

_CELLS: dict[str, Callable[[int, int], nn.Module]] = {
    "lstm": nn.LSTMCell,
    "gru": nn.GRUCell,
    "rnn_tanh": partial(nn.RNNCell, nonlinearity="tanh"),
    "rnn_relu": partial(nn.RNNCell, nonlinearity="relu"),
}
KINDS = tuple(_CELLS)


def _or_zeros(state: Value | None, shape: Shape) -> Value:
    """Zeros may have been written out for a larger batch."""
    return filled(shape, 0.0) if state is None or is_all(state, 0) else state


class Cell:
    """`weights` are in torch's order: input, hidden, and then perhaps the bias of each."""

    def __init__(self, kind: str, weights: Sequence[Weight]) -> None:
        first, second, *biases = weights
        assert first is not None and second is not None
        self.inputs, self.width, self.name = first.shape[1], second.shape[1], layer_name(first)
        with torch.device("meta"):
            cell = _CELLS[kind](self.inputs, self.width)
        zeros = filled(first.shape[:1], 0.0)
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        given = (first, second, *(bias or zeros for bias in biases or (None, None)))
        self.module = with_weights(cell, dict(zip(names, given, strict=True)))
        self.op = "lstm" if kind == "lstm" else "layer"

    def __call__(self, x: Value, state: Sequence[Value]) -> list[Value]:
        widths = (self.inputs, *[self.width] * len(state))
        if x.node.is_constant:
            raise InputError("one of its recurrent layers does not read the observation.")
        nodes, state = [], [_or_zeros(part, (1, self.width)) for part in state]
        for value, width in zip((x, *state), widths, strict=True):
            if value.shape[-1] != width or value.node.size != width:
                raise MisfitError(value, (1, width))
            nodes.append(value.laid_out((width,)))
        spend(products=4 * self.width * sum(widths))
        node = emit(
            self.op,
            layout.with_rows(nodes),
            layer=lambda: self.module,
            identity=self.module,
            name=self.name,
        )
        results = [node]
        if self.op == "lstm":
            results = [Node("item", node.example, (node,), (index,)) for index in (0, 1)]
        return [Value(result, (*x.shape[:-1], self.width)) for result in results]


def recurrent_layers(
    cells: Sequence[Cell], x: Value, states: Sequence[Value | None], directions: int
) -> list[Value]:
    """Stacked layers on (step, batch, input). Gives the outputs, then each part of the state."""
    wanted = (len(cells), 1, cells[0].width)
    if x.shape[1:] != (1, cells[0].inputs):
        raise MisfitError(x, (x.shape[0], 1, cells[0].inputs))
    starts = [_or_zeros(state, wanted) for state in states]
    for state in starts:
        if state.shape != wanted:
            raise MisfitError(state, wanted)
    steps, ends = [layout.squeeze(step, 0) for step in layout.split(x, 1)], []
    for first in range(0, len(cells), directions):
        passes = []
        for index, order in zip(range(first, first + directions), (1, -1), strict=False):
            parts, outputs = [layout.select(state, 0, index) for state in starts], []
            for step in steps[::order]:
                parts = cells[index](step, parts)
                outputs.append(parts[0])
            passes.append(outputs[::order])
            ends.append(parts)
        steps = [layout.cat(both, -1) for both in zip(*passes, strict=True)]
    return [layout.stack(steps), *map(layout.stack, zip(*ends, strict=True))]
