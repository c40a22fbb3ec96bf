"""Fitting probes on the sites of one policy."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Shaped
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, adaptive_avg_pool2d

from hookedmesa.analyses.probe.scores import Row, Scores, columns, score
from hookedmesa.directions.classifier import standardised
from hookedmesa.directions.nonlinear import control_task
from hookedmesa.directions.ridge import Split
from hookedmesa.directions.targets import Target
from hookedmesa.envs.protocol import Controller
from hookedmesa.envs.record import Episodes
from hookedmesa.episodes.states import States, activations_at, states_along
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import NORMALIZED, OBSERVATION, Site
from hookedmesa.policy.variants import untrained_like
from hookedmesa.progress import track

# A site with more values than this is averaged over neighbouring positions.
MOST_FEATURES = 1024
HELD_BYTES = 2**27
Fits = Mapping[str, Scores]


def is_pooled(site: Site) -> bool:
    return site.size > max(MOST_FEATURES, site.units)


def features_of(site: Site, values: Shaped[Tensor, "row ..."]) -> Float[Tensor, "row feature"]:
    if not is_pooled(site):
        return values.reshape(len(values), -1).cpu()
    places, units_first = max(1, MOST_FEATURES // site.units), values.movedim(site.unit_axis, 1)
    if units_first.ndim == 4:
        return adaptive_avg_pool2d(units_first, math.isqrt(places)).flatten(1).cpu()
    return adaptive_avg_pool1d(units_first.flatten(2), places).flatten(1).cpu()


def _each_site(
    policy: HookedMesaPolicy, states: States, sites: Sequence[Site]
) -> Iterator[Float[Tensor, "row feature"]]:
    """One pass gives as many of them as can be held."""
    widest = max(min(site.size, max(MOST_FEATURES, site.units)) for site in sites)
    at_once = max(1, HELD_BYTES // (4 * widest * len(states)))
    for first in range(0, len(sites), at_once):
        group = {site.name: partial(features_of, site) for site in sites[first : first + at_once]}
        found = activations_at(policy, states, group)
        yield from map(found.pop, group)


@dataclass(frozen=True)
class Prober:
    """The steps of one policy's episodes, with their targets and their split.

    The `named` targets are probed on a standardised input, since a ridge all but ignores a
    channel in small units, and any layer would then seem to gain on it.
    """

    episodes: Episodes
    targets: Mapping[str, Target]
    split: Split
    nonlinear: bool
    named: Collection[str]

    def _rows(self, layer: str, own: Fits, on_input: Fits, untrained: Fits) -> list[Row]:
        return [
            {"layer": layer, "feature": name}
            | columns(own[name], on_input.get(name), untrained.get(name), target, self.split)
            for name, target in self.targets.items()
        ]

    def _fit(self, controls: Mapping[str, Target], features: Float[Tensor, "row feature"]) -> Fits:
        return score(features.numpy(), self.targets, self.split, self.nonlinear, controls)

    def _control_tasks(self, inputs: Float[Tensor, "row feature"]) -> dict[str, Target]:
        return {
            name: control_task(inputs.numpy()[target.known], target, self.split.only(target.known))
            for name, target in self.targets.items()
            if self.nonlinear
        }

    def policy_rows(self, policy: HookedMesaPolicy, sites: Sequence[Site]) -> list[Row]:
        trained, untrained = policy.packed(), untrained_like(policy).packed()
        states = states_along(self.episodes, [trained, untrained])
        # A discrete observation's number means nothing to a linear map; its one-hot code does.
        is_coded = any(part.categories for part in parts_of(policy.encoder).values())
        layer = NORMALIZED if is_coded else OBSERVATION
        input_sites = [policy.site(name) for name in policy.input_sites(layer)]
        inputs = torch.cat(list(_each_site(trained, states, input_sites)), dim=1)
        controls = self._control_tasks(inputs)
        on_input = self._fit(controls, inputs)
        if self.named and all(len(site.shape) == 1 for site in input_sites):
            scaled = standardised(inputs.numpy(), self.split.train)
            named = {name: self.targets[name] for name in self.named}
            on_input = {**on_input, **score(scaled, named, self.split, self.nonlinear, controls)}
        rows = self._rows(layer, on_input, on_input, {})
        if not sites:
            return rows
        with track(f"Probing {policy.info.name}", len(sites)) as advance:
            fits = map(partial(self._fit, controls), _each_site(trained, states, sites))
            baselines = map(partial(self._fit, {}), _each_site(untrained, states, sites))
            for site, own, baseline in zip(sites, fits, baselines, strict=True):
                rows += self._rows(site.name, own, on_input, baseline)
                advance(1)
        return rows

    def ceiling_rows(self, controller: Controller) -> list[Row]:
        known = controller.knowledge(self.episodes.observations[self.episodes.alive])
        return self._rows("privileged", self._fit(self._control_tasks(known), known), {}, {})
