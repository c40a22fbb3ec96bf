"""Hook points, the hooks on them and the cache, with TransformerLens's calls."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from hookedmesa.errors import InputError, unknown_name
from hookedmesa.policy.step import current_step
from hookedmesa.policy.wiring import Tap

Values = Shaped[Tensor, "*shape"]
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


def as_dtype(site: str, values: Values, dtype: torch.dtype) -> Values:
    if values.dtype == dtype:
        return values
    if not dtype.is_floating_point and not (values == values.to(dtype)).all():
        raise InputError(f"{site} holds whole numbers, and was given others.")
    return values.to(dtype)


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
        return getattr(current_step.get(), "number", None)

    @property
    def seeds(self) -> Int[Tensor, " row"] | None:
        """The seed of each row that the hook is given."""
        return getattr(current_step.get(), "seeds", None)

    @property
    def rows(self) -> Int[Tensor, " row"] | None:
        """Each row's position among the seeds that were passed to `rollout`."""
        return getattr(current_step.get(), "rows", None)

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

    def apply(self, value: Values, attachments: list[Attachment]) -> Values:
        for attachment in attachments:
            if not attachment.backward:
                value = self._called(attachment, value)
        for attachment in attachments:
            if attachment.backward and torch.is_grad_enabled():
                value = self.tracked(value)
                value.register_hook(partial(self._on_gradient, attachment))
        return value

    def _on_gradient(self, attachment: Attachment, grad: Values) -> Values:
        return grad if attachment.removed else self._called(attachment, grad)

    def _called(self, attachment: Attachment, value: Values) -> Values:
        # A hook may work in place, and others hold this tensor too, such as the hook before it.
        value = value.clone()
        return self.checked(attachment.hook(value, hook=self), value)

    def checked(self, result: object, given: Values) -> Values:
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
        return as_dtype(self.name, result, given.dtype)

    def tracked(self, value: Values) -> Values:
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


HookList = Iterable[tuple[Selector, Hook]]
Attachments = Mapping[str, list[Attachment]]


class Hookable:
    hook_dict: dict[str, HookPoint]

    def hook_points(self) -> list[HookPoint]:
        """Every hook point. `hook_dict` has them by name."""
        return list(self.hook_dict.values())

    @property
    def has_hooks(self) -> bool:
        return any(point.attachments for point in self.hook_dict.values())

    def add_hook(
        self,
        name: Selector,
        hook: Hook,
        dir: str = "fwd",
        is_permanent: bool = False,
        *,
        prepend: bool = False,
    ) -> None:
        """Attach a hook until `reset_hooks`.

        Args:
            name: A site, several, or a function that picks them by name.
            hook: Called as `hook(tensor, hook=point)`. It returns a replacement, or None.
            dir: `fwd` for the value, or `bwd` for its gradient.
            is_permanent: Whether it stays until `reset_hooks(including_permanent=True)`.
            prepend: Whether it runs before the hooks that are there already.
        """
        for selected in select(self.hook_dict, name):
            self.hook_dict[selected].add_hook(hook, dir, is_permanent, prepend=prepend)

    def add_perma_hook(self, name: Selector, hook: Hook, dir: str = "fwd") -> None:
        """As `add_hook`, but it stays until `reset_hooks(including_permanent=True)`."""
        self.add_hook(name, hook, dir, is_permanent=True)

    def reset_hooks(
        self,
        clear_contexts: bool = True,
        direction: str = "both",
        including_permanent: bool = False,
    ) -> None:
        """Remove hooks.

        Args:
            clear_contexts: Whether to empty each point's `ctx` too.
            direction: `fwd`, `bwd` or `both`.
            including_permanent: Whether permanent hooks go too.
        """
        for point in self.hook_dict.values():
            point.remove_hooks(direction, including_permanent)
        if clear_contexts:
            self.clear_contexts()

    def clear_contexts(self) -> None:
        for point in self.hook_dict.values():
            point.clear_context()

    @contextmanager
    def hooks(
        self,
        fwd_hooks: HookList = (),
        bwd_hooks: HookList = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
    ) -> Iterator[Self]:
        """Attach hooks for a block. Blocks nest, and each removes only its own.

        Args:
            fwd_hooks: Pairs of a site, or a choice of them, and a hook.
            bwd_hooks: The same, for gradients.
            reset_hooks_end: If false, the hooks stay after the block.
            clear_contexts: Whether to empty each point's `ctx` after the block.
        """
        added = [
            (self.hook_dict[name], attachment)
            for name, attachments in self.attachments_for(fwd_hooks, bwd_hooks).items()
            for attachment in attachments
        ]
        for point, attachment in added:
            point.attachments.append(attachment)
        try:
            yield self
        finally:
            if reset_hooks_end:
                for point, attachment in added:
                    point.detach(attachment)
                if clear_contexts:
                    self.clear_contexts()

    def attachments_for(self, fwd_hooks: HookList, bwd_hooks: HookList = ()) -> Attachments:
        resolved: dict[str, list[Attachment]] = {}
        for hooks, backward in ((fwd_hooks, False), (bwd_hooks, True)):
            for selector, hook in hooks:
                for name in select(self.hook_dict, selector):
                    resolved.setdefault(name, []).append(Attachment(hook, backward))
        return resolved

    def hook_taps(self, passing: Attachments) -> dict[str, Tap]:
        """The attached hooks, and after them those in `passing`, as taps."""
        return {
            name: partial(point.apply, attachments=point.attachments + passing.get(name, []))
            for name, point in self.hook_dict.items()
            if point.attachments or name in passing
        }


CacheKey = str | tuple[str] | tuple[str, int]


class ActivationCache(Mapping[CacheKey, Tensor]):
    """Activations by site, as `run_with_cache` gives them. It holds no reference to the policy.

    `cache["pre", i]` and `cache["post", i]` name hidden layer i's weighted layer and activation.

    Args:
        tensors: By site.
        layers: The sites that `pre` and `post` stand for.
        has_batch_dim: Whether the tensors have a batch axis in front.
    """

    def __init__(
        self,
        tensors: dict[str, Tensor],
        layers: Mapping[str, Sequence[str]],
        has_batch_dim: bool = True,
    ) -> None:
        self._tensors, self._layers, self.has_batch_dim = tensors, layers, has_batch_dim

    def __getitem__(self, key: CacheKey) -> Shaped[Tensor, "..."]:
        name = self._layer_name(*key) if isinstance(key, tuple) else key
        if name not in self._tensors:
            raise KeyError(str(unknown_name("cached activation", name, self._tensors)))
        return self._tensors[name]

    def _layer_name(self, kind: str, index: int | None = None) -> str:
        if index is None:
            return kind
        if kind not in self._layers:
            raise KeyError(str(unknown_name("kind of activation", kind, self._layers)))
        names = self._layers[kind]
        if not -len(names) <= index < len(names):
            raise KeyError(f"There is no hidden layer {index}: the policy has {len(names)}.")
        return names[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def to(self, device: str | torch.device) -> Self:
        """Move this cache's tensors, and return it."""
        self._tensors = {name: tensor.to(device) for name, tensor in self._tensors.items()}
        return self

    def remove_batch_dim(self) -> Self:
        """Take the axis off this cache's batch of one, if it still has it, and return it."""
        if self.has_batch_dim:
            sizes = {len(tensor) for tensor in self._tensors.values()} - {1}
            if sizes:
                raise InputError(f"remove_batch_dim needs a batch of 1, not of {sizes.pop()}.")
            self._tensors = {name: tensor[0] for name, tensor in self._tensors.items()}
            self.has_batch_dim = False
        return self

    def __repr__(self) -> str:
        return f"ActivationCache({', '.join(self._tensors)})"
