"""The reward that each objective pays for a step."""

from collections.abc import Callable

from jaxtyping import Float
from torch import Tensor

from hookedmesa.mesa.field.world import FieldWorld

REWARDS: dict[str, Callable[[FieldWorld, float], Float[Tensor, " row"]]] = {
    "signature-integrated": lambda world, _: world.signature(),
    "signature-terminal": lambda world, _: world.signature() * ~world.running,
    "signature-threshold": lambda world, _: (world.signature() > 0.5).double(),
    "reward": lambda world, _: world.basin_reward(),
    "mixed": lambda world, mix: (1 - mix) * world.signature() + mix * world.basin_reward(),
    "dense": lambda world, _: world.dense_reward(),
}
