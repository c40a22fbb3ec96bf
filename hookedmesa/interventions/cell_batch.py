"""Several cells of a sweep in one batch, since matrix products are fastest with many rows."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from hookedmesa.envs.protocol import Environment
from hookedmesa.episodes.loop import Actor, run_episodes
from hookedmesa.episodes.record import Readouts
from hookedmesa.policy.fast_policy import FastPolicy
from hookedmesa.policy.hook_point import Step
from hookedmesa.stats.sweep import ACTION_DISTANCES

# Continuous actions are compared at about this many steps of an episode.
COMPARED_STEPS = 10


class CellBatch:
    """Every seed for cell 0, then every seed for cell 1, and so on."""

    def __init__(self, cells: int, env: Environment, seeds: list[int], device: torch.device):
        self.cells, self.env, self.seeds, self.device = cells, env, seeds, device
        self._first_rows = torch.arange(cells + 1, device=device) * len(seeds)
        self._rows: Tensor | None = None
        self._edges: list[int] = []
        self._distances: Tensor | None = None

    def slices(self, step: Step) -> Iterator[tuple[int, slice]]:
        """Each cell that has episodes running, and where they are in the step's rows."""
        if step.rows is not self._rows:
            self._rows = step.rows
            self._edges = torch.searchsorted(step.rows, self._first_rows).tolist()
        for cell, (start, stop) in enumerate(pairwise(self._edges)):
            if start < stop:
                yield cell, slice(start, stop)

    def comparing(self, actor: Actor, recipient: FastPolicy, donor: FastPolicy) -> Actor:
        """`actor`, which also notes how far its actions are from the two policies' own."""
        discrete = recipient.policy.head.discrete
        stride = 1 if discrete else max(1, self.env.max_steps // COMPARED_STEPS)
        totals = self._distances = torch.zeros(self.cells * len(self.seeds), 3, device=self.device)

        def distance(a: Tensor, b: Tensor) -> Float[Tensor, " row"]:
            difference = (a != b).float() if discrete else (a - b).float()
            return torch.as_tensor(difference.reshape(len(a), -1).norm(dim=1))

        def act(step: Step) -> Tensor:
            action = actor(step)
            if step.number % stride == 0:
                own, donors = recipient.act(step.obs), donor.act(step.obs)
                pairs = ((action, own), (action, donors), (own, donors))
                distances = torch.stack([distance(*pair) for pair in pairs], dim=1)
                totals.index_add_(0, step.rows, distances * step.running[:, None])
            return action

        return act

    @torch.inference_mode()
    def run(self, actor: Actor, label: str) -> list[Readouts]:
        readouts = run_episodes(actor, self.env, self.seeds * self.cells, self.device, label=label)
        if self._distances is not None:
            readouts.update(
                zip(ACTION_DISTANCES, self._distances.T.double().cpu().numpy(), strict=True)
            )
        tables = {
            name: rearrange(values, "(cell seed) -> cell seed", cell=self.cells)
            for name, values in readouts.items()
        }
        return [{name: table[cell] for name, table in tables.items()} for cell in range(self.cells)]
