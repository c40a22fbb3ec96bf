"""What can be ablated, random controls of the same size, and running them."""

import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from hookedmesa.analyses.ablate.result import DEEDS, AblationResult, Ablations
from hookedmesa.analyses.attention import attention_pictures
from hookedmesa.analyses.channels import METHODS, Channels, stand_in
from hookedmesa.analyses.common import action_scales, joined_runs, listed, site_to_edit
from hookedmesa.analyses.directions import Directions, DirectionSource, listed_directions
from hookedmesa.analyses.effects import Edited, Experiment
from hookedmesa.analyses.watch.picks import Scores
from hookedmesa.analyses.watch.replays import Replays
from hookedmesa.directions.basis import Basis
from hookedmesa.episodes.states import centred
from hookedmesa.episodes.trial import Trial, TrialOptions, prepare
from hookedmesa.errors import InputError, NotFiniteError, check_count, option, unknown_name
from hookedmesa.formats.sources import PolicySource
from hookedmesa.interventions.donors import Constant, Resample
from hookedmesa.interventions.edits import Replace, ReplaceSubspace
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.names import distinct
from hookedmesa.policy.sites import OBSERVATION
from hookedmesa.reports.document import listing
from hookedmesa.stats.bootstrap import mean_with_interval
from hookedmesa.stats.ratios import Estimate

MAX_CONTROLS, MAX_TARGETS, WATCHED = 199, 4096, 3
# Of the states on which targets are ranked.
FEWEST_STATES, MOST_STATES = 128, 1024
Units = Sequence[int | Sequence[int]]


class Ablation(NamedTuple):
    """It removes `members`, which are units or channels; or else a subspace of this `rank`."""

    name: str
    arm: list[Intervention]
    members: Sequence[int | str] = ()
    rank: int = 0


def random_sets(own: Sequence[int], pool: Sequence[int], count: int) -> list[list[int]]:
    """Up to `count` different ones as large as `own`, from the rest of `pool` as far as it goes."""
    taken, random, found = set(own), np.random.default_rng(0), list[list[int]]()
    # A narrow layer has fewer sets than are asked for, and a whole layer has none.
    for _ in range(20 * count if len(own) < len(pool) else 0):
        others_first = sorted(random.permutation(pool).tolist(), key=taken.__contains__)
        members = sorted(others_first[: len(own)])
        if members not in found:
            found.append(members)
        if len(found) == count:
            break
    return found


class Targets:
    """The units and directions of one site of a policy, or the channels of its observation.

    What replaces them comes from its episodes on `fitting`.
    """

    def __init__(
        self,
        policy: HookedMesaPolicy,
        layer: str | None,
        channels: bool,
        method: str,
        fitting: Trial,
        against: PolicySource = None,
    ) -> None:
        self.policy, self.method = policy, method
        self.of_channels = channels or layer == OBSERVATION
        if self.of_channels and layer not in (None, OBSERVATION):
            raise InputError(f"Pass {option('channels')} or {option('layer')}, not both.")
        widest = max(map(policy.site, policy.input_sites(OBSERVATION)), key=lambda site: site.size)
        self.site = widest if self.of_channels else site_to_edit(policy, layer)
        self.finder = Directions(policy, self.site, fitting, against)
        self._noun = "channel" if self.of_channels else self.site.unit_name
        self._donors = dict[str, Constant | Resample]()

    @cached_property
    def channels(self) -> Channels:
        return Channels(self.finder.states.obs, self.policy, self.finder.trial.env.channel_names)

    @cached_property
    def every(self) -> dict[int | str, str | None]:
        """Each unit or channel, with its name if it has one."""
        return self.channels.each() if self.of_channels else dict.fromkeys(range(self.site.units))

    @cached_property
    def _site_donor(self) -> Constant | Resample:
        return stand_in(self.finder.values, self.method, self.finder.is_discrete)

    @cached_property
    def _alive(self) -> list[int]:
        """The units or channels that this method changes. A dead one is no control."""

        def changes(values: Shaped[Tensor, "state ..."]) -> Bool[Tensor, "..."]:
            return (values != (0 if self.method == "zero" else values[0])).any(dim=0)

        if not self.of_channels:
            by_place = self.site.by_unit(changes(self.finder.values)[None])[0]
            return by_place.any(dim=0).nonzero()[:, 0].tolist()
        changed = {key: changes(seen).cpu() for key, seen in self.channels.seen.items()}
        masks = {n: self.channels.select([n])[1] for n in self.every if isinstance(n, int)}
        return [n for n, own in masks.items() if any(changed[k][m].any() for k, m in own.items())]

    def _channel_donor(self, key: str) -> Constant | Resample:
        """One for each array, since arms that share a donor are run together."""
        if key not in self._donors:
            values = self.channels.as_site(key, self.channels.seen[key]).to(self.policy.device)
            self._donors[key] = stand_in(values, self.method, self.channels.is_discrete(key))
        return self._donors[key]

    def method_for(self, members: Sequence[int | str]) -> str:
        """Discrete values have no mean, and are held at their `mode`."""
        is_discrete = self.finder.is_discrete
        if self.of_channels and members:
            is_discrete = all(map(self.channels.is_discrete, self.channels.select(members)[1]))
        return "mode" if is_discrete and self.method == "mean" else self.method

    def _of_members(self, members: Sequence[int | str]) -> Ablation:
        name = f"{self._noun}{'s' if members[1:] else ''} {'+'.join(map(str, members))}"
        if not self.of_channels:
            edit = Replace(list(map(int, members)))
            return Ablation(name, [Intervention(self.site.name, edit, self._site_donor)], members)
        found = self.channels
        arm = [
            Intervention(found.site(key).name, found.edit(key, mask), self._channel_donor(key))
            for key, mask in found.select(members)[1].items()
        ]
        return Ablation(name, arm, members)

    def units(self, units: int | Sequence[int]) -> Ablation:
        """One unit or channel, or a set of them."""
        given = list(units) if isinstance(units, Iterable) else [units]
        try:
            members = sorted(set(map(operator.index, given)))
        except TypeError:
            raise InputError(f"A {self._noun} is a whole number, unlike {units!r}.") from None
        if not members:
            raise InputError(f"A set of {self._noun}s is empty.")
        for unit in () if self.of_channels else members:
            check_count("The index of a unit", unit, 0, self.site.units - 1)
        return self._of_members(members)

    def find(self, source: DirectionSource) -> tuple[str, Basis]:
        if self.of_channels and len(known := self.policy.input_sites(OBSERVATION)) > 1:
            raise InputError(f"Name one key's site with {option('layer')}: {', '.join(known)}.")
        return self.finder.find(source)

    def subspace(self, name: str, basis: Basis) -> Ablation:
        arm = [Intervention(self.site.name, ReplaceSubspace(basis), self._site_donor)]
        return Ablation(name, arm, rank=basis.rank)

    def chosen(self, units: Units | None, directions: Sequence[DirectionSource]) -> list[Ablation]:
        """By default, each named group of channels, or else each unit or channel alone."""
        if units is None and not directions:
            groups = self.finder.trial.env.groups if self.of_channels else {}
            named = {f"the channels of {n}": g.channels for n, g in groups.items() if g.channels}
            whole = [self._of_members(own)._replace(name=name) for name, own in named.items()]
            return whole or [self._of_members([member]) for member in self.every]
        sets = {each.name: each for each in map(self.units, () if units is None else units)}
        found = [self.find(source) for source in directions]
        names = distinct([name for name, _ in found])
        return [*sets.values(), *map(self.subspace, names, (basis for _, basis in found))]

    def controls(self, ablation: Ablation, count: int) -> list[Ablation]:
        """Up to `count` different ones. Targets of one size share most of theirs, by name."""
        width, rank = self.site.units, ablation.rank
        if not rank:
            own = [member for member in ablation.members if isinstance(member, int)]
            pool = sorted({*own, *self._alive})
            return list(map(self._of_members, random_sets(own, pool, count)))
        draws = range(1, count + 1) if rank < width else ()
        spans = (np.random.default_rng(n).normal(size=(width, rank)) for n in draws)
        return [
            self.subspace(f"random subspace {n} of rank {rank}", Basis.spanning(span))
            for n, span in enumerate(spans)
        ]

    @torch.no_grad()
    def attributions(self, ablations: Sequence[Ablation], top: int) -> list[float]:
        """How far each moves the action, on average over some states. Where that chooses the
        `top`, there are as many states as cost no more than running those does."""
        states, policy = self.finder.states, self.policy
        count = len(states) * top // len(ablations) if top < len(ablations) else 0
        order = torch.randperm(len(states), generator=torch.Generator().manual_seed(0))
        rows = order[: min(max(count, FEWEST_STATES), MOST_STATES)]
        chosen = states[rows]
        (obs, memory), allowed = chosen.inputs(policy), chosen.allowed(policy)
        # An epsilon-greedy policy's logits hide most changes of its action values.
        if not self.site.name.startswith("distribution"):
            policy = policy.variant(distribution=None)

        def tap(each: Intervention, value: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row ..."]:
            donor = each.donor
            assert isinstance(donor, Constant | Resample)
            new = donor.bank[rows.roll(1)] if isinstance(donor, Resample) else donor.value
            donated = torch.as_tensor(new).to(value).expand_as(value)
            return each.apply(self.policy.site(each.site), value, donated)

        def outputs(arm: Sequence[Intervention]) -> Float[Tensor, "row output"]:
            outcome = policy.run(obs, {each.site: partial(tap, each) for each in arm}, memory)
            found = outcome.centre if policy.head.discrete else outcome.result
            assert isinstance(found, Tensor)
            return centred(policy.head, found.flatten(1), allowed).nan_to_num(0, 0, 0)

        unedited, moves = outputs([]), []
        scales = unedited.new_tensor(action_scales(self.finder.trial))
        for each in ablations:
            try:
                moves.append(float(((outputs(each.arm) - unedited) / scales).norm(dim=1).mean()))
            except NotFiniteError:
                moves.append(math.inf)
        return moves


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
    targets: Targets, ablation: Ablation, experiment: Experiment, edited: Edited
) -> list[Replays]:
    if not np.isfinite(edited.scores).all():
        return []
    names = [targets.every.get(member) for member in ablation.members]
    name = listing(names, 3) if names and all(names) else ablation.name
    place = name if targets.of_channels else f"{name} of {targets.site.name}"
    deed = DEEDS[targets.method_for(ablation.members)].format(place)
    shown = {f"without {name}": (edited, f"{deed}.")}
    units = {e.site: e.edit.units or () for e in ablation.arm if isinstance(e.edit, Replace)}
    return experiment.clearest("unedited", shown, "this ablation changes most", units)


def _run(
    targets: Targets,
    ablations: Sequence[Ablation],
    trial: Trial,
    top: int,
    controls: int,
    policies: int,
) -> AblationResult:
    """A clear effect allows for the `top` ablations in each of so many `policies`."""
    policy, readout = targets.policy, trial.judged_on
    scored = zip(targets.attributions(ablations, top), ablations, strict=True)
    ranked = sorted(scored, key=lambda each: -each[0])
    chosen = [ablation for _, ablation in ranked[:top]]
    drawn = [targets.controls(each, controls) if controls else [] for each in chosen]
    random = {control.name: control.arm for own in drawn for control in own}
    what = f"The number of random controls, which {option('controls', 'N')} lowers,"
    check_count(what, len(random), 0, MAX_TARGETS)
    edits = [(f"without {each.name}", each.arm) for each in chosen]
    edits += [(f"without {name}, a control,", arm) for name, arm in random.items()]
    experiment = Experiment(policy, trial)
    runs = experiment.run(edits, "Ablating")
    changes = [run.scores - experiment.before for run in runs]
    by_chance = dict(zip(random, changes[top:], strict=True))

    rows: list[dict[str, object]] = []
    for place, (attribution, (name, arm, members, _)) in enumerate(ranked):
        row: dict[str, object] = {"layer": arm[0].site, "target": name}
        row |= {"method": targets.method_for(members), "readout": readout}
        row |= {"attribution": attribution, "attribution_rank": place + 1}
        if place < top:
            row |= experiment.columns(runs[place], among=top * policies)
            row |= _control_columns(changes[place], [by_chance[c.name] for c in drawn[place]])
        if any(targets.every.values()):
            row["name"] = targets.every.get(members[0]) if len(members) == 1 else None
        rows.append(row)
    table = pd.DataFrame(rows).sort_values("effect", key=abs, ascending=False, kind="stable")
    has_means = targets.of_channels and targets.method == "mean"
    notes = targets.channels.unusual_readings() if has_means else ()
    layer = OBSERVATION if targets.of_channels else targets.site.name
    described = targets.finder.describe(trial, notes, layer=layer, method=targets.method)
    (largest, *others), replays = table.index, []
    for place in [largest, *(n for n in others if rows[n].get("is_clear"))][:WATCHED]:
        replays += _replays(targets, chosen[place], experiment, runs[place])
    pictures, cells = attention_pictures(policy, trial, [layer]), table.reset_index(drop=True)
    return AblationResult(described, cells, experiment.baseline, replays, pictures)


def ablate(
    policy: PolicySource | list[PolicySource],
    *,
    layer: str | None = None,
    units: Units | None = None,
    directions: Sequence[DirectionSource] = (),
    channels: bool = False,
    method: str = "mean",
    top: int | None = None,
    controls: int = 19,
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
    sources, directions, plans = listed(policy), listed_directions(directions), []
    units = [units] if isinstance(units, int | np.integer) else units
    if units is None and not directions:
        controls = 0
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
        ablations = targets.chosen(units, directions)
        count = min(top or len(ablations), len(ablations))
        what = f"The number of ablations, which {option('units')} or {option('top', 'N')} sets,"
        check_count(what, count, 1, MAX_TARGETS)
        trial = replace(trial, notes=[])
        results.append(_run(targets, ablations, trial, count, controls, len(sources)))
    return results[0] if len(results) == 1 else Ablations(joined_runs(results), tuple(results))
