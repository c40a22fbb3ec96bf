"""A checkpoint that is being read: what is left of it, and what its user has still to say."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.formats import normalizers
from hookedmesa.formats.layers import (
    Activation,
    State,
    StateDict,
    UnknownLayoutError,
    awaits_activation,
    is_bystander,
    is_network,
    linear_layers,
    listed_modules,
    parts_in,
    weightless,
)
from hookedmesa.formats.networks import Layers, Residual, Trunk, first_state
from hookedmesa.formats.normalizers import Normalizer
from hookedmesa.formats.options import (
    LoadOptions,
    activation_named,
    activation_parameters,
    agreed_activation,
    head_named,
)
from hookedmesa.formats.side_files import Settings
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import ActionDistribution
from hookedmesa.policy.encoder import Encoder
from hookedmesa.policy.heads import HEAD_KINDS, ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo

Distribution = ActionDistribution | Literal["default"] | None
PLAIN = "state dict"
NATURE_CNN = ((8, 4), (4, 2), (3, 1))
# Names that tell what a class's module without weights is.
_INERT = re.compile(r"drop|flatten|identity|loss|criterion|mse", re.IGNORECASE)
_ACTIVATION = r"(hidden)?(act(ivation|iv)?|nonlin(earity)?)(f|fn|func|function|layer)?"
_LAST = rf"tanh|(log)?softmax|sigmoid|squash|(out(put)?|last|final|action)({_ACTIVATION})"


def _main_entry(saved: State) -> str | None:
    """The entry that holds the policy's state dict, if only one can."""
    if is_network(saved):
        return None
    names = [name for name, value in saved.items() if is_network(value)]
    names = [name for name in names if not is_bystander(name)] or names
    usual = [name for name in names if name in ("model_state_dict", "model", "policy")]
    return next(iter(names if len(names) == 1 else usual), None)


class Checkpoint:
    """A reader takes what it understands out of `state` and `saved`, and then calls `policy`.

    Attributes:
        state: The policy's tensors, and its modules that have none. They are the whole file, or
            its entry named `entry`.
        saved: The file's other entries.
        lists_modules: Whether the file lists every module, those without weights too.
        activation: That of the hidden layers, after `choose_activation`.
        ending: A module of this name, if the file has one, follows the actor's last layer.
    """

    def __init__(self, saved: Mapping[Any, Any], path: Path, options: LoadOptions) -> None:
        self.path, self.options, self.format = path, options, PLAIN
        self.saved = {str(name): value for name, value in saved.items()}
        self.entry = _main_entry(self.saved)
        own = self.saved.pop(self.entry) if self.entry else saved if is_network(saved) else {}
        self.state, self.lists_modules = parts_in(own), bool(listed_modules(own))
        rest = {str(key): value for key, value in own.items() if not isinstance(value, Tensor)}
        self.saved = rest if own is saved else self.saved | rest
        self.activation: Activation = nn.ReLU
        self.notes: list[str] = []
        self.input_widths = normalizers.input_widths(self.state)
        self._missing: list[str] = []
        self.ending = ""

    def expect(self, *names: str, state: StateDict | None = None) -> None:
        """The framework has modules without weights at these places, and the reader builds them."""
        for name in names:
            found = (self.state if state is None else state).account_for(name)
            if found is None and self.lists_modules:
                raise UnknownLayoutError(
                    f"it resembles a file of {self.format}, but has no {name}."
                )

    def activated(self, layers: Layers) -> list[nn.Module]:
        """Each of them, followed by the activation."""
        return [each for layer in layers for each in (layer, self.activation())]

    def hidden_layers(self, prefix: str, state: StateDict | None = None) -> list[nn.Module]:
        """A Sequential that ends in its activation, unless the file shows that it does not."""
        state = self.state if state is None else state
        layers = state.layers(prefix, self.activation)
        last = f"{prefix}{len(layers)}"
        if awaits_activation(layers) and (state.account_for(last) or not self.lists_modules):
            layers.append(weightless(self.activation))
        return layers

    def output_layers(self, prefix: str) -> list[nn.Module]:
        """The Sequential that ends the actor, up to its last layer with weights."""
        layers = self.state.layers(prefix, self.activation)
        self.ending = f"{prefix}{len(layers)}"
        return layers

    def convolutions(
        self, state: StateDict, name: str, kernels: Sequence[tuple[int, int]]
    ) -> list[nn.Module]:
        """Those at positions 0, 2 and so on, of these sizes and strides, and their activations."""
        layers: list[nn.Module] = []
        for index, (size, stride) in enumerate(kernels):
            layer = state.convolution(f"{name}.{2 * index}", stride)
            if layer.kernel_size != (size, size):
                raise UnknownLayoutError("its convolutions are unusual, and strides are not saved.")
            self.expect(f"{name}.{2 * index + 1}", state=state)
            layers += [layer, self.activation()]
        return [*layers, nn.Flatten()]

    def impala_stage(self, state: StateDict, first: str, inner: Sequence[str]) -> list[nn.Module]:
        """A convolution, a pool and two residual blocks, whose four convolutions `inner` names."""
        entry, a, b, c, d = (state.convolution(name, padding=1) for name in (first, *inner))
        blocks = [Residual(self.activation(), x, self.activation(), y) for x, y in ((a, b), (c, d))]
        return [entry, nn.MaxPool2d(3, 2, 1), *blocks]

    def take_entry(self, name: str) -> StateDict:
        """The tensors of another entry of the file, if it has that."""
        return parts_in(self.saved.pop(name, None) or {})

    def uses(self, settings: Settings) -> None:
        if settings:
            self.notes.append(f"Its settings are from {settings.path}.")

    def needs(self, request: str) -> None:
        """Loading stops in `policy`, with every such request in one message."""
        self._missing.append(request)

    def choose_activation(self, recorded: str | None = None, usual: str = "") -> Activation:
        given = (self.options.activation or "").partition(",")[0]
        if not (name := given or recorded):
            self.needs(option("activation", "NAME") + (usual and f" ({usual})"))
            return self.activation
        kind = agreed_activation(recorded, given.partition(":")[0])
        # A framework builds the activation that its config names with torch's defaults.
        unsaid = activation_parameters(kind) if ":" not in name else {}
        if unsaid and kind is nn.LeakyReLU and (self.format == PLAIN or not recorded):
            self.needs(f"{option('activation', f'{name}:SLOPE')} (torch's default slope is 0.01)")
        elif unsaid and self.format == PLAIN:
            parameter, default = next(iter(unsaid.items()))
            self.notes.append(
                f"Its {name} has torch's default {parameter}, {default}. For another, pass "
                f"{option('activation', f'{name}:VALUE')}."
            )
        self.activation = activation_named(name)
        return self.activation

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

    def head_or(self, usual: str) -> ActionHead:
        return head_named(self.options.head or usual)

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
        chosen = own or normalizers.given_normalizer(self.options)
        if chosen is None and not evidence:
            evidence = normalizers.statistics_in(self.saved, self.input_widths)
            evidence = evidence or normalizers.statistics_beside(self.path, self.input_widths)
        if chosen is None and evidence:
            self.needs(normalizers.normalizer_request(evidence))
        chosen = chosen or Normalizer()
        self.notes += chosen.notes
        return chosen

    def _take_named_modules(self, depth: int) -> str | None:
        """Those whose names show that they are inert, or one of the actor's `depth` activations.
        It returns the name of the one that follows the last layer, if any does."""
        own = type(self.activation()).__name__.lower().replace("leaky", "l(eaky)?")
        last, numbered = self.state.account_for(self.ending), False
        for path in self.state.without_weights():
            name = re.sub(r"[\d_]", "", path.rpartition(".")[2].lower())
            is_activation = re.fullmatch(f"{_ACTIVATION}|{own}", name)
            if _INERT.search(name):
                self.state.account_for(path)
            elif depth and is_activation:
                self.state.account_for(path)
                depth, numbered = depth - 1, path[-1].isdigit()
            elif last is None and (is_activation or re.fullmatch(_LAST, name)):
                last = self.state.account_for(path)
        if numbered and depth:
            raise UnknownLayoutError("it numbers its activations, and not every layer has one.")
        return last

    def _check_is_head(self, name: str, head: ActionHead) -> None:
        """`name` is that of the module after the last layer, for which the head must stand."""
        if head.discrete:
            is_head = "tanh" not in name
        else:
            is_head = self.options.head == "tanh" and not re.search("sigmoid|softmax", name)
        if not is_head:
            both = f"{self.options.activation or 'NAME'},LAST"
            self.needs(
                f"{option('activation', both)} (its last layer is followed by {name}, which has no "
                "weights: LAST says what that is, such as tanh, sigmoid or identity)"
            )

    def check_complete(self) -> None:
        """Stop if a part of the file was not understood, or something is still to be said."""
        left = [
            f"{part}, a module without weights" if isinstance(part, str) else key
            for key, part in self.state.items()
            # Which of those it accounts for may depend on what the user has still to say.
            if not (isinstance(part, str) and self._missing)
        ]
        left += [n for n, v in self.saved.items() if is_network(v) and not is_bystander(n)]
        if left:
            raise UnknownLayoutError(
                f"it has a part that is not understood ({left[0]}), and may act on it."
            )
        if self._missing:
            requests = "; and ".join(self._missing)
            raise InputError(f"it does not record all that decides its actions. Pass {requests}.")

    def policy(
        self,
        trunk: Trunk,
        output: Layers,
        head: ActionHead,
        encoder: Encoder | Normalizer,
        critic: Branch | None = None,
        distribution: Distribution = "default",
        **about: Any,
    ) -> HookedMesaPolicy:
        """`about` holds further fields of its `PolicyInfo`."""
        for name in filter(is_bystander, self.state.without_weights()):
            if name != self.ending:
                self.state.account_for(name)
                # A value that may pass through an unknown module is left out.
                critic = None if name.rpartition(".")[2].isdigit() else critic
        depth = len(linear_layers([*trunk.layers, *trunk.after, *output])) - 1
        listed = self._take_named_modules(depth)
        if named := (self.options.activation or "").partition(",")[2]:
            if listed is None and self.lists_modules:
                raise InputError(f"no module follows its last layer, so leave out ',{named}'.")
            if ":" not in named and activation_named(named) is nn.LeakyReLU:
                self.needs(option("activation", f"{self.options.activation}:SLOPE"))
            at = max((n for n, m in enumerate(output, 1) if isinstance(m, nn.Linear)), default=0)
            output = [*output[:at], weightless(activation_named(named)), *output[at:]]
        elif listed is not None:
            self._check_is_head(listed, head)
            # Its noise came after that tanh, and here it would come before.
            distribution = distribution if head.discrete else None
        self.check_complete()
        network = trunk.network(output)
        return HookedMesaPolicy(
            network,
            head=head,
            encoder=encoder.encoder() if isinstance(encoder, Normalizer) else encoder,
            initial_state=first_state(network),
            critic=critic,
            distribution=distribution,
            info=PolicyInfo(format=self.format, notes=tuple(self.notes), **about),
        )
