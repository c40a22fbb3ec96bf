"""Where an intervention's new values come from. A donor is any function of (site, step)."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Shaped
from torch import Tensor

from hookedmesa.envs.record import Episodes, Readouts
from hookedmesa.errors import InputError
from hookedmesa.formats.sources import load_agent
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.sites import ACTION
from hookedmesa.policy.step import Step

Donor = Callable[[str, Step], Shaped[Tensor, "..."]]
# Fits a network to the environment of the episodes that are running.
current_fit: ContextVar[Callable[[HookedMesaPolicy], HookedMesaPolicy]] = ContextVar("current_fit")


def as_agent(source: Any) -> Any:
    """Whatever loads as an `Agent`, a type that is not known this far down."""
    return load_agent(source)


@dataclass(frozen=True)
class Constant:
    """One value for every row and step.

    Args:
        value: A number, one for each unit, or a whole site's. 0 gives zero ablation.
    """

    value: Shaped[Tensor, "..."] | float = 0.0

    def __call__(self, site: str, step: Step) -> Shaped[Tensor, "..."]:
        return torch.as_tensor(self.value)


@dataclass(frozen=True)
class Live:
    """Another agent, which computes the site from the recipient's current raw observation.

    Args:
        policy: If it has memory, it keeps its own. It sees every observation of the episode, and is
            told each action that was sent.
    """

    policy: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "policy", as_agent(self.policy))

    def __call__(self, site: str, step: Step) -> Shaped[Tensor, "row ..."]:
        """For a donor of your own that builds on this. An `Intervention` needs no such call."""
        if not isinstance(self.policy, HookedMesaPolicy):
            raise InputError(f"{self.policy.info.name} can only be an intervention's own donor.")
        policy = self.policy
        try:
            policy = current_fit.get(lambda same: same)(policy)
        except InputError:
            # A donor of your own may adapt one of another task, but its actions need their bounds.
            head = policy.head
            if site == ACTION and head.kind in ("tanh", "clip") and not head.has_bounds:
                raise
        mask = step.mask if policy.head.masked else None
        return policy.run_with_cache(policy.as_rows(step.obs), site, mask=mask)[1][site]


class Replay:
    """What was recorded at the same seed and step, or at its last step once it has ended.

    Args:
        episodes: From a `rollout` whose `names_filter` kept the site.
    """

    def __init__(self, episodes: Episodes) -> None:
        self._cache = episodes.cache
        self._seeds, self._episodes = torch.tensor(episodes.seeds).sort()
        twins = self._episodes[torch.searchsorted(self._seeds, self._seeds)]
        if not episodes.actions[twins].equal(episodes.actions[self._episodes]):
            raise InputError("A replay goes by seed, and these hold several episodes of one seed.")
        self._last_steps = episodes.alive.sum(dim=1) - 1

    def __call__(self, site: str, step: Step) -> Shaped[Tensor, "row ..."]:
        if site not in self._cache:
            raise InputError(f"The donor's episodes did not record {site}: use names_filter.")
        seeds = step.seeds.cpu()
        found = torch.searchsorted(self._seeds, seeds).clamp(max=len(self._seeds) - 1)
        if not self._seeds[found].equal(seeds):
            raise InputError("The donor's episodes do not cover every seed of this rollout.")
        episode = self._episodes[found]
        return self._cache[site][episode, self._last_steps[episode].clamp(max=step.number)]


@dataclass(eq=False)
class OwnEpisodes:
    """A `Replay` of a policy's own episodes, which the sweep runs first and never holds whole.

    Attributes:
        readouts: Those of its episodes, once the sweep has run them.
    """

    policy: HookedMesaPolicy
    readouts: Readouts = field(default_factory=dict)

    def __call__(self, site: str, step: Step) -> Shaped[Tensor, "row ..."]:
        raise InputError("Only a sweep can replay episodes that have not been run yet.")


@dataclass(frozen=True)
class Resample:
    """A row of `bank`, picked afresh for each seed and step, whatever else is in the batch.

    Args:
        bank: Values of the site, one to a row.
    """

    bank: Shaped[Tensor, "sample ..."]

    def __call__(self, site: str, step: Step) -> Shaped[Tensor, "row ..."]:
        mixed = step.seeds.cpu().numpy() * 1000003 + step.number * 7919
        for _ in range(2):
            mixed = ((mixed >> 16) ^ mixed) % 2**32 * 0x45D9F3B % 2**32
        return self.bank[torch.from_numpy(mixed % len(self.bank))]
