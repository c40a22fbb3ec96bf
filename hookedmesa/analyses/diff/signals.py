"""The numbers that a condition may read at a step."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from hookedmesa.envs.observed import is_image, labelled_channels, vectors
from hookedmesa.errors import InputError
from hookedmesa.interventions.intervention import Agent, network_of
from hookedmesa.policy.encoder import as_tensor
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.step import Info, Step
from hookedmesa.policy.trees import Rows, leaves
from hookedmesa.user_code import running

UserSignal = Callable[[Step], ArrayLike | Tensor]
Table = Float[np.ndarray, "row signal"]
COMPONENTS = 4
MOST_INFO_KEYS = 32
STEP = "step"


def is_reward_term(key: object) -> bool:
    return any(word in str(key).lower() for word in ("reward", "rew_", "cost", "penalty", "bonus"))


def info_numbers(info: Info) -> dict[str, float]:
    scalars = {k: v for k, v in info.items() if isinstance(v, int | float | np.number | np.bool_)}
    return {key: float(v) for key, v in scalars.items() if isinstance(key, str)}


@dataclass(frozen=True)
class Components:
    """The leading principal components of a hidden layer, as a function of one observation."""

    policy: HookedMesaPolicy
    site: str
    centre: Float[Tensor, " unit"]
    directions: Float[Tensor, "unit component"]

    @staticmethod
    def _units(policy: HookedMesaPolicy, site: str, obs: Rows) -> Float[Tensor, "row unit"]:
        with torch.no_grad():
            kept = policy.step(policy.as_rows(obs), None, names_filter=site).cache[site]
        return policy.site(site).unit_means(kept).double().cpu()

    @classmethod
    def fit(cls, policy: HookedMesaPolicy, steps: Sequence[Step]) -> Self:
        site = policy.hidden_layers[-1]
        units = torch.cat([cls._units(policy, site, step.obs) for step in steps])
        centre = units.mean(dim=0)
        _, directions = torch.linalg.eigh((units - centre).T @ (units - centre))
        return cls(policy, site, centre, directions.flip(1)[:, :COMPONENTS])

    def __call__(self, obs: Rows) -> Float[np.ndarray, "row component"]:
        return ((self._units(self.policy, self.site, obs) - self.centre) @ self.directions).numpy()


@dataclass(frozen=True)
class Signals:
    """Columns: the channels, the step's number, `info` values, the user's own, and components.

    Attributes:
        channels: Each channel's place in the flattened observation.
        keys: The Dict key that each channel belongs to, or "".
        unread: The `info` values for which there was no room.
    """

    channels: tuple[int, ...]
    channel_labels: tuple[str, ...]
    keys: tuple[str, ...]
    info_keys: tuple[str, ...]
    users: Mapping[str, UserSignal]
    unread: tuple[str, ...] = ()
    components: Components | None = None

    @classmethod
    def of(
        cls,
        steps: Sequence[Step],
        names: Sequence[str] | None,
        users: Mapping[str, UserSignal],
        agents: Sequence[Agent],
    ) -> Self:
        """Those that `steps` offer. One of `agents` lends a hidden layer, if there are images."""
        channels = labelled_channels(steps[0].obs, names)
        infos = [info_numbers(i) for step in steps for i in (step.infos or ())[:2]]
        # A reward term tells which policy acted last, rather than where the agent is.
        seen = Counter(key for info in infos for key in info if not is_reward_term(key))
        usual = tuple(key for key, _ in seen.most_common())
        labels, keys = (tuple(entry[part] for entry in channels.values()) for part in (0, 1))
        read, unread = usual[:MOST_INFO_KEYS], usual[MOST_INFO_KEYS:]
        found = cls(tuple(channels), labels, keys, read, users, unread)
        layered = [each for each in map(network_of, agents) if each and each.hidden_layers]
        if any(map(is_image, leaves(steps[0].obs))) and layered:
            return replace(found, components=Components.fit(layered[0], steps))
        return found

    @property
    def step_column(self) -> int:
        return len(self.channels)

    @property
    def first_component(self) -> int:
        return len(self.channels) + 1 + len(self.info_keys) + len(self.users)

    @property
    def labels(self) -> list[str]:
        labels = [*self.channel_labels, STEP, *self.info_keys, *self.users]
        if (fitted := self.components) is not None:
            numbers = range(1, fitted.directions.shape[1] + 1)
            labels += [f"component {number} of {fitted.site}" for number in numbers]
        return labels

    def table(self, step: Step, wanted: Collection[int]) -> Table:
        """Costly columns that are not `wanted` are left at 0, as a missing `info` value is."""
        table = np.zeros((len(step.rows), 1 + max(self.step_column, *wanted)))
        table[:, : self.step_column] = vectors(step.obs)
        table[:, self.step_column] = step.number
        for column, key in enumerate(self.info_keys, self.step_column + 1):
            if column in wanted:
                values = (info_numbers({key: info.get(key)}) for info in step.infos or ())
                table[:, column] = [value.get(key, 0.0) for value in values]
        for column, name in enumerate(self.users, self.first_component - len(self.users)):
            if column in wanted:
                table[:, column] = self._users(name, step)
        if self.components is not None and (extra := table.shape[1] - self.first_component) > 0:
            table[:, self.first_component :] = self.components(step.obs)[:, :extra]
        return table

    def _users(self, name: str, step: Step) -> Float[np.ndarray, " row"]:
        with running(f"The signal {name!r}"):
            values = as_tensor(self.users[name](step)).cpu().double()
        if values.shape not in ((), step.rows.shape):
            raise InputError(
                f"The signal {name!r} must give a number for each of the step's "
                f"{len(step.rows)} rows. It gave shape {tuple(values.shape)}."
            )
        return values.expand(step.rows.shape).numpy()
