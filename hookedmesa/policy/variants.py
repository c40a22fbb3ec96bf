"""Copies of a policy with other weights: untrained, or with a change planted in a known place."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from hookedmesa.errors import InputError, unknown_name
from hookedmesa.policy.distributions import as_torch
from hookedmesa.policy.heads import RULED_OUT
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.info import PolicyInfo
from hookedmesa.policy.layers import NORMS, is_weighted, positions
from hookedmesa.policy.trees import Rows, take
from hookedmesa.stats.descent import Descent, falling

Observations = Shaped[Tensor, "row ..."]
IMITATION_STEPS, SHARPNESS = 1000, 2.0


def _modules_by_site(policy: HookedMesaPolicy) -> dict[str, nn.Module]:
    stages = dict(positions(policy.net)) if policy.wiring.is_chain else {}
    called = {site: policy.net.get_submodule(at.path) for site, at in policy.wiring.ports.items()}
    return called | {site: module for site, module in stages.items() if module is not None}


def weighted_layers(policy: HookedMesaPolicy) -> dict[str, nn.Module]:
    """The actor's Linear, convolutional, recurrent and attention layers, by their sites."""
    modules, groups = _modules_by_site(policy), policy.wiring.bottlenecks.values()
    return {site: modules[site] for group in groups for site in group if site in modules}


def layers_with_norms(policy: HookedMesaPolicy) -> dict[str, nn.ModuleList]:
    """Each of `weighted_layers`, with the norms and activations that run before the next one."""
    parts = {site: nn.ModuleList([layer]) for site, layer in weighted_layers(policy).items()}
    modules, owner = _modules_by_site(policy), next(iter(parts.values()), nn.ModuleList())
    for site in (site for site in policy.wiring.sites if site in modules):
        owner = parts.get(site, owner)
        if not (is_weighted(modules[site]) or modules[site]._modules):
            owner.append(modules[site])
    return parts


def same_state(first: nn.Module, second: nn.Module) -> bool:
    """To within float32's rounding."""
    ours, theirs = first.state_dict(), second.state_dict()
    return list(ours) == list(theirs) and all(
        a.shape == b.shape and torch.allclose(a.double(), b.double(), 1e-6, 0)
        for a, b in zip(ours.values(), theirs.values(), strict=True)
    )


def same_encoder(first: HookedMesaPolicy, second: HookedMesaPolicy) -> bool:
    # A normaliser's clip is in its description, and not in its state.
    return str(first.encoder) == str(second.encoder) and same_state(first.encoder, second.encoder)


def with_weights(
    recipient: HookedMesaPolicy, donor: HookedMesaPolicy, layers: Iterable[str]
) -> HookedMesaPolicy:
    """A copy of `recipient` with the donor's weights in some of its `layers_with_norms`."""
    hybrid = copy.deepcopy(recipient)
    ours, theirs = layers_with_norms(hybrid), layers_with_norms(donor)
    for layer in layers:
        ours[layer].load_state_dict(theirs[layer].state_dict())
        # The first layer's weights mean something only with the normaliser that they knew.
        if layer == next(iter(ours)):
            hybrid.encoder = copy.deepcopy(donor.encoder)
    return hybrid


def _make_weights_plain(layer: nn.Module) -> None:
    """A weight that is computed from others would not be reset with the layer."""
    for name in list(getattr(layer, "parametrizations", ())):
        parametrize.remove_parametrizations(layer, name)
    for key, hook in list(layer._forward_pre_hooks.items()):
        if isinstance(hook, WeightNorm | SpectralNorm | BasePruningMethod):
            hook.remove(layer)
            del layer._forward_pre_hooks[key]


def untrained_like(policy: HookedMesaPolicy, seed: int = 0) -> HookedMesaPolicy:
    """A copy with the same normaliser and head, and freshly initialised weighted layers."""
    untrained = copy.deepcopy(policy).cpu()
    networks = [untrained.net, *([] if untrained.critic is None else [untrained.critic.net])]
    layers = [module for net in networks for module in net.modules() if is_weighted(module)]
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        # Training seeds are small numbers, and a baseline must not be a policy's own start.
        torch.default_generator.manual_seed(2**31 + seed)
        for layer in layers:
            _make_weights_plain(layer)
            reset = getattr(layer, "reset_parameters", getattr(layer, "_reset_parameters", None))
            if reset is not None:
                reset()
            else:
                for weight in layer.parameters():
                    weight.normal_(0, weight.shape[-1] ** -0.5)
        # Matrices that lie outside any layer, such as a table of positions, were trained too.
        done = {weight for layer in layers for weight in layer.parameters()}
        for module in untrained.net.modules():
            for weight in () if isinstance(module, NORMS) else module.parameters(recurse=False):
                if weight not in done and weight.is_floating_point() and weight.squeeze().ndim > 1:
                    weight.normal_(0, weight.shape[-1] ** -0.5)
    untrained.info = replace(policy.info, name="untrained", provenance=None, notes=())
    return untrained.to(policy.device)


def _descend(
    parameters: list[nn.Parameter],
    loss: Callable[[Tensor], Tensor],
    states: int,
    steps: int,
    learning_rate: float,
    seed: int,
) -> None:
    """`loss` is given the rows of a batch."""
    descent = Descent(parameters, falling(learning_rate, 0.01, steps))
    random = torch.Generator().manual_seed(seed)
    for rows in torch.randint(states, (steps, 128), generator=random):
        descent.step(loss(rows))


@torch.enable_grad()
def fine_tune(
    policy: HookedMesaPolicy,
    observations: Observations,
    behaviour: Callable[[Observations], Float[Tensor, "row action"]],
    layers: Iterable[str] | None = None,
    steps: int = 600,
    learning_rate: float = 1e-3,
    seed: int = 0,
) -> HookedMesaPolicy:
    """A copy of a policy without memory, in which some layers are trained to imitate `behaviour`.

    Args:
        policy: One with continuous actions.
        observations: The states to train on.
        behaviour: From observations to the actions that are wanted.
        layers: The weighted layers to train, such as `net.2`. By default, all.
        steps: Of Adam, each on 128 states.
        learning_rate: At the start; it falls to a hundredth of that.
        seed: For the choice of states.
    """
    tuned = copy.deepcopy(policy).requires_grad_(False)
    tuned.split_batch(observations[:2])
    weighted = weighted_layers(tuned)
    parameters: dict[nn.Parameter, None] = {}
    for name in weighted if layers is None else layers:
        if name not in weighted:
            raise unknown_name("weighted layer", name, weighted)
        parameters |= dict.fromkeys(weighted[name].requires_grad_().parameters())
    with torch.no_grad():
        wanted = behaviour(observations).to(tuned.dtype)
    if wanted.shape != (shape := (len(observations), tuned.outputs)):
        raise InputError(f"behaviour must give shape {shape}, not {tuple(wanted.shape)}.")

    def loss(rows: Int[Tensor, " row"]) -> Float[Tensor, ""]:
        return nn.functional.mse_loss(tuned(observations[rows]), wanted[rows])

    _descend(list(parameters), loss, len(observations), steps, learning_rate, seed)
    # It is no longer its file's policy, but meets an environment as that one does.
    info = replace(policy.info, format=PolicyInfo.format, source=None, sha256=None, provenance=None)
    tuned.info = replace(info, name=f"{info.name}, fine-tuned", notes=())
    return tuned.requires_grad_()


@torch.enable_grad()
def imitate(
    policy: HookedMesaPolicy,
    obs: Rows,
    actions: Shaped[Tensor, "row ..."],
    memory: Float[Tensor, "row memory"] | None,
    mask: Bool[Tensor, "row output"] | None,
) -> HookedMesaPolicy:
    """A copy of any policy, trained to take `actions` given these observations and memories."""
    tuned, head = copy.deepcopy(policy).requires_grad_(), policy.head

    def decided(rows: Int[Tensor, " row"]) -> tuple[Tensor, Tensor]:
        seen, held, allowed = take((obs, memory, mask), rows)
        decision = tuned.run(tuned.as_rows(seen), {}, held, mask=allowed)
        assert decision.centre is not None
        return decision.result, decision.centre

    # Action values may lie very close together, and logits far apart.
    scores = decided(torch.arange(0, len(actions), 1 + len(actions) // 512))[1].detach()
    scores = scores.where(scores > RULED_OUT, torch.nan)
    gap = (
        (scores - scores.nanmean(dim=1, keepdim=True))
        .abs()
        .nanmedian()
        .nan_to_num()
        .clamp(min=1e-6)
    )
    sharpness = 1.0 if head.kind == "binary" else SHARPNESS / gap

    def loss(rows: Int[Tensor, " row"]) -> Float[Tensor, ""]:
        (chosen, centre), wanted = decided(rows), actions[rows]
        if not head.discrete:
            # The error passes the head by, since a saturated one would stop its gradient.
            return (centre * (chosen - wanted.reshape(chosen.shape)).detach()).mean()
        wanted = wanted if head.first is None else wanted - head.first
        likelihood: Tensor = as_torch(head, centre * sharpness, None).log_prob(wanted.to(centre))
        return -likelihood.mean()

    _descend(list(tuned.net.parameters()), loss, len(actions), IMITATION_STEPS, 1e-3, 0)
    return tuned
