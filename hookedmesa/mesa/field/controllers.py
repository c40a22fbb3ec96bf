"""The shadow field's two controllers. They have no network, so they can be run but not patched."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.envs.protocol import Environment
from hookedmesa.errors import InputError
from hookedmesa.mesa.field.environment import PRIVILEGED_SENSOR, ShadowField
from hookedmesa.policy.info import PolicyInfo


def _full_speed(
    gradient: Float[Tensor, "row 2"], level: Float[Tensor, " row"], stop_at: float
) -> Float[Tensor, "row 2"]:
    heading = torch.nn.functional.normalize(gradient, dim=1, eps=1e-300)
    return heading * (level < stop_at)[:, None]


def _oracle(obs: Float[Tensor, "row 7"]) -> Float[Tensor, "row 2"]:
    return _full_speed(obs[:, 5:], obs[:, 4], stop_at=0.999)


def _hand_coded(obs: Float[Tensor, "row 6"]) -> Float[Tensor, "row 2"]:
    return _full_speed(obs[:, 2::2] - obs[:, 3::2], obs[:, 2:].mean(dim=1), stop_at=0.991)


@dataclass(frozen=True)
class Controller:
    info: PolicyInfo
    act: Callable[[Tensor], Tensor]
    privileged: bool

    def environment(self, env: Environment) -> ShadowField:
        """`env` with the sensor that this controller reads."""
        if not isinstance(env, ShadowField):
            raise InputError(f"The {self.info.name} controller runs only on the shadow field.")
        if self.privileged:
            return ShadowField(PRIVILEGED_SENSOR, env.change)
        if env.sensor == PRIVILEGED_SENSOR:
            raise InputError(f"The {self.info.name} controller needs a sensor with four samples.")
        return env


CONTROLLERS = {
    "oracle": Controller(PolicyInfo("oracle", "controller"), _oracle, privileged=True),
    "hand-coded": Controller(PolicyInfo("hand-coded", "controller"), _hand_coded, privileged=False),
}
