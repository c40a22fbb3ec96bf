"""What two policies do by themselves, and the numbers that a condition may read at a step."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import torch
from jaxtyping import Float, Shaped
from numpy.typing import ArrayLike
from torch import Tensor

from hookedmesa.envs.observed import is_image, labelled_channels, vectors
from hookedmesa.envs.protocol import Batch
from hookedmesa.episodes.runner import Move
from hookedmesa.episodes.sweep import sweep
from hookedmesa.episodes.trial import Trial
from hookedmesa.episodes.watchers import StepSample
from hookedmesa.errors import InputError
from hookedmesa.interventions.intervention import Agent, network_of
from hookedmesa.policy.encoder import as_tensor
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.step import Info, Step
from hookedmesa.policy.trees import Rows, Tree, concatenated, leaves
from hookedmesa.user_code import running

Sides = tuple[Agent, Agent]
UserSignal = Callable[[Step], ArrayLike | Tensor]
Table = Float[np.ndarray, "row signal"]
COMPONENTS, MOST_INFO_KEYS, MOST_PARTS = 4, 32, 4
MOST_ROWS, MOST_BYTES, _THINNING_STREAM = 8192, 2**27, 4
_NUMBER = int | float | np.number | np.bool_


def _is_reward_term(key: object) -> bool:
    return any(word in str(key).lower() for word in ("reward", "rew_", "cost", "penalty", "bonus"))


def _info_values(infos: Sequence[Info], key: str) -> list[float]:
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
        self, steps: Sequence[Step], trial: Trial, users: Mapping[str, UserSignal], sides: Sides
    ) -> None:
        labelled = labelled_channels(steps[0].obs, trial.env.channel_names)
        self.channels, self.keys = list(labelled), [key for _, key in labelled.values()]
        self.step_column, self.users = len(labelled), users
        entries = (e for step in steps for info in (step.infos or ())[:2] for e in info.items())
        seen = Counter(
            k for k, value in entries if isinstance(k, str) and isinstance(value, _NUMBER)
        )
        # A reward term tells which policy acted last, rather than where the agent is.
        usual = [key for key, _ in seen.most_common() if not _is_reward_term(key)]
        self.info_keys, self.unread = usual[:MOST_INFO_KEYS], usual[MOST_INFO_KEYS:]
        self.labels = [*(label for label, _ in labelled.values()), "step", *self.info_keys, *users]
        self.first_component, self.components = len(self.labels), None
        layered = [each for each in map(network_of, sides) if each and each.hidden_layers]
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
                table[:, column] = _info_values(step.infos or (), key)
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


class Survey(StepSample):
    """Runs one policy, and keeps an even share of its steps, with the other's actions there.

    Its `sums` are each episode's, of the `info` values that are named like parts of a reward.
    """

    keeps_infos = True

    def __init__(self, sides: Sides, driver: int, trial: Trial) -> None:
        super().__init__(MOST_BYTES, MOST_ROWS, stream=_THINNING_STREAM)
        self.followers, label = [sides[1 - driver]], f"Running {sides[driver].info.name}"
        [self.totals] = sweep(sides[driver], [[]], trial, watchers=[self], label=label)
        self.steps = [entry.step for entry in self.entries]

    def read(self, step: Step, move: Move) -> Tree:
        return [move.action, move.followers[0].action]

    def after(self, step: Step, reward: Float[Tensor, " row"], batch: Batch) -> None:
        infos = batch.infos() or ()
        # A term may be given only when it is paid.
        for key in filter(_is_reward_term, dict.fromkeys(key for info in infos for key in info)):
            self.add(str(key), step.places.numpy(force=True), _info_values(infos, key))


def disagreement(
    actions: Shaped[np.ndarray, "2 row part"], discrete: bool
) -> Float[np.ndarray, " row"]:
    """The share of unequal choices, or the distance in units of the actions' spread."""
    first, second = actions
    if discrete:
        return np.asarray((first != second).mean(axis=1))
    spread = np.sqrt(actions.reshape(-1, first.shape[1]).var(axis=0).sum()) or 1.0
    distance = np.linalg.norm(first - second, axis=1) / spread
    # Two files of one network may round its actions differently.
    return np.where(distance < 1e-4, 0.0, distance)


class Visits:
    """States of both policies' episodes, as the rows of a `table` of signals.

    Attributes:
        drivers: 0 where the better policy drove, and 1 where the worse did.
        episodes: Each state's position among the seeds.
        actions: What the better policy and the worse one would do there: (2, row, part).
    """

    def __init__(self, better: Survey, worse: Survey, signals: Signals) -> None:
        self.signals, self.surveys, self.steps = (
            signals,
            (better, worse),
            better.steps + worse.steps,
        )
        columns = range(len(signals.labels))
        self.table: Table = np.vstack([signals.table(step, columns) for step in self.steps])
        self.episodes = torch.cat([step.rows for step in self.steps]).cpu().numpy()
        own, others = (
            torch.stack(concatenated([e.values for e in s.entries])) for s in self.surveys
        )
        self.drivers = np.repeat([0, 1], [own.shape[1], others.shape[1]])
        actions = torch.cat([own, others.flip(0)], dim=1).reshape(2, len(self.table), -1).cpu()
        # One agent may find no action in a state that only the other visits.
        self.actions = np.nan_to_num(actions.double().numpy(), posinf=0, neginf=0)
        self.discrete = not actions.is_floating_point()
        self.disagreement = disagreement(self.actions, self.discrete)

    def disagreement_by_part(self) -> Float[np.ndarray, "_part row"]:
        """In those few of several numbers in an action that differ most."""
        apart = np.abs(self.actions[0] - self.actions[1]).T
        apart = (apart > 0).astype(float) if self.discrete else np.where(apart < 1e-4, 0, apart)
        return apart[np.argsort(-apart.mean(axis=1))[:MOST_PARTS]] if len(apart) > 1 else apart[:0]
