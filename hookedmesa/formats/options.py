"""What a user can tell a loader that a file does not record."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import getclosurevars, isfunction, signature
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import nn

from hookedmesa import user_code
from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.layers import ACTIVATIONS
from hookedmesa.policy.wrapping import copied

MAX_OBSERVATION_VALUES = 2**20
NO_NORMALIZER = "none"
_OTHER_SPELLINGS = {"swish": "silu", "lrelu": "leakyrelu", "crelu": "celu"}


def checked_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if math.prod(shape) > MAX_OBSERVATION_VALUES:
        raise InputError(
            f"the observation shape {shape} is past the limit of {MAX_OBSERVATION_VALUES:,} values."
        )
    return shape


def activation_class(name: str) -> type[nn.Module]:
    key = name.lower().replace("_", "").replace("-", "")
    key = _OTHER_SPELLINGS.get(key, key)
    if key in ("identity", "none"):
        return nn.Identity
    if key not in ACTIVATIONS:
        raise unknown_name("activation", name, ACTIVATIONS)
    return ACTIVATIONS[key]


def agreed_activation(recorded: str | None, given: str | None) -> type[nn.Module]:
    """The one that a file records, or that its user names. If both do, they must agree."""
    choices = {activation_class(name) for name in (recorded, given) if name}
    if not choices:
        raise InputError(f"its activation is not recorded. Pass {option('activation', 'NAME')}.")
    if len(choices) > 1:
        raise InputError(f"its activation is recorded as {recorded}, not {given}.")
    return choices.pop()


def activation_parameters(kind: type[nn.Module]) -> dict[str, float | str]:
    """Those that change what it computes and that no state dict holds, with torch's defaults."""
    defaults = {name: each.default for name, each in signature(kind).parameters.items()}
    return {k: v for k, v in defaults.items() if isinstance(v, float | str) and k != "init"}


def activation_named(name: str) -> Callable[[], nn.Module]:
    """Such as `tanh`, or with its parameters, `leakyrelu:0.2` or `hardtanh:-2:2`."""
    word, *given = name.split(":")
    kind = activation_class(word)
    known = activation_parameters(kind)
    try:
        pairs = zip(list(known)[: len(given)], given, strict=True)
        made = partial(kind, **{key: type(known[key])(value) for key, value in pairs})
        made()(torch.zeros(1))
    except (ValueError, AssertionError, RuntimeError) as error:
        form = ":".join([word, *map(str.upper, known)])
        raise InputError(f"The activation {name} is not understood. Write it as {form}.") from error
    return made if given else kind


def head_named(name: str) -> ActionHead:
    """`argmax:3,2` is for a multi-discrete action. `clip` keeps to the environment's bounds."""
    return ActionHead(name, env_bounds=name == "clip")


@dataclass(frozen=True)
class LoadOptions:
    """The keywords of `from_pretrained`, for what a file does not record.

    Attributes:
        normalizer: A file of observation statistics, or "none" to say that there is none.
        activation: Such as `tanh`, or `leakyrelu:0.2` with its slope. A second name, as in
            `relu,sigmoid`, is that of a module without weights after a state dict's last layer.
        head: What follows the network: `identity`, `tanh`, `clip` or `argmax`.
        action_bounds: Those of a `tanh` or `clip` head: "env", "LOW,HIGH" or a pair. They are
            applied after a format has loaded, so no format sees them.
        module: The user's own network: `module:callable`, a callable or an nn.Module.
        obs_shape: That of one observation, such as "3,84,84", for a graph or a `module`.
    """

    normalizer: str | Path | None = None
    activation: str | None = None
    head: str | None = None
    action_bounds: str | tuple[ArrayLike, ArrayLike] | None = None
    module: str | Callable[..., Any] | None = None
    obs_shape: str | Sequence[int] | None = None

    def observation_shape(self) -> tuple[int, ...] | None:
        """`obs_shape` as numbers."""
        if self.obs_shape is None:
            return None
        given = self.obs_shape
        sizes = given.split(",") if isinstance(given, str) else [str(size) for size in given]
        if not sizes or not all(re.fullmatch(r" *[1-9][0-9]{0,8} *", size) for size in sizes):
            raise InputError(f"{option('obs_shape')} takes sizes such as 3,84,84; not {given}.")
        return checked_shape(tuple(map(int, sizes)))

    def build_module(self, /, *args: Any, **kwargs: Any) -> nn.Module:
        """What `module` names, called with these arguments, to be given a file's weights."""
        made: Any = user_code.resolve(self.module) if isinstance(self.module, str) else self.module
        is_new = callable(made) and not isinstance(made, nn.Module)
        if is_new:
            with user_code.running(f"Calling {option('module')}"), torch.random.fork_rng([]):
                made = made(*args, **kwargs)
        if not isinstance(made, nn.Module):
            raise InputError(f"{option('module')} gives a {type(made).__name__}, not an nn.Module.")
        if is_new and not isinstance(made, HookedMesaPolicy):
            return made
        # The user's own object must keep its weights. But a copy shares its functions with it.
        held = [value for module in made.modules() for value in vars(module).values()]
        for function in filter(isfunction, held):
            if any(isinstance(v, nn.Module) for v in getclosurevars(function).nonlocals.values()):
                raise InputError(
                    f"{function.__qualname__} would go on using the layers that it was made with, "
                    "and not the file's weights. Make it a method."
                )
        return copied(made)

    def bounded(self, head: ActionHead) -> ActionHead:
        """The head with `action_bounds`."""
        name, bounds = option("action_bounds"), self.action_bounds
        if head.kind not in ("tanh", "clip"):
            raise InputError(f"{name} goes with a tanh or clip head, and this one is {head}.")
        if head.has_bounds:
            raise InputError(f"it records its own bounds ({head}), so {name} does not apply.")
        if isinstance(bounds, str) and bounds == "env":
            return ActionHead(head.kind, unit_clip=head.unit_clip, env_bounds=True)
        try:
            pair: Any = map(float, bounds.split(",")) if isinstance(bounds, str) else bounds
            return head.with_bounds(*pair)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} takes env, or LOW,HIGH as in -2,2; not {bounds}.") from error

    def refuse(self, *names: str) -> None:
        """An option that cannot apply is an error, so that nobody thinks that it was used."""
        for name in names:
            if getattr(self, name) is not None:
                raise InputError(f"it records its own {name}, so {option(name)} does not apply.")

    def refuse_all(self) -> None:
        self.refuse(*vars(self))
