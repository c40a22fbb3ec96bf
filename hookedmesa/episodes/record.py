"""What a batch of episodes leaves behind."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from hookedmesa.errors import InputError
from hookedmesa.policy.cache import ActivationCache

MAX_RECORD_BYTES = 4 * 2**30
Readouts = dict[str, Float[np.ndarray, " episode"]]


@dataclass(frozen=True)
class Episodes:
    """Row i is `seeds[i]`. Step t holds what was true before action t, and that action's reward.

    Steps after an episode's end are zero, and false in `alive`.
    """

    seeds: list[int]
    readouts: Readouts
    alive: Bool[Tensor, "episode step"]
    observations: Float[Tensor, "episode step obs"]
    actions: Shaped[Tensor, "episode step ..."]
    rewards: Float[Tensor, "episode step"]
    state: dict[str, Shaped[Tensor, "episode step ..."]]
    cache: ActivationCache

    def __repr__(self) -> str:
        return f"Episodes({len(self.seeds)} seeds, readouts: {', '.join(self.readouts)})"


def join_readouts(blocks: Sequence[Readouts]) -> Readouts:
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


class Recorder:
    """Collects each step's rows, and lays them out as episode × step once the lengths are known."""

    def __init__(self) -> None:
        self._entries: dict[str, list[tuple[int, Tensor, Tensor]]] = defaultdict(list)
        self._bytes = 0

    def add(self, step: int, rows: Int[Tensor, " row"], values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self._entries[name].append((step, rows, value))
            self._bytes += value.nbytes
        if self._bytes > MAX_RECORD_BYTES:
            raise InputError(
                f"These episodes would keep more than {MAX_RECORD_BYTES >> 30} GiB. "
                "Use fewer seeds, or cache fewer layers."
            )

    def tables(self, alive: Bool[Tensor, "episode step"]) -> dict[str, Tensor]:
        tables = {}
        for name, entries in self._entries.items():
            table = entries[0][2].new_zeros((*alive.shape, *entries[0][2].shape[1:]))
            while entries:
                step, rows, value = entries.pop()
                if step < alive.shape[1]:
                    table[:, step].index_copy_(0, rows.to(table.device), value)
            tables[name] = table.cpu()
            tables[name][~alive] = 0
        return tables


def assemble(
    seeds: list[int],
    readouts: Readouts,
    world: Recorder,
    activations: Recorder | None = None,
    layer_names: dict[str, list[str]] | None = None,
) -> Episodes:
    steps = torch.from_numpy(readouts["steps"])
    alive = torch.arange(int(steps.max())) < steps[:, None]
    state = world.tables(alive)
    observations, actions, rewards = (state.pop(name) for name in ("obs", "action", "reward"))
    cache = ActivationCache(activations.tables(alive) if activations else {}, layer_names or {})
    return Episodes(seeds, readouts, alive, observations, actions, rewards, state, cache)
