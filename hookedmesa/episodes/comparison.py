"""How far a patched policy's actions are from those of the two policies that it was made from."""

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.envs.protocol import Batch
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import Log
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.step import Step
from hookedmesa.stats.patching import ACTION_DISTANCES


class ActionComparison(Log):
    """The `ACTION_DISTANCES`, summed over the states that each arm visits."""

    def __init__(self, recipient: HookedMesaPolicy, donor: HookedMesaPolicy, trial: Trial) -> None:
        super().__init__()
        self.followers, self._discrete = (recipient, donor), recipient.head.discrete
        every_step = self._discrete or recipient.has_memory or donor.has_memory
        self.stride = 1 if every_step else trial.env.judging.stride

    def _distance(
        self, a: Shaped[Tensor, "row ..."], b: Shaped[Tensor, "row ..."]
    ) -> Float[Tensor, " row"]:
        difference = (a != b).float() if self._discrete else (a - b).float()
        return torch.as_tensor(difference.reshape(len(a), -1).norm(dim=1))

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        own, donors = (each.action for each in move.followers)
        pairs = ((move.action, own), (move.action, donors), (own, donors))
        for name, pair in zip(ACTION_DISTANCES, pairs, strict=True):
            distance = self._distance(*pair) * step.running
            self.add(name, step.places.cpu().numpy(), distance.cpu().numpy())

    def added_to(self, arms: list[Readouts]) -> list[Readouts]:
        """The sweep's readouts, with these among them."""
        seeds = len(arms[0]["steps"])
        tables = {n: self.total(n, len(arms) * seeds).reshape(-1, seeds) for n in ACTION_DISTANCES}
        return [
            own | {n: table[arm] for n, table in tables.items()} for arm, own in enumerate(arms)
        ]
