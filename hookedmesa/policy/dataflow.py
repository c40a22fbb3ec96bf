"""Which sites feed which: a network's hidden layers, and the sites that cut it in two."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from hookedmesa.policy.layers import CONVOLUTIONS, NOT_ACTIVATIONS, is_mlp, is_weighted
from hookedmesa.policy.memory import Memory
from hookedmesa.policy.trees import Tree, count, mapped
from hookedmesa.policy.wiring import Wiring

SOURCE = "observation"
STEPS_TRIED = 6
_REARRANGING = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Select"),
    *("Permute", "Transpose", "Clone", "Alias"),
)


class _Graph:
    """Each site's nearest sites upstream, read from autograd's graph of one pass."""

    def __init__(
        self, wiring: Wiring, net: nn.Module, inputs: Sequence[Tree], memory: Memory | None
    ) -> None:
        self._nodes: dict[Any, str] = {}
        self.parents: dict[str, set[str]] = {SOURCE: set()}
        # The sites whose value is computed from their parents', not just rearranged.
        self.computed: set[str] = set()
        state = None if memory is None else memory.start(count(inputs[0]))
        with torch.enable_grad():
            tracked = mapped(partial(self._mark, SOURCE), tuple(inputs))
            taps = {name: partial(self._mark, name) for name in wiring.sites}
            output, _ = wiring.run(net, tracked, taps, memory, state)
        self.last = self._nodes.get(output.grad_fn, SOURCE)

    def _mark(self, name: str, value: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
        if name != SOURCE:
            self.parents[name] = self._upstream(name, value) or {SOURCE}
        if not value.is_floating_point():
            return value
        marked = (value if value.requires_grad else value.detach().requires_grad_()).clone()
        self._nodes[marked.grad_fn] = name
        return marked

    def _upstream(self, name: str, value: Shaped[Tensor, "row ..."]) -> set[str]:
        found, seen, waiting = set(), set(), [value.grad_fn]
        while waiting:
            node = waiting.pop()
            if node in self._nodes:
                found.add(self._nodes[node])
            elif node is not None and node not in seen:
                seen.add(node)
                if not node.name().startswith(_REARRANGING):
                    self.computed.add(name)
                # `target.copy_(source)` keeps a link to the values that it overwrote.
                links = node.next_functions[node.name().endswith("CopyBackwards") :]
                waiting += [earlier for earlier, _ in links]
        return found

    def ancestors(self) -> dict[str, set[str]]:
        """For each site, itself and all that feed it."""
        found: dict[str, set[str]] = {}
        for name, parents in self.parents.items():
            found[name] = {name}.union(*(found[parent] for parent in parents))
        return found

    def dominators(self) -> set[str]:
        """The sites that lie on every way from the observation to the output."""
        found: dict[str, set[str]] = {}
        for name, parents in self.parents.items():
            shared = [found[parent] for parent in parents]
            found[name] = {name} | (set.intersection(*shared) if shared else set())
        return found[self.last] - {SOURCE}


def _decides_output(
    site: str,
    wiring: Wiring,
    net: nn.Module,
    inputs: Sequence[Tree],
    memory: Memory | None,
) -> bool:
    """Whether rows that swap this site swap their outputs. Autograd misses a way round that has
    no gradient, and one that goes through the memory into a later step."""
    own = swapped = None if memory is None else memory.start(count(inputs[0]))
    values: list[Tensor] = []

    def keep(value: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
        values.append(value)
        return value

    for step in range(1 if memory is None else STEPS_TRIED):
        given = mapped(partial(torch.roll, shifts=step, dims=0), tuple(inputs))
        with torch.no_grad():
            output, own = wiring.run(net, given, {site: keep}, memory, own)
            taps = {site: lambda _: values[-1].roll(1, 0)}
            patched, swapped = wiring.run(net, given, taps, memory, swapped)
        if not torch.allclose(patched, output.roll(1, 0), 1e-3, 1e-5, equal_nan=True):
            return False
    return True


def _rank(name: str, module: nn.Module | None, graph: _Graph) -> int:
    """How well a site stands for a hidden layer. At 0, it is none."""
    if module is None or (module._modules and not is_weighted(module)):
        return int(name in graph.computed)
    return 0 if isinstance(module, (nn.Linear, *CONVOLUTIONS, *NOT_ACTIVATIONS)) else 2


def with_dataflow(
    wiring: Wiring,
    modules: Mapping[str, nn.Module],
    net: nn.Module,
    inputs: Sequence[Tree],
    memory: Memory | None,
) -> Wiring:
    """`wiring` with its hidden layers and cuts. `modules` has the module behind each output."""
    graph = _Graph(wiring, net, inputs, memory)
    ancestors = graph.ancestors()
    feeding = [name for name in wiring.sites if name in ancestors[graph.last]]
    weighted = [name for name in feeding if name in modules and is_weighted(modules[name])]
    cuts = {name for name in wiring.sites if wiring.is_chain and name not in wiring.ports}
    cuts |= {
        name
        for name in graph.dominators() - cuts
        if _decides_output(name, wiring, net, inputs, memory)
    }

    # Sites with the same weighted layers behind them are at one depth.
    depths: dict[tuple[str, ...], list[str]] = {}
    for name in feeding:
        behind = tuple(layer for layer in weighted if layer in ancestors[name])
        ahead = any(name in ancestors[layer] for layer in weighted if layer != name)
        if behind and ahead:
            depths.setdefault(behind, []).append(name)
    hidden, pre, bottlenecks, passed = [], [], dict[str | None, list[str]](), set[str]()
    for behind, names in depths.items():
        ranked = sorted(names, key=lambda name: _rank(name, modules.get(name), graph))
        is_hidden = _rank(ranked[-1], modules.get(ranked[-1]), graph) > 0
        if is_hidden:
            hidden.append(ranked[-1])
            pre.append(behind[-1])
        cutting = [name for name in ranked if name in cuts]
        if cutting and (is_hidden or not is_mlp(net)):
            bottlenecks[cutting[-1]] = [layer for layer in behind if layer not in passed]
            passed.update(behind)
    bottlenecks[None] = [layer for layer in weighted if layer not in passed]
    sites = {name: replace(site, cuts=name in cuts) for name, site in wiring.sites.items()}
    return replace(wiring, sites=sites, hidden=hidden, pre=pre, bottlenecks=bottlenecks)
