"""Several players on one seed, played again only when a result is saved or shown."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from hookedmesa.analyses.watch.playback import Cues, Playback, ShownAgent, Units, check_units
from hookedmesa.analyses.watch.rendering import Film, Script, observed_films, start_filming, within
from hookedmesa.analyses.watch.traces import Tracer, thinned
from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.protocol import Drawn
from hookedmesa.episodes.trial import Trial, checked_seeds
from hookedmesa.policy.sites import VALUE
from hookedmesa.reports.document import amounts
from hookedmesa.reports.viewer.scenes import Episode, Scene, ViewerOptions

# With a run's figures, these keep a page well under its limit.
MOST_NUMBERS, MOST_FRAME_BYTES = 300_000, 6_000_000


def _stretches(handed: Sequence[bool]) -> list[list[int]]:
    edges = np.flatnonzero(np.diff([0, *handed, 0])).reshape(-1, 2)
    return [[first, end - 1] for first, end in edges.tolist()]


@dataclass(frozen=True)
class Replays:
    """
    Attributes:
        trial: That of the players' scores.
        seed: The one to show unless the user names others.
        why: How it was chosen.
        units: Those to pick from. By default, those of each network's last hidden layer.
        focus: The names of the traces that the answer is about, with any thresholds on them.
        cues: Those of them that are neither channels nor actions.
    """

    title: str
    trial: Trial
    players: Sequence[ShownAgent]
    seed: int
    why: str
    units: Units = field(default_factory=dict)
    focus: Mapping[str, Sequence[float]] = field(default_factory=dict)
    cues: Cues = field(default_factory=dict)

    @cached_property
    def _common_seeds(self) -> list[int]:
        return [s for s in self.players[0].scores if all(s in p.scores for p in self.players)]

    def check(self, choice: ViewerOptions) -> None:
        checked_seeds(choice.seeds or [self.seed])
        check_units(choice.units, [player.agent.policy for player in self.players])

    def _episode(self, playback: Playback, film: Film, stride: int) -> Episode:
        player, scores = (
            playback.player,
            [playback.player.scores[seed] for seed in self._common_seeds],
        )
        score = f"{self.trial.judged_on} {amounts(playback.score)[0]}"
        role = f"Mean of {len(scores):,} seeds: {amounts(float(np.mean(scores)))[0]}. {player.role}"
        if player.marks and player.agent.interventions and not any(playback.handed):
            role += " In this episode, no step is handed over."
        places = {
            name: thinned(
                np.array([each[name] for each in playback.places]), playback.length, stride
            )
            for name in playback.places[0]
        }
        handed, steps, frames = (
            _stretches(playback.handed[: playback.length]),
            [*film],
            [*film.values()],
        )
        return Episode(
            player.agent.name, role.strip(), score, playback.length, handed, steps, frames, places
        )

    def _differences(self, seed: int, playbacks: Iterable[Playback]) -> list[str]:
        cause = "this environment does not repeat"
        if self.trial.env.repeats:
            cause = "an episode can turn on the last digit of an action, or on a random draw"
        return [
            f"This is not the episode of {playback.player.agent.name} that was scored, whose "
            f"{self.trial.judged_on} was {amounts(scored, playback.score)[0]}: {cause}."
            for playback in playbacks
            for scored in [playback.player.scores.get(seed, playback.score)]
            if not math.isclose(scored, playback.score, rel_tol=1e-4, abs_tol=1e-6)
        ]

    def _filming(
        self, seed: int, playbacks: Sequence[Playback], seconds: float, among: int
    ) -> Callable[[], list[Film] | str]:
        env = self.trial.env
        if not isinstance(env, GymEnvironment):
            blank: list[Film] = [{} for _ in playbacks]
            return lambda: blank if isinstance(env, Drawn) else "it is not a Gymnasium environment"
        if not env.repeats:
            return lambda: "it does not repeat"
        scripts = [
            Script(playback.rows["action"], playback.table("reward")[:, 0])
            for playback in playbacks
        ]
        return start_filming(env.factory, seed, scripts, seconds, among)

    def _start(self, seed: int, choice: ViewerOptions, among: int) -> Callable[[], Scene]:
        trial, began = self.trial.on([seed]), time.monotonic()
        units = choice.units or self.units
        playbacks = [Playback(player, trial, units, self.cues) for player in self.players]
        filming = self._filming(seed, playbacks, time.monotonic() - began, among)
        tracer = Tracer(playbacks, self.focus, list(self.cues), bool(choice.units))
        traces, stride = tracer.traces(MOST_NUMBERS // among)
        why = self.why
        if choice.seeds:
            is_new = seed not in self._common_seeds
            why = f"Seed {seed} was asked for."
            why += " It is not among those of the means." if is_new else ""

        def finish() -> Scene:
            films, notes = filming(), self._differences(seed, playbacks)
            if isinstance(films, str):
                instead = " These are the observations." if playbacks[0].pictures else ""
                notes.append(f"{trial.env.name} was not rendered: {films}.{instead}")
                films = observed_films([playback.pictures for playback in playbacks])
            films = within(films, MOST_FRAME_BYTES // among)
            episodes = [self._episode(*both, stride) for both in zip(playbacks, films, strict=True)]
            apart = max(int(np.diff([*film]).max(initial=1)) for film in films)
            thin = f" Frames are up to {apart} steps apart." if apart > 1 else ""
            thin += f" Traces have one value for every {stride} steps." if stride > 1 else ""
            if not any(VALUE in playback.rows for playback in playbacks):
                thin += " No value is traced, since no policy here comes with a critic."
            title = f"{self.title}, seed {seed}"
            arena = dict(trial.env.arena) if isinstance(trial.env, Drawn) else {}
            return Scene(title, why + thin, notes, episodes, stride, traces, arena)

        return finish

    def start(self, choice: ViewerOptions, among: int) -> Callable[[], list[Scene]]:
        seeds = choice.seeds or [self.seed]
        try:
            started = [self._start(seed, choice, among * len(seeds)) for seed in seeds]
        # The user's environment or signal may fail by now, which must not cost them their results.
        except Exception as error:
            note = f"The episodes could not be played again: {error or type(error).__name__}"
            return lambda: [Scene(self.title, "", [note])]
        return lambda: [finish() for finish in started]
