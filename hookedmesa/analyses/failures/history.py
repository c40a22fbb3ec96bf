"""Every step of many episodes of one policy, and which of them failed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from hookedmesa.analyses.failures.criteria import Criterion, Failed, criterion_for
from hookedmesa.analyses.failures.modes import play_sampled, signals_for, whole_table
from hookedmesa.analyses.signals import Signals, Table
from hookedmesa.envs.protocol import Batch
from hookedmesa.episodes.arms import Arm
from hookedmesa.episodes.endings import Endings, play
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import RowLog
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


class _Tape(RowLog):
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
        entry = mapped(Tensor.cpu, (step.places, (table, move.action, sites)))
        self.entries.append(entry if step.running.all() else take(entry, step.running.cpu()))


@dataclass
class History:
    """`table`, `actions` and `sites` have a row for each step, with the episodes end to end.

    Attributes:
        criterion: None if nothing tells failures apart.
        sites: The means of the last hidden layer's units, and the critic's value, if there are any.
        firsts: The row of each episode's first step.
        owners: The episode of each row.
        has_sound: Whether enough episodes are sound to compare the failures with.
        sound_lengths: How many of each episode's first steps show how it goes when all is well.
    """

    agent: Agent
    trial: Trial
    signals: Signals
    criterion: Criterion | None
    endings: Endings
    table: Table
    actions: Shaped[Tensor, "row ..."]
    sites: dict[str, Float[Tensor, "row _unit"]]

    def __post_init__(self) -> None:
        lengths, criterion = self.endings.steps, self.criterion
        failed = criterion.failed(self.endings) if criterion else np.zeros(len(lengths), bool)
        self.failed: Failed = failed
        self.lengths: Int[np.ndarray, " episode"] = lengths
        self.firsts: Int[np.ndarray, " episode"] = lengths.cumsum() - lengths
        self.owners: Int[np.ndarray, " row"] = np.repeat(np.arange(len(lengths)), lengths)
        typical = np.median(lengths[failed]) if failed.any() else 0
        self.shadow = int(np.clip(typical / 3, 1, LONGEST_SHADOW))
        self.has_sound = bool((~failed).sum() >= FEWEST_SOUND)
        # Where few episodes are sound, the beginnings of the others have to serve too.
        early = 0 if self.has_sound else np.maximum(lengths - self.shadow, 0)
        self.sound_lengths: Int[np.ndarray, " episode"] = np.where(failed, early, lengths)

    def like_moments(
        self, steps: Int[np.ndarray, " moment"], among: Places
    ) -> tuple[Int[np.ndarray, " moment"], Int[np.ndarray, " moment"]]:
        """For each step, an episode that is still sound then, or as near then as any, and when."""
        order = among[np.argsort(-self.sound_lengths[among], kind="stable")]
        lasting = (-self.sound_lengths[order]).searchsorted(-steps)
        fewest = max(1, (self.sound_lengths[order] > 0).sum() // 10)
        episodes = order[np.random.default_rng(0).integers(np.maximum(lasting, fewest))]
        return episodes, np.clip(steps, 0, np.maximum(self.sound_lengths[episodes] - 1, 0))


def history_of(
    agent: Agent, trial: Trial, users: Criterion | None, steps: int, spare: Iterable[int]
) -> History:
    """On the trial's seeds, and on as many `spare` ones as it takes, within about so many steps."""
    trial = trial.sensed_by(agent)
    pilot = play_sampled(Arm(agent), trial.on(trial.seeds[:PILOT_SEEDS]), PILOT_STATES)
    label, signals = f"Running {agent.info.name}", signals_for(agent, trial, *pilot)
    further, parts, kept = iter(spare), list[Endings](), []
    seeds: Sequence[int] = trial.seeds
    while seeds:
        tape = _Tape(signals, agent)
        parts += play([Arm(agent)], trial.on(seeds), label, sees_last=True, watchers=[tape])
        kept.append(tape.by_episode()[1])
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
