"""What an intervention does to a site. An edit is any function of (value, donated) -> new value."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.errors import InputError, check_count
from hookedmesa.features.basis import Basis

Rows = Float[Tensor, "*row unit"]
Edit = Callable[[Rows, Rows], Rows]


@dataclass(frozen=True)
class Replace:
    """Take the donor's value, for the whole site or for some units."""

    units: Sequence[int] | None = None

    def __call__(self, value: Rows, donated: Rows) -> Rows:
        if self.units is None:
            return donated
        edited = value.clone()
        for unit in self.units:
            check_count("A unit's index", unit, 0, value.shape[-1] - 1)
        units = torch.as_tensor(self.units, dtype=torch.int64)
        edited[..., units] = donated[..., units]
        return edited


@dataclass(frozen=True)
class ReplaceSubspace:
    """Take the donor's value within a subspace, and keep the rest."""

    basis: Basis

    def __call__(self, value: Rows, donated: Rows) -> Rows:
        self.basis.check_width(value.shape[-1], "the site")
        directions = self.basis.directions.to(value)
        return value + (donated - value) @ directions @ directions.T


@dataclass(frozen=True)
class Add:
    """Add a vector. It needs no donor."""

    vector: Float[Tensor, " unit"]

    def __call__(self, value: Rows, donated: Rows) -> Rows:
        if self.vector.shape != value.shape[-1:]:
            raise InputError(
                f"The direction has shape {tuple(self.vector.shape)}, but the site has "
                f"{value.shape[-1]} units."
            )
        return value + self.vector.to(value)
