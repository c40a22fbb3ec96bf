"""Which numbers of some episodes the viewer traces."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from hookedmesa.analyses.watch.playback import Playback, ShownAgent
from hookedmesa.policy.sites import VALUE
from hookedmesa.reports.viewer.scenes import Numbers, Trace

MOST_POINTS, LISTED_COLUMNS, SHOWN_CHANNELS, SHOWN_EDITS = 2000, 48, 2, 4
# Of a whole layer, and of a set that the answer names.
LISTED_UNITS, LISTED_OF_A_SET = 8, 64
Focus = Mapping[str, Sequence[float]]
_GROUPS = {
    "channels": ("Observation", "A channel of the observation."),
    "action": ("Actions", "What the environment was sent."),
}


def thinned(line: Sequence[float], length: int, stride: int) -> Numbers:
    """At every `stride`-th step and at the end, with five digits. A line with no value for the end
    keeps that of the last step."""
    picked = [*line[:length:stride], *line[-1:]]
    return [float(f"{value:.5g}") if math.isfinite(value) else None for value in picked]


def _columns(
    playbacks: Sequence[Playback], kind: str, names: Sequence[str], focus: Focus, shown: int
) -> Iterator[Trace]:
    """Those in which the first two playbacks lie furthest apart for their spread are `shown`."""
    # A controller may have senses of its own.
    alike = [each for each in playbacks if kind == "action" or each.player.channel_names == names]
    tables = [np.nan_to_num(each.table(kind), posinf=0, neginf=0) for each in alike]
    shortest = min(map(len, tables[:2]))
    apart = np.abs(tables[0][:shortest] - tables[:2][-1][:shortest]).mean(axis=0)
    spread = np.vstack(tables).std(axis=0)
    order = np.lexsort((-spread, -apart / (spread + 1e-6))).tolist()
    ranked = sorted(order, key=lambda column: names[column] not in focus)
    for column in sorted(ranked[:LISTED_COLUMNS]):
        lines = [each.line(kind, column) if each in alike else [] for each in playbacks]
        yield Trace(names[column], *_GROUPS[kind], column in ranked[:shown], lines)


def _edited(playbacks: Sequence[Playback]) -> dict[str, Trace]:
    """By the name of each channel that an edit changes, what the policies saw of it."""
    edited = [each for each in playbacks if "seen" in each.rows]
    same = [np.isclose(p.table("seen"), p.table("channels"), equal_nan=True) for p in edited]
    changed = np.flatnonzero(~np.vstack(same).all(axis=0)) if same else ()
    found, meaning = {}, "What each policy was given in place of the true value."
    for place, column in enumerate(changed[:LISTED_COLUMNS]):
        name = playbacks[0].player.channel_names[column]
        lines = [p.line("seen", column) or p.line("channels", column) for p in playbacks]
        found[name] = Trace(f"{name}, as seen", "Observation", meaning, place < SHOWN_EDITS, lines)
    return found


def _units(
    playbacks: Sequence[Playback], agents: Sequence[ShownAgent], owner: int, are_chosen: bool
) -> Iterator[Trace]:
    """A network's units are drawn only with those that correspond to them."""
    name, alike = agents[owner].agent.name, [each.numbered_as == owner for each in agents]
    for site, units in playbacks[owner].player.units.items():
        spread, meaning = playbacks[owner].table(site).std(axis=0), "Its activation."
        is_set = site in playbacks[owner].player.named
        listed = np.argsort(-spread, kind="stable")[: LISTED_OF_A_SET if is_set else LISTED_UNITS]
        if len(listed) < len(units):
            meaning += " The units that vary most are listed."
        for column in sorted(listed):
            lines = [
                p.line(site, column) if a else [] for p, a in zip(playbacks, alike, strict=True)
            ]
            title = f"unit {units[column]} of {site}" + ("" if all(alike) else f" in {name}")
            shown = bool(column == listed[0])
            yield Trace(title, "Units", meaning, are_chosen or shown, lines)


def _traces(playbacks: Sequence[Playback], focus: Focus) -> Iterator[Trace]:
    """With a value for every step."""
    first, rewards = playbacks[0], [each.line("reward") for each in playbacks]
    yield Trace("reward", "Reward", "What each step's action earned.", True, rewards)
    totals = [list(accumulate(own, initial=0.0)) for own in rewards]
    yield Trace("return so far", "Reward", "The rewards added up.", False, totals)
    if any(values := [each.line(VALUE) for each in playbacks]):
        meaning = "The reward still to come, as the policy's critic sees it, on its own scale."
        yield Trace("value", "Reward", meaning, True, values)
    channels = first.player.channel_names
    for name in (name for name in focus if name in first.player.signals and name not in channels):
        lines = [p.line("signals", [*p.player.signals].index(name)) for p in playbacks]
        yield Trace(name, "The finding", "", True, lines)
    shown = 0 if focus.keys() & channels else SHOWN_CHANNELS
    yield from _columns(playbacks, "channels", channels, focus, shown)
    size = np.size(first.rows["action"][0])
    actions = [f"action {n}" for n in range(size)] if size > 1 else ["action"]
    yield from _columns(playbacks, "action", actions, focus, size == 1)


def traces_of(
    playbacks: Sequence[Playback],
    agents: Sequence[ShownAgent],
    focus: Focus,
    units_are_chosen: bool,
    most_numbers: int,
) -> tuple[list[Trace], int]:
    """Those in `focus` and the edited channels come first. With them, their stride."""
    edited, first, rest = _edited(playbacks), list[Trace](), list[Trace]()
    for trace in _traces(playbacks, {**dict.fromkeys(edited, ()), **focus}):
        own = trace.name if trace.group != "Reward" else ""
        if own in focus:
            dotted = " A dotted line is its threshold." if focus[own] else ""
            meaning = f"{trace.meaning} The finding is about this.{dotted}".strip()
            trace = replace(trace, meaning=meaning, shown=True, levels=focus[own])
        if own in edited:
            first += [replace(trace, name=f"{own}, true", shown=edited[own].shown), edited[own]]
        else:
            (first if own in focus else rest).append(trace)
    for owner in dict.fromkeys(each.numbered_as for each in agents):
        rest += _units(playbacks, agents, owner, units_are_chosen)
    count = sum(1 for trace in (*first, *rest) for line in trace.lines if line)
    points = max(2, min(MOST_POINTS, most_numbers // count))
    stride = math.ceil(max(each.length for each in playbacks) / points)
    if stride > 1:
        # A rare reward would fall between the steps that are shown.
        sums = [np.convolve(p.line("reward"), np.ones(stride))[stride - 1 :] for p in playbacks]
        meaning = f"What each {stride} steps earned together, and at the end, the last one."
        rest[0] = replace(rest[0], meaning=meaning, lines=[each.tolist() for each in sums])

    def fewer(trace: Trace) -> Trace:
        both: Any = zip(trace.lines, playbacks, strict=True)
        return replace(trace, lines=[thinned(line, each.length, stride) for line, each in both])

    return [*map(fewer, (*first, *rest))], stride
