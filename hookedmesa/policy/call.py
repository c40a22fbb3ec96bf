"""A forward pass as a user calls it: with hooks, a cache, gradients and any batch axes."""

from collections.abc import Callable, Collection
from functools import partial

import torch
from jaxtyping import Shaped
from torch import Tensor

from hookedmesa.errors import InputError
from hookedmesa.policy.actor import Outcome
from hookedmesa.policy.cache import ActivationCache
from hookedmesa.policy.encoder import Array, as_tensor
from hookedmesa.policy.hook_point import HookPoint
from hookedmesa.policy.hookable import Attachments, HookList
from hookedmesa.policy.ports import Tap
from hookedmesa.policy.shaped import Observation, ShapedActor
from hookedmesa.policy.sites import ACTION
from hookedmesa.policy.trees import Tree, count


class Call:
    """One call by a user, whose observations may have any axes in front, or none."""

    def __init__(
        self, policy: ShapedActor, obs: Observation, state: Tree, mask: Array | None
    ) -> None:
        self.policy = policy
        self.kept: dict[str, Tensor] = {}
        self.rows, self.front = policy.split_batch(obs)
        rows, memories = count(self.rows), policy.memories()
        self.memory = policy.first_memory(rows) if memories and state is None else None
        if state is not None:
            if not memories:
                raise InputError("This policy has no memory, so it takes no state.")
            states = state if len(memories) > 1 else [state]
            parts = [memory.pack(own, rows) for memory, own in zip(memories, states, strict=True)]
            self.memory = torch.cat(parts, dim=1).to(policy.device, policy.dtype)
        self.mask = None
        if mask is not None:
            if not policy.head.masked:
                raise InputError("This policy was not trained with action masks.")
            self.mask = as_tensor(mask).to(policy.device, torch.bool).reshape(rows, -1)

    def shaped(self, value: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "..."]:
        return value if len(self.front) == 1 else value.reshape((*self.front, *value.shape[1:]))

    def _with_front(self, tap: Tap, value: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
        return tap(self.shaped(value)).reshape(value.shape)

    def run(self, passing: Attachments, names: Collection[str], whole: bool = False) -> Outcome:
        hooks, kept = self.policy.hook_taps(passing), self.kept

        def keep(name: str, value: Tensor) -> Tensor:
            kept[name] = value = hooks[name](value) if name in hooks else value
            return value

        taps = hooks | {name: partial(keep, name) for name in names}
        if len(self.front) != 1:
            taps = {name: partial(self._with_front, tap) for name, tap in taps.items()}
        return self.policy.run(self.rows, taps, self.memory, mask=self.mask, whole=whole)

    @torch.enable_grad()
    def run_with_gradients(
        self,
        fwd_hooks: HookList,
        names: Collection[str],
        metric: Callable[[Tensor], Tensor] | None,
    ) -> tuple[Shaped[Tensor, "row ..."], dict[str, Tensor]]:
        policy = self.policy
        scored = list(policy.wiring.sites)[-1] if policy.head.discrete else ACTION

        def track(value: Tensor, hook: HookPoint) -> Tensor:
            return hook.tracked(value) if value.is_floating_point() else value

        watched = [*names, scored]
        action = self.run(policy.attachments_for([*fwd_hooks, (watched, track)]), watched).result
        score = self.kept[scored] if metric is None else metric(self.kept[scored])
        if score.numel() != 1:
            raise InputError(
                f"Gradients need a scalar, not shape {tuple(score.shape)}. "
                "Pass, for example, metric=lambda action: action[..., 0].sum()."
            )
        kept = {name: value for name, value in self.kept.items() if name in names}
        tracked = {f"{name}_grad": value for name, value in kept.items() if value.requires_grad}
        if tracked:
            grads = torch.autograd.grad(score, list(tracked.values()), materialize_grads=True)
            kept |= zip(tracked, grads, strict=True)
        return action.detach(), kept

    def cache(self, kept: dict[str, Tensor]) -> ActivationCache:
        tensors = {name: v.detach() if v.requires_grad else v for name, v in kept.items()}
        # The caller holds the observation, which may also pass the normaliser unchanged.
        tensors |= {name: v.clone() for name, v in tensors.items() if name.startswith("input")}
        return ActivationCache(tensors, self.policy.layer_names, has_batch_dim=bool(self.front))
