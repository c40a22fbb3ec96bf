"""Opening up torch's fused attention, wherever in a network it is called."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from jaxtyping import Float, Shaped
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

# In the order that they are computed, each with what its units are.
PARTS = {"q": "head", "k": "head", "v": "head", "tokens": "token", "pattern": "head", "z": "head"}
FUSED = (functional.scaled_dot_product_attention, functional.multi_head_attention_forward)
Taps = dict[str, Callable[[Tensor], Tensor]]
# Given the number of the call within the pass, the taps on its parts.
TapsOf = Callable[[int], Taps]
Heads = Float[Tensor, "..."]


def _pattern(query: Heads, key: Heads, mask: Tensor | None, is_causal: bool, scale: float) -> Heads:
    scores = query @ key.mT * scale
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    # A query that may attend to nothing gets nothing, as in torch's own kernels.
    is_blind = scores.isneginf().all(dim=-1, keepdim=True)
    return scores.masked_fill(is_blind, 0).softmax(dim=-1).masked_fill(is_blind, 0)


class TransformerEncoder(nn.TransformerEncoder):
    """Torch's, with the zeros that its nested tensors leave at padding, which hooks cannot keep."""

    def forward(
        self,
        src: Float[Tensor, "... width"],
        mask: Shaped[Tensor, "..."] | None = None,
        src_key_padding_mask: Shaped[Tensor, "..."] | None = None,
        is_causal: bool | None = None,
    ) -> Float[Tensor, "... width"]:
        if src_key_padding_mask is None or mask is not None or src.ndim != 3 or self.training:
            return super().forward(src, mask, src_key_padding_mask, is_causal)
        for layer in self.layers:
            src = layer(src, src_key_padding_mask=src_key_padding_mask)
        # Torch nests a sequence only if all of its padding is at the end.
        padded = src_key_padding_mask != 0
        is_nested = (padded[:, 1:] | ~padded[:, :-1]).all(dim=1, keepdim=True)
        src = src.masked_fill((padded & is_nested)[..., None], 0)
        return src if self.norm is None else self.norm(src)


class Attending(TorchFunctionMode):
    """While it `is_on`, it counts the calls of attention, and spells out those that have taps."""

    def __init__(self, taps_of: TapsOf, is_on: Callable[[], bool] = lambda: True) -> None:
        super().__init__()
        self.calls, self._taps_of, self._is_on = 0, taps_of, is_on
        # Within `nn.MultiheadAttention`: its taps, and then its pattern.
        self._pending: Taps | None = None
        self._pattern = torch.empty(0)

    def _spelt_out(
        self,
        taps: Taps,
        query: Heads,
        key: Heads,
        value: Heads,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Heads:
        def tapped(part: str, tensor: Heads) -> Heads:
            return taps[part](tensor) if part in taps else tensor

        query, key, value = tapped("q", query), tapped("k", key), tapped("v", value)
        if "tokens" in taps and key.shape[:-1] == value.shape[:-1]:
            both = tapped("tokens", torch.cat([key, value], dim=-1))
            key, value = both[..., : key.shape[-1]], both[..., key.shape[-1] :]
        if enable_gqa:
            key, value = (
                each.repeat_interleave(query.shape[-3] // each.shape[-3], -3)
                for each in (key, value)
            )
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        self._pattern = tapped("pattern", _pattern(query, key, attn_mask, is_causal, scale))
        return tapped("z", functional.dropout(self._pattern, dropout_p) @ value)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in FUSED or not self._is_on():
            return func(*args, **kwargs)
        if (taps := self._pending) is None:
            taps, self.calls = self._taps_of(self.calls), self.calls + 1
            if not taps:
                return func(*args, **kwargs)
        self._pending = None
        return self.opened(func, types, args, kwargs, taps)

    def opened(self, func: Any, types: Any, args: Any, kwargs: Any, taps: Taps) -> Any:
        """One call of either of `FUSED`, a step at a time."""
        if func is functional.scaled_dot_product_attention:
            return self._spelt_out(taps, *args, **kwargs)
        # Without weights to give, it makes the other call, with its heads apart.
        self._pending, gives_weights = taps, kwargs.get("need_weights", True)
        own = {"need_weights": False}
        # With weights it reads the mask, and without them it would go by this hint instead.
        if gives_weights and kwargs.get("attn_mask") is not None:
            own["is_causal"] = False
        with self:
            output, _ = redispatch_function(func, types, args, kwargs | own)
        if not gives_weights:
            return output, None
        weights = (
            self._pattern.mean(1) if kwargs.get("average_attn_weights", True) else self._pattern
        )
        return output, weights if output.ndim == 3 else weights[0]
