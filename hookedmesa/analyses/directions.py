"""Directions in a layer, by name: a probe's weights, a component, a mean difference or a file."""

from functools import cached_property
from pathlib import Path

import numpy as np
from jaxtyping import Float
from torch import Tensor

from hookedmesa.analyses import preparation
from hookedmesa.analyses.differences import live_difference
from hookedmesa.envs.protocol import Environment
from hookedmesa.episodes.rollout import rollout
from hookedmesa.errors import InputError, check_count, unknown_name
from hookedmesa.features.basis import Basis, Spread
from hookedmesa.formats.archives import ZIP_MAGIC
from hookedmesa.formats.arrays import NPY_MAGIC, read_array
from hookedmesa.formats.native import load_basis
from hookedmesa.formats.sources import PolicySource
from hookedmesa.matching.cache import match
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

DirectionSource = str | Path | Basis | Tensor | np.ndarray
_FORMS = "probe:TARGET[:N], component:N, mean-difference, or a .npy or basis file[:N]"


def _numbered(basis: Basis, number: str, what: str) -> Basis:
    """Column `number`, counted from 1; or all of them if there is no number."""
    if not number:
        return basis
    if not number.isdecimal():
        raise InputError(f"{number!r} is not a number. A direction is {_FORMS}.")
    check_count(f"The number of {what}", int(number), 1, basis.rank)
    return basis.columns([int(number) - 1])


def _read(path: Path) -> Basis:
    with path.open("rb") as stream:
        is_array = stream.read(6).startswith((NPY_MAGIC, ZIP_MAGIC))
    if not is_array:
        return load_basis(path)
    array = read_array(path, ("direction",))
    return Basis.spanning(array[0] if array.ndim == 2 and len(array) == 1 else array)


class Directions:
    """Fits directions at one site of a policy, on seeds that are not used for scoring.

    With `against`, components are those of the difference from that policy, in matched units.
    """

    def __init__(
        self,
        policy: HookedMesaPolicy,
        site: str,
        env: Environment,
        seeds: list[int],
        against: PolicySource,
    ) -> None:
        self.policy, self.site, self.env, self.seeds = policy, site, env, seeds
        self.policies = [policy]
        if against is not None:
            self.policies.append(preparation.ready_policy(against, str(policy.device)))

    @cached_property
    def observations(self) -> Float[Tensor, "row obs"]:
        return preparation.visited_observations([self.policy], self.env, self.seeds)

    @cached_property
    def values(self) -> Float[Tensor, "row unit"]:
        return preparation.activations(self.policy, self.observations, self.site)

    @cached_property
    def _spread(self) -> Spread:
        if len(self.policies) == 1:
            return Spread.of(self.values)
        other = match(self.policies[1], to=self.policy)
        return live_difference(self.policy, other, self.site, self.env, self.seeds)

    def _probe(self, target: str, number: str) -> Basis:
        from hookedmesa.features.ridge import fit_probes
        from hookedmesa.features.targets import as_rows, split_of

        episodes = rollout(self.policy, self.seeds, env=self.env, names_filter=self.site)
        targets, split = as_rows(self.env.probe_targets(episodes), episodes), split_of(episodes)
        if target not in targets:
            raise unknown_name("probe target", target, targets)
        if split.is_constant(targets[target]):
            raise InputError(f"The target {target!r} is constant, so it has no direction.")
        features = episodes.cache[self.site][episodes.alive].numpy()
        weights = fit_probes(features, {target: targets[target]}, split)[target].weights
        if not number:
            return Basis.spanning(weights.T)
        if not number.isdecimal() or not 1 <= int(number) <= len(weights):
            raise InputError(f"{target} has the components 1 to {len(weights)}, not {number!r}.")
        return Basis.spanning(weights[int(number) - 1])

    def _named(self, text: str) -> Basis:
        kind, _, rest = text.partition(":")
        file, _, column = text.rpartition(":")
        if kind == "probe":
            return self._probe(*rest.partition(":")[::2])
        if kind == "component" and rest:
            directions = Basis(self._spread.principal_directions())
            return _numbered(directions, rest, "a component")
        if text == "mean-difference":
            if len(self.policies) == 1:
                raise InputError("mean-difference needs a second policy: pass --against POLICY.")
            return Basis.spanning(self._spread.mean)
        if Path(text).is_file():
            return _read(Path(text))
        if Path(file).is_file():
            return _numbered(_read(Path(file)), column, "the file's direction")
        raise InputError(f"{text!r} is neither a file nor a known direction: {_FORMS}.")

    def find(self, source: DirectionSource) -> tuple[str, Basis]:
        """A name for the direction, and its basis, which may have several columns."""
        if isinstance(source, str | Path):
            name, basis = str(source), self._named(str(source))
        else:
            name, basis = (
                "direction",
                source if isinstance(source, Basis) else Basis.spanning(source),
            )
        basis.check_width(self.policy.width(self.site), self.site)
        if basis.layer not in (None, self.site):
            raise InputError(f"{name} was fitted at {basis.layer}, not {self.site}: pass --layer.")
        return name, basis
