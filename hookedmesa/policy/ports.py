"""Reading and replacing tensors inside a module whose `forward` is its author's own."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.policy.trees import Tree, leaves, mapped, with_leaves

# A tap gets a site's rows, and gives those that go on. It may keep them, but not change them.
Tap = Callable[[Tensor], Tensor]
INPUT = -1


@dataclass(frozen=True)
class Port:
    """One tensor of one call to a submodule: its first input, or output number `leaf`."""

    path: str
    call: int
    calls: int
    leaf: int
    batch_axis: int
    shape: tuple[int, ...]
    # Whether the call changes its input, as `ReLU(inplace=True)` does.
    in_place: bool

    def through(self, tap: Tap, tensor: Shaped[Tensor, "..."], rows: int) -> Shaped[Tensor, "..."]:
        """The tap sees rows first. It gets a copy, and so does code that may work in place."""
        axis = 0 if rows == 1 else self.batch_axis
        moved = tensor.movedim(axis, 0)
        result = tap(moved.reshape(rows, *self.shape).clone())
        restored = result.reshape(moved.shape).movedim(0, axis)
        return restored.clone(memory_format=torch.contiguous_format)


class _Interceptor:
    """The torch hooks of one pass."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.taps: dict[nn.Module, dict[tuple[int, int], tuple[Port, Tap]]] = {}
        self.calls: Counter[nn.Module] = Counter()
        self.borrowed: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def _here(self, module: nn.Module) -> dict[int, tuple[Port, Tap]]:
        call = self.calls[module] - 1
        return {leaf: entry for (n, leaf), entry in self.taps[module].items() if n == call}

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if _active.get() is not self:
            return None
        self.calls[module] += 1
        here = self._here(module)
        in_place = any(port.in_place for port, _ in here.values())
        if INPUT not in here and not in_place:
            return None
        original = leaves((args, kwargs))[0]
        if INPUT in here:
            given = here[INPUT][0].through(here[INPUT][1], original, self.rows)
        else:
            given = original.clone()
        if in_place:
            self.borrowed[module] = (original, given)
        # Self-attention is given one tensor three times.
        return mapped(lambda tensor: given if tensor is original else tensor, (args, kwargs))

    def after(self, module: nn.Module, args: Any, output: Tree) -> Tree:
        if _active.get() is not self:
            return None
        outputs = {leaf: entry for leaf, entry in self._here(module).items() if leaf != INPUT}
        result = output
        if outputs:
            tensors = leaves(output)
            for leaf, (port, tap) in sorted(outputs.items()):
                tensors[leaf] = port.through(tap, tensors[leaf], self.rows)
            result = with_leaves(output, tensors)
        if module not in self.borrowed:
            return result
        # The caller may drop what an in-place call returns, and read its own tensor instead.
        original, given = self.borrowed.pop(module)
        original.copy_(result if output is given else given)
        return original if output is given else result


# A hook may run the same policy again, and that pass must not set off this one's taps.
_active: ContextVar[_Interceptor | None] = ContextVar("active_interceptor", default=None)


def _undisturbed(tap: Tap) -> Tap:
    def run(value: Tensor) -> Tensor:
        token = _active.set(None)
        try:
            return tap(value)
        finally:
            _active.reset(token)

    return run


@contextmanager
def intercepting(
    root: nn.Module, ports: Mapping[str, Port], taps: Mapping[str, Tap], rows: int
) -> Iterator[dict[str, Tap]]:
    """Apply the taps at `ports` during one call of `root`. Yields the other taps."""
    interceptor, others = _Interceptor(rows), {}
    tapped: dict[str, nn.Module] = {}
    for name, tap in taps.items():
        if name not in ports:
            others[name] = _undisturbed(tap)
            continue
        port = ports[name]
        tapped[name] = root.get_submodule(port.path)
        entries = interceptor.taps.setdefault(tapped[name], {})
        entries[port.call, port.leaf] = (port, _undisturbed(tap))
    with ExitStack() as stack:
        stack.callback(_active.reset, _active.set(interceptor))
        for module in interceptor.taps:
            stack.enter_context(
                module.register_forward_pre_hook(interceptor.before, with_kwargs=True)
            )
            stack.enter_context(module.register_forward_hook(interceptor.after))
        yield others
    for name, module in tapped.items():
        if interceptor.calls[module] != ports[name].calls:
            raise InputError(
                f"The module at {name} ran {interceptor.calls[module]} times on these "
                f"observations, and {ports[name].calls} on others, so that site has no one value. "
                "Use a site outside the part of the network that depends on the data."
            )
