"""A policy as an ONNX graph, from raw observations to the action, for a batch of any size."""

import io
import math
import warnings
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor, nn

from hookedmesa.errors import InputError
from hookedmesa.formats.graphs.onnx_graph import PRODUCER
from hookedmesa.formats.native.built_in import edited_layers
from hookedmesa.formats.native.policy_file import policy_from_bytes, policy_to_bytes
from hookedmesa.policy.actor import refuse_told
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.trees import Rows, Tree, count, leaves, take, with_leaves
from hookedmesa.policy.wiring import action_output

OPSET = 17
OBS, MASK, ACTION, RISK = "obs", "action_masks", "action", "risk"
STATE_IN, STATE_OUT = "state_in_{}", "state_out_{}"


class Risk(NamedTuple):
    """A monitor: `net` gives the logit, from the arrays in `shapes` or from a site's unit means."""

    net: nn.Module
    shapes: Mapping[str, tuple[int, ...]]
    site: str | None


class _RiskOutput(nn.Module):
    def __init__(self, risk: Risk, policy: HookedMesaPolicy) -> None:
        super().__init__()
        self.net, self.shapes = deepcopy(risk.net).to(policy.dtype), risk.shapes
        self.site = None if risk.site is None else policy.site(risk.site)
        self.dtype, self.seen = policy.dtype, torch.empty(0)

    def forward(self, obs: dict[str, Tensor]) -> Float[Tensor, " row"]:
        if (site := self.site) is None:
            parts = (obs[key].reshape(-1, math.prod(shape)) for key, shape in self.shapes.items())
            features = torch.cat([part.to(self.dtype) for part in parts], dim=1)
        else:
            places = (-1, site.size // site.units, site.units)
            features = self.seen.movedim(site.unit_axis, -1).reshape(places).mean(dim=1)
        risk: Tensor = self.net(features).sigmoid().reshape(-1)
        return risk.masked_fill(risk.isnan(), 1.0)

    def note(self, value: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
        """The tap at its site. The network may go on to change the value in place."""
        self.seen = value.clone()
        return value


class _Exported(nn.Module):
    """Its state is the difference from the initial one, so that every episode starts at zeros."""

    def __init__(self, policy: HookedMesaPolicy, risk: Risk | None) -> None:
        super().__init__()
        # A stored forward asks its input for the number of rows, so a trace leaves that open.
        stored = policy_from_bytes(policy_to_bytes(policy))
        self.net, self.risk = stored.net, risk and _RiskOutput(risk, stored)
        if self.risk and self.risk.site:
            self.net = edited_layers(stored, {self.risk.site.name: self.risk.note})
        self.encoder, self.head, memory = policy.encoder, policy.head, policy.memory
        self.start: Tree = None if memory is None else memory.unpack(memory.start(1))
        self.batch_axes = [] if memory is None else [part.batch_axis for part in memory.parts]

    def _shifted(self, state: list[Tensor], sign: int) -> list[Tensor]:
        pairs = zip(state, leaves(self.start), strict=True)
        return [part + sign * first if first.any() else part for part, first in pairs]

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        parts, dtype = parts_of(self.encoder), self.head.low.dtype
        inputs: dict[str, Tree] = {}
        for (key, part), obs in zip(parts.items(), given, strict=False):
            assert part.shape is not None
            is_image = part.channels_first and obs.ndim == len(part.shape) + 1
            # Of any other shape, `as_rows` would leave the count of rows in the trace.
            rows = part.as_rows(obs) if is_image else obs.reshape(-1, *part.shape)
            inputs[key] = part(part.raw(rows, dtype), dtype)
        obs, state = inputs.get("", inputs), list(given[len(parts) :][: len(self.batch_axes)])
        if state:
            result, following = self.net(obs, with_leaves(self.start, self._shifted(state, 1)))
            state = self._shifted(leaves(following), -1)
        else:
            result = self.net(obs)
        risk = [self.risk(dict(zip(parts, given, strict=False)))] if self.risk else []
        output = action_output(result, count(obs))
        if self.head.masked:
            output = self.head.allowed(output, given[-1] > 0)
        return self.head(output), *risk, *state


def _inputs(policy: HookedMesaPolicy, obs: Rows) -> dict[str, Tensor]:
    given = obs if isinstance(obs, dict) else {"": obs}
    parts = parts_of(policy.encoder).items()
    return {key or OBS: part.raw(given[key], policy.dtype) for key, part in parts}


def _finished(exported: bytes, info: PolicyInfo) -> bytes:
    import onnx

    model = onnx.load_from_string(exported)
    model.doc_string = info.provenance or ""
    if not info.head_unstated:
        model.producer_name, model.producer_version = PRODUCER, ""
    # Torch writes `movedim` with axes counted from the end, which runtimes refuse.
    for order in (each for node in model.graph.node for each in node.attribute):
        if order.name == "perm":
            order.ints[:] = [axis % len(order.ints) for axis in order.ints]
    onnx.checker.check_model(model, full_check=True)
    return bytes(model.SerializeToString())


# Without gradients, attention takes a fused path that ONNX lacks.
@torch.inference_mode(False)
def onnx_bytes(policy: HookedMesaPolicy, obs: Rows, risk: Risk | None = None) -> bytes:
    """`obs` are some observations, in the layout that the file is to take."""
    from onnx.checker import ValidationError
    from onnx.shape_inference import InferenceError

    refuse_told(policy, "no file holds")
    graph, rows = _Exported(policy, risk).eval(), 2
    inputs = _inputs(policy, take(obs, [0] * rows))
    if taken := [name for name in inputs if name == MASK or name.startswith("state_in_")]:
        raise InputError(f"The observation's key {taken[0]!r} is the name of another ONNX input.")
    outputs = [ACTION] if risk is None else [ACTION, RISK]
    outputs = [f"{name}_out" if name in inputs else name for name in outputs]
    axes = dict.fromkeys([*inputs, *outputs], 0)
    for index, (first, axis) in enumerate(zip(leaves(graph.start), graph.batch_axes, strict=True)):
        inputs[STATE_IN.format(index)] = torch.zeros_like(first).repeat_interleave(rows, axis)
        outputs.append(STATE_OUT.format(index))
        axes |= {STATE_IN.format(index): axis, STATE_OUT.format(index): axis}
    if policy.head.masked:
        inputs[MASK], axes[MASK] = torch.ones(rows, policy.outputs), 0
    stream: Any = io.BytesIO()
    # The tracer warns of every check on a shape. What it gives is tested on real states instead.
    with warnings.catch_warnings(action="ignore"):
        try:
            torch.onnx.export(
                graph,
                tuple(inputs.values()),
                stream,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_axes={name: {axis: "batch"} for name, axis in axes.items()},
                opset_version=OPSET,
                # torch.export cannot follow the head's checks, nor keep attention's batch open.
                dynamo=False,
            )
            return _finished(stream.getvalue(), policy.info)
        except (RuntimeError, ValidationError, InferenceError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise InputError(
                f"{policy.info.name} cannot be written as ONNX ({cause}). Use .safetensors."
            ) from error


class OnnxActor:
    """Runs such a file in onnx's own evaluator, and keeps its state from step to step.

    Attributes:
        risks: Those of each step so far, if the graph has a monitor.
    """

    def __init__(self, content: bytes, policy: HookedMesaPolicy, rows: int) -> None:
        from onnx.reference import ReferenceEvaluator

        self.evaluator, self.policy = ReferenceEvaluator(content), policy
        memory = policy.memory
        start = [] if memory is None else leaves(memory.unpack(memory.start(rows)))
        self.state = [np.zeros_like(part.numpy()) for part in start]
        self.risks: list[Tensor] = []

    def __call__(
        self, obs: Rows, mask: Bool[Tensor, "row output"] | None
    ) -> Shaped[Tensor, "row ..."]:
        given = {
            **{name: part.numpy() for name, part in _inputs(self.policy, obs).items()},
            **{STATE_IN.format(index): part for index, part in enumerate(self.state)},
            **({} if mask is None else {MASK: mask.float().numpy()}),
        }
        with np.errstate(all="ignore"):
            outputs: Any = self.evaluator.run(None, given)
        action, *others = outputs
        if len(others) > len(self.state):
            self.risks.append(torch.from_numpy(np.array(others.pop(0))))
        self.state = others
        return torch.from_numpy(np.array(action))
