"""Arms whose donor is its own episodes. Those are run first, a block of seeds at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from hookedmesa.envs.protocol import Batch
from hookedmesa.envs.record import Readouts, join_readouts
from hookedmesa.episodes.arms import Arm, Runners
from hookedmesa.episodes.record import Recorder
from hookedmesa.episodes.runner import Move, NetworkRunner
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import Watcher
from hookedmesa.interventions.donors import OwnEpisodes, Replay
from hookedmesa.policy.controllers import Controller, Episodic
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.sites import ACTION
from hookedmesa.policy.step import Step

BLOCK_BYTES = 2**28
# Enough rows for matrix products to reach their full rate, and few enough to stay in cache.
ROWS_AT_ONCE = 512
Run = Callable[[Sequence[Arm], Sequence[Watcher]], list[Readouts]]


def unrun_donors(arms: Sequence[Arm]) -> dict[OwnEpisodes, list[str]]:
    """Each with the sites at which it is used."""
    found: dict[OwnEpisodes, dict[str, None]] = {}
    for each in (each for arm in arms for each in arm.interventions):
        if isinstance(each.donor, OwnEpisodes):
            found.setdefault(each.donor, {})[each.site] = None
    return {donor: list(sites) for donor, sites in found.items()}


def _is_open_loop(arms: Sequence[Arm], runners: Runners) -> bool:
    """Whether each arm replays a site that cuts one recipient off from its observations.

    Its actions are then a function of the donor's episode alone, and can be computed for many
    steps at once, before any patched episode.
    """
    [(_, sites), *others], trial = unrun_donors(arms).items(), runners.trial
    own = [each for arm in arms for each in arm.interventions]
    whole = all(each.replaces_all and each.when is None for each in own) and ACTION not in sites
    # Where the simulator sets the time, workers gain more than this does.
    if others or trial.sample or trial.env.stepping.seconds or len({a.agent for a in arms}) > 1:
        return False
    recipient = runners.of(arms[0].agent)
    skips = isinstance(recipient, NetworkRunner) and recipient.can_skip_to(sites)
    return whole and skips and len(sites) == len(own) == len(arms) and not recipient.needs_masks


class _Tabulator(Watcher):
    """Follows the donor, and tabulates what the recipient would do with each of its sites."""

    def __init__(self, recipient: HookedMesaPolicy, sites: list[str], trial: Trial) -> None:
        self.recipient, self.sites = recipient, sorted(sites, key=recipient.stops.__getitem__)
        self.episodes, self.steps = len(trial.seeds), trial.env.max_steps
        shape = (len(sites), self.steps * self.episodes, *recipient.site(ACTION).shape)
        dtype = torch.int64 if recipient.head.discrete else recipient.dtype
        self.table = torch.zeros(shape, dtype=dtype, device=trial.device)
        self._waiting: list[list[Tensor]] = []

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        self._waiting.append([step.number * self.episodes + step.rows, *move.kept.values()])
        while (rows := sum(len(each[0]) for each in self._waiting)) >= ROWS_AT_ONCE:
            # The kernels take a multiple of a power of two as it is, and pad any other.
            last = self._waiting.pop()
            cut = len(last[0]) - rows + (1 << rows.bit_length() - 1)
            self._waiting.append([each[:cut] for each in last])
            self._flush()
            self._waiting.append([each[cut:] for each in last])

    @torch.no_grad()
    def _flush(self) -> None:
        if not any(len(each[0]) for each in self._waiting):
            return
        places, *layers = zip(*self._waiting, strict=True)
        self._waiting = []
        # Each site's rows join those of the sites before it, on their way through the recipient.
        carried: list[Tensor] = []
        for values, start, stop in zip(layers, self.sites, [*self.sites[1:], ACTION], strict=True):
            joining = torch.cat([*carried, *values]).to(self.recipient.dtype)
            carried = [self.recipient.run(joining, {}, start=start, stop=stop).result]
        self.table[:, torch.cat(places)] = carried[0].unflatten(0, (len(self.sites), -1))

    def by_episode(
        self, lengths: Int[Tensor, " episode"]
    ) -> Shaped[Tensor, "site episode step ..."]:
        """The table, with each episode's last action repeated after its end."""
        self._flush()
        recorded = torch.arange(self.steps, device=lengths.device).minimum(lengths[:, None] - 1)
        episode = torch.arange(self.episodes, device=lengths.device)[:, None]
        return self.table[:, recorded * self.episodes + episode]


@dataclass(eq=False)
class _Tabulated(Controller):
    actions: Shaped[Tensor, "place step ..."]
    info = PolicyInfo("a replay", "controller")

    def act(self, step: Step, batch: Episodic) -> Shaped[Tensor, "row ..."]:
        return self.actions[step.places, step.number]


def in_blocks(arms: Sequence[Arm], runners: Runners, run: Run) -> Iterator[list[Readouts]]:
    """Each block's readouts, for arms on the trial's own seeds. Donors are given theirs last."""
    trial, donors, open_loop = runners.trial, unrun_donors(arms), _is_open_loop(arms, runners)
    recipient, own = runners.of(arms[0].agent), {donor: list[Readouts]() for donor in donors}
    held = [ACTION] * len(arms) if open_loop else [s for sites in donors.values() for s in sites]
    step_bytes = 4 * sum(recipient.site(site).size for site in held)
    size = max(1, BLOCK_BYTES // (step_bytes * trial.env.max_steps))
    for block in (trial.on(trial.seeds[n : n + size]) for n in range(0, len(trial.seeds), size)):
        ready = [replace(arm, seeds=block.seeds) for arm in arms]
        for donor, sites in donors.items():
            alone = Arm(donor.policy, trial.env, block.seeds, (), donor.policy.info.name)
            if open_loop and isinstance(recipient, NetworkRunner):
                tabulator = _Tabulator(recipient.policy, sites, block)
                own[donor] += run([alone], [tabulator])
                steps = torch.from_numpy(own[donor][-1]["steps"]).to(trial.device, torch.int64)
                table = tabulator.by_episode(steps)[[*map(tabulator.sites.index, sites)]]
                agent = _Tabulated(table.flatten(0, 1))
                ready = [replace(arm, agent=agent, interventions=()) for arm in ready]
                continue
            own[donor] += run([alone], [recorder := Recorder(block, sites)])
            replay = Replay(recorder.episodes(own[donor][-1], {}))
            for number, arm in enumerate(ready):
                given = [
                    replace(e, donor=replay) if e.donor is donor else e for e in arm.interventions
                ]
                ready[number] = replace(arm, interventions=given)
        yield run(ready, ())
    for donor, blocks in own.items():
        donor.readouts = join_readouts(blocks)
