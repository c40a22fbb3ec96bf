"""An agent's episodes played again, with all their numbers kept."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from hookedmesa.analyses.channels import by_key
from hookedmesa.envs.observed import is_image, labelled_channels, picture_in, vectors
from hookedmesa.envs.protocol import Batch, Drawn
from hookedmesa.episodes.arms import EDITED, Arm
from hookedmesa.episodes.endings import Endings, play
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import Watcher
from hookedmesa.errors import InputError, check_count, unknown_name
from hookedmesa.interventions.intervention import Agent, Intervened, network_of, unwrapped
from hookedmesa.policy.sites import OBSERVATION, VALUE
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import Rows, leaves

MOST_CHANNELS, MOST_PICTURES, MOST_PIXELS = 512, 128, 300
ANY_UNIT = range(1024)
Units = Mapping[str, Sequence[int]]
# Each is given a step of one row.
Readers = Mapping[str, Callable[[Step], float]]


class Judge(Protocol):
    """What counts as a failure, and what a failing agent is said to do."""

    @property
    def verb(self) -> str: ...

    def failed(self, endings: Endings) -> Bool[np.ndarray, " episode"]: ...


@dataclass(frozen=True)
class ShownAgent:
    """
    Attributes:
        role: What sets it apart from a policy by itself, in a sentence.
        scores: The trial's readout on each seed, as it was scored.
        numbered_as: The place of the agent whose units its own correspond to.
        marks: Whether its interventions hand steps over.
        failed: The seeds on which it fails, where that is known of every agent shown.
    """

    agent: Intervened
    role: str
    scores: Mapping[int, float]
    numbered_as: int
    marks: bool = False
    failed: Collection[int] = ()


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


class Playback:
    """One episode.

    Attributes:
        rows: A row for each step: by `reward`, `action`, `handed`, a site's name, and `seen` for
            the channels as an edit left them. `channels` and `signals` have one for the end too.
        places: Of the agent and the landmarks, before each step and after the last.
        pictures: Some of the observations, by step, if they hold an image.
        score: The trial's readout.
        ending: In a word or two.
    """

    score: float
    length: int
    ending: str

    def __init__(self, seed: int, player: "Player") -> None:
        self.seed, self.player, self._stride = seed, player, 1
        self.rows: dict[str, list[Any]] = {}
        self.places: list[Mapping[str, float]] = []
        self.pictures: dict[int, np.ndarray] = {}

    def table(self, name: str) -> Float[np.ndarray, "step column"]:
        """Without the end."""
        return np.array(self.rows[name][: self.length], float).reshape(self.length, -1)

    def line(self, name: str, column: int = 0) -> list[float]:
        """Empty if it has no such rows."""
        return [float(row.flat[column]) for row in self.rows.get(name, [])]

    def keep_picture(self, step: Step, row: int, is_last: bool) -> None:
        if is_last or step.number % self._stride == 0:
            picture = picture_in(step.obs, row)
            skip = math.ceil(max(picture.shape) / MOST_PIXELS)
            self.pictures[step.number] = picture[::skip, ::skip].copy()
        if len(self.pictures) > MOST_PICTURES and not is_last:
            self.pictures, self._stride = dict(list(self.pictures.items())[::2]), 2 * self._stride


class Player(Watcher):
    """Plays an agent on a trial's seeds. Without `units`, it keeps those of the last hidden layer.

    Attributes:
        playbacks: One for each seed.
        named: The sites at which `units` are a set, and not the whole layer.
    """

    sees_last = True

    def __init__(
        self, agent: Agent, trial: Trial, units: Units, signals: Readers, known: Judge | None
    ) -> None:
        trial = trial.sensed_by(agent)
        self.env, self.signals, network = trial.env, signals, network_of(agent)
        self.playbacks = [Playback(seed, self) for seed in trial.seeds]
        sites = network.sites if network else {}
        units = units or dict.fromkeys(network.hidden_layers[-1:] if network else (), ANY_UNIT)
        self.named = [site for site in units if units[site] is not ANY_UNIT]
        own = {s: [n for n in units[s] if n < sites[s].units] for s in units if s in sites}
        self.units = {site: chosen for site, chosen in own.items() if chosen}
        self._sites = {name: sites[name] for name in (*self.units, VALUE) if name in sites}
        self._inputs = {e.site for e in unwrapped(agent)[1] if e.site.startswith(OBSERVATION)}
        self.sites = [*{*self._sites, *self._inputs}, EDITED]
        # A user's function may draw noise, and a run should be saved alike each time.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            here = replace(trial, dask=None)
            [ends] = play([Arm(agent, name=agent.info.name)], here, "Replaying", watchers=[self])
        words = np.where(ends.timed_out, "time limit", "finishes" if known else "terminated")
        words = np.where(known.failed(ends), known.verb, words) if known else words
        for each, score, length, word in zip(
            self.playbacks, ends.readouts[trial.judged_on], ends.steps, words, strict=True
        ):
            each.score, each.length, each.ending = float(score), int(length), str(word)

    def _going(self, step: Step) -> list[tuple[int, Playback]]:
        """On an accelerator, a row that has ended stays in the batch for a while."""
        both = enumerate(zip(step.rows.tolist(), step.running.tolist(), strict=True))
        return [(row, self.playbacks[own]) for row, (own, running) in both if running]

    def _keep(self, step: Step, rows: Mapping[str, Any]) -> None:
        for row, playback in self._going(step):
            for name, values in rows.items():
                playback.rows.setdefault(name, []).append(np.array(values[row]))

    def _keep_state(self, step: Step, batch: Batch, is_last: bool = False) -> None:
        ones = [step.only(slice(n, n + 1)) for n in range(len(step.rows)) if self.signals]
        read = [[each(one) for each in self.signals.values()] for one in ones]
        self._keep(step, {"channels": vectors(step.obs)[:, :MOST_CHANNELS]})
        self._keep(step, {"signals": read} if read else {})
        for row, playback in self._going(step):
            if any(map(is_image, leaves(step.obs))):
                playback.keep_picture(step, row, is_last)
            if isinstance(self.env, Drawn):
                state = {name: part[row : row + 1] for name, part in batch.state().items()}
                playback.places.append(self.env.places(state, step.number))

    def _seen(self, obs: Rows, move: Move) -> Float[np.ndarray, "row channel"]:
        """An array that the network lays out in another way is left as it is."""
        parts = dict(by_key(obs))
        for key, part in parts.items():
            edited = move.kept.get(f"{OBSERVATION}.{key}".rstrip("."), part)
            if part.ndim <= 3 and edited.numel() == part.numel():
                parts[key] = edited.reshape(part.shape)
        return vectors(parts)[:, :MOST_CHANNELS]

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        if step.number == 0:
            labelled = labelled_channels(step.obs, self.env.channel_names).values()
            self.channel_names = [label for label, _ in labelled][:MOST_CHANNELS]
        rows = {"action": move.action.cpu().numpy(), "handed": move.kept[EDITED].cpu().numpy()}
        for name, site in self._sites.items():
            means = site.unit_means(move.kept[name].float()).cpu().numpy()
            rows[name] = means[:, self.units.get(name, [0])]
        if self._inputs:
            rows["seen"] = self._seen(step.obs, move)
        self._keep(step, rows)
        self._keep_state(step, batch)

    def after(self, step: Step, reward: Float[Tensor, " row"], batch: Batch) -> None:
        self._keep(step, {"reward": reward.cpu().numpy()})

    def ended(
        self,
        step: Step,
        rows: Int[Tensor, " ended"],
        reward: Float[Tensor, " row"],
        seen: Rows | None,
        batch: Batch,
    ) -> None:
        assert seen is not None
        done = torch.zeros_like(step.running).index_fill(0, rows, True)
        last = step._replace(number=step.number + 1, obs=seen, infos=batch.infos(), running=done)
        self._keep_state(last, batch, is_last=True)
