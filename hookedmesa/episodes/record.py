"""Keeping whole episodes, within a limit."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.envs.protocol import Batch
from hookedmesa.envs.record import Episodes, Infos, Readouts
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import Log, bytes_in
from hookedmesa.errors import InputError
from hookedmesa.policy.hooks import ActivationCache
from hookedmesa.policy.step import Info, Step
from hookedmesa.policy.trees import leaves, mapped, take

MAX_RECORD_BYTES = 4 * 2**30


class Recorder(Log):
    """Keeps every step of a single arm on the trial's seeds."""

    def __init__(self, trial: Trial, sites: Sequence[str] = ()) -> None:
        super().__init__()
        self.seeds, self.sites = trial.seeds, sites

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        values = [step.obs, batch.state(), dict(move.kept), move.action]
        self.entries.append(
            [step.number, step.rows, step.infos if step.number == 0 else None, values]
        )

    def after(self, step: Step, reward: Float[Tensor, " row"], batch: Batch) -> None:
        number, rows, at_reset, values = self.entries.pop()
        rows, values = mapped(Tensor.cpu, (rows, [*values, reward]))
        if not step.running.all():
            rows, values = take((rows, values), step.running.cpu())
        self.entries.append((number, rows, values, at_reset, infos := batch.infos()))
        if number == 0:
            info_bytes = bytes_in(infos[0]) if infos and infos[0] else 0
            self._step_bytes = sum(part[0].nbytes for part in leaves(values)) + info_bytes
        if (number + 1) * len(self.seeds) * self._step_bytes > MAX_RECORD_BYTES:
            raise InputError(
                f"Recording {len(self.seeds):,} episodes of over {number:,} steps would take more "
                f"than {MAX_RECORD_BYTES / 2**30:g} GiB. Use fewer seeds or shorter episodes, or "
                "keep fewer sites."
            )

    def episodes(self, readouts: Readouts, layers: Mapping[str, Sequence[str]]) -> Episodes:
        """It lets go of each step as that is written, so that little is held twice."""
        steps = torch.from_numpy(readouts["steps"])
        shape = len(self.seeds), int(steps.max())

        def table_for(part: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "episode step ..."]:
            """NumPy's zeros take up memory only where they are written. It has no bfloat16."""
            dtype = np.float32 if part.dtype == torch.bfloat16 else part.numpy().dtype
            return torch.from_numpy(np.zeros(shape + part.shape[1:], dtype))

        tables = mapped(table_for, self.entries[0][2])
        infos: list[list[Info]] = [[{}] * int(length) for length in steps.tolist()]
        at_reset: list[Info] = [{} for _ in self.seeds]
        columns = leaves(tables)
        while self.entries:
            number, rows, values, first, after = self.entries.pop()
            for table, part in zip(columns, leaves(values), strict=True) if len(rows) else ():
                table[:, number].index_copy_(0, rows, part.to(table.dtype))
            for row, info in zip(rows.tolist(), after or (), strict=False):
                infos[row][number] = info
            for row, info in zip(rows.tolist(), first or (), strict=False):
                at_reset[row] = info
        observations, state, kept, actions, rewards = tables
        return Episodes(
            seeds=self.seeds,
            readouts=readouts,
            alive=torch.arange(shape[1]) < steps[:, None],
            observations=observations,
            actions=actions,
            rewards=rewards,
            state=state,
            infos=Infos(infos, at_reset),
            cache=ActivationCache(kept, layers),
        )
