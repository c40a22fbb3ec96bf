"""A site's values as coordinates, and back."""

from dataclasses import dataclass
from typing import Protocol

from jaxtyping import Float
from torch import Tensor

from hookedmesa.directions.basis import Basis, Spread

Units = Float[Tensor, "*place unit"]
Codes = Float[Tensor, "*place feature"]


class Features(Protocol):
    """A `Basis`, a `Dictionary`, or anything else with these two methods. `decode` is affine."""

    def encode(self, values: Units) -> Codes: ...

    def decode(self, codes: Codes) -> Units: ...


@dataclass(frozen=True)
class Components:
    """Principal components, measured from the mean."""

    basis: Basis
    mean: Float[Tensor, " unit"]

    @staticmethod
    def of(rows: Float[Tensor, "row unit"], rank: int) -> "Components":
        spread = Spread.of(rows)
        return Components(Basis(spread.principal_directions()[:, :rank]), spread.mean)

    def encode(self, values: Units) -> Codes:
        return self.basis.encode(values - self.mean.to(values))

    def decode(self, codes: Codes) -> Units:
        return self.basis.decode(codes) + self.mean.to(codes)
