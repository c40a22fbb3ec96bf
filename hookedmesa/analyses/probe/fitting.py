"""Fitting probes on the sites of one policy, and the columns that report them."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool1d, adaptive_avg_pool2d

from hookedmesa.directions.probes import (
    Probe,
    chance,
    classify,
    control_task,
    fit_nonlinear,
    fit_probes,
    standardised,
    whitened,
)
from hookedmesa.directions.targets import Split, Target
from hookedmesa.envs.record import Episodes
from hookedmesa.episodes.states import States, activations_at, states_along
from hookedmesa.policy.controllers import Controller
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import NORMALIZED, OBSERVATION, Site
from hookedmesa.policy.variants import untrained_like
from hookedmesa.progress import track
from hookedmesa.stats.bootstrap import interval

OVERFIT_ABOVE = 0.15
SHUFFLED_ABOVE = 0.05
Row = dict[str, object]
# The estimate, and then one for each resample of the test episodes.
Draws = Float[np.ndarray, " draw"]


@dataclass(frozen=True)
class Scores:
    """`accuracy` is for classes. `nonlinear` and `control` are there if they were asked for."""

    ridge: Probe
    accuracy: Draws | None
    nonlinear: Draws | None
    control: Draws | None


def score(
    features: Float[np.ndarray, "row unit"],
    targets: Mapping[str, Target],
    split: Split,
    nonlinear: bool,
    controls: Mapping[str, Target],
) -> dict[str, Scores]:
    whole = {name: target.values for name, target in targets.items() if target.known.all()}
    ridges, scores = fit_probes(features, whole, split) if whole else {}, {}
    white = cache(lambda: whitened(features, split))
    for name, target in targets.items():
        rows, own = slice(None) if name in whole else target.known, split.only(target.known)
        scores[name] = Scores(
            ridges.get(name) or fit_probes(features[rows], {name: target.values}, own)[name],
            None if target.labels is None else classify(white()[rows], target.labels, own),
            fit_nonlinear(white()[rows], target, own) if nonlinear else None,
            fit_nonlinear(white()[rows], controls[name], own) if name in controls else None,
        )
    return scores


def _minus(first: Draws, second: Draws | None) -> Draws:
    return np.full_like(first, np.nan) if second is None else first - second


def _estimate(draws: Draws | None) -> float:
    return np.nan if draws is None else float(draws[0])


def columns(
    own: Scores, on_input: Scores | None, untrained: Scores | None, target: Target, split: Split
) -> Row:
    split, ridge = split.only(target.known), own.ridge

    def with_intervals(**series: Draws) -> Row:
        row: Row = {}
        for name, draws in series.items():
            low, high = interval(draws, split.test_episodes)
            row |= {name: draws[0], f"{name}_low": low, f"{name}_high": high}
        return row

    r2_input, r2_untrained = (None if s is None else s.ridge.r2_test for s in (on_input, untrained))
    row: Row = {"r2_train": ridge.r2_train, "r2_shuffled": ridge.r2_shuffled}
    row |= with_intervals(
        r2_test=ridge.r2_test,
        delta_r2_vs_input=_minus(ridge.r2_test, r2_input),
        delta_r2_vs_untrained=_minus(ridge.r2_test, r2_untrained),
    )
    row |= {
        "r2_untrained": _estimate(r2_untrained),
        "overfit": bool(ridge.r2_train - ridge.r2_test[0] > OVERFIT_ABOVE),
        "shuffled_flag": ridge.r2_shuffled > SHUFFLED_ABOVE,
        "n_samples": len(split.train),
    }
    if own.accuracy is not None and target.labels is not None:
        given, fresh = (None if s is None else s.accuracy for s in (on_input, untrained))
        row |= with_intervals(
            balanced_accuracy=own.accuracy,
            delta_accuracy_vs_input=_minus(own.accuracy, given),
            delta_accuracy_vs_untrained=_minus(own.accuracy, fresh),
        )
        row |= {"accuracy_untrained": _estimate(fresh), "chance": chance(target.labels, split)}
    if own.nonlinear is not None:
        # A control that does worse than a guess is no credit to the target.
        guess = 0.0 if target.labels is None else chance(target.labels, split)
        rote = None if own.control is None else np.maximum(own.control, guess)
        row |= with_intervals(nonlinear=own.nonlinear, selectivity=_minus(own.nonlinear, rote))
        row |= {
            "nonlinear_control": _estimate(own.control),
            "nonlinear_untrained": _estimate(None if untrained is None else untrained.nonlinear),
        }
    return row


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


def _finite(features: Float[Tensor, "row feature"]) -> Float[Tensor, "row more"]:
    """A reading that is NaN or infinite becomes the mean, and is flagged in a column of its own."""
    if (finite := features.isfinite()).all():
        return features
    mean = features.where(finite, torch.nan).nanmean(dim=0).nan_to_num()
    flags = torch.cat([features.isnan(), features.isposinf(), features.isneginf()], dim=1)
    return torch.cat([features.where(finite, mean), flags[:, flags.any(dim=0)]], dim=1)


def _each_site(
    policy: HookedMesaPolicy, states: States, sites: Sequence[Site]
) -> Iterator[Float[Tensor, "row feature"]]:
    """One pass gives as many of them as can be held."""
    widest = max(min(site.size, max(MOST_FEATURES, site.units)) for site in sites)
    at_once = max(1, HELD_BYTES // (4 * widest * len(states)))
    for first in range(0, len(sites), at_once):
        group = {site.name: partial(features_of, site) for site in sites[first : first + at_once]}
        found = activations_at(policy, states, group)
        yield from (_finite(found.pop(name)) for name in group)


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
        trained, untrained = policy, untrained_like(policy)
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
