"""Orthonormal bases within a layer: their coordinates, their files, and fitting one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Protocol

import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.functional import normalize

from hookedmesa.errors import InputError, reading
from hookedmesa.formats import container
from hookedmesa.stats.descent import Descent, falling

FORMAT_VERSION = 1
STEPS = 200
# Over the square root of the width, which is the scale of a direction's entries.
LEARNING_RATE = 0.2
Units = Float[Tensor, "*place unit"]
Codes = Float[Tensor, "*place feature"]


@dataclass(frozen=True)
class Basis:
    """Directions in a layer.

    Args:
        directions: Orthonormal columns. `Basis.spanning` makes them from any vectors.
        layer: The site at which it was fitted, if it was.
        protocol: The one under which `subspace` fitted it: `registered` or `audited`.

    Example:
        >>> Basis.spanning([3.0, 4.0]).directions.T
        tensor([[0.6000, 0.8000]])
    """

    directions: Float[Tensor, "unit rank"]
    layer: str | None = None
    protocol: str | None = None

    def __post_init__(self) -> None:
        columns = self.directions.double()
        if columns.ndim != 2 or not torch.allclose(
            columns.T @ columns, torch.eye(columns.shape[1]).to(columns), atol=1e-4
        ):
            raise InputError("A basis needs orthonormal columns; Basis.spanning makes them.")

    @staticmethod
    def spanning(vectors: ArrayLike | Tensor) -> "Basis":
        """A basis of the span of one vector, or of a matrix's columns. Order and signs are kept."""
        columns = torch.as_tensor(vectors, dtype=torch.float64)
        if columns.ndim not in (1, 2) or not columns.numel() or not columns.isfinite().all():
            raise InputError("Directions must be a finite vector, or a matrix of such columns.")
        columns = normalize(columns.reshape(len(columns), -1), dim=0, eps=1e-300)
        q, r = torch.linalg.qr(columns)
        rounding = 1e-8 if torch.as_tensor(vectors).dtype == torch.float64 else 1e-5
        if q.shape != columns.shape or (r.diagonal().abs() < rounding).any():
            raise InputError("The directions are zero, or linearly dependent.")
        return Basis((q * r.diagonal().sign()).float())

    @staticmethod
    def random(width: int, rank: int, seed: int = 0) -> "Basis":
        """A uniformly random subspace. With one seed, each rank contains those below it."""
        draws = torch.randn(width, width, generator=torch.Generator().manual_seed(seed))
        return Basis.spanning(draws[:, :rank]) if rank else Basis(draws[:, :0])

    @property
    def width(self) -> int:
        return self.directions.shape[0]

    @property
    def rank(self) -> int:
        return self.directions.shape[1]

    def columns(self, indices: range | list[int]) -> "Basis":
        return replace(self, directions=self.directions[:, list(indices)])

    def to(self, device: str | torch.device) -> "Basis":
        return replace(self, directions=self.directions.to(device))

    def encode(self, values: Float[Tensor, "*place unit"]) -> Float[Tensor, "*place rank"]:
        """The coordinates along each direction. The units of `values` are its last axis."""
        self.check_width(values.shape[-1], "the site")
        return values @ self.directions.to(values)

    def decode(self, codes: Float[Tensor, "*place rank"]) -> Float[Tensor, "*place unit"]:
        """The vector in the subspace that has those coordinates."""
        return codes @ self.directions.to(codes).T

    def check_width(self, width: int, site: str) -> None:
        if self.width != width:
            raise InputError(f"The basis has width {self.width}, but {site} has {width} units.")


@dataclass(frozen=True)
class Spread:
    """The mean and covariance of some rows."""

    mean: Float[Tensor, " unit"]
    covariance: Float[Tensor, "unit unit"]

    @staticmethod
    def of(rows: Float[Tensor, "row unit"]) -> "Spread":
        mean = rows.mean(dim=0, dtype=torch.float64)
        blocks = (block.double() - mean for block in rows.split(4096))
        scatter = sum((block.T @ block for block in blocks), start=mean.new_zeros(()))
        return Spread(mean.cpu(), (scatter / len(rows)).cpu())

    def principal_directions(self) -> Float[Tensor, "unit unit"]:
        """A full basis, by falling variance. Each column's largest entry is positive."""
        vectors: Tensor = torch.linalg.eigh(self.covariance).eigenvectors.flip(1)
        largest = vectors.gather(0, vectors.abs().argmax(dim=0, keepdim=True))
        return (vectors * largest.sign()).float()

    def rank_holding(self, share: float) -> int:
        """How many leading directions it takes to hold `share` of the variance."""
        variances = torch.linalg.eigvalsh(self.covariance).flip(0)
        return int((variances.cumsum(0) < share * self.covariance.trace()).sum()) + 1

    def variance_shares(self, basis: Basis) -> Float[Tensor, " rank"]:
        """The share of the variance along each direction; NaN if there is none to share."""
        columns = basis.directions.double()
        return (columns * (self.covariance @ columns)).sum(dim=0) / self.covariance.trace()


class Features(Protocol):
    """A `Basis`, a `Dictionary`, or anything else with these two methods. `decode` is affine."""

    def encode(self, values: Units) -> Codes: ...

    def decode(self, codes: Codes) -> Units: ...


@dataclass(frozen=True)
class PrincipalComponents:
    """Principal components, measured from the mean."""

    basis: Basis
    mean: Float[Tensor, " unit"]

    @staticmethod
    def of(rows: Float[Tensor, "row unit"], rank: int) -> "PrincipalComponents":
        spread = Spread.of(rows)
        return PrincipalComponents(Basis(spread.principal_directions()[:, :rank]), spread.mean)

    def encode(self, values: Units) -> Codes:
        return self.basis.encode(values - self.mean.to(values))

    def decode(self, codes: Codes) -> Units:
        return self.basis.decode(codes) + self.mean.to(codes)


def basis_to_bytes(basis: Basis) -> bytes:
    fields = {"layer": basis.layer, "protocol": basis.protocol}
    return container.encode("basis", FORMAT_VERSION, {"directions": basis.directions}, fields)


def save_basis(basis: Basis, path: str | Path, overwrite: bool = False) -> None:
    """Write a basis as safetensors.

    Args:
        basis: The directions, with the layer that they belong to.
        path: A new file.
        overwrite: Whether it may replace one.
    """
    container.write(Path(path), basis_to_bytes(basis), overwrite)


def load_basis(path: str | Path) -> Basis:
    """Read a basis.

    Args:
        path: A file from `save_basis`, or from a `subspace` run.
    """
    with reading(Path(path), "a saved basis"):
        tensors, fields = container.decode("basis", FORMAT_VERSION, Path(path).read_bytes())
        return Basis(tensors["directions"], fields["layer"], fields["protocol"])


def _descend(loss: Callable[[Tensor, int], Tensor], free: Tensor) -> Iterator[float]:
    """Train `free` in place, and yield each step's loss."""
    rate = falling(LEARNING_RATE / len(free) ** 0.5, 0.02, STEPS)
    # The loss may be tiny in its own units, and Adam's steps should not shrink with it.
    descent = Descent([free], rate, eps=1e-20, fused=False)
    for step in range(STEPS):
        descent.step(value := loss(torch.linalg.qr(free).Q, step))
        yield value.item()


@torch.enable_grad()
def learn_basis(loss: Callable[[Tensor, int], Tensor], starts: Sequence[Basis]) -> Basis:
    """Every start takes a quarter of the steps, and the best one goes on.

    `loss` is that of some directions, on the batch that a step's number picks.
    """
    if starts[0].rank in (0, starts[0].width):
        return starts[0]
    trained = [start.directions.clone().requires_grad_() for start in starts]
    runs = {_descend(loss, free): free for free in trained}
    best = min(runs, key=lambda run: sum(islice(run, STEPS // 8, STEPS // 4)))
    list(best)
    return Basis.spanning(runs[best].detach())
