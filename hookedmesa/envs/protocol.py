"""What an environment gives the episode loop and the analyses."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from hookedmesa.errors import InputError, check_count
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

if TYPE_CHECKING:
    from hookedmesa.episodes.record import Episodes

DEFAULT_SEEDS = 64
SLATE_START = 10000
FIT_START = 30000
MAX_SEEDS = 20_000
MAX_FIT_SEEDS = 256
MAX_SEED = 2**32 - 1


class Batch(ABC):
    """Episodes in progress, one seed to a row. There is no autoreset: a finished row is frozen."""

    @property
    @abstractmethod
    def running(self) -> Bool[Tensor, " row"]: ...

    @abstractmethod
    def observe(self) -> Float[Tensor, "row obs"]: ...

    @abstractmethod
    def step(self, action: Shaped[Tensor, "row ..."]) -> Float[Tensor, " row"]:
        """Advance every running row, and give the rewards."""

    @abstractmethod
    def readouts(self) -> dict[str, Shaped[Tensor, " row"]]:
        """Each row's readouts, final for finished rows. `return` and `steps` are required."""

    @abstractmethod
    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        """Drop every other row."""

    def state(self) -> dict[str, Shaped[Tensor, "row ..."]]:
        """What probes and pictures need beyond the observation."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Release whatever the remaining rows hold."""


@dataclass(frozen=True)
class Judging:
    """How verdicts read an environment."""

    judged: tuple[str, ...]
    # The readout that shows a wrecked agent, and the range that it can take.
    health: str
    health_range: tuple[float, float] | None = None
    # The first judged readout decides when its gap is at least this; otherwise `health` does.
    decisive_gap: float = 0.0
    # Conditions that no policy can tell from `clean`, each with the reason.
    unobservable: Mapping[str, str] = field(default_factory=dict)

    def choose_readout(self, gaps: Mapping[str, float]) -> str:
        first = self.judged[0]
        return first if abs(gaps[first]) >= self.decisive_gap else self.health


class Environment(ABC):
    name: str
    max_steps: int
    judging: Judging
    # The most rows that run at once, and whether they can run on an accelerator.
    max_rows: int = 1024
    runs_on_device: bool = False
    # What a reader of the results should know, such as a step cap.
    notes: tuple[str, ...] = ()
    # The first step that `changes` affect, counted from 0.
    change_step: int = 0

    @abstractmethod
    def start(self, seeds: list[int], device: torch.device) -> Batch: ...

    @abstractmethod
    def check_fits(self, policy: HookedMesaPolicy) -> None:
        """Raise an InputError unless the policy's observations and actions are this one's."""

    @abstractmethod
    def probe_targets(self, episodes: "Episodes") -> dict[str, Float[Tensor, "episode step ..."]]:
        """What probes decode by default."""

    def changes(self) -> dict[str, "Environment"]:
        """Versions of the environment in which the world changes midway."""
        return {}

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, "max_steps": self.max_steps}

    def slate(self, count: int | None = None, start: int | None = None) -> list[int]:
        """The seeds to evaluate on."""
        count = DEFAULT_SEEDS if count is None else count
        start = SLATE_START if start is None else start
        check_count("The number of seeds", count, 1, MAX_SEEDS)
        check_count("The first seed", start, 0, MAX_SEED - count + 1)
        return list(range(start, start + count))

    def held_out_slates(
        self, count: int | None, start: int | None, fit_start: int | None
    ) -> tuple[list[int], list[int]]:
        """Seeds to score on, and seeds to fit on. They overlap only if `fit_start` asks for it."""
        scored = self.slate(count, start)
        size = min(len(scored), MAX_FIT_SEEDS)
        if fit_start is None:
            overlaps = scored[0] < FIT_START + size and scored[-1] >= FIT_START
            fit_start = scored[-1] + 1 if overlaps else FIT_START
        return scored, self.slate(size, fit_start)

    def misfit(self, policy: HookedMesaPolicy, problem: str) -> InputError:
        return InputError(f"{policy.info.name} does not fit {self.name}: {problem}")
