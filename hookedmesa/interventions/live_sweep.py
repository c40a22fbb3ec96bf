"""Whole layers from a live donor, at every depth, as one batch.

A whole layer discards all that the recipient computed before it, so each row costs one forward
pass: the donor's layers up to its site, then the recipient's.
"""

from itertools import pairwise

import torch
from jaxtyping import Shaped
from torch import Tensor

from hookedmesa.envs.protocol import Environment
from hookedmesa.episodes.record import Readouts
from hookedmesa.interventions.cell_batch import CellBatch
from hookedmesa.policy.fast_policy import FastPolicy
from hookedmesa.policy.hook_point import Step


def sweep_live(
    recipient: FastPolicy,
    donor: FastPolicy,
    sites: list[str],
    env: Environment,
    seeds: list[int],
    label: str = "Patching with a live donor",
) -> list[Readouts]:
    """For each of `sites`, in network order: the readouts and the action distances."""
    batch = CellBatch(len(sites), env, seeds, recipient.policy.device)

    def act(step: Step) -> Shaped[Tensor, "row ..."]:
        counts = {cell: rows.stop - rows.start for cell, rows in batch.slices(step)}
        running = [sites[cell] for cell in counts]
        in_donor = donor.act(step.obs, stop=running[0])
        in_recipient = in_donor[:0]
        for count, (site, following) in zip(
            counts.values(), pairwise([*running, "action"]), strict=True
        ):
            in_recipient = recipient.run(
                torch.cat([in_recipient, in_donor[:count]]), site, following
            )
            if following != "action":
                in_donor = donor.run(in_donor[count:], site, following)
        return in_recipient

    return batch.run(batch.comparing(act, recipient, donor), label)
