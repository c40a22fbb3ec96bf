"""Whole layers replayed from a donor's own episodes, at every depth.

A replayed layer cuts the recipient off from its observations. Its actions are then a function of
the donor's record alone, and can be computed for many steps at once, before any patched episode.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from hookedmesa.envs.protocol import Environment
from hookedmesa.episodes.loop import run_episodes
from hookedmesa.episodes.record import Readouts
from hookedmesa.interventions.cell_batch import CellBatch
from hookedmesa.policy.fast_policy import FastPolicy
from hookedmesa.policy.hook_point import Step

# Enough rows for matrix products to reach their full rate, and few enough to stay in cache.
ROWS_AT_ONCE = 384


class _ReplayedActions:
    """Acts as the donor, and tabulates what the recipient would do with each of its layers."""

    def __init__(
        self, recipient: FastPolicy, donor: FastPolicy, sites: list[str], steps: int, episodes: int
    ) -> None:
        self.recipient, self.donor, self.sites = recipient, donor, sites
        sample = donor.policy.head(donor.policy.obs_mean.new_zeros(donor.policy.structure.outputs))
        self.table: Tensor = sample.new_zeros(len(sites), steps * episodes, *sample.shape)
        self.episodes = episodes
        self._waiting: list[list[Tensor]] = []

    def __call__(self, step: Step) -> Shaped[Tensor, "row ..."]:
        values = [self.donor.act(step.obs, stop=self.sites[0])]
        for site, following in pairwise([*self.sites, "action"]):
            values.append(self.donor.run(values[-1], site, following))
        self._waiting.append([step.number * self.episodes + step.rows, *values[:-1]])
        if len(self._waiting) * len(step.rows) >= ROWS_AT_ONCE:
            self.flush()
        return values[-1]

    def flush(self) -> None:
        if not self._waiting:
            return
        places, *layers = zip(*self._waiting, strict=True)
        self._waiting = []
        # Each site's rows join those of the sites before it, on their way through the recipient.
        carried: list[Tensor] = []
        for values, span in zip(layers, pairwise([*self.sites, "action"]), strict=True):
            carried = [self.recipient.run(torch.cat([*carried, *values]), *span)]
        self.table[:, torch.cat(places)] = carried[0].unflatten(0, (len(self.sites), -1))

    def by_episode(
        self, lengths: Int[Tensor, " episode"], steps: int
    ) -> Shaped[Tensor, "site_episode step ..."]:
        """The table, with each episode's last action repeated after its end."""
        self.flush()
        recorded = torch.arange(steps, device=lengths.device).minimum(lengths[:, None] - 1)
        episode = torch.arange(self.episodes, device=lengths.device)[:, None]
        return self.table[:, recorded * self.episodes + episode].flatten(0, 1)


@torch.inference_mode()
def sweep_replay(
    roles: Sequence[tuple[FastPolicy, FastPolicy]],
    sites: list[str],
    env: Environment,
    seeds: list[int],
) -> list[tuple[Readouts, list[Readouts]]]:
    """For each (recipient, donor): the donor's own readouts, and the recipient's at each site.

    `sites` are in network order.
    """
    device, baselines, tables = roles[0][0].policy.device, [], []
    for recipient, donor in roles:
        actions = _ReplayedActions(recipient, donor, sites, env.max_steps, len(seeds))
        baselines.append(
            run_episodes(actions, env, seeds, device, label=f"Recording {donor.policy.info.name}")
        )
        lengths = torch.from_numpy(baselines[-1]["steps"]).to(device, torch.int64)
        tables.append(actions.by_episode(lengths, env.max_steps))
    table, batch = torch.cat(tables), CellBatch(len(roles) * len(sites), env, seeds, device)
    cells = iter(batch.run(lambda step: table[step.rows, step.number], "Replaying layers"))
    return [(baseline, [next(cells) for _ in sites]) for baseline in baselines]
