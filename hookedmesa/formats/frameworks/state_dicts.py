"""A state dict of no framework: a Sequential's, that of a class whose layers can run in only one
order, or that of a class that the user names."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise

from torch import Tensor, nn

from hookedmesa import user_code
from hookedmesa.errors import InputError, option
from hookedmesa.formats.frameworks.checkpoint import PLAIN, Checkpoint
from hookedmesa.formats.layers import (
    Activation,
    State,
    StateDict,
    UnknownLayoutError,
    awaits_activation,
    ends,
    is_bystander,
    is_network,
    linear_layers,
    parts_in,
    weightless,
)
from hookedmesa.formats.networks import Trunk
from hookedmesa.formats.normalizers import input_widths, named_values
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import Categorical, Gaussian
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.wrapping import check_finite

_LOG_STD = r"(\w+\.)*(\w+_)?log_?std(_param(eter)?)?"
MAX_PARTS = 64
_ACTION_NOISE = r"(\w+\.)*(?!obs|state|input|running)(\w+_)?(log_?)?std(_\w+)?"
_ACTION_SCALING = r"act(ion)?s?_(mean|scale|bias|shift|offset|stats|normali)"
_CRITIC = re.compile(r"critic|(?<![a-z])(value|val|vf|v)(?![a-z])", re.IGNORECASE)
_SPREAD = re.compile(r"std|sigma|(?<![a-z])(log_?)?var", re.IGNORECASE)
_ACTOR = re.compile(r"actor|policy|action|logits|(?<![a-z])(pi|mu|mean)(?![a-z])", re.IGNORECASE)
# Layers that are no link of a plain chain, though their shapes may fit one.
_BRANCHING = re.compile(
    r"adv|target|skip|resid|shortcut|block|gate|att(n|ention)|emb|(?<![a-z])(res|old)(?![a-z])",
    re.IGNORECASE,
)


@dataclass(frozen=True, eq=False)
class _Link:
    """A Linear layer, a ModuleList or a Sequential, up to its last weights.

    Attributes:
        after: The name that a module after those would have within it.
        closed: Whether it is a Sequential that is shown to have no such module.
    """

    name: str
    modules: list[nn.Module]
    inputs: int
    outputs: int
    after: str = ""
    closed: bool = False

    def follows(self, other: "_Link") -> bool:
        """Whether its number says so, as fc2 follows fc1."""
        ours, theirs = (re.fullmatch(r"(\D*)(\d{1,4})(\D*)", p.name) for p in (self, other))
        if not ours or not theirs or ours.group(1, 3) != theirs.group(1, 3):
            return False
        return int(ours[2]) > int(theirs[2])


def _parts(file: Checkpoint, state: StateDict, activation: Activation) -> list[_Link]:
    """It takes every tensor out of `state`."""
    keys: dict[str, list[str]] = {}
    for key in state.tensors():
        found = re.fullmatch(r"(?:(.*?)\.)??((?:\d+\.)?[^.]+)", key)
        if found is None or _BRANCHING.search(key):
            raise UnknownLayoutError(f"it does not say where {key} goes.")
        keys.setdefault(found[1] or "", []).append(found[2])
    if len(keys) > MAX_PARTS:
        raise UnknownLayoutError(f"it has more than the limit of {MAX_PARTS} named layers.")
    # Code that keeps activations as numbered modules is not taken to have others in `forward`.
    has_positions = bool(state.without_weights(r"(.*\.)?\d+"))
    parts = []
    for name, own in keys.items():
        prefix = name and f"{name}."
        if {"weight"} <= set(own) <= {"weight", "bias"} and state[f"{prefix}weight"].ndim == 2:
            layer = state.linear(name)
            parts.append(_Link(name, [layer], layer.in_features, layer.out_features))
            continue
        if not all(re.match(r"\d+\.", key) for key in own):
            raise UnknownLayoutError(f"its {name or own[0]} is not a Linear layer.")
        inside = StateDict({prefix + key: state.pop(prefix + key) for key in own})
        modules = inside.layers(prefix, activation)
        if not linear_layers(modules):
            raise UnknownLayoutError(f"it does not say where {name or 'its layer'} goes.")
        state.account_for(*(f"{prefix}{index}" for index in range(len(modules))))
        after = f"{prefix}{len(modules)}"
        continued = after in state.without_weights()
        # Numbers without gaps are those of a ModuleList, whose activations are in `forward`.
        is_list = bool(name) and len(linear_layers(modules)) == len(modules) and not continued
        is_list = is_list and not name.endswith("_container")
        if is_list and has_positions and len(modules) > 1:
            raise UnknownLayoutError(f"it does not say what lies between the layers of {name}.")
        if is_list:
            modules = [each for layer in modules for each in (layer, weightless(activation))][:-1]
        closed = file.lists_modules and not continued and (has_positions or not is_list)
        parts.append(_Link(name, modules, *ends(modules), after, closed))
    return parts


def _only_order(parts: list[_Link]) -> list[_Link] | None:
    """None unless widths and numbers leave exactly one way to run them all in a row."""
    earlier = {part: set(filter(part.follows, parts)) for part in parts}
    orders: list[list[_Link]] = [[]]
    for _ in parts:
        orders = [
            [*order, part]
            for order in orders
            for part in parts
            if part not in order and (not order or order[-1].outputs == part.inputs)
            if earlier[part].issubset(order)
        ]
        if len(orders) > MAX_PARTS:
            return None
    if len(orders) != 1 or not parts:
        return None
    [order] = orders
    # With as many actions as observations, a second network would seem to continue the first.
    restarts = any(a.outputs == order[0].inputs < b.outputs for a, b in pairwise(order))
    return None if restarts else order


def _joined(order: list[_Link], activation: Activation) -> list[nn.Module]:
    modules: list[nn.Module] = []
    for part in order[:-1]:
        modules += part.modules
        if awaits_activation(part.modules):
            if part.closed and activation is not nn.Identity:
                raise UnknownLayoutError(
                    f"{part.name} ends without an activation, and its class may add one or not."
                )
            modules.append(weightless(activation))
    return [*modules, *order[-1].modules]


def _critic(parts: list[_Link], actor: list[_Link], activation: Activation) -> Branch | None:
    order = _only_order(parts)
    if order is None or order[-1].outputs != 1 or any(part.closed for part in order[:-1]):
        return None
    layers, shared = _joined(order, activation), [p for p in actor if not _ACTOR.search(p.name)]
    reads_observations = order[0].inputs == actor[0].inputs
    reads_trunk = bool(shared) and shared == actor[:-1] and order[0].inputs == actor[-1].inputs
    if reads_observations == reads_trunk:
        return None
    before = _joined(actor, activation)[: -len(actor[-1].modules)] if reads_trunk else []
    return Trunk(before).shared_by(*layers)


def chain_of(
    file: Checkpoint, state: StateDict, activation: Activation
) -> tuple[list[nn.Module], Branch | None, str]:
    """The actor in a state dict, any critic, and the name of a module that would end the actor.

    A critic's layers, and those that give a deviation, are told by their names. Modules without
    weights that have no place in the chain stay in `state`.
    """
    parts = _parts(file, state, activation)
    critics = [part for part in parts if _CRITIC.search(part.name.replace("actor_critic", ""))]
    acting = [part for part in parts if part not in critics and not _SPREAD.search(part.name)]
    order = _only_order(acting)
    # A layer is set aside only beside one whose name says that it gives the action.
    if order is None or (acting != parts and not _ACTOR.search(order[-1].name)):
        critics, order = [], None if len(parts) > 1 and _has_two_ends(parts) else _only_order(parts)
    if order is None:
        names = ", ".join(part.name for part in parts[:8])
        raise UnknownLayoutError(f"its layers ({names}) do not show one order in which they run.")
    for part in parts:
        followed = part in order[:-1] or (part in critics and part.outputs > 1)
        if (followed and awaits_activation(part.modules)) or part not in (*order, *critics):
            state.account_for(part.after)
    return _joined(order, activation), _critic(critics, order, activation), order[-1].after


def _has_two_ends(parts: list[_Link]) -> bool:
    """Whether names show a critic or a deviation that no actor's name tells apart."""
    return any(_SPREAD.search(p.name) for p in parts) or (
        any(_CRITIC.search(p.name) for p in parts)
        and any(_ACTOR.search(p.name) for p in parts[:-1])
    )


def read(file: Checkpoint) -> HookedMesaPolicy:
    if not file.state:
        names = ", ".join(name for name, value in file.saved.items() if is_network(value))
        raise UnknownLayoutError(f"it holds several networks ({names}), and any of them may act.")
    named = [value for name, value in named_values(file.saved, 1) if name == "activation"]
    activation = file.choose_activation(named[0] if named and isinstance(named[0], str) else None)
    spreads = [file.state.pop(key) for key in list(file.state) if re.fullmatch(_LOG_STD, key)]
    # A class does what it likes with its last layer. A bare Sequential has no code to do so.
    unstated = not (file.options.head or file.entry or file.state.has(r"\D"))
    head = ActionHead() if unstated else file.any_head()
    names_last = "," in (file.options.activation or "")
    if unstated and not names_last:
        file.notes.append(
            f"The last Linear's output is the action. {option('head', 'NAME')} adds tanh, clip or "
            "argmax, if the code around the network did."
        )
    for name, value in file.saved.items():
        is_unit = isinstance(value, int | float) and value == ("scale" in name)
        if re.match(_ACTION_SCALING, name) and head.kind in ("identity", "clip") and not is_unit:
            raise UnknownLayoutError(f"its entry {name} may rescale the actions.")
    layers, critic, file.ending = chain_of(file, file.state, activation)
    # gSDE has a deviation for each hidden unit.
    is_sde = any(spread.ndim == 2 and len(spread) > 1 for spread in spreads)
    if is_sde and file.ending.endswith("mu.1") and not names_last:
        clipped = option("activation", f"{file.options.activation or 'NAME'},hardtanh:-2:2")
        file.needs(f"{clipped} (a gSDE actor clips its mean at clip_mean, which is 2 by default)")
    # With tanh, the file does not say whether noise comes before it or after.
    noisy = len(spreads) == 1 and head.kind in ("identity", "clip") and not is_sde
    # Outputs may be Q-values, whose softmax is not how the agent explored.
    has_logits = head.discrete and critic is not None
    noise = Gaussian(spreads[0]) if noisy else Categorical() if has_logits else None
    trunk, statistics = Trunk(layers[:-1]), file.normalizer()
    return file.policy(trunk, layers[-1:], head, statistics, critic, noise, head_unstated=unstated)


def _prefixes(state: State, keys: list[str]) -> list[str]:
    """Those under which `state` has all of `keys`."""
    starts = [key.removesuffix(keys[0]) for key in state if f".{key}".endswith(f".{keys[0]}")]
    found = [start for start in starts if all(start + key in state for key in keys)]
    return [""] if "" in found else [start for start in found if not is_bystander(start)]


def _choose_entry(file: Checkpoint, keys: list[str]) -> None:
    """Of several networks, the class's keys show which one is meant."""
    names = [name for name, value in file.saved.items() if is_network(value)]
    fitting = [
        name
        for name in names
        if not is_bystander(name) and _prefixes(parts_in(file.saved[name]), keys)
    ]
    if not _prefixes(file.state, keys) and len(fitting) == 1:
        file.state = file.take_entry(fitting[0])
        file.input_widths = input_widths(file.state)
    elif not file.state:
        raise InputError(f"it holds {', '.join(names)}. Save the one that acts by itself.")
    # The class is the whole policy, so other networks play no part.
    file.saved = {name: value for name, value in file.saved.items() if name not in names}


def _fill(net: nn.Module, file: Checkpoint) -> None:
    held, name = net.state_dict(keep_vars=True), type(net).__name__
    keys = [key for key in held if isinstance(held[key], Tensor)]
    own = parts_in({key: held[key] for key in keys})
    if not own:
        raise InputError(f"{name} has no weights to load.")
    _choose_entry(file, list(own))
    file.state.account_for(*file.state.without_weights())
    prefixes = _prefixes(file.state, list(own))
    if len(prefixes) > 1:
        raise InputError(f"{name} fits both {prefixes[0]}* and {prefixes[1]}*. Give their parent.")
    if not prefixes:
        absent = next(key for key in own if key not in file.state)
        raise InputError(f"{name} has {absent}, and the file has {', '.join([*file.state][:4])}.")
    state = file.state.take(prefixes[0])
    for key in [*(prefixes[0] + key for key in state if key not in own), *file.state]:
        if not is_bystander(key) and not re.fullmatch(_ACTION_NOISE, key):
            raise InputError(f"it has {key}, and {name} has no place for that.")
    file.state.clear()
    for key, tensor in own.items():
        if not nn.parameter.is_lazy(tensor) and tensor.shape != state[key].shape:
            raise InputError(
                f"its {key} has shape {tuple(state[key].shape)}, and that of {name} has "
                f"{tuple(tensor.shape)}."
            )
    extra = {key: file.saved[prefixes[0] + key] for key in held if key not in keys}
    with user_code.running(f"Loading the weights into {name}"):
        net.load_state_dict(dict(zip(keys, map(state.get, own), strict=True)) | extra)


def into_own_class(file: Checkpoint) -> HookedMesaPolicy:
    """The class may come wrapped in a HookedMesaPolicy, which then says all the rest."""
    if file.options.activation is not None:
        raise InputError(f"the class has its activations, so {option('activation')} is not used.")
    made = file.options.build_module()
    if isinstance(made, HookedMesaPolicy):
        file.options.refuse("head", "normalizer", "obs_shape")
        _fill(made.net, file)
        check_finite(made)
        made.info = replace(made.info, format=PLAIN)
        return made
    _fill(made, file)
    head, statistics = file.any_head(), file.normalizer()
    file.check_complete()
    info = PolicyInfo(format=PLAIN, notes=tuple(file.notes))
    encoder = statistics.encoder(file.options.observation_shape())
    return HookedMesaPolicy(made, head=head, encoder=encoder, info=info)
