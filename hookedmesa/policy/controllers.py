"""Agents without a network to look into: functions, classes and objects that choose actions."""

import copy
import inspect
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from jaxtyping import Float, Shaped
from torch import Tensor, nn

from hookedmesa import user_code
from hookedmesa.errors import InputError
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.step import Step

# `__call__` comes last, since that of a torch module may give its loss or its raw output.
METHODS = ("select_action", "act", "predict", "__call__")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_ACTING_STREAM, _RESET_STREAM = 5, 6
Actions = Shaped[Tensor, "row ..."]


@dataclass
class Episodic:
    """What a controller has for one batch: its spaces, and whatever it keeps for each place."""

    observation_space: Space[Any]
    action_space: Space[Any]
    sample: bool
    kept: dict[int, Any]


class Controller(ABC):
    """It can be run, compared and handed over to, but has no sites inside it.

    Attributes:
        has_memory: Whether it must see every step of an episode.
    """

    info: PolicyInfo
    has_memory: bool = False
    can_sample: bool = False

    @abstractmethod
    def act(self, step: Step, batch: Episodic) -> Actions: ...

    def tell(  # noqa: B027
        self, step: Step, sent: Actions, reward: Float[Tensor, " row"], batch: Episodic
    ) -> None:
        """What the environment was sent, which another agent may have chosen."""

    def environment(self, env: Any) -> Any:
        """`env` as this controller senses it."""
        return env

    def knowledge(self, obs: Float[Tensor, "row obs"]) -> Float[Tensor, "row feature"]:
        """What a probe may read in place of its layers."""
        raise InputError(f"The {self.info.name} controller has no layers to probe.")


def method_of(source: object) -> str | None:
    """The one by which it acts; for a class, by which its instances do."""
    kind = source if isinstance(source, type) else type(source)
    own = (name for name in METHODS if any(name in vars(base) for base in kind.__mro__))
    name = next(own, None)
    return None if name == "__call__" and issubclass(kind, nn.Module) else name


def _reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed)


@contextmanager
def _streams_put_back() -> Iterator[None]:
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


class UsersController(Controller):
    """A function of one observation, or a class or an object that is made anew for each episode."""

    def __init__(self, source: Any) -> None:
        self.source, self._method = source, method_of(source) or "__call__"
        own = getattr(source, "__name__", type(source).__name__).strip("<>")
        self.info = PolicyInfo(own, "controller")
        # A method goes with its object, which holds its state.
        if inspect.ismethod(source) and not isinstance(source.__self__, type):
            self.source, self._method = source.__self__, source.__name__
        is_function = inspect.isroutine(self.source) or type(self.source).__name__ == "partial"
        acts = self.source if is_function else getattr(self.source, self._method)
        self._parameters = _parameters(acts)
        # A Stable-Baselines3 or SBX model is handed its state, so one serves every episode.
        self._is_model = {"state", "episode_start", "deterministic"} <= {*self._parameters}
        self._is_function, self.has_memory = is_function, not is_function
        self.can_sample = "deterministic" in self._parameters
        self._generators = []
        if inspect.isfunction(source):
            found = inspect.getclosurevars(source)
            reached = (*found.nonlocals.values(), *found.globals.values())
            self._generators = [each for each in reached if isinstance(each, _GENERATORS)]

    def _seed_streams(self, seed: int) -> None:
        for generator in (random, np.random, torch.default_generator, *self._generators):
            _reseed(generator, seed)

    def _begin(self, seed: int) -> Any:
        """One episode's own controller."""
        self._seed_streams(seed)
        if isinstance(self.source, type):
            own = self.source()
        else:
            # Weights are shared, since a copy for each episode might not fit in memory.
            parts = [self.source, *getattr(self.source, "__dict__", {}).values()]
            modules = [part for part in parts if isinstance(part, nn.Module)]
            copies = {id(weight): weight for each in modules for weight in each.parameters()}
            own = copy.deepcopy(self.source, copies)
            # Otherwise every episode would draw the same numbers.
            for number, each in enumerate(e for e in copies.values() if isinstance(e, _GENERATORS)):
                _reseed(each, (seed + number) % 2**32)
        if isinstance(own, nn.Module):
            own.eval()
        if hasattr(own, "reset"):
            own.reset(**({"seed": seed} if "seed" in _parameters(own.reset) else {}))
        return own

    def _call(self, place: int, obs: Any, batch: Episodic) -> Any:
        keywords = {"deterministic": not batch.sample} if self.can_sample else {}
        if self._is_function:
            return self.source(obs, **keywords)
        if self._is_model and not isinstance(self.source, type):
            statistics = getattr(self.source, "get_vec_normalize_env", lambda: None)()
            obs = obs if statistics is None else statistics.normalize_obs(obs)
            first, state = np.array([place not in batch.kept]), batch.kept.get(place)
            acts = getattr(self.source, self._method)
            action, batch.kept[place] = acts(obs, state=state, episode_start=first, **keywords)
            return action
        own = batch.kept[place]
        # LeRobot's policies take a batch of named tensors.
        if isinstance(own, nn.Module) and "batch" in self._parameters:
            named = obs if isinstance(obs, dict) else {"observation.state": obs}
            obs = {key: torch.as_tensor(part).float()[None] for key, part in named.items()}
        return getattr(own, self._method)(obs, **keywords)

    def _action(self, place: int, obs: Any, seed: int, batch: Episodic) -> np.ndarray:
        self._seed_streams(seed)
        given, space = self._call(place, obs, batch), batch.action_space
        # As Stable-Baselines3 gives it, with a state beside it.
        if self._method == "predict" and isinstance(given, tuple):
            given = given[0]
        action = np.array(given.numpy(force=True) if isinstance(given, Tensor) else given)
        fits = action.dtype.kind in "biuf" and action.size == np.prod(space.shape or ())
        if fits and not isinstance(space, spaces.Box):
            whole = action.astype(space.dtype).reshape(space.shape or ())
            fits = (whole.ravel() == action.ravel()).all() and space.contains(whole)
        if not fits:
            raise InputError(f"{self.info.name} gave {given!r:.80}, and the actions are {space}.")
        return action.ravel()

    def _check_keeps_nothing(self, first: tuple[Any, int, np.ndarray], batch: Episodic) -> None:
        obs, seed, action = first
        if not np.allclose(self._action(0, obs, seed, batch), action, 1e-6, equal_nan=True):
            raise InputError(
                f"{self.info.name} gave two actions for one observation, so it keeps something "
                "between calls, which episodes would share. Write it as a class: each episode then "
                "gets its own instance."
            )

    def act(self, step: Step, batch: Episodic) -> Actions:
        places, seeds = step.places.tolist(), _seeds(step, _ACTING_STREAM)
        seen, space = _as_given(step.obs, batch.observation_space), batch.action_space
        with _streams_put_back(), user_code.running(self.info.name):
            is_shared = self._is_function or (self._is_model and not isinstance(self.source, type))
            if step.number == 0 and not is_shared:
                batch.kept.update(zip(places, map(self._begin, _seeds(step, _RESET_STREAM))))  # noqa: B905
            first = copy.deepcopy(seen[0])
            actions = [self._action(*row, batch) for row in zip(places, seen, seeds, strict=True)]
            # Its very first answer is asked for again, at ever longer intervals.
            if self._is_function:
                known = batch.kept.setdefault(-1, (first, seeds[0], actions[0]))
                if step.number & (step.number - 1) == 0:
                    self._check_keeps_nothing(copy.deepcopy(known), batch)
        dtype = np.promote_types(space.dtype, np.float32) if isinstance(space, spaces.Box) else int
        table = torch.from_numpy(np.array(actions, dtype)).to(step.rows.device)
        return table[:, 0] if isinstance(space, spaces.Discrete) else table

    def tell(
        self, step: Step, sent: Actions, reward: Float[Tensor, " row"], batch: Episodic
    ) -> None:
        if self.has_memory and hasattr(self.source, "tell"):
            told = zip(_as_given(sent, batch.action_space), reward.tolist(), strict=True)
            with user_code.running(self.info.name):
                for place, both in zip(step.places.tolist(), told, strict=True):
                    batch.kept[place].tell(*both)


def _parameters(function: Callable[..., Any]) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        return []
