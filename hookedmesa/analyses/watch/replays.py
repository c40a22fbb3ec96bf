"""Several agents on one seed, played again only when a result is saved or shown."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from jaxtyping import Float

from hookedmesa.analyses.watch.playback import (
    Focus,
    Playback,
    Readers,
    ShownAgent,
    Units,
    check_units,
    thinned,
    traces_of,
)
from hookedmesa.analyses.watch.rendering import Frames, observed_frames, render, within
from hookedmesa.envs.gym_adapter import GymEnvironment
from hookedmesa.envs.protocol import Drawn
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.episodes.trial import Trial, checked_seeds
from hookedmesa.interventions.intervention import Agent, Intervened
from hookedmesa.policy.names import distinct
from hookedmesa.policy.sites import VALUE
from hookedmesa.reports.document import amounts
from hookedmesa.reports.viewer.scenes import Episode, Scene, ViewerOptions

# With a run's figures, these keep a page well under its limit.
MOST_NUMBERS, MOST_FRAME_BYTES = 300_000, 6_000_000
MOST_SHOWN = 4
Scores = Float[np.ndarray, " seed"]


def _scored_by_all(seeds: Iterable[int], agents: Sequence[ShownAgent]) -> list[int]:
    return [seed for seed in seeds if all(seed in each.scores for each in agents)]


@dataclass(frozen=True)
class Replays:
    """
    Attributes:
        trial: That of the agents' scores.
        seed: The one to show unless the user names others.
        why: How it was chosen.
        units: Those to pick from. By default, those of each network's last hidden layer.
        focus: The names of the traces that the answer is about, with any thresholds on them.
        signals: Those of them that are neither channels nor actions.
    """

    title: str
    trial: Trial
    agents: Sequence[ShownAgent]
    seed: int
    why: str
    units: Units = field(default_factory=dict)
    focus: Focus = field(default_factory=dict)
    signals: Readers = field(default_factory=dict)

    def check(self, options: ViewerOptions) -> None:
        checked_seeds(options.seeds or [self.seed])
        check_units(options.units, [each.agent.policy for each in self.agents])

    def _episode(self, played: Playback, frames: Frames, stride: int) -> Episode:
        shown, length = played.shown, played.length
        scores = [shown.scores[seed] for seed in _scored_by_all(shown.scores, self.agents)]
        role = f"Mean of {len(scores):,} seeds: {amounts(float(np.mean(scores)))[0]}. {shown.role}"
        if shown.marks and shown.agent.interventions and not any(played.handed):
            role += " In this episode, no step is handed over."
        score = f"{self.trial.judged_on} {amounts(played.score)[0]}"
        edges = np.flatnonzero(np.diff([0, *played.handed[:length], 0])).reshape(-1, 2)
        handed = [[first, end - 1] for first, end in edges.tolist()]
        places = {
            k: thinned([p[k] for p in played.places], length, stride) for k in played.places[0]
        }
        steps, images = list(frames), list(frames.values())
        return Episode(played.name, role.strip(), score, length, handed, steps, images, places)

    def _differences(self, seed: int, playbacks: Iterable[Playback]) -> Iterator[str]:
        cause = "this environment does not repeat"
        if self.trial.env.repeats:
            cause = "an episode can turn on the last digit of an action, or on a random draw"
        for played in playbacks:
            scored = played.shown.scores.get(seed, played.score)
            if not math.isclose(scored, played.score, rel_tol=1e-4, abs_tol=1e-6):
                yield (
                    f"This is not the episode of {played.name} that was scored, whose "
                    f"{self.trial.judged_on} was {amounts(scored, played.score)[0]}: {cause}."
                )

    def _frames(self, seed: int, played: Sequence[Playback], seconds: float) -> list[Frames] | str:
        env = self.trial.env
        if isinstance(env, GymEnvironment):
            return (
                render(env.factory, seed, played, seconds) if env.repeats else "it does not repeat"
            )
        return (
            [{} for _ in played] if isinstance(env, Drawn) else "it is not a Gymnasium environment"
        )

    def _scene(self, seed: int, options: ViewerOptions, among: int) -> Scene:
        trial, units, began = self.trial.on([seed]), options.units or self.units, time.monotonic()
        playbacks = [Playback(each, trial, units, self.signals) for each in self.agents]
        frames = self._frames(seed, playbacks, time.monotonic() - began)
        notes = list(self._differences(seed, playbacks))
        if isinstance(frames, str):
            instead = " These are the observations." if playbacks[0].pictures else ""
            notes.append(f"{trial.env.name} was not rendered: {frames}.{instead}")
            frames = observed_frames([each.pictures for each in playbacks])
        frames = within(frames, MOST_FRAME_BYTES // among)
        traces, stride = traces_of(
            playbacks, self.focus, bool(options.units), MOST_NUMBERS // among
        )
        episodes = [self._episode(*both, stride) for both in zip(playbacks, frames, strict=True)]

        why = f"Seed {seed} was asked for." if options.seeds else self.why
        if not _scored_by_all([seed], self.agents):
            why += " It is not among those of the means."
        if (apart := max(int(np.diff(list(own)).max(initial=1)) for own in frames)) > 1:
            why += f" Frames are up to {apart} steps apart."
        if stride > 1:
            why += f" Traces have one value for every {stride} steps."
        if not any(VALUE in each.rows for each in playbacks):
            why += " No value is traced, since no policy here comes with a critic."
        arena = dict(trial.env.arena) if isinstance(trial.env, Drawn) else {}
        return Scene(f"{self.title}, seed {seed}", why, notes, episodes, stride, traces, arena)

    def scenes(self, options: ViewerOptions, among: int) -> list[Scene]:
        seeds = options.seeds or [self.seed]
        return [self._scene(seed, options, among * len(seeds)) for seed in seeds]


def by_seed(seeds: Sequence[int], scores: Scores) -> dict[int, float]:
    """`scores` are those of the first of `seeds`."""
    return dict(zip(seeds, scores.tolist(), strict=False))


def each_alone(
    policies: Sequence[Agent], names: Sequence[str], seeds: Sequence[int], scores: Sequence[Scores]
) -> list[ShownAgent]:
    return [
        ShownAgent(Intervened(policy, [], name), "", by_seed(seeds, own), place)
        for place, (policy, name, own) in enumerate(zip(policies, names, scores, strict=True))
    ]


def clearest_seed(
    trial: Trial, agents: Sequence[ShownAgent], clarity: Scores, shows: str
) -> tuple[int, str]:
    """With the reason for it. `clarity` has a number for each of the trial's first seeds."""
    seeds = _scored_by_all(trial.seeds, agents)
    seed = seeds[int(np.argmax(np.nan_to_num(clarity, nan=-np.inf)[: len(seeds)]))]
    return seed, (
        f"Of {len(seeds)} scored seeds, {seed} is the one on which {shows}. It was picked to be "
        "clear, not typical: the means are given beside its scores."
    )


def typical_seed(trial: Trial, agents: Sequence[ShownAgent]) -> tuple[int, str]:
    """With the reason for it."""
    seeds = _scored_by_all(trial.seeds, agents)
    scores = pd.DataFrame([[each.scores[seed] for each in agents] for seed in seeds])
    seed = seeds[int(np.argmin((scores - scores.median()).abs().fillna(np.inf).sum(axis=1)))]
    return seed, (
        f"Of {len(seeds)} scored seeds, {seed} is the most typical: its {trial.judged_on} lies "
        f"nearest to the {'medians' if agents[1:] else 'median'}."
    )


def typical_replays(trial: Trial, agents: Sequence[ShownAgent]) -> list[Replays]:
    """Of the first few agents. A recording has nothing to watch."""
    if isinstance(trial.env, RecordedObservations) or not agents:
        return []
    names = distinct([each.agent.name for each in agents])[:MOST_SHOWN]
    named = zip(agents, names, strict=False)
    shown = [replace(each, agent=replace(each.agent, name=name)) for each, name in named]
    seed, why = typical_seed(trial, shown)
    if len(agents) > len(shown):
        why += f" Only the first {len(shown)} are shown."
    return [Replays(" vs ".join(names), trial, shown, seed, why)]


def edited_replays(
    trial: Trial, agents: Sequence[ShownAgent], clarity: Scores, shows: str, units: Units
) -> list[Replays]:
    """Of one policy, by itself and then with edits."""
    if isinstance(trial.env, RecordedObservations):
        return []
    chosen = clearest_seed(trial, agents, clarity, shows)
    return [Replays(agents[0].agent.policy.info.name, trial, agents, *chosen, units)]
