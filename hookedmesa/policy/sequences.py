"""Policies that read or write a run of steps: a Decision Transformer, and chunks of actions."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.errors import InputError, check_count
from hookedmesa.policy.hooked_policy import HookedMesaPolicy
from hookedmesa.policy.layers import has_torch_hooks
from hookedmesa.policy.wiring import action_output

MOST_STEPS = 4096
Past = dict[str, Tensor]


def _pushed(window: Float[Tensor, "row step ..."], newest: Float[Tensor, "row ..."]) -> Tensor:
    return torch.cat([window[:, 1:], newest[:, None].to(window.dtype)], dim=1)


class _Windowed(nn.Module):
    """Its state has the last steps, oldest first. Those before the episode are masked."""

    def __init__(self, model: Any, context: int, target: float, scale: float) -> None:
        super().__init__()
        self.model, self.context, self.target, self.scale = model, context, target, scale

    def start(self, rows: int) -> Past:
        config = self.model.config
        widths = {"states": config.state_dim, "actions": config.act_dim, "returns_to_go": 1}
        past = {name: torch.zeros(rows, self.context, width) for name, width in widths.items()}
        return past | {"steps": torch.zeros(rows), "left": torch.full((rows, 1), self.target)}

    def forward(self, obs: Float[Tensor, "row obs"], past: Past) -> tuple[Tensor, Past]:
        newest = {"states": obs, "returns_to_go": past["left"] / self.scale}
        newest["actions"] = torch.zeros_like(past["actions"][:, 0])
        window = {name: _pushed(past[name], own) for name, own in newest.items()}
        times = past["steps"].long()[:, None] + torch.arange(1 - self.context, 1).to(obs.device)
        action = self.model(
            **window,
            timesteps=times.clamp(0, self.model.config.max_ep_len - 1),
            attention_mask=(times >= 0).long(),
            return_dict=False,
        )[1][:, -1]
        return action, {**past, **window, "steps": past["steps"] + 1}

    def tell(
        self, past: Past, action: Float[Tensor, "row action"], reward: Float[Tensor, " row"]
    ) -> Past:
        actions = torch.cat([past["actions"][:, :-1], action[:, None]], dim=1)
        return {**past, "actions": actions, "left": past["left"] - reward[:, None]}


def decision_transformer(
    model: nn.Module, target_return: float, context: int, scale: float, **options: Any
) -> HookedMesaPolicy:
    """Hugging Face's `DecisionTransformerModel` as a policy with continuous actions.

    Its memory has the last states, the actions that were sent, and the returns that were left.

    Args:
        model: It is copied.
        target_return: What it is asked to earn, in the environment's own units.
        context: How many steps it was trained to see, often 20.
        scale: What returns were divided by in training, often 1,000.
        **options: As for `HookedMesaPolicy`, such as `obs_mean` and `obs_std`.
    """
    config = getattr(model, "config", None)
    if not hasattr(config, "act_dim"):
        raise InputError(f"A {type(model).__name__} is no DecisionTransformerModel.")
    check_count("The context", context, 1, MOST_STEPS)
    if not scale > 0:
        raise InputError(f"The scale of returns is above 0, and not {scale}.")
    net = _Windowed(model, context, float(target_return), scale)
    options = {"head": "identity", "obs_shape": (model.config.state_dim,)} | options  # type: ignore[union-attr]
    return HookedMesaPolicy(net, initial_state=net.start, **options)


class _Queued(nn.Module):
    def __init__(self, planner: nn.Module, steps: int) -> None:
        super().__init__()
        self.planner, self.steps = planner, steps

    def forward(self, obs: Any, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, ...]]:
        plan, clock = state
        # A site needs a value at every step, and a file cannot skip one.
        is_watched = any(map(has_torch_hooks, self.planner.modules()))
        if is_watched or torch.compiler.is_exporting() or not clock.all():
            new = action_output(self.planner(obs), len(plan))
            if new.ndim != 3 or new.shape[1] < self.steps or new.shape[2] != plan.shape[2]:
                raise InputError(
                    f"The network must give (batch, {self.steps} or more steps, {plan.shape[2]} "
                    f"outputs), and gives {tuple(new.shape)}."
                )
            plan = torch.where(clock[:, None, None] == 0, new[:, : self.steps], plan)
        is_due = clock[:, None] == torch.arange(self.steps).to(clock)
        return (plan * is_due[..., None]).sum(dim=1), (plan, (clock + 1) % self.steps)


def chunked(net: nn.Module, steps: int, outputs: int, **options: Any) -> HookedMesaPolicy:
    """A network that gives a chunk of actions, as a policy that plays some before it plans again.

    Args:
        net: From observations to (batch, step, output). It runs only on the steps that plan, unless
            its sites are read. An edit on any other step changes nothing.
        steps: How many of a chunk are played.
        outputs: How many numbers the head gets for each.
        **options: As for `HookedMesaPolicy`, such as `head`.

    Example:
        >>> net = nn.Sequential(nn.Linear(3, 8), nn.Unflatten(1, (4, 2)))
        >>> chunked(net, steps=4, outputs=2, head="tanh").has_memory
        True
    """
    check_count("The steps of a chunk", steps, 1, MOST_STEPS)
    check_count("The number of outputs", outputs, 1, MOST_STEPS)
    return HookedMesaPolicy(
        _Queued(net, steps),
        initial_state=lambda rows: (torch.zeros(rows, steps, outputs), torch.zeros(rows)),
        **options,
    )
