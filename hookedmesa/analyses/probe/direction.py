"""A probe's direction in a layer, for steering and ablation."""

import numpy as np
from jaxtyping import Float

from hookedmesa.analyses.probe.concepts import Concepts, TargetSource
from hookedmesa.directions.basis import Basis
from hookedmesa.directions.ridge import fit_probes
from hookedmesa.directions.targets import split_of
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.states import activations, states_along
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import Site

PATTERN, WEIGHTS = "pattern", "weights"


def _independent(rows: Float[np.ndarray, "component unit"]) -> Float[np.ndarray, "kept unit"]:
    """The weights for the classes of a target add up to zero, so one adds nothing."""
    ranks = [np.linalg.matrix_rank(rows[: count + 1], rtol=1e-7) for count in range(len(rows))]
    return np.asarray(rows[np.diff(ranks, prepend=0) > 0])


def _vectors(
    concepts: Concepts, site: Site, source: TargetSource, name: str, pattern: bool
) -> Float[np.ndarray, "component unit"]:
    policy, episodes = concepts.policy, concepts.episodes
    assert policy is not None
    target = concepts.target(source, name)
    split = None if pattern else split_of(episodes, concepts.env).only(target.known)
    if split.is_constant(target.values) if split else not np.ptp(target.values, axis=0).any():
        raise InputError(f"The target {name!r} is constant, so it has no direction.")
    states = states_along(episodes, [policy])
    units = activations(policy, states, site.name, site.unit_means).cpu().numpy()[target.known]
    if not np.ptp(units, axis=0).any():
        raise InputError(f"{site.name} never varies in these episodes, so it has no direction.")
    if split is None:
        return np.asarray((target.values - target.values.mean(axis=0)).T @ (units - units[0]))
    return fit_probes(units, {name: target.values}, split)[name].weights


def probe_direction(policy: HookedMesaPolicy, site: Site, trial: Trial, spec: str) -> Basis:
    """Fit a target's direction, which points towards its higher values or its second class.

    Args:
        policy: One that `trial` has fitted.
        site: Where to fit it. A convolution's channels are averaged over positions.
        trial: The seeds to fit on.
        spec: A target as `probe` names it. `:N` picks one of its components, counted from 1.
            `:pattern` is how the layer moves with the target, and `:weights` is what a ridge
            probe reads. The environment's own targets default to `:weights`, others to `:pattern`.
    """
    concepts = Concepts(record(policy, trial), trial.env, policy)
    name, endings = concepts.without_endings(spec)
    kinds = [word for word in endings if word in ("class", "number")]
    forms = [word for word in endings if word in (PATTERN, WEIGHTS)]
    numbers = [word for word in endings if word not in (*kinds, *forms)]
    if len(set(forms)) > 1:
        raise InputError(f"{spec} asks for both :{PATTERN} and :{WEIGHTS}.")
    pattern = PATTERN in forms if forms else name not in concepts.defaults
    vectors = _vectors(concepts, site, ":".join([name, *kinds]), name, pattern)
    if not numbers:
        return Basis.spanning(_independent(vectors).T)
    number = ":".join(numbers)
    if number not in map(str, range(1, len(vectors) + 1)):
        raise InputError(f"{name} has the components 1 to {len(vectors)}, not {number!r}.")
    return Basis.spanning(vectors[int(number) - 1])


def pattern_of(policy: HookedMesaPolicy, site: Site, trial: Trial, source: TargetSource) -> Basis:
    """As `probe_direction` with `:pattern`, for a function too."""
    if isinstance(source, str):
        return probe_direction(policy, site, trial, f"{source}:{PATTERN}")
    concepts = Concepts(record(policy, trial), trial.env, policy)
    return Basis.spanning(_independent(_vectors(concepts, site, source, "target", True)).T)
