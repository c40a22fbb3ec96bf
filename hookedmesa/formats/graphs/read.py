"""From a graph to a policy: which inputs and outputs are its action, value, memory and masks."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from hookedmesa.errors import InputError, option
from hookedmesa.formats.graphs import patterns
from hookedmesa.formats.graphs.budget import FilePass, check_limit, this_pass
from hookedmesa.formats.graphs.nodes import Node, Value, as_program, filled, sites_of, upstream
from hookedmesa.formats.graphs.ops import with_rows
from hookedmesa.formats.graphs.passes import GraphFile, Input, Trace, follow, one_row, with_shapes
from hookedmesa.formats.graphs.patterns import Ending, as_vector, ending_of
from hookedmesa.formats.normalizers import (
    Normalizer,
    given_normalizer,
    normalizer_request,
    statistics_beside,
)
from hookedmesa.formats.options import LoadOptions, head_named
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import ActionDistribution, Categorical, Gaussian
from hookedmesa.policy.encoder import DictEncoder, ObservationEncoder
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.sites import NORMALIZED
from hookedmesa.policy.trees import leaves
from hookedmesa.policy.wiring import InitialState

_RANDOM = ("noise", "sample", "draw")
_MOVING = ("reshape", "permute", "narrow", "cat")
_DIRECTIONS = {"in", "ins", "input", "out", "outs", "output", "next", "new", "prev", "0", "n"}
_ACTION_WORDS = ({"action", "actions", "act"}, {"mu", "mus", "mean", "loc"}, {"logits", "probs"})
_VALUE_WORDS = {"value", "values", "vf", "v", "critic"}
_SPREAD_WORDS = {"std", "stds", "logstd", "sigma", "sigmas", "var", "logvar", "scale", "entropy"}
_NO_ACTION_WORDS = {*_SPREAD_WORDS, "prob", "logp", "logprob", "logprobs", "neglogp", "shape"}
# The names that exporters make up.
_UNTOLD = re.compile(r"(output|out|linear|add|squeeze|view)?[\d._]*")
MAX_ENDS = 64
_MEMORY_WORDS = {"h", "c", "hx", "cx", "hidden", "cell", "state", "states", "memory", "history"}
_STATISTICS = {*_SPREAD_WORDS, "mean", "count", "rms", "norm", "normalizer"}
_FLAG = re.compile(r"episode_starts?|dones?|is_init|resets?|(not_done_)?masks?")
_OBSERVED_WORDS = {*_ACTION_WORDS[0], "goal", "command", "commands", "cmd", "target"}


@dataclass(frozen=True)
class _Roles:
    inputs: Mapping[str, Node]
    action: Node
    value: Node | None
    # For each input that is a memory, its next value.
    states: Mapping[Node, Node]
    # The outputs that are drawn at random.
    samples: tuple[Node, ...]
    notes: tuple[str, ...]
    masked: bool = False
    # One row of each memory that does not start from zeros, by its name.
    starts: Mapping[str, Tensor] = field(default_factory=dict)


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", name.lower()))


def _is_random(node: Node) -> bool:
    return any(each.op in _RANDOM for each in upstream([node]))


def _moved_from(node: Node) -> list[Node]:
    """The nodes whose numbers `node` only rearranges."""
    nodes = upstream([node])
    reached = {node}
    for each in reversed(nodes):
        reached.update(each.inputs if each in reached and each.op in _MOVING else ())
    return [each for each in nodes if each in reached and each.op not in _MOVING]


def _cell_states(ends: list[Node]) -> dict[Node, set[tuple[nn.Module, int]]]:
    """For each input that starts recurrent layers, which part of whose state it is."""
    slots: dict[Node, set[tuple[nn.Module, int]]] = {}
    for node in upstream(ends):
        if isinstance(node.layer, nn.RNNCellBase):
            for index, state in enumerate(node.inputs[1:]):
                for origin in _moved_from(state):
                    slots.setdefault(origin, set()).add((node.layer, index))
    return {node: found for node, found in slots.items() if node.op == "input"}


def _cell_results(output: Node) -> set[tuple[nn.Module | None, int]]:
    return {
        (node.inputs[0].layer, node.settings[0]) if node.op == "item" else (node.layer, 0)
        for node in _moved_from(output)
    }


def _pair_states(inputs: Mapping[str, Node], outputs: Mapping[str, Node]) -> dict[str, str]:
    """The output that is fed back to each input: by the layer they share, name, or order."""
    slots, pairs = _cell_states(list(outputs.values())), dict[str, str]()
    first = next(iter(inputs))

    def by_layer(given: str, result: str) -> bool:
        return slots.get(inputs[given]) == _cell_results(outputs[result])

    def by_name(given: str, result: str) -> bool:
        stems = [_words(name) - _DIRECTIONS for name in (given, result)]
        is_action = stems[0] & _ACTION_WORDS[0] or _words(given) <= {"obs", "input", "x"}
        return stems[0] == stems[1] and bool(stems[0]) and not is_action

    def by_order(given: str, result: str) -> bool:
        node, known = outputs[result], _VALUE_WORDS.union(_NO_ACTION_WORDS, *_ACTION_WORDS)
        fits = given != first and result != next(iter(outputs)) and not _words(result) & known
        computed = node.size > 1 and not _last_layer(node) and inputs[given] in upstream([node])
        # A past action or a goal may well have the size of a deviation or of an estimate.
        is_observed = _words(given) & _OBSERVED_WORDS and not _words(given) & _MEMORY_WORDS
        is_kept = not is_observed or node in upstream([next(iter(outputs.values()))])
        return fits and computed and is_kept and "mask" not in given.lower()

    for belong in (by_layer, by_name, by_order):
        for given, node in inputs.items():
            for result, output in outputs.items():
                free = given not in pairs and result not in pairs.values()
                if free and output.size == node.size and belong(given, result):
                    pairs[given] = result
    if lost := [name for name, node in inputs.items() if node in slots and name not in pairs]:
        raise InputError(f"its input {lost[0]} is a memory, but no output gives its next value.")
    return pairs


def _last_layer(node: Node) -> Node | None:
    """The Linear layer that gives `node`, perhaps before a scale and a shift."""
    while patterns.affine_of(node) is not None:
        node = patterns.computed_input(node) or node
    return node if isinstance(node.layer, nn.Linear) else None


def _labels(name: str, node: Node) -> set[str]:
    layer = _last_layer(node)
    return _words(name) | _words(layer.name if layer else "")


def _choose_action(outputs: Mapping[str, Node]) -> str:
    candidates = {
        name: node
        for name, node in outputs.items()
        if not _words(name) & _NO_ACTION_WORDS
        and not {"log", "probs"} <= _words(name)
        and not (node.size == 1 and _labels(name, node) & _VALUE_WORDS)
    } or dict(outputs)
    endings = {name: ending_of(node) for name, node in candidates.items()}
    named = ([name for name in candidates if _words(name) & each] for each in _ACTION_WORDS)
    if names := next(filter(None, named), None):
        names = [name for name in names if not _is_random(candidates[name])] or names
        if len({endings[name].output for name in names}) > 1:
            raise InputError(f"it has several actions ({', '.join(names)}), and not one.")
    first, *rest = names or candidates
    if not names and candidates[first].size == 1 and _last_layer(candidates[first]):
        # Some frameworks return the value first.
        unlike = [name for name in rest if endings[name].head or candidates[name].size > 1]
        if any(endings[name].output is not endings[first].output for name in unlike):
            raise InputError(
                f"it is not clear which of its outputs ({', '.join(outputs)}) is the action. "
                "Export the action alone, or name it 'actions'."
            )
    # Logits or a mean may come before the action that is made of them.
    alike = [name for name in (first, *rest) if endings[name].output is endings[first].output]
    return next((name for name in alike if endings[name].head), first)


def _choose_value(outputs: Mapping[str, Node], action: Node) -> str:
    scalars = {name: n for name, n in outputs.items() if n.size == 1 and not _is_random(n)}
    labelled = [name for name, node in scalars.items() if _labels(name, node) & _VALUE_WORDS]
    # Beside a single action, an unnamed number could as well be its deviation.
    is_unlike_action = ending_of(action).output.size > 1 or len(outputs) == 2
    unlabelled = [
        name
        for name, node in scalars.items()
        if is_unlike_action and _last_layer(node) and _UNTOLD.fullmatch(name)
        if not _labels(name, node) & _SPREAD_WORDS
    ]
    found = labelled or unlabelled
    return found[0] if len(found) == 1 else ""


def _roles_of(trace: Trace) -> _Roles:
    written = trace.written
    inputs = {name: node for name, node in trace.inputs.items() if name not in written}
    outputs = {name: each.node for name, each in trace.outputs.items() if not each.node.is_constant}
    pairs = _pair_states(inputs, outputs)
    others = {name: node for name, node in outputs.items() if name not in pairs.values()}
    if not others:
        raise InputError("none of its outputs is an action computed from an observation.")
    name = _choose_action(others)
    action = others.pop(name)
    value = _choose_value(others, action)
    states = {inputs[given]: outputs[result] for given, result in pairs.items()}
    states |= {trace.inputs[buffer]: new.node for buffer, (_, new) in written.items()}
    notes = []
    if _is_random(action):
        notes.append(f"Its output {name} is sampled, so the most likely action is taken instead.")
    elif others and not _words(name) & _ACTION_WORDS[0]:
        also = f", and {value} the value" if value else ""
        notes.append(f"Its output {name} is the action{also}.")
    samples = tuple(filter(_is_random, (action, *others.values())))
    return _Roles(trace.inputs, action, others.get(value), states, samples, tuple(notes))


def _is_action_mask(mask: Node, roles: _Roles) -> bool:
    """Whether allowing one action of each group makes the graph choose that one."""
    ending, nodes = ending_of(roles.action), list(roles.inputs.values())
    behind = upstream([ending.output, *filter(None, [roles.value]), *roles.states.values()])
    if "mask" not in mask.name.lower() or mask.size != ending.output.size or mask.size < 2:
        return False
    if any(node.op == "noise" or (node.layer and mask in upstream([node])) for node in behind):
        return False
    sizes = (ending.head and ending.head.sizes) or [mask.size]
    for choice in (0, -1):
        allowed = [torch.arange(size) == range(size)[choice] for size in sizes]
        given = torch.cat(allowed).float().reshape(1, *mask.shape)
        rows = [given if node is mask else node.example for node in nodes]
        scores = as_program(nodes, ending.output)(*rows)[0].split(sizes)
        if not all(
            (group[ok] > group[~ok] + 50).all() for group, ok in zip(scores, allowed, strict=True)
        ):
            return False
    return True


def _flag_at_start(flag: Node, roles: _Roles, starts: Mapping[str, Tensor]) -> tuple[int, bool]:
    """Its value at an episode's first step, and whether that does more than clear the memory."""
    random, nodes = torch.Generator().manual_seed(0), list(roles.inputs.values())
    later = {node: torch.rand(1, *node.shape, generator=random) for node in nodes}
    start = later | {node: starts.get(node.name, node.example) for node in roles.states}
    ends = [ending_of(roles.action).output, *roles.states.values()]
    net = as_program(nodes, filled((), 0).node, [end for end in ends if not _is_random(end)])

    def alike(*calls: tuple[dict[Node, Tensor], int]) -> bool:
        results = (net(*(rows | {flag: flag.example + n}).values()) for rows, n in calls)
        return all(map(torch.allclose, *map(leaves, results)))

    # Some frameworks' masks are 1 where others' are 0, so the name only settles a doubt.
    forgetting = [n for n in (0, 1) if alike((start, n), (later, n))]
    first = forgetting[0] if len(forgetting) == 1 else int("mask" not in flag.name)
    return first, not alike((start, 0), (start, 1))


def _read_roles(file: GraphFile) -> _Roles:
    trace = follow(file)
    most = max(len(file.inputs), len(trace.outputs), len(trace.written))
    check_limit(most, MAX_ENDS, "inputs, outputs or memories")
    # Each buffer that the file changes becomes an input.
    starts = {}
    for name, (old, new) in trace.written.items():
        if old.node.size != new.node.size:
            raise InputError(f"its buffer {name} changes size from one step to the next.")
        file = replace(file, inputs=[*file.inputs, Input(name, old.shape, old.dtype)])
        # A recurrent state is saved as the last step left it, which is not how an episode starts.
        if name in file.reset or not _words(name) & _MEMORY_WORDS or _words(name) & _STATISTICS:
            starts[name] = old.tensor.float().reshape(1, *one_row(old.shape))
    roles = _roles_of(follow(file) if trace.written else trace)
    fixed, masked, lowered = {}, False, {}
    for each in file.inputs[1:]:
        node = roles.inputs[each.name]
        if _is_action_mask(node, roles):
            fixed[each.name], masked = filled(each.shape or (), 1, each.dtype), True
        elif roles.states and node.size == 1 and _FLAG.fullmatch(each.name):
            first, matters = _flag_at_start(node, roles, starts)
            within = filled(each.shape or (), 1 - first, each.dtype)
            if matters:
                starts[each.name], lowered[each.name] = node.example + first, within.node
            else:
                fixed[each.name] = within
    if fixed:
        roles = _roles_of(follow(file, fixed))
    states = {**roles.states, **{roles.inputs[name]: node for name, node in lowered.items()}}
    return replace(roles, masked=masked, starts=starts, states=states)


# The site that holds each node's value.
Sites = dict[Node, str]


class _Network:
    """The actor or the critic: an output, and the memories that it reads with their next values."""

    def __init__(self, output: Node, roles: _Roles, stops: Sequence[Node] = ()) -> None:
        self.output, self.states, self.starts = output, dict[Node, Node](), roles.starts
        self.nodes = upstream([output], stops)
        while new := [n for n in self.nodes if n in roles.states and n not in self.states]:
            for state in new:
                following = Value(as_vector(roles.states[state]), state.shape)
                self.states[state] = with_rows([following.laid_out(state.shape), state])[0]
            self.nodes = upstream(self.ends, stops)
        self.observations = [n for n in self.nodes if n.op == "input" and n not in self.states]

    @property
    def ends(self) -> list[Node]:
        return [self.output, *self.states.values()]

    def initial_state(self) -> InitialState | None:
        rows = [self.starts.get(node.name, node.example)[0] for node in self.states]
        if not rows:
            return None
        return lambda batch: tuple(row.expand(batch, *row.shape).clone() for row in rows)

    def build(self, given: Sequence[Node], keyed: bool) -> tuple[nn.Module, Sites]:
        nodes = upstream(self.ends, given)
        for node in nodes:
            if node.op == "clamp":
                patterns.clamp_as_activation(node, given)
        if len(given) == 1 and not keyed and (chain := patterns.as_chain(given[0], nodes)):
            return chain
        net = as_program([*given, *self.states], self.output, list(self.states.values()))
        return net, sites_of(net, nodes)


def _encoder(
    given: Node, end: Node, found: Normalizer, nodes: Sequence[Node], is_index: bool
) -> tuple[Node, ObservationEncoder]:
    """The node that stands for the normalised input, and what normalises it."""
    shape = end.shape if len(end.shape) == 1 else given.shape
    convolved = [node.inputs[0] for node in nodes if isinstance(node.layer, nn.Conv2d)]
    convolved += [node.inputs[0] for node in convolved if node.op == "reshape"]
    is_image = len(shape) == 3 and end in convolved
    if end.shape != shape:
        end.op, end.inputs, end.settings, end.layer = "reshape", (given,), end.shape, None
        end = given
    raw_shape = () if is_index else None if shape == given.shape else given.shape
    encoder = ObservationEncoder(
        shape, found.mean, found.std, found.clip, None, raw_shape, is_image
    )
    return end, encoder


def _encoders(
    actor: _Network, ends: Sequence[Node], file: GraphFile, path: Path, options: LoadOptions
) -> tuple[dict[Node, tuple[str, ObservationEncoder]], tuple[str, ...]]:
    nodes, users = upstream(ends), defaultdict[Node, set[Node | None]](set)
    for user, inputs in [(None, ends), *((node, node.inputs) for node in nodes)]:
        for each in inputs:
            users[each].add(user)
    observed = {node.name: node for node in actor.observations}
    encoders, notes = {}, dict[str, None]()
    for declared in file.inputs:
        if (given := observed.get(declared.name)) is None:
            continue
        end, found = patterns.take_normalizer(given, users)
        if found.mean is not None:
            options.refuse("normalizer")
        elif len(actor.observations) > 1 and options.normalizer not in (None, "none"):
            raise InputError(f"it has several inputs, and {option('normalizer')} fits only one.")
        elif options.normalizer is not None:
            found = given_normalizer(options) or found
        elif not file.has_head and (evidence := statistics_beside(path, set(given.shape[-1:]))):
            raise InputError(f"no normaliser was found in it. Pass {normalizer_request(evidence)}.")
        is_index = declared.shape == (1,) and not declared.dtype.is_floating_point
        start, encoder = _encoder(given, end, found, nodes, is_index)
        encoders[start] = (declared.name, encoder)
        notes |= dict.fromkeys(found.notes)
    return encoders, tuple(notes)


def _critic(
    value: Node, roles: _Roles, actor: _Network, given: list[Node], sites: Sites, keyed: bool
) -> Branch | None:
    """None if the value needs an input or a memory that the actor has no site for."""
    critic = _Network(value, roles, [*given, *sites])
    if critic.observations or critic.states.keys() & actor.states.keys():
        return None
    used = dict.fromkeys([value, *(each for node in critic.nodes for each in node.inputs)])
    shared = {node: sites.get(node, NORMALIZED) for node in used if node in given or node in sites}
    reads = list(dict.fromkeys(shared.values()))
    if not reads:
        return None
    holds = {site: [node] for node, site in shared.items()} | {NORMALIZED: given}
    inputs = [node for site in reads for node in holds[site]]
    net, _ = critic.build(inputs, NORMALIZED in reads and keyed)
    return Branch(net, reads, critic.initial_state())


def _head(ending: Ending, masked: bool, options: LoadOptions) -> ActionHead:
    if ending.head is None and not masked:
        return head_named(options.head or "identity")
    options.refuse("head")
    own = ending.head or ActionHead("argmax")
    return ActionHead("argmax", sizes=own.sizes, masked=True) if masked else own


def _distribution(ending: Ending, samples: Sequence[Node]) -> ActionDistribution | None:
    for drawn in (ending, *map(ending_of, samples)):
        if drawn.output is ending.output and str(drawn.head) == str(ending.head):
            if drawn.logits:
                return Categorical()
            if drawn.log_std is not None and drawn.log_std.isfinite().all():
                return Gaussian(drawn.log_std)
    return None


def _to_policy(file: GraphFile, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    roles = _read_roles(file)
    ending = ending_of(roles.action)
    is_stated = options.head is not None or file.has_head
    if ending.assumed and is_stated:
        ending = Ending(as_vector(roles.action))
    actor = _Network(ending.output, roles)
    if any(map(_is_random, actor.ends)):
        raise InputError(
            "its action depends on random numbers, and it has no output for the most likely one. "
            "Export it with deterministic actions."
        )
    if not actor.observations or not any(node.layer for node in actor.nodes):
        raise InputError("its action is not computed from an observation by any layer.")
    value = roles.value and as_vector(roles.value)
    ends = actor.ends + ([] if value is None else _Network(value, roles).ends)
    encoders, notes = _encoders(actor, ends, file, path, options)
    given = list(encoders)
    keyed = len(given) > 1 or file.takes_dict
    net, sites = actor.build(given, keyed)
    critic = None if value is None else _critic(value, roles, actor, given, sites, keyed)
    notes += (*roles.notes, *file.notes)
    if ending.assumed:
        notes += (
            "It ends in a softmax, so its action is the most likely one. For the probabilities "
            f"themselves, pass {option('head', 'identity')}.",
        )
    if value and not critic:
        notes += ("Its value reads inputs that its action does not, so it has no critic here.",)
    parts, head = dict(encoders.values()), _head(ending, roles.masked, options)
    unstated = head.kind == "identity" and not is_stated
    return HookedMesaPolicy(
        net,
        head=head,
        initial_state=actor.initial_state(),
        critic=critic,
        distribution=_distribution(ending, roles.samples),
        encoder=DictEncoder(parts) if keyed else next(iter(parts.values())),
        info=PolicyInfo(format=file.kind, notes=notes, head_unstated=unstated),
    )


def read_graph(
    parse: Callable[[], GraphFile], path: Path, options: LoadOptions
) -> HookedMesaPolicy:
    """Parsing the file counts toward its limits too."""
    options.refuse("activation", "module")
    token = this_pass.set(FilePass())
    try:
        return _to_policy(with_shapes(parse(), options), path, options)
    finally:
        this_pass.reset(token)
