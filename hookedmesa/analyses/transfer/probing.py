"""Playing the same actions in two places, and lining up what comes back in time."""

import copy
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Bool, Float

from hookedmesa.analyses.stress.changes import mujoco_model
from hookedmesa.envs.channels import spoken
from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.observed import is_image, labelled_channels, vectors
from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.spaces import array_spaces, category_counts
from hookedmesa.episodes.simulating import start_batch
from hookedmesa.episodes.trial import Trial
from hookedmesa.policy.sites import OBSERVATION, image_unit_axis
from hookedmesa.policy.trees import Rows, leaves

Script = Float[np.ndarray, "episode step action"]
EPISODES, EPISODES_OF_IMAGES, STEPS, ROWS_AT_ONCE = 384, 64, 20, 64
MOST_LAG, MOST_HELD, STEPS_HELD, EPISODES_HELD = 8, 5, 4, 64


def channels_in(obs: Rows) -> Float[np.ndarray, "row channel"]:
    """Every value outside images, and then the mean of each image's colours or frames."""
    columns = [vectors(obs)]
    for image in (part.cpu().double() for part in leaves(obs) if is_image(part)):
        planes = (
            image.movedim(image_unit_axis(image.shape[1:]), 1) if image.ndim > 3 else image[:, None]
        )
        columns.append(planes.flatten(2).mean(dim=2).numpy())
    return np.hstack(columns)


class Layout(NamedTuple):
    """For each of `channels_in`: its name, its place in the flat observation unless it is an
    image's, and the site at which it can be remapped, or ""."""

    names: list[str]
    places: list[int]
    sites: list[str]

    @classmethod
    def of(cls, obs: Rows, env: Environment) -> "Layout":
        labelled, parts = (
            labelled_channels(obs, env.channel_names),
            array_spaces(env.observation_space),
        )
        names, sites = [spoken(label) for label, _ in labelled.values()], []
        for part, key in ((parts[key], key) for _, key in labelled.values()):
            is_vector = isinstance(part, spaces.Box) and len(part.shape) == 1
            sites.append(f"{OBSERVATION}.{key}".rstrip(".") if is_vector else "")
        planes = range(channels_in(obs).shape[1] - len(names))
        names += [f"the brightness of image plane {n}" for n in planes]
        return cls(names, list(labelled), sites + [""] * len(planes))


@dataclass(frozen=True)
class Responses:
    """What a script brought about. Steps after an episode's end are NaN.

    Attributes:
        seen: From the first observation to the one after the last action.
        acted: The actions, as numbers. A discrete one has a column for each choice.
    """

    seen: Float[np.ndarray, "episode seen channel"]
    acted: Script
    rewards: Float[np.ndarray, "episode step"]

    @property
    def alive(self) -> Bool[np.ndarray, "episode step"]:
        finite = np.isfinite(self.seen).all(axis=2)
        return np.asarray(finite[:, :-1] & finite[:, 1:])

    @property
    def before(self) -> Float[np.ndarray, "row channel"]:
        return np.asarray(self.seen[:, :-1][self.alive])

    @property
    def moves(self) -> Float[np.ndarray, "row channel"]:
        return np.asarray(np.diff(self.seen, axis=1)[self.alive])

    def by_episode(
        self, values: Float[np.ndarray, "row value"]
    ) -> Float[np.ndarray, "episode value"]:
        """Sums over each episode's rows."""
        edges = np.cumsum([0, *self.alive.sum(axis=1)])
        totals = np.vstack([np.zeros_like(values[:1]), values.cumsum(axis=0)])
        return np.asarray(np.diff(totals[edges], axis=0))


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


@contextmanager
def _cut_at(trial: Trial, steps: int) -> Iterator[Trial]:
    """Making a MuJoCo simulator takes longer than so short an episode, so each is used again."""
    env = copy.copy(trial.env)
    env.max_steps = min(steps, env.max_steps)
    reuses = isinstance(env, GymEnvironment) and not isinstance(mujoco_model(env), str)
    with env.on_one_instance() if reuses else nullcontext(env) as own:  # type: ignore[attr-defined]
        yield replace(trial, env=own)


def played(trial: Trial, script: Script) -> Responses:
    """On the trial's first seeds. An episode stops where its script is NaN."""
    space, (episodes, steps, _) = trial.env.action_space, script.shape
    sent = script.argmax(axis=2) + space.start if isinstance(space, spaces.Discrete) else script
    dtype = torch.float64 if isinstance(space, spaces.Box) else torch.int64
    rewards, parts = np.full((episodes, steps), np.nan), []
    batches = trial.env.batches(np.array(trial.seeds[:episodes]))
    if trial.env.stepping.seconds:
        at_once = min(ROWS_AT_ONCE, trial.env.max_rows)
        batches = np.array_split(np.arange(episodes), math.ceil(episodes / at_once))
    with _cut_at(trial, steps) as cut:
        for rows in batches:
            with closing(start_batch(cut, [trial.seeds[row] for row in rows])) as batch:
                parts.append((0, rows, channels_in(batch.observe())))
                for step in range(cut.env.max_steps):
                    action = torch.tensor(np.nan_to_num(sent[rows, step]), dtype=dtype)
                    reward, ended = (
                        part.cpu().numpy() for part in batch.step(action.to(trial.device))
                    )
                    rewards[rows, step], is_sound = reward, np.isfinite(reward)
                    # A last step may be cut short, or carry a bonus.
                    kept = is_sound & (~ended | (step in (0, cut.env.max_steps - 1)))
                    parts.append((step + 1, rows[kept], channels_in(batch.observe())[kept]))
                    goes_on = (
                        ~ended & is_sound & np.isfinite(script[rows, min(step + 1, steps - 1), 0])
                    )
                    if not goes_on.any():
                        break
                    if not goes_on.all():
                        batch.keep(torch.from_numpy(np.flatnonzero(goes_on)))
                        rows = rows[goes_on]
    seen = np.full((episodes, steps + 1, parts[0][2].shape[1]), np.nan)
    for step, rows, values in parts:
        seen[rows, step] = values
    return Responses(seen, script, rewards)


def random_script(env: Environment, reach: float, episodes: int, steps: int = STEPS) -> Script:
    """Continuous actions stay within `reach` of 0."""
    space, random = env.action_space, np.random.default_rng(0)
    shape = (episodes, steps, math.prod(space.shape or ()))
    if isinstance(space, spaces.Box):
        idle = np.clip(0, space.low, space.high).flatten()
        low, high = (
            np.clip(end.flatten(), idle - reach, idle + reach) for end in (space.low, space.high)
        )
        # Mostly mild, so that a gain of two or three is not lost in clipping.
        script = low + (high - low) * random.triangular(0, 0.5, 1, shape)
        return np.asarray(script, float)
    choices = random.integers(category_counts(space) or 2, size=shape)
    if isinstance(space, spaces.Discrete):
        return np.eye(space.n)[choices[..., 0]]
    return np.asarray(choices + np.ravel(getattr(space, "start", 0)), float)


def idle_at_first(script: Script, env: Environment, steps: int) -> Script:
    """With what a queue of late actions most often holds at the start."""
    space, script = env.action_space, script.copy()
    if isinstance(space, spaces.Discrete):
        script[:, :steps] = np.eye(space.n)[0]
    else:
        script[:, :steps] = np.ravel(
            np.clip(0, space.low, space.high)
            if isinstance(space, spaces.Box)
            else getattr(space, "start", 0)
        )
    return script


class Timing(NamedTuple):
    """How one place's steps are to be counted, to line up with another's.

    Attributes:
        late_actions: How many steps its actions take to arrive.
        late_observations: Likewise.
        held: For how many of its steps each action is held.
    """

    late_actions: int = 0
    late_observations: int = 0
    held: int = 1

    def probe(self, trial: Trial, script: Script) -> Responses:
        """As if it had no delay. The script must begin with more idle actions than that is long."""
        early, skipped, held = self
        sent = script.repeat(held, axis=1)[:, early:]
        sent = np.concatenate([sent, script[:, :1].repeat(early + skipped, axis=1)], axis=1)
        got = played(trial, sent)
        rewards = (
            got.rewards[:, : script.shape[1] * held].reshape(len(script), -1, held).sum(axis=2)
        )
        return Responses(got.seen[:, skipped::held], script, rewards)


def lag_of(responses: Responses) -> int:
    """How many steps after an action the observations respond to it most."""
    alive, acted = responses.alive, responses.acted
    now, after = standardised(acted[alive]), standardised(responses.before + responses.moves)
    # A channel that repeats the last action says nothing of when that takes effect.
    is_own = np.abs(after.T @ now / len(now)).max(axis=1) < 0.999
    is_own |= ~is_own.any()
    surprises = standardised(unexplained(responses.moves[:, is_own], responses.before[:, is_own]))
    strengths = []
    for lag in range(min(MOST_LAG + 1, alive.shape[1] // 2)):
        earlier = np.concatenate([acted[:, :1].repeat(lag, axis=1), acted], axis=1)
        actions = standardised(earlier[:, : alive.shape[1]][alive])
        strengths.append(np.square(surprises.T @ actions / len(actions)).sum())
    chance = surprises.shape[1] * acted.shape[2] / len(now)
    return (
        int(np.argmax(strengths)) if max(strengths, default=0) > 2 * chance + 30 / len(now) else 0
    )


def delay_between(first: Responses, second: Responses) -> tuple[Timing, Timing]:
    lags, timings = [lag_of(first), lag_of(second)], []
    for own, lag in zip((first, second), lags, strict=True):
        late = lag - min(lags)
        # Until the first one arrives, a late observation stands still, or is blank.
        waited = np.nan_to_num(own.seen[:, : late + 1])
        is_seen_late = (waited == waited[:, :1]).all() or not waited[:, :late].any()
        timings.append(Timing(0, late) if is_seen_late else Timing(late))
    return timings[0], timings[1]


def likeliest_rate(places: tuple[Trial, Trial], script: Script) -> tuple[int, int]:
    """For how many steps each place must hold an action, for their channels to move as far."""

    def paces(trial: Trial, held: int) -> Float[np.ndarray, " channel"]:
        """As logs, and by size, since the channels may be in any order."""
        moves = Timing(held=held).probe(trial, script[:EPISODES_HELD, :STEPS_HELD]).moves
        if len(moves) < EPISODES_HELD:
            return np.full(moves.shape[1], np.nan)
        return np.sort(np.log(np.square(moves).mean(axis=0) + 1e-300) / 2)

    holds = range(1, MOST_HELD + 1)
    first, second = ({held: paces(trial, held) for held in holds} for trial in places)
    moving = np.minimum(first[1], second[1]) > -20
    misses = {
        (a, b): np.fmin(np.abs(first[a] - second[b]), 1)[moving].sum()
        for a, b in product(holds, holds)
        if math.gcd(a, b) == 1
    }
    best = min(misses, key=misses.__getitem__)
    return best if misses[best] < 0.8 * misses[1, 1] else (1, 1)
