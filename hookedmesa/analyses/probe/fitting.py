"""Fitting probes on the sites of one policy."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, adaptive_avg_pool2d

from hookedmesa.envs.protocol import Controller
from hookedmesa.envs.record import Episodes
from hookedmesa.episodes.states import States, activations_at, states_along
from hookedmesa.features.ridge import Probe, Split, Targets, fit_probes
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import NORMALIZED, OBSERVATION, Site
from hookedmesa.policy.variants import untrained_like
from hookedmesa.progress import track
from hookedmesa.stats.bootstrap import interval

OVERFIT_ABOVE = 0.15
SHUFFLED_ABOVE = 0.05
# A site with more values than this is averaged over neighbouring positions.
MOST_FEATURES = 1024
HELD_BYTES = 2**27
Row = dict[str, object]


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
    """The steps of one policy's episodes, with their targets and their split."""

    episodes: Episodes
    targets: Targets
    split: Split

    def _row(self, probe: Probe, on_input: Probe | None, untrained: Probe | None) -> Row:
        row: Row = {"r2_train": probe.r2_train, "r2_shuffled": probe.r2_shuffled}
        baselines = {"delta_r2_vs_input": on_input, "delta_r2_vs_untrained": untrained}
        series = {"r2_test": probe.r2_test} | {
            name: np.full(2, np.nan) if other is None else probe.r2_test - other.r2_test
            for name, other in baselines.items()
        }
        for name, draws in series.items():
            low, high = interval(draws, self.split.test_episodes)
            row |= {name: draws[0], f"{name}_low": low, f"{name}_high": high}
        return row | {
            "r2_untrained": np.nan if untrained is None else untrained.r2_test[0],
            "overfit": bool(probe.r2_train - probe.r2_test[0] > OVERFIT_ABOVE),
            "shuffled_flag": probe.r2_shuffled > SHUFFLED_ABOVE,
            "n_samples": len(self.split.train),
        }

    def _fit(self, features: Float[Tensor, "row feature"]) -> dict[str, Probe]:
        return fit_probes(features.numpy(), self.targets, self.split)

    def policy_rows(self, policy: HookedMesaPolicy, sites: Sequence[Site]) -> list[Row]:
        networks = [policy.packed(), untrained_like(policy).packed()]
        states = states_along(self.episodes, networks)
        # A discrete observation's number means nothing to a linear map; its one-hot code does.
        is_coded = any(part.categories for part in parts_of(policy.encoder).values())
        layer = NORMALIZED if is_coded else OBSERVATION
        inputs = [policy.site(name) for name in policy.input_sites(layer)]
        on_input = self._fit(torch.cat(list(_each_site(networks[0], states, inputs)), dim=1))
        rows = [{"layer": layer, "feature": n} | self._row(p, p, None) for n, p in on_input.items()]
        if not sites:
            return rows
        with track(f"Probing {policy.info.name}", len(sites)) as advance:
            each = (map(self._fit, _each_site(network, states, sites)) for network in networks)
            for site, trained, untrained in zip(sites, *each, strict=True):
                rows += [
                    {"layer": site.name, "feature": name}
                    | self._row(probe, on_input[name], untrained[name])
                    for name, probe in trained.items()
                ]
                advance(1)
        return rows

    def ceiling_rows(self, controller: Controller) -> list[Row]:
        probes = self._fit(controller.knowledge(self.episodes.observations[self.episodes.alive]))
        return [
            {"layer": "privileged", "feature": name} | self._row(probe, None, None)
            for name, probe in probes.items()
        ]
