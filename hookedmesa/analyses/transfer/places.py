"""The two environments, and what each gives back when both are played the same actions."""

import copy
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypedDict, Unpack

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Float

from hookedmesa.analyses.failures.modes import OF_A_PICTURE, in_picture
from hookedmesa.analyses.stress.conditions import mujoco_model
from hookedmesa.envs.channels import spoken
from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.observed import is_image, labelled_channels, vectors
from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.resolve import EnvSource, GymOptions
from hookedmesa.envs.spaces import array_spaces, category_counts
from hookedmesa.envs.wrappers.table import Wrap
from hookedmesa.episodes.simulating import start_batch
from hookedmesa.episodes.trial import Trial, TrialOptions, prepare_agents
from hookedmesa.errors import InputError, option
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.intervention import Agent
from hookedmesa.policy.sites import OBSERVATION, image_unit_axis
from hookedmesa.policy.trees import Rows, leaves

Places = tuple[Trial, Trial]
Script = Float[np.ndarray, "episode step action"]
ByChannel = Float[np.ndarray, " channel"]
EPISODES, STEPS, ROWS_AT_ONCE = 384, 20, 64


class OtherOptions(TypedDict, total=False):
    """The keywords that give a second environment.

    Attributes:
        other_env: In place of `env`.
        other_env_kwargs: Laid over `env_kwargs`.
        other_wrappers: In place of `wrappers`.
    """

    other_env: EnvSource
    other_env_kwargs: Mapping[str, Any] | None
    other_wrappers: Sequence[str | Wrap] | None


def second_place(options: TrialOptions, **other: Unpack[OtherOptions]) -> TrialOptions:
    """The options of the second environment. With none of `other`, they equal `options`."""
    env, kwargs, wrappers = (other.get(name) for name in OtherOptions.__annotations__)
    if env is None and kwargs is None and wrappers is None:
        return options
    if options.get("observations") is not None:
        raise InputError(f"Two environments need {option('env', 'ID')}, not a recording.")
    second: Any = dict(options)
    if env is not None:
        second["env"] = env
    if isinstance(second.get("env"), Environment):
        if kwargs is not None or wrappers is not None:
            kind = type(second["env"]).__name__
            raise InputError(f"Give arguments and wrappers to the second {kind} itself.")
        second |= dict.fromkeys(GymOptions.__annotations__)
    if kwargs is not None:
        second["env_kwargs"] = {**(options.get("env_kwargs") or {}), **kwargs}  # type: ignore[dict-item]
    if wrappers is not None:
        second["wrappers"] = wrappers
    return second  # type: ignore[no-any-return]


def _form(space: spaces.Space[Any]) -> dict[str, object]:
    return {key: (type(p), p.shape, category_counts(p)) for key, p in array_spaces(space).items()}


def both_places(
    policy: PolicySource, options: TrialOptions, other: OtherOptions
) -> tuple[Agent, Places]:
    first, [agent] = prepare_agents([policy], options)
    first.require_interval()
    env = copy.copy(Trial.of(agent, **second_place(options, **other)).sensed_by(agent).env)
    first = first.sensed_by(agent)
    for what in ("observation", "action"):
        a, b = getattr(first.env, f"{what}_space"), getattr(env, f"{what}_space")
        if _form(a) != _form(b):
            raise InputError(
                f"One policy cannot run in both: the {what}s are {a} in the first environment, "
                f"and {b} in the second."
            )
        # Other bounds may be the very mistake, and the policy is to act as in the first place.
        setattr(env, f"{what}_space", a)
    if first.judged_on not in env.judged:
        raise InputError(f"The second environment has no readout {first.judged_on}.")
    return agent, (first, replace(first, env=env))


def _channels(obs: Rows) -> Float[np.ndarray, "row channel"]:
    """Every value outside images, and then where the first is centred, and the mean of each one's
    colours or frames. Means alone would not show that anything in a picture moves."""
    images = [part.cpu().double() for part in leaves(obs) if is_image(part)]
    columns = [vectors(obs), *(in_picture(what, obs)[:, None] for what in (1, 2) if images)]
    for image in images:
        axis = image_unit_axis(image.shape[1:])
        planes = image.movedim(axis, 1) if image.ndim > 3 else image[:, None]
        columns.append(planes.flatten(2).mean(dim=2).numpy())
    return np.hstack(columns)


class Layout(NamedTuple):
    """For each channel: its name, its position in the flat observation unless it is an image's,
    and the site at which it can be remapped, or ""."""

    names: list[str]
    positions: list[int]
    sites: list[str]

    @classmethod
    def of(cls, trial: Trial) -> Self:
        with closing(start_batch(trial, trial.seeds[:1])) as batch:
            obs = batch.observe()
        labelled = labelled_channels(obs, trial.env.channel_names)
        parts, names, sites = array_spaces(trial.env.observation_space), [], []
        for label, key in labelled.values():
            is_vector = isinstance(parts[key], spaces.Box) and len(parts[key].shape or ()) == 1
            names.append(spoken(label))
            sites.append(f"{OBSERVATION}.{key}".rstrip(".") if is_vector else "")
        if more := _channels(obs).shape[1] - len(names):
            names += OF_A_PICTURE[1:]
            names += [f"the brightness of image plane {n}" for n in range(more - 2)]
        return cls(names, list(labelled), sites + [""] * more)

    def to_json(self, channels: Sequence[int]) -> dict[str, object]:
        positions = [self.positions[n] for n in channels if n < len(self.positions)]
        return {"channels": positions, "names": [self.names[n] for n in channels]}


@dataclass(frozen=True)
class Responses:
    """What a script brought about. Steps after an episode's end are NaN, and the others are rows.

    Attributes:
        seen: From the first observation to the one after the last action.
        acted: The actions, as numbers. A discrete one has a column for each choice.
    """

    seen: Float[np.ndarray, "episode seen channel"]
    acted: Script
    rewards: Float[np.ndarray, "episode step"]

    @cached_property
    def alive(self) -> Bool[np.ndarray, "episode step"]:
        finite = np.isfinite(self.seen).all(axis=2)
        return np.asarray(finite[:, :-1] & finite[:, 1:])

    @cached_property
    def starts(self) -> Float[np.ndarray, "episode channel"]:
        return np.asarray(np.nan_to_num(self.seen[:, 0]))

    @cached_property
    def before(self) -> Float[np.ndarray, "row channel"]:
        return np.asarray(self.seen[:, :-1][self.alive])

    @cached_property
    def moves(self) -> Float[np.ndarray, "row channel"]:
        return np.asarray(np.diff(self.seen, axis=1)[self.alive])

    @cached_property
    def moving(self) -> ByChannel:
        """The share of episodes in which each channel leaves its commonest first value."""
        away = np.nan_to_num(np.abs(self.seen - np.median(self.starts, axis=0))) > 1e-12
        return np.asarray(away.any(axis=1).mean(axis=0))

    def by_episode(self, rows: Float[np.ndarray, "row sum"]) -> Float[np.ndarray, "episode sum"]:
        edges = np.cumsum([0, *self.alive.sum(axis=1)])
        totals = np.vstack([np.zeros_like(rows[:1]), rows.cumsum(axis=0)])
        return np.asarray(np.diff(totals[edges], axis=0))


def played(trial: Trial, script: Script) -> Responses:
    """On the trial's first seeds. An episode stops where its script is NaN."""
    env, (episodes, steps, _) = copy.copy(trial.env), script.shape
    env.max_steps, space = min(steps, env.max_steps), env.action_space
    sent = script.argmax(axis=2) + space.start if isinstance(space, spaces.Discrete) else script
    dtype = torch.float64 if isinstance(space, spaces.Box) else torch.int64
    actions = torch.tensor(np.nan_to_num(sent), dtype=dtype, device=trial.device)
    batches = env.batches(np.array(trial.seeds[:episodes]))
    if env.stepping.seconds:
        at_once = min(ROWS_AT_ONCE, env.max_rows)
        batches = np.array_split(np.arange(episodes), math.ceil(episodes / at_once))
    rewards, parts = np.full((episodes, steps), np.nan), []
    with ExitStack() as stack:
        # Making a MuJoCo simulator takes longer than so short an episode, so each is used again.
        if isinstance(env, GymEnvironment) and not isinstance(mujoco_model(env), str):
            env = stack.enter_context(env.on_one_instance())
        for rows in batches:
            seeds = [trial.seeds[row] for row in rows]
            with closing(start_batch(replace(trial, env=env), seeds)) as batch:
                parts.append((0, rows, _channels(batch.observe())))
                for step in range(env.max_steps):
                    reward, ended = (part.cpu().numpy() for part in batch.step(actions[rows, step]))
                    rewards[rows, step], is_sound = reward, np.isfinite(reward)
                    # A last step may be cut short, or carry a bonus.
                    kept = is_sound & (~ended | (step in (0, env.max_steps - 1)))
                    parts.append((step + 1, rows[kept], _channels(batch.observe())[kept]))
                    has_more = np.isfinite(script[rows, min(step + 1, steps - 1), 0])
                    if not (goes_on := ~ended & is_sound & has_more).any():
                        break
                    if not goes_on.all():
                        batch.keep(torch.from_numpy(np.flatnonzero(goes_on)))
                        rows = rows[goes_on]
    seen = np.full((episodes, steps + 1, parts[0][2].shape[1]), np.nan)
    for step, rows, values in parts:
        seen[rows, step] = values
    return Responses(seen, script, rewards)


def random_script(env: Environment, reach: float, episodes: int, idle_steps: int = 0) -> Script:
    """Continuous actions stay within `reach` of 0. An idle one is what a queue of late actions
    most often holds at the start."""
    space, random = env.action_space, np.random.default_rng(0)
    shape = (episodes, STEPS, math.prod(space.shape or ()))
    if isinstance(space, spaces.Box):
        idle = np.clip(0, space.low, space.high).flatten()
        low, high = np.clip([space.low.flatten(), space.high.flatten()], idle - reach, idle + reach)
        # Mostly mild, so that a gain of two or three is not lost in clipping.
        script = np.asarray(low + (high - low) * random.triangular(0, 0.5, 1, shape), float)
        script[:, :idle_steps] = idle
        return script
    choices = random.integers(category_counts(space) or 2, size=shape)
    choices[:, :idle_steps] = 0
    if isinstance(space, spaces.Discrete):
        return np.eye(space.n)[choices[..., 0]]
    return np.asarray(choices + np.ravel(getattr(space, "start", 0)), float)


def standardised(values: Float[np.ndarray, "row value"]) -> Float[np.ndarray, "row value"]:
    """A column that never varies becomes 0."""
    spread = values.std(axis=0)
    varies = spread > 1e-9 * (1e-3 + np.abs(values).max(axis=0))
    return np.asarray((values - values.mean(axis=0)) / np.where(varies, spread, np.inf))


def unexplained(
    targets: Float[np.ndarray, "row target"], features: Float[np.ndarray, "row feature"]
) -> Float[np.ndarray, "row target"]:
    """What a linear fit leaves."""
    x, centred = standardised(features), targets - targets.mean(axis=0)
    ridge = 1e-6 * len(x) * np.eye(x.shape[1])
    return np.asarray(centred - x @ np.linalg.solve(x.T @ x + ridge, x.T @ centred))
