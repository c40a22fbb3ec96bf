"""A sparse dictionary: many directions in a layer, of which a few are active at a time."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from hookedmesa.directions.basis import Basis, Codes, Units
from hookedmesa.errors import InputError, check_count, reading
from hookedmesa.formats import container
from hookedmesa.progress import track
from hookedmesa.stats.descent import Descent
from hookedmesa.workers import one_thread

KIND, FORMAT_VERSION = "dictionary", 1
DEFAULT_STEPS = 1500
MAX_STEPS, MAX_SIZE = 1_000_000, 16384
BATCH = 256
# Over the square root of the width, which is the scale of a direction's entries.
LEARNING_RATE = 0.06
# How often, and up to what share of the fit, unused features are given a fresh start.
REVIVE_EVERY, REVIVE_UNTIL = 100, 0.6
Rows = Float[Tensor, "row unit"]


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

    def encode(self, values: Units) -> Codes:
        """Each feature's activation. The units of `values` are its last axis."""
        if (units := values.shape[-1]) != self.width:
            raise InputError(f"The dictionary has width {self.width}, but the site has {units}.")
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


def dictionary_to_bytes(dictionary: Dictionary) -> bytes:
    fields = {"layer": dictionary.layer, "active": dictionary.active}
    return container.encode(KIND, FORMAT_VERSION, dictionary.tensors(), fields)


def save_dictionary(dictionary: Dictionary, path: str | Path, overwrite: bool = False) -> None:
    """Write a dictionary as safetensors.

    Args:
        dictionary: The features, with the layer that they belong to.
        path: A new file.
        overwrite: Whether it may replace one.
    """
    container.write(Path(path), dictionary_to_bytes(dictionary), overwrite)


def load_dictionary(path: str | Path) -> Dictionary:
    """Read a dictionary.

    Args:
        path: A file from `save_dictionary`, or from a `features` run.
    """
    with reading(Path(path), "a saved dictionary"):
        tensors, fields = container.decode(KIND, FORMAT_VERSION, Path(path).read_bytes())
        return Dictionary(**tensors, active=fields["active"], layer=fields["layer"])


def holds_dictionary(path: Path) -> bool:
    """Whether a safetensors file says that it is one."""
    with reading(path, "a saved basis or dictionary"):
        return bool((container.metadata_of(path.read_bytes()) or {}).get("kind") == KIND)


@dataclass(frozen=True)
class FitSettings:
    """How many features there are, how many are active at once, and how many steps Adam takes."""

    size: int
    active: int
    steps: int

    @staticmethod
    def at(
        width: int, size: int | None = None, active: int | None = None, steps: int | None = None
    ) -> "FitSettings":
        """With the defaults for a site of `width` units."""
        size = min(4 * width, 512) if size is None else size
        active = min(max(2, width // 8), 8, (width + 1) // 2, size) if active is None else active
        steps = DEFAULT_STEPS if steps is None else steps
        check_count("The number of features", size, 1, MAX_SIZE)
        check_count("The number of active features", active, 1, min(size, width))
        check_count("The number of steps", steps, 1, MAX_STEPS)
        return FitSettings(size, active, steps)


def _trained(rows: Rows, settings: FitSettings, frozen: bool) -> list[Tensor]:
    """The directions and the encoder, with a row for each feature, the bias, and the offset.

    The rows are centred, and their mean squared length is 1.
    """
    random, width = torch.Generator().manual_seed(0), rows.shape[1]
    start = torch.randn(settings.size, width, generator=random) / width**0.5
    if not frozen:
        # Features that start at real states are far less often left unused.
        start = rows[torch.randint(len(rows), (settings.size,), generator=random)] + start / 4
    directions = functional.normalize(start, dim=1).requires_grad_(not frozen)
    encoder = (directions / settings.active).requires_grad_()
    bias, offset = (torch.zeros(size, requires_grad=True) for size in directions.shape)
    weights, rate = [directions, encoder, bias, offset], LEARNING_RATE / width**0.5
    descent = Descent(
        weights, lambda step: rate * min(1, (1 - step / settings.steps) / (1 - REVIVE_UNTIL))
    )

    def revive(features: Int[Tensor, " _unused"], missed: Rows) -> None:
        """Point them at what the worst rows lack, unless they are frozen, and listen afresh."""
        if not frozen:
            worst = missed.norm(dim=1).argsort(descending=True)[: len(features)]
            worst = worst[missed[worst].norm(dim=1) > 1e-6]
            features = features[: len(worst)]
            directions[features] = functional.normalize(missed[worst], dim=1)
        encoder[features], bias[features] = directions[features] / settings.active, 0

    unused = torch.ones(settings.size, dtype=torch.bool)
    with track("Fitting a dictionary", settings.steps) as advance:
        for step in range(1, settings.steps + 1):
            batch = rows[torch.randint(len(rows), (BATCH,), generator=random)]
            with torch.enable_grad():
                scores = functional.linear(batch, encoder, bias)
                highest, chosen = scores.topk(settings.active, sorted=False)
                rebuilt = functional.embedding_bag(
                    chosen, directions, per_sample_weights=highest.relu(), mode="sum"
                )
                missed = batch - rebuilt - offset
                descent.step(missed.square().sum() / BATCH)
            directions /= directions.norm(dim=1, keepdim=True)
            unused[chosen[highest > 0]] = False
            if step % REVIVE_EVERY == 0 and step <= REVIVE_UNTIL * settings.steps:
                revive(unused.nonzero()[:, 0], missed)
                unused[:] = True
            advance(1)
    return [weight.detach() for weight in weights]


@torch.no_grad()
# Rounding grows over a fit, so it takes one thread of the CPU to give one numbering.
@one_thread()
def fit_dictionary(
    rows: Rows, settings: FitSettings, layer: str | None = None, random: bool = False
) -> Dictionary:
    """Features by falling mean squared activation on `rows`, which must vary.

    With `random`, the directions keep their random start, and only the encoder learns.
    """
    rows = rows.float().cpu()
    mean = rows.mean(dim=0)
    scale = (rows - mean).square().sum(dim=1).mean().sqrt()
    directions, encoder, bias, offset = _trained((rows - mean) / scale, settings, frozen=random)
    shift = offset * scale
    bias = bias * scale + shift @ encoder.T
    unsorted = Dictionary(directions.T, encoder.T, bias, mean + shift, settings.active, layer)
    energy = torch.stack([unsorted.encode(part).square().sum(dim=0) for part in rows.split(1024)])
    order = energy.sum(dim=0).argsort(descending=True, stable=True)
    return replace(
        unsorted, directions=directions.T[:, order], encoder=encoder.T[:, order], bias=bias[order]
    )
