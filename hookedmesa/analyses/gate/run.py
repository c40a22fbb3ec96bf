"""`gate` from top to bottom: add seeds until the call is clear, and explain a fail."""

import copy
import math
from dataclasses import replace
from itertools import islice, pairwise
from typing import Any, Unpack

import numpy as np
import pandas as pd
import torch
from gymnasium import spaces

from hookedmesa.analyses.common import describe_run
from hookedmesa.analyses.diff.comparison import DiffPlan
from hookedmesa.analyses.diff.result import DiffResult
from hookedmesa.analyses.diff.run import diff_pair
from hookedmesa.analyses.failures.criteria import (
    Criterion,
    Failed,
    FailureSource,
    criterion_for,
    users_criterion,
)
from hookedmesa.analyses.failures.modes import Modes, play_sampled
from hookedmesa.analyses.gate.result import GateResult
from hookedmesa.analyses.pairs import Pair, prepare_pair
from hookedmesa.analyses.rates import failure_columns, share_of
from hookedmesa.analyses.stress.changes import is_masked
from hookedmesa.analyses.watch.replays import each_alone, typical_replays
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.endings import Endings, play
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import MAX_SEEDS, Trial, TrialOptions, seeds_from
from hookedmesa.errors import InputError, check_count, option
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.intervention import Agent
from hookedmesa.policy.controllers import Actions, Controller, Episodic
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.step import Step
from hookedmesa.reports.document import amounts, listing, percent
from hookedmesa.stats.betting import ENOUGH_SEEDS, Margin
from hookedmesa.stats.ratios import Sample

DEFAULT_BUDGET, GROWTH = 4000, 1.5
RANDOM_SEEDS, SEEDS_FOR_MODES, STATES_FOR_MODES, BYTES_FOR_MODES = 16, 64, 4096, 2**27


class _AtRandom(Controller):
    info, can_sample = PolicyInfo("random actions", "controller"), True

    def __init__(self, masked: bool) -> None:
        self.needs_masks = masked

    def act(self, step: Step, batch: Episodic) -> Actions:
        if not batch.kept:
            batch.kept[0] = copy.deepcopy(batch.action_space)
            batch.kept[0].seed(int(step.seeds[0]))
        space, masks = batch.kept[0], list[Any]([None] * len(step.rows))
        is_choice = isinstance(space, spaces.Discrete)
        if step.mask is not None and not isinstance(space, spaces.MultiBinary):
            masks = list(step.mask.to("cpu", torch.int8).numpy())
            if not is_choice:
                masks = [tuple(np.split(own, space.nvec.cumsum()[:-1])) for own in masks]
        drawn = torch.from_numpy(np.array([space.sample(mask) for mask in masks]))
        return (drawn if is_choice else drawn.reshape(len(drawn), -1)).to(step.rows.device)


def looks_from(first: int, most: int) -> list[int]:
    """How many seeds there are at each look."""
    return [most] if first >= most else [first, *looks_from(int(GROWTH * first), most)]


def crash_score(trial: Trial, sign: int, old: Sample, masked: bool = False) -> float:
    """The worst of random actions, or the loss of all the old policy's size if that is worse."""
    few = replace(trial.on(trial.seeds[:RANDOM_SEEDS]), jobs=1, dask=None, notes=[])
    [random] = sweep(_AtRandom(masked), [[]], few, tolerant=True, label="Acting at random")
    return float(np.nanmin([*sign * random[trial.judged_on], old.mean() - abs(old.mean())]))


def play_for_modes(
    agent: Agent, trial: Trial, criterion: Criterion | None
) -> tuple[Endings, Modes | None]:
    """There are no modes if nothing tells failures apart."""
    trial = trial.sensed_by(agent)
    endings, steps = play_sampled(Arm(agent), trial, STATES_FOR_MODES, BYTES_FOR_MODES)
    criterion = criterion.revised(endings) if criterion else criterion_for(trial, [endings])
    return endings, Modes.sampled(agent, trial, endings, criterion, steps) if criterion else None


def _verdict(margin: Margin, names: tuple[str, str], readout: str) -> str:
    (new, old), loss, call = names, margin.loss, margin.call
    apart, low, high, allowed = amounts(abs(loss.value), loss.low, loss.high, margin.allowed)
    if margin.allowed > margin.least:
        allowed += f" ({percent(margin.tolerance)})"
    over = f"on {readout} over {len(margin.new):,} seeds"
    said = f"{new} is {apart} {'worse' if loss.value > 0 else 'better'} than {old} {over}"
    if margin.is_never_worse and loss.value >= 0:
        said = f"{new} scores as {old} does {over}"
    if call == "fail":
        return f"Failed: {said}. It loses at least {low}, and {allowed} is allowed."
    if call == "pass" and margin.is_never_worse:
        return f"Passed: {said}, and is worse on none of them."
    if call == "pass":
        most = f"It loses at most {high}, and {allowed} is allowed."
        return f"Passed: {said}. {most if loss.high > 0 else 'The gain is not chance.'}"
    advice = f"A larger {option('budget', 'N')} may settle it."
    if margin.allowed <= margin.old.std() / 50:
        advice += f" So may {option('margin', 'X')}, which allows a loss in the readout's units."
    reach = f"Its loss may be from {low} to {high}, and {allowed} is allowed."
    return f"Undecided: {said}. {reach} {advice}"


def _diff(pair: Pair[Agent], trial: Trial, criterion: Criterion | None) -> DiffResult | None:
    """None unless it sees the gap too. It has fewer seeds, and may meet no rare crash."""
    try:
        found = diff_pair(pair, trial, DiffPlan(criterion=criterion))
    except InputError as error:
        trial.notes.append(f"The loss could not be explained. {error}")
        return None
    return found if found.call != "no-gap" and found.better == 1 else None


def _how_it_fails(
    pair: Pair[Agent], trial: Trial, criterion: Criterion, failed: list[Failed]
) -> str:
    seeds, (new, old) = np.array(trial.seeds), pair.names
    again = [*seeds[failed[0]][:SEEDS_FOR_MODES], *seeds[~failed[0]][:SEEDS_FOR_MODES]]
    _, modes = play_for_modes(pair.sides[0], trial.on(map(int, again)), criterion)
    rates = f"{share_of(failed[0])} of episodes ({old} in {share_of(failed[1])})"
    return f" {new} {criterion.verb} in {rates}{modes.how() if modes else ''}."


def check_shares(tolerance: float, error_rate: float) -> None:
    if not 0 <= tolerance <= 1:
        raise InputError(f"{option('tolerance')} is a share, such as 0.05, not {tolerance:g}.")
    if not 0 < error_rate < 0.5:
        raise InputError(f"{option('error_rate')} lies between 0 and 0.5, not at {error_rate:g}.")


def direction_of(trial: Trial) -> int:
    if sign := trial.direction():
        return sign
    ways = " or ".join(option("better", way) for way in ("higher", "lower"))
    raise InputError(f"Say which way {trial.judged_on} is better, with {ways}.")


def gate(
    new: PolicySource,
    old: PolicySource,
    *,
    tolerance: float = 0.05,
    margin: float = 0.0,
    error_rate: float = 0.05,
    worst: float | None = None,
    budget: int | None = None,
    explain: bool = True,
    failure: FailureSource = None,
    names: tuple[str, str] | None = None,
    **options: Unpack[TrialOptions],
) -> GateResult:
    """Add seeds until it is clear whether a new policy is worse than an old one by too much.

    An episode that cannot be scored, as after an action of NaN, is an `InputError`.

    Args:
        new: Whatever `evaluate` takes.
        old: Likewise.
        tolerance: The loss that is allowed, as a share of the size of the old policy's mean.
        margin: A loss that is allowed in any case, in the readout's units, for a mean near 0.
        error_rate: The chance of passing a policy that loses more, and that of failing one that
            loses less, over all the looks at the seeds.
        worst: The worst that an episode can score. By default, the worst of random actions.
        budget: The most episodes to run for the call, two for each seed. By default 4,000.
        explain: Whether a fail is followed by a `diff`.
        failure: What counts as one, as for `evaluate`. It has no say in the call.
        names: What to call the new policy and the old one.
        **options: The environment and the first seeds, as for `Trial.of`.

    Example:
        >>> gate(lambda obs: 0, lambda obs: int(obs[3] > 0), env="CartPole-v1", explain=False).call
        'fail'
    """
    if options.get("observations") is not None:
        raise InputError(f"A gate needs {option('env')}: a recording shows no behaviour.")
    check_shares(tolerance, error_rate)
    if not 0 <= margin < math.inf or not math.isfinite(worst or 0):
        raise InputError(f"{option('margin')} is 0 or more, and it and {option('worst')} finite.")
    pair = Pair.of(new, old, names)
    pair = replace(pair, names=("new", "old")) if pair.names == ("policy A", "policy B") else pair
    first, pair = prepare_pair(pair, options, needs_sites=False)
    first, criterion = users_criterion(first, failure)
    sign, readout, seeds = direction_of(first), first.judged_on, first.seeds
    budget = max(DEFAULT_BUDGET, 2 * len(seeds)) if budget is None else budget
    check_count("The budget of episodes", budget, 2 * len(seeds), 2 * MAX_SEEDS)

    arms = [Arm(side, name=name) for side, name in zip(pair.sides, pair.names, strict=True)]
    seeds = [*seeds, *islice(seeds_from(max(seeds) + 1, set(seeds)), budget // 2 - len(seeds))]
    crash, looks = None if worst is None else sign * worst, []
    for start, stop in pairwise([0, *looks_from(len(first.seeds), len(seeds))]):
        looks.append(play(arms, first.on(seeds[start:stop]), f"Running both, up to {stop:,} seeds"))
        played = [Endings.joined(own) for own in zip(*looks, strict=True)]
        ours, theirs = (sign * own.readouts[readout].astype(float) for own in played)
        crash = crash_score(first, sign, theirs, is_masked(*pair.sides)) if crash is None else crash
        test = Margin(ours, theirs, tolerance, margin, crash, error_rate)
        if test.call != "undecided":
            break

    trial, opening = first.on(played[0].seeds.tolist()), _verdict(test, pair.names, readout)
    criterion = criterion or criterion_for(trial, played)
    failed = [criterion.failed(own) for own in played] if criterion else []
    explanation = None
    if test.call == "fail":
        hardest = np.argsort(ours - theirs, kind="stable")[: min(3, (ours < theirs).sum())]
        explanation = _diff(pair, replace(first, readout=readout), criterion) if explain else None
        if criterion and not explanation and failed[0].sum() > failed[1].sum():
            opening += _how_it_fails(pair, trial, criterion, failed)
        opening += f" It loses most on seeds {listing([trial.seeds[n] for n in hardest])}."
    method = f"The chance of a wrong pass, or of a wrong fail, is at most {100 * error_rate:.2g}%."
    if len(ours) < ENOUGH_SEEDS:
        method += f" That allows for unseen crashes that score {amounts(sign * test.crash)[0]}."
    else:
        method += " That leaves out crashes too rare to have turned up."

    scores, sides = [own.readouts[readout] for own in played], ("new", "old")
    cells = pd.DataFrame({"side": sides, "policy": pair.names, "mean": np.mean(scores, axis=1)})
    rates = [failure_columns(own) for own in failed or (None, None)]
    episodes = [
        pd.DataFrame({"side": side, "seed": trial.seeds} | own.readouts)
        for side, own in zip(sides, played, strict=True)
    ]
    settings = {"tolerance": tolerance, "margin": margin, "error_rate": error_rate}
    alone = typical_replays(
        trial, each_alone(pair.sides, pair.names, trial.seeds, scores), criterion
    )
    return GateResult(
        describe_run(pair.sides, trial, (), (), **settings, worst=sign * test.crash, budget=budget),
        test.call,
        opening,
        method,
        readout,
        test.loss,
        test.allowed,
        cells.join(pd.DataFrame(rates, dtype=float)),
        pd.concat(episodes, ignore_index=True),
        criterion,
        explanation,
        explanation.replays if explanation else alone,
    )
