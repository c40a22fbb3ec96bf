"""Keeping a batch's actions for a tape."""

import torch
from torch import Tensor

from hookedmesa.envs.protocol import Batch
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.loop import Move, Watcher
from hookedmesa.episodes.tape import Reel, Tape
from hookedmesa.policy.step import Step


class Taping(Watcher):
    def __init__(self, tape: Tape) -> None:
        self._wanted = torch.tensor(tape.seeds)
        self._present: Tensor | None = None
        self._places: list[Tensor] = []
        self._actions: list[Tensor] = []

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        if step.places is not self._present:
            self._rows = torch.isin(step.seeds, self._wanted.to(step.seeds)).nonzero()[:, 0]
            self._present, self._kept = step.places, step.places[self._rows]
            if step.number == 0:
                self._episodes, self._seeds = self._rows.cpu(), step.seeds[self._rows].cpu()
        if len(self._rows):
            self._places.append(self._kept)
            self._actions.append(move.action.index_select(0, self._rows))

    def reels(self, readouts: Readouts) -> list[Reel]:
        """`readouts` are the batch's."""
        if not self._places:
            return []
        places, order = torch.cat(self._places).cpu().sort(stable=True)
        starts = torch.searchsorted(places, self._places[0].cpu()).numpy()
        own = {name: column[self._episodes.numpy()] for name, column in readouts.items()}
        return [
            Reel(self._seeds.numpy(), own, starts, torch.cat(self._actions).cpu()[order].numpy())
        ]
