"""The kinds of torch layer that hookedmesa tells apart."""

from torch import nn

ACTIVATIONS: dict[str, type[nn.Module]] = {
    name.lower(): getattr(nn, name)
    for name in (
        *("Tanh", "ReLU", "ELU", "SELU", "CELU", "GELU", "SiLU", "Mish", "LeakyReLU", "PReLU"),
        *("ReLU6", "Sigmoid", "Softplus", "Softsign", "Hardtanh", "Hardswish", "Hardsigmoid"),
        *("LogSigmoid", "Tanhshrink", "Softshrink", "Hardshrink"),
    )
}
PASS_THROUGH = (nn.Identity, nn.Dropout, nn.AlphaDropout, nn.Dropout1d, nn.Dropout2d)
NORMS = (nn.LayerNorm, nn.RMSNorm, nn.BatchNorm1d)
_SPATIAL_NORMS = (nn.BatchNorm2d, nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
RECURRENT = (nn.RNNBase, nn.RNNCellBase)
_POOLS = (
    *(nn.MaxPool1d, nn.MaxPool2d, nn.AvgPool1d, nn.AvgPool2d),
    *(nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d),
)
# These follow an activation without being one.
NOT_ACTIVATIONS: tuple[type[nn.Module], ...]
NOT_ACTIVATIONS = (*PASS_THROUGH, *NORMS, *_SPATIAL_NORMS, *_POOLS, nn.Flatten, nn.Unflatten)


def runs_as(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a call runs the `forward` of `kind`, and not a subclass's or one put on `module`."""
    own = type(module)
    inherits = own.forward is kind.forward and own.__call__ is kind.__call__
    return inherits and "forward" not in vars(module)


def is_chain(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and runs_as(module, nn.Sequential)


def is_weighted(module: nn.Module) -> bool:
    """Whether it mixes its inputs through a matrix of its own."""
    known = (nn.Linear, nn.Embedding, nn.MultiheadAttention, *CONVOLUTIONS, *RECURRENT)
    if isinstance(module, (*known, *NOT_ACTIVATIONS)):
        return isinstance(module, known)
    return not module._modules and any(weight.ndim > 1 for weight in module.parameters())


def has_torch_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def positions(net: nn.Module, prefix: str = "net") -> list[tuple[str, nn.Module | None]]:
    """Each position of a Sequential, with its site's name, in the order that they run.

    A nested Sequential follows its own positions, with no module: its site is their output.
    """
    found: list[tuple[str, nn.Module | None]] = []
    # `children()` would drop a module that is used at several depths.
    for index, module in enumerate(net._modules.values()):
        name = f"{prefix}.{index}"
        if module is not None and is_chain(module) and not has_torch_hooks(module):
            found += [*positions(module, name), (name, None)]
        else:
            found.append((name, module))
    return found


def is_mlp(net: nn.Module) -> bool:
    """Whether it is a Sequential that begins with, and has no weights but, Linear layers."""
    modules = [module for _, module in positions(net) if module is not None]
    weighted = [module for module in modules if is_weighted(module)]
    flat = all(not module._modules or isinstance(module, nn.Linear) for module in modules)
    reshapes = any(isinstance(module, nn.Flatten | nn.Unflatten) for module in modules[1:])
    linear = bool(weighted) and all(isinstance(module, nn.Linear) for module in weighted)
    return is_chain(net) and flat and linear and not reshapes
