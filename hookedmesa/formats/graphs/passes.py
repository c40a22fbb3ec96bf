"""Following a file on one observation, whose shape the file may not state."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from hookedmesa.errors import InputError, option
from hookedmesa.formats.graphs import nodes
from hookedmesa.formats.graphs.budget import start_pass
from hookedmesa.formats.graphs.nodes import MisfitError, Node, Shape, Value, as_program, upstream
from hookedmesa.formats.graphs.ops import cast
from hookedmesa.formats.graphs.patterns import fuse
from hookedmesa.formats.options import LoadOptions

MAX_GUESSES = 300
# Wider than an observation, and divisible by any likely number of frames.
_WIDE = 5040
_IMAGE_SIDES = (84, 64, 96, 128, 32, 42, 48, *range(3, 81))
_WRONG_SHAPE = (ValueError, IndexError, RuntimeError, ZeroDivisionError)
Shapes = dict[str, Shape]
# The outputs, by name or position; and each changed buffer's first value, with its new one.
Results = tuple[Mapping[str, Value], Mapping[str, tuple[Value, Value]]]


@dataclass(frozen=True)
class Input:
    """`shape` has the batch axis, if the file's has. It is None where the file does not say."""

    name: str
    shape: Shape | None
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class GraphFile:
    """What the reader of each kind of file gives."""

    kind: str
    inputs: Sequence[Input]
    # Follows the file, given a value for each input and for any buffers by name.
    run: Callable[[Mapping[str, Value]], Results]
    # Hints at the inputs' shapes, for a file that does not record them.
    weight_shapes: Sequence[Shape] = ()
    # Whether the observation is a dict even if only one key is read.
    takes_dict: bool = False
    # The buffers whose first value the file's own code sets.
    reset: Collection[str] = ()
    # Whether its action is known to need nothing more.
    has_head: bool = False
    # The size of batch that its shapes spell out.
    batch: int = 1
    notes: tuple[str, ...] = ()


class Trace(NamedTuple):
    inputs: Mapping[str, Node]
    outputs: Mapping[str, Value]
    written: Mapping[str, tuple[Value, Value]]


def one_row(shape: Shape) -> Shape:
    """Without the batch axis, and without that of a sequence of one step."""
    for rank in (3, 2) if len(shape) <= 3 else (len(shape),):
        shape = shape[1:] if len(shape) == rank and shape[0] == 1 else shape
    return shape or (1,)


def follow(file: GraphFile, fixed: Mapping[str, Value] | None = None) -> Trace:
    """`fixed` has constants that stand in for some inputs."""
    start_pass(file.batch)
    inputs, given = {}, dict(fixed or {})
    for each in file.inputs:
        if each.name not in given:
            shape = each.shape or ()
            inputs[each.name] = nodes.source("input", one_row(shape), each.name)
            given[each.name] = cast(Value(inputs[each.name], shape), each.dtype)
    outputs, written = file.run(given)
    ends = [*outputs.values(), *(new for _, new in written.values())]
    fuse([value.node for value in ends])
    return Trace(inputs, outputs, written)


def _with(file: GraphFile, shapes: Shapes) -> GraphFile:
    inputs = [replace(each, shape=shapes.get(each.name, each.shape)) for each in file.inputs]
    return replace(file, inputs=inputs)


def _corrected(shapes: Shapes, misfit: MisfitError) -> Iterator[Shapes]:
    """Changes to one input's shape that could put the misfit right."""
    found, wanted = misfit.value, misfit.wanted
    behind = {node.name for node in upstream([found.node]) if node.op == "input"}
    for name, shape in shapes.items():
        if name not in behind or not 0 < len(shape) < 4 or not found.shape or not wanted:
            continue
        if found.shape == shape and found.node.op == "input":
            yield shapes | {name: wanted}
        elif found.node.op == "input" and math.prod(wanted) > wanted[-1]:
            yield shapes | {name: (math.prod(wanted[:-1]), wanted[-1])}
        elif len(behind) == 1 or shape[-1] == _WIDE:
            width, got = shape[-1], max(found.shape[-1], 1)
            for guess in (width + wanted[-1] - got, width * wanted[-1] // got):
                yield shapes | {name: (*shape[:-1], guess)}


def _first_guesses(weights: Sequence[Shape]) -> Iterator[Shape]:
    yield (1, _WIDE)
    for channels in [shape[1] for shape in weights if len(shape) == 4][:1]:
        for side in _IMAGE_SIDES:
            yield from ((1, channels, side, side), (1, side, side, channels))
    # A single number would broadcast against anything, so it is the last resort.
    widths = {length for shape in weights for length in shape}
    yield from ((1, width) for width in [*sorted(widths - {1}), 1])


def _rows_made(trace: Trace) -> int:
    """More than one shows that a reshape has cut an observation that is too wide into several."""
    shapes = [value.shape for value in trace.outputs.values() if value.rank > 1]
    return min((shape[0] for shape in shapes), default=1)


def _guessed(file: GraphFile, names: Sequence[str]) -> Shapes:
    """The first shapes for these inputs on which the file runs."""
    wide: Shapes = dict.fromkeys(names, (1, _WIDE))
    waiting = deque(wide | {names[0]: shape} for shape in _first_guesses(file.weight_shapes))
    tried: list[Shapes] = []
    cause = ""
    while waiting and len(tried) < MAX_GUESSES:
        shapes = waiting.popleft()
        lengths = [length for shape in shapes.values() for length in shape]
        if shapes in tried or min(lengths) < 1:
            continue
        tried.append(shapes)
        try:
            trace = follow(_with(file, shapes))
        except InputError:
            raise
        except MisfitError as error:
            corrections = list(_corrected(shapes, error))
            # Corrections of corrections may go on without end, so they wait their turn.
            if _WIDE in lengths:
                waiting.extendleft(corrections[::-1])
            else:
                waiting.extend(corrections)
        except _WRONG_SHAPE as error:
            cause = cause or f" ({error})".splitlines()[0][:120]
        else:
            used = upstream(value.node for value in trace.outputs.values())
            if (rows := _rows_made(trace)) > 1:
                waiting.appendleft(shapes | {names[0]: (1, _WIDE // rows)})
            elif not any(node.op == "input" and _WIDE in node.shape for node in used):
                return shapes
    raise InputError(
        f"it does not record the shape of {', '.join(sorted(names))}, and no usual one "
        f"fits{cause}. Pass {option('obs_shape', 'SHAPE')}, or export it with torch.jit.trace."
    )


def _keeps_rows_apart(single: Trace, whole: GraphFile, batch: int) -> bool:
    """Whether the file gives a batch what `single` gives each of its rows."""
    try:
        together = follow(whole)
    # Recurrent layers are read for one row only.
    except MisfitError:
        return True
    pairs = zip(single.outputs.values(), together.outputs.values(), strict=True)
    random = torch.Generator().manual_seed(0)
    rows = [torch.rand(batch, *node.shape, generator=random) for node in single.inputs.values()]
    as_one = [
        each.reshape(1, *node.shape)
        for each, node in zip(rows, together.inputs.values(), strict=True)
    ]
    for one, many in pairs:
        if one.node.is_constant or any(node.op == "noise" for node in upstream([one.node])):
            continue
        apart = as_program(list(single.inputs.values()), one.node)(*rows).flatten().float()
        joint = as_program(list(together.inputs.values()), many.node)(*as_one).flatten().float()
        return apart.shape == joint.shape and torch.allclose(apart, joint, 1e-3, 1e-4, True)
    return True


def _for_one_observation(whole: GraphFile) -> GraphFile:
    shape = whole.inputs[0].shape or ()
    if len(shape) < 2 or shape[0] == 1:
        return whole
    batch, shapes = shape[0], {}
    for index, each in enumerate(whole.inputs):
        own = each.shape or ()
        # The state of a recurrent layer has its batch second.
        axis = int(index > 0 and len(own) == 3 and own[1] == batch)
        shapes[each.name] = tuple(1 if (at, n) == (axis, batch) else n for at, n in enumerate(own))
    for written in (1, batch):
        file = replace(_with(whole, shapes), batch=written)
        try:
            if _keeps_rows_apart(follow(file), whole, batch):
                return file
        except InputError:
            raise
        except _WRONG_SHAPE:
            continue
    # Then the first axis is no batch, as with one image or one stack of frames.
    with suppress(MisfitError):
        if _rows_made(follow(whole)) == 1:
            return whole
    raise InputError(f"it runs only on batches of {batch}. Export it with one observation.")


def with_shapes(file: GraphFile, options: LoadOptions) -> GraphFile:
    """With a shape for every input."""
    if not file.inputs:
        raise InputError("it takes no observation.")
    unknown = [each.name for each in file.inputs if each.shape is None]
    if not unknown:
        options.refuse("obs_shape")
        return _for_one_observation(file)
    if (shape := options.observation_shape()) is not None:
        file = _with(file, {unknown.pop(0): (1, *shape)})
    shapes = _guessed(file, unknown) if unknown else {}
    notes = tuple(
        f"The file does not record the size of its images, and {shape[1:]} fits. For another "
        f"size, pass {option('obs_shape', 'SHAPE')}."
        for shape in shapes.values()
        if len(shape) > 3
    )
    return replace(_with(file, shapes), notes=notes)
