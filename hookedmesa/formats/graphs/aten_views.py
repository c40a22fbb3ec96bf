"""torch's operations whose result shares its numbers with their first argument."""

from collections.abc import Callable, Sequence
from typing import Any

from hookedmesa.formats.graphs import layout
from hookedmesa.formats.graphs.nodes import Value


def _unflatten(x: Value, dim: int, sizes: Sequence[int]) -> Value:
    return layout.reshape(x, (*x.shape[: x.axis(dim)], *sizes, *x.shape[x.axis(dim) + 1 :]))


VIEWS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("view", "_unsafe_view"), layout.reshape),
    **dict.fromkeys(("t", "transpose", "swapaxes"), layout.transpose),
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split"), layout.split),
    **dict.fromkeys(
        ("chunk", "unsafe_chunk"), lambda x, n, dim=0: layout.split(x, -(-x.shape[dim] // n), dim)
    ),
    "movedim": layout.move_axis,
    "atleast_2d": lambda x: layout.reshape(x, (*[1] * (2 - x.rank), *x.shape)),
    "broadcast_to": layout.expand,
    "view_as": lambda x, other: layout.reshape(x, other.shape),
    "unflatten": _unflatten,
    "squeeze": layout.squeeze,
    "unsqueeze": layout.unsqueeze,
    "permute": layout.permute,
    "numpy_T": lambda x: layout.permute(x, range(x.rank)[::-1]),
    "mT": lambda x: layout.transpose(x, -2, -1),
    "select": layout.select,
    "slice": lambda x, dim=0, start=None, end=None, step=1: layout.sliced(x, dim, start, end, step),
    "narrow": lambda x, dim, start, n: layout.sliced(layout.sliced(x, dim, start, None), dim, 0, n),
    "unbind": lambda x, dim=0: [layout.squeeze(part, dim) for part in layout.split(x, 1, dim)],
    "expand": lambda x, size, implicit=False: layout.expand(x, size),
    "expand_as": lambda x, other: layout.expand(x, other.shape),
}
# These give a view or a copy, as their argument's strides allow.
VIEWS_IF_CONTIGUOUS: dict[str, Callable[..., Any]] = {
    "reshape": layout.reshape,
    "reshape_as": VIEWS["view_as"],
    "flatten": layout.flatten,
    "contiguous": lambda x, **_: Value(x.node, x.shape),
}
