"""One episode played again, with all that the viewer may show of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.envs.observed import is_image, labelled_channels, picture_in, vectors
from hookedmesa.envs.protocol import Batch
from hookedmesa.episodes.arms import ArmsActor
from hookedmesa.episodes.batches import run_episodes
from hookedmesa.episodes.loop import Move, Watcher
from hookedmesa.episodes.runner import Runner
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.edits import UnitEdit
from hookedmesa.interventions.intervention import Intervened, Intervention
from hookedmesa.policy.sites import ACTION, VALUE, Site
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import leaves

MOST_CHANNELS, MOST_PICTURES, MOST_PIXELS = 512, 200, 400
# Actions this close differ only by rounding.
ROUNDING = 1e-3
Cues = Mapping[str, Callable[[Step], float]]


@dataclass(frozen=True)
class Player:
    """
    Attributes:
        role: What sets it apart from a policy by itself, in a sentence.
        scores: The trial's readout on each seed, as it was scored.
        numbered_as: The place of the player whose units its own correspond to.
        marks: Whether its interventions hand steps over.
        sees: What it is shown, in place of each step.
    """

    agent: Intervened
    role: str
    scores: Mapping[int, float]
    numbered_as: int
    marks: bool = False
    sees: Callable[[Step], Step] | None = None


@dataclass(frozen=True)
class _Noted(Intervention):
    """Notes each time that it hands over. An edit that is a function decides that for itself."""

    calls: list[None] = field(default_factory=list)

    def apply(self, site: Site, value: Tensor, donated: Tensor) -> Tensor:
        edited = super().apply(site, value, donated)
        if isinstance(self.edit, UnitEdit) or not edited.equal(value):
            self.calls.append(None)
        return edited


class Take(Watcher):
    """
    Args:
        player: Who plays.
        trial: It has one seed.
        units: Those to keep, by site.
        cues: Further numbers to keep, by name.

    Attributes:
        rows: By `reward`, `action`, `channels`, `cues` or a site's name, a row for each step.
        places: Of the agent and the landmarks, before each step and after the last.
        pictures: Some of the observations, by step, if they hold an image.
        score: The trial's readout.
    """

    def __init__(
        self, player: Player, trial: Trial, units: Mapping[str, Sequence[int]], cues: Cues
    ) -> None:
        self.player, self.units, self._env, self._cues = player, units, trial.env, cues
        self.rows: dict[str, list[Any]] = {}
        self.handed: list[bool] = []
        self.places: list[Mapping[str, float]] = []
        self.pictures: dict[int, np.ndarray] = {}
        self._stride, self._calls = 1, list[None]()
        runner, [seed] = Runner(player.agent.policy, trial), trial.seeds
        self._sites = {name: runner.policy.site(name) for name in units}
        if VALUE in runner.policy.sites:
            self._sites[VALUE] = runner.policy.site(VALUE)
        arm = [
            _Noted(each.site, each.edit, each.donor, each.when, self._calls)
            for each in player.agent.interventions
        ]
        self._actor = ArmsActor(runner, [arm], trial, [*self._sites, ACTION])
        self._scored = []
        if trial.tape is not None and seed in player.scores:
            self._scored = trial.tape.find(seed, trial.judged_on, player.scores[seed])
        # A user's function may draw noise, and a run should be saved alike each time.
        with torch.inference_mode(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            [readouts] = run_episodes(
                self._act,
                replace(trial, tape=None, dask=None),
                1,
                [self],
                self._actor.needs_masks,
                "Replaying",
            )
        self.score, self.length = float(readouts[trial.judged_on][0]), int(readouts["steps"][0])

    def table(self, name: str) -> Float[np.ndarray, "step column"]:
        return np.array(self.rows[name][: self.length], float).reshape(self.length, -1)

    def _as_scored(self, number: int, own: Shaped[Tensor, "1 ..."]) -> Shaped[Tensor, "1 ..."]:
        """The action that was sent when this episode was scored, if it is this one, rounded."""
        self._scored = [
            actions
            for actions in self._scored
            if number < len(actions)
            and actions[number].to(own).allclose(own[0], ROUNDING, ROUNDING)
        ]
        if not self._scored:
            return own
        sent = self._scored[0][number]
        self._scored = [each for each in self._scored if each[number].equal(sent)]
        return sent[None].to(own.device)

    def _act(self, step: Step) -> Move:
        self._calls.clear()
        move = self._actor(step if self.player.sees is None else self.player.sees(step))
        return move._replace(action=self._as_scored(step.number, move.action))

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
            self.places.append(self._env.places(batch.state(), 0))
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
        self.handed.append(self.player.marks and bool(self._calls))
        self._keep_picture(step)

    def after(self, step: Step, reward: Float[Tensor, " row"], batch: Batch) -> None:
        self.rows.setdefault("reward", []).append(float(reward[0]))
        self.places.append(self._env.places(batch.state(), step.number + 1))
