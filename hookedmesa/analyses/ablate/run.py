"""Running the ablations."""

from collections.abc import Sequence
from typing import Unpack

import numpy as np
import pandas as pd

from hookedmesa.analyses.ablate.result import AblationResult, Ablations
from hookedmesa.analyses.ablate.targets import Ablation, Targets
from hookedmesa.analyses.channels import METHODS
from hookedmesa.analyses.common import describe_run, listed
from hookedmesa.analyses.directions import DirectionSource
from hookedmesa.analyses.effects import tested_columns
from hookedmesa.analyses.several import joined_runs
from hookedmesa.analyses.watch.playback import ShownAgent
from hookedmesa.analyses.watch.replays import Replays, Scores, by_seed, each_alone, edited_replays
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial, TrialOptions, prepare
from hookedmesa.errors import InputError, check_count, option, unknown_name
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.edits import Replace
from hookedmesa.interventions.intervention import Intervened
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.names import distinct
from hookedmesa.policy.sites import OBSERVATION
from hookedmesa.stats.bootstrap import mean_with_interval
from hookedmesa.stats.ratios import Estimate

DEFAULT_CONTROLS = 19
MAX_CONTROLS = 199
MAX_TARGETS = 4096
Units = Sequence[int | Sequence[int]]


def _chosen(
    targets: Targets, units: Units | None, directions: Sequence[DirectionSource], top: int | None
) -> list[Ablation]:
    if units is None and not directions:
        if top is None and len(targets.every) > MAX_TARGETS:
            raise InputError(
                f"There are {len(targets.every):,} things to ablate, and the limit is "
                f"{MAX_TARGETS:,}. Pass {option('units')} or {option('top', 'N')}."
            )
        return targets.each()
    count = len(directions) + (0 if units is None else len(units))
    check_count("The number of things to ablate", count, 1, MAX_TARGETS)
    sets = {each.name: each for each in map(targets.units, () if units is None else units)}
    found = [targets.find(source) for source in directions]
    names = distinct([name for name, _ in found])
    return [*sets.values(), *map(targets.subspace, names, (basis for _, basis in found))]


def _control_columns(own: Scores, controls: Sequence[Scores]) -> dict[str, float]:
    """From changes by seed. `excess` is the effect less the controls' mean effect. A control
    under which an episode fails counts as large, and has no effect to average."""
    ran = np.isfinite(own)
    sound = np.array([each[ran] for each in controls if np.isfinite(each[ran]).all()])
    if ran.sum() < 2 or not len(sound):
        return {}
    effects = sound.mean(axis=1)
    smaller = np.abs(effects) < abs(own[ran].mean()) * (1 - 1e-6)
    return {
        "controls": len(controls),
        "controls_as_large": len(controls) - int(smaller.sum()),
        "control_effect": float(effects.mean()),
        "control_lowest": float(effects.min()),
        "control_highest": float(effects.max()),
    } | Estimate(*mean_with_interval(own[ran] - sound.mean(axis=0))).columns("excess")


def _replays(
    policy: HookedMesaPolicy, ablation: Ablation, trial: Trial, before: Scores, after: Scores
) -> list[Replays]:
    change, ablated = after - before, Intervened(policy, ablation.arm, f"without {ablation.name}")
    if not np.isfinite(change).all():
        return []
    players = each_alone([policy], ["unedited"], trial.seeds, [before])
    role = f"The ablation with the largest effect, at {ablation.arm[0].site}."
    players.append(ShownAgent(ablated, role, by_seed(trial.seeds, after), 0))
    units = {e.site: e.edit.units or () for e in ablation.arm if isinstance(e.edit, Replace)}
    clarity = change * np.sign(change.mean())
    return edited_replays(trial, players, clarity, "this ablation changes most", units)


def _run(
    targets: Targets, ablations: Sequence[Ablation], trial: Trial, top: int, controls: int
) -> AblationResult:
    policy, finder, readout = targets.policy, targets.finder, trial.judged_on
    scored = zip(targets.attributions(ablations, top), ablations, strict=True)
    ranked = sorted(scored, key=lambda each: -each[0])
    chosen = [ablation for _, ablation in ranked[:top]]
    drawn = [targets.controls(each, controls) if controls else [] for each in chosen]
    random = {control.name: control.arm for own in drawn for control in own}
    if len(random) > MAX_TARGETS:
        raise InputError(
            f"These need {len(random):,} random controls, and the limit is {MAX_TARGETS:,}. Lower "
            f"{option('controls', 'N')} or {option('top', 'N')}."
        )
    arms = [*(each.arm for each in chosen), *random.values()]
    [unedited] = sweep(policy, [[]], trial, label=f"Running {policy.info.name}")
    runs = sweep(policy, arms, trial, tolerant=True, label="Ablating")
    changes = [run[readout] - unedited[readout] for run in runs]
    by_chance = dict(zip(random, changes[len(chosen) :], strict=True))

    rows: list[dict[str, object]] = []
    for place, (attribution, (name, arm, members, _)) in enumerate(ranked):
        row: dict[str, object] = {"layer": arm[0].site, "target": name, "method": targets.method}
        row |= {"readout": readout, "attribution": attribution, "attribution_rank": place + 1}
        if place < top:
            row |= tested_columns(runs[place], unedited, trial, among=len(chosen))
            row |= _control_columns(changes[place], [by_chance[c.name] for c in drawn[place]])
        if any(targets.every.values()):
            row["name"] = targets.every.get(members[0]) if len(members) == 1 else None
        rows.append(row)
    table = pd.DataFrame(rows).sort_values("effect", key=abs, ascending=False, kind="stable")
    has_means = targets.of_channels and targets.method == "mean"
    described = describe_run(
        finder.policies,
        trial,
        targets.channels.unusual_readings() if has_means else (),
        finder.files,
        layer=OBSERVATION if targets.of_channels else targets.site.name,
        method=targets.method,
        readout=readout,
        fit_seed_start=finder.trial.seeds[0],
    )
    largest = int(table.index[0])
    replays = _replays(policy, chosen[largest], trial, unedited[readout], runs[largest][readout])
    mean = float(np.nanmean(unedited[readout]))
    return AblationResult(described, table.reset_index(drop=True), mean, replays)


def ablate(
    policy: PolicySource | list[PolicySource],
    *,
    layer: str | None = None,
    units: Units | None = None,
    directions: Sequence[DirectionSource] = (),
    channels: bool = False,
    method: str = "mean",
    top: int | None = None,
    controls: int = DEFAULT_CONTROLS,
    against: PolicySource = None,
    **options: Unpack[TrialOptions],
) -> AblationResult | Ablations:
    """Ablate each unit, set of units or direction of a layer in turn, over whole episodes.

    Args:
        policy: A bundled name, a file or a policy; or a list of them, each ablated on its own.
        layer: Any site of the actor. By default, the last hidden layer.
        units: Each a number, or a set that is ablated together. By default, each unit.
        directions: As `steer` takes them.
        channels: Whether to ablate the observation's channels instead.
        method: `zero`, `mean` or `resample`. Those values come from other seeds.
        top: Run only this many targets: those that move the action most on sampled states.
        controls: How many random sets, or random subspaces, of the same size are run beside each
            of `units` and `directions`.
        against: A second policy, for directions in which the two differ.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> len(ablate("small-reward", units=[0, [1, 2]], seeds=4).to_frame())
        2
    """
    if method not in METHODS:
        raise unknown_name("method", method, METHODS)
    if top is not None:
        check_count("top", top, 1, MAX_TARGETS)
    check_count("The number of controls", controls, 0, MAX_CONTROLS)
    directions = [directions] if isinstance(directions, str) else list(directions)
    sources, plans = listed(policy), list[tuple[Targets, Trial]]()
    is_chosen = units is not None or bool(directions)
    # A recording scores agreement with the first of its policies, so each needs its own.
    for group in [sources] if options.get("observations") is None else [[s] for s in sources]:
        trial, policies = prepare(group, options)
        trial, fitting = trial.held_out()
        trial.require_interval()
        plans += [(Targets(p, layer, channels, method, fitting, against), trial) for p in policies]
    results = []
    while plans:
        # Each holds its policy's states once it has run, so it is let go.
        targets, trial = plans.pop(0)
        ablations = _chosen(targets, units, directions, top)
        count = controls if is_chosen else 0
        results.append(_run(targets, ablations, trial, top or len(ablations), count))
    return results[0] if len(results) == 1 else Ablations(joined_runs(results), tuple(results))
