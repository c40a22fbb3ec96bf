"""Several agents on a few seeds, played again only when a result is saved or shown."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hookedmesa.analyses.watch.picks import (
    Scores,
    clearest,
    scored_by_all,
    typical,
    usual_picks,
    worst,
)
from hookedmesa.analyses.watch.playback import (
    Judge,
    Playback,
    Player,
    Readers,
    ShownAgent,
    Units,
    check_units,
)
from hookedmesa.analyses.watch.rendering import Frames, observed_frames, render, within
from hookedmesa.analyses.watch.traces import MOST_POINTS, Focus, thinned, traces_of
from hookedmesa.envs.protocol import Drawn, Environment
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.episodes.trial import Trial, checked_seeds
from hookedmesa.interventions.intervention import Agent, Intervened
from hookedmesa.policy.names import distinct
from hookedmesa.policy.sites import OBSERVATION, VALUE
from hookedmesa.reports.document import amounts
from hookedmesa.reports.viewer.scenes import Episode, Pick, Scene, Topic, ViewerOptions

# Of a whole page. With a run's figures, these keep it under its limit.
MOST_NUMBERS, MOST_DOTS, MOST_FRAME_BYTES = 400_000, 40_000, 6_500_000
# Rendering takes most of the time.
PAGE_FRAMES, EPISODE_FRAMES, FEWEST_FRAMES = 750, 100, 8
# The scene on which the page opens gets this many shares of both.
OPENING_SHARES = 3


@dataclass(frozen=True)
class Replays:
    """One topic of the viewer.

    Attributes:
        trial: That of the agents' scores.
        picks: The seeds to offer, unless the user names others. It opens on the first.
        units: Those to pick from. By default, those of each network's last hidden layer.
        focus: The names of the traces that the answer is about, with any thresholds on them.
        signals: Those of them that are neither channels nor actions.
        criterion: What counts as a failure, if that is known.
        failure: What the agents do on the seeds that they have `failed`, if not its verb.
        remark: Said of every scene.
    """

    title: str
    trial: Trial
    agents: Sequence[ShownAgent]
    picks: Sequence[Pick]
    units: Units = field(default_factory=dict)
    focus: Focus = field(default_factory=dict)
    signals: Readers = field(default_factory=dict)
    criterion: Judge | None = None
    failure: str = ""
    remark: str = ""

    def check(self, options: ViewerOptions) -> None:
        checked_seeds(self._seeds(options))
        check_units(options.units, [each.agent.policy for each in self.agents])

    def _seeds(self, options: ViewerOptions) -> list[int]:
        return list(options.seeds or dict.fromkeys(int(each.seed) for each in self.picks))

    def _episode(self, place: int, played: Playback, stride: int) -> Episode:
        shown, length = self.agents[place], played.length
        scores = scored_by_all(self.trial, self.agents)[1][place]
        role = f"Mean of {len(scores):,} seeds: {amounts(scores.mean())[0]}. {shown.role}"
        is_handed = shown.marks * played.table("handed")[:, 0]
        if shown.marks and shown.agent.interventions and not is_handed.any():
            role += " In this episode, no step is handed over."
        score = f"{self.trial.judged_on} {amounts(played.score)[0]}"
        # In a very long episode, stretches that lie close together are marked as one.
        size = math.ceil(length / MOST_POINTS)
        coarse = np.maximum.reduceat(is_handed, range(0, length, size))
        edges = (size * np.flatnonzero(np.diff([0, *coarse, 0]))).clip(max=length).reshape(-1, 2)
        handed = [[first, end - 1] for first, end in edges.tolist()]
        names = played.places[0] if played.places else ()
        places = {k: thinned([each[k] for each in played.places], length, stride) for k in names}
        episode = Episode(shown.agent.name, role.strip(), score, length, handed)
        return replace(episode, places=places, ending=played.ending)

    def _differences(self, playbacks: Sequence[Playback]) -> Iterator[str]:
        cause = "this environment does not repeat"
        if self.trial.env.repeats:
            cause = "an episode can turn on the last digit of an action, or on a random draw"
        for shown, played in zip(self.agents, playbacks, strict=True):
            scored = shown.scores.get(played.seed, played.score)
            if not math.isclose(scored, played.score, rel_tol=1e-4, abs_tol=1e-6):
                yield (
                    f"This is not the episode of {shown.agent.name} that was scored, whose "
                    f"{self.trial.judged_on} was {amounts(scored, played.score)[0]}: {cause}."
                )

    def _scene(self, playbacks: Sequence[Playback], units_are_chosen: bool, numbers: int) -> Scene:
        """Without frames."""
        env, seed, said = self.trial.env, playbacks[0].seed, [self.remark]
        traces, stride = traces_of(playbacks, self.agents, self.focus, units_are_chosen, numbers)
        episodes = [self._episode(*both, stride) for both in enumerate(playbacks)]
        if not all(seed in each.scores for each in self.agents):
            said.append("This seed is not among those of the means.")
        if stride > 1:
            said.append(f"Traces have one value for every {stride} steps.")
        if not any(VALUE in each.rows for each in playbacks):
            said.append("No value is traced, since no policy here comes with a critic.")
        arena = dict(env.arena) if isinstance(env, Drawn) else {}
        notes = list(self._differences(playbacks))
        return Scene(" ".join(said).strip(), notes, episodes, stride, traces, arena, str(seed))

    def _topic(self, scenes: Sequence[Scene], options: ViewerOptions, most: int) -> Topic:
        asked = [Pick(f"Seed {n}", str(n), f"Seed {n} was asked for.") for n in options.seeds]
        seeds, scores = scored_by_all(self.trial.on(self.trial.seeds[:most]), self.agents)
        return Topic(
            self.title,
            scenes,
            asked or self.picks,
            self.trial.judged_on,
            list(map(str, seeds)),
            [thinned(own, len(own), 1)[:-1] for own in scores.tolist()],
            [np.flatnonzero(np.isin(seeds, [*each.failed])).tolist() for each in self.agents],
            self.failure or (self.criterion.verb if self.criterion else ""),
        )

    @classmethod
    def together(cls, replays: Sequence["Replays"], options: ViewerOptions) -> list[Topic]:
        began, played = time.monotonic(), _played(replays, options)
        groups = [
            (place, [played[shown.agent, seed] for shown in each.agents])
            for place, each in enumerate(replays)
            for seed in each._seeds(options)
        ]
        films, notes = _films([own for _, own in groups], time.monotonic() - began)
        numbers = {each: number for number, each in enumerate(films)}
        share = MOST_NUMBERS // (len(groups) + OPENING_SHARES - 1)
        scenes: list[list[Scene]] = [[] for _ in replays]
        for place, own in groups:
            room = share * (1 if scenes[0] else OPENING_SHARES)
            scene = replays[place]._scene(own, bool(options.units), room)
            # An episode's frames are stored with the first scene that has it.
            episodes = [
                replace(episode, frame_steps=[*frames], frames=[*frames.values()], film=numbers[p])
                for episode, p in zip(scene.episodes, own, strict=True)
                for frames in [films.pop(p, {})]
            ]
            said = [*scene.notes, *notes.get(own[0].player.env, ())]
            scenes[place].append(replace(scene, episodes=episodes, notes=said))
        titles, most = distinct([each.title for each in replays]), MOST_DOTS // len(replays)
        return [
            replace(each._topic(own, options, most), title=title)
            for each, own, title in zip(replays, scenes, titles, strict=True)
        ]


def _played(
    replays: Sequence[Replays], options: ViewerOptions
) -> dict[tuple[Intervened, int], Playback]:
    """Each agent is run once, on the seeds of all the topics that it is in."""
    played: dict[tuple[Intervened, int], Playback] = {}
    for agent in dict.fromkeys(shown.agent for each in replays for shown in each.agents):
        own = [each for each in replays if any(shown.agent is agent for shown in each.agents)]
        trial = own[0].trial.on(dict.fromkeys(n for each in own for n in each._seeds(options)))
        signals = {name: read for each in own for name, read in each.signals.items()}
        player = Player(agent, trial, options.units or own[0].units, signals, own[0].criterion)
        played |= {(agent, each.seed): each for each in player.playbacks}
    return played


def _films(
    scenes: Sequence[Sequence[Playback]], replay_seconds: float
) -> tuple[dict[Playback, Frames], dict[Environment, list[str]]]:
    """With a note on each environment that could not be rendered."""
    shares = {p: OPENING_SHARES if p in scenes[0] else 1 for own in scenes for p in own}
    one, films, notes = PAGE_FRAMES / sum(shares.values()), dict[Playback, Frames](), {}
    counts = {p: int(np.clip(one * n, FEWEST_FRAMES, EPISODE_FRAMES)) for p, n in shares.items()}
    for env in dict.fromkeys(each.player.env for each in counts):
        wanted = {each: count for each, count in counts.items() if each.player.env is env}
        if isinstance(frames := render(env, wanted, replay_seconds), str):
            instead = " These are the observations." if next(iter(wanted)).pictures else ""
            notes[env] = [f"{env.name} was not rendered: {frames}.{instead}"]
            frames = observed_frames(wanted)
        films |= dict(zip(wanted, frames, strict=True))
    return dict(zip(films, within([*films.values()], MOST_FRAME_BYTES), strict=True)), notes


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


def typical_replays(
    trial: Trial, agents: Sequence[ShownAgent], criterion: Judge | None
) -> list[Replays]:
    """They open on a typical seed. A recording has nothing to watch."""
    if isinstance(trial.env, RecordedObservations) or not agents:
        return []
    title = " vs ".join(each.agent.name for each in agents)
    return [Replays(title, trial, agents, usual_picks(trial, agents), criterion=criterion)]


def edited_replays(
    trial: Trial,
    agents: Sequence[ShownAgent],
    clarity: Scores,
    shows: str,
    units: Units,
    criterion: Judge | None,
) -> list[Replays]:
    """Of one policy, by itself and then with edits."""
    if isinstance(trial.env, RecordedObservations):
        return []
    picks = [clearest(trial, clarity, shows), typical(trial, agents), worst(trial, agents[1:])]
    title = f"{agents[0].agent.policy.info.name}: {agents[1].agent.name}"
    # An edited channel has traces of its own.
    inside = {site: own for site, own in units.items() if not site.startswith(OBSERVATION)}
    return [Replays(title, trial, agents, picks, inside, criterion=criterion)]


def both_ways(
    title: str, trial: Trial, pair: Sequence[ShownAgent], mixes: Sequence[ShownAgent]
) -> Iterator[Replays]:
    """The rescue, in which the second of the `pair` plays, and then the break."""
    seeds, (first, second, rescued, broken) = scored_by_all(trial, [*pair, *mixes])
    trial, sign = trial.on(seeds), np.sign(np.nanmean(first - second)) or 1
    shared = [typical(trial, pair), worst(trial, pair)]
    ways = ("rescue", "closes", rescued - second), ("break", "opens", first - broken)
    for mix, (way, verb, effect) in zip(mixes, ways, strict=True):
        clarity = np.minimum(sign * (first - second), sign * effect)
        clear = clearest(trial, clarity, f"the {way} {verb} the widest gap")
        yield Replays(f"{way.title()}: {title}", trial, [*pair, mix], [clear, *shared])
