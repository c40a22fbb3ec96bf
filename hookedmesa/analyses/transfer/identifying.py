"""From probes of two places to the simplest account of how they differ. No policy is run here."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from gymnasium import spaces
from jaxtyping import Bool

from hookedmesa.analyses.transfer import probing
from hookedmesa.analyses.transfer.comparing import ByChannel, dynamics_gaps, start_gaps
from hookedmesa.analyses.transfer.ordering import Map, ordered, start_matches
from hookedmesa.analyses.transfer.probing import Layout, Responses, Script, Timing
from hookedmesa.analyses.transfer.scaling import Free, Scaler, plainest
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError

MOST_ROUNDS, MOST_SCALED = 6, 128
# In deviations: how far the last round may move the actions to need no other, and to be believed.
SETTLED, UNSETTLED = 0.02, 0.5
# Where the dynamics differ too, a smaller gain, as a log, may only be standing in for that.
LEAST_BESIDE_DYNAMICS = 0.3
# In the units of a misfit: what an account pays for each size that it uses, for each value that it
# changes, and for letting the starts differ.
COST_OF_A_SIZE, COST_OF_A_VALUE, COST_OF_STARTS = 3.0, 0.5, 8.0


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
    misfit: float
    timings: tuple[Timing, Timing] = (Timing(), Timing())

    @cached_property
    def second(self) -> Responses:
        return Responses(
            self.channels(self.raw.seen), self.actions(self.raw.acted), self.raw.rewards
        )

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
        values = [{*np.abs(own.gain).round(2), *own.offset.round(2)} - {0, 1} for own in maps]
        return sum(map(len, values))

    @property
    def cost(self) -> float:
        maps = (self.channels, self.actions)
        values = sum(((np.abs(own.gain) != 1) | (own.offset != 0)).sum() for own in maps)
        # Many at once are one mistake, such as a normaliser that was left out.
        paid = COST_OF_A_SIZE * min(self.sizes, 4) + COST_OF_A_VALUE * min(values, 12)
        return float(self.misfit + paid + COST_OF_STARTS * (self.starts.max() > 1))


def moving(own: Responses) -> ByChannel:
    """The share of episodes in which each channel leaves its commonest first value."""
    usual = np.median(np.nan_to_num(own.seen[:, 0]), axis=0)
    return np.asarray((np.nan_to_num(np.abs(own.seen - usual)) > 1e-12).any(axis=1).mean(axis=0))


def _from_starts(
    first: Responses, second: Responses, editable: Bool[np.ndarray, " channel"]
) -> tuple[Map, Map]:
    """For constant channels; and also for those that show the same starts in other units."""
    (a, b), count = (np.nan_to_num(each.seen[:, 0]) for each in (first, second)), len(editable)
    is_constant = (moving(first) == 0) & (moving(second) == 0) & editable
    constants = Map.identity(count)._replace(offset=np.where(is_constant, a[0] - b[0], 0))
    exact = Map(*(part.copy() for part in constants))
    for n in np.flatnonzero((start_matches(first, second).diagonal() > 0) & editable):
        gain = a[:, n].std() / b[:, n].std()
        exact.gain[n] = plainest(gain, 1e-6 * gain)
        offset, error = (
            (a[:, n] - exact.gain[n] * b[:, n]).mean(),
            1e-4 * (a[:, n].std() + abs(a[:, n].mean())),
        )
        exact.offset[n] = 0 if abs(offset) < error else offset
    return constants, exact


def _accounts(
    first: Responses,
    raw: Responses,
    sites: list[str],
    kind: str,
    strict: bool,
    scales_actions: bool,
) -> list[Account]:
    """One order, with gains and offsets under each assumption about the starts.

    If `strict`, small ones are dropped unless they account for everything.
    """
    channels, actions = ordered(first, raw, sites, kind)
    second = Account(first, raw, channels, actions, 0).second
    editable, count = np.array(sites) != "", len(actions.order)
    constants, exact = _from_starts(first, second, editable)
    lively = np.flatnonzero(np.minimum(moving(first), moving(second)) > 0.5)[:MOST_SCALED]
    if not len(lively):
        return [Account(first, raw, exact.after(channels), actions, 0)]
    scaler = Scaler(*(replace(own, seen=own.seen[:, :, lively]) for own in (first, second)))
    free = np.append(editable[lively], [kind == "numbers" and scales_actions] * count)

    def account(base: Map, free: Free, with_starts: bool = True, least: float = 0.0) -> Account:
        known = (
            np.append(base.gain[lively], np.ones(count)),
            np.pad(base.offset[lively], (0, count)),
        )
        gains, offsets, misfit = scaler.fitted(*known, free, with_starts, least)
        own = Map(*(part.copy() for part in base))
        own.gain[lively], own.offset[lively] = gains[:-count], offsets[:-count]
        acts = Map(np.arange(count), gains[-count:], offsets[-count:]).after(actions)
        return Account(first, raw, own.after(channels), acts, misfit)

    actions_alone = free & (np.arange(len(free)) >= len(lively))
    ways = [(constants, free, True), (constants, free, False), (constants, actions_alone, False)]
    if (is_exact := start_matches(first, second).diagonal()[lively] > 0).any():
        ways.insert(0, (exact, free & ~np.pad(is_exact, (0, count)), True))
    found = [bare := account(constants, free & False)]
    for way in ways:
        each = account(*way)
        resized = (np.abs(each.channels.gain) != 1) | (each.channels.offset != 0)
        is_vouched_for = (bare.starts[resized] > 1).all() and each.starts.max() < 1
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
    return found


def _sharpened(account: Account) -> Account:
    """If all else is alike, whole probes have the same mean and spread, which fixes units best."""
    own, (a, b) = account.channels, (account.first.before, account.second.before)
    resized = (np.abs(own.gain) != 1) | (own.offset != 0)
    if not resized.any() or not account.dynamics.any():
        return account
    resized = (resized | (resized.mean() > 0.5)) & (np.minimum(a.std(axis=0), b.std(axis=0)) > 0)
    gain = np.where(resized, a.std(axis=0) / (b.std(axis=0) + 1e-300), 1)
    # The first observations are the less scattered, where episodes begin alike.
    starts = account.first.seen[:, 0].mean(axis=0) - gain * account.second.seen[:, 0].mean(axis=0)
    rest = Map(np.arange(len(gain)), gain, np.where(resized, starts, 0))
    other = replace(account, channels=rest.after(own))
    return account if other.dynamics.any() or other.starts.max() > 1 else other


def _explained(
    places: tuple[Trial, Trial],
    timings: tuple[Timing, Timing],
    script: Script,
    sites: list[str],
    known: tuple[Responses, Responses] | None = None,
) -> Account:
    """The second place is probed again with its actions put right, until nothing more is found.

    Only then do both meet the same states, so that the model's own errors cancel.
    """
    space = places[0].env.action_space
    kind = {spaces.Box: "numbers", spaces.Discrete: "choices"}.get(type(space), "fixed")
    first, raw = known or (
        own.probe(trial, script) for own, trial in zip(timings, places, strict=True)
    )

    def likeliest(raw: Responses, strict: bool, scales_actions: bool = True) -> Account:
        accounts = _accounts(first, raw, sites, kind, strict, scales_actions)
        return min(accounts, key=lambda each: each.cost)

    sent, plain, moves = script, raw, []
    for _ in range(MOST_ROUNDS):
        best = likeliest(raw, False)
        wanted = best.actions.inverse()(script)
        moved = np.abs(wanted - sent).max() / sent.std()
        moves.append(moved)
        is_stuck = moves[2:] and moved > 0.8 * moves[-3]
        if moved <= SETTLED or is_stuck:
            break
        sent, raw = wanted, timings[1].probe(places[1], wanted)
    if moved > UNSETTLED:
        # No gain or offset on the actions makes the two alike.
        best = likeliest(plain, True, False)
        if best.actions.changed:
            best = likeliest(
                timings[1].probe(places[1], best.actions.inverse()(script)), True, False
            )
    elif best.raw is not raw or (best.sizes and best.dynamics.any()):
        best = likeliest(raw, True)
    return _sharpened(replace(best, timings=timings))


def identify(places: tuple[Trial, Trial], layout: Layout, reach: float) -> Account:
    """`reach` is the size of the largest action that the policy takes."""
    has_images = len(layout.places) < len(layout.names)
    episodes = probing.EPISODES_OF_IMAGES if has_images else probing.EPISODES
    script = probing.random_script(places[0].env, reach, episodes)
    first, second = (probing.played(trial, script) for trial in places)
    for which, own in (("first", first), ("second", second)):
        if own.alive.sum() < episodes // 2:
            raise InputError(
                f"Under random actions, the {which} environment raises an error at its first "
                "step, or gives an observation or a reward that is NaN or infinite."
            )
    timings = probing.delay_between(first, second)
    if late := max(each.late_actions for each in timings):
        script = probing.idle_at_first(script, places[0].env, 1 + late)
    is_prompt = timings == (Timing(), Timing())
    found = _explained(
        places, timings, script, layout.sites, (first, second) if is_prompt else None
    )
    if not is_prompt or not (found.dynamics.any() or found.sizes > 1):
        return found
    held = probing.likeliest_rate(places, script)
    if held != (1, 1):
        timings = Timing(held=held[0]), Timing(held=held[1])
        other = _explained(
            places, timings, script[:, : probing.STEPS // max(held) + 2], layout.sites
        )
        is_simpler = found.dynamics.any() or other.sizes < found.sizes
        is_much_closer = not other.sizes and other.cost < found.cost / 5
        if (is_simpler and not other.dynamics.any()) or is_much_closer:
            return other
    return found
