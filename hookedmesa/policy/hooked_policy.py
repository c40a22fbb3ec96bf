"""An MLP actor with named hook points."""

import copy
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.policy.cache import ActivationCache
from hookedmesa.policy.encoder import ObservationEncoder
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hook_point import Attachment, Hook, HookPoint, Selector, select
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.structure import (
    has_torch_hooks,
    may_work_in_place,
    positions,
    read_structure,
)

HookList = Iterable[tuple[Selector, Hook]]
Observation = ArrayLike | Tensor


class HookedMesaPolicy(nn.Module):
    """action = head(net((obs - obs_mean) / obs_std)), with a hook point after every part.

    `net` is copied, and put in evaluation mode. The default head is `action_scale`·tanh; pass
    `head="identity"` if the network's output is the action already.
    """

    def __init__(
        self,
        net: nn.Sequential,
        obs_mean: Observation | None = None,
        obs_std: Observation | None = None,
        *,
        action_scale: float = 1.0,
        head: ActionHead | str = "tanh",
        obs_clip: float | None = None,
        obs_categories: Sequence[int] | None = None,
        obs_shape: Sequence[int] | None = None,
        info: PolicyInfo | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(net, nn.Sequential) or type(net).forward is not nn.Sequential.forward:
            raise InputError(f"The actor must be a plain nn.Sequential, not {type(net).__name__}.")
        if action_scale != 1 and head not in ("tanh", "clip"):
            raise InputError('action_scale goes with head="tanh" or head="clip".')
        self.structure = read_structure(net)
        for name, tensor in net.state_dict().items():
            if not tensor.isfinite().all():
                raise InputError(f"The weights net.{name} hold NaN or infinite values.")
        self.encoder = ObservationEncoder(
            self.structure.inputs, obs_mean, obs_std, obs_clip, obs_categories, obs_shape
        )
        self.net = copy.deepcopy(net)
        for module in self.net.modules():
            if getattr(module, "inplace", False):
                module.inplace = False  # type: ignore[assignment]
        if isinstance(head, str):
            head = ActionHead(head, -action_scale, action_scale)
        self.head = copy.deepcopy(head)
        self.head.check_fits(self.structure.outputs)
        self.info = info or PolicyInfo()
        self.hook_dict = {name: HookPoint(name) for name, _ in self.stages()}
        self.layer_names = {"pre": self.structure.pre, "post": self.structure.post}
        self.to(next(self.net.parameters())).eval()

    @staticmethod
    def from_pretrained(source: Any, **options: Any) -> "HookedMesaPolicy":
        """Load a bundled name, a file of any supported format or a live Stable-Baselines3 model.

        The options are `normalizer`, `activation` and `head`, for what a file does not record.
        """
        from hookedmesa.formats.sources import load_policy

        return load_policy(source, **options)

    @property
    def obs_mean(self) -> Float[Tensor, " input"]:
        return self.encoder.mean

    @property
    def obs_std(self) -> Float[Tensor, " input"]:
        return self.encoder.std

    @property
    def device(self) -> torch.device:
        return self.encoder.mean.device

    @property
    def hidden_layers(self) -> list[str]:
        """The hook points after each hidden activation."""
        return list(self.structure.post)

    def width(self, site: str) -> int:
        select(self.hook_dict, site)
        if site == "action":
            return self.head.forward(self.obs_mean.new_zeros(self.structure.outputs)).numel()
        inputs = {"input.obs": self.encoder.obs_dim, "input.normalized": self.structure.inputs}
        return (inputs | self.structure.widths)[site]

    def stages(self) -> list[tuple[str, nn.Module | None]]:
        """Each hook point's name, with the module that computes it from the one before."""
        parts = self._modules
        inputs = [("input.obs", None), ("input.normalized", parts["encoder"])]
        return [*inputs, *positions(self.net), ("action", parts["head"])]

    def fingerprint(self) -> str:
        """A SHA-256 of everything that decides the actions, whatever file it came from."""
        digest = hashlib.sha256(f"{self.net}{self.head.settings()}{self.encoder}".encode())
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().double().contiguous().numpy().data)
        return digest.hexdigest()

    def hook_points(self) -> list[HookPoint]:
        return list(self.hook_dict.values())

    def add_hook(
        self,
        name: Selector,
        hook: Hook,
        dir: str = "fwd",
        is_permanent: bool = False,
        prepend: bool = False,
    ) -> None:
        """Attach a hook until `reset_hooks`."""
        for selected in select(self.hook_dict, name):
            self.hook_dict[selected].add_hook(hook, dir, is_permanent, prepend)

    def reset_hooks(self, including_permanent: bool = False) -> None:
        for point in self.hook_dict.values():
            point.remove_hooks(including_permanent)

    @contextmanager
    def hooks(
        self, fwd_hooks: HookList = (), bwd_hooks: HookList = ()
    ) -> Iterator["HookedMesaPolicy"]:
        """Attach hooks for a block. Blocks nest, and each removes only its own."""
        added = self._resolve(fwd_hooks, bwd_hooks)
        try:
            for name, attachments in added.items():
                self.hook_dict[name].attachments += attachments
            yield self
        finally:
            for name, attachments in added.items():
                for attachment in attachments:
                    self.hook_dict[name].detach(attachment)

    def forward(self, obs: Observation) -> Shaped[Tensor, "..."]:
        return self._run(obs, {}, (), {})

    def run_with_hooks(
        self, obs: Observation, fwd_hooks: HookList = (), bwd_hooks: HookList = ()
    ) -> Shaped[Tensor, "..."]:
        """One pass with hooks. Backward hooks act on the graph of this pass alone."""
        return self._run(obs, self._resolve(fwd_hooks, bwd_hooks), (), {})

    def run_with_cache(
        self,
        obs: Observation,
        names_filter: Selector | None = None,
        device: str | torch.device | None = None,
        remove_batch_dim: bool = False,
        incl_bwd: bool = False,
        metric: Callable[[Tensor], Tensor] | None = None,
        fwd_hooks: HookList = (),
    ) -> tuple[Shaped[Tensor, "..."], ActivationCache]:
        """One pass that keeps activations, as they are after any hooks.

        With a scalar `metric` of the action (of the logits, if actions are discrete), its
        gradients are kept as `<name>_grad`. `incl_bwd` alone takes a scalar action as the metric.
        """
        points = self.hook_dict
        names = points if names_filter is None else select(points, names_filter)
        kept: dict[str, Tensor] = {}
        if incl_bwd or metric is not None:
            action, kept = self._run_with_gradients(obs, names, metric, fwd_hooks)
        else:
            action = self._run(obs, self._resolve(fwd_hooks, ()), names, kept)
        for name, value in kept.items():
            if value.requires_grad:
                kept[name] = value = value.detach()
            # The caller holds these two, or a view of them, and may change them.
            if name in ("input.obs", "action"):
                kept[name] = value.clone()
        if self.head.kind == "identity":
            action = action.clone()
        cache = ActivationCache(kept, self.layer_names)
        if remove_batch_dim and self.encoder.as_rows(obs).ndim > 1:
            cache = cache.remove_batch_dim()
        return action, cache if device is None else cache.to(device)

    @torch.enable_grad()
    def _run_with_gradients(
        self,
        obs: Observation,
        names: Collection[str],
        metric: Callable[[Tensor], Tensor] | None,
        fwd_hooks: HookList,
    ) -> tuple[Shaped[Tensor, "..."], dict[str, Tensor]]:
        scored = list(self.hook_dict)[-2 if self.head.discrete else -1]
        tracked = [name for name in names if name != "action" or not self.head.discrete]
        hooks = [*fwd_hooks, ([*tracked, scored], lambda value, hook: hook.tracked(value))]
        values: dict[str, Tensor] = {}
        action = self._run(obs, self._resolve(hooks, ()), [*names, scored], values)
        score = values[scored] if metric is None else metric(values[scored])
        if score.numel() != 1:
            raise InputError(
                f"Gradients need a scalar, not shape {tuple(score.shape)}. "
                "Pass, for example, metric=lambda action: action[..., 0].sum()."
            )
        inputs = [values[name] for name in tracked]
        grads = torch.autograd.grad(score, inputs, materialize_grads=True) if inputs else ()
        kept = {name: value for name, value in values.items() if name in names}
        return action.detach(), kept | {f"{n}_grad": g for n, g in zip(tracked, grads, strict=True)}

    def _resolve(self, fwd_hooks: HookList, bwd_hooks: HookList) -> dict[str, list[Attachment]]:
        resolved: dict[str, list[Attachment]] = {}
        for hooks, backward in ((fwd_hooks, False), (bwd_hooks, True)):
            for selector, hook in hooks:
                for name in select(self.hook_dict, selector):
                    resolved.setdefault(name, []).append(Attachment(hook, backward))
        return resolved

    def _run(
        self,
        obs: Observation,
        passing_hooks: dict[str, list[Attachment]],
        names: Collection[str],
        kept: dict[str, Tensor],
    ) -> Shaped[Tensor, "..."]:
        value = self.encoder.as_rows(obs)
        points = self.hook_dict
        for name, module in self.stages():
            given = value
            if module is not None:
                if kept and may_work_in_place(module):
                    value = value.clone()
                value = module(value) if has_torch_hooks(module) else module.forward(value)
            point = points[name]
            if point.attachments or name in passing_hooks:
                # An in-place hook must not reach the caller's observation, or a value that
                # autograd or an earlier point holds.
                if value is given or value.requires_grad or kept:
                    value = value.clone()
                value = point.apply(value, point.attachments + passing_hooks.get(name, []))
            if name in names:
                kept[name] = value
        return value
