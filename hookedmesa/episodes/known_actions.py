"""A large policy's actions, worked out once for each observation.

Episodes of one seed meet the same observations until an intervention first parts them.
"""

import numpy as np
import torch
from jaxtyping import Int, Shaped
from torch import Tensor

from hookedmesa.episodes.runner import Runner
from hookedmesa.episodes.trial import Trial
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import ACTION
from hookedmesa.policy.step import Step

# With fewer weights, working a row out is about as quick as looking it up.
FEWEST_WEIGHTS = 2**18
MOST_OBSERVATIONS, MOST_OBSERVATION_BYTES = 2**16, 512


def is_worth_remembering(policy: HookedMesaPolicy, trial: Trial) -> bool:
    """Whether it is slow, and its action follows from the observation alone."""
    varies = policy.has_memory or policy.has_hooks or policy.head.masked or trial.sample
    weights = sum(weight.numel() for weight in policy.net.parameters())
    on_cpu = trial.device.type == "cpu"
    return on_cpu and not varies and policy.wiring.is_chain and weights >= FEWEST_WEIGHTS


class KnownActions:
    """Of one policy. Its runner must be steady, or a result would depend on what ran before."""

    def __init__(self) -> None:
        self._actions: dict[bytes, np.ndarray] = {}

    def __reduce__(self) -> tuple[type["KnownActions"], tuple[()]]:
        # Working them out again is cheaper than sending them to a worker.
        return KnownActions, ()

    def of(
        self, runner: Runner, step: Step, rows: Int[Tensor, " row"]
    ) -> Shaped[Tensor, "row ..."]:
        if not isinstance(step.obs, Tensor) or step.obs[0].nbytes > MOST_OBSERVATION_BYTES:
            return runner.values(step, {ACTION: rows})[ACTION]
        if len(self._actions) > MOST_OBSERVATIONS:
            self._actions = {}
        known, keys = self._actions, [obs.tobytes() for obs in step.obs[rows].numpy()]
        if new := {k: row for k, row in zip(keys, rows.tolist(), strict=True) if k not in known}:
            actions = runner.values(step, {ACTION: torch.tensor([*new.values()])})[ACTION]
            known.update(zip(new, actions.numpy(), strict=True))
        return torch.from_numpy(np.array([known[key] for key in keys]))
