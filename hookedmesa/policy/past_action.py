"""A module may keep its own past action in its state. It must keep the one that was sent.

A tape shows the forms that the action takes on its way out, such as before and after a scale.
The module runs again, with the earliest form that its state reads set so that it acts as was sent.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from jaxtyping import Bool, Shaped
from torch import Tensor

from hookedmesa.errors import InputError
from hookedmesa.policy.dataflow import Tape, TapeNode, taped, upstream
from hookedmesa.policy.heads import ActionHead, Outputs
from hookedmesa.policy.layers import RECURRENT
from hookedmesa.policy.wiring import Forward, State, Tap, Wiring

_PRODUCTS = re.compile("mm$|mm_|mv$|matmul|linear|conv|einsum|embedding|attention")
_WEIGHTED = re.compile(f"{_PRODUCTS.pattern}|rnn|gru|lstm")
SECANT_STEPS = 40
Values = Shaped[Tensor, "row ..."]


def _is_computed(node: TapeNode) -> bool:
    return not all(each.moves for each in upstream([node]))


def _earlier_forms(node: TapeNode) -> list[TapeNode]:
    """The pieces that it joins, or the one tensor of which it is a function without weights."""
    size, front = node.tensor.numel(), set(node.parents)
    if node.operation in ("cat", "stack", "clone") and len(front) > 1:
        joined = sum(piece.tensor.numel() for piece in node.parents) == size
        return node.parents if joined and all(map(_is_computed, front)) else []
    if node.moves and [parent.operation for parent in front] == ["cat"]:
        pieces = [piece for piece in node.parents[0].parents if _is_computed(piece)]
        if same := [p for p in pieces if p.tensor.flatten().equal(node.tensor.flatten())]:
            return same[-1:]
    while front and not _WEIGHTED.search(node.operation):
        node = max(front, key=lambda each: each.index)
        front.remove(node)
        # A choice among outputs is a form of them, though it is a single number.
        is_choice = not node.tensor.is_floating_point() and node.tensor.numel() < size
        if not front and (node.tensor.numel() == size or is_choice):
            return [node] if _is_computed(node) else []
        if not node.parents or (not front and node.tensor.numel() > size):
            break
        front.update(node.parents)
    return []


def _remembered(
    output: Sequence[TapeNode], state: Sequence[TapeNode]
) -> tuple[list[TapeNode], set[TapeNode]]:
    """The earliest forms of the output that the state reads, side by side, and all its forms."""
    earlier, waiting = dict[TapeNode, list[TapeNode]](), list(filter(_is_computed, output))
    while waiting:
        node = waiting.pop()
        earlier[node] = _earlier_forms(node)
        waiting += earlier[node]
    read = upstream(state, earlier)

    def earliest(pieces: Sequence[TapeNode]) -> list[TapeNode]:
        found = [earliest(earlier.get(piece, [])) for piece in pieces]
        if not any(found) and read.isdisjoint(earlier.keys() & pieces):
            return []
        return [node for piece, own in zip(pieces, found, strict=True) for node in own or [piece]]

    return earliest(output), set(earlier)


def action_sites(run: Forward, wiring: Wiring) -> frozenset[str]:
    """The sites at which an edit changes the action after the state has read it.

    There are none if the next state does not depend on the action.
    """
    marks, output, state = taped(run, wiring)
    roots, forms = _remembered(output, state)
    if roots:
        named = {name: node.index for name, node in marks.items() if node in forms}
        # What a recurrent layer gives is its own memory, even where that is also the action.
        last_read = max(node.index for node in upstream(state, forms) & forms)
        for name in named.keys() & wiring.ports:
            module = run.net.get_submodule(wiring.ports[name].path)
            if isinstance(module, RECURRENT) and last_read <= named[name]:
                return frozenset()
        first = min(root.index for root in roots)
        return frozenset([wiring.prefix, *(name for name in named if named[name] > first)])
    # No tape shows a way through NumPy or through Python's numbers.
    start = run.first_state()
    with Tape((run.inputs, start)) as tape:
        result, plain = run(wiring, {}, start)
    if result.untyped_storage().nbytes() > result.nbytes:
        return frozenset()
    ends = [node.index for node in tape.nodes_of(result) if _is_computed(node)]
    with Tape((run.inputs, start), dict.fromkeys(ends, lambda end: end.copy_(-0.7 * end))):
        _, moved = run(wiring, {}, start)
    assert plain is not None and moved is not None
    return frozenset([] if torch.allclose(plain, moved, equal_nan=True) else [wiring.prefix])


def _cannot(reason: str) -> InputError:
    return InputError(
        "This policy keeps its past action in its state, and another action was sent, but its "
        f"state cannot be set to match: {reason}."
    )


def _outputs_for(head: ActionHead, sent: Values, like: Outputs) -> tuple[Outputs, Outputs]:
    """Two outputs for which the head gives `sent`. They are equal where only one does."""
    if head.kind == "binary":
        return (2 * sent - 1).to(like), (4 * sent - 2).to(like)
    if head.kind == "argmax":
        choices = sent.reshape(len(sent), -1).T
        groups = zip(choices, head.sizes or [like.shape[1]], strict=True)
        hot = torch.cat([each[:, None] == torch.arange(n).to(each) for each, n in groups], dim=1)
        return hot.to(like), 0.5 * hot.to(like) + 0.1
    if head.kind != "tanh" and not head.unit_clip:
        return sent.to(like), sent.to(like)
    unit = ((sent - head.centre) / head.half_range.clamp(min=1e-30)).to(like)
    if head.unit_clip:
        return unit, unit
    if (unit.abs() > 1 + 1e-6).any():
        raise _cannot("that action is beyond the bounds of its tanh. Clip the edit to them")
    # In float32, atanh rounds a row by its place in the batch.
    raw = unit.clamp(-1, 1).double().atanh().to(like)
    return raw.clamp(-10, 10), raw.clamp(-20, 20)


def _solved(attempt: Callable[[Outputs], tuple[Outputs, State]], wanted: Outputs) -> State:
    """The state from the attempt whose output is `wanted`, by the secant method if need be."""
    trial, before = wanted, None
    for step in range(SECANT_STEPS):
        output, state = attempt(trial)
        close = torch.isclose(output, wanted, rtol=2e-6, atol=1e-6, equal_nan=True)
        if close.all():
            return state
        # Around 0, a squashing function is not yet flat.
        following = torch.full_like(wanted, 0.01 * step)
        if before is not None and step > 1:
            move = (wanted - output) * (trial - before[0]) / (output - before[1])
            following = trial + move.nan_to_num(0, 0, 0).masked_fill(close, 0)
        trial, before = following, (trial, output)
    raise _cannot("its module could not have given that action. Let it remember what it returns")


class Repeatable:
    """A tap for several passes of one step. It is called again only for a new value."""

    def __init__(self, tap: Tap) -> None:
        self.tap = tap
        self.first: tuple[Tensor, Tensor] | None = None

    def __call__(self, value: Values) -> Values:
        if self.first is None:
            self.first = (value, self.tap(value))
        elif not value.equal(self.first[0]):
            return self.tap(value)
        return self.first[1]


def _off_the_tape(tape: Tape, tap: Tap, value: Values) -> Tensor:
    tape.paused = True
    value.copy_(tap(value.clone()))
    tape.paused = False
    return value


def _may_be_own_memory(
    head: ActionHead,
    roots: list[TapeNode],
    output: list[TapeNode],
    before: list[TapeNode],
    after: list[TapeNode],
) -> bool:
    """Whether the roots build on the last state, and are kept in another form than the action.

    `total = state + x; return k * total, total` may be an integrator, or the last action over k.
    """
    behind = upstream(roots)
    products = {node for node in behind if _PRODUCTS.search(node.operation)}
    if head.discrete or upstream(roots, products).isdisjoint(before):
        return False
    if head.unit_clip or not all(node.moves for node in upstream(output, roots) - set(roots)):
        return True
    squashed = {node for node in upstream(after, roots) if node.operation == "tanh"} - behind
    return head.kind == "tanh" and not upstream(after, squashed).isdisjoint(roots)


class PastAction:
    """One step of a module that remembers its action. Pass `taps` on in place of those given."""

    def __init__(self, run: Forward, wiring: Wiring, taps: Mapping[str, Tap], state: State) -> None:
        self._pass, self._wiring, self._state = run, wiring, state
        self._inner = {name: Repeatable(taps[name]) for name in taps if name in wiring.sites}
        self.taps: dict[str, Tap] = {**taps, **self._inner}

    def _run(self, edits: Mapping[int, Callable[[Tensor], object]]) -> tuple[Tape, Outputs, State]:
        others = self._inner.keys() - self._wiring.action_sites
        with Tape((self._pass.inputs, self._state), edits) as tape:
            taps = {name: partial(_off_the_tape, tape, self._inner[name]) for name in others}
            output, following = self._pass(self._wiring, taps, self._state)
        assert following is not None
        return tape, output, following

    def state_after(self, head: ActionHead, sent: Values, output: Outputs, own: State) -> State:
        """The next state, given the output that the head read and the module's `own` next state."""
        replaced = changed = _differs(sent, head.forward(output))
        for site, tap in self._inner.items():
            if site in self._wiring.action_sites and tap.first is not None:
                changed = changed | _differs(*tap.first)
        if not changed.any():
            return own
        tape, plain, following = self._run({})
        ends, before, after = map(tape.nodes_of, (plain, self._state, following))
        roots = _remembered(ends, after)[0] or ends
        if _may_be_own_memory(head, roots, ends, before, after):
            raise InputError(
                "Another action was sent than this policy's, and what it keeps in its state may be "
                "its last action or a memory of its own, such as an integrator. For the action, "
                "compute the state from the action itself. For a memory, compute it apart from the "
                "action, as in `return k * (state + x), state + x`."
            )
        chosen = sent.detach() if head.first is None else sent - head.first

        def attempt(values: Shaped[Tensor, "row _width"]) -> tuple[Outputs, State]:
            widths = [root.tensor.numel() // len(values) for root in roots]
            if sum(widths) != values.shape[1]:
                raise _cannot("it reads the action in another layout than it returns")
            blocks = zip(roots, values.split(widths, dim=1), strict=True)
            edits = {root.index: partial(_overwrite, changed, block) for root, block in blocks}
            return self._run(edits)[1:]

        def state_for(wanted: Outputs) -> State:
            wanted = wanted.where(replaced, output.detach()).where(changed, plain)
            if not head.discrete:
                return _solved(attempt, wanted)
            is_choice = not roots[0].tensor.is_floating_point()
            reached, found = attempt(chosen.reshape(len(sent), -1) if is_choice else wanted)
            if (_differs(head.forward(reached), sent) & changed).any():
                raise _cannot("its module could not have chosen that action")
            return found

        first, second = _outputs_for(head, chosen, plain)
        found = state_for(first)
        other = found if first.equal(second) else state_for(second)
        if not torch.allclose(found, other, 1e-5, 1e-6, equal_nan=True):
            raise _cannot(
                "it keeps its logits, or its mean before the tanh, which that action does not "
                "determine. Let it remember the action itself, such as a one-hot of the argmax"
            )
        return found.where(changed, own)


def _differs(a: Values, b: Values) -> Bool[Tensor, "row 1"]:
    """NaN does not count: an episode with such an action ends, and must not stop the others."""
    return ((a < b) | (a > b)).reshape(len(a), -1).any(dim=1, keepdim=True)


def _overwrite(
    rows: Bool[Tensor, "row 1"], values: Shaped[Tensor, "row width"], tensor: Shaped[Tensor, "..."]
) -> None:
    tensor.copy_(values.to(tensor).where(rows, tensor.reshape(values.shape)).view(tensor.shape))
