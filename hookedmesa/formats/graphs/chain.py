"""From an exported graph's operations to a policy. TorchScript and ONNX both end here.

A `Flow` is the observation with the operations that have been applied to it. An operation that
would make it anything but one chain of MLP layers is refused.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.formats.archives import check_size
from hookedmesa.formats.layers import linear
from hookedmesa.formats.normalizers import Normalizer, given_normalizer
from hookedmesa.formats.options import LoadOptions
from hookedmesa.policy.encoder import SMALLEST_DEVIATION
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo

MAX_OPERATIONS = 1000


class Affine(NamedTuple):
    scale: Float[Tensor, " unit"]
    shift: Float[Tensor, " unit"]


class Clip(NamedTuple):
    low: Float[Tensor, " unit"]
    high: Float[Tensor, " unit"]


class Argmax:
    pass


def not_supported(operation: str) -> InputError:
    return InputError(f"it uses {operation}, which is not part of a plain MLP.")


def _vector(value: Any) -> Float[Tensor, " unit"]:
    check_size([torch.as_tensor(value)])
    tensor = torch.as_tensor(value, dtype=torch.float64)
    if tensor.ndim and tensor.numel() != tensor.shape[-1]:
        raise not_supported(f"a constant of shape {tuple(tensor.shape)}")
    return tensor.flatten()


@dataclass(frozen=True)
class Flow:
    steps: tuple[nn.Module | Affine | Clip | Argmax, ...] = ()

    def then(self, step: nn.Module | Affine | Clip | Argmax) -> "Flow":
        if len(self.steps) >= MAX_OPERATIONS:
            raise InputError(f"it has more than the limit of {MAX_OPERATIONS:,} operations.")
        return Flow((*self.steps, step))

    def linear(self, weight: Any, bias: Any = None) -> "Flow":
        if not isinstance(weight, Tensor) or isinstance(bias, Flow):
            raise not_supported("a product of two computed values")
        check_size([weight])
        return self.then(
            linear(weight, None if bias is None else _vector(bias).expand(len(weight)))
        )

    def affine(self, scale: Any = 1.0, shift: Any = 0.0) -> "Flow":
        scale, shift = _vector(scale), _vector(shift)
        last, earlier = self.steps[-1:], Flow(self.steps[:-1])
        match last:
            case [Affine() as old]:
                return earlier.then(Affine(old.scale * scale, old.shift * scale + shift))
            case [nn.Linear() as old]:
                bias = shift if old.bias is None else old.bias * scale + shift
                return earlier.linear(old.weight * scale[:, None], bias)
        return self.then(Affine(scale, shift))

    def clip(self, low: Any, high: Any) -> "Flow":
        low, high = -torch.inf if low is None else low, torch.inf if high is None else high
        return self.then(Clip(_vector(low), _vector(high)))

    def width(self) -> int:
        last = self.steps[-1] if self.steps else None
        if not isinstance(last, nn.Linear):
            raise not_supported("a split that does not follow a Linear layer")
        return last.out_features

    def part(self, start: int, stop: int) -> "Flow":
        """Some of a Linear layer's outputs, such as the mean beside a log deviation."""
        rows, last = slice(start, min(stop, self.width())), self.steps[-1]
        assert isinstance(last, nn.Linear)
        return Flow(self.steps[:-1]).linear(
            last.weight[rows], None if last.bias is None else last.bias[rows]
        )


def arithmetic(operation: str, left: Any, right: Any) -> Any:
    """`add`, `sub`, `mul` or `div`, of flows and constants."""
    if not isinstance(left, Flow) and not isinstance(right, Flow):
        return getattr(torch, operation)(_vector(left), _vector(right))
    if isinstance(left, Flow) and isinstance(right, Flow):
        plain, gated = sorted((left, right), key=lambda flow: len(flow.steps))
        shared = len(gated.steps) == len(plain.steps) + 1 and all(
            a is b for a, b in zip(plain.steps, gated.steps, strict=False)
        )
        if operation == "mul" and shared and isinstance(gated.steps[-1], nn.Sigmoid):
            return plain.then(nn.SiLU())
        raise not_supported(f"{operation} of two branches (a skip connection or a gate)")
    if isinstance(right, Flow):
        if operation == "div":
            raise not_supported("division by a computed value")
        left, right = (right.affine(-1.0) if operation == "sub" else right), left
        operation = "add" if operation == "sub" else operation
    constant = _vector(right)
    if operation in ("add", "sub"):
        return left.affine(shift=constant if operation == "add" else -constant)
    return left.affine(scale=constant if operation == "mul" else 1 / constant)


def _take_head(steps: list[Any]) -> ActionHead | None:
    match steps[-2:]:
        case [nn.Tanh(), Affine(scale, shift)] if (scale > 0).all():
            del steps[-2:]
            return ActionHead("tanh", (shift - scale).tolist(), (shift + scale).tolist())
    match steps[-1]:
        case nn.Tanh():
            head = ActionHead("tanh")
        case Clip(low, high):
            head = ActionHead("clip", low.tolist(), high.tolist())
        case Argmax():
            head = ActionHead("argmax")
        case _:
            return None
    steps.pop()
    return head


def _take_normalizer(steps: list[Any], inputs: int) -> Normalizer | None:
    if not isinstance(steps[0], Affine):
        return None
    scale, shift = (part.expand(inputs) for part in steps.pop(0))
    if not ((scale > 0) & (scale <= 1 / SMALLEST_DEVIATION)).all():
        raise not_supported("an observation scale that is zero, negative or huge")
    clip, step = None, steps[0]
    if isinstance(step, Clip) and len(step.high) == 1 and step.low.equal(-step.high):
        clip = float(steps.pop(0).high)
    note = "Observations are normalised with the statistics in the graph."
    return Normalizer(note, (-shift / scale).numpy(), (1 / scale).numpy(), clip)


def _as_module(step: Any) -> nn.Module:
    match step:
        case nn.Module():
            return step
        case Clip(low, high) if len(low) == len(high) == 1:
            return nn.Hardtanh(float(low), float(high))
    raise not_supported(f"{type(step).__name__.lower()} between its layers")


def to_policy(output: Any, kind: str, options: LoadOptions) -> HookedMesaPolicy:
    options.refuse("activation")
    steps: list[Any] = list(output.steps) if isinstance(output, Flow) else []
    first = next((step for step in steps if isinstance(step, nn.Linear)), None)
    if first is None:
        raise InputError("its output is not one action, computed by Linear layers.")
    head, normalizer = _take_head(steps), _take_normalizer(steps, first.in_features)
    options.refuse(*["head"] * (head is not None), *["normalizer"] * (normalizer is not None))
    normalizer = normalizer or given_normalizer(options) or Normalizer()
    return HookedMesaPolicy(
        nn.Sequential(*map(_as_module, steps)),
        head=head or options.head or "identity",
        info=PolicyInfo(format=kind, notes=normalizer.notes),
        **normalizer.arguments(),
    )
