"""Fitting a top-k sparse autoencoder."""

from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from hookedmesa import forks
from hookedmesa.directions.dictionary import Dictionary
from hookedmesa.errors import check_count
from hookedmesa.progress import track
from hookedmesa.workers import one_thread

DEFAULT_STEPS = 1500
MAX_STEPS, MAX_SIZE = 1_000_000, 16384
BATCH = 256
# Over the square root of the width, which is the scale of a direction's entries.
LEARNING_RATE = 0.06
# How often, and up to what share of the fit, unused features are given a fresh start.
REVIVE_EVERY, REVIVE_UNTIL = 100, 0.6

Rows = Float[Tensor, "row unit"]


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


class _Autoencoder:
    """On centred rows whose mean squared length is 1. Its weights have a row for each feature."""

    def __init__(self, start: Float[Tensor, "feature unit"], active: int) -> None:
        self.active = active
        self.directions = functional.normalize(start, dim=1)
        self.encoder = self.directions / active
        self.bias, self.offset = torch.zeros(len(start)), torch.zeros(start.shape[1])

    def __call__(self, rows: Rows) -> tuple[Rows, Int[Tensor, " used"]]:
        """What the reconstruction misses, and the features that it used."""
        scores = functional.linear(rows, self.encoder, self.bias)
        highest, chosen = scores.topk(self.active, sorted=False)
        rebuilt = functional.embedding_bag(
            chosen, self.directions, per_sample_weights=highest.relu(), mode="sum"
        )
        return rows - rebuilt - self.offset, chosen[highest > 0]

    def revive(self, unused: Int[Tensor, " unused"], missed: Rows, turn: bool) -> None:
        """Point unused features at what the worst rows lack. Without `turn`, only listen afresh."""
        if turn:
            worst = missed.norm(dim=1).argsort(descending=True)[: len(unused)]
            worst = worst[missed[worst].norm(dim=1) > 1e-6]
            unused = unused[: len(worst)]
            self.directions[unused] = functional.normalize(missed[worst], dim=1)
        self.encoder[unused], self.bias[unused] = self.directions[unused] / self.active, 0


def _trained(rows: Rows, settings: FitSettings, frozen: bool) -> _Autoencoder:
    random, width = torch.Generator().manual_seed(0), rows.shape[1]
    start = torch.randn(settings.size, width, generator=random) / width**0.5
    if not frozen:
        # Features that start at real states are far less often left unused.
        start = rows[torch.randint(len(rows), (settings.size,), generator=random)] + start / 4
    model = _Autoencoder(start, settings.active)
    weights = [model.encoder, model.bias, model.offset, *[model.directions] * (not frozen)]
    for weight in weights:
        weight.requires_grad_()
    optimizer = torch.optim.Adam(weights, LEARNING_RATE / width**0.5, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (1 - step / settings.steps) / (1 - REVIVE_UNTIL))
    )
    unused = torch.ones(settings.size, dtype=torch.bool)
    with track("Fitting a dictionary", settings.steps) as advance:
        for step in range(1, settings.steps + 1):
            with torch.enable_grad():
                missed, used = model(rows[torch.randint(len(rows), (BATCH,), generator=random)])
                torch.autograd.backward(missed.square().sum() / BATCH)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            model.directions /= model.directions.norm(dim=1, keepdim=True)
            unused[used] = False
            if step % REVIVE_EVERY == 0 and step <= REVIVE_UNTIL * settings.steps:
                model.revive(unused.nonzero()[:, 0], missed, turn=not frozen)
                unused[:] = True
            advance(1)
    return model


@torch.no_grad()
def _fit(rows: Rows, settings: FitSettings, layer: str | None, frozen: bool) -> Dictionary:
    mean = rows.mean(dim=0)
    scale = (rows - mean).square().sum(dim=1).mean().sqrt()
    model = _trained((rows - mean) / scale, settings, frozen)
    directions, encoder = model.directions.detach().T, model.encoder.detach().T
    shift = model.offset * scale
    bias = model.bias * scale + shift @ encoder

    def in_order(order: Int[Tensor, " feature"]) -> Dictionary:
        parts = (directions[:, order], encoder[:, order], bias[order])
        return Dictionary(*parts, mean + shift, settings.active, layer)

    unsorted = in_order(torch.arange(settings.size))
    energy = torch.stack([unsorted.encode(part).square().sum(dim=0) for part in rows.split(1024)])
    return in_order(energy.sum(dim=0).argsort(descending=True, stable=True))


def fit_dictionary(
    rows: Rows, settings: FitSettings, layer: str | None = None, random: bool = False
) -> Dictionary:
    """Features by falling mean squared activation on `rows`, which must vary.

    With `random`, the directions keep their random start, and only the encoder learns.
    """
    # Rounding grows over a fit, so it takes one thread of the CPU to give one numbering.
    with one_thread():
        return _fit(rows.float().cpu(), settings, layer, random)


def fit_with_control(
    rows: Rows, settings: FitSettings, layer: str, jobs: int | None
) -> list[Dictionary]:
    """A dictionary and a `random` one, side by side where there are two cores."""
    fit, kinds = partial(fit_dictionary, rows.cpu(), settings, layer), (False, True)
    with track("Fitting dictionaries", None):
        found = list(forks.results(fit, kinds, 2)) if forks.available(jobs) > 1 else []
    return found + list(map(fit, kinds[len(found) :]))
