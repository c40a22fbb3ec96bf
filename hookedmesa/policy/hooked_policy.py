"""Any actor network, with named hook points."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pkgutil import resolve_name
from typing import Any, Literal

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn
from torch.distributions import Distribution

from hookedmesa.errors import InputError
from hookedmesa.policy import wrapping
from hookedmesa.policy.actor import Decision
from hookedmesa.policy.discovery import Observation, ShapedActor
from hookedmesa.policy.distributions import ActionDistribution, Categorical, as_torch
from hookedmesa.policy.encoder import Array, Encoder, as_tensor
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooks import ActivationCache, Attachments, HookList, Selector, select
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.sites import ACTION, LOGITS
from hookedmesa.policy.trees import Tree, count, mapped
from hookedmesa.policy.wiring import InitialState, Memory, Tap, keeping
from hookedmesa.registry import REGISTRY


@dataclass(frozen=True)
class StepOutput:
    """What `HookedMesaPolicy.step` gives.

    Attributes:
        action: The deterministic action.
        state: For the next step. None for a policy without memory.
        value: The critic's estimate. None without a critic.
        distribution: Of the actions, before a continuous head squashes or clips them. None if
            the policy does not record one.
        cache: The sites that `names_filter` picked.
    """

    action: Shaped[Tensor, "..."]
    state: Tree
    value: Float[Tensor, "..."] | None
    distribution: Distribution | None
    cache: ActivationCache


class HookedMesaPolicy(ShapedActor):
    """action = head(net((obs - obs_mean) / obs_std)), with a hook point at every module.

    Args:
        net: Any module that takes a batch. It is copied, and put in evaluation mode. If it
            returns several tensors, the head reads the first.
        obs_mean: What the normaliser subtracts. For dict observations, a dict.
        obs_std: What it divides by, likewise. For images, 255 scales them to 0..1.
        action_scale: The bound of a `tanh` or `clip` head.
        head: `tanh`, `identity`, `clip`, `argmax`, `binary`, or an `ActionHead`.
        obs_clip: The bound on normalised observations.
        obs_categories: For discrete observations to be one-hot encoded, each channel's count.
        obs_shape: That of one observation. By default it is learned from the first.
        initial_state: For a network with memory, a function from the batch size to its first
            state. The network is then called as `net(obs, state)`, and returns (output, state).
        critic: A module from the normalised observation to its value, the name of the site that
            holds the value, or a `Branch`.
        distribution: How actions are sampled: a `Gaussian`, an `EpsilonGreedy`, or None. By
            default, a discrete head's outputs are taken as logits.
        encoder: In place of the `obs_` arguments, for loaders.
        info: Where the policy came from.

    Example:
        >>> policy = HookedMesaPolicy(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)))
        >>> action, cache = policy.run_with_cache(torch.zeros(5, 4))
        >>> cache["net.1"].shape
        torch.Size([5, 8])
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        net: nn.Module,
        obs_mean: wrapping.Statistic = None,
        obs_std: wrapping.Statistic = None,
        *,
        action_scale: float | None = None,
        head: ActionHead | str = "tanh",
        obs_clip: float | None = None,
        obs_categories: Sequence[int] | None = None,
        obs_shape: wrapping.Shape = None,
        initial_state: InitialState | None = None,
        critic: nn.Module | str | None = None,
        distribution: ActionDistribution | Literal["default"] | None = "default",
        encoder: Encoder | None = None,
        info: PolicyInfo | None = None,
    ) -> None:
        if not isinstance(net, nn.Module):
            raise InputError(f"The actor must be an nn.Module, not a {type(net).__name__}.")
        super().__init__()
        head = wrapping.head_for(head, action_scale)
        if distribution == "default":
            distribution = Categorical() if head.discrete else None
        if encoder is None:
            encoder = wrapping.encoder_for(obs_mean, obs_std, obs_clip, obs_categories, obs_shape)
        try:
            # One copy of them all keeps any layer that they share shared.
            encoder, net, distribution, branch = wrapping.copied(
                (encoder, net, distribution, wrapping.critic_for(critic))
            )
        except TypeError as error:
            raise InputError(
                f"The network cannot be copied ({error}). Take that attribute off the module, and "
                "pass any memory in and out through initial_state."
            ) from error
        self.encoder, self.net, self.head = encoder, net, head
        self.memory = None if initial_state is None else Memory(initial_state)
        self.distribution, self.critic, self.info = distribution, branch, info or PolicyInfo()
        wrapping.check_finite(self)
        wrapping.drop_shortcuts(net)
        if branch is not None:
            wrapping.drop_shortcuts(branch.net)
        device = next((weight.device for weight in net.parameters()), torch.device("cpu"))
        self.to(device, wrapping.working_dtype(net)).eval()
        self._first_look()

    @staticmethod
    def from_pretrained(source: Any, **options: Any) -> "HookedMesaPolicy":
        """Load a policy. No file can run code.

        Args:
            source: A bundled name, a file of any supported format, a training folder,
                `module:callable`, or a live Stable-Baselines3 model.
            **options: What a file does not record: the fields of `LoadOptions`.
        """
        policy: HookedMesaPolicy = resolve_name(REGISTRY.loader)(source, **options)
        return policy

    def initial_state(self, batch: int) -> Tree:
        """The state at the start of `batch` episodes. None for a policy without memory."""
        return self._unpacked(self.first_memory(batch))

    def step(
        self,
        obs: Observation,
        state: Tree,
        *,
        mask: Array | None = None,
        fwd_hooks: HookList = (),
        names_filter: Selector | None = None,
    ) -> StepOutput:
        """One pass of the actor and the critic.

        Args:
            obs: Raw observations, with a batch axis in front or alone.
            state: From `initial_state` or the last step. None starts an episode.
            mask: Which actions are allowed, for a policy that was trained with masks.
            fwd_hooks: Hooks for this pass.
            names_filter: The sites to keep in the result's `cache`.
        """
        call = _UserCall(self, obs, state, mask)
        names = () if names_filter is None else select(self.hook_dict, names_filter)
        outcome = call.run(self.attachments_for(fwd_hooks), names, whole=True)
        value, centre, std = (None if part is None else call.shaped(part) for part in outcome[2:])
        assert centre is not None
        return StepOutput(
            call.shaped(outcome.result),
            self._unpacked(outcome.memory),
            value,
            None if self.distribution is None else as_torch(self.head, centre, std),
            call.cache(call.kept),
        )

    def forward(self, obs: Observation) -> Shaped[Tensor, "..."]:
        return self.run_with_hooks(obs)

    def run_with_hooks(
        self,
        obs: Observation,
        fwd_hooks: HookList = (),
        bwd_hooks: HookList = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
        *,
        state: Tree = None,
        mask: Array | None = None,
    ) -> Shaped[Tensor, "..."]:
        """The action, from one pass with hooks.

        Args:
            obs: Raw observations, with a batch axis in front or alone.
            fwd_hooks: Pairs of a site, or a choice of them, and a hook.
            bwd_hooks: The same, for the gradients of this pass alone.
            reset_hooks_end: If false, the hooks stay attached.
            clear_contexts: Whether to empty each point's `ctx` afterwards.
            state: For a policy with memory. `step` also gives the next one.
            mask: As for `step`.
        """
        call = _UserCall(self, obs, self._required(state), mask)
        if not reset_hooks_end:
            with self.hooks(fwd_hooks, bwd_hooks, reset_hooks_end=False):
                return self.run_with_hooks(obs, state=state, mask=mask)
        passing = self.attachments_for(fwd_hooks, bwd_hooks)
        if self.head.discrete and torch.is_grad_enabled():
            attached = [point.attachments for point in self.hook_dict.values()]
            if any(each.backward for group in (*attached, *passing.values()) for each in group):
                raise InputError(
                    "A discrete action has no gradient, so backward hooks would never run. Use "
                    "run_with_cache(obs, metric=...), whose metric is a function of the logits."
                )
        action = call.shaped(call.run(passing, ()).result)
        if clear_contexts:
            self.clear_contexts()
        return action

    def run_with_cache(
        self,
        obs: Observation,
        names_filter: Selector | None = None,
        device: str | torch.device | None = None,
        remove_batch_dim: bool = False,
        incl_bwd: bool = False,
        metric: Callable[[Tensor], Tensor] | None = None,
        fwd_hooks: HookList = (),
        *,
        state: Tree = None,
        mask: Array | None = None,
    ) -> tuple[Shaped[Tensor, "..."], ActivationCache]:
        """The action, and the activations of that pass as they are after any hooks.

        Args:
            obs: Raw observations, with a batch axis in front or alone.
            names_filter: The sites to keep. By default, all.
            device: Where to keep them.
            remove_batch_dim: Whether to take the axis off a batch of one, in the cache.
            incl_bwd: Without `metric`, takes a scalar action as the metric.
            metric: A scalar function of the action, or of the logits if actions are discrete.
                Its gradients are kept as `<name>_grad`.
            fwd_hooks: Hooks for this pass.
            state: For a policy with memory. `step` also gives the next one.
            mask: As for `step`.
        """
        call = _UserCall(self, obs, self._required(state), mask)
        names = self.hook_dict if names_filter is None else select(self.hook_dict, names_filter)
        if incl_bwd or metric is not None:
            action, kept = call.run_with_gradients(fwd_hooks, names, metric)
        else:
            action, kept = call.run(self.attachments_for(fwd_hooks), names).result, call.kept
        cache = call.cache(kept)
        if remove_batch_dim:
            cache.remove_batch_dim()
        return call.shaped(action.clone()), cache if device is None else cache.to(device)

    def _required(self, state: Tree) -> Tree:
        if state is None and self.memory is not None:
            raise InputError(
                "This policy has memory, and would forget everything here. Use "
                "policy.step(obs, state), starting from policy.initial_state(batch)."
            )
        return state

    def _unpacked(self, packed: Float[Tensor, "row memory"] | None) -> Tree:
        """With a critic that has a memory of its own, the state is the pair of the two."""
        if packed is None:
            return None
        memories = self.memories()
        blocks = packed.split([len(memory.initial) for memory in memories], dim=1)
        states = tuple(map(Memory.unpack, memories, blocks))
        return states if len(states) > 1 else states[0]


def _tracked(value: Tensor, hook: Any) -> Any:
    return hook.tracked(value) if value.is_floating_point() else value


class _UserCall:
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
            allowed, wanted = as_tensor(mask), (*self.front, policy.outputs)
            has_rows = rows == 1 or allowed.shape[: len(self.front)] == self.front
            if not has_rows or allowed.numel() != rows * wanted[-1]:
                raise InputError(f"The mask has shape {tuple(allowed.shape)}, and not {wanted}.")
            self.mask = allowed.to(policy.device, torch.bool).reshape(rows, -1)

    def shaped(self, value: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "..."]:
        return value if len(self.front) == 1 else value.reshape((*self.front, *value.shape[1:]))

    def _with_front(self, tap: Tap, value: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
        return tap(self.shaped(value)).reshape(value.shape)

    def run(self, passing: Attachments, names: Collection[str], whole: bool = False) -> Decision:
        taps = keeping(self.policy.hook_taps(passing), names, self.kept)
        if len(self.front) != 1:
            taps = {name: partial(self._with_front, tap) for name, tap in taps.items()}
        return self.policy.run(self.rows, taps, self.memory, mask=self.mask, whole=whole)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def run_with_gradients(
        self,
        fwd_hooks: HookList,
        names: Collection[str],
        metric: Callable[[Tensor], Tensor] | None,
    ) -> tuple[Shaped[Tensor, "row ..."], dict[str, Tensor]]:
        # Autograd cannot keep a tensor that was made under inference mode.
        self.rows, self.memory, self.mask = mapped(
            Tensor.clone, (self.rows, self.memory, self.mask)
        )
        policy = self.policy
        scored = list(policy.wiring.sites)[-1] if policy.head.discrete else ACTION
        if isinstance(policy.distribution, Categorical):
            scored = LOGITS
        watched = [*names, scored]
        passing = policy.attachments_for([*fwd_hooks, (watched, _tracked)])
        action = self.run(passing, watched).result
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
        # The caller holds the observation, which may pass the normaliser and a Flatten unchanged.
        tensors |= {name: v.clone() for name, v in tensors.items() if name.startswith("input")}
        for name, site in self.policy.wiring.sites.items():
            if site.parameters:
                break
            if name in tensors:
                tensors[name] = tensors[name].clone()
        return ActivationCache(tensors, self.policy.layer_names, has_batch_dim=bool(self.front))
