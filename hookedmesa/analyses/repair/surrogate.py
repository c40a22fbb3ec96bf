"""A guess at any edit's gain, from the episodes of edits that change the actions much as it does.

It is a Gaussian process. It only chooses what to run next: nothing that is reported rests on it.
"""

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from hookedmesa.analyses.repair.effects import Effects
from hookedmesa.stats.descent import Descent

Matrix = Float[Tensor, "_row _column"]
# The logarithms of: the distance over which gains are alike; and the variances of the gain that
# like edits share, that edits of like size share, that is an edit's own, that a seed gives to all
# edits, that it gives to like ones, and of one episode. The scores' own variance is 1.
PRIOR = torch.tensor([0.35, 0.5, 0.5, 0.02, 0.1, 0.1, 0.5], dtype=torch.float64).log()
PRIOR_WIDTH, FIRST_UPDATES, LATER_UPDATES = 1.5, 24, 5
MOST_RIVALS, SAME_WITHIN = 150, 0.003


def _apart(first: Effects, second: Effects) -> tuple[Matrix, Matrix, Matrix]:
    """How far apart in what they do and in size, and whether they are one edit."""
    sizes = [(own.norm(dim=1).double() + 0.05).log() for own in (first, second)]
    distance = torch.cdist(first.double(), second.double())
    return distance, (sizes[0][:, None] - sizes[1]) ** 2, (distance / -SAME_WITHIN).exp()


class Surrogate:
    def __init__(self) -> None:
        self._logs, self._updates = PRIOR.clone(), FIRST_UPDATES

    def _shared(self, distance: Matrix, sizes: Matrix, same: Matrix) -> tuple[Matrix, Matrix]:
        """The covariance of true gains, and how alike the edits are."""
        reach, like, sized, own, *_ = self._logs.exp()
        scaled = distance * (3**0.5 / reach)
        alike = (1 + scaled) * (-scaled).exp()
        return like * alike + sized * (sizes / -2).exp() + own * same, alike

    @torch.enable_grad()
    def fit(
        self, effects: Effects, seeds: Bool[Tensor, "row seed"], mean: Float[Tensor, " row"]
    ) -> None:
        """With the likeliest scales. Each row is an edit's `mean` gain on the marked `seeds`."""
        apart, self._effects = _apart(effects, effects), effects
        self._unit = float(mean.square().mean().sqrt()) or 1.0
        gains, count = mean[:, None] / self._unit, seeds.sum(dim=1).double()
        shares = seeds / count[:, None]
        together = shares @ shares.T
        self._logs.requires_grad_()
        descent = Descent([self._logs], lambda _: 0.25, betas=(0.6, 0.9), fused=False)
        for update in range(self._updates + 1):
            shared, alike = self._shared(*apart)
            *_, seed, seed_like, episode = self._logs.exp()
            noise = (episode / count + 1e-4).diag()
            covariance = shared + together * (seed + seed_like * alike) + noise
            self._factor = torch.linalg.cholesky(covariance.detach())
            self._weights = torch.cholesky_solve(gains, self._factor)
            if update < self._updates:
                slope = torch.cholesky_inverse(self._factor) - self._weights @ self._weights.T
                prior = ((self._logs - PRIOR) / PRIOR_WIDTH).square().sum()
                descent.step((slope * covariance).sum() + prior)
        self._logs, self._updates = self._logs.detach(), LATER_UPDATES

    def _towards(self, effects: Effects) -> Matrix:
        return self._shared(*_apart(self._effects, effects))[0]

    def gains(self, effects: Effects) -> Float[np.ndarray, " edit"]:
        return np.asarray(self._unit * (self._towards(effects).T @ self._weights)[:, 0].numpy())

    def most_hopeful(self, effects: Effects, count: int, hope: float, seeds: int) -> list[int]:
        """The places of those whose gain is highest at `hope` deviations up. Each that is chosen
        is taken to have been run on so many `seeds`, which makes its like less worth running."""
        towards = self._towards(effects)
        known = torch.linalg.solve_triangular(self._factor, towards, upper=False)
        means = (towards.T @ self._weights)[:, 0]
        doubts = (self._logs[1:4].exp().sum() - known.square().sum(dim=0)).clamp(min=0).sqrt()
        rivals = (means + hope * doubts).argsort(descending=True)[:MOST_RIVALS]
        means, known, chosen = means[rivals], known[:, rivals], list[int]()
        covariance = self._shared(*_apart(effects[rivals], effects[rivals]))[0] - known.T @ known
        for _ in range(min(count, len(rivals))):
            hopes = means + hope * covariance.diagonal().clamp(min=0).sqrt()
            hopes[chosen] = -torch.inf
            chosen.append(best := int(hopes.argmax()))
            own = covariance[best]
            noise = self._logs[-1].exp() / seeds
            covariance = covariance - own.outer(own) / (own[best].abs() + noise)
        return [int(rivals[place]) for place in chosen]
