"""The episode loop. It steps one batch."""

import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from hookedmesa.envs.protocol import FAILURE, Batch
from hookedmesa.envs.record import Moment, Readouts
from hookedmesa.episodes.arms import Arm, Runners
from hookedmesa.episodes.runner import Move, Values
from hookedmesa.episodes.simulating import start_batch
from hookedmesa.episodes.watchers import Watcher
from hookedmesa.errors import InputError, NotFiniteError
from hookedmesa.policy.hooks import HookList
from hookedmesa.policy.step import NO_CHOICE, Step, current_step
from hookedmesa.policy.trees import Rows, leaves, mapped

# Looking at which rows have finished makes the host wait for an accelerator, so it is done rarely.
STEPS_BETWEEN_CHECKS = {"cpu": 1, "cuda": 25}
Advance = Callable[[float], None]


class Roster(NamedTuple):
    """Which episodes of a sweep, by rising place. The columns are those of `Step`."""

    places: Int[np.ndarray, " row"]
    arms: Int[np.ndarray, " row"]
    rows: Int[np.ndarray, " row"]
    seeds: Int[np.ndarray, " row"]

    def only(self, index: Int[np.ndarray, " _chosen"]) -> "Roster":
        return Roster(*(column[index] for column in self))


@dataclass
class Task:
    """One batch, with all that it takes to run it anywhere.

    Attributes:
        arms: By number. Each has its driver as `agent`, and all the interventions on that.
        moments: Those at which episodes begin, by place.
        tolerant: Whether an episode that fails gets readouts of NaN, rather than raise.
        failures: What then went wrong, by place.
    """

    runners: Runners
    arms: Mapping[int, Arm]
    episodes: Roster
    moments: Mapping[int, Moment]
    watchers: Sequence[Watcher]
    hooks: HookList = ()
    tolerant: bool = False
    failures: dict[int, str] = field(default_factory=dict)

    def fail(
        self,
        place: int,
        why: str,
        error: BaseException | None = None,
        kind: type[InputError] = InputError,
    ) -> None:
        row = self.episodes.places.searchsorted(place)
        name, seed = self.arms[self.episodes.arms[row]].name, self.episodes.seeds[row]
        said = f"The episode of {name} on seed {seed} failed: {why}"
        if not self.tolerant:
            raise error if isinstance(error, InputError) else kind(said) from error
        self.failures.setdefault(place, said)


def _raised(error: BaseException) -> str:
    return f"raised {type(error).__name__}: {str(error)[:300]}".rstrip(": .")


def _without_broken(task: Task, step: Step, action: Values) -> tuple[Values, list[int]]:
    """The actions, with a harmless one for each that is no number, and the rows of those."""
    flat = action.reshape(len(action), -1)
    is_broken = (~flat.isfinite() | (flat == NO_CHOICE)).any(dim=1)
    rows: list[int] = is_broken.nonzero()[:, 0].tolist()
    errors = ChainMap(*(each.batch.errors for each in task.runners.controllers))
    for row in rows:
        place, why = int(step.places[row]), f"its action at step {step.number} was NaN or infinite"
        if place in errors:
            task.fail(place, f"at step {step.number}, it {_raised(errors[place])}.", errors[place])
        elif not all(part[row].isfinite().all() for part in leaves(step.obs)):
            task.fail(place, f"{why}, as was part of its observation.")
        else:
            task.fail(place, f"{why}.", kind=NotFiniteError)
    first = getattr(task.runners.trial.env.action_space, "start", 0)
    action = action.clone()
    action[is_broken] = torch.as_tensor(first).flatten().to(action)
    return action, rows


def _blame_simulator(task: Task, step: Step, batch: Batch, broken: Bool[Tensor, " row"]) -> None:
    for row in broken.nonzero()[:, 0].tolist():
        error = infos[row].get(FAILURE) if (infos := batch.infos()) else None
        why = "its reward was NaN or infinite"
        if error is not None:
            why = f"the simulator or a readout {_raised(error)}"
        task.fail(int(step.places[row]), f"at step {step.number}, {why}.", error)


class _Agents:
    """Everyone who is asked for an action in a batch, or looks on."""

    def __init__(self, task: Task) -> None:
        task.runners.controllers.clear()
        self._task, self._actor = task, task.runners.of_arms(task.arms, task.hooks)
        self._sites = [site for watcher in task.watchers for site in watcher.sites]
        self._followers = [list(map(task.runners.of, each.followers)) for each in task.watchers]
        everyone = [self._actor]
        for watcher, followers in zip(task.watchers, self._followers, strict=True):
            for follower in followers:
                follower.follows_critic = watcher.follows_critics
                everyone.append(follower)
        self._told = [each for each in everyone if each.has_state]
        self.needs_masks = any(each.needs_masks for each in everyone)
        self._last_moment = max((len(each.actions) for each in task.moments.values()), default=0)

    def _scripted(self, step: Step) -> dict[int, Values]:
        """By row, the actions of those that have yet to reach their moment."""
        moments = map(self._task.moments.get, step.places.tolist())
        return {
            row: moment.actions[step.number]
            for row, moment in enumerate(moments)
            if moment is not None and step.number < len(moment.actions)
        }

    def move(self, step: Step) -> Move:
        scripted = self._scripted(step) if step.number < self._last_moment else None
        if not scripted:
            return self._actor.move(step, self._sites)
        sent = torch.stack(list(scripted.values())).to(step.rows.device)
        must_see = self._actor.has_state or self._sites or self._task.hooks
        if len(sent) == len(step.rows) and not must_see:
            return Move(sent)
        move = self._actor.move(step, self._sites)
        action = move.action.to(torch.promote_types(move.action.dtype, sent.dtype), copy=True)
        action[list(scripted)] = sent.to(action.dtype)
        return move._replace(action=action)

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        for watcher, followers in zip(self._task.watchers, self._followers, strict=True):
            if step.number % watcher.stride == 0:
                moves = [each.move(step) for each in followers]
                watcher.before(step, move._replace(followers=moves), batch)

    def after(self, step: Step, sent: Values, reward: Float[Tensor, " row"], batch: Batch) -> None:
        for runner in self._told:
            runner.tell(step, sent, reward)
        for watcher in self._task.watchers:
            watcher.after(step, reward, batch)


def _cuts(task: Task) -> Int[Tensor, " place"] | None:
    """The step at which each place's episode is cut, from the batch's first place on."""
    places, trial = task.episodes.places, task.runners.trial
    if not (cut := {place: each.cut for place, each in task.moments.items() if each.cut}):
        return None
    steps = [cut.get(place, trial.env.max_steps) for place in range(places[0], places[-1] + 1)]
    return torch.tensor(steps, device=trial.device)


def _rows_of(rows: Int[Tensor, " kept"], part: Values) -> Shaped[Tensor, "kept ..."]:
    return part[rows.to(part.device)]


def run_batch(task: Task, advance: Advance) -> Readouts:
    """The readouts of its episodes."""
    trial, roster, agents = task.runners.trial, task.episodes, _Agents(task)
    env, device, started = trial.env, trial.device, len(roster.places)
    check_every = STEPS_BETWEEN_CHECKS[device.type] if env.stepping.on_device else 1
    places, arms, rows, seeds = (torch.from_numpy(column).to(device) for column in roster)
    running = torch.ones(started, dtype=torch.bool, device=device)
    totals = torch.zeros(started, dtype=torch.float64, device=device)
    readouts: Readouts = defaultdict(lambda: np.empty(started))
    sees_last, cuts = any(each.sees_last for each in task.watchers), _cuts(task)
    seen: Rows | None = None

    with closing(start_batch(trial, roster.seeds.tolist(), bool(task.moments))) as batch:
        for number in range(env.max_steps):
            obs, seen = batch.observe() if seen is None else seen, None
            masks = batch.masks() if agents.needs_masks else None
            if device.type != "cpu":
                obs, masks = mapped(lambda tensor: tensor.to(device), (obs, masks))
            step = Step(number, rows, seeds, obs, running, arms, places, batch.infos(), masks)
            current_step.set(step)
            move, broken = agents.move(step), list[int]()
            # NaN and infinity survive a sum. On an accelerator they are left to show in the reward.
            if check_every == 1 and not NO_CHOICE / 2 < move.action.sum().item() < math.inf:
                action, broken = _without_broken(task, step, move.action)
                move = move._replace(action=action)
            agents.before(step, move, batch)
            reward, ended = batch.step(move.action)
            if device.type != "cpu":
                reward, ended = reward.to(device), ended.to(device)
            agents.after(step, move.action, reward, batch)
            totals, running = totals + reward, ~ended
            if cuts is not None:
                running = running & (cuts[places - int(roster.places[0])] > number + 1)
            advance(started)

            is_last = number + 1 == env.max_steps
            if (number + 1) % check_every and not is_last:
                continue
            if broken or not math.isfinite(totals.sum().item()):
                _blame_simulator(task, step, batch, ~totals.isfinite())
                running = running & totals.isfinite()
                running[broken] = False
            if is_last or not running.all():
                found = dict(batch.readouts())
                found.setdefault("return", totals)
                found.setdefault("steps", torch.full_like(totals, number + 1))
                present = roster.places.searchsorted(places.cpu().numpy())
                for name, values in found.items():
                    readouts[name][present] = values.cpu().numpy()
                kept, done = running.nonzero()[:, 0], (~running | is_last).nonzero()[:, 0]
                seen = batch.observe() if sees_last else None
                for watcher in task.watchers:
                    watcher.ended(step, done, reward, seen, batch)
                if is_last or not len(kept):
                    break
                batch.keep(kept)
                seen = mapped(partial(_rows_of, kept), seen)
                places, arms, rows, seeds = places[kept], arms[kept], rows[kept], seeds[kept]
                totals, running = totals[kept], running[kept]
    for runner in task.runners.controllers:
        runner.controller.finish(runner.batch)
    advance(started * (env.max_steps - number - 1))
    return dict(readouts)
