"""Fitting probes on the sites of policies, along their own episodes."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Shaped
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, adaptive_avg_pool2d

from hookedmesa.analyses.common import describe_run, listed, site_to_edit
from hookedmesa.analyses.probe.concepts import Concepts, TargetSource, probe_direction
from hookedmesa.analyses.probe.result import NextStep, ProbeResult, best_layers, next_steps
from hookedmesa.directions.basis import Basis
from hookedmesa.directions.probes import (
    Draws,
    Probe,
    chance,
    classify,
    control_task,
    fit_nonlinear,
    fit_probes,
    standardised,
    unshared,
    whitened,
)
from hookedmesa.directions.targets import Target, split_of
from hookedmesa.envs.teams import Team
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.states import States, activations_at, states_along
from hookedmesa.episodes.trial import TrialOptions, prepare
from hookedmesa.errors import InputError, check_count
from hookedmesa.formats.sources import PolicySource, load_agent
from hookedmesa.policy.controllers import Controller, UsersController
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.names import distinct
from hookedmesa.policy.sites import ACTION, MEMORY, NORMALIZED, OBSERVATION, Site
from hookedmesa.policy.trees import leaves
from hookedmesa.policy.variants import untrained_like
from hookedmesa.progress import track
from hookedmesa.stats.bootstrap import interval
from hookedmesa.stats.ratios import Estimate

MAX_PROBE_SEEDS, MAX_TARGETS = 1024, 256
OVERFIT_ABOVE, SHUFFLED_ABOVE = 0.15, 0.05
# A site with more values than this is averaged over neighbouring positions.
MOST_FEATURES = 1024
HELD_BYTES = 2**27
Sources = Mapping[str, TargetSource]
Wanted = Sources | Sequence[str] | str | None
Row = dict[str, object]
Features = Float[np.ndarray, "row feature"]
Fits = Mapping[str, Probe]


def _is_pooled(site: Site) -> bool:
    return site.size > max(MOST_FEATURES, site.units)


def _features_of(site: Site, values: Shaped[Tensor, "row ..."]) -> Float[Tensor, "row feature"]:
    if not _is_pooled(site):
        return values.reshape(len(values), -1).cpu()
    places, units_first = max(1, MOST_FEATURES // site.units), values.movedim(site.unit_axis, 1)
    if units_first.ndim == 4:
        return adaptive_avg_pool2d(units_first, math.isqrt(places)).flatten(1).cpu()
    return adaptive_avg_pool1d(units_first.flatten(2), places).flatten(1).cpu()


def _finite(features: Float[Tensor, "row feature"]) -> Float[Tensor, "row more"]:
    """A reading that is NaN or infinite becomes the mean, and is flagged in a column of its own."""
    if (finite := features.isfinite()).all():
        return features
    mean = features.where(finite, torch.nan).nanmean(dim=0).nan_to_num()
    flags = torch.cat([features.isnan(), features.isposinf(), features.isneginf()], dim=1)
    return torch.cat([features.where(finite, mean), flags[:, flags.any(dim=0)]], dim=1)


def _each_site(
    policy: HookedMesaPolicy, states: States, sites: Sequence[Site]
) -> Iterator[Features]:
    """One pass gives as many of them as can be held."""
    widest = max((min(site.size, max(MOST_FEATURES, site.units)) for site in sites), default=1)
    at_once = max(1, HELD_BYTES // (4 * widest * len(states)))
    for first in range(0, len(sites), at_once):
        group = {site.name: partial(_features_of, site) for site in sites[first : first + at_once]}
        found = activations_at(policy, states, group)
        yield from (_finite(found.pop(name)).numpy() for name in group)


class Prober:
    """The steps of one agent's episodes, with their targets and their split."""

    def __init__(
        self, concepts: Concepts, wanted: Sources | None, outcome: bool, nonlinear: bool
    ) -> None:
        env, notes = concepts.env, concepts.notes
        self.episodes, self.nonlinear = concepts.episodes, nonlinear
        sources = dict(wanted or {name: name for name in concepts.defaults})
        self.specs = {name: spec for name, spec in sources.items() if isinstance(spec, str)}
        self._scaled = {name for name, own in sources.items() if not concepts.is_registered(own)}
        if outcome and (ending := env.probing.outcome) is not None:
            sources[ending.name] = lambda episodes: episodes.readouts[ending.readout]
            notes.append(ending.caveat)
        self.split = split_of(self.episodes, env)
        self.targets, constant = dict[str, Target](), []
        for name, source in sources.items():
            target = concepts.target(source, name)
            split = self.split.only(target.known)
            if split.is_constant(target.values):
                constant.append(name)
                continue
            self.targets[name] = target
            if target.labels is not None and (lone := unshared(target.labels, split)):
                notes.append(
                    f"The training and the test episodes do not share {lone} of the classes of "
                    f"{name}, so its accuracy leaves those out."
                )
        where = "over the training or the test episodes"
        if constant and (wanted or not self.targets):
            raise InputError(
                f"The target {constant[0]!r} is constant {where}, so it has no score. If it is "
                "rare, use more seeds."
            )
        if constant:
            notes.append(f"Constant {where}, and so left out: {', '.join(constant)}.")

    def _ridges(self, features: Features, names: Collection[str]) -> dict[str, Probe]:
        targets = {name: target for name, target in self.targets.items() if name in names}
        whole = {name: target.values for name, target in targets.items() if target.known.all()}
        ridges = fit_probes(features, whole, self.split) if whole else {}
        for name in targets.keys() - whole:
            known, values = targets[name].known, targets[name].values
            ridges |= fit_probes(features[known], {name: values}, self.split.only(known))
        return ridges

    def _fit(
        self, features: Features, controls: Mapping[str, Target], scaled: Features | None = None
    ) -> dict[str, Probe]:
        # A ridge all but ignores small values, as an untrained layer's or a velocity's are, and a
        # trained layer would seem to gain on them.
        ridges = self._ridges(features, self.targets.keys() - self._scaled)
        if self._scaled:
            scaled = standardised(features, self.split.train, True) if scaled is None else scaled
            ridges |= self._ridges(scaled, self._scaled)
        white, fits = cache(lambda: whitened(features, self.split)), {}
        for name, target in self.targets.items():
            rows = slice(None) if target.known.all() else target.known
            split, fit = self.split.only(target.known), ridges[name]
            if target.labels is not None:
                fit = fit._replace(accuracy=classify(white()[rows], target.labels, split))
            if self.nonlinear:
                fit = fit._replace(nonlinear=fit_nonlinear(white()[rows], target, split))
            if name in controls:
                fit = fit._replace(control=fit_nonlinear(white()[rows], controls[name], split))
            fits[name] = fit
        return fits

    def _columns(self, target: Target, own: Probe, on_input: Probe, untrained: Probe) -> Row:
        split = self.split.only(target.known)
        row: Row = {"r2_train": own.r2_train, "r2_shuffled": own.r2_shuffled}

        def add(name: str, draws: Draws) -> None:
            row.update(Estimate(draws[0], *interval(draws, split.test_episodes)).columns(name))

        add("r2_test", own.r2_test)
        add("delta_r2_vs_input", own.r2_test - on_input.r2_test)
        add("delta_r2_vs_untrained", own.r2_test - untrained.r2_test)
        row["r2_untrained"] = untrained.r2_test[0]
        row["overfit"] = bool(own.r2_train - own.r2_test[0] > OVERFIT_ABOVE)
        row |= {"shuffled_flag": own.r2_shuffled > SHUFFLED_ABOVE, "n_samples": len(split.train)}
        guess = 0.0 if target.labels is None else chance(target.labels, split)
        if target.labels is not None:
            add("balanced_accuracy", own.accuracy)
            add("delta_accuracy_vs_input", own.accuracy - on_input.accuracy)
            add("delta_accuracy_vs_untrained", own.accuracy - untrained.accuracy)
            row |= {"accuracy_untrained": untrained.accuracy[0], "chance": guess}
        if self.nonlinear:
            add("nonlinear", own.nonlinear)
            # A control that does worse than a guess is no credit to the target.
            add("selectivity", own.nonlinear - np.maximum(own.control, guess))
            row["nonlinear_control"] = own.control[0]
            row["nonlinear_untrained"] = untrained.nonlinear[0]
        return row

    def _rows(self, layer: str, own: Fits, on_input: Fits, untrained: Fits) -> list[Row]:
        return [
            {"layer": layer, "feature": name}
            | self._columns(
                target, *(each.get(name, Probe()) for each in (own, on_input, untrained))
            )
            for name, target in self.targets.items()
        ]

    def _control_tasks(self, inputs: Features) -> dict[str, Target]:
        return {
            name: control_task(inputs[target.known], target, self.split.only(target.known))
            for name, target in self.targets.items()
            if self.nonlinear
        }

    def policy_rows(self, policy: HookedMesaPolicy, sites: Sequence[Site]) -> list[Row]:
        untrained = untrained_like(policy)
        states = states_along(self.episodes, [policy, untrained])
        # A discrete observation's number means nothing to a linear map; its one-hot code does.
        is_coded = any(part.categories for part in parts_of(policy.encoder).values())
        layer = NORMALIZED if is_coded else OBSERVATION
        input_sites = [policy.site(name) for name in policy.input_sites(layer)]
        parts = list(_each_site(policy, states, input_sites))
        # Each channel has units of its own, but an image's pixels share theirs.
        scaled = [
            standardised(part, self.split.train, together=len(site.shape) > 2)
            for site, part in zip(input_sites, parts, strict=True)
        ]
        controls = self._control_tasks(inputs := np.hstack(parts))
        on_input = self._fit(inputs, controls, np.hstack(scaled))
        rows = self._rows(layer, on_input, on_input, {})
        sites = [site for site in sites if site.name != layer]
        values = (_each_site(network, states, sites) for network in (policy, untrained))
        with track(f"Probing {policy.info.name}", len(sites)) as advance:
            for site, own, fresh in zip(sites, *values, strict=True):
                fits = self._fit(own, controls)
                rows += self._rows(site.name, fits, on_input, self._fit(fresh, {}))
                advance(1)
        return rows

    def ceiling_rows(self, controller: Controller) -> list[Row]:
        known = controller.knowledge(self.episodes.observations[self.episodes.alive]).numpy()
        return self._rows("privileged", self._fit(known, self._control_tasks(known)), {}, {})


def _by_name(targets: Wanted) -> Sources | None:
    if targets is None:
        return None
    if not isinstance(targets, Mapping):
        names = listed(targets) if targets else []
        if not all(isinstance(name, str) for name in names):
            raise InputError('A function needs a name: pass targets={"name": function}.')
        targets = dict(zip(names, names, strict=True))
    check_count("The number of targets", len(targets), 1, MAX_TARGETS)
    return dict(targets)


def _sites(policy: HookedMesaPolicy, layers: Sequence[str] | None) -> list[Site]:
    if layers is None:
        critic = [] if policy.critic_wiring is None else policy.critic_wiring.hidden
        layers = [*([MEMORY] if policy.has_memory else []), *policy.hidden_layers, *critic]
    return list(map(policy.site, dict.fromkeys([layers] if isinstance(layers, str) else layers)))


def probe(
    policies: PolicySource | list[PolicySource],
    *,
    targets: Wanted = None,
    layers: Sequence[str] | None = None,
    nonlinear: bool = False,
    include_behavior_target: bool = False,
    oracle: bool = True,
    **options: Unpack[TrialOptions],
) -> ProbeResult:
    """Fit probes on the input and on each layer, beside an untrained network's.

    Args:
        policies: One or several, each a bundled name, a file or a policy.
        targets: In place of the environment's own: `info:KEY`, `obs:CHANNEL`, `value` or
            `module:callable`; or a dict of those, or of functions of the `Episodes`. Text, truth
            values and integers are classes, unless `:number` follows the name.
        layers: Any sites. By default the memory and the hidden layers, the critic's too.
        nonlinear: Whether to fit a small network too, beside a control task.
        include_behavior_target: Whether to decode how each episode ends, where that is defined.
        oracle: Whether to add the ceiling row of an environment that has an oracle.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> result = probe("small-reward", layers=["net.3"], oracle=False, seeds=8)
        >>> result.to_frame()["layer"].unique().tolist()
        ['input.obs', 'net.3']
    """
    wanted = _by_name(targets)
    loaded = [load_agent(source) for source in listed(policies)]
    # Only an environment's own controllers say what they know.
    inside = [
        a for a in loaded if isinstance(a, UsersController | Team) or not isinstance(a, Controller)
    ]
    trial, networks = prepare(inside, options)
    env, ready = trial.env, iter(networks)
    check_count("The number of seeds for probes", len(trial.seeds), 1, MAX_PROBE_SEEDS)
    if include_behavior_target and env.probing.outcome is None:
        raise InputError(f"{env.name} defines no behaviour target.")
    agents = [agent if isinstance(agent, Controller) else next(ready) for agent in loaded]
    if oracle and targets is None and agents == networks and not trial.sample:
        agents += filter(None, [env.probing.ceiling])
    sites = {network: _sites(network, layers) for network in networks}
    notes = []
    pooled = f"more than {MOST_FEATURES:,} values"
    if any(_is_pooled(site) for own in sites.values() for site in own):
        notes.append(f"Sites of {pooled} were averaged over neighbouring positions.")
    if any(_is_pooled(p.site(name)) for p in networks for name in p.input_sites(OBSERVATION)):
        notes.append(f"The input has {pooled} and was blurred, so a layer may beat it for that.")
    rows, steps = [], list[NextStep]()
    names = distinct([agent.info.name for agent in agents])
    for position, agent in enumerate(agents):
        policy = None if isinstance(agent, Controller) else agent
        concepts = Concepts(record(agent, trial), env, policy, notes)
        readings = filter(Tensor.is_floating_point, leaves(concepts.episodes.observations))
        if not all(part.isfinite().all() for part in readings):
            notes.append("Probes see a NaN or infinite reading as its mean, with a flag beside it.")
        prober = Prober(concepts, wanted, include_behavior_target, nonlinear)
        if isinstance(agent, Controller):
            own = prober.ceiling_rows(agent)
        else:
            own = prober.policy_rows(agent, sites[agent])
            editable = {s.name for s in sites[agent] if s.feeds_action and s.unit_name == "unit"}
            editable -= {name for name in editable if name.startswith(("input", ACTION))}
            best = best_layers((row for row in own if row["layer"] in editable), len(trial.seeds))
            tests = next_steps(position, best, prober.specs, prober.targets)
            steps += tests if wanted else tests[:1]
        rows += [{"policy": names[position]} | row for row in own]
    return ProbeResult(describe_run(agents, trial, notes), pd.DataFrame(rows), tuple(steps))


def concept_direction(
    policy: PolicySource,
    target: TargetSource,
    *,
    layer: str | None = None,
    **options: Unpack[TrialOptions],
) -> Basis:
    """How a layer moves with a target, as a direction for `steer`, `ablate` and `export`.

    It is fitted on seeds other than those on which they score, given the same options.

    Args:
        policy: A bundled name, a file or a policy.
        target: A function of the `Episodes`, or a name that `probe` takes.
        layer: Any site of the actor. By default, the last hidden layer.
        **options: The environment and the seeds, as for `Trial.of`.

    Example:
        >>> concept_direction("small-reward", lambda run: run.observations[..., 0], seeds=8).rank
        1
    """
    trial, [ready] = prepare([policy], options)
    site, (_, fitting) = site_to_edit(ready, layer), trial.held_out()
    return replace(probe_direction(ready, site, fitting, target), layer=site.name)
