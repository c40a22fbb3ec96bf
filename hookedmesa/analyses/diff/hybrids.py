"""Each candidate as a pair of agents, and running those in both directions within the budget."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from hookedmesa.analyses.diff.budget import Budget
from hookedmesa.analyses.diff.candidates import (
    Candidate,
    Choices,
    Inputs,
    Layers,
    OnSchedule,
    Parts,
    Rule,
    Schedule,
    Where,
)
from hookedmesa.analyses.diff.visits import Sides, Visits
from hookedmesa.envs.observed import is_image
from hookedmesa.envs.protocol import Batch
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.arms import EDITED, Arm
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import Log
from hookedmesa.interventions.donors import Live, Resample
from hookedmesa.interventions.edits import Edit, Replace
from hookedmesa.interventions.intervention import Intervened, Intervention, members, network_of
from hookedmesa.matching.lineage import UnmatchableError, require_same_layout, shared_lineage
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import ACTION, OBSERVATION
from hookedmesa.policy.step import Step
from hookedmesa.policy.variants import weighted_layers, with_weights

Both = Float[np.ndarray, "2 seed"]
DIRECTIONS = ("rescue", "break")


class Runs(NamedTuple):
    """A candidate's rescue and break; for `Inputs`, the better and the worse policy.

    Attributes:
        scores: The readout, with the sign that makes more better. NaN where an episode failed.
        handed: How many of each episode's `steps` were handed over.
        held: Which ones, with the episodes end to end.
    """

    scores: Both
    steps: Both
    handed: Both
    held: Sequence[Bool[np.ndarray, " _step"]] = ()

    def mirrored(self) -> "Runs":
        """A condition's rescue is the same hybrid as its complement's break."""
        return Runs(self.scores[::-1], self.steps[::-1], (self.steps - self.handed)[::-1])

    def shares(self, weights: Float[np.ndarray, " seed"] | float = 1.0) -> Float[np.ndarray, "2"]:
        """The part of the steps that is handed over, in each direction."""
        return np.asarray((weights * self.handed).sum(axis=1) / (weights * self.steps).sum(axis=1))


def seed_effects(candidate: object, scores: Both, alone: Both) -> Both:
    """Each seed's rescue and break, not yet divided by the gap. For `Inputs`, its two losses."""
    if isinstance(candidate, Inputs):
        return np.asarray(alone - scores)
    return np.array([scores[0] - alone[1], alone[0] - scores[1]])


def _differ(first: nn.Module, second: nn.Module) -> bool:
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() != theirs.keys() or not all(ours[key].equal(theirs[key]) for key in ours)


def swappable_layers(sides: Sides, one_run: bool = False) -> list[Layers]:
    """Each weighted layer that differs, if the two are networks of one lineage."""
    better, worse = sides
    if not (isinstance(better, HookedMesaPolicy) and isinstance(worse, HookedMesaPolicy)):
        return []
    try:
        require_same_layout(better, worse, ("", ""))
        if not one_run:
            shared_lineage(better, worse)
    except UnmatchableError:
        return []
    ours, theirs = weighted_layers(better), weighted_layers(worse)
    first = next(iter(ours), None) if _differ(better.encoder, worse.encoder) else None
    changed = [name for name in ours if name == first or _differ(ours[name], theirs[name])]
    return [Layers((name,), len(ours), first) for name in changed if len(ours) > 1]


class _HandOverLog(Log):
    sites = (EDITED,)

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        running = step.running if step.running.device.type != "cpu" else slice(None)
        self.entries.append((step.places[running], move.kept[EDITED][running]))


def _replacing(chosen: Bool[Tensor, "..."]) -> Edit:
    if chosen.ndim == 1:
        return Replace(chosen.nonzero()[:, 0].tolist())
    return lambda value, donated: donated.where(chosen.to(value.device), value)


@dataclass(frozen=True)
class Hybrids:
    """
    Attributes:
        sides: The better agent, and the worse.
        sign: -1 if less of the trial's readout is better.
    """

    sides: Sides
    trial: Trial
    sign: float
    visits: Visits
    budget: Budget

    @property
    def can_scramble(self) -> bool:
        """Of an agent that hands over, only the driver would be shown the scrambled input."""
        return all(len(members(side)) == 1 for side in self.sides)

    @cached_property
    def _banks(self) -> list[dict[str, tuple[Resample, Tensor]]]:
        """For each side's input sites: the visited states, and which column each value is."""
        banks: list[dict[str, tuple[Resample, Tensor]]] = [{}, {}]
        obs, first = self.visits.steps[0].obs, 0
        for key, part in (obs if isinstance(obs, dict) else {"": obs}).items():
            if is_image(part):
                continue
            columns = torch.arange(first, first := first + part[0].numel())
            rows = torch.cat([columns[None], torch.from_numpy(self.visits.table)[:, columns]])
            for bank, network in zip(banks, map(network_of, self.sides), strict=True):
                own = rows.reshape(-1, *part.shape[1:])
                if network is None or key in parts_of(network.encoder):
                    own = own if network is None else parts_of(network.encoder)[key].as_rows(own)
                    bank[f"{OBSERVATION}.{key}".rstrip(".")] = Resample(own[1:]), own[0]
        return banks

    def _scrambling(self, inputs: Inputs, side: int) -> Iterator[Intervention]:
        for site, (donor, columns) in self._banks[side].items():
            if (chosen := torch.isin(columns, torch.tensor(inputs.columns))).any():
                yield Intervention(site, _replacing(chosen), donor)

    def agent(self, candidate: Candidate | Schedule, direction: int, name: str = "") -> Intervened:
        """Its rescue, or its break. For `Inputs`, the better or the worse agent, scrambled."""
        own, other = self.sides[1 - direction], self.sides[direction]
        live = Live(other)
        match candidate:
            case Inputs():
                return Intervened(other, list(self._scrambling(candidate, direction)), name)
            case Layers(names):
                assert isinstance(own, HookedMesaPolicy) and isinstance(other, HookedMesaPolicy)
                return Intervened(with_weights(own, other, names), [], name)
            case Parts(chosen):
                hand_over = Intervention(ACTION, Replace(chosen), live)
            case Choices():
                hand_over = Intervention(ACTION, candidate.edit(direction), live)
            case Rule():
                hand_over = Intervention(
                    ACTION, donor=live, when=Where(candidate, self.visits.signals)
                )
            case _:
                hand_over = Intervention(ACTION, donor=live, when=OnSchedule(candidate[direction]))
        return Intervened(own, [hand_over], name)

    def _arm(self, candidate: Candidate | Schedule, direction: int, seeds: Sequence[int]) -> Arm:
        """A break is the rescue of all other steps. So one driver serves both, in fewer calls."""
        if direction and isinstance(candidate, Parts):
            return self._arm(candidate.complement(), 0, seeds)
        agent = self.agent(candidate, direction)
        if direction and isinstance(candidate, Rule | Schedule):
            when = agent.interventions[0].when
            assert isinstance(when, Where | OnSchedule)
            own = [Intervention(ACTION, donor=Live(self.sides[0]), when=when.inverted())]
            agent = Intervened(self.sides[1], own, "")
        return Arm(agent, seeds=seeds, name="a hybrid")

    def scores(self, readouts: Iterable[Readouts]) -> Float[np.ndarray, "arm seed"]:
        return np.array([self.sign * each[self.trial.judged_on] for each in readouts])

    def run(self, jobs: Sequence[tuple[Candidate | Schedule, Sequence[int]]]) -> list[Runs]:
        """Each candidate on its own seeds, all in one sweep."""
        if not jobs:
            return []
        arms = {
            (n, d): self._arm(each, d, seeds)
            for n, (each, seeds) in enumerate(jobs)
            for d in (0, 1)
        }
        drivers = [self.sides[1], self.sides[0]]

        def kind(key: tuple[int, int]) -> tuple[int, str]:
            driver = arms[key].agent.policy
            return drivers.index(driver) if driver in drivers else 2, type(jobs[key[0]][0]).__name__

        order, log = sorted(arms, key=kind), _HandOverLog()
        # The search names what failed, in its own words.
        trial = replace(self.trial, notes=[])
        ordered = [arms[key] for key in order]
        played = sweep(None, ordered, trial, watchers=[log], tolerant=True, label="Handing over")
        ends = np.cumsum([own["steps"].sum() for own in played]).astype(int)
        edited = dict(zip(order, np.split(log.by_episode()[1].numpy(), ends[:-1]), strict=True))
        readouts, found = dict(zip(order, played, strict=True)), []
        for number, (each, _) in enumerate(jobs):
            both = [readouts[number, direction] for direction in (0, 1)]
            steps = np.array([own["steps"] for own in both])
            self.budget.spend(steps.size, steps.sum())
            if isinstance(each, Parts | Layers | Inputs):
                found.append(Runs(self.scores(both), steps, each.share * steps))
                continue
            held = [edited[number, 0], edited[number, 1] ^ (not isinstance(each, Choices))]
            firsts = (steps.cumsum(axis=1) - steps).astype(int)
            handed = [np.add.reduceat(*own, dtype=float) for own in zip(held, firsts, strict=True)]
            found.append(Runs(self.scores(both), steps, np.array(handed), held))
        return found
