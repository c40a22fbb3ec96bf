"""What is particular to each library of batched simulators: how one is seeded, stepped and read."""

import importlib
import math
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from gymnasium import Env, Space, spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from jaxtyping import Int

from hookedmesa.errors import InputError, option, unknown_name
from hookedmesa.workers import own_cores

Slots = Int[np.ndarray, " _live"]
# The rows of a simulator that takes any number, and of a MuJoCo in JAX on a CPU.
ANY_ROWS, MJX_ROWS = 256, 64


class Outcome(NamedTuple):
    """One step of every row, in the library's own kind of array.

    Attributes:
        info: A dict of arrays, or a dict for each row. None if it never has anything.
        last: Where rows start again within the step, what those that ended saw last, if it is told.
    """

    obs: Any
    reward: Any
    ended: Any
    timed_out: Any
    info: Any
    last: Any = None


class Simulator(ABC):
    """It runs one batch at a time.

    Attributes:
        one_seed: Whether one seed starts all of its `rows`. Otherwise each takes its own.
        restarts: Whether a row that ends shows the start of another episode in that same step.
        idles: Whether rows that are not wanted must be stepped too.
        is_pure: Whether a step is a function of the row's own state, key and action.
    """

    name: str
    observation_space: Space[Any]
    action_space: Space[Any]
    time_limit: int | None = None
    rows, one_seed, restarts, idles, is_pure = ANY_ROWS, False, False, True, False

    @abstractmethod
    def reset(self, seeds: list[int]) -> tuple[Any, Any]:
        """The observations and the info."""

    @abstractmethod
    def step(self, action: Any, live: Slots) -> Outcome:
        """If it `idles`, the action and the outcome have all rows, and otherwise the `live`."""

    def close(self) -> None:  # noqa: B027
        """The batch has ended."""


def _found(holder: Any, *names: str) -> Any:
    """The first of these attributes, on it or under its wrappers."""
    holders = (holder, getattr(holder, "unwrapped", None))
    values = (getattr(each, name, None) for name in names for each in holders)
    return next((value for value in values if value is not None), None)


def _space_of(obs: Any) -> Space[Any]:
    if hasattr(obs, "items"):
        return spaces.Dict({key: _space_of(part) for key, part in obs.items()})
    return spaces.Box(-np.inf, np.inf, tuple(obs.shape[1:]))


def _refuse_part_games(remedy: str) -> NoReturn:
    raise InputError(
        "This simulator may clip rewards or end an episode at a lost life, so a return would not "
        f"be a game's score. Make it with {remedy}, or pass a function that makes one game."
    )


def _check_wrappers(env: Any, inner: str, call: Callable[..., Any] | None) -> None:
    """Those around the batch, and those of its rows, on which `call` runs a method."""

    def is_on(name: str) -> object:
        return call and all(call("has_wrapper_attr", name)) and any(call("get_wrapper_attr", name))

    names = re.findall(r"<(\w+)", call("__str__")[0]) if call else []
    normalising = [name for name in names if "Normalize" in name and is_on("update_running_mean")]
    while env is not None:
        if hasattr(type(env), "normalize_obs") or vars(env).get("_update_running_mean"):
            normalising.append(type(env).__name__)
        env = vars(env).get(inner)
    # A policy has its own statistics, and these would be applied on top of them, or drift.
    if normalising:
        raise InputError(
            f"The simulator is inside {normalising[0]}. Pass it without that, and give the policy "
            f"any statistics of its training's observations with {option('normalizer', 'FILE')}."
        )
    if {"EpisodicLifeEnv", "ClipRewardEnv"} & set(names) or is_on("terminal_on_life_loss"):
        _refuse_part_games("terminal_on_life_loss=False and clip_reward=False in its wrappers")


class _Fixed(Simulator):
    """One instance, whose rows and seed are all in one."""

    one_seed = restarts = True

    def __init__(self, env: Any, spec: Any = None) -> None:
        self.env, self.rows = env, int(_found(env, "num_envs"))
        self.name = getattr(spec, "id", None) or type(_found(env, "unwrapped") or env).__name__
        limit = _found(env, "max_episode_length", "max_episode_steps")
        limit = limit or getattr(spec, "max_episode_steps", None)
        self.time_limit = None if limit is None else math.ceil(limit)


class _Vector(_Fixed):
    """Gymnasium's `VectorEnv`, and the `Env`s with a `num_envs` that act as one."""

    def __init__(self, env: Any) -> None:
        inner = _found(env, "unwrapped")
        call = inner.call if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) else None
        _check_wrappers(env, "env", call)
        super().__init__(env, spec := call("spec")[0] if call else _found(env, "spec"))
        if "ale_py" in _packages(inner):
            given = {"reward_clipping": True, **getattr(spec, "kwargs", {})}
            if any(map(given.get, ("reward_clipping", "episodic_life", "life_loss_info"))):
                _refuse_part_games("make_vec(id, rows, reward_clipping=False, episodic_life=False)")
        self.observation_space = _found(env, "single_observation_space")
        self.action_space = _found(env, "single_action_space")
        mode = (_found(env, "metadata") or {}).get("autoreset_mode")
        self._mode = getattr(mode, "value", mode)
        self.restarts = self._mode not in ("NextStep", "Disabled")

    def reset(self, seeds: list[int]) -> tuple[Any, Any]:
        self._stopped = None
        obs, info = self.env.reset(seed=seeds[0])
        return obs, info

    def step(self, action: Any, live: Slots) -> Outcome:
        if self._stopped is not None:
            self.env.reset(options={"reset_mask": self._stopped})
        obs, reward, terminated, truncated, info = self.env.step(action)
        ended = terminated | truncated
        is_left = self._mode == "Disabled" and isinstance(ended, np.ndarray) and ended.any()
        self._stopped = ended if is_left else None
        last = info.get("final_obs", info.get("final_observation"))
        return Outcome(obs, reward, ended, truncated & ~terminated, info, last)


class _Baselines(_Fixed):
    def __init__(self, env: Any) -> None:
        has_rows = type(env.unwrapped).__name__ in ("DummyVecEnv", "SubprocVecEnv")
        _check_wrappers(env, "venv", env.env_method if has_rows else None)
        super().__init__(env, env.get_attr("spec")[0] if env.has_attr("spec") else None)
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, seeds: list[int]) -> tuple[Any, Any]:
        self.env.seed(seeds[0])
        return self.env.reset(), self.env.unwrapped.reset_infos

    def step(self, action: Any, live: Slots) -> Outcome:
        obs, reward, ended, infos = self.env.step(action)
        late = [info.get("TimeLimit.truncated", False) for info in infos]
        last = [info.get("terminal_observation") for info in infos]
        return Outcome(obs, reward, ended, late, infos, last)


class _RslRl(_Fixed):
    def __init__(self, env: Any) -> None:
        if not (hasattr(env, "seed") and hasattr(env, "reset")):
            raise InputError(
                f"{type(env).__name__} needs seed(n) and reset(), or no episode can be begun."
            )
        super().__init__(env, _found(env, "spec"))
        self.observation_space = _space_of(self._observed())
        self.action_space = spaces.Box(-np.inf, np.inf, (env.num_actions,))

    def _observed(self) -> Any:
        """Before its version 3, they come with the extras."""
        obs = self.env.get_observations()
        return obs[0] if isinstance(obs, tuple) else obs

    def reset(self, seeds: list[int]) -> tuple[Any, Any]:
        self.env.seed(seeds[0])
        self.env.reset()
        return self._observed(), {}

    def step(self, action: Any, live: Slots) -> Outcome:
        obs, *_, reward, ended, extras = self.env.step(action)
        return Outcome(obs, reward, ended, extras.get("time_outs"), extras, extras.get("final_obs"))


class _EnvPool(Simulator):
    """A pool's seeds are fixed when it is made, so each batch gets a new one.

    Args:
        make: From further settings to a new pool.
        name: Its task's, if that is known.
    """

    idles = False

    def __init__(self, make: Callable[..., Any], name: str = "") -> None:
        # Gymnasium warns of the precision of EnvPool's own bounds.
        with warnings.catch_warnings(action="ignore"):
            self._make, pool = make, make(num_envs=1, batch_size=1, seed=0)
            self.observation_space, self.action_space = pool.observation_space, pool.action_space
        self.name = name or type(pool).__name__.removesuffix("GymnasiumEnvPool")
        self.time_limit = pool.config["max_episode_steps"]
        if pool.config.get("episodic_life") or pool.config.get("reward_clip"):
            _refuse_part_games("episodic_life=False and reward_clip=False")

    @classmethod
    def like(cls, pool: Any) -> Self:
        kind, spec, config = type(pool), type(pool.spec), dict(pool.config)

        def make(seed: int | list[int], **settings: int) -> Any:
            seeds = {"env_seed": seed if isinstance(seed, list) else [seed]}
            return kind(spec(spec.gen_config(**config | settings | seeds)))

        return cls(make)

    def __getstate__(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name != "_pool"}

    def reset(self, seeds: list[int]) -> tuple[Any, Any]:
        signed = np.array(seeds, np.uint32).view(np.int32).tolist()
        sizes = {"num_envs": len(seeds), "num_threads": min(len(seeds), own_cores())}
        with warnings.catch_warnings(action="ignore"):
            self._pool = self._make(batch_size=0, seed=signed, **sizes)
            obs, info = self._pool.reset()
        return obs, self._own(info)

    def _own(self, info: Mapping[str, Any]) -> dict[str, Any] | None:
        own = {k: v for k, v in info.items() if k not in ("env_id", "players", "elapsed_step")}
        return own or None

    def step(self, action: Any, live: Slots) -> Outcome:
        obs, reward, terminated, late, info = self._pool.step(action, live)
        return Outcome(obs, reward, terminated | late, late, self._own(info))

    def close(self) -> None:
        """Its threads must not be there when the process forks."""
        vars(self).pop("_pool", None)


def _make_pool(name: str, **settings: Any) -> Any:
    return importlib.import_module("envpool").make_gymnasium(name, **settings)


class _Functional(Simulator):
    """Every batch is filled up to one size, so that it is compiled once and rounds alike."""

    is_pure = True

    def __init__(self, env: Any) -> None:
        self.env, self.jax = env, importlib.import_module("jax")
        self._reset, self._step = (
            self.jax.jit(self.jax.vmap(f)) for f in (self._first, self._next)
        )

    @abstractmethod
    def _first(self, key: Any) -> tuple[Any, Any]:
        """One row's state and observation."""

    @abstractmethod
    def _next(self, state: Any, action: Any) -> tuple[Any, Outcome]: ...

    def reset(self, seeds: list[int]) -> tuple[Any, Any]:
        filled = np.resize(np.array(seeds, np.uint32), self.rows)
        self._state, obs = self._reset(self.jax.vmap(self.jax.random.PRNGKey)(filled))
        return self.jax.device_get(obs), {}

    def step(self, action: Any, live: Slots) -> Outcome:
        self._state, outcome = self._step(self._state, action)
        return Outcome(*self.jax.device_get(outcome))


class _Gymnax(_Functional):
    def __init__(self, env: Any, params: Any = None) -> None:
        super().__init__(env)
        self._params = env.default_params if params is None else params
        self.name, self.time_limit = env.name, int(self._params.max_steps_in_episode)
        convert = importlib.import_module("gymnax.environments.spaces").gymnax_space_to_gym_space
        self.observation_space = convert(env.observation_space(self._params))
        self.action_space = convert(env.action_space(self._params))
        # A wrapper would be passed over by the step that does not start again.
        self.restarts = not hasattr(type(env), "step_env")

    def _first(self, key: Any) -> tuple[Any, Any]:
        obs, state = self.env.reset(key, self._params)
        return (key, 0, state), obs

    def _next(self, state: Any, action: Any) -> tuple[Any, Outcome]:
        key, number, own = state
        drawn, step = self.jax.random.fold_in(key, number), self.env.step
        if not self.restarts:
            drawn, step = self.jax.random.split(drawn)[0], self.env.step_env
        obs, own, reward, ended, info = step(drawn, own, action, self._params)
        info = {name: value for name, value in info.items() if name != "discount"}
        return (key, number + 1, own), Outcome(obs, reward, ended, None, info)


class _Playground(_Functional):
    def __init__(self, env: Any) -> None:
        super().__init__(env)
        config, key = env.unwrapped._config, self.jax.random.PRNGKey(0)
        self.name, self._repeats = type(env.unwrapped).__name__, config.get("action_repeat", 1)
        self.time_limit = math.ceil(config.episode_length / self._repeats)
        self.rows = MJX_ROWS if self.jax.default_backend() == "cpu" else ANY_ROWS
        self.observation_space = _space_of(self.jax.eval_shape(self._reset, key[None])[1])
        self.action_space = spaces.Box(-1, 1, (env.action_size,))

    def _first(self, key: Any) -> tuple[Any, Any]:
        state = self.env.reset(key)
        return state, state.obs

    def _next(self, state: Any, action: Any) -> tuple[Any, Outcome]:
        reward = 0
        for _ in range(self._repeats):
            state = self.env.step(state, action)
            reward += state.reward
        return state, Outcome(state.obs, reward, state.done, None, state.metrics)


def _packages(value: object) -> set[str]:
    return {kind.__module__.partition(".")[0] for kind in type(value).__mro__}


def is_batched(env: Any) -> bool:
    """A gymnax environment may come with its parameters, as `gymnax.make` gives it."""
    own = env[0] if isinstance(env, tuple) and len(env) == 2 else env
    if _packages(own) & {"gymnax", "mujoco_playground"}:
        return True
    rows, one = _found(own, "num_envs"), _found(own, "single_action_space")
    if isinstance(own, Env) and not isinstance(own, VectorEnv):
        # A wrapper may show one row of a batched simulator as a plain environment.
        return one is not None and own.action_space.shape == (rows, *(one.shape or ()))
    return rows is not None and not isinstance(own, type)


def simulator_of(env: Any) -> Simulator:
    if isinstance(env, Simulator):
        return env
    if not is_batched(env):
        raise InputError(f"A {type(env).__name__} is no batched simulator: it has no num_envs.")
    if isinstance(env, tuple):
        return _Gymnax(*env)
    by_package: dict[str, Callable[[Any], Simulator]]
    by_package = {"gymnax": _Gymnax, "mujoco_playground": _Playground, "envpool": _EnvPool.like}
    for package in _packages(env) & by_package.keys():
        return by_package[package](env)
    if hasattr(env, "step_wait") and hasattr(env, "env_method"):
        return _Baselines(env)
    if hasattr(env, "get_observations") and hasattr(env, "num_actions"):
        return _RslRl(env)
    if _found(env, "single_action_space") is None:
        raise InputError(
            f"{type(env).__name__} has a num_envs, but is no VectorEnv or VecEnv. Give it a "
            "single_observation_space and a single_action_space, and Gymnasium's reset and step."
        )
    return _Vector(env)


_MODULES = {"envpool": "envpool", "gymnax": "gymnax", "playground": "mujoco_playground"}


def made_by(library: str, name: str, arguments: Mapping[str, Any]) -> Simulator:
    """A task of one of the libraries, each of which is also an extra."""
    if library not in _MODULES:
        raise unknown_name("simulator", library, _MODULES)
    try:
        module = importlib.import_module(_MODULES[library])
    except ModuleNotFoundError as error:
        raise InputError(
            f'{library} needs {error.name}. Install it with: pip install "hookedmesa[{library}]"'
        ) from error
    if library == "envpool":
        return _EnvPool(partial(_make_pool, name, **arguments), name)
    if library == "gymnax":
        env, params = module.make(name)
        return _Gymnax(env, params.replace(**arguments))
    # Its default needs a GPU to be quick, and keeps contacts that all rows share.
    own = _Playground(module.registry.load(name, config_overrides={"impl": "jax", **arguments}))
    own.name = name
    return own
