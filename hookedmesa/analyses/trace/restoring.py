"""Real episodes with a corrupted observation, and with clean activations put back at some steps."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor

from hookedmesa.analyses.channels import ByKey, Channels, by_key, stand_in
from hookedmesa.analyses.effects import Edited, Experiment
from hookedmesa.analyses.watch.picks import Scores
from hookedmesa.episodes.states import visited_states
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError, option
from hookedmesa.interventions.donors import Live
from hookedmesa.interventions.edits import Edit, Replace
from hookedmesa.interventions.intervention import Intervention
from hookedmesa.policy.encoder import as_tensor, parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import MEMORY, OBSERVATION
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import Rows, mapped
from hookedmesa.stats.ratios import Estimate, differs, mean_estimate, ratio_estimate
from hookedmesa.user_code import running

# How a sentence says each method.
_SAID = {"mean": "set to the mean", "zero": "set to zero", "resample": "resampled"}
Corrupt = int | str | Iterable[int | str] | Callable[[Any], Any]
WINDOWS, MOST_SINGLE_STEPS, MOST_WINDOWS, MOST_NAMED = 6, 16, 256, 24
# The share of the loss that one step must account for, to be called the step of entry.
JUMP = 0.5
# A site's name, and the number of one of its units.
Unit = tuple[str, int]
Units = frozenset[Unit]


class Corruption(NamedTuple):
    """`changed` goes from a step to the corrupted arrays of its observation, which have `keys`."""

    description: str
    changed: Callable[[Step], ByKey]
    keys: tuple[str, ...]
    notes: Sequence[str] = ()

    def __call__(self, step: Step) -> Rows:
        """The whole observation, laid out as the environment gives it."""
        parts: ByKey = by_key(step.obs) | self.changed(step)
        return parts.get("", parts)

    def interventions(self, policy: HookedMesaPolicy) -> list[Intervention]:
        """They leave `step.obs` alone, so a `Live` donor still sees the clean observation."""
        encoders = parts_of(policy.encoder)

        def donor(key: str, site: str, step: Step) -> Shaped[Tensor, "row ..."]:
            return encoders[key].as_rows(self.changed(step)[key])

        sites = dict(zip(encoders, policy.input_sites(OBSERVATION), strict=True))
        return [Intervention(sites[key], donor=partial(donor, key)) for key in self.keys]


def _by_function(function: Callable[[Any], Any], policy: HookedMesaPolicy) -> Corruption:
    name, keys = getattr(function, "__name__", type(function).__name__), parts_of(policy.encoder)

    def checked(key: str, given: Any, clean: Tensor) -> Shaped[Tensor, "row ..."]:
        part = torch.empty(0) if given is None else as_tensor(given).to(clean.device)
        # A reading that is not finite may be passed on.
        if part.shape != clean.shape or (clean.isfinite() & ~part.isfinite()).any():
            raise InputError(
                f"The corruption {name} must return finite observations like those that it is "
                f"given, with {key or 'the batch'} of shape {tuple(clean.shape)}."
            )
        return part

    def changed(step: Step) -> ByKey:
        with running(f"The corruption {name}"):
            given = by_key(function(mapped(Tensor.clone, step.obs)))
        return {key: checked(key, given.get(key), by_key(step.obs)[key]) for key in keys}

    return Corruption(f"the observation passed through {name}", changed, tuple(keys))


def corruption_of(
    corrupt: Corrupt, method: str | None, policy: HookedMesaPolicy, fitting: Trial
) -> Corruption:
    """Means and resampled values are those of the policy's clean episodes on `fitting`."""
    if callable(corrupt):
        if method is not None:
            raise InputError(f"A function decides the corrupted values, so {method} has no use.")
        return _by_function(corrupt, policy)
    entries = [corrupt] if isinstance(corrupt, str | int | np.number | float) else list(corrupt)
    if not entries:
        raise InputError(f"{option('corrupt')} must name at least one input.")
    channels = Channels(visited_states([policy], fitting).obs, policy, fitting.env.channel_names)
    method = method or "mean"
    labels, masks = channels.select(entries)
    notes = channels.unusual_readings(masks) if method == "mean" else []
    masks = {key: mask.to(fitting.device) for key, mask in masks.items() if channels.site(key)}
    discrete = set(filter(channels.is_discrete, masks))
    seen = {key: channels.seen[key].to(fitting.device) for key in masks}
    fillers = {key: stand_in(seen[key], method, key in discrete) for key in masks}

    def changed(step: Step) -> ByKey:
        clean = by_key(step.obs)
        return {k: torch.where(mask, fillers[k](k, step), clean[k]) for k, mask in masks.items()}

    how = _SAID[method]
    if method == "mean" and discrete:
        how = "set to the most common value" if discrete == set(masks) else "set to mean or mode"
    return Corruption(f"{', '.join(labels)} {how}", changed, tuple(masks), notes)


def by_site(units: Iterable[Unit]) -> dict[str, list[int]]:
    grouped: dict[str, list[int]] = {}
    for site, unit in sorted(units):
        grouped.setdefault(site, []).append(unit)
    return grouped


class Restoration(NamedTuple):
    """What is put back at each of some sites, and at which steps. By default, at all of them."""

    name: str
    edits: tuple[tuple[str, Edit], ...]
    steps: range | None = None

    @staticmethod
    def of(units: Iterable[Unit]) -> "Restoration":
        chosen = by_site(units)
        edits = tuple((site, Replace(tuple(members))) for site, members in chosen.items())
        return Restoration(units_text(chosen), edits)

    @staticmethod
    def whole(site: str, steps: range | None = None) -> "Restoration":
        return Restoration(site, ((site, Replace()),), steps)

    def interventions(self, clean: Live) -> list[Intervention]:
        steps = self.steps
        when = None if steps is None else lambda step: step.number in steps
        return [Intervention(site, edit, clean, when) for site, edit in self.edits]


def units_text(units: Mapping[str, Sequence[int]], kinds: Mapping[str, str] = {}) -> str:
    """`kinds` has the sites whose units are heads or tokens."""
    said = []
    for site, members in units.items():
        noun = kinds.get(site, "unit") + ("s" if len(members) > 1 else "")
        listed = f"{noun} {', '.join(map(str, members))}"
        said.append(
            f"{listed if len(members) <= MOST_NAMED else f'{len(members)} {noun}'} of {site}"
        )
    return " and ".join(said)


class Restorer(Experiment):
    """The loss that a corruption causes on a trial's seeds, and the share that each restoration
    wins back. It leaves out the seeds whose episodes the corruption `failed`."""

    def __init__(self, policy: HookedMesaPolicy, corruption: Corruption, trial: Trial) -> None:
        whole, arm = Experiment(policy, trial), corruption.interventions(policy)
        said = len(trial.notes)
        [run] = whole.run([(f"with {corruption.description}", arm)], "Corrupting")
        ran = np.isfinite(run.scores)
        if ran.sum() < 2:
            raise InputError(f"Too few episodes finish to trace anything. {trial.notes[said]}")
        clean, corrupted = ({n: r[n][ran] for n in r} for r in (whole.unedited, run.readouts))
        super().__init__(policy, trial.on(compress(trial.seeds, ran)), clean)
        self.corruption, self.corrupted = corruption, Edited(arm, corrupted, run.scores[ran])
        self.change, self.failed = self.corrupted.scores - self.before, int((~ran).sum())
        self.lengths = np.stack([clean["steps"], corrupted["steps"]]).astype(int)
        self._runs: dict[Restoration, Edited] = {}

    def restored(self, restorations: Sequence[Restoration]) -> list[Edited]:
        """None is run twice."""
        if new := [each for each in dict.fromkeys(restorations) if each not in self._runs]:
            clean, arm = Live(self.policy), self.corrupted.arm
            edits = [(f"with {e.name} restored", [*arm, *e.interventions(clean)]) for e in new]
            self._runs.update(zip(new, self.run(edits, "Restoring"), strict=True))
        return [self._runs[each] for each in restorations]

    def share(self, gains: Scores) -> Estimate:
        """Of the way from the corrupted policy's mean readout to the clean one's. An episode that
        fails wins nothing back."""
        return ratio_estimate(np.nan_to_num(gains), -self.change)

    def shares(self, restorations: Sequence[Restoration]) -> list[Estimate]:
        return [self.share(e.scores - self.corrupted.scores) for e in self.restored(restorations)]


@dataclass(frozen=True)
class Loss:
    """What a corruption does.

    Attributes:
        clean: The mean readout, and `corrupted` that under the corruption.
        change: From one to the other. `fitting_change` is that on the seeds of the search.
        is_clear: Whether both sets of seeds show it.
        word: `loss`, unless it is a gain or the readout has no better way; and then `change`.
        failed: How many episodes it made fail, which are left out.
    """

    clean: float
    corrupted: float
    change: Estimate
    fitting_change: Estimate
    is_clear: bool
    word: str
    failed: int

    @staticmethod
    def of(scored: Restorer, fitting: Restorer) -> "Loss":
        here, there = mean_estimate(scored.change), mean_estimate(fitting.change)
        shown = all(differs(each.before, each.corrupted.scores) for each in (scored, fitting))
        means = scored.baseline, float(scored.corrupted.scores.mean())
        is_clear, direction = shown and here.value * there.value > 0, scored.trial.direction()
        is_loss = direction is not None and not (is_clear and direction * here.value > 0)
        return Loss(*means, here, there, is_clear, "loss" if is_loss else "change", scored.failed)


class MemoryEntry(NamedTuple):
    """The observation of `step`, counted from 0, puts the input into memory. A clean memory as it
    enters each step up to that one restores the share `before`, and up to the next, `after`."""

    step: int
    before: Estimate
    after: Estimate


def memory_entry(fitting: Restorer, scoring: Restorer) -> MemoryEntry | None:
    """Found by bisection on the fitting seeds. None unless the other seeds confirm the jump."""

    def through(step: int) -> Restoration:
        return Restoration.whole(MEMORY, range(step + 1))

    early, late = 0, int(fitting.lengths.max()) - 1
    if late < 1 or fitting.shares([through(late)])[0].value < JUMP:
        return None
    while late - early > 1:
        middle = (early + late) // 2
        enough = fitting.shares([through(middle)])[0].value >= JUMP
        early, late = (early, middle) if enough else (middle, late)
    ends = [through(early), through(late)]
    before, after = scoring.restored(ends)
    is_confirmed = scoring.share(after.scores - before.scores).low >= JUMP
    return MemoryEntry(early, *scoring.shares(ends)) if is_confirmed else None


def windows_of(restorer: Restorer, width: int | None) -> list[range]:
    """They cover the longest clean or corrupted episode."""
    steps = int(restorer.lengths.max())
    if width is None:
        single = restorer.policy.has_memory and steps <= MOST_SINGLE_STEPS
        width = 1 if single else math.ceil(steps / WINDOWS)
    if steps > width * MOST_WINDOWS:
        raise InputError(
            f"Episodes last up to {steps:,} steps, and the limit is {MOST_WINDOWS} windows. "
            f"Pass {option('window', 'N')} with N at least {math.ceil(steps / MOST_WINDOWS)}."
        )
    return [range(first, min(first + width, steps)) for first in range(0, steps, width)]


def split_around(windows: list[range], step: int) -> list[range]:
    """`step` and the one after it each get a window of their own."""
    end = windows[-1].stop
    edges = {end, *(window.start for window in windows), *range(step, min(step + 3, end))}
    return [range(*pair) for pair in pairwise(sorted(edges))]
