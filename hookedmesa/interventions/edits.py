"""What an intervention does to a site. An edit is any function of (value, donated) -> new value."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from hookedmesa.directions.basis import Basis, Features
from hookedmesa.errors import InputError, check_count
from hookedmesa.policy.hooks import as_dtype

Values = Shaped[Tensor, "*place unit"]
Edit = Callable[[Tensor, Tensor], Tensor]


class UnitEdit(ABC):
    """An edit that is given a site with its units last, and acts alike at every place.

    Any other edit is given the site as hooks see it.
    """

    @abstractmethod
    def __call__(self, value: Values, donated: Values) -> Values: ...


@dataclass(frozen=True)
class Replace(UnitEdit):
    """Take the donor's value.

    Args:
        units: Only for these. The units of a convolution are its channels.

    Example:
        >>> Replace([0])(torch.ones(2), torch.zeros(2))
        tensor([0., 1.])
    """

    units: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.units is not None and torch.as_tensor(self.units).dtype == torch.bool:
            raise InputError("Replace takes the indices of units, and not a mask of them.")

    def __call__(self, value: Values, donated: Values) -> Values:
        if self.units is None:
            return donated
        for unit in (min(self.units, default=0), max(self.units, default=0)):
            check_count("A unit's index", unit, 0, value.shape[-1] - 1)
        edited = value.clone()
        index = torch.as_tensor(self.units, dtype=torch.int64)
        edited[..., index] = donated[..., index]
        return edited


@dataclass(frozen=True)
class ReplaceSubspace(UnitEdit):
    """Take the donor's value within a subspace, and keep the rest.

    Args:
        basis: Of the subspace.
    """

    basis: Basis

    def __call__(self, value: Values, donated: Values) -> Values:
        self.basis.check_width(value.shape[-1], "the site")
        directions = self.basis.directions.to(value)
        return value + (donated - value) @ directions @ directions.T


@dataclass(frozen=True)
class Add(UnitEdit):
    """Add a vector. It needs no donor.

    Args:
        vector: One number for each unit.
    """

    vector: Float[Tensor, " unit"]

    def __call__(self, value: Values, donated: Values) -> Values:
        if self.vector.shape != value.shape[-1:]:
            raise InputError(
                f"The direction has shape {tuple(self.vector.shape)}, but the site has "
                f"{value.shape[-1]} units."
            )
        return value + as_dtype("The site", self.vector, value.dtype).to(value.device)


@dataclass(frozen=True)
class Affine(UnitEdit):
    """Multiply by a gain, and add an offset. It needs no donor.

    Args:
        gain: One number for each unit, or for each value, with the units last.
        offset: Likewise.
        bounds: The lowest and the highest result.

    Example:
        >>> Affine(torch.tensor([1.0, 2.0]), torch.tensor([0.5, 0.0]))(torch.ones(2), torch.ones(2))
        tensor([1.5000, 2.0000])
    """

    gain: Float[Tensor, "..."]
    offset: Float[Tensor, "..."]
    bounds: tuple[Float[Tensor, "..."], Float[Tensor, "..."]] | None = None

    def __call__(self, value: Values, donated: Values) -> Values:
        for part in (self.gain, self.offset):
            if part.shape != value.shape[value.ndim - part.ndim :]:
                raise InputError(
                    f"The gain and the offset must fit a site of shape {tuple(value.shape[1:])}, "
                    f"and one has shape {tuple(part.shape)}."
                )
        if not value.is_floating_point():
            raise InputError("Whole numbers cannot take a gain or an offset.")
        edited = value * self.gain.to(value) + self.offset.to(value)
        return edited if self.bounds is None else edited.clamp(*(b.to(value) for b in self.bounds))


@dataclass(frozen=True)
class Remap(UnitEdit):
    """Put the units in another order, and then act as `Affine` does. It needs no donor.

    Args:
        order: For each unit, the one whose value it takes.
        gain: One number for each unit, in the new order.
        offset: Likewise.

    Example:
        >>> Remap([1, 0], torch.ones(2), torch.zeros(2))(torch.arange(2.0), torch.zeros(2))
        tensor([1., 0.])
    """

    order: Sequence[int]
    gain: Float[Tensor, "..."]
    offset: Float[Tensor, "..."]

    def __call__(self, value: Values, donated: Values) -> Values:
        units = value.shape[-1]
        if len(self.order) != units:
            raise InputError(f"The order has {len(self.order)} entries, for {units} units.")
        for unit in (min(self.order), max(self.order)):
            check_count("A unit's index", unit, 0, units - 1)
        moved = value[..., [int(unit) for unit in self.order]]
        return Affine(self.gain, self.offset)(moved, moved)


@dataclass(frozen=True)
class Switch:
    """Take the donor's discrete action where it is `new` and the policy's own is `old`."""

    old: int
    new: int

    def __call__(
        self, value: Shaped[Tensor, "row ..."], donated: Shaped[Tensor, "row ..."]
    ) -> Shaped[Tensor, "row ..."]:
        return torch.where((value == self.old) & (donated == self.new), donated, value)


@dataclass(frozen=True)
class InFeatures(UnitEdit):
    """Encode the site, edit the coordinates, and decode the change. What they miss is kept.

    Args:
        features: A `Basis` or a `Dictionary`.
        edit: Any function of (the site's coordinates, the donor's), such as `Replace([0])`.

    Example:
        >>> from hookedmesa import Basis
        >>> doubled = InFeatures(Basis.spanning([1.0, 0.0]), lambda own, donated: 2 * own)
        >>> doubled(torch.ones(2), torch.zeros(2))
        tensor([2., 1.])
    """

    features: Features
    edit: Edit

    def __call__(self, value: Values, donated: Values) -> Values:
        encode, decode = self.features.encode, self.features.decode
        own = encode(value)
        return value + (decode(self.edit(own.clone(), encode(donated))) - decode(own))


@dataclass(frozen=True)
class Reconstruct(UnitEdit):
    """Keep only what the coordinates hold. It needs no donor.

    Args:
        features: A `Basis` or a `Dictionary`.
    """

    features: Features

    def __call__(self, value: Values, donated: Values) -> Values:
        return self.features.decode(self.features.encode(value))
