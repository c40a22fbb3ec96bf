"""Every step of many episodes of one policy, and which of them failed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from hookedmesa.analyses.failures.criteria import Criterion, Failed, criterion_for
from hookedmesa.analyses.failures.modes import signals_for, whole_table
from hookedmesa.analyses.signals import Signals, Table
from hookedmesa.envs.protocol import Batch
from hookedmesa.envs.record import Moment
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.endings import Endings, play
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import Log, StepSample
from hookedmesa.interventions.intervention import Agent
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import VALUE
from hookedmesa.policy.step import Step
from hookedmesa.policy.trees import concatenated, mapped, take

PILOT_SEEDS, PILOT_STATES = 4, 512
# Episodes are added up to USUAL, and up to MOST while there are few of either kind.
USUAL_EPISODES, MOST_EPISODES, ENOUGH_OF_EACH = 1000, 4000, 120
# A failure is taken to cast no shadow further back than this, or than a third of its episode.
LONGEST_SHADOW, FEWEST_SOUND = 100, 30
MOST_UNITS = 1024
Places = Int[np.ndarray, " _episode"]


class _Tape(Log):
    def __init__(self, signals: Signals, agent: Agent) -> None:
        super().__init__()
        self._signals, self._read = signals, []
        # An agent with edits of its own has no one network that a monitor could run.
        if isinstance(agent, HookedMesaPolicy):
            names = [name for name in agent.hidden_layers[-1:] if agent.width(name) <= MOST_UNITS]
            names += [VALUE] if VALUE in agent.sites else []
            self._read = [agent.site(name) for name in names]
        self.sites = [site.name for site in self._read]

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        table = torch.from_numpy(whole_table(self._signals, step).astype(np.float32))
        sites = {site.name: site.unit_means(move.kept[site.name]).float() for site in self._read}
        entry = mapped(Tensor.cpu, (step.places, table, move.action, sites))
        self.entries.append(entry if step.running.all() else take(entry, step.running.cpu()))

    def steps(self) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        places, *kept = concatenated(self.entries)
        self.entries.clear()
        return take(tuple(kept), places.argsort(stable=True))  # type: ignore[no-any-return]


@dataclass(frozen=True)
class History:
    """`table`, `actions` and `sites` have a row for each step, with the episodes end to end.

    Attributes:
        criterion: None if nothing tells failures apart.
        sites: The means of the last hidden layer's units, and the critic's value, if there are any.
    """

    agent: Agent
    trial: Trial
    signals: Signals
    criterion: Criterion | None
    endings: Endings
    table: Table
    actions: Shaped[Tensor, "row ..."]
    sites: dict[str, Float[Tensor, "row _unit"]]

    @cached_property
    def failed(self) -> Failed:
        none = np.zeros(len(self.endings), bool)
        return none if self.criterion is None else self.criterion.failed(self.endings)

    @cached_property
    def lengths(self) -> Int[np.ndarray, " episode"]:
        return self.endings.steps

    @cached_property
    def firsts(self) -> Int[np.ndarray, " episode"]:
        """The row of each episode's first step."""
        return np.asarray(self.lengths.cumsum() - self.lengths)

    @cached_property
    def owners(self) -> Int[np.ndarray, " row"]:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def steps_left(self) -> Int[np.ndarray, " row"]:
        """1 at an episode's last step."""
        return np.asarray((self.firsts + self.lengths)[self.owners] - np.arange(len(self.owners)))

    @cached_property
    def shadow(self) -> int:
        return int(np.clip(np.median(self.lengths[self.failed]) / 3, 1, LONGEST_SHADOW))

    @property
    def has_sound(self) -> bool:
        """Whether enough episodes are sound to compare the failures with."""
        return bool((~self.failed).sum() >= FEWEST_SOUND)

    @cached_property
    def sound_lengths(self) -> Int[np.ndarray, " episode"]:
        """How many of each episode's first steps show how it goes when all is well.

        Where few episodes are sound, the beginnings of the others have to serve too.
        """
        early = np.maximum(self.lengths - self.shadow, 0)
        return np.where(self.failed, 0 if self.has_sound else early, self.lengths)

    def like_moments(
        self, steps: Int[np.ndarray, " moment"], among: Places
    ) -> tuple[Int[np.ndarray, " moment"], Int[np.ndarray, " moment"]]:
        """For each step, an episode that is still sound then, or as near then as any, and when."""
        order = among[np.argsort(-self.sound_lengths[among], kind="stable")]
        lasting = (-self.sound_lengths[order]).searchsorted(-steps)
        fewest = max(1, (self.sound_lengths[order] > 0).sum() // 10)
        episodes = order[np.random.default_rng(0).integers(np.maximum(lasting, fewest))]
        return episodes, np.clip(steps, 0, np.maximum(self.sound_lengths[episodes] - 1, 0))

    def moment(self, episode: int, step: int, cut: int | None) -> Moment:
        actions = self.actions[self.firsts[episode] :][:step].clone()
        return Moment(int(self.endings.seeds[episode]), actions, cut)


def history_of(
    agent: Agent, trial: Trial, users: Criterion | None, steps: int, spare: Iterable[int]
) -> History:
    """On the trial's seeds, and on as many `spare` ones as it takes, within about so many steps."""
    trial = trial.sensed_by(agent)
    label, sample = f"Running {agent.info.name}", StepSample(most_rows=PILOT_STATES)
    sample.keeps_infos, few = True, trial.on(trial.seeds[:PILOT_SEEDS])
    [pilot] = play([Arm(agent)], few, label, sees_last=True, watchers=[sample])
    signals = signals_for(agent, trial, pilot, [entry.step for entry in sample.entries])
    further, parts, kept = iter(spare), list[Endings](), []
    seeds: Sequence[int] = trial.seeds
    while seeds:
        tape = _Tape(signals, agent)
        parts += play([Arm(agent)], trial.on(seeds), label, sees_last=True, watchers=[tape])
        kept.append(tape.steps())
        endings = Endings.joined(parts)
        criterion = users or criterion_for(trial, [endings])
        rate = criterion.failed(endings).mean() if criterion else 0
        wanted = ENOUGH_OF_EACH / min(rate, 1 - rate) if 0 < rate < 1 else 0
        wanted = min(max(wanted, USUAL_EPISODES), MOST_EPISODES)
        more = int(min(wanted, steps / endings.steps.mean(), 16 * len(endings))) - len(endings)
        seeds = list(islice(further, more)) if more > len(endings) / 8 else []
    table, actions, sites = concatenated(kept)
    played, table = trial.on(endings.seeds.tolist()), np.nan_to_num(table.numpy())
    return History(agent, played, signals, criterion, endings, table, actions, sites)
