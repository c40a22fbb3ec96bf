"""An account, cut into differences that can each be undone in one place or made in the other."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import torch
from gymnasium import spaces
from jaxtyping import Int
from torch import Tensor

from hookedmesa.analyses.stress import conditions
from hookedmesa.analyses.stress.physics import Setting
from hookedmesa.analyses.transfer.identifying import Account, moving
from hookedmesa.analyses.transfer.ordering import Map
from hookedmesa.analyses.transfer.probing import Layout, Responses
from hookedmesa.envs.protocol import Environment
from hookedmesa.interventions.edits import Remap
from hookedmesa.interventions.intervention import Agent, Intervened, Intervention, unwrapped
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import ACTION, LOGITS
from hookedmesa.reports.document import listing

OBSERVATION, ACTUATION, DELAY = "observation", "actuation", "delay"
# More differences of one sort than this are taken to be one mistake, and are tested together.
MOST_APART = 3
MOST_CONTROLS = 4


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
    values: Sequence[int]
    undo: Map | Setting | None
    make: Map | Setting | None


def controls_of(mistakes: Sequence[Mistake], sites: Sequence[str]) -> list[Mistake]:
    """The same undoing, moved along to other channels or actions in a few ways."""
    maps = [each.undo for each in mistakes if isinstance(each.undo, Map)]
    if not maps:
        return []
    whole, found = reduce(Map.after, maps), []
    count = len(whole.order)
    groups = np.array(sites if mistakes[0].kind == OBSERVATION else [ACTION] * count)
    for steps in range(1, min(count, MOST_CONTROLS + 1)):
        turn = Map.identity(count)
        for site in set(groups) - {""}:
            turn.order[groups == site] = np.roll(turn.order[groups == site], steps)
        moved = turn.after(whole.after(turn.inverse()))
        # A gain that all actions share may be estimated a little otherwise for each.
        is_same = all(np.allclose(a, b, 0.1) for a, b in zip(moved[1:], whole[1:], strict=True))
        if not (is_same and np.array_equal(moved.order, whole.order)):
            found.append(replace(mistakes[0], undo=moved))
    return found


def _formula(gain: float, offset: float) -> str:
    if gain == -1 and not offset:
        return "with the opposite sign"
    parts = [f"{gain:.4g} times as large"] if gain != 1 else []
    return " and ".join(
        parts + ([f"{abs(offset):.4g} {'higher' if offset > 0 else 'lower'}"] if offset else [])
    )


def _order_words(own: Map, values: list[int], names: Sequence[str]) -> str:
    if len(values) == 2:
        words = f"{names[values[0]]} and {names[values[1]]} are swapped"
    else:
        places = ", ".join(map(str, own.order[values]))
        words = f"{listing([names[n] for n in values])} are in another order, at {places}"
    resized = [names[n] for n in values if own.gain[n] != 1 or own.offset[n]]
    return words + (f", with {listing(resized)} flipped or resized too" if resized else "")


def _remaps(kind: str, whole: Map, names: Sequence[str]) -> list[Mistake]:
    sorts: dict[object, list[list[int]]] = {}
    for cycle in whole.cycles():
        gain, offset = whole.gain[cycle[0]], whole.offset[cycle[0]]
        sorts.setdefault(
            "order" if cycle[1:] else (gain == -1, abs(gain) != 1, offset != 0), []
        ).append(cycle)
    found = []
    for sort, cycles in sorts.items():
        is_one_gain = sort == (False, True, False) and np.ptp(whole.gain[np.ravel(cycles)]) < 1e-9
        is_one = len(cycles) > MOST_APART or is_one_gain
        for values in map(sorted, [np.concatenate(cycles).tolist()] if is_one else cycles):
            own = whole.only(values)
            undo, make = (own, own.inverse()) if kind == OBSERVATION else (own.inverse(), own)
            if sort == "order":
                words = _order_words(own, values, names)
            else:
                alike: dict[str, list[str]] = {}
                for n in values:
                    alike.setdefault(_formula(make.gain[n], make.offset[n]), []).append(names[n])
                verb = "read" if kind == OBSERVATION else "take"
                effect = "" if kind == OBSERVATION else " effect"
                parts = [
                    f"{listing(who)} {verb}{'' if who[1:] else 's'}{effect} {how}"
                    for how, who in alike.items()
                ]
                words = listing(parts, 4)
            found.append(Mistake(kind, words, values, undo, make))
    return found


def _blanks(account: Account, replays: Sequence[Responses], layout: Layout) -> list[Mistake]:
    """Channels that are constant in one place alone."""
    probed, found = (account.first, account.second), []
    shares = [np.maximum(moving(a), moving(b)) for a, b in zip(probed, replays, strict=True)]
    for place, (own, other) in enumerate((shares, shares[::-1])):
        is_blank = (own == 0) & (other > 0) & (np.array(layout.sites) != "")
        if not (moving(probed[1 - place])[is_blank] > 0.1).any():
            continue
        values, blank = np.flatnonzero(is_blank).tolist(), Map.identity(len(own))
        blank.gain[values], blank.offset[values] = 0, probed[place].seen[0, 0, values]
        words = f"{listing([layout.names[n] for n in values])} {'are' if values[1:] else 'is'} "
        words += "constant" if place else "not constant, as in the first"
        found.append(
            Mistake(OBSERVATION, words, values, *((None, blank) if place else (blank, None)))
        )
    return found


def _timing(account: Account) -> list[Mistake]:
    first, second = account.timings
    for name, what, a, b in (
        (conditions.ACTION_DELAY, "actions", first.late_actions, second.late_actions),
        (
            conditions.SENSOR_DELAY,
            "observations",
            first.late_observations,
            second.late_observations,
        ),
    ):
        if a != b:
            words = (
                f"{what} arrive {a + b} step{'s' if a + b > 1 else ''} {'later' if b else 'sooner'}"
            )
            ways = (None, Setting(name, b)) if b else (Setting(name, a), None)
            return [Mistake(DELAY, words, [b - a], *ways)]
    if first.held == second.held:
        return []
    words = f"the control rate differs: a step lasts {first.held / second.held:.3g} times as long"
    undo = Setting(conditions.ACTION_HOLD, second.held) if first.held == 1 else None
    make = Setting(conditions.ACTION_HOLD, first.held) if second.held == 1 else None
    return [Mistake(DELAY, words, [first.held, second.held], undo, make)]


def mistakes_in(
    account: Account, replays: Sequence[Responses], layout: Layout, actions: Sequence[str]
) -> list[Mistake]:
    """`replays` are of the policy's own actions, with the second place's channels put right."""
    found = _remaps(OBSERVATION, account.channels, layout.names) + _blanks(account, replays, layout)
    return [*found, *_remaps(ACTUATION, account.actions, actions), *_timing(account)]


def _relabelled(
    table: Int[Tensor, " choice"], first: int, action: Tensor, donated: Tensor
) -> Tensor:
    return table.to(action.device)[action - first] + first


def _remap(own: Map, values: Sequence[int]) -> Remap:
    """For the site that holds these of its values."""
    order, gain, offset = (part[values] for part in own)
    return Remap((order - values[0]).tolist(), torch.tensor(gain), torch.tensor(offset))


def edited(
    agent: Agent, env: Environment, layout: Layout, edits: Collection[tuple[str, Map]], name: str
) -> Intervened:
    """The agent, behind the edits of each kind."""
    (driver, inner), before, after = unwrapped(agent), [], []
    for kind, own in edits:
        if kind == OBSERVATION:
            for site in dict.fromkeys(layout.sites[n] for n in own.changed):
                values = [n for n, each in enumerate(layout.sites) if each == site]
                # A network has no site for a key that it does not read.
                if not isinstance(driver, HookedMesaPolicy) or site in driver.sites:
                    before.append(Intervention(site, _remap(own, values)))
        elif not isinstance(env.action_space, spaces.Discrete):
            after.append(Intervention(ACTION, _remap(own, range(len(own.order)))))
        elif isinstance(driver, HookedMesaPolicy):
            scores = LOGITS if LOGITS in driver.sites else "net"
            after.append(Intervention(scores, _remap(own, range(len(own.order)))))
        else:
            table = torch.from_numpy(own.inverse().order)
            after.append(
                Intervention(ACTION, partial(_relabelled, table, int(env.action_space.start)))
            )
    return Intervened(driver, [*before, *inner, *after], name)
