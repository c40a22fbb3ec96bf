"""Edits that are made in a site's coordinates: those of a `Basis`, or of a `Dictionary`."""

from dataclasses import dataclass

from hookedmesa.directions.basis import Features
from hookedmesa.interventions.edits import Edit, UnitEdit, Values


@dataclass(frozen=True)
class InFeatures(UnitEdit):
    """Encode the site, edit the coordinates, and decode the change. What they miss is kept.

    Args:
        features: A `Basis` or a `Dictionary`.
        edit: Any function of (the site's coordinates, the donor's), such as `Replace([0])`.

    Example:
        >>> import torch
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
