"""Who is shown, and on which seed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float

from hookedmesa.analyses.watch.playback import ShownAgent, Units
from hookedmesa.analyses.watch.replays import Replays
from hookedmesa.envs.recorded import RecordedObservations
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.intervention import Agent, Intervened
from hookedmesa.policy.names import distinct

MOST_PLAYERS = 4
Scores = Float[np.ndarray, " seed"]


def by_seed(seeds: Sequence[int], scores: Scores) -> dict[int, float]:
    """`scores` are those of the first of `seeds`."""
    return dict(zip(seeds, scores.tolist(), strict=False))


def each_alone(
    policies: Sequence[Agent],
    names: Sequence[str],
    seeds: Sequence[int],
    scores: Sequence[Scores],
) -> list[ShownAgent]:
    return [
        ShownAgent(Intervened(policy, [], name), "", by_seed(seeds, own), place)
        for place, (policy, name, own) in enumerate(zip(policies, names, scores, strict=True))
    ]


def _scored_by_all(trial: Trial, players: Sequence[ShownAgent]) -> list[int]:
    return [seed for seed in trial.seeds if all(seed in each.scores for each in players)]


def clearest_seed(
    trial: Trial, players: Sequence[ShownAgent], clarity: Scores, shows: str
) -> tuple[int, str]:
    """With the reason for it. `clarity` has a number for each of the trial's first seeds."""
    seeds = _scored_by_all(trial, players)
    seed = seeds[int(np.argmax(np.nan_to_num(clarity, nan=-np.inf)[: len(seeds)]))]
    return seed, (
        f"Of {len(seeds)} scored seeds, {seed} is the one on which {shows}. It was picked to be "
        "clear, not typical: the means are given beside its scores."
    )


def typical_seed(trial: Trial, players: Sequence[ShownAgent]) -> tuple[int, str]:
    """With the reason for it."""
    seeds = _scored_by_all(trial, players)
    scores = pd.DataFrame([[each.scores[seed] for each in players] for seed in seeds])
    seed = seeds[int(np.argmin((scores - scores.median()).abs().fillna(np.inf).sum(axis=1)))]
    return seed, (
        f"Of {len(seeds)} scored seeds, {seed} is the most typical: its {trial.judged_on} lies "
        f"nearest to the {'medians' if players[1:] else 'median'}."
    )


def typical_replays(trial: Trial, players: Sequence[ShownAgent]) -> list[Replays]:
    """Of the first few players. A recording has nothing to watch."""
    if isinstance(trial.env, RecordedObservations) or not players:
        return []
    names = distinct([each.agent.name for each in players])[:MOST_PLAYERS]
    shown = [
        replace(each, agent=replace(each.agent, name=name))
        for each, name in zip(players, names, strict=False)
    ]
    seed, why = typical_seed(trial, shown)
    why += f" Only the first {len(shown)} are shown." if players[len(shown) :] else ""
    return [Replays(" vs ".join(names), trial, shown, seed, why)]


def edited_replays(
    trial: Trial, players: Sequence[ShownAgent], clarity: Scores, shows: str, units: Units
) -> list[Replays]:
    """Of one policy, by itself and then with edits."""
    if isinstance(trial.env, RecordedObservations):
        return []
    chosen = clearest_seed(trial, players, clarity, shows)
    return [Replays(players[0].agent.policy.info.name, trial, players, *chosen, units)]
