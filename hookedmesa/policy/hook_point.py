"""Named places in a forward pass where hooks read or replace a tensor."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from hookedmesa.errors import InputError, unknown_name
from hookedmesa.policy.step import current_step

Hook = Callable[..., Tensor | None]
Selector = str | Iterable[str] | Callable[[str], bool]
DIRECTIONS = ("fwd", "bwd", "both")


@dataclass(eq=False, slots=True)
class Attachment:
    """A hook at a point. Graphs keep backward hooks alive, so a removed one is also marked."""

    hook: Hook
    backward: bool = False
    permanent: bool = False
    removed: bool = False


class HookPoint:
    """What a hook receives as `hook`. Outside a rollout, `step`, `seeds` and `rows` are None.

    Args:
        name: Its site's.
        depth: How many hidden layers come before it, if it is inside the actor's network.

    Attributes:
        ctx: For hooks to keep things in, until `reset_hooks`.
    """

    def __init__(self, name: str, depth: int | None = None) -> None:
        self.name, self.depth = name, depth
        self.attachments: list[Attachment] = []
        self.ctx: dict[Any, Any] = {}

    def layer(self) -> int:
        """The i for which this is, or leads to, `cache["post", i]`."""
        if self.depth is None:
            raise InputError(f"{self.name} is not inside the network, so it has no layer number.")
        return self.depth

    @property
    def step(self) -> int | None:
        """How many actions the episodes have taken."""
        step = current_step.get()
        return None if step is None else step.number

    @property
    def seeds(self) -> Int[Tensor, " row"] | None:
        """The seed of each row that the hook is given."""
        step = current_step.get()
        return None if step is None else step.seeds

    @property
    def rows(self) -> Int[Tensor, " row"] | None:
        """Each row's position among the seeds that were passed to `rollout`."""
        step = current_step.get()
        return None if step is None else step.rows

    def add_hook(
        self, hook: Hook, dir: str = "fwd", is_permanent: bool = False, *, prepend: bool = False
    ) -> None:
        if dir not in ("fwd", "bwd"):
            raise unknown_name("hook direction", dir, ("fwd", "bwd"))
        position = 0 if prepend else len(self.attachments)
        self.attachments.insert(position, Attachment(hook, dir == "bwd", is_permanent))

    def add_perma_hook(self, hook: Hook, dir: str = "fwd") -> None:
        self.add_hook(hook, dir, is_permanent=True)

    def remove_hooks(self, dir: str = "fwd", including_permanent: bool = False) -> None:
        if dir not in DIRECTIONS:
            raise unknown_name("hook direction", dir, DIRECTIONS)
        for attachment in list(self.attachments):
            chosen = dir in ("both", "bwd" if attachment.backward else "fwd")
            if chosen and (including_permanent or not attachment.permanent):
                self.detach(attachment)

    def clear_context(self) -> None:
        self.ctx = {}

    def detach(self, attachment: Attachment) -> None:
        attachment.removed = True
        self.attachments = [other for other in self.attachments if other is not attachment]

    def apply(
        self, value: Shaped[Tensor, "*shape"], attachments: list[Attachment]
    ) -> Shaped[Tensor, "*shape"]:
        # A hook may work in place, and others hold this tensor too.
        value = value.clone()
        for attachment in attachments:
            if not attachment.backward:
                value = self.checked(attachment.hook(value, hook=self), value)
        for attachment in attachments:
            if attachment.backward and torch.is_grad_enabled():
                value = self._watch_gradient(value, attachment)
        return value

    def checked(self, result: object, given: Shaped[Tensor, "*shape"]) -> Shaped[Tensor, "*shape"]:
        """The tensor that continues, after a hook has answered `given` with `result`."""
        if result is None:
            result = given
        if not isinstance(result, Tensor):
            kind = type(result).__name__
            raise InputError(f"A hook at {self.name} returned a {kind}, not a tensor or None.")
        if result.shape != given.shape:
            hint = "" if self.rows is None else " Finished episodes leave the batch: use hook.rows."
            raise InputError(
                f"A hook at {self.name} returned shape {tuple(result.shape)}, but was given "
                f"{tuple(given.shape)}.{hint}"
            )
        # Only NaN differs from itself.
        if not result.equal(result):
            raise InputError(f"A hook at {self.name} yielded NaN.")
        return result if result.dtype == given.dtype else result.to(given.dtype)

    def _watch_gradient(
        self, value: Shaped[Tensor, "*shape"], attachment: Attachment
    ) -> Shaped[Tensor, "*shape"]:
        def on_gradient(grad: Shaped[Tensor, "*shape"]) -> Shaped[Tensor, "*shape"]:
            if attachment.removed:
                return grad
            grad = grad.clone()
            return self.checked(attachment.hook(grad, hook=self), grad)

        value = self.tracked(value)
        value.register_hook(on_gradient)
        return value

    def tracked(self, value: Shaped[Tensor, "*shape"]) -> Shaped[Tensor, "*shape"]:
        """`value` as its own node of the graph, so that its gradient can be read."""
        if not value.is_floating_point():
            raise InputError(f"{self.name} holds integers, which have no gradient.")
        return value.view_as(value) if value.requires_grad else value.detach().requires_grad_()

    def __getstate__(self) -> dict[str, Any]:
        # Copies and pickles start without hooks, which may be closures over anything.
        return vars(self) | {"attachments": [], "ctx": {}}

    def __repr__(self) -> str:
        return f"HookPoint({self.name!r})"


def select(points: Mapping[str, object], selector: Selector) -> list[str]:
    """The names that a selector picks. Picking none is an error."""
    if callable(selector):
        names = [name for name in points if selector(name)]
    else:
        names = [selector] if isinstance(selector, str) else list(dict.fromkeys(selector))
    for name in names:
        if name not in points:
            raise unknown_name("hook point", name, points)
    if not names:
        raise InputError(f"The filter matches no hook point. Choose from: {', '.join(points)}.")
    return names
