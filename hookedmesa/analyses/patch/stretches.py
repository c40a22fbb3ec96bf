"""What a patched place may stand for, besides the weights of one Linear layer."""

from torch import nn

from hookedmesa.analyses.diff.hybrids import paired_modules
from hookedmesa.analyses.pairs import Pair
from hookedmesa.policy.heads import ActionHead
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.variants import layers_with_norms, same_encoder, same_state
from hookedmesa.reports.document import listing
from hookedmesa.stats.audited import HEAD


def _same_head(first: ActionHead, second: ActionHead) -> bool:
    bounds = ((first.low, second.low), (first.high, second.high))
    same_kind = (first.kind, first.unit_clip) == (second.kind, second.unit_clip)
    return same_kind and all(bool((a.float() == b.float()).all()) for a, b in bounds)


def _same_noise(first: nn.Module | None, second: nn.Module | None) -> bool:
    epsilons = {getattr(each, "epsilon", None) for each in (first, second)}
    return len(epsilons) == 1 and (first is None or second is None or same_state(first, second))


def _settings(net: nn.Module) -> dict[str, object]:
    found: dict[str, object] = {}
    for path, module in net.named_modules(prefix="net"):
        found[f"the class of {path}"] = type(module).__name__
        for name, value in vars(module).items():
            if isinstance(value, int | float) and name not in ("training", "inplace"):
                found[f"{path}.{name}"] = value
    return found


def _outside_layers(first: HookedMesaPolicy, second: HookedMesaPolicy) -> list[str]:
    """What differs and is no layer's weight, such as a gain or an activation's slope."""
    layers = nn.ModuleList(layers_with_norms(first).values())
    inside = set(layers.state_dict(keep_vars=True).values())
    ours, theirs = (side.net.state_dict(keep_vars=True, prefix="net.") for side in (first, second))
    held = [n for n, own in ours.items() if own not in inside and not own.equal(theirs.get(n, own))]
    settings, others = _settings(first.net), _settings(second.net)
    return held + [name for name, value in settings.items() if value != others.get(name, value)]


def stretches_of(pair: Pair, layers: list[str], sample: bool) -> dict[str, str]:
    """For each place that stands for more than one Linear layer, the parts that differ there."""
    first, second = pair.sides
    ours, order = layers_with_norms(first), list(first.wiring.sites)
    weights: dict[str, list[str]] = {}
    waiting: list[str] = []
    for site, group in first.wiring.bottlenecks.items():
        waiting += group
        if site is None or site in layers:
            weights[site or HEAD], waiting = waiting, []
    others: dict[str, list[str]] = {place: [] for place in weights}
    if not same_encoder(first, second):
        others[layers[0]].append("the observation normalisers")
    if not _same_head(first.head, second.head):
        others[HEAD].append(f"the action scale or bounds ({first.head}, against {second.head})")
    if sample and not _same_noise(first.distribution, second.distribution):
        others[HEAD].append("the noise with which actions are sampled")
    changed = set()
    for layer, name, own, other in paired_modules(first, second):
        if same_state(own, other):
            continue
        # A norm that follows a patched site belongs to the next one.
        later = order[order.index(name) :] if name in order else []
        place = next((site for site in layers if site in later), HEAD)
        if name == layer or not later or layer in weights[place]:
            changed.add(layer)
        else:
            others[place].append(f"the weights of {name}")
    found, outside = {}, _outside_layers(first, second)
    for place, sites in weights.items():
        differing = [s for s in sites if s not in ours or s in changed]
        if outside and not (differing or others[place]):
            others[place].append(f"what lies outside the layers ({listing(outside)})")
        is_linear = all(site in ours and isinstance(ours[site][0], nn.Linear) for site in sites)
        single = len(sites) == 1 and (place != HEAD or is_linear)
        if others[place] or not single:
            parts = [f"the weights of {', '.join(differing)}"] if differing else []
            found[place] = " or ".join(parts + others[place]) or "what has no weights there"
    return found
