"""A graph's inputs that are no observations: changing buffers, masks and episode flags."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs.ends import ending_of
from hookedmesa.formats.graphs.network import evaluate
from hookedmesa.formats.graphs.nodes import Node, filled, upstream
from hookedmesa.formats.graphs.passes import Setup, Trace, follow
from hookedmesa.formats.graphs.program import Input
from hookedmesa.formats.graphs.roles import Roles, roles_of, words

MAX_ENDS = 64
_MEMORY_WORDS = {"h", "c", "hx", "cx", "hidden", "cell", "state", "states", "memory", "history"}
# The value of each within an episode. The memory is set back between episodes anyway.
_FLAGS = {r"episode_starts?|dones?|is_init|resets?": 0, r"(not_done_)?masks?": 1}


@dataclass(frozen=True)
class Reading:
    """`starts` has the first value of each memory that does not start from zeros."""

    setup: Setup
    trace: Trace
    roles: Roles
    masked: bool
    starts: Mapping[Node, Tensor]


def _is_action_mask(mask: Node, trace: Trace, roles: Roles) -> bool:
    """Whether allowing one action of each group makes the graph choose that one."""
    ending, nodes = ending_of(roles.action), list(trace.inputs.values())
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
        scores = evaluate(ending.output, nodes, rows)[0].split(sizes)
        if not all(
            (group[ok] > group[~ok] + 50).all() for group, ok in zip(scores, allowed, strict=True)
        ):
            return False
    return True


def _with_buffers(setup: Setup) -> tuple[Setup, Trace, dict[str, Tensor]]:
    """Each buffer that the file changes becomes an input. Gives their saved values too."""
    trace, saved = follow(setup), dict[str, Tensor]()
    if max(len(setup.inputs), len(trace.results.outputs), len(trace.results.written)) > MAX_ENDS:
        raise InputError(f"it has more than the limit of {MAX_ENDS} inputs, outputs or memories.")
    for name, (old, new) in trace.results.written.items():
        if old.node.size != new.node.size:
            raise InputError(f"its buffer {name} changes size from one step to the next.")
        saved[name] = old.tensor
    buffers = [Input(name, tuple(old.shape), old.dtype) for name, old in saved.items()]
    setup = replace(setup, inputs=[*setup.inputs, *buffers])
    return setup, follow(setup) if buffers else trace, saved


def read_inputs(setup: Setup) -> Reading:
    setup, trace, saved = _with_buffers(setup)
    roles, fixed, masked = roles_of(trace), {}, False
    for each in setup.inputs[1:]:
        node = trace.inputs[each.name]
        if _is_action_mask(node, trace, roles):
            fixed[each.name], masked = filled(each.shape or (), 1, each.dtype), True
        for pattern, value in _FLAGS.items():
            if roles.states and node.size == 1 and re.fullmatch(pattern, each.name):
                fixed[each.name] = filled(each.shape or (), value, each.dtype)
    if fixed:
        trace = follow(setup, fixed)
        roles = roles_of(trace)
    # A recurrent state is saved as the last step left it, which is not how an episode starts.
    starts = {
        trace.inputs[name]: value
        for name, value in saved.items()
        if name in setup.program.reset or not words(name) & _MEMORY_WORDS
    }
    return Reading(setup, trace, roles, masked, starts)
