"""A recurrent policy's state, as one vector for each row."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.policy.trees import Tree, leaves, mapped, with_leaves

InitialState = Callable[[int], Tree]


class _Slot(NamedTuple):
    batch_axis: int
    shape: tuple[int, ...]
    dtype: torch.dtype | None


class Memory(nn.Module):
    """Packs a state of any layout, such as an LSTM's (h, c), into rows and back.

    `initial_state` is called only here, so a policy that was given a lambda can be pickled.
    """

    initial: Float[Tensor, " memory"]

    def __init__(self, initial_state: InitialState) -> None:
        super().__init__()
        two, three = initial_state(2), initial_state(3)
        if not leaves(three):
            raise InputError("initial_state(batch) must give a tensor, or a tuple or dict of them.")
        self.parts = [_slot(a, b) for a, b in zip(leaves(two), leaves(three), strict=True)]
        self.layout = mapped(lambda _: torch.empty(0), three)
        rows = self.pack(three, 3).detach()
        if not (rows == self.pack(two, 2)[0]).all():
            raise InputError(
                "initial_state(batch) must start every episode from the same finite state, or "
                "the same seed would not give the same episode."
            )
        self.register_buffer("initial", rows[0].clone())

    def start(self, rows: int) -> Float[Tensor, "row memory"]:
        return self.initial.repeat(rows, 1)

    def pack(self, state: Tree, rows: int) -> Float[Tensor, "row memory"]:
        tensors = leaves(state)
        sizes = [rows * math.prod(part.shape) for part in self.parts]
        if [tensor.numel() for tensor in tensors] != sizes:
            given = ", ".join(str(tuple(tensor.shape)) for tensor in tensors) or "no tensor"
            raise InputError(
                f"The state ({given}) is not laid out as initial_state({rows}) lays it out."
            )
        blocks = [
            (tensor if rows == 1 else tensor.movedim(part.batch_axis, 0)).reshape(rows, -1)
            for tensor, part in zip(tensors, self.parts, strict=True)
        ]
        packed = torch.cat(blocks, dim=1)
        return packed if packed.is_floating_point() else packed.float()

    def unpack(self, packed: Float[Tensor, "row memory"]) -> Tree:
        blocks = packed.split([math.prod(part.shape) for part in self.parts], dim=1)
        tensors = [
            block.reshape(len(packed), *part.shape)
            .movedim(0, part.batch_axis)
            .to(part.dtype or packed.dtype, memory_format=torch.contiguous_format, copy=True)
            for block, part in zip(blocks, self.parts, strict=True)
        ]
        return with_leaves(self.layout, tensors)


def _slot(two: Shaped[Tensor, "..."], three: Shaped[Tensor, "..."]) -> _Slot:
    sizes = list(zip(two.shape, three.shape, strict=False))
    if [pair for pair in sizes if pair[0] != pair[1]] != [(2, 3)]:
        raise InputError(
            "Each tensor of initial_state(batch) needs one axis of that length, but "
            f"initial_state(3) holds one of shape {tuple(three.shape)}."
        )
    axis = sizes.index((2, 3))
    shape = tuple(three.movedim(axis, 0).shape[1:])
    return _Slot(axis, shape, None if three.is_floating_point() else three.dtype)
