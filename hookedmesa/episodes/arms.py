"""The actor of a sweep: one policy, with each arm's interventions on that arm's rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Shaped
from torch import Tensor

from hookedmesa.episodes.loop import Move
from hookedmesa.episodes.rows import joined, size
from hookedmesa.episodes.runner import Runner
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError
from hookedmesa.interventions.donors import Live
from hookedmesa.interventions.intervention import Intervention, as_site_rows
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import ACTION, is_critics
from hookedmesa.policy.step import RowIndex, Step

Arm = Sequence[Intervention]
Values = Shaped[Tensor, "row ..."]


@dataclass
class _Span:
    """Neighbouring arms that have one and the same intervention, which is then called once."""

    intervention: Intervention
    first: int
    end: int


class _Edit(NamedTuple):
    intervention: Intervention
    rows: RowIndex
    donated: Values


def _spans(arms: Sequence[Arm]) -> list[_Span]:
    """Every arm's first intervention, then every arm's second, and so on."""
    spans: list[_Span] = []
    for position in range(max(map(len, arms))):
        last = None
        for number, arm in enumerate(arms):
            if position >= len(arm):
                continue
            if last is not None and last.intervention is arm[position] and last.end == number:
                last.end += 1
            else:
                spans.append(last := _Span(arm[position], number, number + 1))
    return spans


def replaces_whole_sites(arms: Sequence[Arm]) -> bool:
    return all(len(arm) <= 1 and all(each.replaces_all for each in arm) for arm in arms)


class ArmsActor:
    def __init__(
        self,
        recipient: Runner,
        arms: Sequence[Arm],
        trial: Trial,
        keep: Collection[str] = (),
        packed: bool = True,
    ) -> None:
        self.recipient, self.keep, self._spans = recipient, keep, _spans(arms)
        self._sites = {
            s.intervention.site: recipient.policy.site(s.intervention.site) for s in self._spans
        }
        self._live: dict[HookedMesaPolicy, Runner] = {}
        for span in self._spans:
            donor = span.intervention.donor
            if type(donor) is Live:
                if donor.policy not in self._live:
                    self._live[donor.policy] = Runner(donor.policy, trial, packed=packed)
                runner = self._live[donor.policy]
                runner.follows_critic |= is_critics(runner.policy.site(span.intervention.site).name)
        self._skips = not keep and replaces_whole_sites(arms) and recipient.can_skip_to(self._sites)
        self._first_places = torch.arange(len(arms) + 1, device=trial.device) * len(trial.seeds)
        self._places: Tensor | None = None
        self._edges: list[int] = []

    @property
    def needs_masks(self) -> bool:
        return any(runner.policy.head.masked for runner in (self.recipient, *self._live.values()))

    def _active(self, step: Step) -> list[tuple[Intervention, RowIndex]]:
        if step.places is not self._places:
            self._places = step.places
            self._edges = torch.searchsorted(step.places, self._first_places).tolist()
        active: list[tuple[Intervention, RowIndex]] = []
        for span in self._spans:
            rows, each = slice(self._edges[span.first], self._edges[span.end]), span.intervention
            if rows.start == rows.stop:
                continue
            chosen = True if each.when is None else each.chosen_rows(step.only(rows))
            if chosen is not False:
                active.append((each, rows if chosen is True else chosen + rows.start))
        return active

    def _edits(self, step: Step) -> list[_Edit]:
        """What acts at this step. Each donor is called once for each site."""
        active, device = self._active(step), step.rows.device
        groups: dict[tuple[str, object], list[int]] = {}
        for index, (each, _) in enumerate(active):
            giver = each.donor.policy if type(each.donor) is Live else id(each.donor)
            groups.setdefault((each.site, giver), []).append(index)
        rows = {key: joined([active[i][1] for i in group], device) for key, group in groups.items()}
        live = {
            policy: runner.values(step, {site: r for (site, by), r in rows.items() if by is policy})
            for policy, runner in self._live.items()
        }
        edits: dict[int, _Edit] = {}
        for (site, source), group in groups.items():
            if isinstance(source, HookedMesaPolicy):
                given = live[source][site]
            else:
                given = active[group[0]][0].donor(site, step.only(rows[site, source]))
            given = as_site_rows(given, self._sites[site], size(rows[site, source])).to(device)
            parts = given.split([size(active[index][1]) for index in group])
            edits |= {i: _Edit(*active[i], part) for i, part in zip(group, parts, strict=True)}
        return [edits[index] for index in range(len(active))]

    def _cast(self, site: str, donated: Values, dtype: torch.dtype) -> Values:
        if donated.dtype == dtype:
            return donated
        if not dtype.is_floating_point and not (donated == donated.to(dtype)).all():
            raise InputError(f"{site} holds whole numbers, and its donor gave others.")
        return donated.to(dtype)

    def _apply(self, edits: list[_Edit], value: Values) -> Values:
        edited = value.clone()
        for each, rows, donated in edits:
            site = self._sites[each.site]
            edited[rows] = each.apply(
                site, edited[rows], self._cast(each.site, donated, value.dtype)
            )
        return edited

    def __call__(self, step: Step) -> Move:
        by_site: dict[str, list[_Edit]] = {}
        for edit in self._edits(step) if self._spans else ():
            by_site.setdefault(edit.intervention.site, []).append(edit)
        if not self._skips:
            taps = {site: partial(self._apply, edits) for site, edits in by_site.items()}
            return self.recipient.move(step, taps, self.keep)
        policy, given = self.recipient.policy, {}
        for site, edits in by_site.items():
            dtype = torch.int64 if site == ACTION and policy.head.discrete else policy.dtype
            parts = [self._cast(site, edit.donated, dtype) for edit in edits]
            rows = joined([edit.rows for edit in edits], step.rows.device)
            given[site] = rows, parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
        return Move(self.recipient.resume(step, given))
