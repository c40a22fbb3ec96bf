"""Following a file on one observation, whose shape the file may not state."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from hookedmesa.errors import InputError, option
from hookedmesa.formats.graphs.budget import start_pass
from hookedmesa.formats.graphs.nodes import (
    MisfitError,
    Node,
    Shape,
    Value,
    as_program,
    source,
    upstream,
)
from hookedmesa.formats.graphs.ops import cast, written_batch
from hookedmesa.formats.graphs.patterns import fuse
from hookedmesa.formats.options import LoadOptions

MAX_GUESSES = 300
# Wider than an observation, and divisible by any likely number of frames.
_WIDE = 5040
_IMAGE_SIDES = (84, 64, 96, 128, 32, 42, 48, *range(3, 81))
_WRONG_SHAPE = (ValueError, IndexError, RuntimeError, ZeroDivisionError)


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
    """What the reader of each kind of file gives.

    Attributes:
        run: Follows the file, given a value for each input and for any buffers by name.
        weight_shapes: Hints at the inputs' shapes, for a file that does not record them.
        takes_dict: Whether the observation is a dict even if only one key is read.
        reset: The buffers whose first value the file's own code sets.
        batch: The size of batch that its shapes spell out.
    """

    kind: str
    inputs: Sequence[Input]
    run: Callable[[Mapping[str, Value]], Results]
    weight_shapes: Sequence[Shape] = ()
    takes_dict: bool = False
    reset: Collection[str] = ()
    batch: int = 1
    notes: tuple[str, ...] = ()


class Trace(NamedTuple):
    inputs: Mapping[str, Node]
    outputs: Mapping[str, Value]
    written: Mapping[str, tuple[Value, Value]]


def _one_row(shape: Shape) -> Shape:
    """Without the batch axis, and without that of a sequence of one step."""
    for rank in (3, 2) if len(shape) <= 3 else (len(shape),):
        shape = shape[1:] if len(shape) == rank and shape[0] == 1 else shape
    return shape or (1,)


def follow(file: GraphFile, fixed: Mapping[str, Value] | None = None) -> Trace:
    """`fixed` has constants that stand in for some inputs."""
    start_pass()
    nodes, given = {}, dict(fixed or {})
    for each in file.inputs:
        if each.name not in given:
            shape = each.shape or ()
            nodes[each.name] = source("input", _one_row(shape), each.name)
            given[each.name] = cast(Value(nodes[each.name], shape), each.dtype)
    token = written_batch.set(file.batch)
    try:
        outputs, written = file.run(given)
    finally:
        written_batch.reset(token)
    ends = [*outputs.values(), *(new for _, new in written.values())]
    fuse([value.node for value in ends])
    return Trace(nodes, outputs, written)


def _corrected(inputs: Sequence[Input], misfit: MisfitError) -> Iterator[Input]:
    """Shapes for one input that could put the misfit right."""
    found, wanted = misfit.value, misfit.wanted
    behind = {node.name for node in upstream([found.node]) if node.op == "input"}
    for each in inputs:
        if each.name not in behind or not each.shape or not found.shape or not wanted:
            continue
        if found.shape == each.shape and found.node.op == "input":
            yield replace(each, shape=wanted)
        elif found.node.op == "input" and math.prod(wanted) > wanted[-1]:
            yield replace(each, shape=(math.prod(wanted[:-1]), wanted[-1]))
        elif len(behind) == 1 or each.shape[-1] == _WIDE:
            width, got = each.shape[-1], max(found.shape[-1], 1)
            for guess in (width + wanted[-1] - got, width * wanted[-1] // got):
                yield replace(each, shape=(*each.shape[:-1], guess))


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


def _reads_a_wide_guess(trace: Trace) -> bool:
    ends = [value.node for value in trace.outputs.values()]
    return any(node.op == "input" and _WIDE in node.shape for node in upstream(ends))


def _guessed(file: GraphFile) -> GraphFile:
    """The first shapes on which the file runs. The policy then refuses any others."""
    unknown = {each.name for each in file.inputs if each.shape is None}
    wide = [replace(each, shape=each.shape or (1, _WIDE)) for each in file.inputs]
    first = next(each for each in wide if each.name in unknown)

    def changed(inputs: Sequence[Input], new: Input) -> tuple[Input, ...]:
        return tuple(new if each.name == new.name else each for each in inputs)

    guesses = _first_guesses(file.weight_shapes)
    waiting = deque(changed(wide, replace(first, shape=shape)) for shape in guesses)
    tried, errors = set[tuple[Input, ...]](), list[Exception]()
    while waiting and len(tried) < MAX_GUESSES:
        inputs = waiting.popleft()
        if inputs in tried or min(min(each.shape or (1,)) for each in inputs) < 1:
            continue
        tried.add(inputs)
        try:
            trace = follow(replace(file, inputs=inputs))
            if (rows := _rows_made(trace)) > 1:
                waiting.appendleft(changed(inputs, replace(first, shape=(1, _WIDE // rows))))
            elif not _reads_a_wide_guess(trace):
                notes = _image_notes([each for each in inputs if each.name in unknown])
                return replace(file, inputs=inputs, notes=notes)
        except InputError:
            raise
        except MisfitError as error:
            free = [each for each in inputs if each.name in unknown and len(each.shape or ()) < 4]
            corrections = [changed(inputs, new) for new in _corrected(free, error)]
            # Corrections of corrections may go on without end, so they wait their turn.
            if any(_WIDE in (each.shape or ()) for each in free):
                waiting.extendleft(corrections[::-1])
            else:
                waiting.extend(corrections)
        except _WRONG_SHAPE as error:
            errors.append(error)
    cause = "".join(f" ({error})".splitlines()[0][:120] for error in errors[:1])
    raise InputError(
        f"it does not record the shape of {', '.join(sorted(unknown))}, and no usual one "
        f"fits{cause}. Pass {option('obs_shape', 'SHAPE')}, or export it with torch.jit.trace."
    )


def _image_notes(guessed: Sequence[Input]) -> tuple[str, ...]:
    return tuple(
        f"The file does not record the size of its images, and {each.shape[1:]} fits. For "
        f"another size, pass {option('obs_shape', 'SHAPE')}."
        for each in guessed
        if each.shape and len(each.shape) > 3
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
    batch, inputs = shape[0], []
    for index, each in enumerate(whole.inputs):
        own = list(each.shape or ())
        # The state of a recurrent layer has its batch second.
        axis = int(index > 0 and len(own) == 3 and own[1] == batch)
        own[axis : axis + 1] = [1 if length == batch else length for length in own[axis : axis + 1]]
        inputs.append(replace(each, shape=tuple(own)))
    for written in (1, batch):
        file = replace(whole, inputs=inputs, batch=written)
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
    unknown = [each for each in file.inputs if each.shape is None]
    if not unknown:
        options.refuse("obs_shape")
        return _for_one_observation(file)
    if (shape := options.observation_shape()) is None:
        return _guessed(file)
    given = replace(unknown[0], shape=(1, *shape))
    file = replace(file, inputs=[given if each is unknown[0] else each for each in file.inputs])
    return _guessed(file) if unknown[1:] else file
