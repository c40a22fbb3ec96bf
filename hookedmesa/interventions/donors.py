"""Where an intervention's new values come from. A donor is any function of (site, step)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.episodes.record import Episodes
from hookedmesa.errors import InputError
from hookedmesa.policy.hook_point import Step
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

Donor = Callable[[str, Step], Float[Tensor, "..."]]


@dataclass(frozen=True)
class Constant:
    """One value for every row and step: 0 for zero ablation, a mean vector for mean ablation."""

    value: Float[Tensor, " unit"] | float = 0.0

    def __call__(self, site: str, step: Step) -> Float[Tensor, "..."]:
        return torch.as_tensor(self.value)


@dataclass(frozen=True)
class Live:
    """Another policy, which computes the site from the recipient's current raw observation."""

    policy: HookedMesaPolicy

    def __call__(self, site: str, step: Step) -> Float[Tensor, "row unit"]:
        return self.policy.run_with_cache(step.obs, site)[1][site]


class Replay:
    """What was recorded at the same seed and step, or at its last step once it has ended."""

    def __init__(self, episodes: Episodes) -> None:
        self._cache = episodes.cache
        self._seeds, self._episodes = torch.tensor(episodes.seeds).sort()
        self._last_steps = episodes.alive.sum(dim=1) - 1
        self._tables: dict[tuple[str, torch.device], list[Tensor]] = {}

    def __call__(self, site: str, step: Step) -> Float[Tensor, "row unit"]:
        key = (site, step.seeds.device)
        if key not in self._tables:
            if site not in self._cache:
                raise InputError(f"The donor's episodes did not record {site}: use names_filter.")
            parts = (self._cache[site], self._seeds, self._episodes, self._last_steps)
            self._tables[key] = [part.to(step.seeds.device) for part in parts]
        recorded, seeds, episodes, last_steps = self._tables[key]
        found = torch.searchsorted(seeds, step.seeds).clamp(max=len(seeds) - 1)
        if step.number == 0 and not seeds[found].equal(step.seeds):
            raise InputError("The donor's episodes do not cover every seed of this rollout.")
        episode = episodes[found]
        return recorded[episode, last_steps[episode].clamp(max=step.number)]


@dataclass(frozen=True)
class Resample:
    """A row of `bank`, picked afresh for each seed and step, whatever else is in the batch."""

    bank: Float[Tensor, "sample unit"]

    def __call__(self, site: str, step: Step) -> Float[Tensor, "row unit"]:
        mixed = step.seeds * 1000003 + step.number * 7919
        for _ in range(2):
            mixed = ((mixed >> 16) ^ mixed) % 2**32 * 0x45D9F3B % 2**32
        return self.bank[(mixed % len(self.bank)).to(self.bank.device)]
