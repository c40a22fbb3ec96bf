"""Mulberry32 random streams, one for each seed and purpose."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

_WORD = 2**32


def _fnv1a(label: str) -> int:
    state = 0x811C9DC5
    for byte in label.encode():
        state = (state ^ byte) * 0x01000193 % _WORD
    return state


class Streams:
    """One stream for each seed, all advanced together."""

    def __init__(self, seeds: Sequence[int], label: str) -> None:
        salt = _fnv1a(label)
        self._state = np.array([seed * 1000003 % _WORD ^ salt for seed in seeds], dtype=np.uint32)

    def uniform(self, count: int) -> Float[np.ndarray, "seed count"]:
        increments = np.arange(1, count + 1, dtype=np.uint32) * np.uint32(0x6D2B79F5)
        word = self._state[:, None] + increments
        self._state = word[:, -1]
        word = (word ^ (word >> 15)) * (word | 1)
        word ^= word + (word ^ (word >> 7)) * (word | 61)
        return np.asarray((word ^ (word >> 14)) / float(_WORD))

    def normal(self, count: int) -> Float[np.ndarray, "seed count"]:
        draws = self.uniform(2 * count)
        radius = np.sqrt(-2 * np.log(np.maximum(draws[:, 0::2], 1e-12)))
        return np.asarray(radius * np.cos(2 * np.pi * draws[:, 1::2]))
