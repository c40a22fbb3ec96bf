"""Arms whose donor is its own episodes. Those are run first, a block of seeds at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.arms import ArmsActor, replaces_whole_sites
from hookedmesa.episodes.batches import run_episodes
from hookedmesa.episodes.loop import Move
from hookedmesa.episodes.record import Recorder
from hookedmesa.episodes.runner import Runner
from hookedmesa.episodes.spans import Arm
from hookedmesa.episodes.trial import Trial
from hookedmesa.interventions.donors import OwnEpisodes, Replay
from hookedmesa.policy.sites import ACTION, OBSERVATION
from hookedmesa.policy.step import Step

BLOCK_BYTES = 2**28
# Enough rows for matrix products to reach their full rate, and few enough to stay in cache.
ROWS_AT_ONCE = 384


def unrun_donors(arms: Sequence[Arm]) -> dict[OwnEpisodes, list[str]]:
    """Each with the sites at which it is used."""
    found: dict[OwnEpisodes, dict[str, None]] = {}
    for each in (each for arm in arms for each in arm):
        if isinstance(each.donor, OwnEpisodes):
            found.setdefault(each.donor, {})[each.site] = None
    return {donor: list(sites) for donor, sites in found.items()}


def in_blocks(trial: Trial, values_a_step: int) -> Iterator[Trial]:
    seeds = max(1, BLOCK_BYTES // (4 * values_a_step * trial.env.max_steps))
    for first in range(0, len(trial.seeds), seeds):
        yield trial.on(trial.seeds[first : first + seeds])


def with_replays(
    arms: Sequence[Arm], trial: Trial
) -> tuple[list[Arm], dict[OwnEpisodes, Readouts]]:
    """`arms` with recorded donors in place of unrun ones, and those donors' own readouts."""
    replays, readouts = {}, {}
    for donor, sites in unrun_donors(arms).items():
        recorder = Recorder(trial, sites)
        actor = ArmsActor(Runner(donor.policy, trial), [[]], trial, sites)
        label = f"Recording {donor.policy.info.name}"
        [readouts[donor]] = run_episodes(actor, trial, 1, [recorder], actor.needs_masks, label)
        replays[id(donor)] = Replay(recorder.episodes(readouts[donor], {}))
    return [
        [replace(each, donor=replays.get(id(each.donor), each.donor)) for each in arm]
        for arm in arms
    ], readouts


def is_open_loop(recipient: Runner, arms: Sequence[Arm], trial: Trial) -> bool:
    """Whether each arm replays a site that cuts the recipient off from its observations.

    Its actions are then a function of the donor's episode alone, and can be computed for many
    steps at once, before any patched episode.
    """
    [(donor, sites), *others] = unrun_donors(arms).items()
    whole = replaces_whole_sites(arms) and len(sites) == len(arms) and ACTION not in sites
    plain = not (others or trial.sample or donor.policy.head.masked or recipient.policy.head.masked)
    always = all(each.when is None for arm in arms for each in arm)
    skips = recipient.can_skip_to(sites) and Runner(donor.policy, trial).can_skip_to(sites)
    # Where the simulator sets the time, workers gain more than this does.
    return whole and plain and always and skips and trial.env.worker_rows is None


class _Tabulator:
    """Acts as the donor, and tabulates what the recipient would do with each of its sites."""

    def __init__(self, recipient: Runner, donor: Runner, sites: list[str], trial: Trial) -> None:
        self.recipient, self.donor, self.sites = recipient.policy, donor.policy, sites
        self.episodes, self.steps = len(trial.seeds), trial.env.max_steps
        shape = (len(sites), self.steps * self.episodes, *self.recipient.site(ACTION).shape)
        dtype = torch.int64 if self.recipient.head.discrete else self.recipient.dtype
        self.table = torch.zeros(shape, dtype=dtype, device=trial.device)
        self._waiting: list[list[Tensor]] = []

    def __call__(self, step: Step) -> Move:
        values, value = [], self.donor.as_rows(step.obs)
        for start, stop in zip([OBSERVATION, *self.sites], [*self.sites, ACTION], strict=True):
            values.append(value := self.donor.run(value, {}, start=start, stop=stop).result)
        self._waiting.append([step.number * self.episodes + step.rows, *values[:-1]])
        if len(self._waiting) * len(step.rows) >= ROWS_AT_ONCE:
            self._flush()
        return Move(values[-1])

    def _flush(self) -> None:
        if not self._waiting:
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


def tabulated_actions(
    recipient: Runner, arms: Sequence[Arm], trial: Trial
) -> tuple[Shaped[Tensor, "place step ..."], dict[OwnEpisodes, Readouts]]:
    """For arms that are open loop, every action of every episode, and the donor's readouts."""
    [(donor, sites)] = unrun_donors(arms).items()
    in_order = sorted(sites, key=recipient.policy.stops.__getitem__)
    tabulator = _Tabulator(recipient, Runner(donor.policy, trial), in_order, trial)
    [readouts] = run_episodes(tabulator, trial, label=f"Recording {donor.policy.info.name}")
    table = tabulator.by_episode(torch.from_numpy(readouts["steps"]).to(trial.device, torch.int64))
    return table[[in_order.index(site) for site in sites]].flatten(0, 1), {donor: readouts}
