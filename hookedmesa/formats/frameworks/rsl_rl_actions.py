"""How an rsl_rl policy's last layer becomes an action and its spread."""

import math

from jaxtyping import Float
from torch import Tensor, nn

from hookedmesa.formats.frameworks.checkpoint import (
    Checkpoint,
    head_named,
)
from hookedmesa.formats.frameworks.networks import (
    Clamp,
    Log,
    Trunk,
    squashed_between,
)
from hookedmesa.formats.frameworks.settings import Settings
from hookedmesa.formats.layers import (
    halves,
)
from hookedmesa.policy.distributions import Gaussian
from hookedmesa.policy.heads import ActionHead

_CLASSES = ("ActorCritic", "StudentTeacher", "MLPModel", "RNNModel")
_SPREADS = ("std", "log_std", "distribution.std_param", "distribution.log_std_param")
_KINDS = {"Gaussian": "identity", "HeteroscedasticGaussian": "mean", "Beta": "beta"}
_CHOICES = (
    "identity if every output is an action, mean if the second half gives deviations, or beta"
)


class BetaMean(nn.Module):
    """A Beta distribution's mean, as the number whose tanh is that mean on -1 to 1."""

    def forward(self, x: Float[Tensor, "row output"]) -> Float[Tensor, "row action"]:
        alpha, beta = (nn.functional.softplus(x) + 1).chunk(2, dim=1)
        return (alpha / beta).log() / 2


def _output_kind(settings: Settings) -> str | None:
    """What the last layer gives, for a file that has no deviation of its own."""
    named = settings["distribution_cfg"].text("class_name")
    if named is not None:
        kind = _KINDS.get(_last_word(named).removesuffix("Distribution"))
        if kind is None:
            raise settings["distribution_cfg"].not_understood("class_name")
        return kind
    if settings.flag("state_dependent_std"):
        return "mean"
    return "identity" if {"stochastic", "distribution_cfg"} & set(settings.values) else None


def _last_word(name: str) -> str:
    return name.replace(":", ".").rpartition(".")[2]


def _drawing(
    file: Checkpoint, settings: Settings, trunk: Trunk, last: nn.Module
) -> tuple[list[nn.Module], ActionHead, Gaussian | None]:
    state, drawn = file.state, settings["distribution_cfg"]
    squashed = "distribution.range_scale" in state
    usual = (math.exp(-5), math.exp(2)) if squashed else (1e-6, 1e6)
    low, high = (math.log(max(float(end), 1e-6)) for end in drawn.get("std_range") or usual)
    if squashed:
        scale, centre = (state.pop(f"distribution.range_{name}") for name in ("scale", "offset"))
        head = file.recorded_head(ActionHead("tanh", centre - scale, centre + scale))
        mean, spread = halves(last)
        return [mean], head, Gaussian(trunk.shared_by(spread, *squashed_between(low, high)))
    for name in set(_SPREADS) & set(state):
        log_std = state.pop(name) if "log" in name else state.pop(name).abs().log()
        return [last], ActionHead(), Gaussian(log_std.clamp(low, high))
    kind = _output_kind(settings) or file.head_name(_CHOICES, list(_KINDS.values()))
    if kind == "beta":
        bounds = drawn.get("action_range") or ((-1, 1) if drawn else (None, None))
        return [last, BetaMean()], ActionHead("tanh", *bounds), None
    if kind == "identity":
        return [last], ActionHead(), None
    mean, spread = halves(last)
    form = drawn.text("std_type") or settings.text("noise_std_type") or (settings.path and "scalar")
    layers = [spread, *([] if form == "log" else [Log()]), Clamp(low, high)]
    return [mean], ActionHead(), Gaussian(trunk.shared_by(*layers)) if form else None


def _checked_head(
    file: Checkpoint, settings: Settings, head: ActionHead, asked: bool
) -> ActionHead:
    name = _last_word(settings.text("class_name") or _CLASSES[0])
    if name.removesuffix("Recurrent") not in _CLASSES:
        file.confirm_usual("class", name)
        head = head if asked or head.kind == "tanh" else head_named(file.options.head or "identity")
    elif not asked and settings.path is None and head.kind == "identity":
        head = head_named(file.options.head or "identity")
    elif not asked:
        file.recorded_head(head)
    limit = settings.number("clip_actions", math.inf)
    if limit == math.inf or (
        head.kind == "tanh" and max(-head.low.min(), head.high.max()) <= limit
    ):
        return head
    if head.kind == "tanh":
        raise settings.not_understood("clip_actions")
    return ActionHead("clip", -limit, limit)


def acting(
    file: Checkpoint, settings: Settings, trunk: Trunk, last: nn.Module
) -> tuple[list[nn.Module], ActionHead, Gaussian | None]:
    """The output layers, the head and the noise."""
    asked = not file.has(r"(log_)?std$|distribution\.") and _output_kind(settings) is None
    output, head, noise = _drawing(file, settings, trunk, last)
    return output, _checked_head(file, settings, head, asked), noise
