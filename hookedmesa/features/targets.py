"""What probes decode, as one row for each recorded step."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hookedmesa.envs.protocol import Environment
from hookedmesa.envs.record import Episodes
from hookedmesa.errors import InputError
from hookedmesa.features.ridge import Split, Targets

TargetFunction = Callable[[Episodes], Tensor | ArrayLike]


def split_of(episodes: Episodes, env: Environment) -> Split:
    row_seeds = np.repeat(episodes.seeds, episodes.alive.sum(dim=1).numpy())
    by_episode, steps = Split.by_episode(row_seeds), env.training_steps(episodes)
    return by_episode if steps is None else Split.of(row_seeds, *steps[:, episodes.alive.numpy()])


def as_rows(targets: Mapping[str, object], episodes: Episodes) -> Targets:
    """From values for each episode and step, or one for each episode, to the steps that ran."""
    rows = {}
    for name, given in targets.items():
        values = torch.as_tensor(given).detach().double()
        if values.shape == episodes.alive.shape[:1]:
            values = values[:, None].expand(episodes.alive.shape)
        if values.shape[:2] != episodes.alive.shape:
            raise InputError(
                f"The target {name!r} has shape {tuple(values.shape)}. It must begin with "
                f"(episode, step) = {tuple(episodes.alive.shape)}, or have one value an episode."
            )
        kept = values[episodes.alive]
        if not kept.isfinite().all():
            raise InputError(f"The target {name!r} holds NaN or infinite values.")
        rows[name] = kept.reshape(len(kept), -1).numpy()
    return rows
