"""The numbers that a rule may read at a step."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from hookedmesa.envs.observed import is_image, labelled_channels, vectors
from hookedmesa.episodes.trial import Trial
from hookedmesa.errors import InputError
from hookedmesa.interventions.intervention import Agent, network_of
from hookedmesa.policy.encoder import as_tensor
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.step import Info, Step
from hookedmesa.policy.trees import Rows, leaves
from hookedmesa.user_code import running

UserSignal = Callable[[Step], ArrayLike | Tensor]
Table = Float[np.ndarray, "row signal"]
COMPONENTS, MOST_INFO_KEYS = 4, 32
_NUMBER = int | float | np.number | np.bool_


def is_reward_term(key: object) -> bool:
    return any(word in str(key).lower() for word in ("reward", "rew_", "cost", "penalty", "bonus"))


def info_values(infos: Sequence[Info], key: str) -> list[float]:
    """0 where it is missing, or no number."""
    return [float(info[key]) if isinstance(info.get(key), _NUMBER) else 0.0 for info in infos]


class Components:
    """The leading principal components of the last hidden layer, from one observation."""

    def __init__(self, policy: HookedMesaPolicy, steps: Sequence[Step]) -> None:
        self.policy, self.site = policy, policy.hidden_layers[-1]
        units = torch.cat([self._units(step.obs) for step in steps])
        self.centre = units.mean(dim=0)
        _, directions = torch.linalg.eigh((units - self.centre).T @ (units - self.centre))
        self.directions: Float[Tensor, "unit component"] = directions.flip(1)[:, :COMPONENTS]

    @torch.no_grad()
    def _units(self, obs: Rows) -> Float[Tensor, "row unit"]:
        cache = self.policy.step(self.policy.as_rows(obs), None, names_filter=self.site).cache
        return self.policy.site(self.site).unit_means(cache[self.site]).double().cpu()

    def __call__(self, obs: Rows) -> Float[np.ndarray, "row component"]:
        return ((self._units(obs) - self.centre) @ self.directions).numpy()


class Signals:
    """Columns: the channels, the step's number, `info` values, the user's own, and components.

    Attributes:
        channels: Each channel's place in the flattened observation.
        keys: The Dict key that each channel belongs to, or "".
        unread: The `info` values for which there was no room.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        trial: Trial,
        users: Mapping[str, UserSignal],
        agents: Sequence[Agent],
    ) -> None:
        labelled = labelled_channels(steps[0].obs, trial.env.channel_names)
        self.channels, self.keys = list(labelled), [key for _, key in labelled.values()]
        self.step_column, self.users = len(labelled), users
        entries = (e for step in steps for info in (step.infos or ())[:2] for e in info.items())
        seen = Counter(key for key, value in entries if isinstance(value, _NUMBER))
        # A reward term tells which policy acted last, rather than where the agent is.
        usual = [k for k, _ in seen.most_common() if isinstance(k, str) and not is_reward_term(k)]
        self.info_keys, self.unread = usual[:MOST_INFO_KEYS], usual[MOST_INFO_KEYS:]
        self.labels = [*(label for label, _ in labelled.values()), "step", *self.info_keys, *users]
        self.first_component, self.components = len(self.labels), None
        layered = [each for each in map(network_of, agents) if each and each.hidden_layers]
        if layered and any(map(is_image, leaves(steps[0].obs))):
            self.components = Components(layered[0], steps)
            numbers = range(1, self.components.directions.shape[1] + 1)
            self.labels += [f"component {number} of {self.components.site}" for number in numbers]

    def table(self, step: Step, wanted: Collection[int]) -> Table:
        """Costly columns that are not `wanted` are left at 0, as a missing `info` value is."""
        table = np.zeros((len(step.rows), 1 + max(self.step_column, *wanted)))
        table[:, : self.step_column] = vectors(step.obs)
        table[:, self.step_column] = step.number
        for column, key in enumerate(self.info_keys, self.step_column + 1):
            if column in wanted:
                table[:, column] = info_values(step.infos or (), key)
        for column, name in enumerate(self.users, self.first_component - len(self.users)):
            if column in wanted:
                table[:, column] = self._users(name, step)
        if self.components is not None and (extra := table.shape[1] - self.first_component) > 0:
            table[:, self.first_component :] = self.components(step.obs)[:, :extra]
        return table

    def on_device(self, step: Step, wanted: Collection[int]) -> Float[Tensor, "row signal"]:
        """The `table`. Channels alone need not leave an accelerator."""
        if max(wanted) > self.step_column:
            return torch.from_numpy(self.table(step, wanted)).to(step.rows.device)
        parts = [p.reshape(p.shape[0], -1).double() for p in leaves(step.obs) if not is_image(p)]
        if self.step_column in wanted:
            parts.append(torch.full_like(step.rows[:, None], step.number, dtype=torch.float64))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)

    def of_first_row(self, column: int, step: Step) -> float:
        return float(self.table(step, [column])[0, column])

    def _users(self, name: str, step: Step) -> Float[np.ndarray, " row"]:
        with running(f"The signal {name!r}"):
            values = as_tensor(self.users[name](step)).cpu().double()
        if values.shape not in ((), step.rows.shape):
            raise InputError(
                f"The signal {name!r} must give a number for each of the step's "
                f"{len(step.rows)} rows. It gave shape {tuple(values.shape)}."
            )
        return values.expand(step.rows.shape).numpy()
