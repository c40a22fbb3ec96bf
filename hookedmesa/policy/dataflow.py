"""What is computed from what: a network's hidden layers, its cuts, and sites that feed nothing."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from hookedmesa.policy.layers import CONVOLUTIONS, NOT_ACTIVATIONS, is_mlp, is_weighted
from hookedmesa.policy.trees import Tree, leaves, mapped
from hookedmesa.policy.wiring import Forward, Wiring, keeping

STEPS_TRIED = 6
_COPIES = ("clone", "copy_", "_to_copy", "_unsafe_view")


@dataclass(frozen=True, eq=False)
class TapeNode:
    """A tensor that depends on the inputs. `moves` is whether its operation computes nothing."""

    index: int
    operation: str
    parents: list["TapeNode"]
    tensor: Tensor
    moves: bool


class Tape(TorchDispatchMode):
    """Records torch's operations, also those without a gradient and those in TorchScript.

    `edits` change the tensors of some nodes in place, by their index, as they are made.
    """

    def __init__(
        self, inputs: Tree, edits: Mapping[int, Callable[[Tensor], object]] | None = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.paused, self._edits, self._nodes = False, edits or {}, list[TapeNode]()
        self._latest: dict[object, TapeNode] = {}
        self._writes = defaultdict[object, list[TapeNode]](list)
        for tensor in leaves(inputs):
            self._add("input", [], tensor, moves=True)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports its compiler, which takes seconds.
        return False

    def _add(
        self, operation: str, parents: list[TapeNode], tensor: Tensor, moves: bool
    ) -> TapeNode:
        node = TapeNode(len(self._nodes), operation, parents, tensor, moves)
        self._nodes.append(node)
        self._latest[_place(tensor)] = node
        if node.index in self._edits:
            self._edits[node.index](tensor)
        return node

    def nodes_of(self, tree: Tree) -> list[TapeNode]:
        """What made these tensors, and whatever has been written into their storage since."""
        found = []
        for place in map(_place, leaves(tree)):
            own = self._latest.get(place)
            if own is not None:
                found.append(own)
            found += [n for n in self._writes[place[0]] if own is None or n.index > own.index]
        return found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, writes = func.overloadpacket.__name__, func._schema.is_mutable
        reads_shape = name.endswith("_like") or name.startswith("new_")
        read = (args[1:] if name == "copy_" else args, kwargs)
        parents = [] if self.paused or reads_shape else self.nodes_of(read)
        result = func(*args, **(kwargs or {}))
        for tensor in leaves(result) if parents else ():
            if writes or _place(tensor) not in self._latest:
                node = self._add(name, parents, tensor, func.is_view or name in _COPIES)
                if writes:
                    self._writes[_place(tensor)[0]].append(node)
        return result


def _place(tensor: Shaped[Tensor, "..."]) -> tuple[object, ...]:
    """Its storage, and where in that it lies."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return (id(tensor),)
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride()


def upstream(nodes: Iterable[TapeNode], stops: Collection[TapeNode] = ()) -> set[TapeNode]:
    """`nodes` and all that they are computed from, as far back as `stops`."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            if node not in stops:
                waiting += node.parents
    return found


def taped(
    run: Forward, wiring: Wiring
) -> tuple[dict[str, TapeNode], list[TapeNode], list[TapeNode]]:
    """From one pass: the node of each site, those of the output, and those of the next memory."""
    state = run.first_state()
    tape, marks = Tape((run.inputs, state)), dict[str, TapeNode]()

    def mark(name: str, value: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
        value = value.clone()
        # A site that the observation does not reach has no node.
        marks.update((name, node) for node in tape.nodes_of(value))
        return value

    with tape:
        output, state = run(wiring, {name: partial(mark, name) for name in wiring.sites}, state)
    return marks, tape.nodes_of(output), tape.nodes_of(state)


def _decides_output(site: str, run: Forward, wiring: Wiring) -> bool:
    """Whether rows that swap this site swap their outputs, in later steps too."""
    own = swapped = None
    kept: dict[str, Tensor] = {}
    for step in range(1 if run.memory is None else STEPS_TRIED):
        turned = run._replace(inputs=mapped(partial(torch.roll, shifts=step, dims=0), run.inputs))
        output, own = turned(wiring, keeping({}, [site], kept), own)
        patched, swapped = turned(wiring, {site: lambda _: kept[site].roll(1, 0)}, swapped)
        if not torch.allclose(patched, output.roll(1, 0), 1e-3, 1e-5, equal_nan=True):
            return False
    return True


def _acts_unseen(site: str, run: Forward, wiring: Wiring) -> bool:
    """Whether it reaches the result by a way that no tape shows, such as NumPy or an `if`."""

    def result(shift: int) -> list[Float[Tensor, "row ..."]]:
        return leaves(run(wiring, {site: lambda value: (value + shift).to(value.dtype)}))

    for shift in (-100, 100, 1):
        # The user's code may check the value, as a Normal checks its scale.
        with suppress(Exception):
            if not all(map(torch.equal, result(0), result(shift))):
                return True
    return False


def _rank(module: nn.Module | None, is_computed: bool) -> int:
    """How well a site stands for a hidden layer. At 0, it is none."""
    if module is None or (module._modules and not is_weighted(module)):
        return int(is_computed)
    return 0 if isinstance(module, (nn.Linear, *CONVOLUTIONS, *NOT_ACTIVATIONS)) else 2


def with_dataflow(
    wiring: Wiring, modules: Mapping[str, nn.Module], run: Forward, read: Sequence[str]
) -> Wiring:
    """`wiring` with its hidden layers, its cuts and its idle sites.

    `modules` has the module behind each output, and `read` the sites that other networks read.
    """
    marks, output, state = taped(run, wiring)

    def sites_behind(nodes: Iterable[TapeNode]) -> list[str]:
        found = upstream(nodes)
        return [name for name in wiring.sites if marks.get(name) in found]

    def is_computed(name: str) -> bool:
        return not all(node.moves for node in upstream(marks[name].parents, set(marks.values())))

    feeding = sites_behind(output)
    ancestors = {name: set(sites_behind([marks[name]])) for name in feeding}
    weighted = [name for name in feeding if name in modules and is_weighted(modules[name])]
    cuts = {name for name in wiring.sites if wiring.is_chain and name not in wiring.ports}
    for name in (name for name in feeding if name not in cuts):
        # The inputs are the first nodes, and the memory comes after them.
        bypassed = any(n.index < len(leaves(run.inputs)) for n in upstream(output, {marks[name]}))
        if not bypassed and _decides_output(name, run, wiring):
            cuts.add(name)

    # Sites with the same weighted layers behind them are at one depth.
    depths: dict[tuple[str, ...], list[str]] = {}
    for name in feeding:
        behind = tuple(layer for layer in weighted if layer in ancestors[name])
        if behind and any(name in ancestors[layer] for layer in weighted if layer != name):
            depths.setdefault(behind, []).append(name)
    hidden, pre, bottlenecks, passed = [], [], dict[str | None, list[str]](), set[str]()
    for behind, names in depths.items():
        ranks = {name: _rank(modules.get(name), is_computed(name)) for name in names}
        ranked = sorted(names, key=ranks.__getitem__)
        if is_hidden := ranks[ranked[-1]] > 0:
            hidden.append(ranked[-1])
            pre.append(behind[-1])
        cutting = [name for name in ranked if name in cuts]
        if cutting and (is_hidden or not is_mlp(run.net)):
            bottlenecks[cutting[-1]] = [layer for layer in behind if layer not in passed]
            passed.update(behind)
    bottlenecks[None] = [layer for layer in weighted if layer not in passed]

    unreached = wiring.ports.keys() - sites_behind([*output, *state])
    unreached = {name for name in unreached if not _acts_unseen(name, run, wiring)}
    idle = unreached - {*sites_behind(marks[name] for name in read if name in marks)}
    sites = {
        name: replace(site, cuts=name in cuts, feeds_action=name not in unreached)
        for name, site in wiring.sites.items()
    }
    return replace(wiring, sites=sites, hidden=hidden, pre=pre, bottlenecks=bottlenecks, idle=idle)
