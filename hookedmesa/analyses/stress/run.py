"""`stress` from top to bottom: run unchanged, turn each change up, and look into what breaks."""

import math
from collections.abc import Sequence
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
from hookedmesa.analyses.failures.modes import Modes, signals_for, whole_table
from hookedmesa.analyses.stress.changes import (
    Change,
    ChangesSource,
    catalogue,
    chosen,
    entries_of,
)
from hookedmesa.analyses.stress.result import Direction, Limit, StressResult
from hookedmesa.analyses.stress.search import Carriers, Point, Runs, Side, together
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.endings import play
from hookedmesa.episodes.trial import DEFAULT_SEEDS, Trial, TrialOptions, prepare_agents
from hookedmesa.episodes.watchers import StepSample
from hookedmesa.errors import InputError, check_count, option
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.intervention import Agent, members
from hookedmesa.policy.controllers import Controller
from hookedmesa.policy.names import distinct
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import leaves

MOST_POLICIES, MOST_SEEDS = 16, 256
# Intervals are narrowed until a policy's runs have taken so many steps for each change, with the
# default seeds, in a simulator whose step takes about so long.
STEPS_FOR_A_CHANGE, FEWEST_STEPS, STEP_SECONDS = 90_000, 300_000, 1e-4
SAMPLED_STATES, SAMPLED_BYTES = 2000, 2**26
MAP_SEEDS, MAP_SIZES = 8, 7


def _spread(steps: Sequence[Step]) -> Float[np.ndarray, " value"]:
    rows = [np.hstack([part.flatten(1).cpu().numpy() for part in leaves(s.obs)]) for s in steps]
    return np.asarray(np.nan_to_num(np.vstack(rows).astype(np.float32).std(axis=0)), float)


def _is_masked(agent: Agent) -> bool:
    return any(
        m.needs_masks if isinstance(m, Controller) else m.head.masked for m in members(agent)
    )


def _nearness(side: Side) -> tuple[float, float]:
    """The weakest first: by its size against an ordinary mismatch, and then by its loss."""
    if side.breaks_at is None:
        return math.inf, 0.0
    loss = side.runs.loss(side.point(side.bracket()[1])).value
    distance = side.change.distance(side.breaks_at)
    if side.change.is_whole and loss > side.runs.allowed:
        # One step of delay may be far more than it takes.
        distance = max(distance - 1 + side.runs.allowed / loss, 0)
    return distance / side.change.ordinary, -loss


def _rank(side: Side) -> tuple[bool, float, float]:
    """A break that may be chance comes after every clear one."""
    return math.isinf(side.interval[1]), *_nearness(side)


def _searched(runs: Runs, changes: Sequence[Change]) -> list[tuple[list[Side], Carriers | None]]:
    """For each change its sides, the weakest first, and what carries that one's break."""
    trial, sides = runs.trial, [[Side(runs, c, sizes) for sizes in c.ladders()] for c in changes]
    every = [side for own in sides for side in own]
    steps: float = max(STEPS_FOR_A_CHANGE * len(changes), FEWEST_STEPS)
    steps *= max(1, len(trial.seeds) / MOST_SEEDS)
    runs.finish(together([side.locate() for side in every]))
    runs.finish(together([side.narrow(1, 8, 1.1 * steps) for side in every]))
    weakest = [min(own, key=_nearness) for own in sides]
    broken = [side for side in weakest if side.breaks_at is not None]
    carriers = runs.finish(together([side.carriers() for side in broken]))
    carried = dict(zip(broken, carriers, strict=True))
    # Each interval now has its ends, and what follows only narrows it.
    steps *= STEP_SECONDS / max(trial.env.stepping.seconds, STEP_SECONDS)
    for times, gap in ((1, 4), (2, 4), (2, 2), (4, 1), (len(trial.seeds), 1)):
        narrowed = every if gap > 2 else weakest
        runs.finish(together([side.narrow(times, gap, steps) for side in narrowed]))
    ordered = [sorted(own, key=_rank) for own in sides]
    # More seeds may have shown another side to be weaker, or a break that was not seen before.
    late = [own[0] for own in ordered if own[0].breaks_at is not None and own[0] not in carried]
    carriers = runs.finish(together([side.carriers() for side in late]))
    carried |= dict(zip(late, carriers, strict=True))
    return [(own, None if own[0].breaks_at is None else carried[own[0]]) for own in ordered]


def _direction(side: Side) -> Direction:
    runs, rows = side.runs, []
    way, unchanged = runs.trial.direction() or 1, runs.scores(Point()).mean()
    for rung in sorted(side.tried):
        point = side.point(rung)
        loss, row = runs.loss(point), {"size": side.sizes[rung], "seeds": runs.depth(point)}
        ends = sorted(way * (unchanged - end) for end in (loss.low, loss.high))
        row |= {"mean": way * (unchanged - loss.value), "mean_low": ends[0], "mean_high": ends[1]}
        rows.append(row | loss.columns("loss") | {"breaks": runs.breaks(point)})
    is_idle = all(runs.is_unchanged(side.point(rung)) for rung in side.tried)
    return Direction(side.breaks_at, side.interval, side.sizes[-1], pd.DataFrame(rows), is_idle)


def _modes(side: Side, criterion: Criterion, sample: Sequence[Step]) -> Modes:
    """The endings at the break are held against the states of unchanged episodes."""
    runs = side.runs
    endings = runs.played[side.point(side.broken)]
    signals = signals_for(runs.agent, runs.trial, endings)
    states = np.vstack([whole_table(signals, step) for step in sample])
    owners = np.concatenate([step.rows.cpu().numpy() for step in sample]) % len(endings)
    return Modes.of(endings, criterion, runs.trial, signals, states, owners)


def _map_sizes(sides: Sequence[Side]) -> list[float]:
    """Evenly from no change to half as far again as each breaking point."""
    change, sizes = sides[0].change, set[float]()
    for side in sides:
        distances = np.array([change.distance(size) for size in side.sizes])
        reach = distances[-1] if side.breaks_at is None else 1.5 * change.distance(side.breaks_at)
        reach = max(reach, 2) if change.is_whole else reach
        for distance in np.linspace(0, reach, (MAP_SIZES - 1) // len(sides) + 1)[1:]:
            sizes.add(side.sizes[int(np.abs(distances - distance).argmin())])
    return sorted({*sizes, float(np.clip(change.unchanged, *change.ends))})


def _crossed(runs: Runs, first: Sequence[Side], second: Sequence[Side]) -> pd.DataFrame:
    a, b = first[0].change, second[0].change
    grid = {
        (x, y): Point((a.at(x), b.at(y))) for x, y in product(*map(_map_sizes, (first, second)))
    }
    runs.run(dict.fromkeys(grid.values(), max(MAP_SEEDS, runs.few)))
    rows = [
        {a.label: x, b.label: y, "seeds": runs.depth(point)}
        | runs.loss(point).columns("loss")
        | {"breaks": runs.breaks(point)}
        for (x, y), point in grid.items()
    ]
    return pd.DataFrame(rows)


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
    masked = any(map(_is_masked, agents))
    # Before any episode is run, so that a mistyped name costs nothing.
    _picked(shared, catalogue(shared, masked=masked), asked, crossed)

    limits, maps, unchanged, notes, steps = list[Limit](), {}, {}, list[str](), 0
    spreads: dict[int, Float[np.ndarray, " value"]] = {}
    for agent, name in zip(agents, distinct([each.info.name for each in agents]), strict=True):
        trial = shared.sensed_by(agent)
        log = StepSample(SAMPLED_BYTES, SAMPLED_STATES)
        log.keeps_infos = True
        [plain] = play(
            [Arm(agent, seeds=trial.seeds[:DEFAULT_SEEDS], name=name)],
            trial,
            f"Running {name}",
            sees_last=True,
            watchers=[log],
        )
        sample = [entry.step for entry in log.entries]
        # Policies that share an environment are tried at the same sizes.
        known = catalogue(trial, spreads.setdefault(id(trial.env), _spread(sample)), masked)
        runs = Runs(agent, trial, plain, tolerance)
        found = _searched(runs, _picked(trial, known, asked, crossed))
        if crossed:
            maps[name] = _crossed(runs, found[0][0], found[1][0])
        for sides, carriers in sorted(found, key=lambda own: _rank(own[0][0])):
            modes, side = None, sides[0]
            if side.breaks_at is not None:
                broken = runs.played[side.point(side.broken)]
                criterion = users or criterion_for(trial, [plain, broken])
                modes = _modes(side, criterion, sample) if criterion else None
            before = float(modes.criterion.failed(plain).mean()) if modes else None
            size = None if side.breaks_at is None else side.sizes[side.broken]
            directions = list(map(_direction, sides))
            limits.append(Limit(name, side.change, directions, carriers, modes, size, before))
        unchanged[name] = plain.readouts[trial.judged_on]
        notes += [*trial.env.notes, *runs.env.notes, *runs.unfinished(name)]
        steps += runs.steps
    skipped = {
        k: why for k, why in known.items() if isinstance(why, str) and not (asked or crossed)
    }
    run = describe_run(agents, shared, notes, tolerance=tolerance, changes=asked, cross=crossed)
    judged = shared.judged_on, shared.direction() or 1, tolerance
    return StressResult(run, shared.env.name, *judged, unchanged, limits, skipped, maps, steps)
