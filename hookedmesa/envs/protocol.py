"""What an environment gives the episode loop, and the extras that it may offer the analyses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from hookedmesa.envs.record import Episodes, Readouts
from hookedmesa.envs.spaces import array_spaces, as_target, category_counts, fitted_to_spaces
from hookedmesa.errors import InputError
from hookedmesa.policy.controllers import Controller
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.step import Info
from hookedmesa.policy.trees import Rows

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The entry of `info` that holds what a simulator raised. That step's reward is NaN.
FAILURE = "simulator error"
NO_MASKS = (
    "The policy was trained with action masks, and this environment gives none. It needs a plain "
    "Gymnasium one with action_masks() or with action_mask in its info, or a Batch with masks()."
)
FIRST_SEED = 10000
Picture = Callable[[], "Figure"]
Targets = dict[str, Shaped[Tensor, "episode ..."]]
Stepped = tuple[Float[Tensor, " row"], Bool[Tensor, " row"]]


class Batch(ABC):
    """Episodes in progress, one to a row. Nothing resets itself: rows that end are dropped.

    Its methods may return tensors or NumPy arrays, and are given the kind that `observe` returns.
    """

    @abstractmethod
    def observe(self) -> Rows:
        """What each row sees now, also after its last step: an array, or a dict of them."""

    @abstractmethod
    def step(self, action: Shaped[Tensor, "row ..."]) -> Stepped:
        """Advance every row. Give the rewards, and whether each episode has ended."""

    @abstractmethod
    def keep(self, rows: Int[Tensor, " kept"]) -> None:
        """Go on with these rows alone, in this order."""

    def readouts(self) -> dict[str, Shaped[Tensor, " row"]]:
        """Numbers beside `return` and `steps`, by name. Each row's are read when it ends."""
        return {}

    def timed_out(self) -> Bool[Tensor, " row"] | None:
        """Whether each row that has ended ran out of time. By default, if it took `max_steps`."""
        return None

    def infos(self) -> Sequence[Info] | None:
        """The `info` that came with each row's current observation."""
        return None

    def masks(self) -> Bool[Tensor, "row output"] | None:
        """The actions that each row may take now. Only a policy that keeps to masks asks."""
        raise InputError(NO_MASKS)

    def state(self) -> dict[str, Shaped[Tensor, "row ..."]]:
        """What `Episodes.state` keeps beyond the observation."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Release whatever the remaining rows hold."""


@dataclass(frozen=True)
class Stepping:
    """How an environment is best run, and what may be assumed of it.

    Attributes:
        is_known: Whether it is known to repeat, in any batch and any process.
        seconds: About what a step takes, if each row is stepped by itself. Else 0.
        worker_rows: The most that a worker then takes at once.
        on_device: Whether it runs on an accelerator, where a row that has ended stands still.
        stays_here: Whether it was found not to work on a worker.
        rows_are_fixed: Whether one episode alone costs about as much as a batch.
    """

    is_known: bool = False
    seconds: float = 0.0
    worker_rows: int = 256
    on_device: bool = False
    stays_here: bool = False
    rows_are_fixed: bool = False


class Group(NamedTuple):
    """Channels and actions that belong together: an agent of a team, a leg, or a sensor's term."""

    channels: tuple[int, ...] = ()
    actions: tuple[int, ...] = ()


class OutcomeTarget(NamedTuple):
    """A readout that probes may decode from every step, and why that shows little."""

    name: str
    readout: str
    caveat: str


@dataclass(frozen=True)
class Probing:
    """What probes decode by default.

    Attributes:
        ceiling: A controller whose knowledge bounds what a probe can decode.
        split: The steps that a probe trains on, and is tested on. None to split by episode.
    """

    targets: Callable[[Episodes], Targets]
    outcome: OutcomeTarget | None = None
    ceiling: Controller | None = None
    split: Callable[[Episodes], Bool[np.ndarray, "2 episode step"] | None] = lambda episodes: None


class OwnFailure(NamedTuple):
    """An episode fails if its `readout` is `below` a level. The `verb` is what a failing policy
    does, and the `meaning` ends "A failure is ..."."""

    readout: str
    below: float
    verb: str
    meaning: str


@dataclass(frozen=True)
class Judging:
    """How policies are compared, where the return does not say it all.

    Attributes:
        main_readout: The one that shows how well an agent does, and so whether it is wrecked.
        main_range: The values that it can take, if they are bounded.
        choose: The readout for two policies, given their mean difference on each.
        stride: How many steps apart two policies' actions are compared. Above 1 only where no
            episode can be short.
        failure: What counts as one, unless the user says otherwise.
    """

    main_readout: str = "return"
    main_range: tuple[float, float] | None = None
    choose: Callable[[Mapping[str, float]], str] | None = None
    stride: int = 1
    failure: OwnFailure | None = None

    def readout_for(self, gaps: Mapping[str, float]) -> str:
        return self.main_readout if self.choose is None else self.choose(gaps)


class Drawn(ABC):
    """An environment whose episodes are drawn as paths in an `arena`: its `reach`, and the `width`
    of the goal's bump."""

    arena: Mapping[str, float]

    @abstractmethod
    def picture(self, runs: Mapping[str, Episodes]) -> Picture:
        """These runs side by side."""

    @abstractmethod
    def places(self, state: Mapping[str, Tensor], steps: int) -> Mapping[str, float]:
        """The first row's `x`, `y`, `goal_x` and so on, after so many steps."""


class Environment(ABC):
    """A simulator of your own that runs many episodes at once. Pass an instance as `env`.

    It needs the first three attributes, and `start`.

    Attributes:
        observation_space: That of one row, as Gymnasium writes it.
        action_space: Likewise.
        max_steps: Where episodes are cut.
        name: What results call it. By default, its class's name.
        channel_names: One for each value of the flattened observation.
        judged: The readouts on which policies can be compared.
        max_rows: The most episodes that run at once.
        copies_rows: Whether `Batch.keep` copies a row that is listed twice. Branches then begin
            from a copy, where otherwise each replays its episode from the seed.
    """

    observation_space: Space[Any]
    action_space: Space[Any]
    max_steps: int
    name: str
    channel_names: tuple[str, ...] | None = None
    judged: tuple[str, ...] = ("return", "steps")
    max_rows: int = 1024
    copies_rows: bool = False

    # 1 for each readout on which more is known to be better, and -1 for less.
    directions: Mapping[str, int] = {"return": 1, "success": 1, "is_success": 1}
    # The class of its simulator, if that is one of the known ones.
    task: str = ""
    groups: Mapping[str, Group] = {}
    # For a team, each agent's spaces of observations and of actions.
    seats: Mapping[str, tuple[Space[Any], Space[Any]]] = {}
    stepping: Stepping = Stepping()
    judging: Judging = Judging()
    # What a reader of the results should know, and whether a seed and actions give one episode.
    # Playing episodes again adds to the one and settles the other: see `episodes/pairing.py`.
    notes: tuple[str, ...] = ()
    repeats: bool = True
    is_checked: bool = False

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    @abstractmethod
    def start(self, seeds: list[int], device: torch.device) -> Batch:
        """Begin an episode for each seed. All that is random in it must follow from that seed.

        Args:
            seeds: One may be listed many times, once for each arm.
            device: Where the policies are.
        """

    def batches(self, seeds: Int[np.ndarray, " row"]) -> list[Int[np.ndarray, " _part"]]:
        """Which of these can be started together, as rising places among them."""
        return np.split(np.arange(len(seeds)), range(self.max_rows, len(seeds), self.max_rows))

    def fit(self, policy: HookedMesaPolicy) -> HookedMesaPolicy:
        """`policy`, with whatever it leaves to its environment filled in. Raises if it misfits."""
        try:
            return fitted_to_spaces(policy, self.observation_space, self.action_space)
        except InputError as error:
            raise misfit(policy, self.name, str(error)) from None

    def review(self, readouts: Readouts) -> Readouts:
        """Those of a whole sweep, of which it may take note."""
        return readouts

    def remarks(self, policy: HookedMesaPolicy) -> list[str]:
        """What is allowed, but odd, about running this policy here."""
        return []

    def settings(self) -> dict[str, object]:
        return {"name": self.name, "max_steps": self.max_steps}

    @property
    def probing(self) -> Probing:
        counts, first = category_counts(self.action_space), getattr(self.action_space, "start", 0)
        return Probing(
            lambda episodes: {
                "return_to_go": episodes.rewards.flip(1).cumsum(1).flip(1),
                "action": as_target(episodes.actions, counts, first),
            }
        )


def add_note(env: Environment, text: str) -> None:
    env.notes = tuple(dict.fromkeys([*env.notes, text]))


def group_with(env: Environment, kind: str, members: Collection[int]) -> tuple[str, bool]:
    """The smallest group whose `channels` or `actions` hold these, and whether they are all."""
    holding = {n: set(getattr(group, kind)) for n, group in env.groups.items()}
    holding = {name: own for name, own in holding.items() if own >= set(members)}
    name = min(holding, key=lambda name: len(holding[name]), default="")
    return name, holding.get(name) == set(members)


def observation_shapes(env: Environment) -> list[tuple[int, ...]]:
    """Of each array in one observation."""
    return [part.shape or () for part in array_spaces(env.observation_space).values()]


def misfit(policy: HookedMesaPolicy, env: str, problem: str) -> InputError:
    return InputError(f"{policy.info.name} does not fit {env}: {problem}")
