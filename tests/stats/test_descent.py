import copy

import pytest
import torch
from torch import nn

from hookedmesa.stats.descent import Descent, falling


@pytest.mark.parametrize("fused", [True, False])
def test_it_takes_the_steps_of_torchs_own_optimiser(fused):
    torch.manual_seed(0)
    ours, x = nn.ModuleList([nn.Linear(3, 2), nn.Linear(3, 2)]), torch.randn(8, 3)
    ours[0].bias.requires_grad_(False)
    theirs, start = copy.deepcopy(ours), ours[0].weight.clone()
    descent = Descent(ours.parameters(), falling(0.1, 0.05, 20), decay=0.3, fused=fused)
    optimizer = torch.optim.AdamW(theirs.parameters(), 0.1, weight_decay=0.3, fused=fused)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, 20)
    for _ in range(20):
        descent.step(ours[0](x).square().mean())
        theirs[0](x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert not torch.allclose(ours[0].weight, start)
    assert all(map(torch.allclose, ours.parameters(), theirs.parameters()))
