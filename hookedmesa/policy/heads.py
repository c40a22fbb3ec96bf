"""From a network's output to the environment's action."""

import math
import re
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from numpy.typing import ArrayLike
from torch import Tensor, nn

from hookedmesa.errors import InputError, NotFiniteError, unknown_name
from hookedmesa.policy.step import NO_CHOICE, current_step

HEAD_KINDS = ("identity", "tanh", "clip", "argmax", "binary")
# What MaskablePPO puts in place of a forbidden action's logit.
MASKED_LOGIT = -1e8
# Some networks rule out an action themselves, with a logit that is at least this low.
RULED_OUT = -1e6
Outputs = Float[Tensor, "row output"]


class ActionHead(nn.Module):
    """What turns a network's output into an action.

    Args:
        kind: `identity`; `tanh`, rescaled to [low, high]; `clip` to [low, high]; `argmax`; or
            `binary`, which gives 1 where the output is positive.
        low: The lower bound. Without bounds they are ±1, except that in an environment `clip`
            takes that environment's.
        high: The upper bound.
        sizes: For a multi-discrete action, how many outputs each argmax is taken over. The kind
            `argmax:3,2` says the same.
        masked: Whether `argmax` keeps to the actions that the environment's masks allow.
        unit_clip: Whether `clip` clips to ±1 and then rescales to the bounds.
        env_bounds: Whether, without bounds, `tanh` is rescaled to the environment's, and `clip`
            does nothing outside an environment.

    Example:
        >>> ActionHead("clip", -2, 2)(torch.tensor([[3.0]]))
        tensor([[2.]])
    """

    low: Float[Tensor, " action"]
    high: Float[Tensor, " action"]
    centre: Float[Tensor, " action"]
    half_range: Float[Tensor, " action"]
    # The number of each discrete action's first choice, which its environment decides.
    first: Int[Tensor, "..."] | None

    def __init__(
        self,
        kind: str = "identity",
        low: ArrayLike | None = None,
        high: ArrayLike | None = None,
        sizes: list[int] | None = None,
        masked: bool = False,
        unit_clip: bool = False,
        env_bounds: bool = False,
    ) -> None:
        super().__init__()
        if ":" in kind:
            if not re.fullmatch(r"argmax:\d{1,6}(,\d{1,6})*", kind):
                raise InputError(f"The head {kind} is not understood. Write sizes as argmax:3,2.")
            kind, sizes = "argmax", list(map(int, re.findall(r"\d+", kind)))
        if kind not in HEAD_KINDS:
            raise unknown_name("head", kind, HEAD_KINDS)
        sizes = None if sizes is None else list(map(int, sizes))
        self.kind, self.sizes, self.masked, self.unit_clip = kind, sizes, masked, unit_clip
        self.env_bounds = env_bounds
        self.has_bounds = low is not None or high is not None
        # Until it meets its environment, a `clip` that defers to it must leave actions alone.
        limit = np.inf if kind == "clip" and env_bounds and not unit_clip else 1
        ends = (-limit if low is None else low, limit if high is None else high)
        lows, highs = (torch.tensor(np.asarray(end, np.float32)).flatten() for end in ends)
        scales = kind == "tanh" or unit_clip
        if not (lows <= highs).all() or (scales and not (highs - lows).isfinite().all()):
            raise InputError(f"Action bounds {lows.tolist()} to {highs.tolist()} are not usable.")
        bounds = {"low": lows, "high": highs, "first": None}
        bounds |= {"centre": (highs + lows) / 2, "half_range": (highs - lows) / 2}
        for name, values in bounds.items():
            self.register_buffer(name, values, persistent=False)
        self._rescales = bool((lows != -1).any() or (highs != 1).any())

    @property
    def discrete(self) -> bool:
        return self.kind in ("argmax", "binary")

    def check_fits(self, outputs: int) -> None:
        bounds_fit = {len(self.low), len(self.high)} <= {1, outputs}
        if not bounds_fit or (self.sizes is not None and sum(self.sizes) != outputs):
            raise InputError(f"The head ({self}) does not fit a network with {outputs} outputs.")
        if self.kind == "argmax" and outputs == 1:
            raise InputError("An argmax over one output is always 0. Choose a continuous head.")

    def action_shape(self, outputs: int) -> tuple[int, ...]:
        if self.kind != "argmax":
            return (outputs,)
        return () if self.sizes is None else (len(self.sizes),)

    def allowed(self, output: Outputs, mask: Bool[Tensor, "row output"] | None) -> Outputs:
        return output if mask is None else output.masked_fill(~mask, MASKED_LOGIT)

    def forward(self, output: Float[Tensor, "*batch output"]) -> Shaped[Tensor, "..."]:
        if self.kind == "tanh" or self.unit_clip:
            unit = output.clamp(-1, 1) if self.unit_clip else output.tanh()
            return self.centre + self.half_range * unit if self._rescales else unit
        if self.kind == "clip":
            return output.clamp(self.low, self.high)
        if self.kind == "identity":
            return output
        # One sum is the quickest look for NaN.
        if math.isnan(output.sum().item()) and (is_nan := output.isnan()).any():
            if current_step.get() is None:
                raise NotFiniteError("The network's output is NaN, so it chooses no action.")
            chosen = self.forward(output.nan_to_num())
            chosen[is_nan.any(dim=-1)] = NO_CHOICE
            return chosen
        if self.kind == "binary":
            return (output > 0).long()
        if self.sizes is None:
            chosen = output.argmax(dim=-1)
        else:
            groups = torch.split(output, self.sizes, dim=-1)
            chosen = torch.stack([group.argmax(dim=-1) for group in groups], dim=-1)
        return chosen if self.first is None else chosen + self.first

    def settings(self) -> dict[str, Any]:
        """The arguments that rebuild it."""
        low, high = (self.low.tolist(), self.high.tolist()) if self.has_bounds else (None, None)
        flags = {name: getattr(self, name) for name in ("masked", "unit_clip", "env_bounds")}
        return {"kind": self.kind, "low": low, "high": high, "sizes": self.sizes, **flags}

    def with_bounds(self, low: ArrayLike, high: ArrayLike) -> "ActionHead":
        return ActionHead(self.kind, low, high, unit_clip=self.unit_clip).to(self.low)

    def __str__(self) -> str:
        scaled = f"{self.kind}, scaled" if self.kind == "tanh" or self.unit_clip else self.kind
        if (self.kind == "clip" or self.env_bounds) and not self.has_bounds:
            return f"{scaled} to the environment's bounds"
        if self.kind in ("tanh", "clip"):
            low, high = (", ".join(f"{v:g}" for v in b.tolist()) for b in (self.low, self.high))
            return f"{scaled} to [{low}] .. [{high}]"
        groups = "" if self.sizes is None else f" in groups of {self.sizes}"
        return f"{self.kind}{groups}{', with masks' if self.masked else ''}"
