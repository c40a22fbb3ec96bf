"""What an environment gives the episode loop and the analyses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from hookedmesa.envs.record import Episodes
from hookedmesa.errors import InputError, check_count
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.step import Info
from hookedmesa.policy.trees import Rows, leaves

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_SEEDS = 64
FIRST_SEED = 10000
FIRST_FIT_SEED = 30000
MAX_SEEDS = 20_000
MAX_FIT_SEEDS = 256
MAX_SEED = 2**32 - 1

Picture = Callable[[], "Figure"]
Targets = dict[str, Shaped[Tensor, "episode ..."]]


class DidNotRepeatError(Exception):
    """A batch that relied on an episode being repeatable found that it was not."""


class Batch(ABC):
    """Episodes in progress, one seed to a row. There is no autoreset: a finished row is frozen."""

    @property
    @abstractmethod
    def running(self) -> Bool[Tensor, " row"]: ...

    @abstractmethod
    def observe(self) -> Rows:
        """Tensors that later steps leave alone."""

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

    def infos(self) -> Sequence[Info] | None:
        """The `info` that came with each row's current observation."""
        return None

    def masks(self) -> Bool[Tensor, "row output"] | None:
        """The actions that each row may take now."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release whatever the remaining rows hold."""


class OutcomeTarget(NamedTuple):
    """A readout that probes may decode from every step, and why that shows little."""

    name: str
    readout: str
    caveat: str


class Environment(ABC):
    """
    Attributes:
        judged: The readouts on which policies can be compared.
        main_readout: The one that shows how well an agent does, and so whether it is wrecked.
        main_range: The values that it can take, if they are bounded.
        directions: 1 for each readout on which more is known to be better, and -1 for less.
        unobservable: Conditions that no policy can tell from `clean`, each with the reason.
        max_rows: The most episodes that run at once.
        worker_rows: If each episode is stepped on its own, the most that a worker takes at once.
        runs_on_device: Whether they can run on an accelerator.
        comparison_stride: How many steps apart a policy's actions are compared with another's.
            Above 1 only where no episode can be short.
        repeats: Whether the same seed and actions give the same episode.
        notes: What a reader of the results should know, such as a step cap.
        inputs: The files that it was read from.
        channel_names: One for each value of the flattened observation, if they are known. A
            Dict's keys follow one another in the order of its space.
        arena: If the viewer draws it as a field: its `reach`, and the `width` of the goal's bump.
    """

    name: str
    max_steps: int
    judged: tuple[str, ...]
    main_readout: str = "return"
    main_range: tuple[float, float] | None = None
    directions: Mapping[str, int] = {"return": 1, "success": 1, "is_success": 1}
    unobservable: Mapping[str, str] = {}
    max_rows: int = 1024
    worker_rows: int | None = None
    runs_on_device: bool = False
    comparison_stride: int = 1
    repeats: bool = True
    notes: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    channel_names: tuple[str, ...] | None = None
    outcome_target: OutcomeTarget | None = None
    draws_episodes: bool = False
    arena: Mapping[str, float] = {}

    @abstractmethod
    def start(self, seeds: list[int], device: torch.device) -> Batch: ...

    @abstractmethod
    def fit(self, policy: HookedMesaPolicy) -> HookedMesaPolicy:
        """`policy`, with whatever it leaves to its environment filled in.

        Raises an InputError unless its observations and actions are this environment's.
        """

    @abstractmethod
    def probe_targets(self, episodes: Episodes) -> Targets:
        """What probes decode by default."""

    def start_sharing(self, seeds: list[int], device: torch.device) -> Batch:
        """As `start`, but equal episodes may be simulated once. See `DidNotRepeatError`."""
        return self.start(seeds, device)

    def for_policies(self, infos: Sequence[PolicyInfo]) -> "Environment":
        """This environment, with whatever these policies' side files add to it."""
        return self

    def observation_shapes(self) -> list[tuple[int, ...]]:
        """Of each array in one observation."""
        with closing(self.start(self.seeds(1), torch.device("cpu"))) as batch:
            return [tuple(part.shape[1:]) for part in leaves(batch.observe())]

    def check_repeats(self) -> None:  # noqa: B027
        """Set `repeats`, once. It is called before the first episode."""

    def rough_seconds(self, episodes: int) -> float:
        """About how long short episodes take to simulate. It decides only where they run."""
        return 0.0

    def survives_forks(self) -> bool:
        """Whether it gives the same episodes in copies of this process."""
        return False

    def remarks(self, policy: HookedMesaPolicy) -> list[str]:
        """What is allowed, but odd, about running this policy here."""
        return []

    def default_readout(self, gaps: Mapping[str, float]) -> str:
        """The readout to judge two policies on, given their mean difference on each."""
        return self.main_readout

    def training_steps(self, episodes: Episodes) -> Bool[np.ndarray, "2 episode step"] | None:
        """The steps that a probe trains on, and is tested on. None to split by episode."""
        return None

    def ceiling(self) -> "Controller | None":
        """A controller whose knowledge bounds what a probe can decode."""
        return None

    def picture(self, runs: Mapping[str, Episodes]) -> Picture:
        """If it `draws_episodes`, a picture of these runs side by side."""
        raise InputError(f"Episodes of {self.name} cannot be drawn.")

    def places(self, state: Mapping[str, Tensor], steps: int) -> Mapping[str, float]:
        """In an `arena`, the first row's `x`, `y`, `goal_x` and so on, after so many steps."""
        return {}

    def settings(self) -> dict[str, object]:
        return {"name": self.name, "max_steps": self.max_steps}

    def seeds(self, count: int | None = None, start: int | None = None) -> list[int]:
        """The seeds to evaluate on."""
        count = DEFAULT_SEEDS if count is None else count
        start = FIRST_SEED if start is None else start
        check_count("The number of seeds", count, 1, MAX_SEEDS)
        check_count("The first seed", start, 0, MAX_SEED - count + 1)
        return list(range(start, start + count))

    def held_out(self, seeds: list[int], fit_start: int | None) -> tuple[list[int], list[int]]:
        """Seeds to score on, and seeds to fit on. They overlap only if `fit_start` asks for it."""
        size = min(len(seeds), MAX_FIT_SEEDS)
        if fit_start is None:
            overlaps = min(seeds) < FIRST_FIT_SEED + size and max(seeds) >= FIRST_FIT_SEED
            fit_start = max(seeds) + 1 if overlaps else FIRST_FIT_SEED
        return seeds, self.seeds(size, fit_start)


class Controller(ABC):
    """A policy without a network, which can be run but not patched."""

    info: PolicyInfo

    @abstractmethod
    def act(self, obs: Rows) -> Shaped[Tensor, "row ..."]: ...

    @abstractmethod
    def environment(self, env: Environment) -> Environment:
        """`env` as this controller senses it."""

    def knowledge(self, obs: Float[Tensor, "row obs"]) -> Float[Tensor, "row feature"]:
        """What a probe may read in place of its layers."""
        raise InputError(f"The {self.info.name} controller has no layers to probe.")


def misfit(policy: HookedMesaPolicy, env: str, problem: str) -> InputError:
    return InputError(f"{policy.info.name} does not fit {env}: {problem}")
