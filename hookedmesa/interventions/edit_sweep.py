"""Many edits of one site, as one batch. Equal to a rollout with each Intervention in turn."""

from collections.abc import Sequence

import torch
from jaxtyping import Shaped
from torch import Tensor

from hookedmesa.envs.protocol import Environment
from hookedmesa.episodes.record import Readouts
from hookedmesa.interventions.cell_batch import CellBatch
from hookedmesa.interventions.donors import Donor, Live
from hookedmesa.interventions.edits import Edit
from hookedmesa.interventions.intervention import fitted
from hookedmesa.policy.fast_policy import FastPolicy
from hookedmesa.policy.hook_point import Step
from hookedmesa.policy.hooked_policy import HookedMesaPolicy


def sweep_edits(
    policy: HookedMesaPolicy,
    site: str,
    edits: Sequence[Edit],
    donor: Donor,
    env: Environment,
    seeds: list[int],
    compare_with: HookedMesaPolicy | None = None,
    label: str = "Running edits",
) -> list[Readouts]:
    """Each edit's readouts; with `compare_with`, also its distances to both policies' actions."""
    recipient = FastPolicy(policy)
    live = FastPolicy(donor.policy) if isinstance(donor, Live) else None
    batch = CellBatch(len(edits), env, seeds, policy.device)

    def act(step: Step) -> Shaped[Tensor, "row ..."]:
        value = recipient.act(step.obs, stop=site)
        given = donor(site, step) if live is None else live.act(step.obs, stop=site)
        donated = fitted(given, value, site)
        edited = [edits[cell](value[rows], donated[rows]) for cell, rows in batch.slices(step)]
        return recipient.run(torch.cat(edited), start=site)

    if compare_with is None:
        return batch.run(act, label)
    return batch.run(batch.comparing(act, recipient, FastPolicy(compare_with)), label)


def run_unedited(policy: HookedMesaPolicy, env: Environment, seeds: list[int]) -> Readouts:
    fast = FastPolicy(policy)
    batch = CellBatch(1, env, seeds, policy.device)
    return batch.run(lambda step: fast.act(step.obs), f"Running {policy.info.name}")[0]
