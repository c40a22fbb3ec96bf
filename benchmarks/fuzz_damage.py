"""Ways of damaging a file. Each takes its bytes and a random generator."""

import base64
import io
import json
import pickletools
import re
import zipfile
from itertools import pairwise
from random import Random

import onnx

from hookedmesa.formats.graphs.onnx_graph import OPERATORS

HUGE = (0, -1, 2**16, 2**24 + 1, 2**31 - 1, 2**40, 2**62)
DEPTH = 200_000
_ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def _replaced(content: bytes, span: tuple[int, int], new: bytes) -> bytes:
    return content[: span[0]] + new + content[span[1] :]


def _pickle_spans(content: bytes, kinds: str) -> list[tuple[int, int]]:
    operations = list(pickletools.genops(content))
    return [
        (start, following[2] or 0)
        for (opcode, _, start), following in pairwise(operations)
        if re.fullmatch(kinds, opcode.name) and start is not None
    ]


def truncate(content: bytes, random: Random) -> bytes:
    return content[: random.randrange(len(content))]


def _rewire_onnx(content: bytes, random: Random) -> bytes:
    """Flipped bits seldom leave a graph that still runs, and this often does."""
    model = onnx.load_model_from_string(content)
    nodes = [node for node in model.graph.node if node.input]
    node = random.choice(nodes)
    if node.attribute and random.random() < 0.4:
        attribute, number = random.choice(node.attribute), random.randint(-2, 2)
        attribute.i, attribute.ints[:1] = number, [number] * bool(attribute.ints)
    elif random.random() < 0.5:
        node.input[random.randrange(len(node.input))] = random.choice(random.choice(nodes).input)
    else:
        node.op_type = random.choice(sorted(OPERATORS))
    return model.SerializeToString()


def flip(content: bytes, random: Random) -> bytes:
    if content.startswith(b"\x08") and random.random() < 0.5:
        return _rewire_onnx(content, random)
    changed = bytearray(content)
    for _ in range(random.choice((1, 1, 2, 8))):
        changed[random.randrange(len(changed))] ^= 1 << random.randrange(8)
    return bytes(changed)


def _inflate_onnx(content: bytes, random: Random) -> bytes:
    model, number = onnx.load_model_from_string(content), random.choice(HUGE)
    graph, attributes = model.graph, [a for node in model.graph.node for a in node.attribute]
    tensors = [*graph.initializer, *(each.t for each in attributes if each.HasField("t"))]
    lists = [each for each in (*(t.dims for t in tensors), *(a.ints for a in attributes)) if each]
    whole = [t for t in tensors if t.data_type == t.INT64 and t.raw_data]
    match random.randrange(4):
        case 0 if whole:
            tensor = random.choice(whole)
            tensor.raw_data = tensor.raw_data[:-8] + number.to_bytes(8, "little", signed=True)
        case 1:
            random.choice(random.choice(graph.input).type.tensor_type.shape.dim).dim_value = number
        case 2 if attributes:
            random.choice(attributes).i = number
        case _:
            chosen = random.choice(lists)
            chosen[random.randrange(len(chosen))] = number
    return model.SerializeToString()


def inflate(content: bytes, random: Random) -> bytes:
    """Declare a huge length, count or shape."""
    number = random.choice(HUGE)
    if content.startswith(b"\x08"):
        return _inflate_onnx(content, random)
    if content.startswith(b"\x80") and (spans := _pickle_spans(content, r"BININT\d?")):
        long = b"\x8a\x08" + number.to_bytes(8, "little", signed=True)
        return _replaced(content, random.choice(spans), long)
    spans = [match.span() for match in re.finditer(rb"(?<![\w.])\d+(?![\w.])", content)]
    return _replaced(content, random.choice(spans or [(0, 0)]), str(number).encode())


def nest(content: bytes, random: Random) -> bytes:
    """Make one value very deep, or one that doubles at each of many levels."""
    if content.startswith(b"\x80") and (spans := _pickle_spans(content, r"BININT\d?|\w*UNICODE")):
        end = random.choice(spans)[1]
        doubling = b"r\xe7\x03\0\0j\xe7\x03\0\0\x86" * 60
        return _replaced(content, (end, end), random.choice((b"\x85" * DEPTH, doubling)))
    spans = [match.span() for match in re.finditer(rb'(?<=[:=] )\w+|"\w+"(?!:)', content)]
    span = random.choice(spans or [(0, 0)])
    if b"{" not in content[:64] and random.random() < 0.5:
        return _ALIASES.encode() + _replaced(content, span, b"*a60")
    return _replaced(content, span, b"[" * DEPTH + b"]" * DEPTH)


DAMAGES = (truncate, flip, inflate, nest)


def _damage_zip(content: bytes, how: str, random: Random) -> bytes:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    parsed = [name for name in members if re.search(r"(data|\.(pkl|py|json|npy|pth))$", name)]
    name = random.choice([name for name in parsed if "debug" not in name and "optim" not in name])
    members[name] = damage(members[name], how, random)[0]
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return stream.getvalue()


def damage(content: bytes, how: str, random: Random) -> tuple[bytes, bool]:
    """The damaged file, and whether it may rightly hold another policy than before.

    Checksums and lengths would stop most damage at the door, so it is mostly done to a part of
    the file, which is then packed again.
    """
    is_zip, inner = content.startswith(b"PK"), how in ("inflate", "nest") or random.random() < 0.7
    if is_zip and inner:
        return _damage_zip(content, how, random), True
    if content[4:9] == b"\0\0\0\0{" and inner:
        end = 8 + int.from_bytes(content[:8], "little")
        header = damage(content[8:end], how, random)[0]
        return len(header).to_bytes(8, "little") + header + content[end:], True
    if not is_zip and b'":serialized:"' in content and random.random() < 0.5:
        data = json.loads(content)
        entry = random.choice([e for e in data.values() if isinstance(e, dict) and ":type:" in e])
        pickled = damage(base64.b64decode(entry[":serialized:"]), how, random)[0]
        entry[":serialized:"] = base64.b64encode(pickled).decode()
        return json.dumps(data).encode(), True
    [function] = [each for each in DAMAGES if each.__name__ == how]
    # Text that is cut short at the end of a line can still be whole.
    is_checked = is_zip or (how == "truncate" and not content.isascii())
    return function(content, random), not is_checked
