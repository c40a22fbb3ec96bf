"""What lies between one patched layer and the next, where that is more than one Linear layer."""

import torch
from torch import nn

from hookedmesa.analyses.pairs import Pair
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.variants import weighted_layers
from hookedmesa.stats.audited import HEAD


def _same_state(first: nn.Module, second: nn.Module) -> bool:
    ours, theirs = first.state_dict(), second.state_dict()
    return list(ours) == list(theirs) and all(
        a.shape == b.shape and torch.allclose(a.double(), b.double(), 1e-6, 0)
        for a, b in zip(ours.values(), theirs.values(), strict=True)
    )


def _same_head(first: ActionHead, second: ActionHead) -> bool:
    bounds = ((first.low, second.low), (first.high, second.high))
    same_kind = (first.kind, first.unit_clip) == (second.kind, second.unit_clip)
    return same_kind and all(bool((a.float() == b.float()).all()) for a, b in bounds)


def stretches(pair: Pair, layers: list[str]) -> dict[str, str]:
    """For each such place, in words, the parts to which a difference there may be due."""
    first, second = pair.sides
    ours, theirs = weighted_layers(first), weighted_layers(second)
    weights: dict[str, list[str]] = {}
    waiting: list[str] = []
    for site, group in first.wiring.bottlenecks.items():
        waiting += group
        if site is None or site in layers:
            weights[site or HEAD], waiting = waiting, []
    others: dict[str, list[str]] = {place: [] for place in weights}
    encoders = first.encoder, second.encoder
    if str(encoders[0]) != str(encoders[1]) or not _same_state(*encoders):
        others[layers[0]].append("the observation normalisers")
    if not _same_head(first.head, second.head):
        others[HEAD].append(f"the action scale or bounds ({first.head}, against {second.head})")
    found = {}
    for place, sites in weights.items():
        differing = [s for s in sites if s not in ours or not _same_state(ours[s], theirs[s])]
        single = len(sites) == 1 and (place != HEAD or isinstance(ours.get(sites[0]), nn.Linear))
        if others[place] or not single:
            parts = [f"the weights of {', '.join(differing)}"] * bool(differing) + others[place]
            found[place] = " or ".join(parts) or "what has no weights there"
    return found
