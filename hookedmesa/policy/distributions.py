"""How a policy's actions are drawn when it samples. A draw disturbs the head's input."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch import Tensor, distributions, nn
from torch.nn.utils.rnn import pad_sequence

from hookedmesa.errors import InputError
from hookedmesa.policy.branch import Branch
from hookedmesa.policy.encoder import Array, as_tensor
from hookedmesa.policy.heads import ActionHead, Outputs
from hookedmesa.policy.trees import Tree


class Gaussian(nn.Module):
    """Normal noise on the network's output, before the head squashes or clips it.

    Args:
        log_std: One for each action, or a `Branch` that computes them from the actor's sites.

    Example:
        >>> noise = Gaussian(log_std=[-0.5, -0.5])
    """

    def __init__(self, log_std: Array | Branch) -> None:
        super().__init__()
        self.branch = log_std if isinstance(log_std, Branch) else None
        fixed = None if isinstance(log_std, Branch) else as_tensor(log_std).detach().flatten()
        self.log_std: Float[Tensor, " output"] | None
        self.register_buffer("log_std", None if fixed is None else fixed.float().clone())

    def std(self, mean: Outputs, read: Mapping[str, Tree]) -> Outputs:
        if self.branch is None:
            assert self.log_std is not None
            return self.log_std.exp().expand_as(mean)
        log_std: Tensor = self.branch.net(*self.branch.inputs(read))
        return log_std.exp().expand_as(mean)


class Categorical(nn.Module):
    """Discrete actions, drawn from the softmax of the network's output."""

    def __init__(self, of_probabilities: bool = False) -> None:
        super().__init__()
        self.of_probabilities = of_probabilities

    def logits(self, output: Outputs) -> Outputs:
        return output.clamp(min=1e-30).log() if self.of_probabilities else output


class EpsilonGreedy(nn.Module):
    """The action with the largest value, or with probability `epsilon` any action, as DQN draws.

    Args:
        epsilon: From 0 to 1.

    Example:
        >>> exploration = EpsilonGreedy(0.05)
    """

    def __init__(self, epsilon: float) -> None:
        super().__init__()
        if not 0 <= epsilon <= 1:
            raise InputError(f"epsilon must be between 0 and 1, not {epsilon}.")
        self.epsilon = epsilon

    def logits(self, output: Outputs) -> Outputs:
        greedy = nn.functional.one_hot(output.argmax(dim=-1), output.shape[-1]).to(output)
        # Even at an epsilon of 1, the greedy action must be the deterministic one.
        chance = max(1 - self.epsilon, 1e-5) * greedy + self.epsilon / output.shape[-1]
        # `output * 0` passes a NaN on to the head, which refuses it.
        return chance.clamp(min=1e-30).log() + output.detach().mul(0).nan_to_num(torch.nan, 0, 0)


ActionDistribution = Gaussian | Categorical | EpsilonGreedy


def disturbed(head: ActionHead, centre: Outputs, std: Outputs | None, uniform: Outputs) -> Outputs:
    """Logits or means, moved so that the head's answer to them is a sample."""
    if std is not None:
        return torch.addcmul(centre, std, torch.special.ndtri(uniform).to(centre))
    noise = uniform.logit() if head.kind == "binary" else -(-uniform.log()).log()
    return centre + noise.to(centre)


def as_torch(
    head: ActionHead, centre: Float[Tensor, "*batch output"], std: Tensor | None
) -> distributions.Distribution:
    """A multi-discrete action's groups lie along the last axis but one."""
    if std is not None:
        return distributions.Normal(centre, std, validate_args=False)
    if head.kind == "binary":
        return distributions.Bernoulli(logits=centre, validate_args=False)
    if head.sizes is not None:
        groups = list(centre.movedim(-1, 0).split(head.sizes))
        padded = pad_sequence(groups, batch_first=True, padding_value=-torch.inf)
        centre = padded.movedim((0, 1), (-2, -1))
    return distributions.Categorical(logits=centre, validate_args=False)
