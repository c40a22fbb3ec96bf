"""One episode played again, and which of its numbers the viewer traces."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.envs.observed import is_image, labelled_channels, picture_in, vectors
from hookedmesa.envs.protocol import Batch, Drawn
from hookedmesa.episodes.arms import EDITED
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import Watcher
from hookedmesa.errors import InputError, check_count, unknown_name
from hookedmesa.interventions.intervention import Agent, Intervened, network_of
from hookedmesa.policy.sites import VALUE
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import leaves
from hookedmesa.reports.viewer.scenes import Numbers, Trace

MOST_CHANNELS, MOST_PICTURES, MOST_PIXELS = 512, 200, 400
MOST_POINTS, LISTED_COLUMNS, LISTED_UNITS, SHOWN_CHANNELS = 2000, 48, 8, 2
ANY_UNIT = range(1024)
Units = Mapping[str, Sequence[int]]
Focus = Mapping[str, Sequence[float]]
Readers = Mapping[str, Callable[[Step], float]]
_GROUPS = {
    "signals": ("The finding", ""),
    "channels": ("Observation", "A channel: one number of the observation."),
    "action": ("Actions", "What the environment was sent."),
}


@dataclass(frozen=True)
class ShownAgent:
    """
    Attributes:
        role: What sets it apart from a policy by itself, in a sentence.
        scores: The trial's readout on each seed, as it was scored.
        numbered_as: The place of the agent whose units its own correspond to.
        marks: Whether its interventions hand steps over.
    """

    agent: Intervened
    role: str
    scores: Mapping[int, float]
    numbered_as: int
    marks: bool = False


def check_units(units: Units, agents: Sequence[Agent]) -> None:
    """Each must be in at least one of the networks."""
    policies = [each for each in map(network_of, agents) if each is not None]
    if units and not policies:
        raise InputError("A controller has no units to watch.")
    for site, chosen in units.items():
        widths = [policy.width(site) for policy in policies if site in policy.sites]
        if not widths:
            raise unknown_name("site", site, {name: 0 for each in policies for name in each.sites})
        for unit in chosen:
            check_count(f"A unit of {site}", unit, 0, max(widths) - 1)


class Playback(Watcher):
    """Plays a trial's one seed. Without any `units`, it keeps those of the last hidden layer.

    Attributes:
        rows: By `reward`, `action`, `channels`, `signals` or a site's name, a row for each step.
        places: Of the agent and the landmarks, before each step and after the last.
        pictures: Some of the observations, by step, if they hold an image.
        score: The trial's readout.
    """

    def __init__(self, shown: ShownAgent, trial: Trial, units: Units, signals: Readers) -> None:
        self.shown, self.name, self.signals = shown, shown.agent.name, signals
        self._env, self._stride = trial.env, 1
        self.rows: dict[str, list[Any]] = {}
        self.handed: list[bool] = []
        self.places: list[Mapping[str, float]] = []
        self.pictures: dict[int, np.ndarray] = {}
        network = network_of(shown.agent)
        sites = network.sites if network else {}
        units = units or dict.fromkeys(network.hidden_layers[-1:] if network else (), ANY_UNIT)
        own = {s: [n for n in units[s] if n < sites[s].units] for s in units if s in sites}
        self.units = {site: chosen for site, chosen in own.items() if chosen}
        self._sites = {name: sites[name] for name in (*self.units, VALUE) if name in sites}
        self.sites = [*self._sites, EDITED]
        # A user's function may draw noise, and a run should be saved alike each time.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            here = replace(trial, dask=None)
            [readouts] = sweep(shown.agent, [[]], here, watchers=[self], label="Replaying")
        self.score, self.length = float(readouts[trial.judged_on][0]), int(readouts["steps"][0])

    def table(self, name: str) -> Float[np.ndarray, "step column"]:
        return np.array(self.rows[name][: self.length], float).reshape(self.length, -1)

    def line(self, name: str, column: int = 0) -> list[float]:
        """Empty if it has no such rows."""
        return [float(np.ravel(row)[column]) for row in self.rows.get(name, [])[: self.length]]

    def _keep_places(self, batch: Batch, steps: int) -> None:
        env = self._env
        self.places.append(env.places(batch.state(), steps) if isinstance(env, Drawn) else {})

    def _keep_picture(self, step: Step) -> None:
        if step.number % self._stride == 0 and any(map(is_image, leaves(step.obs))):
            picture = picture_in(step.obs, 0)
            skip = math.ceil(max(picture.shape) / MOST_PIXELS)
            self.pictures[step.number] = picture[::skip, ::skip].copy()
        if len(self.pictures) > MOST_PICTURES:
            self.pictures, self._stride = dict(list(self.pictures.items())[::2]), 2 * self._stride

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        if step.number == 0:
            labelled = labelled_channels(step.obs, self._env.channel_names).values()
            self.channel_names = [label for label, _ in labelled][:MOST_CHANNELS]
            self._keep_places(batch, 0)
        row: dict[str, Any] = {
            "action": move.action[0].cpu().numpy().copy(),
            "channels": vectors(step.obs)[0, :MOST_CHANNELS].copy(),
            "signals": [read(step) for read in self.signals.values()],
        }
        for name, site in self._sites.items():
            means = site.unit_means(move.kept[name].float())[0].cpu().numpy()
            row[name] = means[self.units.get(name, [0])]
        for name, values in row.items():
            self.rows.setdefault(name, []).append(values)
        self.handed.append(self.shown.marks and bool(move.kept[EDITED][0]))
        self._keep_picture(step)

    def after(self, step: Step, reward: Float[Tensor, " row"], batch: Batch) -> None:
        self.rows.setdefault("reward", []).append(float(reward[0]))
        self._keep_places(batch, step.number + 1)


def thinned(line: Sequence[float], length: int, stride: int) -> Numbers:
    """At every `stride`-th step and at the end, with five digits."""
    steps = [*range(0, length, stride), length] if line else []
    picked = (line[step] if step < len(line) else math.nan for step in steps)
    return [float(f"{value:.5g}") if math.isfinite(value) else None for value in picked]


def _columns(
    playbacks: Sequence[Playback], kind: str, names: Sequence[str], focus: Focus, shown: int
) -> Iterator[Trace]:
    """Those in which the first two playbacks lie furthest apart for their spread are `shown`."""
    tables = [np.nan_to_num(each.table(kind), posinf=0, neginf=0) for each in playbacks]
    shortest = min(map(len, tables[:2]))
    apart = np.abs(tables[0][:shortest] - tables[:2][-1][:shortest]).mean(axis=0)
    spread = np.vstack(tables).std(axis=0)
    order = np.lexsort((-spread, -apart / (spread + 1e-6))).tolist()
    ranked = sorted(order, key=lambda column: names[column] not in focus)
    for column in sorted(ranked[:LISTED_COLUMNS]):
        lines = [each.line(kind, column) for each in playbacks]
        yield Trace(names[column], *_GROUPS[kind], column in ranked[:shown], lines)


def _units(playbacks: Sequence[Playback], owner: int, are_chosen: bool) -> Iterator[Trace]:
    """A network's units are drawn only with those that correspond to them."""
    name, alike = playbacks[owner].name, [each.shown.numbered_as == owner for each in playbacks]
    for site, units in playbacks[owner].units.items():
        listed, meaning = list(range(len(units))), "A neuron's activation."
        if not are_chosen:
            spread = playbacks[owner].table(site).std(axis=0)
            listed = np.argsort(-spread, kind="stable")[:LISTED_UNITS].tolist()
        if len(listed) < len(units):
            meaning += " Those that vary most here are listed."
        for column in listed:
            lines = [
                p.line(site, column) if a else [] for p, a in zip(playbacks, alike, strict=True)
            ]
            title, shown = f"unit {units[column]} of {site} in {name}", column == listed[0]
            yield Trace(title, f"Units of {name}", meaning, are_chosen or shown, lines)


def _traces(playbacks: Sequence[Playback], focus: Focus, are_chosen: bool) -> Iterator[Trace]:
    """With a value for every step."""
    first, rewards = playbacks[0], [each.line("reward") for each in playbacks]
    yield Trace("reward", "Reward", "What each step's action earned.", True, rewards)
    totals = [list(accumulate(own, initial=0.0)) for own in rewards]
    yield Trace("return so far", "Reward", "The rewards added up.", False, totals)
    if any(values := [each.line(VALUE) for each in playbacks]):
        meaning = "The reward still to come, as the player's critic sees it, on its own scale."
        yield Trace("value", "Reward", meaning, True, values)
    signals = _columns(playbacks, "signals", list(first.signals), focus, 0)
    yield from (each for each in signals if each.name not in first.channel_names)
    shown = 0 if focus.keys() & first.channel_names else SHOWN_CHANNELS
    yield from _columns(playbacks, "channels", first.channel_names, focus, shown)
    size = np.size(first.rows["action"][0])
    actions = [f"action {n}" for n in range(size)] if size > 1 else ["action"]
    yield from _columns(playbacks, "action", actions, focus, size == 1)
    for owner in dict.fromkeys(each.shown.numbered_as for each in playbacks):
        yield from _units(playbacks, owner, are_chosen)


def traces_of(
    playbacks: Sequence[Playback], focus: Focus, units_are_chosen: bool, most_numbers: int
) -> tuple[list[Trace], int]:
    """Those that are in `focus` come first. With them, their stride."""
    listed, found = list(_traces(playbacks, focus, units_are_chosen)), []
    points = min(MOST_POINTS, most_numbers // sum(1 for t in listed for line in t.lines if line))
    stride = math.ceil(max(each.length for each in playbacks) / max(2, points))
    for trace in listed:
        lines: Any = trace.lines
        if trace is listed[0] and stride > 1:
            # A rare reward would fall between the steps that are shown.
            lines = [np.convolve(line, np.ones(stride))[stride - 1 :].tolist() for line in lines]
            trace = replace(trace, meaning=f"What each {stride} steps earned together.")
        if trace.name in focus and trace.group != "Reward":
            dotted = " A dotted line is its threshold." if focus[trace.name] else ""
            meaning = f"{trace.meaning} The finding is about this.{dotted}".strip()
            trace = replace(trace, meaning=meaning, shown=True, levels=focus[trace.name])
        lines = [thinned(line, p.length, stride) for line, p in zip(lines, playbacks, strict=True)]
        found.append(replace(trace, lines=lines))
    return sorted(found, key=lambda trace: trace.name not in focus), stride
