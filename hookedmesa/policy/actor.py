"""A policy's parts, and the one forward pass through them."""

import copy
import hashlib
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor, nn

from hookedmesa.errors import InputError, option
from hookedmesa.policy import sites
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import ActionDistribution, Gaussian, disturbed
from hookedmesa.policy.encoder import DictEncoder, Encoder
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.kernels import Kernels
from hookedmesa.policy.past_action import PastAction
from hookedmesa.policy.sites import ACTION, LOGITS, MEAN, MEMORY, NORMALIZED, OBSERVATION, STD
from hookedmesa.policy.trees import Rows, Tree, count
from hookedmesa.policy.wiring import Forward, Memory, State, Tap, Wiring, keeping
from hookedmesa.policy.wrapping import copied

# Given a width, uniform numbers between 0 and 1 for each row.
Noise = Callable[[int], Tensor]


class Decision(NamedTuple):
    """`result` is the action, or the value at which the pass was asked to stop."""

    result: Shaped[Tensor, "row ..."]
    memory: State | None = None
    value: Float[Tensor, " row"] | None = None
    # The logits or the mean, and the deviation.
    centre: Float[Tensor, "row output"] | None = None
    std: Float[Tensor, "row output"] | None = None


def refuse_told(policy: "Actor", because: str) -> None:
    if policy.is_told:
        raise InputError(f"{policy.info.name} is told each reward, which {because}.")


class Actor(nn.Module):
    """action = head(net(encoder(obs))). It knows sites and taps, but nothing of hooks."""

    encoder: Encoder
    net: nn.Module
    head: ActionHead
    memory: Memory | None
    distribution: ActionDistribution | None
    critic: Branch | None
    info: PolicyInfo
    wiring: Wiring
    critic_wiring: Wiring | None = None
    # The sites at which a pass can start or stop, each with the position that follows it.
    stops: dict[str, int]
    _kernels: Kernels | None = None

    @property
    def _bound(self) -> Float[Tensor, " action"]:
        # Looking a part up as an attribute takes a microsecond, which a small network notices.
        return self._modules["head"]._buffers["low"]  # type: ignore[union-attr,return-value]

    @property
    def device(self) -> torch.device:
        return self._bound.device

    @property
    def dtype(self) -> torch.dtype:
        return self._bound.dtype

    @property
    def has_memory(self) -> bool:
        """Whether its actions depend on earlier steps."""
        return self.memory is not None

    @property
    def remembers_action(self) -> bool:
        """Whether its next state depends on its action."""
        return self.memory is not None and bool(self.wiring.action_sites)

    @property
    def is_told(self) -> bool:
        """Whether its state takes in each action that is sent, and the reward, by `net.tell`."""
        return self.memory is not None and hasattr(self.net, "tell")

    def told(
        self, memory: State, sent: Shaped[Tensor, "row ..."], reward: Float[Tensor, " row"]
    ) -> State:
        assert self.memory is not None
        width, tell = len(self.memory.initial), self.net.tell
        sent = sent.to(memory) if sent.is_floating_point() else sent
        own = tell(self.memory.unpack(memory[:, :width]), sent, reward.to(memory))  # type: ignore[operator]
        return torch.cat([self.memory.pack(own, len(memory)), memory[:, width:]], dim=1)

    def branches(self) -> list[Branch]:
        """The networks that read its sites: the critic, and the spread of its actions."""
        spread = self.distribution.branch if isinstance(self.distribution, Gaussian) else None
        return [branch for branch in (self.critic, spread) if branch is not None]

    def memories(self) -> list[Memory]:
        """The actor's and the critic's, which lie side by side in a row of memory."""
        both = (self.memory, None if self.critic is None else self.critic.memory)
        return [memory for memory in both if memory is not None]

    def first_memory(self, rows: int) -> State | None:
        parts = [memory.start(rows) for memory in self.memories()]
        return torch.cat(parts, dim=1) if parts else None

    def variant(self, **parts: object) -> Self:
        """A policy with some parts replaced, which shares its other parts and hooks with this."""
        other = copy.copy(self)
        other._modules, other._kernels = dict(self._modules), self._kernels
        for name, part in parts.items():
            setattr(other, name, part)
        return other

    def __getstate__(self) -> dict[str, Any]:
        # A copy may get other weights, which the kernels would not follow.
        return {name: part for name, part in vars(self).items() if name != "_kernels"}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copied(self.__getstate__(), memo))
        return twin

    def for_episodes(self) -> Self:
        """A variant on `Kernels`."""
        on_vectors = {name for name, site in self.wiring.sites.items() if len(site.shape) == 1}
        return self.variant(_kernels=Kernels(self.net, on_vectors))

    def fingerprint(self) -> str:
        """A SHA-256 of everything that decides the actions, whatever file it came from."""
        digest = hashlib.sha256(f"{self.net}{self.head}{self.encoder}".encode())
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().double().contiguous().numpy().data)
        return digest.hexdigest()

    def run(
        self,
        value: Rows,
        taps: Mapping[str, Tap],
        memory: State | None = None,
        noise: Noise | None = None,
        mask: Bool[Tensor, "row output"] | None = None,
        start: str = OBSERVATION,
        stop: str = ACTION,
        whole: bool = False,
    ) -> Decision:
        """The forward pass.

        Args:
            value: The rows at `start`, which for observations are in the encoder's layout.
            taps: Applied at their sites.
            memory: As `first_memory` or the last pass gave it.
            noise: With it, the action is a sample.
            mask: The actions that the environment allows, if the head keeps to masks.
            start: With `stop`, one of `stops`.
            stop: See `start`.
            whole: Whether to compute the value and the deviation even where nothing taps them.
        """
        parts: dict[str, Any] = self._modules
        critic, distribution = parts.get("critic"), parts.get("distribution")
        read: dict[str, Tree] = {}
        wants_value = critic is not None and (whole or any(map(sites.is_critics, taps)))
        wants_std = isinstance(distribution, Gaussian) and (whole or STD in taps or bool(noise))
        if wants_value:
            taps = keeping(taps, parts["critic"].reads, read)
        if wants_std and parts["distribution"].branch is not None:
            taps = keeping(taps, parts["distribution"].branch.reads, read)

        if start == OBSERVATION:
            encoder, dtype = parts["encoder"], self.dtype
            value = _tapped(taps, OBSERVATION, encoder.raw(value, dtype))
            value = encoder.forward(value, dtype)
        if start in (OBSERVATION, NORMALIZED):
            value = _tapped(taps, NORMALIZED, value)
        own = others = None
        if memory is not None:
            width = 0 if self.memory is None else len(self.memory.initial)
            own, others = _tapped(taps, MEMORY, memory[:, :width]), memory[:, width:]
        stages, kernels = None, self._kernels
        rounding = nullcontext() if kernels is None else kernels.mode
        if self.wiring.is_chain:
            first, end = self.stops[start], self.stops[stop]
            if kernels is not None and not (self.wiring.ports or self.wiring.heads):
                stages, rounding = kernels.stages(first, end, taps), nullcontext()
            elif (start, stop) != (OBSERVATION, ACTION):
                stages = self.wiring.stages(self.net)[first:end]
        past = None
        if own is not None and self.wiring.action_sites:
            past = PastAction(Forward(self.net, (value,), self.memory), self.wiring, taps, own)
            taps = past.taps
        with rounding:
            output, own = self.wiring.run(parts["net"], (value,), taps, self.memory, own, stages)
        if stop != ACTION:
            return Decision(output)

        action, centre, std = self._choose(output, taps, read, noise, mask, wants_std)
        if past is not None and own is not None:
            with rounding:
                own = past.state_after(self.head, action, output, own)
        estimate = None
        if wants_value:
            estimate, others = self._estimate(taps, read, others)
        if memory is not None:
            memory = torch.cat([part for part in (own, others) if part is not None], dim=1)
        return Decision(action, memory, estimate, centre, std)

    def memory_after(
        self,
        sent: Shaped[Tensor, "row ..."],
        obs: Rows,
        memory: State | None,
        taps: Mapping[str, Tap],
    ) -> State | None:
        """The next memory, had the module chosen `sent`. It is a pass, so it calls the taps."""
        whole = self.critic is not None and self.critic.memory is not None
        return self.run(obs, {**taps, ACTION: lambda _: sent}, memory, whole=whole).memory

    def _choose(
        self,
        output: Float[Tensor, "row output"],
        taps: Mapping[str, Tap],
        read: Mapping[str, Tree],
        noise: Noise | None,
        mask: Bool[Tensor, "row output"] | None,
        wants_std: bool,
    ) -> tuple[Shaped[Tensor, "row ..."], Tensor, Tensor | None]:
        head, distribution, std = self.head, self.distribution, None
        if head.masked:
            output = head.allowed(output, mask)
        if isinstance(distribution, Gaussian):
            output = _tapped(taps, MEAN, output)
            if wants_std:
                with nullcontext() if self._kernels is None else self._kernels.mode:
                    std = distribution.std(output, read)
                std = _tapped(taps, STD, std)
        # A sweep needs only the action, and the largest output has the largest logit.
        elif distribution is not None and (self._kernels is None or noise or LOGITS in taps):
            output = _tapped(taps, LOGITS, distribution.logits(output))
            if head.masked:
                output = head.allowed(output, mask)
        centre = output
        if noise is not None:
            self.require_distribution()
            output = disturbed(head, centre, std, noise(output.shape[1]))
        return _tapped(taps, ACTION, head.forward(output)), centre, std

    def _estimate(
        self, taps: Mapping[str, Tap], read: Mapping[str, Tree], memory: Tensor | None
    ) -> tuple[Float[Tensor, " row"], Tensor | None]:
        critic, wiring = self.critic, self.critic_wiring
        assert critic is not None and wiring is not None
        if critic.memory is not None:
            memory = _tapped(taps, sites.CRITIC_MEMORY, memory)
        inputs = critic.inputs(read)
        output, following = wiring.run(critic.net, inputs, taps, critic.memory, memory)
        value = _tapped(taps, sites.VALUE, output.reshape(count(inputs[0])))
        return value, memory if following is None else following

    def require_distribution(self) -> None:
        if self.distribution is None:
            raise InputError(
                f"{self.info.name} does not record how its actions are drawn, so it cannot "
                f"sample. Leave out {option('sample')}, or wrap its network in HookedMesaPolicy "
                "with a distribution, such as Gaussian(log_std)."
            )

    def can_stop_at(self, site: str) -> bool:
        """Whether `run` can stop at this site, and go on from it."""
        return site == ACTION or (site in self.stops and site not in (OBSERVATION, NORMALIZED))

    def input_sites(self, site: str) -> list[str]:
        """`input.obs` or `input.normalized`; for a Dict, the site of each key under it."""
        if isinstance(self.encoder, DictEncoder):
            return [f"{site}.{key}" for key in self.encoder.names]
        return [site]


def _tapped(taps: Mapping[str, Tap], site: str, value: Tree) -> Tree:
    if type(value) is dict:
        value = {key: _tapped(taps, f"{site}.{key}", part) for key, part in value.items()}
    return taps[site](value) if site in taps else value
