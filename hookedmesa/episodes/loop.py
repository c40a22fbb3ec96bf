"""The episode loop. It steps one batch."""

import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Int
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
from hookedmesa.policy.trees import leaves, mapped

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


class _Scripts:
    """The actions that each row is sent before its moment, whatever its agent chooses."""

    def __init__(self, task: Task) -> None:
        self._moments, self._device = task.moments, task.runners.trial.device
        self.longest = max((len(each.actions) for each in task.moments.values()), default=0)

    def at(self, step: Step) -> tuple[list[int], Values]:
        own = [self._moments.get(place) for place in step.places.tolist()]
        sent = {
            row: each.actions[step.number]
            for row, each in enumerate(own)
            if each is not None and step.number < len(each.actions)
        }
        return list(sent), torch.stack([*sent.values()] or [torch.zeros(())]).to(self._device)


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


def run_batch(task: Task, advance: Advance = lambda steps: None) -> Readouts:
    """The readouts of its episodes."""
    trial, episodes = task.runners.trial, task.episodes
    env, device, started = trial.env, trial.device, len(episodes.places)
    task.runners.controllers.clear()
    actor, scripts = task.runners.of_arms(task.arms, task.hooks), _Scripts(task)
    keep = [site for watcher in task.watchers for site in watcher.sites]
    watched = [(each, list(map(task.runners.of, each.followers))) for each in task.watchers]
    followers = [follower for _, own in watched for follower in own]
    for watcher, own in watched:
        for follower in own:
            follower.follows_critic = watcher.follows_critics
    told = [each for each in (actor, *followers) if each.has_state]
    needs_masks = any(each.needs_masks for each in (actor, *followers))
    check_every = STEPS_BETWEEN_CHECKS[device.type] if env.stepping.on_device else 1
    places, arms, rows, seeds = (torch.from_numpy(column).to(device) for column in episodes)
    running = torch.ones(started, dtype=torch.bool, device=device)
    totals, readouts = torch.zeros(started, dtype=torch.float64, device=device), Readouts()

    with closing(start_batch(trial, episodes.seeds.tolist(), bool(task.moments))) as batch:
        for number in range(env.max_steps):
            seen = batch.observe(), batch.masks() if needs_masks else None
            if device.type != "cpu":
                seen = mapped(lambda tensor: tensor.to(device), seen)
            step = Step(number, rows, seeds, seen[0], running, arms, places, batch.infos(), seen[1])
            scripted, sent = scripts.at(step) if number < scripts.longest else ([], totals)
            token = current_step.set(step)
            try:
                is_needed = len(scripted) < len(rows) or actor.has_state or keep or task.hooks
                move = actor.move(step, keep) if is_needed else Move(sent)
                looking = [
                    (watcher, [each.move(step) for each in own])
                    for watcher, own in watched
                    if number % watcher.stride == 0
                ]
            finally:
                current_step.reset(token)
            action, broken = move.action, list[int]()
            if scripted:
                action = action.to(torch.promote_types(action.dtype, sent.dtype), copy=True)
                action[scripted] = sent.to(action.dtype)
            # NaN and infinity survive a sum. On an accelerator they are left to show in the reward.
            if check_every == 1 and not NO_CHOICE / 2 < action.sum().item() < math.inf:
                action, broken = _without_broken(task, step, action)
            for watcher, moves in looking:
                watcher.before(step, Move(action, move.kept, move.memory, moves), batch)
            reward, ended = batch.step(action)
            if device.type != "cpu":
                reward, ended = reward.to(device), ended.to(device)
            for each in told:
                each.tell(step, action, reward)
            for watcher in task.watchers:
                watcher.after(step, reward, batch)
            totals, running = totals + reward, ~ended
            advance(started)
            is_last = number + 1 == env.max_steps
            if (number + 1) % check_every and not is_last:
                continue
            if broken or not math.isfinite(totals.sum().item()):
                _blame_simulator(task, step, batch, ~totals.isfinite())
                running = running & totals.isfinite()
                running[broken] = False
            if is_last or not running.all():
                counted = {"return": totals, "steps": torch.full_like(totals, number + 1)}
                found = batch.readouts()
                at = episodes.places.searchsorted(places.cpu().numpy())
                for name, values in (found | counted | found).items():
                    readouts.setdefault(name, np.empty(started))[at] = values.cpu().numpy()
                if is_last or not len(kept := running.nonzero()[:, 0]):
                    break
                batch.keep(kept)
                places, arms, rows, seeds = places[kept], arms[kept], rows[kept], seeds[kept]
                totals, running = totals[kept], running[kept]
    for each_runner in task.runners.controllers:
        each_runner.controller.finish(each_runner.batch)
    advance(started * (env.max_steps - number - 1))
    return readouts
