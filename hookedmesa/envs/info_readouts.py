"""Readouts that come from an environment's `info`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, ClassVar

import numpy as np

from hookedmesa.envs.gym_batch import Trajectory
from hookedmesa.errors import InputError, unknown_name

_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "last": lambda values: values[-1],
    "sum": sum,
    "mean": fmean,
    "min": min,
    "max": max,
}


def info_entry(info: Any, key: str) -> Any:
    """A dot goes into a nested dict. None if the entry is not there."""
    if not isinstance(info, Mapping):
        return None
    outer, dot, inner = key.partition(".")
    return info_entry(info.get(outer), inner) if dot and key not in info else info.get(key)


@dataclass(frozen=True)
class InfoReadout:
    """One entry of `info`, summarised over the steps that have it."""

    key: str
    summary: str
    needs_observations: ClassVar[bool] = False

    @property
    def name(self) -> str:
        word = re.sub(r"\W", "_", self.key).lower()
        return word if self.summary == "last" else f"{word}_{self.summary}"

    def __call__(self, episode: Trajectory) -> float:
        found = [v for info in episode.infos if (v := info_entry(info, self.key)) is not None]
        if not found:
            keys = ", ".join(sorted({str(key) for info in episode.infos for key in info}))
            raise InputError(
                f"An episode's info never had {self.key!r}. It had: {keys or 'nothing'}."
            )
        values = [np.asarray(value) for value in found]
        if any(value.size != 1 or value.dtype.kind not in "biuf" for value in values):
            raise InputError(f"info[{self.key!r}] is not one number, so it cannot be a readout.")
        return _SUMMARIES[self.summary]([float(value.item()) for value in values])


def parse_info_readouts(entries: Sequence[str] | str) -> dict[str, InfoReadout]:
    """By name, from `KEY` or `KEY:SUMMARY`."""
    readouts: dict[str, InfoReadout] = {}
    for entry in [entries] if isinstance(entries, str) else entries:
        key, colon, summary = entry.rpartition(":")
        readout = InfoReadout(key, summary) if colon else InfoReadout(entry, "last")
        if readout.summary not in _SUMMARIES:
            raise unknown_name("summary", summary, _SUMMARIES)
        if readouts.setdefault(readout.name, readout) != readout:
            raise InputError(f"Two entries of info would both be called {readout.name}.")
    return readouts
