"""A checkpoint that is being read: what is left of it, and what its user has still to say."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from gymnasium import Space
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.formats.frameworks.contents import (
    is_bystander,
    is_network,
    main_entry,
    shows_normalizer,
    tensors_of,
)
from hookedmesa.formats.frameworks.networks import Layers, Trunk
from hookedmesa.formats.frameworks.settings import Settings
from hookedmesa.formats.layers import Activation, State, UnknownLayoutError
from hookedmesa.formats.normalizers import Normalizer, given_normalizer
from hookedmesa.formats.options import LoadOptions, checked_shape
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import ActionDistribution
from hookedmesa.policy.encoder import Encoder, ObservationEncoder
from hookedmesa.policy.heads import HEAD_KINDS, ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo

Distribution = ActionDistribution | Literal["default"] | None
OWN_STATISTICS = "Observations are normalised with the checkpoint's statistics."


class Checkpoint:
    """A reader takes what it understands out of `state` and `saved`, and then calls `policy`.

    Attributes:
        state: The policy's tensors. They are the whole file, or its entry named `entry`.
        saved: The file's other entries.
        notes: What the user should know.
    """

    def __init__(self, saved: Mapping[Any, Any], path: Path, options: LoadOptions) -> None:
        self.path, self.options, self.format = path, options, "state dict"
        self.saved = {str(name): value for name, value in saved.items()}
        self.entry = main_entry(self.saved)
        self.state: dict[str, Any] = {}
        if self.entry:
            inside = self.saved[self.entry].items()
            self.state = self.take_entry(self.entry)
            self.saved |= {str(k): v for k, v in inside if not isinstance(v, Tensor)}
        elif is_network(self.saved):
            self.state = tensors_of(self.saved)
            self.saved = {k: v for k, v in self.saved.items() if not isinstance(v, Tensor)}
        self.notes: list[str] = []
        self._missing: list[str] = []

    def has(self, pattern: str) -> bool:
        """Whether a key of `state` begins with this regular expression."""
        return any(re.match(pattern, key) for key in self.state)

    def drop(self, pattern: str) -> None:
        """Leave out the keys that begin with this, which play no part in acting."""
        for key in [key for key in self.state if re.match(pattern, key)]:
            del self.state[key]

    def take_entry(self, name: str) -> dict[str, Any]:
        """The tensors of another entry of the file, if it has that."""
        return tensors_of(self.saved.pop(name, None) or {})

    def uses(self, settings: Settings) -> None:
        if settings:
            self.notes.append(f"Its settings are from {settings.path}.")

    def needs(self, request: str) -> None:
        """Loading stops in `policy`, with every such request in one message."""
        self._missing.append(request)

    def activation(self, recorded: str | None = None, usual: str = "") -> Activation:
        if recorded or self.options.activation:
            return self.options.choose_activation(recorded)
        self.needs(option("activation", "NAME") + (usual and f" ({usual})"))
        return nn.ReLU

    def head_name(self, choices: str, known: Sequence[str] = HEAD_KINDS) -> str:
        """What the user says follows the network. `choices` explains `known` to them."""
        if self.options.head is None:
            self.needs(f"{option('head', 'NAME')} ({choices})")
            return known[0]
        if self.options.head.partition(":")[0] not in known:
            raise unknown_name("head", self.options.head, known)
        return self.options.head

    def any_head(self) -> ActionHead:
        bounds = option("action_bounds", "BOUNDS")
        choices = f"argmax for discrete actions; else identity, or tanh or clip with {bounds}"
        return head_named(self.head_name(choices))

    def recorded_head(self, head: ActionHead) -> ActionHead:
        """The head that the file shows, which the user may name too, but not replace."""
        if self.options.head != head.kind:
            self.options.refuse("head")
        return head

    def argmax(self) -> ActionHead:
        return self.recorded_head(ActionHead("argmax"))

    def confirm_usual(self, kind: str, name: str) -> None:
        """For a class that is named in a config, has the usual weights, and may act otherwise."""
        if self.options.head is None:
            self.needs(
                f"{option('head', 'NAME')} if its {kind} {name} ends in that head and otherwise "
                f"computes as {self.format}'s own does, or else "
                f"{option('module', 'MODULE:CALLABLE')}"
            )

    def normalizer(self, own: Normalizer | None = None, evidence: str | None = None) -> Normalizer:
        """The file's own statistics, or else the user's. `evidence` shows that it needs some."""
        if own is not None:
            self.options.refuse("normalizer")
        chosen = own or given_normalizer(self.options)
        evidence = evidence or (None if own else shows_normalizer(self.saved))
        if chosen is None and evidence:
            self.needs(
                f"{option('normalizer', 'FILE')} ({evidence}; {option('normalizer', 'none')} if "
                "it takes raw observations)"
            )
        chosen = chosen or Normalizer()
        self.notes += chosen.notes
        return chosen

    def check_complete(self) -> None:
        """Stop if a part of the file was not understood, or something is still to be said."""
        others = [n for n, v in self.saved.items() if is_network(v) and not is_bystander(n)]
        if left := [*self.state, *others]:
            raise UnknownLayoutError(
                f"it has a part that is not understood ({left[0]}), and may act on it."
            )
        if self._missing:
            raise InputError(
                "it does not record all that decides its actions. Pass "
                f"{'; and '.join(self._missing)}."
            )

    def policy(
        self,
        trunk: Trunk,
        output: Layers,
        head: ActionHead,
        encoder: Encoder | Normalizer,
        critic: Branch | None = None,
        distribution: Distribution = "default",
        action_space: Space[Any] | None = None,
    ) -> HookedMesaPolicy:
        self.check_complete()
        return HookedMesaPolicy(
            trunk.network(output),
            head=head,
            encoder=encoder_of(encoder) if isinstance(encoder, Normalizer) else encoder,
            initial_state=trunk.initial_state,
            critic=critic,
            distribution=distribution,
            info=PolicyInfo(format=self.format, notes=tuple(self.notes), action_space=action_space),
        )


def head_named(name: str) -> ActionHead:
    """`argmax:3,2` is for a multi-discrete action. `clip` keeps to the environment's bounds."""
    kind, _, sizes = name.partition(":")
    if sizes and not (kind == "argmax" and re.fullmatch(r"\d{1,6}(,\d{1,6})*", sizes)):
        raise InputError(f"The head {name} is not understood. Sizes are written as argmax:3,2.")
    groups = [int(size) for size in sizes.split(",")] if sizes else None
    return ActionHead(kind, sizes=groups, env_bounds=kind == "clip")


def encoder_of(statistics: Normalizer, shape: tuple[int, ...] | None = None) -> ObservationEncoder:
    """An image's `shape` is (channel, height, width), and it may come with its channels last."""
    mean, std, clip = statistics.mean, statistics.std, statistics.clip
    is_image = shape is not None and len(checked_shape(shape)) == 3 and shape[0] <= shape[-1]
    return ObservationEncoder(shape, mean, std, clip, channels_first=is_image)


def as_numbers(values: Float[Tensor, "..."]) -> Float[np.ndarray, "..."]:
    return values.detach().double().numpy()


def running_statistics(state: State) -> Normalizer | None:
    """rl_games's running mean and variance, which Sample Factory shares."""
    if not state:
        return None
    if unknown := set(state) - {"running_mean", "running_var", "count"}:
        raise UnknownLayoutError(f"its normaliser has an unknown part ({min(unknown)}).")
    std = np.sqrt(as_numbers(state["running_var"]) + 1e-5)
    return Normalizer(OWN_STATISTICS, as_numbers(state["running_mean"]), std, 5.0)
