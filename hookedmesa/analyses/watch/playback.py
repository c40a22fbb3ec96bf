"""One episode played again, with all that the viewer may show of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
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
from hookedmesa.errors import check_count, unknown_name
from hookedmesa.interventions.intervention import Agent, Intervened, network_of
from hookedmesa.policy.sites import VALUE
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import leaves

MOST_CHANNELS, MOST_PICTURES, MOST_PIXELS = 512, 200, 400
ANY_UNIT = range(1024)
Units = Mapping[str, Sequence[int]]
Cues = Mapping[str, Callable[[Step], float]]


@dataclass(frozen=True)
class ShownAgent:
    """
    Attributes:
        role: What sets it apart from a policy by itself, in a sentence.
        scores: The trial's readout on each seed, as it was scored.
        numbered_as: The place of the player whose units its own correspond to.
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
    for site, chosen in units.items():
        widths = [policy.width(site) for policy in policies if site in policy.sites]
        if not widths:
            raise unknown_name("site", site, {name: 0 for each in policies for name in each.sites})
        for unit in chosen:
            check_count(f"A unit of {site}", unit, 0, max(widths) - 1)


class Playback(Watcher):
    """
    Args:
        player: Who plays.
        trial: It has one seed.
        units: Those to keep, by site. Without any, those of the last hidden layer.
        cues: Further numbers to keep, by name.

    Attributes:
        rows: By `reward`, `action`, `channels`, `cues` or a site's name, a row for each step.
        places: Of the agent and the landmarks, before each step and after the last.
        pictures: Some of the observations, by step, if they hold an image.
        score: The trial's readout.
    """

    def __init__(self, player: ShownAgent, trial: Trial, units: Units, cues: Cues) -> None:
        self.player, self._env, self._cues, self._stride = player, trial.env, cues, 1
        self.rows: dict[str, list[Any]] = {}
        self.handed: list[bool] = []
        self.places: list[Mapping[str, float]] = []
        self.pictures: dict[int, np.ndarray] = {}
        network = network_of(player.agent)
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
            [readouts] = sweep(player.agent, [[]], here, watchers=[self], label="Replaying")
        self.score, self.length = float(readouts[trial.judged_on][0]), int(readouts["steps"][0])

    def table(self, name: str) -> Float[np.ndarray, "step column"]:
        return np.array(self.rows[name][: self.length], float).reshape(self.length, -1)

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
            "cues": [read(step) for read in self._cues.values()],
        }
        for name, site in self._sites.items():
            means = site.unit_means(move.kept[name].float())[0].cpu().numpy()
            row[name] = means[self.units.get(name, [0])]
        for name, values in row.items():
            self.rows.setdefault(name, []).append(values)
        self.handed.append(self.player.marks and bool(move.kept[EDITED][0]))
        self._keep_picture(step)

    def after(self, step: Step, reward: Float[Tensor, " row"], batch: Batch) -> None:
        self.rows.setdefault("reward", []).append(float(reward[0]))
        self._keep_places(batch, step.number + 1)
