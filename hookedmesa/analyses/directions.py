"""Directions in a layer, by name: a probe's weights, a component, a mean difference or a file."""

from functools import cached_property
from pathlib import Path

import numpy as np
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.states import States, activations, states_along, visited_states
from hookedmesa.episodes.trial import Trial, private_copy
from hookedmesa.errors import InputError, check_count, option, unknown_name
from hookedmesa.features.basis import Basis, Spread
from hookedmesa.features.basis_files import load_basis
from hookedmesa.formats.archives import ZIP_MAGIC
from hookedmesa.formats.arrays import NPY_MAGIC, read_array
from hookedmesa.formats.sources import PolicySource
from hookedmesa.matching.cache import match
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import Site

DirectionSource = str | Path | Basis | Tensor | np.ndarray
_FORMS = "probe:TARGET[:N], component:N, mean-difference, or a .npy or basis file[:N]"


def spread_of(site: Site, values: Shaped[Tensor, "row ..."]) -> Spread:
    """Of its units, with each place of an image or a sequence as one more row."""
    return Spread.of(site.by_unit(values).flatten(0, 1))


def live_difference(
    first: HookedMesaPolicy, second: HookedMesaPolicy, site: Site, trial: Trial
) -> Spread:
    """The second policy's site less the first's, on the same states, visited by either."""
    states = visited_states([first, second], trial, sites=[site.name])
    before, after = (activations(policy, states, site.name) for policy in (first, second))
    return spread_of(site, after - before.to(after))


def _numbered(basis: Basis, number: str, what: str) -> Basis:
    """Column `number`, counted from 1; or all of them if there is no number."""
    if not number:
        return basis
    if not number.isdecimal():
        raise InputError(f"{number!r} is not a number. A direction is {_FORMS}.")
    check_count(f"The number of {what}", int(number), 1, basis.rank)
    return basis.columns([int(number) - 1])


def _independent(rows: Float[np.ndarray, "component unit"]) -> Float[np.ndarray, "kept unit"]:
    """The weights for the choices of a discrete target add up to zero, so one adds nothing."""
    ranks = [np.linalg.matrix_rank(rows[: count + 1], rtol=1e-7) for count in range(len(rows))]
    return np.asarray(rows[np.diff(ranks, prepend=0) > 0])


class Directions:
    """Fits directions at one site of a policy, on a trial that is not used for scoring.

    With `against`, components are those of the difference from that policy, in matched units.
    """

    def __init__(
        self, policy: HookedMesaPolicy, site: Site, trial: Trial, against: PolicySource = None
    ) -> None:
        self.policy, self.site, self.trial = policy, site, trial
        self.policies, self.files = [policy], list[Path]()
        if against is not None:
            self.policies.append(trial.fitted(private_copy(against, trial.device)))

    @cached_property
    def states(self) -> States:
        return visited_states([self.policy], self.trial, sites=[self.site.name])

    @cached_property
    def values(self) -> Float[Tensor, "row ..."]:
        return activations(self.policy, self.states, self.site.name)

    @cached_property
    def _spread(self) -> Spread:
        if len(self.policies) == 1:
            return spread_of(self.site, self.values)
        other = match(self.policies[1], to=self.policy)
        return live_difference(self.policy, other, self.site, self.trial)

    def _probe(self, target: str, number: str) -> Basis:
        # scikit-learn takes a second to import, and other directions do not need it.
        from hookedmesa.features.ridge import fit_probes
        from hookedmesa.features.targets import as_rows, split_of

        env, episodes = self.trial.env, record(self.policy, self.trial)
        targets, split = as_rows(env.probe_targets(episodes), episodes), split_of(episodes, env)
        if target not in targets:
            raise unknown_name("probe target", target, targets)
        if split.is_constant(targets[target]):
            raise InputError(f"The target {target!r} is constant, so it has no direction.")
        states = states_along(episodes, [self.policy])
        units = activations(self.policy, states, self.site.name, self.site.unit_means)
        weights = fit_probes(units.cpu().numpy(), {target: targets[target]}, split)[target].weights
        if not number:
            return Basis.spanning(_independent(weights).T)
        if not number.isdecimal() or not 1 <= int(number) <= len(weights):
            raise InputError(f"{target} has the components 1 to {len(weights)}, not {number!r}.")
        return Basis.spanning(weights[int(number) - 1])

    def _read(self, path: Path) -> Basis:
        self.files.append(path)
        with path.open("rb") as stream:
            is_array = stream.read(6).startswith((NPY_MAGIC, ZIP_MAGIC))
        if not is_array:
            return load_basis(path)
        array = read_array(path, ("direction",))
        return Basis.spanning(array[0] if array.ndim == 2 and len(array) == 1 else array)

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
                second = option("against", "POLICY")
                raise InputError(f"mean-difference needs a second policy: pass {second}.")
            return Basis.spanning(self._spread.mean)
        if Path(text).is_file():
            return self._read(Path(text))
        if Path(file).is_file():
            return _numbered(self._read(Path(file)), column, "the file's direction")
        raise InputError(f"{text!r} is neither a file nor a known direction: {_FORMS}.")

    def find(self, source: DirectionSource) -> tuple[str, Basis]:
        """A name for the direction, and its basis, which may have several columns."""
        if isinstance(source, str | Path):
            name, basis = str(source), self._named(str(source))
        else:
            name = "direction"
            basis = source if isinstance(source, Basis) else Basis.spanning(source)
        basis.check_width(self.site.units, self.site.name)
        if basis.layer not in (None, self.site.name):
            raise InputError(
                f"{name} was fitted at {basis.layer}, not {self.site.name}: pass "
                f"{option('layer', basis.layer or '')}."
            )
        return name, basis.to(self.trial.device)
