"""Which of the scored seeds the reader can open."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from hookedmesa.analyses.watch.playback import ShownAgent
from hookedmesa.episodes.trial import Trial
from hookedmesa.reports.viewer.scenes import Pick

Scores = Float[np.ndarray, " seed"]


def scored_by_all(
    trial: Trial, agents: Sequence[ShownAgent]
) -> tuple[list[int], Float[np.ndarray, "agent seed"]]:
    seeds = [seed for seed in trial.seeds if all(seed in each.scores for each in agents)]
    return seeds, np.array([[each.scores[seed] for seed in seeds] for each in agents], float)


def pick(name: str, seeds: Sequence[int], merit: Scores, shows: str, of: str = "seeds") -> Pick:
    """The seed with most `merit`, which has a number for each of the first of `seeds`."""
    seed = seeds[int(np.argmax(np.where(np.isfinite(merit), merit, -np.inf)))]
    return Pick(
        name, str(seed), f"Of {len(merit):,} {of}, seed {seed} is the one on which {shows}."
    )


def clearest(trial: Trial, clarity: Scores, shows: str) -> Pick:
    return pick("Clearest", trial.seeds, clarity, f"{shows}: it is clear, and need not be typical")


def typical(
    trial: Trial, agents: Sequence[ShownAgent], name: str = "Typical", of: str = "seeds"
) -> Pick:
    seeds, scores = scored_by_all(trial, agents)
    apart = np.abs(scores - np.median(np.nan_to_num(scores), axis=1, keepdims=True)).sum(axis=0)
    shows = f"{trial.judged_on} lies nearest to the {'medians' if agents[1:] else 'median'}"
    return pick(name, seeds, -apart, shows, of)


def worst(trial: Trial, agents: Sequence[ShownAgent], of: str = "seeds") -> Pick:
    """For the agent with the worst mean."""
    (seeds, scores), sign = scored_by_all(trial, agents), trial.direction()
    place = int(np.argmin((sign or 1) * np.nan_to_num(scores).mean(axis=1)))
    word = "worst" if sign else "lowest"
    shows = f"{agents[place].agent.name} has its {word} {trial.judged_on}"
    return pick(word.title(), seeds, -(sign or 1) * scores[place], shows, of)


def usual_picks(trial: Trial, agents: Sequence[ShownAgent]) -> list[Pick]:
    """The typical, the worst, and where the best and the worst agent differ most."""
    (seeds, scores), sign = scored_by_all(trial, agents), trial.direction() or 1
    low, *_, high = np.argsort(sign * np.nan_to_num(scores).mean(axis=1)).repeat(2).tolist()
    found = [typical(trial, agents), worst(trial, agents)]
    if low == high:
        return found
    shows = f"{agents[low].agent.name} is furthest behind {agents[high].agent.name}"
    return [*found, clearest(trial.on(seeds), sign * (scores[high] - scores[low]), shows)]
