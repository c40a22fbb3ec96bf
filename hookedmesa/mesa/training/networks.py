"""The study's tanh networks, and the running statistics of their input."""

import math
from itertools import pairwise

import torch
from jaxtyping import Float
from torch import Tensor, nn

_tanh_backward = torch.ops.aten.tanh_backward.grad_input


def reset_linear(layer: nn.Linear, random: torch.Generator) -> None:
    """`nn.Linear`'s default initialisation, from `random` rather than the global generator."""
    nn.init.kaiming_uniform_(layer.weight, a=math.sqrt(5), generator=random)
    if layer.bias is not None:
        bound = 1 / math.sqrt(layer.in_features)
        nn.init.uniform_(layer.bias, -bound, bound, generator=random)


def build_mlp(
    sizes: list[int], random: torch.Generator, activation: type[nn.Module] = nn.Tanh
) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes):
        layer = nn.Linear(inputs, outputs, device="meta").to_empty(device="cpu")
        reset_linear(layer, random)
        layers += [layer, activation()]
    return nn.Sequential(*layers[:-1])


class BufferedTanhMlp:
    """Forward and backward passes of a Linear and Tanh network, for a fixed number of rows.

    It gives autograd's gradients without building a graph or allocating activations.
    """

    def __init__(self, net: nn.Sequential, rows: int) -> None:
        linears = [layer for layer in net if isinstance(layer, nn.Linear)]
        self.weights = [layer.weight.detach() for layer in linears]
        self.biases = [layer.bias.detach() for layer in linears]
        self.weight_grads = [_gradient_buffer(layer.weight) for layer in linears]
        self.bias_grads = [_gradient_buffer(layer.bias) for layer in linears]
        self.hidden = [bias.new_empty(rows, len(bias)) for bias in self.biases[:-1]]
        self._hidden_grad = torch.empty_like(self.hidden[0])
        self._minus_one = self.biases[0].new_tensor(-1.0)

    def forward(self, x: Float[Tensor, "row in"]) -> Float[Tensor, "row out"]:
        for weight, bias, hidden in zip(self.weights, self.biases, self.hidden, strict=False):
            # tanh(z) = 2·sigmoid(2z) - 1, and sigmoid takes a third of the time.
            torch.add(2 * bias, torch.mm(x, weight.T, out=hidden), alpha=2, out=hidden).sigmoid_()
            x = torch.add(self._minus_one, hidden, alpha=2, out=hidden)
        return torch.addmm(self.biases[-1], x, self.weights[-1].T)

    def backward(self, x: Float[Tensor, "row in"], grad: Float[Tensor, "row out"]) -> None:
        """Set every parameter's `.grad`, given the gradient at the output of `forward(x)`."""
        for index, source in reversed(list(enumerate(self.hidden, start=1))):
            torch.mm(grad.T, source, out=self.weight_grads[index])
            torch.sum(grad, dim=0, out=self.bias_grads[index])
            torch.mm(grad, self.weights[index], out=self._hidden_grad)
            grad = _tanh_backward(self._hidden_grad, source, grad_input=source)
        # A product with few columns is several times slower than its transpose.
        self.weight_grads[0].copy_((x.T @ grad).T)
        torch.sum(grad, dim=0, out=self.bias_grads[0])


def _gradient_buffer(parameter: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


class RunningMoments(nn.Module):
    """The mean and variance of every observation seen so far."""

    mean: Float[Tensor, " obs"]
    variance: Float[Tensor, " obs"]
    count: Float[Tensor, ""]

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(size, dtype=torch.float64))
        self.register_buffer("count", torch.tensor(1e-4, dtype=torch.float64))

    @property
    def std(self) -> Float[Tensor, " obs"]:
        return (self.variance + 1e-8).sqrt()

    def update(self, batch: Float[Tensor, "row obs"]) -> None:
        variance, mean = torch.var_mean(batch, dim=0, correction=0)
        self.count += len(batch)
        share, shift = len(batch) / self.count, mean - self.mean
        self.variance.lerp_(variance + (1 - share) * shift.square(), share)
        self.mean.addcmul_(shift, share)

    def normalize(self, batch: Float[Tensor, "row obs"]) -> Float[Tensor, "row obs"]:
        return ((batch - self.mean) / self.std).float()
