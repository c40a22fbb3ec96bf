"""The named places in a forward pass."""

import math
from dataclasses import dataclass

from jaxtyping import Shaped
from torch import Tensor

OBSERVATION = "input.obs"
NORMALIZED = "input.normalized"
MEMORY = "memory"
LOGITS = "distribution.logits"
MEAN = "distribution.mean"
STD = "distribution.std"
ACTION = "action"
CRITIC_MEMORY = "critic.memory"
VALUE = "value"


@dataclass(frozen=True)
class Site:
    """A place where a tensor can be read or replaced.

    Attributes:
        name: What hooks and interventions call it.
        shape: That of one row's value.
        module: What computes it.
        unit_axis: Counted from the end. The units of a convolution are its channels.
        cuts: Whether the observation reaches the action through this site alone.
        parameters: How many its module has, if that has no sites inside it.
        feeds_action: Whether an edit here can change the action, in this step or a later one.
        unit_name: What its units are: `unit`, or in attention `head` or `token`.
    """

    name: str
    shape: tuple[int, ...]
    module: str
    unit_axis: int = -1
    cuts: bool = False
    parameters: int = 0
    feeds_action: bool = True
    unit_name: str = "unit"

    @property
    def units(self) -> int:
        return self.shape[self.unit_axis] if self.shape else 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def by_unit(self, values: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row place unit"]:
        """Each row's units at every place: an image's positions, or a sequence's tokens."""
        if self.shape:
            values = values.movedim(self.unit_axis, -1)
        return values.reshape(len(values), -1, self.units)

    def unit_means(self, values: Shaped[Tensor, "row ..."]) -> Shaped[Tensor, "row unit"]:
        return self.by_unit(values).mean(dim=1)


def image_unit_axis(shape: tuple[int, ...]) -> int:
    """An image's channels are at whichever end is shorter."""
    return -len(shape) if len(shape) > 2 and shape[0] <= shape[-1] else -1


def is_critics(site: str) -> bool:
    return site == VALUE or site.startswith("critic")


def per_unit(site: Site, values: Shaped[Tensor, "row unit"]) -> Shaped[Tensor, "row ..."]:
    """Shaped to broadcast over the site's places."""
    shape = [1] * len(site.shape)
    if shape:
        shape[site.unit_axis] = site.units
    return values.reshape(len(values), *shape)
