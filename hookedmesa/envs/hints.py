"""What a policy's shape, space and statistics show of the environment that it was trained in."""

import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from jaxtyping import Shaped

from hookedmesa.envs.spaces import array_spaces
from hookedmesa.errors import InputError, option
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

_ATARI_SCREEN = (210, 160, 3)
_CONTACT_FORCES = 78
# Those of one frame of Ant and of Humanoid, without and with a time feature.
_WIDTHS_WITH_FORCES = (111, 112, 376, 377)
# A key of `PolicyInfo.training`.
SAW_CONTACT_FORCES = "saw_contact_forces"


def missing_wrapper(policy: HookedMesaPolicy, space: Space[Any], simulator: str) -> str:
    """A sentence, or nothing if the shapes agree or suggest no wrapper."""
    encoder = parts_of(policy.encoder).get("")
    if encoder is None or encoder.shape is None or encoder.categories:
        return ""
    if space.shape is None:
        image = "ImgObsWrapper" if len(encoder.shape) == 3 else "FlatObsWrapper"
        name = image if simulator == "minigrid" else "FlattenObservation"
        return f"If it was trained behind {name}, pass {option('wrappers', name)}."
    if encoder.takes(space.shape):
        return ""
    takes, has = math.prod(encoder.shape), math.prod(space.shape)
    if simulator == "ale_py" and space.shape == _ATARI_SCREEN:
        usual = f"{option('wrappers', 'AtariWrapper')} and {option('frame_stack', 'N')}"
        return f"For Atari's usual preprocessing, pass {usual}."
    if takes == has + 1:
        return f"If it was also given the time, pass {option('wrappers', 'TimeFeatureWrapper')}."
    if takes > has and takes % has == 0:
        flag = option("frame_stack", "N").replace("N", str(takes // has))
        return f"If it was trained on stacked frames, pass {flag}."
    return ""


def check_precision(policy: HookedMesaPolicy, space: Space[Any]) -> None:
    """On a float64 task without bounds, float32 is the only trace of NormalizeObservation."""
    trained, encoders = policy.info.observation_space, parts_of(policy.encoder)
    for key, own in ({} if trained is None else array_spaces(trained)).items():
        given = array_spaces(space).get(key)
        if not isinstance(own, spaces.Box) or given is None or encoders[key].mean is not None:
            continue
        unbounded = not (own.bounded_below | own.bounded_above).any()
        single = own.dtype == np.float32 and given.dtype == np.float64
        # A config lists the wrappers, and older simulators did give float32.
        if unbounded and single and own.shape == given.shape and not policy.info.environment:
            raise InputError(
                f"{policy.info.name} was trained on float32 observations, and this environment "
                "gives float64. If NormalizeObservation made that change, pass its statistics as "
                f"{option('normalizer', 'FILE')}. If not, pass {option('normalizer', 'none')}."
            )


def has_contact_forces(obs: Shaped[np.ndarray, "..."]) -> bool:
    """Whether these could be Ant's or Humanoid's, whose last values are then not all 0."""
    fits = obs.ndim > 0 and any(obs.shape[-1] % width == 0 for width in _WIDTHS_WITH_FORCES)
    return fits and bool(np.abs(obs[..., -_CONTACT_FORCES:-1]).max() > 1e-6)


def check_saw_no_contact_forces(policy: HookedMesaPolicy, name: str) -> None:
    """Their mean is 0 only if they always were. Without one, a last observation may show them."""
    mean = getattr(policy.encoder, "mean", None)
    by_mean = mean is not None and has_contact_forces(mean.cpu().numpy())
    if by_mean or policy.info.training.get(SAW_CONTACT_FORCES):
        flag = option("env_kwargs", "use_contact_forces=True")
        raise InputError(
            f"{policy.info.name} saw contact forces in training, which most builds of its retired "
            f"environment gave as 0. Pass {option('env', name)}"
            + (f" and {flag}." if name.startswith("Ant") else ".")
        )
