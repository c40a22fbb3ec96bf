"""Finding a policy's state dict in a checkpoint, and rebuilding layers from its tensors."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.errors import MAX_FILE_BYTES, InputError

State = Mapping[str, Any]
Activation = Callable[[], nn.Module]
Layer = TypeVar("Layer", bound=nn.Module)
# A module without weights has a key with this ending, whose value is its name in the file.
_WEIGHTLESS = ".weightless"
_NUMBERED = r"\d{1,4}\.(weight|bias|running_mean|running_var|num_batches_tracked)"
_BYSTANDER = re.compile(
    r"optim|(?<!actor)(?<!actor_)critic|target|teacher|discriminator"
    r"|(?<![a-z])(value|vf|v(?!\d)|qf\d?|q\d|old|rnd|amp|disc|ema)(?![a-z])",
    re.IGNORECASE,
)


class UnknownLayoutError(InputError):
    """The tensors do not show how they are put together. Their own class would."""


def is_network(value: Any) -> bool:
    """Whether it is a state dict with a layer in it."""
    return isinstance(value, Mapping) and any(
        isinstance(tensor, Tensor) and tensor.ndim > 1 and re.search("weight|_W$", str(key))
        for key, tensor in value.items()
    )


def is_bystander(name: str) -> bool:
    """Whether its name shows that a network only helps to train the policy."""
    return _BYSTANDER.search(name) is not None


def under(state: State, prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def _parameter(values: Float[Tensor, "*shape"]) -> nn.Parameter:
    return nn.Parameter(values.detach().to("cpu", torch.float32).contiguous().clone())


def linear(weight: Float[Tensor, "out in"], bias: Float[Tensor, " out"] | None) -> nn.Linear:
    if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        raise InputError(f"a layer's weight of shape {tuple(weight.shape)} does not fit its bias.")
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    layer.weight = _parameter(weight)
    if bias is not None:
        layer.bias = _parameter(bias)
    return layer


def filled(layer: Layer, state: State) -> Layer:
    """A layer that was built on the meta device, with all of `state` and nothing else."""
    tensors = {key: _parameter(t).data if t.is_floating_point() else t for key, t in state.items()}
    try:
        layer.load_state_dict(tensors, assign=True)
    except RuntimeError as error:
        cause = " ".join(str(error).split()[5:])[:160]
        raise UnknownLayoutError(f"its {type(layer).__name__} is unusual ({cause})") from error
    return layer


def layer_norm(state: State, eps: float = 1e-5) -> nn.LayerNorm:
    return filled(nn.LayerNorm(len(state["weight"]), eps, device="meta"), state)


def batch_norm(state: State) -> nn.BatchNorm1d:
    return filled(nn.BatchNorm1d(len(state["running_mean"]), device="meta"), state)


def _numbered_layer(state: State, activation: Activation) -> nn.Module:
    weight, bias = state["weight"], state.get("bias")
    if "running_mean" in state:
        return batch_norm(state)
    if weight.ndim == 2:
        return linear(weight, bias)
    if weight.ndim == 1 and bias is not None:
        return layer_norm({"weight": weight, "bias": bias})
    if weight.ndim == 1 and activation is nn.PReLU:
        return filled(nn.PReLU(len(weight), device="meta"), state)
    kind = "a convolution, whose stride is not saved" if weight.ndim > 2 else "an unknown layer"
    raise UnknownLayoutError(f"a weight of shape {tuple(weight.shape)} belongs to {kind}.")


class StateDict(dict[str, Any]):
    """A state dict that gives up what is built from it, so that what nobody took is left over."""

    def has(self, pattern: str) -> bool:
        """Whether a key begins with this regular expression."""
        return any(re.match(pattern, key) for key in self)

    def drop(self, pattern: str) -> None:
        """Leave out the keys that begin with this, which play no part in acting."""
        for key in [key for key in self if re.match(pattern, key)]:
            del self[key]

    def without_weights(self, pattern: str = ".*") -> list[str]:
        """The modules without weights whose names match this regular expression."""
        names = (key.removesuffix(_WEIGHTLESS) for key in self if key.endswith(_WEIGHTLESS))
        return [name for name in names if re.fullmatch(pattern, name)]

    def account_for(self, *names: str) -> str | None:
        """Take these modules without weights. It gives the file's name for one that was there."""
        found = [self.pop(name + _WEIGHTLESS, None) for name in names]
        return next(filter(None, found), None)

    def tensors(self) -> dict[str, Tensor]:
        return {key: part for key, part in self.items() if isinstance(part, Tensor)}

    def take(self, prefix: str) -> "StateDict":
        return StateDict({key: self.pop(prefix + key) for key in under(self, prefix)})

    def linear(self, name: str) -> nn.Linear:
        prefix = name and f"{name}."
        return linear(self.pop(f"{prefix}weight"), self.pop(f"{prefix}bias", None))

    def convolution(self, name: str, stride: int = 1, padding: int = 0) -> nn.Conv2d:
        outputs, inputs, *kernel = self[f"{name}.weight"].shape
        layer = nn.Conv2d(inputs, outputs, tuple(kernel), stride, padding, device="meta")
        return filled(layer, self.take(f"{name}."))

    def recurrent(self, prefix: str) -> nn.LSTM | nn.GRU | None:
        """From keys like `weight_ih_l0`. None if there are none."""
        if not (state := self.take(prefix)):
            return None
        rows, width = state["weight_hh_l0"].shape
        if rows not in (3 * width, 4 * width):
            raise UnknownLayoutError("its recurrent layer is neither an LSTM nor a GRU.")
        kind = nn.LSTM if rows == 4 * width else nn.GRU
        depth = sum(key.startswith("weight_hh_l") for key in state)
        inputs, bias = state["weight_ih_l0"].shape[1], "bias_hh_l0" in state
        layer: nn.LSTM | nn.GRU = kind(inputs, width, depth, bias, device="meta")
        return filled(layer, state)

    def layers(self, prefix: str, activation: Activation) -> list[nn.Module]:
        """A Sequential's modules from keys like `0.weight`, with `activation` in each gap.

        Modules after the last one with weights are left. Any other pattern of keys is refused.
        """
        positions: dict[int, dict[str, Any]] = {}
        for key in under(self, prefix):
            if re.fullmatch(_NUMBERED, key):
                number, _, name = key.partition(".")
                positions.setdefault(int(number), {})[name] = self.pop(prefix + key)
            elif not re.fullmatch(rf"\d+{_WEIGHTLESS}", key):
                raise UnknownLayoutError(
                    f"{prefix}{key} belongs to no layer of a plain Sequential."
                )
        modules: list[nn.Module] = []
        for index in sorted(positions):
            empty, layer = index - len(modules), _numbered_layer(positions[index], activation)
            if empty + isinstance(layer, nn.PReLU) > awaits_activation(modules):
                raise UnknownLayoutError(
                    f"the modules before {prefix}{index} have no weights, so the file does not say "
                    "what they are."
                )
            if empty:
                self.account_for(f"{prefix}{len(modules)}")
                modules.append(weightless(activation))
            modules.append(layer)
        return modules


def listed_modules(state: Mapping[Any, Any]) -> list[str]:
    """Those that torch lists in a state dict. None, if its keys were renamed afterwards."""
    listed = dict.fromkeys(getattr(state, "_metadata", None) or ())
    owners = (str(key).rpartition(".")[0] for key in state if isinstance(state[key], Tensor))
    return list(listed) if all(owner in listed for owner in owners) else []


def parts_in(state: Mapping[Any, Any]) -> StateDict:
    """Its tensors and its modules without weights, less torch.compile's and DataParallel's keys."""
    found: dict[str, Any] = {str(key): v for key, v in state.items() if isinstance(v, Tensor)}
    # A strided tensor can claim far more values than its file holds.
    if sum(tensor.numel() for tensor in found.values()) * 4 > MAX_FILE_BYTES:
        raise InputError(f"its weights are larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
    listed = listed_modules(state)
    parents = {"", *(name.rpartition(".")[0] for name in (*found, *listed))}
    found |= {name + _WEIGHTLESS: name for name in listed if name not in parents}
    parts = StateDict({key.replace("_orig_mod.", ""): value for key, value in found.items()})
    return parts.take("module.") if all(key.startswith("module.") for key in parts) else parts


def weightless(activation: Activation) -> nn.Module:
    if activation is nn.PReLU:
        raise InputError("it has an activation without weights, so that is not a prelu.")
    return activation()


def awaits_activation(modules: list[nn.Module]) -> bool:
    """Whether they end in a Linear layer, but for any norms after it."""
    rest = [module for module in modules if not isinstance(module, nn.LayerNorm | nn.BatchNorm1d)]
    return bool(rest) and isinstance(rest[-1], nn.Linear)


def linear_layers(modules: Iterable[nn.Module]) -> list[nn.Linear]:
    return [module for module in modules if isinstance(module, nn.Linear)]


def ends(modules: Iterable[nn.Module]) -> tuple[int, int]:
    """The widths that their Linear layers take and give, or 0 and 0 if there are none."""
    layers = linear_layers(modules)
    return (layers[0].in_features, layers[-1].out_features) if layers else (0, 0)


def halves(layer: nn.Module) -> tuple[nn.Linear, nn.Linear]:
    """A Linear layer that gives means and then deviations, as one layer for each."""
    if not isinstance(layer, nn.Linear) or layer.out_features % 2:
        raise InputError("its last layer does not split into a mean and a deviation.")
    biases = (None, None) if layer.bias is None else layer.bias.chunk(2)
    first, second = map(linear, layer.weight.chunk(2), biases)
    return first, second
