"""What a policy's shape and statistics show of the environment that it was trained in."""

import math
from typing import Any

from gymnasium import Space

from hookedmesa.errors import InputError, option
from hookedmesa.policy.encoder import parts_of
from hookedmesa.policy.hooked_policy import HookedMesaPolicy

_ATARI_SCREEN = (210, 160, 3)
_CONTACT_FORCES = 78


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


def check_saw_no_contact_forces(policy: HookedMesaPolicy, name: str) -> None:
    """Ant's and Humanoid's come last, and their mean is 0 only if they always were."""
    mean = getattr(policy.encoder, "mean", None)
    if mean is not None and mean.ndim == 1 and mean[-_CONTACT_FORCES:-1].abs().max() > 1e-6:
        flag = option("env_kwargs", "use_contact_forces=True")
        raise InputError(
            f"{policy.info.name} saw contact forces in training, which most builds of its retired "
            f"environment gave as 0. Pass {option('env', name)}"
            + (f" and {flag}." if name.startswith("Ant") else ".")
        )
