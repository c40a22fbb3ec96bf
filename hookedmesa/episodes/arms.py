"""Arms, and the runner that gives each arm's rows that arm's agent and interventions."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from hookedmesa.envs.record import Moment
from hookedmesa.episodes.runner import (
    ControllerRunner,
    Move,
    NetworkRunner,
    Runner,
    Values,
    joined,
    size,
)
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError
from hookedmesa.interventions.donors import Constant, Live, current_fit
from hookedmesa.interventions.edits import Affine, Replace, Switch, UnitEdit
from hookedmesa.interventions.intervention import (
    Agent,
    Decider,
    Intervention,
    JointCondition,
    as_site_rows,
    unwrapped,
)
from hookedmesa.policy.controllers import Controller
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.hooks import HookList, as_dtype
from hookedmesa.policy.kernels import SameInAnyBatch
from hookedmesa.policy.sites import ACTION, Site, is_critics, per_unit
from hookedmesa.policy.step import RowIndex, Step
from hookedmesa.policy.wiring import Tap

# Kept like a site: whether any intervention acted on each row. Where an arm ends with a live donor,
# only that hand-over counts, since the agent that it relieves may have interventions of its own.
EDITED = "edited"


@dataclass(frozen=True)
class Arm:
    """One side of a comparison in a `sweep`. What it leaves out is the sweep's.

    Args:
        agent: Whatever `evaluate` takes.
        env: Whatever `Trial.of` takes. It gets none of the sweep's wrappers or step limit.
        seeds: Its own. A `Moment` in place of a seed makes a branch: the episode is as it was up to
            there, the agent has seen all of that, and then it acts.
        interventions: On the agent. In a branch they act from its moment on.
        name: What errors and notes call it.
    """

    agent: Any = None
    env: Any = None
    seeds: Sequence[int | Moment] | None = None
    interventions: Sequence[Intervention] = ()
    name: str = ""


@dataclass
class _Span:
    """Neighbouring arms whose interventions can be applied in one call.

    Attributes:
        own: Each arm's. They are one object, or differ only in their numbers or their `when`.
        first: The first arm's position.
        counts: Whether it counts for `EDITED`.
        units: Which each arm replaces, if they differ.
        affine: Their gains and offsets, with an axis for the arm in front, if they differ.
    """

    own: list[Intervention]
    site: Site
    first: int
    counts: bool
    units: Bool[Tensor, "arm unit"] | None = None
    affine: Affine | None = None

    def takes(self, other: Intervention) -> bool:
        mine = self.own[0]
        is_live = type(mine.donor) is Live and mine.donor == other.donor
        a, b = mine.edit, other.edit
        is_affine = type(a) is Affine and type(b) is Affine and a.bounds is b.bounds
        is_affine = is_affine and type(mine.donor) is type(other.donor) is Constant
        is_alike = is_live or is_affine or mine.donor is other.donor
        if mine is other or mine.site != other.site or not is_alike:
            return mine is other
        joint = isinstance(mine.when, JointCondition) and type(mine.when) is type(other.when)
        return (
            (is_affine or (type(a) is Replace and type(b) is Replace))
            and mine.replaces_all == other.replaces_all
            and (joint or mine.when is other.when)
        )

    def finish(self, device: torch.device) -> None:
        mine = self.own[0]
        edits: list[Any] = [each.edit for each in self.own]
        differ = any(each is not mine.edit for each in edits)
        if differ and type(mine.edit) is Affine:
            last = torch.empty(1, *self.site.shape).movedim(self.site.unit_axis, -1)[0]
            gains = torch.stack([each.gain.expand_as(last) for each in edits])
            offsets = torch.stack([each.offset.expand_as(last) for each in edits])
            self.affine = Affine(gains.to(device), offsets.to(device), mine.edit.bounds)
        elif differ and not mine.replaces_all:
            none = torch.zeros(self.site.units, dtype=torch.bool)
            self.units = torch.stack([each.edit(none, ~none) for each in self.own]).to(device)

    def decider(self, step: Step, arms: Int[Tensor, " row"]) -> Decider | None:
        """For its rows of a step, each with its arm's position."""
        conditions: list[Any] = [each.when for each in self.own]
        if not isinstance(conditions[0], JointCondition):
            return None
        return conditions[0].together(conditions, step, arms - self.first)


def _spans(arms: Sequence[Sequence[Intervention]], site_of: Callable[[str], Site]) -> list[_Span]:
    """Every arm's first intervention, then every arm's second, and so on."""
    spans: list[_Span] = []
    for position in range(max(map(len, arms))):
        last = None
        for number, arm in enumerate(arms):
            if position >= len(arm):
                last = None
            elif last is not None and last.takes(arm[position]):
                last.own.append(arm[position])
            else:
                counts = position == len(arm) - 1 or type(arm[-1].donor) is not Live
                last = _Span([arm[position]], site_of(arm[position].site), number, counts)
                spans.append(last)
    return spans


class _Edit(NamedTuple):
    span: _Span
    rows: RowIndex
    donated: Values


@dataclass
class Runners:
    """Makes them for a trial. Each network is fitted and packed once.

    Attributes:
        controllers: Those of the batch that is running.
    """

    trial: Trial
    exact: bool = False
    controllers: list[ControllerRunner] = field(default_factory=list)
    _ready: dict[Agent, HookedMesaPolicy] = field(default_factory=dict)

    def __reduce__(self) -> tuple[object, ...]:
        return Runners, (self.trial.on([]), self.exact)

    def of(self, agent: Agent, hooks: HookList = ()) -> Runner:
        driver, interventions = unwrapped(agent)
        if interventions:
            return _Intervening(self, self.of(driver, hooks), [interventions], None)
        if driver not in self._ready:
            # Fitting may make a controller of a network, as of one that a whole team shares.
            fitted = self.trial.fitted(driver)  # type: ignore[type-var]
            if isinstance(fitted, Controller):
                if hooks:
                    name = fitted.info.name
                    raise InputError(f"{name} is a controller, with no network to hook.")
                self.controllers.append(ControllerRunner(fitted, self.trial.env, self.trial.sample))
                return self.controllers[-1]
            self._ready[driver] = fitted if self.exact else self.trial.packed(fitted)
        return NetworkRunner(self._ready[driver], self.trial.sample, hooks)

    def of_arms(self, arms: Mapping[int, Arm], hooks: HookList) -> Runner:
        """By their numbers, which rise. Their agents are networks or controllers."""
        groups: dict[int, Runner] = {}
        for driver, alike in groupby(arms, key=lambda number: arms[number].agent):
            numbers, runner = list(alike), self.of(driver, hooks)
            lists = [arms[number].interventions for number in numbers]
            groups[numbers[0]] = _Intervening(self, runner, lists, np.array(numbers))
        return _Abreast(groups) if len(groups) > 1 else groups[min(groups)]


class _Intervening(Runner):
    """One driver, with each arm's interventions. Without `numbers`, all rows are of one arm."""

    def __init__(
        self,
        runners: Runners,
        driver: Runner,
        arms: Sequence[Sequence[Intervention]],
        numbers: Int[np.ndarray, " arm"] | None,
    ) -> None:
        self._driver, self._numbers, self._spans = driver, numbers, _spans(arms, driver.site)
        for span in self._spans:
            span.finish(runners.trial.device)
        self._rounding = nullcontext() if runners.exact else SameInAnyBatch()
        self._fit = cache(lambda policy: runners.trial.env.fit(policy))
        self._live: dict[Agent, Runner] = {}
        for each in (span.own[0] for span in self._spans):
            if type(each.donor) is Live:
                if each.donor.policy not in self._live:
                    self._live[each.donor.policy] = runners.of(each.donor.policy)
                donor = self._live[each.donor.policy]
                donor.follows_critic |= is_critics(donor.site(each.site).name)
        everyone = [driver, *self._live.values()]
        self._with_state = [each for each in everyone if each.has_state]
        self.has_state = bool(self._with_state)
        self.needs_masks = any(each.needs_masks for each in everyone)
        # Where a site is replaced whole, the layers before it need not run.
        self._skips = (
            isinstance(driver, NetworkRunner)
            and all(len(arm) <= 1 for arm in arms)
            and all(span.own[0].replaces_all or span.site.name == ACTION for span in self._spans)
            and driver.can_skip_to({span.own[0].site for span in self._spans})
        )
        self._arms = torch.zeros(0, dtype=torch.int64)
        self._present: list[tuple[_Span, slice, Decider | None]] = []

    def site(self, name: str) -> Site:
        return self._driver.site(name)

    def tell(self, step: Step, sent: Values, reward: Float[Tensor, " row"]) -> None:
        for runner in self._with_state:
            runner.tell(step, sent, reward)

    def _active(self, step: Step) -> list[tuple[_Span, RowIndex]]:
        # Rows only ever leave a batch.
        if len(step.rows) != len(self._arms):
            own = step.arms.cpu().numpy()
            arms = 0 * own if self._numbers is None else self._numbers.searchsorted(own)
            self._arms = torch.from_numpy(arms).to(step.arms.device)
            ends = ([span.first, span.first + len(span.own)] for span in self._spans)
            edges = zip(self._spans, arms.searchsorted(list(ends)).tolist(), strict=True)
            self._present = [
                (span, rows := slice(a, b), span.decider(step.only(rows), self._arms[rows]))
                for span, (a, b) in edges
                if a < b
            ]
        active: list[tuple[_Span, RowIndex]] = []
        for span, rows, decide in self._present:
            chosen: bool | Tensor = True
            if span.own[0].when is not None:
                own_step = step if size(rows) == len(self._arms) else step.only(rows)
                if decide is None:
                    chosen = span.own[0].chosen_rows(own_step)
                elif not size(chosen := decide(own_step).nonzero()[:, 0]):
                    continue
            if chosen is not False:
                active.append((span, rows if chosen is True else chosen + rows.start))
        return active

    def _edits(self, step: Step) -> list[_Edit]:
        """What acts at this step. Each donor is called once for each site."""
        active, device = self._active(step), step.rows.device
        groups: dict[tuple[str, object], list[int]] = {}
        for index, each in enumerate(span.own[0] for span, _ in active):
            giver = each.donor.policy if type(each.donor) is Live else id(each.donor)
            groups.setdefault((each.site, giver), []).append(index)
        rows = {key: joined([active[i][1] for i in group], device) for key, group in groups.items()}
        live: dict[object, dict[str, Values]] = {
            agent: runner.values(step, {site: r for (site, by), r in rows.items() if by is agent})
            for agent, runner in self._live.items()
        }
        edits: dict[int, _Edit] = {}
        for (site, source), group in groups.items():
            span, own = active[group[0]][0], rows[site, source]
            given = (
                live[source][site] if source in live else span.own[0].donor(site, step.only(own))
            )
            given = as_site_rows(given, span.site, size(own)).to(device)
            parts = given.split([size(active[i][1]) for i in group]) if group[1:] else [given]
            edits |= {i: _Edit(*active[i], part) for i, part in zip(group, parts, strict=True)}
        return [edits[index] for index in range(len(active))]

    def _own(self, span: _Span, rows: RowIndex) -> Int[Tensor, " chosen"]:
        """Which of the span's arms each of the rows belongs to."""
        return self._arms[rows] - span.first

    def _apply(self, edits: list[_Edit], acted: Tensor | None, value: Values) -> Values:
        edited = value.clone()
        for span, rows, donated in edits:
            each, before = span.own[0], edited[rows]
            given = as_dtype(span.site.name, donated, value.dtype)
            if span.affine is not None:
                own, (gains, offsets, bounds) = self._own(span, rows), vars(span.affine).values()
                each = replace(each, edit=Affine(gains[own], offsets[own], bounds))
            if span.units is not None:
                chosen = span.units[self._own(span, rows)]
                after = given.where(per_unit(span.site, chosen), before)
            else:
                is_exact = type(each.edit) in (Replace, Affine, Switch)
                with nullcontext() if is_exact else self._rounding:
                    after = each.apply(span.site, before, given)
            # An edit that is a function decides for itself where it acts.
            if acted is not None and span.counts and not isinstance(each.edit, UnitEdit):
                acted[rows] |= (after != before).reshape(len(after), -1).any(dim=1)
            edited[rows] = after
        return edited

    def _resumed(self, step: Step, by_site: dict[str, list[_Edit]], acted: Tensor | None) -> Values:
        driver, given = self._driver, {}
        assert isinstance(driver, NetworkRunner)
        for site, edits in by_site.items():
            if whole := [edit for edit in edits if edit.span.own[0].replaces_all]:
                is_choice = site == ACTION and driver.policy.head.discrete
                dtype = torch.int64 if is_choice else driver.policy.dtype
                parts = [as_dtype(site, edit.donated, dtype) for edit in whole]
                rows = joined([edit.rows for edit in whole], step.rows.device)
                given[site] = rows, parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
        action = driver.resume(step, given)
        rest = [edit for edit in by_site.get(ACTION, ()) if not edit.span.own[0].replaces_all]
        return self._apply(rest, acted, action) if rest else action

    def move(self, step: Step, keep: Collection[str] = (), edits: Mapping[str, Tap] = {}) -> Move:
        sites = [site for site in keep if site != EDITED]
        acted = torch.zeros_like(step.running) if EDITED in keep else None
        by_site: dict[str, list[_Edit]] = {}
        token = current_fit.set(self._fit)
        try:
            acting = self._edits(step) if self._spans else ()
        finally:
            current_fit.reset(token)
        for edit in acting:
            by_site.setdefault(edit.span.own[0].site, []).append(edit)
            if (
                acted is not None
                and edit.span.counts
                and isinstance(edit.span.own[0].edit, UnitEdit)
            ):
                acted[edit.rows] = True
        if self._skips and not sites:
            move = Move(self._resumed(step, by_site, acted))
        else:
            taps = {site: partial(self._apply, own, acted) for site, own in by_site.items()}
            self._driver.follows_critic |= self.follows_critic
            move = self._driver.move(step, sites, taps)
        return move if acted is None else move._replace(kept={**move.kept, EDITED: acted})


class _Abreast(Runner):
    """Several, each on the rows from its first arm's number up to the next one's."""

    def __init__(self, runners: Mapping[int, Runner]) -> None:
        self._runners, self._rows = runners, 0
        self.has_state = any(each.has_state for each in runners.values())
        self.needs_masks = any(each.needs_masks for each in runners.values())

    def site(self, name: str) -> Site:
        return next(iter(self._runners.values())).site(name)

    def move(self, step: Step, keep: Collection[str] = (), edits: Mapping[str, Tap] = {}) -> Move:
        if len(step.rows) != self._rows:
            self._rows = len(step.rows)
            firsts = step.arms.cpu().numpy().searchsorted([*self._runners]).tolist()
            each = zip(self._runners.values(), firsts, [*firsts[1:], self._rows], strict=True)
            self._present = [(runner, slice(a, b)) for runner, a, b in each if a < b]
        moves = [runner.move(step.only(rows), keep) for runner, rows in self._present]
        kept = {site: torch.cat([move.kept[site] for move in moves]) for site in keep}
        return Move(torch.cat([move.action for move in moves]), kept)

    def tell(self, step: Step, sent: Values, reward: Float[Tensor, " row"]) -> None:
        for runner, rows in self._present:
            if runner.has_state:
                runner.tell(step.only(rows), sent[rows], reward[rows])
