"""Refusing a pickle that would crash or hang whatever builds its values.

A few bytes can nest a tuple so deeply that hashing it overflows the C stack, or double it at each
of many levels. This pass builds nothing, and only keeps count of each value's size and depth.
"""

import io
import pickletools
from dataclasses import dataclass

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
            marked = pickletools.markobject in before
            start = (
                marks.pop() - before.index(pickletools.markobject)
                if marked
                else len(stack) - len(before)
            )
            parts, stack[start:] = stack[start:], []
            whole = parts.pop(0) if name in _CHANGING else _Extent()
            added = sum(part.size for part in parts)
            whole.size += added
            whole.depth = max(whole.depth, *(part.depth + 1 for part in parts), 0)
            allowance -= added
            if allowance < 0 or whole.depth > MAX_DEPTH:
                raise InputError("its pickled values are nested past the limit.")
            stack += [whole] * len(opcode.stack_after)
