"""From a file that holds a graph to a policy."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from hookedmesa.errors import InputError, option
from hookedmesa.formats.archives import ZIP_MAGIC, open_zip
from hookedmesa.formats.graphs import patterns
from hookedmesa.formats.graphs.budget import FilePass, this_pass
from hookedmesa.formats.graphs.exported_program import GRAPH, exported_file
from hookedmesa.formats.graphs.nodes import Node, Value, as_program, sites_of, upstream
from hookedmesa.formats.graphs.onnx_graph import onnx_file
from hookedmesa.formats.graphs.ops import with_rows
from hookedmesa.formats.graphs.passes import GraphFile, with_shapes
from hookedmesa.formats.graphs.patterns import Ending, as_vector, ending_of, take_normalizer
from hookedmesa.formats.graphs.roles import RANDOM, Roles, read_roles
from hookedmesa.formats.graphs.torchscript import torchscript_file
from hookedmesa.formats.normalizers import (
    Normalizer,
    given_normalizer,
    normalizer_request,
    statistics_beside,
)
from hookedmesa.formats.options import LoadOptions
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.distributions import ActionDistribution, Categorical, Gaussian
from hookedmesa.policy.encoder import DictEncoder, ObservationEncoder
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.memory import InitialState
from hookedmesa.policy.sites import NORMALIZED

# The site that holds each node's value.
Sites = dict[Node, str]


class _Network:
    """The actor or the critic: an output, and the memories that it reads with their next values."""

    def __init__(self, output: Node, roles: Roles, stops: Sequence[Node] = ()) -> None:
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
        rows = [self.starts.get(node, node.example).reshape(node.shape) for node in self.states]
        if not rows:
            return None
        return lambda batch: tuple(row.float().expand(batch, *row.shape).clone() for row in rows)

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
    actor: _Network,
    ends: Sequence[Node],
    roles: Roles,
    file: GraphFile,
    path: Path,
    options: LoadOptions,
) -> tuple[dict[Node, tuple[str, ObservationEncoder]], tuple[str, ...]]:
    nodes, users = upstream(ends), defaultdict[Node, set[Node | None]](set)
    for user, inputs in [(None, ends), *((node, node.inputs) for node in nodes)]:
        for each in inputs:
            users[each].add(user)
    declared = {each.name: each for each in file.inputs}
    encoders, notes = {}, dict[str, None]()
    for name, given in roles.inputs.items():
        if given not in actor.observations:
            continue
        end, found = take_normalizer(given, users)
        if found.mean is not None:
            options.refuse("normalizer")
        elif len(actor.observations) > 1 and options.normalizer not in (None, "none"):
            raise InputError(f"it has several inputs, and {option('normalizer')} fits only one.")
        elif options.normalizer is not None:
            found = given_normalizer(options) or found
        elif not file.has_head and (evidence := statistics_beside(path, set(given.shape[-1:]))):
            raise InputError(f"no normaliser was found in it. Pass {normalizer_request(evidence)}.")
        is_index = declared[name].shape == (1,) and not declared[name].dtype.is_floating_point
        start, encoder = _encoder(given, end, found, nodes, is_index)
        encoders[start] = (name, encoder)
        notes |= dict.fromkeys(found.notes)
    return encoders, tuple(notes)


def _critic(
    value: Node, roles: Roles, actor: _Network, given: list[Node], sites: Sites, keyed: bool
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
    if ending.head is not None or masked:
        options.refuse("head")
    if masked:
        sizes = None if ending.head is None else ending.head.sizes
        return ActionHead("argmax", sizes=sizes, masked=True)
    return ending.head or ActionHead(options.head or "identity")


def _distribution(ending: Ending, samples: Sequence[Node]) -> ActionDistribution | None:
    for drawn in (ending, *map(ending_of, samples)):
        if drawn.output is ending.output and str(drawn.head) == str(ending.head):
            if drawn.logits:
                return Categorical()
            if drawn.log_std is not None and drawn.log_std.isfinite().all():
                return Gaussian(drawn.log_std)
    return None


def _to_policy(file: GraphFile, path: Path, options: LoadOptions) -> HookedMesaPolicy:
    roles = read_roles(file)
    ending = ending_of(roles.action)
    is_stated = options.head is not None or file.has_head
    if ending.assumed and is_stated:
        ending = Ending(as_vector(roles.action))
    actor = _Network(ending.output, roles)
    if any(node.op in RANDOM for node in actor.nodes):
        raise InputError(
            "its action depends on random numbers, and it has no output for the most likely one. "
            "Export it with deterministic actions."
        )
    if not actor.observations or not any(node.layer for node in actor.nodes):
        raise InputError("its action is not computed from an observation by any layer.")
    value = roles.value and as_vector(roles.value)
    ends = actor.ends + ([] if value is None else _Network(value, roles).ends)
    encoders, notes = _encoders(actor, ends, roles, file, path, options)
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


def _graph_file(content: bytes, path: Path) -> GraphFile | None:
    if content.startswith(ZIP_MAGIC):
        archive = open_zip(content)
        names = archive.namelist()
        root = names[0].partition("/")[0]
        if f"{root}/constants.pkl" in names:
            return torchscript_file(archive, root)
        if f"{root}/{GRAPH}" in names and f"{root}/data/weights/model.pt" not in names:
            return exported_file(archive, root)
        if f"{root}/{GRAPH}" in names or "serialized_exported_program.json" in names:
            raise InputError(
                "it is a .pt2 file with pickled weights. Export it with a newer torch."
            )
    # TensorFlow's SavedModel begins alike, with the version 1.
    is_onnx = content.startswith(b"\x08") and content[1:2] != b"\x01"
    is_onnx = is_onnx and content[4:9] != b"\0\0\0\0{"
    return onnx_file(content, path) if is_onnx else None


def read_graph(content: bytes, path: Path, options: LoadOptions) -> HookedMesaPolicy | None:
    """None if the file is no graph."""
    token = this_pass.set(FilePass())
    try:
        if (file := _graph_file(content, path)) is None:
            return None
        options.refuse("activation")
        return _to_policy(with_shapes(file, options), path, options)
    finally:
        this_pass.reset(token)
