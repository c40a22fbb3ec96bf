"""How many episodes an explanation may run, and on which seeds."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

from hookedmesa.episodes.trial import DEFAULT_SEEDS, FIRST_FIT_SEED, MAX_SEED
from hookedmesa.errors import InputError, option
from hookedmesa.interventions.intervention import Agent, weights_in
from hookedmesa.stats.ratios import Sample, t_statistic

SEARCH_SEEDS = 64
FEWEST_BY_DEFAULT, MOST_BY_DEFAULT, MOST_EPISODES = 1200, 3200, 1_000_000
# The default is this many steps of a small network. A step counts once more for each
# PARAMETERS_PER_STEP of the network.
DEFAULT_STEPS, PARAMETERS_PER_STEP = 1_400_000, 800_000
# A gap with a t statistic under NOISY_BELOW gets more episodes, if they are short.
NOISY_BELOW, NOISY_STEPS, MOST_IF_NOISY = 5, 800_000, 10_000
# Both policies, both directions and both controls.
RUNS_OF_A_SEED = 6
FEWEST_FOR_SEARCH = 300


@dataclass
class Budget:
    total: int
    advance: Callable[[float], None] = lambda episodes: None
    spent: int = 0
    steps: int = 0

    @property
    def left(self) -> int:
        return self.total - self.spent

    def spend(self, episodes: int, steps: float) -> None:
        self.spent, self.steps = self.spent + episodes, self.steps + int(steps)
        self.advance(episodes)


def check_budget(asked: int | None, seeds: int) -> None:
    fewest = RUNS_OF_A_SEED * seeds + FEWEST_FOR_SEARCH
    if asked is not None and not fewest <= asked <= MOST_EPISODES:
        raise InputError(
            f"With {seeds:,} seeds, {option('budget')} must be between {fewest:,} and "
            f"{MOST_EPISODES:,} episodes, not {asked:,}."
        )


def default_budget(sides: Sequence[Agent], mean_steps: float, gaps: Sample, seeds: int) -> int:
    """It depends on no clock, so the same command gives the same answer on any machine."""
    parameters = sum(weights_in([side]) for side in sides) / 2
    cost = mean_steps * (1 + parameters / PARAMETERS_PER_STEP)
    episodes = min(max(DEFAULT_STEPS / cost, FEWEST_BY_DEFAULT), MOST_BY_DEFAULT)
    if abs(t_statistic(gaps)) < NOISY_BELOW:
        episodes = max(episodes, min(NOISY_STEPS / cost, MOST_IF_NOISY))
    return int(round(episodes, -2)) + RUNS_OF_A_SEED * max(0, seeds - DEFAULT_SEEDS)


def seeds_from(first: int, taken: Collection[int]) -> Iterator[int]:
    return (seed for n in count(first) if (seed := n % (MAX_SEED + 1)) not in taken)


def search_seeds(scored: Sequence[int], budget: int | None) -> list[int]:
    wanted = SEARCH_SEEDS if budget is None else min(max(budget // 40, 16), 4 * SEARCH_SEEDS)
    return list(islice(seeds_from(FIRST_FIT_SEED, set(scored)), wanted))
