"""A sparse dictionary: many directions in a layer, of which a few are active at a time."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from hookedmesa.directions.basis import Basis
from hookedmesa.directions.coordinates import Codes, Units
from hookedmesa.errors import InputError, check_count


@dataclass(frozen=True)
class Dictionary:
    """A top-k sparse autoencoder. `features` fits one. Feature N is column N - 1.

    Args:
        directions: A column of unit length for each feature, which its activation adds.
        encoder: The weights that give each feature's score from the site less its `mean`.
        bias: What is added to each score.
        mean: What the site is taken to be when no feature is active.
        active: How many of the highest scores are kept, if they are positive.
        layer: The site that it was fitted at.

    Example:
        >>> axes, zeros = torch.eye(3), torch.zeros(3)
        >>> Dictionary(axes, axes, zeros, zeros, active=1).encode(torch.tensor([1.0, 3.0, 2.0]))
        tensor([0., 3., 0.])
    """

    directions: Float[Tensor, "unit feature"]
    encoder: Float[Tensor, "unit feature"]
    bias: Float[Tensor, " feature"]
    mean: Float[Tensor, " unit"]
    active: int
    layer: str | None = None

    def __post_init__(self) -> None:
        shape = self.directions.shape
        others = (self.encoder.shape, self.mean.shape + self.bias.shape)
        if len(shape) != 2 or self.mean.ndim != 1 or any(other != shape for other in others):
            raise InputError("The parts of the dictionary do not have matching shapes.")
        if not all(t.is_floating_point() and t.isfinite().all() for t in self.tensors().values()):
            raise InputError("A dictionary's weights must be finite floating-point numbers.")
        if ((self.directions.norm(dim=0) - 1).abs() > 1e-3).any():
            raise InputError("A dictionary's directions must have length 1.")
        if type(self.active) is not int:
            raise InputError("The number of active features must be a whole number.")
        check_count("The number of active features", self.active, 1, self.size)

    @property
    def width(self) -> int:
        return self.directions.shape[0]

    @property
    def size(self) -> int:
        return self.directions.shape[1]

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in ("directions", "encoder", "bias", "mean")}

    def check_width(self, width: int, site: str) -> None:
        if self.width != width:
            raise InputError(
                f"The dictionary has width {self.width}, but {site} has {width} units."
            )

    def encode(self, values: Units) -> Codes:
        """Each feature's activation. The units of `values` are its last axis."""
        self.check_width(values.shape[-1], "the site")
        scores = (values - self.mean.to(values)) @ self.encoder.to(values) + self.bias.to(values)
        highest, chosen = scores.topk(self.active, sorted=False)
        return torch.zeros_like(scores).scatter(-1, chosen, highest.relu())

    def decode(self, codes: Codes) -> Units:
        """The site's value that those activations rebuild."""
        return codes @ self.directions.to(codes).T + self.mean.to(codes)

    def direction(self, number: int) -> Basis:
        """That of one feature, counted from 1."""
        check_count("The number of a feature", number, 1, self.size)
        return Basis(Basis.spanning(self.directions[:, number - 1]).directions, self.layer)
