"""Directions in a layer, by name: a probe, a component, a feature, a mean difference or a file."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.analyses.common import describe_run
from hookedmesa.directions.basis import Basis, Spread, load_basis
from hookedmesa.directions.dictionary import (
    Dictionary,
    FitSettings,
    fit_dictionary,
    holds_dictionary,
    load_dictionary,
)
from hookedmesa.episodes.states import States, activations, visited_states
from hookedmesa.episodes.sweep import check_pairing
from hookedmesa.episodes.trial import Trial, private_copy, seeds_in
from hookedmesa.errors import InputError, check_count, option
from hookedmesa.formats.archives import NPY_MAGIC, ZIP_MAGIC, read_array
from hookedmesa.formats.sources import PolicySource
from hookedmesa.matching.weights import match
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.heads import RULED_OUT
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import LOGITS, OBSERVATION, Site
from hookedmesa.reports.run import Run
from hookedmesa.stats.bootstrap import ROUNDING

DirectionSource = str | Path | Basis | Tensor | np.ndarray
MOST_ROWS = 2**16
_FORMS = "probe:TARGET[:N], component:N, feature:N, mean-difference, or a saved FILE[:N]"


def listed_directions(sources: Any) -> list[DirectionSource]:
    """A name or a vector is one direction, though either can be iterated over."""
    is_one = isinstance(sources, str | Path | Basis) or getattr(sources, "ndim", None) == 1
    return [sources] if is_one else list(sources)


def _check_finite(site: Site, values: Shaped[Tensor, "..."]) -> None:
    if not values.isfinite().all():
        raise InputError(
            f"{site.name} holds NaN or infinite readings, so it has no directions. Choose a later "
            f"site with {option('layer')}."
        )


def spread_of(site: Site, values: Shaped[Tensor, "row ..."]) -> Spread:
    """Of its units, with each place of an image or a sequence as one more row."""
    _check_finite(site, values)
    return Spread.of(site.by_unit(values).flatten(0, 1))


def live_difference(
    first: HookedMesaPolicy, second: HookedMesaPolicy, site: Site, trial: Trial
) -> Spread:
    """The second policy's site less the first's, on the same states, visited by either."""
    states = visited_states([first, second], trial, sites=[site.name])
    before, after = (activations(policy, states, site.name) for policy in (first, second))
    return spread_of(site, after - before.to(after))


def _counted(number: str, what: str, most: int) -> int:
    if not number.isdecimal() or len(number) > 9:
        raise InputError(f"{number!r} is not the number of {what}. A direction is {_FORMS}.")
    check_count(f"The number of {what}", int(number), 1, most)
    return int(number)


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
    def values(self) -> Shaped[Tensor, "row ..."]:
        return activations(self.policy, self.states, self.site.name)

    @property
    def is_discrete(self) -> bool:
        """Whether the site holds the numbers of categories."""
        encoders = parts_of(self.policy.encoder).values()
        own = dict(zip(self.policy.input_sites(OBSERVATION), encoders, strict=True))
        if encoder := own.get(self.site.name):
            return bool(encoder.categories or encoder.keeps_integers)
        return not self.values.is_floating_point()

    def _check_has_directions(self) -> None:
        site, layer = self.site, option("layer")
        if site.unit_name != "unit":
            raise InputError(
                f"The units of {site.name} are whole {site.unit_name}s, which have no directions. "
                f"Ablate them by number, or name a hidden layer with {layer}."
            )
        if self.is_discrete:
            raise InputError(f"{site.name} holds categories, which have no directions.")
        if site.name.startswith("input"):
            _check_finite(site, self.values)
        elif site.size == self.policy.outputs and self.values.min() <= RULED_OUT:
            raise InputError(f"{site.name} holds masked logits. Name a hidden layer with {layer}.")

    def fitting_rows(self) -> Float[Tensor, "row unit"]:
        """For a dictionary: the site's units, at each place of some of the states."""
        self._check_has_directions()
        if self.site.name == LOGITS and self.policy.head.masked:
            raise InputError(f"{LOGITS} holds masked logits. Name another {option('layer')}.")
        _check_finite(self.site, rows := self.site.by_unit(self.values).flatten(0, 1))
        if len(rows) > MOST_ROWS:
            order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
            rows = rows[order[:MOST_ROWS]]
        if (rows == rows[0]).all():
            name = self.site.name
            raise InputError(f"{name} never varies in these episodes, so it has no features.")
        return rows

    @cached_property
    def _spread(self) -> Spread:
        if len(self.policies) == 1:
            return spread_of(self.site, self.values)
        other = match(self.policies[1], to=self.policy)
        return live_difference(self.policy, other, self.site, self.trial)

    @cached_property
    def _dictionary(self) -> Dictionary:
        """The one that `features` fits with its defaults."""
        check_pairing(self.policy, self.trial)
        if not self.trial.env.repeats:
            raise InputError(
                f"{self.trial.env.name} does not repeat its episodes, so each fit numbers its "
                "features differently. Save the dictionary that `features` fits, and name FILE:N."
            )
        rows = Directions(self.policy, self.site, dictionary_trial(self.trial)).fitting_rows()
        return fit_dictionary(rows, FitSettings.at(self.site.units), self.site.name)

    def _read(self, path: Path, number: str = "") -> Basis:
        self.files.append(path)
        with path.open("rb") as stream:
            is_array = stream.read(6).startswith((NPY_MAGIC, ZIP_MAGIC))
        if is_array:
            array = read_array(path, ("direction",))
            basis = Basis.spanning(array[0] if array.ndim == 2 and len(array) == 1 else array)
        elif not holds_dictionary(path):
            basis = load_basis(path)
        elif number:
            dictionary = load_dictionary(path)
            return dictionary.direction(_counted(number, "a feature", dictionary.size))
        else:
            raise InputError(f"{path} is a dictionary. Pick one feature, as in {path}:1.")
        if not number:
            return basis
        return basis.columns([_counted(number, "the file's direction", basis.rank) - 1])

    def _check_beyond_rounding(self, square: Float[Tensor, "..."], fault: str) -> None:
        """Otherwise any direction would do, such as that of a dead unit."""
        if not float(square) > ROUNDING**2 * float(self.values.float().square().mean()):
            what = "" if len(self.policies) == 1 else "The two policies' difference at "
            raise InputError(f"{what}{self.site.name} {fault}, so that names no direction.")

    def _named(self, text: str) -> Basis:
        kind, _, rest = text.partition(":")
        file, _, column = text.rpartition(":")
        # The check runs episodes, which a file that cannot be used should not wait for.
        if kind in ("probe", "component", "mean-difference"):
            self._check_has_directions()
        if kind == "probe":
            # scikit-learn takes a second to import, and other directions do not need it.
            from hookedmesa.analyses.probe.concepts import probe_direction

            return probe_direction(self.policy, self.site, self.trial, rest)
        if kind == "feature" and rest:
            number = _counted(rest, "a feature", FitSettings.at(self.site.units).size)
            return self._dictionary.direction(number)
        if kind == "component" and rest:
            number, spread = _counted(rest, "a component", self.site.units), self._spread
            variance = torch.linalg.eigvalsh(spread.covariance)[-number]
            self._check_beyond_rounding(variance, f"does not vary along {text}")
            return Basis(spread.principal_directions()[:, [number - 1]])
        if text == "mean-difference":
            if len(self.policies) == 1:
                second = option("against", "POLICY")
                raise InputError(f"mean-difference needs a second policy: pass {second}.")
            self._check_beyond_rounding(self._spread.mean.square().sum(), "has a mean of 0")
            return Basis.spanning(self._spread.mean)
        if Path(text).is_file():
            return self._read(Path(text))
        if Path(file).is_file():
            return self._read(Path(file), column)
        raise InputError(f"{text!r} is neither a file nor a known direction: {_FORMS}.")

    def find(self, source: DirectionSource) -> tuple[str, Basis]:
        """A name for the direction, and its basis, which may have several columns."""
        if isinstance(source, str | Path):
            name, basis = str(source), self._named(str(source))
        else:
            name = "direction"
            basis = source if isinstance(source, Basis) else Basis.spanning(source)
        self._check_has_directions()
        basis.check_width(self.site.units, self.site.name)
        if basis.layer not in (None, self.site.name):
            raise InputError(
                f"{name} was fitted at {basis.layer}, not {self.site.name}: pass "
                f"{option('layer', basis.layer or '')}."
            )
        return name, basis.to(self.trial.device)

    def describe(self, scored: Trial, notes: Iterable[str] = (), **settings: object) -> Run:
        """A run whose edits were fitted here."""
        settings |= {"readout": scored.judged_on, "fit_seed_start": self.trial.seeds[0]}
        member = self.site.name.removeprefix("net.").partition(".")[0]
        if "layer" in settings and member in (self.trial.env.seats or ()):
            alone = f"{self.site.name} is {member}'s alone, and the other agents are not edited."
            notes = [*notes, f"{alone} To test another, name its site with {option('layer')}."]
        return describe_run(self.policies, scored, notes, self.files, **settings)


def dictionary_trial(trial: Trial) -> Trial:
    """The default fitting episodes, whichever are scored and whether or not those are sampled.

    Another fit would number its features differently, and `feature:N` must keep its meaning.
    """
    return replace(trial, sample=False).on(seeds_in(trial.env)).held_out()[1]
