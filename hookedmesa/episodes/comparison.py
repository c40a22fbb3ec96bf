"""How far a patched policy's actions are from those of the two policies that it was made from."""

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.envs.protocol import Batch
from hookedmesa.envs.record import Readouts
from hookedmesa.episodes.loop import Move, Watcher
from hookedmesa.episodes.runner import Runner
from hookedmesa.episodes.trial import Trial
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.step import Step
from hookedmesa.stats.patching import ACTION_DISTANCES


class ActionComparison(Watcher):
    """Adds the readouts `ACTION_DISTANCES`, summed over the states that each arm visits."""

    tally: Tensor

    def __init__(
        self, recipient: HookedMesaPolicy, donor: HookedMesaPolicy, trial: Trial, arms: int
    ) -> None:
        self._sides = [Runner(recipient, trial), Runner(donor, trial)]
        self._discrete = recipient.head.discrete
        self.needs_masks = recipient.head.masked or donor.head.masked
        every_step = self._discrete or recipient.has_memory or donor.has_memory
        self._stride = 1 if every_step else trial.env.comparison_stride
        self.tally = torch.zeros(arms * len(trial.seeds), 3, device=trial.device)

    def _distance(
        self, a: Shaped[Tensor, "row ..."], b: Shaped[Tensor, "row ..."]
    ) -> Float[Tensor, " row"]:
        difference = (a != b).float() if self._discrete else (a - b).float()
        return torch.as_tensor(difference.reshape(len(a), -1).norm(dim=1))

    def before(self, step: Step, move: Move, batch: Batch) -> None:
        if step.number % self._stride == 0:
            own, donors = (side.move(step, {}).action for side in self._sides)
            pairs = ((move.action, own), (move.action, donors), (own, donors))
            distances = torch.stack([self._distance(*pair) for pair in pairs], dim=1)
            self.tally.index_add_(0, step.places, distances * step.running[:, None])

    def readouts(self) -> Readouts:
        return dict(zip(ACTION_DISTANCES, self.tally.T.double().cpu().numpy(), strict=True))
