"""The actor of a sweep: one policy, with each arm's interventions on that arm's rows."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hookedmesa.episodes.loop import Move
from hookedmesa.episodes.rows import joined, size
from hookedmesa.episodes.runner import Runner
from hookedmesa.episodes.spans import Arm, Span, Values, spans_of
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError
from hookedmesa.interventions.donors import Live
from hookedmesa.interventions.intervention import as_site_rows
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import ACTION, is_critics
from hookedmesa.policy.step import RowIndex, Step


class _Edit(NamedTuple):
    span: Span
    rows: RowIndex
    donated: Values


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
        self.recipient, self.keep = recipient, keep
        self._spans = spans_of(arms, recipient.policy.site)
        self._sites = {span.intervention.site: span.site for span in self._spans}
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
        self._present: list[tuple[Span, slice]] = []

    @property
    def needs_masks(self) -> bool:
        return any(runner.policy.head.masked for runner in (self.recipient, *self._live.values()))

    def _active(self, step: Step) -> list[tuple[Span, RowIndex]]:
        if step.places is not self._places:
            self._places = step.places
            edges = torch.searchsorted(step.places, self._first_places).tolist()
            held = (span for span in self._spans if edges[span.first] < edges[span.end])
            self._present = [(span, slice(edges[span.first], edges[span.end])) for span in held]
        active: list[tuple[Span, RowIndex]] = []
        for span, rows in self._present:
            each = span.intervention
            chosen = True if each.when is None else each.chosen_rows(step.only(rows))
            if chosen is not False:
                active.append((span, rows if chosen is True else chosen + rows.start))
        return active

    def _edits(self, step: Step) -> list[_Edit]:
        """What acts at this step. Each donor is called once for each site."""
        active, device = self._active(step), step.rows.device
        groups: dict[tuple[str, object], list[int]] = {}
        for index, each in enumerate(span.intervention for span, _ in active):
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
                given = active[group[0]][0].intervention.donor(site, step.only(rows[site, source]))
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

    def _apply(self, step: Step, edits: list[_Edit], value: Values) -> Values:
        edited = value.clone()
        for span, rows, donated in edits:
            given = self._cast(span.site.name, donated, value.dtype)
            edited[rows] = span.apply(step.arms[rows], edited[rows], given)
        return edited

    def __call__(self, step: Step) -> Move:
        by_site: dict[str, list[_Edit]] = {}
        for edit in self._edits(step) if self._spans else ():
            by_site.setdefault(edit.span.intervention.site, []).append(edit)
        if not self._skips:
            taps = {site: partial(self._apply, step, edits) for site, edits in by_site.items()}
            return self.recipient.move(step, taps, self.keep)
        policy, given = self.recipient.policy, {}
        for site, edits in by_site.items():
            dtype = torch.int64 if site == ACTION and policy.head.discrete else policy.dtype
            parts = [self._cast(site, edit.donated, dtype) for edit in edits]
            rows = joined([edit.rows for edit in edits], step.rows.device)
            given[site] = rows, parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
        return Move(self.recipient.resume(step, given))
