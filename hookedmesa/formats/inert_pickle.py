"""Reading a pickle as data. No class or function that it names is imported or called.

A few bytes can nest a tuple so deeply that hashing it overflows the C stack, or double it at each
of many levels. So a first pass builds nothing, and only keeps count of each value's size and depth.
"""

import io
import pickle
import pickletools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Shaped

from hookedmesa.errors import InputError

MAX_DEPTH = 500
_CHANGING = ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD")


@dataclass
class _Extent:
    size: int = 1
    depth: int = 0


def check_pickles(content: bytes, count: int = 1) -> None:
    """`content` begins with up to `count` pickles. torch's older format has five."""
    stream = io.BytesIO(content)
    for _ in range(count):
        if stream.tell() < len(content):
            _check(stream, len(content))


def _check(stream: io.BytesIO, length: int) -> None:
    stack, marks, memo = list[_Extent](), list[int](), dict[object, _Extent]()
    allowance = 10**7 + 64 * length
    for opcode, argument, _ in pickletools.genops(stream):
        name, before = opcode.name, opcode.stack_before
        if name == "MARK":
            marks.append(len(stack))
        elif name.endswith("PUT") or name == "MEMOIZE":
            # The unpickler allocates every slot up to the one that is named.
            if (argument or 0) > length:
                raise ValueError("the pickle refers to more objects than it can hold")
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name.endswith("GET") or name == "DUP":
            stack.append(stack[-1] if argument is None else memo[argument])
        else:
            if pickletools.markobject in before:
                start = marks.pop() - before.index(pickletools.markobject)
            else:
                start = len(stack) - len(before)
            parts, stack[start:] = stack[start:], []
            whole = parts.pop(0) if name in _CHANGING else _Extent()
            added = sum(part.size for part in parts)
            whole.size += added
            whole.depth = max(whole.depth, *(part.depth + 1 for part in parts), 0)
            allowance -= added
            if allowance < 0 or whole.depth > MAX_DEPTH:
                raise InputError("its pickled values are nested past the limit.")
            stack += [whole] * len(opcode.stack_after)


class Record:
    """Stands for any object, and only notes how the pickle would have built it."""

    origin: ClassVar[str] = ""
    args: tuple[Any, ...]
    state: Any = None
    # What is put into it, if it stands for a mapping.
    entries: dict[Any, Any]

    def __new__(cls, *args: Any, **_: Any) -> "Record":
        record = super().__new__(cls)
        record.args, record.entries = args, {}
        return record

    def __call__(self, *args: Any) -> "Record":
        return Record(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, item: Any) -> None:
        """No reader needs the items of a deque or the like."""

    @property
    def class_name(self) -> str:
        return self.origin.rpartition(".")[2]


def stand_in(origin: str) -> type[Record]:
    return type("Record", (Record,), {"origin": origin})


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # cloudpickle writes out a script's own class, and the unpickler needs a type for it.
        if name == "_make_skeleton_class":
            return lambda _, own, *rest: stand_in(f"__main__.{own}")
        return stand_in(f"{module}.{name}")

    def persistent_load(self, pid: Any) -> Any:
        return pid


def read_pickle(content: bytes) -> Any:
    check_pickles(content)
    return _InertUnpickler(io.BytesIO(content)).load()


def as_mapping(value: Any) -> dict[Any, Any] | None:
    """The entries of a dict or an OrderedDict, pickled or not. None for anything else."""
    if isinstance(value, Record):
        return value.entries if value.class_name == "OrderedDict" else None
    return value if isinstance(value, dict) else None


def attributes(value: Any) -> dict[str, Any]:
    """Those of an object, pickled or not."""
    return dict(value.state if isinstance(value, Record) else vars(value))


def as_array(value: Any) -> Shaped[np.ndarray, "..."]:
    """The numbers in a pickled NumPy array or scalar. Arrays of objects are refused."""
    if not isinstance(value, Record):
        return np.asarray(value, dtype=np.float64)
    fortran = False
    if value.class_name == "_reconstruct":
        _, shape, dtype, fortran, data = value.state
    elif value.class_name == "_reconstruct_array":  # JAX's.
        _, shape, dtype, fortran, data = value.args[2]
    elif value.class_name == "_frombuffer":
        data, dtype, shape, order = value.args[:4]
        fortran = order == "F"
    elif value.class_name == "scalar":
        (dtype, data), shape = value.args, ()
    else:
        raise InputError(f"it holds a {value.origin} where an array belongs.")
    element = np.dtype(dtype.state[1] + dtype.args[0])
    if element.kind not in "biuf":
        raise InputError(f"it holds an array of {element}, not of numbers.")
    if isinstance(data, Record):  # Pickle protocol 2 stores bytes as text.
        data = data.args[0].encode("latin-1")
    return np.frombuffer(data, element).reshape(shape, order="F" if fortran else "C").copy()
