"""Agents without a network to look into: functions, classes and objects that choose actions."""

import copy
import inspect
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from hookedmesa import user_code
from hookedmesa.errors import InputError
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.step import NO_CHOICE, Step

METHODS = ("__call__", "act", "select_action", "predict")
# The names of a parameter that takes back the state which was returned beside the last action.
STATES = ("state", "hidden", "hidden_state", "rnn_state", "lstm_states", "carry")
# Each episode gets a copy of weights up to so many, and shares larger ones.
MOST_COPIED_WEIGHTS = 100_000
# So many of a batch's episodes are shown again to a new instance, in so many batches.
CHECKED_EPISODES, CHECKED_BATCHES = 2, 4
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator, Space)
_ACTING_STREAM, _RESET_STREAM = 5, 6
Actions = Shaped[Tensor, "row ..."]


@dataclass
class Episodic:
    """What a controller has for one batch.

    Attributes:
        kept: Whatever it keeps for each episode, by place.
        errors: What it raised in each episode, to which it then gave an action that is no number.
    """

    observation_space: Space[Any]
    action_space: Space[Any]
    sample: bool
    kept: dict[int, Any] = field(default_factory=dict)
    errors: dict[int, BaseException] = field(default_factory=dict)


class Composite:
    """An agent that is made of others."""


class Controller(ABC):
    """It can be run, compared and handed over to, but has no sites inside it.

    Attributes:
        has_memory: Whether it must see every step of an episode.
    """

    info: PolicyInfo
    has_memory: bool = False
    can_sample: bool = False
    needs_masks: bool = False

    @abstractmethod
    def act(self, step: Step, batch: Episodic) -> Actions: ...

    def tell(  # noqa: B027
        self, step: Step, sent: Actions, reward: Float[Tensor, " row"], batch: Episodic
    ) -> None:
        """What the environment was sent, which another agent may have chosen."""

    def finish(self, batch: Episodic) -> None:  # noqa: B027
        """The batch's last episode has ended."""

    def environment(self, env: Any) -> Any:
        """`env` as this controller senses it."""
        return env

    def knowledge(self, obs: Float[Tensor, "row obs"]) -> Float[Tensor, "row feature"]:
        """What a probe may read in place of its layers."""
        raise InputError(f"The {self.info.name} controller has no layers to probe.")


def method_of(source: object) -> str | None:
    """The one by which it acts; for a class, by which its instances do."""
    kind = source if isinstance(source, type) else type(source)
    # A torch module's own call may give its loss, or its raw output.
    names = METHODS[1:] if issubclass(kind, nn.Module) else METHODS
    return next((name for name in names if any(name in vars(base) for base in kind.__mro__)), None)


def _is_function(source: object) -> bool:
    return inspect.isroutine(source) or isinstance(source, partial)


def _is_model(source: object) -> bool:
    """Of Stable-Baselines3 or SBX. It is handed its state, so one serves every episode."""
    return any(base.__name__ in ("BaseAlgorithm", "BasePolicy") for base in type(source).__mro__)


def _parameters(function: Callable[..., Any]) -> list[str]:
    """Those that are left to fill: what the user bound in a `partial` stays as it is."""
    bound = {"self", *(function.keywords if isinstance(function, partial) else ())}
    try:
        return [name for name in inspect.signature(function).parameters if name not in bound]
    except ValueError:
        return []


def _generators_among(values: Iterable[object]) -> list[Any]:
    reached = (getattr(value, "action_space", value) for value in values)
    return [each for each in reached if isinstance(each, _GENERATORS)]


def _reseed(generators: Iterable[Any], seed: int) -> None:
    for number, generator in enumerate(generators):
        own = (seed + number) % 2**32
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        else:
            generator.seed(own)


@contextmanager
def streams_put_back() -> Iterator[None]:
    """The environment and the user's program draw from the global streams too."""
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])


def _seeds(step: Step, stream: int) -> list[int]:
    found: list[int] = (step.uniform(1, stream)[:, 0] * 2**32).long().tolist()
    return found


def _as_given(rows: Any, space: Space[Any]) -> list[Any]:
    """Each row as a value of the space, as Gymnasium would pass it."""
    if isinstance(rows, dict):
        assert isinstance(space, spaces.Dict)
        columns = [_as_given(part, space[key]) for key, part in rows.items()]
        return [dict(zip(rows, row, strict=True)) for row in zip(*columns, strict=True)]
    array = rows.cpu().numpy().astype(space.dtype).reshape(-1, *(space.shape or ()))
    return array.tolist() if isinstance(space, spaces.Discrete) else list(array)


def _no_action(space: Space[Any]) -> np.ndarray:
    nothing = np.nan if isinstance(space, spaces.Box) else NO_CHOICE
    return np.full(space.shape or (), nothing).ravel()


class _Asked(NamedTuple):
    obs: Any
    mask: Any
    seed: int


@dataclass
class _Episode:
    """One episode's own controller. If it has a `history`, that gains each question with its
    answer, and each thing that it is told."""

    own: Any
    seed: int
    history: list[tuple[Any, Any]] | None
    state: Any = None
    is_new: bool = True


class UsersController(Controller):
    """
    Args:
        source: A function of one observation, or a class or an object that acts.
        make: It made `source`, a function, and makes each episode its own.
    """

    def __init__(self, source: Any, make: Callable[[], Any] | None = None) -> None:
        name = getattr(make or source, "__name__", type(source).__name__)
        self.info, self._method = PolicyInfo(name.strip("<>"), "controller"), method_of(source)
        # A method goes with its object, which holds its state.
        if inspect.ismethod(source) and not isinstance(source.__self__, type):
            source, self._method = source.__self__, source.__name__
        self._source, self._make = source, source if isinstance(source, type) else make
        acts = source if _is_function(source) else getattr(source, str(self._method))
        self._parameters, self._batches_checked = _parameters(acts), 0
        # The first parameter is the observation, even if it is named `state`.
        self._state = next((name for name in self._parameters[1:] if name in STATES), None)
        self._is_shared = _is_model(source) or (make is None and _is_function(source))
        self.has_memory = self._state is not None or make is not None or not _is_function(source)
        self.can_sample = "deterministic" in self._parameters
        self.needs_masks = "action_masks" in self._parameters
        # Those that every episode would share are seeded before each call.
        self._streams = list[Any]()
        if inspect.isfunction(getattr(acts, "__func__", acts)) and not _is_model(source):
            found = inspect.getclosurevars(acts)
            self._streams = _generators_among([*found.nonlocals.values(), *found.globals.values()])

    def _seed_streams(self, seed: int) -> None:
        _reseed((random, np.random, torch.default_generator, *self._streams), seed)

    def _begin(self, seed: int) -> Any:
        if self._is_shared:
            return self._source
        self._seed_streams(seed)
        copies: dict[int, Any] = {}
        for part in (self._source, *getattr(self._source, "__dict__", {}).values()):
            weights = list(part.parameters()) if isinstance(part, nn.Module) else []
            if sum(each.numel() for each in weights) > MOST_COPIED_WEIGHTS:
                copies |= {id(each): each for each in weights}
            if _is_model(part):
                copies[id(part)] = part
        own = self._make() if self._make else copy.deepcopy(self._source, copies)
        # Otherwise every episode might draw the same numbers.
        parts = [*getattr(own, "__dict__", {}).values(), *copies.values()]
        _reseed((each for each in parts if isinstance(each, _GENERATORS)), seed)
        if isinstance(own, nn.Module):
            own.eval()
        if hasattr(own, "reset"):
            own.reset(**({"seed": seed} if "seed" in _parameters(own.reset) else {}))
        return own

    def _call(self, episode: _Episode, asked: _Asked, sample: bool) -> Any:
        own, obs = episode.own, asked.obs
        self._seed_streams(asked.seed)
        offered = {"deterministic": not sample, "action_masks": asked.mask}
        if "episode_start" in self._parameters:
            offered["episode_start"] = np.array([episode.is_new])
        if self._state and (episode.state is not None or "episode_start" in offered):
            offered[self._state] = episode.state
        if _is_model(own) and (statistics := getattr(own, "_vec_normalize_env", None)):
            obs = statistics.normalize_obs(obs)
        # LeRobot's policies take a batch of named tensors.
        if isinstance(own, nn.Module) and "batch" in self._parameters:
            named = obs if isinstance(obs, dict) else {"observation.state": obs}
            obs = {key: torch.as_tensor(part).float()[None] for key, part in named.items()}
        acts = own if _is_function(own) else getattr(own, str(self._method))
        given = acts(obs, **{name: offered[name] for name in offered.keys() & self._parameters})
        episode.is_new = False
        # As Stable-Baselines3 gives it, with a state beside it.
        is_pair = isinstance(given, tuple) and len(given) == 2
        if is_pair and (self._state or not all(map(np.isscalar, given))):
            has_scalars = all(getattr(each, "shape", None) == () for each in given)
            given, episode.state = (given, None) if has_scalars else given
        return given

    def _checked(self, given: Any, space: Space[Any]) -> np.ndarray:
        action = np.array(given.numpy(force=True) if isinstance(given, Tensor) else given)
        fits = action.dtype.kind in "biuf" and action.size == np.prod(space.shape or ())
        if fits and not isinstance(space, spaces.Box):
            whole = action.astype(space.dtype).reshape(space.shape or ())
            fits = (whole.ravel() == action.ravel()).all() and space.contains(whole)
        if not fits:
            raise InputError(f"{self.info.name} gave {given!r:.80}, and the actions are {space}.")
        return action.ravel()

    def _action(self, place: int, asked: _Asked, batch: Episodic) -> np.ndarray:
        episode, space = batch.kept[place], batch.action_space
        question = None if episode.history is None else copy.deepcopy(asked)
        # Once it has raised, its state is unsound, even if another agent was acting then.
        if self.has_memory and place in batch.errors:
            return _no_action(space)
        try:
            given = self._call(episode, asked, batch.sample)
        # It is anyone's code, and its failure need cost no other episode.
        except (Exception, SystemExit) as error:
            batch.errors[place], episode.history = error, None
            return _no_action(space)
        action = self._checked(given, space)
        if episode.history is not None:
            episode.history.append((question, action))
        return action

    def act(self, step: Step, batch: Episodic) -> Actions:
        places, space = step.places.tolist(), batch.action_space
        masks = [None] * len(places) if step.mask is None else step.mask.numpy(force=True)
        seen = _as_given(step.obs, batch.observation_space)
        questions = map(_Asked, seen, masks, _seeds(step, _ACTING_STREAM))
        with streams_put_back():
            if not batch.kept.keys() >= set(places):
                self._begin_new(places, _seeds(step, _RESET_STREAM), batch)
            actions = [self._action(*own, batch) for own in zip(places, questions, strict=True)]
        dtype = np.promote_types(space.dtype, np.float32) if isinstance(space, spaces.Box) else int
        table = torch.from_numpy(np.array(actions, dtype)).to(step.rows.device)
        return table[:, 0] if isinstance(space, spaces.Discrete) else table

    def _begin_new(self, places: list[int], seeds: list[int], batch: Episodic) -> None:
        checks = CHECKED_EPISODES if self._batches_checked < CHECKED_BATCHES else 0
        with user_code.running(f"Beginning an episode of {self.info.name}"):
            for place, seed in zip(places, seeds, strict=True):
                if place not in batch.kept:
                    history = list[Any]() if len(batch.kept) < checks else None
                    batch.kept[place] = _Episode(self._begin(seed), seed, history)

    def tell(
        self, step: Step, sent: Actions, reward: Float[Tensor, " row"], batch: Episodic
    ) -> None:
        if not hasattr(self._source, "tell"):
            return
        told = zip(_as_given(sent, batch.action_space), reward.tolist(), strict=True)
        with user_code.running(self.info.name):
            for place, both in zip(step.places.tolist(), told, strict=True):
                episode = batch.kept[place]
                if episode.history is not None:
                    episode.history.append((None, copy.deepcopy(both)))
                episode.own.tell(*both)

    def _repeats(self, played: _Episode, batch: Episodic) -> bool:
        again = _Episode(self._begin(played.seed), played.seed, None)
        for asked, answer in played.history or ():
            if asked is None:
                again.own.tell(*answer)
                continue
            action = self._checked(self._call(again, asked, batch.sample), batch.action_space)
            if not np.allclose(action, answer, 1e-5, 1e-7, equal_nan=True):
                return False
        return True

    def finish(self, batch: Episodic) -> None:
        self._batches_checked += len(batch.kept) > 1
        with streams_put_back(), user_code.running(self.info.name):
            if not all(self._repeats(each, batch) for each in batch.kept.values() if each.history):
                raise InputError(
                    f"{self.info.name} acted otherwise when it was shown an episode again. So it "
                    "keeps something that all episodes share, or draws numbers that do not follow "
                    "from the seed. Write it as a class whose state is on self, and seed any "
                    "generator of its own in reset(self, seed)."
                )
