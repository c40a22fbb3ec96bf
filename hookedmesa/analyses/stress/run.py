"""`stress` from top to bottom: run unchanged, turn each change up, and look into what breaks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Unpack

import numpy as np
import pandas as pd
from jaxtyping import Float

from hookedmesa.analyses.common import describe_run, listed
from hookedmesa.analyses.failures.criteria import (
    Criterion,
    FailureSource,
    criterion_for,
    users_criterion,
)
from hookedmesa.analyses.failures.modes import Modes, play_sampled
from hookedmesa.analyses.stress.changes import (
    Change,
    ChangesSource,
    catalogue,
    chosen,
    entries_of,
    is_masked,
)
from hookedmesa.analyses.stress.result import Limit, StressResult
from hookedmesa.analyses.stress.search import Point, Runs, Side
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.trial import DEFAULT_SEEDS, Trial, TrialOptions, prepare_agents
from hookedmesa.errors import InputError, check_count, option
from hookedmesa.formats.sources import PolicySource
from hookedmesa.policy.names import distinct
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import leaves
from hookedmesa.stats.ratios import ALPHA, mean_estimate

MOST_POLICIES, MOST_SEEDS = 16, 256
# Intervals are narrowed until a policy's runs have taken so many steps for each change, with the
# default seeds, in a simulator whose step takes about so long.
STEPS_FOR_A_CHANGE, FEWEST_STEPS, STEP_SECONDS = 90_000, 300_000, 1e-4
SAMPLED_STATES, SAMPLED_BYTES = 2000, 2**26
MAP_SEEDS, MAP_SIZES = 8, 7


def _spread(steps: Sequence[Step]) -> Float[np.ndarray, " value"]:
    rows = [np.hstack([part.flatten(1).cpu().numpy() for part in leaves(s.obs)]) for s in steps]
    return np.asarray(np.nan_to_num(np.vstack(rows).astype(np.float32).std(axis=0)), float)


def _searched(runs: Runs, changes: Sequence[Change]) -> list[list[Side]]:
    """For each change its sides, the weakest first."""
    trial, count = runs.trial, sum(len(change.ladders()) for change in changes)
    sides = [[Side(runs, change, own, count) for own in change.ladders()] for change in changes]
    every = [side for own in sides for side in own]
    steps: float = max(STEPS_FOR_A_CHANGE * len(changes), FEWEST_STEPS)
    steps *= max(1, len(trial.seeds) / MOST_SEEDS)
    runs.finish(side.locate() for side in every)
    runs.finish(side.narrow(1, 8, 1.1 * steps) for side in every)
    weakest = [min(own, key=lambda side: side.nearness) for own in sides]
    runs.finish(side.find_carriers() for side in weakest)
    # Each interval now has its ends, and what follows only narrows it.
    steps *= STEP_SECONDS / max(trial.env.stepping.seconds, STEP_SECONDS)
    for times, gap in ((1, 4), (2, 4), (2, 2), (4, 1), (len(trial.seeds), 1)):
        runs.finish(side.narrow(times, gap, steps) for side in (every if gap > 2 else weakest))
    # More seeds may have shown another side to be weaker, or a break that was not seen before.
    ordered = [sorted(own, key=Side.rank) for own in sides]
    runs.finish(own[0].find_carriers() for own in ordered)
    return ordered


def _limit(name: str, sides: list[Side], users: Criterion | None, sample: list[Step]) -> Limit:
    """The endings at the break are held against a `sample` of the unchanged episodes' steps.
    With no break, those at the furthest size are, if most of them fail all the same."""
    side, runs = sides[0], sides[0].runs
    points = [each.point(rung) for each in sides for rung in each.tried]
    is_idle = side.change.is_argument and all(map(runs.is_unchanged, points))
    directions, curves = [each.known for each in sides], [each.curve() for each in sides]
    limit = Limit(name, side.change, directions, curves, is_idle)
    if limit.breaks_at is not None:
        rung = side.known.broken
        limit = replace(limit, carriers=side.carriers, failing_at=side.sizes[rung])
    else:
        side = max(sides, key=lambda each: runs.losses(each.point(max(each.tried))).mean())
        rung = max(side.tried)
    ended = runs.played[side.point(rung)]
    criterion = users or criterion_for(runs.trial, [runs.plain, ended])
    if not criterion or (limit.breaks_at is None and criterion.failed(ended).mean() <= 0.5):
        return limit
    modes = Modes.sampled(runs.agent, runs.trial, ended, criterion, sample)
    before = float(criterion.failed(runs.plain).mean())
    return replace(limit, modes=modes, failing_at=side.sizes[rung], failed_before=before)


def _map_sizes(sides: Sequence[Side]) -> list[float]:
    """Evenly from no change to half as far again as each breaking point."""
    change, sizes = sides[0].change, set[float]()
    for side in sides:
        distances = np.array([change.distance(size) for size in side.sizes])
        breaks_at = side.known.breaks_at
        reach = distances[-1] if breaks_at is None else 1.5 * change.distance(breaks_at)
        reach = max(reach, 2) if change.is_whole else reach
        for distance in np.linspace(0, reach, (MAP_SIZES - 1) // len(sides) + 1)[1:]:
            sizes.add(side.sizes[int(np.abs(distances - distance).argmin())])
    return sorted({*sizes, change.unchanged})


def _crossed(runs: Runs, first: Sequence[Side], second: Sequence[Side]) -> pd.DataFrame:
    a, b = first[0].change, second[0].change
    sizes = product(_map_sizes(first), _map_sizes(second))
    grid = {(x, y): Point((a.at(x), b.at(y))) for x, y in sizes}
    runs.run(dict.fromkeys(grid.values(), max(MAP_SEEDS, runs.few)))
    alone = {grid[x, y]: (grid[x, b.unchanged], grid[a.unchanged, y]) for x, y in grid}

    def seems_joint(both: Point) -> bool:
        return runs.breaks(both) and not any(map(runs.breaks, alone[both]))

    def is_joint(both: Point) -> bool:
        """It clearly loses more than either size does alone, allowing for the size of the map."""
        count = min(map(runs.depth, (both, *alone[both])))
        more = (runs.losses(both)[:count] - runs.losses(each)[:count] for each in alone[both])
        return seems_joint(both) and all(mean_estimate(e, ALPHA / len(grid)).low > 0 for e in more)

    runs.run({p: runs.first for both in filter(seems_joint, alone) for p in (both, *alone[both])})
    rows = ({a.label: x, b.label: y} | runs.row(both) for (x, y), both in grid.items())
    return pd.DataFrame(rows).assign(only_together=[*map(is_joint, alone)])


def _check(trial: Trial, tolerance: float, cross: Sequence[str]) -> None:
    trial.require_interval()
    if not 0 < tolerance < math.inf:
        raise InputError(f"The tolerance is a share above 0, such as 0.2, not {tolerance}.")
    if trial.direction() is None:
        raise InputError(f"Say which way {trial.judged_on} is better, with {option('better')}.")
    if len(cross) not in (0, 2):
        raise InputError(f"A map crosses two changes, such as {option('cross', 'mass,friction')}.")


def _picked(
    trial: Trial, known: dict[str, Change | str], asked: Sequence[str], cross: Sequence[str]
) -> list[Change]:
    """Those to cross come first. One that `asked` gives a range needs only its name there."""
    by_name = {entry.partition("=")[0].strip(): entry for entry in asked}
    crossed = [by_name.get(entry, entry) for entry in cross]
    changes = chosen([*crossed, *(e for e in asked if e not in crossed)], trial.env, known)
    for change in (each for each in changes[: len(cross)] if each.variant):
        raise InputError(f"{change.name} is on or off, so it has no axis on a map.")
    return changes or [each for each in known.values() if isinstance(each, Change)]


def stress(
    policy: PolicySource,
    *,
    changes: ChangesSource = None,
    tolerance: float = 0.2,
    failure: FailureSource = None,
    cross: str | Sequence[str] | None = None,
    **options: Unpack[TrialOptions],
) -> StressResult:
    """Turn up delay, noise, mass and so on, each until the policy breaks.

    Args:
        policy: Any agent, or a list of them to compare.
        changes: Names such as `mass`, ranges such as `mass=1:2`, one part as in `mass.torso`, or
            an argument of the environment with its range. By default, all that the environment
            allows.
        tolerance: A policy breaks when its readout loses more than this share of its own size.
        failure: What counts as a failed episode, in telling how it then fails.
        cross: Two changes to vary together, as a map.
        **options: The environment, as for `Trial.of`. `seeds` are the most for any one size, by
            default 256. More than that also lengthen the search in proportion.

    Example:
        >>> result = stress("hand-coded", changes="action-gain=0:1", seeds=8)
        >>> 0 < result.changes[0].breaks_at < 1
        True
    """
    sources, asked, crossed = listed(policy), entries_of(changes), entries_of(cross)
    check_count("The number of policies", len(sources), 1, MOST_POLICIES)
    if options.get("seeds") is None and options.get("observations") is None:
        options["seeds"] = MOST_SEEDS
    shared, agents = prepare_agents(sources, options)
    shared, users = users_criterion(shared, failure)
    _check(shared, tolerance, crossed)
    masked = is_masked(*agents)
    # Before any episode is run, so that a mistyped name costs nothing.
    _picked(shared, catalogue(shared, masked=masked), asked, crossed)

    limits, maps, unchanged, notes, steps = list[Limit](), {}, {}, list[str](), 0
    spreads: dict[int, Float[np.ndarray, " value"]] = {}
    for agent, name in zip(agents, distinct([each.info.name for each in agents]), strict=True):
        trial = shared.sensed_by(agent)
        arm = Arm(agent, seeds=trial.seeds[:DEFAULT_SEEDS], name=name)
        plain, sample = play_sampled(arm, trial, SAMPLED_STATES, SAMPLED_BYTES)
        # Policies that share an environment are tried at the same sizes.
        known = catalogue(trial, spreads.setdefault(id(trial.env), _spread(sample)), masked)
        runs = Runs(agent, trial, plain, tolerance)
        found = _searched(runs, _picked(trial, known, asked, crossed))
        if crossed:
            maps[name] = _crossed(runs, *found[:2])
        found.sort(key=lambda sides: sides[0].rank())
        limits += [_limit(name, sides, users, sample) for sides in found]
        # The curves stand on all the unchanged episodes, which the search may have added to.
        unchanged[name] = runs.played[Point()].readouts[trial.judged_on]
        notes += [*trial.env.notes, *runs.env.notes, *runs.unfinished(name)]
        steps += runs.steps
    skipped = {} if asked or crossed else {k: w for k, w in known.items() if isinstance(w, str)}
    run = describe_run(agents, shared, notes, tolerance=tolerance, changes=asked, cross=crossed)
    judged = shared.judged_on, shared.direction() or 1, tolerance
    return StressResult(run, shared.env.name, *judged, unchanged, limits, skipped, maps, steps)
