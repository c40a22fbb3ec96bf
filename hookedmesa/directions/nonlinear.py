"""A small nonlinear probe, and a control task that shows what it can learn by rote."""

from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Int
from sklearn.metrics import pairwise_distances_argmin
from torch import Tensor, nn

from hookedmesa.directions.classifier import accuracy_draws, standardised
from hookedmesa.directions.ridge import Split, r2_draws
from hookedmesa.directions.targets import Target

HIDDEN_UNITS = 32
STEPS = 400
BATCH = 256
REGIONS = 256


def _drawn_rows(
    labels: Int[np.ndarray, "row choice"] | None, split: Split, count: int, seed: int
) -> Int[np.ndarray, " drawn"]:
    """Training rows, in which each class is as likely as any other."""
    rows, chances = np.flatnonzero(split.train), None
    if labels is not None:
        weights = sum(1 / np.bincount(column)[column] for column in labels[rows].T)
        chances = weights / np.sum(weights)
    return np.random.default_rng(seed).choice(rows, count, p=chances)


def control_task(inputs: Float[np.ndarray, "row input"], target: Target, split: Split) -> Target:
    """A target of the same kind that means nothing: each region of inputs gets a random step's."""
    scaled = standardised(inputs, split.train)
    anchors = scaled[_drawn_rows(None, split, REGIONS, seed=1)]
    rows = _drawn_rows(target.labels, split, REGIONS, seed=2)
    rows = rows[pairwise_distances_argmin(scaled, anchors)]
    labels = None if target.labels is None else target.labels[rows]
    return replace(target, values=target.values[rows], labels=labels)


class _Probe(nn.Module):
    """A hidden layer beside a linear map, so that what is linear needs no hidden unit."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(inputs, HIDDEN_UNITS), nn.Linear(HIDDEN_UNITS, outputs)
        self.linear = nn.Linear(inputs, outputs)

    def forward(self, rows: Float[Tensor, "row axis"]) -> Float[Tensor, "row output"]:
        output: Tensor = self.linear(rows) + self.second(self.first(rows).relu())
        return output


@torch.enable_grad()
def fit_nonlinear(
    features: Float[np.ndarray, "row axis"], target: Target, split: Split
) -> Float[np.ndarray, " draw"]:
    """The held-out R², or for classes the balanced accuracy, on `whitened` features."""
    inputs, labels = torch.from_numpy(features), target.labels
    mean, std = (f(target.values[split.train], axis=0) for f in (np.mean, np.std))
    scaled = torch.from_numpy((target.values - mean) / np.where(std > 0, std, 1)).float()
    sizes = [scaled.shape[1]] if labels is None else (labels.max(axis=0) + 1).tolist()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = _Probe(inputs.shape[1], sum(sizes))
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.01, STEPS)
    for rows in _drawn_rows(labels, split, STEPS * BATCH, seed=0).reshape(STEPS, BATCH):
        outputs = model(inputs[rows])
        if labels is None:
            losses = [nn.functional.mse_loss(outputs, scaled[rows])]
        else:
            wanted = torch.from_numpy(labels[rows]).unbind(1)
            losses = list(map(nn.functional.cross_entropy, outputs.split(sizes, 1), wanted))
        torch.autograd.backward(losses)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    outputs = model(inputs[split.test]).detach()
    if labels is None:
        predicted = outputs.numpy() * std + mean
        return r2_draws(target.values[split.test], predicted, split.test_episode)
    chosen = torch.stack([group.argmax(dim=1) for group in outputs.split(sizes, 1)], dim=1)
    return accuracy_draws(labels, chosen.numpy(), split)
