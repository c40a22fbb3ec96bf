"""Which numbers of some playbacks are traced, and which are drawn without being asked for."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from hookedmesa.analyses.watch.playback import Playback
from hookedmesa.policy.sites import VALUE
from hookedmesa.reports.viewer.scenes import Numbers, Trace

MOST_POINTS = 2000
LISTED_COLUMNS, LISTED_UNITS, SHOWN_CHANNELS = 48, 8, 2
Line = Float[np.ndarray, " step"]
Table = Float[np.ndarray, "step column"]


def thinned(line: Line, length: int, stride: int) -> Numbers:
    """At every `stride`-th step and at the end, with five digits."""
    picked = (line[n] if n < len(line) else math.nan for n in [*range(0, length, stride), length])
    return [float(f"{value:.5g}") if math.isfinite(value) else None for value in picked]


def _most_apart(tables: Sequence[Table]) -> list[int]:
    """Columns, by how far the first two playbacks lie apart in them for their spread."""
    tables = [np.nan_to_num(table, posinf=0, neginf=0) for table in tables]
    shortest = min(map(len, tables[:2]))
    apart = np.abs(tables[0][:shortest] - tables[:2][-1][:shortest]).mean(axis=0)
    spread = np.vstack(tables).std(axis=0)
    order: list[int] = np.lexsort((-spread, -apart / (spread + 1e-6))).tolist()
    return order


@dataclass(frozen=True)
class Tracer:
    """
    Attributes:
        focus: The names of the traces that the answer is about, with any thresholds on them.
        cues: The names of the playbacks' cues.
        chosen: Whether the playbacks' units are the user's choice.
    """

    playbacks: Sequence[Playback]
    focus: Mapping[str, Sequence[float]]
    cues: Sequence[str]
    chosen: bool

    def _columns(
        self, kind: str, names: Sequence[str], shown: int, meaning: str
    ) -> Iterator[tuple[Trace, dict[int, Line]]]:
        tables = [playback.table(kind) for playback in self.playbacks]
        ranked = sorted(_most_apart(tables), key=lambda column: names[column] not in self.focus)
        group = {"action": "Actions", "channels": "Observation", "cues": "The finding"}[kind]
        for column in sorted(ranked[:LISTED_COLUMNS]):
            trace = Trace(names[column], group, meaning, column in ranked[:shown], [])
            yield trace, {place: table[:, column] for place, table in enumerate(tables)}

    def _units(self, owner: int) -> Iterator[tuple[Trace, dict[int, Line]]]:
        """A network's units are drawn only with those that correspond to them."""
        alike = {
            n: playback
            for n, playback in enumerate(self.playbacks)
            if playback.player.numbered_as == owner
        }
        name = self.playbacks[owner].player.agent.name
        for site, units in self.playbacks[owner].units.items():
            tables = {place: playback.table(site) for place, playback in alike.items()}
            ranked = np.argsort(-tables[owner].std(axis=0), kind="stable")[:LISTED_UNITS].tolist()
            how = " Those that vary most here are listed." * (len(units) > LISTED_UNITS)
            meaning = "A neuron's activation." + how * (not self.chosen)
            for column in range(len(units)) if self.chosen else ranked:
                title = f"unit {units[column]} of {site} in {name}"
                trace = Trace(title, f"Units of {name}", meaning, False, [])
                lines = {place: table[:, column] for place, table in tables.items()}
                yield replace(trace, shown=self.chosen or column == ranked[0]), lines

    def _listed(self) -> Iterator[tuple[Trace, dict[int, Line]]]:
        playbacks, first = dict(enumerate(self.playbacks)), self.playbacks[0]
        rewards = {place: playback.table("reward")[:, 0] for place, playback in playbacks.items()}
        yield Trace("reward", "Reward", "What each step's action earned.", True, []), rewards
        totals = {place: np.append(0, own.cumsum()) for place, own in rewards.items()}
        yield Trace("return so far", "Reward", "The rewards added up.", False, []), totals
        values = {
            n: playback.table(VALUE)[:, 0]
            for n, playback in playbacks.items()
            if VALUE in playback.rows
        }
        if values:
            meaning = "The reward still to come, as the player's critic sees it, on its own scale."
            yield Trace("value", "Reward", meaning, True, []), values
        cues = self._columns("cues", self.cues, 0, "")
        yield from (both for both in cues if both[0].name not in first.channel_names)
        observed = "A channel: one number of the observation."
        named = self.focus.keys() & first.channel_names
        shown = 0 if named else SHOWN_CHANNELS
        yield from self._columns("channels", first.channel_names, shown, observed)
        size = np.size(first.rows["action"][0])
        actions = [f"action {n}" for n in range(size)] if size > 1 else ["action"]
        yield from self._columns("action", actions, size == 1, "What the environment was sent.")
        for owner in dict.fromkeys(playback.player.numbered_as for playback in self.playbacks):
            yield from self._units(owner)

    def _finished(self, trace: Trace, lines: Mapping[int, Line], stride: int) -> Trace:
        if trace.name == "reward" and trace.group == "Reward" and stride > 1:
            # A rare reward would fall between the steps that are shown.
            window = np.ones(stride)
            lines = {n: np.convolve(line, window)[stride - 1 :] for n, line in lines.items()}
            trace = replace(trace, meaning=f"What each {stride} steps earned together.")
        if trace.name in self.focus and trace.group != "Reward":
            dotted = " A dotted line is its threshold." * bool(self.focus[trace.name])
            meaning = f"{trace.meaning} The finding is about this.{dotted}".strip()
            trace = replace(trace, meaning=meaning, shown=True, levels=self.focus[trace.name])
        own = [
            thinned(lines[place], playback.length, stride) if place in lines else []
            for place, playback in enumerate(self.playbacks)
        ]
        return replace(trace, lines=own)

    def traces(self, most_numbers: int) -> tuple[list[Trace], int]:
        """Those that the answer is about come first. With them, their stride."""
        listed = list(self._listed())
        points = min(MOST_POINTS, most_numbers // sum(len(lines) for _, lines in listed))
        stride = math.ceil(max(playback.length for playback in self.playbacks) / max(2, points))
        traces = [self._finished(trace, lines, stride) for trace, lines in listed]
        return sorted(traces, key=lambda trace: trace.name not in self.focus), stride
