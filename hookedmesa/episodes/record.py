"""Keeping whole episodes, within a limit."""

import sys
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.envs.protocol import Batch
from hookedmesa.envs.record import Episodes, Infos, Readouts
from hookedmesa.episodes.loop import Move, Watcher
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError
from hookedmesa.policy.hooks import ActivationCache
from hookedmesa.policy.step import Info, Step

MAX_RECORD_BYTES = 4 * 2**30
Key = tuple[str, str]


def too_much(seeds: int, steps: int) -> InputError:
    return InputError(
        f"Recording {seeds:,} episodes of over {steps:,} steps would take more than "
        f"{MAX_RECORD_BYTES / 2**30:g} GiB. Use fewer seeds or shorter episodes, or keep "
        "fewer sites."
    )


def always_fits(step_bytes: int, trial: Trial) -> bool:
    return step_bytes * len(trial.seeds) * trial.env.max_steps <= MAX_RECORD_BYTES


def _bytes_in(value: object) -> int:
    inner = value.values() if isinstance(value, dict) else value if type(value) is list else ()
    return sys.getsizeof(value) + sum(map(_bytes_in, inner))


class Recorder(Watcher):
    """Writes each step of a single arm straight into tables of episode × step."""

    def __init__(self, trial: Trial, sites: Sequence[str] = ()) -> None:
        self.trial, self.sites = trial, sites
        self.steps_allowed = trial.env.max_steps
        self._tables: dict[Key, Tensor] = {}
        self._infos: list[list[Info]] = [[] for _ in trial.seeds]
        self._at_reset: list[Info] = [{} for _ in trial.seeds]
        self._pending: dict[Key, Tensor] = {}

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        if step.number == 0:
            for row, info in zip(step.rows.tolist(), step.infos or (), strict=False):
                self._at_reset[row] = info
        obs = step.obs if isinstance(step.obs, dict) else {"": step.obs}
        groups = {
            "obs": obs,
            "state": batch.state(),
            "cache": move.kept,
            "action": {"": move.action},
        }
        self._pending = {(g, name): v for g, values in groups.items() for name, v in values.items()}

    def _allocate(self, values: Mapping[Key, Tensor], info: Info) -> None:
        seeds = len(self.trial.seeds)
        step_bytes = sum(value[0].nbytes for value in values.values()) + _bytes_in(info) * bool(
            info
        )
        self.steps_allowed = min(self.steps_allowed, MAX_RECORD_BYTES // (seeds * step_bytes))
        for key, value in values.items():
            row = value[0].cpu().numpy()
            # NumPy's zeros take up memory only where they are written.
            shape = (seeds, self.steps_allowed, *row.shape)
            self._tables[key] = torch.from_numpy(np.zeros(shape, row.dtype))

    def after(self, step: Step, reward: Float[Tensor, " row"], batch: Batch) -> None:
        values, infos = self._pending | {("reward", ""): reward}, batch.infos()
        if not self._tables:
            self._allocate(values, infos[0] if infos else {})
        running, rows = step.running.cpu(), step.rows.cpu()
        if step.number >= self.steps_allowed:
            raise too_much(len(self.trial.seeds), self.steps_allowed)
        chosen = slice(None) if running.all() else running
        for key, value in values.items():
            self._tables[key][:, step.number].index_copy_(0, rows[chosen], value.cpu()[chosen])
        for row, info in zip(rows.tolist(), infos or (), strict=False):
            self._infos[row].append(info)

    def episodes(self, readouts: Readouts, layers: Mapping[str, Sequence[str]]) -> Episodes:
        steps = torch.from_numpy(readouts["steps"])
        longest = int(steps.max())
        groups: dict[str, dict[str, Tensor]] = {"state": {}, "cache": {}}
        for (group, name), table in self._tables.items():
            table = table[:, :longest]
            # A copy of a large table would double the memory that it takes.
            small = table.nbytes < MAX_RECORD_BYTES // 16
            groups.setdefault(group, {})[name] = table.contiguous() if small else table
        infos = [own or [{}] * int(n) for own, n in zip(self._infos, steps.tolist(), strict=True)]
        return Episodes(
            seeds=self.trial.seeds,
            readouts=readouts,
            alive=torch.arange(longest) < steps[:, None],
            observations=groups["obs"].get("", groups["obs"]),
            actions=groups["action"][""],
            rewards=groups["reward"][""],
            state=groups["state"],
            infos=Infos(infos, self._at_reset),
            cache=ActivationCache(groups["cache"], layers),
        )
