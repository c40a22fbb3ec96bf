"""Who is shown, and on which seed."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float

from hookedmesa.analyses.watch.replays import Replays
from hookedmesa.analyses.watch.take import Player
from hookedmesa.analyses.watch.units import Units
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.intervention import Intervened
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.names import distinct

MOST_PLAYERS = 4
# Of an analysis with many arms, all of whose actions on these are kept.
FEW_SEEDS = 16
Scores = Float[np.ndarray, " seed"]


def by_seed(seeds: Sequence[int], scores: Scores) -> dict[int, float]:
    """`scores` are those of the first of `seeds`."""
    return dict(zip(seeds, scores.tolist(), strict=False))


def each_alone(
    policies: Sequence[HookedMesaPolicy],
    names: Sequence[str],
    seeds: Sequence[int],
    scores: Sequence[Scores],
) -> list[Player]:
    return [
        Player(Intervened(policy, [], name), "", by_seed(seeds, own), place)
        for place, (policy, name, own) in enumerate(zip(policies, names, scores, strict=True))
    ]


def _taped(trial: Trial, players: Sequence[Player]) -> list[int]:
    assert trial.tape is not None
    return [seed for seed in trial.tape.seeds if all(seed in each.scores for each in players)]


def clearest_seed(
    trial: Trial, players: Sequence[Player], clarity: Scores, shows: str
) -> tuple[int, str]:
    """With the reason for it. `clarity` has a number for each of the trial's first seeds."""
    seeds = _taped(trial, players)
    seed = seeds[int(np.argmax(clarity[: len(seeds)]))]
    return seed, (
        f"Of {len(seeds)} scored seeds, {seed} is the one on which {shows}. It was picked to be "
        "clear, not typical: the means are given beside its scores."
    )


def typical_seed(trial: Trial, players: Sequence[Player]) -> tuple[int, str]:
    """With the reason for it."""
    seeds = _taped(trial, players)
    scores = np.array([[each.scores[seed] for seed in seeds] for each in players])
    seed = seeds[int(np.abs(scores - np.median(scores, axis=1, keepdims=True)).sum(0).argmin())]
    return seed, (
        f"Of {len(seeds)} scored seeds, {seed} is the most typical: its {trial.judged_on} lies "
        f"nearest to the median{'s' * (len(players) > 1)}."
    )


def typical_replays(trial: Trial, players: Sequence[Player], remark: str = "") -> list[Replays]:
    """Of the first few players. A recording has no tape, and nothing to watch."""
    if trial.tape is None or not players:
        return []
    names = distinct([each.agent.name for each in players])[:MOST_PLAYERS]
    shown = [
        replace(each, agent=replace(each.agent, name=name))
        for each, name in zip(players, names, strict=False)
    ]
    seed, why = typical_seed(trial, shown)
    why += f" Only the first {len(shown)} are shown." * (len(players) > len(shown))
    return [Replays(" vs ".join(names), trial, shown, seed, why + remark)]


def edited_replays(
    trial: Trial, players: Sequence[Player], clarity: Scores, shows: str, units: Units
) -> list[Replays]:
    """Of one policy, by itself and then with edits."""
    if trial.tape is None:
        return []
    chosen = clearest_seed(trial, players, clarity, shows)
    return [Replays(players[0].agent.policy.info.name, trial, players, *chosen, units)]
