"""Differences that nothing here can undo, in words; and the same actions in both places."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from gymnasium import spaces

from hookedmesa.analyses.rules import Thresholds
from hookedmesa.analyses.stress.changes import mujoco_model
from hookedmesa.analyses.transfer.comparing import (
    Parting,
    Pay,
    exact_pay,
    model_differences,
    parting,
    pay_of,
)
from hookedmesa.analyses.transfer.identifying import Account
from hookedmesa.analyses.transfer.probing import Layout, Responses, Script, Timing, played
from hookedmesa.analyses.transfer.result import Finding, Traces
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import ActionLog
from hookedmesa.interventions.intervention import Agent
from hookedmesa.reports.document import amounts, listing

REPLAYED_EPISODES, REPLAYED_STEPS, MOST_NAMED, SHOWN_STEPS = 16, 300, 4, 24


def own_script(agent: Agent, trial: Trial) -> Script:
    """The policy's first actions on a few seeds, with NaN after an episode's end."""
    few, space = trial.on(trial.seeds[:REPLAYED_EPISODES]), trial.env.action_space
    sweep(agent, [[]], few, watchers=[log := ActionLog()], label=f"Running {agent.info.name}")
    places, actions = (part.numpy() for part in log.by_episode())
    if isinstance(space, spaces.Discrete):
        actions = np.eye(space.n)[actions.ravel() - space.start]
    steps = min(REPLAYED_STEPS, np.bincount(places).max())
    script = np.full((len(few.seeds), steps, actions[0].size), np.nan)
    for place, row in enumerate(script):
        own = actions[places == place][:steps]
        row[: len(own)] = own.reshape(len(own), -1)
    return script


def _leading(sizes: np.ndarray) -> list[int]:
    order = np.argsort(-sizes, kind="stable")[:MOST_NAMED]
    return [int(n) for n in order if sizes[n] > 0.25 * sizes.max()]


@dataclass
class Describer:
    """
    Attributes:
        script: The policy's own actions in the first place.
    """

    places: tuple[Trial, Trial]
    layout: Layout
    account: Account
    script: Script

    def _put_right(self, trial: Trial, script: Script) -> Responses:
        raw = played(trial, self.account.actions.inverse()(script))
        return Responses(self.account.channels(raw.seen), script, raw.rewards)

    @cached_property
    def replays(self) -> tuple[Responses, Responses]:
        return played(self.places[0], self.script), self._put_right(self.places[1], self.script)

    @cached_property
    def is_paired(self) -> bool:
        """Whether a seed gives both places the same start."""
        a, b = (own.seen[:, 0] for own in (self.account.first, self.account.second))
        return bool(np.allclose(a, b, 1e-4, 1e-3 * a.std(axis=0) + 1e-7))

    @cached_property
    def _parting(self) -> Parting | None:
        """None unless the replays would be the same, were the dynamics."""
        actions, repeats = self.account.actions, all(each.env.repeats for each in self.places)
        is_exact = (np.abs(actions.gain) == 1).all() and not actions.offset.any()
        # One start for all seeds does not show that both places draw the same numbers later.
        repeats = repeats and bool(np.ptp(self.account.first.seen[:, 0], axis=0).any())
        is_prompt = self.account.timings == (Timing(), Timing())
        return (
            parting(*self.replays)
            if self.is_paired and repeats and is_exact and is_prompt
            else None
        )

    @cached_property
    def pay(self) -> Pay:
        account = self.account
        if self._parting is not None:
            steps = []
            for first, second in ((account.first, account.second), self.replays):
                parted = parting(first, second).steps[:, None]
                is_alike = (parted < 0) | (np.arange(first.alive.shape[1]) < parted)
                steps.append(
                    np.array([first.rewards, second.rewards])[
                        :, is_alike & first.alive & second.alive
                    ]
                )
            if (both := np.hstack(steps)).shape[1] > len(account.first.seen):
                return exact_pay(*both)
        is_like = not account.dynamics.any() and all(each.held == 1 for each in account.timings)
        return pay_of(account.first, account.second) if is_like else Pay()

    def _found(self, kind: str, words: str, channels: list[int]) -> Finding:
        places = [self.layout.places[n] for n in channels if n < len(self.layout.places)]
        return Finding(
            kind, words, {"channels": places, "names": [self.layout.names[n] for n in channels]}
        )

    def _where(self, first: Responses, parted: Parting) -> str:
        """The states from which the two part, against those from which they do not."""
        steps = parted.steps[parted.steps >= 0]
        if np.median(steps) == 0:
            return "from the first step"
        words = f"after about {np.median(steps):.0f} steps that are alike"
        last = np.where(parted.steps < 0, first.alive.sum(axis=1) - 1, parted.steps)
        episodes, numbers = np.nonzero(np.arange(first.seen.shape[1]) <= last[:, None])
        target = (numbers == parted.steps[episodes]).astype(float)
        fitter = Thresholds(first.seen[episodes, numbers], margin=0)
        # Where all part at about one step, any channel that keeps time would pass for the cause.
        for fit, clause in fitter.splits(target, fitter.varied)[: int(steps.std() > 2)]:
            side = f"{'below' if clause.below else 'above'} {clause.threshold:g}"
            words += f", once {self.layout.names[clause.column]} is {side}" if fit > 0.4 else ""
        return words

    def dynamics(self, ignored: list[int]) -> Finding | None:
        sizes, where, account = self.account.dynamics.copy(), "", self.account
        if self._parting is not None and not ignored:
            # Random actions reach more kinds of state, and the policy's own reach further.
            first, parted = account.first, parting(account.first, account.second)
            if (parted.steps >= 0).mean() < 0.1:
                first, parted = self.replays[0], self._parting
            if (parted.steps >= 0).any():
                sizes, where = parted.shares, f", {self._where(first, parted)}"
        sizes[ignored] = 0
        channels, parts = _leading(sizes), []
        if channels:
            names = listing([self.layout.names[n] for n in channels])
            parts.append(f"the same state and action lead elsewhere{where}, most of all in {names}")
        models = [mujoco_model(each.env) for each in self.places]
        parameters = [] if any(isinstance(m, str) for m in models) else model_differences(*models)
        if parameters:
            parts.append(f"the MuJoCo model has another {listing(parameters, MOST_NAMED)}")
        found = self._found("dynamics", f"the dynamics differ: {'; '.join(parts)}", channels)
        return replace(found, keys={**found.keys, "parameters": parameters}) if parts else None

    def start(self, account: Account, ignored: list[int]) -> Finding | None:
        gaps = np.where(account.starts > 1, account.starts, 0)
        gaps[ignored] = 0
        if not gaps.any():
            return None
        channels, parts = _leading(gaps), []
        for n in channels:
            a, b = (own.seen[:, 0, n] for own in (account.first, account.second))
            (before, after), (narrow, wide) = (
                amounts(a.mean(), b.mean()),
                (f"{x.std():.2g}" for x in (a, b)),
            )
            parts.append(f"{self.layout.names[n]} at {after} ± {wide} for {before} ± {narrow}")
        return self._found("start", f"episodes begin elsewhere, with {listing(parts)}", channels)

    def reward(self) -> Finding | None:
        gain, offset, fits = self.pay
        if (gain, offset, fits) == Pay():
            return None
        words = "the same behaviour is paid otherwise"
        if not fits:
            return Finding("reward", words)
        parts = [f"{gain:.4g} times as much"] if gain != 1 else []
        parts += [f"{offset:+.4g} at each step"] if offset else []
        return Finding(
            "reward", f"{words}: {', and '.join(parts)}", {"gain": gain, "offset": offset}
        )

    def ending(self) -> Finding | None:
        first, second = (each.env.max_steps for each in self.places)
        if first != second:
            return Finding("ending", f"episodes are cut at {second:,} steps, and not {first:,}")
        if self._parting is not None:
            a, b = (
                np.isfinite(own.rewards).sum(axis=1)[self._parting.steps < 0]
                for own in self.replays
            )
            if (a != b).any():
                return Finding(
                    "ending", f"the same episodes end {'sooner' if b.sum() < a.sum() else 'later'}"
                )
        return None

    def traces(self, named: list[int]) -> Traces:
        """One episode's actions in both places. Without pairs, that with the nearest starts."""
        parted, script, row = self._parting, self.script, 0
        steps = SHOWN_STEPS
        if parted is not None and (parted.steps >= 0).any():
            row = int(np.flatnonzero(parted.steps >= 0)[0])
            steps += int(parted.steps[row])
        elif not self.is_paired:
            a, b = (own.seen[:, 0] for own in (self.account.first, self.account.second))
            unit = self.account.first.before.std(axis=0) + 1e-9
            script, row = (
                self.account.first.acted,
                int(np.square((a - b) / unit).sum(axis=1).argmin()),
            )
        own, (first, second) = (
            script[row : row + 1, :steps],
            (t.on(t.seeds[row:]) for t in self.places),
        )
        seen = {
            "first place": played(first, own).seen[0],
            "second place": played(second, own).seen[0],
        }
        if self.account.channels.changed or self.account.actions.changed:
            seen["second place, put right"] = self._put_right(second, own).seen[0]
        apart = np.nan_to_num(np.abs(seen["first place"] - seen["second place"])).mean(axis=0)
        ranked = np.argsort(-apart / (self.account.first.before.std(axis=0) + 1e-9), kind="stable")
        shown = list(dict.fromkeys([*named, *ranked.tolist()]))[:6]
        return {self.layout.names[n]: {who: own[:, n] for who, own in seen.items()} for n in shown}
