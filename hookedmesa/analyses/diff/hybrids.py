"""What may be handed over, each as a pair of agents, and running those in both directions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from hookedmesa.analyses.diff.visits import Sides, Visits
from hookedmesa.analyses.rules import Rule, Where
from hookedmesa.envs.observed import is_image
from hookedmesa.envs.protocol import Batch
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.arms import EDITED, Arm
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import RowLog
from hookedmesa.interventions.donors import Live, Resample
from hookedmesa.interventions.edits import Edit, Replace, Switch
from hookedmesa.interventions.intervention import (
    Decider,
    Intervened,
    Intervention,
    JointCondition,
    network_of,
)
from hookedmesa.matching.lineage import UnmatchableError, require_same_layout, shared_lineage
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import ACTION, OBSERVATION
from hookedmesa.policy.step import Step
from hookedmesa.policy.variants import layers_with_norms, same_encoder, same_state, with_weights

Both = Float[np.ndarray, "2 seed"]
_SCHEDULE_STREAM = 2


@dataclass(frozen=True)
class Parts:
    """Some of the `total` numbers in an action, at every step."""

    chosen: tuple[int, ...]
    total: int

    @property
    def share(self) -> float:
        return len(self.chosen) / self.total

    def complement(self) -> Self:
        return replace(self, chosen=tuple(n for n in range(self.total) if n not in self.chosen))


@dataclass(frozen=True)
class Choices:
    """The steps at which the worse policy picks one discrete action, and the better another."""

    worse: int
    better: int

    def edit(self, direction: int) -> Edit:
        old, new = (self.better, self.worse) if direction else (self.worse, self.better)
        return Switch(old, new)


@dataclass(frozen=True)
class Layers:
    """Those of `total` weighted layers whose weights are swapped.

    `renormalised` is the first layer, if it brings along normalisers that differ. `changed`
    has each layer or norm whose weights differ, after the layer with which it is swapped.
    """

    names: tuple[str, ...]
    total: int
    renormalised: str | None = None
    changed: tuple[tuple[str, str], ...] = ()

    @property
    def share(self) -> float:
        return len(self.names) / self.total


@dataclass(frozen=True)
class Inputs:
    """Columns of `Signals` that are resampled at every step, while each policy acts alone."""

    columns: tuple[int, ...]
    share = 1.0


Candidate = Rule | Parts | Choices | Layers | Inputs


class Schedule(NamedTuple):
    """The control. Each episode reads a ring of hand-overs, from a place that its seed picks.

    A ring that joins a finding's own episodes has that finding's share and run lengths.
    """

    rescue: Bool[np.ndarray, " _rescue_step"]
    broken: Bool[np.ndarray, " _break_step"]


@dataclass(frozen=True, eq=False)
class OnSchedule(JointCondition):
    """The `when` of one of a schedule's rings."""

    ring: Bool[np.ndarray, " _step"]

    @classmethod
    def together(cls, conditions: Sequence[Self], step: Step, own: Int[Tensor, " row"]) -> Decider:
        rings = [torch.from_numpy(each.ring) for each in conditions]
        sizes, joined = own.new_tensor([*map(len, rings)]), torch.cat(rings).to(own.device)
        size, first = sizes[own], (sizes.cumsum(0) - sizes)[own]
        begin = (step._replace(number=0).uniform(1, _SCHEDULE_STREAM)[:, 0] * size).long()
        return lambda step: joined[first + (begin + step.number) % size]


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


def paired_modules(
    first: HookedMesaPolicy, second: HookedMesaPolicy
) -> Iterator[tuple[str, str, nn.Module, nn.Module]]:
    """Each weighted layer and each norm after it: that layer's name, its own, and both sides'."""
    names = {module: name for name, module in first.net.named_modules(prefix="net")}
    theirs = layers_with_norms(second)
    for layer, ours in layers_with_norms(first).items():
        for place, (own, other) in enumerate(zip(ours, theirs[layer], strict=False)):
            yield layer, names.get(own, layer) if place else layer, own, other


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
    ours = layers_with_norms(better)
    first = None if same_encoder(better, worse) else next(iter(ours), None)
    changed = tuple(each[:2] for each in paired_modules(better, worse) if not same_state(*each[2:]))
    names = [name for name in ours if name in (first, *dict(changed)) and len(ours) > 1]
    return [Layers((name,), len(ours), first, changed) for name in names]


class _HandOverLog(RowLog):
    sites = (EDITED,)

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        self.entries.append((step.places, (move.kept[EDITED], step.running)))

    def handed(self) -> Bool[np.ndarray, " _step"]:
        """With the episodes end to end."""
        edited, running = self.by_episode()[1]
        return np.asarray(edited[running].numpy())


def _replacing(chosen: Bool[Tensor, "..."]) -> Edit:
    if chosen.ndim == 1:
        return Replace(chosen.nonzero()[:, 0].tolist())
    return lambda value, donated: donated.where(chosen.to(value.device), value)


@dataclass
class Budget:
    total: int
    advance: Callable[[float], None]
    spent: int = 0
    steps: int = 0

    @property
    def left(self) -> int:
        return self.total - self.spent

    def spend(self, lengths: Both) -> None:
        self.spent += lengths.size
        self.steps += int(lengths.sum())
        self.advance(lengths.size)


@dataclass(frozen=True)
class Hybrids:
    """`sides` has the better agent first. `sign` is -1 if less of the readout is better."""

    sides: Sides
    trial: Trial
    sign: float
    visits: Visits
    budget: Budget

    @cached_property
    def _banks(self) -> list[dict[str, tuple[Resample, Tensor]]]:
        """For each side's input sites: the visited states, and which column each value is."""
        banks: list[dict[str, tuple[Resample, Tensor]]] = [{}, {}]
        obs, first = self.visits.steps[0].obs, 0
        for key, part in (obs if isinstance(obs, dict) else {"": obs}).items():
            if is_image(part):
                continue
            columns = first + torch.arange(part[0].numel())
            first += len(columns)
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

    def _when(self, candidate: Rule | Schedule, direction: int, inside: bool) -> JointCondition:
        if isinstance(candidate, Rule):
            return Where(candidate, self.visits.signals, inside)
        return OnSchedule(candidate[direction] == inside)

    def agent(self, candidate: Candidate | Schedule, direction: int, name: str = "") -> Intervened:
        """Its rescue, or its break. For `Inputs`, the better or the worse agent, scrambled."""
        own, other = self.sides[1 - direction], self.sides[direction]
        hand_over = Intervention(ACTION, donor=Live(other))
        match candidate:
            case Inputs():
                return Intervened(other, list(self._scrambling(candidate, direction)), name)
            case Layers(names):
                assert isinstance(own, HookedMesaPolicy) and isinstance(other, HookedMesaPolicy)
                mixed = with_weights(own, other, names)
                words = f"{own.info.name} with the weights of {other.info.name} in "
                mixed.info = replace(own.info, name=words + " and ".join(names), sha256=None)
                return Intervened(mixed, [], name)
            case Parts(chosen):
                hand_over = replace(hand_over, edit=Replace(chosen))
            case Choices():
                hand_over = replace(hand_over, edit=candidate.edit(direction))
            case _:
                hand_over = replace(hand_over, when=self._when(candidate, direction, True))
        return Intervened(own, [hand_over], name)

    def _break(self, candidate: Candidate | Schedule) -> Intervened:
        """A break is the rescue of all the rest. So one driver serves both, in fewer calls."""
        if isinstance(candidate, Parts):
            return self.agent(candidate.complement(), 0)
        if isinstance(candidate, Rule | Schedule):
            (better, worse), rest = self.sides, self._when(candidate, 1, False)
            return Intervened(worse, [Intervention(ACTION, donor=Live(better), when=rest)], "")
        return self.agent(candidate, 1)

    def scores(self, readouts: Iterable[Readouts]) -> Float[np.ndarray, "arm seed"]:
        return np.array([self.sign * each[self.trial.judged_on] for each in readouts])

    def run(self, jobs: Sequence[tuple[Candidate | Schedule, Sequence[int]]]) -> list[Runs]:
        """Each candidate on its own seeds, all in one sweep."""
        if not jobs:
            return []
        agents = [own for each, _ in jobs for own in (self.agent(each, 0), self._break(each))]

        def likeness(arm: int) -> tuple[bool, bool, str]:
            """Neighbours with one driver and one kind of candidate share their calls."""
            driver, kind = agents[arm].policy, type(jobs[arm // 2][0]).__name__
            return driver is not self.sides[1], driver is not self.sides[0], kind

        order, log = sorted(range(len(agents)), key=likeness), _HandOverLog()
        arms = [Arm(agents[arm], seeds=jobs[arm // 2][1], name="a hybrid") for arm in order]
        # The search names what failed, in its own words.
        trial = replace(self.trial, notes=[])
        played = sweep(None, arms, trial, watchers=[log], tolerant=True, label="Handing over")
        ends = np.cumsum([own["steps"].sum() for own in played]).astype(int)
        edited, found = np.split(log.handed(), ends[:-1]), []
        for (each, _), both in zip(jobs, np.argsort(order).reshape(-1, 2), strict=True):
            scores = self.scores(played[arm] for arm in both)
            steps = np.array([played[arm]["steps"] for arm in both])
            self.budget.spend(steps)
            if isinstance(each, Parts | Layers | Inputs):
                found.append(Runs(scores, steps, each.share * steps))
                continue
            held = [edited[both[0]], edited[both[1]] ^ (not isinstance(each, Choices))]
            firsts = (steps.cumsum(axis=1) - steps).astype(int)
            handed = [np.add.reduceat(*own, dtype=float) for own in zip(held, firsts, strict=True)]
            found.append(Runs(scores, steps, np.array(handed), held))
        return found
