"""Sets of a batch's rows. Slices are kept as slices, since they cost no copy."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from hookedmesa.policy.step import RowIndex


def size(rows: RowIndex) -> int:
    return int(rows.stop - rows.start) if isinstance(rows, slice) else rows.shape[0]


def joined(parts: Sequence[RowIndex], device: torch.device) -> RowIndex:
    """The rows of each part in turn."""
    if len(parts) == 1:
        return parts[0]
    spans = [part for part in parts if isinstance(part, slice)]
    if len(spans) == len(parts) and all(a.stop == b.start for a, b in pairwise(spans)):
        return slice(spans[0].start, spans[-1].stop)
    return torch.cat(
        [torch.arange(p.start, p.stop, device=device) if isinstance(p, slice) else p for p in parts]
    )


def others(rows: RowIndex, total: int, device: torch.device) -> RowIndex:
    """Those of `total` rows that are not among `rows`."""
    left = torch.ones(total, dtype=torch.bool, device=device)
    left[rows] = False
    return left.nonzero()[:, 0]
