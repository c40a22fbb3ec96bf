"""An account of two places in words: mistakes, which can be undone in one place or made in the
other, and descriptions of what cannot."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
from gymnasium import spaces

from hookedmesa.analyses.rules import Thresholds
from hookedmesa.analyses.stress.conditions import (
    ACTION_DELAY,
    ACTION_HOLD,
    SENSOR_DELAY,
    Setting,
    mujoco_model,
)
from hookedmesa.analyses.transfer.comparing import Parting, Pay, exact_pay, pay_of
from hookedmesa.analyses.transfer.identifying import PROMPT, Timing, identify
from hookedmesa.analyses.transfer.ordering import Map
from hookedmesa.analyses.transfer.places import ByChannel, Layout, Places, Responses, Script, played
from hookedmesa.analyses.transfer.result import PUT_RIGHT, Finding, Traces
from hookedmesa.envs.actions import action_names
from hookedmesa.episodes.sweep import check_pairing, sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import ActionLog
from hookedmesa.interventions.intervention import Agent
from hookedmesa.reports.document import amounts, listing

OBSERVATION, ACTUATION, DELAY = "observation", "actuation", "delay"
PAID_OTHERWISE = Finding("reward", "the same behaviour is paid otherwise")
# More differences of one sort than this are taken to be one mistake, and are tested together.
MOST_APART = 3
REPLAYED_EPISODES, REPLAYED_STEPS, MOST_NAMED, SHOWN_STEPS, MOST_SHOWN = 16, 300, 4, 24, 6
# Of a MuJoCo model.
_COMPARED = {
    "body": "mass inertia ipos pos",
    "geom": "friction size solref solimp margin condim",
    "dof": "damping armature frictionloss",
    "jnt": "stiffness range",
    "actuator": "gear gainprm biasprm ctrlrange forcerange",
    "opt": "timestep gravity wind density viscosity integrator iterations",
}


@dataclass(frozen=True, eq=False)
class Mistake:
    """
    Attributes:
        values: Its channels or actions. For a delay, its steps.
        undo: What undoes it in the second place, if anything can.
        make: What makes it in the first, likewise.
    """

    kind: str
    words: str
    values: list[int]
    undo: Map | Setting | None
    make: Map | Setting | None


def _order_words(own: Map, values: list[int], names: Sequence[str]) -> str:
    words = f"{listing([names[n] for n in values])} are "
    places = ", ".join(map(str, own.order[values]))
    words += "swapped" if len(values) == 2 else f"in another order, at {places}"
    resized = [names[n] for n in values if own.gain[n] != 1 or own.offset[n]]
    return words + (f", with {listing(resized)} flipped or resized too" if resized else "")


def _size_words(kind: str, made: Map, values: list[int], names: Sequence[str]) -> str:
    alike = defaultdict[str, list[str]](list)
    for n in values:
        gain, offset = made.gain[n], made.offset[n]
        parts = [f"{gain:.4g} times as large"] if gain != 1 else []
        parts += [f"{abs(offset):.4g} {'higher' if offset > 0 else 'lower'}"] if offset else []
        how = "with the opposite sign" if gain == -1 and not offset else " and ".join(parts)
        alike[how].append(names[n])
    one, many = ("reads", "read") if kind == OBSERVATION else ("takes effect", "take effect")
    said = [f"{listing(who)} {many if who[1:] else one} {how}" for how, who in alike.items()]
    return listing(said, MOST_NAMED)


def _remaps(kind: str, whole: Map, names: Sequence[str]) -> Iterator[Mistake]:
    sorts = defaultdict[object, list[list[int]]](list)
    for cycle in whole.cycles():
        gain, offset = whole.gain[cycle[0]], whole.offset[cycle[0]]
        sorts["order" if cycle[1:] else (gain == -1, abs(gain) != 1, offset != 0)].append(cycle)
    for sort, cycles in sorts.items():
        is_one_gain = sort == (False, True, False) and np.ptp(whole.gain[np.ravel(cycles)]) < 1e-9
        is_one = len(cycles) > MOST_APART or is_one_gain
        for values in map(sorted, [np.concatenate(cycles).tolist()] if is_one else cycles):
            own = whole.only(values)
            undo, make = (own, own.inverse()) if kind == OBSERVATION else (own.inverse(), own)
            if sort == "order":
                yield Mistake(kind, _order_words(own, values, names), values, undo, make)
            else:
                yield Mistake(kind, _size_words(kind, make, values, names), values, undo, make)


def _timing(first: Timing, second: Timing) -> Iterator[Mistake]:
    delays = {"actions": ACTION_DELAY, "observations": SENSOR_DELAY}
    for (what, name), a, b in zip(delays.items(), first, second, strict=False):
        if a != b:
            words = f"{what} arrive {a + b} step{'s' if a + b > 1 else ''} "
            ways = (None, Setting(name, b)) if b else (Setting(name, a), None)
            yield Mistake(DELAY, words + ("later" if b else "sooner"), [b - a], *ways)
    if (a := first.held) != (b := second.held):
        words = f"the control rate differs: a step lasts {a / b:.3g} times as long"
        undo = Setting(ACTION_HOLD, b) if a == 1 else None
        yield Mistake(DELAY, words, [a, b], undo, Setting(ACTION_HOLD, a) if b == 1 else None)


def _own_script(agent: Agent, trial: Trial) -> Script:
    """The policy's first actions on a few seeds, with NaN after an episode's end."""
    few, space = trial.on(trial.seeds[:REPLAYED_EPISODES]), trial.env.action_space
    sweep(agent, [[]], few, watchers=[log := ActionLog()], label=f"Running {agent.info.name}")
    episodes, actions = (part.numpy() for part in log.by_episode())
    if isinstance(space, spaces.Discrete):
        actions = np.eye(space.n)[actions.ravel() - space.start]
    steps = np.arange(len(episodes)) - episodes.searchsorted(episodes)
    script = np.full((len(few.seeds), steps.max() + 1, actions[0].size), np.nan)
    script[episodes, steps] = actions.reshape(len(actions), -1)
    return script[:, :REPLAYED_STEPS]


def _model_differences(places: Places) -> list[str]:
    """Between two MuJoCo models of one build, such as "friction of foot_geom (0.9 to 1.9)"."""
    models, found = [mujoco_model(each.env) for each in places], []
    for kind, names in () if any(isinstance(m, str) for m in models) else _COMPARED.items():
        for name in names.split():
            path = f"opt.{name}" if kind == "opt" else f"{kind}_{name}"
            a, b = (np.array(attrgetter(path)(model), float, ndmin=1) for model in models)
            if a.shape != b.shape:
                return []
            # Each owner is named once, with the first of its values that differs.
            places = np.argwhere(~np.isclose(a, b, rtol=1e-4))[::-1].tolist()
            for of, place in {_owner(models[0], kind, p[0]): tuple(p) for p in places}.items():
                found.append(f"{name}{of} ({a[place]:.4g} to {b[place]:.4g})")
    return found


def _owner(model: Any, kind: str, row: int) -> str:
    if kind == "opt":
        return ""
    named, number = ("jnt", int(model.dof_jntid[row])) if kind == "dof" else (kind, row)
    return f" of {getattr(model, named)(number).name or f'{kind} {number}'}"


def _leading(sizes: ByChannel) -> list[int]:
    order = np.argsort(-sizes, kind="stable")[:MOST_NAMED]
    return [int(n) for n in order if sizes[n] > 0.25 * sizes.max()]


class Differences:
    """All that can be told of two places without scoring an episode.

    Attributes:
        is_paired: Whether a seed gives both the same start.
        reward: How they pay, if that differs.
    """

    def __init__(self, agent: Agent, places: Places) -> None:
        for each in places:
            check_pairing(agent, each)
        self.places, self.layout = places, Layout.of(places[0])
        script = _own_script(agent, places[0])
        self.account = own = identify(places, self.layout, float(np.nanmax(np.abs(script))) or 1.0)
        self._replays = played(places[0], script), self._put_right(places[1], script)
        a, b = own.first.starts, own.second.starts
        self.is_paired = bool(np.allclose(a, b, 1e-4, 1e-3 * a.std(axis=0) + 1e-7))
        # One start for all seeds does not show that both places draw the same numbers later.
        repeats = all(each.env.repeats for each in places) and np.ptp(a, axis=0).any()
        is_exact = (np.abs(own.actions.gain) == 1).all() and not own.actions.offset.any()
        # Under random actions and the policy's own, if only the dynamics could part two replays.
        self._partings: list[Parting] = []
        if self.is_paired and repeats and is_exact and own.timings == PROMPT:
            self._partings = [Parting(own.first, own.second), Parting(*self._replays)]
        self.pay = self._pay()
        self.reward = self._reward()
        self.mistakes = [
            *_remaps(OBSERVATION, own.channels, self.layout.names),
            *self._blanks(),
            *_remaps(ACTUATION, own.actions, action_names(places[0].env)),
            *_timing(*own.timings),
        ]

    def _put_right(self, trial: Trial, script: Script) -> Responses:
        raw = played(trial, self.account.actions.inverse()(script))
        return Responses(self.account.channels(raw.seen), script, raw.rewards)

    def _pay(self) -> Pay:
        own, paid = self.account, [each.paid for each in self._partings]
        if sum(each.shape[1] for each in paid) > len(own.first.seen):
            return exact_pay(*np.hstack(paid))
        is_like = not own.dynamics.any() and all(each.held == 1 for each in own.timings)
        return pay_of(own.first, own.second) if is_like else Pay()

    def _reward(self) -> Finding | None:
        gain, offset, fits = self.pay
        if not fits:
            return PAID_OTHERWISE
        parts = [f"{gain:.4g} times as much"] if gain != 1 else []
        parts += [f"{offset:+.4g} at each step"] if offset else []
        words = f"{PAID_OTHERWISE.words}: {', and '.join(parts)}"
        return Finding("reward", words, {"gain": gain, "offset": offset}) if parts else None

    def _blanks(self) -> Iterator[Mistake]:
        """Channels that are constant in one place alone."""
        probed = self.account.first, self.account.second
        shares = np.maximum([e.moving for e in probed], [e.moving for e in self._replays])
        for place, (own, other) in enumerate((shares, shares[::-1])):
            is_blank = (own == 0) & (other > 0) & (np.array(self.layout.sites) != "")
            if (probed[1 - place].moving[is_blank] > 0.1).any():
                values, blank = np.flatnonzero(is_blank).tolist(), Map.identity(len(own))
                blank.gain[values], blank.offset[values] = 0, probed[place].starts[0, values]
                words = listing([self.layout.names[n] for n in values])
                words += " are " if values[1:] else " is "
                words += "constant" if place else "no longer constant"
                ways = (None, blank) if place else (blank, None)
                yield Mistake(OBSERVATION, words, values, *ways)

    def finding(self, mistakes: Collection[Mistake]) -> Finding:
        """For those of one kind."""
        own = sorted(mistakes, key=lambda each: each.values)
        kind, values = own[0].kind, sorted({n for each in own for n in each.values})
        keys: dict[str, object] = {"actions": values}
        if kind == OBSERVATION:
            keys = self.layout.to_json(values)
        elif kind == DELAY:
            steps, *second = own[0].values
            keys = {"steps": steps / second[0] if second else steps, "is_rate": bool(second)}
        return Finding(kind, "; ".join(each.words for each in own), keys)

    def descriptions(self, doubted: Collection[Mistake] = ()) -> list[Finding]:
        """A `doubted` gain or offset may be another start, so starts are compared without it."""
        sensed = [each for each in self.mistakes if each.kind == OBSERVATION]
        blank = [n for each in sensed if None in (each.undo, each.make) for n in each.values]
        unsure = [n for each in sensed if each in doubted for n in each.values]
        order, gain, offset = (part.copy() for part in self.account.channels)
        gain[unsure], offset[unsure] = np.sign(gain[unsure]), 0
        found = self._dynamics(blank), self._start(Map(order, gain, offset), blank), self._ending()
        return [each for each in found if each]

    def _where(self, parting: Parting) -> str:
        """The states from which the two part, against those from which they do not."""
        first, steps = parting.first, parting.steps[parting.parted]
        if np.median(steps) == 0:
            return "from the first step"
        words = f"after about {np.median(steps):.0f} steps that are alike"
        last = np.where(parting.parted, parting.steps, first.alive.sum(axis=1) - 1)
        episodes, numbers = np.nonzero(np.arange(first.seen.shape[1]) <= last[:, None])
        target = (numbers == parting.steps[episodes]).astype(float)
        fitter = Thresholds(first.seen[episodes, numbers], margin=0)
        for fit, (column, below, threshold) in fitter.splits(target, fitter.varied)[:1]:
            # Where all part at about one step, any channel that keeps time would pass for a cause.
            if fit > 0.4 and steps.std() > 2:
                side = "below" if below else "above"
                words += f", once {self.layout.names[column]} is {side} {threshold:g}"
        return words

    def _dynamics(self, ignored: list[int]) -> Finding | None:
        sizes, where = self.account.dynamics.copy(), ""
        if self._partings and not ignored:
            # Random actions reach more kinds of state, and the policy's own reach further.
            random, own = self._partings
            if (parting := random if random.parted.mean() >= 0.1 else own).parted.any():
                sizes, where = parting.shares, f", {self._where(parting)}"
        sizes[ignored] = 0
        channels, parts = _leading(sizes), []
        if channels:
            names = listing([self.layout.names[n] for n in channels])
            parts.append(f"the same state and action lead elsewhere{where}, most of all in {names}")
        if parameters := _model_differences(self.places):
            parts.append(f"the MuJoCo model has another {listing(parameters, MOST_NAMED)}")
        words = f"the dynamics differ: {'; '.join(parts)}"
        keys = self.layout.to_json(channels) | {"parameters": parameters}
        return Finding("dynamics", words, keys) if parts else None

    def _start(self, remap: Map, ignored: list[int]) -> Finding | None:
        account = replace(self.account, channels=remap)
        gaps, parts = np.where(account.starts > 1, account.starts, 0), []
        gaps[ignored] = 0
        for n in (channels := _leading(gaps)):
            a, b = account.first.starts[:, n], account.second.starts[:, n]
            (before, after), name = amounts(a.mean(), b.mean()), self.layout.names[n]
            parts.append(f"{name} at {after} ± {b.std():.2g} for {before} ± {a.std():.2g}")
        if not parts:
            return None
        words = f"episodes begin elsewhere, with {listing(parts)}"
        return Finding("start", words, self.layout.to_json(channels))

    def _ending(self) -> Finding | None:
        first, second = (each.env.max_steps for each in self.places)
        if first != second:
            return Finding("ending", f"episodes are cut at {second:,} steps, and not {first:,}")
        a, b = (np.isfinite(own.rewards).sum(axis=1) for own in self._replays)
        if self._partings and (more := (b - a)[~self._partings[1].parted]).any():
            when = "sooner" if more.sum() < 0 else "later"
            return Finding("ending", f"the same episodes end {when}")
        return None

    def traces(self, findings: Sequence[Finding]) -> Traces:
        """One episode's actions in both places. Without pairs, that with the nearest starts."""
        own, script, row, steps = self.account, self._replays[0].acted, 0, SHOWN_STEPS
        unit = own.first.before.std(axis=0) + 1e-9
        if self._partings and (parting := self._partings[1]).parted.any():
            row = int(parting.parted.argmax())
            steps += int(parting.steps[row])
        elif not self.is_paired:
            distances = np.square((own.first.starts - own.second.starts) / unit).sum(axis=1)
            script, row = own.first.acted, int(distances.argmin())
        script = script[row : row + 1, :steps]
        first, second = (each.on(each.seeds[row:]) for each in self.places)
        a, b = played(first, script).seen[0], played(second, script).seen[0]
        seen = {"first place": a, "second place": b}
        if own.channels.changed or own.actions.changed:
            seen[PUT_RIGHT] = self._put_right(second, script).seen[0]
        blamed = [position for each in findings for position in each.channels]
        named = np.flatnonzero(np.isin(self.layout.positions, blamed))
        ranked = np.argsort(-np.nan_to_num(np.abs(a - b)).mean(axis=0) / unit, kind="stable")
        shown = list(dict.fromkeys([*named, *ranked]))[:MOST_SHOWN]
        return {self.layout.names[n]: {who: seen[who][:, n] for who in seen} for n in shown}
