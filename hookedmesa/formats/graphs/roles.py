"""Which of a graph's inputs and outputs are its action, value, memory, masks and episode flags."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs.budget import check_limit
from hookedmesa.formats.graphs.nodes import Node, as_program, filled, upstream
from hookedmesa.formats.graphs.passes import GraphFile, Input, Trace, follow
from hookedmesa.formats.graphs.patterns import affine_of, computed_input, ending_of

RANDOM = ("noise", "sample", "draw")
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
# The value of each within an episode. The memory is set back between episodes anyway.
_FLAGS = {r"episode_starts?|dones?|is_init|resets?": 0, r"(not_done_)?masks?": 1}


@dataclass(frozen=True)
class Roles:
    inputs: Mapping[str, Node]
    action: Node
    value: Node | None
    # For each input that is a memory, its next value.
    states: Mapping[Node, Node]
    # The outputs that are drawn at random.
    samples: tuple[Node, ...]
    notes: tuple[str, ...]
    masked: bool = False
    # The first value of each memory that does not start from zeros.
    starts: Mapping[Node, Tensor] = field(default_factory=dict)


def words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", name.lower()))


def is_random(node: Node) -> bool:
    return any(each.op in RANDOM for each in upstream([node]))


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
        stems = [words(name) - _DIRECTIONS for name in (given, result)]
        is_action = stems[0] & _ACTION_WORDS[0] or words(given) <= {"obs", "input", "x"}
        return stems[0] == stems[1] and bool(stems[0]) and not is_action

    def by_order(given: str, result: str) -> bool:
        node, known = outputs[result], _VALUE_WORDS.union(_NO_ACTION_WORDS, *_ACTION_WORDS)
        fits = given != first and result != next(iter(outputs)) and not words(result) & known
        computed = node.size > 1 and not _last_layer(node) and inputs[given] in upstream([node])
        return fits and computed and "mask" not in given.lower()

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
    while affine_of(node) is not None:
        node = computed_input(node) or node
    return node if isinstance(node.layer, nn.Linear) else None


def _labels(name: str, node: Node) -> set[str]:
    layer = _last_layer(node)
    return words(name) | words(layer.name if layer else "")


def _choose_action(outputs: Mapping[str, Node]) -> str:
    candidates = {
        name: node
        for name, node in outputs.items()
        if not words(name) & _NO_ACTION_WORDS
        and not {"log", "probs"} <= words(name)
        and not (node.size == 1 and _labels(name, node) & _VALUE_WORDS)
    } or dict(outputs)
    endings = {name: ending_of(node) for name, node in candidates.items()}
    named = ([name for name in candidates if words(name) & each] for each in _ACTION_WORDS)
    if names := next(filter(None, named), None):
        names = [name for name in names if not is_random(candidates[name])] or names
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
    scalars = {name: n for name, n in outputs.items() if n.size == 1 and not is_random(n)}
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


def _roles_of(trace: Trace) -> Roles:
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
    if is_random(action):
        notes.append(f"Its output {name} is sampled, so the most likely action is taken instead.")
    elif others and not words(name) & _ACTION_WORDS[0]:
        also = f", and {value} the value" if value else ""
        notes.append(f"Its output {name} is the action{also}.")
    samples = tuple(filter(is_random, (action, *others.values())))
    return Roles(trace.inputs, action, others.get(value), states, samples, tuple(notes))


def _is_action_mask(mask: Node, roles: Roles) -> bool:
    """Whether allowing one action of each group makes the graph choose that one."""
    ending, nodes = ending_of(roles.action), list(roles.inputs.values())
    behind = upstream([ending.output])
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


def read_roles(file: GraphFile) -> Roles:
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
        if name in file.reset or not words(name) & _MEMORY_WORDS:
            starts[name] = old.tensor
    roles = _roles_of(follow(file) if trace.written else trace)
    fixed, masked = {}, False
    for each in file.inputs[1:]:
        node = roles.inputs[each.name]
        if _is_action_mask(node, roles):
            fixed[each.name], masked = filled(each.shape or (), 1, each.dtype), True
        for pattern, value in _FLAGS.items():
            if roles.states and node.size == 1 and re.fullmatch(pattern, each.name):
                fixed[each.name] = filled(each.shape or (), value, each.dtype)
    if fixed:
        roles = _roles_of(follow(file, fixed))
    by_node = {roles.inputs[name]: value for name, value in starts.items()}
    return replace(roles, masked=masked, starts=by_node)
