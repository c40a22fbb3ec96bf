"""Hooking a Sequential through each library, as a function from observation to action."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from hookedmesa import HookedMesaPolicy

Hooks = dict[int, Callable[[Tensor], Tensor | None]]
Forward = Callable[[Tensor], Tensor]


class PlainActor(nn.Module):
    """The policy as anyone would write it in PyTorch."""

    def __init__(self, policy: "HookedMesaPolicy") -> None:
        super().__init__()
        self.net, self.mean, self.std = policy.net, policy.obs_mean, policy.obs_std
        self.clip, head = policy.encoder.clip, policy.head
        self.head = {
            "tanh": torch.tanh,
            "argmax": partial(torch.argmax, dim=1),
            "clip": partial(torch.clamp, min=head.low, max=head.high),
        }[head.kind]

    def normalized(self, obs: Tensor) -> Tensor:
        x = ((obs - self.mean) / self.std).float()
        return x if self.clip is None else x.clamp(-self.clip, self.clip)

    def forward(self, obs: Tensor) -> Tensor:
        return self.head(self.net(self.normalized(obs)))


@contextmanager
def torch_hooks(actor: PlainActor, hooks: Hooks) -> Iterator[Forward]:
    with ExitStack() as stack:
        for index, hook in hooks.items():
            stack.enter_context(
                actor.net[index].register_forward_hook(lambda _, __, out, hook=hook: hook(out))
            )
        yield actor


@cache
def lens_model(actor: PlainActor) -> nn.Module:
    from transformer_lens.hook_points import HookPoint
    from transformer_lens.HookedRootModule import HookedRootModule

    class LensActor(HookedRootModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = actor.net
            self.points = nn.ModuleList(HookPoint() for _ in actor.net)
            self.setup()

        def forward(self, obs: Tensor) -> Tensor:
            x = actor.normalized(obs)
            for layer, point in zip(self.net, self.points, strict=True):
                x = point(layer(x))
            return actor.head(x)

    return LensActor()


@contextmanager
def transformer_lens(actor: PlainActor, hooks: Hooks) -> Iterator[Forward]:
    named = [(f"points.{i}", lambda x, hook, edit=edit: edit(x)) for i, edit in hooks.items()]
    with lens_model(actor).hooks(fwd_hooks=named) as model:
        yield model


@cache
def _nnsight_model(actor: PlainActor) -> object:
    from nnsight import NNsight

    return NNsight(actor)


@contextmanager
def nnsight(actor: PlainActor, hooks: Hooks) -> Iterator[Forward]:
    model = _nnsight_model(actor)

    def forward(obs: Tensor) -> Tensor:
        actions = []
        with model.trace(obs):
            for index, hook in hooks.items():
                edited = hook(model.net[index].output)
                if edited is not None:
                    model.net[index].output = edited
            actions.append(model.output)
        return actions[0]

    yield forward


LIBRARIES = {"plain": torch_hooks, "transformer-lens": transformer_lens, "nnsight": nnsight}
