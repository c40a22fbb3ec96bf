"""What a batch of episodes leaves behind."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from hookedmesa.errors import InputError, check_count, unknown_name
from hookedmesa.policy.hooks import ActivationCache
from hookedmesa.policy.step import Info

Readouts = dict[str, Float[np.ndarray, " episode"]]
Table = Shaped[Tensor, "episode step ..."]


class Infos(Sequence[list[Info]]):
    """The `info` that each step returned.

    `infos[episode][step]` is that dict. `infos["key"]` has a key's numbers by episode and step,
    with NaN at a step that lacks it. `infos.at_reset[episode]` came with the first observation.
    """

    def __init__(self, episodes: list[list[Info]], at_reset: list[Info]) -> None:
        self._episodes, self.at_reset = episodes, at_reset

    def __len__(self) -> int:
        return len(self._episodes)

    def keys(self) -> list[str]:
        return list({key: None for steps in self._episodes for info in steps for key in info})

    def __contains__(self, key: object) -> bool:
        return key in self.keys()

    @overload
    def __getitem__(self, index: int) -> list[Info]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[Info]]: ...
    @overload
    def __getitem__(self, index: str) -> Float[Tensor, "episode step ..."]: ...
    def __getitem__(self, index: int | slice | str) -> Any:
        if not isinstance(index, str):
            return self._episodes[index]
        given = (info[index] for steps in self._episodes for info in steps if index in info)
        first = next(given, None)
        if first is None:
            raise unknown_name("key of info", index, self.keys())
        missing = np.full(np.shape(first), np.nan)
        table = np.zeros((len(self), max(map(len, self._episodes)), *missing.shape))
        try:
            for row, steps in zip(table, self._episodes, strict=True):
                row[: len(steps)] = [info.get(index, missing) for info in steps]
        except (TypeError, ValueError) as error:
            raise InputError(f"info[{index!r}] is not numbers of one shape.") from error
        return torch.from_numpy(table)


@dataclass(frozen=True, eq=False)
class Moment:
    """A point in an episode, from which an `Arm` can branch. `Episodes.moment` gives one.

    Attributes:
        seed: The episode's.
        actions: Those that were sent before it.
        cut: The most steps that a branch from it takes, counted from the episode's start.
    """

    seed: int
    actions: Shaped[Tensor, "_step ..."]
    cut: int | None = None


@dataclass(frozen=True)
class Episodes:
    """What `rollout` gives. Row i is `seeds[i]`, and steps after an episode's end are zero.

    Attributes:
        seeds: In the order that they were given.
        readouts: One number for each episode, by name.
        alive: Whether the episode took that step.
        observations: What was observed before each action. For Dict observations, a dict.
        actions: What the environment was sent.
        rewards: What each action earned.
        state: What the environment shows beyond the observation, before each action.
        infos: What each action's step returned as `info`, by `[episode][step]`. `infos["key"]` is
            one entry of them all.
        cache: The sites that `names_filter` picked.
    """

    seeds: list[int]
    readouts: Readouts
    alive: Bool[Tensor, "episode step"]
    observations: Any
    actions: Table
    rewards: Float[Tensor, "episode step"]
    state: dict[str, Table]
    infos: Infos
    cache: ActivationCache

    def moment(self, episode: int, step: int) -> Moment:
        """Just before an episode takes that step.

        Args:
            episode: Its row.
            step: Counted from 0, or back from the episode's end if it is negative.
        """
        length = int(self.alive[episode].sum())
        check_count(f"A step of episode {episode}", step, -length, length - 1)
        return Moment(self.seeds[episode], self.actions[episode, : step % length].clone())

    def __repr__(self) -> str:
        return f"Episodes({len(self.seeds)} seeds, readouts: {', '.join(self.readouts)})"


def join_readouts(blocks: Sequence[Readouts]) -> Readouts:
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
