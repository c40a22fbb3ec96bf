"""What a Sequential is made of: its positions, their widths and its hidden layers."""

from dataclasses import dataclass

from torch import nn

from hookedmesa.errors import InputError

ACTIVATIONS: dict[str, type[nn.Module]] = {
    name.lower(): getattr(nn, name)
    for name in (
        *("Tanh", "ReLU", "ELU", "SELU", "CELU", "GELU", "SiLU", "Mish", "LeakyReLU", "PReLU"),
        *("ReLU6", "Sigmoid", "Softplus", "Softsign", "Hardtanh", "Hardswish", "Hardsigmoid"),
        *("LogSigmoid", "Tanhshrink", "Softshrink", "Hardshrink"),
    )
}
PASS_THROUGH = (nn.Identity, nn.Dropout, nn.AlphaDropout)
NORMS = (nn.LayerNorm, nn.RMSNorm, nn.BatchNorm1d)
_NOT_ACTIVATIONS = (*PASS_THROUGH, *NORMS, nn.Flatten)
_NOT_MLP = {
    "recurrent": (nn.RNNBase, nn.RNNCellBase),
    "convolutional": (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    "attention": (nn.MultiheadAttention,),
}


def positions(net: nn.Module, prefix: str = "net") -> list[tuple[str, nn.Module | None]]:
    """Each position's hook name and module, in the order that they run.

    A nested Sequential follows its own positions, with no module: its point is their output.
    """
    found: list[tuple[str, nn.Module | None]] = []
    # `children()` would drop a module that is used at several depths.
    for index, module in enumerate(net._modules.values()):
        name = f"{prefix}.{index}"
        if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
            found += [*positions(module, name), (name, None)]
        else:
            found.append((name, module))
    return found


def has_torch_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def may_work_in_place(module: nn.Module) -> bool:
    """Wrapping turns `inplace` off in torch's modules; a user's own are unknown."""
    return not type(module).__module__.startswith(("torch.nn.", "hookedmesa."))


@dataclass(frozen=True)
class Structure:
    inputs: int
    outputs: int
    widths: dict[str, int]
    linears: list[str]
    pre: list[str]
    post: list[str]


def read_structure(net: nn.Sequential) -> Structure:
    """Check that `net` is an MLP, and find its layers."""
    for module in net.modules():
        for kind, classes in _NOT_MLP.items():
            if isinstance(module, classes):
                raise InputError(f"The network is not an MLP: {type(module).__name__} is {kind}.")
    layout = positions(net)
    linears = {name: module for name, module in layout if isinstance(module, nn.Linear)}
    if not linears:
        raise InputError("The network has no Linear layer.")
    width = inputs = next(iter(linears.values())).in_features
    widths: dict[str, int] = {}
    activation_after: dict[str, str] = {}
    previous = None
    for name, layer in layout:
        if isinstance(layer, nn.Linear):
            if layer.in_features != width:
                raise InputError(f"{name} takes {layer.in_features} values, but is given {width}.")
            width, previous = layer.out_features, name
        elif layer is not None and previous and not isinstance(layer, _NOT_ACTIVATIONS):
            activation_after[previous] = name
        widths[name] = width
    hidden = [name for name in list(linears)[:-1] if name in activation_after]
    post = [activation_after[name] for name in hidden]
    return Structure(inputs, width, widths, list(linears), hidden, post)
