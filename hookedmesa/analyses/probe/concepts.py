"""Targets by name, and their directions in a layer."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Shaped

from hookedmesa import user_code
from hookedmesa.analyses.channels import Channels
from hookedmesa.directions.basis import Basis
from hookedmesa.directions.probes import fit_probes, standardised
from hookedmesa.directions.targets import (
    MOST_CLASSES,
    Kind,
    Target,
    TargetFunction,
    class_count,
    has_few_whole_values,
    is_value,
    likely_kind,
    split_of,
    steps_of,
)
from hookedmesa.envs.gym_batch import info_entry
from hookedmesa.envs.protocol import Environment, Targets
from hookedmesa.envs.record import Episodes
from hookedmesa.envs.spaces import array_spaces
from hookedmesa.episodes.rollout import record
from hookedmesa.episodes.states import activations, states_along
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError, unknown_name
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import VALUE, Site
from hookedmesa.policy.trees import take

TargetSource = str | TargetFunction
Rows = Shaped[np.ndarray, "row column"]
# The steps that have a value, if some may not.
Known = Bool[np.ndarray, " step"] | None
_FORMS = ("info:KEY", "obs:CHANNEL", VALUE, "module:callable")
_KINDS: dict[str, Kind] = {"number": "number", "class": "class"}


@dataclass(frozen=True)
class Concepts:
    """Finds targets in one agent's episodes. `policy` is None for a controller."""

    episodes: Episodes
    env: Environment
    policy: HookedMesaPolicy | None
    notes: list[str] = field(default_factory=list)

    @cached_property
    def defaults(self) -> Targets:
        return self.env.probing.targets(self.episodes)

    def is_registered(self, source: TargetSource) -> bool:
        """An environment with an oracle has a protocol, which fits its targets on raw values."""
        return self.env.probing.ceiling is not None and source in list(self.defaults)

    def without_endings(self, text: str) -> tuple[str, list[str]]:
        """A target's name, and the words that follow it, each after a colon."""
        parts = text.split(":")
        length = 1 if parts[0].partition("=")[0] in (*self.defaults, VALUE) else 2
        return ":".join(parts[:length]), parts[length:]

    def target(self, source: TargetSource, name: str) -> Target:
        """`name` is what messages call it."""
        if callable(source):
            rows = steps_of(name, source(self.episodes), self.episodes)
            return self._inferred(name, *self._finite(name, rows, None))
        if not isinstance(source, str):
            raise InputError(f"The target {name!r} must be a name, or a function of the episodes.")
        text, endings = self.without_endings(source)
        if len(endings) > 1 or not set(endings) <= set(_KINDS):
            raise InputError(f"{text} can be followed by :class or :number, but is {source!r}.")
        text, has_label, label = text.partition("=")
        kind = _KINDS[endings[0]] if endings else None
        if text in self.defaults and not (has_label or kind):
            return self._default(text)
        rows, known = self._finite(text, *self._rows(text))
        if has_label:
            rows = is_value(text, rows, label)
        kind = kind or ("class" if has_few_whole_values(rows) else likely_kind(rows))
        return Target.of(text, rows, kind, known)

    def _finite(self, name: str, rows: Rows, known: Known) -> tuple[Rows, Known]:
        """Less the steps at which the target is NaN or infinite."""
        if rows.dtype.kind != "f" or (finite := np.isfinite(rows).all(axis=1)).all():
            return rows, known
        if not finite.any():
            raise InputError(f"The target {name!r} holds NaN or infinite values at every step.")
        lost = f"{(~finite).sum():,} of {len(finite):,} steps"
        self.notes.append(f"{name} is NaN or infinite at {lost}, which are left out.")
        known = np.ones(len(rows), dtype=bool) if known is None else known.copy()
        known[known] = finite
        return rows[finite], known

    def _inferred(self, name: str, rows: Rows, known: Known) -> Target:
        kind = likely_kind(rows)
        if rows.dtype.kind in "iu" and (count := class_count(rows)) > MOST_CLASSES:
            self.notes.append(f"{name} takes {count:,} whole values, so it is read as a quantity.")
            kind = "number"
        elif kind == "number" and has_few_whole_values(rows):
            self.notes.append(f"{name} is read as a quantity. If it is a class, return integers.")
        return Target.of(name, rows, kind, known)

    def _default(self, name: str) -> Target:
        given, known = self._finite(name, steps_of(name, self.defaults[name], self.episodes), None)
        coded = Target.of(name, given, "number", known)
        rows = self._rows(name)[0]
        if rows.dtype.kind not in "biu" or class_count(rows) > MOST_CLASSES:
            return coded
        return replace(Target.of(name, rows, "class"), values=coded.values)

    def _rows(self, text: str) -> tuple[Rows, Known]:
        source, colon, key = text.partition(":")
        if colon and source == "info":
            return self._info(key)
        if colon and source == "obs":
            return self._observed(key), None
        if text in self.defaults:
            # The environment gives a discrete action already coded.
            given = self.episodes.actions if text == "action" else self.defaults[text]
        elif text == VALUE:
            return self._values(), None
        elif user_code.is_reference(text):
            function = user_code.resolve(text)
            with user_code.running(text):
                given = function(self.episodes)
        else:
            raise unknown_name("probe target", text, [*self.defaults, *_FORMS])
        return steps_of(text, given, self.episodes), None

    def _values(self) -> Rows:
        if self.policy is None or self.policy.critic is None:
            raise InputError("The target 'value' is the critic's, and this policy has no critic.")
        states = states_along(self.episodes, [self.policy])
        return activations(self.policy, states, VALUE).double().numpy(force=True)[:, None]

    def _info(self, key: str) -> tuple[Rows, Bool[np.ndarray, " step"]]:
        # A step's info comes with the next observation, and the last one's with none.
        infos = self.episodes.infos
        each = zip(infos.at_reset, infos, strict=True)
        seen = [info for first, steps in each for info in [first, *steps[:-1]]]
        entries = [info_entry(info, key) for info in seen]
        known = np.array([entry is not None for entry in entries])
        if not known.any():
            keys = sorted({str(name) for info in seen for name in info})
            if any(info_entry(steps[-1], key) is not None for steps in infos):
                raise InputError(f"info has {key!r} only as an episode ends, with no step after.")
            if not keys:
                raise InputError(
                    f"There is no info:{key}, since no info comes from {self.env.name}."
                )
            raise unknown_name("key of info", key, keys)
        try:
            rows = np.array([np.ravel(entry) for entry in entries if entry is not None])
        except ValueError:
            raise InputError(f"info[{key!r}] changes its shape from step to step.") from None
        if not known.all():
            self.notes.append(f"info has {key!r} at {known.sum():,} of {len(known):,} steps.")
        return rows, known

    def _observed(self, channel: str) -> Rows:
        seen = take(self.episodes.observations, self.episodes.alive)
        channels = Channels(seen, self.policy, self.env.channel_names)
        [(key, mask), *others] = channels.select([channel])[1].items()
        if others:
            raise InputError(f"obs:{channel} spans several keys. Probe them one at a time.")
        rows = channels.seen[key].reshape(-1, mask.numel())[:, mask.flatten()].double().numpy()
        is_whole = channels.is_discrete(key) or self._has_few_integers(key, rows)
        return rows.astype(np.int64) if is_whole else rows

    def _has_few_integers(self, key: str, rows: Rows) -> bool:
        # A Box of integers may hold a grid's objects, or an image's brightness.
        part = array_spaces(self.env.observation_space)[key]
        is_whole = np.issubdtype(part.dtype or float, np.integer)
        return is_whole and (not hasattr(part, "high") or class_count(rows) <= MOST_CLASSES)


PATTERN, WEIGHTS = "pattern", "weights"


def _independent(rows: Float[np.ndarray, "component unit"]) -> Float[np.ndarray, "kept unit"]:
    """The weights for the classes of a target add up to zero, so one adds nothing."""
    ranks = [np.linalg.matrix_rank(rows[: count + 1], rtol=1e-7) for count in range(len(rows))]
    return np.asarray(rows[np.diff(ranks, prepend=0) > 0])


def probe_direction(
    policy: HookedMesaPolicy, site: Site, trial: Trial, source: TargetSource
) -> Basis:
    """Fit a target's direction, which points towards its higher values or its second class.

    Args:
        policy: One that `trial` has fitted.
        site: Where to fit it. A convolution's channels are averaged over positions.
        trial: The seeds to fit on.
        source: A target as `probe` takes it. `:N` picks one of its components, counted from 1.
            `:pattern`, the default, is how the layer moves with the target, and `:weights` is what
            a ridge probe reads.
    """
    concepts = Concepts(record(policy, trial), trial.env, policy)
    name, endings = concepts.without_endings(source) if isinstance(source, str) else ("target", [])
    if {PATTERN, WEIGHTS} <= set(endings):
        raise InputError(f"{source} asks for both :{PATTERN} and :{WEIGHTS}.")
    if isinstance(source, str):
        source = ":".join([name, *(word for word in endings if word in _KINDS)])
    target, episodes = concepts.target(source, name), concepts.episodes
    split = split_of(episodes, trial.env).only(target.known) if WEIGHTS in endings else None
    if split.is_constant(target.values) if split else not np.ptp(target.values, axis=0).any():
        raise InputError(f"The target {name!r} is constant, so it has no direction.")
    states = states_along(episodes, [policy])
    units = activations(policy, states, site.name, site.unit_means).cpu().numpy()[target.known]
    if not np.isfinite(units).all():
        raise InputError(f"{site.name} holds NaN or infinite readings, so it has no direction.")
    if not np.ptp(units, axis=0).any():
        raise InputError(f"{site.name} never varies in these episodes, so it has no direction.")
    if split:
        if not concepts.is_registered(source):
            units = standardised(units, split.train, together=True)
        vectors = fit_probes(units, {name: target.values}, split)[name].weights
    else:
        vectors = (target.values - target.values.mean(axis=0)).T @ (units - units[0])
    number = ":".join(word for word in endings if word not in (*_KINDS, PATTERN, WEIGHTS))
    if number and number not in map(str, range(1, len(vectors) + 1)):
        raise InputError(f"{name} has the components 1 to {len(vectors)}, not {number!r}.")
    return Basis.spanning(vectors[int(number) - 1] if number else _independent(vectors).T)
