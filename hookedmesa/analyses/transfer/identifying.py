"""From probes of two places to the simplest account of how they differ. No policy is run here."""

import math
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from jaxtyping import Bool

from hookedmesa.analyses.transfer.comparing import dynamics_gaps, start_gaps
from hookedmesa.analyses.transfer.ordering import Map, ordered, start_matches
from hookedmesa.analyses.transfer.places import (
    EPISODES,
    STEPS,
    ByChannel,
    Layout,
    Places,
    Responses,
    Script,
    played,
    random_script,
    standardised,
    unexplained,
)
from hookedmesa.analyses.transfer.scaling import Free, Scaler, plainest
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError

EPISODES_OF_IMAGES, MOST_ROUNDS, MOST_SCALED = 64, 6, 128
MOST_LAG, MOST_HELD, STEPS_HELD, EPISODES_HELD = 8, 5, 4, 64
# In deviations: how far the last round may move the actions to need no other, and to be believed.
SETTLED, UNSETTLED = 0.02, 0.5
# Where the dynamics differ too, a smaller gain, as a log, may only be standing in for that.
LEAST_BESIDE_DYNAMICS = 0.3
# In the units of a misfit: what an account pays for each size that it uses, for each value that it
# changes, and for letting the starts differ.
COST_OF_A_SIZE, COST_OF_A_VALUE, COST_OF_STARTS = 3.0, 0.5, 8.0


class Timing(NamedTuple):
    """To line a place up with another: how many steps late its actions and its observations are,
    and for how many of its steps each action is `held`."""

    late_actions: int = 0
    late_observations: int = 0
    held: int = 1

    def probe(self, trial: Trial, script: Script) -> Responses:
        """As if it had no delay. The script must begin with more idle actions than that is long."""
        early, skipped, held = self
        sent = script.repeat(held, axis=1)[:, early:]
        got = played(trial, np.hstack([sent, script[:, :1].repeat(early + skipped, axis=1)]))
        rewards = got.rewards[:, : script.shape[1] * held].reshape(len(script), -1, held)
        return Responses(got.seen[:, skipped::held], script, rewards.sum(axis=2))


PROMPT = Timing(), Timing()


def _lag(own: Responses) -> int:
    """How many steps after an action the observations respond to it most."""
    now, after = standardised(own.acted[own.alive]), standardised(own.before + own.moves)
    # A channel that repeats the last action says nothing of when that takes effect.
    is_used = np.abs(after.T @ now / len(now)).max(axis=1) < 0.999
    is_used |= ~is_used.any()
    surprises = standardised(unexplained(own.moves[:, is_used], own.before[:, is_used]))
    (episodes, steps), strengths = own.alive.nonzero(), []
    for lag in range(min(MOST_LAG + 1, own.alive.shape[1] // 2)):
        earlier = standardised(own.acted[episodes, np.maximum(steps - lag, 0)])
        strengths.append(np.square(surprises.T @ earlier / len(now)).sum())
    chance = (2 * surprises.shape[1] * now.shape[1] + 30) / len(now)
    return int(np.argmax(strengths)) if max(strengths, default=0) > chance else 0


def _delay(own: Responses, steps: int) -> Timing:
    # Until the first one arrives, a late observation stands still, or is blank.
    waited = np.nan_to_num(own.seen[:, : steps + 1])
    is_seen_late = (waited == waited[:, :1]).all() or not waited[:, :steps].any()
    return Timing(0, steps) if is_seen_late else Timing(steps)


def _likeliest_rate(places: Places, script: Script) -> tuple[Timing, Timing]:
    """For how many steps each place must hold an action, for their channels to move as far."""

    def paces(trial: Trial, held: int) -> ByChannel:
        """As logs, and by size, since the channels may be in any order."""
        moves = Timing(held=held).probe(trial, script[:EPISODES_HELD, :STEPS_HELD]).moves
        if len(moves) < EPISODES_HELD:
            return np.full(moves.shape[1], np.nan)
        return np.sort(np.log(np.square(moves).mean(axis=0) + 1e-300) / 2)

    holds = range(1, MOST_HELD + 1)
    first, second = ({held: paces(trial, held) for held in holds} for trial in places)
    moving = np.minimum(first[1], second[1]) > -20
    misses = {
        (Timing(held=a), Timing(held=b)): np.fmin(np.abs(first[a] - second[b]), 1)[moving].sum()
        for a, b in product(holds, holds)
        if math.gcd(a, b) == 1
    }
    best = min(misses, key=misses.__getitem__)
    return best if misses[best] < 0.8 * misses[PROMPT] else PROMPT


def _resized(own: Map) -> Bool[np.ndarray, " value"]:
    return np.asarray((np.abs(own.gain) != 1) | (own.offset != 0))


@dataclass(frozen=True)
class Account:
    """
    Attributes:
        first: The first place's responses.
        raw: The second's, as it gave them.
        channels: From its observations to the first's.
        actions: From the actions in `raw` to those of the first place that do the same.
        misfit: How badly the first place's laws fit the second's steps, after all that.
    """

    first: Responses
    raw: Responses
    channels: Map
    actions: Map
    misfit: float = 0.0
    timings: tuple[Timing, Timing] = PROMPT

    @cached_property
    def second(self) -> Responses:
        raw = self.raw
        return Responses(self.channels(raw.seen), self.actions(raw.acted), raw.rewards)

    @cached_property
    def starts(self) -> ByChannel:
        return start_gaps(self.first, self.second)

    @cached_property
    def dynamics(self) -> ByChannel:
        return dynamics_gaps(self.first, self.second)

    @property
    def sizes(self) -> int:
        """How many different gains and offsets it takes."""
        maps = (self.channels, self.actions)
        return sum(len({*np.abs(own.gain).round(2), *own.offset.round(2)} - {0, 1}) for own in maps)

    @property
    def cost(self) -> float:
        values = _resized(self.channels).sum() + _resized(self.actions).sum()
        # Many at once are one mistake, such as a normaliser that was left out.
        paid = COST_OF_A_SIZE * min(self.sizes, 4) + COST_OF_A_VALUE * min(values, 12)
        return float(self.misfit + paid + COST_OF_STARTS * (self.starts.max() > 1))


def _simplest(
    first: Responses, raw: Responses, sites: list[str], kind: str, strict: bool, scales: bool = True
) -> Account:
    """One order, with gains and offsets under the likeliest assumption about the starts.

    If `strict`, small ones are dropped unless they account for everything. The actions get none
    unless it `scales` them.
    """
    channels, actions = ordered(first, raw, sites, kind)
    second, editable = Account(first, raw, channels, actions).second, np.array(sites) != ""
    a, b, count = first.starts, second.starts, len(actions.order)
    # Constant channels tell their offsets, and those that show the same starts their gains too.
    is_constant = (first.moving == 0) & (second.moving == 0) & editable
    constants = Map.identity(len(sites))._replace(offset=np.where(is_constant, a[0] - b[0], 0))
    exact, is_exact = deepcopy(constants), start_matches(first, second).diagonal() > 0
    for n in np.flatnonzero(is_exact & editable):
        gain = a[:, n].std() / b[:, n].std()
        exact.gain[n] = plainest(gain, 1e-6 * gain)
        offset = (a[:, n] - exact.gain[n] * b[:, n]).mean()
        exact.offset[n] = offset * (abs(offset) >= 1e-4 * (a[:, n].std() + abs(a[:, n].mean())))
    lively = np.flatnonzero(np.minimum(first.moving, second.moving) > 0.5)[:MOST_SCALED]
    if not len(lively):
        return Account(first, raw, exact.after(channels), actions)
    scaler = Scaler(*(replace(own, seen=own.seen[:, :, lively]) for own in (first, second)))

    def account(base: Map, free: Free, with_starts: bool, least: float = 0.0) -> Account:
        gains, offsets = np.append(base.gain[lively], [1] * count), base.offset[lively]
        fit = scaler.fitted(gains, np.pad(offsets, (0, count)), free, with_starts, least)
        (gains, offsets, misfit), own = fit, deepcopy(base)
        own.gain[lively], own.offset[lively] = gains[:-count], offsets[:-count]
        acts = Map(np.arange(count), gains[-count:], offsets[-count:])
        return Account(first, raw, own.after(channels), acts.after(actions), misfit)

    free = np.append(editable[lively], [kind == "numbers" and scales] * count)
    actions_alone = free & (np.arange(len(free)) >= len(lively))
    ways = [(constants, free, True), (constants, free, False), (constants, actions_alone, False)]
    if is_exact[lively].any():
        ways.insert(0, (exact, free & ~np.pad(is_exact[lively], (0, count)), True))
    found = [bare := account(constants, free & False, True)]
    for way in ways:
        each = account(*way)
        is_vouched_for = (bare.starts[_resized(each.channels)] > 1).all() and each.starts.max() < 1
        is_vouched_for &= all(map(np.array_equal, each.actions, actions))
        if strict and each.sizes and not is_vouched_for and each.dynamics.any():
            each = account(*way, LEAST_BESIDE_DYNAMICS)
            # Only the starts can then vouch for a channel's units.
            if each.starts.max() > 1:
                each = account(constants, actions_alone, False, LEAST_BESIDE_DYNAMICS)
        # A channel that began alike is not in other units, unless the starts differ anyway.
        differed = bare.starts[each.starts > 1] > 1
        if differed.any() or not len(differed):
            found.append(each)
    return min(found, key=lambda each: each.cost)


def _sharpened(account: Account) -> Account:
    """If all else is alike, whole probes have the same mean and spread, which fixes units best."""
    first, second, resized = account.first, account.second, _resized(account.channels)
    if not resized.any() or not account.dynamics.any():
        return account
    a, b = first.before.std(axis=0), second.before.std(axis=0)
    resized = (resized | (resized.mean() > 0.5)) & (np.minimum(a, b) > 0)
    gain = np.where(resized, a / (b + 1e-300), 1)
    # The first observations are the less scattered, where episodes begin alike.
    offset = np.where(resized, first.starts.mean(axis=0) - gain * second.starts.mean(axis=0), 0)
    rest = Map(np.arange(len(gain)), gain, offset)
    other = replace(account, channels=rest.after(account.channels))
    return account if other.dynamics.any() or other.starts.max() > 1 else other


def _explained(
    places: Places,
    timings: tuple[Timing, Timing],
    script: Script,
    sites: list[str],
    known: list[Responses] | None = None,
) -> Account:
    """The second place is probed again with its actions put right, until nothing more is found.

    Only then do both meet the same states, so that the model's own errors cancel.
    """
    space = places[0].env.action_space
    kind = {spaces.Box: "numbers", spaces.Discrete: "choices"}.get(type(space), "fixed")
    first, plain = known or map(Timing.probe, timings, places, (script, script))
    raw, moves = plain, []
    for _ in range(MOST_ROUNDS):
        best = _simplest(first, raw, sites, kind, strict=False)
        wanted = best.actions.inverse()(script)
        moves.append(np.abs(wanted - raw.acted).max() / raw.acted.std())
        is_stuck = moves[2:] and moves[-1] > 0.8 * moves[-3]
        if moves[-1] <= SETTLED or is_stuck:
            break
        raw = timings[1].probe(places[1], wanted)
    if moves[-1] > UNSETTLED:
        # No gain or offset on the actions makes the two alike.
        best = _simplest(first, plain, sites, kind, strict=True, scales=False)
        if best.actions.changed:
            raw = timings[1].probe(places[1], best.actions.inverse()(script))
            best = _simplest(first, raw, sites, kind, strict=True, scales=False)
    elif best.raw is not raw or (best.sizes and best.dynamics.any()):
        best = _simplest(first, raw, sites, kind, strict=True)
    return _sharpened(replace(best, timings=timings))


def identify(places: Places, layout: Layout, reach: float) -> Account:
    """`reach` is the size of the largest action that the policy takes."""
    episodes = EPISODES_OF_IMAGES if len(layout.positions) < len(layout.names) else EPISODES
    script = random_script(places[0].env, reach, episodes)
    probed = [played(trial, script) for trial in places]
    for which, own in zip(("first", "second"), probed, strict=True):
        if own.alive.sum() < episodes // 2:
            raise InputError(
                f"Under random actions, the {which} environment raises an error at its first "
                "step, or gives an observation or a reward that is NaN or infinite."
            )
    if later := _lag(probed[1]) - _lag(probed[0]):
        timings = _delay(probed[0], max(-later, 0)), _delay(probed[1], max(later, 0))
        if any(each.late_actions for each in timings):
            script = random_script(places[0].env, reach, episodes, 1 + abs(later))
        return _explained(places, timings, script, layout.sites)
    found = _explained(places, PROMPT, script, layout.sites, probed)
    is_odd = found.dynamics.any() or found.sizes > 1
    if not is_odd or (timings := _likeliest_rate(places, script)) == PROMPT:
        return found
    shorter = script[:, : STEPS // max(each.held for each in timings) + 2]
    other = _explained(places, timings, shorter, layout.sites)
    is_simpler = (found.dynamics.any() or other.sizes < found.sizes) and not other.dynamics.any()
    is_much_closer = not other.sizes and other.cost < found.cost / 5
    return other if is_simpler or is_much_closer else found
