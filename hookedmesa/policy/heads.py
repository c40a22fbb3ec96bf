"""From a network's output to the environment's deterministic action."""

from typing import Any

import torch
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike
from torch import Tensor, nn

from hookedmesa.errors import InputError, unknown_name

HEAD_KINDS = ("identity", "tanh", "clip", "argmax", "binary")


class ActionHead(nn.Module):
    """`identity`; `tanh`, rescaled to [low, high]; `clip` to [low, high]; `argmax`, within each
    group of `sizes` outputs for a multi-discrete action; or `binary`, 1 where positive."""

    low: Float[Tensor, " action"]
    high: Float[Tensor, " action"]
    centre: Float[Tensor, " action"]
    half_range: Float[Tensor, " action"]

    def __init__(
        self,
        kind: str = "identity",
        low: ArrayLike = -1.0,
        high: ArrayLike = 1.0,
        sizes: list[int] | None = None,
    ) -> None:
        super().__init__()
        if kind not in HEAD_KINDS:
            raise unknown_name("head", kind, HEAD_KINDS)
        self.kind, self.sizes = kind, sizes
        lows, highs = (torch.tensor(bound, dtype=torch.float32).flatten() for bound in (low, high))
        if not (lows <= highs).all() or (kind == "tanh" and not (highs - lows).isfinite().all()):
            raise InputError(f"Action bounds {lows.tolist()} to {highs.tolist()} are not usable.")
        bounds = {"low": lows, "high": highs}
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

    def forward(self, output: Float[Tensor, "*batch output"]) -> Shaped[Tensor, "..."]:
        if self.kind == "tanh":
            squashed = output.tanh()
            return self.centre + self.half_range * squashed if self._rescales else squashed
        if self.kind == "clip":
            return output.clamp(self.low, self.high)
        if self.kind == "identity":
            return output
        if output.isnan().any():
            raise InputError("The network's output is NaN, so it chooses no action.")
        if self.kind == "binary":
            return (output > 0).long()
        if self.sizes is None:
            return output.argmax(dim=-1)
        groups = torch.split(output, self.sizes, dim=-1)
        return torch.stack([group.argmax(dim=-1) for group in groups], dim=-1)

    def settings(self) -> dict[str, Any]:
        """The arguments that rebuild this head."""
        bounds = {"low": self.low.tolist(), "high": self.high.tolist()}
        return {"kind": self.kind, "sizes": self.sizes, **bounds}

    def __str__(self) -> str:
        if self.kind in ("tanh", "clip"):
            low, high = (", ".join(f"{v:g}" for v in b.tolist()) for b in (self.low, self.high))
            return f"{'tanh, scaled' if self.kind == 'tanh' else 'clip'} to [{low}] .. [{high}]"
        return self.kind if self.sizes is None else f"argmax in groups of {self.sizes}"
