"""Attaching and removing hooks, with TransformerLens's calls."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Self

from hookedmesa.policy.hook_point import Attachment, Hook, HookPoint, Selector, select
from hookedmesa.policy.ports import Tap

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
        try:
            for point, attachment in added:
                point.attachments.append(attachment)
            yield self
        finally:
            for point, attachment in added if reset_hooks_end else ():
                point.detach(attachment)
            if reset_hooks_end and clear_contexts:
                self.clear_contexts()

    def attachments_for(
        self, fwd_hooks: HookList, bwd_hooks: HookList = ()
    ) -> dict[str, list[Attachment]]:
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
